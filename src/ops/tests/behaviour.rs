//! What Paddle cannot judge: random numbers, empty tensors, half-precision masters, and messages.

use super::table::{Job, mismatch};
use crate::ir::{DType, Op, Tensor};

fn tensor(dtype: DType, shape: &[usize], values: &[f64]) -> Tensor {
    Tensor::from_values(dtype, shape, values.iter().copied().cycle().take(shape.iter().product())).unwrap()
}

fn fp32(shape: &[usize], values: &[f64]) -> Tensor {
    tensor(DType::Fp32, shape, values)
}

/// A job in which each variable is named after its slot.
fn job(op: Op, inputs: &[(&str, Tensor)], outputs: &[&str]) -> Job {
    let op = inputs.iter().fold(op, |op, (slot, _)| op.input(slot, *slot));
    let op = outputs.iter().fold(op, |op, slot| op.output(slot, *slot));
    Job {
        ops: vec![op],
        feed: inputs.iter().map(|(slot, value)| ((*slot).to_owned(), value.clone())).collect(),
    }
}

fn fetch(job: &Job, name: &str) -> Vec<f64> {
    job.run(&[name.to_owned()]).unwrap()[0].to_f64()
}

fn refusal(op: Op, inputs: &[(&str, Tensor)], output: &str) -> String {
    job(op, inputs, &[output]).run(&[output.to_owned()]).unwrap_err().to_string()
}

#[test]
fn samples_follow_their_distributions() {
    let normal = |x: f64| 0.5 + 0.5 * libm::erf((x - 1.0) / 2.0 / std::f64::consts::SQRT_2);
    let gaussian = |kind| Op::new(kind).attr("mean", 1.0).attr("std", 2.0);
    let distributions: [(Op, &dyn Fn(f64) -> f64); 3] = [
        (Op::new("uniform_random").attr("min", -1.0).attr("max", 3.0), &|x| (x + 1.0) / 4.0),
        (gaussian("gaussian_random"), &normal),
        (gaussian("truncated_gaussian_random"), &|x| {
            (normal(x) - normal(-3.0)) / (normal(5.0) - normal(-3.0))
        }),
    ];
    for (op, share_below) in distributions {
        let kind = op.kind.clone();
        let mut samples = fetch(&job(op.attr("shape", vec![100, 100]), &[], &["Out"]), "Out");
        samples.sort_by(f64::total_cmp);
        let gaps = samples.iter().enumerate().map(|(rank, &x)| (share_below(x) - rank as f64 / 1e4).abs());
        // The Kolmogorov-Smirnov bound for 10000 samples, at the level 0.001.
        assert!(gaps.fold(0.0, f64::max) < 0.0195, "{kind}");
        assert!(share_below(samples[0]) >= 0.0 && share_below(samples[9999]) <= 1.0, "{kind}");
    }
}

#[test]
fn dropout_masks_depend_on_position_alone() {
    let dropout =
        Op::new("dropout").attr("dropout_prob", 0.25).attr("dropout_implementation", "upscale_in_train");
    let of = |dtype| job(dropout.clone(), &[("X", tensor(dtype, &[40, 100], &[3.0]))], &["Out", "Mask"]);
    let mut plain = of(DType::Fp32);
    let mask = fetch(&plain, "Mask");
    assert!((mask.iter().sum::<f64>() / 4000.0 - 0.75).abs() < 0.025);
    assert_eq!(fetch(&plain, "Out"), Vec::from_iter(mask.iter().map(|kept| kept * 4.0)));
    assert_eq!(fetch(&of(DType::Fp16), "Mask"), mask);

    let grad = Op { kind: "dropout_grad".to_owned(), ..dropout.clone() };
    plain.ops.push(grad.input("Mask", "Mask").input("Out@GRAD", "X").output("X@GRAD", "grad"));
    assert_eq!(fetch(&plain, "grad"), fetch(&plain, "Out"));

    let mut transposed =
        job(Op::new("transpose2").attr("axis", vec![1, 0]), &[("X", fp32(&[100, 40], &[3.0]))], &["Out"]);
    transposed.ops.push(dropout.input("X", "Out").output("Out", "dropped").output("Mask", "Mask"));
    assert_eq!(fetch(&transposed, "Mask"), mask);
}

#[test]
fn sums_over_nothing_are_zero() {
    let product =
        job(Op::new("matmul_v2"), &[("X", fp32(&[2, 0], &[])), ("Y", fp32(&[0, 1], &[]))], &["Out"]);
    assert_eq!(fetch(&product, "Out"), [0.0; 2]);
    assert_eq!(fetch(&job(Op::new("reduce_sum"), &[("X", fp32(&[0, 3], &[]))], &["Out"]), "Out"), [0.0; 3]);
    let inputs = [
        ("W", fp32(&[2, 1], &[1.0])),
        ("Ids", tensor(DType::Int64, &[0], &[])),
        ("Out@GRAD", fp32(&[0, 1], &[])),
    ];
    assert_eq!(fetch(&job(Op::new("lookup_table_v2_grad"), &inputs, &["W@GRAD"]), "W@GRAD"), [0.0; 2]);
}

#[test]
fn adaptive_max_windows_overlap() {
    let pool = Op::new("pool2d").attr("pooling_type", "max").attr("adaptive", true).attr("ksize", vec![1, 2]);
    let image = fp32(&[1, 1, 2, 5], &[1.0, 2.0, 8.0, 3.0, 4.0, 9.0, 0.0, 0.0, 0.0, 7.0]);
    assert_eq!(fetch(&job(pool, &[("X", image)], &["Out"]), "Out"), [9.0, 8.0]);
}

#[test]
fn a_sum_of_thousands_stays_wide_until_the_end() {
    let sum = (0..4096).fold(Op::new("sum"), |op, _| op.input("X", "X"));
    let job = job(sum, &[("X", tensor(DType::Bf16, &[1], &[1.0 + 1.0 / 128.0]))], &["Out"]);
    assert_eq!(fetch(&job, "Out"), [DType::Bf16.round(4097.0 * (1.0 + 1.0 / 128.0))]);
}

#[test]
fn a_large_mean_does_not_cancel_the_variance() {
    let (row, normal) = ([80000.0, 80001.0, 80002.0, 80003.0], [-1.3416, -0.4472, 0.4472, 1.3416]);
    let layer = job(Op::new("layer_norm"), &[("X", fp32(&[1, 4], &row))], &["Y"]);
    let inputs = [("X", fp32(&[4, 1], &row)), ("Mean", fp32(&[1], &[0.0])), ("Variance", fp32(&[1], &[1.0]))];
    for job in [layer, job(Op::new("batch_norm"), &inputs, &["Y"])] {
        assert_eq!(mismatch(&fp32(&[4], &fetch(&job, "Y")), &fp32(&[4], &normal), 1e-4), None);
    }
}

#[test]
fn batch_norm_of_a_large_input_is_exact_even_if_its_first_rows_are_unlike_the_rest() {
    const ROWS: usize = 1 << 17;
    let value =
        |at: usize| 80000.0 + (at % 7) as f64 + if at < ROWS / 8 { 500.0 * (at % 2) as f64 } else { 0.0 };
    let (values, start) = (Vec::from_iter((0..2 * ROWS).map(value)), fp32(&[2], &[0.0]));
    let inputs = [("X", fp32(&[ROWS, 2], &values)), ("Mean", start.clone()), ("Variance", start)];
    let job = job(Op::new("batch_norm").attr("momentum", 0.0f32), &inputs, &["Y", "MeanOut", "VarianceOut"]);
    let [means, variances] = ["MeanOut", "VarianceOut"].map(|name| fetch(&job, name));
    for channel in 0..2 {
        let column = || values.iter().skip(channel).step_by(2);
        let mean = column().sum::<f64>() / ROWS as f64;
        let variance = column().map(|x| (x - mean).powi(2)).sum::<f64>() / ROWS as f64;
        assert!((means[channel] - mean).abs() < 0.01, "{means:?}");
        assert!((variances[channel] / variance - 1.0).abs() < 1e-4, "{variances:?}, not {variance}");
    }
}

#[test]
fn layer_norm_takes_half_parameters() {
    let half = |shape, values| tensor(DType::Fp16, shape, values);
    let inputs =
        [("X", half(&[1, 2], &[300.0, -300.0])), ("Scale", half(&[2], &[2.0])), ("Bias", half(&[2], &[1.0]))];
    assert_eq!(fetch(&job(Op::new("layer_norm"), &inputs, &["Y"]), "Y"), [3.0, -1.0]);
}

#[test]
fn a_master_keeps_what_its_half_parameter_cannot() {
    let half = tensor(DType::Fp16, &[1], &[1.0]);
    let rate = 2f64.powi(-13);
    let inputs = [
        ("Param", half.clone()),
        ("Grad", half),
        ("LearningRate", fp32(&[], &[rate])),
        ("MasterParam", fp32(&[1], &[1.0])),
    ];
    let job = job(Op::new("sgd").attr("multi_precision", true), &inputs, &["ParamOut", "MasterParamOut"]);
    assert_eq!((fetch(&job, "ParamOut"), fetch(&job, "MasterParamOut")), (vec![1.0], vec![1.0 - rate]));
}

#[test]
fn lr_ratio_multiplies_the_learning_rate() {
    let step = |rate: f64, ratio: f64| {
        let slots = ["Param", "Grad", "Moment1", "Moment2", "Beta1Pow", "Beta2Pow"];
        let inputs =
            [&slots.map(|slot| (slot, fp32(&[1], &[0.5])))[..], &[("LearningRate", fp32(&[], &[rate]))]]
                .concat();
        let outputs = ["ParamOut", "Moment1Out", "Moment2Out", "Beta1PowOut", "Beta2PowOut"];
        fetch(
            &job(Op::new("adamw").attr("with_decay", true).attr("lr_ratio", ratio), &inputs, &outputs),
            "ParamOut",
        )
    };
    assert_eq!(step(0.5, 0.25), step(0.125, 1.0));
}

#[test]
fn a_quotient_that_overflows_is_found() {
    let found = |scale| {
        let inputs = [("X", tensor(DType::Fp16, &[2], &[1.0, -40000.0])), ("Scale", fp32(&[1], &[scale]))];
        fetch(&job(Op::new("check_finite_and_unscale"), &inputs, &["Out", "FoundInfinite"]), "FoundInfinite")
            [0]
    };
    assert_eq!([found(1.0), found(0.5), found(0.0)], [0.0, 1.0, 1.0]);
}

#[test]
fn str_value_is_exact() {
    let filled = |dtype: DType, text: &str| {
        let op = Op::new("fill_constant").attr("dtype", dtype).attr("str_value", text);
        job(op, &[], &["Out"]).run(&["Out".to_owned()]).unwrap()[0].bytes().to_vec()
    };
    assert_eq!(filled(DType::Int64, "9007199254740993"), 9007199254740993i64.to_le_bytes());
    assert_eq!(filled(DType::Fp64, "0.1"), 0.1f64.to_le_bytes());
}

#[test]
fn an_index_out_of_range_fails_the_step() {
    let (table, indices) = (fp32(&[2, 3], &[0.5]), tensor(DType::Int64, &[2, 1], &[1.0, 3.0]));
    for (kind, data, index, output) in [
        ("lookup_table_v2", "W", "Ids", "Out"),
        ("gather", "X", "Index", "Out"),
        ("take_along_axis", "Input", "Index", "Result"),
        ("softmax_with_cross_entropy", "Logits", "Label", "Loss"),
    ] {
        let message = refusal(Op::new(kind), &[(data, table.clone()), (index, indices.clone())], output);
        assert!(message.contains(index) && message.contains("row 1"), "{kind}: {message}");
    }
}

#[test]
fn refusals_name_the_variables_and_the_fix() {
    let (x, y) = (("X", fp32(&[2, 3], &[1.0])), ("Y", fp32(&[2, 2], &[1.0])));
    let (one, both) = ([x.clone()], [x, y]);
    let messages = [
        refusal(Op::new("matmul_v2"), &both, "Out"),
        refusal(Op::new("elementwise_add"), &both, "Out"),
        refusal(Op::new("reshape2").attr("shape", vec![4, -1]), &one, "Out"),
        refusal(Op::new("softmax").attr("axis", 2), &one, "Out"),
        refusal(Op::new("pool2d").attr("pooling_type", "max"), &one, "Out"),
        refusal(Op::new("dropout").attr("dropout_prob", 1.5), &one, "Out"),
        refusal(Op::new("relu").attr("Scale_x", 2.0), &one, "Out"),
        refusal(Op::new("swish").attr("beta", 2.0), &one, "Out"),
    ];
    insta::with_settings!({ snapshot_path => "../../../snapshots", prepend_module_to_snapshot => false }, {
        insta::assert_snapshot!("op_refusals", messages.join("\n\n"));
    });
}
