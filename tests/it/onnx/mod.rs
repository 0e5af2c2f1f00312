//! ONNX models as input, against torch and onnxruntime. `tests/onnx/fixtures.py` makes the small ones.

mod commands;
mod graphs;
mod models;
mod sizes;

use std::collections::BTreeMap;

use halfpass::Tensor;

use crate::support::{Sandbox, fixture};

/// The stored graphs, each with its tensors by name.
fn graphs() -> BTreeMap<String, BTreeMap<String, Tensor>> {
    let mut graphs: BTreeMap<String, BTreeMap<_, _>> = BTreeMap::new();
    let files = std::fs::read_dir(fixture("onnx")).unwrap().map(|entry| entry.unwrap().path());
    let files = files.filter(|path| path.to_string_lossy().ends_with("graphs.safetensors"));
    for (key, tensor) in files.flat_map(|path| halfpass::read_tensors(path).unwrap()) {
        let (graph, name) = key.split_once('/').unwrap();
        graphs.entry(graph.to_owned()).or_default().insert(name.to_owned(), tensor);
    }
    graphs
}

/// A folder with one of the stored graphs as `model.onnx`.
fn sandbox(graph: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("model.onnx", graphs()[graph]["model"].bytes());
    sandbox
}

#[track_caller]
fn assert_near(actual: &[f64], expected: &[f64], tolerance: f64, what: &str) {
    let near =
        |(actual, expected): (&f64, &f64)| (actual - expected).abs() <= tolerance * (1.0 + expected.abs());
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(near),
        "{what}: {actual:?} is not within {tolerance} of {expected:?}"
    );
}
