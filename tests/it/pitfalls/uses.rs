//! Precision follows use: what each kind of use keeps in fp32, and where that ends.

use halfpass::{Reason, Target};

use super::*;

impl Net {
    /// `h`, the result of a layer.
    fn hidden() -> Self {
        Self::default().data("x", &[-1, 64]).layer("x", "h")
    }

    fn layer(self, x: &str, out: &str) -> Self {
        let weight = format!("{out}.w");
        self.param(&weight, &[64, 64], 0.5).op2("matmul_v2", x, &weight, out)
    }

    fn typed(mut self, name: &str, dtype: DType, shape: &[i64]) -> Self {
        self.0.main.declare(Var::new(name, VarKind::Data, TensorType::new(dtype, shape)));
        self
    }

    fn cast(self, x: &str, out: &str, dtype: DType) -> Self {
        self.op(unary("cast", x, out).attr("out_dtype", dtype))
    }

    fn row_mean(self, x: &str, out: &str) -> Self {
        self.op(unary("reduce_mean", x, out).attr("dim", vec![1]).attr("keep_dim", true))
    }

    /// Asserts that the ops which write `wide` are fp32 for this reason, and those which write `half` are half.
    #[track_caller]
    fn places(&self, amp: &Amp, reason: Reason, wide: &[&str], half: &[&str]) {
        let report = amp.apply(&mut self.0.clone()).unwrap();
        let decision = |name: &str| report.decisions.iter().find(|it| it.output == name).expect(name);
        for it in wide.iter().map(|name| decision(name)) {
            assert_eq!((it.precision, &it.reason), (Some(DType::Fp32), &reason), "{it}");
        }
        for it in half.iter().map(|name| decision(name)) {
            assert_eq!(it.precision, amp.dtype, "{it}");
        }
    }
}

fn halves() -> [Amp; 2] {
    [DType::Fp16, DType::Bf16].map(Amp::new)
}

#[test]
fn a_probability_is_followed_through_arithmetic_and_no_further_back() {
    let net = Net::hidden()
        .op1("relu", "h", "active")
        .op1("tanh", "active", "logit")
        .layer("logit", "other")
        .op1("sigmoid", "logit", "p")
        .op(unary("scale", "p", "q").attr("scale", -1.0f32).attr("bias", 1.0f32))
        .op(unary("clip", "q", "safe").attr("min", 1e-3f32))
        .op1("log", "safe", "y");
    for mut amp in halves() {
        net.places(&amp, Reason::Probability, &["p", "q", "safe"], &["h", "logit"]);
        amp.keep.half = vec!["sigmoid".into()];
        net.places(&amp, Reason::Probability, &["q"], &["p"]);
    }
}

#[test]
fn a_choice_is_followed_through_a_product_of_activations_and_a_comparison() {
    let scores = Net::hidden()
        .layer("x", "k")
        .op(unary("matmul_v2", "h", "scores").input("Y", "k").attr("trans_y", true))
        .op(unary("arg_max", "scores", "best").attr("axis", 1i64));
    let length = Net::hidden()
        .op1("sigmoid", "h", "p")
        .op1("tanh", "x", "limit")
        .op2("greater_than", "p", "limit", "on")
        .cast("on", "count", DType::Int64);
    for amp in halves() {
        scores.places(&amp, Reason::Exact, &["scores", "best"], &["h", "k"]);
        length.places(&amp, Reason::Exact, &["p", "on"], &["h"]);
    }
}

#[test]
fn positions_are_fp32_until_they_meet_an_activation() {
    let net = Net::hidden().typed("at", DType::Int64, &[-1, 1]).param("frequencies", &[1, 64], 0.5).cast(
        "at",
        "real",
        DType::Fp32,
    );
    let bias = net.clone().op2("matmul_v2", "real", "frequencies", "ramp").op1("tanh", "ramp", "bias");
    let bias =
        bias.op2("elementwise_add", "h", "bias", "sum").op1("relu", "sum", "active").layer("active", "y");
    let stretched = net
        .op(unary("scale", "real", "slow").attr("scale", 0.25f32))
        .op2("matmul_v2", "slow", "frequencies", "angle")
        .op1("sin", "angle", "code")
        .layer("code", "y");
    for amp in halves() {
        bias.places(&amp, Reason::FromIntegers, &["ramp", "bias"], &["sum", "y"]);
        stretched.places(&amp, Reason::Angle, &["slow", "angle", "code"], &["y"]);
    }
}

#[test]
fn positions_make_no_layer_however_they_are_computed() {
    let from = |dtype| Net::default().typed("at", dtype, &[-1, 64]);
    let cast = || from(DType::Int64).cast("at", "real", DType::Fp32);
    for positions in [
        cast().op1("cumsum", "real", "p"),
        cast().op1("abs", "real", "p"),
        cast().data("speed", &[-1, 1]).op2("elementwise_mul", "real", "speed", "p"),
        from(DType::Int64).cast("at", "real", DType::Fp64).cast("real", "p", DType::Fp32),
        from(DType::Bool).cast("at", "real", DType::Fp32).op1("cumsum", "real", "p"),
    ] {
        let net = positions.layer("p", "angle").op1("cos", "angle", "code").layer("code", "y");
        halves().iter().for_each(|amp| net.places(amp, Reason::Angle, &["angle"], &["y"]));
    }
}

#[test]
fn a_weight_that_is_stored_as_integers_makes_a_layer() {
    let net = Net::hidden()
        .op(Op::new("fill_constant")
            .output("Out", "codes")
            .attr("shape", vec![64i64, 64])
            .attr("dtype", DType::Int32))
        .cast("codes", "levels", DType::Fp32)
        .op(unary("scale", "levels", "w").attr("scale", 0.03f32))
        .op2("matmul_v2", "h", "w", "y")
        .op(unary("arg_max", "y", "best").attr("axis", 1i64));
    halves().iter().for_each(|amp| net.places(amp, Reason::Exact, &["best"], &["h", "y"]));
}

#[test]
fn a_comparison_with_the_maximum_is_a_choice() {
    let net = Net::hidden()
        .op1("sigmoid", "h", "p")
        .op(unary("reduce_max", "p", "most").attr("dim", vec![1]).attr("keep_dim", true))
        .op2("equal", "p", "most", "chosen");
    halves().iter().for_each(|amp| net.places(amp, Reason::Exact, &["p", "most", "chosen"], &["h"]));
}

#[test]
fn squares_and_their_sums_are_found_however_they_are_spelt() {
    let fp16 = Amp::new(DType::Fp16);
    let reshaped = |x, out, shape: &[i32]| unary("reshape2", x, out).attr("shape", shape.to_vec());
    let squares = Net::hidden().op2("elementwise_mul", "h", "h", "squares");
    let pool = unary("pool2d", "image", "y").attr("pooling_type", "avg").attr("global_pooling", true);
    let halved =
        Net::hidden().op(unary("scale", "h", "half").attr("scale", 0.5f32)).op1("assign", "h", "copy");
    let dot = Net::hidden().op(reshaped("h", "row", &[-1, 1, 64])).op(reshaped("h", "column", &[-1, 64, 1]));
    let dot = dot.op2("matmul_v2", "row", "column", "squares");
    for net in [
        squares.clone().op1("cumsum", "squares", "y"),
        squares.op(reshaped("squares", "image", &[-1, 1, 8, 8])).op(pool),
        halved.op2("elementwise_mul", "half", "copy", "squares").row_mean("squares", "y"),
        dot.clone().op1("sqrt", "squares", "y"),
    ] {
        net.places(&fp16, Reason::Square, &["squares"], &["h"]);
    }
    dot.row_mean("squares", "similarity").places(&fp16, Reason::Square, &[], &["squares"]);
}

#[test]
fn data_is_fp32_into_a_norm_with_stored_statistics_or_beside_embeddings() {
    let data = || Net::default().data("x", &[-1, 64]);
    let embedded = || {
        let lookup = Op::new("lookup_table_v2").input("W", "table").input("Ids", "id").output("Out", "row");
        data().typed("id", DType::Int64, &[-1]).param("table", &[9, 64], 0.5).op(lookup)
    };
    let norm = || Op::new("layer_norm").input("X", "joined").output("Y", "normed");
    let concat = unary("concat", "x", "joined").input("X", "row").attr("axis", 0);
    for net in [
        data().op(unary("scale", "x", "normed").attr("bias", -3000.0f32)),
        data().param("mean", &[64], 3000.0).frozen("mean").op2("elementwise_sub", "x", "mean", "normed"),
        embedded().op(concat).op(norm()),
        embedded().op2("elementwise_add", "x", "row", "joined").op(norm()),
        Net::default().typed("x", DType::Fp64, &[-1, 64]).cast("x", "joined", DType::Fp32).op(norm()),
    ] {
        let net = net.layer("normed", "y");
        halves().iter().for_each(|amp| net.places(amp, Reason::DataIntoNorm, &["normed"], &["y"]));
    }
}

#[test]
fn masks_and_bytes_are_exact_in_half() {
    for dtype in [DType::Bool, DType::Uint8] {
        let net =
            Net::default().typed("x", dtype, &[-1, 64]).cast("x", "real", DType::Fp32).layer("real", "y");
        net.places(&Amp::new(DType::Bf16), Reason::FromIntegers, &[], &["y"]);
    }
    let net = Net::default().typed("x", DType::Bool, &[-1, 64]).cast("x", "whole", DType::Int64);
    let net = net.cast("whole", "real", DType::Fp32).layer("real", "y");
    net.places(&Amp::new(DType::Bf16), Reason::FromIntegers, &[], &["y"]);
}

#[test]
fn a_written_out_norm_is_fp32_from_the_square_to_the_root() {
    for epsilon in [1e-5f32, 1e-12] {
        let net = Net::hidden()
            .op2("elementwise_mul", "h", "h", "squares")
            .row_mean("squares", "mean")
            .op(unary("scale", "mean", "safe").attr("bias", epsilon))
            .op1("sqrt", "safe", "root")
            .op2("elementwise_div", "h", "root", "normed")
            .layer("x", "branch")
            .op2("elementwise_add", "normed", "branch", "stream")
            .layer("stream", "y");
        net.places(&Amp::new(DType::Fp16), Reason::Square, &["squares"], &["stream"]);
        net.places(&Amp::new(DType::Bf16), Reason::Square, &[], &["squares", "stream"]);
    }
}

#[test]
fn only_the_first_norm_after_fp32_data_is_fp32() {
    let norm = |x: &str, out: &str| Op::new("layer_norm").input("X", x).output("Y", out);
    let net = Net::default()
        .data("x", &[-1, 64])
        .row_mean("x", "mean")
        .op2("elementwise_sub", "x", "mean", "centred")
        .layer("centred", "h")
        .op(norm("x", "first"))
        .layer("first", "g")
        .op2("elementwise_add", "h", "g", "stream")
        .op(norm("stream", "second"))
        .layer("second", "y");
    for mut amp in halves() {
        net.places(&amp, Reason::DataIntoNorm, &["centred", "first"], &["h", "stream", "second"]);
        amp.half_io = vec!["x".into()];
        net.places(&amp, Reason::DataIntoNorm, &[], &["first"]);
    }
}

#[test]
fn the_authors_casts_hold_a_product_of_activations_but_no_layer() {
    let widened = Net::default().typed("x", DType::Fp16, &[64, 64]).cast("x", "wide", DType::Fp32);
    let product = widened.clone().op2("matmul_v2", "wide", "wide", "y").cast("y", "back", DType::Fp16);
    product.places(&Amp::new(DType::Fp16), Reason::OwnCast, &["y"], &["back"]);
    widened.layer("wide", "y").cast("y", "back", DType::Fp16).places(
        &Amp::new(DType::Fp16),
        Reason::OwnCast,
        &[],
        &["y"],
    );
}

#[test]
fn a_moving_average_of_an_activation_leaves_the_model_in_half() {
    let net = Net::hidden()
        .op1("relu", "h", "active")
        .layer("active", "y")
        .filled("average", VarKind::State, &[8, 64], 0.0)
        .op(unary("scale", "active", "new").attr("scale", 0.001f32))
        .op(unary("scale", "average", "old").attr("scale", 0.999f32))
        .op2("elementwise_add", "old", "new", "average");
    for amp in halves() {
        let reason = Reason::StateUpdate { state: "average".into() };
        net.places(&amp, reason, &["new", "old", "average"], &["active"]);
    }
}

#[test]
fn the_terms_of_a_moving_average_may_be_stacked_and_summed() {
    let net = Net::hidden()
        .filled("average", VarKind::State, &[64, 64], 0.0)
        .op(unary("scale", "h.w", "new").attr("scale", 0.001f32))
        .op(unary("scale", "average", "old").attr("scale", 0.999f32))
        .op(Op::new("stack").input("X", "old").input("X", "new").output("Y", "terms"))
        .op(unary("reduce_sum", "terms", "average").attr("dim", vec![0]));
    let reason = Reason::StateUpdate { state: "average".into() };
    net.places(&Amp::new(DType::Bf16), reason, &["new", "old", "terms"], &["h"]);
}

#[test]
fn a_frozen_weight_is_not_rounded_for_an_op_that_must_be_fp32() {
    let net = Net::hidden().frozen("h.w").op1("sin", "h.w", "turned");
    assert_eq!(dtype_of(&rewritten(&net.0, &Amp::new(DType::Bf16)), "h.w"), DType::Fp32);
    let huge = Net::default().data("x", &[-1, 1]).param("w", &[1, 1], 1e6).op2("matmul_v2", "x", "w", "y");
    huge.places(&Amp::new(DType::Fp16), Reason::Constant { value: 1e6 }, &["y"], &[]);
}

#[test]
fn the_paddle_target_keeps_in_fp32_what_has_no_kernel() {
    let net = Net::hidden().param("w", &[64, 64], 0.5).op2("matmul", "h", "w", "y");
    let [mut fp16, mut bf16] = halves();
    (fp16.target, bf16.target) = (Target::Paddle, Target::Paddle);
    bf16.keep.half = vec!["matmul".into()];
    net.places(&fp16, Reason::NoKernel, &[], &["h", "y"]);
    net.places(&bf16, Reason::NoKernel, &["y"], &["h"]);
}

#[test]
fn half_inputs_and_outputs_need_no_casts() {
    let mut program = Net::hidden().0;
    program.outputs = vec!["h".into()];
    let mut amp = Amp::new(DType::Bf16);
    amp.half_io = vec!["x".into(), "h*".into()];
    assert_eq!(amp.apply(&mut program).unwrap().casts, 0);
    assert_eq!(["x", "h"].map(|name| dtype_of(&program, name)), [DType::Bf16; 2]);
}

#[test]
fn a_failed_rewrite_leaves_the_program_as_it_was() {
    let original = Net::dot(1.0, 2).op1("relu", "y", "unused").sgd(0.5);
    let mut pattern = Amp::new(DType::Fp16);
    pattern.keep.fp32 = vec!["absent".into()];
    let mut io = Amp::new(DType::Fp16);
    io.half_io = vec!["loss".into()];
    let mut target = Amp::new(DType::Fp16);
    target.target = Target::Onnx;
    for (amp, phrase) in [(pattern, "`absent`"), (io, "half-io pattern `loss`"), (target, "ONNX file")] {
        // The rewrite declares temporaries before it looks at patterns.
        let mut program = original.clone();
        program.main.retain_vars(|var| var.kind != VarKind::Temp);
        let before = program.clone();
        let error = amp.apply(&mut program).unwrap_err().to_string();
        assert!(error.contains(phrase), "{error}");
        assert_eq!(program, before);
    }
}
