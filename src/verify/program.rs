//! Checks of what a program declares, apart from its ops.

use super::fault;
use crate::collections::HashSet;
use crate::error::{Fault, suggest};
use crate::ir::{EMPTY, Program, Role, Var, VarKind};

pub(super) fn check_declarations(program: &Program, faults: &mut Vec<Fault>, warnings: &mut Vec<Fault>) {
    for (title, top) in [("startup", &program.startup), ("main", &program.main)] {
        for var in top.nested_blocks().flat_map(|block| block.vars()) {
            faults.extend(
                declaration_fault(var)
                    .map(|message| fault(format!("{title} variable `{}`", var.name), message)),
            );
        }
    }
    check_shared(program, faults, warnings);
    check_weights(program, faults);
    if program.record.as_ref().is_some_and(|record| record.edited_in_file) {
        let message = "the file was edited after this record was written, so it is ignored and the training \
                       variables are found from the ops; remove the key";
        warnings.push(fault("key `training`", message.to_owned()));
    }
}

fn declaration_fault(var: &Var) -> Option<String> {
    let shape = var.ty.as_ref().map_or(&[][..], |ty| &ty.shape);
    if var.name.is_empty() || var.name == EMPTY {
        Some("this name stands for no variable; choose another".to_owned())
    } else if shape.iter().any(|&size| size < -1) {
        Some(format!("its shape is {shape:?}; an axis has a size of 0 or more, or -1 if the data decides it"))
    } else if var.kind == VarKind::Param && shape.contains(&-1) {
        Some(format!("its shape is {shape:?}; give every axis of a parameter a size"))
    } else {
        None
    }
}

fn check_shared(program: &Program, faults: &mut Vec<Fault>, warnings: &mut Vec<Fault>) {
    let model_ops = program.main.nested_ops().filter(|op| matches!(op.role, Role::Forward | Role::Backward));
    let used: HashSet<&str> = model_ops.flat_map(|op| op.inputs.names()).collect();
    for var in program.main.vars().filter(|var| var.is_persistable()) {
        let (Some(ours), Some(shared)) = (&var.ty, program.startup.var(&var.name)) else { continue };
        let Some(theirs) = &shared.ty else {
            let message = format!("it is {ours} in main but no tensor in startup; declare it alike in both");
            faults.push(fault(format!("variable `{}`", var.name), message));
            continue;
        };
        if ours.dtype == theirs.dtype && ours.shape_agrees(theirs) {
            continue;
        }
        let optimizer_state = var.kind == VarKind::State && !used.contains(var.name.as_str());
        let (place, found) =
            (format!("variable `{}`", var.name), format!("it is {ours} in main but {theirs} in startup"));
        if optimizer_state && ours.shape_agrees(theirs) && ours.dtype.is_float() && theirs.dtype.is_float() {
            warnings.push(fault(place, format!("{found}; the rewrite makes it fp32 in both")));
        } else {
            faults.push(fault(place, format!("{found}; declare it alike in both")));
        }
    }
}

fn check_weights(program: &Program, faults: &mut Vec<Fault>) {
    for (name, tensor) in &program.weights {
        let message = match program.main.var(name).filter(|var| var.is_persistable()).map(|var| &var.ty) {
            None => {
                let known =
                    program.main.vars().filter(|var| var.is_persistable()).map(|var| var.name.as_str());
                format!("the program has no such parameter or state{}", suggest(name, known))
            }
            Some(Some(ty))
                if !ty.shape_agrees(&tensor.ty()) || ty.dtype.is_float() != tensor.dtype().is_float() =>
            {
                format!(
                    "it is {}, but the variable is {ty}; use the weights that belong to this program",
                    tensor.ty()
                )
            }
            Some(_) => continue,
        };
        faults.push(fault(format!("weight `{name}`"), message));
    }
}
