//! Our optimizers and schedules: against Paddle's runs, their formulas, and the digits data.

use std::f64::consts::PI;

use halfpass::{
    Minimize, Optimizer, OptimizerKind, Pass, PassManager, Program, Schedule, Session, UpdateRule,
};

use crate::backward::{RUNNABLE, expected, forward_pass, on_cpu};
use crate::judge::PaddleChecks;
use crate::support::{Sandbox, assert_close, fixture, floats, number, numbers};

fn repository(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// Trains a case's forward pass from Paddle's first weights, and returns the losses.
fn losses(case: &str, flags: &str) -> Vec<f64> {
    let expected = expected(case);
    let outcome = Sandbox::with(&format!("paddle/{case}")).run(&format!(
        "run forward.pdmodel --startup startup.pdmodel --loss {} {flags} --weights init.safetensors \
         --data feed.safetensors --batch-size {} --steps 8 --device cpu --json",
        expected["loss"].as_str().unwrap(),
        expected["batch"],
    ));
    outcome.ok().column("loss")
}

#[test]
fn our_optimizers_reproduce_paddles_losses() {
    let flags = [
        "--optimizer adam --lr 0.001",
        "--optimizer momentum --lr 0.05 --momentum 0.9 --weight-decay 0.01",
        "--optimizer momentum --lr 0.05 --momentum 0.9",
        "--optimizer sgd --lr 0.1",
        "--optimizer adamw --lr 0.005 --weight-decay 0.01 --clip-norm 1",
    ];
    for (case, flags) in RUNNABLE.into_iter().zip(flags) {
        assert_close(&losses(case, flags), &numbers(&expected(case)["losses"]), 1e-4, case);
    }
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_accepts_our_training_programs_and_trains_them_as_we_do() {
    let kinds = ["adam", "momentum", "momentum", "sgd", "adamw"];
    let (mut checks, mut ours) = (PaddleChecks::new(), Vec::new());
    for (case, kind) in RUNNABLE.into_iter().zip(kinds) {
        let (mut program, mut optimizer) = (forward_pass(case), Optimizer::new(kind.parse().unwrap(), 0.01));
        (optimizer.warmup, optimizer.schedule, optimizer.weight_decay) = (2, Schedule::Cosine(5), 0.1);
        let mut rule = UpdateRule::default();
        (rule.clip_norm, rule.accumulate) = (Some(0.5), Some(2));
        PassManager::new().with(Minimize::new(optimizer)).with(rule).run(&mut program).unwrap();
        checks.add(case, &program, &["--run", fixture(&format!("paddle/{case}")).to_str().unwrap()]);
        let flags = "--lr 0.01 --weight-decay 0.1 --lr-warmup 2 --lr-schedule cosine:5 --clip-norm 0.5 --accumulate 2";
        ours.push(losses(case, &format!("--optimizer {kind} {flags}")));
    }
    for name in ["one_weight", "linear", "digits", "language_model", "encoder"] {
        let mut program = Program::load(repository(&format!("ir-examples/{name}.json"))).unwrap();
        Minimize::new(Optimizer::new(OptimizerKind::Adam, 0.01)).run(&mut program).unwrap();
        checks.add(name, &program, &[]);
    }
    for ((case, report), ours) in checks.accepted().iter().zip(ours) {
        assert_close(&ours, &numbers(&report["losses"]), 1e-4, case);
    }
}

#[test]
fn schedules_follow_their_formulas() {
    const PEAK: f64 = 0.5;
    let schedules = [Schedule::Constant, Schedule::Linear(9), Schedule::Cosine(9)];
    for (schedule, warmup) in
        schedules.into_iter().flat_map(|schedule| [0, 1, 4].map(|warmup| (schedule, warmup)))
    {
        let mut program = Program::load(repository("ir-examples/one_weight.json")).unwrap();
        let mut optimizer = Optimizer::new(OptimizerKind::Sgd, PEAK);
        (optimizer.schedule, optimizer.warmup) = (schedule, warmup);
        Minimize::new(optimizer).run(&mut program).unwrap();
        let mut session = Session::new(&program, on_cpu(["w"])).unwrap();
        let (batch, mut weight) = ([("x".to_owned(), floats(&[1, 1], &[1.0]))].into(), 1.0);
        for step in 0..12 {
            let progress = || ((step - warmup) as f64 / (9 - warmup) as f64).min(1.0);
            let rate = match schedule {
                _ if step < warmup => PEAK * (step + 1) as f64 / warmup as f64,
                Schedule::Linear(_) => PEAK * (1.0 - progress()),
                Schedule::Cosine(_) => PEAK * (1.0 + (PI * progress()).cos()) / 2.0,
                _ => PEAK,
            };
            // The gradient is 1, so the weight shows the rate that was really applied.
            weight -= rate;
            let (report, what) =
                (session.step(&batch).unwrap(), format!("{schedule:?}, {warmup}, step {step}"));
            assert!((report.lr.unwrap() - rate).abs() < 1e-6, "{what}: {report:?}");
            assert!((report.fetched[0].1.to_f64()[0] - weight).abs() < 1e-5, "{what}: {report:?}");
        }
    }
}

#[test]
fn digits_reaches_its_accuracy_in_every_precision() {
    let sandbox = Sandbox::new();
    for file in ["ir-examples/digits.json", "data/digits/train.safetensors", "data/digits/test.safetensors"] {
        sandbox.write(file.rsplit('/').next().unwrap(), std::fs::read(repository(file)).unwrap());
    }
    for dtype in ["fp32", "fp16", "bf16"] {
        let accuracies = [0, 1, 2].map(|seed| {
            let outcome = sandbox.run(&format!(
                "run digits.json --optimizer momentum --lr 0.02 --dtype {dtype} --data train.safetensors \
                 --eval test.safetensors --batch-size 32 --epochs 10 --shuffle --seed {seed} --device cpu --json"
            ));
            number(&outcome.ok().summary()["eval"]["accuracy"])
        });
        assert!(accuracies.iter().sum::<f64>() / 3.0 >= 0.975, "{dtype}: {accuracies:?}");
    }
}
