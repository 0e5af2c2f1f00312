//! Decides the dtype of each variable whose name must last, and which weights get a master.

use indexmap::IndexMap;

use super::flow::{Flow, Need, is_movable};
use super::options::Settings;
use super::rules::Verdicts;
use super::{Amp, Level, weights};
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Result};
use crate::ir::graph::{OpId, ValueId};
use crate::ir::{DType, Names, Op, Role, Var, VarKind};
use crate::ops::Precision;

pub(super) struct Storage {
    /// Variables that have this dtype whatever the ops around them compute in.
    pinned: HashMap<String, DType>,
    /// Weights whose dtype follows from the precisions of their readers.
    undecided: HashSet<String>,
    /// Persistables that the update writes.
    updated: HashSet<String>,
    /// The master of each half weight that is updated, in the order of declaration.
    pub masters: IndexMap<String, String>,
    /// Each half moment of an optimizer, with the fp32 temporary that the update works on.
    pub moments: IndexMap<String, String>,
    /// At o3 a master is a temporary.
    pub masters_last: bool,
    pub weights_may_be_half: bool,
    /// The largest magnitude in each frozen weight that half precision cannot hold.
    pub unfit: HashMap<String, f64>,
}

impl Storage {
    pub fn before_placement(
        flow: &Flow,
        verdicts: &Verdicts,
        amp: &Amp,
        settings: &Settings,
    ) -> Result<Self> {
        let uses = Uses { chosen: weights::chosen(flow, amp)?, ..Uses::of(flow, verdicts) };
        let largest =
            |name: &&str| Some(((*name).to_owned(), flow.program.weights.get(*name)?.largest_finite()));
        let mut storage = Self {
            unfit: verdicts.unfit.iter().filter_map(largest).collect(),
            pinned: HashMap::default(),
            undecided: HashSet::default(),
            updated: uses.updated.iter().map(|name| (*name).to_owned()).collect(),
            masters: IndexMap::new(),
            moments: IndexMap::new(),
            masters_last: settings.level != Level::O3,
            weights_may_be_half: settings.level != Level::O1 && settings.dtype.is_half(),
        };
        let outputs: HashSet<&str> = flow.program.outputs.iter().map(String::as_str).collect();
        let update = flow.update_ops().flat_map(|op| flow.program.main.ops[op.0].nested());
        let moments: HashSet<&str> = update.flat_map(Op::moments).collect();
        for var in flow.program.main.vars() {
            let name = var.name.as_str();
            let Some(dtype) = var.dtype().filter(|&dtype| is_movable(dtype)) else { continue };
            let is_loss = flow.program.loss.as_deref() == Some(name);
            let pinned = match var.kind {
                VarKind::State
                    if dtype.is_half() && uses.bound.contains(name) && uses.updated.contains(name) =>
                {
                    let fix = "declare it fp32";
                    return Err(Error::program(format!(
                        "`{name}` is half state that a sub-block and the optimizer share; {fix}"
                    )));
                }
                _ if uses.bound.contains(name) && settings.half_io.contains(name) => {
                    return Err(Error::program(format!(
                        "`{name}` cannot be made half, since a sub-block or an unknown op depends on its dtype; \
                         use a half-io pattern that leaves it out"
                    )));
                }
                _ if uses.bound.contains(name) => dtype,
                _ if settings.half_io.contains(name) => settings.dtype,
                // A parameter that an optimizer moves keeps its master.
                _ if verdicts.running.contains(name)
                    && !(var.is_trainable() && uses.optimized.contains(name)) =>
                {
                    DType::Fp32
                }
                VarKind::Temp if is_loss => DType::Fp32,
                VarKind::Temp if !outputs.contains(name) => continue,
                VarKind::State
                    if settings.moments.is_half()
                        && moments.contains(name)
                        && !uses.in_model.contains(name) =>
                {
                    storage.moments.insert(name.to_owned(), String::new());
                    settings.moments
                }
                VarKind::State
                    if uses.updated.contains(name)
                        || !uses.in_model.contains(name) && uses.in_update.contains(name) =>
                {
                    DType::Fp32
                }
                VarKind::Param if !outputs.contains(name) => {
                    match storage.weight_dtype(var, dtype, &uses, settings) {
                        Some(dtype) => dtype,
                        None => continue,
                    }
                }
                _ => dtype,
            };
            storage.pinned.insert(name.to_owned(), pinned);
        }
        Ok(storage)
    }

    /// A weight's dtype; or `None`, noting it as undecided.
    fn weight_dtype(&mut self, var: &Var, dtype: DType, uses: &Uses, settings: &Settings) -> Option<DType> {
        let name = var.name.as_str();
        if uses.unknown.contains(name) && dtype.is_half() && self.weights_may_be_half {
            Some(dtype)
        } else if !self.weights_may_be_half || uses.unknown.contains(name) || uses.wide.contains(name) {
            Some(DType::Fp32)
        } else if let Some(&class) = uses.chosen.get(name) {
            Some(if class == Precision::Half && !uses.unfit.contains(name) {
                settings.dtype
            } else {
                DType::Fp32
            })
        } else if dtype.is_half() {
            self.undecided.insert(name.to_owned());
            Some(settings.dtype)
        } else if uses.unrounded.contains(name) && !uses.updated.contains(name) {
            Some(DType::Fp32)
        } else {
            self.undecided.insert(name.to_owned());
            None
        }
    }

    /// Makes every undecided weight half that an op reads in half, and names the masters.
    pub fn settle_weights(
        &mut self,
        flow: &Flow,
        precisions: &[Option<DType>],
        settings: &Settings,
        names: &mut Names,
    ) {
        for site in flow
            .sites
            .iter()
            .zip(precisions)
            .filter(|(_, precision)| precision.is_some_and(DType::is_half))
            .map(|(site, _)| site)
        {
            for read in site.reads.iter().filter(|read| flow.read_need(read) == Need::Precision) {
                let name = flow.graph.name(read.value);
                if self.undecided.contains(name) {
                    self.pinned.insert(name.to_owned(), settings.dtype);
                }
            }
        }
        for name in self.undecided.drain() {
            self.pinned.entry(name).or_insert(DType::Fp32);
        }
        // Only now, so that each op's precision is what it would be had this program come first.
        if let Some(held) = flow.program.sizing.held.as_ref().filter(|_| settings.dtype.is_half()) {
            for (name, dtype) in &mut self.pinned {
                *dtype = held.dtypes.get(name).copied().unwrap_or(*dtype);
            }
        }
        self.moments.iter_mut().for_each(|(name, wide)| *wide = names.fresh(&format!("{name}.fp32")));
        for var in flow.program.params() {
            if self.updated.contains(&var.name) && self.pinned(&var.name).is_some_and(DType::is_half) {
                self.masters.insert(var.name.clone(), names.fresh(&format!("{}.master", var.name)));
            }
        }
    }

    pub fn pinned(&self, name: &str) -> Option<DType> {
        self.pinned.get(name).copied()
    }

    pub fn into_pinned(self) -> HashMap<String, DType> {
        self.pinned
    }

    pub fn is_undecided(&self, name: &str) -> bool {
        self.undecided.contains(name)
    }

    /// The master of a weight, if it holds a value between steps.
    pub fn lasting_master(&self, name: &str) -> Option<&str> {
        self.masters.get(name).filter(|_| self.masters_last).map(String::as_str)
    }
}

/// The ways in which variables are used, by name.
#[derive(Default)]
struct Uses<'a> {
    /// A sub-block uses it, or an unknown op changes it in place: no copy can stand in for it.
    bound: HashSet<&'a str>,
    /// An unknown op reads it.
    unknown: HashSet<&'a str>,
    /// A norm slot reads it, or the model writes it.
    wide: HashSet<&'a str>,
    /// Half precision cannot hold it, or an op that must be fp32 reads it: without a master, it must be fp32 too.
    unrounded: HashSet<&'a str>,
    /// Half precision cannot hold it.
    unfit: HashSet<&'a str>,
    /// A pattern says how it is stored.
    chosen: HashMap<&'a str, Precision>,
    in_model: HashSet<&'a str>,
    in_update: HashSet<&'a str>,
    updated: HashSet<&'a str>,
    /// An op of the optimizer's role writes it.
    optimized: HashSet<&'a str>,
}

impl<'a> Uses<'a> {
    fn of(flow: &Flow<'a>, verdicts: &Verdicts<'a>) -> Self {
        let mut uses =
            Self { unrounded: verdicts.unfit.clone(), unfit: verdicts.unfit.clone(), ..Self::default() };
        let name = |value: ValueId| flow.graph.name(value);
        let persistable = |value: ValueId| flow.var(value).is_some_and(Var::is_persistable);
        // The graph casts a computed value back for a subgraph, but cannot do so for one that it is given.
        let is_given = |name: &&str| flow.program.main.var(name).is_some_and(|var| var.kind != VarKind::Temp);
        let kept = flow.limits.iter().flat_map(|limits| &limits.kept).map(String::as_str);
        uses.bound
            .extend(kept.filter(|name| is_given(name) || flow.program.outputs.iter().any(|it| it == name)));
        uses.bound.extend(flow.phases.opened.crossing.iter().map(String::as_str));
        for (index, site) in flow.sites.iter().enumerate() {
            if verdicts.ops[site.leader].class == Precision::Fp32 {
                uses.unrounded
                    .extend(flow.operands(OpId(index)).filter(|&value| persistable(value)).map(name));
            }
            let touched = || site.reads.iter().chain(&site.writes).map(|used| used.value);
            uses.in_model.extend(touched().filter(|&value| persistable(value)).map(name));
            uses.wide.extend(
                site.writes.iter().map(|write| write.value).filter(|&value| persistable(value)).map(name),
            );
            if !site.op.blocks.is_empty() {
                uses.bound.extend(touched().map(name));
            } else if site.call.is_none() {
                let read: HashSet<&str> = site.op.inputs.names().collect();
                uses.bound.extend(site.op.outputs.names().filter(|written| read.contains(written)));
                uses.unknown.extend(read);
            } else {
                let wide =
                    site.reads.iter().filter(|read| flow.read_need(read) == Need::Exactly(DType::Fp32));
                uses.wide.extend(wide.map(|read| name(read.value)));
            }
            // An attribute that names a variable is not renamed with the slots.
            for (_, attr) in site.op.attrs.iter() {
                match attr {
                    crate::ir::Attr::Var(name) => uses.bound.extend([name.as_str()]),
                    crate::ir::Attr::Vars(names) => uses.bound.extend(names.iter().map(String::as_str)),
                    _ => {}
                }
            }
        }
        for op in flow.update_ops() {
            let optimizers = flow.program.main.ops[op.0].nested().filter(|op| op.role == Role::Optimize);
            uses.optimized.extend(optimizers.flat_map(|op| op.outputs.names()));
            uses.in_update.extend(flow.graph.reads(op).iter().map(|read| name(read.value)));
            uses.updated.extend(
                flow.graph
                    .writes(op)
                    .iter()
                    .map(|write| write.value)
                    .filter(|&value| persistable(value))
                    .map(name),
            );
        }
        uses
    }
}
