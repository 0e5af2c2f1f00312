//! Numbers that half precision cannot hold.

use halfpass::Reason;

use super::*;

/// `x` passed through a half matmul that changes nothing, as `h`.
fn in_half() -> Net {
    Net::default().data("x", &[-1, 1]).param("w", &[1, 1], 1.0).op2("matmul_v2", "x", "w", "h")
}

#[test]
fn a_constant_is_neither_clamped_nor_flushed() {
    let large = in_half()
        .op(unary("scale", "h", "y").attr("scale", 30000.0))
        .op2("matmul_v2", "y", "w", "z")
        .sum("z");
    assert_eq!(Run::new(&large.0, &Amp::new(DType::Fp16), &[]).step(&[1.0]).loss, Some(30000.0));

    let tiny = Op::new("fill_constant").output("Out", "epsilon").attr("shape", vec![1]).attr("value", 1e-12);
    let nets = [
        in_half().op(unary("scale", "h", "d").attr("bias", 1e-12)),
        in_half().param("epsilon", &[1], 1e-12).op2("elementwise_add", "h", "epsilon", "d"),
        in_half().op(tiny).op2("elementwise_add", "h", "epsilon", "d"),
        in_half().param("epsilon", &[1], 1e-12).frozen("epsilon").op2("elementwise_add", "h", "epsilon", "d"),
    ];
    for net in nets {
        let mut program =
            net.op2("elementwise_div", "h", "d", "y").op2("matmul_v2", "y", "w", "z").sum("z").0;
        let report = Amp::new(DType::Fp16).apply(&mut program).unwrap();
        let division = report.decisions.iter().find(|decision| decision.op == "elementwise_div").unwrap();
        assert!(matches!(division.reason, Reason::AfterConstant { .. }), "{division}");
        assert_eq!(dtype_of(&program, "z"), DType::Fp16);
        assert_eq!(Run::with(&program, |_| {}).step(&[0.0]).loss, Some(0.0));
    }
}

#[test]
fn an_angle_is_not_rounded() {
    let angle = in_half().op(unary("scale", "x", "angle").attr("scale", 0.37));
    let net = angle.op1("sin", "angle", "wave").op2("matmul_v2", "wave", "w", "z").sum("z");
    let loss = Run::new(&net.0, &Amp::new(DType::Bf16), &[]).step(&[3001.0]).loss.unwrap();
    assert_near(&[loss], &[(3001.0f64 * 0.37).sin()], 1e-2);
}

#[test]
fn reductions_and_losses_run_in_fp32() {
    let mean = in_half().op(unary("reduce_mean", "h", "m").attr("reduce_all", true)).sum("m");
    assert_eq!(Run::new(&mean.0, &Amp::new(DType::Fp16), &[]).step(&[32.0; 4096]).loss, Some(32.0));
    let squared = in_half().op1("square", "h", "s").sum("s");
    assert_eq!(Run::new(&squared.0, &Amp::new(DType::Fp16), &[]).step(&[300.0]).loss, Some(90000.0));
}

#[test]
fn the_ops_after_the_last_sum_stay_fp32() {
    let mut net = in_half().op(unary("reduce_sum", "h", "t").attr("reduce_all", true));
    for _ in 0..20 {
        net = net.op(unary("scale", "t", "t").attr("scale", 1.0));
    }
    net = net.op1("assign", "t", "loss");
    net.0.loss = Some("loss".into());
    assert_eq!(Run::new(&net.0, &Amp::new(DType::Fp16), &[]).step(&[60000.0; 2]).loss, Some(120000.0));
}

#[test]
fn a_variance_neither_overflows_nor_cancels() {
    let cases: [(DType, &[f32], &[f64]); 2] = [
        (DType::Fp16, &[300.0, -300.0], &[1.0, -1.0]),
        (DType::Fp32, &[80000.0, 80001.0, 80002.0, 80003.0], &[-1.3416, -0.4472, 0.4472, 1.3416]),
    ];
    for (dtype, x, expected) in cases {
        let net = Net::default()
            .data("x", &[-1, x.len() as i64])
            .op(unary("cast", "x", "h").attr("out_dtype", dtype));
        let net = net.op(Op::new("layer_norm").input("X", "h").output("Y", "y"));
        assert_near(
            &fetched(&Run::with(&net.0, |options| options.fetch = vec!["y".into()]).step(x), 0),
            expected,
            1e-4,
        );
    }
}

fn casts_round_to_nearest_even(device: DeviceChoice) {
    let (tiny, infinite) = (2f32.powi(-24), f32::INFINITY);
    let cases: [(DType, &[f32], &[f32]); 2] = [
        (DType::Fp16, &[65519.0, 65520.0, 2049.0, tiny, tiny / 2.0], &[65504.0, infinite, 2048.0, tiny, 0.0]),
        (DType::Bf16, &[257.0, 259.0, f32::NAN], &[256.0, 260.0, f32::NAN]),
    ];
    for ((dtype, x, expected), fetch) in cases.into_iter().flat_map(|case| [(case, "h"), (case, "y")]) {
        let net = Net::default()
            .data("x", &[-1])
            .op(unary("cast", "x", "h").attr("out_dtype", dtype))
            .op1("cast", "h", "y");
        // Enough copies to fill a vector and leave a tail.
        let report =
            Run::with(&net.0, |options| (options.device, options.fetch) = (device, vec![fetch.into()]))
                .step(&x.repeat(13));
        let ours: Vec<f32> = fetched(&report, 0).into_iter().map(|value| value as f32).collect();
        assert_eq!(format!("{ours:?}"), format!("{:?}", expected.repeat(13)));
    }
}

#[test]
fn casts_round_to_nearest_even_on_the_cpu() {
    casts_round_to_nearest_even(DeviceChoice::Cpu);
}

#[test]
#[ignore = "needs CUDA"]
fn casts_round_to_nearest_even_on_cuda() {
    casts_round_to_nearest_even(DeviceChoice::Cuda);
}
