//! The symbolic axes of a model's inputs, and the sizes that they get.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use indexmap::IndexMap;

use crate::error::{Error, Result, suggest};
use crate::formats::array::Array;
use crate::formats::import::size::Size;
use crate::formats::onnx::Model;
use crate::formats::onnx::tensor::dtype_of;
use crate::formats::onnx::wire::ValueInfoProto;
use crate::formats::{limits, read_data, split_sources};
use crate::ir::{Program, Tensor, TensorType, Var, VarKind};

/// How to size a model's symbolic axes. The batch axis, which is any input's first, stays open if it can.
#[derive(Debug, Clone, Default)]
pub(crate) struct Dims {
    /// Sizes by the axis's name.
    pub given: BTreeMap<String, usize>,
    /// Files, given like `--data`, whose shapes tell further sizes.
    pub data: Vec<String>,
    /// Inputs that are to be fed although they have a default.
    pub inputs: Vec<String>,
    /// The size of the batch axis if it cannot stay open.
    pub batch: Option<usize>,
    /// Whether to make up the sizes that are missing. Such a program is for looking at, or for choosing the
    /// precisions of the original graph; it must be neither run nor written.
    pub stand_ins: bool,
    pub supplied: Supplied,
}

/// The results of untranslated nodes that the data holds: each one's type, and its value if that may give sizes.
pub(super) type Supplied = BTreeMap<String, (TensorType, Option<Tensor>)>;

/// One axis of a declared type.
pub(super) enum Axis {
    Fixed(i64),
    /// One that has no name is called after its tensor and position, as in `x.1`.
    Symbol(String),
}

/// The size of each symbolic axis.
pub(super) type Symbols = BTreeMap<String, Size>;

/// `None` if not even the rank is declared.
pub(super) fn axes(value: &ValueInfoProto) -> Option<Vec<Axis>> {
    let dims = &value.tensor_type()?.shape.as_ref()?.dim;
    let axes = dims.iter().enumerate().map(|(position, dim)| match (dim.dim_value, dim.dim_param()) {
        (Some(size @ 0..), _) => Axis::Fixed(size),
        (_, "" | "?") => Axis::Symbol(format!("{}.{position}", value.name())),
        (_, name) => Axis::Symbol(name.to_owned()),
    });
    Some(axes.collect())
}

/// A declared shape with its symbols replaced; `None` where one has no size.
pub(super) fn sized(axes: &[Axis], symbols: &Symbols) -> Vec<Option<Size>> {
    let size = |axis: &Axis| match axis {
        Axis::Fixed(size) => Some(Size::from(*size)),
        Axis::Symbol(name) => symbols.get(name).copied(),
    };
    axes.iter().map(size).collect()
}

/// A declared type as a variable has it.
pub(super) fn declared_type(value: &ValueInfoProto, symbols: &Symbols) -> Option<TensorType> {
    let shape = sized(&axes(value)?, symbols).into_iter().map(|size| size.map_or(-1, Size::declared));
    let ty = TensorType::new(dtype_of(value.tensor_type()?.elem_type())?, Vec::from_iter(shape));
    limits::check_shape(&ty.shape).is_ok().then_some(ty)
}

impl Model {
    /// The inputs that must be fed. Old models list their initializers as inputs too.
    pub(super) fn fed_inputs(&self) -> impl Iterator<Item = &ValueInfoProto> {
        let stored: HashSet<&str> = self.graph.initializer.iter().map(|tensor| tensor.name()).collect();
        self.graph.input.iter().filter(move |input| !stored.contains(input.name()))
    }

    /// An initializer that is listed as an input is only that input's default. Drops those that the data replaces.
    pub(super) fn fed_from(&self, Dims { data, inputs, .. }: &Dims) -> Cow<'_, Self> {
        if (data.is_empty() && inputs.is_empty()) || self.fed_inputs().count() == self.graph.input.len() {
            return Cow::Borrowed(self);
        }
        // A fault is reported when the data is read for good.
        let arrays = read_inputs(self.graph.input.iter(), data).unwrap_or_default();
        let declared = self.graph.input.iter().map(|input| input.name());
        let fed = HashSet::<&str>::from_iter(
            declared.filter(|&it| arrays.contains_key(it) || inputs.iter().any(|own| own == it)),
        );
        let mut model = self.clone();
        model.graph.initializer.retain(|tensor| !fed.contains(tensor.name()));
        Cow::Owned(model)
    }

    /// The inputs' symbolic axes that `dims` gives no size, each with whether it is the batch axis.
    pub(super) fn open_axes(&self, dims: &Dims) -> Result<IndexMap<String, bool>> {
        let mut symbols: IndexMap<String, bool> = IndexMap::new();
        for axes in self.fed_inputs().filter_map(axes) {
            let names = Vec::from_iter(
                axes.iter().map(|axis| if let Axis::Symbol(name) = axis { Some(name) } else { None }),
            );
            for (position, name) in
                names.iter().enumerate().filter_map(|(position, name)| Some((position, (*name)?)))
            {
                // A square mask has no rows.
                *symbols.entry(name.clone()).or_default() |=
                    position == 0 && !names[1..].contains(&Some(name));
            }
        }
        if let Some(name) = dims.given.keys().find(|name| !symbols.contains_key(*name)) {
            let names = Vec::from_iter(symbols.keys().map(String::as_str));
            let all = if names.is_empty() { "none".to_owned() } else { limits::excerpt(names.join(", ")) };
            let message = format!("no input has an axis `{name}` (they have: {all}){}", suggest(name, names));
            return Err(Error::setting(message).context(self.path.display()));
        }
        symbols.retain(|name, _| !dims.given.contains_key(name));
        Ok(symbols)
    }

    /// Completes `dims` from the shapes in its data files. The batch size is at most their rows.
    pub(super) fn size_from_data(&self, dims: &mut Dims) -> Result<()> {
        let open = self.open_axes(dims)?;
        if open.is_empty() || dims.data.is_empty() {
            return Ok(());
        }
        let arrays = match read_inputs(self.fed_inputs(), &dims.data) {
            Ok(arrays) => arrays,
            // The batch axis needs no size, and the fault is reported when the data is read for good.
            Err(_) if open.values().all(|&is_batch| is_batch) => return Ok(()),
            Err(error) => return Err(error),
        };
        for input in self.fed_inputs() {
            let (Some(axes), Some((array, _))) = (axes(input), arrays.get(input.name())) else { continue };
            for (axis, &size) in axes.iter().zip(array.shape()).filter(|&(_, &size)| size > 0) {
                let Axis::Symbol(name) = axis else { continue };
                match open.get(name) {
                    Some(true) => dims.batch = dims.batch.map(|batch| batch.min(size)),
                    Some(false) => _ = dims.given.entry(name.clone()).or_insert(size),
                    None => {}
                }
            }
        }
        Ok(())
    }
}

/// What data files, given like `--data`, have for these inputs in their first shard.
fn read_inputs<'a>(
    declared: impl Iterator<Item = &'a ValueInfoProto>,
    data: &[String],
) -> Result<BTreeMap<String, (Array, PathBuf)>> {
    let mut inputs = Program::default();
    for input in declared {
        if let Some(ty) = declared_type(input, &Symbols::new()) {
            inputs.main.declare(Var::new(input.name(), VarKind::Data, ty));
        }
    }
    // A table has no shapes of its own, and a pass may yet add the variable that a source names.
    let tells = |source: &&String| {
        let is_other = |(name, path): (&str, &str)| {
            inputs.main.var(name).is_none() && std::path::Path::new(path).exists()
        };
        let is_table = [".csv", ".tsv", ".txt"].iter().any(|end| source.to_lowercase().ends_with(end));
        !is_table && !source.split_once('=').is_some_and(is_other)
    };
    let sources = Vec::from_iter(data.iter().filter(tells).cloned());
    read_data(&split_sources(&sources, &inputs)[0], None, &inputs, &[]).map(|data| data.arrays)
}
