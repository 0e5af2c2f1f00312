//! Every case's results, against Paddle, finite differences and the other devices.

use std::collections::BTreeSet;

use super::table::{Case, Job, cases, lines, mismatch, report};
use crate::backend::Device;
use crate::backend::cpu::Cpu;
use crate::backend::cuda::Cuda;
use crate::backend::reference::Reference;
use crate::error::Result;
use crate::ir::{DType, GRAD, Op, Tensor};

/// Paddle's results are fp32, stored with seven digits.
const FP32_TOLERANCE: f64 = 2e-6;

/// Compares each case with Paddle's results, as `run` computes the variables that it is given.
fn against_paddle(cases: &[Case], tolerance: f64, run: impl Fn(&Case, &[String]) -> Result<Vec<Tensor>>) {
    let mut failures = Vec::new();
    for case in cases {
        let (names, expected): (Vec<String>, Vec<Tensor>) = case.expected().into_iter().unzip();
        match run(case, &names) {
            Ok(results) => {
                for ((name, got), expected) in names.iter().zip(&results).zip(&expected) {
                    let why = mismatch(got, expected, tolerance);
                    failures.extend(why.map(|why| format!("{}: {name}: {why}", case.title())));
                }
            }
            Err(error) => failures.push(format!("{}: {error}", case.title())),
        }
    }
    report(&failures);
}

#[test]
fn outputs_and_gradients_match_paddle() {
    against_paddle(&cases(), FP32_TOLERANCE, |case, names| {
        let results = Job::of([case]).run(names)?;
        let expected = case.expected().into_iter().map(|(_, tensor)| tensor.dtype());
        assert!(results.iter().map(Tensor::dtype).eq(expected), "{} gives other dtypes", case.title());
        Ok(results)
    });
}

#[test]
fn fp64_matches_paddle() {
    against_paddle(&cases_in(DType::Fp64), FP32_TOLERANCE, |case, names| Job::of([case]).run(names));
}

fn cases_in(dtype: DType) -> Vec<Case> {
    cases().iter().filter(|case| case.smooth).map(|case| case.in_dtype(dtype)).collect()
}

#[test]
fn half_outputs_are_fp32_outputs_rounded_once() {
    let mut failures = Vec::new();
    for dtype in [DType::Fp16, DType::Bf16] {
        for case in cases().iter().filter(|case| case.smooth && !case.is_recurrent()) {
            let names: Vec<String> = case.named_outputs().into_iter().map(|(name, _)| name).collect();
            let wide = Job::of([case]).run(&names).unwrap();
            for (got, wide) in Job::of([&case.in_dtype(dtype)]).run(&names).unwrap().iter().zip(wide) {
                let why = mismatch(got, &wide.cast(got.dtype()), 0.0);
                failures.extend(why.map(|why| format!("{} in {dtype}: {why}", case.title())));
            }
        }
    }
    report(&failures);
}

/// A gradient that is computed from a rounded output carries a few roundings.
#[test]
fn half_gradients_are_close_to_paddle() {
    for (dtype, epsilon) in [(DType::Fp16, 2f64.powi(-10)), (DType::Bf16, 2f64.powi(-7))] {
        let (recurrent, others): (Vec<Case>, Vec<Case>) =
            cases_in(dtype).into_iter().partition(Case::is_recurrent);
        for (cases, roundings) in [(others, 2.0), (recurrent, 4.0)] {
            against_paddle(&cases, roundings * epsilon, |case, names| Job::of([case]).run(names));
        }
    }
}

/// Feeds every tensor with its axes reversed in memory, and with gaps between its elements.
fn scattered(mut job: Job) -> Job {
    let mut views = Vec::new();
    for (name, tensor) in std::mem::take(&mut job.feed) {
        let rank = tensor.shape().len() as i32;
        let step = |kind, from: &str, to: &str| {
            Op::new(kind).input("X", format!("{name}{from}")).output("Out", format!("{name}{to}"))
        };
        let reverse = |from, to| step("transpose2", from, to).attr("axis", Vec::from_iter((0..rank).rev()));
        let twice = Op::new("stack").input("X", format!("{name}.1")).input("X", format!("{name}.1"));
        let second = Op::new("slice").input("Input", format!("{name}.2")).output("Out", format!("{name}.3"));
        let second = second.attr("axes", vec![rank]).attr("decrease_axis", vec![rank]);
        views.extend([
            reverse(".fed", ".1"),
            twice.output("Y", format!("{name}.2")).attr("axis", -1),
            second.attr("starts", vec![1]).attr("ends", vec![2]),
            reverse(".3", ""),
        ]);
        job.feed.insert(format!("{name}.fed"), tensor);
    }
    job.ops.splice(..0, views);
    job
}

#[test]
fn results_do_not_depend_on_layout() {
    against_paddle(&cases(), FP32_TOLERANCE, |case, names| scattered(Job::of([case])).run(names));
}

#[test]
fn each_gradient_can_be_asked_for_alone() {
    let mut failures = Vec::new();
    for case in cases().iter().filter(|case| case.grads.len() > 1) {
        for (name, expected) in case.expected().iter().filter(|(name, _)| name.ends_with(GRAD)) {
            let mut job = Job::of([case]);
            job.ops[1].outputs.0.retain(|(_, names)| names.contains(name));
            let got = job.run(std::slice::from_ref(name)).unwrap();
            failures.extend(mismatch(&got[0], expected, FP32_TOLERANCE).map(|why| format!("{name}: {why}")));
        }
    }
    report(&failures);
}

#[test]
fn side_outputs_can_be_left_out() {
    let mut cases = cases();
    for case in &mut cases {
        let def = case.def();
        let needed = |slot: &String| def.output_slot(slot).is_some_and(|slot| !slot.side);
        case.slots.retain(|slot, _| needed(slot));
        case.outputs.retain(|slot, _| needed(slot));
        (case.seeds, case.grads) = Default::default();
    }
    against_paddle(&cases, FP32_TOLERANCE, |case, names| Job::of([case]).run(names));
}

#[test]
fn gradients_match_finite_differences() {
    const STEP: f64 = 1e-6;
    let mut failures = Vec::new();
    for case in cases_in(DType::Fp64).iter().filter(|case| !case.seeds.is_empty()) {
        let mut job = Job::of([case]);
        let written: BTreeSet<&str> = job.ops.iter().flat_map(|op| op.outputs.names()).collect();
        let inputs: Vec<(String, Tensor)> = case
            .named_inputs()
            .into_iter()
            .filter(|(name, _)| written.contains(&*format!("{name}{GRAD}")))
            .collect();
        assert!(!inputs.is_empty(), "{} has no gradient", case.title());
        let grads = job.run(&Vec::from_iter(inputs.iter().map(|(name, _)| format!("{name}{GRAD}")))).unwrap();

        let (outputs, seeds): (Vec<String>, Vec<Tensor>) =
            case.named_seeds().into_iter().map(|(name, seed)| (name.replace(GRAD, ""), seed)).unzip();
        let mut forward = job.compile(Box::new(Reference::default()), false, &outputs).unwrap();
        for ((name, input), grad) in inputs.iter().zip(grads) {
            let mut objective = |place: usize, shift: f64| -> f64 {
                let moved = input
                    .values()
                    .enumerate()
                    .map(|(at, value)| value + if at == place { shift } else { 0.0 });
                job.feed
                    .insert(name.clone(), Tensor::from_values(DType::Fp64, input.shape(), moved).unwrap());
                let results = forward.run(&job.feed).unwrap();
                let terms =
                    results.iter().flat_map(Tensor::values).zip(seeds.iter().flat_map(Tensor::values));
                terms.map(|(result, seed)| result * seed).sum()
            };
            let slopes =
                (0..input.len()).map(|at| (objective(at, STEP) - objective(at, -STEP)) / (2.0 * STEP));
            let slopes = Tensor::from_values(DType::Fp64, input.shape(), slopes).unwrap();
            job.feed.insert(name.clone(), input.clone());
            failures
                .extend(mismatch(&grad, &slopes, 1e-7).map(|why| format!("{}: {name}: {why}", case.title())));
        }
    }
    report(&failures);
}

/// Runs the cases as one fused program on `device`, and op by op on `judge`.
fn devices_agree(cases: &[Case], device: Box<dyn Device>, judge: Box<dyn Device>) {
    let job = Job::of(cases);
    let titled =
        cases.iter().flat_map(|case| case.expected().into_iter().map(|(name, _)| (case.title(), name)));
    let (titles, names): (Vec<String>, Vec<String>) = titled.unzip();
    let run = |device, fusion| job.compile(device, fusion, &names).unwrap().run(&job.feed).unwrap();
    let mut failures = Vec::new();
    for (index, (got, expected)) in run(device, true).iter().zip(&run(judge, false)).enumerate() {
        // A half result may round the other way, and a gradient then starts from that.
        let tolerance = match got.dtype() {
            DType::Fp16 => 2f64.powi(-9),
            DType::Bf16 => 2f64.powi(-6),
            DType::Fp64 => 1e-12,
            _ => FP32_TOLERANCE,
        };
        let why = mismatch(got, expected, tolerance);
        failures.extend(why.map(|why| format!("{}: {}: {why}", titles[index], names[index])));
    }
    report(&failures);
}

fn cpu() -> Box<dyn Device> {
    Box::new(Cpu::new(2).unwrap())
}

#[test]
fn the_cpu_matches_the_reference() {
    for cases in [cases(), cases_in(DType::Fp16), cases_in(DType::Bf16), cases_in(DType::Fp64)] {
        devices_agree(&cases, cpu(), Box::new(Reference::default()));
    }
}

#[test]
#[ignore = "needs CUDA"]
fn cuda_matches_the_cpu() {
    devices_agree(&cases(), Box::new(Cuda::new(0).unwrap()), cpu());
}

/// Kernels take long to compile and differ by dtype only in loads and stores, so each op takes one in turn.
#[test]
#[ignore = "needs CUDA"]
fn cuda_matches_the_cpu_in_other_dtypes() {
    let mut seen = BTreeSet::new();
    let firsts = cases().into_iter().filter(|case| case.smooth && seen.insert(case.op.clone()));
    let dtypes = [DType::Fp16, DType::Bf16, DType::Fp64].into_iter().cycle();
    let cases: Vec<Case> = firsts.zip(dtypes).map(|(case, dtype)| case.in_dtype(dtype)).collect();
    devices_agree(&cases, Box::new(Cuda::new(0).unwrap()), cpu());
}

#[test]
#[ignore = "needs Paddle"]
fn the_stored_results_are_what_paddle_gives() {
    let python = std::env::var_os("HALFPASS_PYTHON").expect("set HALFPASS_PYTHON, or run scripts/test");
    let (root, folder) = (env!("CARGO_MANIFEST_DIR"), tempfile::tempdir().unwrap());
    let mut script = std::process::Command::new(python);
    let output =
        script.arg(format!("{root}/tests/paddle/op_fixtures.py")).arg(folder.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // The last digits depend on the machine, so the fresh results are held to the same test as the stored ones.
    let fresh: Vec<Case> = lines(folder.path(), "cases.jsonl");
    let inputs = |cases: &[Case]| -> Vec<_> {
        let bytes = |case: &Case| {
            Vec::from_iter(case.named_inputs().iter().map(|(_, tensor)| tensor.bytes().to_vec()))
        };
        cases.iter().map(|case| (case.op.clone(), case.attrs.clone(), bytes(case))).collect()
    };
    let stored = lines(super::table::STORED.as_ref(), "cases.jsonl");
    assert!(inputs(&fresh) == inputs(&stored), "the table has changed: run op_fixtures.py tests/data/ops");
    against_paddle(&fresh, FP32_TOLERANCE, |case, names| Job::of([case]).run(names));
}
