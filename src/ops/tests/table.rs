//! Reads the table of cases, and turns cases into programs and runs them.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::backend::Device;
use crate::backend::reference::Reference;
use crate::error::Result;
use crate::ir::{Attr, DType, Names, Op, Program, Slots, Tensor, TensorType, Var, VarKind, grad_name};
use crate::ops::{self, Call, Grads, Holds, OpDef};
use crate::train::engine::{Engine, EngineOptions, PlanId};

/// A tensor as the table writes it: dtype, shape and elements.
#[derive(Clone, Deserialize)]
#[serde(from = "(String, Vec<usize>, Vec<Value>)")]
pub(super) struct Stored(pub Tensor);

impl From<(String, Vec<usize>, Vec<Value>)> for Stored {
    fn from((dtype, shape, elements): (String, Vec<usize>, Vec<Value>)) -> Self {
        let number =
            |value: &Value| value.as_f64().unwrap_or_else(|| value.as_str().unwrap().parse().unwrap());
        Self(Tensor::from_values(dtype.parse().unwrap(), &shape, elements.iter().map(number)).unwrap())
    }
}

/// An op's type, input slots and output slots.
type Signature = (String, Vec<String>, Vec<String>);
type BySlot = BTreeMap<String, Vec<Stored>>;

#[derive(Clone, Deserialize)]
pub(super) struct Case {
    /// Its line in the table, which keeps its variables apart from those of other cases.
    #[serde(skip)]
    pub line: usize,
    pub op: String,
    pub attrs: BTreeMap<String, Value>,
    /// Whether finite differences and half precision should agree with it.
    pub smooth: bool,
    pub inputs: BySlot,
    /// How many variables each output slot has.
    pub slots: BTreeMap<String, usize>,
    pub outputs: BySlot,
    /// The gradients of outputs that the backward ops start from.
    #[serde(default)]
    pub seeds: BySlot,
    /// The gradients of inputs.
    #[serde(default)]
    pub grads: BySlot,
    /// Paddle's backward ops.
    pub backward: Option<Vec<Signature>>,
}

pub(super) const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/ops");

/// The lines of every file whose name ends in `ending`, in the order of their names.
pub(super) fn lines<T: for<'a> Deserialize<'a>>(folder: &Path, ending: &str) -> Vec<T> {
    let mut files = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    files.retain(|file| file.to_string_lossy().ends_with(ending));
    files.sort();
    let text: String = files.iter().map(|file| std::fs::read_to_string(file).unwrap()).collect();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub(super) fn cases() -> Vec<Case> {
    // The second kind of file has the ops that Paddle 2 lacks.
    let cases = [lines(STORED.as_ref(), "cases.jsonl"), lines(STORED.as_ref(), "newer.jsonl")].concat();
    cases.into_iter().enumerate().map(|(index, case)| Case { line: index + 1, ..case }).collect()
}

pub(super) fn attr(value: &Value) -> Attr {
    match value {
        Value::Bool(flag) => (*flag).into(),
        Value::String(text) => text.as_str().into(),
        Value::Array(list) if list.first().is_some_and(Value::is_string) => {
            Attr::Strs(list.iter().filter_map(Value::as_str).map(str::to_owned).collect())
        }
        Value::Array(list) => match list.iter().map(Value::as_i64).collect::<Option<Vec<_>>>() {
            Some(whole) => whole.into(),
            None => Vec::from_iter(list.iter().filter_map(Value::as_f64)).into(),
        },
        _ => value.as_i64().map_or_else(|| value.as_f64().unwrap().into(), Attr::from),
    }
}

impl Case {
    pub fn title(&self) -> String {
        format!("line {} ({} {})", self.line, self.op, serde_json::to_string(&self.attrs).unwrap())
    }

    pub fn def(&self) -> &'static OpDef {
        ops::find(&self.op).unwrap_or_else(|| panic!("{} has no definition", self.op))
    }

    /// Such an op rounds, at every step, the state that its products take.
    pub fn is_recurrent(&self) -> bool {
        self.op.ends_with("rnn")
    }

    fn name(&self, side: &str, slot: &str, place: usize) -> String {
        format!("{}.{side}.{slot}.{place}", self.line)
    }

    fn named(&self, side: &str, tensors: &BySlot, suffix: &str) -> Vec<(String, Tensor)> {
        let places =
            tensors.iter().flat_map(|(slot, list)| list.iter().enumerate().map(move |entry| (slot, entry)));
        places
            .map(|(slot, (place, tensor))| (self.name(side, slot, place) + suffix, tensor.0.clone()))
            .collect()
    }

    pub fn named_inputs(&self) -> Vec<(String, Tensor)> {
        self.named("in", &self.inputs, "")
    }

    pub fn named_seeds(&self) -> Vec<(String, Tensor)> {
        self.named("out", &self.seeds, "@GRAD")
    }

    pub fn named_outputs(&self) -> Vec<(String, Tensor)> {
        self.named("out", &self.outputs, "")
    }

    /// Paddle's outputs and gradients.
    pub fn expected(&self) -> Vec<(String, Tensor)> {
        [self.named_outputs(), self.named("in", &self.grads, "@GRAD")].concat()
    }

    pub fn forward(&self) -> Op {
        let mut op = Op::new(&self.op);
        for (slot, tensors) in &self.inputs {
            op.inputs.set(slot, (0..tensors.len()).map(|place| self.name("in", slot, place)));
        }
        for (slot, &count) in &self.slots {
            op.outputs.set(slot, (0..count).map(|place| self.name("out", slot, place)));
        }
        self.attrs.iter().fold(op, |op, (name, value)| op.attr(name, attr(value)))
    }

    /// Our backward ops, if the case has seeds.
    pub fn backward_ops(&self) -> Vec<Op> {
        let (op, def) = (self.forward(), self.def());
        let Some(gradient) = def.gradient.as_ref().filter(|_| !self.seeds.is_empty()) else {
            return Vec::new();
        };
        let graded = |slots: &[String], side: &Slots| {
            let filled = slots.iter().filter(|slot| !side.get(slot).is_empty());
            Slots(
                filled
                    .map(|slot| (slot.clone(), side.get(slot).iter().map(|name| grad_name(name)).collect()))
                    .collect(),
            )
        };
        let types: BTreeMap<String, TensorType> =
            self.named_inputs().into_iter().map(|(name, tensor)| (name, tensor.ty())).collect();
        let mut grads = Grads {
            call: Call { op: &op, def },
            of_outputs: graded(&gradient.from, &op.outputs),
            of_inputs: graded(&gradient.to, &op.inputs),
            types: &|name| types.get(name),
            names: &mut Names::default(),
        };
        gradient.ops(&mut grads).unwrap()
    }

    /// The same case with `dtype` for fp32, except that in half precision wide slots stay fp32.
    pub fn in_dtype(&self, dtype: DType) -> Self {
        let (mut case, def) = (self.clone(), self.def());
        for (slot, tensors) in case.inputs.iter_mut().chain(&mut case.seeds) {
            let wide = def.input_slot(slot).is_some_and(|slot| slot.holds == Holds::Wide);
            for tensor in tensors.iter_mut().filter(|tensor| tensor.0.dtype() == DType::Fp32) {
                tensor.0 = tensor.0.cast(if wide { dtype.widened() } else { dtype });
            }
        }
        for name in ["dtype", "in_dtype", "out_dtype"] {
            let value = self.attrs.get(name).map(attr).or_else(|| def.default_attr(name).cloned());
            if value.and_then(|value| value.as_dtype()) == Some(DType::Fp32) {
                case.attrs.insert(name.to_owned(), dtype.code().into());
            }
        }
        case
    }
}

/// Ops with the tensors that they are fed.
#[derive(Default)]
pub(super) struct Job {
    pub ops: Vec<Op>,
    pub feed: BTreeMap<String, Tensor>,
}

impl Job {
    /// Every case, forward and backward.
    pub fn of<'a>(cases: impl IntoIterator<Item = &'a Case>) -> Self {
        let mut job = Self::default();
        for case in cases {
            job.ops.push(case.forward());
            job.ops.extend(case.backward_ops());
            job.feed.extend(case.named_inputs().into_iter().chain(case.named_seeds()));
        }
        job
    }

    pub fn program(&self) -> Program {
        let mut program = Program::default();
        self.feed
            .iter()
            .for_each(|(name, tensor)| program.main.declare(Var::new(name, VarKind::Data, tensor.ty())));
        program.main.ops.clone_from(&self.ops);
        program
    }

    pub fn compile(&self, device: Box<dyn Device>, fusion: bool, fetch: &[String]) -> Result<Compiled> {
        let program = self.program();
        crate::verify(&program)?;
        let mut engine = Engine::new(
            device,
            &program,
            EngineOptions { fusion, exact_allocations: true, ..EngineOptions::default() },
        )?;
        let types = self.feed.iter().map(|(name, tensor)| (name.clone(), tensor.ty())).collect();
        let plan = engine.compile(&program.main, &types, fetch)?;
        Ok(Compiled { engine, plan, fetches: fetch.len() })
    }

    /// Runs on the reference device, op by op.
    pub fn run(&self, fetch: &[String]) -> Result<Vec<Tensor>> {
        self.compile(Box::new(Reference::default()), false, fetch)?.run(&self.feed)
    }
}

pub(super) struct Compiled {
    engine: Engine,
    plan: PlanId,
    fetches: usize,
}

impl Compiled {
    pub fn run(&mut self, feed: &BTreeMap<String, Tensor>) -> Result<Vec<Tensor>> {
        self.engine.run(self.plan, 1, &Vec::from_iter(feed.values().map(Tensor::bytes)))?;
        (0..self.fetches).map(|index| self.engine.fetched_tensor(self.plan, index)).collect()
    }
}

/// How two tensors differ, if any floating element is further off than `tolerance` times the largest, or 1.
pub(super) fn mismatch(got: &Tensor, expected: &Tensor, tolerance: f64) -> Option<String> {
    let (ours, theirs) = (got.to_f64(), expected.to_f64());
    let largest =
        theirs.iter().filter(|value| value.is_finite()).fold(1.0, |most, value| value.abs().max(most));
    let allowed = if expected.dtype().is_float() { tolerance * largest } else { 0.0 };
    let close = |(a, b): (&f64, &f64)| a == b || (a - b).abs() <= allowed || a.is_nan() && b.is_nan();
    let agrees = got.shape() == expected.shape() && ours.iter().zip(&theirs).all(close);
    (!agrees).then(|| format!("got {} {ours:.5?}, expected {} {theirs:.5?}", got.ty(), expected.ty()))
}

/// Fails with every failure, so that one run shows them all.
pub(super) fn report(failures: &[String]) {
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
}
