//! Finds out why a step gave values that are not finite, by replaying its batch.

use std::collections::HashSet;
use std::fmt;

use super::Session;
use super::cause::Cause;
use super::data::Batch;
use super::replay::Replay;
use super::session::Plan;
use crate::error::Result;
use crate::ir::graph::{DefUse, OpId, ValueId};
use crate::ir::{DType, Op, Role, Tensor};

/// The lowest scale that is tried in search of one that works.
const LOWEST_SCALE: f64 = 1.0 / (1u64 << 40) as f64;

/// Why a step is not finite. Its `Display` says so, with the remedy.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Diagnosis {
    /// The batch holds an infinity or a NaN.
    BadData { variable: String, row: usize, value: f64, reader: Site },
    /// A parameter or other state does.
    BadState { variable: String },
    /// The forward pass makes one from finite inputs.
    ForwardOverflow(Site),
    /// The backward pass does, but not at the scale `works`.
    ScaleTooHigh { site: Site, scale: f64, works: f64 },
    /// The backward pass does at any scale.
    BackwardOverflow(Site),
}

/// An op of the main program, and its output that is not finite.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Site {
    pub index: usize,
    pub kind: String,
    /// The ONNX node that it comes from.
    pub node: Option<String>,
    pub output: String,
    pub dtype: Option<DType>,
}

/// Replays batches with a finiteness test after every op.
pub(crate) struct Diagnoser {
    replay: Replay,
    plan: Plan,
    /// The value that each fetched flag speaks of.
    probed: Vec<ValueId>,
    /// Each checked gradient: the name that people know it by, and its value at the check.
    gradients: Vec<(String, ValueId)>,
    loss: Option<ValueId>,
}

impl Diagnoser {
    pub fn new(session: &mut Session, batch: &Batch) -> Result<Self> {
        let mut replay = Replay::of(&session.program, session.training.loss_scale.as_deref());
        let mut names = std::mem::take(&mut replay.names);
        let graph = DefUse::of(&replay.original);
        let one = names.fresh("one");
        let fill = Op::new("fill_constant").output("Out", &one).attr("shape", vec![1i64]).attr("value", 1.0);
        let mut probes = vec![vec![fill.attr("dtype", DType::Fp32)]];
        probes.resize(replay.original.ops.len().max(1), Vec::new());
        let (mut probed, mut flags) = (Vec::new(), Vec::new());
        for value in graph.values() {
            let name = graph.name(value);
            let is_float = replay.original.ty(name).is_some_and(|ty| ty.dtype.is_float());
            let Some(writer) = graph.writer(value).filter(|_| is_float) else { continue };
            if !has_elements(&replay.original.ops[writer.op.0], writer.slot) {
                continue;
            }
            let (wide, flag) = (names.fresh("probe"), names.fresh("probe"));
            let widen = Op::new("cast").input("X", replay.alias(name)).output("Out", &wide);
            let check = Op::new("check_finite_and_unscale").input("X", &wide).input("Scale", &one);
            probes[writer.op.0].push(widen.attr("out_dtype", DType::Fp32));
            probes[writer.op.0].push(check.output("Out", &wide).output("FoundInfinite", &flag));
            probed.push(value);
            flags.push(flag);
        }
        let checked = session.training.gradients.iter();
        let gradients = checked
            .filter_map(|(name, original)| Some((original.clone(), graph.last_value(name)?)))
            .collect();
        let loss = session.program.loss.as_deref().and_then(|name| graph.last_value(name));
        let feeds = with_scale(&replay, batch, 1.0)?.types();
        let plan =
            Plan { id: session.engine.compile(&replay.block(probes), &feeds, &flags)?, fetches: flags.len() };
        Ok(Self { replay, plan, probed, gradients, loss })
    }

    /// The gradients that are not finite when `step` runs on `batch` with this loss scale.
    pub fn bad_gradients(
        &self,
        session: &mut Session,
        batch: &Batch,
        step: u64,
        scale: f64,
    ) -> Result<Vec<String>> {
        let bad = self.bad_values(session, batch, step, scale)?;
        Ok(self
            .gradients
            .iter()
            .filter(|(_, value)| bad.contains(value))
            .map(|(name, _)| name.clone())
            .collect())
    }

    /// `None` if the loss and the gradients are finite.
    pub fn diagnose(
        &self,
        session: &mut Session,
        batch: &Batch,
        step: u64,
        scale: f64,
    ) -> Result<Option<Diagnosis>> {
        let graph = DefUse::of(&self.replay.original);
        let bad = self.bad_values(session, batch, step, scale)?;
        let behind = self.behind_results(&graph, &bad);
        let mut given: Vec<ValueId> = graph.values().filter(|value| graph.writer(*value).is_none()).collect();
        given.sort_by_key(|value| !batch.tensors.contains_key(graph.name(*value)));
        for value in given {
            let reader = graph.readers(value).into_iter().find_map(|read| {
                graph.writes(read.op).into_iter().find(|write| behind.contains(&write.value))
            });
            let Some(reader) = reader else { continue };
            let site = self.site(&graph, reader.op, reader.value);
            if let Some(diagnosis) = bad_input(session, batch, graph.name(value), site)? {
                return Ok(Some(diagnosis));
            }
        }
        // A constant of -inf is a mask, and only at fault if nothing else is.
        let sources = behind
            .iter()
            .filter_map(|value| graph.writer(*value))
            .filter(|write| graph.reads(write.op).iter().all(|read| !behind.contains(&read.value)));
        let first = sources.min_by_key(|write| (graph.reads(write.op).is_empty(), write.op, write.value));
        let Some(first) = first else { return Ok(None) };
        let site = self.site(&graph, first.op, first.value);
        if self.replay.original.ops[first.op.0].role == Role::Forward {
            return Ok(Some(Diagnosis::ForwardOverflow(site)));
        }
        let mut works = (scale.log2().ceil() - 1.0).exp2();
        while self.replay.scale.is_some() && works >= LOWEST_SCALE {
            if self.behind_results(&graph, &self.bad_values(session, batch, step, works)?).is_empty() {
                return Ok(Some(Diagnosis::ScaleTooHigh { site, scale, works }));
            }
            works /= 2.0;
        }
        Ok(Some(Diagnosis::BackwardOverflow(site)))
    }

    fn bad_values(
        &self,
        session: &mut Session,
        batch: &Batch,
        step: u64,
        scale: f64,
    ) -> Result<HashSet<ValueId>> {
        let flags = session.run(&self.plan, step, &with_scale(&self.replay, batch, scale)?)?;
        let raised = self.probed.iter().zip(flags).filter(|(_, flag)| flag.values().any(|it| it != 0.0));
        Ok(raised.map(|(value, _)| *value).collect())
    }

    /// The bad values from which an unbroken chain of bad values leads to the loss or a gradient.
    fn behind_results(&self, graph: &DefUse, bad: &HashSet<ValueId>) -> HashSet<ValueId> {
        let results = self.gradients.iter().map(|(_, value)| *value).chain(self.loss);
        let starts = results.filter(|value| bad.contains(value));
        graph.walk_back(starts, |_| true, |read| bad.contains(&read.value)).values.into_iter().collect()
    }

    fn site(&self, graph: &DefUse, op: OpId, value: ValueId) -> Site {
        let (block, output) = (&self.replay.original, graph.name(value));
        let dtype = block.ty(output).map(|ty| ty.dtype);
        let Op { kind, node, .. } = &block.ops[op.0];
        Site { index: op.0, kind: kind.clone(), node: node.clone(), output: output.to_owned(), dtype }
    }
}

fn has_elements(op: &Op, slot: &str) -> bool {
    let slot = crate::ops::find(&op.kind).and_then(|def| def.output_slot(slot));
    slot.is_some_and(|slot| slot.holds != crate::ops::Holds::Nothing)
}

fn with_scale(replay: &Replay, batch: &Batch, scale: f64) -> Result<Batch> {
    let mut batch = batch.clone();
    if let Some((name, ty)) = &replay.scale {
        let shape = ty.dims().unwrap_or_default();
        batch.tensors.insert(name.clone(), Tensor::from_values(ty.dtype, &shape, std::iter::once(scale))?);
    }
    Ok(batch)
}

/// The diagnosis if the data or state called `name` is not finite.
fn bad_input(session: &mut Session, batch: &Batch, name: &str, reader: Site) -> Result<Option<Diagnosis>> {
    let variable = name.to_owned();
    if session.program.main.var(name).is_some_and(|var| var.is_persistable()) {
        let is_bad = session.get(name)?.values().any(|value| !value.is_finite());
        return Ok(is_bad.then_some(Diagnosis::BadState { variable }));
    }
    let Some(tensor) = batch.tensors.get(name) else { return Ok(None) };
    Ok(tensor.values().enumerate().find(|(_, value)| !value.is_finite()).map(|(position, value)| {
        let row = batch.rows[position * batch.rows.len() / tensor.len()];
        Diagnosis::BadData { variable, row, value, reader }
    }))
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node = self.node.as_ref().map_or_else(String::new, |node| format!(", node {node}"));
        write!(f, "main op {} ({}{node}), whose output `{}`", self.index, self.kind, self.output)?;
        match self.dtype {
            Some(dtype) => write!(f, " ({dtype}) is not finite"),
            None => write!(f, " is not finite"),
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let at_fault = |site: &Site| format!("the first op at fault is {site}");
        let (cause, site, detail) = match self {
            Self::BadData { variable, row, value, reader } => (
                Cause::BadData,
                None,
                format!("row {row} of `{variable}` holds {value}, and {}", at_fault(reader)),
            ),
            Self::BadState { variable } => {
                (Cause::BadWeights, None, format!("`{variable}` is not finite before the step begins"))
            }
            Self::ForwardOverflow(site) => (Cause::ForwardOverflow, Some(site), at_fault(site)),
            Self::ScaleTooHigh { site, scale, works } => {
                let detail = format!("at {scale} {}; at {works} all gradients are finite", at_fault(site));
                (Cause::ScaleTooHigh, Some(site), detail)
            }
            Self::BackwardOverflow(site) => (Cause::BackwardOverflow, Some(site), at_fault(site)),
        };
        let (kind, dtype) = site.map_or(("", None), |site| (&site.kind, site.dtype));
        write!(f, "{cause}: {detail}. {}", cause.remedy(kind, dtype))
    }
}
