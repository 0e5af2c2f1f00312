//! The programs that share a session's state: its own, and one for each other size of batch that a template gives.
//!
//! Work on such a batch happens with its variant swapped into the session, so the rest of the code sees one program.

use std::collections::{BTreeMap, HashSet};
use std::mem::swap;
use std::sync::Arc;

use indexmap::IndexMap;

use super::Session;
use super::data::{Batch, Dataset, Input};
use super::session::{Forward, Plan, PlanKey, Reported, inputs_of};
use crate::error::{Error, Result};
use crate::ir::{Held, Program, Shapes, State, Template, Tensor, Training, shapes_of};
use crate::passes::training_of;
use crate::setting::setting;
use crate::verify::declare_temporaries;

/// The most variants that a session keeps, and the most plans of one. The least recently used goes first.
pub(super) const MOST_KEPT: usize = 32;

/// The fields of a [`Session`] that belong to one program.
pub(super) struct Variant {
    program: Program,
    training: Training,
    inputs: Vec<Input>,
    reported: Reported,
    plans: IndexMap<PlanKey, Plan>,
    forward: Option<Forward>,
}

#[derive(Default)]
pub(super) struct Variants {
    /// The most recently used comes last.
    kept: Vec<Variant>,
    held: Option<Arc<Held>>,
    /// The session's own program has been found to be what its template gives.
    is_unedited: bool,
}

impl Session {
    /// Whether the program that `template` gives for this batch keeps the same state as the session's own, so that
    /// [`Trainer::step`](crate::Trainer::step) can run it. One that does not train may use only some of that state.
    ///
    /// # Errors
    /// If the template gives no program for the batch.
    pub fn shares_state(&mut self, template: &Template, batch: &BTreeMap<String, Tensor>) -> Result<bool> {
        Ok(!matches!(self.find(Some(template), &shapes_of(batch))?, Found::OtherState(_)))
    }

    /// All of `tensors` as one batch, for the program that has their sizes. `needed` picks the inputs that are read.
    pub(crate) fn batch_of(
        &mut self,
        (source, tensors): (&str, &BTreeMap<String, Tensor>),
        template: Option<&Template>,
        needed: impl FnOnce(&mut Self) -> Vec<Input>,
    ) -> Result<Batch> {
        self.refuse_unfed(tensors.keys()).map_err(|error| error.context(source))?;
        let inputs = self.sized(template, &shapes_of(tensors), |session| Ok(needed(session)))?;
        Ok(Batch { template: template.cloned(), ..Dataset::single_batch(source, tensors, &inputs)? })
    }

    /// Any other tensor that the program does not read is ignored, but this one is meant to change the result.
    pub(super) fn refuse_unfed<'a>(&self, mut names: impl Iterator<Item = &'a String>) -> Result<()> {
        let is_default =
            |name: &&String| self.program.graph_limits.iter().any(|it| it.defaults.contains(*name));
        names.find(is_default).map_or(Ok(()), |name| {
            let inputs = setting("inputs");
            Err(Error::data(format!("the model was read with its default for `{name}`; to feed that, name it in {inputs} when loading")))
        })
    }

    /// `inputs`, as the program for these shapes has them.
    pub(super) fn resized(&mut self, inputs: &[Input], shapes: &Shapes) -> Result<Vec<Input>> {
        self.sized(None, shapes, |session| Ok(session.own(inputs)))
    }

    /// Another variant's inputs, as this one has them.
    pub(super) fn own(&self, inputs: &[Input]) -> Vec<Input> {
        let own =
            |input: &Input| self.inputs.iter().find(|it| it.name == input.name).unwrap_or(input).clone();
        inputs.iter().map(own).collect()
    }

    /// Does `work` while the session's program is the one for this batch.
    pub(crate) fn sized_for<T>(
        &mut self,
        batch: &Batch,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        match self.program.sizing.source {
            None if batch.template.is_none() => work(self),
            _ => self.sized(batch.template.as_ref(), &shapes_of(&batch.tensors), work),
        }
    }

    fn sized<T>(
        &mut self,
        template: Option<&Template>,
        shapes: &Shapes,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut variant = match self.find(template, shapes)? {
            Found::Own => return work(self),
            Found::Kept(place) => self.variants.kept.remove(place),
            Found::OtherState(name) => {
                return Err(Error::program(format!(
                    "for a batch of these sizes the model keeps other state, such as `{name}`; \
                     give all batches the same sizes"
                )));
            }
        };
        self.swap(&mut variant);
        let outcome = work(self);
        self.swap(&mut variant);
        self.variants.kept.push(variant);
        outcome
    }

    fn swap(&mut self, variant: &mut Variant) {
        swap(&mut self.program, &mut variant.program);
        swap(&mut self.training, &mut variant.training);
        swap(&mut self.inputs, &mut variant.inputs);
        swap(&mut self.reported, &mut variant.reported);
        swap(&mut self.plans, &mut variant.plans);
        swap(&mut self.forward, &mut variant.forward);
    }

    /// Makes the variant if there is none yet. Without a template, that of the session's own program is meant.
    fn find(&mut self, template: Option<&Template>, shapes: &Shapes) -> Result<Found> {
        let own = self.program.sizing.source.clone();
        let Some(wanted) = template.or(own.as_ref().map(|(template, _)| template)) else {
            return Ok(Found::Own);
        };
        let serves = |program: &Program| {
            program.sizing.source.as_ref().is_some_and(|(source, _)| source.is(wanted))
                && program.takes(shapes)
        };
        if serves(&self.program) {
            return Ok(Found::Own);
        }
        if let Some(place) = self.variants.kept.iter().rposition(|variant| serves(&variant.program)) {
            return Ok(Found::Kept(place));
        }
        if let (None, false, Some((template, first))) = (template, self.variants.is_unedited, &own) {
            let again = self.specialise(template, first)?;
            self.program.require_unedited(&again)?;
            self.variants.is_unedited = true;
        }
        let program = self.specialise(wanted, shapes)?;
        if let Some(name) = self.other_state(&program) {
            return Ok(Found::OtherState(name));
        }
        if self.variants.kept.len() >= MOST_KEPT {
            self.variants.kept.remove(0).plans.into_values().for_each(|plan| self.engine.unload(plan.id));
        }
        let training = training_of(&program);
        self.variants.kept.push(Variant {
            inputs: inputs_of(&program.main),
            reported: Reported::of(&program, &training, &self.options.fetch),
            plans: IndexMap::new(),
            forward: None,
            program,
            training,
        });
        Ok(Found::Kept(self.variants.kept.len() - 1))
    }

    fn specialise(&mut self, template: &Template, shapes: &Shapes) -> Result<Program> {
        let held = self.variants.held.get_or_insert_with(|| {
            let dtypes = self.engine.state().vars.iter().map(|(name, var)| (name.clone(), var.dtype));
            Arc::new(Held { dtypes: dtypes.collect(), unfit: self.program.sizing.unfit.clone() })
        });
        let made = template.specialise(shapes, State::Held(held)).and_then(|mut program| {
            declare_temporaries(&mut program)?;
            program.make_runnable(&self.options.fetch).map(|()| program)
        });
        let listed = Vec::from_iter(shapes.iter().map(|(name, shape)| format!("`{name}` is {shape:?}")));
        made.map_err(|error| match listed.is_empty() {
            true => error,
            false => error.context(format_args!("where {}", listed.join(" and "))),
        })
    }

    /// A persistable that only one of the two programs has, or that only one of them trains.
    fn other_state(&self, program: &Program) -> Option<String> {
        let held = &self.engine.state().vars;
        let mut declared = program.main.vars().filter(|var| var.is_persistable());
        let unheld = declared.find(|var| {
            let types = held.get(&var.name).zip(var.ty.as_ref());
            !types.is_some_and(|(held, ty)| held.dtype == ty.dtype && ty.dims().as_ref() == Some(&held.shape))
        });
        let trained = |program: &Program| -> HashSet<String> {
            program.main.nested_ops().flat_map(|op| op.outputs.get("ParamOut")).cloned().collect()
        };
        let (ours, theirs) = (trained(&self.program), trained(program));
        let untrained = ours.symmetric_difference(&theirs).min().filter(|_| !theirs.is_empty());
        unheld.map(|var| &var.name).or(untrained).cloned()
    }

    /// Takes the step's number, and the value of each persistable that both have, from a session of an earlier form of
    /// the same model.
    ///
    /// # Errors
    /// If a device fails.
    pub fn take_over(&mut self, earlier: &mut Self) -> Result<()> {
        let held = &self.engine.state().vars;
        let shared = earlier.engine.state().vars.iter().filter(|(name, theirs)| {
            let is_alike =
                held.get(*name).is_some_and(|it| (it.dtype, &it.shape) == (theirs.dtype, &theirs.shape));
            is_alike && earlier.engine.is_initialised(name)
        });
        for name in Vec::from_iter(shared.map(|(name, _)| name.clone())) {
            self.engine.set(&name, &earlier.engine.get(&name)?)?;
        }
        (self.step, self.scale) = (earlier.step, None);
        Ok(())
    }
}

enum Found {
    Own,
    Kept(usize),
    OtherState(String),
}
