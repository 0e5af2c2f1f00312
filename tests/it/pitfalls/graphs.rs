//! Graphs that a careless rewrite leaves invalid or changes.

use halfpass::{Block, Reason};

use super::*;

fn layer() -> Net {
    Net::default().data("x", &[-1, 1]).param("w", &[1, 1], 3.0).op2("matmul_v2", "x", "w", "h")
}

#[test]
fn inputs_outputs_and_existing_casts_keep_their_dtypes() {
    let mut net =
        layer().op1("cast", "h", "wide").op2("matmul_v2", "wide", "w", "y").op1("cast", "y", "last");
    net.0.outputs = vec!["y".into(), "last".into()];
    for amp in every_mode() {
        let program = rewritten(&net.0, &amp);
        assert_eq!(["x", "wide", "y", "last"].map(|name| dtype_of(&program, name)), [DType::Fp32; 4]);
        assert!(
            program.main.vars().all(|var| !var.is_persistable() || var.name == "w"),
            "a forward pass needs no more state"
        );
        assert_eq!(fetched(&Run::new(&net.0, &amp, &["last"]).step(&[2.0]), 0), [18.0]);
    }
}

#[test]
fn an_unknown_op_keeps_the_dtypes_that_it_came_with() {
    let unknown = unary("mystery", "h", "m").input("Gain", "g");
    let net = layer().param("g", &[1, 1], 1.0).var("m", VarKind::Temp, &[-1, 1]).op(unknown).op2(
        "matmul_v2",
        "m",
        "g",
        "y",
    );
    let program = rewritten(&net.0, &Amp::new(DType::Fp16));
    let unknown = program.main.ops.iter().find(|op| op.kind == "mystery").unwrap();
    assert!(
        unknown
            .inputs
            .names()
            .chain(unknown.outputs.names())
            .all(|name| dtype_of(&program, name) == DType::Fp32)
    );
    assert_eq!(
        ["w", "h", "y", "g"].map(|name| dtype_of(&program, name)),
        [DType::Fp16, DType::Fp16, DType::Fp16, DType::Fp32]
    );
}

#[test]
fn a_branch_still_reads_its_outer_values_in_fp32() {
    let mut body = Block::default();
    body.ops.push(unary("elementwise_mul", "h", "kept").input("Y", "w"));
    let mut branch = Op::new("conditional_block").input("Cond", "yes").attr("is_scalar_condition", true);
    branch.blocks.push(body);
    let yes = Op::new("fill_constant")
        .output("Out", "yes")
        .attr("shape", vec![1])
        .attr("value", 1.0)
        .attr("dtype", DType::Bool);
    let net = layer().filled("kept", VarKind::State, &[1, 1], 0.0).op(yes).op(branch);
    let program = rewritten(&net.0, &Amp::new(DType::Fp16));
    assert_eq!(["h", "w", "kept"].map(|name| dtype_of(&program, name)), [DType::Fp32; 3]);
    let mut run = Run::with(&program, |_| {});
    run.step(&[10000.0]);
    assert_eq!(run.get("kept"), [90000.0]);
}

#[test]
fn a_cast_is_not_reused_across_a_write() {
    let net = layer().op1("square", "h", "a").op2("matmul_v2", "h", "w", "h").op1("square", "h", "h").op2(
        "elementwise_add",
        "a",
        "h",
        "y",
    );
    let program = net.sum("y").sgd(2f64.powi(-8));
    for amp in every_mode() {
        let mut run = Run::new(&program, &amp, &[]);
        // The loss is w^2 + w^4.
        assert_eq!(run.step(&[1.0]).loss, Some(90.0));
        assert_near(&run.get("w"), &[3.0 - 114.0 / 256.0], 4e-3);
    }
}

#[test]
fn flags_beat_the_policy_and_fp32_beats_half() {
    let program = layer().op2("matmul_v2", "h", "w", "y").op1("square", "y", "z").sum("z").sgd(0.1);
    let mut amp = Amp::new(DType::Fp16);
    amp.policy =
        halfpass::Policy::from_json(r#"{"version": 1, "fp32": ["matmul*"], "half": ["h", "square"]}"#)
            .unwrap();
    amp.keep.half = vec!["y".into()];
    let decisions = amp.apply(&mut program.clone()).unwrap().decisions;
    let precision = |output: &str| {
        decisions.iter().find(|decision| decision.output == output).unwrap().precision.unwrap()
    };
    assert_eq!(
        ["h", "y", "z", "h@GRAD"].map(precision),
        [DType::Fp32, DType::Fp16, DType::Fp16, DType::Fp16]
    );
    assert_eq!(decisions[1].reason, Reason::Policy { pattern: "y".into() });

    amp.keep.fp32 = vec!["sqare".into()];
    let error = amp.apply(&mut program.clone()).unwrap_err().to_string();
    assert!(error.contains("`sqare`") && error.contains("did you mean `square`"), "{error}");
}
