//! The mixed-precision rewrite. It decides first and edits afterwards:
//!
//! 1. `flow` describes what each op needs of each value, and `lineage` where the values come from;
//! 2. `rules` finds the ops that have no choice, with `uses`, and `target` adds the limits of the runtime;
//! 3. `placement` settles the rest with a minimum `cut`, and `storage` gives every variable its dtype;
//! 4. `casts` edits the model, `startup` the initialisers, and `update` and `scaler` everything after the gradients;
//! 5. `narrow` gives layers a recipe below 16 bits, if there is one.

mod casts;
mod cut;
mod flow;
mod like;
mod lineage;
mod narrow;
mod options;
#[cfg(feature = "run")]
mod part;
mod placement;
mod policy;
mod report;
mod rules;
mod scaler;
mod startup;
mod steps;
mod storage;
mod store;
mod target;
mod update;
mod uses;
mod weights;

pub use like::Like;
#[cfg(feature = "run")]
pub(crate) use narrow::Layer;
pub use options::{Amp, DynamicScale, Level, LossScale, Rounding};
use placement::{NodePlacement, Placement};
pub use policy::Policy;
pub use report::{AmpReport, Decision, Reason};
pub use steps::{
    append_cast_op, copy_to_master_param, create_master_params_grads, master_param_to_train_param,
};
pub use target::Target;

use super::edit::{Editor, restate_cast_inputs};
use super::{Pass, parallel, phases, recover, sparse};
use crate::error::{Error, Result};
use crate::ir::{Names, Program, Rewritten, Role, Training};
use crate::setting::setting_at;
use crate::verify::{declare_temporaries, verify};

impl Amp {
    /// Rewrites a program, and says what was done and why.
    ///
    /// # Errors
    /// If a setting is bad, a pattern matches nothing, or the program is invalid or already rewritten.
    /// The program is then unchanged.
    pub fn apply(&self, program: &mut Program) -> Result<AmpReport> {
        let mut edited = program.clone();
        let report = self.apply_in_place(&mut edited)?;
        *program = edited;
        Ok(report)
    }

    /// Decides as [`Self::apply`] does for the ONNX target, and inserts nothing.
    pub(crate) fn place_nodes(&self, program: &mut Program) -> Result<NodePlacement> {
        let amp = Self { target: Target::Onnx, ..self.clone() };
        let (settings, phases, _) = amp.prepare(program)?;
        Placement::new(program, &phases, &amp, &settings, None, &mut Names::default()).map(Placement::by_node)
    }

    fn prepare(&self, program: &mut Program) -> Result<(options::Settings, phases::Phases, Training)> {
        declare_temporaries(program)?;
        let settings = self.settle(program)?;
        let training = recover::training_with_roles(program);
        refuse_rewritten(&training)?;
        parallel::unfuse(program)?;
        Ok((settings, phases::separate(program, &training)?.open(program), training))
    }

    /// As [`Self::apply`] without its copy, for a caller that has no use for the program after an error.
    pub(crate) fn apply_in_place(&self, program: &mut Program) -> Result<AmpReport> {
        self.apply_following(program, None)
    }

    /// As [`Self::apply_in_place`]. What is folded and what is cheapest depend on an ONNX model's sizes, so a
    /// translation that is to stand for the written file follows the placement that the file gets.
    pub(crate) fn apply_following(
        &self,
        program: &mut Program,
        shipped: Option<&NodePlacement>,
    ) -> Result<AmpReport> {
        let (settings, phases, mut training) = self.prepare(program)?;
        // Gradients that come as data have no backward pass to scale; they are only checked.
        let differentiates = !phases.gradients.is_empty() && program.has_role(Role::Backward);
        if differentiates && phases.seed.is_none() && settings.loss_scale != LossScale::None {
            let fix = "start the backward pass with a `fill_constant` of role backward, or use";
            return Err(Error::program(format!(
                "no op seeds the loss's gradient, so it cannot be scaled; {fix} {}",
                setting_at("loss_scale", "none")
            )));
        }

        let mut names = Names::of(program);
        let placement = Placement::new(program, &phases, self, &settings, shipped, &mut names)?;
        let has_master = |param: &str| placement.storage.masters.contains_key(param);
        sparse::refuse_remaining(&program.main, settings.loss_scale != LossScale::None, has_master)?;
        let mut model = casts::rewrite(&placement, settings.target, &mut names);
        narrow::attach(&placement.layers, &placement.flow, &mut model.ops, &model.positions);
        let Placement { storage, mut report, .. } = placement;

        let mut editor = Editor { program, names, role: Role::Backward };
        let update = editor.program.main.ops.split_off(phases.update_start);
        model.close(&phases.opened, &mut editor.program.main);
        startup::rewrite(&mut editor, &storage);
        report.count_casts(&model);
        update::assemble(&mut editor, model, update, &phases, &storage, &settings, &mut training);
        restate_cast_inputs(&mut program.main, &[]);
        parallel::agree_on_skips(program, &training);
        report.finish(program, &storage, &training);
        program.sizing.unfit = storage.unfit;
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
