//! Gives a half-precision network fp32 master weights, one named step at a time.
//!
//!     cargo run --no-default-features --example master_weights

use halfpass::{
    Builder, DType, Init, Optimizer, OptimizerKind, Program, Result, Role, TensorType, Var, VarKind,
    append_backward, append_cast_op, append_optimizer, copy_to_master_param, create_master_params_grads,
    master_param_to_train_param, verify,
};

fn main() -> Result<()> {
    print!("{}", with_masters()?);
    Ok(())
}

fn half_network() -> Result<Program> {
    let net = Builder::new();
    let x = net.data("x", DType::Fp32, &[-1, 8]).cast(DType::Fp16);
    let projection = net.param("projection", DType::Fp16, &[8, 16], Init::Xavier);
    net.freeze("projection");
    let prediction = x.matmul(projection).batch_norm("norm").relu().linear("out", 1);
    net.loss(prediction.mse(net.data("y", DType::Fp32, &[-1, 1])));
    net.finish()
}

fn with_masters() -> Result<Program> {
    let mut program = half_network()?;
    let pairs = append_backward(&mut program, "loss")?;

    // Each trained half parameter gets a master and a widened gradient. Batch norm's are fp32 already.
    let masters = create_master_params_grads(&mut program, &pairs, 128.0)?;
    append_optimizer(&mut program, &masters, &Optimizer::new(OptimizerKind::Sgd, 0.05))?;
    master_param_to_train_param(&mut program, &masters, &pairs)?;

    // Those two steps are made of two smaller ones. This one gives the frozen weight an fp32 copy...
    copy_to_master_param(&mut program, "projection")?;
    // ...and this one adds a single cast, here to hand the prediction out in fp32.
    program.main.declare(Var::new("prediction", VarKind::Temp, TensorType::new(DType::Fp32, [-1, 1])));
    append_cast_op(&mut program.main, "out", "prediction", Role::Forward)?;
    program.outputs.push("prediction".to_owned());

    verify(&program)?;
    Ok(program)
}

#[test]
fn the_optimizer_updates_masters_and_norm_parameters() {
    let program = with_masters().unwrap();
    let updated: Vec<&str> = program.main.ops.iter().filter_map(|op| op.outputs.first("ParamOut")).collect();
    assert_eq!(updated, ["norm.weight", "norm.bias", "out.weight.master", "out.bias.master"]);
    assert_eq!(program.main.var("projection.master").and_then(Var::dtype), Some(DType::Fp32));
}
