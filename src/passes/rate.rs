//! The learning rate: its variable, and who sets it.

use super::edit::Editor;
use super::{Pass, Schedule, require, require_not_negative, training_of};
use crate::collections::HashSet;
use crate::error::{Error, Result};
use crate::ir::{Block, Op, Program, Role, TensorType, Var};
use crate::ops::{self, Call};
use crate::setting::setting;
use crate::verify::declare_temporaries;

/// The pass that drives the learning rate of a program that has an optimizer, in place of whatever did.
///
/// Paddle keeps its schedulers in Python, so a saved program has only their first rate. Start from `default()`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct LearningRate {
    /// The rate at its peak; by default the program's own, which must then be a constant above 0.
    pub lr: Option<f64>,
    /// The number of updates over which the rate rises to its peak.
    pub warmup: u64,
    /// How the rate falls after that.
    pub schedule: Schedule,
}

impl LearningRate {
    pub(super) fn check(&self) -> Result<()> {
        self.lr.map_or(Ok(()), |lr| require_not_negative("lr", lr))?;
        let Some(end) = self.schedule.end() else { return Ok(()) };
        let longer = format!("longer than {} ({})", setting("lr_warmup"), self.warmup);
        require(end > self.warmup, "lr_schedule", format_args!("{end} updates long"), &longer)
    }

    /// Declares the rate's variable, and appends the ops that move it.
    pub(super) fn append(&self, editor: &mut Editor, stem: &str, ty: TensorType, peak: f64) -> String {
        let rate = editor.state(stem, ty, peak / self.warmup.max(1) as f64);
        if self.warmup > 0 || self.schedule != Schedule::Constant {
            self.schedule.append(editor, &rate, peak, self.warmup);
        }
        rate
    }
}

impl Pass for LearningRate {
    fn name(&self) -> &str {
        "learning-rate"
    }

    fn run(&mut self, program: &mut Program) -> Result<()> {
        self.check()?;
        declare_temporaries(program)?;
        let mut training = training_of(program);
        let typed =
            |name: String| Some((program.main.nested_blocks().find_map(|it| it.ty(&name))?.clone(), name));
        let Some((ty, rate)) = training.learning_rate.clone().and_then(typed) else {
            let [lr, optimizer] = ["lr", "optimizer"].map(setting);
            return Err(Error::setting(format!("{lr} needs an optimizer; add one with {optimizer}")));
        };
        refuse_other_rates(program, &rate)?;
        let Some(peak) = self.lr.or_else(|| constant_rate(program, &rate)) else {
            return Err(Error::setting(format!(
                "the program's rate `{rate}` is no constant above 0, so a schedule has no peak; give {}",
                setting("lr")
            )));
        };
        remove_rate(program, &rate);

        let mut editor = Editor::new(program, Role::Lr);
        let end = editor.program.main.ops.len();
        let ty = TensorType::new(ty.dtype, Vec::from_iter(ty.shape.iter().map(|_| 1)));
        let rate = self.append(&mut editor, &rate, ty, peak);
        let mut schedule = Block::default();
        schedule.ops = program.main.ops.split_off(end);
        let written: HashSet<&str> = schedule.ops.iter().flat_map(|op| op.outputs.names()).collect();
        let is_local = |var: &Var| !var.is_persistable() && written.contains(var.name.as_str());
        let locals: Vec<Var> = program.main.vars().filter(|var| is_local(var)).cloned().collect();
        program.main.retain_vars(|var| !is_local(var));
        locals.into_iter().for_each(|var| schedule.declare(var));
        insert_before_reader(&mut program.main, &rate, schedule);
        training.learning_rate = Some(rate);
        program.set_record(training);
        Ok(())
    }
}

/// Parameter groups may have rates of their own, whose ratios one number would destroy.
fn refuse_other_rates(program: &Program, rate: &str) -> Result<()> {
    let mut derived: HashSet<&str> = [rate].into_iter().collect();
    for op in program.main.nested_ops().filter(|op| op.blocks.is_empty()) {
        match op.inputs.first("LearningRate") {
            Some(other) if !derived.contains(other) => {
                return Err(Error::program(format!(
                    "the optimizers have separate rates, `{rate}` and `{other}`; set each by name with {}",
                    setting("weights")
                )));
            }
            None if op.inputs.names().any(|name| derived.contains(name)) => {
                derived.extend(op.outputs.names())
            }
            _ => {}
        }
    }
    Ok(())
}

fn constant_rate(program: &Program, rate: &str) -> Option<f64> {
    if program.main.nested_ops().any(|op| writes(op, rate)) {
        return None;
    }
    let filled = || {
        let op =
            program.startup.ops.iter().rfind(|op| writes(op, rate) && op.inputs.names().next().is_none())?;
        let def = ops::find(&op.kind)?;
        (def.constants)(&Call { op, def }).first().copied()
    };
    program.weights.get(rate).and_then(|it| it.values().next()).or_else(filled).filter(|rate| *rate > 0.0)
}

fn writes(op: &Op, name: &str) -> bool {
    op.outputs.names().any(|output| output == name)
}

/// Removes the variable, the ops that write it, and the ops and state of its schedule that nothing else needs.
fn remove_rate(program: &mut Program, rate: &str) {
    let mut gone: HashSet<String> = [rate.to_owned()].into_iter().collect();
    loop {
        // A counter reads itself, which does not make it needed.
        let others =
            |op: &'_ Op| Vec::from_iter(op.inputs.names().filter(|it| !writes(op, it)).map(str::to_owned));
        let mut needed: HashSet<String> = program.outputs.iter().cloned().collect();
        needed.extend(program.main.nested_ops().filter(|op| op.blocks.is_empty()).flat_map(others));
        needed.extend(program.main.nested_ops().flat_map(|op| op.inputs.get("Cond")).cloned());
        needed.remove(rate);
        let mut removed = false;
        retain_ops(&mut program.main, &mut |op| {
            let is_of_rate = op.role == Role::Lr || (op.blocks.is_empty() && writes(op, rate));
            if !is_of_rate || op.outputs.names().any(|name| needed.contains(name)) {
                return true;
            }
            gone.extend(op.outputs.names().map(str::to_owned));
            removed = true;
            false
        });
        if !removed {
            break;
        }
    }
    program.startup.ops.retain(|op| !op.outputs.names().any(|name| gone.contains(name)));
    program.weights.retain(|name, _| !gone.contains(name));
    for block in [&mut program.main, &mut program.startup] {
        undeclare(block, &gone);
    }
}

fn retain_ops(block: &mut Block, keep: &mut impl FnMut(&Op) -> bool) {
    block.ops.retain(&mut *keep);
    for op in &mut block.ops {
        let count = op.nested().count();
        op.blocks.iter_mut().for_each(|body| retain_ops(body, keep));
        if op.nested().count() < count {
            op.list_outer_variables();
        }
    }
}

fn undeclare(block: &mut Block, names: &HashSet<String>) {
    block.retain_vars(|var| !names.contains(&var.name));
    block.ops.iter_mut().flat_map(|op| &mut op.blocks).for_each(|body| undeclare(body, names));
}

/// Puts `part` into the block that first reads `name`, so that it runs, and counts, only when the update does.
fn insert_before_reader(block: &mut Block, name: &str, part: Block) {
    let reads = |op: &Op| op.blocks.is_empty() && op.inputs.names().any(|input| input == name);
    let Some(index) = block.ops.iter().position(|op| op.nested().any(reads)) else { return };
    let reader = &mut block.ops[index];
    if let Some(body) = reader.blocks.iter_mut().find(|body| body.nested_ops().any(reads)) {
        insert_before_reader(body, name, part);
        reader.list_outer_variables();
    } else {
        part.vars().for_each(|var| block.declare(var.clone()));
        block.ops.splice(index..index, part.ops);
    }
}
