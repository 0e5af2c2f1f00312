//! A rewrite's forward and backward pass, compiled to run over the fp32 session's state and to change none of it.

use std::collections::{HashMap, HashSet};

use super::model::{Model, Rewrite};
use super::probe::{Probed, probe};
use crate::error::Result;
use crate::ir::{Block, DType, Names, Op, Role, Tensor, VarKind};
use crate::passes::Marker;
use crate::train::Session;
use crate::train::data::Batch;
use crate::train::engine::PlanId;

/// All probes of a run share this many sampled elements, within the limits for one.
const SAMPLE_BUDGET: usize = 1 << 19;
const SAMPLE_SIZES: (usize, usize) = (512, 4096);

/// Which values a trace sums up, beside the results and gradients that it returns whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Probes {
    None,
    Computed,
    /// Data and weights too.
    All,
}

pub(super) struct Trace {
    pub plan: PlanId,
    /// For each value, whether the loss scale multiplies it.
    pub scaled: Vec<bool>,
    /// For each value that is probed, the first of its two fetches.
    probes: Vec<Option<usize>>,
    /// The data variable that stands in for the loss scale.
    scale: Option<String>,
}

impl Trace {
    /// The first fetches are the model's results, then its gradients.
    pub fn new(
        session: &mut Session,
        model: &Model,
        rewrite: &Rewrite,
        wanted: Probes,
        batch: &Batch,
    ) -> Result<Self> {
        let probed = model.values.iter().filter(|value| value.is_probed).count();
        let sample_size = (SAMPLE_BUDGET / probed.max(1)).clamp(SAMPLE_SIZES.0, SAMPLE_SIZES.1);
        let mut stage = Stage::new(session, rewrite);
        let (mut probes, mut summaries) = (vec![None; model.values.len()], Vec::new());
        let whole = model.results.len() + model.gradients.len();
        let mut add_probe = |stage: &mut Stage, value: usize, name: &str| {
            probes[value] = Some(whole + summaries.len());
            summaries.extend(stage.probe(name, sample_size));
        };
        for (id, value) in model.values.iter().enumerate() {
            if wanted == Probes::All && value.is_probed && model.writer(id).is_none() {
                add_probe(&mut stage, id, &value.name);
            }
        }

        let mut scaled = vec![false; model.values.len()];
        let mut scaled_names: HashSet<&str> = rewrite.report.loss_scale.as_deref().into_iter().collect();
        let mut gradients = HashMap::new();
        let mut nodes = rewrite.positions.iter().zip(0..).peekable();
        for (position, op) in rewrite.model_ops().iter().enumerate() {
            let is_scaled = op.inputs.names().any(|name| scaled_names.contains(name));
            for name in op.outputs.names() {
                if is_scaled {
                    scaled_names.insert(name)
                } else {
                    scaled_names.remove(name)
                };
            }
            stage.push(op);
            let Some((_, node)) = nodes.next_if(|(at, _)| **at == position) else { continue };
            for (name, value) in
                op.outputs.names().zip(model.writes(node)).filter(|(_, id)| model.values[*id].is_probed)
            {
                scaled[value] = is_scaled && model.values[value].is_float;
                if wanted != Probes::None {
                    add_probe(&mut stage, value, name);
                }
                if model.gradients.binary_search(&value).is_ok() {
                    gradients.insert(value, stage.keep(name));
                }
            }
        }
        let mut fetch: Vec<String> =
            model.results.iter().map(|&value| stage.keep(&model.values[value].name)).collect();
        fetch.extend(model.gradients.iter().filter_map(|value| gradients.remove(value)));
        fetch.extend(summaries);
        let (scale, block) = (stage.scale.clone(), stage.finish());
        let feeds = with_scale(batch, scale.as_deref(), 1.0)?.types();
        Ok(Self { plan: session.compile_block(&block, &feeds, &fetch)?, scaled, probes, scale })
    }

    pub fn has_scale(&self) -> bool {
        self.scale.is_some()
    }

    pub fn run(&self, session: &mut Session, step: u64, batch: &Batch, scale: f64) -> Result<()> {
        session.run_block(self.plan, step, &with_scale(batch, self.scale.as_deref(), scale)?)
    }

    /// What the last run found of a value.
    pub fn probed(&self, session: &Session, value: usize) -> Option<Probed> {
        self.probes[value].map(|first| fetch_probe(session, self.plan, first))
    }
}

/// The probe whose two variables are fetched from `first` on.
pub(super) fn fetch_probe(session: &Session, plan: PlanId, first: usize) -> Probed {
    Probed::decode(session.fetched(plan, first).1, session.fetched(plan, first + 1).1)
}

fn with_scale(batch: &Batch, name: Option<&str>, scale: f64) -> Result<Batch> {
    let mut batch = batch.clone();
    if let Some(name) = name {
        batch.tensors.insert(name.to_owned(), Tensor::from_f32(&[1], &[scale as f32])?);
    }
    Ok(batch)
}

impl Rewrite {
    /// The model's ops with the casts between them, and those that take its last results home.
    pub fn model_ops(&self) -> &[Op] {
        let (ops, end) = (&self.program.main.ops, self.positions.last().map_or(0, |last| last + 1));
        let follows =
            |op: &&Op| op.kind == "cast" && op.role == Role::Forward || Marker::of(op) == Some(Marker::End);
        &ops[..end + ops[end..].iter().take_while(follows).count()]
    }
}

/// Builds a block in which a rewrite's persistables and data are temporaries, made from the session's when first needed.
pub(super) struct Stage<'a> {
    session: &'a Session,
    rewrite: &'a Rewrite,
    ops: Vec<Op>,
    /// The position of the start of each body that is open.
    open: Vec<usize>,
    names: Names,
    aliases: HashMap<String, String>,
    /// The parameter of each master.
    params: HashMap<&'a str, &'a str>,
    scale: Option<String>,
}

impl<'a> Stage<'a> {
    pub fn new(session: &'a Session, rewrite: &'a Rewrite) -> Self {
        let (mut names, mut aliases) = (Names::of(&rewrite.program), HashMap::new());
        let scale = rewrite.report.loss_scale.as_ref().map(|name| {
            let fed = names.fresh(name);
            aliases.insert(name.clone(), fed.clone());
            fed
        });
        let params =
            rewrite.report.masters.iter().map(|(param, master)| (master.as_str(), param.as_str())).collect();
        Self { session, rewrite, ops: Vec::new(), open: Vec::new(), names, aliases, params, scale }
    }

    pub fn push(&mut self, op: &Op) {
        let written: HashSet<&str> = op.nested().flat_map(|op| op.outputs.names()).collect();
        let read: Vec<&str> = op.nested().flat_map(|op| op.inputs.names()).collect();
        for name in read.iter().copied().chain(op.nested().flat_map(|op| op.outputs.names())) {
            // What a body writes may be read in its next pass, or keep its old value.
            let crosses = self.rewrite.opened.crossing.contains(name);
            self.stand_in(
                name,
                crosses || written.contains(name),
                crosses || read.contains(&name) || !op.blocks.is_empty(),
            );
        }
        let mut op = op.clone();
        op.rename_all(&self.aliases);
        match Marker::of(&op) {
            Some(Marker::Start) => self.open.push(self.ops.len()),
            Some(Marker::End) => drop(self.open.pop()),
            None => {}
        }
        self.ops.push(op);
    }

    /// Gives a persistable or data variable a temporary, if it is written or the session holds it in another form.
    fn stand_in(&mut self, name: &str, is_written: bool, is_read: bool) {
        let var = self.rewrite.program.main.var(name).filter(|var| var.kind != VarKind::Temp);
        let Some(dtype) = var.and_then(|var| var.dtype()).filter(|_| !self.aliases.contains_key(name)) else {
            return;
        };
        let source = self.params.get(name).copied().unwrap_or(name);
        let held = self.session.held_dtype(source).unwrap_or(dtype);
        if source == name && held == dtype && !is_written {
            return;
        }
        let alias = self.names.fresh(name);
        if is_read {
            let copy = match held == dtype {
                true => Op::new("assign"),
                false => Op::new("cast").attr("in_dtype", held).attr("out_dtype", dtype),
            };
            // Inside a body, the copy might not be made, or be made again.
            let place = self.open.first().copied().unwrap_or(self.ops.len());
            self.ops.insert(place, copy.input("X", source).output("Out", &alias));
            self.open.iter_mut().for_each(|start| *start += 1);
        }
        self.aliases.insert(name.to_owned(), alias);
    }

    pub fn finish(self) -> Block {
        let mut block = Block::default();
        block.ops = self.rewrite.opened.close(self.ops, &mut block);
        block
    }

    /// Probes what the variable holds now, and returns the names to fetch.
    pub fn probe(&mut self, name: &str, sample_size: usize) -> [String; 2] {
        let results = [self.names.fresh("totals"), self.names.fresh("sample")];
        let mut probe = probe(self.alias(name), &results, sample_size);
        probe.inputs.set("When", self.open.iter().flat_map(|&start| self.ops[start].inputs.names()));
        self.ops.push(probe);
        results
    }

    /// A name for what the variable holds now, which later writes leave alone.
    fn keep(&mut self, name: &str) -> String {
        let kept = self.names.fresh("kept");
        self.ops.push(Op::new("assign").input("X", self.alias(name)).output("Out", &kept));
        kept
    }

    fn alias<'b>(&'b self, name: &'b str) -> &'b str {
        self.aliases.get(name).map_or(name, String::as_str)
    }
}

/// For each value, the half type that the rewrite writes or reads it in.
pub(super) fn half_types(model: &Model, rewrite: &Rewrite) -> Vec<Option<DType>> {
    let mut types = vec![None; model.values.len()];
    for (index, node) in model.nodes.iter().enumerate() {
        let written =
            rewrite.program.main.ops[rewrite.positions[index]].outputs.names().zip(model.writes(index));
        for (name, value) in written {
            types[value] = rewrite.program.main.ty(name).map(|ty| ty.dtype).filter(|dtype| dtype.is_half());
        }
        if let Some(half) = rewrite.report.decisions[index].precision.filter(|dtype| dtype.is_half()) {
            node.operands.iter().for_each(|&value| types[value] = Some(half));
        }
    }
    types
}
