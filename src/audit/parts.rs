//! An audit of batches of several shapes. Each shape has a program of its own, and so an audit of its own.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use super::cure::Search;
use super::{AuditOptions, AuditReport, STEPS, audit_one};
use crate::error::{Error, Result};
use crate::formats::{self, Tensors};
use crate::ir::{Program, Shapes, State, Tensor, shapes_of};
use crate::load::ProgramFile;
use crate::passes::Policy;
use crate::train::{Data, Event, Observer};

/// Batches of one shape, which can be read more than once.
enum Part {
    Batches(Vec<Tensors>),
    Files(Vec<String>),
}

/// As [`audit`](crate::audit()), where each list of batches comes with its own program, as from several
/// [`Template`](crate::Template)s. The report is that of the worst shape, and a policy is one that cures them all.
///
/// # Errors
/// As [`audit`](crate::audit()).
pub fn audit_each(
    programs: Vec<(ProgramFile, Vec<BTreeMap<String, Tensor>>)>,
    options: AuditOptions,
    mut observer: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<AuditReport> {
    let parts = programs.iter().flat_map(|(file, batches)| {
        by_shape(batches.clone()).into_iter().map(move |(shapes, part)| (file, shapes, part))
    });
    let observer = Observer { send: &mut observer, spelling: options.session.spelling };
    Parts { parts: parts.collect(), like: &Data::default(), options, observer }.audit()
}

pub(super) fn audit_all(
    file: ProgramFile,
    mut data: Data,
    options: AuditOptions,
    observer: Observer,
) -> Result<AuditReport> {
    options.check()?;
    let batches = data.take_batches(options.steps.unwrap_or(STEPS))?;
    let parts = match (batches, data.named_files().map(|files| formats::split_sources(files, &file.program)))
    {
        (Some(batches), _) => by_shape(batches),
        (None, Some(shards)) => {
            let is_alone = shards.len() == 1;
            shards
                .into_iter()
                .map(|files| (data.peek(&files, &file.program, is_alone), Part::Files(files)))
                .collect()
        }
        (None, None) => {
            let program = sized(&file.program, &data.peek(&[], &file.program, true))?;
            return audit_one(ProgramFile { program, ..file }, data, options, observer);
        }
    };
    let parts = parts.into_iter().map(|(shapes, part)| (&file, shapes, part)).collect();
    Parts { parts, like: &data, options, observer }.audit()
}

fn by_shape(batches: Vec<Tensors>) -> Vec<(Shapes, Part)> {
    let mut groups: IndexMap<Shapes, Vec<Tensors>> = IndexMap::new();
    batches.into_iter().for_each(|batch| groups.entry(shapes_of(&batch)).or_default().push(batch));
    groups.into_iter().map(|(shapes, batches)| (shapes, Part::Batches(batches))).collect()
}

struct Parts<'a, 'o> {
    parts: Vec<(&'a ProgramFile, Shapes, Part)>,
    /// Has the settings of the data.
    like: &'a Data<'a>,
    options: AuditOptions,
    observer: Observer<'o>,
}

impl Parts<'_, '_> {
    fn audit(mut self) -> Result<AuditReport> {
        let (count, cures) = (self.parts.len(), self.options.cure);
        match count {
            0 => return Err(Error::data("the iterator gave no batch")),
            1 => return self.measure(0, None, cures),
            _ => {}
        }
        let mut worst = (0, self.measure(0, None, false)?);
        let mut failed = usize::from(!worst.1.passed);
        for part in 1..count {
            let report = self.measure(part, None, false)?;
            failed += usize::from(!report.passed);
            if worst.1.passed.cmp(&report.passed).then(report.error.total_cmp(&worst.1.error)).is_gt() {
                worst = (part, report);
            }
        }
        let (part, mut report) = if cures { self.cure(worst.0)? } else { worst };
        let which = match &self.parts[part] {
            (_, _, Part::Files(files)) => files.join(", "),
            (_, shapes, _) => {
                let largest = shapes.iter().max_by_key(|(_, shape)| shape.iter().product::<usize>());
                largest.map_or_else(String::new, |(name, shape)| format!("where `{name}` is {shape:?}"))
            }
        };
        let note = format!("the data has {count} parts, of which {failed} fail; this is the worst, {which}");
        report.reports.iter_mut().for_each(|mode| mode.notes.push(note.clone()));
        report.modes.iter_mut().for_each(|mode| mode.notes.push(note.clone()));
        Ok(report)
    }

    /// Searches on the worst part, and goes on from that policy on each that it does not cure.
    fn cure(&mut self, worst: usize) -> Result<(usize, AuditReport)> {
        let mut report = self.measure(worst, None, true)?;
        let (mut part, mut cured) = (worst, 1);
        // A search only adds to its policy, so this ends. Each addition is measured on every part again.
        while let Some(policy) = report.policy.clone().filter(|_| cured < self.parts.len()) {
            part = (part + 1) % self.parts.len();
            let other = self.measure(part, Some(&policy), true)?;
            let Some(found) = other.policy.clone() else { return Ok((part, other)) };
            cured = if found == policy { cured + 1 } else { 1 };
            report.error = report.error.max(other.error);
            report.passed &= other.passed;
            if let Some(Search::Found(cure)) = &mut report.search {
                cure.widen_to(&found);
            }
            report.policy = Some(found);
        }
        Ok((worst, report))
    }

    fn measure(&mut self, part: usize, policy: Option<&Policy>, cure: bool) -> Result<AuditReport> {
        let (file, shapes, batches) = &self.parts[part];
        let mut options = AuditOptions { cure, ..self.options.clone() };
        options.settle_modes();
        options.modes.iter_mut().for_each(|amp| amp.policy = policy.unwrap_or(&amp.policy).clone());
        let data = match batches {
            Part::Batches(batches) => Data::batches(batches.clone().into_iter().map(Ok)),
            Part::Files(files) => Data::files(files),
        };
        let file = ProgramFile { program: sized(&file.program, shapes)?, ..ProgramFile::clone(file) };
        // What there is to say of the program has been said with the first part.
        let (observer, is_first) = (&mut self.observer, part == 0 && policy.is_none());
        let mut send = |event: Event<'_>| match event {
            Event::Note(_) if !is_first => Ok(()),
            event => (observer.send)(event),
        };
        let spelling = options.session.spelling;
        audit_one(file, data.like(self.like), options, Observer { send: &mut send, spelling })
    }
}

/// The program for inputs of these shapes, or else the same, for the check of the data to refuse.
fn sized(program: &Program, shapes: &Shapes) -> Result<Program> {
    match &program.sizing.source {
        Some((template, first)) if !program.takes(shapes) => {
            let state = State::Weights(&program.weights);
            program.require_unedited(&template.specialise(first, state)?)?;
            template.specialise(shapes, state)
        }
        _ => Ok(program.clone()),
    }
}
