//! The weights that lie beside a ProgramDesc or a PIR file.

use std::path::{Path, PathBuf};

use super::wire::{ProgramExtras, pack};
use super::{jit, params};
use crate::error::{Error, Result};
use crate::formats::output::is_stream;
use crate::formats::{Format, Metadata, Outputs, Source, Tensors, read_tensors, safetensors};
use crate::ir::{Opaque, Program};

/// Returns the files of weights. What else `jit.save` wrote beside them becomes the program's extras.
pub(in crate::formats) fn load_weights(program: &mut Program, main: &Path) -> Result<Vec<PathBuf>> {
    let found = [Companion::Complete, Companion::Partial].map(|companion| companion.find(main));
    if let [Some(path), _] = &found {
        program.weights = params::read(path, &program.main)?;
        let params_info = jit::read_info(main, &program.weights)?;
        program.paddle =
            params_info.is_some().then(|| pack(&ProgramExtras { params_info, ..ProgramExtras::default() }));
    } else if let [_, Some(path)] = &found {
        program.weights = read_tensors(path)?;
    }
    Ok(found.into_iter().flatten().collect())
}

/// The program that names the records of a `.pdiparams`.
pub(crate) fn program_beside(weights: &Path) -> Option<PathBuf> {
    let (desc, json) = (weights.with_extension("pdmodel"), weights.with_extension("json"));
    let is_pir =
        |path: &PathBuf| path.is_file() && Source::open(path).is_ok_and(|it| it.format == Format::Pir);
    Some(desc).filter(|path| path.is_file()).or_else(|| Some(json).filter(is_pir))
}

/// The files beside a program that can hold its weights.
#[derive(Clone, Copy, PartialEq)]
enum Companion {
    /// `.pdiparams`, which has no names, and so must hold every persistable.
    Complete,
    /// Named weights for some of them; startup initialises the others.
    Partial,
}

impl Companion {
    fn extension(self, main: &Path) -> &'static str {
        match self {
            Self::Complete => "pdiparams",
            Self::Partial if Format::of_extension(main) == Some(Format::Json) => "json.safetensors",
            Self::Partial => "pdmodel.safetensors",
        }
    }

    fn find(self, main: &Path) -> Option<PathBuf> {
        let spellings = [self.extension(main).to_owned(), self.extension(main).to_uppercase()];
        spellings.into_iter().map(|extension| main.with_extension(extension)).find(|path| path.is_file())
    }

    /// The weights in this companion, if they are ones that `program` could have.
    fn weights_for(self, path: &Path, program: &Program) -> Option<Tensors> {
        match self {
            Self::Complete => params::read(path, &program.main).ok(),
            Self::Partial => read_tensors(path)
                .ok()
                .filter(|weights| weights.keys().all(|name| program.main.var(name).is_some())),
        }
    }
}

/// `extras` are those that [`load_weights`] or the reader left.
pub(super) fn stage_weights(
    outputs: &mut Outputs,
    program: &Program,
    extras: &Opaque,
    main: &Path,
) -> Result<()> {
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
    let path = wanted.find(main).unwrap_or_else(|| main.with_extension(wanted.extension(main)));
    if wanted == Companion::Partial {
        return outputs.stage(&path, |out| safetensors::write(out, weights, &Metadata::new()));
    }
    match jit::info_for(extras, weights)? {
        Some(pickle) => outputs.stage(&jit::info_path(main), |out| out.write_all(&pickle))?,
        // One that is there describes the weights that are being replaced.
        None => outputs.remove(&jit::info_path(main)),
    }
    outputs.stage(&path, |out| params::write(out, weights))
}
