//! Where batches come from: files, tensors in memory, random numbers or the caller's iterator.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::Peekable;
use std::path::Path;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::data::{Batch, Dataset, FeedTypes, Input};
use super::shards::{Order, Shards};
use super::supply::Supply;
use super::synthetic::synthetic_types;
use super::{Session, World};
use crate::error::{Error, Result};
use crate::formats::{self, Header, Tensors};
use crate::ir::{Program, Shapes, Tensor};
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
    prefetch: bool,
    pub(super) label_column: Option<String>,
    pub(super) supply: Option<Supply>,
    /// Those of other files, whose order a table's columns are to take.
    pub(super) headers: Vec<Header>,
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
    ///
    /// Files that have the same variables are read one after another, and may differ in the sizes that the program leaves open.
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

    /// Lets training on a GPU take each of an iterator's batches one step early, and upload it during that step.
    ///
    /// The iterator must then not wait for the results of the step before, and a run that is stopped has taken one
    /// batch more than it has used. Files and tensors are prefetched without this.
    #[must_use]
    pub fn prefetch(self, prefetch: bool) -> Self {
        Self { prefetch, ..self }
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

    pub(crate) fn named_files(&self) -> Option<&[String]> {
        if let Source::Files(files) = &self.source { Some(files) } else { None }
    }

    /// The shapes of the batches of its tensors, or of some of its files. Files that cannot be read, or only once,
    /// tell nothing. The headers of the first tables are kept for the rest.
    pub(crate) fn peek(&mut self, files: &[String], program: &Program, is_alone: bool) -> Shapes {
        let is_pipe = |text: &String| {
            let paths = [text.as_str()].into_iter().chain(text.split_once('=').map(|(_, path)| path));
            !paths.map(Path::new).any(Path::is_file)
        };
        let read = match &self.source {
            Source::Tensors(tensors) => formats::Data::in_memory("", tensors),
            _ if (is_alone && program.sizing.source.is_none()) || files.iter().any(is_pipe) => {
                return Shapes::new();
            }
            _ => formats::read_data(files, self.label_column.as_deref(), program, &[]).unwrap_or_default(),
        };
        if self.headers.is_empty() && !is_alone {
            self.headers.clone_from(&read.headers);
        }
        read.batch_shapes(program, self.batch_size)
    }

    /// At most so many of an iterator's batches.
    pub(crate) fn take_batches(&mut self, most: u64) -> Result<Option<Vec<Tensors>>> {
        let Source::Batches(batches) = &mut self.source else { return Ok(None) };
        batches.take(most as usize).collect::<Result<_>>().map(Some)
    }

    /// This data with the settings of another.
    pub(crate) fn like(self, other: &Data) -> Self {
        Self {
            batch_size: other.batch_size,
            shuffle: other.shuffle,
            label_column: other.label_column.clone(),
            headers: other.headers.clone(),
            ..self
        }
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
        let Self { source, batch_size, shuffle, prefetch, label_column, supply, headers } = self;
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
        let shards = match source {
            Source::Batches(batches) => {
                return Ok(Feed::Stream {
                    batches: batches.peekable(),
                    prefetch,
                    inputs: inputs.to_vec(),
                    supply,
                    taken: 0,
                });
            }
            _ if let Some(Supply { data, stand_ins, .. }) = supply => {
                vec![data.with_stand_ins(stand_ins, inputs)?]
            }
            Source::Files(files) => {
                let mut shards: Vec<Dataset> = Vec::new();
                for files in formats::split_sources(&files, &session.program) {
                    let like = like.and_then(Feed::shards).map(Shards::first).or(shards.first());
                    let headers = like.map_or(&headers, |like| &like.headers);
                    let read =
                        formats::read_data(&files, label_column.as_deref(), &session.program, headers)?;
                    let size = batch_size.or(shards.first().map(|first| first.batch_size));
                    shards.push(session.dataset(&files.join(", "), read, inputs, ranks, size)?);
                }
                shards
            }
            Source::Tensors(tensors) => {
                let held = formats::Data::in_memory("the data", &tensors);
                vec![session.dataset("the data", held, inputs, ranks, batch_size)?]
            }
            Source::Synthetic | Source::Nothing => {
                let make = |size| Dataset::synthetic(inputs, size, session.options.seed);
                vec![Dataset::for_ranks(ranks, inputs, batch_size, make)?]
            }
        };
        if shuffle {
            shards.iter().try_for_each(Dataset::check_shuffle)?;
        }
        Ok(Feed::Rows { data: Shards(shards), shuffle, order: None, ahead: None })
    }
}

impl Session {
    /// Fits rows to `inputs`, as the program for their sizes has those.
    fn dataset(
        &mut self,
        source: &str,
        rows: formats::Data,
        inputs: &[Input],
        ranks: usize,
        batch_size: Option<usize>,
    ) -> Result<Dataset> {
        self.refuse_unfed(rows.arrays.keys()).map_err(|error| error.context(source))?;
        let shapes = rows.batch_shapes(&self.program, batch_size.map(|size| size / ranks));
        let inputs = self.resized(inputs, &shapes).map_err(|error| error.context(source))?;
        Dataset::for_ranks(ranks, &inputs, batch_size, |size| Dataset::of(source, rows, &inputs, size))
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
    Rows {
        data: Shards,
        shuffle: bool,
        /// That of the last epoch that was shuffled.
        order: Option<Order>,
        /// A step and its batch, read early. A fault in it is that step's, and waits for it.
        ahead: Option<(u64, Result<Batch>)>,
    },
    Stream {
        batches: Peekable<Stream<'a>>,
        prefetch: bool,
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
    Rows(Shards),
    List(Vec<Batch>),
}

impl Feed<'_> {
    pub fn shards(&self) -> Option<&Shards> {
        if let Self::Rows { data, .. } = self { Some(data) } else { None }
    }

    /// What the reader passed over, or had doubts about.
    pub fn notes(&self) -> impl Iterator<Item = &String> {
        self.shards().into_iter().flat_map(|shards| &shards.0).flat_map(|data| &data.notes)
    }

    pub fn order(&self) -> DataOrder {
        let Self::Rows { data, shuffle, .. } = self else { return DataOrder::default() };
        DataOrder { rows: data.rows(), batch_size: data.first().batch_size, shuffle: *shuffle }
    }

    /// The full batches in an epoch of training. There must be one.
    pub fn steps_per_epoch(&self) -> Result<Option<u64>> {
        self.shards()
            .map(|data| data.check_each_fills_a_batch().map(|()| data.full_batches() as u64))
            .transpose()
    }

    /// This rank's slice of the batch that a step trains on; `None` once an iterator has ended on any rank.
    pub fn for_training(&mut self, step: u64, session: &mut Session) -> Result<Option<Batch>> {
        let (seed, world) = (session.options.seed, session.world());
        let batch = match self {
            Self::Stream { .. } => return self.for_evaluation(step, session),
            Self::Rows { data, shuffle, order, ahead } => match ahead.take() {
                Some((read_for, batch)) if read_for == step => batch,
                _ => training_batch(data, shuffle.then_some((seed, order)), step, world),
            },
        };
        world.agree(batch).map(Some)
    }

    /// The data that [`Self::for_training`] is going to give for this step, if that is known and sound.
    pub fn read_ahead(&mut self, step: u64, seed: u64, world: World) -> Vec<Bytes> {
        match self {
            Self::Rows { data, shuffle, order, ahead } => {
                let batch = training_batch(data, shuffle.then_some((seed, order)), step, world);
                ahead.insert((step, batch)).1.as_ref().map_or_else(|_| Vec::new(), Batch::shared_feeds)
            }
            Self::Stream { batches, prefetch: true, inputs, .. } => {
                let Some(Ok(tensors)) = batches.peek() else { return Vec::new() };
                // One that has to be converted gets other bytes.
                let as_given =
                    |input: &Input| tensors.get(&input.name).filter(|it| it.dtype() == input.ty.dtype);
                inputs.iter().filter_map(as_given).map(Tensor::shared_bytes).collect()
            }
            Self::Stream { .. } => Vec::new(),
        }
    }

    /// The batches in their order, partial ones included. Rows start again, and an iterator ends on all ranks at once.
    pub fn for_evaluation(&mut self, step: u64, session: &mut Session) -> Result<Option<Batch>> {
        let world = session.world();
        let batch = world.agree(self.next_in_order(step, session))?;
        Ok(if world.any(batch.is_none())? { None } else { batch })
    }

    fn next_in_order(&mut self, step: u64, session: &mut Session) -> Result<Option<Batch>> {
        match self {
            Self::Rows { data, .. } => data.batch((step % data.batch_count() as u64) as usize).map(Some),
            Self::Stream { batches, inputs, supply, taken, .. } => {
                let source = format!("batch {taken} of the iterator");
                *taken += 1;
                let batch = |tensors: Result<Tensors>| match supply {
                    Some(supply) => supply.batch(&source, &tensors?, inputs),
                    None => session.batch_of((&source, &tensors?), None, |session| session.own(inputs)),
                };
                batches.next().map(batch).transpose()
            }
        }
    }

    /// Takes at most `most` batches from an iterator.
    pub fn into_batches(mut self, most: u64, session: &mut Session) -> Result<Batches> {
        if let Self::Rows { data, .. } = self {
            return Ok(Batches::Rows(data));
        }
        let list: Vec<Batch> = (0..most)
            .map_while(|step| self.next_in_order(step, session).transpose())
            .collect::<Result<_>>()?;
        if list.is_empty() { Err(Error::data("the iterator gave no batch")) } else { Ok(Batches::List(list)) }
    }
}

/// This rank's slice of a step's rows. A shuffle needs the seed, and keeps the order of its epoch.
fn training_batch(
    data: &Shards,
    shuffle: Option<(u64, &mut Option<Order>)>,
    step: u64,
    world: World,
) -> Result<Batch> {
    let per_epoch = data.full_batches() as u64;
    let epoch = step / per_epoch;
    let order = shuffle.map(|(seed, order)| {
        order.take_if(|order| order.epoch != epoch);
        &*order.get_or_insert_with(|| data.shuffle(seed, epoch))
    });
    let (shard, rows) = data.full_batch((step % per_epoch) as usize, order);
    shard.batch(world.slice(&rows).to_vec())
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
            Self::Rows(data) => data.full_batches().max(1),
            Self::List(list) => list.len(),
        }
    }

    pub fn get(&self, index: usize) -> Result<Batch> {
        match self {
            Self::Rows(data) => data.batch(index),
            Self::List(list) => Ok(list[index].clone()),
        }
    }
}

impl fmt::Display for DataOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let order = if self.shuffle { "shuffled" } else { "unshuffled" };
        write!(f, "{} {order} rows in batches of {}", self.rows, self.batch_size)
    }
}
