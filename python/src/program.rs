//! Programs: reading, rewriting and writing.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use halfpass::{
    AmpReport, Data, Flags, LoadOptions, Pipeline, Policy, ProgramFile, Result, SessionOptions, Target, Var,
    verify,
};
use pyo3::prelude::*;

use crate::failure::{as_keyword, of_flags, refusal, work};
use crate::session::GivenData;
use crate::tensors::{Given, Returned, give, take};

/// The patterns for fp32, half and narrow.
pub type Patterns = (Vec<String>, Vec<String>, Vec<String>);

#[pyclass(frozen)]
pub struct Program {
    pub file: Arc<ProgramFile>,
    /// Why it cannot be written as a program: the sizes of its axes are made up.
    unsized_because: Option<halfpass::Error>,
    /// What it was rewritten from, and how. A file for another runtime needs another rewrite.
    rewrite: Option<(Arc<ProgramFile>, Pipeline, Target)>,
}

#[pyclass(frozen, get_all)]
pub struct Report {
    text: String,
    explanation: String,
    json: String,
    warning: Option<String>,
}

impl From<&AmpReport> for Report {
    fn from(report: &AmpReport) -> Self {
        Self {
            text: report.to_string(),
            explanation: report.decisions.iter().map(|decision| format!("{decision}\n")).collect(),
            json: serde_json::to_string(report).unwrap_or_default(),
            warning: report.idle_recipe(as_keyword),
        }
    }
}

impl From<ProgramFile> for Program {
    fn from(file: ProgramFile) -> Self {
        Self { file: Arc::new(file), unsized_because: None, rewrite: None }
    }
}

pub fn policy_of((fp32, half, narrow): Patterns) -> Policy {
    let mut policy = Policy::default();
    (policy.fp32, policy.half, policy.narrow) = (fp32, half, narrow);
    policy
}

#[pyfunction]
pub fn policy_json(patterns: Patterns) -> String {
    policy_of(patterns).to_json()
}

#[pymethods]
impl Program {
    /// `title` stands for the path in reports. Also returns the verifier's warnings.
    #[staticmethod]
    fn load(
        py: Python,
        path: PathBuf,
        startup: Option<PathBuf>,
        dims: Vec<(String, usize)>,
        inputs: Vec<String>,
        title: PathBuf,
    ) -> PyResult<(Self, Vec<String>)> {
        work(py, || {
            let mut options = LoadOptions::default();
            (options.startup, options.dims, options.inputs) = (startup, dims, inputs);
            let (mut file, unsized_because) = match ProgramFile::load(&path, &options) {
                Err(error) if error.settings().any(|name| name == "dim") => {
                    options.guess_dims = true;
                    (ProgramFile::load(&path, &options)?, Some(error))
                }
                loaded => (loaded?, None),
            };
            let warnings = verify(&file.program).map_err(|error| error.context(title.display()))?;
            file.path = Some(title);
            Ok((Self { unsized_because, ..file.into() }, warnings.iter().map(ToString::to_string).collect()))
        })
    }

    /// `calibration` is data, and perhaps its batch size.
    fn rewrite(
        &self,
        py: Python,
        flags: Vec<String>,
        policy: Option<Patterns>,
        calibration: Option<(GivenData, Option<usize>)>,
    ) -> PyResult<(Self, Report)> {
        let take = |(data, size): (GivenData, Option<usize>)| {
            data.take().map(|data| size.into_iter().fold(data, Data::batch_size))
        };
        let data = calibration.map(take).transpose()?;
        work(py, || {
            let mut pipeline = Flags::new(flags).pipeline(&self.file.program).map_err(of_flags)?;
            pipeline.amp.iter_mut().zip(policy).for_each(|(amp, policy)| amp.policy = policy_of(policy));
            if let Some((amp, data)) = pipeline.amp.as_mut().zip(data) {
                amp.calibrate(&self.file.program, data, SessionOptions::default())?;
            }
            let mut aimed = pipeline.clone();
            aimed.source_target.get_or_insert(self.file.target);
            let (program, report) = aimed.apply(self.file.program.clone())?;
            let mut report = report.ok_or_else(|| refusal("the pipeline has no rewrite"))?;
            // The graph has its own count of casts and bytes, which is that of the file.
            if let (Some(mut model), Some(amp), Target::Onnx) =
                (self.file.onnx.clone(), &pipeline.amp, report.target)
            {
                report = model.rewrite_from(self.file.program.clone(), amp)?;
            }
            let mut file = ProgramFile::clone(&self.file);
            file.program = program;
            let rewrite = Some((self.file.clone(), pipeline, report.target));
            Ok((
                Self { file: Arc::new(file), unsized_because: self.unsized_because.clone(), rewrite },
                (&report).into(),
            ))
        })
    }

    fn with_weights(&self, py: Python, weights: Given) -> PyResult<Self> {
        let weights = take(weights)?;
        work(py, || {
            let source = self.rewrite.as_ref().map_or(&self.file, |(source, ..)| source);
            let mut source = ProgramFile::clone(source);
            source.onnx.iter_mut().try_for_each(|model| model.set_weights(&weights))?;
            source.program.weights.extend(weights);
            verify(&source.program)?;
            let (mut file, source) = (source.clone(), Arc::new(source));
            let rewrite = self.rewrite.clone().map(|(_, pipeline, target)| (source, pipeline, target));
            if let Some((source, pipeline, target)) = &rewrite {
                file.program = rewritten_for(source, pipeline, *target)?;
            }
            Ok(Self { file: Arc::new(file), unsized_because: self.unsized_because.clone(), rewrite })
        })
    }

    fn save(&self, py: Python, path: PathBuf, startup: Option<PathBuf>, pir: Option<bool>) -> PyResult<()> {
        work(py, || {
            let named = Target::of_output(&path)?;
            if pir.is_some() && named != Target::Halfpass {
                return Err(refusal("`format` is only for a .json; leave it out"));
            }
            if named == Target::Onnx && startup.is_none() {
                return self.save_onnx(&path);
            }
            self.unsized_because.clone().map_or(Ok(()), Err)?;
            let is_pir = named == Target::Halfpass && pir.unwrap_or(self.file.is_pir);
            let wanted = if is_pir { Target::Paddle } else { named };
            let other = self
                .rewrite
                .as_ref()
                .filter(|(_, it, target)| it.source_target.is_none() && *target != wanted);
            let other =
                other.map(|(source, pipeline, _)| rewritten_for(source, pipeline, wanted)).transpose()?;
            let program = other.as_ref().unwrap_or(&self.file.program);
            match startup {
                _ if is_pir => program.save_pir(&path, startup.as_deref()),
                Some(startup) => program.save_with_startup(&path, startup),
                None => program.save(&path),
            }
        })
    }

    fn listing(&self, py: Python) -> PyResult<String> {
        work(py, || Ok(self.file.program.to_string()))
    }

    fn weights<'py>(&self, py: Python<'py>) -> Returned<'py> {
        give(py, self.file.program.weights.clone())
    }

    /// The name, kind, dtype and shape of each input and persistable.
    fn variables(&self) -> Vec<(String, &'static str, &'static str, Vec<i64>)> {
        let describe = |var: &Var| {
            let ty = var.ty.as_ref().filter(|_| var.kind != halfpass::VarKind::Temp)?;
            Some((var.name.clone(), var.kind.name(), ty.dtype.name(), ty.shape.clone()))
        };
        self.file.program.main.vars().filter_map(describe).collect()
    }

    #[getter]
    fn loss(&self) -> Option<String> {
        self.file.program.loss.clone()
    }

    #[getter]
    fn outputs(&self) -> Vec<String> {
        self.file.program.outputs.clone()
    }

    #[getter]
    fn is_data_parallel(&self) -> bool {
        self.file.program.is_data_parallel()
    }

    /// If the sizes of its axes are made up, what it takes to give real ones.
    #[getter]
    fn missing_sizes(&self) -> Option<String> {
        self.unsized_because.as_ref().map(|error| error.spelled(as_keyword))
    }

    #[getter]
    fn trains(&self) -> bool {
        self.file.program.trains()
    }
}

impl Program {
    /// Edits the model's own graph, where other files are written from its translation.
    fn save_onnx(&self, path: &Path) -> Result<()> {
        let Some(mut model) = self.file.onnx.clone() else { return self.file.program.save(path) };
        if let Some((source, pipeline, _)) = &self.rewrite {
            let mut rest = pipeline.clone();
            let (amp, target) = (rest.amp.take().unwrap_or_default(), rest.source_target.take());
            if rest != Pipeline::default() || target.is_some_and(|target| target != Target::Onnx) {
                let fix = "give `rewrite` no loss, optimizer or other target, or write a .json";
                return Err(refusal(format!("an ONNX file holds only the forward pass; {fix}"))
                    .context(path.display()));
            }
            model.rewrite_from(source.program.clone(), &amp)?;
        }
        model.save(path)
    }
}

fn rewritten_for(source: &ProgramFile, pipeline: &Pipeline, target: Target) -> Result<halfpass::Program> {
    let mut pipeline = pipeline.clone();
    pipeline.amp.iter_mut().for_each(|amp| amp.target = target);
    Ok(pipeline.apply(source.program.clone())?.0)
}
