//! Sessions and checkpoints.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::thread::ThreadId;

use halfpass::{Data, Flags, Result, TrainOptions, Trainer};
use pyo3::prelude::*;

use crate::failure::{Listener, as_keyword, of_flags, refusal, work};
use crate::program::Program;
use crate::template::Template;
use crate::tensors::{Given, Returned, give, take};

#[pyclass(frozen)]
pub struct Checkpoint(halfpass::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn read(py: Python, path: PathBuf) -> PyResult<Self> {
        work(py, || halfpass::Checkpoint::read(path).map(Self))
    }

    #[getter]
    fn step(&self) -> u64 {
        self.0.step()
    }

    #[getter]
    fn seed(&self) -> u64 {
        self.0.seed()
    }
}

#[pyclass(frozen)]
pub struct Session {
    /// `None` only while it is dropped.
    trainer: Option<Mutex<Trainer>>,
    /// The thread that has the lock. A signal handler on that thread must not wait for it.
    user: Mutex<Option<ThreadId>>,
    /// A forked process has the session's memory, and none of its threads.
    process: u32,
}

/// The step's number, loss, scale, whether it was skipped and whether it updated, the gradients at fault, the rate,
/// the gradients' norm, and what was fetched.
type Step<'py> =
    (u64, Option<f64>, Option<f64>, bool, bool, Vec<String>, Option<f64>, Option<f64>, Returned<'py>);

impl Session {
    fn with<T>(&self, job: impl FnOnce(&mut Trainer) -> Result<T>) -> Result<T> {
        let trainer = self.trainer.as_ref().filter(|_| self.process == std::process::id());
        let trainer =
            trainer.ok_or_else(|| refusal("the session was made before a fork; make one in this process"))?;
        let (user, own) =
            (|| self.user.lock().unwrap_or_else(PoisonError::into_inner), std::thread::current().id());
        if *user() == Some(own) && !trainer.is_poisoned() {
            return Err(refusal(
                "the session is in the middle of another call; use it once that has returned",
            ));
        }
        let mut trainer = trainer
            .lock()
            .map_err(|_| refusal("the session has met a bug, and cannot go on; make another"))?;
        *user() = Some(own);
        let outcome = job(&mut trainer);
        *user() = None;
        outcome
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.trainer.take());
        }
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(
        py: Python,
        program: &Program,
        flags: Vec<String>,
        fetch: Vec<String>,
        resume: Option<&Checkpoint>,
    ) -> PyResult<Self> {
        work(py, || {
            let mut options = Flags::new(flags).session(resume.map(|it| &it.0)).map_err(of_flags)?;
            (options.fetch, options.spelling) = (fetch, as_keyword);
            let session = halfpass::Session::new(&program.file.program, options)?;
            let mut trainer = Trainer::new(session, TrainOptions::default());
            resume.map(|checkpoint| trainer.resume(checkpoint.0.clone())).transpose()?;
            Ok(Self {
                trainer: Some(Mutex::new(trainer)),
                user: Mutex::default(),
                process: std::process::id(),
            })
        })
    }

    fn step<'py>(
        &self,
        py: Python<'py>,
        template: Option<&Template>,
        batch: Given,
        tell: Py<PyAny>,
    ) -> PyResult<Step<'py>> {
        let batch = take(batch)?;
        let it = Listener::during(py, tell, |listener| {
            self.with(|trainer| {
                trainer.step(template.map(|it| &it.whole), &batch, |event| listener.hear(event))
            })
        })?;
        let fetched = give(py, it.fetched);
        Ok((
            it.step,
            it.loss,
            it.loss_scale,
            it.skipped,
            it.updated,
            it.non_finite,
            it.lr,
            it.grad_norm,
            fetched,
        ))
    }

    fn shares_state(&self, py: Python, template: &Template, batch: Given) -> PyResult<bool> {
        let batch = take(batch)?;
        work(py, || self.with(|trainer| trainer.session.shares_state(&template.whole, &batch)))
    }

    fn take_over(&self, py: Python, earlier: &Self) -> PyResult<()> {
        work(py, || self.with(|ours| earlier.with(|theirs| ours.session.take_over(&mut theirs.session))))
    }

    /// Returns the loss, the accuracy and the number of rows.
    fn evaluate(
        &self,
        py: Python,
        data: GivenData,
        batch_size: Option<usize>,
        tell: Py<PyAny>,
    ) -> PyResult<(Option<f64>, Option<f64>, usize)> {
        let data = batch_size.into_iter().fold(data.take()?, Data::batch_size);
        let evaluate =
            |listener: &Listener| self.with(|it| it.session.evaluate_on(data, |event| listener.hear(event)));
        Listener::during(py, tell, evaluate).map(|it| (it.loss, it.accuracy, it.rows))
    }

    fn predict<'py>(&self, py: Python<'py>, batch: Given, names: Vec<String>) -> PyResult<Returned<'py>> {
        let (batch, wanted) = (take(batch)?, Vec::from_iter(names.iter().map(String::as_str)));
        let values = work(py, || self.with(|trainer| trainer.session.predict(&batch, &wanted)))?;
        Ok(give(py, names.into_iter().zip(values)))
    }

    /// Returns the parameters that were not among them.
    fn load(&self, py: Python, weights: Given) -> PyResult<Vec<String>> {
        let weights = take(weights)?;
        work(py, || self.with(|trainer| Ok(trainer.session.load(&weights)?.missing)))
    }

    fn get<'py>(&self, py: Python<'py>, name: String) -> PyResult<Returned<'py>> {
        let tensor = work(py, || self.with(|trainer| trainer.session.get(&name)))?;
        Ok(give(py, [(name, tensor)]))
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<Returned<'py>> {
        Ok(give(py, work(py, || self.with(|trainer| trainer.session.state()))?))
    }

    fn export<'py>(&self, py: Python<'py>) -> PyResult<Returned<'py>> {
        Ok(give(py, work(py, || self.with(|trainer| trainer.session.export()))?))
    }

    fn set_lr(&self, py: Python, lr: f64) -> PyResult<()> {
        work(py, || self.with(|trainer| trainer.session.set_lr(lr)))
    }

    fn set_numbers(&self, py: Python, numbers: Vec<(String, f64)>) -> PyResult<()> {
        work(py, || {
            self.with(|it| numbers.iter().try_for_each(|(name, value)| it.session.set_number(name, *value)))
        })
    }

    fn save_checkpoint(&self, py: Python, path: PathBuf) -> PyResult<()> {
        work(py, || match self.with(Trainer::checkpoint)? {
            checkpoint if checkpoint.has_diverged() => {
                let message = "the weights or their loss are not finite, so no checkpoint was written; resume from an earlier one";
                Err(refusal(message).context(path.display()))
            }
            checkpoint => checkpoint.write(path),
        })
    }

    fn steps_done(&self, py: Python) -> PyResult<u64> {
        work(py, || self.with(|trainer| Ok(trainer.session.steps_done())))
    }

    fn take_notes(&self, py: Python) -> PyResult<Vec<String>> {
        work(py, || self.with(|trainer| Ok(trainer.session.take_notes())))
    }

    fn device(&self, py: Python) -> PyResult<&'static str> {
        work(py, || self.with(|trainer| Ok(trainer.session.device())))
    }
}

/// Files, rows or batches; and the column of a table that holds the label.
#[derive(FromPyObject)]
pub struct GivenData<'py>(Option<Vec<PathBuf>>, Option<Given<'py>>, Option<Vec<Given<'py>>>, Option<String>);

impl GivenData<'_> {
    /// With none of them, the data is synthetic.
    pub fn take(self) -> PyResult<Data<'static>> {
        let data = match self {
            Self(Some(ref files), ..) => Data::files(files),
            Self(_, Some(rows), ..) => Data::tensors(take(rows)?),
            Self(_, _, Some(batches), _) => Data::batches(
                batches.into_iter().map(take).collect::<PyResult<Vec<_>>>()?.into_iter().map(Ok),
            ),
            _ => Data::synthetic(),
        };
        Ok(self.3.into_iter().fold(data, Data::label_column))
    }
}
