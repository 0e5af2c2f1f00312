//! Where batches come from: files, tensors in memory, random numbers or the caller's iterator.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::data::{Batch, Dataset, FeedTypes, Input};
use super::supply::Supply;
use super::synthetic::synthetic_types;
use super::{Session, World};
use crate::error::{Error, Result};
use crate::formats::Tensors;
use crate::ir::Tensor;
use crate::setting::{setting, setting_at};

/// What a run or an audit reads. `default()` is no data, which suits a program that has no inputs.
///
/// ```
/// use halfpass::Data;
///
/// let data = Data::files(["train.csv"]).label_column("digit").batch_size(64).shuffle(true);
/// ```
#[derive(Default)]
pub struct Data<'a> {
    pub(super) source: Source<'a>,
    pub(super) batch_size: Option<usize>,
    shuffle: bool,
    pub(super) label_column: Option<String>,
    pub(super) supply: Option<Supply>,
}

#[derive(Default)]
pub(super) enum Source<'a> {
    #[default]
    Nothing,
    Files(Vec<String>),
    Tensors(Tensors),
    Synthetic,
    Batches(Stream<'a>),
}

pub(super) type Stream<'a> = Box<dyn Iterator<Item = Result<Tensors>> + Send + 'a>;

impl<'a> Data<'a> {
    /// Safetensors, `.npz` or CSV files with a tensor for each data variable, or `NAME=FILE.npy` for one of them.
    pub fn files(files: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        Self::of(Source::Files(files.into_iter().map(|file| file.as_ref().display().to_string()).collect()))
    }

    /// A tensor for each data variable, with a row for each sample.
    pub fn tensors(tensors: BTreeMap<String, Tensor>) -> Self {
        Self::of(Source::Tensors(tensors))
    }

    /// One batch of random data with its ids and labels in range, which every step reads again.
    pub fn synthetic() -> Self {
        Self::of(Source::Synthetic)
    }

    /// The caller's own batches, taken as they come. The first is for the next step, also after a resume, and
    /// each of several ranks gives its own slice.
    pub fn batches<I>(batches: I) -> Self
    where
        I: IntoIterator<Item = Result<BTreeMap<String, Tensor>>>,
        I::IntoIter: Send + 'a,
    {
        Self::of(Source::Batches(Box::new(batches.into_iter())))
    }

    /// The rows in a batch, of all ranks together. By default it is what the program fixes, else 32.
    #[must_use]
    pub fn batch_size(self, rows: usize) -> Self {
        Self { batch_size: Some(rows), ..self }
    }

    /// Whether training takes the rows in a new random order each epoch.
    #[must_use]
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// The column of a CSV file that holds the label: its name, or its position from 0 (negative from the end).
    #[must_use]
    pub fn label_column(self, column: impl Into<String>) -> Self {
        Self { label_column: Some(column.into()), ..self }
    }

    fn of(source: Source<'a>) -> Self {
        Self { source, ..Self::default() }
    }

    pub(crate) fn is_given(&self) -> bool {
        !matches!(self.source, Source::Nothing)
    }

    pub(crate) fn is_synthetic(&self) -> bool {
        matches!(self.source, Source::Synthetic)
    }

    pub(crate) fn is_iterator(&self) -> bool {
        matches!(self.source, Source::Batches(_))
    }

    pub(crate) fn is_shuffled(&self) -> bool {
        self.shuffle
    }

    /// The same data in the batches that one of `ranks` takes.
    pub(crate) fn sliced(self, ranks: usize) -> Self {
        Self { batch_size: self.batch_size.map(|size| size.div_ceil(ranks)), ..self }
    }

    /// Fits the data to `inputs`, in batches that are cut into a slice for each of `ranks`.
    ///
    /// `plan` gets the types of a synthetic slice before that is made, so that it can refuse one that is too large.
    /// A table's columns are matched by name to those of `like`.
    pub(crate) fn open(
        self,
        session: &mut Session,
        inputs: &[Input],
        ranks: usize,
        like: Option<&Feed>,
        plan: impl FnOnce(&mut Session, FeedTypes) -> Result<()>,
    ) -> Result<Feed<'a>> {
        let Self { source, batch_size, shuffle, label_column, supply } = self;
        match (&source, inputs.first()) {
            (Source::Nothing, Some(Input { name, .. })) => {
                let [data, synthetic] = [setting_at("data", "FILE"), setting("synthetic")];
                return Err(Error::setting(format!(
                    "the program reads `{name}`; give {data} or {synthetic}"
                )));
            }
            (Source::Batches(_), _) if shuffle || batch_size.is_some() => {
                let name = setting(if shuffle { "shuffle" } else { "batch_size" });
                return Err(Error::setting(format!("{name} does nothing to an iterator's own batches")));
            }
            (Source::Synthetic, _) => plan(session, synthetic_types(inputs, batch_size, ranks))?,
            _ => {}
        }
        let (program, seed) = (&session.program, session.options.seed);
        let like = like.and_then(Feed::dataset);
        let cut = |make: &dyn Fn(Option<usize>) -> Result<Dataset>| {
            Dataset::for_ranks(ranks, inputs, batch_size, make)
        };
        let data = match source {
            Source::Batches(batches) => {
                return Ok(Feed::Stream { batches, inputs: inputs.to_vec(), supply, taken: 0 });
            }
            _ if let Some(Supply { data, stand_ins, .. }) = supply => data.with_stand_ins(stand_ins, inputs),
            Source::Files(files) => {
                cut(&|size| Dataset::read(&files, label_column.as_deref(), program, inputs, size, like))
            }
            Source::Tensors(tensors) => cut(&|size| Dataset::new("the data", &tensors, inputs, size)),
            Source::Synthetic | Source::Nothing => cut(&|size| Dataset::synthetic(inputs, size, seed)),
        }?;
        if shuffle {
            data.check_shuffle()?;
        }
        Ok(Feed::Rows { data, shuffle, shuffled: None })
    }
}

impl fmt::Debug for Data<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Data")
            .field("batch_size", &self.batch_size)
            .field("shuffle", &self.shuffle)
            .finish_non_exhaustive()
    }
}

/// Data that has been fitted to a program.
pub(crate) enum Feed<'a> {
    /// `shuffled` is the epoch whose order is at hand, and that order.
    Rows {
        data: Dataset,
        shuffle: bool,
        shuffled: Option<(u64, Vec<usize>)>,
    },
    Stream {
        batches: Stream<'a>,
        inputs: Vec<Input>,
        supply: Option<Supply>,
        taken: u64,
    },
}

/// With the seed and the step, this decides which rows come next. An iterator has the default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DataOrder {
    pub rows: usize,
    pub batch_size: usize,
    shuffle: bool,
}

/// Batches that can be read again and again.
pub(crate) enum Batches {
    Rows(Dataset),
    List(Vec<Batch>),
}

impl Feed<'_> {
    pub fn dataset(&self) -> Option<&Dataset> {
        if let Self::Rows { data, .. } = self { Some(data) } else { None }
    }

    /// What the reader passed over, or had doubts about.
    pub fn notes(&self) -> &[String] {
        self.dataset().map_or(&[], |data| &data.notes)
    }

    pub fn order(&self) -> DataOrder {
        let Self::Rows { data, shuffle, .. } = self else { return DataOrder::default() };
        DataOrder { rows: data.rows, batch_size: data.batch_size, shuffle: *shuffle }
    }

    /// The full batches in an epoch of training. There must be one.
    pub fn steps_per_epoch(&self) -> Result<Option<u64>> {
        let Some(Dataset { source, rows, batch_size, .. }) = self.dataset() else { return Ok(None) };
        if rows < batch_size {
            return Err(Error::data(format!(
                "{source}: its {rows} rows do not fill one batch of {batch_size}; lower {}",
                setting("batch_size")
            )));
        }
        Ok(Some((rows / batch_size) as u64))
    }

    /// This rank's slice of the batch that a step trains on; `None` once an iterator has ended on any rank.
    pub fn for_training(&mut self, step: u64, seed: u64, world: World) -> Result<Option<Batch>> {
        let Self::Rows { data, shuffle, shuffled } = self else {
            return self.for_evaluation(step, world);
        };
        let per_epoch = (data.rows / data.batch_size) as u64;
        let (epoch, start) = (step / per_epoch, (step % per_epoch) as usize * data.batch_size);
        let span = start..start + data.batch_size;
        let rows = if *shuffle {
            shuffled.take_if(|(known, _)| *known != epoch);
            shuffled.get_or_insert_with(|| (epoch, data.shuffled_rows(seed, epoch))).1[span].to_vec()
        } else {
            span.collect()
        };
        world.agree(data.batch(world.slice(&rows).to_vec())).map(Some)
    }

    /// The batches in their order, a last partial one included. Rows start again, and an iterator ends on all ranks at once.
    pub fn for_evaluation(&mut self, step: u64, world: World) -> Result<Option<Batch>> {
        let batch = world.agree(self.next_in_order(step))?;
        Ok(if world.any(batch.is_none())? { None } else { batch })
    }

    fn next_in_order(&mut self, step: u64) -> Result<Option<Batch>> {
        match self {
            Self::Rows { data, .. } => nth_batch(data, (step % data.batch_count() as u64) as usize).map(Some),
            Self::Stream { batches, inputs, supply, taken } => {
                let source = format!("batch {taken} of the iterator");
                *taken += 1;
                let batch = |tensors: Result<Tensors>| match supply {
                    Some(supply) => supply.batch(&source, &tensors?, inputs),
                    None => Dataset::single_batch(&source, &tensors?, inputs),
                };
                batches.next().map(batch).transpose()
            }
        }
    }

    /// Takes at most `most` batches from an iterator.
    pub fn into_batches(mut self, most: u64) -> Result<Batches> {
        if let Self::Rows { data, .. } = self {
            return Ok(Batches::Rows(data));
        }
        let list: Vec<Batch> =
            (0..most).map_while(|step| self.next_in_order(step).transpose()).collect::<Result<_>>()?;
        if list.is_empty() { Err(Error::data("the iterator gave no batch")) } else { Ok(Batches::List(list)) }
    }
}

impl Batches {
    /// The number of batches that hold each row once; the last may be smaller.
    pub fn count(&self) -> usize {
        match self {
            Self::Rows(data) => data.batch_count(),
            Self::List(list) => list.len(),
        }
    }

    /// The positions of the batches that this rank evaluates: its turn of shared rows, or all of its own iterator.
    pub fn share(&self, world: World) -> impl Iterator<Item = usize> + use<> {
        let (first, stride) = if matches!(self, Self::Rows(_)) { (world.rank, world.size) } else { (0, 1) };
        (first..self.count()).step_by(stride)
    }

    /// The number of those that are not smaller, or 1.
    pub fn count_full(&self) -> usize {
        match self {
            Self::Rows(data) => (data.rows / data.batch_size).max(1),
            Self::List(list) => list.len(),
        }
    }

    pub fn get(&self, index: usize) -> Result<Batch> {
        match self {
            Self::Rows(data) => nth_batch(data, index),
            Self::List(list) => Ok(list[index].clone()),
        }
    }
}

fn nth_batch(data: &Dataset, index: usize) -> Result<Batch> {
    let start = index * data.batch_size;
    data.batch((start..data.rows.min(start.saturating_add(data.batch_size))).collect())
}

impl fmt::Display for DataOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let order = if self.shuffle { "shuffled" } else { "unshuffled" };
        write!(f, "{} {order} rows in batches of {}", self.rows, self.batch_size)
    }
}
