//! Whole training programs: how few kernels and bytes they take, and that this changes no result.

use std::collections::BTreeMap;
use std::path::Path;

use super::{ALL_OPTIONS, Case, binary, cpu, plan, reference, tensor, unary};
use crate::formats::read_tensors;
use crate::ir::{DType, Op, Program, Tensor, Var, VarKind};
use crate::kernel::{Kernel, Tuning};
use crate::passes::{Amp, Level, Minimize, Optimizer, OptimizerKind, Pass, Schedule, UpdateRule};
use crate::plan::{Options, Plan, State, lower};

fn fixture(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

fn load(name: &str, dtype: Option<DType>) -> Program {
    let folder = fixture(name);
    let mut program =
        Program::load_with_startup(folder.join("main.pdmodel"), folder.join("startup.pdmodel")).unwrap();
    dtype.into_iter().for_each(|dtype| _ = Amp::new(dtype).apply(&mut program).unwrap());
    program
}

/// The loss is the sum of `w0`, `w1` and so on, all ones, times `x`: every gradient is 1.
fn many_weights(sizes: &[usize], optimizer: Optimizer) -> Case {
    let mut case = Case::default();
    case.data("x", tensor(DType::Fp32, &[1, 1], &[1.0]));
    let mut total = Op::new("sum").output("Out", "loss");
    for (index, &size) in sizes.iter().enumerate() {
        let [weight, product, sum] = ["w", "y", "sum"].map(|stem| format!("{stem}{index}"));
        let ones = tensor(DType::Fp32, &[1, size], &vec![1.0; size]);
        case.program.main.declare(Var::new(&weight, VarKind::Param, ones.ty()));
        let fill = Op::new("fill_constant").attr("shape", ones.ty().shape).attr("value", 1.0f32);
        case.program.startup.ops.push(fill.attr("dtype", DType::Fp32).output("Out", &weight));
        case.program.main.ops.push(binary("matmul_v2", "x", &weight, &product));
        case.program.main.ops.push(unary("reduce_sum", &product, &sum).attr("reduce_all", true));
        total = total.input("X", sum);
    }
    case.program.main.ops.push(total);
    case.program.loss = Some("loss".to_owned());
    Minimize::new(optimizer).run(&mut case.program).unwrap();
    case
}

#[test]
fn the_update_takes_at_most_four_kernels_however_many_parameters_there_are() {
    for count in [1, 2, 17, 300] {
        for (dtype, clip_norm, accumulate) in [
            (None, None, None),
            (None, Some(1.0), Some(2)),
            (Some(DType::Bf16), None, None),
            (Some(DType::Fp16), Some(1.0), None),
            (Some(DType::Fp16), Some(1.0), Some(2)),
        ] {
            let optimizer = Optimizer {
                warmup: 3,
                schedule: Schedule::Cosine(10),
                lr_factors: vec![("w*0".to_owned(), 2.0)],
                ..Optimizer::new(OptimizerKind::AdamW, 0.1)
            };
            let sizes = Vec::from_iter((0..count).map(|index| [5, 1, 40][index % 3]));
            let mut case = many_weights(&sizes, optimizer);
            UpdateRule { clip_norm, accumulate, ..UpdateRule::default() }.run(&mut case.program).unwrap();
            dtype.into_iter().for_each(|dtype| _ = Amp::new(dtype).apply(&mut case.program).unwrap());
            let (plan, title) =
                (plan(&case.program, 1, &[]), format!("{count} {dtype:?} {clip_norm:?} {accumulate:?}"));
            let kernels = plan.work.tasks.iter().filter(|task| task.in_update).count();
            // A dynamic scale may change only after the sweep that adds to the accumulators has divided by it.
            let most = if dtype == Some(DType::Fp16) && accumulate.is_some() { 5 } else { 4 };
            assert!((1..=most).contains(&kernels), "{title}: {plan}");
            if count == 17 {
                case.expect_same_bits(reference, 5, &title);
            }
        }
    }
}

#[test]
fn each_parameter_keeps_its_own_rate_and_decay() {
    let optimizer = Optimizer {
        weight_decay: 0.5,
        lr_factors: vec![("w1".to_owned(), 2.0)],
        no_decay: vec!["w0".to_owned(), "w1".to_owned()],
        ..Optimizer::new(OptimizerKind::Sgd, 0.125)
    };
    let mut case = many_weights(&[2, 2, 2], optimizer);
    let expected: [(&str, &[f64]); 3] = [("w0", &[0.875; 2]), ("w1", &[0.75; 2]), ("w2", &[0.8125; 2])];
    case.expect(&expected);
    Amp::new(DType::Fp16).apply(&mut case.program).unwrap();
    case.expect(&expected);
}

#[test]
fn a_skipped_step_changes_only_the_scaler() {
    let optimizer = Optimizer { warmup: 3, ..Optimizer::new(OptimizerKind::Adam, 0.1) };
    let mut case = many_weights(&[3, 1], optimizer);
    Amp::new(DType::Fp16).apply(&mut case.program).unwrap();
    case.data("x", tensor(DType::Fp32, &[1, 1], &[4.0]));
    for options in ALL_OPTIONS {
        let [before, after] = [0, 1].map(|steps| case.run(reference(), options, steps).unwrap());
        let changed = Vec::from_iter(before.keys().filter(|&name| before[name] != after[name]));
        assert_eq!(changed, ["loss_scaling_0"], "{options:?}");
    }
}

#[test]
fn real_networks_give_the_same_bits_fused_or_not() {
    for name in ["paddle/convbn", "paddle/encoder", "paddle/seedlm"] {
        for (dtype, level) in
            [(None, Level::O2), (Some(DType::Fp16), Level::O2), (Some(DType::Bf16), Level::O1)]
        {
            let mut case = Case { program: load(name, None), ..Case::default() };
            if let Some(dtype) = dtype {
                Amp { level, ..Amp::new(dtype) }.apply(&mut case.program).unwrap();
            }
            for (name, batches) in read_tensors(fixture(name).join("feed.safetensors")).unwrap() {
                let shape = [&[batches.shape()[0] / 8], &batches.shape()[1..]].concat();
                let first = batches.bytes()[..batches.bytes().len() / 8].to_vec();
                case.data.insert(name, Tensor::from_bytes(batches.dtype(), &shape, first).unwrap());
            }
            case.fetch.extend(case.program.loss.clone());
            case.expect_same_bits(cpu, 3, &format!("{name} {dtype:?}"));
        }
    }
}

#[test]
fn the_language_model_has_at_most_a_third_as_many_kernels_as_ops() {
    for dtype in [DType::Fp16, DType::Bf16] {
        let program = load("workloads/lm", Some(dtype));
        let plan = plan(&program, 2, &[]);
        // On a GPU an epilogue is a launch of its own.
        let launches =
            |kernel: &Kernel| if matches!(kernel, Kernel::Matmul(_)) { 1 + kernel.loops().len() } else { 1 };
        let launches: usize = plan.work.tasks.iter().map(|task| launches(&task.kernel)).sum();
        assert!(3 * launches <= program.main.nested_ops().count(), "{plan}");
    }
}

#[test]
fn a_wide_gradient_is_stored_only_if_it_is_fetched() {
    const LARGEST_WEIGHT: usize = 4096 * 4096;
    let program = load("workloads/mlp", Some(DType::Fp16));
    let stores_it = |plan: Plan| {
        let mut written = plan.work.tasks.iter().flat_map(|task| task.kernel.writes());
        written.any(|buffer| {
            plan.work.storage[buffer.0].is_scratch() && plan.work.bytes(buffer) == 4 * LARGEST_WEIGHT
        })
    };
    assert!(!stores_it(plan(&program, 256, &[])));
    assert!(stores_it(plan(&program, 256, &["linear_1.w_0.master@GRAD"])));
}

#[test]
fn half_precision_saves_the_memory_that_it_should() {
    let bytes = |name: &str, dtype: Option<DType>, batch: i64| {
        let program = load(name, dtype);
        let state = State::of(&program).unwrap();
        let startup = Plan::new(
            lower(&state, &program.startup, &BTreeMap::new(), &[], Tuning::CPU).unwrap(),
            Options::default(),
        );
        assert!(startup.memory.arena_bytes < 1024, "{startup}");
        (state.bytes + plan(&program, batch, &[]).memory.arena_bytes) as f64
    };
    assert!(bytes("workloads/mlp", Some(DType::Bf16), 256) < 420e6);
    assert!(bytes("workloads/lm", Some(DType::Bf16), 2) < 270e6);
    assert!(bytes("workloads/resnet", Some(DType::Bf16), 256) < 0.52 * bytes("workloads/resnet", None, 256));
}
