//! Data that is converted, and data that is refused.

use halfpass::{DType, Tensor};

use super::{ONE, TAGGER, sandbox, write_x};
use crate::support::{Sandbox, floats, ints, number};

#[test]
fn safe_conversions_give_the_clean_files_result() {
    let sandbox = sandbox();
    let run = |file: &str| {
        sandbox.run(&format!("{TAGGER} --optimizer sgd --batch-size 4 --data {file}")).ok().stdout
    };
    let clean = sandbox.read_tensors("tags.safetensors");
    let column =
        |tensor: &Tensor| Tensor::from_bytes(tensor.dtype(), &[14, 1], tensor.bytes().to_vec()).unwrap();
    for dtype in [DType::Int32, DType::Uint8, DType::Fp32, DType::Fp64] {
        let (ids, label) = (column(&clean["ids"]).cast(dtype), column(&clean["label"]).cast(dtype));
        sandbox.write_tensors(
            "other.safetensors",
            [("ids", ids), ("label", label), ("unused", ints(&[1], &[0]))],
        );
        assert_eq!(run("other.safetensors"), run("tags.safetensors"), "{dtype}");
    }
    let rows = (0..14).map(|row| format!("{},{}\n", row % 5, row % 5 % 3));
    sandbox.write("tags.csv", format!("ids,label\n{}", rows.collect::<String>()));
    assert_eq!(run("tags.csv --label-column label"), run("tags.safetensors"));

    sandbox.write_tensors("wide.safetensors", [("x", floats(&[1], &[1.0]).cast(DType::Fp64))]);
    assert_eq!(sandbox.run(&format!("{ONE} --data wide.safetensors --fetch w")).ok().fetched("w"), [[0.875]]);
}

#[test]
fn evaluation_columns_are_matched_to_the_training_file_by_name() {
    let sandbox = sandbox();
    sandbox.write("rows.csv", "word,tag\n0,1\n1,2\n2,2\n");
    sandbox.write("reordered.csv", "tag,word\n1,0\n2,1\n2,2\n");
    sandbox.write("other.csv", "token,tag\n0,1\n");
    for label in ["tag", "1"] {
        let run = format!("{TAGGER} --optimizer sgd --data rows.csv --label-column {label} --eval");
        let loss = |file: &str| number(&sandbox.run(&format!("{run} {file}")).ok().summary()["eval"]["loss"]);
        assert_eq!(loss("reordered.csv"), loss("rows.csv"));
        sandbox.run(&format!("{run} other.csv")).exits(1, &["other.csv", "rows.csv", "`word`", "`token`"]);
    }
}

#[test]
fn reordered_features_give_the_same_evaluation() {
    let sandbox = Sandbox::with("faults/training");
    let run = "run classifier.json --label-column y --device cpu --json --data rows.csv";
    for optimizer in ["", "--optimizer sgd"] {
        let summary = |file: &str| sandbox.run(&format!("{run} {optimizer} --eval {file}")).ok().summary();
        assert_eq!(summary("reordered.csv"), summary("rows.csv"));
    }
}

#[test]
fn names_that_are_not_utf8_are_matched_only_if_they_can_be_told_apart() {
    let sandbox = Sandbox::with("faults/training");
    let run = "run classifier.json --optimizer sgd --label-column y --device cpu --json --data a.csv --eval";
    // Two Chinese words in GBK, then two German ones in Latin-1.
    for (one, other, are_distinct) in
        [(&b"\xc9\xed\xb8\xdf"[..], &b"\xcc\xe5\xd6\xd8"[..], false), (b"H\xf6he", b"L\xe4nge", true)]
    {
        sandbox.write("a.csv", [one, b",", other, b",y\n1,2,3\n"].concat());
        sandbox.write("b.csv", [other, b",", one, b",y\n2,1,3\n"].concat());
        let (same, swapped) =
            (sandbox.run(&format!("{run} a.csv")).ok(), sandbox.run(&format!("{run} b.csv")));
        match are_distinct {
            true => assert_eq!(swapped.ok().summary(), same.summary()),
            false => drop(swapped.exits(1, &["b.csv", "a.csv", "UTF-8"])),
        }
    }
}

#[test]
fn rows_that_a_stray_quote_swallows_are_named() {
    let sandbox = Sandbox::with("faults/training");
    for (start, lines) in [("a,b,\"y\n", "lines 1 to 3"), ("\"title\na,b,y\n", "lines 1 to 4")] {
        sandbox.write("q.csv", format!("{start}1,2,3\n4,5,\"6\"\n7,8,9\n"));
        let outcome = sandbox.run("run classifier.json --data q.csv --label-column -1 --device cpu");
        assert!(outcome.stderr.contains(lines), "{}", outcome.stderr);
    }
}

#[test]
fn data_that_does_not_fit_is_refused_with_file_and_variable() {
    let sandbox = sandbox();
    let refused = |run: &str, phrases: &[&str]| {
        let outcome = sandbox.run(&format!("{run} --data bad.safetensors")).exits(1, phrases);
        assert_eq!(outcome.exits(1, &["bad.safetensors"]).stdout, "");
    };
    sandbox.write_tensors("bad.safetensors", [("X", floats(&[1, 1], &[1.0]))]);
    refused(ONE, &["`x`", "`X`"]);
    sandbox.write_tensors("bad.safetensors", [("x", floats(&[1, 2], &[1.0, 2.0]))]);
    refused(ONE, &["`x`", "[1, 2]", "fp32[-1, 1]"]);
    sandbox.write_tensors("bad.safetensors", [("x", ints(&[1, 1], &[255]))]);
    refused(ONE, &["`x` is int64", "fp32"]);
    write_x(&sandbox, "bad.safetensors", &[]);
    refused(ONE, &["`x` has no rows"]);
    write_x(&sandbox, "bad.safetensors", &[1.0, 2.0]);
    refused("run one.json --optimizer sgd --batch-size 3", &["2 rows", "batch of 3"]);
    sandbox
        .write_tensors("bad.safetensors", [("ids", ints(&[2], &[0, 1])), ("label", ints(&[3], &[0, 1, 2]))]);
    refused(TAGGER, &["`ids` has 2 rows but `label` has 3"]);
    sandbox.write_tensors(
        "bad.safetensors",
        [("ids", ints(&[2], &[0, 1])), ("label", floats(&[2], &[0.0, 1.5]))],
    );
    refused(TAGGER, &["row 1 of `label` holds 1.5", "int64"]);
    sandbox.write("bad.safetensors", &sandbox.read("x.safetensors")[..20]);
    refused(ONE, &["truncated"]);
}

fn an_index_out_of_range_names_its_row(device: &str) {
    let sandbox = sandbox();
    let run = format!(
        "run tagger.json --add-loss cross-entropy --optimizer sgd --data bad.safetensors --batch-size 2 --shuffle \
         --device {device}"
    );
    let good = [0, 1, 2, 0, 1, 2];
    sandbox.write_tensors(
        "bad.safetensors",
        [("ids", ints(&[6], &[0, 1, 2, 3, 5, 4])), ("label", ints(&[6], &good))],
    );
    sandbox.run(&run).exits(1, &["bad.safetensors: row 4 of `ids` holds 5", "0 to 4"]);
    sandbox.write_tensors(
        "bad.safetensors",
        [("ids", ints(&[6], &good)), ("label", ints(&[6], &[0, 1, 2, 0, 1, -1]))],
    );
    sandbox.run(&run).exits(1, &["bad.safetensors: row 5 of `label` holds -1", "3 classes"]);

    // An index that the program computes is only seen on the device.
    let doubled = r#"{"type": "elementwise_add", "inputs": {"X": ["ids"], "Y": ["ids"]}, "outputs": {"Out": ["twice"]}},
                     {"type": "lookup_table_v2", "inputs": {"Ids": ["twice"]"#;
    let program = String::from_utf8(sandbox.read("tagger.json")).unwrap();
    sandbox.write(
        "tagger.json",
        program.replace(r#"{"type": "lookup_table_v2", "inputs": {"Ids": ["ids"]"#, doubled),
    );
    sandbox.write_tensors(
        "bad.safetensors",
        [("ids", ints(&[6], &[0, 1, 2, 3, 1, 2])), ("label", ints(&[6], &good))],
    );
    sandbox.run(&run).exits(1, &["bad.safetensors", "row 3 of the data", "`twice`", "out of range"]);
}

#[test]
fn an_index_out_of_range_names_its_row_on_the_cpu() {
    an_index_out_of_range_names_its_row("cpu");
}

#[test]
#[ignore = "needs CUDA"]
fn an_index_out_of_range_names_its_row_on_cuda() {
    an_index_out_of_range_names_its_row("cuda");
}

#[test]
fn a_fixed_first_axis_is_the_batch_size() {
    let sandbox = sandbox();
    sandbox.write(
        "fixed.json",
        String::from_utf8(sandbox.read("one.json")).unwrap().replace("[-1, 1]", "[2, 1]"),
    );
    write_x(&sandbox, "rows.safetensors", &[1.0, 2.0, 3.0, 4.0, 5.0]);
    let run = "run fixed.json --optimizer sgd --lr 0 --device cpu --json";
    let outcome = sandbox.run(&format!("{run} --data rows.safetensors --eval rows.safetensors")).ok();
    assert_eq!(outcome.column("loss"), [1.5, 3.5]);
    assert_eq!(outcome.summary()["eval"]["loss"], 3.0);
    assert_eq!(sandbox.run(&format!("{run} --synthetic --fetch x")).ok().fetched("x")[0].len(), 2);
    for data in ["--data rows.safetensors", "--synthetic"] {
        sandbox.run(&format!("{run} {data} --batch-size 4")).exits(1, &["`x`", "fixes the batch size at 2"]);
    }
}

#[test]
fn a_batch_too_large_for_memory_is_refused() {
    let run = "run one.json --optimizer sgd --synthetic --device cpu --batch-size 1000000000000000";
    sandbox().run(run).exits(1, &["bytes of memory", "smaller batch"]);
}

#[test]
fn synthetic_lengths_fit_their_sequences() {
    for model in ["tagger", "crnn"] {
        let run = "run main.pdmodel --startup startup.pdmodel --synthetic --batch-size 4 --steps 1 --json";
        let loss = Sandbox::with(&format!("sequences/{model}")).run(run).ok().column("loss")[0];
        assert!(loss.is_finite() && loss > 0.0, "{model}: {loss}");
    }
}
