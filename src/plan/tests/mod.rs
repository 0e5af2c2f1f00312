//! Plans are tested by running them: on the reference device, and on the CPU where the order of sums matters.

mod attention;
mod logits;
mod padding;
mod random;
mod recompute;
mod state;
mod training;

use std::collections::BTreeMap;

use super::{Options, Plan, State, lower};
use crate::backend::Device;
use crate::backend::cpu::Cpu;
use crate::backend::reference::Reference;
use crate::build::Builder;
use crate::error::Result;
use crate::ir::{Block, DType, Op, Program, Tensor, TensorType, Var, VarKind};
use crate::passes::{Minimize, Optimizer, OptimizerKind, Pass};
use crate::train::engine::{Engine, PlanId};

const UNFUSED: Options = options(false, true);
const ALL_OPTIONS: [Options; 5] = [
    UNFUSED,
    options(false, false),
    options(true, true),
    options(true, false),
    Options { recompute: true, ..options(true, false) },
];

const fn options(fusion: bool, exact_allocations: bool) -> Options {
    Options { fusion, tuning: None, recompute: false, exact_allocations }
}

fn reference() -> Box<dyn Device> {
    Box::new(Reference::default())
}

fn cpu() -> Box<dyn Device> {
    Box::new(Cpu::new(2).unwrap())
}

fn unary(kind: &str, x: &str, out: &str) -> Op {
    Op::new(kind).input("X", x).output("Out", out)
}

fn binary(kind: &str, x: &str, y: &str, out: &str) -> Op {
    unary(kind, x, out).input("Y", y)
}

fn conditional(condition: &str, ops: Vec<Op>) -> Op {
    let mut op = Op::new("conditional_block").input("Cond", condition).attr("is_scalar_condition", true);
    op.blocks.push(Block::default());
    op.blocks[0].ops = ops;
    op
}

fn tensor(dtype: DType, shape: &[usize], values: &[f64]) -> Tensor {
    Tensor::from_values(dtype, shape, values.iter().copied()).unwrap()
}

/// Numbers between -1 and 1 with no short period.
fn waves(dtype: DType, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|at: usize| ((at * at % 1009) as f64).sin());
    Tensor::from_values(dtype, shape, values).unwrap()
}

/// The relative error in the L2 norm.
fn distance(found: &Tensor, expected: &Tensor) -> f64 {
    let squares = found.values().zip(expected.values()).map(|(found, expected)| (found - expected).powi(2));
    (squares.sum::<f64>() / expected.values().map(|it| it * it).sum::<f64>()).sqrt()
}

/// Main's plan, with nothing allocated.
fn plan(program: &Program, batch: i64, fetch: &[&str]) -> Plan {
    let mut feed = BTreeMap::from_iter(program.data().map(|var| (var.name.clone(), var.ty.clone().unwrap())));
    feed.values_mut().flat_map(|ty| &mut ty.shape).filter(|size| **size < 0).for_each(|size| *size = batch);
    let fetch = Vec::from_iter(program.loss.iter().cloned().chain(fetch.iter().map(|&name| name.to_owned())));
    Plan::new(
        lower(&State::of(program).unwrap(), &program.main, &feed, &fetch, crate::kernel::Tuning::CPU)
            .unwrap(),
        Options::default(),
    )
}

/// A program with its data and the variables to fetch. Its `weights` are the initial state.
#[derive(Debug, Clone, Default)]
struct Case {
    program: Program,
    data: BTreeMap<String, Tensor>,
    fetch: Vec<String>,
}

impl Case {
    /// A network that learns by SGD.
    fn training(net: Builder, data: BTreeMap<String, Tensor>, fetch: &[&str]) -> Self {
        let mut program = net.finish().unwrap();
        Minimize::new(Optimizer::new(OptimizerKind::Sgd, 1e-4)).run(&mut program).unwrap();
        Self { program, data, fetch: fetch.iter().map(|&name| name.to_owned()).collect() }
    }

    fn data(&mut self, name: &str, value: Tensor) {
        self.program.main.declare(Var::new(name, VarKind::Data, value.ty()));
        self.data.insert(name.to_owned(), value);
    }

    fn state(&mut self, name: &str, value: Tensor) {
        self.program.main.declare(Var::new(name, VarKind::State, value.ty()));
        self.program.weights.insert(name.to_owned(), value);
    }

    fn feed_types(&self) -> BTreeMap<String, TensorType> {
        self.data.iter().map(|(name, value)| (name.clone(), value.ty())).collect()
    }

    fn feed(&self) -> Vec<&[u8]> {
        self.data.values().map(Tensor::bytes).collect()
    }

    /// An engine on which startup has run, and main's plan.
    fn start(&self, device: Box<dyn Device>, options: Options) -> Result<(Engine, PlanId)> {
        let mut engine = Engine::new(device, &self.program, options)?;
        let main = engine.compile(&self.program.main, &self.feed_types(), &self.fetch)?;
        let startup = engine.compile(&self.program.startup, &BTreeMap::new(), &[])?;
        engine.run(startup, 0, &[])?;
        engine.unload(startup);
        self.program.weights.iter().try_for_each(|(name, value)| engine.set(name, value))?;
        Ok((engine, main))
    }

    /// Every fetch and persistable after the last of some steps.
    fn run(&self, device: Box<dyn Device>, options: Options, steps: u64) -> Result<BTreeMap<String, Tensor>> {
        let (mut engine, plan) = self.start(device, options)?;
        (0..steps).try_for_each(|step| engine.run(plan, step, &self.feed()))?;
        let mut values = BTreeMap::new();
        for name in Vec::from_iter(engine.state().vars.keys().cloned()) {
            values.insert(name.clone(), engine.get(&name)?);
        }
        for (index, name) in self.fetch.iter().enumerate() {
            let fetched = engine.fetched_tensor(plan, index)?;
            assert!(values.get(name).is_none_or(|kept| kept.bytes() == fetched.bytes()));
            values.insert(name.clone(), fetched);
        }
        Ok(values)
    }

    /// Checks the values after one step, under every choice of options.
    #[track_caller]
    fn expect(&self, expected: &[(&str, &[f64])]) {
        for options in ALL_OPTIONS {
            let values = self.run(reference(), options, 1).unwrap();
            for (name, expected) in expected {
                assert_eq!(values[*name].to_f64(), *expected, "{name} with {options:?}");
            }
        }
    }

    /// Checks that no option changes a bit, but for the payloads of NaNs.
    #[track_caller]
    fn expect_same_bits(&self, device: fn() -> Box<dyn Device>, steps: u64, title: &str) {
        let bits =
            |value: &Tensor| Vec::from_iter(value.values().map(|x| (!x.is_nan()).then(|| x.to_bits())));
        let expected = self.run(device(), UNFUSED, steps).unwrap_or_else(|error| panic!("{title}: {error}"));
        for options in &ALL_OPTIONS[1..] {
            for (name, value) in self.run(device(), *options, steps).unwrap() {
                if bits(&value) != bits(&expected[&name]) {
                    let (engine, plan) = self.start(device(), *options).unwrap();
                    let (program, plan, expected) = (&self.program, engine.plan(plan), &expected[&name]);
                    panic!(
                        "{title}, {options:?}: `{name}` is {value:?}, not {expected:?}\n{program}\n{plan}"
                    );
                }
            }
        }
    }
}
