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
pub(super) mod places;
mod read;
mod roles;
mod slices;
#[cfg(test)]
mod tests;
mod var;
mod weights;
mod wire;
mod write;

use std::path::{Path, PathBuf};

use super::{Format, Outputs, Source, json, pir};
use crate::concurrent::{OPS_WORTH_A_THREAD, both};
use crate::error::{Error, Result};
use crate::ir::{Opaque, Program, Role};
use crate::setting::setting;
pub(super) use complete::declare_all_results;
#[cfg(feature = "run")]
pub(crate) use params::{beside_pdiparams, pdiparams_variables, write_pdiparams};
pub(super) use slices::{SLICES_LIKE_PYTHON, check as check_slices};
pub(super) use var::scope_extras;
pub(super) use weights::load_weights;
pub(crate) use weights::program_beside;
pub(super) use wire::is_program;
use wire::{ProgramExtras, pack, unpack};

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
    let files = load_weights(&mut program, main.path)?;
    let info = unpack::<ProgramExtras>(&program.paddle).map_err(Error::program)?;
    program.paddle = Some(pack(&ProgramExtras { params_info: info.and_then(|it| it.params_info), ..extras }));
    Ok((program, files))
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

pub(super) fn check_startup_is_named(program: &Program, main: &Path, startup: Option<&Path>) -> Result<()> {
    if startup.is_some() || program.startup.ops.is_empty() {
        return Ok(());
    }
    let message = format!(
        "Paddle keeps the startup program in a file of its own; name one with {} \
         (in Rust: `save_with_startup` or `save_pir`)",
        setting("startup_out")
    );
    Err(Error::setting(message).context(main.display()))
}

pub(super) fn save(program: &Program, main: &Path, startup: Option<&Path>) -> Result<()> {
    check_startup_is_named(program, main, startup)?;
    let plain = pir::without_extras(program).map_err(|why| Error::program(why).context(main.display()))?;
    let program = plain.as_ref().unwrap_or(program);
    let (main_bytes, startup_bytes) = to_bytes(program).map_err(|error| error.context(main.display()))?;
    write_files(program, &program.paddle, main, startup, [main_bytes, startup_bytes])
}

/// Replaces the weights, the startup file and the main file together. `extras` holds what else `jit.save` wrote.
pub(super) fn write_files(
    program: &Program,
    extras: &Opaque,
    main: &Path,
    startup: Option<&Path>,
    [main_bytes, startup_bytes]: [Vec<u8>; 2],
) -> Result<()> {
    let mut outputs = Outputs::default();
    weights::stage_weights(&mut outputs, program, extras, main)?;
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
