//! The forward pass as evaluation runs it.

use super::dropout;
use super::edit::{Editor, unary};
use super::guard::defer_state_writes;
use crate::collections::HashMap;
use crate::ir::graph::DefUse;
use crate::ir::{Block, Dialect, Op, Program, Role};
use crate::ops::{self, Call, Form};
use crate::text;

/// The forward ops, with running statistics and no dropout. Running the block changes no state.
pub(crate) fn forward_only(program: &Program) -> Block {
    let is_update = |role: Role| matches!(role, Role::Optimize | Role::Backward);
    let graph = DefUse::of(&program.main);
    let mut keep = vec![false; program.main.ops.len()];
    // A forward op that reads a temporary of the backward pass or the update has nothing to compute from.
    for (index, op) in program.main.ops.iter().enumerate() {
        let available = |value| {
            let is_state = program.main.var(graph.name(value)).is_some_and(|var| var.is_persistable());
            is_state || graph.writer(value).is_none_or(|write| keep[write.op.0])
        };
        keep[index] = !is_update(op.role)
            && graph.reads(crate::ir::graph::OpId(index)).iter().all(|read| available(read.value));
    }
    let mut ops: Vec<_> =
        program.main.ops.iter().zip(keep).filter(|(_, keep)| *keep).map(|(op, _)| op.clone()).collect();
    for op in &mut ops {
        op.visit_mut(&mut |op| {
            if ops::find(&op.kind).is_some_and(|def| has_modes(Call { op, def })) {
                op.attrs.set("is_test", true);
                op.attrs.remove("trainable_statistics");
            }
        });
    }
    let mut scratch = Program { main: program.main.clone(), ..Program::default() };
    let (ops, _) = defer_state_writes(&mut Editor::new(&mut scratch, Role::Forward), ops);
    scratch.main.ops = ops;
    let results = results(program, &scratch.main).map(str::to_owned).collect();
    dropout::switch_off(&mut scratch, &results);
    scratch.main
}

/// The ops that still draw random numbers in evaluation, each as its result and its type.
pub(crate) fn random_in_evaluation(program: &Program) -> Vec<String> {
    let draws = |op: &&Op| ops::describe(op).is_some_and(|call| call.def.random && !has_modes(call));
    if !program.main.nested_ops().any(|op| draws(&op)) {
        return Vec::new();
    }
    let block = forward_only(program);
    let graph = DefUse::of(&block);
    let behind = graph.ops_behind(results(program, &block).filter_map(|name| graph.last_value(name)));
    let used = block.ops.iter().zip(behind).filter(|(_, behind)| *behind).flat_map(|(op, _)| op.nested());
    let describe = |op: &Op| format!("`{}` ({})", op.outputs.names().next().unwrap_or_default(), op.kind);
    used.filter(draws).map(describe).collect()
}

/// For a program that trains, says which of its layers were saved in eval mode, and so do not act as in training.
pub(crate) fn eval_mode_note(program: &Program) -> Option<String> {
    if !program.has_role(Role::Backward) {
        return None;
    }
    let forward = program.main.nested_ops().filter(|op| op.role == Role::Forward);
    let calls = forward.filter_map(|op| Some(Call { op, def: ops::find(&op.kind)? }));
    let (mut dropouts, mut norms, mut is_onnx) = (0, 0, false);
    for call in calls.filter(|&call| has_modes(call)) {
        let is_test = call.flag("is_test");
        if call.def.random {
            dropouts += usize::from(is_test && call.float("dropout_prob") > 0.0);
        } else if call.form() == Form::Norm {
            // In Paddle, `use_global_stats` alone is the author's wish. In ONNX it is how the model was exported.
            let is_frozen_node = call.op.is_from(Dialect::Onnx) && call.flag("use_global_stats");
            norms += usize::from(is_frozen_node || is_test && !call.flag("trainable_statistics"));
            is_onnx |= is_frozen_node;
        }
    }
    let kinds = [
        (dropouts, "dropout op", "nothing is dropped"),
        (norms, "batch norm op", "the running statistics do not move"),
    ];
    let (layers, effects): (Vec<String>, Vec<&str>) = (kinds.into_iter().filter(|(count, ..)| *count > 0))
        .map(|(count, kind, effect)| (text::count(count as u64, kind), effect))
        .unzip();
    let advice = match is_onnx {
        true => {
            "export the model in training mode; PyTorch needs `dynamo=False, training=TrainingMode.TRAINING, \
             do_constant_folding=False`"
        }
        false => {
            "build the model after `paddle.enable_static()` and save its program with `paddle.static.save`; \
             `paddle.jit.save` writes eval mode even after `train()`"
        }
    };
    let verb = if dropouts + norms == 1 { "is" } else { "are" };
    let (layers, effects) = (layers.join(" and "), effects.join(" and "));
    (dropouts + norms > 0).then(|| {
        format!("{layers} {verb} in eval mode, so in training {effects}. If that is not meant, {advice}")
    })
}

fn has_modes(call: Call) -> bool {
    call.def.default_attr("is_test").is_some()
}

/// The loss and the outputs, or without them what the last op writes.
fn results<'a>(program: &'a Program, block: &'a Block) -> impl Iterator<Item = &'a str> {
    let last = block.ops.last().filter(|_| program.loss.is_none() && program.outputs.is_empty());
    let named = program.loss.iter().chain(&program.outputs).map(String::as_str);
    named.chain(last.into_iter().flat_map(|op| op.outputs.names()))
}

/// Adds ops that compute `loss` once more, with zeros in place of the terms `left_out`, and returns their result.
pub(crate) fn append_loss_without(block: &mut Block, loss: &str, left_out: &[String]) -> Option<String> {
    let mut scratch = Program { main: std::mem::take(block), ..Program::default() };
    let mut editor = Editor::new(&mut scratch, Role::Forward);
    let mut copies: HashMap<String, String> = HashMap::default();
    for op in std::mem::take(&mut editor.program.main.ops) {
        let written: Vec<String> = op.outputs.names().map(str::to_owned).collect();
        if op.blocks.is_empty() && op.inputs.names().any(|name| copies.contains_key(name)) {
            let mut copy = op.clone();
            copy.inputs.apply(&copies);
            copies.extend(written.iter().map(|name| (name.clone(), editor.temp(name, editor.ty(name)))));
            copy.outputs.apply(&copies);
            editor.push(copy);
        } else {
            written.iter().for_each(|name| drop(copies.remove(name)));
        }
        editor.program.main.ops.push(op);
        for name in written.into_iter().filter(|name| left_out.contains(name)) {
            let zeros = editor.apply(&name, unary("fill_any_like", &name));
            copies.insert(name, zeros);
        }
    }
    *block = scratch.main;
    copies.remove(loss)
}

/// Adds ops for the place of the first largest value along an axis, and for that value, and returns their names.
pub(crate) fn append_winners(block: &mut Block, scores: &str, axis: i64) -> [String; 2] {
    let mut scratch = Program { main: std::mem::take(block), ..Program::default() };
    let mut editor = Editor::new(&mut scratch, Role::Forward);
    let ops =
        [unary("arg_max", scores).attr("axis", axis), unary("reduce_max", scores).attr("dim", vec![axis])];
    let names = ops.map(|op| {
        let name = editor.names.fresh(&format!("{scores}.{}", op.kind));
        editor.push(op.output("Out", &name));
        name
    });
    *block = scratch.main;
    names
}
