//! The built-in passes, in their one order.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{
    AddLoss, Amp, AmpReport, DataParallel, LearningRate, Minimize, Pass, PassManager, Target, UpdateRule,
};
use crate::error::{Error, Result, suggest};
use crate::ir::{Program, Shapes, Specialise, State, Template, Tensor, shapes_of};
use crate::setting::setting;
use crate::verify::verify;

/// Everything from a model to the program that runs or is written. Start from `default()`, which does nothing.
///
/// The passes run in the order of the fields. As a [`Pass`], it goes into a [`PassManager`] beside your own.
///
/// ```
/// use halfpass::{Amp, Builder, DType, Minimize, Optimizer, OptimizerKind, Pipeline};
///
/// let net = Builder::new();
/// net.loss(net.data("x", DType::Fp32, &[-1, 64]).linear("layer", 64).mean());
/// let mut pipeline = Pipeline::default();
/// pipeline.minimize = Some(Minimize::new(Optimizer::new(OptimizerKind::Adam, 1e-3)));
/// pipeline.update.clip_norm = Some(1.0);
/// pipeline.amp = Some(Amp::new(DType::Bf16));
/// let (program, report) = pipeline.apply(net.finish()?)?;
/// assert!(program.trains() && report.is_some_and(|report| report.half_flops == 1.0));
/// # Ok::<(), halfpass::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Pipeline {
    /// The variable that is the loss, if it is not the program's own.
    pub loss: Option<String>,
    /// Adds a loss to a forward pass.
    pub add_loss: Option<AddLoss>,
    /// Adds a backward pass and an optimizer.
    pub minimize: Option<Minimize>,
    /// Drives the rate of the program's own optimizer.
    pub learning_rate: Option<LearningRate>,
    /// Divides, accumulates and clips gradients.
    pub update: UpdateRule,
    /// Rewrites to mixed precision.
    pub amp: Option<Amp>,
    /// The runtime that the model came from. It replaces a default [`Amp::target`] if the program stays
    /// forward-only and that runtime can hold the rewrite, since this is then the file that ships.
    pub source_target: Option<Target>,
    /// Sums the gradients over several ranks.
    pub data_parallel: Option<DataParallel>,
}

impl Pipeline {
    /// Finds the bad settings that show without a program.
    ///
    /// # Errors
    /// Names the first.
    pub fn check(&self) -> Result<()> {
        self.minimize.iter().try_for_each(|minimize| minimize.optimizer.check())?;
        self.learning_rate.iter().try_for_each(LearningRate::check)?;
        self.update.check()
    }

    /// Returns the program after all passes, with the report of the rewrite if there is one.
    ///
    /// # Errors
    /// If a setting is bad, or the program is invalid or unfit for a pass.
    pub fn apply(&self, program: Program) -> Result<(Program, Option<AmpReport>)> {
        self.apply_observed(program, |_, _| {})
    }

    /// As [`Self::apply`], showing `observe` each pass's name and result.
    ///
    /// # Errors
    /// As [`Self::apply`].
    pub fn apply_observed(
        &self,
        mut program: Program,
        mut observe: impl FnMut(&str, &Program),
    ) -> Result<(Program, Option<AmpReport>)> {
        self.check()?;
        self.refuse_second_optimizer(&program)?;
        let mut report = None;
        let choose = |loss| Inline("loss", move |program: &mut Program| choose_loss(program, loss));
        let rewrite = self.amp.as_ref().map(|amp| {
            Inline("amp", |program: &mut Program| {
                report = Some(self.aimed(amp, program).apply_in_place(program)?);
                Ok(())
            })
        });
        // Each built-in pass verifies what it gets, and the rewrite also what it gives.
        PassManager::new()
            .with_any(self.loss.as_deref().map(choose))
            .with_any(self.add_loss.clone())
            .with_any(self.minimize.clone())
            .with_any(self.learning_rate)
            .with_any(Some(self.update.clone()).filter(|rule| *rule != UpdateRule::default()))
            .with_any(rewrite)
            .with_any(self.data_parallel.clone())
            .run_in_place(&mut program, |name, outcome| outcome.map(|program| observe(name, program)))?;
        if report.is_none() {
            verify(&program)?;
        }
        program.sizing.source.iter_mut().for_each(|(template, _)| *template = template.then(self));
        Ok((program, report))
    }

    /// The passes ahead of the rewrite, for a caller that makes several rewrites of their result.
    #[cfg(feature = "run")]
    pub(crate) fn before_amp(&self) -> Self {
        Self { amp: None, data_parallel: None, ..self.clone() }
    }

    /// `amp` with the target that it has for this program, as that goes into the rewrite.
    pub(crate) fn aimed(&self, amp: &Amp, program: &Program) -> Amp {
        let ships = |target: &Target| {
            amp.target == Target::default() && !program.trains() && target.check(program, amp).is_ok()
        };
        Amp { target: self.source_target.filter(ships).unwrap_or(amp.target), ..amp.clone() }
    }

    fn refuse_second_optimizer(&self, program: &Program) -> Result<()> {
        let addition =
            self.minimize.as_ref().map(|_| "optimizer").or(self.add_loss.as_ref().map(|_| "add_loss"));
        match addition.filter(|_| program.has_optimizer()).map(setting) {
            Some(name) => Err(Error::setting(format!(
                "{name} is for a forward pass, but the program already has an optimizer"
            ))),
            None => Ok(()),
        }
    }
}

impl Pass for Pipeline {
    fn name(&self) -> &str {
        "pipeline"
    }

    fn run(&mut self, program: &mut Program) -> Result<()> {
        self.apply(program.clone()).map(|(edited, _)| *program = edited)
    }
}

impl Template {
    /// The template whose programs have also been through `pipeline`.
    #[must_use]
    pub fn then(&self, pipeline: &Pipeline) -> Self {
        Self(Arc::new(Then(self.clone(), pipeline.clone())))
    }

    /// The program for inputs of the shapes that `batch` has. It comes with `weights`, beside any of the model's own.
    ///
    /// # Errors
    /// If the model cannot take these sizes, or a pass fails.
    pub fn program(
        &self,
        batch: &BTreeMap<String, Tensor>,
        weights: &BTreeMap<String, Tensor>,
    ) -> Result<Program> {
        self.specialise(&shapes_of(batch), State::Weights(weights))
    }
}

struct Then(Template, Pipeline);

impl Specialise for Then {
    fn specialise(&self, shapes: &Shapes, state: State) -> Result<Program> {
        Ok(self.1.apply(self.0.specialise(shapes, state)?)?.0)
    }
}

/// A named function as a pass.
struct Inline<F>(&'static str, F);

impl<F: FnMut(&mut Program) -> Result<()>> Pass for Inline<F> {
    fn name(&self) -> &str {
        self.0
    }

    fn run(&mut self, program: &mut Program) -> Result<()> {
        (self.1)(program)
    }
}

fn choose_loss(program: &mut Program, loss: &str) -> Result<()> {
    let written = || program.main.ops.iter().flat_map(|op| op.outputs.names());
    if !written().any(|name| name == loss) {
        let hint = suggest(loss, written());
        return Err(Error::program(format!("{}: no op writes `{loss}`{hint}", setting("loss"))));
    }
    program.loss = Some(loss.to_owned());
    Ok(())
}
