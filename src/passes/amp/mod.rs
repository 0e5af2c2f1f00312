//! The mixed-precision rewrite. It decides first and edits afterwards:
//!
//! 1. `flow` describes what each op needs of each value, and `rules` which ops have no choice;
//! 2. `placement` settles the rest with a minimum `cut`, and `storage` gives every variable its dtype;
//! 3. `casts` edits the model, `startup` the initialisers, and `update` and `scaler` everything after the gradients.

mod casts;
mod cut;
mod flow;
mod nodes;
mod options;
mod placement;
mod policy;
mod report;
mod rules;
mod scaler;
mod startup;
mod steps;
mod storage;
mod update;

pub use options::{Amp, DynamicScale, Level, LossScale};
pub use policy::Policy;
pub use report::{AmpReport, Decision, Reason};
pub use steps::{
    append_cast_op, copy_to_master_param, create_master_params_grads, master_param_to_train_param,
};

use super::edit::Editor;
use super::{Landmarks, Pass, parallel, phases};
use crate::error::{Error, Result};
use crate::ir::{Names, Op, Program, Role, VarKind};
use crate::verify::{declare_temporaries, verify};

impl Amp {
    /// Rewrites a program, and says what was done and why.
    ///
    /// # Errors
    /// If a setting is bad, a pattern matches nothing, or the program is invalid or already rewritten.
    pub fn apply(&self, program: &mut Program) -> Result<AmpReport> {
        let settings = self.settle(program)?;
        declare_temporaries(program)?;
        refuse_rewritten(program)?;
        parallel::unfuse(program)?;
        let phases = phases::separate(program)?;
        let sparse = super::sparse::remaining_gradients(&program.main).next();
        if let Some((name, _)) = sparse.filter(|_| settings.loss_scale != LossScale::None) {
            let fix = "build the model without `sparse=True`, or use --loss-scale none";
            return Err(Error::program(format!(
                "the gradient `{name}` is sparse, so it cannot be unscaled; {fix}"
            )));
        }
        // Gradients that come as data have no backward pass to scale; they are only checked.
        let differentiates = !phases.gradients.is_empty() && program.has_role(Role::Backward);
        if differentiates && phases.seed.is_none() && settings.loss_scale != LossScale::None {
            let fix =
                "start the backward pass with a `fill_constant` of role backward, or use --loss-scale none";
            return Err(Error::program(format!(
                "no op seeds the loss's gradient, so it cannot be scaled; {fix}"
            )));
        }

        let mut names = Names::of(program);
        let flow = flow::Flow::new(program, &phases);
        let verdicts = rules::verdicts(&flow, self, &settings)?;
        let mut storage = storage::Storage::before_placement(&flow, &settings)?;
        let precisions = placement::place(&flow, &verdicts, &storage, settings.dtype);
        storage.settle_weights(&flow, &precisions, &settings, &mut names);
        let mut sparse = super::sparse::remaining_gradients(&program.main);
        if let Some((name, param)) = sparse.find(|(_, param)| storage.masters.contains_key(*param)) {
            let fix = "build the model without `sparse=True`, or use --level o1";
            return Err(Error::program(format!(
                "the gradient `{name}` is sparse, so it cannot be widened for a master of `{param}`; {fix}"
            )));
        }
        drop(sparse);
        let mut report = AmpReport::begin(&flow, &verdicts, &precisions, &settings);
        let model = casts::rewrite(&flow, &precisions, &storage, &mut names);

        let mut editor = Editor { program, names, role: Role::Backward };
        let update = editor.program.main.ops.split_off(phases.update_start);
        startup::rewrite(&mut editor, &storage);
        report.count_casts(&model);
        update::assemble(&mut editor, model, update, &storage, &settings);
        parallel::agree_on_skips(program);
        verify(program).map_err(|error| error.context("the rewrite went wrong; please report this"))?;
        report.finish(program, &storage);
        Ok(report)
    }
}

impl Pass for Amp {
    fn name(&self) -> &str {
        "amp"
    }

    fn run(&mut self, program: &mut Program) -> Result<()> {
        self.apply(program).map(drop)
    }
}

fn refuse_rewritten(program: &Program) -> Result<()> {
    if scales_or_keeps_masters(program) || program.main.nested_ops().any(is_inserted_cast) {
        return Err(Error::program(
            "the program is already rewritten for mixed precision; start from the original",
        ));
    }
    Ok(())
}

/// Whether the program has loss scaling, an overflow check or masters, from this pass or from Paddle's.
pub(super) fn scales_or_keeps_masters(program: &Program) -> bool {
    let writes_half_param = |op: &Op| {
        let mut written = op.outputs.names().filter_map(|name| program.main.var(name));
        written.any(|var| var.kind == VarKind::Param && var.dtype().is_some_and(|dtype| dtype.is_half()))
    };
    let telltale = |op: &Op| {
        op.kind == "check_finite_and_unscale"
            || op.inputs.first("MasterParam").is_some()
            || op.kind == "cast" && op.role == Role::Optimize && writes_half_param(op)
    };
    program.main.nested_ops().any(telltale) || Landmarks::of(program).loss_scale.is_some()
}

/// Without scale or masters, only the names of its casts show that a program was rewritten.
fn is_inserted_cast(op: &Op) -> bool {
    let (Some(from), Some(to)) = (op.inputs.first("X"), op.outputs.first("Out")) else { return false };
    let extends = |long: &str, short: &str| {
        long.strip_prefix(short).is_some_and(|rest| [".cast_fp16", ".cast_bf16"].contains(&rest))
    };
    op.kind == "cast" && (extends(to, from) || extends(from, to))
}
