//! State is written correctly whatever aliases it, and only when its conditions hold.

use std::collections::BTreeMap;

use super::{ALL_OPTIONS, Case, binary, conditional, cpu, reference, tensor, unary};
use crate::error::ErrorKind;
use crate::ir::{DType, Op, Role, Tensor, TensorType, Var, VarKind};
use crate::plan::{Options, Plan, State, lower};

fn square(values: [f64; 4]) -> Tensor {
    tensor(DType::Fp32, &[2, 2], &values)
}

fn times(x: &str, factor: f32, out: &str) -> Op {
    unary("scale", x, out).attr("scale", factor)
}

fn case(ops: Vec<Op>, fetch: &[&str]) -> Case {
    let mut case = Case::default();
    case.state("a", square([1.0, 2.0, 3.0, 4.0]));
    case.state("b", square([5.0, 6.0, 7.0, 8.0]));
    case.program.main.ops = ops;
    case.fetch = fetch.iter().map(|&name| name.to_owned()).collect();
    case
}

#[test]
fn two_variables_swap() {
    let ops = vec![unary("assign", "a", "t"), unary("assign", "b", "a"), unary("assign", "t", "b")];
    case(ops, &[]).expect(&[("a", &[5.0, 6.0, 7.0, 8.0]), ("b", &[1.0, 2.0, 3.0, 4.0])]);
}

#[test]
fn a_variable_takes_its_own_transpose() {
    let ops = vec![
        unary("transpose2", "a", "t").attr("axis", vec![1, 0]),
        binary("elementwise_sub", "t", "a", "a"),
    ];
    case(ops, &["t"]).expect(&[("a", &[0.0, 1.0, -1.0, 0.0]), ("t", &[1.0, 3.0, 2.0, 4.0])]);
}

#[test]
fn a_view_keeps_the_value_from_before_a_write() {
    let ops = vec![
        unary("assign", "a", "old"),
        times("a", 2.0, "a"),
        times("a", 5.0, "a"),
        binary("elementwise_add", "old", "a", "b"),
    ];
    let expected: [(&str, &[f64]); 3] =
        [("old", &[1.0, 2.0, 3.0, 4.0]), ("a", &[10.0, 20.0, 30.0, 40.0]), ("b", &[11.0, 22.0, 33.0, 44.0])];
    case(ops, &["old", "a"]).expect(&expected);
}

#[test]
fn nested_blocks_write_only_when_their_conditions_hold() {
    for (outer, inner, a, b, count) in [
        (0.0, 0.0, 1.0, 1.0, 0.0),
        (0.0, 1.0, 1.0, 1.0, 0.0),
        (1.0, 0.0, 2.0, 1.0, 0.0),
        (1.0, 1.0, 0.0, 6.0, 1.0),
    ] {
        let increment = unary("scale", "count", "count").attr("bias", 1.0f32);
        let nested = conditional("inner", vec![times("a", 3.0, "b"), times("a", 0.0, "a"), increment]);
        let mut case = case(
            vec![conditional("outer", vec![times("a", 2.0, "a"), nested]), times("a", -1.0, "after")],
            &["after"],
        );
        ["a", "b"].into_iter().for_each(|name| case.state(name, square([1.0; 4])));
        case.state("count", tensor(DType::Fp32, &[1], &[0.0]));
        case.data("outer", tensor(DType::Bool, &[1], &[outer]));
        case.data("inner", tensor(DType::Bool, &[], &[inner]));
        case.expect(&[("a", &[a; 4]), ("b", &[b; 4]), ("count", &[count]), ("after", &[-a; 4])]);
    }
}

#[test]
fn a_block_may_change_its_own_condition() {
    let mut case =
        case(vec![conditional("go", vec![unary("logical_not", "go", "go"), times("a", 2.0, "a")])], &[]);
    case.state("go", tensor(DType::Bool, &[1], &[1.0]));
    for options in ALL_OPTIONS {
        assert_eq!(case.run(reference(), options, 3).unwrap()["a"].to_f64(), [2.0, 4.0, 6.0, 8.0]);
    }
}

#[test]
fn a_local_variable_hides_an_outer_one() {
    let mut block = conditional("go", vec![times("a", 3.0, "t"), unary("assign", "t", "a")]);
    block.blocks[0].declare(Var::new("t", VarKind::Temp, square([0.0; 4]).ty()));
    let mut case = case(vec![times("a", -1.0, "t"), block], &["t"]);
    case.data("go", tensor(DType::Bool, &[1], &[1.0]));
    case.expect(&[("a", &[3.0, 6.0, 9.0, 12.0]), ("t", &[-1.0, -2.0, -3.0, -4.0])]);
}

#[test]
fn startup_writes_are_converted_to_the_dtype_in_main() {
    let mut case = case(Vec::new(), &[]);
    case.program.main.declare(Var::new("moment", VarKind::State, TensorType::new(DType::Fp32, [2])));
    case.program.startup.declare(Var::new("moment", VarKind::State, TensorType::new(DType::Fp16, [2])));
    let fill =
        Op::new("fill_constant").attr("shape", vec![2i64]).attr("value", 0.1f32).attr("dtype", DType::Fp16);
    case.program.startup.ops.push(fill.output("Out", "moment"));
    case.expect(&[("moment", &[0.0999755859375; 2])]);
}

#[test]
fn reading_state_that_nothing_initialised_names_it() {
    let mut case = case(vec![binary("elementwise_add", "a", "b", "sum")], &["sum"]);
    case.program.weights.clear();
    let error = case.run(reference(), Options::default(), 1).unwrap_err();
    assert!(error.to_string().starts_with("nothing initialises `a`, `b`;"), "{error}");
}

#[test]
fn a_larger_plan_moves_the_arena_under_a_smaller_one() {
    let mut case = case(vec![times("x", 2.0, "y")], &["y"]);
    case.data("x", square([1.0, 2.0, 3.0, 4.0]));
    let (mut engine, small) = case.start(reference(), Options::default()).unwrap();
    let wide = tensor(DType::Fp32, &[1000], &[0.5; 1000]);
    let large = engine
        .compile(&case.program.main, &BTreeMap::from([("x".to_owned(), wide.ty())]), &case.fetch)
        .unwrap();
    engine.run(small, 0, &case.feed()).unwrap();
    engine.run(large, 0, &[wide.bytes()]).unwrap();
    assert_eq!(engine.fetched_tensor(small, 0).unwrap().to_f64(), [2.0, 4.0, 6.0, 8.0]);
    assert_eq!(engine.fetched_tensor(large, 0).unwrap().to_f64(), [1.0; 1000]);
    assert_eq!(engine.run(large, 0, &case.feed()).unwrap_err().kind(), ErrorKind::Data);
}

#[test]
fn a_bad_index_is_traced_to_its_row_of_the_data() {
    let ops = vec![
        unary("cast", "ids", "wide").attr("out_dtype", DType::Int64),
        unary("reshape2", "wide", "flat").attr("shape", vec![-1]),
        Op::new("lookup_table_v2").input("W", "a").input("Ids", "flat").output("Out", "rows"),
    ];
    let mut case = case(ops, &["rows"]);
    case.data("ids", tensor(DType::Int32, &[3, 2], &[0.0, 1.0, 1.0, 7.0, -1.0, 0.0]));
    for options in ALL_OPTIONS {
        let (mut engine, plan) = case.start(reference(), options).unwrap();
        let error = engine.run(plan, 0, &case.feed()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Data);
        assert!(
            error.to_string().starts_with(
                "`ids` has the index 7 out of range in row 1: it must be at least 0 and below 2"
            )
        );
        assert_eq!(engine.bad_index().map(|bad| bad.row), Some(1));
    }
}

#[test]
fn random_ops_keep_their_streams_when_others_are_pruned() {
    let dropout = |out| unary("dropout", "x", out).attr("dropout_prob", 0.5f32);
    let mut case = case(vec![dropout("first"), dropout("second")], &["first", "second"]);
    case.data("x", tensor(DType::Fp32, &[64], &[1.0; 64]));
    let both = case.run(reference(), Options::default(), 1).unwrap();
    assert_ne!(both["first"], both["second"]);
    case.fetch.remove(0);
    case.expect(&[("second", &both["second"].to_f64())]);
}

#[test]
fn every_needed_op_that_cannot_run_is_listed_at_once() {
    let mut repeat = Op::new("while").input("Condition", "go");
    repeat.blocks.push(Default::default());
    repeat.blocks[0].ops.push(times("a", 2.0, "t"));
    let ops = vec![
        unary("mystery", "a", "a"),
        unary("mystery", "b", "b"),
        unary("enigma", "a", "unread"),
        repeat,
        conditional("go", vec![times("t", 2.0, "a").attr("scael", 3.0f32)]).with_role(Role::Optimize),
    ];
    let mut case = case(ops, &[]);
    case.data("go", tensor(DType::Bool, &[1], &[1.0]));
    let error = case.program.check_runnable().unwrap_err();
    let places = Vec::from_iter(error.faults().iter().map(|fault| fault.place.as_str()));
    assert_eq!(places, ["op 0 (mystery) and 1 more", "op 3 (while)", "op 4 (scale)"]);
    assert!(error.faults()[1].message.contains("`go` depends on data"));
    assert!(error.faults()[2].message.contains("`scael`"));
}

#[test]
fn long_chains_are_planned_without_recursion() {
    let mut ops = vec![times("a", -1.0, "a"); 5001];
    ops.extend(vec![conditional("go", vec![unary("assign", "a", "b")]); 2000]);
    let mut case = case(ops, &[]);
    case.data("go", tensor(DType::Bool, &[1], &[1.0]));
    let values = case.run(reference(), Options::default(), 1).unwrap();
    assert_eq!(values["b"].to_f64(), [-1.0, -2.0, -3.0, -4.0]);
}

#[test]
fn sizes_beyond_32_bits_are_planned_in_full() {
    const LEN: usize = (1 << 31) + 1;
    let mut case = case(vec![times("x", 0.5, "step"), binary("elementwise_sub", "w", "step", "w")], &[]);
    let ty = TensorType::new(DType::Fp32, [LEN as i64]);
    case.program.main.declare(Var::new("w", VarKind::Param, ty.clone()));
    let state = State::of(&case.program).unwrap();
    let work = lower(
        &state,
        &case.program.main,
        &BTreeMap::from([("x".to_owned(), ty)]),
        &[],
        crate::kernel::Tuning::CPU,
    )
    .unwrap();
    let plan = Plan::new(work, Options::default());
    let lens =
        Vec::from_iter(plan.work.tasks.iter().flat_map(|task| task.kernel.loops()).map(|body| body.len()));
    assert_eq!((lens, plan.memory.arena_bytes), (vec![LEN], 4 * LEN));
    assert!(state.bytes > 4 * LEN);
}

#[test]
fn a_program_too_big_is_refused_with_the_bytes_it_needs() {
    let mut case = Case::default();
    case.program.main.declare(Var::new(
        "w",
        VarKind::Param,
        TensorType::new(DType::Fp32, [1 << 25, 1 << 25]),
    ));
    let error = case.start(cpu(), Options::default()).map(drop).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Device);
    assert!(error.to_string().contains("needs 4503599627370496 bytes"), "{error}");

    for index in 0..40 {
        case.program.main.declare(Var::new(
            format!("w{index}"),
            VarKind::Param,
            TensorType::new(DType::Fp64, [1 << 56]),
        ));
    }
    assert_eq!(case.start(reference(), Options::default()).map(drop).unwrap_err().kind(), ErrorKind::Device);
    case.program.main.declare(Var::new(
        "w",
        VarKind::Param,
        TensorType::new(DType::Fp32, [1 << 40, 1 << 40]),
    ));
    assert!(
        case.start(reference(), Options::default())
            .map(drop)
            .unwrap_err()
            .to_string()
            .contains("no machine can hold")
    );
}
