//! The program under audit: its forward and backward ops, their values, and the results that are judged.

use std::collections::HashSet;

use super::judged::Judged;
use crate::error::{Error, Result};
use crate::ir::graph::{DefUse, OpId, Use, ValueId};
use crate::ir::{DType, Op, Program, Role, Var, VarKind, grad_name};
use crate::ops::{self, Holds};
use crate::passes::{
    Amp, AmpReport, Minimize, Opened, Optimizer, OptimizerKind, Pass, Rounding, Target, forward_only, widen,
};
use crate::plan::Needed;
use crate::train::{self, Session, Stage};
use crate::verify::declare_temporaries;

/// A program made ready for an audit.
pub(crate) struct Subject {
    /// The program in plain fp32, which the session runs.
    pub reference: Program,
    pub model: Model,
    /// Whether the program came with an optimizer, and was not lent one for the sake of its gradients.
    pub has_optimizer: bool,
    /// Why a program with a loss is audited without its backward pass.
    pub no_backward: Option<Error>,
    /// What the given program's ops write. A policy may name only those ops.
    pub(super) own_outputs: HashSet<String>,
    /// What goes into each rewrite. It has no weights but those that decide a precision.
    source: Program,
    /// The same of the translation from which an ONNX model is written.
    shipped: Option<Program>,
    /// For the audit of a run's step: the program that it ran, which stands for every rewrite to a half type.
    ran: Option<(Program, AmpReport)>,
}

/// A rewrite, with the position in it of each op of the model.
pub(super) struct Rewrite {
    /// Has its branches and loops opened.
    pub program: Program,
    pub opened: Opened,
    pub report: AmpReport,
    pub positions: Vec<usize>,
}

/// The forward and backward ops, in the order of a rewrite's decisions.
pub(crate) struct Model {
    /// Its ops are `nodes`, and its values `values`.
    pub graph: DefUse<'static>,
    pub nodes: Vec<Node>,
    pub values: Vec<Value>,
    /// The outputs and the loss.
    pub results: Vec<usize>,
    pub loss: Option<usize>,
    /// Those again, with logits and state.
    pub judged: Vec<Judged>,
    /// What the optimizer reads.
    pub gradients: Vec<usize>,
    /// Its file has weights or inputs in a half type.
    pub came_in_half: bool,
}

pub(crate) struct Node {
    pub op: Op,
    /// The reads that take the op's precision.
    pub operands: Vec<usize>,
}

/// A variable between two writes.
pub(crate) struct Value {
    pub name: String,
    pub kind: VarKind,
    pub is_float: bool,
    /// It depends on no data and no trained weight.
    pub is_constant: bool,
    pub is_probed: bool,
}

impl Subject {
    /// `shipped` is for the ONNX target: the translation with stand-in sizes.
    pub fn new(mut source: Program, mut shipped: Option<Program>) -> Result<Self> {
        declare_temporaries(&mut source)?;
        let has_optimizer = source.has_optimizer();
        let own_outputs =
            source.main.nested_ops().flat_map(|op| op.outputs.names()).map(str::to_owned).collect();
        let mut no_backward = None;
        if !source.trains() && source.loss.is_some() {
            let mut trained = source.clone();
            match Minimize::new(Optimizer::new(OptimizerKind::Sgd, 1.0)).run(&mut trained) {
                Ok(()) => source = trained,
                Err(error) => no_backward = Some(error),
            }
        }
        if source.loss.is_none() && !source.trains() {
            source.outputs = train::results(&source);
        }
        if !source.trains() {
            source.main = forward_only(&source);
        }
        declare_temporaries(&mut source)?;
        let optimized = source.main.nested_ops().filter(|op| op.role == Role::Optimize);
        let judged = source.outputs.iter().chain(&source.loss).map(String::as_str);
        let state = source.main.vars().filter(|var| var.is_persistable()).map(|var| var.name.as_str());
        let kept = judged.chain(state).chain(optimized.flat_map(|op| op.inputs.names()));
        source.drop_obstacles(&Needed::of(&source.main, kept));
        let mut ids = 0..;
        source.main.ops.iter_mut().for_each(|op| op.visit_mut(&mut |op| op.origin.id = ids.next()));
        let (Rewrite { program: mut reference, opened, .. }, order) =
            rewrite(&source, None, &Amp::new(DType::Fp32))?;
        reference.main.ops = opened.close(std::mem::take(&mut reference.main.ops), &mut reference.main);
        let model = Model::new(&source, &order);
        // An update that cannot run is no reason not to measure the gradients.
        let measured = model.values.iter().filter(|value| value.kind == VarKind::Temp);
        let needed = Needed::of(&reference.main, measured.map(|value| value.name.as_str()));
        reference.drop_obstacles(&needed.apart_from_state(&reference.main));
        if model.results.is_empty() && model.gradients.is_empty() {
            return Err(Error::program(
                "the program computes nothing to compare; give it `outputs` or a loss",
            ));
        }
        std::iter::once(&mut source).chain(&mut shipped).for_each(drop_plain_weights);
        Ok(Self { reference, model, has_optimizer, no_backward, own_outputs, source, shipped, ran: None })
    }

    /// The program of a session, whose fp32 side is the same ops on masters. Also returns its half type, or fp32.
    pub fn of_run(session: &Session) -> (Self, DType) {
        let mut ran = session.program.clone();
        let (count, mut ids) = (session.model_ops().len(), 0..);
        ran.main.ops.iter_mut().for_each(|op| op.visit_mut(&mut |op| op.origin.id = ids.next()));
        let mut source = ran.clone();
        widen(&mut source.main);
        ran.main.ops.truncate(count);
        let report = AmpReport::of_run(&ran, &session.training);
        let (rewrite, order) = Rewrite::new(ran.clone(), report.clone());
        let subject = Self {
            reference: source.clone(),
            model: Model::new(&source, &order),
            has_optimizer: true,
            no_backward: None,
            own_outputs: HashSet::new(),
            source,
            shipped: None,
            ran: Some((ran, report)),
        };
        (subject, rewrite.report.dtype)
    }

    pub fn is_of_run(&self) -> bool {
        self.ran.is_some()
    }

    /// The whole program as `run` would rewrite it.
    pub(super) fn as_run(&self, amp: &Amp) -> Result<Program> {
        let mut program = self.source.clone();
        Amp { target: Target::Halfpass, ..amp.clone() }.apply_in_place(&mut program).map(|_| program)
    }

    pub(super) fn rewrite(&self, amp: &Amp) -> Result<Rewrite> {
        let Some((ran, report)) = &self.ran else {
            // The session has no state for Kahan's summation, and `drift` judges the rounding on its own.
            let amp = Amp { weight_rounding: Rounding::Nearest, ..amp.clone() };
            return rewrite(&self.source, self.shipped.as_ref(), &amp).map(|(rewrite, _)| rewrite);
        };
        let program = if amp.dtype == Some(DType::Fp32) { &self.source } else { ran };
        Ok(Rewrite::new(program.clone(), report.clone()).0)
    }
}

impl Rewrite {
    /// Also returns the id of each op of the model.
    fn new(mut program: Program, report: AmpReport) -> (Self, Vec<usize>) {
        let (opened, _) = Opened::open(&mut program, usize::MAX);
        let numbered = |(position, op): (usize, &Op)| Some((position, op.origin.id?));
        let (positions, order) =
            program.main.ops.iter().enumerate().filter_map(numbered).take(report.decisions.len()).unzip();
        (Self { program, opened, report, positions }, order)
    }

    /// An empty stage for its ops.
    pub fn stage<'a>(&'a self, session: &'a Session) -> Stage<'a> {
        let AmpReport { masters, loss_scale, .. } = &self.report;
        Stage::new(session, (&self.program, &self.opened), masters, loss_scale.as_deref())
    }

    /// What an op of the model computes in, if that is a half type.
    pub fn half_precision(&self, op: usize) -> Option<DType> {
        self.report.decisions[op].precision.filter(|dtype| dtype.is_half())
    }
}

fn rewrite(source: &Program, shipped: Option<&Program>, amp: &Amp) -> Result<(Rewrite, Vec<usize>)> {
    let mut program = source.clone();
    let shipped = shipped.filter(|_| amp.target == Target::Onnx);
    let placement = shipped.map(|shipped| amp.place_nodes(&mut shipped.clone())).transpose()?;
    let report = amp.apply_following(&mut program, placement.as_ref())?;
    declare_temporaries(&mut program)?;
    Ok(Rewrite::new(program, report))
}

/// A rewrite converts every weight that the program holds, but looks only at constants of extreme magnitude.
fn drop_plain_weights(source: &mut Program) {
    let initialised: HashSet<&str> = source.startup.nested_ops().flat_map(|op| op.outputs.names()).collect();
    let trains = source.trains();
    source.weights.retain(|name, tensor| {
        let largest =
            || tensor.values().map(f64::abs).filter(|magnitude| magnitude.is_finite()).fold(0.0, f64::max);
        !(trains && source.main.var(name).is_some_and(Var::is_trainable))
            && (initialised.contains(name.as_str()) || !(1e-4..1e4).contains(&largest()))
    });
}

impl Model {
    fn new(source: &Program, order: &[usize]) -> Self {
        let outside = source.main.ops.iter().filter_map(|op| op.origin.id);
        let mut source = source.clone();
        let by_id = Vec::from_iter(source.main.nested_ops());
        let ops = order.iter().map(|&id| by_id[id].clone()).collect();
        Opened::open(&mut source, usize::MAX);
        let mut block = source.main.clone();
        block.ops = ops;
        let graph = DefUse::of(&block);
        let slot = |used: &Use, is_output: bool| {
            let op = &block.ops[used.op.0];
            let def = ops::find(&op.kind).filter(|_| op.blocks.is_empty())?;
            if is_output { def.output_slot(used.slot) } else { def.input_slot(used.slot) }
        };
        let mut values: Vec<Value> = Vec::new();
        for id in graph.values() {
            let (name, writer, readers) = (graph.name(id), graph.writer(id), graph.readers(id));
            let var = block.var(name);
            let is_read =
                readers.iter().any(|read| slot(read, false).is_some_and(|it| it.holds != Holds::Nothing));
            let kind = var.map_or(VarKind::Temp, |var| var.kind);
            let (has_elements, is_constant) = match &writer {
                Some(write) => (
                    slot(write, true).map_or(block.ops[write.op.0].is_selection(), |it| {
                        it.holds != Holds::Nothing && (is_read || !it.side)
                    }),
                    graph.reads(write.op).iter().all(|read| values[read.value.0].is_constant),
                ),
                None => (
                    is_read && kind != VarKind::Temp,
                    var.is_some_and(|var| var.is_persistable() && !var.is_trainable()),
                ),
            };
            values.push(Value {
                name: name.to_owned(),
                kind,
                is_float: var.and_then(Var::dtype).is_some_and(DType::is_float),
                is_constant,
                is_probed: has_elements && block.ty(name).is_some(),
            });
        }
        let node = |(index, op): (usize, &Op)| {
            let reads = graph.reads(OpId(index));
            let takes_precision = |read: &&Use| {
                values[read.value.0].is_float && slot(read, false).is_some_and(|it| it.holds == Holds::Data)
            };
            Node {
                op: op.clone(),
                operands: reads.iter().filter(takes_precision).map(|read| read.value.0).collect(),
            }
        };
        let nodes: Vec<Node> = block.ops.iter().enumerate().map(node).collect();

        let computed =
            |name: &str| graph.last_value(name).filter(|&id| graph.writer(id).is_some()).map(|id| id.0);
        let loss = source.loss.as_deref().and_then(computed);
        let mut results: Vec<usize> =
            source.outputs.iter().filter_map(|name| computed(name)).chain(loss).collect();
        results.sort_unstable();
        results.dedup();

        let in_model: HashSet<usize> = order.iter().copied().collect();
        let update =
            source.main.ops.iter().filter(|op| op.origin.id.is_some_and(|id| !in_model.contains(&id)));
        let handed_over = update.flat_map(Op::nested).flat_map(|op| op.inputs.names());
        let is_gradient = |id: &usize| {
            let value = &values[*id];
            value.is_float
                && value.is_probed
                && graph.writer(ValueId(*id)).is_some_and(|write| nodes[write.op.0].op.role == Role::Backward)
        };
        let mut gradients: Vec<usize> = handed_over.filter_map(computed).filter(is_gradient).collect();
        if gradients.is_empty() {
            gradients.extend(
                source.params().filter_map(|var| computed(&grad_name(&var.name))).filter(is_gradient),
            );
        }
        gradients.sort_unstable();
        gradients.dedup();
        let came_in_half = source
            .main
            .vars()
            .any(|var| var.kind != VarKind::Temp && var.dtype().is_some_and(DType::is_half));
        let outside: HashSet<usize> = outside.collect();
        let mut model = Self {
            graph: graph.without_names(),
            nodes,
            values,
            results,
            loss,
            judged: Vec::new(),
            gradients,
            came_in_half,
        };
        model.judged = model.find_judged(|op| outside.contains(&order[op]));
        model
    }

    /// The op's type. A copy, such as stands in for an op that cannot run, goes by its ONNX node's.
    pub fn kind(&self, node: usize) -> &str {
        let op = &self.nodes[node].op;
        op.node_type.as_ref().filter(|_| op.kind == "assign").unwrap_or(&op.kind)
    }

    /// The op's main result.
    pub fn output(&self, node: usize) -> Option<usize> {
        let writes = self.writes(node);
        writes.iter().copied().find(|&value| self.values[value].is_probed).or(writes.first().copied())
    }

    /// Such as `matmul_v2 -> y`, with the ONNX node if there is one.
    pub fn describe(&self, node: usize, output: Option<usize>) -> String {
        let op = &self.nodes[node].op;
        let output = output.filter(|value| self.writes(node).contains(value)).or(self.output(node));
        let name = output.map_or("", |value| &self.values[value].name);
        match &op.node {
            Some(onnx) => format!("{} -> {name} (node {onnx})", self.kind(node)),
            None => format!("{} -> {name}", op.kind),
        }
    }

    pub fn writer(&self, value: usize) -> Option<usize> {
        self.graph.writer(ValueId(value)).map(|write| write.op.0)
    }

    pub fn readers(&self, value: usize) -> Vec<usize> {
        self.graph.readers(ValueId(value)).iter().map(|read| read.op.0).collect()
    }

    pub fn reads(&self, op: usize) -> Vec<usize> {
        self.graph.reads(OpId(op)).iter().map(|read| read.value.0).collect()
    }

    /// In the order of the op's outputs.
    pub fn writes(&self, op: usize) -> Vec<usize> {
        self.graph.writes(OpId(op)).iter().map(|write| write.value.0).collect()
    }

    /// What the value's writer reads.
    pub fn sources(&self, value: usize) -> Vec<usize> {
        self.writer(value).map_or_else(Vec::new, |op| self.reads(op))
    }
}
