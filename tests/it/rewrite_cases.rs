//! The rewrite on programs that real Paddle wrote, judged by real Paddle.

use halfpass::{
    Amp, Block, DType, DynamicScale, Level, LossScale, Op, Pass, Program, Role, Tensor, UpdateRule,
    read_tensors, write_tensors,
};
use serde_json::{Value, json};

use crate::judge::{PaddleChecks, case_folder, for_paddle, load_case};

const RUNNABLE: [&str; 5] = ["linear", "mlp", "convbn", "seedlm", "encoder"];
const OTHERS: [&str; 5] = ["half_convbn", "control_flow", "exotic", "resnet50", "encoder12"];

fn rewritten(case: &str, amp: &Amp) -> Program {
    let mut program = load_case(case);
    amp.apply(&mut program).unwrap_or_else(|error| panic!("{case}: {error}"));
    program
}

fn every_mode() -> impl Iterator<Item = (String, Amp)> {
    let modes = [DType::Fp16, DType::Bf16]
        .into_iter()
        .flat_map(|dtype| [Level::O1, Level::O2, Level::O3].map(|level| (dtype, level)));
    modes.map(|(dtype, level)| {
        let mut amp = Amp::new(dtype);
        amp.level = level;
        (format!("{dtype}-{level}"), amp)
    })
}

fn straight_line() -> Amp {
    let mut amp = Amp::default();
    (amp.loss_scale, amp.overflow_check) = (Some(LossScale::Static(128.0)), false);
    amp
}

fn all_ops(block: &Block) -> Vec<&Op> {
    block.ops.iter().flat_map(|op| op.blocks.iter().flat_map(all_ops).chain([op])).collect()
}

fn expected(case: &str) -> Value {
    serde_json::from_slice(&std::fs::read(case_folder(case).join("expected.json")).unwrap()).unwrap()
}

#[test]
fn a_half_program_gets_exactly_the_straight_line() {
    let (before, after) = (load_case("half_convbn"), rewritten("half_convbn", &straight_line()));
    let count = |block: &Block, kind: &str, role: Role, suffix: &str| {
        let ends = |op: &Op| op.inputs.names().chain(op.outputs.names()).any(|name| name.ends_with(suffix));
        block.ops.iter().filter(|op| op.kind == kind && op.role == role && ends(op)).count()
    };
    let masters = |block: &Block| block.vars().filter(|var| var.name.ends_with(".master")).count();
    assert_eq!((masters(&after.main), masters(&after.startup)), (8, 8));
    assert_eq!(count(&after.startup, "cast", Role::Forward, ".master"), 8);
    assert_eq!(count(&after.main, "cast", Role::Backward, ".master@GRAD"), 8);
    assert_eq!(count(&after.main, "elementwise_div", Role::Backward, "@GRAD"), 20);
    assert_eq!(count(&after.main, "cast", Role::Optimize, ".master"), 8);
    // The one op more multiplies the loss's gradient by the scale.
    assert_eq!(after.main.ops.len(), before.main.ops.len() + 8 + 20 + 8 + 1);
    for var in after.main.vars().filter(|var| var.name.starts_with("batch_norm") && var.is_persistable()) {
        assert!(var.dtype() == Some(DType::Fp32) && !var.name.contains("master"), "{var}");
    }
    assert!(halfpass::verify(&after).unwrap().is_empty(), "the velocities are fp32 in both programs");
}

#[test]
fn o2_needs_no_more_casts_than_paddle() {
    let limits = [
        ("linear", 4),
        ("mlp", 3),
        ("convbn", 3),
        ("seedlm", 9),
        ("resnet50", 3),
        ("encoder", 16),
        ("encoder12", 16),
    ];
    for ((case, limit), dtype) in
        limits.into_iter().flat_map(|limit| [(limit, DType::Fp16), (limit, DType::Bf16)])
    {
        let program = rewritten(case, &Amp::new(dtype));
        let floating =
            |op: &Op, attr: &str| op.attrs.get(attr).is_none_or(|dtype| dtype.as_dtype().unwrap().is_float());
        let own = |op: &Op| op.inputs.names().chain(op.outputs.names()).any(|name| name.contains(".master"));
        let ops = all_ops(&program.main).into_iter().filter(|op| op.kind == "cast" && !own(op));
        let casts: Vec<String> = ops
            .filter(|op| floating(op, "in_dtype") && floating(op, "out_dtype"))
            .map(Op::to_string)
            .collect();
        assert!(casts.len() <= limit, "{case} in {dtype}: {casts:#?}");
    }
}

#[test]
fn a_rewritten_program_is_refused_in_any_format() {
    let folder = tempfile::tempdir().unwrap();
    let (main, startup) = (folder.path().join("main.pdmodel"), folder.path().join("startup.pdmodel"));
    for (mode, mut amp) in every_mode() {
        for check in [true, false] {
            (amp.loss_scale, amp.overflow_check) = (Some(LossScale::None), check);
            rewritten("mlp", &amp).save_with_startup(&main, &startup).unwrap();
            let error = amp.apply(&mut Program::load_with_startup(&main, &startup).unwrap()).unwrap_err();
            assert!(error.to_string().contains("already rewritten"), "{mode}: {error}");
        }
    }
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_accepts_every_case_at_every_level() {
    let mut checks = PaddleChecks::new();
    for case in OTHERS {
        for (mode, amp) in every_mode().chain([("straight".to_owned(), straight_line())]) {
            checks.add(format!("{case} {mode}"), &rewritten(case, &for_paddle(amp)), &[]);
        }
    }
    checks.add("widened", &rewritten("half_convbn", &Amp::new(DType::Fp32)), &[]);
    assert_eq!(checks.accepted().len(), 36);
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_trains_our_output_close_to_fp32() {
    let mut checks = PaddleChecks::new();
    for case in RUNNABLE {
        for (mode, amp) in every_mode() {
            let flags = ["--run", &case_folder(case).display().to_string(), "--emulate"].map(str::to_owned);
            checks.add(
                format!("{case} {mode}"),
                &rewritten(case, &for_paddle(amp)),
                &flags.each_ref().map(String::as_str),
            );
        }
    }
    for (label, report) in checks.accepted() {
        let (case, mode) = label.split_once(' ').unwrap();
        let tolerance = if mode.starts_with("fp16") { 3e-2 } else { 6e-2 };
        let wanted = expected(case);
        for (ours, theirs) in
            report["losses"].as_array().unwrap().iter().zip(wanted["losses"].as_array().unwrap())
        {
            let (ours, theirs) = (ours.as_f64().unwrap(), theirs.as_f64().unwrap());
            assert!(
                (ours - theirs).abs() <= tolerance * theirs.abs(),
                "{label}: {report} against {}",
                wanted["losses"]
            );
        }
    }
}

/// A copy of `convbn` that trains on the given batches; `None` stands for one that overflows.
fn convbn_with_batches(folder: &std::path::Path, batches: &[Option<usize>]) {
    std::fs::create_dir(folder).unwrap();
    std::fs::copy(case_folder("convbn").join("init.safetensors"), folder.join("init.safetensors")).unwrap();
    let mut feed = read_tensors(case_folder("convbn").join("feed.safetensors")).unwrap();
    for tensor in feed.values_mut() {
        let rows = tensor.bytes().chunks(tensor.bytes().len() / 8).collect::<Vec<_>>();
        let huge = 1e6f32.to_le_bytes().repeat(rows[0].len() / 4);
        let overflowing = if tensor.dtype() == DType::Fp32 { &huge } else { rows[0] };
        let bytes = batches
            .iter()
            .flat_map(|batch| batch.map_or(overflowing, |batch| rows[batch]))
            .copied()
            .collect();
        let shape = [&[16 * batches.len()], &tensor.shape()[1..]].concat();
        *tensor = Tensor::from_bytes(tensor.dtype(), &shape, bytes).unwrap();
    }
    write_tensors(folder.join("feed.safetensors"), &feed).unwrap();
    let settings = json!({"loss": expected("convbn")["loss"], "batch": 16, "steps": batches.len()});
    std::fs::write(folder.join("expected.json"), settings.to_string()).unwrap();
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_skips_an_overflowing_step_exactly() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    convbn_with_batches(path("clean").as_ref(), &[Some(0), Some(1), Some(2)]);
    convbn_with_batches(path("spoilt").as_ref(), &[Some(0), Some(1), Some(2), None, None, None]);

    let mut program = load_case("convbn");
    let mut update = UpdateRule::default();
    (update.accumulate, update.clip_norm) = (Some(2), Some(1.0));
    update.run(&mut program).unwrap();
    let mut scale = DynamicScale::default();
    (scale.init, scale.min) = (Some(1.0), Some(0.25));
    let mut amp = for_paddle(Amp::new(DType::Fp16));
    amp.loss_scale = Some(LossScale::Dynamic(scale));
    let loss_scale = amp.apply(&mut program).unwrap().loss_scale.unwrap();

    let mut checks = PaddleChecks::new();
    for run in ["clean", "spoilt"] {
        checks.add(
            run,
            &program,
            &["--run", &path(run), "--emulate", "--save", &path(&format!("{run}.safetensors"))],
        );
    }
    checks.accepted();
    let [clean, spoilt] =
        ["clean", "spoilt"].map(|run| read_tensors(path(&format!("{run}.safetensors"))).unwrap());
    let changed: Vec<&str> = clean
        .iter()
        .filter(|(name, tensor)| spoilt[*name] != **tensor)
        .map(|(name, _)| name.as_str())
        .collect();
    assert_eq!(changed, [loss_scale.as_str(), "num_good_steps_0"]);
    assert_eq!(spoilt[&loss_scale].to_f64(), [0.25]);
    let initial = read_tensors(case_folder("convbn").join("init.safetensors")).unwrap();
    assert_ne!(clean["conv2d_0.w_0.master"], initial["conv2d_0.w_0"]);
}

/// Paddle's CPU build computes nothing in half precision, so here only the embedding is stored and looked up in half.
#[test]
#[ignore = "needs Paddle"]
fn the_python_example_trains_our_output_from_pretrained_weights() {
    let folder = tempfile::tempdir().unwrap();
    let (main, startup) = (folder.path().join("half.pdmodel"), folder.path().join("half_startup.pdmodel"));
    for dtype in [DType::Fp16, DType::Bf16] {
        let mut amp = Amp::new(dtype);
        amp.keep.fp32 = ["matmul_v2", "elementwise_*", "layer_norm", "relu", "reshape2", "sum", "cast"]
            .map(String::from)
            .into();
        amp.keep.half = vec!["lookup_table_v2".into()];
        let mut program = load_case("seedlm");
        assert_eq!(amp.apply(&mut program).unwrap().masters.len(), 1);
        program.save_with_startup(&main, &startup).unwrap();

        let (case, wanted) = (case_folder("seedlm"), expected("seedlm"));
        let mut python = std::process::Command::new(crate::judge::python());
        python
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/train_in_paddle.py"))
            .args([&main, &startup]);
        python
            .args([case.join("init.safetensors"), case.join("feed.safetensors")])
            .args([wanted["loss"].as_str().unwrap(), "16"]);
        let output = python.output().unwrap();
        let losses: Vec<f64> =
            String::from_utf8_lossy(&output.stdout).lines().filter_map(|line| line.parse().ok()).collect();
        assert_eq!(losses.len(), 8, "{}", String::from_utf8_lossy(&output.stderr));
        for (ours, theirs) in losses.iter().zip(wanted["losses"].as_array().unwrap()) {
            assert!((ours / theirs.as_f64().unwrap() - 1.0).abs() <= 3e-2, "{dtype}: {losses:?}");
        }
    }
}
