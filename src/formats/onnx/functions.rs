//! Replaces the calls of a model's own functions by their nodes.

use std::borrow::Cow;
use std::sync::Arc;

use super::Model;
use super::wire::{AttributeProto, FunctionProto, GraphProto, NodeProto, is_standard_domain};
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Result};
use crate::formats::limits::excerpt;
use crate::ir::Names;

/// How deep calls and bodies may nest. A function that calls itself passes it.
const DEEPEST: usize = 64;
/// How many nodes all calls together may become.
const MOST_NODES: usize = 500_000;

type Functions<'a> = HashMap<(&'a str, &'a str, &'a str), &'a FunctionProto>;

impl Model {
    /// The model without calls. A function's nodes and values get names that start with that of the call.
    pub(super) fn inlined(&self) -> Result<Cow<'_, Self>> {
        let key = |function| (FunctionProto::domain(function), function.name(), function.overload());
        let functions: Functions = self.header.functions.iter().map(|it| (key(it), it)).collect();
        if functions.is_empty() || self.nodes().all(|node| called(&functions, node).is_none()) {
            return Ok(Cow::Borrowed(self));
        }
        let mut inliner = Inliner {
            functions,
            values: self.graph.all_values().collect(),
            nodes: self.nodes().map(NodeProto::name).collect(),
            made: 0,
            callers: Vec::new(),
        };
        let mut model = self.clone();
        inliner.inline(&mut model.graph, 0).map_err(|message| Error::file(&self.path, message))?;
        model.callers.extend(inliner.callers);
        model.file_names.make_unique(&mut model.graph);
        let domain = |name: &str| if is_standard_domain(name) { String::new() } else { name.to_owned() };
        let mut imported: HashSet<String> =
            self.header.opset_import.iter().map(|it| domain(it.domain())).collect();
        let needed = self.header.functions.iter().flat_map(|function| &function.opset_import);
        model.header.opset_import.extend(needed.filter(|set| imported.insert(domain(set.domain()))).cloned());
        Ok(Cow::Owned(model))
    }
}

fn called<'a>(functions: &Functions<'a>, node: &NodeProto) -> Option<&'a FunctionProto> {
    functions.get(&(node.domain(), node.op_type(), node.overload())).copied()
}

struct Inliner<'a> {
    functions: Functions<'a>,
    values: Names,
    nodes: Names,
    made: usize,
    /// Inner calls come before the calls around them.
    callers: Vec<(String, Arc<NodeProto>)>,
}

impl Inliner<'_> {
    fn inline(&mut self, graph: &mut GraphProto, depth: usize) -> Result<(), String> {
        for mut node in std::mem::take(&mut graph.node) {
            if depth > DEEPEST || self.made > MOST_NODES {
                return Err(format!(
                    "node `{}`: its functions nest more than {DEEPEST} deep, or make more than {MOST_NODES} nodes; \
                     see whether one calls itself",
                    excerpt(node.name())
                ));
            }
            if let Some(function) = called(&self.functions, &node) {
                let mut body = self.instance(function, &node);
                self.made += 1 + body.all_nodes().count();
                self.inline(&mut body, depth + 1)?;
                let call = Arc::new(node);
                self.callers.extend(body.all_nodes().map(|it| (it.name().to_owned(), Arc::clone(&call))));
                graph.node.append(&mut body.node);
            } else {
                node.subgraphs_mut().try_for_each(|body| self.inline(body, depth + 1))?;
                graph.node.push(node);
            }
        }
        Ok(())
    }

    /// The function's nodes as they are for one call.
    fn instance(&mut self, function: &FunctionProto, call: &NodeProto) -> GraphProto {
        let mut body = GraphProto { node: function.node.clone(), ..GraphProto::default() };
        // An input that the call leaves out has the empty name.
        let given = call.input.iter().cloned().chain(std::iter::repeat(String::new()));
        let mut aliases: HashMap<String, String> = function.input.iter().cloned().zip(given).collect();
        let mut copies = Vec::new();
        for (own, wanted) in function.output.iter().zip(&call.output).filter(|(_, it)| !it.is_empty()) {
            match aliases.get(own) {
                Some(source) => copies.push(standard("Identity", vec![source.clone()], wanted)),
                None => _ = aliases.insert(own.clone(), wanted.clone()),
            }
        }
        for name in body.all_values().filter(|name| !name.is_empty()) {
            let fresh = || self.values.fresh(&format!("{}/{name}", call.name()));
            aliases.entry(name.to_owned()).or_insert_with(fresh);
        }
        body.rename_values(&aliases);
        body.node.extend(copies);
        body.visit_mut(&mut |graph| {
            // The file has one tensor for all calls, so no call can train it.
            let constants = graph.initializer.drain(..).map(|tensor| {
                let mut node = standard("Constant", Vec::new(), tensor.name());
                node.attribute.push(AttributeProto::tensor("value", Box::new(tensor)));
                node
            });
            graph.node.splice(..0, constants);
            for node in &mut graph.node {
                let own = if node.name().is_empty() { node.op_type() } else { node.name() };
                node.name = Some(self.nodes.fresh(&format!("{}/{own}", call.name())));
            }
        });
        pass_attributes(&mut body, function, call);
        body
    }
}

/// Gives each attribute that refers to one of the function's its value, or drops it if it has none.
fn pass_attributes(graph: &mut GraphProto, function: &FunctionProto, call: &NodeProto) {
    for node in &mut graph.node {
        node.subgraphs_mut().for_each(|body| pass_attributes(body, function, call));
        node.attribute.retain_mut(|attr| {
            let source = attr.ref_attr_name();
            if source.is_empty() {
                return true;
            }
            let default = || function.attribute_proto.iter().find(|default| default.name() == source);
            let Some(value) = call.attr(source).or_else(default) else { return false };
            *attr = AttributeProto { name: attr.name.take(), ..value.clone() };
            true
        });
    }
}

fn standard(kind: &str, input: Vec<String>, output: &str) -> NodeProto {
    NodeProto {
        op_type: Some(kind.to_owned()),
        input,
        output: vec![output.to_owned()],
        ..NodeProto::default()
    }
}
