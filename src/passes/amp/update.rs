//! Puts the step back together: the model, unscaling, and the update on masters, skipped as a whole on overflow.

use super::casts::Model;
use super::options::Settings;
use super::storage::Storage;
use super::{LossScale, scaler};
use crate::collections::HashSet;
use crate::ir::{DType, Op, Rewritten, Role, Training, Var, VarKind};
use crate::passes::edit::{Editor, cast, retype_attrs, unary, widen};
use crate::passes::guard::{defer_state_writes, make_conditional};
use crate::passes::phases::Phases;

pub(super) fn assemble(
    editor: &mut Editor,
    model: Model,
    mut update: Vec<Op>,
    phases: &Phases,
    storage: &Storage,
    settings: &Settings,
    training: &mut Training,
) {
    let Model { ops, vars, seed, gradients, aliases, late_outputs, .. } = model;
    if let Some(seed) = seed {
        training.seed = ops[seed].outputs.names().next().map(str::to_owned);
    }
    for name in training.learning_rate.iter_mut().chain(&mut training.grad_norm) {
        aliases.get(name).into_iter().for_each(|alias| name.clone_from(alias));
    }
    training.masters = storage.masters.clone().into_iter().filter(|_| storage.masters_last).collect();
    editor.program.main.ops = ops;
    vars.into_iter().for_each(|var| editor.program.main.declare(var));
    for op in &mut update {
        op.rename_all(&aliases);
        // Nothing in the update stays half.
        retype_attrs(op, DType::is_half, DType::Fp32);
        op.blocks.iter_mut().for_each(widen);
    }
    for output in &late_outputs {
        let narrow = cast(&aliases[output], DType::Fp32, output, editor.ty(output).dtype);
        update.push(narrow.with_role(Role::Optimize));
    }

    let initial = match settings.loss_scale {
        LossScale::None => None,
        LossScale::Static(scale) => Some(scale),
        LossScale::Dynamic(dynamic) => Some(dynamic.range()[1]),
    };
    let loss_scale = seed
        .zip(initial)
        .filter(|_| !gradients.is_empty())
        .map(|(seed, initial)| scaler::scale_seed(editor, seed, initial, training));
    let checks = settings.overflow_check && !gradients.is_empty();
    let changes_update = checks || loss_scale.is_some() || !storage.masters.is_empty();
    training.rewritten = (changes_update || settings.dtype.is_half())
        .then_some(Rewritten { dtype: settings.dtype, update: changes_update });
    if !checks {
        if let Some(loss_scale) = &loss_scale {
            scaler::divide(
                editor,
                gradients.iter().filter(|gradient| gradient.scaled).map(|gradient| gradient.name.as_str()),
                loss_scale,
            );
        }
        return append_on_masters(editor, update, storage);
    }

    let model_ops = std::mem::take(&mut editor.program.main.ops);
    let (model_ops, deferred) = defer_state_writes(editor, model_ops);
    editor.program.main.ops = model_ops;
    let found = scaler::check_and_divide(editor, &gradients, loss_scale.as_deref());
    editor.role = Role::Optimize;
    let clean = editor.apply("step_is_clean", unary("logical_not", &found));
    let start = editor.program.main.ops.len();
    deferred.iter().for_each(|(state, pending)| editor.copy(pending, state));
    append_on_masters(editor, update, storage);
    make_conditional(editor, start, &clean);
    if let (LossScale::Dynamic(dynamic), Some(loss_scale)) = (&settings.loss_scale, &loss_scale) {
        training.scale_counters = scaler::move_scale(editor, loss_scale, &found, dynamic);
    }
    training.found_infinite = Some(found);
    let originals = phases.gradients.iter().map(|gradient| gradient.name.clone());
    training.gradients = gradients.into_iter().map(|gradient| gradient.name).zip(originals).collect();
}

fn append_on_masters(editor: &mut Editor, mut update: Vec<Op>, storage: &Storage) {
    editor.role = Role::Optimize;
    let mut syncs = Vec::new();
    for (param, master) in &storage.masters {
        let ty = editor.ty(param);
        if !storage.masters_last {
            editor.program.main.declare(Var::new(master, VarKind::Temp, ty.with_dtype(DType::Fp32)));
            editor.copy(param, master);
        }
        syncs.push((master.as_str(), cast(master, DType::Fp32, param, ty.dtype).with_role(Role::Optimize)));
    }
    append_syncs(&mut update, &syncs);
    editor.program.main.ops.extend(update);
}

/// Ends each list of ops with the sync casts of the masters that it writes, so that an update which is not due costs none.
fn append_syncs(ops: &mut Vec<Op>, syncs: &[(&str, Op)]) {
    let mut written = HashSet::default();
    for op in ops.iter_mut() {
        if let ("conditional_block", [body]) = (op.kind.as_str(), &mut op.blocks[..]) {
            append_syncs(&mut body.ops, syncs);
            op.list_outer_variables();
        } else {
            written.extend(op.nested().flat_map(|op| op.outputs.names()).map(str::to_owned));
        }
    }
    ops.extend(syncs.iter().filter(|(master, _)| written.contains(*master)).map(|(_, sync)| sync.clone()));
}
