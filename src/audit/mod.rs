//! Measures a rewrite against fp32, finds the op at fault, and searches for a policy that cures it.
//!
//! One session holds the fp32 state. The fp32 program and each rewrite run over it as blocks (`trace`), so all
//! see the same weights and share one arena. A `probe` after each op reduces its result to a few numbers and
//! a sample on the device. Only outputs, the loss and the weights' gradients reach the host whole.

mod cause;
mod charts;
mod cure;
mod diagnose;
mod distance;
mod drawing;
mod drift;
mod findings;
mod gaps;
mod html;
mod json;
mod judged;
mod listing;
mod measure;
mod measurement;
mod model;
mod modules;
mod narrow;
mod notes;
mod outline;
mod parts;
mod probe;
mod reading;
mod report;
mod run;
mod survey;
mod svg;
mod torch;
mod trace;
mod updates;
mod verdict;

use std::collections::BTreeMap;

use self::cure::Search;
use self::gaps::Gaps;
use self::measure::Auditor;
use self::model::Subject;
pub use self::parts::audit_each;
pub(crate) use self::run::explain_step;
pub use self::verdict::{AuditReport, ModeReport};
use crate::error::Result;
use crate::formats::onnx::Dims;
use crate::ir::Tensor;
use crate::load::ProgramFile;
use crate::passes::{Amp, Like, Pipeline, Target, require};
use crate::setting::setting;
use crate::train::{Batches, Checkpoint, Data, Event, Observer, Session, SessionOptions};

/// The default number of batches, if the data has that many.
const STEPS: u64 = 8;

/// What [`audit()`] compares, and from which state. Start from `default()` and set fields.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct AuditOptions {
    /// The passes of the run in question. Data parallelism plays no part.
    pub pipeline: Pipeline,
    /// The rewrites to compare with fp32; by default that of the pipeline, or else [`Amp::default`].
    pub modes: Vec<Amp>,
    /// Whose half precision is judged: by default our own rewrite's. PyTorch's overrides a mode's level and target.
    pub like: Like,
    /// Where to run, and with which seed.
    pub session: SessionOptions,
    /// Batches to measure; by default 8, or all if there are fewer.
    pub steps: Option<u64>,
    /// The relative L2 error allowed in each output and the loss; the gradient may have ten times that.
    /// By default 0.01 for fp16 and 0.05 for bf16. A recipe has its own, and less room for the gradient.
    pub tolerance: Option<f64>,
    /// Whether to search for ops to keep in fp32, and measure that policy.
    pub cure: bool,
    /// Values for any parameters or other state, loaded after startup.
    pub weights: Option<BTreeMap<String, Tensor>>,
    /// The checkpoint to take the weights, the step and the loss scale from.
    pub resume: Option<Checkpoint>,
}

/// Runs rewrites of a program beside fp32 on the same weights and batches, and names the first op at fault.
///
/// A forward-only [`ProgramFile`] is measured as its own format would hold the rewrite, unless the pipeline has a
/// `source_target`.
///
/// Batches of several shapes, or several files, are audited apart. The report is that of the worst.
///
/// Tensors in `data` that are named as the outputs of an op that cannot run stand in for it. Without them, what does
/// not depend on that op is measured, and the audit does not pass: see [`AuditReport::unmeasured`].
///
/// ```
/// use halfpass::{AuditOptions, Builder, DType, Data, audit};
///
/// let net = Builder::new();
/// net.output(net.data("x", DType::Fp32, &[-1, 64]).linear("layer", 64));
/// let report = audit(net.finish()?, Data::synthetic(), AuditOptions::default(), |_| Ok(()))?;
/// assert!(report.passed && report.error < 1e-3, "{report}");
/// # Ok::<(), halfpass::Error>(())
/// ```
///
/// # Errors
/// If nothing of the program can run, or the data does not fit. A rewrite that is outside the tolerance is no error.
pub fn audit(
    program: impl Into<ProgramFile>,
    data: Data<'_>,
    options: AuditOptions,
    mut observer: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<AuditReport> {
    let observer = Observer { send: &mut observer, spelling: options.session.spelling };
    parts::audit_all(program.into(), data, options, observer)
}

/// All batches have the sizes that the program has.
fn audit_one(
    file: ProgramFile,
    mut data: Data,
    mut options: AuditOptions,
    mut observer: Observer,
) -> Result<AuditReport> {
    options.check()?;
    let ProgramFile { mut program, target, onnx, path, .. } = file;
    program.sizing.source = None;
    options.pipeline.source_target.get_or_insert(target);
    // A warmup's first updates are tiny, and say nothing of the run's.
    if options.resume.is_none() {
        options.pipeline.minimize.iter_mut().for_each(|minimize| minimize.optimizer.warmup = 0);
        options.pipeline.learning_rate.iter_mut().for_each(|rate| rate.warmup = 0);
    }
    let (program, mut gaps) = Gaps::bridge(program, onnx.as_ref(), &mut data, &options)?;
    options.settle_modes();
    let aimed = options.modes.iter().map(|amp| options.pipeline.aimed(amp, &program));
    // A recipe's default dtype depends on the target, and a cure must hold under another too.
    let aimed = aimed.map(|amp| Amp { dtype: Some(amp.dtype_for(&program)), ..amp });
    let amps = gaps.fit(aimed.map(|amp| amp.imitating(options.like)).collect())?;
    let onnx = onnx.filter(|_| amps.iter().any(|amp| amp.target == Target::Onnx));
    let shipped =
        onnx.map(|model| model.translate(&Dims { stand_ins: true, ..Dims::default() })).transpose()?;
    let subject = Subject::new(program, shipped)?;
    if let Some(reason) = &subject.no_backward {
        observer.note(format!("only the forward pass is audited: {}", reason.message))?;
    }
    let cure = options.cure;
    let mut session = Session::new(&subject.reference, options.session.clone())?;
    let (mut auditor, steps) = open(subject, &mut session, data, options, &mut observer)?;
    gaps.check_outputs(auditor.empty_results())?;

    let (total, mut done, mut trials) = (steps.saturating_mul(amps.len() as u64), 0, 0);
    let mut on_batch = || {
        done += 1;
        observer.progress(done, total, "comparing with fp32")
    };
    let mut reports = amps.iter().map(|amp| auditor.audit(amp, &mut on_batch)).collect::<Result<Vec<_>>>()?;
    for report in reports.iter_mut().filter(|_| amps.iter().any(|amp| amp.recipe.is_some())) {
        // An update that cannot run has no plan, which costs only this figure.
        report.planned_bytes = auditor.planned_bytes(&report.amp).ok();
    }
    reports.iter_mut().for_each(|report| report.notes.extend(gaps.notes.iter().cloned()));
    let mut on_trial = || {
        trials += 1;
        observer.progress(total, total, &format!("searching for a policy: {trials} measured"))
    };
    let mut search = cure.then(|| auditor.cure(&reports, &gaps, &mut on_trial)).transpose()?;
    if let Some(Search::Found(cure)) = &mut search {
        gaps.widen(&mut cure.policy, &cure.added);
    }
    observer.note_device(auditor.session)?;
    let title = path.map_or("a program".to_owned(), |path| path.display().to_string());
    Ok(AuditReport::new(title, auditor.subject.model, reports, search, gaps.unmeasured, observer.spelling))
}

impl AuditOptions {
    fn settle_modes(&mut self) {
        if self.modes.is_empty() {
            self.modes.push(self.pipeline.amp.clone().unwrap_or_default());
        }
    }

    fn check(&self) -> Result<()> {
        let steps = self.steps.unwrap_or(STEPS);
        require(steps > 0, "steps", steps, "1 or more")?;
        require(steps <= 1_000_000, "steps", steps, "at most 1000000")?;
        let has_recipe = self.modes.iter().chain(&self.pipeline.amp).any(|amp| amp.recipe.is_some());
        require(!has_recipe || self.like == Like::Halfpass, "like", self.like, "halfpass for a recipe")?;
        let check = |it: f64| require(it.is_finite() && it > 0.0, "tolerance", it, "a finite number above 0");
        self.tolerance.map_or(Ok(()), check)
    }
}

/// Also returns the number of batches.
fn open<'s>(
    subject: Subject,
    session: &'s mut Session,
    data: Data,
    options: AuditOptions,
    observer: &mut Observer,
) -> Result<(Auditor<'s>, u64)> {
    let AuditOptions { steps, tolerance, weights, resume, .. } = options;
    observer.note_fallback(session.fell_back)?;
    observer.note_device(session)?;
    if let Some(weights) = weights {
        observer
            .note(session.load(&weights).map_err(|error| error.context(setting("weights")))?.to_string())?;
    }
    let first_scale = resume.as_ref().and_then(Checkpoint::loss_scale);
    resume.map(|checkpoint| checkpoint.restore(session, !subject.has_optimizer)).transpose()?;

    let (inputs, is_synthetic) = (session.inputs.clone(), data.is_synthetic());
    let judged: Vec<String> =
        subject.model.results.iter().map(|&it| subject.model.values[it].name.clone()).collect();
    let feed = data.open(session, &inputs, 1, None, |session, types| {
        session.compile_block(&subject.reference.main, &types, &judged).map(|plan| session.unload_block(plan))
    })?;
    feed.notes().try_for_each(|note| observer.note(note))?;
    let batches = feed.into_batches(steps.unwrap_or(STEPS), session)?;
    let full = batches.count_full() as u64;
    let steps = if matches!(batches, Batches::List(_)) { full } else { steps.unwrap_or(full.min(STEPS)) };
    if steps >= full && batches.count() as u64 > full {
        let size = setting("batch_size");
        observer.note(format!(
            "the last batch is not full, and is not audited; another {size} takes its rows in"
        ))?;
    }
    let mut auditor = Auditor::new(subject, session, batches, steps, tolerance)?;
    (auditor.first_scale, auditor.is_synthetic) = (first_scale, is_synthetic);
    Ok((auditor, steps))
}
