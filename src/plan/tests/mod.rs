//! Plans are tested by running them: on the reference device, and on the CPU where the order of sums matters.

mod random;
mod state;
mod training;

use std::collections::BTreeMap;

use super::Options;
use crate::backend::Device;
use crate::backend::cpu::Cpu;
use crate::backend::reference::Reference;
use crate::error::Result;
use crate::ir::{Block, DType, Op, Program, Tensor, TensorType, Var, VarKind};
use crate::train::engine::{Engine, PlanId};

const UNFUSED: Options = options(false, true);
const ALL_OPTIONS: [Options; 4] = [
    UNFUSED,
    options(false, false),
    options(true, true),
    options(true, false),
];

const fn options(fusion: bool, exact_allocations: bool) -> Options {
    Options { fusion, attention: true, recompute: false, exact_allocations }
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

/// A program with its data and the variables to fetch. Its `weights` are the initial state.
#[derive(Debug, Clone, Default)]
struct Case {
    program: Program,
    data: BTreeMap<String, Tensor>,
    fetch: Vec<String>,
}

impl Case {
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
