//! Paddle's tensor arrays. They exist only while a plan is made, so their lengths must follow from shapes.

use std::collections::{HashMap, HashSet};

use super::{Lowering, Value};
use crate::ir::{Attr, Block, DType, Op, Tensor};
use crate::kernel::View;
use crate::ops::{self, Call, Lower, OpResult, RandomStream};

/// Each op on arrays, with whether its array is in `X`, and not in `Out`.
const OPS: [(&str, bool); 5] = [
    ("create_array", false),
    ("write_to_array", false),
    ("read_from_array", true),
    ("lod_array_length", true),
    ("tensor_array_to_tensor", true),
];

/// The array that an op works on, if it is one of those.
pub(super) fn array_of(op: &Op) -> Option<&str> {
    let (_, is_read) = OPS.iter().find(|(kind, _)| *kind == op.kind)?;
    if *is_read { op.inputs.first("X") } else { op.outputs.first("Out") }
}

pub(super) struct Arrays<'a> {
    names: HashSet<&'a str>,
    /// The tensors of each array that has been written, with the innermost open scope at its first write.
    contents: HashMap<&'a str, (Vec<View>, Option<usize>)>,
}

impl<'a> Arrays<'a> {
    pub fn of(block: &'a Block) -> Self {
        Self { names: block.nested_ops().filter_map(array_of).collect(), contents: HashMap::new() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    pub fn clear(&mut self, name: &str) {
        self.contents.remove(name);
    }

    fn get(&self, name: &str) -> &[View] {
        self.contents.get(name).map_or(&[], |(views, _)| views)
    }

    /// An array that is first written in a branch on a value has a length that only that branch can rely on.
    fn readable(&self, name: &str, open: impl Fn(usize) -> bool) -> OpResult<&[View]> {
        match self.contents.get(name) {
            Some((_, Some(scope))) if !open(*scope) => Err(in_branch(name)),
            _ => Ok(self.get(name)),
        }
    }

    fn writable(&mut self, name: &'a str, scope: Option<usize>) -> OpResult<&mut Vec<View>> {
        self.names.insert(name);
        let (views, own) = self.contents.entry(name).or_insert((Vec::new(), scope));
        if *own == scope { Ok(views) } else { Err(in_branch(name)) }
    }
}

pub(super) fn in_branch(array: &str) -> String {
    format!("a branch on a value changes the array `{array}`; let the branch give a tensor, and store that")
}

impl<'a> Lowering<'a> {
    fn array(&self, name: &str) -> OpResult<&[View]> {
        self.arrays.readable(name, |scope| self.open.iter().any(|(open, _)| *open == scope))
    }

    pub(super) fn copy_array(&mut self, from: &str, to: &'a str) -> OpResult {
        let (views, scope) = (self.array(from)?.to_vec(), self.scope());
        *self.arrays.writable(to, scope)? = views;
        Ok(())
    }

    pub(super) fn array_op(&mut self, op: &'a Op, array: &'a str) -> OpResult {
        let out = op.outputs.first("Out").ok_or("the output slot `Out` needs a variable")?;
        let view = match op.kind.as_str() {
            "create_array" => {
                self.arrays.clear(array);
                return Ok(());
            }
            "write_to_array" => return self.write_to_array(op, array),
            "read_from_array" => {
                let (place, views) = (self.place_in_array(op)?, self.array(array)?);
                views.get(place).cloned().ok_or_else(|| outside(array, place, views.len()))?
            }
            "lod_array_length" => {
                let length = Tensor::from_i64(&[1], &[self.array(array)?.len() as i64]);
                self.emit.constant(&length.map_err(|error| error.to_string())?)
            }
            _ => self.join_array(op, array)?,
        };
        self.collect(op, out, None);
        self.write(out, Some(Value::Plain(view)));
        self.writers.insert(out, op);
        Ok(())
    }

    /// A `slice` of an array: some of its tensors, or with `decrease_axis` one of them.
    pub(super) fn slice_array(&mut self, op: &'a Op, array: &str, out: &'a str) -> OpResult {
        let call = Call { op, def: ops::find(&op.kind).ok_or("it is unknown")? };
        let mut bounds = HashMap::new();
        for name in op.inputs.names().filter(|name| *name != array) {
            bounds.insert(name, self.read(name)?);
        }
        let sized = self.with_sizes(call, &bounds)?;
        let (call, views) = (Call { op: sized.as_ref().unwrap_or(op), ..call }, self.array(array)?);
        let length = views.len() as i64;
        let place = |attr: &str| {
            let place = call.ints(attr).first().copied().ok_or_else(|| format!("it lacks `{attr}`"))?;
            OpResult::Ok((if place < 0 { place + length } else { place }).clamp(0, length) as usize)
        };
        let start = place("starts")?;
        if call.ints("decrease_axis").is_empty() {
            let (part, scope) = (views[start..place("ends")?.max(start)].to_vec(), self.scope());
            *self.arrays.writable(out, scope)? = part;
        } else {
            let view = views.get(start).cloned().ok_or_else(|| outside(array, start, views.len()))?;
            self.write(out, Some(Value::Plain(view)));
        }
        Ok(())
    }

    fn place_in_array(&mut self, op: &Op) -> OpResult<usize> {
        let name = op.inputs.first("I").ok_or("the input slot `I` needs a variable")?;
        let place = self.known_number(name)?.ok_or_else(|| {
            format!("the place `{name}` depends on data or state; compute it from shapes and constants")
        })?;
        usize::try_from(place).map_err(|_| format!("the place `{name}` is {place}; count from 0"))
    }

    fn write_to_array(&mut self, op: &Op, array: &'a str) -> OpResult {
        let view = self.read(op.inputs.first("X").ok_or("the input slot `X` needs a variable")?)?;
        let (place, scope, nothing) = (self.place_in_array(op)?, self.scope(), self.nothing());
        let views = self.arrays.writable(array, scope)?;
        if place >= super::control::MOST_OPS {
            return Err(outside(array, place, views.len()));
        }
        views.resize(views.len().max(place + 1), nothing);
        views[place] = view;
        Ok(())
    }

    /// `tensor_array_to_tensor`, which is a `stack` or a `concat`.
    fn join_array(&mut self, op: &'a Op, array: &str) -> OpResult<View> {
        let views = self.array(array)?.to_vec();
        if views.is_empty() {
            return Err(format!(
                "the array `{array}` is empty; give the loop that fills it at least one pass"
            ));
        }
        let stacks = op.attrs.get("use_stack").and_then(Attr::as_bool) == Some(true);
        let (kind, result) = if stacks { ("stack", "Y") } else { ("concat", "Out") };
        let axis = op.attrs.get("axis").and_then(Attr::as_int).unwrap_or(0);
        let mut join = Op::new(kind).attr("axis", axis).output(result, array);
        join.inputs.set("X", (0..views.len()).map(|place| place.to_string()));
        let call = Call { op: &join, def: ops::find(kind).ok_or("it is unknown")? };
        let view = |place: &str| views.get(place.parse::<usize>().ok()?).cloned();
        let random = RandomStream { key: self.key.clone(), index: self.random_ops };
        let (_, joined) = Lower::run(call, &mut self.emit, &view, random)?.pop().ok_or("it has no result")?;
        if let Some(name) = op.outputs.first("OutIndex") {
            let size = |view: &View| {
                let axis = axis.checked_rem_euclid(view.rank() as i64);
                axis.map_or(1, |axis| view.shape[axis as usize] as i64)
            };
            let sizes = Tensor::from_i64(&[views.len()], &Vec::from_iter(views.iter().map(size)));
            let sizes = self.emit.constant(&sizes.map_err(|error| error.to_string())?.cast(DType::Int32));
            self.write(name, Some(Value::Plain(sizes)));
        }
        Ok(joined)
    }
}

fn outside(array: &str, place: usize, length: usize) -> String {
    format!("the array `{array}` has {length} tensors, so it has no place {place}")
}
