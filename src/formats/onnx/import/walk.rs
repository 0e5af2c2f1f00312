//! One pass over the nodes, with a size for every symbolic axis.

use super::axes::{Symbols, axes, declared_type, sized};
use super::nodes::{self, Node, Translate};
use super::{order, weights};
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Result};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Contents, Value, wrap_axis};
use crate::formats::limits::{self, excerpt};
use crate::formats::onnx::Model;
use crate::formats::onnx::dtypes::Dtypes;
use crate::formats::onnx::signature::{Signature, Slot, measures};
use crate::formats::onnx::wire::{NodeProto, ValueInfoProto};
use crate::ir::{DType, Op, Program, TensorType, Var, VarKind};
use crate::ops::{KEPT, MEASURED, TIED, UNTRANSLATED};

pub(super) struct Translation {
    pub program: Program,
    /// How many nodes became unknown ops.
    pub refused: usize,
    /// The floats that were folded from integers.
    pub counts: HashSet<String>,
}

struct Walk<'a> {
    symbols: &'a Symbols,
    dtypes: &'a Dtypes<'a>,
    graph: Graph,
    /// The tensors whose type is known, by name.
    values: HashMap<String, Value>,
    sequences: HashMap<&'a str, Vec<Value>>,
    declared: HashMap<&'a str, &'a ValueInfoProto>,
    /// What any node reads, and the graph's outputs.
    used: HashSet<&'a str>,
    counts: HashSet<String>,
    /// Results of untranslated nodes whose sizes are unknown, and all that follows from them.
    doubtful: HashSet<&'a str>,
    /// Likely types for those. Nodes are tried on them, only so that all that cannot be translated is reported at once.
    guesses: HashMap<String, Value>,
    refused: usize,
}

impl Translation {
    pub fn of(model: &Model, dtypes: &Dtypes, order: &[usize], symbols: &Symbols) -> Result<Self> {
        let failed = |message: String| Error::file(&model.path, message);
        let mut walk = Walk::new(model, dtypes, symbols);
        let initial = weights::declare(model, &mut walk.graph)?;
        model.fed_inputs().try_for_each(|input| walk.feed(input)).map_err(failed)?;
        walk.values.extend(initial.into_iter().map(|value| (value.name.clone(), value)));
        let mut writers = HashMap::default();
        for &index in order {
            let (name, node) = (model.node_names[index].as_str(), &model.graph.node[index]);
            writers.extend(node.output.iter().map(|output| (output.as_str(), name)));
            if let Some((tensor, output)) = model.exact_constant(node)?.zip(node.output.first()) {
                walk.values.insert(output.clone(), Value::of_tensor(output, tensor, Contents::Constant));
                continue;
            }
            let outcome = walk.node(model, name, node);
            outcome.map_err(|message| failed(format!("node `{}`: {message}", excerpt(name))))?;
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
    fn new(model: &'a Model, dtypes: &'a Dtypes, symbols: &'a Symbols) -> Self {
        let source = &model.graph;
        let mut graph = Graph::default();
        let written = source.node.iter().flat_map(|node| &node.output).map(String::as_str);
        for name in order::given(source).chain(written) {
            graph.names.fresh(name);
        }
        let constants =
            source.node.iter().filter(|node| node.is_one_of("Constant")).flat_map(|node| &node.output);
        graph.stored = order::given(source).map(str::to_owned).chain(constants.cloned()).collect();
        let outputs = source.output.iter().map(|output| output.name());
        Self {
            symbols,
            dtypes,
            graph,
            values: HashMap::default(),
            sequences: HashMap::default(),
            declared: source.value_info.iter().chain(&source.output).map(|it| (it.name(), it)).collect(),
            used: source.node.iter().flat_map(order::reads).chain(outputs).collect(),
            counts: HashSet::default(),
            doubtful: HashSet::default(),
            guesses: HashMap::default(),
            refused: 0,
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

    /// Makes sure that an op can read the value of this name.
    fn place(&mut self, name: &str) -> Outcome<()> {
        match self.values.get(name) {
            Some(value) => self.graph.place(value)?,
            None if !self.graph.has_variable(name) => self.declare(name, VarKind::Temp, self.sizeless(name)),
            None => {}
        }
        Ok(())
    }

    fn node(&mut self, model: &Model, name: &str, proto: &'a NodeProto) -> Outcome<()> {
        let stem = proto.output.iter().find(|output| !output.is_empty()).map_or(name, String::as_str);
        let is_doubtful = order::reads(proto).iter().any(|input| self.doubtful.contains(input));
        if is_doubtful {
            self.doubtful.extend(proto.output.iter().map(String::as_str));
        }
        self.graph.begin(stem);
        if let Err(reason) = self.translate(model, proto) {
            self.graph.begin(stem);
            // A node is not to blame for the types that an earlier one hides.
            let is_blameless = is_doubtful && !reason.starts_with(nodes::LIMITATION);
            let op = self.carry(model, proto, if is_blameless { String::new() } else { excerpt(reason) })?;
            self.graph.commit(Some(name));
            self.graph.program.main.ops.push(Op { node: Some(name.to_owned()), ..op });
            self.refused += 1;
        }
        self.graph.commit(Some(name));
        Ok(())
    }

    fn translate(&mut self, model: &Model, proto: &'a NodeProto) -> Outcome<()> {
        let translate = nodes::find(proto)?;
        let sequence = proto.input.first().and_then(|name| self.sequences.get(name.as_str()));
        let sequence = sequence.filter(|_| matches!(translate, Translate::FromSequence));
        let input =
            |(position, name): (usize, &String)| match self.values.get(name).or(self.guesses.get(name)) {
                _ if name.is_empty() || position == 0 && sequence.is_some() => Ok(None),
                None => Err(format!("`{name}` is no tensor of a known shape and a dtype that halfpass has")),
                value => Ok(value.cloned()),
            };
        let inputs = proto.input.iter().enumerate().map(input).collect::<Outcome<_>>()?;
        let node =
            Node { model, proto, inputs, captured: nodes::captured(proto, |name| self.values.get(name)) };
        let is_trial = proto.input.iter().any(|name| self.guesses.contains_key(name));
        let results = match translate {
            Translate::ToSequence(_) if is_trial => return Err(String::new()),
            Translate::One(rule) => vec![rule(&mut self.graph, &node)?],
            Translate::Many(rule) => rule(&mut self.graph, &node)?,
            Translate::ToSequence(rule) => {
                let name = proto.output.first().ok_or("it has no output")?;
                if model.graph.output.iter().any(|output| output.name() == name) {
                    return Err("its sequence is an output of the graph".to_owned());
                }
                self.sequences.insert(name, rule(&mut self.graph, &node)?);
                return Ok(());
            }
            Translate::FromSequence => {
                let sequence = sequence.ok_or("its sequence is only known at run time")?;
                vec![sequence[wrap_axis(node.input(1)?.only(Value::ints)?, sequence.len())?].clone()]
            }
        };
        let mut missing = proto.output.iter().skip(results.len());
        if let Some(name) = missing.find(|name| self.used.contains(name.as_str())) {
            return Err(format!("halfpass does not compute its output `{name}`"));
        }
        if is_trial {
            let guess =
                |(name, value): (&String, Value)| (name.clone(), computed(name, value.dtype, value.shape));
            self.guesses.extend(proto.output.iter().zip(results).map(guess));
            return Err(String::new());
        }
        let results = self.graph.name_outputs(results, &proto.output)?;
        if self.computes_on_integers(proto) {
            let folded = results.iter().filter(|value| value.is_known() && value.dtype.is_float());
            self.counts.extend(folded.map(|value| value.name.clone()));
        }
        self.values.extend(results.into_iter().map(|value| (value.name.clone(), value)));
        Ok(())
    }

    fn computes_on_integers(&self, proto: &NodeProto) -> bool {
        let first = proto.input.first().and_then(|name| self.dtypes.get(name));
        proto.is_one_of("Range")
            || proto.is_one_of("Cast CastLike") && matches!(first, Some(DType::Int32 | DType::Int64))
            || proto
                .input
                .iter()
                .enumerate()
                .any(|(at, name)| !measures(proto, at) && self.counts.contains(name))
    }

    /// The type of a value of which only the dtype is known. One open axis stands for its shape.
    fn sizeless(&self, name: &str) -> Option<TensorType> {
        self.dtypes.get(name).map(|dtype| TensorType::new(dtype, [-1]))
    }

    /// Notes that a result's sizes are unknown. They are most likely those of its node's first input.
    fn doubt(&mut self, name: &'a str, proto: &NodeProto) {
        self.doubtful.insert(name);
        let first = proto.input.first().and_then(|first| self.values.get(first).or(self.guesses.get(first)));
        if let Some((first, dtype)) = first.zip(self.dtypes.get(name)) {
            let guess = computed(name, dtype, first.shape.clone());
            self.guesses.entry(name.to_owned()).or_insert(guess);
        }
    }

    /// The unknown op that stands for a node. Its slots say which of its values change precision together.
    fn carry(&mut self, model: &Model, proto: &'a NodeProto, reason: String) -> Outcome<Op> {
        let domain = if proto.is_standard() { "onnx" } else { proto.domain() };
        let mut op = Op::new(format!("{domain}.{}", proto.op_type())).attr(UNTRANSLATED, reason);
        if let Some(filled) = proto.is_one_of("ConstantOfShape").then(|| model.held_by(proto).ok()?).flatten()
        {
            op.attrs.set("value", filled.values().next().unwrap_or(0.0) as f32);
        }
        let signature = Signature::of(proto, model.opset);
        let is_kept = |slot: Option<Slot>| matches!(slot, Some(Slot::Kept | Slot::Always(_)));
        let inputs = proto.input.iter().map(String::as_str).chain(order::captured(proto));
        for (position, name) in inputs.enumerate().filter(|(_, name)| !name.is_empty()) {
            self.place(name)?;
            let slot = match signature.map(|signature| signature.input(position)) {
                _ if measures(proto, position) => MEASURED,
                slot if is_kept(slot) => KEPT,
                _ => TIED[0],
            };
            op = op.input(slot, name);
        }
        for (position, name) in proto.output.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let info = self.declared.get(name.as_str()).copied();
            let ty = info.and_then(|info| declared_type(info, self.symbols)).or(self.sizeless(name));
            self.declare(name, VarKind::Temp, ty);
            match info.and_then(|info| self.declared_value(info)) {
                Some(value) => {
                    self.guesses.remove(name);
                    self.values.insert(name.clone(), value);
                }
                None => self.doubt(name, proto),
            }
            let is_kept = is_kept(signature.map(|signature| signature.output(position)));
            op = op.output(if is_kept { KEPT } else { TIED[1] }, name);
        }
        Ok(op)
    }
}

fn computed(name: &str, dtype: DType, shape: Vec<Size>) -> Value {
    Value { name: name.to_owned(), dtype, shape, contents: Contents::Computed }
}
