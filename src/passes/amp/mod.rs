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
use super::{Pass, parallel, phases, recover};
use crate::error::{Error, Result};
use crate::ir::{Names, Program, Rewritten, Role, Training};
use crate::verify::{declare_temporaries, verify};

impl Amp {
    /// Rewrites a program, and says what was done and why.
    ///
    /// # Errors
    /// If a setting is bad, a pattern matches nothing, or the program is invalid or already rewritten.
    pub fn apply(&self, program: &mut Program) -> Result<AmpReport> {
        let settings = self.settle(program)?;
        declare_temporaries(program)?;
        let mut training = recover::training_with_roles(program);
        refuse_rewritten(&training)?;
        parallel::unfuse(program)?;
        let phases = phases::separate(program, &training)?;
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
        update::assemble(&mut editor, model, update, &phases, &storage, &settings, &mut training);
        parallel::agree_on_skips(program, &training);
        report.finish(program, &storage, &training);
        program.set_record(training);
        verify(program).map_err(|error| error.context("the rewrite went wrong; please report this"))?;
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

fn refuse_rewritten(training: &Training) -> Result<()> {
    training.rewritten.map_or(Ok(()), |Rewritten { dtype, .. }| {
        Err(Error::program(format!(
            "the program is already rewritten for mixed precision ({dtype}); start from the original"
        )))
    })
}
