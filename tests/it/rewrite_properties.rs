//! What must hold for the rewrite of any program, tried on seeded random ones.

use std::collections::BTreeMap;

use halfpass::{
    Amp, Block, DType, DeviceChoice, Level, LossScale, Minimize, Optimizer, OptimizerKind, Pass, Program,
    Session, SessionOptions, Tensor,
};

use crate::random_programs::generate;

type Batch = BTreeMap<String, Tensor>;

fn training_program(seed: u64) -> (Program, Batch) {
    let mut random = generate(seed);
    Minimize::new(Optimizer::new(OptimizerKind::Momentum, 0.01)).run(&mut random.program).unwrap();
    (random.program, random.batch)
}

fn amp(dtype: DType, level: Level, scale: f64) -> Amp {
    let mut amp = Amp::new(dtype);
    (amp.level, amp.loss_scale) = (level, Some(LossScale::Static(scale)));
    amp
}

fn level(seed: u64) -> Level {
    [Level::O2, Level::O1, Level::O2, Level::O3][seed as usize % 4]
}

fn losses(program: &Program, batch: &Batch, amp: Option<Amp>) -> Vec<f64> {
    let mut program = program.clone();
    amp.inspect(|amp| drop(amp.apply(&mut program).unwrap()));
    let mut options = SessionOptions::default();
    (options.device, options.threads) = (DeviceChoice::Cpu, 1);
    let mut session = Session::new(&program, options).unwrap();
    let reports: Vec<_> = (0..4).map(|_| session.step(batch).unwrap()).collect();
    assert!(reports.iter().all(|report| !report.skipped), "{program}");
    reports.iter().map(|report| report.loss.unwrap()).collect()
}

#[test]
fn a_rewritten_program_trains_close_to_fp32() {
    for seed in 0..40 {
        let (program, batch) = training_program(seed);
        let wide = losses(&program, &batch, None);
        for (dtype, tolerance) in [(DType::Fp16, 3e-2), (DType::Bf16, 6e-2)] {
            let half = losses(&program, &batch, Some(amp(dtype, level(seed), 64.0)));
            let close =
                half.iter().zip(&wide).all(|(half, wide)| (half - wide).abs() <= tolerance * wide.abs());
            assert!(close && half != wide, "seed {seed}, {dtype}: {half:?} against {wide:?}");
        }
    }
}

/// bf16 has the range of fp32, so nothing here overflows or underflows.
#[test]
fn a_power_of_two_scale_changes_no_bit() {
    for seed in 40..60 {
        let (program, batch) = training_program(seed);
        let [plain, small, large] = [1.0, 0.125, 4096.0]
            .map(|scale| losses(&program, &batch, Some(amp(DType::Bf16, level(seed), scale))));
        assert!(plain == small && plain == large, "seed {seed}: {plain:?} {small:?} {large:?}");
    }
}

#[test]
fn renaming_every_variable_changes_no_result() {
    for seed in 60..80 {
        let (program, batch) = training_program(seed);
        let mut names: BTreeMap<String, String> = BTreeMap::new();
        let mut rename = |name: &str| {
            let misleading = format!("batch_norm_{}.w@GRAD", 9999 - names.len());
            names.entry(name.to_owned()).or_insert(misleading).clone()
        };
        let mut renamed = Program::default();
        (renamed.main, renamed.startup) =
            (renamed_block(&program.main, &mut rename), renamed_block(&program.startup, &mut rename));
        renamed.loss = program.loss.as_deref().map(&mut rename);
        renamed.outputs = program.outputs.iter().map(|name| rename(name)).collect();
        renamed.weights =
            program.weights.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect();
        let renamed_batch = batch.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect();

        let amp = amp(DType::Fp16, level(seed), 64.0);
        assert_eq!(
            losses(&renamed, &renamed_batch, Some(amp.clone())),
            losses(&program, &batch, Some(amp)),
            "seed {seed}"
        );
    }
}

fn renamed_block(block: &Block, rename: &mut impl FnMut(&str) -> String) -> Block {
    let mut renamed = Block::default();
    for mut var in block.vars().cloned() {
        var.name = rename(&var.name);
        renamed.declare(var);
    }
    for mut op in block.ops.iter().cloned() {
        for slots in [&mut op.inputs, &mut op.outputs] {
            for (slot, names) in slots.clone().iter() {
                slots.set(
                    slot,
                    names.iter().map(|name| if name == "@EMPTY@" { name.clone() } else { rename(name) }),
                );
            }
        }
        renamed.ops.push(op);
    }
    renamed
}

/// The stack is too small for anything that recurses on the graph's depth.
#[test]
fn a_deep_program_is_rewritten_on_a_small_stack() {
    let deep = || {
        let vars = r#"{"name": "h0", "kind": "data", "dtype": "fp32", "shape": [-1, 4]},
                      {"name": "w", "kind": "param", "dtype": "fp32", "shape": [4, 4]}"#;
        let layer = |i: usize| match i {
            0 | 5000 => format!(
                r#"{{"type": "matmul_v2", "inputs": {{"X": ["h{i}"], "Y": ["w"]}}, "outputs": {{"Out": ["h{}"]}}}}"#,
                i + 1
            ),
            _ => format!(
                r#"{{"type": "tanh", "inputs": {{"X": ["h{i}"]}}, "outputs": {{"Out": ["h{}"]}}}}"#,
                i + 1
            ),
        };
        let mean = r#"{"type": "mean", "inputs": {"X": ["h10000"]}, "outputs": {"Out": ["loss"]}}"#;
        let ops = (0..10000).map(layer).collect::<Vec<_>>().join(",");
        let text = format!(
            r#"{{"format": "halfpass", "version": 1, "loss": "loss", "main": {{"vars": [{vars}], "ops": [{ops}, {mean}]}}}}"#
        );
        let mut program = Program::from_json(&text).unwrap();
        Minimize::new(Optimizer::new(OptimizerKind::Sgd, 0.1)).run(&mut program).unwrap();
        Amp::new(DType::Fp16).apply(&mut program).unwrap()
    };
    let report = std::thread::Builder::new().stack_size(256 << 10).spawn(deep).unwrap().join().unwrap();
    assert_eq!((report.half_flops, report.masters.len()), (1.0, 1));
    assert!(report.casts <= 5, "{report}");
}
