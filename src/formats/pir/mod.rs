//! Paddle 3's PIR, in JSON. Its weights are in a `.pdiparams`, as a ProgramDesc's are.
//!
//! One table translates ops both ways, so that any program can be written as PIR, and a PIR program goes through the
//! same passes as any other. An op that the table lacks is carried as an unknown one, and written back as it came.

mod attr;
mod extras;
mod read;
mod slots;
mod table;
mod types;
mod wire;
mod write;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(super) use self::extras::without_extras;
use self::extras::{Packer, ProgramExtras, unpack};
pub(super) use self::wire::is_program;
use super::{Format, Source, paddle};
use crate::error::{Error, Result};
use crate::ir::{Block, Program, Var};

/// Also returns the file of weights, if there is one.
pub(super) fn load(main: &Source, startup: Option<&Source>) -> Result<(Program, Vec<PathBuf>)> {
    let (version, file) = read_file(main, false)?;
    let mut program = Program { main: file.block, outputs: file.outputs, ..Program::default() };
    read::infer_training(&mut program);
    if let Some(startup) = startup {
        program.startup = read_startup(startup, &program.main)?;
    }
    let files = paddle::load_weights(&mut program, main.path)?;
    let params_info = program.paddle.take().map(Arc::unwrap_or_clone);
    program.paddle = Packer::default().pack(&ProgramExtras { version: Some(version), params_info });
    Ok((program, files))
}

fn read_file(source: &Source, is_startup: bool) -> Result<(i64, read::File)> {
    let read = |(version, top)| Ok((version, read::file(&top, is_startup)?));
    wire::parse(&source.bytes).and_then(read).map_err(|message: String| Error::file(source.path, message))
}

/// The variables of a file's top block.
#[cfg(feature = "run")]
pub(super) fn declarations(source: &Source) -> Result<Block> {
    read_file(source, false).map(|(_, file)| file.block)
}

fn read_startup(source: &Source, main: &Block) -> Result<Block> {
    if source.format != Format::Pir {
        return Err(Error::file(source.path, "a startup program must be PIR, like its main program"));
    }
    let mut block = read_file(source, true)?.1.block;
    if let Some(input) = block.vars().find(|var| var.kind == crate::ir::VarKind::Data) {
        let message = format!(
            "this is a main program, since it is fed `{}`; give the startup program here",
            input.name
        );
        return Err(Error::file(source.path, message));
    }
    let shared = block.vars().filter(|var| var.is_persistable()).filter_map(|var| {
        let own = main.var(&var.name).filter(|own| own.is_persistable())?;
        Some(Var { ty: var.ty.clone(), ..own.clone() })
    });
    Vec::from_iter(shared).into_iter().for_each(|var| block.declare(var));
    Ok(block)
}

pub(super) fn save(program: &Program, main: &Path, startup: Option<&Path>) -> Result<()> {
    paddle::check_startup_is_named(program, main, startup)?;
    let bytes = to_bytes(program).map_err(|error| error.context(main.display()))?;
    let own = unpack::<ProgramExtras>(&program.paddle).map_err(Error::program)?.params_info.map(Arc::new);
    let info = if extras::is_ours(&program.paddle) { &own } else { &program.paddle };
    paddle::write_files(program, info, main, startup, bytes)
}

/// The main file and the startup file.
fn to_bytes(program: &Program) -> Result<[Vec<u8>; 2]> {
    let version = unpack::<ProgramExtras>(&program.paddle).map_err(Error::program)?.version;
    let program = write::for_pir(program)?;
    let print = |top: Result<wire::Block, String>| {
        let fix = "write native JSON instead";
        let top =
            top.map_err(|why| Error::program(format!("this cannot be written as PIR: {why}; {fix}")))?;
        Ok::<_, Error>(wire::print(top, version.unwrap_or(wire::VERSION)))
    };
    Ok([print(write::main(&program))?, print(write::startup(&program))?])
}
