//! Reverse-mode differentiation. It works on values, so a variable may be written more than once.

use std::collections::BTreeMap;

use super::branches::{self, Guards};
use super::edit::{fill, unary};
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Result, suggest};
use crate::ir::graph::{DefUse, OpId, Use, ValueId};
use crate::ir::{Block, EMPTY, Names, Op, Program, Role, Slots, Training, VarKind, grad_name};
use crate::ops::{self, Call, Gradient, Grads, Holds};
use crate::verify::declare_temporaries;

/// A parameter and the variable that holds its gradient.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParamGrad {
    /// The parameter's name.
    pub param: String,
    /// The gradient's name.
    pub grad: String,
}

impl ParamGrad {
    /// Pairs two names.
    pub fn new(param: impl Into<String>, grad: impl Into<String>) -> Self {
        Self { param: param.into(), grad: grad.into() }
    }
}

/// Appends the ops that compute the gradient of `loss` for every trainable parameter that it depends on,
/// and makes `loss` the program's loss. Frozen and unused parameters get no pair.
///
/// # Errors
/// If the program has a backward pass already, `loss` is not one number, there is nothing to train,
/// or an op on the way has no gradient.
pub fn append_backward(program: &mut Program, loss: &str) -> Result<Vec<ParamGrad>> {
    declare_temporaries(program)?;
    if program.has_role(Role::Backward) {
        return Err(Error::program("the program already has a backward pass; start from its forward pass"));
    }
    super::sparse::make_gradients_dense(&mut program.main);
    let guards = branches::dissolve(program, loss);
    if !guards.is_empty() {
        declare_temporaries(program)?;
    }
    let graph = DefUse::of(&program.main);
    let loss_value = loss_value(&program.main, &graph, loss)?;
    let mut pass = Backward {
        block: &program.main,
        terms_left: count_terms(&program.main, &graph, loss_value)?,
        graph,
        guards,
        names: Names::of(program),
        terms: HashMap::default(),
        gradients: HashMap::default(),
        snapshots: BTreeMap::new(),
        side_outputs: Vec::new(),
        ops: Vec::new(),
    };
    let pairs = pass.run(loss_value)?;
    if pairs.is_empty() {
        let fix = "unfreeze a parameter, or choose another loss";
        return Err(Error::program(format!(
            "nothing to train: the loss `{loss}` depends on no trainable parameter; {fix}"
        )));
    }

    let mut copies: HashMap<usize, Vec<Op>> = HashMap::default();
    let read: HashSet<&str> = pass.ops.iter().flat_map(|op| op.inputs.names()).collect();
    for (&value, copy) in pass.snapshots.iter().filter(|(_, copy)| read.contains(copy.as_str())) {
        let position = pass.graph.writer(value).map_or(0, |write| write.op.0 + 1);
        copies.entry(position).or_default().push(unary("assign", pass.graph.name(value)).output("Out", copy));
    }
    let seed = pass.gradients.get(&loss_value).cloned();
    let Backward { side_outputs, ops, .. } = pass;
    // Choosing another loss outdates the record, and with it the reduction.
    program.loss = Some(loss.to_owned());
    let training = Training { seed, ..super::training_of(program) };
    for (index, slot, names) in side_outputs {
        program.main.ops[index].outputs.set(&slot, names);
    }
    let forward = std::mem::take(&mut program.main.ops).into_iter().enumerate();
    program.main.ops =
        forward.flat_map(|(index, op)| copies.remove(&index).into_iter().flatten().chain([op])).collect();
    program.main.ops.extend(ops);
    declare_temporaries(program)?;
    program.set_record(training);
    Ok(pairs)
}

fn loss_value(block: &Block, graph: &DefUse, loss: &str) -> Result<ValueId> {
    let (Some(value), Some(ty)) = (graph.last_value(loss), block.ty(loss)) else {
        let hint = suggest(loss, block.vars().map(|var| var.name.as_str()));
        return Err(Error::program(format!("no op computes the loss `{loss}`{hint}")));
    };
    if !ty.dtype.is_float() || ty.shape.iter().any(|&size| size != 1) {
        return Err(Error::program(format!(
            "the loss `{loss}` is {ty}, but must be one floating number; add a `reduce_mean`"
        )));
    }
    Ok(value)
}

/// The op's definition and gradient rule; `None` for an op that we cannot look into.
fn rule(op: &Op) -> Option<(Call<'_>, Option<&'static Gradient>)> {
    let def = ops::find(&op.kind)
        .filter(|def| op.blocks.is_empty() && (def.gradient.is_some() || def.lowering.is_some()))?;
    Some((Call { op, def }, def.gradient.as_ref())).filter(|(call, _)| !call.is_dynamic())
}

/// For each value, how many terms its gradient is the sum of: 0 unless it lies between a parameter and the loss.
fn count_terms(block: &Block, graph: &DefUse, loss: ValueId) -> Result<Vec<usize>> {
    let flows = |value: ValueId| {
        block
            .var(graph.name(value))
            .is_some_and(|var| !var.stop_gradient && var.dtype().is_none_or(|dtype| dtype.is_float()))
    };
    let differentiable = |op: &Op, read: &Use| {
        rule(op).is_none_or(|(_, gradient)| {
            gradient.is_some_and(|rule| rule.to.iter().any(|slot| slot == read.slot))
        })
    };
    let is_param = |value| {
        graph.writer(value).is_none() && block.var(graph.name(value)).is_some_and(|var| var.is_trainable())
    };
    let mut trained: Vec<bool> = graph.values().map(is_param).collect();
    for (index, op) in block.ops.iter().enumerate() {
        if graph.reads(OpId(index)).iter().any(|read| trained[read.value.0] && differentiable(op, read)) {
            let is_statistic = |slot: &str| {
                rule(op).is_some_and(|(call, gradient)| {
                    call.def.output_slot(slot).is_some_and(|slot| slot.holds != Holds::Data)
                        && gradient.is_none_or(|rule| rule.from.iter().all(|from| from != slot))
                })
            };
            for write in graph.writes(OpId(index)) {
                trained[write.value.0] = flows(write.value) && !is_statistic(write.slot);
            }
        }
    }

    let mut terms = vec![0; trained.len()];
    terms[loss.0] = usize::from(trained[loss.0]);
    for (index, op) in block.ops.iter().enumerate().rev() {
        let writes = graph.writes(OpId(index));
        let needed: Vec<&Use> = writes.iter().filter(|write| terms[write.value.0] > 0).collect();
        let covered = |slot: &str| {
            rule(op)
                .and_then(|(_, gradient)| gradient)
                .is_some_and(|rule| rule.from.iter().any(|from| from == slot))
        };
        if let Some(write) = needed.iter().find(|write| !covered(write.slot)) {
            let (kind, name) = (&op.kind, graph.name(write.value));
            let fix = match op.is_loop() || kind.contains("array") {
                true => {
                    "Paddle's loops and lists are not differentiated, so use a recurrent layer such as `nn.GRU`, \
                     export with a fixed length, or freeze the parameters before it"
                }
                false => {
                    "set `stop_gradient` on it, freeze the parameters before it, or bring a program that has its backward pass"
                }
            };
            return Err(Error::program(format!(
                "main op {index} ({kind}) has no gradient for its output `{name}`; {fix}"
            )));
        }
        if !needed.is_empty() {
            for read in graph
                .reads(OpId(index))
                .iter()
                .filter(|read| trained[read.value.0] && differentiable(op, read))
            {
                terms[read.value.0] += 1;
            }
        }
    }
    Ok(terms)
}

struct Backward<'a> {
    block: &'a Block,
    graph: DefUse<'a>,
    guards: Guards,
    names: Names,
    terms_left: Vec<usize>,
    /// The terms of each gradient that has several.
    terms: HashMap<ValueId, Vec<String>>,
    gradients: HashMap<ValueId, String>,
    /// Copies of values that are overwritten before the backward pass reads them.
    snapshots: BTreeMap<ValueId, String>,
    /// Outputs that forward ops left out but their gradients read: op, slot and names.
    side_outputs: Vec<(usize, String, Vec<String>)>,
    ops: Vec<Op>,
}

impl Backward<'_> {
    fn run(&mut self, loss: ValueId) -> Result<Vec<ParamGrad>> {
        if let Some(ty) = self.block.ty(self.graph.name(loss)).filter(|_| self.terms_left[loss.0] > 0) {
            let seed = self.next_term(loss);
            self.ops.push(fill(ty, 1.0).output("Out", seed).with_role(Role::Backward));
        }
        for (index, op) in self.block.ops.iter().enumerate().rev() {
            if let Some((call, Some(gradient))) = rule(op) {
                let place = |message| Error::program(format!("main op {index} ({}): {message}", op.kind));
                self.differentiate(index, call, gradient).map_err(place)?;
            }
        }
        let initial = self.graph.values().filter(|&value| self.graph.writer(value).is_none());
        let found: HashMap<&str, &String> =
            initial.filter_map(|value| Some((self.graph.name(value), self.gradients.get(&value)?))).collect();
        let params = self.block.vars().filter(|var| var.kind == VarKind::Param);
        Ok(params.filter_map(|var| Some(ParamGrad::new(&var.name, *found.get(var.name.as_str())?))).collect())
    }

    fn differentiate(&mut self, index: usize, call: Call, gradient: &Gradient) -> ops::OpResult {
        let (reads, writes) = (self.graph.reads(OpId(index)), self.graph.writes(OpId(index)));
        if !writes.iter().any(|write| self.gradients.contains_key(&write.value)) {
            return Ok(());
        }
        let forward = self.as_read_later(index, call.op, gradient, &reads, &writes);
        let mut of_outputs = Slots::default();
        for slot in &gradient.from {
            let names: Vec<String> = writes
                .iter()
                .filter(|write| write.slot == slot)
                .map(|write| self.gradient_or_zeros(write.value))
                .collect();
            of_outputs.set(slot, names);
        }
        let (mut of_inputs, mut finished, mut gates) = (Slots::default(), Vec::new(), Vec::new());
        for slot in &gradient.to {
            let mut names = Vec::new();
            for read in reads.iter().filter(|read| read.slot == slot) {
                let wanted = self.terms_left[read.value.0] > 0;
                names.push(if wanted { self.term_for(*read, &mut gates) } else { EMPTY.to_owned() });
                finished.extend((wanted && self.terms_left[read.value.0] == 0).then_some(read.value));
            }
            if names.iter().any(|name| name != EMPTY) {
                of_inputs.set(slot, names);
            }
        }
        let renamed = forward
            .inputs
            .names()
            .zip(call.op.inputs.names())
            .chain(forward.outputs.names().zip(call.op.outputs.names()));
        let (originals, block): (HashMap<&str, &str>, _) = (renamed.collect(), self.block);
        let types = |name: &str| block.ty(originals.get(name).copied().unwrap_or(name));
        let call = Call { op: &forward, def: call.def };
        let ops = gradient.ops(&mut Grads {
            call,
            of_outputs,
            of_inputs,
            types: &types,
            names: &mut self.names,
        })?;
        self.ops.extend(ops.into_iter().chain(gates));
        for value in finished {
            if let Some(terms) = self.terms.remove(&value) {
                let mut sum = terms.into_iter().fold(Op::new("sum"), |sum, term| sum.input("X", term));
                let maker = self.graph.writer(value).map_or(index, |write| write.op.0);
                sum.place.clone_from(&self.block.ops[maker].place);
                self.ops.push(sum.output("Out", &self.gradients[&value]).with_role(Role::Backward));
            }
        }
        Ok(())
    }

    /// The forward op under the names that hold its values once the forward pass is over.
    fn as_read_later(
        &mut self,
        index: usize,
        op: &Op,
        gradient: &Gradient,
        reads: &[Use],
        writes: &[Use],
    ) -> Op {
        let mut op = op.clone();
        for ((_, name), used) in
            op.inputs.entries_mut().zip(reads).chain(op.outputs.entries_mut().zip(writes))
        {
            *name = self.lasting_name(used.value);
        }
        let stem = op.outputs.names().next().unwrap_or_default().to_owned();
        let def = ops::find(&op.kind);
        let read = gradient.reads.iter().filter_map(|slot| def?.output_slot(slot));
        for slot in Vec::from_iter(read.filter(|slot| slot.side && op.outputs.first(&slot.name).is_none())) {
            // A list has one variable for each operand.
            let count = if slot.list { op.inputs.names().count() } else { 1 };
            let names =
                Vec::from_iter((0..count).map(|_| self.names.fresh(&format!("{stem}.{}", slot.name))));
            op.outputs.0.retain(|(key, _)| *key != slot.name);
            op.outputs.set(&slot.name, &names);
            self.side_outputs.push((index, slot.name.clone(), names));
        }
        op
    }

    fn lasting_name(&mut self, value: ValueId) -> String {
        let name = self.graph.name(value);
        if self.graph.last_value(name) == Some(value) {
            return name.to_owned();
        }
        self.snapshots.entry(value).or_insert_with(|| self.names.fresh(&format!("{name}.saved"))).clone()
    }

    /// Names one more term of a value's gradient.
    fn next_term(&mut self, value: ValueId) -> String {
        let total = self
            .gradients
            .entry(value)
            .or_insert_with(|| self.names.fresh(&grad_name(self.graph.name(value))));
        self.terms_left[value.0] -= 1;
        if self.terms_left[value.0] == 0 && !self.terms.contains_key(&value) {
            return total.clone();
        }
        let terms = self.terms.entry(value).or_default();
        let term = self.names.fresh(&format!("{total}@RENAME@block0@{}", terms.len()));
        terms.push(term.clone());
        term
    }

    /// Where an op writes its term of the gradient of what it reads.
    ///
    /// A term that leaves a branch passes a gate, since a branch that is not taken may make NaN of its gradient of 0.
    fn term_for(&mut self, read: Use, gates: &mut Vec<Op>) -> String {
        let term = self.next_term(read.value);
        let source = self.graph.writer(read.value).and_then(|write| self.guards.get(&write.op.0));
        let Some(guard) = self.guards.get(&read.op.0).filter(|&guard| Some(guard) != source) else {
            return term;
        };
        let inner = self.names.fresh(&format!("{term}.in_branch"));
        let gate = branches::select(&mut self.names, guard, &inner, None, &term);
        gates.extend(gate.into_iter().map(|op| op.with_role(Role::Backward)));
        inner
    }

    fn gradient_or_zeros(&mut self, value: ValueId) -> String {
        self.gradients.get(&value).cloned().unwrap_or_else(|| {
            let (model, zeros) =
                (self.lasting_name(value), self.names.fresh(&grad_name(self.graph.name(value))));
            self.ops.push(unary("fill_any_like", &model).output("Out", &zeros).with_role(Role::Backward));
            zeros
        })
    }
}
