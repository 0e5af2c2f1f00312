//! Passes: edits of a whole program. They know ops, but neither files nor devices.

mod amp;
mod backward;
mod blocks;
mod branches;
#[cfg(feature = "run")]
mod dropout;
mod edit;
#[cfg(feature = "run")]
mod evaluation;
mod groups;
mod guard;
mod loss;
mod minimize;
mod optimizer;
mod parallel;
mod phases;
mod pipeline;
mod rate;
mod recover;
mod schedule;
mod sparse;
mod update;

#[cfg(feature = "run")]
pub(crate) use amp::Layer;
pub use amp::{
    Amp, AmpReport, Decision, DynamicScale, Level, Like, LossScale, Policy, Reason, Rounding, Target,
    append_cast_op, copy_to_master_param, create_master_params_grads, master_param_to_train_param,
};
pub use backward::{ParamGrad, append_backward};
#[cfg(feature = "run")]
pub(crate) use blocks::{Marker, Opened};
#[cfg(feature = "run")]
pub(crate) use branches::select;
#[cfg(feature = "run")]
pub(crate) use edit::widen;
#[cfg(feature = "run")]
pub(crate) use evaluation::{
    append_loss_without, append_winners, eval_mode_note, forward_only, random_in_evaluation,
};
pub(crate) use groups::{ParamGroup, minimize_in_groups};
pub use loss::{AddLoss, LossKind};
pub use minimize::Minimize;
pub use optimizer::{Optimizer, OptimizerKind, append_optimizer};
#[cfg(feature = "run")]
pub(crate) use parallel::has_collectives;
pub use parallel::{Average, DataParallel};
#[cfg(feature = "run")]
pub(crate) use phases::in_update;
pub use pipeline::Pipeline;
pub use rate::LearningRate;
pub(crate) use recover::training_of;
pub use schedule::Schedule;
pub use update::UpdateRule;

use std::fmt;

use crate::error::{Error, Result};
use crate::ir::Program;
use crate::setting::setting;
use crate::verify::verify;

/// An edit of a program.
pub trait Pass {
    /// A short name for messages, such as `amp`.
    fn name(&self) -> &str;

    /// Edits a valid program into another valid program.
    ///
    /// # Errors
    /// If the pass's settings are bad, or the program is unfit for it.
    fn run(&mut self, program: &mut Program) -> Result<()>;
}

impl<P: Pass + ?Sized> Pass for &mut P {
    fn name(&self) -> &str {
        (**self).name()
    }

    fn run(&mut self, program: &mut Program) -> Result<()> {
        (**self).run(program)
    }
}

/// Runs passes in order, verifying the program before the first and after each.
#[derive(Default)]
pub struct PassManager<'a> {
    passes: Vec<Box<dyn Pass + 'a>>,
}

impl fmt::Debug for PassManager<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.passes.iter().map(|pass| pass.name())).finish()
    }
}

impl<'a> PassManager<'a> {
    /// A manager with no passes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a pass at the end. Lend it (`&mut pass`) to look at it afterwards.
    #[must_use]
    pub fn with(mut self, pass: impl Pass + 'a) -> Self {
        self.passes.push(Box::new(pass));
        self
    }

    fn with_any(self, pass: Option<impl Pass + 'a>) -> Self {
        pass.into_iter().fold(self, Self::with)
    }

    /// Runs the passes.
    ///
    /// # Errors
    /// Names the pass that failed or left an invalid program. `program` is then unchanged, so the run can be replayed.
    pub fn run(&mut self, program: &mut Program) -> Result<()> {
        self.run_observed(program, |_, _| {})
    }

    /// Runs the passes, showing `observe` each pass's name and result.
    ///
    /// # Errors
    /// As for [`Self::run`].
    pub fn run_observed(
        &mut self,
        program: &mut Program,
        mut observe: impl FnMut(&str, &Program),
    ) -> Result<()> {
        verify(program)?;
        let mut edited = program.clone();
        self.run_in_place(&mut edited, |name, outcome| {
            let edited = outcome.map_err(|error| error.context(format_args!("pass `{name}`")))?;
            verify(edited).map_err(|error| error.context(format_args!("after pass `{name}`")))?;
            observe(name, edited);
            Ok(())
        })?;
        *program = edited;
        Ok(())
    }

    /// Runs the passes with no copy and no check but `judge`, which gets the name and outcome of each.
    fn run_in_place(
        &mut self,
        program: &mut Program,
        mut judge: impl FnMut(&str, Result<&Program>) -> Result<()>,
    ) -> Result<()> {
        self.passes.iter_mut().try_for_each(|pass| {
            let outcome = pass.run(program);
            judge(pass.name(), outcome.map(|()| &*program))
        })
    }
}

/// Refuses a setting, by name, unless it is `good`.
pub(crate) fn require(good: bool, name: &str, value: impl std::fmt::Display, expected: &str) -> Result<()> {
    if good {
        Ok(())
    } else {
        Err(Error::setting(format!("{} is {value}, but must be {expected}", setting(name))))
    }
}

pub(crate) fn require_not_negative(name: &str, value: f64) -> Result<()> {
    require(value >= 0.0 && (value as f32).is_finite(), name, value, "a finite number, 0 or more")
}

/// Whether fp32 holds the number as something positive and finite.
fn is_positive(value: f64) -> bool {
    value as f32 > 0.0 && (value as f32).is_finite()
}
