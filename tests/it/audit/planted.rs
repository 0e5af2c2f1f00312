//! An overflow planted after a random op of a random program is the op that the audit names.

use std::collections::HashSet;

use halfpass::{DeviceChoice, Op, Program, Session, SessionOptions};

use super::verdicts;
use crate::random_programs::{RandomProgram, Rng, generate};
use crate::support::Sandbox;

const SEEDS: u64 = 40;

/// The position and the main result of each op that the prediction depends on.
fn ops_behind_prediction(program: &Program) -> Vec<(usize, String)> {
    let (mut needed, mut found) = (HashSet::from(["prediction"]), Vec::new());
    for (position, op) in program.main.ops.iter().enumerate().rev() {
        if let Some(name) = op.outputs.names().find(|name| needed.contains(name)) {
            if program.main.var(name).and_then(|var| var.dtype()).is_some_and(|dtype| dtype.is_float()) {
                found.push((position, name.to_owned()));
            }
            needed.extend(op.inputs.names());
        }
    }
    found
}

/// Makes the op's result rise to a million in `planted` and come back, which changes nothing in fp32.
fn plant(RandomProgram { program, batch, .. }: &mut RandomProgram, position: usize, name: &str) -> bool {
    let mut options = SessionOptions::default();
    (options.device, options.fetch) = (DeviceChoice::Cpu, vec![name.to_owned()]);
    let values = Session::new(program, options).unwrap().step(batch).unwrap().fetched[0].1.to_f64();
    let peak = values.iter().fold(0.0, |peak, value| value.abs().max(peak)) as f32;
    // Zeros cannot overflow, and a mask's size leaves no room for the rest.
    if !(0.05..1e3).contains(&peak) {
        return false;
    }
    program.main.ops[position].outputs.rename(name, "original");
    let steps = [
        ("original", "raised", 1e3 / peak),
        ("raised", "planted", 1e3),
        ("planted", "lowered", 1e-3),
        ("lowered", name, peak / 1e3),
    ];
    let ops = steps
        .map(|(from, to, factor)| Op::new("scale").input("X", from).output("Out", to).attr("scale", factor));
    program.main.ops.splice(position + 1..position + 1, ops);
    true
}

#[test]
fn the_audit_names_a_planted_overflow() {
    let (sandbox, mut named) = (Sandbox::new(), 0);
    for seed in 0..SEEDS {
        let mut random = generate(seed);
        let choices = ops_behind_prediction(&random.program);
        let (position, name) = &choices[Rng::new(!seed).below(choices.len())];
        if !plant(&mut random, *position, name) {
            continue;
        }
        if seed % 2 == 1 {
            random.program.loss = None;
        }
        sandbox.write("net.json", random.program.to_json());
        halfpass::write_tensors(sandbox.path("batch.safetensors"), &random.batch).unwrap();
        let outcome =
            sandbox.run("audit net.json --data batch.safetensors --keep-half planted --device cpu --json");
        let context = format!("seed {seed}, after `{name}`: {:?}\n{}", verdicts(&outcome), outcome.stderr);
        if outcome.code == Some(0) {
            // A relu, say, turns -inf into the right answer.
            assert!(verdicts(&outcome)[0]["notes"].to_string().contains("scale -> planted"), "{context}");
        } else {
            let summary = outcome.summary();
            assert_eq!(
                [&summary["first_bad_op"], &summary["cause"]],
                ["scale -> planted", "forward_overflow"],
                "{context}"
            );
            named += 1;
        }
    }
    assert!(named >= SEEDS * 3 / 4, "only {named} overflows did harm");
}
