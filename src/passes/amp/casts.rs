//! Rewrites the model's ops at their new precisions, casting each value at most once per dtype.

use super::Target;
use super::flow::{ASSUMED_SIZE, Flow, Need, Site};
use super::placement::{CAST_BYTES, Placement};
use super::storage::Storage;
use crate::collections::{HashMap, HashSet};
use crate::ir::graph::{Use, ValueId};
use crate::ir::{Block, DType, GRAD, Names, Op, Role, Var, VarKind, grad_name};
use crate::passes::blocks::{Marker, Opened, closed_position};
use crate::passes::edit::{cast, copy, retype_attrs};
use crate::passes::phases::Handover;

/// The rewritten model, ending with the ops that widen what the update reads.
#[derive(Default)]
pub(super) struct Model {
    pub ops: Vec<Op>,
    /// Where each op of the original is among them, while bodies are open.
    pub positions: Vec<usize>,
    /// New and changed declarations of data and temporaries.
    pub vars: Vec<Var>,
    /// The position of the op that seeds the loss's gradient.
    pub seed: Option<usize>,
    /// The gradients, under the names of their fp32 copies.
    pub gradients: Vec<Handover>,
    /// What the update must use in place of each variable.
    pub aliases: HashMap<String, String>,
    /// Half outputs of the program that the update writes, each under its alias.
    pub late_outputs: Vec<String>,
    /// The casts inserted, apart from those of the weights' own gradients, and the bytes that they move.
    pub casts: usize,
    pub cast_bytes: u64,
}

impl Model {
    /// Puts the bodies of branches and loops back, and their variables with them.
    pub fn close(&mut self, opened: &Opened, main: &mut Block) {
        if self.ops.iter().any(|op| Marker::of(op).is_some()) {
            self.vars.drain(..).for_each(|var| main.declare(var));
            self.seed = self.seed.map(|seed| closed_position(&self.ops, seed));
            self.ops = opened.close(std::mem::take(&mut self.ops), main);
        }
    }
}

pub(super) fn rewrite(placement: &Placement, target: Target, names: &mut Names) -> Model {
    let Placement { flow, precisions, storage, .. } = placement;
    let mut writer = Writer {
        flow,
        precisions,
        storage,
        target,
        names,
        owners: gradient_owners(flow),
        declared: HashMap::default(),
        copies: vec![Vec::new(); flow.graph.values().len()],
        made_inside: Vec::new(),
        model: Model::default(),
    };
    writer.declare_dtypes();
    for (index, site) in flow.sites.iter().enumerate() {
        writer.op(index, site);
    }
    writer.hand_over();
    writer.model
}

/// The parameter of each gradient, where an optimizer op or the usual name tells. Only names depend on this.
fn gradient_owners<'a>(flow: &Flow<'a>) -> HashMap<&'a str, &'a str> {
    let update = flow.program.main.ops[flow.sites.len()..].iter().flat_map(Op::nested);
    let stated: HashMap<&str, &str> =
        update.filter_map(|op| op.inputs.first("Grad").zip(op.inputs.first("Param"))).collect();
    let owner = |gradient: &'a Handover| {
        let name = gradient.name.as_str();
        Some((name, stated.get(name).copied().or_else(|| name.strip_suffix(GRAD))?))
    };
    flow.phases.gradients.iter().filter_map(owner).collect()
}

struct Writer<'a> {
    flow: &'a Flow<'a>,
    precisions: &'a [Option<DType>],
    storage: &'a Storage,
    target: Target,
    names: &'a mut Names,
    owners: HashMap<&'a str, &'a str>,
    /// The dtype that each variable is declared with from now on, and whether all its values must be stored there.
    declared: HashMap<&'a str, (DType, bool)>,
    /// For each value, the variables that hold it so far; the first is where it was written.
    copies: Vec<Vec<(DType, String)>>,
    /// For each open body, the copies that were made in it. They end with it, since it may not run.
    made_inside: Vec<Vec<(ValueId, String)>>,
    model: Model,
}

impl<'a> Writer<'a> {
    fn dtype(&self, need: Need, used: &Use) -> Option<DType> {
        match need {
            Need::Any => None,
            Need::Precision => self.precisions[used.op.0],
            Need::Exactly(dtype) => Some(dtype),
        }
    }

    fn master_of_gradient(&self, name: &str) -> Option<&'a String> {
        self.storage.masters.get(*self.owners.get(name)?)
    }

    /// A temporary keeps its name for its last value, which is the one that users fetch.
    fn declare_dtypes(&mut self) {
        let flow = self.flow;
        for write in flow.sites.iter().flat_map(|site| &site.writes) {
            if let Some(dtype) = self.dtype(flow.write_need(write), write) {
                let name = flow.graph.name(write.value);
                self.declared
                    .insert(name, self.storage.pinned(name).map_or((dtype, false), |pinned| (pinned, true)));
            }
        }
        // The gradient of an fp32 weight is fp32 too.
        for gradient in
            flow.phases.gradients.iter().filter(|gradient| self.storage.pinned(&gradient.name).is_none())
        {
            if self.master_of_gradient(&gradient.name).is_none() {
                self.declared.entry(&gradient.name).and_modify(|entry| *entry = (DType::Fp32, true));
            }
        }
        for var in flow.program.main.vars().filter(|var| !var.is_persistable()) {
            let declared = self.declared.get(var.name.as_str()).map(|(dtype, _)| *dtype);
            if let Some(dtype) =
                declared.or(self.storage.pinned(&var.name)).filter(|&it| var.dtype() != Some(it))
            {
                self.model
                    .vars
                    .push(Var { ty: var.ty.as_ref().map(|ty| ty.with_dtype(dtype)), ..var.clone() });
            }
        }
        for value in flow.graph.values().filter(|&value| flow.graph.writer(value).is_none()) {
            let name = flow.graph.name(value);
            let own =
                self.storage.pinned(name).or(flow.movable_dtype(value)).map(|dtype| (dtype, name.to_owned()));
            let master = self.storage.lasting_master(name).map(|master| (DType::Fp32, master.to_owned()));
            self.copies[value.0] = own.into_iter().chain(master).collect();
        }
    }

    fn op(&mut self, index: usize, site: &Site) {
        match Marker::of(site.op) {
            Some(Marker::Start) => self.made_inside.push(Vec::new()),
            Some(Marker::End) => {
                for (value, copy) in self.made_inside.pop().unwrap_or_default() {
                    self.copies[value.0].retain(|(_, name)| *name != copy);
                }
            }
            None => {}
        }
        let mut op = site.op.clone();
        if let (Some(old), Some(new)) = (site.precision, self.precisions[index]) {
            retype_attrs(&mut op, |dtype| dtype == old, new);
            if new.is_half() {
                self.target.prepare_half(&mut op);
            }
        }
        for ((_, name), read) in op.inputs.entries_mut().zip(&site.reads) {
            if let Some(dtype) = self.dtype(self.flow.read_need(read), read) {
                *name = self.copy_in(read.value, dtype, site.op);
            } else if let Some((_, holder)) = self.copies[read.value.0].first() {
                name.clone_from(holder);
            }
        }
        let mut after = Vec::new();
        let mut outputs = op.outputs.entries_mut();
        for write in &site.writes {
            let stored = self
                .dtype(self.flow.write_need(write), write)
                .map(|dtype| self.store(write.value, dtype, site.op, &mut after));
            if let Some(((_, name), stored)) = outputs.next().zip(stored) {
                *name = stored;
            }
        }
        drop(outputs);
        if self.flow.phases.seed == Some(index) {
            self.model.seed = Some(self.model.ops.len());
        }
        self.model.positions.push(self.model.ops.len());
        self.model.ops.push(op);
        self.model.ops.extend(after);
    }

    /// Where an op writes a value that it computes in `dtype`. A cast to its own variable may follow.
    fn store(&mut self, value: ValueId, dtype: DType, writer: &Op, after: &mut Vec<Op>) -> String {
        let name = self.flow.graph.name(value);
        let (declared, strict) = self.declared[name];
        let target = if declared == dtype {
            name.to_owned()
        } else {
            self.declare(value, &format!("{name}.cast_{dtype}"), dtype)
        };
        self.copies[value.0].clear();
        self.remember(value, dtype, &target);
        if declared != dtype && strict {
            after.push(beside(writer, cast(&target, dtype, name, declared)));
            self.copies[value.0].push((declared, name.to_owned()));
            if !self.owners.contains_key(name) {
                self.count_cast(value);
            }
        }
        target
    }

    /// The variable that holds a value in `dtype`, cast now if there is none yet.
    fn copy_in(&mut self, value: ValueId, dtype: DType, reader: &Op) -> String {
        let copies = &self.copies[value.0];
        if let Some((_, name)) = copies.iter().find(|(held, _)| *held == dtype) {
            return name.clone();
        }
        let name = self.flow.graph.name(value);
        let Some((from_dtype, from)) = copies.first().cloned() else { return name.to_owned() };
        let target = self.declare(value, &format!("{name}.cast_{dtype}"), dtype);
        self.model.ops.push(beside(reader, cast(&from, from_dtype, &target, dtype)));
        self.remember(value, dtype, &target);
        self.count_cast(value);
        target
    }

    /// Notes that a variable holds a value. If a body may change the value's own variable, no copy is kept.
    fn remember(&mut self, value: ValueId, dtype: DType, holder: &str) {
        let name = self.flow.graph.name(value);
        if holder != name {
            if self.flow.phases.opened.crossing.contains(name) {
                return;
            }
            self.made_inside.last_mut().into_iter().for_each(|made| made.push((value, holder.to_owned())));
        }
        self.copies[value.0].push((dtype, holder.to_owned()));
    }

    /// Gives the update an fp32 variable for everything that it reads from the model, and for what it writes.
    fn hand_over(&mut self) {
        let flow = self.flow;
        let gradients: HashSet<&str> =
            flow.phases.gradients.iter().map(|gradient| gradient.name.as_str()).collect();
        let reader = Op::new("").with_role(Role::Backward);
        let mut aliases: HashMap<String, String> =
            self.storage.masters.clone().into_iter().chain(self.storage.moments.clone()).collect();
        for read in flow.update_ops().flat_map(|op| flow.graph.reads(op)) {
            let name = flow.graph.name(read.value);
            let Some((dtype, holder)) =
                self.copies[read.value.0].first().filter(|_| !aliases.contains_key(name)).cloned()
            else {
                continue;
            };
            let alias = match self.master_of_gradient(name).filter(|_| gradients.contains(name)) {
                Some(master) => {
                    let wide = self.declare(read.value, &grad_name(master), DType::Fp32);
                    self.model.ops.push(copy(&holder, dtype, &wide, DType::Fp32).with_role(Role::Backward));
                    wide
                }
                None if flow.graph.writer(read.value).is_none()
                    && flow.var(read.value).is_some_and(|var| var.kind == VarKind::Temp) =>
                {
                    continue;
                }
                None => self.copy_in(read.value, DType::Fp32, &reader),
            };
            aliases.insert(name.to_owned(), alias);
        }
        for write in flow.update_ops().flat_map(|op| flow.graph.writes(op)) {
            let name = flow.graph.name(write.value);
            let Some(var) =
                flow.var(write.value).filter(|var| !var.is_persistable() && !aliases.contains_key(name))
            else {
                continue;
            };
            let is_half_output = self.storage.pinned(name).is_some_and(DType::is_half)
                && flow.program.outputs.iter().any(|output| output == name);
            let alias = match self.declared.get(name) {
                _ if is_half_output => {
                    self.model.late_outputs.push(name.to_owned());
                    self.declare(write.value, &format!("{name}.fp32"), DType::Fp32)
                }
                Some((declared, _)) if declared.is_half() => {
                    self.declare(write.value, &format!("{name}.fp32"), DType::Fp32)
                }
                None if var.dtype().is_some_and(DType::is_half) => {
                    self.model.vars.push(Var {
                        ty: var.ty.as_ref().map(|ty| ty.with_dtype(DType::Fp32)),
                        ..var.clone()
                    });
                    name.to_owned()
                }
                _ => continue,
            };
            aliases.insert(name.to_owned(), alias);
        }
        let widened = |Handover { name, scaled }: &Handover| Handover {
            name: aliases.get(name).unwrap_or(name).clone(),
            scaled: *scaled,
        };
        self.model.gradients = flow.phases.gradients.iter().map(widened).collect();
        self.model.aliases = aliases;
    }

    /// A new temporary with the value's shape.
    fn declare(&mut self, value: ValueId, stem: &str, dtype: DType) -> String {
        let name = self.names.fresh(stem);
        if let Some((var, ty)) = self.flow.var(value).zip(self.flow.ty(value)) {
            self.model.vars.push(Var {
                stop_gradient: var.stop_gradient && var.kind != VarKind::Temp,
                ..Var::new(&name, VarKind::Temp, ty.with_dtype(dtype))
            });
        }
        name
    }

    fn count_cast(&mut self, value: ValueId) {
        let elements = self.flow.ty(value).map_or(0, |ty| ty.elements_given(ASSUMED_SIZE));
        self.model.casts += 1;
        self.model.cast_bytes = self.model.cast_bytes.saturating_add(elements.saturating_mul(CAST_BYTES));
    }
}

/// A cast belongs to the same part of the step as the op that it serves.
fn beside(served: &Op, cast: Op) -> Op {
    cast.with_role(if served.role == Role::Backward { Role::Backward } else { Role::Forward })
}
