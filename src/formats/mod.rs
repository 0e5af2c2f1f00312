//! Programs and tensors in files.

mod array;
mod csv;
mod data;
mod elements;
mod foreign;
mod header;
mod import;
mod input;
mod json;
pub(crate) mod limits;
mod npy;
mod npz;
pub(crate) mod onnx;
mod output;
pub(crate) mod paddle;
mod pir;
mod safetensors;
mod stack;
#[cfg(feature = "run")]
pub(crate) mod tensorboard;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod torch;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;

#[cfg(feature = "run")]
pub(crate) use self::data::take_offered;
pub(crate) use self::data::{read_data, split_sources};
pub(crate) use self::input::{read_bytes, read_text};
pub(crate) use self::output::Outputs;
pub(crate) use self::safetensors::{Metadata, write_safetensors};
#[cfg(feature = "run")]
pub(crate) use self::{
    array::Array,
    data::Data,
    header::Header,
    input::{extension, folder_of},
    output::{check_writable, write_atomic},
    paddle::{beside_pdiparams, pdiparams_variables, write_pdiparams},
    safetensors::{read_safetensors, read_safetensors_metadata},
};
use crate::error::{Error, ErrorKind, Result};
use crate::ir::{Op, Program, Tensor};
use crate::setting::setting;

/// Tensors by name.
pub(crate) type Tensors = BTreeMap<String, Tensor>;

/// A format for programs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Json,
    Paddle,
    /// Only its content tells it from native JSON.
    Pir,
    Onnx,
}

impl Format {
    const EXTENSIONS: [(&str, Self); 3] =
        [("json", Self::Json), ("pdmodel", Self::Paddle), ("onnx", Self::Onnx)];

    /// The format that the extension names, in any letter case.
    pub fn of_extension(path: &Path) -> Option<Self> {
        let extension = input::extension(path);
        Self::EXTENSIONS.iter().find(|(known, _)| *known == extension).map(|(_, format)| *format)
    }

    /// The format to write `path` in. A path without an extension, such as `/dev/stdout`, gets JSON.
    pub fn of_output(path: &Path) -> Result<Self> {
        Self::of_extension(path).or(path.extension().is_none().then_some(Self::Json)).ok_or_else(|| {
            let message = format!("the extension picks the format; use one of {}", Self::extensions());
            Error::setting(message).context(path.display())
        })
    }

    /// The format of the file at `path`, which holds `bytes`: by its extension, else by its content.
    pub fn of_input(path: &Path, bytes: &[u8]) -> Result<Self> {
        if let Some(message) = foreign::explain(bytes) {
            return Err(Error::file(path, message));
        }
        match Self::of_extension(path).or_else(|| Self::of_content(bytes)) {
            Some(Self::Json) if pir::is_program(bytes) => Ok(Self::Pir),
            Some(format) => Ok(format),
            None => {
                Err(Error::file(path, format!("this is no program; halfpass reads {}", Self::extensions())))
            }
        }
    }

    fn of_content(bytes: &[u8]) -> Option<Self> {
        if paddle::is_program(bytes) {
            Some(Self::Paddle)
        } else if onnx::is_model(bytes) {
            Some(Self::Onnx)
        } else {
            json::is_object(bytes).then_some(Self::Json)
        }
    }

    fn extensions() -> String {
        Self::EXTENSIONS.map(|(extension, _)| format!(".{extension}")).join(", ")
    }
}

impl Program {
    /// Parses the native JSON format.
    ///
    /// # Errors
    /// If the text is no program, or names a weights file, which only [`Program::load`] can find.
    pub fn from_json(text: &str) -> Result<Self> {
        match json::parse(text).map_err(|message| Error::new(ErrorKind::File, message))? {
            (program, None) => Ok(program),
            (_, Some(weights)) => Err(Error::new(
                ErrorKind::File,
                format!("the weights file `{weights}` lies beside the program's file; use `Program::load`"),
            )),
        }
    }

    /// The program in the native JSON format, without its weights; [`Program::save`] writes those too.
    pub fn to_json(&self) -> String {
        json::print(self, None)
    }

    /// Reads a program and the weights that come with it. The extension, else the content, gives the format.
    ///
    /// The program is not verified; [`verify`](crate::verify) does that.
    ///
    /// # Errors
    /// If a file cannot be read or understood, or is an ONNX model that needs [`Program::load_with_dims`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with_dims(path, &[])
    }

    /// Reads a program, giving sizes to the symbolic axes of an ONNX model by name. The batch axis needs none.
    ///
    /// # Errors
    /// As [`Program::load`], and if the program has no such axis, or has another that needs a size.
    pub fn load_with_dims(path: impl AsRef<Path>, dims: &[(&str, usize)]) -> Result<Self> {
        let given = dims.iter().map(|&(name, size)| (name.to_owned(), size)).collect();
        load(path.as_ref(), None, onnx::Dims { given, ..onnx::Dims::default() })
    }

    /// Reads Paddle's pair of files: a main program and its startup program.
    ///
    /// # Errors
    /// As [`Program::load`], and if `main` is in a format that has no separate startup file.
    pub fn load_with_startup(main: impl AsRef<Path>, startup: impl AsRef<Path>) -> Result<Self> {
        load(main.as_ref(), Some(startup.as_ref()), onnx::Dims::default())
    }

    /// Writes the program in the format that the extension names, with its weights beside it.
    /// A `.json` file is native JSON.
    ///
    /// # Errors
    /// If a file cannot be written, which leaves all files as they were; or if the format is Paddle's and
    /// the program has startup ops, which need [`Program::save_with_startup`].
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        save(self, Format::of_output(path.as_ref())?, path.as_ref(), None)
    }

    /// Writes Paddle's pair of files, with the weights beside `main`.
    ///
    /// # Errors
    /// As [`Program::save`], and if `main` names a format that has no separate startup file.
    pub fn save_with_startup(&self, main: impl AsRef<Path>, startup: impl AsRef<Path>) -> Result<()> {
        save(self, Format::of_output(main.as_ref())?, main.as_ref(), Some(startup.as_ref()))
    }

    /// Writes the program as Paddle 3's PIR, which is a `.json` file too, with its weights beside `main`.
    ///
    /// # Errors
    /// As [`Program::save`]; if the program has startup ops and `startup` is `None`; and if PIR lacks one of its ops.
    pub fn save_pir(&self, main: impl AsRef<Path>, startup: Option<&Path>) -> Result<()> {
        if Format::of_output(main.as_ref())? != Format::Json {
            return Err(Error::setting("PIR is JSON; name a .json file").context(main.as_ref().display()));
        }
        save(self, Format::Pir, main.as_ref(), startup)
    }
}

/// Reads named tensors: safetensors, `.npz`, or a `.pdiparams` that lies beside its program.
///
/// # Errors
/// If the file cannot be read or understood, does not fit in memory, or changes while it is read.
pub fn read_tensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    data::read_named(path.as_ref())
}

/// Writes named tensors as a safetensors file.
///
/// # Errors
/// If the file cannot be written, which leaves it as it was.
pub fn write_tensors(path: impl AsRef<Path>, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    write_safetensors(path.as_ref(), tensors, &Metadata::new())
}

/// A program file in memory.
struct Source<'a> {
    path: &'a Path,
    bytes: Bytes,
    format: Format,
}

impl<'a> Source<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let is_onnx = input::extension(path) == "onnx";
        let bytes = read_bytes(path, if is_onnx { limits::ONNX_BYTES } else { limits::PROGRAM_BYTES })?;
        Ok(Self { path, format: Format::of_input(path, &bytes)?, bytes })
    }
}

pub(crate) fn load(main: &Path, startup: Option<&Path>, dims: onnx::Dims) -> Result<Program> {
    open(main, startup, dims).map(|input| input.program)
}

/// A program with what it was read from.
pub(crate) struct Input {
    pub program: Program,
    pub format: Format,
    pub onnx: Option<onnx::Model>,
    /// The files beside it that hold its weights.
    pub weight_files: Vec<PathBuf>,
}

pub(crate) fn open(main: &Path, startup: Option<&Path>, dims: onnx::Dims) -> Result<Input> {
    let main = Source::open(main)?;
    if main.format != Format::Onnx && !dims.given.is_empty() {
        let message = format!("only an ONNX model has named axes; leave out {}", setting("dim"));
        return Err(Error::setting(message).context(main.path.display()));
    }
    let mut onnx = None;
    let (program, weight_files) = match (main.format, startup) {
        (Format::Paddle, _) => paddle::load(&main, startup.map(Source::open).transpose()?.as_ref()),
        (Format::Pir, _) => pir::load(&main, startup.map(Source::open).transpose()?.as_ref()),
        (_, Some(_)) => Err(no_startup_file(main.path, "startup")),
        (Format::Json, None) => json::load(&main),
        (Format::Onnx, None) => {
            let model = onnx.insert(onnx::Model::of_source(&main)?);
            Ok((model.translate(&dims)?, model.data_files()))
        }
    }?;
    Ok(Input { program, format: main.format, onnx, weight_files })
}

fn save(program: &Program, format: Format, main: &Path, startup: Option<&Path>) -> Result<()> {
    if let (Format::Paddle | Format::Pir, Some(recipe)) =
        (format, program.main.nested_ops().find_map(Op::recipe))
    {
        let message = format!("Paddle cannot hold the recipe {recipe}; write halfpass's own JSON");
        return Err(Error::setting(message).context(main.display()));
    }
    match (format, startup) {
        (Format::Paddle, _) => paddle::save(program, main, startup),
        (Format::Pir, _) => pir::save(program, main, startup),
        (_, Some(_)) => Err(no_startup_file(main, "startup_out")),
        (Format::Json, None) => json::save(program, main),
        (Format::Onnx, None) => {
            Err(Error::setting("only an ONNX model can be written as ONNX; use .json or .pdmodel")
                .context(main.display()))
        }
    }
}

fn no_startup_file(main: &Path, name: &str) -> Error {
    Error::setting(format!(
        "only a .pdmodel or a PIR file has a separate startup file; leave out {}",
        setting(name)
    ))
    .context(main.display())
}

/// Whether an integer attribute of this name holds a dtype, whatever the op.
fn names_dtype(attr: &str) -> bool {
    matches!(attr, "dtype" | "in_dtype" | "out_dtype")
}
