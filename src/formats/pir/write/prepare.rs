//! Spells ops the one way that PIR has for them.

use crate::collections::HashMap;
use crate::error::{Error, Result};
use crate::formats::paddle;
use crate::ir::{Attr, Block, DType, Names, Op, Program, Role, TensorType, Var, VarKind};
use crate::ops::{self, Call, Form};

pub(in crate::formats::pir) fn for_pir(program: &Program) -> Result<Program> {
    let mut program = program.clone();
    let mut names = paddle::declare_all_results(&mut program)?;
    seed_from_loss(&mut program);
    for top in [&mut program.main, &mut program.startup] {
        paddle::check_slices(top, paddle::SLICES_LIKE_PYTHON).map_err(Error::program)?;
        let vars = top.nested_blocks().flat_map(Block::vars);
        let types = vars.filter_map(|var| Some((var.name.clone(), var.ty.clone()?))).collect();
        respell_block(top, &types, &mut names);
    }
    Ok(program)
}

type Types = HashMap<String, TensorType>;

/// Only its seed marks the loss in a PIR file.
fn seed_from_loss(program: &mut Program) {
    let Some(loss) = &program.loss else { return };
    let fits = |name: &str| program.main.ty(name).zip(program.main.ty(loss)).is_some_and(|(a, b)| a == b);
    let is_seed = |op: &Op| {
        op.role == Role::Backward
            && ops::describe(op).is_some_and(|call| call.form() == Form::Constant && !call.is_zero())
            && op.outputs.names().all(fits)
    };
    // An earlier seed starts a gradient that goes into the loss, as a gradient penalty's does.
    let ops = &program.main.ops;
    let after_loss =
        ops.iter().rposition(|op| op.outputs.names().any(|name| name == loss)).unwrap_or_default();
    let Some(seed) = (after_loss..ops.len()).find(|&index| is_seed(&ops[index])) else { return };
    let old = &program.main.ops[seed];
    if let Some([value]) = ops::describe(old).map(|call| (call.def.constants)(&call)).as_deref() {
        let new = Op::new("fill_any_like").input("X", loss).attr("value", *value).with_role(Role::Backward);
        program.main.ops[seed] = Op { outputs: old.outputs.clone(), ..new };
    }
}

fn respell_block(block: &mut Block, types: &Types, names: &mut Names) {
    for mut op in std::mem::take(&mut block.ops) {
        op.blocks.iter_mut().for_each(|inner| respell_block(inner, types, names));
        align_broadcast(&mut op, block, types, names);
        respell(&mut op, types);
        block.ops.push(op);
    }
}

/// PIR broadcasts from the last axis. Only the gradients of the four basic operations know another.
fn align_broadcast(op: &mut Op, block: &mut Block, types: &Types, names: &mut Names) {
    let Some(def) = ops::find(&op.kind).filter(|def| def.default_attr("axis") == Some(&Attr::Int(-1))) else {
        return;
    };
    let operand = |slot: &'static str| Some((slot, types.get(op.inputs.first(slot)?)?));
    let (Some(x), Some(y)) = (operand("X"), operand("Y")) else { return };
    let ((slot, lower), (_, higher)) = if x.1.shape.len() < y.1.shape.len() { (x, y) } else { (y, x) };
    let (axis, rank) = (Call { op, def }.int("axis"), lower.shape.len() as i64);
    let missing = if axis < 0 || rank == 0 { 0 } else { higher.shape.len() as i64 - axis - rank };
    if missing > 0 && def.forward.is_none() {
        let source = op.inputs.first(slot).unwrap_or_default().to_owned();
        let name = names.fresh(&format!("{source}.aligned"));
        let shape = [&lower.shape[..], &vec![1; missing as usize]].concat();
        block.declare(Var::new(&name, VarKind::Temp, TensorType::new(lower.dtype, shape)));
        let unsqueeze = Op::new("unsqueeze2").input("X", source).output("Out", &name).with_role(op.role);
        block.ops.push(unsqueeze.attr("axes", Vec::from_iter(rank..rank + missing)));
        op.inputs.set(slot, [name]);
    }
    if missing == 0 || missing > 0 && def.forward.is_none() {
        op.attrs.remove("axis");
    }
}

fn respell(op: &mut Op, types: &Types) {
    let Some(def) = ops::find(&op.kind) else { return };
    let call = Call { op, def };
    let dtype = op.outputs.first("Out").and_then(|name| types.get(name)).map(|ty| ty.dtype);
    let numbers = (def.constants)(&call);
    match op.kind.as_str() {
        _ if ["dim", "reduce_all"].iter().all(|it| def.default_attr(it).is_some())
            && call.flag("reduce_all") =>
        {
            op.attrs.set("dim", Attr::Ints(Vec::new()));
            op.attrs.remove("reduce_all");
        }
        "fill_constant" | "fill_constant_batch_size_like" if op.attrs.get("str_value").is_some() => {
            numbers.first().into_iter().for_each(|&value| op.attrs.set("value", value));
            op.attrs.remove("str_value");
        }
        "fill_zeros_like" | "fill_any_like" => {
            "fill_any_like".clone_into(&mut op.kind);
            dtype.into_iter().for_each(|dtype| op.attrs.set("dtype", dtype));
        }
        "assign_value" if op.attrs.get("values").is_none() => {
            let whole = op.attrs.get("int64_values").and_then(Attr::as_ints).filter(|it| !it.is_empty());
            op.attrs.0.retain(|(name, _)| !name.ends_with("_values"));
            op.attrs.set(
                "values",
                whole.filter(|_| dtype == Some(DType::Int64)).map_or(numbers.into(), Attr::Longs),
            );
        }
        // PIR's needs the input of the forward op, to which ours has no tie.
        "pad_grad" => {
            let paddings = call.ints("paddings");
            let (before, after): (Vec<_>, Vec<_>) =
                paddings.as_chunks().0.iter().map(|&[a, b]| (a, b)).unzip();
            let ends =
                Vec::from_iter(after.into_iter().map(|it| if it == 0 { i32::MAX.into() } else { -it }));
            let mut slice =
                Op::new("slice").attr("axes", Vec::from_iter(0..ends.len() as i64)).with_role(op.role);
            slice.inputs.set("Input", op.inputs.get("Out@GRAD"));
            slice.outputs.set("Out", op.outputs.get("X@GRAD"));
            *op = slice.attr("starts", before).attr("ends", ends);
        }
        // In Paddle 3, the flat copy of a recurrent layer's weights is never filled.
        "coalesce_tensor" if op.inputs.get("Input") == op.outputs.get("Output") && call.flag("copy_data") => {
            let fused = op.outputs.first("FusedOutput").and_then(|name| Some((name, types.get(name)?)));
            if let Some((name, ty)) = fused {
                let zeros = Op::new("fill_constant").output("Out", name).attr("dtype", ty.dtype);
                *op = zeros.attr("shape", ty.shape.clone()).with_role(op.role);
            }
        }
        // Only beside those weights does Paddle 3's loss differ.
        kind if kind.starts_with("sigmoid_cross_entropy") && !call.has_input("pos_weight") => {
            op.attrs.set("exact_pos_weight", true);
        }
        kind if kind.contains("_interp_v2") => {
            let scale = op.attrs.get("scale").and_then(Attr::as_floats).filter(|scale| !scale.is_empty());
            scale.into_iter().for_each(|scale| op.attrs.set("double_scale", scale));
            op.attrs.remove("scale");
        }
        "truncated_gaussian_random" if op.attrs.get("a").is_none() => {
            let (mean, deviation) = (call.float("mean"), call.float("std"));
            op.attrs.set("a", mean - 2.0 * deviation);
            op.attrs.set("b", mean + 2.0 * deviation);
        }
        _ => {}
    }
}
