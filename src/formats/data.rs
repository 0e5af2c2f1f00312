//! Tensor files of any format, and how they are bound to a program's data variables.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::array::{Array, Arrays, read_all};
use super::header::Header;
use super::input::{Region, extension};
use super::limits::{self, excerpt};
use super::{Tensors, csv, foreign, npy, npz, read_bytes, safetensors};
use crate::error::{Error, Result, suggest};
use crate::ir::{Program, Role, Var};
use crate::setting::{setting, setting_at};

/// What a set of data files holds for a program.
#[derive(Debug, Clone, Default)]
pub(crate) struct Data {
    /// For each data variable, its array and the file that holds it.
    pub arrays: BTreeMap<String, (Array, PathBuf)>,
    /// One for each CSV file.
    pub headers: Vec<Header>,
    /// What was passed over or assumed. Each names its file.
    pub notes: Vec<String>,
}

#[cfg(feature = "run")]
impl Data {
    /// `source` stands for their file in messages.
    pub fn in_memory(source: &str, tensors: &Tensors) -> Self {
        let arrays = tensors.iter().map(|(name, tensor)| (name.clone(), (tensor.into(), source.into())));
        Self { arrays: arrays.collect(), ..Self::default() }
    }

    /// The shapes of its batches, given the program that it was read for and any batch size that is asked for.
    pub fn batch_shapes(&self, program: &Program, batch_size: Option<usize>) -> crate::ir::Shapes {
        let first_axis = |name: &str| program.main.ty(name)?.shape.first().copied();
        let firsts = Vec::from_iter(program.data().filter_map(|var| first_axis(&var.name)));
        // An input that has no axis of rows is fed whole.
        let of_rows = if firsts.contains(&-1) { Some(&-1) } else { firsts.first() };
        let shape = |(name, (array, _)): (&String, &(Array, PathBuf))| {
            let rows = match first_axis(name)? {
                declared if Some(&declared) == of_rows => batch_size.unwrap_or(declared.max(1) as usize),
                _ => *array.shape().first()?,
            };
            Some((name.clone(), [&[rows], array.shape().get(1..)?].concat()))
        };
        self.arrays.iter().filter_map(shape).collect()
    }
}

/// Deals the sources out into shards: the second that has a variable goes into the second shard, and so on.
///
/// Unless every shard then has the same variables, all are one, and [`read_data`] says what is wrong.
pub(crate) fn split_sources(sources: &[String], program: &Program) -> Vec<Vec<String>> {
    let parts = Vec::from_iter(sources.iter().filter_map(|text| Source::split(text, program).ok()));
    let is_bound = |var: &&Var| parts.iter().any(|(own, _)| own.is_some_and(|own| own.name == var.name));
    let unbound = Vec::from_iter(program.data().filter(|var| !is_bound(var)));
    let names = |text: &str| -> Option<BTreeSet<String>> {
        match Source::split(text, program).ok()? {
            (Some(var), _) => Some([var.name.clone()].into()),
            // A pipe can be read only once.
            (None, path) if !path.is_file() => Some(unbound.iter().map(|var| var.name.clone()).collect()),
            (None, _) => Source::open(text, program).ok()?.names(&unbound),
        }
    };
    let deal = || {
        let mut shards: Vec<(BTreeSet<String>, Vec<String>)> = Vec::new();
        for text in sources {
            let names = names(text)?;
            let place = shards.iter().position(|(held, _)| held.is_disjoint(&names)).unwrap_or(shards.len());
            shards.resize_with(shards.len().max(place + 1), Default::default);
            shards[place].0.extend(names);
            shards[place].1.push(text.clone());
        }
        let is_repeated = HashSet::<&String>::from_iter(sources).len() < sources.len();
        let agree = shards.iter().all(|(names, _)| *names == shards[0].0);
        (agree && !is_repeated).then(|| shards.into_iter().map(|(_, sources)| sources).collect())
    };
    (sources.len() > 1).then(deal).flatten().unwrap_or_else(|| vec![sources.to_vec()])
}

/// Opens each source, a `FILE` or `NAME=FILE`.
///
/// Arrays keep their file's dtype and shape; a CSV file's columns are shaped for their variables.
/// `label_column` is a CSV column's name, or its position from 0 (negative from the end).
/// A CSV file with a header gives a variable the columns that it has in `like`, in that order.
pub(crate) fn read_data(
    sources: &[String],
    label_column: Option<&str>,
    program: &Program,
    like: &[Header],
) -> Result<Data> {
    let sources: Vec<Source> =
        sources.iter().map(|text| Source::open(text, program)).collect::<Result<_>>()?;
    let is_bound =
        |var: &Var| sources.iter().any(|source| source.var.is_some_and(|own| own.name == var.name));
    let unbound: Vec<&Var> = program.data().filter(|var| !is_bound(var)).collect();
    let (mut data, mut offered) = (Data::default(), Vec::new());
    for source in &sources {
        let arrays = match source.format {
            TensorFormat::Csv => source.read_table(&unbound, label_column, like, &mut data),
            _ => source.read(&unbound, &mut offered),
        };
        let arrays = arrays.map_err(|message| Error::file(source.path, message))?;
        if arrays.is_empty() && sources.len() > 1 {
            let why = "it has no input that is not named by another source, so nothing is read from it";
            data.notes.push(format!("{}: {why}", source.path.display()));
        }
        for (name, array) in arrays {
            if data.arrays.insert(name.clone(), (array, source.path.to_owned())).is_some() {
                return Err(given_twice(&name, source.path));
            }
        }
    }
    if label_column.is_some() && sources.iter().all(|source| source.format != TensorFormat::Csv) {
        return Err(Error::setting(format!(
            "{} picks a column of a CSV file, and no data file is one",
            setting("label_column")
        )));
    }
    let forward = program.main.nested_ops().filter(|op| op.role == Role::Forward);
    let read: HashSet<&str> = forward.flat_map(|op| op.inputs.names()).collect();
    match program.data().find(|var| read.contains(var.name.as_str()) && !data.arrays.contains_key(&var.name))
    {
        Some(var) => Err(missing(&var.name, &sources, &offered)),
        None => Ok(data),
    }
}

/// What the sources hold under names that are `wanted`, and are no data variables. Takes out each `NAME=FILE` of those.
#[cfg(feature = "run")]
pub(crate) fn take_offered(
    sources: &mut Vec<String>,
    wanted: &[&str],
) -> Result<BTreeMap<String, (Array, PathBuf)>> {
    let mut program = Program::default();
    let ty = crate::ir::TensorType::new(crate::ir::DType::Fp32, []);
    wanted
        .iter()
        .for_each(|&name| program.main.declare(Var::new(name, crate::ir::VarKind::Data, ty.clone())));
    let mut offered = BTreeMap::new();
    for text in std::mem::take(sources) {
        // A fault of any other source is reported when it is read for good.
        let source = Source::open(&text, &program);
        let arrays = match &source {
            Ok(Source { var: Some(_), format: TensorFormat::Csv, .. }) => {
                Err("a table has no shape; give an op's output as .npy, .npz or .safetensors".to_owned())
            }
            Ok(source @ Source { var: Some(_), .. }) => source.read(&[], &mut Vec::new()),
            Ok(Source { format: format @ (TensorFormat::Safetensors | TensorFormat::Npz), file, .. }) => {
                format.named(file, &mut |name| program.main.var(name).is_some())
            }
            _ => Ok(Arrays::new()),
        };
        let (var, path) = Source::split(&text, &program).unwrap_or((None, Path::new(&text)));
        for (name, array) in arrays.map_err(|message| Error::file(path, message))? {
            if offered.insert(name.clone(), (array, path.to_owned())).is_some() {
                return Err(given_twice(&name, path));
            }
        }
        match var {
            Some(_) => drop(source?),
            None => sources.push(text.clone()),
        }
    }
    Ok(offered)
}

fn given_twice(name: &str, path: &Path) -> Error {
    Error::setting(format!("{}: the data for `{name}` is given twice; keep one", path.display()))
}

fn missing(name: &str, sources: &[Source], offered: &[String]) -> Error {
    let paths: Vec<String> = sources.iter().map(|source| source.path.display().to_string()).collect();
    let listed =
        if offered.is_empty() { String::new() } else { format!(" (found: {})", excerpt(offered.join(", "))) };
    let hint = suggest(name, offered.iter().map(String::as_str));
    let message = format!(
        "there is no tensor `{name}`{listed}; name one so, or add {}{hint}",
        setting_at("data", format_args!("{name}=FILE"))
    );
    Error::data(message).context(paths.join(", "))
}

/// All the tensors of a file that names them.
pub(super) fn read_named(path: &Path) -> Result<Tensors> {
    if extension(path) == "pdiparams" {
        let program = super::paddle::program_beside(path).ok_or_else(|| {
            let [desc, pir] = ["pdmodel", "json"].map(|it| path.with_extension(it).display().to_string());
            Error::file(
                path,
                format!("the names of its weights are in its program; put that at {desc} or {pir}"),
            )
        })?;
        return Program::load(program).map(|program| program.weights);
    }
    let bytes = read_bytes(path, limits::TENSOR_FILE_BYTES)?;
    let tensors = match TensorFormat::of(path, &bytes) {
        TensorFormat::Npy => {
            Err("a .npy file does not name its array; use numpy.savez or safetensors".to_owned())
        }
        format => format.named(&Region::Memory(bytes), &mut |_| true).and_then(read_all),
    };
    tensors.map_err(|message| Error::file(path, message))
}

#[derive(Clone, Copy, PartialEq)]
enum TensorFormat {
    Safetensors,
    Npy,
    Npz,
    Csv,
}

impl TensorFormat {
    /// The binary formats are certain from their first bytes; the extension decides how to word a failure.
    fn of(path: &Path, bytes: &[u8]) -> Self {
        match extension(path).as_str() {
            _ if npy::is_npy(bytes) => Self::Npy,
            _ if safetensors::is_safetensors(bytes) => Self::Safetensors,
            _ if npz::is_zip(bytes) => Self::Npz,
            // Its reader explains what a foreign file is.
            _ if foreign::explain(bytes).is_some() => Self::Safetensors,
            "safetensors" => Self::Safetensors,
            "npy" => Self::Npy,
            "npz" => Self::Npz,
            _ => Self::Csv,
        }
    }

    fn named(self, file: &Region, wanted: &mut dyn FnMut(&str) -> bool) -> Result<Arrays, String> {
        match self {
            Self::Npz => npz::parse(file, wanted),
            _ => safetensors::parse(file, wanted).map(|(arrays, _)| arrays),
        }
    }
}

struct Source<'a> {
    path: &'a Path,
    /// The variable before the `=`.
    var: Option<&'a Var>,
    file: Region,
    format: TensorFormat,
}

impl<'a> Source<'a> {
    fn open(text: &'a str, program: &'a Program) -> Result<Self> {
        let (var, path) = Self::split(text, program)?;
        let file = Region::open(path, limits::TENSOR_FILE_BYTES)?;
        let head = file.head().map_err(|message| Error::file(path, message))?;
        Ok(Self { path, var, format: TensorFormat::of(path, &head), file })
    }

    /// A path may hold `=` too, as in `split=train/data.npz`.
    fn split(text: &'a str, program: &'a Program) -> Result<(Option<&'a Var>, &'a Path)> {
        let whole = Path::new(text);
        let Some((name, path)) = text.split_once('=').filter(|_| !whole.exists()) else {
            return Ok((None, whole));
        };
        match program.data().find(|var| var.name == name) {
            Some(var) => Ok((Some(var), Path::new(path))),
            None if !Path::new(path).exists() => Ok((None, whole)),
            None => {
                let names: Vec<&str> = program.data().map(|var| var.name.as_str()).collect();
                let (all, hint) = (names.join(", "), suggest(name, names.iter().copied()));
                Err(Error::data(format!(
                    "{text}: the program has no data variable `{name}` (it has: {all}){hint}"
                )))
            }
        }
    }

    /// Which of `unbound` the file has; `None` if it cannot be read.
    fn names(&self, unbound: &[&Var]) -> Option<BTreeSet<String>> {
        let mut names = BTreeSet::from_iter(unbound.iter().map(|var| var.name.clone()));
        if matches!(self.format, TensorFormat::Safetensors | TensorFormat::Npz) {
            let mut offered = Vec::new();
            self.read(&[], &mut offered).ok()?;
            names.retain(|name| offered.contains(name));
        }
        Some(names)
    }

    /// `unbound` are the variables that no source names. The table's header and notes are added to `data`.
    fn read_table(
        &self,
        unbound: &[&Var],
        label: Option<&str>,
        like: &[Header],
        data: &mut Data,
    ) -> Result<Arrays, String> {
        let others = if self.var.is_some() && label.is_none() { &[] } else { unbound };
        let vars = [self.var.as_slice(), others].concat();
        let mut header = Header::new(self.path);
        let (arrays, notes) = csv::parse(&self.file.read()?, &vars, label, (&mut header, like))?;
        data.headers.push(header);
        data.notes.extend(notes.iter().map(|note| format!("{}: {note}", self.path.display())));
        Ok(arrays)
    }

    /// The names in the file are added to `offered`.
    fn read(&self, unbound: &[&Var], offered: &mut Vec<String>) -> Result<Arrays, String> {
        match (self.format, self.var, unbound) {
            (TensorFormat::Npy, Some(var), _) | (TensorFormat::Npy, None, &[var]) => {
                Ok([(var.name.clone(), npy::parse(&self.file)?)].into())
            }
            (TensorFormat::Npy, None, _) => {
                let flags: Vec<String> =
                    unbound.iter().map(|var| setting_at("data", format_args!("{}=FILE", var.name))).collect();
                Err(format!("a .npy file does not say which variable it is for; give {}", flags.join(" ")))
            }
            (format, Some(var), _) => {
                let mut names = Vec::new();
                format.named(&self.file, &mut |name| {
                    names.push(name.to_owned());
                    false
                })?;
                let mut arrays =
                    format.named(&self.file, &mut |name| name == var.name || names.len() == 1)?;
                offered.extend(names);
                Ok(arrays.pop_first().map(|(_, array)| (var.name.clone(), array)).into_iter().collect())
            }
            (format, None, _) => format.named(&self.file, &mut |name| {
                offered.push(name.to_owned());
                unbound.iter().any(|var| var.name == name)
            }),
        }
    }
}
