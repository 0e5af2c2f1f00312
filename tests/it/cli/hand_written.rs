//! Programs as people write them by hand: terse, and with their own backward pass and update.

use serde_json::{Value, json};

use super::{ONE, sandbox, write_x};
use crate::support::{Outcome, Sandbox, assert_close, floats, ints};

const SCALED: &str = "--dtype fp16 --loss-scale 128";
const UNCHECKED: &str = "--dtype fp16 --loss-scale 128 --no-overflow-check";

fn var(name: &str, kind: &str, shape: &[i64]) -> Value {
    json!({"name": name, "kind": kind, "dtype": "fp32", "shape": shape})
}

/// `slots` reads like `X=a Y=b -> Out=c`.
fn op(role: &str, kind: &str, slots: &str) -> Value {
    let side = |text: &str| -> Value {
        let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        pairs.map(|(slot, name)| (slot, json!([name]))).collect()
    };
    let (inputs, outputs) = slots.split_once("->").unwrap();
    json!({"type": kind, "inputs": side(inputs), "outputs": side(outputs), "role": role})
}

fn with(mut op: Value, attrs: Value) -> Value {
    op["attrs"] = attrs;
    op
}

fn fill(role: &str, name: &str, shape: &[i64], value: f64) -> Value {
    with(op(role, "fill_constant", &format!("-> Out={name}")), json!({"shape": shape, "value": value}))
}

struct Source {
    vars: Vec<Value>,
    ops: Vec<Value>,
    startup: Vec<Value>,
    outputs: Vec<&'static str>,
}

impl Source {
    /// `loss = mean(x * w)`, so that the gradient of `w` is `x`.
    fn forward() -> Self {
        let ops =
            vec![op("forward", "matmul_v2", "X=x Y=w -> Out=y"), op("forward", "mean", "X=y -> Out=loss")];
        Self { vars: vec![var("x", "data", &[-1, 1])], ops, startup: Vec::new(), outputs: Vec::new() }.filled(
            "w",
            "param",
            &[1, 1],
            1.0,
        )
    }

    /// The same with its backward pass, from `seed`, and SGD at a rate of 0.125.
    fn finished(seed: Value) -> Self {
        let mut source = Self::forward().filled("lr", "state", &[1], 0.125);
        source.ops.extend([
            seed,
            op("backward", "mean_grad", "X=y Out@GRAD=loss@GRAD -> X@GRAD=dy"),
            op("backward", "matmul_v2_grad", "X=x Y=w Out@GRAD=dy -> Y@GRAD=dw"),
            op("optimize", "sgd", "Param=w Grad=dw LearningRate=lr -> ParamOut=w"),
        ]);
        source
    }

    fn usual() -> Self {
        Self::finished(fill("backward", "loss@GRAD", &[], 1.0))
    }

    fn filled(mut self, name: &str, kind: &str, shape: &[i64], value: f64) -> Self {
        self.vars.push(var(name, kind, shape));
        self.startup.push(fill("forward", name, shape, value));
        self
    }

    /// Writes `p.json`, and `x.safetensors` with these rows.
    fn written(&self, x: &[f32]) -> Sandbox {
        let sandbox = Sandbox::new();
        let program = json!({
            "format": "halfpass", "version": 1, "loss": "loss", "outputs": self.outputs, "paddle": {"opaque": {}},
            "main": {"vars": self.vars, "ops": self.ops}, "startup": {"ops": self.startup},
        });
        sandbox.write("p.json", program.to_string());
        write_x(&sandbox, "x.safetensors", x);
        sandbox
    }

    #[track_caller]
    fn run(&self, x: &[f32], flags: &str) -> Outcome {
        run(&self.written(x), &format!("--batch-size 1 {flags}"))
    }
}

#[track_caller]
fn run(sandbox: &Sandbox, flags: &str) -> Outcome {
    sandbox.run(&format!("run p.json --data x.safetensors --device cpu --json --fetch w {flags}")).ok()
}

#[test]
fn any_op_may_seed_the_backward_pass() {
    let values = json!({"shape": [], "dtype": "fp32", "fp32_values": [1]});
    let seeds = [
        fill("backward", "loss@GRAD", &[1], 1.0),
        fill("forward", "loss@GRAD", &[], 1.0),
        with(op("backward", "assign_value", "-> Out=loss@GRAD"), values),
        op("backward", "assign", "X=one -> Out=loss@GRAD"),
    ];
    for seed in seeds {
        let source = Source::finished(seed.clone()).filled("one", "state", &[], 1.0);
        for flags in [SCALED, UNCHECKED] {
            let outcome = source.run(&[1.0], &format!("{flags} --fetch dw"));
            assert_eq!(outcome.fetched("w"), [[0.875]], "{seed}");
            assert_eq!(outcome.fetched("dw"), [[128.0]], "{seed}");
            assert_eq!(outcome.column("loss_scale"), [128.0], "{seed}");
        }
    }
}

#[test]
fn a_finished_program_without_roles_gets_masters_a_scale_and_skips() {
    let mut source = Source::usual();
    source.ops.iter_mut().for_each(|op| op["role"] = "forward".into());
    let outcome = source.run(&[1.0, f32::INFINITY], &format!("{SCALED} --fetch w.master --fetch dw"));
    assert_eq!(outcome.fetched("w.master"), [[0.875], [0.875]]);
    assert_eq!(outcome.fetched("dw")[0], [128.0]);
}

#[test]
fn backward_ops_that_are_not_linear_see_true_gradients() {
    let backward = |kind, slots| op("backward", kind, slots);
    let normalised = vec![
        backward("elementwise_mul", "X=dw Y=dw -> Out=squares"),
        backward("sqrt", "X=squares -> Out=norm"),
        backward("elementwise_div", "X=dw Y=norm -> Out=dw"),
    ];
    let signed =
        vec![backward("abs", "X=dw -> Out=size"), backward("elementwise_div", "X=dw Y=size -> Out=dw")];
    let root = vec![backward("sqrt", "X=dw -> Out=dw")];
    for (ops, expected) in [(normalised, 0.875), (signed, 0.875), (root, 0.75)] {
        let mut source = Source::usual();
        source.ops.splice(5..5, ops);
        for flags in ["", SCALED, UNCHECKED] {
            assert_eq!(source.run(&[4.0], flags).fetched("w"), [[expected]], "{flags}");
        }
    }
}

#[test]
fn a_gradient_that_comes_as_data_is_checked_and_clipped() {
    let mut source = Source::forward().filled("lr", "state", &[1], 0.125);
    source.ops.push(op("optimize", "sgd", "Param=w Grad=x LearningRate=lr -> ParamOut=w"));
    let outcome = source.run(&[4.0, f32::INFINITY], "--dtype fp16 --clip-norm 1");
    assert_eq!(outcome.fetched("w"), [[0.875], [0.875]]);
    assert_eq!(outcome.summary()["skipped"], 1);
}

#[test]
fn a_loss_may_be_declared_with_one_axis() {
    let mut source = Source::forward();
    source.vars.push(var("loss", "temp", &[1]));
    source.ops[1] = op("forward", "mean", "X=y -> Out=m");
    source.ops.push(op("forward", "elementwise_mul", "X=m Y=m -> Out=square"));
    source.ops.push(op("forward", "elementwise_add", "X=m Y=square -> Out=loss"));
    for flags in ["", SCALED] {
        let outcome = source.run(&[1.0], &format!("--optimizer sgd --lr 0.125 {flags}"));
        assert_eq!((outcome.column("loss"), outcome.fetched("w")), (vec![2.0], vec![vec![0.625]]));
    }
}

#[test]
fn labels_may_be_declared_without_the_axis_of_classes() {
    let train = |shape: &[i64], labels: &[i64]| {
        let mut source = Source::forward();
        source.vars[1] = var("w", "param", &[1, 3]);
        source.startup[0] = fill("forward", "w", &[1, 3], 1.0);
        source.vars.push(json!({"name": "label", "kind": "data", "dtype": "int64", "shape": shape}));
        source.ops[1] = op("forward", "softmax_with_cross_entropy", "Logits=y Label=label -> Loss=each");
        source.ops.push(op("forward", "mean", "X=each -> Out=loss"));
        let sandbox = source.written(&[]);
        sandbox.write_tensors(
            "x.safetensors",
            [("x", floats(&[2, 1], &[1.0, 2.0])), ("label", ints(&[2], labels))],
        );
        sandbox.run("run p.json --data x.safetensors --eval x.safetensors --optimizer sgd --fetch w --json")
    };
    assert_eq!(train(&[-1], &[0, 2]).ok().stdout, train(&[-1, 1], &[0, 2]).ok().stdout);
    train(&[-1], &[0, 3]).exits(1, &["`label`", "row 1"]);
}

#[test]
fn batch_norm_without_side_outputs_moves_its_statistics_on_clean_steps() {
    let mut source = Source::forward().filled("m", "state", &[1], 0.0).filled("v", "state", &[1], 1.0);
    source.ops[1] = op("forward", "batch_norm", "X=y Mean=m Variance=v -> Y=z");
    source.ops.push(op("forward", "mean", "X=z -> Out=loss"));
    let sandbox = source.written(&[1.0, 3.0, f32::INFINITY, 1.0]);
    let outcome = run(&sandbox, &format!("--optimizer sgd --batch-size 2 --fetch m {SCALED}"));
    assert_close(&outcome.fetched("m").concat(), &[0.2, 0.2], 1e-6, "the running mean");
}

#[test]
fn an_error_times_itself_does_not_overflow() {
    let mut source = Source::forward();
    source.ops[1] = op("forward", "elementwise_mul", "X=y Y=y -> Out=square");
    source.ops.push(op("forward", "mean", "X=square -> Out=loss"));
    assert_eq!(source.run(&[300.0], "--dtype fp16").column("loss"), [90000.0]);
}

#[test]
fn a_half_output_that_follows_the_optimizer_keeps_its_dtype() {
    let mut source = Source::usual();
    source.ops.push(with(op("forward", "cast", "X=w -> Out=after"), json!({"out_dtype": "fp16"})));
    source.outputs.push("after");
    let sandbox = source.written(&[1.0]);
    sandbox.run("rewrite p.json --loss-scale 128 -o p.json").ok();
    let program = halfpass::Program::load(sandbox.path("p.json")).unwrap();
    assert_eq!(program.main.var("after").unwrap().dtype(), Some(halfpass::DType::Fp16));
    assert_eq!(run(&sandbox, "--fetch after").fetched("after"), [[0.875]]);
}

#[test]
fn fetching_data_that_no_op_reads_is_a_bad_input() {
    let mut source = Source::usual();
    source.vars.push(var("unused", "data", &[-1, 1]));
    source.written(&[1.0]).run("run p.json --data x.safetensors --fetch unused").exits(1, &["`unused`"]);
}

#[test]
fn a_skipped_first_step_shows_the_rate_that_the_warm_up_starts_at() {
    let sandbox = sandbox();
    write_x(&sandbox, "x.safetensors", &[f32::INFINITY, 1.0, 1.0]);
    let outcome = sandbox.run(&format!("{ONE} --data x.safetensors --lr-warmup 2 {SCALED}")).ok();
    assert_eq!(outcome.column("lr"), [0.0625, 0.0625, 0.125]);
}

#[test]
fn a_branch_may_not_read_a_temporary_that_nothing_writes() {
    let mut source = Source::usual();
    source.vars.extend([
        var("ghost", "temp", &[1, 1]),
        json!({"name": "due", "kind": "data", "dtype": "bool", "shape": [1]}),
    ]);
    let mut branch =
        with(op("optimize", "conditional_block", "Cond=due ->"), json!({"is_scalar_condition": true}));
    branch["blocks"] = json!([{"ops": [op("optimize", "assign", "X=ghost -> Out=w")]}]);
    source.ops.push(branch);
    source.written(&[1.0]).run("check p.json").exits(1, &["`ghost` is read before any op writes it"]);
}

#[test]
fn an_inferred_shape_is_held_to_the_limits() {
    let mut source = Source::usual();
    source.vars.extend([var("column", "data", &[1 << 30, 1]), var("row", "data", &[1, 1 << 30])]);
    source.ops.push(op("forward", "matmul_v2", "X=column Y=row -> Out=outer"));
    source.written(&[1.0]).run("check p.json").exits(1, &["`outer`", "beyond the limit"]);
}

#[test]
fn a_parameter_cannot_stand_for_a_gradient() {
    let source = Source::usual().filled("dw", "param", &[1, 1], 0.0);
    source.written(&[1.0]).run("rewrite p.json -o half.json").exits(1, &["the gradient `dw` is a parameter"]);
}

#[test]
fn a_cast_of_a_mask_need_not_name_its_input_dtype() {
    let mut source = Source::forward();
    source.ops.splice(
        ..1,
        [
            with(op("forward", "cast", "X=x -> Out=mask"), json!({"out_dtype": "bool"})),
            with(op("forward", "cast", "X=mask -> Out=ones"), json!({"out_dtype": "fp32"})),
            op("forward", "matmul_v2", "X=ones Y=w -> Out=y"),
        ],
    );
    assert_eq!(source.run(&[3.0], "--optimizer sgd --lr 0.125 --dtype bf16").fetched("w"), [[0.875]]);
}

/// The usual program, with its gradient computed in a branch that declares it too. Main gives it the shape `outer`.
fn with_gradient_in_branch(outer: &[i64]) -> Source {
    let mut source = Source::usual();
    source.vars.extend([
        var("dw", "temp", outer),
        json!({"name": "due", "kind": "data", "dtype": "bool", "shape": [1]}),
    ]);
    let mut branch =
        with(op("backward", "conditional_block", "Cond=due ->"), json!({"is_scalar_condition": true}));
    branch["blocks"] = json!([{"vars": [var("dw", "temp", &[1, 1])], "ops": [source.ops[4]]}]);
    source.ops[4] = branch;
    source
}

#[test]
fn a_gradient_may_not_be_declared_two_ways() {
    let source = with_gradient_in_branch(&[2, 1]);
    let refusal = "the gradient `dw` is fp32[2, 1] in main but fp32[1, 1] in a sub-block";
    source.written(&[1.0]).run("rewrite p.json -o half.json").exits(1, &[refusal]);
}

#[test]
fn a_gradient_that_only_a_branch_writes_is_not_taken_for_data() {
    with_gradient_in_branch(&[1, 1]).written(&[1.0]).run("rewrite p.json --dtype bf16 -o half.json").ok();
}

#[test]
fn a_gradient_whose_shape_depends_on_the_batch_cannot_be_accumulated() {
    let mut source = Source::usual();
    source.ops[4]["role"] = json!("optimize");
    let sandbox = source.written(&[1.0]);
    sandbox.run("rewrite p.json --accumulate 2 -o half.json").exits(1, &["`dy`", "depends on the batch"]);
}

#[test]
fn a_parameter_must_be_a_tensor_in_startup_too() {
    let sandbox = Source::usual().written(&[1.0]);
    let mut program: Value = serde_json::from_slice(&sandbox.read("p.json")).unwrap();
    program["startup"] = json!({"vars": [{"name": "w", "kind": "param", "paddle": "opaque"}]});
    sandbox.write("p.json", program.to_string());
    sandbox.run("check p.json").exits(1, &["`w`", "fp32[1, 1] in main but no tensor in startup"]);
}

#[test]
fn a_sparse_gradient_cannot_be_widened_for_a_master() {
    let mut source = Source::usual();
    source.vars.push(json!({"name": "rows", "paddle": "opaque"}));
    source.ops[5]["inputs"]["Grad"] = json!(["rows"]);
    source.ops.insert(5, op("backward", "to_selected_rows", "X=dw -> Out=rows"));
    let sandbox = source.written(&[1.0]);
    let refusal = "`rows` is sparse, so it cannot be widened for a master of `w`";
    sandbox.run("rewrite p.json --dtype bf16 -o half.json").exits(1, &[refusal]);
    sandbox.run("rewrite p.json --dtype bf16 --level o1 -o half.json").ok();
}
