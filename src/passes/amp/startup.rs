//! Gives persistables their new dtypes and masters: in both programs' declarations, in startup's ops and in the weights.

use super::storage::Storage;
use crate::collections::{HashMap, HashSet};
use crate::ir::{DType, Program, Var, VarKind};
use crate::passes::edit::{Editor, cast, retype, retype_attrs};

pub(super) fn rewrite(editor: &mut Editor, storage: &Storage) {
    let startup = &editor.program.startup;
    let mut writes: HashMap<&str, usize> = HashMap::default();
    startup
        .nested_ops()
        .flat_map(|op| op.outputs.names())
        .for_each(|name| *writes.entry(name).or_default() += 1);
    let read: HashSet<&str> = startup.nested_ops().flat_map(|op| op.inputs.names()).collect();
    let fills = startup.ops.iter().enumerate().filter(|(_, op)| op.kind == "fill_constant");
    let fills: HashMap<&str, usize> =
        fills.filter_map(|(index, op)| Some((op.outputs.first("Out")?, index))).collect();

    let mut changes = Vec::new();
    for var in editor.program.main.vars().filter(|var| var.is_persistable()) {
        let name = var.name.as_str();
        let (Some(dtype), Some(old)) = (storage.pinned(name), startup.var(name).unwrap_or(var).dtype())
        else {
            continue;
        };
        let only_filled = var.kind == VarKind::State && writes.get(name) == Some(&1) && !read.contains(name);
        let fill = fills.get(name).copied().filter(|_| only_filled);
        changes.push(Change {
            name: name.to_owned(),
            old,
            dtype,
            initialised: writes.contains_key(name),
            fill,
        });
    }

    let (mut aliases, mut casts) = (HashMap::default(), Vec::new());
    for Change { name, old, dtype, initialised, fill } in changes {
        let master = storage.lasting_master(&name);
        master.inspect(|master| declare_master(editor.program, &name, master));
        let program = &mut *editor.program;
        if let Some(weight) =
            program.weights.get(&name).filter(|weight| master.is_some() || weight.dtype() != dtype).cloned()
        {
            program.weights.extend(master.map(|master| (master.to_owned(), weight.cast(DType::Fp32))));
            program.convert_weight(&name, weight, dtype);
        }
        retype(&mut program.main, &name, dtype);
        retype(&mut program.startup, &name, dtype);
        if let Some(fill) = fill {
            // Filling optimizer state directly keeps a value such as 0.999 from passing through half precision.
            retype_attrs(&mut program.startup.ops[fill], DType::is_float, dtype);
        } else if initialised {
            // The initialiser keeps its dtype, so that a master starts from the unrounded value.
            let source = match master {
                _ if old == dtype => name.clone(),
                Some(master) if old == DType::Fp32 => master.to_owned(),
                _ => {
                    let ty = editor.ty(&name).with_dtype(old);
                    let source = editor.names.fresh(&format!("{name}.initial"));
                    editor.program.startup.declare(Var::new(&source, VarKind::Temp, ty));
                    source
                }
            };
            let targets =
                master.map(|master| (master, DType::Fp32)).into_iter().chain([(name.as_str(), dtype)]);
            casts.extend(
                targets
                    .filter(|(target, _)| *target != source)
                    .map(|(target, dtype)| cast(&source, old, target, dtype)),
            );
            aliases.insert(name, source);
        }
    }
    editor.program.startup.ops.iter_mut().for_each(|op| op.rename_all(&aliases));
    editor.program.startup.ops.extend(casts);
}

struct Change {
    name: String,
    /// The dtype that startup's ops give it.
    old: DType,
    dtype: DType,
    initialised: bool,
    /// The one `fill_constant` that is all startup does with this state.
    fill: Option<usize>,
}

/// Declares `master` in both programs: fp32, with the parameter's other properties.
pub(super) fn declare_master(program: &mut Program, param: &str, master: &str) {
    let widened = |var: &Var| Var {
        name: master.to_owned(),
        ty: var.ty.as_ref().map(|ty| ty.with_dtype(DType::Fp32)),
        ..var.clone()
    };
    if let Some(var) = program.main.var(param) {
        program.startup.declare(widened(program.startup.var(param).unwrap_or(var)));
        program.main.declare(widened(var));
    }
}
