//! The bodies of `If`, `Loop` and `Scan`. Their nodes are translated like any others, once for each pass.

use super::Walk;
use crate::formats::import::Outcome;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Contents, Element, Value, wrap_axis};
use crate::formats::onnx::import::axes::axes;
use crate::formats::onnx::import::nodes::{Item, Node, stack};
use crate::formats::onnx::import::order;
use crate::formats::onnx::wire::{GraphProto, ValueInfoProto};
use crate::ir::{DType, Op};

/// How many nodes and ops all bodies of a model may unroll to.
const MOST_UNROLLED: usize = 250_000;

/// Why a node has no translation.
pub(super) enum Stop {
    Refused(String),
    /// Its bodies are translated as far as they go, and so get their precisions. These variables are what they give.
    Partly {
        reads: Vec<String>,
        reason: String,
    },
}

impl Stop {
    pub fn reads(self) -> Vec<String> {
        if let Self::Partly { reads, .. } = self { reads } else { Vec::new() }
    }
}

impl From<String> for Stop {
    fn from(reason: String) -> Self {
        Self::Refused(reason)
    }
}

impl From<&str> for Stop {
    fn from(reason: &str) -> Self {
        reason.to_owned().into()
    }
}

pub(super) fn body_of<'a>(node: &Node<'a>, name: &str) -> Outcome<&'a GraphProto> {
    node.proto.attr(name).and_then(|attr| attr.g.as_deref()).ok_or_else(|| format!("it lacks its `{name}`"))
}

/// Whether a condition holds, if that is known before a step runs.
pub(super) fn known_truth(condition: &Value) -> Outcome<Option<bool>> {
    if condition.dtype != DType::Bool || !condition.has_one_element() {
        return Err(format!("the condition `{}` must be one bool", condition.name));
    }
    Ok(condition.element(0).map(|truth| truth != Element::int(0)))
}

fn depends_on_data(value: &Value) -> String {
    format!(
        "halfpass runs only loops whose count follows from shapes and constants, and `{}` is only known at run time",
        value.name
    )
}

fn tensor(item: Item) -> Outcome<Value> {
    if let Item::Tensor(value) = item {
        Ok(value)
    } else {
        Err("it needs a tensor, not a sequence".to_owned())
    }
}

/// Adds what one pass gives to the lists that are to be stacked.
fn collect(results: impl Iterator<Item = Item>, scanned: &mut [Vec<Value>]) -> Outcome<()> {
    results.zip(scanned).try_for_each(|(result, tensors)| tensor(result).map(|it| tensors.push(it)))
}

impl<'a> Walk<'a> {
    /// Translates one pass of a body of `node`, and returns what it gives.
    pub(super) fn body(
        &mut self,
        node: &Node,
        body: &'a GraphProto,
        inputs: Vec<Item>,
    ) -> Result<Vec<Item>, Stop> {
        if inputs.len() != body.input.len() {
            return Err(format!("its body takes {} inputs, not {}", body.input.len(), inputs.len()).into());
        }
        self.unrolled += 1 + body.node.len();
        if self.unrolled.max(self.graph.program.main.ops.len() - self.ops_before_bodies) > MOST_UNROLLED {
            return Err(format!("halfpass unrolls loops, but to no more than {MOST_UNROLLED} ops").into());
        }
        // In the model's file a body takes and gives values in the dtypes that it declares, as these copies do.
        for (info, item) in body.input.iter().zip(inputs) {
            let item = match item {
                Item::Tensor(value) if !value.is_known() => {
                    let variable = self.variable_for(info.name());
                    Item::Tensor(self.graph.name_outputs(vec![value], &[variable])?.remove(0))
                }
                known => known,
            };
            self.bind(info.name(), item);
        }
        self.graph.commit(Some(node.proto.name()));
        self.depth += 1;
        let walked = order::sorted(body, true)
            .and_then(|order| order.into_iter().try_for_each(|at| self.node(&body.node[at])));
        self.depth -= 1;
        walked?;
        self.begin(node.proto);
        let names = || body.output.iter().map(ValueInfoProto::name);
        names().map(|name| self.item(name)).collect::<Option<_>>().ok_or_else(|| Stop::Partly {
            reads: names().filter_map(|name| self.place(name).ok()).collect(),
            reason: String::new(),
        })
    }

    /// The variables of the tensors that only a step knows.
    pub(super) fn variables_of(&self, items: &[Item]) -> Vec<String> {
        items.iter().flat_map(Item::tensors).filter(|it| !it.is_known()).map(|it| it.name.clone()).collect()
    }

    pub(super) fn repeat(&mut self, node: &Node<'a>) -> Result<Vec<Item>, Stop> {
        let body = body_of(node, "body")?;
        let count = match node.optional(0) {
            Some(count) if matches!(count.contents, Contents::Computed) => {
                return Err(depends_on_data(count).into());
            }
            Some(count) => count.only(Value::ints)?,
            None => i64::MAX,
        };
        let mut carried = self.initial_values(node, node.proto.input.get(2..).unwrap_or_default())?;
        let outputs = body.output.get(1 + carried.len()..).ok_or("its body gives too few values")?;
        let mut scanned = vec![Vec::new(); outputs.len()];
        // A body may declare its counter and its condition as lists of one.
        let shape = |at: usize| vec![1; body.input.get(at).and_then(axes).map_or(0, |axes| axes.len())];
        let mut condition = node.optional(1).cloned();
        for pass in 0..count {
            if let Some(condition) = &condition
                && !known_truth(condition)?.ok_or_else(|| depends_on_data(condition))?
            {
                break;
            }
            let counter = self.graph.constant(DType::Int64, &shape(0), &[Element::int(pass)])?;
            let goes_on = self.graph.constant(DType::Bool, &shape(1), &[Element::int(1)])?;
            let (inputs, kept) = ([counter, goes_on].map(Item::Tensor), carried.len());
            let results = self.body(node, body, inputs.into_iter().chain(carried).collect());
            // A loop on data is carried whole, whatever else is in its body.
            let next = body.output.first().map(ValueInfoProto::name).unwrap_or_default();
            if matches!(results, Err(Stop::Partly { .. }))
                && !self.values.get(next).is_some_and(Value::is_known)
            {
                return Err(depends_on_data(&super::computed(next, DType::Bool, Vec::new())).into());
            }
            let mut results = results?.into_iter();
            condition = results.next().map(tensor).transpose()?;
            carried = results.by_ref().take(kept).collect();
            collect(results, &mut scanned)?;
        }
        for (tensors, info) in scanned.iter().zip(outputs) {
            carried.push(Item::Tensor(self.stacked(tensors, info, 0)?));
        }
        Ok(carried)
    }

    pub(super) fn scan(&mut self, node: &Node<'a>) -> Result<Vec<Item>, Stop> {
        let body = body_of(node, "body")?;
        let setting = |name: &str, at: usize| {
            node.proto.attr(name).and_then(|it| it.ints.get(at).copied()).unwrap_or(0)
        };
        let lists = node.proto.attr("num_scan_inputs").and_then(|count| usize::try_from(count.i()).ok());
        let kept =
            lists.filter(|&lists| lists > 0).and_then(|lists| node.proto.input.len().checked_sub(lists));
        let kept = kept.ok_or("its `num_scan_inputs` does not fit its inputs")?;
        let mut carried = self.initial_values(node, &node.proto.input[..kept])?;
        let mut lists = Vec::new();
        for at in 0..node.proto.input.len() - kept {
            let mut cells = self.cells(node.input(kept + at)?, setting("scan_input_axes", at))?;
            if setting("scan_input_directions", at) != 0 {
                cells.reverse();
            }
            lists.push(cells);
        }
        if lists.iter().any(|cells| cells.len() != lists[0].len()) {
            return Err("the inputs that it scans differ in length".into());
        }
        let outputs = body.output.get(kept..).ok_or("its body gives too few values")?;
        let mut scanned = vec![Vec::new(); outputs.len()];
        let shapes =
            |items: &[Item]| Vec::from_iter(items.iter().flat_map(Item::tensors).map(|it| it.shape.clone()));
        let first = shapes(&carried);
        for pass in 0..lists[0].len() {
            carried.extend(lists.iter().map(|cells| Item::Tensor(cells[pass].clone())));
            let mut results = self.body(node, body, carried)?.into_iter();
            carried = results.by_ref().take(kept).collect();
            if shapes(&carried) != first {
                return Err("its body changes the shape of its state".into());
            }
            collect(results, &mut scanned)?;
        }
        for (at, (mut tensors, info)) in scanned.into_iter().zip(outputs).enumerate() {
            if setting("scan_output_directions", at) != 0 {
                tensors.reverse();
            }
            carried.push(Item::Tensor(self.stacked(&tensors, info, setting("scan_output_axes", at))?));
        }
        Ok(carried)
    }

    /// What a loop starts from. Its body is not tried on guesses, since that would only repeat the doubt.
    fn initial_values(&self, node: &Node, names: &[String]) -> Outcome<Vec<Item>> {
        let is_guess = node.proto.input.iter().any(|name| self.guesses.contains_key(name.as_str()));
        let items: Option<Vec<Item>> = names.iter().map(|name| self.item(name)).collect();
        items
            .filter(|_| !is_guess)
            .ok_or_else(|| "one of its inputs is no tensor of a known shape".to_owned())
    }

    /// The slices of `x` along an axis. One op gives them all, so that their gradients need no sum.
    fn cells(&mut self, x: &Value, axis: i64) -> Outcome<Vec<Value>> {
        let axis = x.axis(axis)?;
        match x.fixed_size(axis)? {
            count if count > MOST_UNROLLED as i64 => {
                Err(format!("halfpass unrolls loops, but to no more than {MOST_UNROLLED} ops"))
            }
            count if count == 0 || x.is_known() => {
                (0..count).map(|at| self.graph.cell(x, axis, at.into())).collect()
            }
            count => {
                self.graph.emit_many(Op::new("unbind").attr("axis", axis as i64), &[("X", x)], count as usize)
            }
        }
    }

    /// What the passes gave for one output of a body. Without a pass, only its declaration tells the type.
    fn stacked(&mut self, tensors: &[Value], info: &ValueInfoProto, axis: i64) -> Outcome<Value> {
        if !tensors.is_empty() {
            return stack(&mut self.graph, tensors, axis);
        }
        let unknown =
            || format!("it makes no pass, and its body does not declare the sizes of `{}`", info.name());
        let Value { dtype, mut shape, .. } = self.declared_value(info).ok_or_else(unknown)?;
        shape.insert(wrap_axis(axis, shape.len() + 1)?, Size::ZERO);
        let zero = self.graph.number(dtype, 0.0)?;
        self.graph.expand(&zero, &shape)
    }
}
