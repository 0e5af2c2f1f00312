//! What long work tells its caller as it goes.

use super::{Session, StepReport, TrainReport};
use crate::error::Result;
use crate::setting::{Spelling, spell};

/// Something that has happened in a run, an audit or a benchmark.
///
/// An observer is a function that gets these. If it returns an error, the work ends with that error.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A run is about to make its first step.
    #[non_exhaustive]
    Start {
        /// The steps before a resume.
        done: u64,
        /// The step at which the run ends, unless that is up to an iterator.
        total: Option<u64>,
        /// For setting the first rate, say.
        session: &'a mut Session,
    },
    /// A run has made a step.
    #[non_exhaustive]
    Step {
        /// What the step did.
        report: &'a StepReport,
        /// For setting the next rate, say. What changes here goes into this step's checkpoint.
        session: &'a mut Session,
    },
    /// A run is over. This also comes when training fails after a step, so that its counts are known.
    End(&'a TrainReport),
    /// An audit or a benchmark has got this far.
    #[non_exhaustive]
    Progress {
        /// The parts that are done.
        done: u64,
        /// All parts.
        total: u64,
        /// What is being done.
        doing: &'a str,
    },
    /// Something that the user should know.
    Note(&'a str),
    /// Something that is probably a mistake.
    Warning(&'a str),
}

/// The caller's observer, with the way in which its users spell settings.
pub(crate) struct Observer<'a> {
    pub send: &'a mut dyn FnMut(Event<'_>) -> Result<()>,
    pub spelling: Spelling,
}

impl Observer<'_> {
    pub fn note(&mut self, text: impl AsRef<str>) -> Result<()> {
        (self.send)(Event::Note(&spell(text.as_ref(), self.spelling)))
    }

    pub fn warn(&mut self, text: impl AsRef<str>) -> Result<()> {
        (self.send)(Event::Warning(&spell(text.as_ref(), self.spelling)))
    }

    pub fn progress(&mut self, done: u64, total: u64, doing: &str) -> Result<()> {
        (self.send)(Event::Progress { done, total, doing })
    }

    /// Passes on what the session's device has had to say.
    pub fn note_device(&mut self, session: &mut Session) -> Result<()> {
        session.take_notes().iter().try_for_each(|note| self.note(note))
    }

    /// Says so if the automatic choice of a device fell back to the CPU.
    pub fn note_fallback(&mut self, fell_back: bool) -> Result<()> {
        let text = "running on the CPU, since CUDA is not available; `halfpass doctor` says what is missing";
        if fell_back { self.note(text) } else { Ok(()) }
    }
}
