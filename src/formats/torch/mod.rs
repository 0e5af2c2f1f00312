//! Translates the graph that `torch.export` gives, each operator exactly or not at all.
//!
//! The graph has symbolic sizes. A translation is for one shape of batch, so every size is a plain number here.

mod aten;
mod call;
pub(crate) mod export;
mod numbers;

pub(crate) use aten::operators;

use std::sync::Arc;

use self::call::{Call, Item};
use self::export::{Argument, Export, Node};
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Fault, Result};
use crate::formats::Tensors;
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, listed};
use crate::formats::import::value::{Contents, Value};
use crate::ir::{DType, Dialect, Op, Place, Program, Shapes, State, Var, VarKind};

impl Export {
    /// Lists every operator that has no translation, each with the first place that calls it.
    pub fn check_operators(&self) -> Result<()> {
        let mut seen = HashSet::default();
        let unknown =
            self.nodes.iter().filter(|node| !aten::has(&node.target) && !numbers::has(&node.target));
        let refusal = |node: &Node| node.fault(aten::advice(&node.target).to_owned());
        let faults = Vec::from_iter(
            unknown.filter(|node| seen.insert(node.aten.as_ref().unwrap_or(&node.target))).map(refusal),
        );
        if faults.is_empty() { Ok(()) } else { Err(Error::with_faults(UNTRANSLATED, faults)) }
    }

    /// `constants` are the tensors that the model's code makes from literals.
    pub fn translate(&self, shapes: &Shapes, constants: &Tensors, state: State) -> Result<Program> {
        let mut walk = Walk::new(self, shapes, constants)?;
        for node in &self.nodes {
            walk.node(node).map_err(|why| Error::with_faults(UNTRANSLATED, vec![node.fault(why)]))?;
        }
        walk.finish(self).map_err(Error::program)?;
        let mut program = walk.graph.program;
        for op in &mut program.main.ops {
            op.origin.dialect = Dialect::Torch;
            op.unclamp();
        }
        program.take_state(state);
        Ok(program)
    }
}

const UNTRANSLATED: &str = "the model does something that halfpass cannot run";

impl Node {
    fn fault(&self, message: String) -> Fault {
        let module = self.module.as_ref().map_or_else(String::new, |module| format!(" in `{module}`"));
        // The author has called the one operator, and PyTorch has made others of it.
        let place = match self.aten.as_ref().filter(|aten| self.target.split('.').nth(1) != Some(aten)) {
            Some(aten) => format!("`{aten}` (as `{}`){module}", self.target),
            None => format!("`{}`{module}", self.target),
        };
        Fault { place, source: self.source.clone().unwrap_or_default(), message }
    }
}

struct Walk<'a> {
    graph: Graph,
    /// The results of each node, and the one value of each input, weight and constant.
    results: HashMap<&'a str, Vec<Item>>,
    /// The variables that depend on a trained parameter.
    trained: HashSet<String>,
}

impl<'a> Walk<'a> {
    fn new(export: &'a Export, shapes: &Shapes, constants: &'a Tensors) -> Result<Self> {
        let given =
            export.inputs.iter().map(|input| &input.name).chain(export.state.iter().map(|it| &it.name));
        let own = export.nodes.iter().map(|node| &node.name).chain(constants.keys());
        let results = export.outputs.iter().map(|(name, _)| name);
        let mut graph = Graph::default();
        graph.names = given.chain(own).chain(results).map(String::as_str).collect();
        let mut walk = Self { graph, results: HashMap::default(), trained: HashSet::default() };
        for input in &export.inputs {
            let shape = shapes.get(&input.name);
            let shape = shape.ok_or_else(|| Error::data(format!("the batch lacks `{}`", input.name)))?;
            walk.declare(&input.name, VarKind::Data, input.dtype.0, shape, false);
        }
        for weight in &export.state {
            let kind = if weight.is_parameter && weight.dtype.0.is_float() {
                VarKind::Param
            } else {
                VarKind::State
            };
            walk.declare(&weight.name, kind, weight.dtype.0, &weight.shape, weight.is_trained);
        }
        for (name, tensor) in constants {
            let value = Value::of_tensor(name, tensor.clone(), Contents::Constant);
            walk.results.insert(name, vec![Item::Tensor(value)]);
        }
        Ok(walk)
    }

    fn declare(&mut self, name: &'a str, kind: VarKind, dtype: DType, shape: &[usize], is_trained: bool) {
        let shape = shape.iter().map(|&size| Size::from(size as i64)).collect();
        let value = Value { name: name.to_owned(), dtype, shape, contents: Contents::Computed };
        let stop_gradient = kind == VarKind::Param && !is_trained;
        self.graph.program.main.declare(Var { stop_gradient, ..Var::new(name, kind, value.ty()) });
        self.trained.extend(is_trained.then(|| name.to_owned()));
        self.results.insert(name, vec![Item::Tensor(value)]);
    }

    fn item(&self, argument: &Argument) -> Outcome<Item> {
        Ok(match argument {
            Argument::None => Item::None,
            Argument::Bool(flag) => Item::Bool(*flag),
            Argument::Int(number) => Item::Int(*number),
            Argument::Float(text) => Item::Float(text.parse().map_err(|_| format!("`{text}` is no number"))?),
            Argument::Text(text) => Item::Text(text.clone()),
            Argument::List(items) => {
                Item::List(items.iter().map(|it| self.item(it)).collect::<Outcome<_>>()?)
            }
            Argument::Result(name, place) => {
                let results = self
                    .results
                    .get(name.as_str())
                    .and_then(|results| results.get(*place))
                    .filter(|item| !matches!(item, Item::None));
                results
                    .cloned()
                    .ok_or_else(|| format!("halfpass does not compute result {place} of `{name}`"))?
            }
        })
    }

    fn node(&mut self, node: &'a Node) -> Outcome<()> {
        let arguments = node.arguments.iter().chain(&node.defaults);
        let items =
            arguments.map(|(name, it)| Ok((name.as_str(), self.item(it)?))).collect::<Outcome<_>>()?;
        let call = Call::new(node, items, &self.trained);
        if numbers::has(&node.target) {
            self.results.insert(&node.name, vec![numbers::compute(&call)?]);
            return Ok(());
        }
        self.graph.begin(&node.name);
        let values = match &node.results[..] {
            // Our ops refuse some empty shapes, and there is nothing to compute.
            [only] if let Some(shape) = only.empty_shape() => {
                vec![self.graph.constant(only.dtype()?, &shape, &[])?]
            }
            _ => aten::translate(&mut self.graph, &call)
                .and_then(|values| call.check_all_read().map(|()| values))?,
        };
        let values = self.name_results(node, values)?;
        let first = self.graph.program.main.ops.len();
        self.graph.commit(Some(&node.name));
        let place =
            Place { module: node.module.clone(), source: node.source.clone(), aten: node.aten.clone() };
        let place = Arc::new(place);
        for op in &mut self.graph.program.main.ops[first..] {
            (op.place, op.node_type) = (Some(place.clone()), node.aten.clone());
            op.origin.without_autocast = node.without_autocast;
            if op.kind != "share_data" && op.inputs.names().any(|name| self.trained.contains(name)) {
                self.trained.extend(op.outputs.names().map(str::to_owned));
            }
        }
        let item = |value: Value| if value.name.is_empty() { Item::None } else { Item::Tensor(value) };
        self.results.insert(&node.name, values.into_iter().map(item).collect());
        Ok(())
    }

    /// Holds the results to the types that PyTorch gives them, and calls the first after the node.
    fn name_results(&mut self, node: &Node, mut values: Vec<Value>) -> Outcome<Vec<Value>> {
        for (value, theirs) in values.iter().zip(&node.results).filter(|(value, _)| !value.name.is_empty()) {
            let agrees = |(ours, theirs): (&Size, &Option<i64>)| theirs.is_none_or(|it| ours.base == it);
            let fits =
                value.rank() == theirs.shape.len() && value.shape.iter().zip(&theirs.shape).all(agrees);
            if !fits || theirs.dtype().is_ok_and(|dtype| dtype != value.dtype) {
                let ours = format!("{}{}", value.dtype, listed(&value.shape));
                return Err(format!(
                    "halfpass would give {ours}, and PyTorch another type; please report this"
                ));
            }
        }
        if let [only] = &values[..]
            && self.graph.pending_dtype(&only.name).is_some()
        {
            values = self.graph.name_outputs(values, std::slice::from_ref(&node.name))?;
        }
        Ok(values)
    }

    /// Names the loss and the other results, and writes the buffers last of all.
    fn finish(&mut self, export: &Export) -> Outcome<()> {
        self.graph.begin("result");
        let updated = HashSet::from_iter(export.updates.iter().map(|(name, _)| name.as_str()));
        let mut copies = Vec::new();
        for (name, argument) in export.outputs.iter().chain(&export.updates) {
            let Item::Tensor(mut value) = self.item(argument)? else {
                return Err(format!("`{name}` is no tensor"));
            };
            if let Some(dtype) = self.graph.program.main.var(name).and_then(Var::dtype) {
                value = self.graph.cast(&value, dtype)?;
            }
            // One buffer may get the old value of another.
            if updated.contains(value.name.as_str()) {
                value = self.graph.emit(Op::new("assign"), &[("X", &value)])?;
            }
            self.graph.place(&value)?;
            copies.push((name, value));
        }
        for (name, value) in copies {
            let op = Op::new("assign").input("X", &value.name).output("Out", name);
            let result = Value { name: name.clone(), ..value };
            self.graph.push(op, &Vec::from_iter(Some(result).filter(|_| !updated.contains(name.as_str()))));
        }
        self.graph.commit(None);
        let mut names = export.outputs.iter().map(|(name, _)| name.clone()).peekable();
        self.graph.program.loss = names.next_if(|name| name == "loss");
        self.graph.program.outputs = names.collect();
        Ok(())
    }
}
