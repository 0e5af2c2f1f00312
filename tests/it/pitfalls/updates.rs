//! Clipping, decay, accumulation and optimizer state.

use halfpass::{Role, UpdateRule};

use super::*;

fn with_rule(mut program: Program, adjust: impl FnOnce(&mut UpdateRule)) -> Program {
    let mut rule = UpdateRule::default();
    adjust(&mut rule);
    rule.run(&mut program).unwrap();
    program
}

#[test]
fn decay_acts_once_on_the_unscaled_gradient() {
    for kind in [OptimizerKind::Sgd, OptimizerKind::Momentum] {
        let mut optimizer = Optimizer::new(kind, 0.125);
        optimizer.weight_decay = 0.5;
        let mut program = Net::dot(2.0, 1).minimized(optimizer);
        // Some programs count the decay as part of the backward pass.
        for role in [Role::Optimize, Role::Backward] {
            program.main.ops.iter_mut().filter(|op| op.kind == "sum").for_each(|op| op.role = role);
            let mut run = Run::new(&program, &fp16(1024.0), &[]);
            run.step(&[1.0]);
            assert_eq!(run.get("w"), [1.75]);
        }
    }
}

#[test]
fn clipping_acts_on_the_unscaled_gradient() {
    let program = with_rule(Net::dot(0.0, 2).sgd(1.0), |rule| rule.clip_norm = Some(1.0));
    let mut run = Run::new(&program, &fp16(1024.0), &[]);
    assert_eq!(run.step(&[3.0, 4.0]).grad_norm, Some(5.0));
    assert_near(&run.get("w.master"), &[-0.6, -0.8], 1e-6);
}

#[test]
fn a_large_norm_is_no_overflow() {
    for (amp, gradient, norm) in
        [(fp16(1.0), [300.0, 400.0], 500.0), (Amp::new(DType::Bf16), [3e19, 4e19], 5e19)]
    {
        let program = Net::dot(0.0, 2).sgd(1.0);
        assert!(!Run::new(&program, &amp, &[]).step(&gradient).skipped);
        let mut run = Run::new(&with_rule(program, |rule| rule.clip_norm = Some(1.0)), &amp, &[]);
        assert_near(&[run.step(&gradient).grad_norm.unwrap()], &[norm], 1e-2);
        assert_near(&run.get("w.master"), &[-0.6, -0.8], 1e-2);
    }
}

#[test]
fn accumulation_updates_on_the_mean_of_clean_steps() {
    let program = with_rule(Net::dot(1.0, 1).sgd(0.125), |rule| {
        (rule.accumulate, rule.grad_divisor) = (Some(2), Some(4.0))
    });
    for amp in every_mode().iter().filter(|amp| amp.overflow_check && amp.dtype != Some(DType::Fp32)) {
        let mut run = Run::new(&program, amp, &[]);
        let weights = [4.0, f32::NAN, 12.0, 2.0, 6.0].map(|x| {
            run.step(&[x]);
            run.get("w")[0]
        });
        assert_eq!(weights, [1.0, 1.0, 0.75, 0.75, 0.625], "{amp:?}");
    }
}

#[test]
fn a_clip_of_zero_is_refused() {
    let mut rule = UpdateRule::default();
    rule.clip_norm = Some(0.0);
    assert!(rule.run(&mut Net::dot(1.0, 1).sgd(0.1)).unwrap_err().to_string().contains("`clip_norm`"));
}

#[test]
fn an_unused_parameter_is_left_alone() {
    let program =
        Net::dot(1.0, 1).param("spare", &[3], 5.0).minimized(Optimizer::new(OptimizerKind::AdamW, 0.1));
    let mut run = Run::new(&program, &fp16(128.0), &[]);
    run.step(&[1.0]);
    assert_eq!(run.get("spare"), [5.0; 3]);
    assert_near(&run.get("w.master"), &[0.899], 1e-5);

    let error = Minimize::new(Optimizer::new(OptimizerKind::Sgd, 0.1))
        .run(&mut Net::dot(1.0, 1).frozen("w").0)
        .unwrap_err();
    assert!(error.to_string().contains("nothing to train"), "{error}");
}

#[test]
fn adam_keeps_its_state_in_fp32() {
    let program = Net::dot(1.0, 2).minimized(Optimizer::new(OptimizerKind::Adam, 0.001));
    for level in [Level::O2, Level::O3] {
        let mut run = Run::new(&program, &at(level, fp16(1.0)), &[]);
        run.step(&[0.0, 0.001]);
        assert_near(&run.get("w"), &[1.0, 0.999], 1e-4);
    }
}
