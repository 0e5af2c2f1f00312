//! What `halfpass.torch` builds its programs from.

use halfpass::{Flags, ProgramFile};
use pyo3::prelude::*;

use crate::failure::{of_flags, work};
use crate::program::{Patterns, Program, Report, policy_of};
use crate::tensors::{Given, take};

#[pyfunction]
pub fn torch_operators() -> Vec<&'static str> {
    halfpass::Template::torch_operators()
}

/// The passes for a model that brings its own optimizer.
#[pyclass(frozen)]
pub struct Pipeline(halfpass::Pipeline);

#[pymethods]
impl Pipeline {
    #[new]
    fn new(py: Python, mut flags: Vec<String>, policy: Option<Patterns>) -> PyResult<Self> {
        // The flags about gradients are refused unless there is an optimizer.
        flags.push("--optimizer=sgd".to_owned());
        work(py, || {
            let mut pipeline = Flags::new(flags).pipeline(&halfpass::Program::default()).map_err(of_flags)?;
            pipeline.minimize = None;
            pipeline.amp.iter_mut().zip(policy).for_each(|(amp, policy)| amp.policy = policy_of(policy));
            Ok(Self(pipeline))
        })
    }

    /// Without what is about gradients, unless it `trains`, and without the rewrite, unless it `rewrites`.
    fn only(&self, trains: bool, rewrites: bool) -> Self {
        let mut pipeline = if trains { self.0.clone() } else { halfpass::Pipeline::default() };
        pipeline.amp = self.0.amp.clone().filter(|_| rewrites);
        pipeline.amp.iter_mut().filter(|_| !trains).for_each(|amp| amp.loss_scale = None);
        Self(pipeline)
    }
}

#[pyclass(frozen)]
pub struct Template {
    /// Before the pipeline.
    plain: halfpass::Template,
    pipeline: halfpass::Pipeline,
    pub whole: halfpass::Template,
}

#[pymethods]
impl Template {
    #[new]
    fn new(
        py: Python,
        graph: &str,
        groups: &str,
        constants: Given,
        pipeline: Option<&Pipeline>,
    ) -> PyResult<Self> {
        let (constants, pipeline) = (take(constants)?, pipeline.map(|it| it.0.clone()).unwrap_or_default());
        let plain = work(py, || halfpass::Template::from_torch(graph, groups, constants))?;
        Ok(Self { whole: plain.then(&pipeline), plain, pipeline })
    }

    /// `title` names it in reports.
    fn program(
        &self,
        py: Python,
        batch: Given,
        weights: Given,
        title: &str,
    ) -> PyResult<(Program, Option<Report>)> {
        let (batch, weights) = (take(batch)?, take(weights)?);
        work(py, move || {
            let program = self.plain.program(&batch, &weights)?;
            let (program, report) = self.pipeline.apply(program)?;
            let mut file = ProgramFile::from(program);
            file.path = Some(title.into());
            Ok((file.into(), report.as_ref().map(Report::from)))
        })
    }
}
