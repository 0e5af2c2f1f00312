//! The one error type of the library, and the faults that the verifier finds.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

use crate::setting::{self, Spelling};
use crate::text::escape_controls;

/// The result of anything in halfpass that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, worded for the person who has to fix it.
#[derive(Debug, Clone)]
pub struct Error {
    kind: ErrorKind,
    /// Has its settings marked, and its names as they are.
    pub(crate) message: String,
    faults: Vec<Fault>,
    source: Option<Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>>,
    /// Every rank of a data-parallel run has met it at the same point, so they can still talk to each other.
    #[cfg(feature = "run")]
    pub(crate) is_on_all_ranks: bool,
}

/// What an [`Error`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file cannot be read, understood or written.
    File,
    /// The program is invalid, or unfit for what was asked of it.
    Program,
    /// An option has a bad value, or contradicts another.
    Setting,
    /// Data or weights do not fit the program.
    Data,
    /// The device is missing, too small, or failed.
    Device,
    /// Training cannot go on.
    Training,
}

impl Error {
    /// Makes an error; custom passes report their failures with it.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            faults: Vec::new(),
            source: None,
            #[cfg(feature = "run")]
            is_on_all_ranks: false,
        }
    }

    /// Keeps the failure behind this one, for [`std::error::Error::source`].
    #[must_use]
    pub fn with_source(self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self { source: Some(Arc::new(AssertUnwindSafe(source.into()))), ..self }
    }

    /// Says where the error happened, such as in which file or pass.
    #[must_use]
    pub fn context(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }

    /// The settings that the message names, such as `batch_size`.
    pub fn settings(&self) -> impl Iterator<Item = &str> {
        setting::named_in(&self.message)
    }

    /// What `Display` gives, with the settings in a front end's own spelling.
    pub fn spelled(&self, spelling: Spelling) -> String {
        // Only a device's errors have lines of their own, such as a compiler's log.
        let lines = self.message.split(|c| c == '\n' && self.kind == ErrorKind::Device);
        let lines = lines.map(|line| setting::spell(line, spelling));
        Vec::from_iter(lines.chain(self.faults.iter().map(|fault| format!("  {fault}")))).join("\n")
    }

    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The verifier's findings, when the program was invalid.
    pub fn faults(&self) -> &[Fault] {
        &self.faults
    }

    pub(crate) fn file(path: &Path, message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::File, format!("{}: {message}", path.display()))
    }

    pub(crate) fn program(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Program, message)
    }

    pub(crate) fn setting(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Setting, message)
    }

    pub(crate) fn data(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    #[cfg(feature = "run")]
    pub(crate) fn device(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Device, message)
    }

    pub(crate) fn with_faults(message: impl Into<String>, faults: Vec<Fault>) -> Self {
        Self { faults, ..Self::program(message) }
    }

    #[cfg(feature = "run")]
    pub(crate) fn on_all_ranks(self) -> Self {
        Self { is_on_all_ranks: true, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spelled(setting::plainly))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_ref()?.0.as_ref())
    }
}

/// One finding of the verifier.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// Where it is, such as `main op 3 (relu)`.
    pub place: String,
    /// The op as the listing shows it; empty when the fault is not in an op.
    pub source: String,
    /// What is wrong, and how to fix it.
    pub message: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", escape_controls(&self.place), escape_controls(&self.message))?;
        if !self.source.is_empty() {
            write!(f, "\n    | {}", escape_controls(&self.source))?;
        }
        Ok(())
    }
}

/// `; did you mean ...?` if one of `known` is close to `name`, else nothing.
pub(crate) fn suggest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let lower = name.to_lowercase();
    let distance = |other: &str| strsim::damerau_levenshtein(&lower, &other.to_lowercase());
    known
        .into_iter()
        .filter(|other| *other != name && other.len().abs_diff(name.len()) <= 3 && other.len() <= 256)
        .map(|other| (distance(other), other))
        .min()
        .filter(|(distance, _)| *distance <= (name.len() / 3).clamp(1, 3))
        .map_or_else(String::new, |(_, other)| format!("; did you mean `{other}`?"))
}
