//! The audit.

use std::path::PathBuf;

use halfpass::{AuditOptions, Data, Flags, ProgramFile, Result};
use pyo3::prelude::*;

use crate::failure::{Listener, as_keyword, of_flags, work};
use crate::program::{Patterns, Program, policy_of};
use crate::session::GivenData;
use crate::tensors::{Given, Tensors, take};

/// The flags, the policy, whether to search for a cure, and weights.
#[derive(FromPyObject)]
pub struct Settings<'py>(Vec<String>, Option<Patterns>, bool, Option<Given<'py>>);

struct Taken(Vec<String>, Option<Patterns>, bool, Option<Tensors>);

impl Settings<'_> {
    fn take(self) -> PyResult<Taken> {
        Ok(Taken(self.0, self.1, self.2, self.3.map(take).transpose()?))
    }
}

impl Taken {
    fn options(self, program: &Program) -> Result<AuditOptions> {
        let Self(flags, policy, cure, weights) = self;
        let mut options = Flags::new(flags).audit(&program.file.program).map_err(of_flags)?;
        if let Some(policy) = policy.map(policy_of) {
            options.modes.iter_mut().for_each(|amp| amp.policy = policy.clone());
        }
        options.weights = weights.or(options.weights);
        (options.cure, options.session.spelling) = (cure, as_keyword);
        Ok(options)
    }
}

#[pyfunction]
pub fn audit(
    py: Python,
    program: &Program,
    data: GivenData,
    batch_size: Option<usize>,
    settings: Settings,
    tell: Py<PyAny>,
) -> PyResult<AuditReport> {
    let (data, settings) = (batch_size.into_iter().fold(data.take()?, Data::batch_size), settings.take()?);
    Listener::during(py, tell, |listener| {
        let (file, options) = (ProgramFile::clone(&program.file), settings.options(program)?);
        halfpass::audit(file, data, options, |event| listener.hear(event)).map(AuditReport)
    })
}

#[pyfunction]
pub fn audit_each(
    py: Python,
    programs: Vec<(Py<Program>, Vec<Given>)>,
    settings: Settings,
    tell: Py<PyAny>,
) -> PyResult<AuditReport> {
    let (mut parts, settings) = (Vec::new(), settings.take()?);
    let first = programs.first().map(|(program, _)| program.clone_ref(py));
    for (program, batches) in programs {
        parts.push((
            ProgramFile::clone(&program.get().file),
            batches.into_iter().map(take).collect::<PyResult<_>>()?,
        ));
    }
    Listener::during(py, tell, |listener| {
        let options =
            first.as_ref().map(|first| settings.options(first.get())).transpose()?.unwrap_or_default();
        halfpass::audit_each(parts, options, |event| listener.hear(event)).map(AuditReport)
    })
}

#[pyclass(frozen)]
pub struct AuditReport(halfpass::AuditReport);

/// The mode, whether it passed, its error, that of the gradient, the finding, the notes, the narrow FLOPs and the bytes.
type Mode = (String, bool, f64, Option<f64>, Option<String>, Vec<String>, Option<f64>, Option<usize>);

#[pymethods]
impl AuditReport {
    /// Whether it passed, the error, and the share that was not measured.
    fn verdict(&self) -> (bool, f64, f64) {
        (self.0.passed, self.0.error, self.0.unmeasured)
    }

    /// The cause, the op, its module and its source.
    fn finding(&self) -> (Option<&str>, Option<&str>, Option<&str>, Option<&str>) {
        let it = &self.0;
        (it.cause, it.first_bad_op.as_deref(), it.module.as_deref(), it.source.as_deref())
    }

    fn policy(&self) -> Option<Patterns> {
        self.0.policy.clone().map(|policy| (policy.fp32, policy.half, policy.narrow))
    }

    fn modes(&self) -> Vec<Mode> {
        let modes = self.0.modes.iter().cloned();
        modes
            .map(|it| {
                (
                    it.mode,
                    it.passed,
                    it.error,
                    it.gradient_error,
                    it.finding,
                    it.notes,
                    it.narrow_flops,
                    it.planned_bytes,
                )
            })
            .collect()
    }

    fn text(&self, py: Python) -> PyResult<String> {
        work(py, || Ok(self.0.to_string()))
    }

    fn html(&self, py: Python) -> PyResult<String> {
        work(py, || Ok(self.0.to_html()))
    }

    fn json(&self, py: Python) -> PyResult<String> {
        work(py, || Ok(serde_json::to_string(&self.0).unwrap_or_default()))
    }

    fn save_html(&self, py: Python, path: PathBuf) -> PyResult<()> {
        work(py, || self.0.save_html(path))
    }
}
