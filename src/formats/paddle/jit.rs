//! What `paddle.jit.load` needs of an export, beyond a valid program.

use std::path::{Path, PathBuf};

use super::wire::{ParamsInfo, ProgramExtras, unpack};
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Result};
use crate::formats::{Tensors, limits, read_bytes};
use crate::ir::{Names, Op, Opaque, Program, Var, VarKind};

/// An export ends in one `scale` by 1 for each output, whose result has a name that starts with this.
const OUTPUT_PREFIX: &str = "save_infer_model/";

fn is_output_name(name: &str) -> bool {
    name.strip_prefix(OUTPUT_PREFIX).is_some_and(|rest| rest.starts_with("scale_"))
}

/// `jit.load` deletes each `scale` whose result is named like an output, and returns their inputs in program order.
/// So where a pass has put a cast after one, those ops take other names, and new ones end the program.
pub(super) fn restore_output_scales(program: &mut Program, names: &mut Names) {
    let outputs: Vec<&String> = program.outputs.iter().filter(|name| is_output_name(name)).collect();
    let scales = program.main.ops.iter().filter(|op| op.kind == "scale");
    let deleted = scales.filter_map(|op| op.outputs.first("Out")).filter(|name| is_output_name(name));
    if deleted.eq(outputs.iter().map(|name| name.as_str()))
        || !super::boundary::is_forward_only(&program.main)
    {
        return;
    }
    let old: Vec<Var> = program
        .main
        .vars()
        .filter(|var| var.kind == VarKind::Temp && is_output_name(&var.name))
        .cloned()
        .collect();
    let mut aliases = HashMap::default();
    for var in old {
        let name = names.fresh(&var.name[OUTPUT_PREFIX.len()..]);
        aliases.insert(var.name.clone(), name.clone());
        program.main.declare(Var { name, ..var });
    }
    program.main.ops.iter_mut().for_each(|op| op.rename_all(&aliases));
    let kept: HashSet<&String> = outputs.iter().copied().collect();
    program.main.retain_vars(|var| !aliases.contains_key(&var.name) || kept.contains(&var.name));
    for (output, source) in outputs.into_iter().filter_map(|name| Some((name, aliases.get(name)?))) {
        program.main.ops.push(Op::new("scale").input("X", source).output("Out", output));
    }
}

/// Where `jit.save` pickles each weight's key in the `state_dict`, and whether it is trainable.
pub(super) fn info_path(main: &Path) -> PathBuf {
    main.with_extension("pdiparams.info")
}

/// That file, if it lies beside `main`. It is carried along and never unpickled.
pub(super) fn read_info(main: &Path, weights: &Tensors) -> Result<Option<ParamsInfo>> {
    let path = info_path(main);
    if !path.is_file() {
        return Ok(None);
    }
    let pickle = Some(read_bytes(&path, limits::PROGRAM_BYTES)?);
    Ok(Some(ParamsInfo { pickle, weights: weights.keys().cloned().collect() }))
}

/// The file that came with the program, unless it lacks one of `weights`, for which `jit.load` would refuse it.
pub(super) fn info_for(extras: &Opaque, weights: &Tensors) -> Result<Option<bytes::Bytes>> {
    let extras = unpack::<ProgramExtras>(extras).map_err(Error::program)?;
    let Some(info) = extras.and_then(|extras| extras.params_info) else { return Ok(None) };
    let described: HashSet<&String> = info.weights.iter().collect();
    Ok(info.pickle.filter(|_| weights.keys().all(|name| described.contains(name))))
}
