//! The file that `--policy` reads.

use std::collections::BTreeSet;

use halfpass::Policy;
use serde_json::Value;

const SAMPLE: &str = include_str!("../data/formats/policy_version1.json");

#[test]
fn the_frozen_sample_is_read_and_written_again() {
    let policy = Policy::from_json(SAMPLE).unwrap();
    assert_eq!(policy.fp32, ["softmax", "block_?.attention.*"]);
    assert_eq!(policy.half, ["reduce_mean"]);
    assert_eq!(Policy::from_json(&policy.to_json()).unwrap(), policy);
    assert_eq!(Policy::from_json(&SAMPLE.replace(": 1,", ": 1.0,")).unwrap(), policy);
    assert!(policy.to_json().contains(r#""version": 1"#), "the last release must still read it");
    assert!(
        Policy::from_json(&SAMPLE.replace(": 1,", ": 3,")).unwrap_err().to_string().contains("version 3")
    );
}

#[test]
fn version_2_has_narrow_layers_and_single_products() {
    const SAMPLE: &str = include_str!("../data/formats/policy_version2.json");
    let policy = Policy::from_json(SAMPLE).unwrap();
    assert_eq!(policy.fp32, ["softmax"]);
    assert_eq!(policy.half, ["module:blocks.0.down", "weight_grad:fc2"]);
    assert_eq!(policy.narrow, ["head"]);
    assert_eq!(policy.to_json(), SAMPLE);
    let error = Policy::from_json(&SAMPLE.replace(": 2,", ": 1,")).unwrap_err().to_string();
    assert!(error.contains("`narrow` came with version 2"), "{error}");
}

#[test]
fn the_schema_lists_the_keys_that_the_reader_takes() {
    let schema: Value = serde_json::from_str(include_str!("../../schema/policy.schema.json")).unwrap();
    let listed: BTreeSet<&str> =
        schema["properties"].as_object().unwrap().keys().map(String::as_str).collect();
    // The reader's refusal of a wrong key lists the right ones.
    let message = Policy::from_json(&SAMPLE.replace("\"half\"", "\"?\"")).unwrap_err().to_string();
    let keys = message.split_once("expected one of").expect(&message).1;
    assert_eq!(listed, keys.split('`').skip(1).step_by(2).collect());
    assert_eq!(schema["required"], serde_json::json!(["version"]));
    assert_eq!(Policy::from_json(r#"{"version": 1}"#).unwrap(), Policy::default());
}
