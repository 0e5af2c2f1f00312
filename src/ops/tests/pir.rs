//! Every case as a PIR file: read back here, and run by Paddle 3.

use std::collections::BTreeMap;
use std::path::Path;

use super::table::{Case, Job, cases, mismatch, report};
use crate::backend::reference::Reference;
use crate::error::Result;
use crate::ir::{Program, Tensor};
use crate::train::engine::{Engine, EngineOptions};
use crate::{read_tensors, write_tensors};

/// How many cases of each op have no form in PIR.
const UNWRITTEN: &str = "coalesce_tensor 1, cross_entropy 3, einsum 3, elementwise_max 1, elementwise_min 1, \
    elementwise_pow 1, gaussian_random_batch_size_like 1, general_rnn 6, grid_sample 6, grid_sampler 7, \
    lookup_table 1, round 1, set_value 1, strided_slice 3, top_k 2, uniform_random 1";

/// How many results differ through a fault of Paddle 3.3.1 on the CPU. It fails on `einsum` where an ellipsis
/// broadcasts or meets a diagonal, has no kernel for `rms_norm` and no gradient for `rnn` in eval mode, leaves the mean
/// gradient of an uncentred `rmsprop` unset, and gets wrong the gradients of a broadcast fill value and of an axis
/// that is resized to one cell.
const BEYOND_PADDLE3: &str = "einsum 3, linear_interp_v2 2, masked_fill 1, rms_norm_v2 3, rmsprop 1, rnn 1";

fn write(case: &Case, path: &Path) -> Result<Job> {
    let job = Job::of([case]);
    let outputs = case.expected().into_iter().map(|(name, _)| name).collect();
    Program { outputs, ..job.program() }.save_pir(path, None).map(|()| job)
}

/// The outputs of a file by their names.
fn run(path: &Path, job: &Job) -> Result<Vec<(String, Tensor)>> {
    let program = Program::load(path)?;
    crate::verify(&program)?;
    let options = EngineOptions { fusion: false, exact_allocations: true, ..EngineOptions::default() };
    let mut engine = Engine::new(Box::new(Reference::default()), &program, options)?;
    let types = job.feed.iter().map(|(name, tensor)| (name.clone(), tensor.ty())).collect();
    let plan = engine.compile(&program.main, &types, &program.outputs)?;
    engine.run(plan, 1, &Vec::from_iter(job.feed.values().map(Tensor::bytes)))?;
    let fetched = |(index, name): (usize, &String)| Ok((name.clone(), engine.fetched_tensor(plan, index)?));
    program.outputs.iter().enumerate().map(fetched).collect()
}

fn listed<'a>(kinds: impl IntoIterator<Item = &'a str>) -> String {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    kinds.into_iter().for_each(|kind| *counts.entry(kind).or_default() += 1);
    Vec::from_iter(counts.iter().map(|(kind, count)| format!("{kind} {count}"))).join(", ")
}

#[test]
fn cases_keep_their_results_through_pir() {
    let (folder, cases) = (tempfile::tempdir().unwrap(), cases());
    let (mut failures, mut unwritten) = (Vec::new(), Vec::new());
    // At ties and bounds, and where an axis shrinks to one cell, a PIR file has Paddle 3's meaning.
    let is_edge =
        |case: &Case| case.op == "linear_interp_v2" && case.attrs.get("out_w").is_some_and(|it| it == 1);
    for case in cases.iter().filter(|case| case.smooth && !is_edge(case)) {
        let path = folder.path().join("case.json");
        let job = match write(case, &path) {
            Ok(job) => job,
            Err(error) => {
                println!("{}: {error}", case.title());
                unwritten.push(case.op.as_str());
                continue;
            }
        };
        match run(&path, &job) {
            Ok(results) => {
                failures.extend(results.iter().zip(case.expected()).filter_map(|(got, (name, wanted))| {
                    Some(format!("{}: {name}: {}", case.title(), mismatch(&got.1, &wanted, 2e-6)?))
                }))
            }
            Err(error) => failures.push(format!("{}: {error}", case.title())),
        }
    }
    report(&failures);
    assert_eq!(listed(unwritten), UNWRITTEN);
}

#[test]
#[ignore = "needs Paddle 3"]
fn paddle_3_gives_a_file_the_same_meaning() {
    let (folder, cases) = (tempfile::tempdir().unwrap(), cases());
    let path = |case: &Case, ending: &str| folder.path().join(format!("{}.{ending}", case.line));
    let written = cases.iter().filter_map(|case| Some((case, write(case, &path(case, "json")).ok()?)));
    let written = Vec::from_iter(written);
    written.iter().for_each(|(case, job)| write_tensors(path(case, "safetensors"), &job.feed).unwrap());
    let python = std::env::var_os("HALFPASS_PADDLE3_PYTHON").expect("set it, or run scripts/test");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pir/run_cases.py");
    let output = std::process::Command::new(python).arg(script).arg(folder.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let mut failures = Vec::new();
    for (case, job) in &written {
        let mut fail = |why: String| failures.push((case.op.as_str(), format!("{}: {why}", case.title())));
        let Ok(theirs) = read_tensors(path(case, "out.safetensors")) else {
            fail(std::fs::read_to_string(path(case, "error")).unwrap());
            continue;
        };
        let ours =
            run(&path(case, "json"), job).inspect_err(|error| fail(error.to_string())).unwrap_or_default();
        for (name, ours) in ours {
            // What only a gradient reads may have another shape.
            let is_side =
                case.def().outputs.iter().any(|slot| slot.side && name.contains(&format!(".{}.", slot.name)));
            let theirs = theirs[&name]
                .reshaped(ours.shape())
                .ok()
                .filter(|_| is_side)
                .unwrap_or(theirs[&name].clone());
            mismatch(&ours, &theirs, 4e-6).into_iter().for_each(|why| fail(format!("{name}: {why}")));
        }
    }
    failures.iter().for_each(|(_, why)| println!("{why}"));
    assert_eq!(listed(failures.iter().map(|(kind, _)| *kind)), BEYOND_PADDLE3);
}
