//! PyTorch's optimizers: groups of parameters with settings of their own, and state under PyTorch's names.
//!
//! Schedulers move a group's rate and its momentum, so these are variables, which the caller sets: `@group.N.lr`, and
//! `@group.N.momentum`, which for Adam is the first beta. The state of a parameter `w` is `w.exp_avg` and so on.

use serde::Deserialize;

use super::edit::{Editor, binary, scale, unary};
use super::{ParamGrad, append_backward, require, require_not_negative, training_of};
use crate::collections::HashMap;
use crate::error::{Error, Result};
use crate::ir::{DType, Op, Program, Role, TensorType};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ParamGroup {
    params: Vec<String>,
    maximize: bool,
    weight_decay: f64,
    rule: Rule,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Rule {
    Sgd,
    Momentum { dampening: f64, nesterov: bool },
    Adam { beta2: f64, eps: f64, amsgrad: bool, decoupled: bool },
}

/// Appends the backward pass, and an update of each parameter in `groups` that has a gradient.
pub(crate) fn minimize_in_groups(program: &mut Program, groups: &[ParamGroup]) -> Result<()> {
    let loss = program.loss.clone().ok_or_else(|| Error::program("the model gives no loss"))?;
    let pairs = append_backward(program, &loss)?;
    let pairs: HashMap<&str, &ParamGrad> = pairs.iter().map(|pair| (pair.param.as_str(), pair)).collect();
    let mut training = training_of(program);
    let mut editor = Editor::new(program, Role::Optimize);
    for (index, group) in groups.iter().enumerate() {
        group.check()?;
        // The rate is wide, so that a checkpoint gives a scheduler back the very number that it set.
        let [rate, momentum] =
            ["lr", "momentum"].map(|name| editor.state(&format!("@group.{index}.{name}"), wide(), 0.0));
        let shared = Shared::of(&mut editor, group.rule, &rate, &momentum);
        for pair in group.params.iter().filter_map(|param| pairs.get(param.as_str())) {
            group.append_update(&mut editor, pair, &shared);
        }
        training.learning_rate.get_or_insert(rate);
    }
    program.set_record(training);
    Ok(())
}

fn wide() -> TensorType {
    TensorType::new(DType::Fp64, [1])
}

/// The numbers of a group, as its updates read them.
struct Shared {
    rate: String,
    momentum: String,
    /// Adam's two betas, rounded as its kernel has them and then widened, so that their powers are exact.
    betas: [String; 2],
}

impl Shared {
    fn of(editor: &mut Editor, rule: Rule, rate: &str, momentum: &str) -> Self {
        let [rate, momentum] = [rate, momentum].map(|name| editor.converted(name, DType::Fp32));
        let mut betas = <[String; 2]>::default();
        if let Rule::Adam { beta2, .. } = rule {
            betas = [
                editor.converted(&momentum, DType::Fp64),
                editor.constant("beta2", wide(), DType::Fp32.round(beta2)),
            ];
        }
        Self { rate, momentum, betas }
    }
}

impl ParamGroup {
    fn check(&self) -> Result<()> {
        if let Rule::Adam { beta2, eps, .. } = self.rule {
            require((0.0..1.0).contains(&(beta2 as f32)), "betas", beta2, "at least 0 and below 1")?;
            require_not_negative("eps", eps)?;
        }
        require_not_negative("weight_decay", self.weight_decay)
    }

    fn append_update(&self, editor: &mut Editor, ParamGrad { param, grad }: &ParamGrad, shared: &Shared) {
        let ty = editor.ty(param);
        let state = |editor: &mut Editor, key: &str| {
            editor.state(&format!("{param}.{key}"), ty.with_dtype(ty.dtype.widened()), 0.0)
        };
        let mut grad = grad.clone();
        if self.maximize {
            grad = editor.apply(&format!("{grad}.negated"), scale(&grad, -1.0, 0.0));
        }
        if self.weight_decay != 0.0 && !matches!(self.rule, Rule::Adam { decoupled: true, .. }) {
            let pull = editor.apply(&format!("{param}.decay"), scale(param, self.weight_decay, 0.0));
            grad = editor.apply(&format!("{grad}.decayed"), binary("elementwise_add", &grad, &pull));
        }
        let op = match self.rule {
            Rule::Sgd => Op::new("sgd"),
            Rule::Momentum { dampening, nesterov } => {
                let (steps, buffer) = (count_step(editor, param), state(editor, "momentum_buffer"));
                let own = editor.converted(&grad, ty.dtype.widened());
                let damped =
                    if dampening == 0.0 { own.clone() } else { damp(editor, &own, &steps, dampening) };
                let carried = || unary("scale", &buffer).input("ScaleTensor", &shared.momentum);
                let kept = editor.apply(&format!("{buffer}.kept"), carried());
                editor.push(binary("elementwise_add", &kept, &damped).output("Out", &buffer));
                grad = buffer.clone();
                if nesterov {
                    let ahead = editor.apply(&format!("{buffer}.ahead"), carried());
                    grad = editor.apply(&format!("{buffer}.step"), binary("elementwise_add", &own, &ahead));
                }
                grad = editor.converted(&grad, ty.dtype);
                Op::new("sgd")
            }
            Rule::Adam { beta2, eps, amsgrad, decoupled } => {
                let mut op =
                    Op::new(if decoupled { "adamw" } else { "adam" }).input("Beta1Tensor", &shared.momentum);
                op = op
                    .attr("beta2", beta2 as f32)
                    .attr("epsilon", eps as f32)
                    .attr("use_global_beta_pow", true);
                if decoupled {
                    op = op
                        .attr("with_decay", self.weight_decay != 0.0)
                        .attr("coeff", self.weight_decay as f32);
                }
                let steps = count_step(editor, param);
                for (slot, beta) in ["Beta1Pow", "Beta2Pow"].into_iter().zip(&shared.betas) {
                    let stem = format!("{param}.{}", slot.to_lowercase());
                    let power = editor.apply(&stem, binary("elementwise_pow", beta, &steps));
                    let power = editor.converted(&power, ty.dtype.widened());
                    op = op.input(slot, &power).output(&format!("{slot}Out"), power);
                }
                let moments =
                    [("Moment1", "exp_avg"), ("Moment2", "exp_avg_sq"), ("Moment2Max", "max_exp_avg_sq")];
                for (slot, key) in &moments[..2 + usize::from(amsgrad)] {
                    let moment = state(editor, key);
                    op = op.input(slot, &moment).output(&format!("{slot}Out"), moment);
                }
                if amsgrad { op.attr("amsgrad", true) } else { op }
            }
        };
        let rate = editor.converted(&shared.rate, ty.dtype.widened());
        editor.push(
            op.input("Param", param)
                .input("Grad", grad)
                .input("LearningRate", rate)
                .output("ParamOut", param),
        );
    }
}

/// Returns the number of the parameter's updates, this one included.
fn count_step(editor: &mut Editor, param: &str) -> String {
    let steps = editor.state(&format!("{param}.step"), wide(), 0.0);
    editor.push(unary("increment", &steps).output("Out", &steps));
    steps
}

/// The first gradient goes into the buffer whole.
fn damp(editor: &mut Editor, grad: &str, steps: &str, dampening: f64) -> String {
    let later =
        editor.apply(&format!("{steps}.later"), unary("clip", steps).attr("min", 1.0f32).attr("max", 2.0f32));
    let factor = editor.apply(&format!("{steps}.factor"), scale(&later, -dampening, 1.0 + dampening));
    let factor = editor.converted(&factor, DType::Fp32);
    editor.apply(&format!("{grad}.damped"), unary("scale", grad).input("ScaleTensor", factor))
}
