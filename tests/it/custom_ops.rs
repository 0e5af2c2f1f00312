//! Registered ops in the verifier, the backward pass and the rewrite. Each test registers types of its own.

use halfpass::SlotPrecision::{Fp32, Op as Own, Unchanged};
use halfpass::{
    Amp, Builder, CustomOp, DType, Init, Minimize, Op, Optimizer, OptimizerKind, PassManager, Precision,
    Program, Role, Session, TensorType, append_backward, verify,
};

use crate::backward::on_cpu;
use crate::support::floats;

fn binary(kind: &str, precision: Precision) -> CustomOp {
    CustomOp::new(kind, precision).input("X", Own).input("Y", Own).output("Out", Own)
}

/// `mean(op(x, w))`, with `w` = 3.
fn around(op: Op) -> Program {
    let net = Builder::new();
    net.param("w", DType::Fp32, &[1], Init::Constant(3.0));
    net.loss(net.data("x", DType::Fp32, &[1]).apply(op.input("Y", "w")).mean().named("loss"));
    net.finish().unwrap()
}

fn multiply(x: &str, y: &str, out: &str) -> Op {
    Op::new("elementwise_mul").input("X", x).input("Y", y).output("Out", out)
}

#[test]
fn the_verifier_applies_the_slots_attributes_and_shape_rule() {
    let rule = |op: &Op, inputs: &[TensorType]| match op.attrs.get("copies").and_then(|attr| attr.as_int()) {
        Some(copies @ 1..) => Ok(vec![TensorType::new(inputs[0].dtype, [copies])]),
        _ => Err("`copies` must be 1 or more".to_owned()),
    };
    binary("repeated", Precision::Free).attr("copies", 5).shape_rule(rule).register().unwrap();
    let program = around(Op::new("repeated"));
    assert_eq!(program.main.var("repeated").unwrap().ty, Some(TensorType::new(DType::Fp32, [5])));
    let fault = |edit: fn(&mut Op)| {
        let mut program = program.clone();
        edit(&mut program.main.ops[0]);
        verify(&program).unwrap_err().to_string()
    };
    assert!(fault(|op| op.attrs.set("copies", 0)).contains("op 0 (repeated): `copies` must be 1 or more"));
    assert!(fault(|op| op.attrs.set("copies", "two")).contains("the attribute `copies` cannot be"));
    assert!(fault(|op| op.inputs.set("Z", ["w"])).contains("there is no input slot `Z`"));
}

#[test]
fn a_session_refuses_it_by_name_and_backward_wants_a_gradient() {
    binary("opaque", Precision::Free).register().unwrap();
    let mut program = around(Op::new("opaque"));
    let error = Session::new(&program, on_cpu([])).err().unwrap().to_string();
    assert!(error.contains("(opaque): it has no kernel"), "{error}");
    let error = append_backward(&mut program, "loss").unwrap_err().to_string();
    assert!(error.contains("(opaque) has no gradient"), "{error}");
}

#[test]
fn a_recipe_becomes_only_the_ops_that_are_needed() {
    let recipe = |op: &Op| {
        let gain = op.attrs.get("gain").unwrap().clone();
        let scaled = Op::new("scale").input("X", "Out@GRAD").output("Out", "scaled").attr("scale", gain);
        vec![scaled, multiply("scaled", "Y", "X@GRAD"), multiply("scaled", "X", "Y@GRAD")]
    };
    let definition = binary("product", Precision::Free).attr("gain", 2.0f32);
    definition.grad_recipe(&["Out"], &["X", "Y"], recipe).register().unwrap();
    let mut program = around(Op::new("product"));
    append_backward(&mut program, "loss").unwrap();
    let backward = program.main.ops.iter().filter(|op| op.role == Role::Backward);
    let kinds: Vec<&str> = backward.map(|op| op.kind.as_str()).collect();
    assert_eq!(kinds, ["fill_constant", "reduce_mean_grad", "scale", "elementwise_mul"]);

    // The gradient does not read the forward result, so any op that runs can stand in for the custom one.
    program.main.ops[0] = multiply("x", "w", "product");
    let batch = [("x".to_owned(), floats(&[1], &[5.0]))].into();
    let report = Session::new(&program, on_cpu(["w@GRAD"])).unwrap().step(&batch).unwrap();
    assert_eq!(report.fetched[0].1.to_f64(), [10.0]);
}

#[test]
fn a_recipe_that_leaves_out_a_gradient_is_an_error() {
    let recipe = |_: &Op| vec![multiply("Out@GRAD", "Y", "X@GRAD")];
    binary("lopsided", Precision::Free).grad_recipe(&["Out"], &["X", "Y"], recipe).register().unwrap();
    let error = append_backward(&mut around(Op::new("lopsided")), "loss").unwrap_err().to_string();
    assert!(error.contains("(lopsided): its gradient recipe needs `Y@GRAD`"), "{error}");
}

#[test]
fn the_rewrite_follows_the_precision_of_the_op_and_of_each_slot() {
    for (kind, precision, own) in
        [("fused", Precision::Half, DType::Fp16), ("wide", Precision::Fp32, DType::Fp32)]
    {
        let definition = CustomOp::new(kind, precision).input("X", Own).input("W", Own).input("Gain", Fp32);
        let definition = definition.input("Mask", Unchanged).output("Out", Fp32);
        definition.grad_op(&["X", "W", "Gain", "Mask"], &["Out"], &["X", "W", "Gain"]).register().unwrap();
        let net = Builder::new();
        let [w, gain] =
            ["w", "gain"].map(|name| net.param(name, DType::Fp32, &[4], Init::Constant(1.0)).name());
        let mask = net.data("mask", DType::Fp32, &[4]).name();
        let op = Op::new(kind).input("W", w).input("Gain", gain).input("Mask", mask);
        net.loss(net.data("x", DType::Fp32, &[-1, 4]).linear("fc", 4).apply(op).mean());
        let mut program = net.finish().unwrap();
        let minimize = Minimize::new(Optimizer::new(OptimizerKind::Sgd, 0.1));
        PassManager::new().with(minimize).with(Amp::new(DType::Fp16)).run(&mut program).unwrap();

        let ours: Vec<&Op> = program.main.ops.iter().filter(|op| op.kind.starts_with(kind)).collect();
        assert_eq!(ours.len(), 2, "{program}");
        for (slot, names) in ours.iter().flat_map(|op| op.inputs.iter().chain(op.outputs.iter())) {
            let expected = if slot.starts_with(['X', 'W']) { own } else { DType::Fp32 };
            assert_eq!(program.main.var(&names[0]).unwrap().dtype(), Some(expected), "{slot}\n{program}");
        }
        assert_eq!(program.main.var("w.master").is_some(), own.is_half());
        assert!(program.main.var("gain.master").is_none());
    }
}

#[test]
fn definitions_that_do_not_fit_together_are_refused() {
    let plain = || binary("misfit", Precision::Free);
    let unnamed_output = CustomOp::new("misfit", Precision::Free).input("X", Own).output("Y", Own);
    let misfits = [
        (binary("relu", Precision::Free), "`relu` is already defined"),
        (CustomOp::new("misfit", Precision::Free), "it needs a name, an output"),
        (plain().output("X", Own), "the slot name `X` is taken"),
        (plain().grad_op(&["X"], &["out"], &["X"]), "did you mean `Out`?"),
        (plain().input("Ids", Unchanged).grad_op(&["Ids"], &["Out"], &["Ids"]), "no floating input slot"),
        (unnamed_output.grad_op(&[], &["Y"], &["X"]), "add `X` to `reads`"),
    ];
    for (definition, phrase) in misfits {
        let error = definition.register().unwrap_err().to_string();
        assert!(error.contains(phrase), "{error}");
    }
}
