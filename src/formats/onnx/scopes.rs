//! The bodies of `If`, `Loop` and `Scan` nodes, and names that are unique across all of them.
//!
//! Two branches may well both call their result `out`. While a model is in memory such names are told apart, so that
//! nothing else needs to know of scopes.

use super::wire::{GraphProto, NodeProto};
use crate::collections::{HashMap, HashSet};
use crate::ir::Names;

impl NodeProto {
    /// The bodies of an `If`, `Loop` or `Scan`.
    pub fn subgraphs(&self) -> impl Iterator<Item = &GraphProto> {
        self.attribute.iter().flat_map(|attr| attr.g.as_deref().into_iter().chain(&attr.graphs))
    }

    pub fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut GraphProto> {
        self.attribute.iter_mut().flat_map(|attr| attr.g.as_deref_mut().into_iter().chain(&mut attr.graphs))
    }

    /// The nodes in its bodies, at any depth.
    pub fn inner_nodes(&self) -> impl Iterator<Item = &NodeProto> {
        self.subgraphs().flat_map(GraphProto::all_nodes)
    }
}

impl GraphProto {
    /// This graph, then the bodies inside it, at any depth.
    pub fn all_graphs(&self) -> Vec<&GraphProto> {
        let (mut graphs, mut next) = (vec![self], 0);
        while let Some(&graph) = graphs.get(next) {
            graphs.extend(graph.node.iter().flat_map(NodeProto::subgraphs));
            next += 1;
        }
        graphs
    }

    pub fn all_nodes(&self) -> impl Iterator<Item = &NodeProto> {
        self.all_graphs().into_iter().flat_map(|graph| &graph.node)
    }

    /// Edits this graph, then each body inside it.
    pub fn visit_mut(&mut self, edit: &mut impl FnMut(&mut GraphProto)) {
        edit(self);
        self.node.iter_mut().flat_map(NodeProto::subgraphs_mut).for_each(|body| body.visit_mut(edit));
    }

    /// The values that it has before any node runs.
    pub fn given(&self) -> impl Iterator<Item = &str> {
        let sparse = self.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_ref());
        let initializers = self.initializer.iter().chain(sparse).map(|tensor| tensor.name());
        initializers.chain(self.input.iter().map(|input| input.name()))
    }

    /// Those, and what its own nodes write.
    pub fn defined(&self) -> impl Iterator<Item = &str> {
        let written = self.node.iter().flat_map(|node| &node.output).map(String::as_str);
        self.given().chain(written).filter(|name| !name.is_empty())
    }

    /// Every value name that it mentions, in its bodies too.
    pub fn all_values(&self) -> impl Iterator<Item = &str> {
        self.all_graphs().into_iter().flat_map(|graph| {
            let declared = graph.output.iter().chain(&graph.value_info).map(|value| value.name());
            let read = graph.node.iter().flat_map(|node| &node.input).map(String::as_str);
            graph.defined().chain(declared).chain(read)
        })
    }

    /// Replaces each value that has an alias, in its bodies too.
    pub fn rename_values(&mut self, aliases: &HashMap<String, String>) {
        self.visit_mut(&mut |graph| {
            let infos = graph.input.iter_mut().chain(&mut graph.output).chain(&mut graph.value_info);
            let sparse = graph.sparse_initializer.iter_mut().filter_map(|sparse| sparse.values.as_mut());
            let stored = graph.initializer.iter_mut().chain(sparse).map(|tensor| &mut tensor.name);
            let used = graph.node.iter_mut().flat_map(|node| node.input.iter_mut().chain(&mut node.output));
            for name in infos.map(|info| &mut info.name).chain(stored).flatten().chain(used) {
                aliases.get(name).into_iter().for_each(|alias| name.clone_from(alias));
            }
        });
    }
}

/// What the file calls the values and nodes that have another name in memory.
#[derive(Debug, Clone, Default)]
pub(super) struct FileNames {
    values: HashMap<String, String>,
    nodes: HashMap<String, Option<String>>,
}

impl FileNames {
    /// Gives every value and node of a graph a name of its own. The outermost, and then the first, keeps its name.
    pub fn make_unique(&mut self, graph: &mut GraphProto) {
        self.name_nodes(graph);
        if graph.node.iter().flat_map(NodeProto::subgraphs).next().is_none() {
            return;
        }
        let (mut names, mut seen): (Names, HashSet<String>) =
            (graph.all_values().collect(), HashSet::default());
        graph.visit_mut(&mut |graph| {
            let mut aliases = HashMap::default();
            for name in graph.defined().filter(|name| seen.contains(*name)) {
                aliases.entry(name.to_owned()).or_insert_with(|| names.fresh(name));
            }
            seen.extend(graph.defined().map(str::to_owned));
            if !aliases.is_empty() {
                graph.rename_values(&aliases);
            }
            for (old, new) in aliases {
                self.values.insert(new, self.values.get(&old).cloned().unwrap_or(old));
            }
        });
    }

    /// A node that has no name, or repeats one, is called after its type and its place in the file.
    fn name_nodes(&mut self, graph: &mut GraphProto) {
        let given: HashSet<String> = graph.all_nodes().map(|node| node.name().to_owned()).collect();
        let (mut seen, mut places) = (HashSet::default(), 0..);
        graph.visit_mut(&mut |graph| {
            for (node, place) in graph.node.iter_mut().zip(&mut places) {
                if node.name().is_empty() || !seen.insert(node.name().to_owned()) {
                    let mut name = format!("{}_{place}", node.op_type());
                    while given.contains(&name) {
                        name.push('_');
                    }
                    self.nodes.insert(name.clone(), node.name.replace(name));
                }
            }
        });
    }

    pub fn restore(&self, graph: &mut GraphProto) {
        graph.rename_values(&self.values);
        graph.visit_mut(&mut |graph| {
            for node in &mut graph.node {
                self.nodes.get(node.name()).into_iter().for_each(|name| node.name.clone_from(name));
            }
        });
    }
}
