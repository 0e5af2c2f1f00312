//! Puts the step back together: the model, unscaling, and the update on masters, skipped as a whole on overflow.

use super::casts::Model;
use super::options::Settings;
use super::storage::Storage;
use super::store::Storer;
use super::{LossScale, Rounding, scaler};
use crate::collections::HashSet;
use crate::ir::{Block, DType, Op, Rewritten, Role, Training, Var, VarKind};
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
    let changes_update =
        checks || loss_scale.is_some() || !storage.masters.is_empty() || !storage.moments.is_empty();
    training.rewritten = (changes_update || settings.dtype.is_half() || settings.recipe.is_some())
        .then_some(Rewritten { dtype: settings.dtype, update: changes_update });
    if !checks {
        if let Some(loss_scale) = &loss_scale {
            scaler::divide(
                editor,
                gradients.iter().filter(|gradient| gradient.scaled).map(|gradient| gradient.name.as_str()),
                loss_scale,
            );
        }
        return append_on_masters(editor, update, storage, settings, training);
    }

    let model_ops = std::mem::take(&mut editor.program.main.ops);
    let (model_ops, deferred) = defer_state_writes(editor, model_ops);
    editor.program.main.ops = model_ops;
    let found = scaler::check_and_divide(editor, &gradients, loss_scale.as_deref());
    editor.role = Role::Optimize;
    let clean = editor.apply("step_is_clean", unary("logical_not", &found));
    let start = editor.program.main.ops.len();
    deferred.iter().for_each(|(state, pending)| editor.copy(pending, state));
    append_on_masters(editor, update, storage, settings, training);
    make_conditional(editor, start, &clean);
    if let (LossScale::Dynamic(dynamic), Some(loss_scale)) = (&settings.loss_scale, &loss_scale) {
        training.scale_counters = scaler::move_scale(editor, loss_scale, &found, dynamic);
    }
    training.found_infinite = Some(found);
    let originals = phases.gradients.iter().map(|gradient| gradient.name.clone());
    training.gradients = gradients.into_iter().map(|gradient| gradient.name).zip(originals).collect();
}

fn append_on_masters(
    editor: &mut Editor,
    update: Vec<Op>,
    storage: &Storage,
    settings: &Settings,
    training: &mut Training,
) {
    editor.role = Role::Optimize;
    let masters = storage.masters.iter().map(|pair| (pair, storage.masters_last, settings.weight_rounding));
    // To the nearest, a second moment would never decay: a thousandth is less than half of bf16's last bit.
    let moments = storage.moments.iter().map(|pair| (pair, false, Rounding::Stochastic));
    let (mut storer, mut syncs) = (Storer { editor, streams: 0, compensations: Vec::new() }, Vec::new());
    for ((half, wide), lasts, rounding) in masters.chain(moments) {
        if !lasts {
            let ty = storer.editor.ty(half).with_dtype(DType::Fp32);
            storer.editor.program.main.declare(Var::new(wide, VarKind::Temp, ty));
            storer.editor.copy(half, wide);
        }
        syncs.push((wide.as_str(), storer.ops(wide, half, rounding)));
    }
    training.compensations = storer.compensations;
    let main = &mut editor.program.main;
    let temporaries = HashSet::from_iter(syncs.iter().flat_map(|(_, sync)| sync.vars()).map(|var| &var.name));
    main.retain_vars(|var| !temporaries.contains(&var.name));
    let start = main.ops.len();
    main.ops.extend(update);
    append_syncs(main, start, &syncs);
}

/// Ends each block with the syncs of the masters that it writes from `start` on, so that an update which is not due
/// costs none.
fn append_syncs(block: &mut Block, start: usize, syncs: &[(&str, Block)]) {
    let mut written = HashSet::default();
    for op in &mut block.ops[start..] {
        if let ("conditional_block", [body]) = (op.kind.as_str(), &mut op.blocks[..]) {
            append_syncs(body, 0, syncs);
            op.list_outer_variables();
        } else {
            written.extend(op.nested().flat_map(|op| op.outputs.names()).map(str::to_owned));
        }
    }
    for (_, sync) in syncs.iter().filter(|(master, _)| written.contains(*master)) {
        sync.vars().for_each(|var| block.declare(var.clone()));
        block.ops.extend(sync.ops.iter().cloned());
    }
}
