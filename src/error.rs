//! The one error type of the library, and the faults that the verifier finds.

use std::fmt;
use std::path::Path;

/// The result of anything in halfpass that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, worded for the person who has to fix it.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}{}", list_faults(.faults))]
pub struct Error {
    kind: ErrorKind,
    message: String,
    faults: Vec<Fault>,
    /// Every rank of a data-parallel run has met it at the same point, so they can still talk to each other.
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
        Self { kind, message: message.into(), faults: Vec::new(), is_on_all_ranks: false }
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

    pub(crate) fn device(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Device, message)
    }

    pub(crate) fn with_faults(message: impl Into<String>, faults: Vec<Fault>) -> Self {
        Self { faults, ..Self::program(message) }
    }

    pub(crate) fn on_all_ranks(self) -> Self {
        Self { is_on_all_ranks: true, ..self }
    }

    /// Says where the error happened, such as in which file or pass.
    pub(crate) fn context(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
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
        write!(f, "{}: {}", self.place, self.message)?;
        if !self.source.is_empty() {
            write!(f, "\n    | {}", self.source)?;
        }
        Ok(())
    }
}

fn list_faults(faults: &[Fault]) -> String {
    faults.iter().map(|fault| format!("\n  {fault}")).collect()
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
