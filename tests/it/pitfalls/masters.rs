//! Which weights get masters, and what the masters hold.

use halfpass::{append_backward, append_optimizer, create_master_params_grads, master_param_to_train_param};

use super::*;

/// A convolution, a batch norm, a layer norm and a frozen matmul, under misleading names.
pub(super) fn normed() -> Net {
    let conv =
        Op::new("conv2d").input("Input", "x").input("Filter", "batch_norm_proj.w").output("Output", "c");
    let batch_norm = Op::new("batch_norm").input("X", "c").input("Scale", "gamma").input("Bias", "beta");
    let batch_norm = batch_norm
        .input("Mean", "m")
        .input("Variance", "v")
        .output("MeanOut", "m")
        .output("VarianceOut", "v");
    let layer_norm = Op::new("layer_norm").input("X", "n").input("Scale", "gain").output("Y", "l");
    Net::default()
        .data("x", &[-1, 1, 2, 2])
        .param("batch_norm_proj.w", &[2, 1, 1, 1], 0.5)
        .param("gamma", &[2], 1.0)
        .param("beta", &[2], 0.0)
        .param("gain", &[8], 1.0)
        .param("fixed", &[2, 1], 1.0)
        .frozen("fixed")
        .filled("m", VarKind::State, &[2], 0.0)
        .filled("v", VarKind::State, &[2], 1.0)
        .op(conv)
        .op(batch_norm.output("Y", "n"))
        .op(layer_norm)
        .op2("matmul_v2", "l", "fixed", "y")
        .op1("square", "y", "z")
        .sum("z")
}

#[test]
fn op_and_slot_decide_and_no_master_goes_unused() {
    let mut program = normed().sgd(0.1);
    let report = unchecked(fp16(8.0)).apply(&mut program).unwrap();
    assert_eq!(report.masters, [("batch_norm_proj.w".to_owned(), "batch_norm_proj.w.master".to_owned())]);
    assert_eq!(["gamma", "beta", "gain", "m", "v"].map(|name| dtype_of(&program, name)), [DType::Fp32; 5]);
    assert_eq!(
        ["batch_norm_proj.w", "fixed", "n", "l"].map(|name| dtype_of(&program, name)),
        [DType::Fp16; 4]
    );
    for var in program.main.vars().filter(|var| var.is_persistable()) {
        assert!(
            program.main.ops.iter().any(|op| op.inputs.names().any(|name| name == var.name)),
            "{var} is never read"
        );
    }
}

#[test]
fn a_master_starts_from_the_unrounded_value() {
    let mut run = Run::new(&Net::dot(0.1, 1).sgd(0.0), &fp16(128.0), &[]);
    assert_eq!((run.get("w.master"), run.get("w")), (vec![0.1f32.into()], vec![0.0999755859375]));
}

#[test]
fn small_updates_add_up_only_with_masters() {
    for (level, expected) in [(Level::O1, 0.998046875), (Level::O2, 0.998046875), (Level::O3, 1.0)] {
        let mut run = Run::new(&Net::dot(1.0, 1).sgd(2f64.powi(-13)), &at(level, fp16(128.0)), &[]);
        (0..16).for_each(|_| assert!(!run.step(&[1.0]).skipped));
        assert_eq!(run.get("w"), [expected], "{level}");
    }
}

#[test]
fn a_taken_name_is_left_alone() {
    let program = Net::dot(1.0, 1).filled("w.master", VarKind::State, &[1], 7.0).sgd(0.125);
    let mut run = Run::new(&program, &fp16(128.0), &[]);
    run.step(&[1.0]);
    assert_eq!([run.get("w.master"), run.get("w.master_1"), run.get("w")], [[7.0], [0.875], [0.875]]);
}

#[test]
fn masters_are_not_paired_by_position() {
    let net =
        Net::default().data("x", &[-1, 1]).param("a", &[1, 1], 1.0).frozen("a").param("b", &[1, 1], 2.0);
    let program = net.op2("matmul_v2", "x", "a", "h").op2("matmul_v2", "h", "b", "y").sum("y").sgd(0.125);
    let mut run = Run::new(&program, &fp16(128.0), &[]);
    run.step(&[1.0]);
    assert_eq!([run.get("a"), run.get("b")], [[1.0], [1.875]]);
}

#[test]
fn every_gradient_is_copied_and_cleared_in_every_mode() {
    let net = Net::default().data("x", &[-1, 1]).param("w", &[1, 1], 1.0).param("b", &[], 1.0);
    let program =
        net.op2("matmul_v2", "x", "w", "h").op2("elementwise_add", "h", "b", "y").sum("y").sgd(0.125);
    for amp in every_mode() {
        let mut run = Run::new(&program, &amp, &[]);
        for expected in [0.875, 0.75, 0.625] {
            run.step(&[1.0]);
            assert_eq!([run.get("w"), run.get("b")], [[expected]; 2], "{amp:?}");
        }
    }
}

#[test]
fn an_fp32_op_reads_the_master_and_partial_gradients_sum_wide() {
    let net = Net::default()
        .data("x", &[-1, 1])
        .param("w", &[1, 1], 0.1)
        .op2("matmul_v2", "x", "w", "a")
        .op2("matmul_v2", "x", "w", "b");
    let net =
        net.op1("square", "w", "penalty").op(unary("sum", "a", "y").input("X", "b").input("X", "penalty"));
    let mut run = Run::new(&net.sum("y").sgd(0.0), &fp16(1.0), &["penalty", "w.master@GRAD"]);
    let report = run.step(&[40000.0]);
    assert_eq!(fetched(&report, 0), [f64::from(0.1f32 * 0.1f32)]);
    assert_near(&fetched(&report, 1), &[80000.2], 1e-6);
}

#[test]
fn the_steps_by_hand_do_what_the_pass_does() {
    let mut half =
        Net::default().data("x", &[-1, 1]).op(unary("cast", "x", "h").attr("out_dtype", DType::Fp16));
    half.0.main.declare(Var::new("w", VarKind::Param, TensorType::new(DType::Fp16, [1, 1])));
    let fill = Op::new("fill_constant").output("Out", "w").attr("shape", vec![1, 1]).attr("value", 1.0);
    half.0.startup.ops.push(fill.attr("dtype", DType::Fp16));
    let half = half.op2("matmul_v2", "h", "w", "y").sum("y");
    let optimizer = Optimizer::new(OptimizerKind::Momentum, 2f64.powi(-15));

    let mut by_hand = half.0.clone();
    let pairs = append_backward(&mut by_hand, "loss").unwrap();
    let masters = create_master_params_grads(&mut by_hand, &pairs, 128.0).unwrap();
    append_optimizer(&mut by_hand, &masters, &optimizer).unwrap();
    assert!(master_param_to_train_param(&mut by_hand, &[], &pairs).is_err());
    master_param_to_train_param(&mut by_hand, &masters, &pairs).unwrap();

    let mut runs =
        [Run::with(&by_hand, |_| {}), Run::new(&half.minimized(optimizer), &unchecked(fp16(128.0)), &[])];
    let [ours, theirs] = runs.each_mut().map(|run| {
        (0..8).for_each(|_| drop(run.step(&[1.0])));
        [run.get("w.master"), run.get("w")]
    });
    assert!(ours == theirs && ours[1][0] < 1.0, "{ours:?} {theirs:?}");
}
