//! Runs the rewrite inside a pipeline of one's own, beside a custom op and a custom pass.
//! It needs no executor:
//!
//!     cargo run --no-default-features --example pipeline

use halfpass::{
    Amp, Builder, CustomOp, DType, Init, Minimize, Op, Optimizer, OptimizerKind, Pass, PassManager,
    Precision, Program, Result, SlotPrecision,
};

fn main() -> Result<()> {
    print!("{}", compile()?);
    Ok(())
}

/// A norm that only our own runtime has a kernel for. Like layer norm, it wants its scale in fp32.
fn register_rms_norm() -> Result<()> {
    CustomOp::new("my_rms_norm", Precision::Free)
        .input("X", SlotPrecision::Op)
        .input("Scale", SlotPrecision::Fp32)
        .output("Out", SlotPrecision::Op)
        .attr("epsilon", 1e-6f32)
        .shape_rule(|_, inputs| {
            let (x, scale) = (&inputs[0], &inputs[1]);
            if x.shape.last().map(std::slice::from_ref) != Some(&scale.shape) {
                return Err(format!("the scale is {scale}, but must match the last axis of {x}"));
            }
            Ok(vec![x.clone()])
        })
        .grad_op(&["X", "Scale"], &["Out"], &["X", "Scale"])
        .register()
}

/// Switches every GELU to its faster approximation.
struct FastGelu;

impl Pass for FastGelu {
    fn name(&self) -> &str {
        "fast-gelu"
    }

    fn run(&mut self, program: &mut Program) -> Result<()> {
        for op in program.main.ops.iter_mut().filter(|op| op.kind == "gelu") {
            op.attrs.set("approximate", true);
        }
        Ok(())
    }
}

fn compile() -> Result<Program> {
    register_rms_norm()?;
    let net = Builder::new();
    let hidden = net.data("x", DType::Fp32, &[-1, 16]).linear("up", 64).gelu();
    let scale = net.param("norm.scale", DType::Fp32, &[64], Init::Constant(1.0));
    let prediction = hidden.apply(Op::new("my_rms_norm").input("Scale", scale.name())).linear("down", 1);
    net.loss(prediction.mse(net.data("y", DType::Fp32, &[-1, 1])));
    let mut program = net.finish()?;

    PassManager::new()
        .with(FastGelu)
        .with(Minimize::new(Optimizer::new(OptimizerKind::Sgd, 0.01)))
        .with(Amp::new(DType::Bf16))
        .run_observed(&mut program, |pass, program| eprintln!("{pass}: {} ops", program.main.ops.len()))?;
    Ok(program)
}

/// The listing is stable, so a snapshot shows every change to the pipeline in review.
#[test]
fn the_pipeline_gives_the_reviewed_program() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/snapshots");
    insta::with_settings!({snapshot_path => folder, prepend_module_to_snapshot => false}, {
        insta::assert_snapshot!("example_pipeline", compile().unwrap());
    });
}
