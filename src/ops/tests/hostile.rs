//! Every case with its attributes and shapes changed: an op must refuse, or run with sound kernels.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::table::{Case, Job, cases, report};
use crate::ir::{Attr, DType, Op, Tensor, TensorType};
use crate::kernel::{Emitter, Kernel, View};
use crate::ops::{self, Call, Infer, Lower, OpResult, RandomStream};

/// Lowers the ops in turn, checks their kernels, and runs them unless they are large.
fn attempt(job: &Job) -> OpResult {
    let mut emit = Emitter::default();
    let random = RandomStream { key: emit.alloc(DType::Int64, &[]), index: 0 };
    let mut views: BTreeMap<String, View> = job
        .feed
        .iter()
        .map(|(name, tensor)| (name.clone(), emit.alloc(tensor.dtype(), tensor.shape())))
        .collect();
    for op in &job.ops {
        let call = Call { op, def: ops::find(&op.kind).unwrap() };
        call.faults().pop().map_or(Ok(()), Err)?;
        let lookup = |name: &str| views.get(name).cloned();
        let outputs = Lower::run(call, &mut emit, &lookup, random.clone())?;
        assert_eq!(outputs.len(), op.outputs.names().count(), "an output has no value");
        let outputs: Vec<_> = outputs.into_iter().map(|(name, view)| (name.to_owned(), view)).collect();
        views.extend(outputs);
    }
    for kernel in &emit.kernels {
        let (reads, written) = kernel.operands();
        assert!(reads.iter().chain(&written).all(|view| view.len() > 0), "an empty kernel");
        if let Kernel::Matmul(matmul) = kernel {
            for View { shape, strides, .. } in [&matmul.a, &matmul.b] {
                assert!(
                    strides[2] == 1 && strides[1] >= shape[2] || strides[1] == 1 && strides[2] >= shape[1]
                );
            }
        }
    }
    if views.values().all(|view| view.len() < 200) {
        let written = job.ops.iter().flat_map(|op| op.outputs.names()).map(str::to_owned);
        job.run(&Vec::from_iter(written)).map_err(|error| error.to_string())?;
    }
    Ok(())
}

fn survives(title: impl Fn() -> String, job: &Job, failures: &mut Vec<String>) {
    if catch_unwind(AssertUnwindSafe(|| attempt(job))).is_err() {
        failures.push(title());
    }
}

fn variants(value: &Attr) -> Vec<Attr> {
    let numbers = [i32::MIN, -2, -1, 0, 1, 3, i32::MAX];
    match value.as_ints() {
        Some(list) => {
            let list: Vec<i32> = list.into_iter().map(|number| number as i32).collect();
            let changed = numbers.iter().flat_map(|&number| {
                [
                    vec![number; list.len()],
                    [&list[..], &[number]].concat(),
                    [&[number], list.get(1..).unwrap_or(&[])].concat(),
                ]
            });
            changed.chain([Vec::new()]).map(Attr::from).chain([vec![i64::MAX; 3].into()]).collect()
        }
        None => match value {
            Attr::Bool(flag) => vec![(!flag).into()],
            Attr::Str(_) => ["nonsense", "", "...,...->", "ii,,->..."].map(Attr::from).into(),
            Attr::Float(_) => [f32::NAN, f32::INFINITY, -1.0, 0.0].map(Attr::from).into(),
            _ => numbers.map(Attr::from).into_iter().chain([i64::MIN.into()]).collect(),
        },
    }
}

/// A few cases of each op, since each is tried in many ways.
fn some_cases() -> Vec<Case> {
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    let mut is_picked = |case: &Case| {
        let count = counts.entry(case.op.clone()).or_default();
        *count += 1;
        count.is_power_of_two()
    };
    cases().into_iter().filter(|case| is_picked(case)).collect()
}

#[test]
fn no_attribute_value_panics() {
    let mut failures = Vec::new();
    for case in some_cases() {
        for (name, default) in &case.def().attrs {
            let given = case.forward().attrs.get(name).and_then(|value| value.converted_like(default));
            for value in variants(given.as_ref().unwrap_or(default)) {
                let mut job = Job::of([&case]);
                let shares_attrs = |op: &&mut Op| op.kind.starts_with(&case.op);
                job.ops.iter_mut().filter(shares_attrs).for_each(|op| op.attrs.set(name, value.clone()));
                survives(|| format!("{} with {name} = {value}", case.title()), &job, &mut failures);
            }
        }
    }
    report(&failures);
}

fn ones(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_values(dtype, shape, std::iter::repeat_n(1.0, shape.iter().product())).unwrap()
}

#[test]
fn no_input_type_panics() {
    let mut failures = Vec::new();
    for case in some_cases() {
        let original = Job::of([&case]).feed;
        for (name, tensor) in &original {
            let shape = tensor.shape();
            let shapes = [Vec::new(), [shape, &[2]].concat(), shape.get(1..).unwrap_or_default().to_vec()];
            let reshaped = shapes.iter().map(|shape| ones(tensor.dtype(), shape));
            for changed in
                reshaped.chain([DType::Bool, DType::Int32, DType::Fp16].map(|dtype| ones(dtype, shape)))
            {
                let mut job = Job::of([&case]);
                job.feed.insert(name.clone(), changed.clone());
                survives(|| format!("{} with {name} as {}", case.title(), changed.ty()), &job, &mut failures);
            }
        }
        // Changing a size everywhere keeps most cases valid, and so reaches their lowerings.
        for (from, to) in (1..=5).flat_map(|size| [(size, 0), (size, 1)]) {
            let mut job = Job::of([&case]);
            for tensor in job.feed.values_mut() {
                let shape = tensor.shape().iter().map(|&size| if size == from { to } else { size });
                *tensor = ones(tensor.dtype(), &Vec::from_iter(shape));
            }
            survives(|| format!("{} with size {to} for {from}", case.title()), &job, &mut failures);
        }
    }
    report(&failures);
}

/// The output types of a case's forward op when one axis of one input is declared with another size.
fn inferred(case: &Case, input: &str, axis: usize, size: i64) -> OpResult<BTreeMap<String, TensorType>> {
    let mut types: BTreeMap<String, TensorType> =
        case.named_inputs().into_iter().map(|(name, tensor)| (name, tensor.ty())).collect();
    types.get_mut(input).unwrap().shape[axis] = size;
    let (op, lookup) = (case.forward(), |name: &str| types.get(name));
    let outputs = Infer::new(Call { op: &op, def: case.def() }, &lookup).run()?;
    Ok(outputs.into_iter().map(|(name, ty)| (name.to_owned(), ty)).collect())
}

#[test]
fn unknown_sizes_give_types_that_fit_and_huge_ones_do_not_overflow() {
    let mut failures = Vec::new();
    // An unknown axis is squeezed if it is listed and kept if not, whatever its size turns out to be.
    for case in cases().iter().filter(|case| case.op != "squeeze2") {
        for (input, tensor) in case.named_inputs() {
            for axis in 0..tensor.shape().len() {
                drop(inferred(case, &input, axis, i64::MAX));
                let types = inferred(case, &input, axis, -1);
                let fits = |(name, result): &(String, Tensor)| {
                    types.as_ref().is_ok_and(|types| types[name].shape_agrees(&result.ty()))
                };
                if !case.named_outputs().iter().all(fits) {
                    failures.push(format!("{} with axis {axis} of {input} unknown: {types:?}", case.title()));
                }
            }
        }
    }
    report(&failures);
}
