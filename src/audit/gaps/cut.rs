//! Cuts out of a program the part that can run, and makes what it hands to the rest its outputs.

use std::collections::BTreeMap;

use indexmap::IndexSet;

use super::find::{Gap, Survey, is_unguarded, read, written};
use crate::collections::{HashMap, HashSet};
use crate::ir::{DType, Names, Op, Program, Role, Var, VarKind};
use crate::ops::{self, Form, Holds, UNTRANSLATED};
use crate::passes::{select, training_of};
use crate::train::supply::StandIn;

pub(super) struct Cut {
    pub part: Program,
    /// By the data variable that each feeds.
    pub stand_ins: BTreeMap<String, StandIn>,
    /// Of the ops that are needed, those that neither run nor have a stand-in. An ONNX node counts once.
    pub share: f64,
    /// The loss is computed, and depends on a weight that is trained.
    pub has_gradients: bool,
    /// Some weight lies before a stand-in, which passes no gradient on.
    pub hides_weights: bool,
    /// The outputs of the ops that give a supplied gradient the loss scale, which must be fp32.
    pub scalings: Vec<String>,
    /// What the ops that do not run would read.
    pub read_elsewhere: HashSet<String>,
}

struct Cutter<'a> {
    whole: &'a Program,
    cut: Cut,
    names: Names,
    seed: Option<String>,
    /// Variables that have no value now.
    lost: HashSet<&'a str>,
    /// Those that hold what a running op has made from data or weights, with the role of that op.
    computed: HashMap<&'a str, Role>,
    /// Those that a branch wrote last, with its condition.
    guards: HashMap<&'a str, &'a str>,
    /// Those that have had a stand-in.
    supplied: HashSet<String>,
    /// Those that depend on a trained weight.
    trained: HashSet<&'a str>,
    /// What ops that do not run would read of `computed`, with the role of its writer.
    frontier: IndexSet<(String, Role)>,
    /// The same of values that are computed in a branch.
    in_branch: Vec<String>,
}

/// `bridged` are the gaps whose outputs are all `supplied`. The weights in `lost` get no value from startup.
pub(super) fn cut<'a>(
    survey: &'a Survey,
    bridged: &[&Gap],
    supplied: &BTreeMap<String, StandIn>,
    lost: HashSet<&'a str>,
) -> Cut {
    let Survey { program: whole, in_update, needed, gaps } = survey;
    let (training, mut part) = (training_of(whole), whole.clone());
    part.main.ops.clear();
    let (stand_ins, scalings, read_elsewhere) = Default::default();
    let mut cutter = Cutter {
        whole,
        cut: Cut {
            part,
            stand_ins,
            share: 0.0,
            has_gradients: false,
            hides_weights: false,
            scalings,
            read_elsewhere,
        },
        names: Names::of(whole),
        seed: training.seed.clone(),
        lost,
        computed: HashMap::default(),
        guards: HashMap::default(),
        supplied: HashSet::default(),
        trained: whole.params().filter(|var| var.is_trainable()).map(|var| var.name.as_str()).collect(),
        frontier: IndexSet::new(),
        in_branch: Vec::new(),
    };
    let bridged: HashMap<usize, &Gap> = bridged.iter().map(|&gap| (gap.ops.start, gap)).collect();
    let open: HashSet<usize> =
        gaps.iter().map(|gap| gap.ops.start).filter(|at| !bridged.contains_key(at)).collect();
    let (mut place, mut body, mut runs) = (0, Vec::new(), HashMap::default());
    let mut updates = Vec::new();
    for (op, &is_update) in whole.main.ops.iter().zip(in_update) {
        let span = place..place + op.nested().count();
        place = span.end;
        let is_needed = !is_update && needed.has(op);
        if is_unguarded(whole, op) {
            cutter.leave_out(op, is_needed);
            body.extend(is_needed.then_some((span.start, op)));
            continue;
        }
        let is_bridged = bridged.contains_key(&span.start);
        let can_run = is_bridged || !span.clone().any(|at| open.contains(&at)) && !cutter.lacks_input(op);
        if is_bridged {
            cutter.round_operands(op);
        }
        if can_run {
            let ops = cutter.bridge(op, span.start, &bridged, supplied);
            if !is_bridged {
                cutter.note_results(op);
            }
            cutter.cut.part.main.ops.extend(ops);
        } else {
            cutter.leave_out(op, is_needed || is_update);
        }
        updates.resize(cutter.cut.part.main.ops.len(), is_update);
        // The ops of an untranslated node's bodies come before it, and count as it does.
        let body = if op.attrs.get(UNTRANSLATED).is_some() { std::mem::take(&mut body) } else { Vec::new() };
        for (at, op) in span.zip(op.nested()).filter(|_| is_needed).chain(body) {
            *runs.entry(op.node.as_deref().ok_or(at)).or_insert(true) &= can_run;
        }
    }
    cutter.cut.share = runs.values().filter(|runs| !**runs).count() as f64 / runs.len().max(1) as f64;
    let mut cut = cutter.finish(&updates);
    if cut.has_gradients || whole.loss.is_none() {
        cut.part.set_record(training);
    }
    cut
}

impl<'a> Cutter<'a> {
    fn lacks_input(&self, op: &Op) -> bool {
        // A branch that is not taken leaves its variables as they were.
        read(op).chain(written(op).filter(|_| !op.blocks.is_empty())).any(|name| self.lost.contains(name))
    }

    fn note_results(&mut self, op: &'a Op) {
        let is_given = |name: &str| self.whole.main.var(name).is_some_and(|var| var.kind != VarKind::Temp);
        let moves = op.role == Role::Backward && read(op).next().is_some()
            || read(op).any(|name| {
                self.computed.contains_key(name) || is_given(name) || self.supplied.contains(name)
            });
        let is_trained = read(op).any(|name| self.trained.contains(name));
        for name in written(op) {
            self.lost.remove(name);
            if moves {
                self.computed.insert(name, op.role)
            } else {
                self.computed.remove(name)
            };
            match op.control().filter(|_| op.is_branch()) {
                Some((condition, _)) => self.guards.insert(name, condition),
                None => self.guards.remove(name),
            };
            self.trained.extend(is_trained.then_some(name));
        }
    }

    /// Notes that the op does not run. If it `counts`, what it would read is judged.
    fn leave_out(&mut self, op: &'a Op, counts: bool) {
        for name in read(op).filter(|_| counts) {
            self.cut.read_elsewhere.insert(name.to_owned());
            let is_tensor =
                self.whole.main.var(name).is_some_and(|var| var.kind == VarKind::Temp && var.ty.is_some());
            // A gradient op also reads the forward pass, which is judged by its loss.
            let is_judged =
                |role: &&Role| is_tensor && (**role == Role::Forward) == (op.role == Role::Forward);
            let Some(&role) = self.computed.get(name).filter(is_judged) else { continue };
            let mut kept = name.to_owned();
            if let Some(condition) = self.guards.get(name).filter(|_| role == Role::Forward) {
                kept = gate(&mut self.names, condition, name, &mut self.cut.part.main.ops);
            } else if self.writers(name) > 1 {
                kept = self.names.fresh(&format!("{name}.before"));
                self.cut.part.main.ops.push(copy(name, &kept).with_role(role));
            }
            self.frontier.insert((kept, role));
        }
        for name in written(op) {
            self.computed.remove(name);
            self.lost.insert(name);
        }
    }

    /// Has what an ONNX node would read judged in that node's precision.
    fn round_operands(&mut self, op: &Op) {
        let Some(call) = ops::describe(op).filter(|_| op.node.is_some()) else { return };
        for (slot, name) in op.inputs.entries() {
            if call.holds(slot) == Holds::Data
                && self.whole.main.ty(name).is_some_and(|ty| ty.dtype.is_float())
                && self.computed.contains_key(name)
                && !self.guards.contains_key(name)
            {
                let rounded = self.names.fresh(&format!("{name}.read"));
                self.cut.part.main.ops.push(copy_as(op, name, &rounded));
                self.frontier.insert((rounded, op.role));
            }
        }
    }

    fn writers(&self, name: &str) -> usize {
        self.whole.main.nested_ops().filter(|op| op.outputs.names().any(|it| it == name)).count()
    }

    /// The op at this place, with stand-ins in place of it or of ops in its branches.
    fn bridge(
        &mut self,
        op: &'a Op,
        place: usize,
        bridged: &HashMap<usize, &Gap>,
        supplied: &BTreeMap<String, StandIn>,
    ) -> Vec<Op> {
        if let Some(gap) = bridged.get(&place) {
            self.cut.hides_weights |=
                op.role == Role::Forward && read(op).any(|name| self.trained.contains(name));
            self.leave_out(op, true);
            let pairs = gap.outputs.iter().zip(&gap.tensors);
            return pairs.flat_map(|(name, tensor)| self.stand_in(op, name, &supplied[tensor])).collect();
        }
        let Some((condition, body)) = op.control() else { return vec![op.clone()] };
        let (mut ops, mut place, before) = (Vec::new(), place + 1, self.in_branch.len());
        for inner in &body.ops {
            if bridged.contains_key(&place) {
                self.keep_in_branch(inner, &mut ops);
            }
            ops.extend(self.bridge(inner, place, bridged, supplied));
            place += inner.nested().count();
        }
        let mut branch = op.clone();
        branch.blocks[0].ops = ops;
        branch.blocks[0].retain_vars(|var| !self.cut.stand_ins.contains_key(&var.name));
        let mut ops = vec![branch];
        for kept in &mut self.in_branch[before..] {
            *kept = gate(&mut self.names, condition, kept, &mut ops);
        }
        ops
    }

    /// Copies what an op in a branch would read there, so that it can be judged.
    fn keep_in_branch(&mut self, op: &Op, ops: &mut Vec<Op>) {
        let var = |name: &str| self.whole.main.nested_blocks().find_map(|block| block.var(name));
        for name in op.inputs.names().filter(|_| op.role == Role::Forward) {
            let is_float = var(name)
                .is_some_and(|var| var.kind == VarKind::Temp && var.dtype().is_some_and(DType::is_float));
            if is_float && !self.computed.contains_key(name) && !self.lost.contains(name) {
                let kept = self.names.fresh(&format!("{name}.kept"));
                ops.push(copy(name, &kept));
                self.in_branch.push(kept);
            }
        }
    }

    /// Declares the data variable for one output of `op`, and returns the ops that put it in its place.
    fn stand_in(&mut self, op: &'a Op, name: &str, stand_in: &StandIn) -> Vec<Op> {
        self.lost.remove(name);
        self.trained.remove(name);
        self.supplied.insert(name.to_owned());
        let own = self.whole.main.nested_blocks().find_map(|block| block.var(name));
        let seed = self.seed.clone().filter(|_| op.role == Role::Backward && stand_in.ty.dtype.is_float());
        let is_alone = self.writers(name) == 1 && own.is_some_and(|var| var.kind == VarKind::Temp);
        let rounded = takes_precision(op, name)
            .filter(|_| stand_in.ty.dtype.is_float() && self.whole.loss.as_deref() != Some(name));
        let fed = match is_alone && seed.is_none() && rounded.is_none() {
            true => name.to_owned(),
            false => self.names.fresh(&format!("{name}.supplied")),
        };
        let ty = own.and_then(|var| var.ty.clone()).unwrap_or_else(|| stand_in.ty.clone());
        self.cut.part.main.declare(Var { stop_gradient: true, ..Var::new(&fed, VarKind::Data, ty.clone()) });
        self.cut.stand_ins.insert(fed.clone(), stand_in.clone());
        if let Some(name) = rounded {
            self.computed.extend(self.whole.main.var(name).map(|_| (name, op.role)));
            return vec![copy_as(op, &fed, name)];
        }
        let Some(seed) = seed else {
            return Vec::from_iter((fed != name).then(|| copy(&fed, name).with_role(op.role)));
        };
        // The seed is 1 times the loss scale, which every gradient must have.
        let [wide, factor, product] =
            ["wide", "factor", "scaled"].map(|it| self.names.fresh(&format!("{name}.{it}")));
        let cast = |from: &str, dtype: DType, to: &str, out: DType| {
            Op::new("cast").input("X", from).output("Out", to).attr("in_dtype", dtype).attr("out_dtype", out)
        };
        let (dtype, of_seed) =
            (ty.dtype.widened(), self.whole.main.ty(&seed).map_or(ty.dtype, |ty| ty.dtype));
        let ops = [
            cast(&fed, ty.dtype, &wide, dtype),
            cast(&seed, of_seed, &factor, dtype),
            Op::new("elementwise_mul").input("X", &wide).input("Y", &factor).output("Out", &product),
            cast(&product, dtype, name, ty.dtype),
        ];
        self.cut.scalings.extend([wide, factor, product]);
        ops.map(|op| op.with_role(Role::Backward)).into()
    }

    /// `updates` tells for each op of the part whether it belongs to the update.
    fn finish(mut self, updates: &[bool]) -> Cut {
        let (whole, part) = (self.whole, &mut self.cut.part);
        let is_computed =
            |name: &String| !self.lost.contains(name.as_str()) && !self.cut.stand_ins.contains_key(name);
        part.outputs.retain(is_computed);
        part.loss.take_if(|loss| !is_computed(loss));
        let has_loss = part.loss.is_some() || whole.loss.is_none();
        self.cut.has_gradients = has_loss
            && (whole.trains() || part.loss.as_deref().is_some_and(|loss| self.trained.contains(loss)));
        let mut updates = updates.iter();
        part.main.ops.retain(|op| updates.next() != Some(&true) && op.role != Role::Backward || has_loss);
        part.outputs.extend(self.in_branch);
        for (name, role) in self.frontier {
            if role == Role::Forward {
                part.outputs.extend((!part.outputs.contains(&name)).then_some(name));
            } else if role == Role::Backward && has_loss && whole.has_optimizer() {
                // What an update reads is judged as a gradient.
                let op = copy(&name, &self.names.fresh(&format!("{name}.judged")));
                part.main.ops.push(op.with_role(Role::Optimize));
            }
        }
        drop_unread_constants(part);
        if whole.loss.is_some() && !self.cut.has_gradients {
            // With a backward op, the forward pass is still measured as in training, not as in evaluation.
            let seed = Op::new("fill_constant")
                .attr("shape", vec![1])
                .attr("dtype", DType::Fp32)
                .attr("value", 1.0f32);
            part.main.ops.push(seed.output("Out", self.names.fresh("seed")).with_role(Role::Backward));
        }
        self.cut
    }
}

/// Adds ops that give `value` if `condition` holds, else zeros, since a branch that is not taken may hold anything.
fn gate(names: &mut Names, condition: &str, value: &str, ops: &mut Vec<Op>) -> String {
    let [holds, out] = ["holds", "if"].map(|it| names.fresh(&format!("{value}.{it}")));
    ops.push(
        Op::new("reshape2").input("X", condition).attr("shape", Vec::<i32>::new()).output("Out", &holds),
    );
    ops.extend(select(names, &holds, value, None, &out));
    out
}

fn copy(from: &str, to: &str) -> Op {
    Op::new("assign").input("X", from).output("Out", to)
}

/// A copy with the labels of `op`, so that it gets that op's precision, its blame and its place in a policy.
fn copy_as(op: &Op, from: &str, to: &str) -> Op {
    let node_type = op.node_type.clone().or_else(|| Some(op.kind.clone()));
    Op { node: op.node.clone(), node_type, place: op.place.clone(), ..copy(from, to) }
}

/// The output of this name, if a rewrite may have the forward op write it in half precision.
fn takes_precision<'a>(op: &'a Op, name: &str) -> Option<&'a str> {
    let call = ops::describe(op).filter(|_| op.role == Role::Forward && op.blocks.is_empty())?;
    let (slot, name) = op.outputs.entries().find(|(_, it)| *it == name)?;
    (call.def.output_slot(slot)?.holds == Holds::Data).then_some(name)
}

fn drop_unread_constants(part: &mut Program) {
    let results = part.outputs.iter().chain(&part.loss).map(String::as_str);
    let state = part.main.vars().filter(|var| var.is_persistable()).map(|var| var.name.as_str());
    let used: HashSet<String> =
        part.main.ops.iter().flat_map(read).chain(results).chain(state).map(str::to_owned).collect();
    let is_constant = |op: &Op| op.role == Role::Forward && ops::form(&op.kind) == Form::Constant;
    part.main.ops.retain(|op| !is_constant(op) || written(op).any(|name| used.contains(name)));
}
