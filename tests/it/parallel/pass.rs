//! What the pass writes, and what a single process makes of it.

use halfpass::{
    Amp, Average, DType, DataParallel, LossScale, Op, Pass, PassManager, Program, Role, UpdateRule,
};

use super::{CASE, ONE, with_rows};
use crate::judge::{PaddleChecks, for_paddle, load_case};
use crate::support::{Sandbox, assert_close, fixture};

fn parallel(case: &str, accumulate: Option<u32>, amp: Option<Amp>, adjust: fn(&mut DataParallel)) -> Program {
    let (mut program, mut rule, mut pass) = (load_case(case), UpdateRule::default(), DataParallel::new(2));
    rule.accumulate = accumulate;
    adjust(&mut pass);
    let passes = amp.into_iter().fold(PassManager::new().with(rule), PassManager::with);
    passes.with(pass).run(&mut program).unwrap();
    program
}

fn fp16() -> Option<Amp> {
    Some(Amp::new(DType::Fp16))
}

fn unchecked() -> Option<Amp> {
    let mut amp = Amp::new(DType::Fp16);
    (amp.loss_scale, amp.overflow_check) = (Some(LossScale::Static(128.0)), false);
    Some(amp)
}

fn places(ops: &[Op], kind: &str) -> Vec<usize> {
    (0..ops.len()).filter(|&index| ops[index].kind == kind).collect()
}

fn reduced_dtypes(program: &Program) -> Vec<DType> {
    let reductions = program.main.ops.iter().filter(|op| op.kind == "c_allreduce_sum");
    reductions.map(|op| program.main.var(op.inputs.first("X").unwrap()).unwrap().dtype().unwrap()).collect()
}

#[test]
fn gradients_are_summed_in_fp32_before_they_are_unscaled() {
    for (amp, unscale) in [(fp16(), "check_finite_and_unscale"), (unchecked(), "elementwise_div")] {
        let program = parallel("mlp", None, amp, |_| {});
        let ops = &program.main.ops;
        assert_eq!(reduced_dtypes(&program), [DType::Fp32]);
        assert!(places(ops, "c_allreduce_sum")[0] < places(ops, unscale)[0], "{program}");
        let broadcast = places(&program.startup.ops, "c_broadcast");
        assert_eq!(broadcast.len(), program.params().count());
    }
}

#[test]
fn small_buckets_leave_while_the_backward_pass_goes_on() {
    let program =
        parallel("mlp", None, fp16(), |pass| (pass.bucket_bytes, pass.reduce_dtype) = (0, DType::Bf16));
    assert_eq!(reduced_dtypes(&program), vec![DType::Bf16; load_case("mlp").params().count()]);
    let ops = &program.main.ops;
    let last_product = ops.iter().rposition(|op| op.kind.contains("mul") && op.kind.ends_with("_grad"));
    assert!(places(ops, "c_allreduce_sum")[1] < last_product.unwrap(), "{program}");
}

#[test]
fn accumulation_reduces_the_flag_every_step_and_the_gradients_once_an_update() {
    let program = parallel("mlp", Some(4), fp16(), |_| {});
    let body = |ops: &[Op]| ops[places(ops, "conditional_block")[0]].blocks[0].ops.clone();
    let (step, clean) = (&program.main.ops, body(&program.main.ops));
    let counts = |ops: &[Op]| ["c_allreduce_max", "c_allreduce_sum"].map(|kind| places(ops, kind).len());
    assert_eq!([counts(step), counts(&clean), counts(&body(&clean))], [[1, 0], [0, 0], [0, 1]]);
}

#[test]
fn a_program_that_reduces_gets_no_second_set() {
    let once = parallel("mlp", Some(2), fp16(), |_| {});
    let mut twice = once.clone();
    DataParallel::new(2).run(&mut twice).unwrap();
    assert_eq!(once, twice);
}

#[test]
fn the_rewrite_keeps_existing_reductions_in_fp32_and_ahead_of_the_check() {
    for role in [Role::Backward, Role::Forward, Role::Optimize] {
        let mut program = Program::load(fixture("parallel/fleet.json")).unwrap();
        program.main.ops.iter_mut().filter(|op| op.kind.starts_with("c_")).for_each(|op| op.role = role);
        PassManager::new().with(Amp::new(DType::Fp16)).with(DataParallel::new(2)).run(&mut program).unwrap();
        let ops = &program.main.ops;
        assert_eq!(reduced_dtypes(&program), [DType::Fp32; 2], "{program}");
        assert!(places(ops, "c_allreduce_sum")[1] < places(ops, "check_finite_and_unscale")[0], "{program}");
    }
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_accepts_what_the_pass_writes() {
    let adjustments: [fn(&mut DataParallel); 4] = [
        |_| {},
        |pass| (pass.bucket_bytes, pass.divide_before, pass.reduce_dtype) = (0, true, DType::Fp16),
        |pass| (pass.average, pass.divide_before) = (Average::None, true),
        |pass| pass.average = Average::By("label".into()),
    ];
    let mut checks = PaddleChecks::new();
    for (index, adjust) in adjustments.into_iter().enumerate() {
        checks.add(format!("fp32 {index}"), &parallel("mlp", None, None, adjust), &[]);
        checks.add(
            format!("unchecked {index}"),
            &parallel("convbn", None, unchecked().map(for_paddle), adjust),
            &[],
        );
        checks.add(
            format!("accumulating {index}"),
            &parallel("mlp", Some(3), fp16().map(for_paddle), adjust),
            &[],
        );
    }
    checks.add("encoder", &parallel("encoder", None, fp16().map(for_paddle), |_| {}), &[]);
    checks.accepted();
}

#[test]
fn a_single_process_trains_a_program_for_several_like_the_original() {
    let sandbox = Sandbox::with("paddle/mlp");
    let (amp, run) = ("--dtype fp16 --init-scale 128", "--batch-size 32 --steps 3 --device cpu");
    let expected = sandbox.run(&format!("{CASE} {run} {amp}")).ok().column("loss");
    let alone = sandbox.run(&format!("{CASE} {run} {amp} --world-size 1 --bucket-mb 0")).ok();
    assert_eq!(alone.column("loss"), expected);

    let files = "-o four.pdmodel --startup-out four-startup.pdmodel";
    sandbox.run(&format!("rewrite main.pdmodel --startup startup.pdmodel {amp} --world-size 4 {files}")).ok();
    let written = CASE.replace("main.", "four.").replace("startup.", "four-startup.");
    assert_close(&sandbox.run(&format!("{written} {run}")).ok().column("loss"), &expected, 1e-6, "loss");
}

#[test]
fn flags_that_contradict_or_do_nothing_are_refused() {
    let sandbox = with_rows(&[1.0; 4]);
    for (flags, phrase) in [
        ("--world-size 0", "at least 1"),
        ("--world-size 2 --batch-size 3", "a batch of 3 does not divide among 2 ranks"),
        ("--bucket-mb 4", "--bucket-mb does nothing without --world-size"),
        ("--world-size 1 --bucket-mb -1", "at least 0"),
        ("--world-size 1 --reduce-dtype int32", "fp16, bf16 or fp32"),
        ("--world-size 1 --average x --grad-divisor 2", "cannot be used with"),
    ] {
        sandbox.run(&format!("{ONE} {flags}")).exits(2, &[phrase]);
    }
    sandbox.run(&format!("{ONE} --world-size 1 --average los")).exits(1, &["did you mean `loss`"]);
    sandbox.run("rewrite one.json --world-size 2 -o out.json").exits(2, &["--optimizer"]);
    sandbox
        .run("rewrite fleet.json --world-size 2 --divide-before -o out.json")
        .exits(2, &["its own all-reduce"]);
    sandbox.run("rewrite fleet.json --world-size 4 -o out.json").exits(1, &["made for 2 ranks, not 4"]);
}

#[test]
fn several_ranks_need_the_feature_and_a_launcher() {
    let fix = if cfg!(feature = "mpi") { "mpirun -n 2" } else { "--features mpi" };
    with_rows(&[1.0; 2]).run(&format!("{ONE} --world-size 2")).exits(1, &[fix]);
}
