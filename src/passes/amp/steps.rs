//! The master-weight steps on their own, for a program that is already in half precision.
//! They go between [`crate::append_backward`] and the end of the program, around [`crate::append_optimizer`].

use indexmap::IndexMap;

use super::{scaler, startup};
use crate::collections::HashSet;
use crate::error::{Error, Result};
use crate::ir::{Block, DType, Names, Program, Rewritten, Role, VarKind, grad_name};
use crate::passes::edit::{Editor, cast, retype, retype_attrs};
use crate::passes::optimizer::check_pairs;
use crate::passes::{ParamGrad, is_positive, phases, require, training_of};
use crate::verify::declare_temporaries;

/// Appends a `cast` from one variable of `block` to another, with the dtypes that they are declared with.
///
/// # Errors
/// Unless `block` declares both as tensors of one shape.
pub fn append_cast_op(block: &mut Block, from: &str, to: &str, role: Role) -> Result<()> {
    let declared = |name: &str| {
        block
            .ty(name)
            .ok_or_else(|| Error::program(format!("cannot cast `{name}`: declare it in this block first")))
    };
    let (source, target) = (declared(from)?, declared(to)?);
    if !source.shape_agrees(target) {
        return Err(Error::program(format!(
            "cannot cast `{from}` ({source}) to `{to}` ({target}): give them one shape"
        )));
    }
    let op = cast(from, source.dtype, to, target.dtype).with_role(role);
    block.ops.push(op);
    Ok(())
}

/// Declares the fp32 master of a half parameter in both programs, makes startup cast the parameter to it,
/// and returns its name.
///
/// # Errors
/// Unless `param` is a half parameter.
pub fn copy_to_master_param(program: &mut Program, param: &str) -> Result<String> {
    let (mut training, mut names) = (training_of(program), Names::of(program));
    let master = add_master(program, param, &mut names)?;
    // A copy of a parameter that is already being updated would fall behind.
    let is_updated = program.main.nested_ops().any(|op| op.outputs.names().any(|name| name == param));
    if !is_updated && training.masters.iter().all(|(other, _)| other != param) {
        training.masters.push((param.to_owned(), master.clone()));
    }
    program.set_record(training);
    Ok(master)
}

fn add_master(program: &mut Program, param: &str, names: &mut Names) -> Result<String> {
    let half = program
        .main
        .var(param)
        .filter(|var| var.kind == VarKind::Param)
        .and_then(|var| var.dtype())
        .filter(|dtype| dtype.is_half());
    let half = half.ok_or_else(|| {
        Error::program(format!("`{param}` is no fp16 or bf16 parameter, so it needs no master"))
    })?;
    let master = names.fresh(&format!("{param}.master"));
    startup::declare_master(program, param, &master);
    if program.startup.nested_ops().any(|op| op.outputs.names().any(|name| name == param)) {
        program.startup.ops.push(cast(param, half, &master, DType::Fp32));
    }
    if let Some(weight) = program.weights.get(param) {
        program.weights.insert(master.clone(), weight.cast(DType::Fp32));
    }
    Ok(master)
}

/// Gives each half parameter a master and a widened gradient, and returns the pairs for the optimizer.
/// Parameters that are not half, such as batch norm's, stand for themselves.
///
/// The loss's gradient is multiplied by `loss_scale` and every gradient divided by it, so leave the loss unscaled.
///
/// # Errors
/// If the scale is not a positive number, a pair is not a parameter and its gradient, or the step has been done before.
pub fn create_master_params_grads(
    program: &mut Program,
    pairs: &[ParamGrad],
    loss_scale: f64,
) -> Result<Vec<ParamGrad>> {
    require(is_positive(loss_scale), "loss_scale", loss_scale, "a finite number above 0")?;
    declare_temporaries(program)?;
    check_pairs(program, pairs)?;
    let mut training = training_of(program);
    if training.update_is_rewritten() {
        return Err(Error::program(
            "the program is already rewritten for mixed precision; start from the original",
        ));
    }
    let seed = phases::seed_op(program, &training)
        .ok_or_else(|| Error::program("the program has no backward pass; call append_backward first"))?;
    let mut editor = Editor::new(program, Role::Backward);
    let scale = scaler::scale_seed(&mut editor, seed, loss_scale, &mut training);
    widen_seed(&mut editor, seed);
    // The master that the optimizer updates takes the place of an earlier copy.
    let mut recorded: IndexMap<String, String> = training.masters.drain(..).collect();
    let (mut masters, mut dtype) = (Vec::new(), DType::Fp32);
    for pair in pairs {
        let ty = editor.ty(&pair.param);
        let mut pair = pair.clone();
        if ty.dtype.is_half() {
            let master = add_master(editor.program, &pair.param, &mut editor.names)?;
            let grad = editor.temp(&grad_name(&master), ty.with_dtype(DType::Fp32));
            editor.copy(&pair.grad, &grad);
            recorded.insert(pair.param.clone(), master.clone());
            (pair, dtype) = (ParamGrad::new(master, grad), ty.dtype);
        }
        scaler::divide(&mut editor, [pair.grad.as_str()], &scale);
        masters.push(pair);
    }
    training.masters.extend(recorded);
    training.rewritten = Some(Rewritten { dtype, update: true });
    program.set_record(training);
    Ok(masters)
}

/// The scale is never held in half precision, even where the loss is: only the product is rounded.
fn widen_seed(editor: &mut Editor, seed: usize) {
    let ends =
        |op: &crate::ir::Op| Some((op.inputs.first("X")?.to_owned(), op.outputs.first("Out")?.to_owned()));
    let Some((plain, scaled)) = ends(&editor.program.main.ops[seed + 1]) else { return };
    let ty = editor.ty(&scaled);
    if ty.dtype.is_half() {
        let wide = editor.temp(&format!("{scaled}.fp32"), ty.with_dtype(DType::Fp32));
        let main = &mut editor.program.main;
        retype(main, &plain, DType::Fp32);
        retype_attrs(&mut main.ops[seed], DType::is_half, DType::Fp32);
        main.ops[seed + 1].outputs.set("Out", [&wide]);
        main.ops.insert(seed + 2, cast(&wide, DType::Fp32, &scaled, ty.dtype).with_role(Role::Backward));
    }
}

/// Appends the casts from each master back to its parameter. Call it after the optimizer is appended.
///
/// # Errors
/// Unless `masters` is what [`create_master_params_grads`] returned for `pairs`.
pub fn master_param_to_train_param(
    program: &mut Program,
    masters: &[ParamGrad],
    pairs: &[ParamGrad],
) -> Result<()> {
    let training = training_of(program);
    let known: HashSet<(&String, &String)> =
        training.masters.iter().map(|(param, master)| (param, master)).collect();
    let belongs = |(master, pair): (&ParamGrad, &ParamGrad)| {
        master.param == pair.param || known.contains(&(&pair.param, &master.param))
    };
    if masters.len() != pairs.len() || !masters.iter().zip(pairs).all(belongs) {
        return Err(Error::program(
            "the masters do not match the parameters; pass what create_master_params_grads took and returned",
        ));
    }
    let mut synced = masters.iter().zip(pairs).filter(|(master, pair)| master.param != pair.param);
    synced.try_for_each(|(master, pair)| {
        append_cast_op(&mut program.main, &master.param, &pair.param, Role::Optimize)
    })?;
    program.set_record(training);
    Ok(())
}
