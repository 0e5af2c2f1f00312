//! The native format: one JSON file with both programs.

mod attr;
mod layout;
mod locate;
mod read;
mod write;

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::input::{exact_text, folder_of};
use super::output::is_stream;
use super::{Metadata, Outputs, Source, limits, paddle, read_bytes, read_tensors, safetensors};
use crate::error::{Error, Result};
use crate::ir::Program;
pub(super) use read::parse;
pub(super) use write::print;

/// Whether the first character, in any encoding that we read, opens a JSON object.
pub(super) fn is_object(bytes: &[u8]) -> bool {
    let is_filler =
        |byte: u8| byte.is_ascii_whitespace() || matches!(byte, 0 | 0xEF | 0xBB | 0xBF | 0xFE | 0xFF);
    bytes.iter().find(|&&byte| !is_filler(byte)) == Some(&b'{') && !safetensors::is_safetensors(bytes)
}

/// Also returns the file of weights, if there is one.
pub(super) fn load(source: &Source) -> Result<(Program, Vec<PathBuf>)> {
    let parsed = exact_text(&source.bytes).and_then(|text| parse(&text));
    let (mut program, weights) = parsed.map_err(|message| {
        let misnamed = paddle::is_program(&source.bytes);
        Error::file(
            source.path,
            if misnamed { "this is a Paddle program; name it .pdmodel" } else { &message },
        )
    })?;
    let weights = weights.map(|name| beside(source.path, &name));
    if let Some(path) = &weights {
        program.weights = read_tensors(path)
            .map_err(|error| error.context(format_args!("the weights of {}", source.path.display())))?;
    }
    Ok((program, Vec::from_iter(weights)))
}

pub(super) fn save(program: &Program, path: &Path) -> Result<()> {
    let mut outputs = Outputs::default();
    let weights = (!program.weights.is_empty()).then(|| weights_name(program, path)).transpose()?;
    if let Some(name) = &weights {
        outputs
            .stage(&beside(path, name), |out| safetensors::write(out, &program.weights, &Metadata::new()))?;
    }
    outputs.stage(path, |out| out.write_all(print(program, weights.as_deref()).as_bytes()))?;
    outputs.commit()
}

/// The file `name` in the folder that really holds `program`, so that a link to a program finds its weights.
fn beside(program: &Path, name: &str) -> PathBuf {
    let resolved = program.is_symlink().then(|| program.canonicalize().ok()).flatten();
    folder_of(resolved.as_deref().unwrap_or(program)).join(name)
}

/// `STEM.weights.safetensors`, with a number in it if a file of that name holds something else.
fn weights_name(program: &Program, path: &Path) -> Result<String> {
    if is_stream(path) {
        return Err(Error::file(path, "the program's weights are written beside it; name a regular file"));
    }
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let replaced = weights_named_by(path);
    let is_usable = |name: &String| {
        let file = beside(path, name);
        replaced.as_ref() == Some(name)
            || file.symlink_metadata().is_err()
            || (file.is_file() && read_tensors(file).is_ok_and(|tensors| tensors == program.weights))
    };
    let mut name = format!("{stem}.weights.safetensors");
    let mut number = 0;
    while !is_usable(&name) {
        number += 1;
        name = format!("{stem}.weights.{number}.safetensors");
    }
    Ok(name)
}

/// The `weights` key of the program that is now at `path`.
fn weights_named_by(path: &Path) -> Option<String> {
    #[derive(Deserialize)]
    struct Named {
        weights: String,
    }
    let bytes = read_bytes(path, limits::PROGRAM_BYTES).ok()?;
    serde_json::from_str::<Named>(&exact_text(&bytes).ok()?).ok().map(|named| named.weights)
}
