//! Damages good files at random. Whatever a reader then accepts must verify, list and save without a panic.
//!
//! `HALFPASS_FUZZ_ROUNDS` lengthens the run.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use super::{Folder, fixture, with_inputs};
use crate::formats::read_data;
use crate::ir::{DType, Program};
use crate::verify;

const WORDS: [&[u8]; 12] = [
    b"-1",
    b"0",
    b"9223372036854775807",
    b"1e39",
    b"[]",
    b"\"\"",
    b"null",
    b"\xFF\xFF\xFF\xFF",
    b",",
    b"\n",
    b"\"",
    b"\0",
];

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (mixed ^ mixed >> 31) as usize % bound.max(1)
    }
}

fn mutate(bytes: &mut Vec<u8>, random: &mut Random) {
    // Headers matter most, so half of the changes fall near the start.
    let reach = if random.below(2) == 0 { bytes.len() } else { bytes.len().min(1024) };
    let at = random.below(reach);
    let end = bytes.len().min(at + 1 + random.below(16));
    let word = WORDS[random.below(WORDS.len())];
    match random.below(12) {
        _ if bytes.is_empty() => {}
        0 => bytes.truncate(at),
        1 => drop(bytes.drain(at..end)),
        2 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
        3 => drop(bytes.splice(at..end, word.to_vec())),
        4..=6 => bytes[at] ^= 1 << random.below(8),
        7 => bytes[at] = random.below(256) as u8,
        // These keep text well-formed, and protobuf's small numbers in place, so that they reach the verifier.
        8 | 9 => bytes[at..]
            .iter_mut()
            .filter(|byte| **byte < 8)
            .take(1)
            .for_each(|byte| *byte = random.below(8) as u8),
        _ => {
            let digit = bytes[at..].iter().position(u8::is_ascii_digit).map_or(at, |offset| at + offset);
            bytes.splice(digit..=digit, WORDS[random.below(4)].to_vec());
        }
    }
}

/// Asserts that `read` never panics, and that the damage is neither always fatal nor always harmless.
fn fuzz(folder: &Folder, name: &str, original: &[u8], read: impl Fn(&Path) -> bool) {
    let rounds = std::env::var("HALFPASS_FUZZ_ROUNDS").map_or(300, |rounds| rounds.parse().unwrap());
    let mut accepted = 0;
    for seed in 0..rounds {
        let (mut bytes, mut random) = (original.to_vec(), Random(seed));
        (0..=random.below(2)).for_each(|_| mutate(&mut bytes, &mut random));
        let path = folder.write(name, bytes);
        let outcome = catch_unwind(AssertUnwindSafe(|| read(&path)));
        accepted += u64::from(outcome.unwrap_or_else(|_| panic!("{name} panics with seed {seed}")));
    }
    assert!((1..rounds).contains(&accepted), "{accepted} of {rounds} damaged copies of {name} were read");
}

fn exercise(path: &Path) -> bool {
    let Ok(program) = Program::load(path) else { return false };
    program.to_string();
    let again = Program::from_json(&program.to_json()).unwrap();
    assert_eq!(verify(&again).is_ok(), verify(&program).is_ok());
    crate::formats::paddle::to_bytes(&program).ok();
    true
}

fn bytes_of(path: &str) -> Vec<u8> {
    std::fs::read(fixture(path)).unwrap()
}

#[test]
fn damaged_json_never_panics() {
    for name in ["version1.json", "version1_linear.json", "terse.json"] {
        fuzz(&Folder::new(), name, &bytes_of(&format!("formats/{name}")), exercise);
    }
}

#[test]
fn damaged_paddle_files_never_panic() {
    let folder = Folder::new();
    for name in ["linear/main", "control_flow/main", "inference/model"] {
        fuzz(&folder, "damaged.pdmodel", &bytes_of(&format!("paddle/{name}.pdmodel")), exercise);
    }
    let program = folder.write("model.pdmodel", bytes_of("paddle/inference/model.pdmodel"));
    let weights = bytes_of("paddle/inference/model.pdiparams");
    fuzz(&folder, "model.pdiparams", &weights, |_| {
        Program::load(&program).is_ok_and(|it| verify(&it).is_ok())
    });
}

#[test]
fn damaged_data_files_never_panic() {
    let program = with_inputs(&[("x", DType::Fp32, &[-1, 2]), ("label", DType::Int64, &[-1])]);
    let read = |source: String, label| read_data(&[source], label, &program).is_ok();
    let named = |path: &Path| read(path.display().to_string(), None);
    let folder = Folder::new();
    fuzz(&folder, "a.npz", &bytes_of("formats/stored.npz"), named);
    fuzz(&folder, "a.safetensors", &bytes_of("paddle/mlp/feed.safetensors"), named);
    fuzz(&folder, "b.npz", &bytes_of("formats/every_layout.npz"), |path| crate::read_tensors(path).is_ok());
    let single = with_inputs(&[("x", DType::Fp32, &[-1])]);
    let array = |path: &Path| read_data(&[path.display().to_string()], None, &single).is_ok();
    fuzz(&folder, "a.npy", &bytes_of("formats/fortran.npy"), array);
    let table = "Größe\r\n;a;b;label\r\n0;1,5;\"-2\";0\r\n\r\n1;1 000,25;1e3;2\r\n";
    fuzz(&folder, "a.csv", table.as_bytes(), |path| read(path.display().to_string(), Some("label")));
}

#[test]
fn damaged_onnx_files_never_panic() {
    let folder = Folder::new();
    fuzz(&folder, "cnn.onnx", &bytes_of("onnx/cnn/model.onnx"), exercise);
    let graphs = crate::read_tensors(fixture("onnx/graphs.safetensors")).unwrap();
    for name in graphs.keys().filter_map(|key| key.strip_suffix("/slope")).step_by(3) {
        fuzz(&folder, &format!("{name}.onnx"), graphs[&format!("{name}/model")].bytes(), exercise);
    }
}
