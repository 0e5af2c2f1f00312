//! Files beyond the limits are refused by a process that has far too little memory to hold what they describe.

use std::process::Command;

use super::{ONE, sandbox};
use crate::support::{Outcome, Sandbox};

/// Runs `halfpass` with at most 400 MB of data.
fn capped(sandbox: &Sandbox, arguments: &str) -> Outcome {
    let script = format!("ulimit -d 400000 && exec \"$0\" {arguments}");
    let mut shell = Command::new("sh");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_halfpass")]).current_dir(sandbox.path(""));
    Outcome::new(arguments, shell.output().unwrap())
}

fn with_ops(ops: &str) -> String {
    format!(r#"{{"format": "halfpass", "version": 1, "main": {{"ops": [{ops}]}}}}"#)
}

/// A protobuf field of bytes.
fn field(number: u8, content: &[u8]) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    prost::encode_length_delimiter(content.len(), &mut bytes).unwrap();
    [&bytes, content].concat()
}

#[test]
fn programs_beyond_the_limits_are_refused() {
    let sandbox = sandbox();
    let one = String::from_utf8(sandbox.read("one.json")).unwrap();
    let nested = r#"{"type": "a", "blocks": [{"ops": ["#.repeat(100_000) + &"]}]}".repeat(100_000);
    let files: [(&str, Vec<u8>, &str); 7] = [
        ("ops.json", with_ops(&vec![r#"{"type":"a"}"#; 2_000_001].join(",")).into(), "2000000 ops"),
        ("nested.json", with_ops(&nested).into(), "nested blocks"),
        ("rank.json", one.replace("[-1, 1]", &format!("{:?}", vec![1; 1_000_000])).into(), "16 axes"),
        ("elements.json", one.replace("[-1, 1]", "[4194304, 4194304]").into(), "elements"),
        ("ops.pdmodel", field(1, &field(4, &[]).repeat(5_000_000)), "2000000 ops"),
        ("blocks.pdmodel", field(1, &[]).repeat(5_000_000), "100000 blocks"),
        ("nodes.onnx", field(7, &field(1, &[]).repeat(17_000_000)), "limit"),
    ];
    for (name, bytes, phrase) in files {
        sandbox.write(name, bytes);
        capped(&sandbox, &format!("rewrite {name} -o out.json")).exits(1, &[name, phrase]);
    }
    for name in ["huge.json", "huge.pdmodel", "huge.onnx"] {
        std::fs::File::create(sandbox.path(name)).unwrap().set_len(3 << 30).unwrap();
        capped(&sandbox, &format!("check {name}")).exits(1, &[name, "limit"]);
    }
}

#[test]
fn data_that_claims_more_than_it_holds_is_refused() {
    let sandbox = sandbox();
    let header = "{'descr': '<f4', 'fortran_order': True, 'shape': (100000, 100000)}\n";
    sandbox.write("x.npy", [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes()].concat());
    let header = r#"{"x": {"dtype": "F32", "shape": [1000000000, 1], "data_offsets": [0, 4000000000]}}"#;
    sandbox.write("cut.safetensors", [&(header.len() as u64).to_le_bytes()[..], header.as_bytes()].concat());
    sandbox.write("header.safetensors", [0xFF; 64]);
    for (data, file) in [("x=x.npy", "x.npy"), ("cut.safetensors", "cut"), ("header.safetensors", "header")] {
        capped(&sandbox, &format!("{ONE} --data {data}")).exits(1, &[file]);
    }
}

#[test]
fn data_larger_than_the_memory_is_not_copied() {
    let sandbox = sandbox();
    let header = r#"{"x": {"dtype": "F32", "shape": [250000000, 1], "data_offsets": [0, 1000000000]}}"#;
    sandbox.write("x.safetensors", [&(header.len() as u64).to_le_bytes()[..], header.as_bytes()].concat());
    let file = std::fs::File::options().write(true).open(sandbox.path("x.safetensors")).unwrap();
    file.set_len(8 + header.len() as u64 + 1_000_000_000).unwrap();
    let outcome = capped(&sandbox, &format!("{ONE} --data x.safetensors --steps 3 --threads 1")).ok();
    assert_eq!(outcome.column("loss"), [0.0; 3]);
    for (flags, phrase) in [
        ("--data x.safetensors --shuffle", "leave out --shuffle"),
        ("--synthetic --weights x.safetensors", "not enough memory"),
    ] {
        capped(&sandbox, &format!("{ONE} {flags} --threads 1")).exits(1, &["x.safetensors", phrase]);
    }
}

#[test]
fn an_impossible_batch_size_is_refused_before_memory_is_taken() {
    let sandbox = sandbox();
    for command in ["audit one.json", "run one.json", "run one.json --optimizer sgd"] {
        let flags = "--synthetic --batch-size 10000000000 --device cpu --threads 1";
        capped(&sandbox, &format!("{command} {flags}")).exits(1, &["bytes of memory", "smaller batch"]);
    }
}

#[test]
fn a_program_too_large_for_the_memory_is_refused_with_its_size() {
    let sandbox = sandbox();
    let tagger = String::from_utf8(sandbox.read("tagger.json")).unwrap();
    sandbox.write("large.json", tagger.replace("[5, 8]", "[50000000, 8]"));
    capped(&sandbox, "run large.json --synthetic --device cpu --threads 1")
        .exits(1, &["needs 16000", "memory"]);
}
