//! The next batch goes up during a step, and nothing else changes.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use halfpass::{
    Data, DeviceChoice, Event, Minimize, Optimizer, OptimizerKind, PassManager, Program, Session,
    SessionOptions, TrainOptions, Trainer,
};
use serde_json::Value;

use super::{events, run_with};
use crate::support::{Outcome, Sandbox, fixture, floats, ints};

const OFF: (&str, &str) = ("HALFPASS_CUDA_OFF", "prefetch");
const LOG: (&str, &str) = ("CUDA_SIM_STATS", "events.jsonl");

/// A letter for each graph launch, wait, and copy of `bytes`. An upload on the kernels' own stream is a capital.
fn outline(events: &[Value], bytes: usize) -> String {
    let kernels = &events.iter().find(|event| event["event"] == "graph_launch").unwrap()["stream"];
    let letter = |event: &Value| match event["event"].as_str().unwrap() {
        "graph_launch" => Some('g'),
        "sync" => Some('w'),
        "h2d" if event["bytes"] == bytes => Some(if event["stream"] == *kernels { 'U' } else { 'u' }),
        "d2d" if event["bytes"] == bytes => Some('c'),
        _ => None,
    };
    events.iter().filter_map(letter).collect()
}

#[test]
#[ignore = "needs CUDA"]
fn each_batch_but_the_first_goes_up_between_a_launch_and_its_wait() {
    let sandbox = Sandbox::with("cli");
    sandbox.write_tensors("x.safetensors", [("x", floats(&[100, 1], &[0.5; 100]))]);
    let flags = "one.json --optimizer sgd --batch-size 25 --device cuda --steps 4";
    let outline_of = |command: &str, settings: &[(&str, &str)]| {
        run_with(&sandbox, &[settings, &[LOG]].concat(), &command.replace("FLAGS", flags)).ok();
        let outline = outline(&events(&sandbox), 100);
        outline[outline.find('U').unwrap()..].trim_end_matches('w').to_owned()
    };
    // The first step is launched kernel by kernel, and the last has no batch after it.
    let run = "run FLAGS --data x.safetensors";
    assert_eq!(outline_of(run, &[]), ["Uuw", "cguw", "cguw", "cg"].concat());
    assert_eq!(outline_of(run, &[OFF]), ["Uw", "Ugw", "Ugw", "Ug"].concat());
    // A profile follows the timed steps.
    let bench = "bench FLAGS --modes fp32 --warmup 0";
    assert_eq!(outline_of(bench, &[]), ["Uuw", "cguw", "cguw", "cguw", "c"].concat());
    assert_eq!(outline_of(bench, &[OFF]), ["Uw", "Ugw", "Ugw", "Ugw", "U"].concat());
}

/// Runs with and without prefetching, which must not show in the output or the checkpoint.
fn both_ways(sandbox: &Sandbox, run: &str) -> Outcome {
    let [(off, saved), (on, same)] = [OFF, LOG].map(|setting| {
        let outcome =
            run_with(sandbox, &[setting], &format!("{run} --device cuda --json --checkpoint run.ckpt"));
        let saved = sandbox.read("run.ckpt");
        std::fs::remove_file(sandbox.path("run.ckpt")).unwrap();
        (outcome, saved)
    });
    assert_eq!((on.code, &on.stdout, &on.stderr), (off.code, &off.stdout, &off.stderr));
    assert!(saved == same);
    assert!(events(sandbox).iter().any(|event| event["event"] == "d2d"), "nothing was prefetched");
    on
}

#[test]
#[ignore = "needs CUDA"]
fn shuffling_other_shapes_evaluation_accumulation_and_skips_give_the_same_bits() {
    let sandbox = Sandbox::with("cli");
    let program = String::from_utf8(sandbox.read("one.json")).unwrap();
    sandbox.write("open.json", program.replace("[-1, 1]", "[-1, -1, 1]"));
    for (file, length) in [("short", 3), ("long", 90), ("test", 3)] {
        let mut values = Vec::from_iter((0..6 * length).map(|at| ((at * length + file.len()) as f32).sin()));
        values[0] = if file == "short" { f32::INFINITY } else { 1.0 };
        sandbox.write_tensors(&format!("{file}.safetensors"), [("x", floats(&[6, length, 1], &values))]);
    }
    let run = "run open.json --optimizer adam --lr 0.1 --dtype fp16 --init-scale 64 --accumulate 2 --batch-size 2 \
               --data short.safetensors --data long.safetensors --shuffle --epochs 3 --eval test.safetensors \
               --eval-every 4";
    let summary = both_ways(&sandbox, run).ok().summary();
    assert!(summary["applied"].as_u64() > Some(10) && summary["skipped"].as_u64() > Some(0), "{summary}");
}

#[test]
#[ignore = "needs CUDA"]
fn a_bad_row_in_the_next_batch_does_not_cost_this_step() {
    let sandbox = Sandbox::with("cli");
    let tags = [("ids", ints(&[6], &[0, 1, 2, 3, 99, 4])), ("label", ints(&[6], &[0, 1, 2, 0, 1, 2]))];
    sandbox.write_tensors("tags.safetensors", tags);
    let run =
        "run tagger.json --add-loss cross-entropy --optimizer sgd --data tags.safetensors --batch-size 2";
    both_ways(&sandbox, run).exits(1, &["row 4 of `ids` holds 99", "saved step 2"]);
    both_ways(&sandbox, &format!("{run} --steps 2")).ok();
}

/// Trains `w` in `one.json` from 1, by the mean of `x` each step.
fn trainer() -> Trainer {
    let mut program = Program::load(fixture("cli/one.json")).unwrap();
    PassManager::new()
        .with(Minimize::new(Optimizer::new(OptimizerKind::Sgd, 1.0)))
        .run(&mut program)
        .unwrap();
    let mut options = SessionOptions::default();
    options.device = DeviceChoice::Cuda;
    Trainer::new(Session::new(&program, options).unwrap(), TrainOptions::default())
}

fn x(values: &[f32]) -> BTreeMap<String, halfpass::Tensor> {
    [("x".to_owned(), floats(&[values.len(), 1], values))].into()
}

#[test]
#[ignore = "needs CUDA"]
fn a_batch_that_was_read_for_another_step_is_not_used() {
    let mut trainer = trainer();
    let data = Data::tensors(x(&[1.0, 10.0, 100.0, 1000.0])).batch_size(1);
    let takes_a_step_itself = |event: Event<'_>| match event {
        Event::Step { report, session, .. } if report.step == 0 => session.step(&x(&[0.5])).map(drop),
        _ => Ok(()),
    };
    trainer.run(data, None, takes_a_step_itself).unwrap();
    assert_eq!(trainer.session.get("w").unwrap().to_f64(), [1.0 - 1101.5]);
}

#[test]
#[ignore = "needs CUDA"]
fn an_iterator_is_read_ahead_only_if_it_allows_that() {
    for prefetch in [false, true] {
        let (mut trainer, taken) = (trainer(), AtomicU64::new(0));
        let stop = trainer.options.stop.clone();
        let batches = (1..9).map(|size| {
            taken.fetch_add(1, Ordering::Relaxed);
            Ok(x(&vec![size as f32; 1 + size % 2]))
        });
        let stops_after_five = |event: Event<'_>| {
            stop.store(matches!(event, Event::Step { report, .. } if report.step == 4), Ordering::Relaxed);
            Ok(())
        };
        assert!(
            trainer.run(Data::batches(batches).prefetch(prefetch), None, stops_after_five).unwrap().stopped
        );
        assert_eq!(taken.load(Ordering::Relaxed), 5 + u64::from(prefetch));
        // The sixth batch may be on the GPU, and this one has its size.
        trainer.session.step(&x(&[100.0])).unwrap();
        assert_eq!(trainer.session.get("w").unwrap().to_f64(), [1.0 - 115.0]);
    }
}
