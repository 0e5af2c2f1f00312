//! One pass over the nodes, with a size for every symbolic axis.

mod bodies;
mod branch;
mod carry;
mod rounding;

use self::bodies::Stop;
use self::rounding::round_once;
use super::axes::{Supplied, Symbols, axes, declared_type, sized};
use super::nodes::{self, Item, Node, Translate};
use super::{order, weights};
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Result};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Contents, Value};
use crate::formats::limits::{self, excerpt};
use crate::formats::onnx::Model;
use crate::formats::onnx::dtypes::Dtypes;
use crate::formats::onnx::signature::measures;
use crate::formats::onnx::wire::{NodeProto, ValueInfoProto};
use crate::ir::{DType, Program, TensorType, Var, VarKind};

pub(super) struct Translation {
    pub program: Program,
    /// How many nodes became unknown ops.
    pub refused: usize,
    /// The floats that were folded from integers.
    pub counts: HashSet<String>,
}

struct Walk<'a> {
    model: &'a Model,
    symbols: &'a Symbols,
    supplied: &'a Supplied,
    dtypes: &'a Dtypes<'a>,
    graph: Graph,
    /// The tensors whose type is known, by the graph's names for them.
    values: HashMap<String, Value>,
    /// The latest variable for each result of a node. In a loop, only the first pass has the graph's own name.
    variables: HashMap<&'a str, String>,
    sequences: HashMap<&'a str, Vec<Value>>,
    declared: HashMap<&'a str, &'a ValueInfoProto>,
    /// What any node reads, and the graph's outputs.
    used: HashSet<&'a str>,
    counts: HashSet<String>,
    /// Results of untranslated nodes whose sizes are unknown, and all that follows from them.
    doubtful: HashSet<&'a str>,
    /// Likely types for those. Nodes are tried on them, only so that all that cannot be translated is reported at once.
    guesses: HashMap<&'a str, Value>,
    refused: usize,
    /// How many bodies are open, and how many ops there were before the outermost.
    depth: usize,
    ops_before_bodies: usize,
    /// How many nodes of bodies have been translated.
    unrolled: usize,
}

impl Translation {
    pub fn of(
        model: &Model,
        dtypes: &Dtypes,
        order: &[usize],
        symbols: &Symbols,
        supplied: &Supplied,
    ) -> Result<Self> {
        let failed = |message: String| Error::file(&model.path, message);
        let mut walk = Walk::new(model, dtypes, symbols, supplied);
        let initial = weights::declare(model, &mut walk.graph)?;
        model.fed_inputs().try_for_each(|input| walk.feed(input)).map_err(failed)?;
        walk.values.extend(initial.into_iter().map(|value| (value.name.clone(), value)));
        let mut writers = HashMap::default();
        for &index in order {
            let node = &model.graph.node[index];
            writers.extend(node.output.iter().map(|output| (output.as_str(), node.name())));
            walk.node(node)
                .map_err(|message| failed(format!("node `{}`: {message}", excerpt(node.name()))))?;
            limits::OPS.check(walk.graph.program.main.ops.len()).map_err(failed)?;
        }
        for output in model.graph.output.iter().map(|output| output.name()) {
            walk.graph.begin(output);
            walk.place(output).map_err(failed)?;
            walk.graph.commit(writers.get(output).copied());
            walk.graph.program.outputs.push(output.to_owned());
        }
        weights::drop_unread(&mut walk.graph);
        Ok(Self { program: walk.graph.program, refused: walk.refused, counts: walk.counts })
    }
}

impl<'a> Walk<'a> {
    fn new(model: &'a Model, dtypes: &'a Dtypes, symbols: &'a Symbols, supplied: &'a Supplied) -> Self {
        let (graphs, mut graph) = (model.graph.all_graphs(), Graph::default());
        graph.names = graphs.iter().flat_map(|graph| graph.defined()).collect();
        graph.stored = model.stored().map(str::to_owned).collect();
        let infos = graphs.iter().flat_map(|graph| graph.value_info.iter().chain(&graph.output));
        let outputs = graphs.iter().flat_map(|graph| &graph.output).map(|output| output.name());
        Self {
            model,
            symbols,
            supplied,
            dtypes,
            graph,
            values: HashMap::default(),
            variables: HashMap::default(),
            sequences: HashMap::default(),
            declared: infos.map(|it| (it.name(), it)).collect(),
            used: model.nodes().flat_map(|node| &node.input).map(String::as_str).chain(outputs).collect(),
            counts: HashSet::default(),
            doubtful: HashSet::default(),
            guesses: HashMap::default(),
            refused: 0,
            depth: 0,
            ops_before_bodies: 0,
            unrolled: 0,
        }
    }

    fn feed(&mut self, input: &ValueInfoProto) -> Outcome<()> {
        let sizes = sized(&axes(input).unwrap_or_default(), self.symbols);
        limits::check_shape(&Vec::from_iter(sizes.iter().flatten().map(|size| size.declared())))
            .map_err(|message| format!("input `{}`: {message}", excerpt(input.name())))?;
        self.declare(
            input.name(),
            VarKind::Data,
            declared_type(input, self.symbols).or(self.sizeless(input.name())),
        );
        if let Some(value) = self.declared_value(input) {
            if value.shape.first() == Some(&Size::BATCH) && !value.shape.contains(&Size::ZERO) {
                self.graph.batched_input.get_or_insert_with(|| value.clone());
            }
            self.values.insert(value.name.clone(), value);
        }
        Ok(())
    }

    fn declare(&mut self, name: &str, kind: VarKind, ty: Option<TensorType>) {
        let var = Var::new(name, kind, TensorType::new(DType::Fp32, []));
        self.graph.program.main.declare(Var { ty, ..var });
    }

    /// The value that a declaration describes, if it gives a dtype that we have and every size.
    fn declared_value(&self, info: &ValueInfoProto) -> Option<Value> {
        let dtype = declared_type(info, self.symbols)?.dtype;
        let shape = sized(&axes(info)?, self.symbols).into_iter().collect::<Option<_>>()?;
        Some(computed(info.name(), dtype, shape))
    }

    /// The type of a value of which only the dtype is known. One open axis stands for its shape.
    fn sizeless(&self, name: &str) -> Option<TensorType> {
        self.dtypes.get(name).map(|dtype| TensorType::new(dtype, [-1]))
    }

    /// Makes sure that an op can read the value of this name, and returns its variable.
    fn place(&mut self, name: &str) -> Outcome<String> {
        if let Some(value) = self.values.get(name) {
            return self.graph.place(value).map(|()| value.name.clone());
        }
        let variable = self.variables.get(name).map_or(name, String::as_str).to_owned();
        if !self.graph.has_variable(&variable) {
            self.declare(&variable, VarKind::Temp, self.sizeless(name));
        }
        Ok(variable)
    }

    /// A variable for a new value of this name.
    fn variable_for(&mut self, name: &'a str) -> String {
        let is_taken = self.variables.contains_key(name) && (self.depth > 0 || self.graph.has_variable(name));
        let variable = if is_taken { self.graph.names.fresh(name) } else { name.to_owned() };
        self.variables.insert(name, variable.clone());
        variable
    }

    fn item(&self, name: &str) -> Option<Item> {
        let sequence = || self.sequences.get(name).cloned().map(Item::Sequence);
        self.values.get(name).cloned().map(Item::Tensor).or_else(sequence)
    }

    /// Drops what an earlier pass of a loop left under a name.
    fn forget(&mut self, name: &str) {
        self.values.remove(name);
        self.sequences.remove(name);
        self.guesses.remove(name);
        self.doubtful.remove(name);
    }

    fn bind(&mut self, name: &'a str, item: Item) {
        match item {
            Item::Tensor(value) => drop(self.values.insert(name.to_owned(), value)),
            Item::Sequence(tensors) => drop(self.sequences.insert(name, tensors)),
        }
    }

    fn begin(&mut self, proto: &NodeProto) {
        let output = proto.output.iter().find(|output| !output.is_empty());
        self.graph.begin(output.map_or(proto.name(), String::as_str));
    }

    fn node(&mut self, proto: &'a NodeProto) -> Outcome<()> {
        let constant = self.model.exact_constant(proto).map_err(|error| self.model.without_path(&error))?;
        if let Some((tensor, output)) = constant.zip(proto.output.first()) {
            self.values.insert(output.clone(), Value::of_tensor(output, tensor, Contents::Constant));
            return Ok(());
        }
        proto.output.iter().for_each(|output| self.forget(output));
        let is_doubtful = order::reads(proto).iter().any(|input| self.doubtful.contains(input));
        if is_doubtful {
            self.doubtful.extend(proto.output.iter().map(String::as_str));
        }
        if self.depth == 0 {
            self.ops_before_bodies = self.graph.program.main.ops.len();
        }
        self.begin(proto);
        let (start, refused) = (self.graph.mark(), self.refused);
        if let Err(stop) = self.translate(proto) {
            let (reads, reason) = match stop {
                Stop::Partly { reads, reason } => (Some(reads), reason),
                Stop::Refused(reason) => {
                    self.graph.rewind(&start);
                    self.refused = refused;
                    self.begin(proto);
                    (None, reason)
                }
            };
            // A node is not to blame for the types that an earlier one hides.
            let is_blameless = is_doubtful && !reason.starts_with(nodes::LIMITATION);
            self.carry(proto, reads, if is_blameless { String::new() } else { excerpt(reason) })?;
            self.refused += 1;
        }
        self.graph.commit(Some(proto.name()));
        Ok(())
    }

    fn translate(&mut self, proto: &'a NodeProto) -> Result<(), Stop> {
        let sequence = proto.input.first().and_then(|name| self.sequences.get(name.as_str()));
        let translate = match nodes::find(proto)? {
            _ if sequence.is_some() && proto.is_one_of("Identity") => {
                Translate::OnSequence(|_, _, tensors| Ok(Item::Sequence(tensors.to_vec())))
            }
            translate => translate,
        };
        let takes_sequence = |position: usize| match translate {
            Translate::OnSequence(_) => position == 0,
            Translate::Bodies => position > 1,
            _ => false,
        };
        let input =
            |(position, name): (usize, &String)| match self.values.get(name).or(self.guesses.get(&**name)) {
                _ if name.is_empty() || takes_sequence(position) && self.sequences.contains_key(&**name) => {
                    Ok(None)
                }
                None => Err(format!("`{name}` is no tensor of a known shape and a dtype that halfpass has")),
                value => Ok(value.cloned()),
            };
        let inputs = proto.input.iter().enumerate().map(input).collect::<Outcome<_>>()?;
        let node = Node { model: self.model, proto, inputs };
        let is_trial = proto.input.iter().any(|name| self.guesses.contains_key(name.as_str()));
        let (graph, sequence) = (&mut self.graph, sequence.ok_or("its input is no sequence"));
        let tensors = |values: Vec<Value>| Vec::from_iter(values.into_iter().map(Item::Tensor));
        let results = match translate {
            Translate::One(rule) => {
                tensors(round_once(graph, &node, |graph, node| Ok(vec![rule(graph, node)?]))?)
            }
            Translate::Many(rule) => tensors(round_once(graph, &node, rule)?),
            Translate::ToSequence(rule) => vec![Item::Sequence(rule(graph, &node)?)],
            Translate::OnSequence(rule) => {
                vec![rule(graph, &node, sequence?)?]
            }
            Translate::Bodies if proto.op_type() == "If" => self.branch(&node)?,
            Translate::Bodies if proto.op_type() == "Loop" => self.repeat(&node)?,
            Translate::Bodies => self.scan(&node)?,
        };
        let mut missing = proto.output.iter().skip(results.len());
        if let Some(name) = missing.find(|name| !name.is_empty() && self.used.contains(name.as_str())) {
            return Err(format!("halfpass does not compute its output `{name}`").into());
        }
        let results =
            proto.output.iter().map(String::as_str).zip(results).filter(|(name, _)| !name.is_empty());
        if !is_trial {
            return Ok(self.accept(proto, results.collect())?);
        }
        for (name, item) in results {
            if let Item::Tensor(value) = item {
                self.guesses.insert(name, computed(name, value.dtype, value.shape));
            }
        }
        Err("".into())
    }

    /// Gives a node's results their names.
    fn accept(&mut self, proto: &NodeProto, results: Vec<(&'a str, Item)>) -> Outcome<()> {
        let is_output = |name: &str| self.model.graph.output.iter().any(|output| output.name() == name);
        if results.iter().any(|(name, item)| matches!(item, Item::Sequence(_)) && is_output(name)) {
            return Err("its sequence is an output of the graph".to_owned());
        }
        let (mut names, mut values, mut sequences) = (Vec::new(), Vec::new(), Vec::new());
        for (name, item) in results {
            match item {
                Item::Tensor(value) => {
                    names.push(name);
                    values.push(value);
                }
                Item::Sequence(tensors) => sequences.push((name, tensors)),
            }
        }
        // A sequence may hold one of the tensors, under the name that it has now.
        if !sequences.is_empty() {
            self.graph.commit(Some(proto.name()));
        }
        let variables = Vec::from_iter(names.iter().map(|name| self.variable_for(name)));
        let values = self.graph.name_outputs(values, &variables)?;
        if self.computes_on_integers(proto) {
            let folded = values.iter().filter(|value| value.is_known() && value.dtype.is_float());
            self.counts.extend(folded.map(|value| value.name.clone()));
        }
        self.values.extend(names.into_iter().map(str::to_owned).zip(values));
        self.sequences.extend(sequences);
        Ok(())
    }

    fn computes_on_integers(&self, proto: &NodeProto) -> bool {
        let first = proto.input.first().and_then(|name| self.values.get(name)).map(|value| value.dtype);
        let is_count =
            |name: &String| self.values.get(name).is_some_and(|value| self.counts.contains(&value.name));
        proto.is_one_of("Range")
            || proto.is_one_of("Cast CastLike") && matches!(first, Some(DType::Int32 | DType::Int64))
            || proto.input.iter().enumerate().any(|(at, name)| !measures(proto, at) && is_count(name))
    }
}

fn computed(name: &str, dtype: DType, shape: Vec<Size>) -> Value {
    Value { name: name.to_owned(), dtype, shape, contents: Contents::Computed }
}
