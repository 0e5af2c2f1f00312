//! Paddle's ProgramDesc (`.pdmodel`) and its weights (`.pdiparams`).
//!
//! Reading splits each message in two: what the IR models, and opaque *extras* with all the rest. Writing joins
//! them again, so an untouched program comes back byte for byte; where a pass has changed the IR, the IR wins.

mod attr;
mod boundary;
mod complete;
mod jit;
mod kinds;
mod numbering;
mod op;
mod params;
mod read;
mod roles;
mod slices;
#[cfg(test)]
mod tests;
mod var;
mod wire;
mod write;

use std::path::{Path, PathBuf};

use super::output::is_stream;
use super::{Format, Metadata, Outputs, Source, json, read_tensors, safetensors};
use crate::concurrent::{OPS_WORTH_A_THREAD, both};
use crate::error::{Error, Result};
use crate::ir::{Program, Role};
use crate::setting::setting;
#[cfg(feature = "run")]
pub(crate) use params::{pdiparams_variables, write_pdiparams};
pub(super) use var::scope_extras;
pub(super) use wire::is_program;
use wire::{ProgramExtras, pack};

/// Also returns the file of weights, if there is one.
pub(super) fn load(main: &Source, startup: Option<&Source>) -> Result<(Program, Vec<PathBuf>)> {
    // An op takes a few hundred bytes.
    let is_large = startup.is_some_and(|startup| startup.bytes.len() >= OPS_WORTH_A_THREAD * 256);
    let (file, startup_file) = both(is_large, || read_file(main), || startup.map(read_file));
    let file = file?;
    let mut program = Program { loss: file.loss, outputs: file.outputs, ..Program::default() };
    let mut extras = ProgramExtras { main: Some(file.extras), ..ProgramExtras::default() };
    program.main = file.block;
    if let Some((startup, file)) = startup.zip(startup_file) {
        if startup.format != Format::Paddle {
            return Err(Error::file(
                startup.path,
                "a startup program must be a .pdmodel, like its main program",
            ));
        }
        let file = file?;
        if file.block.ops.iter().any(|op| op.role == Role::Backward) {
            let message =
                "this is a main program, since it computes gradients; give the startup program here";
            return Err(Error::file(startup.path, message));
        }
        program.startup = file.block;
        extras.startup = Some(file.extras);
    }
    let found = [Companion::Complete, Companion::Partial].map(|companion| companion.find(main.path));
    if let [Some(path), _] = &found {
        program.weights = params::read(path, &program.main)?;
        extras.params_info = jit::read_info(main.path, &program.weights)?;
    } else if let [_, Some(path)] = &found {
        program.weights = read_tensors(path)?;
    }
    program.paddle = Some(pack(&extras));
    Ok((program, found.into_iter().flatten().collect()))
}

fn read_file(source: &Source) -> Result<read::File> {
    read::file(&source.bytes).map_err(|message| {
        let misnamed = !is_program(&source.bytes) && json::is_object(&source.bytes);
        Error::file(
            source.path,
            if misnamed { "this is JSON, not a Paddle program; name it .json" } else { &message },
        )
    })
}

pub(super) fn save(program: &Program, main: &Path, startup: Option<&Path>) -> Result<()> {
    if startup.is_none() && !program.startup.ops.is_empty() {
        let message = format!(
            "Paddle keeps the startup program in a file of its own; name one with {} \
                       (in the library: `save_with_startup`)",
            setting("startup_out")
        );
        return Err(Error::setting(message).context(main.display()));
    }
    let (main_bytes, startup_bytes) = to_bytes(program).map_err(|error| error.context(main.display()))?;
    let mut outputs = Outputs::default();
    stage_weights(&mut outputs, program, main)?;
    if let Some(startup) = startup {
        outputs.stage(startup, |out| out.write_all(&startup_bytes))?;
    }
    outputs.stage(main, |out| out.write_all(&main_bytes))?;
    outputs.commit()
}

/// The main file and the startup file.
pub(crate) fn to_bytes(program: &Program) -> Result<(Vec<u8>, Vec<u8>)> {
    write::files(&*complete::for_paddle(program)?).map_err(Error::program)
}

/// The files beside a `.pdmodel` that can hold its weights.
#[derive(Clone, Copy, PartialEq)]
enum Companion {
    /// `.pdiparams`, which has no names, and so must hold every persistable.
    Complete,
    /// Named weights for some of them; startup initialises the others.
    Partial,
}

impl Companion {
    fn extension(self) -> &'static str {
        match self {
            Self::Complete => "pdiparams",
            Self::Partial => "pdmodel.safetensors",
        }
    }

    fn find(self, main: &Path) -> Option<PathBuf> {
        let spellings = [self.extension().to_owned(), self.extension().to_uppercase()];
        spellings.into_iter().map(|extension| main.with_extension(extension)).find(|path| path.is_file())
    }

    /// The weights in this companion, if they are ones that `program` could have.
    fn weights_for(self, path: &Path, program: &Program) -> Option<super::Tensors> {
        match self {
            Self::Complete => params::read(path, &program.main).ok(),
            Self::Partial => read_tensors(path)
                .ok()
                .filter(|weights| weights.keys().all(|name| program.main.var(name).is_some())),
        }
    }
}

fn stage_weights(outputs: &mut Outputs, program: &Program, main: &Path) -> Result<()> {
    let complete = params::complete(program);
    let wanted = if complete.is_some() { Companion::Complete } else { Companion::Partial };
    let weights = complete.as_ref().unwrap_or(&program.weights);
    for companion in [Companion::Complete, Companion::Partial] {
        let Some(path) = companion.find(main) else { continue };
        let harmless = if weights.is_empty() {
            companion.weights_for(&path, program).is_some()
        } else if companion == wanted {
            // The weights of the program that is being replaced go with it.
            main.exists() || companion.weights_for(&path, program).as_ref() == Some(weights)
        } else {
            wanted == Companion::Complete
        };
        if !harmless {
            let message = format!(
                "{} would be taken for this program's weights, and holds others; move it away, or choose another name",
                path.display()
            );
            return Err(Error::file(main, message));
        }
    }
    if weights.is_empty() {
        return Ok(());
    }
    if is_stream(main) {
        return Err(Error::file(main, "the program's weights are written beside it; name a regular file"));
    }
    let path = wanted.find(main).unwrap_or_else(|| main.with_extension(wanted.extension()));
    if wanted == Companion::Partial {
        return outputs.stage(&path, |out| safetensors::write(out, weights, &Metadata::new()));
    }
    match jit::info_for(program, weights)? {
        Some(pickle) => outputs.stage(&jit::info_path(main), |out| out.write_all(&pickle))?,
        // One that is there describes the weights that are being replaced.
        None => outputs.remove(&jit::info_path(main)),
    }
    outputs.stage(&path, |out| params::write(out, weights))
}
