//! Small programs that are easy to get wrong. Each folder of `tests/data/faults` lists its cases in `cases.json`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::support::{Sandbox, fixture, number};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    /// What the case shows.
    why: String,
    /// Commands that must succeed first.
    #[serde(default)]
    before: Vec<String>,
    run: String,
    /// The command is run once with each of these added.
    #[serde(default)]
    with_each: Vec<String>,
    #[serde(default)]
    exits: i32,
    /// Phrases in stdout.
    #[serde(default)]
    prints: Vec<String>,
    /// Phrases in stderr.
    #[serde(default)]
    complains: Vec<String>,
    /// Phrases in neither.
    #[serde(default)]
    lacks: Vec<String>,
    /// Files that the command must leave as they were, or absent.
    #[serde(default)]
    keeps: Vec<String>,
    /// Values by JSON pointer into the last line that has them. `null` means that no line has one.
    #[serde(default)]
    gives: BTreeMap<String, Value>,
    /// For the numbers in `gives`: relative to each, or absolute where it is 0.
    #[serde(default)]
    tolerance: f64,
}

fn agrees(actual: &Value, expected: &Value, tolerance: f64) -> bool {
    match (actual, expected) {
        (Value::Array(actual), Value::Array(expected)) => {
            let mut pairs = actual.iter().zip(expected);
            actual.len() == expected.len() && pairs.all(|(a, b)| agrees(a, b, tolerance))
        }
        (Value::Number(_), Value::Number(_)) => {
            let (actual, expected) = (number(actual), number(expected));
            (actual - expected).abs() <= tolerance * if expected == 0.0 { 1.0 } else { expected.abs() }
        }
        _ => actual == expected,
    }
}

fn check(folder: &str) {
    let folder = format!("faults/{folder}");
    let cases = std::fs::read(fixture(&folder).join("cases.json")).unwrap();
    let mut failures = Vec::new();
    for case in serde_json::from_slice::<Vec<Case>>(&cases).unwrap() {
        let sandbox = Sandbox::with(&folder);
        case.before.iter().for_each(|command| drop(sandbox.run(command).ok()));
        let plain = case.with_each.is_empty().then(String::new);
        for flags in case.with_each.iter().chain(&plain) {
            let phrases = |list| Vec::from_iter(<[String]>::iter(list).map(String::as_str));
            let kept =
                || Vec::from_iter(case.keeps.iter().map(|file| std::fs::read(sandbox.path(file)).ok()));
            let before = kept();
            let outcome = sandbox.run(&format!("{} {flags}", case.run));
            let said = format!("{}{}", outcome.stdout, outcome.stderr);
            if kept() != before || case.lacks.iter().any(|phrase| said.contains(phrase)) {
                let Case { why, keeps, lacks, .. } = &case;
                failures.push(format!(
                    "{why}\n  {}\n  must keep {keeps:?} and lack {lacks:?}:\n{said}",
                    outcome.arguments
                ));
            }
            let outcome = outcome.exits(case.exits, &phrases(&case.complains)).prints(&phrases(&case.prints));
            for (pointer, expected) in &case.gives {
                let lines = outcome.lines();
                let actual =
                    lines.iter().rev().find_map(|line| line.pointer(pointer)).unwrap_or(&Value::Null);
                if !agrees(actual, expected, case.tolerance) {
                    let (why, arguments) = (&case.why, &outcome.arguments);
                    failures.push(format!("{why}\n  {arguments}\n  {pointer} is {actual}, not {expected}"));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn paddle() {
    check("paddle");
}

#[test]
fn training() {
    check("training");
}

#[test]
fn precision() {
    check("precision");
}

#[test]
fn csv() {
    check("csv");
}

#[test]
fn onnx() {
    check("onnx");
}
