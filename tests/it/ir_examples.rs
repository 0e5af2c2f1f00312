//! The programs in `ir-examples/`: how they are built, and snapshots of their rewrites.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use halfpass::{
    Amp, Builder, Conv2d, DType, Init, Level, LossScale, Minimize, Optimizer, OptimizerKind, Pass, Program,
    Role, Value, VarKind,
};

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// The one entry point: every program in the folder has a snapshot, so a new example is a new test.
#[test]
fn rewrites_match_their_snapshots() {
    let files = std::fs::read_dir(folder("ir-examples")).unwrap().map(|entry| entry.unwrap().path());
    let is_program = |path: &PathBuf| path.extension().is_some_and(|end| end == "json" || end == "onnx");
    let mut files: Vec<PathBuf> = files.filter(is_program).collect();
    files.sort();
    assert!(files.len() >= BUILT.len());
    for path in files {
        let name = format!("rewrite_{}", path.file_stem().unwrap().display());
        insta::with_settings!({
            snapshot_path => folder("snapshots"), prepend_module_to_snapshot => false, omit_expression => true,
        }, {
            insta::assert_snapshot!(name, rewrites(Program::load(&path).unwrap()));
        });
    }
}

/// The summary at every setting, and the listing where the forward pass is short enough to review that often.
fn rewrites(mut program: Program) -> String {
    let forward_ops = program.main.ops.iter().filter(|op| op.role == Role::Forward).count();
    let mut minimize = "";
    if program.loss.is_some() && !program.has_role(Role::Backward) {
        Minimize::new(Optimizer::new(OptimizerKind::Sgd, 0.125)).run(&mut program).unwrap();
        minimize = "--optimizer sgd --lr 0.125 ";
    }
    let at = |dtype, level| {
        let mut amp = Amp::new(dtype);
        amp.level = level;
        amp
    };
    let mut straight = Amp::new(DType::Fp16);
    (straight.loss_scale, straight.overflow_check) = (Some(LossScale::Static(128.0)), false);
    let settings = [
        ("--dtype fp16 --loss-scale 128 --no-overflow-check", straight, usize::MAX),
        ("--dtype fp16", Amp::new(DType::Fp16), 12),
        ("--dtype bf16 --level o1", at(DType::Bf16, Level::O1), 5),
        ("--dtype bf16 --level o3", at(DType::Bf16, Level::O3), 5),
    ];
    let mut text = String::new();
    for (flags, amp, longest_listed) in settings {
        let mut rewritten = program.clone();
        let report = amp.apply(&mut rewritten).unwrap();
        writeln!(text, "==== {minimize}{flags}\n{report}").unwrap();
        if forward_ops <= longest_listed {
            writeln!(text, "{rewritten}").unwrap();
        }
    }
    text
}

#[test]
fn the_files_are_what_the_builder_makes() {
    let mut stale = Vec::new();
    for (name, build) in BUILT {
        let (file, mut program) = (format!("{name}.json"), build());
        // The files read better without what halfpass infers.
        program.main.retain_vars(|var| var.kind != VarKind::Temp);
        program.startup.retain_vars(|_| false);
        let json = program.to_json();
        if std::fs::read_to_string(folder("ir-examples").join(&file)).ok().as_ref() != Some(&json) {
            let fresh = Path::new(env!("CARGO_TARGET_TMPDIR")).join(file);
            std::fs::write(&fresh, json).unwrap();
            stale.push(fresh.display().to_string());
        }
    }
    assert!(stale.is_empty(), "stale examples; refresh them with: cp {} ir-examples/", stale.join(" "));
}

type Example = (&'static str, fn() -> Program);

const BUILT: [Example; 6] = [
    ("one_weight", one_weight),
    ("linear", linear),
    ("half_convbn", half_convbn),
    ("digits", digits),
    ("language_model", language_model),
    ("encoder", encoder),
];

fn one_weight() -> Program {
    let net = Builder::new();
    let x = net.data("x", DType::Fp32, &[-1, 1]);
    let w = net.param("w", DType::Fp32, &[1, 1], Init::Constant(1.0));
    net.loss(x.matmul(w).named("y").mean().named("loss"));
    net.finish().unwrap()
}

fn linear() -> Program {
    let net = Builder::new();
    let (x, y) = (net.data("x", DType::Fp32, &[-1, 128]), net.data("y", DType::Fp32, &[-1, 256]));
    let prediction = x.linear("fc", 256).named("prediction");
    net.output(prediction);
    net.loss(prediction.mse(y));
    net.finish().unwrap()
}

fn conv_norm_relu(x: Value<'_>, number: usize, channels: usize) -> Value<'_> {
    let conv = Conv2d::new(channels, 3).padding(1).bias(false);
    x.conv2d(&format!("conv{number}"), conv).batch_norm(&format!("norm{number}")).relu()
}

fn classify(net: &Builder, logits: Value<'_>, label: Value<'_>, ignore_index: Option<i64>) {
    net.output(logits.named("logits"));
    net.loss(logits.cross_entropy(label, ignore_index));
}

/// A whole training program in pure fp16, which is what master weights were made for.
fn half_convbn() -> Program {
    let net = Builder::new();
    let (image, label) =
        (net.data("image", DType::Fp32, &[-1, 1, 8, 8]), net.data("label", DType::Int64, &[-1]));
    let features = conv_norm_relu(image.cast(DType::Fp16), 1, 8).max_pool2d(2, 2).flatten();
    classify(&net, features.linear("fc", 10), label, None);
    let mut program = net.finish().unwrap();
    Minimize::new(Optimizer::new(OptimizerKind::Momentum, 0.02)).run(&mut program).unwrap();
    program
}

fn digits() -> Program {
    let net = Builder::new();
    let (image, label) =
        (net.data("image", DType::Fp32, &[-1, 1, 8, 8]), net.data("label", DType::Int64, &[-1]));
    let features = conv_norm_relu(conv_norm_relu(image, 1, 16), 2, 32).max_pool2d(2, 2).flatten();
    classify(&net, features.linear("fc", 10), label, None);
    net.finish().unwrap()
}

const VOCABULARY: usize = 256;
const LENGTH: usize = 16;
const WIDTH: usize = 32;

fn tokens<'a>(net: &'a Builder, name: &str) -> Value<'a> {
    net.data(name, DType::Int64, &[-1, LENGTH as i64])
}

/// Token 0 is padding.
fn language_model() -> Program {
    let net = Builder::new();
    let (ids, label) = (tokens(&net, "tokens"), tokens(&net, "label"));
    let table = net.param("table", DType::Fp32, &[VOCABULARY, WIDTH], Init::Normal(0.0, 1.0));
    let x = ids.embedding(table, Some(0));
    let mixed = x.layer_norm("norm1").linear("mix1", 3 * WIDTH).linear("mix2", WIDTH).linear("mix3", WIDTH);
    let x = x + mixed.dropout(0.5);
    let x = x + x.layer_norm("norm2").linear("up", 4 * WIDTH).relu().linear("down", WIDTH).dropout(0.1);
    classify(&net, x.linear("head", VOCABULARY), label, Some(0));
    net.finish().unwrap()
}

fn encoder() -> Program {
    let net = Builder::new();
    let (ids, label) = (tokens(&net, "tokens"), tokens(&net, "label"));
    let table = net.param("table", DType::Fp32, &[VOCABULARY, WIDTH], Init::Normal(0.0, 1.0));
    let x = ids.embedding(table, None)
        + net.param("positions", DType::Fp32, &[LENGTH, WIDTH], Init::Normal(0.0, 0.02));
    let x = (x + x.attention("self", 4).dropout(0.1)).layer_norm("norm1");
    let x = (x + x.linear("up", 4 * WIDTH).gelu().linear("down", WIDTH)).layer_norm("norm2");
    classify(&net, x.linear("head", VOCABULARY), label, None);
    net.finish().unwrap()
}
