//! Edits a graph to its plan, casting each value at most once per dtype.

use super::plan::{Need, Plan};
use super::signature::Signature;
use super::{nested_graphs, value_names};
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Result};
use crate::formats::onnx::Model;
use crate::formats::onnx::import::order;
use crate::formats::onnx::tensor::code_of;
use crate::formats::onnx::wire::{AttributeProto, GraphProto, NodeProto, damaged};
use crate::ir::{DType, Names, Program};

/// ONNX's number for an integer attribute.
const INT: i32 = 2;

/// What [`Model::retype`] did.
pub(crate) struct Retyped {
    /// What each of the original nodes now computes in, if that is fp32 or half.
    pub precisions: HashMap<String, DType>,
    /// The value that each new cast converts.
    pub cast_values: Vec<String>,
}

impl Model {
    /// The nodes that ONNX lets compute in `dtype` at the model's opset.
    pub fn nodes_that_take(&self, dtype: DType) -> HashSet<&str> {
        let takes = |node| Signature::of(node, self.opset).is_some_and(|row| row.allows(dtype, self.opset));
        self.nodes().filter(|(_, node)| takes(node)).map(|(name, _)| name).collect()
    }

    /// Whether a `Cast` can make this dtype at the model's opset.
    pub fn has_dtype(&self, dtype: DType) -> bool {
        Signature::of(&cast("", "", dtype), self.opset).is_some_and(|row| row.allows(dtype, self.opset))
    }

    /// Makes the named nodes compute in the given dtypes.
    ///
    /// `program` is the model's translation with its temporaries declared. Unless `half_weights` is set,
    /// initializers and constants are cast where they are used.
    pub fn retype(
        &mut self,
        program: &Program,
        chosen: &HashMap<&str, DType>,
        half_weights: bool,
    ) -> Result<Retyped> {
        let plan = Plan::new(self, program, chosen, half_weights)?;
        let mut editor = Editor::new(self, &plan);
        for index in order::sorted(self).map_err(|message| Error::file(&self.path, damaged(message)))? {
            editor.node(index, &self.node_names[index], self.graph.node[index].clone());
        }
        let mut initializer = self.graph.initializer.clone();
        for proto in &mut initializer {
            if let Some(tensor) = plan.tensors.get(proto.name()) {
                proto.hold(tensor);
            }
        }
        let mut value_info = self.graph.value_info.clone();
        for info in &mut value_info {
            if let Some(&dtype) = plan.new.get(info.name()).filter(|_| !plan.bound.contains(info.name()))
                && let Some(ty) = info.ty.as_mut().and_then(|ty| ty.tensor_type.as_mut())
            {
                ty.elem_type = Some(code_of(dtype));
            }
        }
        let settled = self.node_names.iter().zip(&plan.precisions);
        let precisions = settled.filter_map(|(name, &dtype)| Some((name.clone(), dtype?))).collect();
        let Editor { nodes, cast_values, .. } = editor;
        (self.node_names, self.graph.node) = nodes.into_iter().unzip();
        (self.graph.initializer, self.graph.value_info) = (initializer, value_info);
        Ok(Retyped { precisions, cast_values })
    }
}

struct Editor<'a> {
    plan: &'a Plan<'a>,
    value_names: Names,
    node_names: Names,
    /// Where a node writes a bound value that it now computes in another dtype.
    moved: HashMap<&'a str, String>,
    /// What holds a value in a dtype that it is not written in.
    copies: HashMap<(&'a str, DType), String>,
    /// The new graph's nodes, each with its name for reports.
    nodes: Vec<(String, NodeProto)>,
    cast_values: Vec<String>,
}

impl<'a> Editor<'a> {
    fn new(model: &'a Model, plan: &'a Plan<'a>) -> Self {
        let mut graphs: Vec<&GraphProto> = model.graph.node.iter().flat_map(nested_graphs).collect();
        graphs.push(&model.graph);
        let mut taken: Names = graphs.iter().flat_map(|graph| value_names(graph)).collect();
        let given = graphs.iter().flat_map(|graph| &graph.node).map(NodeProto::name);
        let node_names = given.chain(model.nodes().map(|(name, _)| name)).collect();
        let (mut moved, mut copies) = (HashMap::default(), HashMap::default());
        for value in model.graph.node.iter().flat_map(|node| &node.output).map(String::as_str) {
            if let Some(dtype) = plan.new.get(value).filter(|_| plan.bound.contains(value)) {
                moved.insert(value, taken.fresh(&format!("{value}.cast_{dtype}")));
                copies.insert((value, plan.old[value]), value.to_owned());
            }
        }
        Self {
            plan,
            value_names: taken,
            node_names,
            moved,
            copies,
            nodes: Vec::new(),
            cast_values: Vec::new(),
        }
    }

    fn node(&mut self, index: usize, name: &str, mut node: NodeProto) {
        let plan = self.plan;
        let precision = plan.precisions[index];
        node.input.clear();
        for (value, need) in plan.reads(index) {
            let input = match need {
                Need::Exactly(dtype) => self.copy_in(value, dtype),
                // Casting the second input only to show its type would be waste.
                Need::Like(dtype) if plan.dtype(value) != Some(dtype) => {
                    node.op_type = Some("Cast".to_owned());
                    node.attribute.push(cast_target(dtype));
                    continue;
                }
                Need::Any | Need::Like(_) => self.home(value),
            };
            node.input.push(input);
        }
        if let Some(tensor) = node.output.first().and_then(|value| plan.tensors.get(value.as_str())) {
            node.hold(tensor);
        }
        if let ("Cast", Some(dtype)) = (node.op_type(), precision) {
            node.attribute
                .iter_mut()
                .filter(|attr| attr.name() == "to")
                .for_each(|to| *to = cast_target(dtype));
        }
        let outputs = node.output.clone();
        node.output = outputs.iter().map(|value| self.home(value)).collect();
        // The model's own cast serves as well as a new one.
        if let ("Cast", Some(dtype), Some(result)) = (node.op_type(), precision, node.output.first())
            && let Some((value, _)) = plan.reads(index).next()
        {
            self.copies.entry((value, dtype)).or_insert_with(|| result.clone());
        }
        self.nodes.push((name.to_owned(), node));
        for value in outputs {
            if self.moved.contains_key(value.as_str()) {
                self.add_cast(&value, &value, plan.old[value.as_str()]);
            }
        }
    }

    /// The name that a value is stored or written under.
    fn home(&self, value: &str) -> String {
        self.moved.get(value).map_or(value, String::as_str).to_owned()
    }

    /// The name that holds a value in `dtype`, cast now if there is none yet.
    fn copy_in(&mut self, value: &'a str, dtype: DType) -> String {
        if self.plan.dtype(value) == Some(dtype) {
            return self.home(value);
        }
        if let Some(copy) = self.copies.get(&(value, dtype)) {
            return copy.clone();
        }
        let copy = self.value_names.fresh(&format!("{value}.cast_{dtype}"));
        self.add_cast(value, &copy, dtype);
        self.copies.insert((value, dtype), copy.clone());
        copy
    }

    fn add_cast(&mut self, value: &str, result: &str, dtype: DType) {
        let name = self.node_names.fresh(&format!("{value}.to_{dtype}"));
        let node = NodeProto { name: Some(name.clone()), ..cast(&self.home(value), result, dtype) };
        self.nodes.push((name, node));
        self.cast_values.push(value.to_owned());
    }
}

fn cast(input: &str, output: &str, dtype: DType) -> NodeProto {
    NodeProto {
        op_type: Some("Cast".to_owned()),
        input: vec![input.to_owned()],
        output: vec![output.to_owned()],
        attribute: vec![cast_target(dtype)],
        ..NodeProto::default()
    }
}

fn cast_target(dtype: DType) -> AttributeProto {
    let (name, to) = (Some("to".to_owned()), Some(code_of(dtype).into()));
    AttributeProto { name, kind: Some(INT), i: to, ..AttributeProto::default() }
}
