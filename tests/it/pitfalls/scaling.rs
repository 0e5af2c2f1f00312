//! Loss scaling, the overflow check and the scaler.

use halfpass::{DynamicScale, ErrorKind, Schedule};

use super::*;

fn dynamic(dtype: DType, adjust: impl FnOnce(&mut DynamicScale)) -> Amp {
    let (mut amp, mut scale) = (Amp::new(dtype), DynamicScale::default());
    adjust(&mut scale);
    amp.loss_scale = Some(LossScale::Dynamic(scale));
    amp
}

/// The scale after each step of a pattern in which `X` overflows.
fn scales(amp: &Amp, pattern: &str) -> Vec<f64> {
    let mut run = Run::new(&Net::dot(1.0, 1).sgd(0.0), amp, &[]);
    let step = |mark| {
        let report = run.step(&[if mark == 'X' { f32::INFINITY } else { 1.0 }]);
        assert_eq!(report.skipped, mark == 'X');
        report.loss_scale.unwrap()
    };
    pattern.chars().map(step).collect()
}

#[test]
fn every_scale_is_divided_out() {
    for amp in [0.5, 1.0, 128.0].into_iter().flat_map(|scale| [fp16(scale), unchecked(fp16(scale))]) {
        let mut run = Run::new(&Net::dot(1.0, 1).sgd(0.125), &amp, &[]);
        run.step(&[1.0]);
        assert_eq!(run.get("w"), [0.875], "{amp:?}");
    }
}

#[test]
fn the_divisor_is_the_scale_and_not_the_scaled_loss() {
    for (initial, expected) in [(1.0, 0.5), (0.0, -0.5)] {
        let mut run = Run::new(&Net::dot(initial, 1).sgd(0.125), &fp16(128.0), &[]);
        run.step(&[4.0]);
        assert_eq!(run.get("w"), [expected]);
    }
}

#[test]
fn the_loss_and_the_scale_stay_fp32() {
    let program = rewritten(&Net::dot(2.0, 1).sgd(0.125), &fp16(32768.0));
    assert_eq!(
        ["loss", "loss@GRAD", "loss_scaling_0"].map(|name| dtype_of(&program, name)),
        [DType::Fp32; 3]
    );
    let report = Run::with(&program, |_| {}).step(&[1.0]);
    assert_eq!((report.loss, report.skipped), (Some(2.0), false));
}

#[test]
fn gradients_are_unscaled_in_fp32() {
    let net = Net::default().data("x", &[-1, 1]).param("w", &[1, 1], 1.0).op2("matmul_v2", "x", "w", "y");
    let program = net.op(unary("scale", "y", "z").attr("scale", 2f32.powi(-13))).sum("z").sgd(0.0);
    for amp in [fp16(1024.0), unchecked(fp16(1024.0))] {
        let report = Run::new(&program, &amp, &["w.master@GRAD", "w@GRAD"]).step(&[2f32.powi(-13)]);
        assert_eq!([fetched(&report, 0), fetched(&report, 1)], [[2f64.powi(-26)], [2f64.powi(-16)]]);
    }
}

#[test]
fn one_bad_element_skips_the_step_without_a_dynamic_scale() {
    let program = Net::dot(1.0, 37).sgd(0.125);
    for amp in [fp16(128.0), Amp::new(DType::Bf16), at(Level::O1, Amp::new(DType::Bf16))] {
        for bad in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN] {
            let mut run = Run::new(&program, &amp, &[]);
            assert!(run.step(&[&[1.0; 36][..], &[bad]].concat()).skipped);
            assert_eq!(run.get("w"), [1.0; 37]);
        }
    }
}

#[test]
fn a_skipped_step_changes_no_state() {
    for kind in [OptimizerKind::Sgd, OptimizerKind::Momentum, OptimizerKind::Adam, OptimizerKind::AdamW] {
        let mut optimizer = Optimizer::new(kind, 0.1);
        (optimizer.weight_decay, optimizer.schedule) = (0.5, Schedule::Cosine(10));
        for level in [Level::O1, Level::O2, Level::O3] {
            let program = rewritten(&masters::normed().minimized(optimizer.clone()), &at(level, fp16(8.0)));
            let mut run = Run::with(&program, |_| {});
            let state = |run: &mut Run| {
                Vec::from_iter(
                    program.main.vars().filter(|var| var.is_persistable()).map(|var| run.get(&var.name)),
                )
            };
            let initial = state(&mut run);
            assert!(!run.step(&[1.0, 2.0, 4.0, 3.0]).skipped);
            let before = state(&mut run);
            assert!(run.step(&[1.0, 2.0, 1e6, 3.0]).skipped);
            assert_eq!(state(&mut run), before);
            assert_ne!(before, initial);
            assert_ne!(run.get("m"), [0.0; 2]);
        }
    }
}

#[test]
fn the_schedule_counts_only_applied_steps() {
    let mut optimizer = Optimizer::new(OptimizerKind::Sgd, 0.5);
    optimizer.schedule = Schedule::Linear(8);
    let program = rewritten(&Net::dot(2.0, 1).minimized(optimizer), &fp16(1.0));
    for fusion in [true, false] {
        let mut run = Run::with(&program, |options| options.fusion = fusion);
        let skipped = [1.0, 1e6, 1.0, 1.0, 1.0].map(|x| run.step(&[x]).skipped);
        assert_eq!(skipped, [false, true, false, false, false]);
        assert_eq!(
            [run.get("lr_step_0"), run.get("w")],
            [[4.0], [2.0 - 0.5 * (8.0 + 7.0 + 6.0 + 5.0) / 8.0]]
        );
    }
}

const PATTERN: &str = "...X..XX...X.X...";

#[test]
fn the_scale_moves_as_torch_moves_it() {
    let amp = dynamic(DType::Fp16, |scale| (scale.init, scale.window) = (Some(1024.0), 3));
    let expected =
        [1024, 1024, 2048, 1024, 1024, 1024, 512, 256, 256, 256, 512, 256, 256, 128, 128, 128, 256];
    assert_eq!(scales(&amp, PATTERN), expected.map(f64::from));
}

#[test]
fn a_delayed_back_off_moves_the_scale_as_paddle_does() {
    let amp =
        dynamic(DType::Fp16, |scale| (scale.init, scale.window, scale.backoff_after) = (Some(1024.0), 3, 2));
    let expected = [
        1024, 1024, 2048, 2048, 2048, 2048, 2048, 1024, 1024, 1024, 2048, 2048, 2048, 2048, 2048, 2048, 4096,
    ];
    assert_eq!(scales(&amp, PATTERN), expected.map(f64::from));
}

#[test]
fn the_floor_is_a_setting_and_may_be_below_one() {
    for (min, expected) in [(Some(1.0), [2.0, 1.0, 1.0, 1.0]), (None, [2.0, 1.0, 0.5, 0.25])] {
        assert_eq!(
            scales(&dynamic(DType::Fp16, |scale| (scale.init, scale.min) = (Some(4.0), min)), "XXXX"),
            expected
        );
    }
    let mut run =
        Run::new(&Net::dot(0.0, 1).sgd(1e-5), &dynamic(DType::Fp16, |scale| scale.init = Some(2.0)), &[]);
    assert_eq!([0; 3].map(|_| run.step(&[50000.0; 2]).skipped), [true, true, false]);
    assert_near(&run.get("w"), &[-1.0], 1e-3);
}

#[test]
fn the_scale_stays_finite_and_under_its_cap() {
    let uncapped = dynamic(DType::Bf16, |scale| {
        (scale.init, scale.window, scale.max) = (Some(2f64.powi(126)), 1, Some(f64::INFINITY))
    });
    assert_eq!(scales(&uncapped, "..."), [2f64.powi(127); 3]);
    let capped =
        dynamic(DType::Fp16, |scale| (scale.init, scale.window, scale.max) = (Some(512.0), 1, Some(1024.0)));
    assert_eq!(scales(&capped, "..X"), [1024.0, 1024.0, 512.0]);
}

#[test]
fn bad_settings_are_refused_by_name() {
    let cases = [
        ("`loss_scale`", fp16(0.0)),
        ("`loss_scale`", fp16(-1.0)),
        ("`loss_scale`", fp16(f64::NAN)),
        ("`loss_scale`", fp16(1e39)),
        ("`scale_window`", dynamic(DType::Fp16, |scale| scale.window = 0)),
        ("`scale_factor`", dynamic(DType::Fp16, |scale| scale.factor = 0.5)),
        ("`max_scale`", dynamic(DType::Fp16, |scale| (scale.init, scale.max) = (Some(4096.0), Some(1024.0)))),
        ("overflow check", unchecked(Amp::new(DType::Fp16))),
        ("dtype", Amp::new(DType::Int32)),
    ];
    for (name, amp) in cases {
        let error = amp.apply(&mut Net::dot(1.0, 1).sgd(0.1)).unwrap_err();
        assert!(error.kind() == ErrorKind::Setting && error.to_string().contains(name), "{error}");
    }
}
