use std::collections::BTreeSet;

use proptest::prelude::*;
use serde_json::Value;

use super::{Folder, assert_fails, fixture, utf16};
use crate::formats::limits;
use crate::ir::{Attr, DType, Dialect, Op, Program, Role, Tensor};
use crate::{read_tensors, verify};

fn sample(name: &str) -> String {
    std::fs::read_to_string(fixture(&format!("formats/{name}.json"))).unwrap()
}

fn with_op(op: &str) -> String {
    format!(r#"{{"format": "halfpass", "version": 1, "main": {{"ops": [{op}]}}}}"#)
}

fn attr_of(op: &str, name: &str) -> Attr {
    Program::from_json(&with_op(op)).unwrap().main.ops[0].attrs.get(name).unwrap().clone()
}

#[test]
fn version_1_files_keep_their_meaning_and_their_text() {
    for name in ["version1", "one"] {
        let program = Program::from_json(&sample(name)).unwrap();
        assert_eq!(verify(&program).unwrap(), []);
        assert_eq!(program.to_json(), sample(name));
    }
    let program = Program::from_json(&sample("version1")).unwrap();
    assert!(!program.main.var("w").unwrap().is_trainable());
    assert_eq!(program.main.ops[2].attrs.get("b"), Some(&Attr::Floats(vec![0.1, f32::NEG_INFINITY])));
    assert_eq!(program.main.ops[4].blocks[0].ops[0].role, Role::Lr);
}

#[test]
fn a_version_2_file_keeps_its_record_its_origins_and_its_text() {
    let program = Program::from_json(&sample("version2")).unwrap();
    assert_eq!(verify(&program).unwrap(), []);
    assert_eq!(program.to_json(), sample("version2"));
    assert_eq!(program.recorded().unwrap().training.masters, [("w".to_owned(), "w.master".to_owned())]);
    assert!(program.main.ops.iter().any(|op| op.kind == "matmul_v2_grad" && op.is_from(Dialect::Onnx)));
}

#[test]
fn labels_and_origins_are_kept_apart_in_the_lowest_version_that_can() {
    let mut program = Program::from_json(&sample("one")).unwrap();
    crate::verify::declare_temporaries(&mut program).unwrap();
    for (has_labels, dialect, version) in [
        (true, Dialect::Onnx, 1),
        (true, Dialect::Native, 2),
        (false, Dialect::Onnx, 2),
        (false, Dialect::Native, 1),
    ] {
        let (op, label) = (&mut program.main.ops[0], has_labels.then(|| "MatMul".to_owned()));
        (op.node, op.node_type, op.origin.dialect) = (label.clone(), label, dialect);
        let text = program.to_json();
        assert!(text.contains(&format!("\"version\": {version}")), "{text}");
        assert_eq!(Program::from_json(&text).unwrap(), program);
    }
}

#[test]
fn a_version_1_file_with_paddle_extras_still_gives_its_original() {
    let folder = Folder::new();
    let program = Program::load(fixture("formats/version1_linear.json")).unwrap();
    program.save_with_startup(folder.path("main.pdmodel"), folder.path("startup.pdmodel")).unwrap();
    for name in ["main.pdmodel", "startup.pdmodel"] {
        assert!(folder.read(name) == std::fs::read(fixture("paddle/linear").join(name)).unwrap());
    }
}

#[test]
fn encodings_and_spellings_do_not_matter() {
    let (folder, text) = (Folder::new(), sample("one"));
    let variants = [
        ("bom.json", format!("\u{FEFF}{}", text.replace('\n', "\r\n")).into_bytes()),
        ("wide file.JSON", utf16(&text)),
        ("unknown.txt", text.replace("fp32", "Float32").replace("param", "PARAM").into_bytes()),
    ];
    for (name, bytes) in variants {
        assert_eq!(Program::load(folder.write(name, bytes)).unwrap().to_json(), text, "{name}");
    }
}

#[test]
fn errors_give_the_place_and_the_fix() {
    let cases: [(&str, &str, &[&str]); 15] = [
        (
            r#""attrs": {"red"#,
            r#""atrs": {"red"#,
            &["line 8, column", "main.ops[1]", "did you mean `attrs`?"],
        ),
        (r#""format""#, r#""fromat""#, &["line 1", "did you mean `format`?"]),
        (r#""halfpass""#, r#""onnx""#, &["line 1", r#"the format is "onnx""#]),
        (r#""version": 1"#, r#""novelty": 0, "version": 3"#, &["version 3", "upgrade"]),
        (r#""loss": "loss""#, r#""training": {}"#, &["line 1", "`training`", "set `version` to 2"]),
        (
            r#""version": 1"#,
            r#""version": 2, "training": {"sead": "x"}"#,
            &["line 1", "did you mean `seed`?"],
        ),
        (
            r#""X": ["y"]"#,
            r#""X": ["y"], "X": ["x"]"#,
            &["line 8", "main.ops[1].inputs", "`X` is given twice"],
        ),
        (r#""loss": "loss""#, r#""loss": "y", "loss": "loss""#, &["`loss` is given twice"]),
        (r#""name": "w""#, r#""name": "x""#, &["line 5", "main.vars[1].name", "declared twice"]),
        (r#", "dtype": "fp32", "shape": [1, 1]}"#, "}", &["line 5", "`w` needs a `dtype`"]),
        (r#""param""#, r#""parm""#, &["line 5", "main.vars[1].kind", "did you mean `param`?"]),
        (r#"1.0, "dtype": "fp32""#, r#"1.0, "dtype": "fp33""#, &["line 11", "startup.ops[0].attrs.dtype"]),
        ("[-1, 1]", "[null, 1]", &["line 4", "write -1"]),
        ("true", "True", &["line 8", "lower case"]),
        ("]}}\n", "]", &["truncated"]),
    ];
    let folder = Folder::new();
    for (from, to, phrases) in cases {
        let path = folder.write("bad.json", sample("one").replace(from, to));
        assert_fails(Program::load(path), &[phrases, &["bad.json"]].concat());
    }
}

#[test]
fn files_of_other_tools_get_the_way_to_convert_them() {
    let folder = Folder::new();
    let pickle = folder.write("model.pdparams", b"\x80\x04\x95\x10\0\0\0\0\0\0\0}");
    assert_fails(Program::load(&pickle), &["pickle", "paddle.load"]);
    assert_fails(read_tensors(&pickle), &["pickle", "save_file"]);
    folder.write("model.json", "{}");
    assert_fails(Program::load(folder.path("modle.json")), &["no such file", "`model.json`"]);
}

#[test]
fn attributes_take_their_defined_type_or_else_their_natural_one() {
    assert_eq!(attr_of(r#"{"type": "scale", "attrs": {"scale": 2}}"#, "scale"), Attr::Float(2.0));
    assert_eq!(attr_of(r#"{"type": "scale", "attrs": {"bias": "inf"}}"#, "bias"), Attr::Float(f32::INFINITY));
    assert_eq!(attr_of(r#"{"type": "cast", "attrs": {"out_dtype": 4}}"#, "out_dtype"), DType::Fp16.into());
    let natural = [
        ("1", Attr::Int(1)),
        ("4294967296", Attr::Long(1 << 32)),
        ("0.5", Attr::Float(0.5)),
        ("1e300", Attr::Double(1e300)),
        ("[1, 0.5]", Attr::Floats(vec![1.0, 0.5])),
        (r#"["nan"]"#, Attr::Strs(vec!["nan".into()])),
    ];
    for (text, expected) in natural {
        assert_eq!(attr_of(&format!(r#"{{"type": "mine", "attrs": {{"a": {text}}}}}"#), "a"), expected);
    }
    let wrong = Program::from_json(&sample("one").replace("true", r#""yes""#)).unwrap();
    assert_fails(verify(&wrong), &["`reduce_all` cannot be \"yes\""]);
}

fn assert_float_survives(value: f32) {
    let mut program = Program::default();
    program.main.ops.push(Op::new("scale").attr("scale", value));
    let again = Program::from_json(&program.to_json()).unwrap();
    let Some(Attr::Float(read)) = again.main.ops[0].attrs.get("scale") else { panic!("{again}") };
    assert_eq!(read.to_bits(), value.to_bits(), "{value:e}");
}

#[test]
fn awkward_floats_survive() {
    // The shortest decimal of the first lies so near a tie that reading it through f64 rounds it wrongly.
    let awkward = [7.038531e-26, -0.0, f32::NAN, -f32::NAN, f32::MAX, f32::from_bits(1), f32::NEG_INFINITY];
    awkward.into_iter().for_each(assert_float_survives);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn any_float_survives(value: f32) {
        assert_float_survives(value);
    }
}

#[test]
fn weights_travel_beside_the_file_and_clobber_nothing() {
    let folder = Folder::new();
    let mut program = Program::from_json(&sample("one")).unwrap();
    folder.write("a.weights.safetensors", "someone else's");
    for value in [2.0, 3.0] {
        program.weights.insert("w".into(), Tensor::from_f32(&[1, 1], &[value]).unwrap());
        program.save(folder.path("a.json")).unwrap();
        assert_eq!(Program::load(folder.path("a.json")).unwrap(), program);
    }
    assert_eq!(folder.files(), ["a.json", "a.weights.1.safetensors", "a.weights.safetensors"]);
    assert_eq!(folder.read("a.weights.safetensors"), b"someone else's");
    std::fs::remove_file(folder.path("a.weights.1.safetensors")).unwrap();
    assert_fails(Program::load(folder.path("a.json")), &["the weights of", "a.weights.1.safetensors"]);
}

#[test]
fn limits_are_enforced() {
    let nested = |depth| {
        let innermost = r#"{"type": "a", "attrs": {"a": {"type": "scalars", "value": [[1, 2]]}}}"#.to_owned();
        with_op(
            &(0..depth).fold(innermost, |op, _| format!(r#"{{"type": "a", "blocks": [{{"ops": [{op}]}}]}}"#)),
        )
    };
    assert!(Program::from_json(&nested(limits::NESTING.most)).is_ok());
    for depth in [limits::NESTING.most + 1, 1000] {
        assert_fails(Program::from_json(&nested(depth)), &["levels of nested blocks"]);
    }
    let shaped = |shape: &str| Program::from_json(&sample("one").replace("[-1, 1]", shape));
    assert_fails(shaped(&format!("{:?}", [1; 17])), &["`x`", "16 axes"]);
    assert_fails(shaped("[0, 9223372036854775807, 4]"), &["`x`", "elements"]);
    let many = vec!["{}"; limits::OPS.most as usize + 1].join(",");
    assert_fails(Program::from_json(&with_op(&many)), &["2000000 ops"]);
    let folder = Folder::new();
    let sparse = std::fs::File::create(folder.path("huge.json")).unwrap();
    sparse.set_len(limits::PROGRAM_BYTES.most + 1).unwrap();
    assert_fails(Program::load(folder.path("huge.json")), &["huge.json", "limit"]);
}

#[test]
fn the_schema_lists_the_keys_and_names_that_the_reader_takes() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/schema/program.schema.json");
    let schema: Value = serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    // The reader's refusal of a wrong word lists the right ones.
    let assert_lists = |pointer: &str, from: &str, to: &str, [open, close]: [&str; 2]| {
        let text = [sample("version1"), sample("version2")].into_iter().find(|text| text.contains(from));
        let message = Program::from_json(&text.unwrap().replacen(from, to, 1)).unwrap_err().to_string();
        let list = message.split_once(open).expect(&message).1.split(close).next().unwrap();
        let listed: BTreeSet<&str> = match schema.pointer(pointer).unwrap() {
            Value::Object(keys) => keys.keys().map(String::as_str).collect(),
            names => names.as_array().unwrap().iter().filter_map(Value::as_str).collect(),
        };
        assert_eq!(listed, list.split(", ").collect(), "{pointer}");
    };
    let (keys, names) = (["are: ", ")"], ["use one of ", ";"]);
    assert_lists("/properties", "\"loss\"", "\"?\"", keys);
    assert_lists("/$defs/training/properties", "\"reduction\"", "\"?\"", keys);
    assert_lists("/$defs/op/properties/origin/enum", "\"onnx\"", "\"?\"", names);
    assert_lists("/$defs/block/properties", "\"vars\"", "\"?\"", keys);
    assert_lists("/$defs/var/properties", "\"kind\"", "\"?\"", keys);
    assert_lists("/$defs/op/properties", "\"node\"", "\"?\"", keys);
    assert_lists("/$defs/typed/properties/type/enum", "\"long\"", "\"?\"", keys);
    assert_lists("/$defs/var/properties/kind/enum", "\"data\"", "\"?\"", names);
    assert_lists("/$defs/op/properties/role/enum", "\"lr\"", "\"?\"", names);
    assert_lists("/$defs/dtype/anyOf/0/enum", "\"fp32\"", "\"?\"", names);
}
