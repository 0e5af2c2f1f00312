//! Tensors in the data that stand in for the outputs of ops that cannot run.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::Data;
use super::data::{Batch, Dataset, Input};
use super::domain::domains;
use super::source::Source;
use crate::error::{Error, Result};
use crate::formats::{self, Array, Tensors};
use crate::ir::{DType, Program, Tensor, TensorType, Var};
use crate::setting::setting_at;

/// Arrays by name, each with its file.
pub(crate) type Offered = BTreeMap<String, (Array, PathBuf)>;

/// The data of a whole program, with its stand-ins.
#[derive(Debug, Clone)]
pub(crate) struct Supply {
    /// For an iterator, its first batch.
    pub(super) data: Dataset,
    /// As the whole program declares them, whatever batch size it is later translated for.
    inputs: Vec<Input>,
    is_iterator: bool,
    /// By the data variable that each feeds.
    pub stand_ins: BTreeMap<String, StandIn>,
    /// Says why all rows were made one batch.
    pub note: Option<String>,
}

#[derive(Debug, Clone)]
pub(crate) struct StandIn {
    /// Its name in the data.
    pub name: String,
    pub(super) array: Array,
    pub(super) file: PathBuf,
    /// That of one batch's tensor.
    pub ty: TensorType,
    /// How much of the first axis each batch takes, unless each takes all.
    pub(super) part: Option<usize>,
    /// Its value, if that is a few integers which are the same in every batch, and so may be sizes.
    pub sizes: Option<Tensor>,
}

/// What is known of an op's output.
pub(crate) struct Wanted<'a> {
    pub name: &'a str,
    pub dtype: Option<DType>,
    pub shape: Option<&'a [i64]>,
    /// The axes that are declared to be as long as the first of an input, each with that input.
    pub row_axes: Vec<(usize, &'a str)>,
    /// It differs from batch to batch.
    pub varies: bool,
}

impl Data<'_> {
    /// What the data holds of these outputs.
    pub(crate) fn offered(&mut self, wanted: &[&str]) -> Result<Offered> {
        let mut offered = match &mut self.source {
            Source::Files(files) => formats::take_offered(files, wanted)?,
            _ => self.in_memory()?.1.arrays,
        };
        offered.retain(|name, _| wanted.contains(&name.as_str()));
        Ok(offered)
    }

    /// The tensors, or an iterator's first batch, with a name for them.
    fn in_memory(&mut self) -> Result<(String, formats::Data)> {
        let (source, tensors) = match &mut self.source {
            Source::Tensors(tensors) => ("the data", tensors.clone()),
            Source::Batches(batches) => {
                let first = batches.next().transpose()?;
                let rest = std::mem::replace(batches, Box::new(std::iter::empty()));
                *batches = Box::new(first.clone().map(Ok).into_iter().chain(rest));
                ("batch 0 of the iterator", first.unwrap_or_default())
            }
            _ => ("", Tensors::new()),
        };
        Ok((source.to_owned(), formats::Data::in_memory(source, &tensors)))
    }

    /// Fits the data to those of the program's inputs that it has. `rows` counts only if it has none.
    pub(crate) fn supply(&mut self, program: &Program, rows: usize) -> Result<Supply> {
        let (source, held) = if let Source::Files(files) = &self.source {
            // Without ops, no input is missed that only a missing op reads.
            let mut declared = Program::default();
            program.data().for_each(|var| declared.main.declare(var.clone()));
            (files.join(", "), formats::read_data(files, self.label_column.as_deref(), &declared, &[])?)
        } else {
            self.in_memory()?
        };
        let mut domains = domains(&program.main);
        let input = |var: &Var| {
            let (name, ty) =
                (var.name.clone(), var.ty.clone().filter(|_| held.arrays.contains_key(&var.name))?);
            Some(Input { domain: domains.remove(&name)?, name, ty, needs_full_batch: false })
        };
        let inputs: Vec<Input> = program.data().filter_map(input).collect();
        let mut data = Dataset::of(&source, held, &inputs, self.batch_size)?;
        if inputs.is_empty() {
            (data.rows, data.batch_size) = (rows, self.batch_size.unwrap_or(rows));
        }
        data.batch_size = if self.is_iterator() { data.rows } else { data.batch_size.min(data.rows) };
        Ok(Supply { data, inputs, is_iterator: self.is_iterator(), stand_ins: BTreeMap::new(), note: None })
    }

    /// Makes all rows one batch for the sake of a tensor, unless they are already or a batch size was asked for.
    /// Says whether it did.
    pub(crate) fn make_one_batch(&self, supply: &mut Supply, name: &str, shape: &[usize]) -> bool {
        let is_fixed =
            |input: &Input| input.ty.shape.first().is_some_and(|&it| it == supply.batch_size() as i64);
        let is_open = supply.inputs.iter().any(|input| input.ty.shape.first() == Some(&-1));
        let may = self.batch_size.is_none()
            && supply.data.batch_size < supply.data.rows
            && (is_open || !supply.inputs.iter().any(is_fixed));
        if may {
            supply.data.batch_size = supply.data.rows;
            supply.stand_ins.clear();
            supply.note = Some(format!(
                "`{name}` has the shape {shape:?}, which cannot be shared out among the {} rows, so they are audited \
                 as one batch; check that it was computed on just those rows",
                supply.data.rows
            ));
        }
        may
    }

    pub(crate) fn set_supply(&mut self, supply: Supply) {
        self.supply = Some(supply);
    }
}

impl Supply {
    pub fn batch_size(&self) -> usize {
        self.data.batch_size
    }

    /// Finds each batch's share of an array: all of it, the entries that go with its rows, or one of a stack.
    pub fn add(&mut self, wanted: &Wanted, (array, file): &(Array, PathBuf)) -> Result<()> {
        let (name, given, Dataset { rows, batch_size, .. }) = (wanted.name, array.shape(), &self.data);
        let dtype = wanted.dtype.unwrap_or(array.dtype());
        let typed =
            |shape: &[usize]| TensorType::new(dtype, Vec::from_iter(shape.iter().map(|&it| it as i64)));
        let unfit = |message: String| Err(Error::data(message).context(file.display()));
        if dtype.is_float() != array.dtype().is_float() {
            return unfit(format!(
                "`{name}` is {}, but its op gives {dtype}; store it as that",
                array.dtype()
            ));
        }
        let is_fed =
            |input: &str| self.inputs.iter().any(|it| it.name == input && it.ty.shape.first() == Some(&-1));
        let row_axes = || wanted.row_axes.iter().filter(|(_, input)| is_fed(input));
        let contradicts =
            |shape: &[usize], len| row_axes().find(|it| shape.get(it.0).is_some_and(|it| it != len));
        let mut ways = Vec::new();
        if !wanted.varies || batch_size == rows {
            ways.push((given.to_vec(), None));
        }
        if let [first, rest @ ..] = given {
            if wanted.varies && *first > 0 && first.is_multiple_of(*rows) {
                let len = first / rows * batch_size;
                ways.push(([&[len], rest].concat(), Some(len)));
            }
            if wanted.shape.is_some() && [rows / batch_size, self.data.batch_count()].contains(first) {
                ways.push((rest.to_vec(), Some(1)));
            }
        }
        let declared = wanted.shape.map(|shape| TensorType::new(dtype, shape));
        let fits = |shape: &[usize]| declared.as_ref().is_none_or(|it| it.shape_agrees(&typed(shape)));
        let Some((shape, part)) =
            ways.into_iter().find(|(shape, _)| fits(shape) && contradicts(shape, batch_size).is_none())
        else {
            return unfit(match (&declared, contradicts(given, rows)) {
                (Some(ty), _) if !fits(given) && ty.shape.len() + 1 != given.len() => {
                    format!("`{name}` has the shape {given:?}, but its op gives {ty}")
                }
                (_, Some((axis, input))) => format!(
                    "`{name}` has the shape {given:?}, but the model declares its axis {axis} as long as the first of \
                     `{input}`, which has {rows} rows; compute it on the same rows"
                ),
                _ => format!(
                    "`{name}` has the shape {given:?}, which cannot be shared out among batches of {batch_size} of \
                     the {rows} rows; give it equally many entries for each row along its first axis, give the rows \
                     of one batch alone, or use {}",
                    setting_at("batch_size", rows)
                ),
            });
        };
        let is_fixed = part.is_none() && !(self.is_iterator && wanted.varies);
        let are_sizes = is_fixed
            && matches!(dtype, DType::Int32 | DType::Int64)
            && given.len() <= 1
            && given.iter().all(|&len| len as u64 <= TensorType::MOST_AXES);
        let sizes = are_sizes.then(|| array.read()).transpose().map_err(|why| Error::file(file, why))?;
        let (array, file, sizes) = (array.clone(), file.clone(), sizes.map(|it| it.cast(dtype)));
        self.stand_ins.insert(
            name.to_owned(),
            StandIn { name: name.to_owned(), array, file, ty: typed(&shape), part, sizes },
        );
        Ok(())
    }

    /// One batch of an iterator, which has its own stand-ins.
    pub(super) fn batch(&self, source: &str, tensors: &Tensors, inputs: &[Input]) -> Result<Batch> {
        let as_declared = |input: &Input| {
            let declared = self.inputs.iter().find(|it| it.name == input.name).unwrap_or(input);
            Input { ty: declared.ty.clone(), ..input.clone() }
        };
        let (supplied, own): (Vec<_>, Vec<_>) =
            inputs.iter().map(as_declared).partition(|input| self.stand_ins.contains_key(&input.name));
        let mut batch = Dataset::single_batch(source, tensors, &own)?;
        for Input { name: variable, .. } in supplied {
            let StandIn { name, ty, .. } = &self.stand_ins[&variable];
            let lacks = || Error::data(format!("{source}: it lacks `{name}`, which the first batch has"));
            let tensor: &Tensor = tensors.get(name).ok_or_else(lacks)?;
            batch.tensors.insert(variable, tensor.cast(ty.dtype));
        }
        Ok(batch)
    }
}
