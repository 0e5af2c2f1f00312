//! Adds what Paddle insists on and a native program may leave out.

use std::borrow::Cow;

use indexmap::IndexSet;

use super::jit;
use crate::collections::HashSet;
use crate::error::{Error, Result};
use crate::ir::{Attr, Block, DType, Names, Op, Program, TensorType, Var, VarKind};
use crate::ops::{self, Call};
use crate::verify::declare_temporaries;

/// A program that is wholly from Paddle needs nothing, and is written even if it would not verify.
pub(super) fn for_paddle(program: &Program) -> Result<Cow<'_, Program>> {
    refuse_newer_ops(program)?;
    if is_complete(&program.main) && is_complete(&program.startup) {
        return Ok(Cow::Borrowed(program));
    }
    let mut program = program.clone();
    let mut names = declare_all_results(&mut program)?;
    jit::restore_output_scales(&mut program, &mut names);
    complete_ops(&mut program.main, &[], &mut names)?;
    complete_ops(&mut program.startup, &[], &mut names)?;
    Ok(Cow::Owned(program))
}

/// Gives ops the results that Paddle's kernels write in any case, and declares all. Returns the names in use.
pub(in crate::formats) fn declare_all_results(program: &mut Program) -> Result<Names> {
    let mut names = Names::of(program);
    let main_sides = add_side_outputs(&mut program.main, &mut names);
    let startup_sides = add_side_outputs(&mut program.startup, &mut names);
    if !declares_outputs(&program.main) || !declares_outputs(&program.startup) {
        declare_temporaries(program)?;
    }
    declare_shared(program);
    for (top, sides) in [(&mut program.main, main_sides), (&mut program.startup, startup_sides)] {
        // A side output that holds nothing may get no type from the shape rule.
        for name in sides.into_iter().filter(|name| top.var(name).is_none()).collect::<Vec<_>>() {
            top.declare(Var::new(name, VarKind::Temp, TensorType::new(DType::Fp32, [-1])));
        }
    }
    Ok(names)
}

/// Attributes that Paddle 2 would ignore, although they change the result.
const NEWER_ATTRS: [(&str, &str); 9] = [
    ("adam", "amsgrad"),
    ("cumprod", "exclusive"),
    ("cumprod", "reverse"),
    ("kldiv_loss", "log_target"),
    ("max_pool", "partial_windows"),
    ("sigmoid_cross_entropy", "exact_pos_weight"),
    ("thresholded_relu", "value"),
    ("truncated_gaussian_random", "a"),
    ("", "double_scale"),
];

fn refuse_newer_ops(program: &Program) -> Result<()> {
    let ops = program.main.nested_ops().chain(program.startup.nested_ops());
    for op in ops.filter(|op| op.paddle.is_none()) {
        let is_set = |(kind, name): &&(&str, &str)| {
            let matters = *name != "exact_pos_weight" || op.inputs.first("pos_weight").is_some();
            let value = op.attrs.get(name).filter(|_| op.kind.starts_with(kind) && matters);
            value.is_some_and(|value| *name == "a" || value.as_float() != Some(0.0))
        };
        let what = match NEWER_ATTRS.iter().find(is_set) {
            Some((_, name)) => format!(" with `{name}`"),
            None if op.kind == "einsum" && op.inputs.get("Operands").len() > 2 => {
                " of over two operands".into()
            }
            None if ops::find(&op.kind).is_some_and(|def| !def.is_in_paddle2) => String::new(),
            None => continue,
        };
        let message =
            format!("a .pdmodel cannot hold the op `{}`{what}; write a .json file instead", op.kind);
        return Err(Error::program(message));
    }
    Ok(())
}

fn is_complete(top: &Block) -> bool {
    top.nested_ops().all(|op| op.paddle.is_some()) && declares_outputs(top)
}

fn declares_outputs(top: &Block) -> bool {
    let inner: HashSet<&str> =
        top.nested_blocks().skip(1).flat_map(Block::vars).map(|var| var.name.as_str()).collect();
    let mut outputs = top.nested_ops().filter(|op| op.blocks.is_empty()).flat_map(|op| op.outputs.names());
    outputs.all(|name| top.var(name).is_some() || inner.contains(name))
}

/// Returns the new variables.
fn add_side_outputs(top: &mut Block, names: &mut Names) -> Vec<String> {
    let mut added = Vec::new();
    let mut complete = |op: &mut Op| {
        let Some(def) = ops::find(&op.kind).filter(|_| op.paddle.is_none()) else { return };
        for slot in def.outputs.iter().filter(|slot| slot.side) {
            if (Call { op, def }).wants(&slot.name) {
                continue;
            }
            // Paddle updates state in place: `MeanOut` must be the variable in `Mean`.
            let updated = slot.name.strip_suffix("Out").and_then(|input| op.inputs.first(input));
            let stem = format!("{}.{}", op.outputs.names().next().unwrap_or(&op.kind), slot.name);
            // A list has one for each operand.
            let count = if slot.list { op.inputs.names().count() } else { 1 };
            let fresh = |_| added.push_mut(names.fresh(&stem)).clone();
            let filled =
                updated.map_or_else(|| (0..count).map(fresh).collect(), |name| vec![name.to_owned()]);
            op.outputs.set(&slot.name, filled);
        }
    };
    top.ops.iter_mut().for_each(|op| op.visit_mut(&mut complete));
    added
}

/// In Paddle, startup has its own declarations of the persistables that it initialises.
fn declare_shared(program: &mut Program) {
    let used = program.startup.nested_ops().flat_map(|op| op.inputs.names().chain(op.outputs.names()));
    let shared =
        used.filter(|name| program.startup.var(name).is_none()).filter_map(|name| program.main.var(name));
    for var in shared.cloned().collect::<Vec<_>>() {
        program.startup.declare(var);
    }
}

/// `outer` holds the blocks around this one, innermost first.
fn complete_ops(block: &mut Block, outer: &[&Block], names: &mut Names) -> Result<()> {
    let mut ops = std::mem::take(&mut block.ops);
    for op in &mut ops {
        let scopes = [&[&*block], outer].concat();
        op.blocks.iter_mut().try_for_each(|inner| complete_ops(inner, &scopes, names))?;
        if op.kind == "cast" && op.paddle.is_none() && op.attrs.get("in_dtype").is_none() {
            let source =
                op.inputs.first("X").and_then(|name| scopes.iter().find_map(|scope| scope.var(name)));
            if let Some(dtype) = source.and_then(Var::dtype) {
                op.attrs.set("in_dtype", dtype);
            }
        }
        name_blocks(op)?;
        if op.kind == "conditional_block" && op.paddle.is_none() {
            list_outer_variables(op, &scopes);
            if op.outputs.first("Scope").is_none() {
                let name = names.fresh("conditional_block.scope");
                op.outputs.set("Scope", [&name]);
                block.declare(Var {
                    name,
                    kind: VarKind::Temp,
                    ty: None,
                    stop_gradient: false,
                    paddle: None,
                });
            }
        }
    }
    block.ops = ops;
    Ok(())
}

fn name_blocks(op: &mut Op) -> Result<()> {
    let is_named = op.attrs.iter().any(|(_, value)| matches!(value, Attr::Block(_) | Attr::Blocks(_)));
    match op.blocks.len() {
        1 if !is_named => op.attrs.set("sub_block", Attr::Block(0)),
        count @ 2.. if !is_named => {
            let kind = &op.kind;
            return Err(Error::program(format!(
                "an op of type `{kind}` has {count} blocks; give it attributes of type `block` that name them"
            )));
        }
        _ => {}
    }
    Ok(())
}

/// Paddle frees or reorders what a `conditional_block` uses unless its slots list it.
fn list_outer_variables(op: &mut Op, scopes: &[&Block]) {
    let listed = |names: &[String]| names.iter().cloned().collect::<IndexSet<String>>();
    let (mut read, mut written) = (listed(op.inputs.get("Input")), listed(op.outputs.get("Out")));
    let is_outer = |name: &&str| {
        op.blocks.iter().all(|inner| inner.var(name).is_none())
            && scopes.iter().any(|scope| scope.var(name).is_some())
    };
    let mut written_so_far = HashSet::default();
    for inner in op.blocks.iter().flat_map(|block| &block.ops) {
        let earlier = inner.inputs.names().filter(is_outer).filter(|name| !written_so_far.contains(name));
        read.extend(earlier.map(str::to_owned));
        written_so_far.extend(inner.outputs.names());
        written.extend(inner.outputs.names().filter(is_outer).map(str::to_owned));
    }
    op.inputs.set("Input", read);
    op.outputs.set("Out", written);
}
