//! A rewrite's forward and backward pass, compiled to run over the fp32 session's state and to change none of it.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::distance::Raw;
use super::judged::{Logits, Measure};
use super::model::{Model, Rewrite};
use super::probe::{Probed, probe};
use super::survey::{Surveyed, survey};
use crate::error::Result;
use crate::ir::graph::{Use, ValueId};
use crate::ir::{DType, Op, Role, VarKind};
use crate::passes::Marker;
use crate::train::data::Batch;
use crate::train::engine::PlanId;
use crate::train::{Session, Stage};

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
    pub has_scale: bool,
    /// The fetch of each value that is judged, and of each gradient.
    whole: HashMap<usize, usize>,
    /// For each value that is probed, the first of its two fetches.
    probes: Vec<Option<usize>>,
    /// For each op with a recipe, its layer and the fetch of its survey.
    surveys: Vec<(usize, usize)>,
}

impl Trace {
    /// `rounded` names weights and data that pass through a half type on their way in.
    pub fn new(
        session: &mut Session,
        model: &Model,
        (rewrite, rounded): (&Rewrite, HashMap<&str, DType>),
        wanted: Probes,
        batch: &Batch,
    ) -> Result<Self> {
        let probed = model.values.iter().filter(|value| value.is_probed).count();
        let sample_size = (SAMPLE_BUDGET / probed.max(1)).clamp(SAMPLE_SIZES.0, SAMPLE_SIZES.1);
        let mut stage = rewrite.stage(session);
        stage.rounded = rounded;
        let (mut probes, mut fetch) = (vec![None; model.values.len()], Vec::new());
        let mut add_probe = |stage: &mut Stage, value: usize, name: &str| {
            probes[value] = Some(fetch.len());
            fetch.extend(probe(stage, name, sample_size));
        };
        for (id, value) in model.values.iter().enumerate() {
            if wanted == Probes::All && value.is_probed && model.writer(id).is_none() {
                add_probe(&mut stage, id, &value.name);
            }
        }

        let measures: HashMap<usize, Measure> =
            model.judged.iter().map(|it| (it.value, it.measure)).collect();
        let mut scaled = vec![false; model.values.len()];
        let mut scaled_names: HashSet<&str> = rewrite.report.loss_scale.as_deref().into_iter().collect();
        let (mut kept, mut surveys) = (Vec::new(), Vec::new());
        let layers = rewrite.report.layers().filter(|_| wanted != Probes::None);
        let layers: HashMap<usize, usize> = layers
            .flat_map(|(op, layer)| layer.gradients.iter().copied().chain([op]).map(move |own| (own, op)))
            .collect();
        let mut at_end = Vec::from_iter(model.results.iter().map(|&it| (it, model.values[it].name.as_str())));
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
            surveys.extend(
                layers.get(&node).filter(|_| op.recipe().is_some()).map(|&it| (it, survey(&mut stage, op))),
            );
            for (name, value) in op.outputs.names().zip(model.writes(node)) {
                let is_probed = model.values[value].is_probed;
                scaled[value] = is_probed && is_scaled && model.values[value].is_float;
                if is_probed && wanted != Probes::None {
                    add_probe(&mut stage, value, name);
                }
                match measures.get(&value) {
                    // A branch that is not taken leaves state as it was, so that is read outside of it.
                    Some(Measure::State) => at_end.push((value, rewrite.stored(position, name))),
                    Some(Measure::Logits { kind: Logits::Inner, .. }) => kept.push((value, stage.keep(name))),
                    _ if model.gradients.binary_search(&value).is_ok() => {
                        kept.push((value, stage.keep(name)))
                    }
                    _ => {}
                }
            }
        }
        let at_end: BTreeMap<usize, &str> = at_end.into_iter().collect();
        kept.extend(at_end.into_iter().map(|(value, name)| (value, stage.keep(name))));
        let whole = kept.iter().map(|(value, _)| *value).zip(fetch.len()..).collect();
        fetch.extend(kept.into_iter().map(|(_, name)| name));
        let (layers, names): (Vec<usize>, Vec<String>) = surveys.into_iter().unzip();
        let surveys = layers.into_iter().zip(fetch.len()..).collect();
        fetch.extend(names);
        let (has_scale, block) = (rewrite.report.loss_scale.is_some(), stage.finish());
        let feeds = batch.with_scale(has_scale.then_some(1.0))?.types();
        Ok(Self {
            plan: session.compile_block(&block, &feeds, &fetch)?,
            scaled,
            has_scale,
            whole,
            probes,
            surveys,
        })
    }

    pub fn run(&self, session: &mut Session, step: u64, batch: &Batch, scale: f64) -> Result<()> {
        session.run_block(self.plan, step, &batch.with_scale(self.has_scale.then_some(scale))?)
    }

    /// What the last run gave a judged value or a gradient.
    pub fn whole<'a>(&self, session: &'a Session, value: usize) -> Raw<'a> {
        session.fetched(self.plan, self.whole[&value])
    }

    pub fn shape(&self, session: &Session, value: usize) -> Vec<usize> {
        session.fetched_shape(self.plan, self.whole[&value])
    }

    /// What the last run found of the products that follow a recipe.
    pub fn surveyed(&self, session: &Session) -> Vec<Surveyed> {
        self.surveys
            .iter()
            .flat_map(|&(op, fetch)| Surveyed::read(op, session.fetched(self.plan, fetch).1))
            .collect()
    }

    /// What the last run found of a value.
    pub fn probed(&self, session: &Session, value: usize) -> Option<Probed> {
        self.probes[value].map(|first| Probed::fetched(session, self.plan, first))
    }
}

impl Rewrite {
    /// The model's ops with the casts between them, and those that take its last results home.
    pub fn model_ops(&self) -> &[Op] {
        let (ops, end) = (&self.program.main.ops, self.positions.last().map_or(0, |last| last + 1));
        let follows =
            |op: &&Op| op.kind == "cast" && op.role == Role::Forward || Marker::of(op) == Some(Marker::End);
        &ops[..end + ops[end..].iter().take_while(follows).count()]
    }

    /// Where the `name` that the op at `position` writes comes to rest: a cast may follow that widens it.
    fn stored<'a>(&'a self, position: usize, name: &'a str) -> &'a str {
        let is_inserted_cast = |op: &&Op| op.kind == "cast" && op.origin.id.is_none();
        let mut casts = self.model_ops()[position + 1..].iter().take_while(is_inserted_cast);
        let copy =
            casts.find(|cast| cast.inputs.first("X") == Some(name)).and_then(|it| it.outputs.first("Out"));
        copy.filter(|copy| self.program.main.ty(copy).is_some_and(|ty| !ty.dtype.is_half())).unwrap_or(name)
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
        if let Some(half) = rewrite.half_precision(index) {
            node.operands.iter().for_each(|&value| types[value] = Some(half));
        }
    }
    types
}

/// The weights and data that the rewrite rounds, before it computes anything from them.
pub(super) fn rounded_inputs<'a>(model: &'a Model, rewrite: &Rewrite) -> HashMap<&'a str, DType> {
    let types = half_types(model, rewrite);
    let halves = (0..types.len()).filter(|&value| types[value].is_some()).map(ValueId);
    let reached = model.graph.walk_back(halves, |write: Use| model.form(write.op.0).moves(), |_| true);
    let given = reached.values.into_iter().filter(|value| model.writer(value.0).is_none());
    let is_state = |name: &str| model.judged.iter().any(|it| model.values[it.value].name == name);
    let rounded =
        given.map(|value| &model.values[value.0]).filter(|it| it.is_float && it.kind != VarKind::Temp);
    rounded
        .map(|it| it.name.as_str())
        .filter(|name| !is_state(name))
        .map(|name| (name, rewrite.report.dtype))
        .collect()
}
