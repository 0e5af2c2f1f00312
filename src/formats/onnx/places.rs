//! Where each node was made, from what PyTorch's two exporters leave in a model.

use std::sync::Arc;

use super::Model;
use super::wire::{GraphProto, NodeProto};
use crate::collections::{HashMap, HashSet};
use crate::formats::stack;
use crate::ir::{Place, common_module};

impl Model {
    /// By the node's name.
    pub(super) fn places(&self) -> HashMap<&str, Arc<Place>> {
        let weights = self.initializers().map(|tensor| tensor.name()).collect();
        let scopes = scopes(self, &weights);
        let mut reader = Reader { model: self, weights, scopes, places: HashMap::default() };
        reader.graph(&self.graph, &Place::default());
        reader.places
    }

    /// The node of the file that stands for this one: itself, or the call of its function.
    fn in_file<'a>(&'a self, node: &'a NodeProto) -> &'a NodeProto {
        self.callers.get(node.name()).map_or(node, Arc::as_ref)
    }
}

struct Reader<'a> {
    model: &'a Model,
    weights: HashSet<&'a str>,
    scopes: HashMap<&'a str, String>,
    places: HashMap<&'a str, Arc<Place>>,
}

impl<'a> Reader<'a> {
    /// `outer` is the place of the node that owns the graph.
    fn graph(&mut self, graph: &'a GraphProto, outer: &Place) {
        let mut stated = Vec::from_iter(graph.node.iter().map(|node| self.stated(node)));
        fill_gaps(&mut stated);
        for (node, place) in graph.node.iter().zip(stated) {
            let mut place = place.unwrap_or_else(|| outer.clone());
            // A branch of `torch.cond` is traced on its own, as if it were a whole model.
            place.module = place.module.or_else(|| outer.module.clone());
            node.subgraphs().for_each(|body| self.graph(body, &place));
            self.places.extend(place.shared().map(|place| (node.name(), place)));
        }
    }

    /// `None` if the file says nothing. A node of the model's own `forward` has a place without a module.
    fn stated(&self, node: &NodeProto) -> Option<Place> {
        // Many modules may call one function, so only the call knows the module.
        let call = self.model.in_file(node);
        let scoped = || {
            // A call has the scope of its function's last node, but its module holds all the weights that it passes.
            let mut passed = owners(call, &self.weights).filter(|_| call.name() != node.name());
            let module = self.scopes.get(scope(call)?)?.as_str();
            Some(passed.try_fold(module, common_module).unwrap_or_default().to_owned())
        };
        let module = exported_module(call).or_else(scoped).or_else(|| exported_module(node));
        let source =
            [node, call].into_iter().find_map(|node| match property(node, "pkg.torch.onnx.stack_trace") {
                Some(trace) => stack::source(trace.lines()),
                None => stack::traced_source(node.doc_string()),
            });
        let aten = aten(call).or_else(|| aten(node)).map(str::to_owned);
        // A layer that a batch norm was folded into has the norm's labels, but still its own weight.
        if node.is_one_of("Conv ConvTranspose Gemm")
            && aten.as_ref().is_some_and(|it| it.contains("batch_norm"))
        {
            let module = owners(node, &self.weights).next().map(str::to_owned).or(module);
            return Some(Place { module, source, aten: None });
        }
        let is_stated = module.is_some() || source.is_some() || aten.is_some();
        is_stated.then(|| Place { module: module.filter(|path| !path.is_empty()), source, aten })
    }
}

/// An optimiser's nodes say nothing. Nodes are in the order of the calls, so one between two of a module is its own.
fn fill_gaps(places: &mut [Option<Place>]) {
    let stated = Vec::from_iter((0..places.len()).filter(|&index| places[index].is_some()));
    for pair in stated.windows(2).filter(|pair| pair[1] > pair[0] + 1) {
        let [before, after] = [pair[0], pair[1]].map(|index| places[index].as_ref()?.module.as_deref());
        let module = before.zip(after).and_then(|(before, after)| common_module(before, after));
        let place = module.map(|module| Place { module: Some(module.to_owned()), ..Place::default() });
        places[pair[0] + 1..pair[1]].fill(place);
    }
}

fn property<'a>(node: &'a NodeProto, key: &str) -> Option<&'a str> {
    node.metadata_props.iter().find(|entry| entry.key() == key).map(|entry| entry.value())
}

/// Both properties list the modules from the outermost, and end with the FX node.
fn exported_module(node: &NodeProto) -> Option<String> {
    // Such as `['', 'blocks.0', 'blocks.0.fc', 'linear']`.
    let listed = || {
        let list = property(node, "pkg.torch.onnx.name_scopes")?.strip_prefix("['")?.strip_suffix("']")?;
        list.rsplit("', '").nth(1)
    };
    // Such as `: Net/blocks.0: Block/blocks.0.fc: Linear/linear: aten.linear.default`.
    let spelt = || Some(property(node, "namespace")?.rsplit('/').nth(1)?.rsplit_once(": ")?.0);
    let path = listed().or_else(spelt)?;
    Some(if path.contains("slice(") { without_slices(path) } else { path.to_owned() })
}

/// A loop over `self.layers[2:]` is traced as `layers.slice(2, None, None).0`, which is `layers.2`.
fn without_slices(path: &str) -> String {
    let (mut atoms, mut slice) = (Vec::new(), None);
    for atom in path.split('.').filter(|atom| *atom != "_modules") {
        if let Some(bounds) = atom.strip_prefix("slice(").and_then(|rest| rest.strip_suffix(')')) {
            let bound = |at, default| match bounds.split(", ").nth(at)? {
                "None" => Some(default),
                number => number.parse::<u32>().ok(),
            };
            slice = Some(bound(0, 0).zip(bound(2, 1)));
            continue;
        }
        match (slice.take(), atom.parse::<u32>()) {
            (Some(Some((start, step))), Ok(index)) => {
                atoms.push((u64::from(start) + u64::from(step) * u64::from(index)).to_string());
            }
            // It counts from an end that the file does not give.
            (Some(None), Ok(_)) => break,
            _ => atoms.push(atom.to_owned()),
        }
    }
    atoms.join(".")
}

fn aten(node: &NodeProto) -> Option<&str> {
    let called =
        || property(node, "pkg.torch.onnx.fx_node")?.split_once("[target=torch.ops.")?.1.split(']').next();
    let spelt = || Some(property(node, "namespace")?.rsplit_once(": ")?.1);
    let mut targets = called().into_iter().chain(spelt());
    targets
        .find_map(|target| target.strip_prefix("aten.").or(target.strip_prefix("prims."))?.split('.').next())
        .filter(|name| !name.is_empty())
}

/// The older exporter names a node `/encoder/layer.0/attention/MatMul`; this is all before the last slash.
fn scope(node: &NodeProto) -> Option<&str> {
    node.name().starts_with('/').then(|| node.name().rsplit_once('/'))?.map(|(scope, _)| scope)
}

/// The modules that the weights which a node reads are named after.
fn owners<'a>(node: &'a NodeProto, weights: &HashSet<&str>) -> impl Iterator<Item = &'a str> {
    let read = node.input.iter().filter(|name| weights.contains(name.as_str()));
    read.filter_map(|name| Some(name.rsplit_once('.')?.0))
}

/// The module of each scope.
///
/// A scope lists only the modules that were called, so it lacks a `ModuleDict`, and the second call of `relu` is
/// `relu_1`. The names of the weights that are read in it settle both.
fn scopes<'a>(model: &'a Model, weights: &HashSet<&str>) -> HashMap<&'a str, String> {
    let scoped = || model.nodes().filter_map(|node| Some((scope(model.in_file(node))?, node)));
    let mut known: HashMap<&str, &str> = HashMap::default();
    for (scope, node) in scoped() {
        for owner in owners(node, weights) {
            known.extend(alignment(scope, owner).unwrap_or_default());
        }
    }
    let mut modules: HashMap<&str, String> = HashMap::default();
    for (scope, _) in scoped() {
        if modules.contains_key(scope) {
            continue;
        }
        let is_count = |(_, count): &(&str, &str)| count.parse::<u32>().is_ok() && !known.contains_key(scope);
        let first_call = scope.rsplit_once('_').filter(is_count).and_then(|(first, _)| modules.get(first));
        let module = first_call.cloned().unwrap_or_else(|| {
            steps(scope).fold(String::new(), |path, (scope, step)| match known.get(scope) {
                Some(&known) => known.to_owned(),
                None if path.is_empty() => step.to_owned(),
                None => format!("{path}.{step}"),
            })
        });
        modules.insert(scope, module);
    }
    modules
}

/// Each scope down to this one, with what it adds to the path. A `Sequential`'s child repeats its name: `/fc/fc.0`.
fn steps(scope: &str) -> impl Iterator<Item = (&str, &str)> {
    let (mut end, mut previous) = (0, "");
    scope.split('/').skip(1).map(move |name| {
        let index = name.strip_prefix(previous).and_then(|rest| rest.strip_prefix('.'));
        let step = index.filter(|index| index.starts_with(|c: char| c.is_ascii_digit())).unwrap_or(name);
        (end, previous) = (end + 1 + name.len(), name);
        (&scope[..end], step)
    })
}

/// The module of each scope down to this one, if they lie in order on the path of a weight's `owner` and end there.
fn alignment<'a>(scope: &'a str, owner: &'a str) -> Option<Vec<(&'a str, &'a str)>> {
    let steps = Vec::from_iter(steps(scope));
    let (mut pairs, mut rest) = (Vec::new(), owner);
    for (scope, step) in steps.into_iter().rev() {
        let before = loop {
            match rest.strip_suffix(step).filter(|before| before.is_empty() || before.ends_with('.')) {
                Some(before) => break before,
                None if pairs.is_empty() => return None,
                None => rest = rest.rsplit_once('.')?.0,
            }
        };
        pairs.push((scope, rest));
        rest = before.trim_end_matches('.');
    }
    Some(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::onnx::wire::Entry;

    fn node(key: &str, value: &str) -> NodeProto {
        let entry = Entry { key: Some(key.to_owned()), value: Some(value.to_owned()) };
        NodeProto { metadata_props: vec![entry], ..NodeProto::default() }
    }

    #[test]
    fn each_property_serves_alone_and_a_malformed_one_says_nothing() {
        let spelt = node("namespace", ": m.Net/a.0: m.Block/a.0.fc: nn.Linear/linear_1: aten.linear.default");
        assert_eq!((exported_module(&spelt).as_deref(), aten(&spelt)), (Some("a.0.fc"), Some("linear")));
        let sliced = node("pkg.torch.onnx.name_scopes", "['', 'a.slice(1, None, 2)._modules.3.fc', 'add']");
        assert_eq!(exported_module(&sliced).as_deref(), Some("a.7.fc"));
        assert_eq!(without_slices("a.slice(-2, None, None).0.fc"), "a");
        for key in ["namespace", "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.fx_node"] {
            for value in ["", "['", "['']", "['add']", "é/é", "[target=torch.ops.aten.", "add: operator.add"]
            {
                let node = node(key, value);
                assert_eq!((exported_module(&node), aten(&node)), (None, None), "{key}: {value}");
            }
        }
    }

    #[test]
    fn a_node_that_says_nothing_is_in_the_module_that_holds_both_its_neighbours() {
        let of = |module: &str| Some(Place { module: Some(module.to_owned()), ..Place::default() });
        let mut places = [None, of("a.fc1"), None, of("a.fc12"), None, of("b"), None];
        fill_gaps(&mut places);
        assert_eq!(places, [None, of("a.fc1"), of("a"), of("a.fc12"), None, of("b"), None]);
    }
}
