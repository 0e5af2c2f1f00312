//! The program that is being built. The ops of one node are held back until all of it has been translated.

use std::collections::{HashMap, HashSet};

use super::Outcome;
use super::size::{PROBES, Size};
use super::value::{Contents, Element, Value};
use crate::formats::limits;
use crate::ir::{Attr, DType, Names, Op, Program, Tensor, TensorType, Var, VarKind};
use crate::ops::{self, Call, Infer};

/// A larger result is computed by each step, not folded.
const FOLDED_ELEMENTS: usize = 1 << 21;
/// The same for all folds of a graph together.
const FOLDED_IN_ALL: usize = 1 << 25;
/// A tensor this small is always folded, and always listed in an op.
const FEW_ELEMENTS: usize = 256;

#[derive(Default)]
pub(crate) struct Graph {
    pub program: Program,
    pub names: Names,
    /// The names of the initializers, and of the results of `Constant` nodes.
    pub stored: HashSet<String>,
    /// An input whose first axis is the open batch axis.
    pub batched_input: Option<Value>,
    /// One int64 1 for each row of the batch, once an op has needed that.
    pub batch_ones: Option<Value>,
    /// What the names of the node's intermediate values start with.
    stem: String,
    ops: Vec<Op>,
    temporaries: HashMap<String, TensorType>,
    folded: usize,
}

/// How far a graph had come.
pub(crate) struct Mark {
    ops: usize,
    vars: usize,
    batch_ones: Option<Value>,
}

impl Graph {
    /// Starts on a node, forgetting whatever has not been committed.
    pub fn begin(&mut self, stem: &str) {
        stem.clone_into(&mut self.stem);
        self.ops.clear();
        self.temporaries.clear();
    }

    /// Adds the ops so far to the program.
    pub fn commit(&mut self, node: Option<&str>) {
        for mut op in self.ops.drain(..) {
            for name in op.outputs.names() {
                if let Some(ty) = self.temporaries.remove(name) {
                    self.program.main.declare(Var::new(name, VarKind::Temp, ty));
                }
            }
            op.node = node.map(str::to_owned);
            self.program.main.ops.push(op);
        }
    }

    /// Take it where nothing is held back.
    pub fn mark(&self) -> Mark {
        let main = &self.program.main;
        Mark { ops: main.ops.len(), vars: main.vars().len(), batch_ones: self.batch_ones.clone() }
    }

    /// Forgets all since the mark, committed or not.
    pub fn rewind(&mut self, mark: &Mark) {
        self.ops.clear();
        self.temporaries.clear();
        self.batch_ones.clone_from(&mark.batch_ones);
        let Program { main, weights, .. } = &mut self.program;
        main.ops.truncate(mark.ops);
        if main.vars().len() > mark.vars {
            main.vars().skip(mark.vars).for_each(|var| drop(weights.remove(&var.name)));
            let mut places = 0..mark.vars;
            main.retain_vars(|_| places.next().is_some());
        }
    }

    /// The ops that are held back.
    pub fn pending(&self) -> &[Op] {
        &self.ops
    }

    /// The dtype of something that they write.
    pub fn pending_dtype(&self, name: &str) -> Option<DType> {
        self.temporaries.get(name).map(|ty| ty.dtype)
    }

    /// Adds an op that has no shape rule. Its variables must be there, or be among its `results`.
    pub fn push(&mut self, op: Op, results: &[Value]) {
        self.temporaries.extend(results.iter().map(|value| (value.name.clone(), value.ty())));
        self.ops.push(op);
    }

    pub fn fresh(&mut self, what: &str) -> String {
        self.names.fresh(&format!("{}.{what}", self.stem))
    }

    pub fn has_variable(&self, name: &str) -> bool {
        self.temporaries.contains_key(name) || self.program.main.var(name).is_some()
    }

    /// Makes `values` the node's outputs of these names. What the node computed is renamed; the rest is copied.
    pub fn name_outputs(&mut self, values: Vec<Value>, names: &[String]) -> Outcome<Vec<Value>> {
        let mut aliases = HashMap::new();
        let mut named = Vec::new();
        for (mut value, name) in values.into_iter().zip(names).filter(|(_, name)| !name.is_empty()) {
            if !value.is_known() {
                if !self.temporaries.contains_key(&value.name) || aliases.contains_key(&value.name) {
                    value.name = self.emit(Op::new("assign"), &[("X", &value)])?.name;
                }
                aliases.insert(value.name, name.clone());
            }
            named.push(Value { name: name.clone(), ..value });
        }
        self.ops.iter_mut().for_each(|op| op.rename_all(&aliases));
        for (old, new) in aliases {
            let renamed = self.temporaries.remove(&old).map(|ty| (new, ty));
            self.temporaries.extend(renamed);
        }
        Ok(named)
    }

    /// Adds an op, and returns its first output.
    pub fn emit(&mut self, op: Op, inputs: &[(&str, &Value)]) -> Outcome<Value> {
        self.emit_many(op, inputs, 1)?.pop().ok_or_else(|| "it has no result".to_owned())
    }

    /// Adds an op with `count` variables in its first output slot.
    pub fn emit_many(&mut self, mut op: Op, inputs: &[(&str, &Value)], count: usize) -> Outcome<Vec<Value>> {
        let def = ops::find(&op.kind).ok_or_else(|| format!("halfpass has no op `{}`", op.kind))?;
        let is_as_given = |name: &str, value: &Attr| {
            let is_extra = def.default_attr(name).is_none() && def.extras.iter().any(|(key, _)| *key == name);
            is_extra || matches!(value, Attr::DType(_))
        };
        for (name, value) in op.attrs.0.iter_mut().filter(|(name, value)| !is_as_given(name, value)) {
            let converted = def.default_attr(name).and_then(|default| value.converted_like(default));
            *value = converted.ok_or_else(|| format!("`{name}` would be {value}, which is too large"))?;
        }
        for (slot, value) in inputs {
            self.place(value)?;
            op = op.input(slot, &value.name);
        }
        let names: Vec<String> = (0..count).map(|_| self.fresh(&op.kind)).collect();
        op.outputs.set(&def.outputs[0].name, &names);
        let values = infer(Call { op: &op, def }, inputs, &names)?;
        self.temporaries.extend(values.iter().map(|value| (value.name.clone(), value.ty())));
        self.ops.push(op);
        Ok(values)
    }

    /// Gives a known value its variable, unless it has one.
    pub fn place(&mut self, value: &Value) -> Outcome<()> {
        // What was folded may depend on the symbolic axes, so it stays out of the weights that a run exports.
        let most_listed = if self.stored.contains(&value.name) { FEW_ELEMENTS } else { FOLDED_ELEMENTS };
        let op = match &value.contents {
            _ if self.has_variable(&value.name) => return Ok(()),
            Contents::Constant(tensor) => match constant_op(value, tensor, most_listed) {
                Some(op) => op,
                None => {
                    let kind = if value.dtype.is_float() { VarKind::Param } else { VarKind::State };
                    self.declare_weight(&value.name, tensor.clone(), kind, false);
                    return Ok(());
                }
            },
            Contents::Sizes(sizes) => Op::new("assign").input("X", self.computed_sizes(value, sizes)?.name),
            Contents::Computed | Contents::Weight(_) => return Ok(()),
        };
        self.temporaries.insert(value.name.clone(), value.ty());
        self.ops.push(op.output("Out", &value.name));
        Ok(())
    }

    /// Integers that depend on the batch size, from a count of the batch's rows.
    fn computed_sizes(&mut self, value: &Value, sizes: &[Size]) -> Outcome<Value> {
        let ones = self.ones(Size::BATCH)?;
        let batch = self.emit(Op::new("reduce_sum").attr("reduce_all", true), &[("X", &ones)])?;
        let mut list = |part: fn(&Size) -> i64| {
            let list = self.list(&Vec::from_iter(sizes.iter().map(part)))?;
            self.reshape(&list, &value.shape)
        };
        let (per_row, base) = (list(|size| size.per_row)?, list(|size| size.base)?);
        let product = self.mul(&per_row, &batch)?;
        let total = self.add(&product, &base)?;
        self.cast(&total, value.dtype)
    }

    pub fn declare_weight(&mut self, name: &str, tensor: Tensor, kind: VarKind, trainable: bool) {
        let stop_gradient = kind == VarKind::Param && !trainable;
        self.program.main.declare(Var { stop_gradient, ..Var::new(name, kind, tensor.ty()) });
        self.program.weights.insert(name.to_owned(), tensor);
    }

    /// Computes a result now, from the element at each place; `None` if it is too large or one is not known.
    pub fn fold(
        &mut self,
        dtype: DType,
        shape: &[Size],
        element: impl Fn(&[usize]) -> Option<Element>,
    ) -> Option<Value> {
        let sizes: Vec<usize> =
            shape.iter().map(|size| usize::try_from(size.fixed()?).ok()).collect::<Option<_>>()?;
        limits::check_shape(&sizes).ok()?;
        let count: usize = sizes.iter().product();
        if count > FOLDED_ELEMENTS || count > FEW_ELEMENTS && self.folded + count > FOLDED_IN_ALL {
            return None;
        }
        let (mut place, mut elements) = (vec![0; sizes.len()], Vec::new());
        for _ in 0..count {
            elements.push(element(&place)?);
            self.folded += 1;
            for (cell, &size) in place.iter_mut().zip(&sizes).rev() {
                *cell = (*cell + 1) % size;
                if *cell > 0 {
                    break;
                }
            }
        }
        let contents = Contents::of(dtype, &sizes, &elements)?;
        Some(Value { name: self.fresh("constant"), dtype, shape: shape.to_vec(), contents })
    }

    /// A known value of these elements, in row-major order.
    pub fn constant(&mut self, dtype: DType, shape: &[usize], elements: &[Element]) -> Outcome<Value> {
        let contents = Contents::of(dtype, shape, elements).ok_or("a constant depends on the batch size")?;
        let shape = shape.iter().map(|&size| Size::from(size as i64)).collect();
        Ok(Value { name: self.fresh("constant"), dtype, shape, contents })
    }

    pub fn number(&mut self, dtype: DType, value: f64) -> Outcome<Value> {
        self.constant(dtype, &[], &[Element::Float(value)])
    }

    /// A 0-D int64.
    pub fn size(&mut self, size: Size) -> Outcome<Value> {
        self.constant(DType::Int64, &[], &[Element::Int(size)])
    }

    /// A 1-D int64.
    pub fn list(&mut self, values: &[i64]) -> Outcome<Value> {
        let elements = Vec::from_iter(values.iter().map(|&value| Element::int(value)));
        self.constant(DType::Int64, &[values.len()], &elements)
    }
}

/// The op that makes a constant, if it is uniform or small. The rewrite reads such an op's values.
pub(super) fn constant_op(value: &Value, tensor: &Tensor, most_listed: usize) -> Option<Op> {
    let (bytes, size) = (tensor.bytes(), tensor.dtype().size());
    let first = value.element(0).unwrap_or(Element::int(0));
    let op = if bytes.chunks(size).all(|element| bytes.starts_with(element)) {
        let op = Op::new("fill_constant").attr("shape", value.ty().shape).attr("value", first.real()? as f32);
        match first {
            Element::Int(size) if size.base.unsigned_abs() > 1 << 24 => {
                op.attr("str_value", size.to_string())
            }
            Element::Float(real) if value.dtype == DType::Fp64 => op.attr("str_value", format!("{real:e}")),
            _ => op,
        }
    } else if tensor.len() <= most_listed {
        let (list, values) = match value.dtype {
            DType::Fp64 => ("fp64_values", Attr::Doubles(tensor.to_f64())),
            DType::Int64 => (
                "int64_values",
                Attr::Longs(bytes.as_chunks().0.iter().map(|&raw| i64::from_le_bytes(raw)).collect()),
            ),
            DType::Int32 | DType::Uint8 => {
                ("int32_values", Attr::Ints(tensor.values().map(|it| it as i32).collect()))
            }
            DType::Bool => ("bool_values", Attr::Ints(tensor.values().map(|it| it as i32).collect())),
            DType::Fp16 | DType::Bf16 | DType::Fp32 => {
                ("fp32_values", Attr::Floats(tensor.values().map(|it| it as f32).collect()))
            }
        };
        let shape = Vec::from_iter(tensor.shape().iter().map(|&size| size as i32));
        Op::new("assign_value").attr("shape", shape).attr(list, values)
    } else {
        return None;
    };
    Some(op.attr("dtype", value.dtype))
}

/// Runs the op's shape rule for several batch sizes, and finds the sizes that explain all its answers.
fn infer(call: Call, inputs: &[(&str, &Value)], outputs: &[String]) -> Outcome<Vec<Value>> {
    let at = |batch: i64| -> Outcome<Vec<TensorType>> {
        let ty = |value: &Value| {
            TensorType::new(value.dtype, Vec::from_iter(value.shape.iter().map(|size| size.at(batch))))
        };
        let types: HashMap<&str, TensorType> =
            inputs.iter().map(|(_, value)| (value.name.as_str(), ty(value))).collect();
        let lookup = |name: &str| types.get(name);
        let mut found: HashMap<&str, TensorType> = Infer::new(call, &lookup).run()?.into_iter().collect();
        let types: Option<_> = outputs.iter().map(|name| found.remove(name.as_str())).collect();
        types.ok_or_else(|| "the type of its result is not known".to_owned())
    };
    let answers: Vec<Vec<TensorType>> = PROBES.into_iter().map(at).collect::<Outcome<_>>()?;
    let value = |(output, name): (usize, &String)| {
        let smallest = &answers[0][output];
        limits::check_shape(&smallest.shape)?;
        let size = |axis: usize| {
            Size::of(|batch| {
                let probe = PROBES.iter().position(|&probe| probe == batch)?;
                answers[probe][output].shape.get(axis).copied()
            })
        };
        let shape = (0..smallest.shape.len()).map(size).collect::<Outcome<_>>()?;
        Ok(Value { name: name.clone(), dtype: smallest.dtype, shape, contents: Contents::Computed })
    };
    outputs.iter().enumerate().map(value).collect()
}
