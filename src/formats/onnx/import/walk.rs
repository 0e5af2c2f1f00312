//! One pass over the nodes, with a size for every symbolic axis.

use std::collections::{HashMap, HashSet};

use super::axes::{Symbols, axes, declared_type, sized};
use super::graph::Graph;
use super::nodes::{self, Node, Translate};
use super::size::Size;
use super::value::{Contents, Value, wrap_axis};
use super::{Outcome, order, weights};
use crate::error::{Error, Result};
use crate::formats::limits::{self, excerpt};
use crate::formats::onnx::Model;
use crate::formats::onnx::tensor::dtype_of;
use crate::formats::onnx::wire::{NodeProto, ValueInfoProto};
use crate::ir::{DType, Op, Program, TensorType, Var, VarKind};
use crate::ops::UNTRANSLATED;

/// Nodes that in practice only read floating tensors.
const READ_FLOATS: &str =
    "Add BatchNormalization Conv Gelu Gemm LayerNormalization MatMul Mul Relu Sigmoid Softmax Tanh";
/// The standard nodes whose first output need not have the dtype of a floating first input.
const CHANGE_DTYPE: &str = "ArgMax ArgMin Bernoulli BitCast Cast CastLike DynamicQuantizeLinear Equal EyeLike \
    Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Multinomial NonMaxSuppression NonZero OneHot Optional \
    OptionalHasElement QuantizeLinear RandomNormalLike RandomUniformLike Scan SequenceConstruct Shape Size \
    SplitToSequence";

pub(super) struct Translation {
    pub program: Program,
    /// How many nodes became unknown ops.
    pub refused: usize,
}

struct Walk<'a> {
    symbols: &'a Symbols,
    graph: Graph,
    /// The tensors whose type is known, by name.
    values: HashMap<String, Value>,
    sequences: HashMap<&'a str, Vec<Value>>,
    declared: HashMap<&'a str, &'a ValueInfoProto>,
    /// What any node reads, and the graph's outputs.
    used: HashSet<&'a str>,
    read_as_floats: HashSet<&'a str>,
    /// Results of untranslated nodes whose type is missing or assumed, and all that follows from them.
    doubtful: HashSet<&'a str>,
    refused: usize,
}

impl Translation {
    pub fn of(model: &Model, order: &[usize], symbols: &Symbols) -> Result<Self> {
        let failed = |message: String| Error::file(&model.path, message);
        let mut walk = Walk::new(model, symbols);
        let initial = weights::declare(model, &mut walk.graph)?;
        model.fed_inputs().try_for_each(|input| walk.feed(input)).map_err(failed)?;
        walk.values.extend(initial.into_iter().map(|value| (value.name.clone(), value)));
        let mut writers = HashMap::new();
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
        Ok(Self { program: walk.graph.program, refused: walk.refused })
    }
}

impl<'a> Walk<'a> {
    fn new(model: &'a Model, symbols: &'a Symbols) -> Self {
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
        let float_readers = source.node.iter().filter(|node| node.is_one_of(READ_FLOATS));
        Self {
            symbols,
            graph,
            values: HashMap::new(),
            sequences: HashMap::new(),
            declared: source.value_info.iter().chain(&source.output).map(|it| (it.name(), it)).collect(),
            used: source.node.iter().flat_map(order::reads).chain(outputs).collect(),
            read_as_floats: float_readers.flat_map(|node| &node.input).map(String::as_str).collect(),
            doubtful: HashSet::new(),
            refused: 0,
        }
    }

    fn feed(&mut self, input: &ValueInfoProto) -> Outcome<()> {
        let sizes = sized(&axes(input).unwrap_or_default(), self.symbols);
        limits::check_shape(&Vec::from_iter(sizes.iter().flatten().map(|size| size.declared())))
            .map_err(|message| format!("input `{}`: {message}", excerpt(input.name())))?;
        self.declare(input.name(), VarKind::Data, declared_type(input, self.symbols));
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
        Some(Value { name: info.name().to_owned(), dtype, shape, contents: Contents::Computed })
    }

    /// Makes sure that an op can read the value of this name.
    fn place(&mut self, name: &str) -> Outcome<()> {
        match self.values.get(name) {
            Some(value) => self.graph.place(value)?,
            None if !self.graph.has_variable(name) => self.declare(name, VarKind::Temp, None),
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
            let op = self.carry(proto, if is_blameless { String::new() } else { excerpt(reason) })?;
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
        let input = |(position, name): (usize, &String)| match self.values.get(name) {
            _ if name.is_empty() || position == 0 && sequence.is_some() => Ok(None),
            None => Err(format!("`{name}` is no tensor of a known shape and a dtype that halfpass has")),
            value => Ok(value.cloned()),
        };
        let inputs = proto.input.iter().enumerate().map(input).collect::<Outcome<_>>()?;
        let node =
            Node { model, proto, inputs, captured: nodes::captured(proto, |name| self.values.get(name)) };
        let results = match translate {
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
        let results = self.graph.name_outputs(results, &proto.output)?;
        self.values.extend(results.into_iter().map(|value| (value.name.clone(), value)));
        Ok(())
    }

    /// The unknown op that stands for a node. Its outputs have the types that the model declares.
    fn carry(&mut self, proto: &'a NodeProto, reason: String) -> Outcome<Op> {
        let domain = if proto.is_standard() { "onnx" } else { proto.domain() };
        let mut op = Op::new(format!("{domain}.{}", proto.op_type())).attr(UNTRANSLATED, reason);
        let inputs = order::reads(proto);
        inputs.iter().try_for_each(|name| self.place(name))?;
        op.inputs.set("X", inputs);
        let outputs = Vec::from_iter(proto.output.iter().filter(|name| !name.is_empty()));
        for &name in &outputs {
            let info = self.declared.get(name.as_str()).copied();
            let mut ty = info.and_then(|info| declared_type(info, self.symbols));
            let mut value = info.and_then(|info| self.declared_value(info));
            if value.is_none() {
                self.doubtful.insert(name);
                value = self.assumed_value(proto, name, ty.as_ref());
                ty = value.as_ref().map(Value::ty).or(ty);
            }
            self.declare(name, VarKind::Temp, ty);
            self.values.extend(value.map(|value| (name.clone(), value)));
        }
        op.outputs.set("Out", outputs);
        Ok(op)
    }

    /// A type for a result that the model does not fully declare, so that the nodes behind it can be rewritten.
    /// The dtype must be sure. Missing sizes are taken from the first input; the program cannot run anyway.
    fn assumed_value(&self, proto: &NodeProto, name: &str, declared: Option<&TensorType>) -> Option<Value> {
        let first = self.values.get(proto.input.first()?)?;
        let (dtype, shape) = if let Some(ty) = declared {
            let size = |(axis, &size): (usize, &i64)| match size {
                0.. => size.into(),
                _ => first.shape.get(axis).copied().unwrap_or(Size::ONE),
            };
            (ty.dtype, ty.shape.iter().enumerate().map(size).collect())
        } else {
            let keeps_dtype = first.dtype.is_float()
                && proto.output[0] == name
                && (proto.is_standard() || self.read_as_floats.contains(name))
                && !proto.is_one_of(CHANGE_DTYPE);
            let stated = self.declared.get(name).and_then(|info| info.tensor_type());
            let dtype = stated.map_or(keeps_dtype.then_some(first.dtype), |ty| dtype_of(ty.elem_type()))?;
            (dtype, first.shape.clone())
        };
        let value = Value { name: name.to_owned(), dtype, shape, contents: Contents::Computed };
        limits::check_shape(&value.ty().shape).is_ok().then_some(value)
    }
}
