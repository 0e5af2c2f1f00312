//! Puts every op on the gradient's path, to find any that is taken for linear and is not.

use std::collections::BTreeMap;

use super::table::{Case, Job, cases, mismatch, report};
use crate::ir::{DType, Op, Program, Role, Tensor};
use crate::passes::{Amp, LossScale};
use crate::train::{DeviceChoice, Session, SessionOptions};

/// A power of two, so that scaling rounds nothing.
const SCALE: f64 = 1024.0;

/// A program whose backward pass has copies of the case's ops, forward and `_grad`. In one copy, every fp32 input is
/// a gradient; in each other, a single one is. Also returns its data, and what its update makes of the results.
fn on_the_gradients_path(case: &Case) -> (Program, BTreeMap<String, Tensor>, Vec<String>) {
    let mut job = Job::of([case]);
    let tested = std::mem::take(&mut job.ops);
    // A `_grad` op is fed what its forward op would have given it.
    let given: Vec<String> = tested[0].outputs.names().map(str::to_owned).collect();
    let read = |name: &String| tested[1..].iter().any(|op| op.inputs.names().any(|input| input == name));
    let forward = given.iter().any(read).then(|| tested[0].clone());
    job.feed.insert("target".to_owned(), Tensor::from_f32(&[], &[1.0]).unwrap());
    job.ops.extend(forward);
    job.ops.push(Op::new("assign").input("X", "target").output("Out", "loss"));
    let seed = Op::new("fill_constant").attr("value", 1.0f32).output("Out", "loss@GRAD");
    job.ops.push(seed.with_role(Role::Backward));

    let is_fp32 = |name: &&str| {
        job.feed
            .get(*name)
            .is_some_and(|it| it.dtype() == DType::Fp32 && it.largest_finite() * SCALE < f32::MAX.into())
    };
    let (mut ops, mut update, mut results) = (Vec::new(), Vec::new(), Vec::new());
    let is_whole = |op: &&Op| {
        op.inputs.names().all(|name| job.feed.contains_key(name) || given.iter().any(|it| it == name))
    };
    for op in tested.iter().filter(is_whole) {
        let inputs: Vec<&str> = op.inputs.names().filter(is_fp32).collect();
        for gradients in inputs.chunks(1).chain((inputs.len() > 1).then_some(&inputs[..])) {
            let (mut copy, number) = (op.clone().with_role(Role::Backward), ops.len());
            for name in gradients {
                let gradient = format!("{name}.{number}");
                let times_seed = Op::new("scale").input("X", *name).input("ScaleTensor", "loss@GRAD");
                ops.push(times_seed.output("Out", &gradient).with_role(Role::Backward));
                copy.inputs.rename(name, &gradient);
            }
            let def = crate::ops::find(&op.kind).unwrap();
            for (slot, name) in copy.outputs.entries_mut() {
                *name = format!("{name}.{number}");
                if def.output_slot(slot).is_some_and(|slot| !slot.side) {
                    let result = results.push_mut(format!("{name} of {gradients:?}"));
                    update.push(
                        Op::new("assign")
                            .input("X", &*name)
                            .output("Out", &*result)
                            .with_role(Role::Optimize),
                    );
                }
            }
            ops.push(copy);
        }
    }
    job.ops.extend(ops.into_iter().chain(update));
    let program = Program { loss: Some("loss".to_owned()), ..job.program() };
    (program, job.feed, results)
}

fn run(program: &Program, feed: &BTreeMap<String, Tensor>, fetch: &[String]) -> crate::Result<Vec<Tensor>> {
    let options =
        SessionOptions { device: DeviceChoice::Cpu, threads: 1, fetch: fetch.to_vec(), ..Default::default() };
    let step = Session::new(program, options)?.step(feed)?;
    Ok(step.fetched.into_iter().map(|(_, tensor)| tensor).collect())
}

#[test]
fn the_loss_scale_changes_no_update() {
    let amp =
        Amp { loss_scale: Some(LossScale::Static(SCALE)), overflow_check: false, ..Amp::new(DType::Fp32) };
    let (mut failures, mut scaled_cases) = (Vec::new(), 0);
    for case in cases() {
        let (plain, feed, results) = on_the_gradients_path(&case);
        // These ops mark a program as rewritten already.
        let is_rewritten = crate::passes::training_of(&plain).rewritten.is_some();
        if results.is_empty() || is_rewritten {
            continue;
        }
        let mut scaled = plain.clone();
        let compared = amp.apply(&mut scaled).and_then(|report| {
            scaled_cases += usize::from(report.loss_scale.is_some());
            Ok((run(&scaled, &feed, &results)?, run(&plain, &feed, &results)?))
        });
        match compared {
            Ok((got, expected)) => {
                for ((name, got), expected) in results.iter().zip(&got).zip(&expected) {
                    failures.extend(
                        mismatch(got, expected, 1e-6).map(|why| format!("{}: {name}: {why}", case.title())),
                    );
                }
            }
            Err(error) => failures.push(format!("{}: {error}", case.title())),
        }
    }
    report(&failures);
    assert!(scaled_cases > cases().len() / 2, "only {scaled_cases} cases had a scale");
}
