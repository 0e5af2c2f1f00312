//! Runs the library without the GIL, and turns its errors and panics into `halfpass.Error`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use halfpass::{ErrorKind, Event};
use pyo3::prelude::*;

pyo3::create_exception!(
    halfpass,
    Error,
    pyo3::exceptions::PyException,
    "Anything that halfpass refuses or fails at."
);

pub fn work<T: Send>(py: Python, job: impl FnOnce() -> halfpass::Result<T> + Send) -> PyResult<T> {
    match py.detach(|| catch_unwind(AssertUnwindSafe(job))) {
        Ok(outcome) => outcome.map_err(|error| Error::new_err(error.spelled(as_keyword))),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
            Err(Error::new_err(format!(
                "halfpass has a bug; please report this: {}",
                text.unwrap_or("a panic")
            )))
        }
    }
}

pub fn refusal(message: impl Into<String>) -> halfpass::Error {
    halfpass::Error::new(ErrorKind::Setting, message)
}

/// A setting as a keyword argument.
pub fn as_keyword(name: &str, value: Option<&str>) -> String {
    match (name, value) {
        ("dim", Some(size)) => {
            let (axis, size) = size.rsplit_once('=').unwrap_or(("NAME", size));
            format!("`dim={{{axis:?}: {size}}}`")
        }
        ("cure", None) => "`cure=True`".to_owned(),
        (_, Some(word)) if word.starts_with(|first: char| first.is_ascii_lowercase()) => {
            format!("`{name}={word:?}`")
        }
        (_, Some(value)) => format!("`{name}={value}`"),
        (_, None) => format!("`{name}`"),
    }
}

/// The errors of [`halfpass::Flags`] name flags.
pub fn of_flags(error: halfpass::Error) -> halfpass::Error {
    let respell = |word: &str| match word.split_once("--") {
        Some((before, flag)) if before.chars().all(|it| it.is_ascii_punctuation()) => {
            let end = flag.find(|it: char| !it.is_ascii_alphanumeric() && it != '-').unwrap_or(flag.len());
            let (name, quote) = (flag[..end].replace('-', "_"), if before.is_empty() { "`" } else { "" });
            format!("{before}{quote}{name}{quote}{}", &flag[end..])
        }
        _ => word.to_owned(),
    };
    halfpass::Error::new(
        error.kind(),
        Vec::from_iter(error.spelled(as_keyword).split(' ').map(respell)).join(" "),
    )
}

/// Passes events on to a Python function, which is also where Ctrl-C is noticed.
pub struct Listener {
    tell: Py<PyAny>,
    raised: Mutex<Option<PyErr>>,
}

impl Listener {
    /// As [`work`]. What the function raises ends the job, and is raised again as it is.
    pub fn during<T: Send>(
        py: Python,
        tell: Py<PyAny>,
        job: impl FnOnce(&Self) -> halfpass::Result<T> + Send,
    ) -> PyResult<T> {
        let listener = Self { tell, raised: Mutex::default() };
        let outcome = work(py, || job(&listener));
        listener.raised.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(outcome, Err)
    }

    pub fn hear(&self, event: Event) -> halfpass::Result<()> {
        let told = match event {
            // Python shows no log by default, and these must be seen.
            Event::Note(text) if text.starts_with("CUDA: ") => ("warning", text, 0, 0),
            Event::Note(text) => ("note", text, 0, 0),
            Event::Warning(text) => ("warning", text, 0, 0),
            Event::Progress { done, total, doing, .. } => ("progress", doing, done, total),
            _ => return Ok(()),
        };
        Python::attach(|py| py.check_signals().and_then(|()| self.tell.call1(py, told).map(drop))).map_err(
            |raised| {
                self.raised.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(raised);
                halfpass::Error::new(ErrorKind::Training, "interrupted")
            },
        )
    }
}
