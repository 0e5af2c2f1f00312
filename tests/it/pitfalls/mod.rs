//! Known ways to get mixed-precision training wrong, each on the smallest program that shows it.

mod graphs;
mod masters;
mod ranges;
mod scaling;
mod updates;
mod uses;

use std::collections::BTreeMap;

use halfpass::{
    Amp, DType, DeviceChoice, Level, LossScale, Minimize, Op, Optimizer, OptimizerKind, Pass, Program,
    Session, SessionOptions, StepReport, Tensor, TensorType, Var, VarKind,
};

/// A forward program under construction. Its loss is the variable `loss`.
#[derive(Clone, Default)]
struct Net(Program);

impl Net {
    /// `loss = sum(x * w)` through a matmul, so that the gradient of `w` is `x`.
    fn dot(initial: f32, len: i64) -> Self {
        Self::default()
            .data("x", &[-1, len])
            .param("w", &[len, 1], initial)
            .op2("matmul_v2", "x", "w", "y")
            .sum("y")
    }

    fn var(mut self, name: &str, kind: VarKind, shape: &[i64]) -> Self {
        self.0.main.declare(Var::new(name, kind, TensorType::new(DType::Fp32, shape)));
        self
    }

    fn data(self, name: &str, shape: &[i64]) -> Self {
        self.var(name, VarKind::Data, shape)
    }

    fn filled(mut self, name: &str, kind: VarKind, shape: &[i64], value: f32) -> Self {
        self.0.startup.ops.push(
            Op::new("fill_constant").output("Out", name).attr("shape", shape.to_vec()).attr("value", value),
        );
        self.var(name, kind, shape)
    }

    fn param(self, name: &str, shape: &[i64], value: f32) -> Self {
        self.filled(name, VarKind::Param, shape, value)
    }

    fn frozen(mut self, name: &str) -> Self {
        let mut var = self.0.main.var(name).unwrap().clone();
        var.stop_gradient = true;
        self.0.main.declare(var);
        self
    }

    fn op(mut self, op: Op) -> Self {
        self.0.main.ops.push(op);
        self
    }

    fn op1(self, kind: &str, x: &str, out: &str) -> Self {
        self.op(unary(kind, x, out))
    }

    fn op2(self, kind: &str, x: &str, y: &str, out: &str) -> Self {
        self.op(unary(kind, x, out).input("Y", y))
    }

    fn sum(mut self, x: &str) -> Self {
        self.0.loss = Some("loss".into());
        self.op(unary("reduce_sum", x, "loss").attr("reduce_all", true))
    }

    fn minimized(mut self, optimizer: Optimizer) -> Program {
        Minimize::new(optimizer).run(&mut self.0).unwrap();
        self.0
    }

    fn sgd(self, lr: f64) -> Program {
        self.minimized(Optimizer::new(OptimizerKind::Sgd, lr))
    }
}

fn unary(kind: &str, x: &str, out: &str) -> Op {
    Op::new(kind).input("X", x).output("Out", out)
}

fn fp16(scale: f64) -> Amp {
    let mut amp = Amp::new(DType::Fp16);
    amp.loss_scale = Some(LossScale::Static(scale));
    amp
}

fn at(level: Level, mut amp: Amp) -> Amp {
    amp.level = level;
    amp
}

fn unchecked(mut amp: Amp) -> Amp {
    amp.overflow_check = false;
    amp
}

/// Every level and dtype, with and without the overflow check.
fn every_mode() -> Vec<Amp> {
    let dtypes = [fp16(128.0), unchecked(fp16(128.0)), Amp::new(DType::Bf16), Amp::new(DType::Fp32)];
    dtypes
        .iter()
        .flat_map(|amp| [Level::O1, Level::O2, Level::O3].map(|level| at(level, amp.clone())))
        .collect()
}

fn rewritten(program: &Program, amp: &Amp) -> Program {
    let mut program = program.clone();
    amp.apply(&mut program).unwrap();
    program
}

fn dtype_of(program: &Program, name: &str) -> DType {
    program.main.var(name).unwrap_or_else(|| panic!("no `{name}` in\n{program}")).dtype().unwrap()
}

struct Run {
    session: Session,
    shape: Vec<i64>,
}

impl Run {
    fn new(program: &Program, amp: &Amp, fetch: &[&str]) -> Self {
        Self::with(&rewritten(program, amp), |options| {
            options.fetch = fetch.iter().map(|name| name.to_string()).collect()
        })
    }

    fn with(program: &Program, adjust: impl FnOnce(&mut SessionOptions)) -> Self {
        let mut options = SessionOptions::default();
        (options.device, options.threads) = (DeviceChoice::Cpu, 1);
        adjust(&mut options);
        let shape = program.main.var("x").unwrap().ty.clone().unwrap().shape;
        Self { session: Session::new(program, options).unwrap(), shape }
    }

    fn step(&mut self, x: &[f32]) -> StepReport {
        let row: i64 = self.shape[1..].iter().product();
        let shape: Vec<usize> = self
            .shape
            .iter()
            .map(|&size| if size < 0 { x.len() / row as usize } else { size as usize })
            .collect();
        self.session.step(&BTreeMap::from([("x".to_owned(), Tensor::from_f32(&shape, x).unwrap())])).unwrap()
    }

    fn get(&mut self, name: &str) -> Vec<f64> {
        self.session.get(name).unwrap().to_f64()
    }
}

fn fetched(report: &StepReport, index: usize) -> Vec<f64> {
    report.fetched[index].1.to_f64()
}

#[track_caller]
fn assert_near(ours: &[f64], expected: &[f64], tolerance: f64) {
    let close = ours.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance * b.abs());
    assert!(close && ours.len() == expected.len(), "{ours:?} is not {expected:?}");
}
