//! Edits a graph to its plan, casting each value at most once per dtype.

use std::borrow::Cow;

use super::plan::{Need, Plan, Precisions};
use crate::collections::HashMap;
use crate::error::{Error, Result};
use crate::formats::onnx::Model;
use crate::formats::onnx::import::order;
use crate::formats::onnx::tensor::code_of;
use crate::formats::onnx::wire::{AttributeProto, GraphProto, NodeProto, damaged};
use crate::ir::{DType, Names};

impl Model {
    /// Edits the graph to the rewrite's decisions, and returns the value that each new cast converts.
    pub fn retype(&mut self, decided: &Precisions) -> Result<Vec<String>> {
        let model = self.inlined()?;
        let (graph, cast_values) = {
            let plan = Plan::new(&model, decided)?;
            let mut editor = Editor::new(&model, &plan);
            let graph =
                editor.graph(&model.graph).map_err(|message| Error::file(&self.path, damaged(message)))?;
            (graph, editor.cast_values)
        };
        if let Cow::Owned(inlined) = model {
            *self = inlined;
        }
        self.graph = graph;
        Ok(cast_values)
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
    /// The new nodes of each open graph, outermost first.
    nodes: Vec<Vec<NodeProto>>,
    /// Which of those graphs defines each value. Its casts go there, so that all bodies and passes share them.
    depths: HashMap<&'a str, usize>,
    cast_values: Vec<String>,
}

impl<'a> Editor<'a> {
    fn new(model: &'a Model, plan: &'a Plan<'a>) -> Self {
        let mut taken: Names = model.graph.all_values().collect();
        let node_names = model.nodes().map(NodeProto::name).collect();
        let (mut moved, mut copies) = (HashMap::default(), HashMap::default());
        for value in model.nodes().flat_map(|node| &node.output).map(String::as_str) {
            if let (Some(dtype), Some(&bound)) = (plan.dtype(value), plan.bound.get(value))
                && dtype != bound
            {
                moved.insert(value, taken.fresh(&format!("{value}.cast_{dtype}")));
                copies.insert((value, bound), value.to_owned());
            }
        }
        Self {
            plan,
            value_names: taken,
            node_names,
            moved,
            copies,
            nodes: Vec::new(),
            depths: HashMap::default(),
            cast_values: Vec::new(),
        }
    }

    fn graph(&mut self, graph: &'a GraphProto) -> Result<GraphProto, String> {
        let (plan, depth) = (self.plan, self.nodes.len());
        self.depths.extend(graph.defined().map(|value| (value, depth)));
        self.nodes.push(Vec::new());
        order::sorted(graph, depth > 0)?.into_iter().try_for_each(|index| self.node(&graph.node[index]))?;
        let mut edited = GraphProto { node: self.nodes.pop().unwrap_or_default(), ..graph.clone() };
        for proto in &mut edited.initializer {
            if let Some(tensor) = plan.tensors.get(proto.name()) {
                proto.hold(tensor);
            }
        }
        for info in edited.value_info.iter_mut().chain(&mut edited.input).chain(&mut edited.output) {
            if let Some(&dtype) = plan.bound.get(info.name()).or(plan.new.get(info.name()))
                && let Some(ty) = info.ty.as_mut().and_then(|ty| ty.tensor_type.as_mut())
            {
                ty.elem_type = Some(code_of(dtype));
            }
        }
        Ok(edited)
    }

    fn node(&mut self, old: &'a NodeProto) -> Result<(), String> {
        let (plan, depth, mut node) = (self.plan, self.nodes.len() - 1, old.clone());
        let precision = plan.precision(old);
        if plan.opened.contains(old.name()) {
            for (edited, body) in node.subgraphs_mut().zip(old.subgraphs()) {
                *edited = self.graph(body)?;
            }
        }
        node.input.clear();
        for (value, need) in plan.reads(old) {
            let input = match need {
                Need::Exactly(dtype) => self.copy_in(value, dtype),
                // Casting the second input only to show its type would be waste.
                Need::Like(dtype) if plan.dtype(value) != Some(dtype) => {
                    node.op_type = Some("Cast".to_owned());
                    node.attribute.push(cast_target(dtype));
                    continue;
                }
                Need::Any | Need::Like(_) => self.stored_name(value),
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
        node.output = outputs.iter().map(|value| self.stored_name(value)).collect();
        // The model's own cast serves as well as a new one.
        if let ("Cast", Some(dtype), Some(result)) = (node.op_type(), precision, node.output.first())
            && let Some((value, _)) = plan.reads(old).next()
            && self.depths.get(value) == Some(&depth)
        {
            self.copies.entry((value, dtype)).or_insert_with(|| result.clone());
        }
        self.nodes[depth].push(node);
        for value in outputs {
            if self.moved.contains_key(value.as_str()) {
                self.add_cast(&value, &value, plan.bound[value.as_str()]);
            }
        }
        Ok(())
    }

    /// The name that a value is stored or written under.
    fn stored_name(&self, value: &str) -> String {
        self.moved.get(value).map_or(value, String::as_str).to_owned()
    }

    /// The name that holds a value in `dtype`, cast now if there is none yet.
    fn copy_in(&mut self, value: &'a str, dtype: DType) -> String {
        if self.plan.dtype(value) == Some(dtype) {
            return self.stored_name(value);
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
        let node = NodeProto { name: Some(name), ..cast(&self.stored_name(value), result, dtype) };
        let innermost = self.nodes.len() - 1;
        self.nodes[self.depths.get(value).map_or(innermost, |&depth| depth.min(innermost))].push(node);
        self.cast_values.push(value.to_owned());
    }
}

pub(super) fn cast(input: &str, output: &str, dtype: DType) -> NodeProto {
    NodeProto { attribute: vec![cast_target(dtype)], ..NodeProto::new("Cast", &[input], output) }
}

fn cast_target(dtype: DType) -> AttributeProto {
    AttributeProto::int("to", code_of(dtype).into())
}
