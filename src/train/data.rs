//! Data sets: tensors checked against a program's data variables, and cut into batches.
//!
//! Rows are read and converted when their batch is taken, so a large file is never in memory whole.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::domain::Domain;
use super::supply::StandIn;
use crate::error::{Error, Result, suggest};
use crate::formats::{Array, Data, Header};
use crate::ir::{DType, Template, Tensor, TensorType};
use crate::kernel::scalar::derive_key;
use crate::memory;
use crate::plan::BadIndex;
use crate::setting::setting;

pub(crate) const DEFAULT_BATCH_SIZE: usize = 32;

/// A data variable that a step reads.
#[derive(Debug, Clone)]
pub(crate) struct Input {
    pub name: String,
    pub ty: TensorType,
    pub domain: Domain,
    /// A fixed batch size has been folded into the program, as into an ONNX model's, so fewer rows will not do.
    pub needs_full_batch: bool,
}

/// The type of each tensor in a batch.
pub(crate) type FeedTypes = BTreeMap<String, TensorType>;

/// One step's data, in the dtypes and shapes that the program declares.
#[derive(Debug, Clone)]
pub(crate) struct Batch {
    pub tensors: BTreeMap<String, Tensor>,
    /// The data set's rows, in the order they appear here.
    pub rows: Vec<usize>,
    pub source: Arc<str>,
    /// Gives the program for it, if that is not the session's own template.
    pub template: Option<Template>,
}

impl Batch {
    pub fn types(&self) -> FeedTypes {
        self.tensors.iter().map(|(name, tensor)| (name.clone(), tensor.ty())).collect()
    }

    pub fn feeds(&self) -> Vec<&[u8]> {
        self.tensors.values().map(Tensor::bytes).collect()
    }

    /// [`Self::feeds`], for a device to hold on to.
    pub fn shared_feeds(&self) -> Vec<Bytes> {
        self.tensors.values().map(Tensor::shared_bytes).collect()
    }

    /// The error for an index that the device found out of range, with its row in the data set.
    pub fn blame(&self, mut bad: BadIndex) -> Error {
        let is_fed =
            self.tensors.get(&bad.variable).is_some_and(|it| it.shape().first() == Some(&self.rows.len()));
        let place = match self.rows.get(bad.row) {
            Some(&row) if is_fed => {
                bad.row = row;
                self.source.to_string()
            }
            Some(&row) if row != bad.row => {
                format!("{}, in the batch whose row {} is row {row} of the data", self.source, bad.row)
            }
            _ => self.source.to_string(),
        };
        Error::data(format!("{place}: {bad}"))
    }
}

/// Tensors that fit a program's inputs, with the size of the batches to take from them.
#[derive(Debug, Clone)]
pub(crate) struct Dataset {
    /// Names the data in messages: its files.
    pub source: Arc<str>,
    columns: Vec<Column>,
    pub rows: usize,
    pub batch_size: usize,
    /// What the reader passed over or assumed, for the user to see. Each names its file.
    pub notes: Vec<String>,
    pub headers: Vec<Header>,
}

#[derive(Debug, Clone)]
struct Column {
    input: Input,
    array: Array,
    /// Names the array's file when reading it fails.
    file: PathBuf,
    layout: Layout,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Layout {
    /// A batch is some of the rows. The variable may fix how many.
    Rows { fixed: Option<usize> },
    /// The tensor has one axis more than the variable, and each step takes one row.
    Stacked,
    /// The tensor has the variable's own, fixed shape, and every step gets all of it.
    Whole,
    /// Each full batch, of `rows`, takes the next `len` entries of the first axis, in the input's shape.
    Parts { rows: usize, len: usize },
}

impl Dataset {
    /// Without a batch size, it is the one that the program fixes, else 32 or all rows if there are fewer.
    pub fn new(
        source: &str,
        tensors: &BTreeMap<String, Tensor>,
        inputs: &[Input],
        batch_size: Option<usize>,
    ) -> Result<Self> {
        Self::of(source, Data::in_memory(source, tensors), inputs, batch_size)
    }

    pub(super) fn of(source: &str, data: Data, inputs: &[Input], batch_size: Option<usize>) -> Result<Self> {
        let Data { arrays, headers, notes } = data;
        let checked = || {
            let columns =
                inputs.iter().map(|input| Column::new(input, &arrays)).collect::<Result<Vec<_>>>()?;
            let (rows, batch_size) = count_rows(&columns, batch_size)?;
            let data = Self { source: source.into(), columns, rows, batch_size, notes, headers };
            data.check_batch().map(|()| data)
        };
        let mut data = checked().map_err(|error: Error| error.context(source))?;
        // What every step gets whole is read only once.
        for column in &mut data.columns {
            if column.layout == Layout::Whole || data.batch_size >= data.rows {
                column.array =
                    Array::from(&column.array.read().map_err(|why| Error::file(&column.file, why))?);
            }
        }
        Ok(data)
    }

    /// Adds what stands in for the outputs of ops, by variable, and keeps only what `inputs` read.
    pub(super) fn with_stand_ins(
        mut self,
        stand_ins: BTreeMap<String, StandIn>,
        inputs: &[Input],
    ) -> Result<Self> {
        for (name, StandIn { array, file, ty, part, .. }) in stand_ins {
            let layout = part.map_or(Layout::Whole, |len| Layout::Parts { rows: self.batch_size, len });
            let input = Input { name, ty, domain: Domain::default(), needs_full_batch: false };
            self.columns.push(Column { input, array, file, layout });
        }
        let column = |input: &Input| match self.columns.iter().find(|it| it.input.name == input.name) {
            Some(column) => {
                Ok(Column { input: Input { ty: column.input.ty.clone(), ..input.clone() }, ..column.clone() })
            }
            None => Column::new(input, &BTreeMap::new()).map_err(|error| error.context(&self.source)),
        };
        Ok(Self { columns: inputs.iter().map(column).collect::<Result<_>>()?, ..self })
    }

    fn check_batch(&self) -> Result<()> {
        let rows = self.batch_size.min(self.rows);
        let tensors = self
            .columns
            .iter()
            .filter(|column| column.layout != Layout::Whole)
            .map(|column| (column.input.ty.dtype, [&[rows], &column.array.shape()[1..]].concat()));
        check_batch_fits(rows, tensors)
    }

    /// Fails if there is no room for the order that [`Dataset::shuffled_rows`] makes.
    pub fn check_shuffle(&self) -> Result<()> {
        if memory::has_room(self.rows.saturating_mul(size_of::<usize>())) {
            return Ok(());
        }
        let Self { source, rows, .. } = self;
        Err(Error::data(format!(
            "{source}: the order of its {rows} rows does not fit in memory; leave out {}",
            setting("shuffle")
        )))
    }

    /// Data whose batches are cut into a slice for each of `ranks`. `make` gives it for one process and a batch size.
    ///
    /// A program that fixes its batch size fixes that of a slice.
    pub fn for_ranks(
        ranks: usize,
        inputs: &[Input],
        batch_size: Option<usize>,
        make: impl FnOnce(Option<usize>) -> Result<Self>,
    ) -> Result<Self> {
        if ranks == 1 || inputs.iter().any(|input| input.ty.shape.first() == Some(&-1)) {
            let data = make(batch_size)?;
            return check_divides(data.batch_size, ranks).map(|()| data);
        }
        let slice = make(batch_size.map(|size| size / ranks));
        let mut data = slice.map_err(|error| error.context(format_args!("on each of {ranks} ranks")))?;
        data.batch_size *= ranks;
        if data.columns.iter().all(|column| column.layout == Layout::Whole) {
            data.rows *= ranks;
        }
        data.check_batch().map(|()| data)
    }

    /// All the rows as one batch.
    pub fn single_batch(source: &str, tensors: &BTreeMap<String, Tensor>, inputs: &[Input]) -> Result<Batch> {
        let data = Self::new(source, tensors, inputs, None)?;
        let rows = data.rows;
        Self::new(source, tensors, inputs, Some(rows))?.batch((0..rows).collect())
    }

    /// Whether it feeds nothing, as in a run of no steps.
    pub fn is_empty(&self) -> bool {
        self.columns.is_empty()
    }

    /// The order of the rows in one epoch of training.
    pub fn shuffled_rows(&self, seed: u64, epoch: u64) -> Vec<usize> {
        // One batch of everything needs no order, and must stay in step with inputs that are fed whole.
        if self.batch_size < self.rows { shuffled(self.rows, seed, epoch) } else { (0..self.rows).collect() }
    }

    /// The number of batches that hold each row once; the last may be smaller.
    pub fn batch_count(&self) -> usize {
        self.rows.div_ceil(self.batch_size)
    }

    /// Reads, converts and checks these rows. Fails if their file has been changed in place.
    pub fn batch(&self, rows: Vec<usize>) -> Result<Batch> {
        let take = |column: &Column| Ok((column.input.name.clone(), column.take(&rows)?));
        let tensors = self.columns.iter().map(take).collect::<Result<_>>()?;
        Ok(Batch { tensors, rows, source: self.source.clone(), template: None })
    }
}

pub(super) fn shuffled(count: usize, seed: u64, epoch: u64) -> Vec<usize> {
    let (mut order, key) = (Vec::from_iter(0..count), derive_key(super::Stream::Shuffle.key(seed), epoch));
    for last in (1..count).rev() {
        let chosen = (u128::from(derive_key(key, last as u64)) * (last as u128 + 1)) >> 64;
        order.swap(last, chosen as usize);
    }
    order
}

/// Fails unless there is room for a batch of `rows` with tensors of these dtypes and shapes.
pub(super) fn check_batch_fits(
    rows: usize,
    tensors: impl Iterator<Item = (DType, Vec<usize>)>,
) -> Result<()> {
    let sizes = tensors.map(|(dtype, shape)| shape.into_iter().fold(dtype.size(), usize::saturating_mul));
    // A step lists the numbers of its rows twice, and a shuffled one also has the order of the epoch.
    let bytes = sizes.fold(rows.saturating_mul(3 * size_of::<usize>()), usize::saturating_add);
    if memory::has_room(bytes) {
        return Ok(());
    }
    Err(Error::data(format!(
        "a batch of {rows} rows needs {bytes} bytes of memory, more than is free; use a smaller batch"
    )))
}

fn check_divides(batch_size: usize, ranks: usize) -> Result<()> {
    if batch_size.is_multiple_of(ranks) {
        return Ok(());
    }
    Err(Error::setting(format!(
        "a batch of {batch_size} does not divide among {ranks} ranks; make {} a multiple of the world size",
        setting("batch_size")
    )))
}

/// The number of rows and the batch size, on which all columns must agree.
fn count_rows(columns: &[Column], wanted: Option<usize>) -> Result<(usize, usize)> {
    if wanted == Some(0) {
        return Err(Error::setting("the batch size must be at least 1"));
    }
    let batched: Vec<&Column> = columns.iter().filter(|column| column.layout != Layout::Whole).collect();
    let Some(first) = batched.first() else { return count_fixed_rows(columns, wanted) };
    let (name, rows) = (&first.input.name, first.array.shape()[0]);
    if let Some(other) = batched.iter().find(|column| column.array.shape()[0] != rows) {
        let (other, count) = (&other.input.name, other.array.shape()[0]);
        return Err(Error::data(format!(
            "`{name}` has {rows} rows but `{other}` has {count}; give every tensor one row for each sample"
        )));
    }
    if rows == 0 {
        return Err(Error::data(format!("`{name}` has no rows")));
    }
    let fixed: Vec<_> = batched.iter().filter_map(|column| Some((column, column.fixed_rows()?))).collect();
    let size = wanted.or(fixed.first().map(|(_, size)| *size)).unwrap_or(DEFAULT_BATCH_SIZE.min(rows));
    match fixed.iter().find(|(_, fixed)| *fixed != size) {
        Some((column, fixed)) => Err(fixed_size_error(&column.input, *fixed, size)),
        None => Ok((rows, size)),
    }
}

/// Every tensor is exactly one step's worth. Its rows are samples only if all have equally many.
fn count_fixed_rows(columns: &[Column], wanted: Option<usize>) -> Result<(usize, usize)> {
    let Some(first) = columns.first() else { return Ok((wanted.unwrap_or(1), wanted.unwrap_or(1))) };
    let leads = |size: usize| move |column: &Column| column.array.shape().first() == Some(&size);
    let rows = first.array.shape().first().copied().unwrap_or(1).max(1);
    let are_samples = columns.iter().all(leads(rows)) && first.array.shape().len() > 1;
    match wanted {
        None => Ok((rows, rows)),
        Some(size) if columns.iter().any(leads(size)) || (size == 1 && !are_samples) => Ok((size, size)),
        Some(size) => Err(fixed_size_error(&first.input, rows, size)),
    }
}

fn fixed_size_error(input: &Input, fixed: usize, asked: usize) -> Error {
    Error::data(format!(
        "`{}` is declared {}, which fixes the batch size at {fixed}, not {asked}; \
         use that size, or declare its first axis as -1",
        input.name, input.ty
    ))
}

impl Column {
    fn new(input: &Input, arrays: &BTreeMap<String, (Array, PathBuf)>) -> Result<Self> {
        let Input { name, ty, .. } = input;
        let Some((given, file)) = arrays.get(name) else {
            let names: Vec<&str> = arrays.keys().map(String::as_str).collect();
            let listed = names.iter().take(8).map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
            let held = if names.is_empty() { String::new() } else { format!(", only {listed}") };
            return Err(Error::data(format!(
                "there is no tensor for the data variable `{name}` ({ty}){held}{}",
                suggest(name, names)
            )));
        };
        check_dtype(input, given.dtype())?;
        let Some((layout, shape)) = fit(&ty.shape, given.shape()) else {
            return Err(Error::data(format!(
                "`{name}` has the shape {:?}, but the program declares {ty}; \
                 apart from the number of rows, they must agree",
                given.shape()
            )));
        };
        Ok(Self { input: input.clone(), array: given.reshaped(shape), file: file.clone(), layout })
    }

    fn fixed_rows(&self) -> Option<usize> {
        match self.layout {
            Layout::Rows { fixed } => fixed,
            Layout::Stacked => Some(1),
            Layout::Whole => None,
            Layout::Parts { rows, .. } => Some(rows),
        }
    }

    fn take(&self, rows: &[usize]) -> Result<Tensor> {
        let unfit = |message: String| Error::data(message).context(self.file.display());
        if let Some(fixed) = self.fixed_rows().filter(|&it| self.input.needs_full_batch && it != rows.len()) {
            return Err(unfit(format!(
                "the model fixes the batch size of `{}` at {fixed}, but the last batch has {} rows; \
                 give a multiple of {fixed} rows",
                self.input.name,
                rows.len()
            )));
        }
        let rows = match (self.layout, rows) {
            (Layout::Parts { rows: full, len }, [first, ..]) if rows.len() == full => {
                &Vec::from_iter((first / full * len..).take(len))
            }
            (Layout::Parts { .. }, _) => {
                return Err(unfit(format!("`{}` is only for full batches", self.input.name)));
            }
            _ => rows,
        };
        let read = if self.layout == Layout::Whole { self.array.read() } else { self.array.read_rows(rows) };
        let mut taken = read.map_err(|why| Error::file(&self.file, why))?;
        let shape = match self.layout {
            Layout::Stacked => Some(self.array.shape()[1..].to_vec()),
            Layout::Parts { .. } => self.input.ty.dims(),
            _ => None,
        };
        if let Some(shape) = shape {
            taken = taken.reshaped(&shape).map_err(|error| unfit(error.to_string()))?;
        }
        let Some((position, problem)) = first_bad_value(&self.input, &taken) else {
            return Ok(taken.cast(self.input.ty.dtype));
        };
        let row = position / self.array.shape().iter().skip(1).product::<usize>();
        let row = if self.layout == Layout::Whole { row } else { rows[row] };
        Err(unfit(format!("row {row} of `{}` holds {problem}", self.input.name)))
    }
}

/// How a tensor feeds a variable, and the shape to read it in: `[N]` and `[N, 1]` stand for each other.
fn fit(declared: &[i64], given: &[usize]) -> Option<(Layout, Vec<usize>)> {
    let agree = |declared: &[i64], given: &[usize]| {
        declared.len() == given.len() && declared.iter().zip(given).all(|(&d, &g)| d < 0 || d as usize == g)
    };
    let mut shapes = vec![given.to_vec()];
    if declared.last() == Some(&1) {
        shapes.push([given, &[1]].concat());
    }
    shapes.extend(given.strip_suffix(&[1]).map(<[usize]>::to_vec));
    let layout = |shape: &[usize]| match declared.split_first() {
        Some((-1, _)) => agree(declared, shape).then_some(Layout::Rows { fixed: None }),
        _ if agree(declared, shape) => Some(Layout::Whole),
        Some((&size, rest)) if size > 0 && !shape.is_empty() && agree(rest, &shape[1..]) => {
            Some(Layout::Rows { fixed: Some(size as usize) })
        }
        _ => None,
    };
    let stacked = declared.first() != Some(&-1) && !given.is_empty() && agree(declared, &given[1..]);
    let direct = shapes.into_iter().find_map(|shape| Some((layout(&shape)?, shape)));
    direct.or_else(|| stacked.then(|| (Layout::Stacked, given.to_vec())))
}

/// Integers for a floating variable are usually raw pixels or the wrong tensor, so they are not converted.
fn check_dtype(input: &Input, dtype: DType) -> Result<()> {
    let (name, declared) = (&input.name, input.ty.dtype);
    let holds_whole_numbers =
        !input.domain.ranges.is_empty() || input.domain.floats == super::domain::Floats::Binary;
    if declared.is_float() && !dtype.is_float() && dtype != DType::Bool && !holds_whole_numbers {
        return Err(Error::data(format!(
            "`{name}` is {dtype}, but the program declares {declared}; \
             if these integers are what it expects, store them as {declared}"
        )));
    }
    Ok(())
}

/// The position of the first element that the input cannot take, and what is wrong with it.
fn first_bad_value(input: &Input, tensor: &Tensor) -> Option<(usize, String)> {
    let declared = input.ty.dtype;
    let ranges: Vec<_> = input.domain.ranges.iter().filter(|range| range.binding).collect();
    let converted = !declared.is_float() && declared != tensor.dtype();
    if ranges.is_empty() && !converted {
        return None;
    }
    let (least, most) = match declared {
        DType::Bool => (0.0, 1.0),
        DType::Uint8 => (0.0, 255.0),
        DType::Int32 => (i32::MIN.into(), i32::MAX.into()),
        // Beyond this, a float no longer tells whole numbers apart.
        _ => (-(2f64.powi(53)), 2f64.powi(53)),
    };
    let problem = |value: f64| {
        if converted && (value.fract() != 0.0 || !(least..=most).contains(&value)) {
            let given = tensor.dtype();
            return Some(format!(
                "{value} ({given}), but the program declares {declared}, which cannot hold it"
            ));
        }
        let range = ranges.iter().find(|range| {
            !(0.0..range.limit as f64).contains(&value) && range.ignored.is_none_or(|it| it as f64 != value)
        })?;
        let (limit, of, last) = (range.limit, &range.of, range.limit.saturating_sub(1));
        Some(format!("{value}, which is out of range: the {limit} {of} are numbered 0 to {last}"))
    };
    tensor.values().enumerate().find_map(|(position, value)| Some((position, problem(value)?)))
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;
    use crate::formats::tests::{Folder, with_inputs};

    fn input(name: &str, dtype: DType, shape: &[i64]) -> Input {
        Input {
            name: name.to_owned(),
            ty: TensorType::new(dtype, shape),
            domain: Domain::default(),
            needs_full_batch: false,
        }
    }

    /// A tensor that counts from 0.
    fn counting(name: &str, dtype: DType, shape: &[usize]) -> (String, Tensor) {
        let values = (0..shape.iter().product()).map(|value: usize| value as f64);
        (name.to_owned(), Tensor::from_values(dtype, shape, values).unwrap())
    }

    #[test]
    fn shapes_fit_by_rows_whole_or_stacked() {
        let rows = |fixed| Layout::Rows { fixed };
        assert_eq!(fit(&[-1, 3], &[8, 3]), Some((rows(None), vec![8, 3])));
        assert_eq!(fit(&[-1, 1], &[8]), Some((rows(None), vec![8, 1])));
        assert_eq!(fit(&[-1], &[8, 1]), Some((rows(None), vec![8])));
        assert_eq!(fit(&[-1, -1], &[8, 5]), Some((rows(None), vec![8, 5])));
        assert_eq!(fit(&[4, 3], &[8, 3]), Some((rows(Some(4)), vec![8, 3])));
        assert_eq!(fit(&[4, 3], &[4, 3]), Some((Layout::Whole, vec![4, 3])));
        assert_eq!(fit(&[], &[1]), Some((Layout::Whole, vec![])));
        assert_eq!(fit(&[3], &[8, 3]), Some((Layout::Stacked, vec![8, 3])));
        assert_eq!(fit(&[-1, 3], &[8, 4]), None);
        assert_eq!(fit(&[-1, 3], &[3]), None);
        assert_eq!(fit(&[-1, 2, 3], &[8, 6]), None);
    }

    #[test]
    fn a_variable_without_a_batch_axis_is_fed_whole_beside_batches() {
        let inputs = [input("x", DType::Fp32, &[-1, 1]), input("mask", DType::Fp32, &[2, 2])];
        let tensors = [counting("x", DType::Fp64, &[6]), counting("mask", DType::Fp32, &[2, 2])].into();
        let batch = Dataset::new("data", &tensors, &inputs, Some(3)).unwrap().batch(vec![5, 0, 2]).unwrap();
        assert_eq!(batch.tensors["x"], Tensor::from_f32(&[3, 1], &[5.0, 0.0, 2.0]).unwrap());
        assert_eq!(batch.tensors["mask"], tensors["mask"]);
    }

    #[test]
    fn a_fixed_first_axis_sets_the_batch_size() {
        let (inputs, tensors) =
            ([input("x", DType::Fp32, &[4, 3])], [counting("x", DType::Fp32, &[8, 3])].into());
        assert_eq!(Dataset::new("data", &tensors, &inputs, None).unwrap().batch_size, 4);
        let error = Dataset::new("data", &tensors, &inputs, Some(2)).unwrap_err().to_string();
        assert!(error.contains("fixes the batch size at 4, not 2"), "{error}");
    }

    #[test]
    fn narrowing_an_integer_that_does_not_fit_names_its_row() {
        let tensors = [("id".to_owned(), Tensor::from_i64(&[3], &[1, 2, 1 << 40]).unwrap())].into();
        let data = Dataset::new("ids.npy", &tensors, &[input("id", DType::Int32, &[-1])], Some(2)).unwrap();
        assert_eq!(data.batch(vec![0, 1]).unwrap().tensors["id"].dtype(), DType::Int32);
        let error = data.batch(vec![2, 0]).unwrap_err().to_string();
        assert!(error.starts_with("ids.npy: row 2 of `id` holds 1099511627776"), "{error}");
    }

    /// A file too large to be read on opening, whose rows count from 0.
    fn large_file(folder: &Folder) -> (PathBuf, Dataset) {
        let path = folder.path("x.safetensors");
        crate::write_tensors(&path, &[counting("x", DType::Fp32, &[200_000, 2])].into()).unwrap();
        let program = with_inputs(&[("x", DType::Fp32, &[-1, 2])]);
        let (files, inputs) = ([path.display().to_string()], [input("x", DType::Fp32, &[-1, 2])]);
        let read = crate::formats::read_data(&files, None, &program, &[]).unwrap();
        (path, Dataset::of(&files[0], read, &inputs, None).unwrap())
    }

    #[test]
    fn rows_come_from_the_file_that_was_opened_even_once_it_is_replaced() {
        let folder = Folder::new();
        let (path, data) = large_file(&folder);
        crate::formats::write_atomic(&path, "other").unwrap();
        let batch = data.batch(vec![199_999, 3, 4, 0]).unwrap();
        assert_eq!(batch.tensors["x"].to_f64(), [399_998.0, 399_999.0, 6.0, 7.0, 8.0, 9.0, 0.0, 1.0]);
    }

    #[test]
    fn a_file_that_is_changed_in_place_fails_the_next_batch() {
        let folder = Folder::new();
        let cut = |file: &File| file.set_len(100);
        let rewritten = |file: &File| file.set_modified(std::time::UNIX_EPOCH);
        for change in [cut, rewritten] {
            let (path, data) = large_file(&folder);
            change(&File::options().write(true).open(&path).unwrap()).unwrap();
            let error = data.batch(vec![100_000]).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{}: it changed while", path.display())), "{error}");
        }
    }

    #[test]
    fn an_impossible_batch_is_refused_or_cut_to_the_rows_there_are() {
        let (huge, inputs) = (Some(1 << 50), [input("x", DType::Fp32, &[-1])]);
        for inputs in [&inputs[..], &[]] {
            let error = Dataset::synthetic(inputs, huge, 0).unwrap_err().to_string();
            assert!(error.contains("use a smaller batch"), "{error}");
        }
        let data = Dataset::new("data", &[counting("x", DType::Fp32, &[3])].into(), &inputs, huge).unwrap();
        assert_eq!((data.batch_count(), data.shuffled_rows(0, 0)), (1, vec![0, 1, 2]));
    }

    #[test]
    fn shuffling_permutes_evenly_and_depends_on_seed_and_epoch() {
        let tensors = [counting("x", DType::Fp32, &[3])].into();
        let data = Dataset::new("data", &tensors, &[input("x", DType::Fp32, &[-1])], Some(1)).unwrap();
        let mut counts = BTreeMap::new();
        for epoch in 0..6000 {
            *counts.entry(data.shuffled_rows(7, epoch)).or_insert(0) += 1;
        }
        assert!(counts.len() == 6 && counts.values().all(|count| (880..1120).contains(count)), "{counts:?}");
        assert!((0..20).any(|epoch| data.shuffled_rows(7, epoch) != data.shuffled_rows(8, epoch)));
    }
}
