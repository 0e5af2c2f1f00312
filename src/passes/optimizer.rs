//! Appends the optimizer's ops and state.

use std::str::FromStr;

use wildmatch::WildMatch;

use super::edit::{Editor, scale};
use super::{LearningRate, ParamGrad, Schedule, require, require_not_negative, training_of};
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Result, suggest};
use crate::ir::{DType, Op, Program, Role, TensorType};
use crate::setting::setting;
use crate::verify::declare_temporaries;

/// The update rule of an [`Optimizer`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptimizerKind {
    /// Plain gradient descent.
    Sgd,
    /// Gradient descent with a velocity.
    Momentum,
    /// Adam; weight decay is added to the gradient.
    Adam,
    /// Adam with weight decay applied to the parameter itself.
    AdamW,
    /// Adam that divides by the largest second moment so far.
    AmsGrad,
    /// Adam that divides by a fading maximum of the gradient's magnitude.
    Adamax,
    /// AdamW with each parameter's step scaled to that parameter's norm. One without weight decay is not scaled.
    Lamb,
    /// Divides by the root of a moving average of squared gradients.
    RmsProp,
    /// Divides by the root of the sum of all squared gradients.
    Adagrad,
    /// RMSProp that also multiplies by the root of a moving average of squared steps.
    Adadelta,
}

impl OptimizerKind {
    const ALL: [Self; 10] = [
        Self::Sgd,
        Self::Momentum,
        Self::Adam,
        Self::AdamW,
        Self::AmsGrad,
        Self::Adamax,
        Self::Lamb,
        Self::RmsProp,
        Self::Adagrad,
        Self::Adadelta,
    ];

    /// The name used in flags. It is also the op type, except that AMSGrad is an `adam` op.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sgd => "sgd",
            Self::Momentum => "momentum",
            Self::Adam => "adam",
            Self::AdamW => "adamw",
            Self::AmsGrad => "amsgrad",
            Self::Adamax => "adamax",
            Self::Lamb => "lamb",
            Self::RmsProp => "rmsprop",
            Self::Adagrad => "adagrad",
            Self::Adadelta => "adadelta",
        }
    }
}

impl FromStr for OptimizerKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let [others @ .., last] = Self::ALL.map(Self::name);
            Error::setting(format!("unknown optimizer `{text}`: use {} or {last}", others.join(", ")))
        })
    }
}

/// An optimizer and its settings. Start from [`Optimizer::new`] and set fields.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Optimizer {
    /// The update rule.
    pub kind: OptimizerKind,
    /// The learning rate at its peak.
    pub lr: f64,
    /// For momentum and RMSProp: how much of the velocity is kept. Default 0.9, and 0 for RMSProp.
    pub momentum: f64,
    /// For momentum: look ahead along the velocity.
    pub nesterov: bool,
    /// Default 0, and 0.01 for AdamW and Lamb.
    pub weight_decay: f64,
    /// For Adam and its variants, Lamb among them. Default 0.9 and 0.999.
    pub betas: (f64, f64),
    /// Keeps the divisor from 0. Default 1e-8, and 1e-6 for Lamb, RMSProp, Adagrad and Adadelta.
    pub epsilon: f64,
    /// For RMSProp and Adadelta: how much of each moving average is kept. Default 0.95.
    pub rho: f64,
    /// The number of updates over which the rate rises to its peak.
    pub warmup: u64,
    /// How the rate falls after that.
    pub schedule: Schedule,
    /// Patterns of parameter names, each with a factor on their learning rate. The first match counts.
    pub lr_factors: Vec<(String, f64)>,
    /// Patterns of the names of parameters that get no weight decay.
    pub no_decay: Vec<String>,
}

impl Optimizer {
    /// An optimizer with a constant learning rate and default settings.
    pub fn new(kind: OptimizerKind, lr: f64) -> Self {
        use OptimizerKind::{Adadelta, Adagrad, AdamW, Lamb, RmsProp};
        Self {
            kind,
            lr,
            momentum: if kind == RmsProp { 0.0 } else { 0.9 },
            nesterov: false,
            weight_decay: if matches!(kind, AdamW | Lamb) { 0.01 } else { 0.0 },
            betas: (0.9, 0.999),
            epsilon: if matches!(kind, Lamb | RmsProp | Adagrad | Adadelta) { 1e-6 } else { 1e-8 },
            rho: 0.95,
            warmup: 0,
            schedule: Schedule::Constant,
            lr_factors: Vec::new(),
            no_decay: Vec::new(),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let factors = self.lr_factors.iter().map(|(_, factor)| ("lr_scale", *factor));
        for (name, value) in
            [("weight_decay", self.weight_decay), ("epsilon", self.epsilon)].into_iter().chain(factors)
        {
            require_not_negative(name, value)?;
        }
        for (name, value) in
            [("momentum", self.momentum), ("rho", self.rho), ("betas", self.betas.0), ("betas", self.betas.1)]
        {
            require((0.0..1.0).contains(&(value as f32)), name, value, "at least 0 and below 1")?;
        }
        self.rate().check()
    }

    fn rate(&self) -> LearningRate {
        LearningRate { lr: Some(self.lr), warmup: self.warmup, schedule: self.schedule }
    }
}

/// Appends one update for each pair, with the optimizer's state and learning-rate schedule.
///
/// # Errors
/// If a setting is out of range, a pattern matches no parameter, or a pair does not name a parameter and its gradient.
pub fn append_optimizer(program: &mut Program, pairs: &[ParamGrad], optimizer: &Optimizer) -> Result<()> {
    optimizer.check()?;
    declare_temporaries(program)?;
    check_pairs(program, pairs)?;
    let mut training = training_of(program);
    let owners: HashMap<&str, &str> =
        training.masters.iter().map(|(param, master)| (&**master, &**param)).collect();
    // A pattern for a parameter also covers its master.
    let matches = |pattern: &str, name: &str| {
        let pattern = WildMatch::new(pattern);
        pattern.matches(name) || owners.get(name).is_some_and(|param| pattern.matches(param))
    };
    let scaled = optimizer.lr_factors.iter().map(|(pattern, _)| ("lr_scale", pattern));
    for (name, pattern) in scaled.chain(optimizer.no_decay.iter().map(|pattern| ("no_decay", pattern))) {
        if !pairs.iter().any(|pair| matches(pattern, &pair.param)) {
            let hint = suggest(pattern, pairs.iter().map(|pair| pair.param.as_str()));
            let name = setting(name);
            return Err(Error::setting(format!(
                "{name}: the pattern `{pattern}` matches no trained parameter{hint}"
            )));
        }
    }
    let mut editor = Editor::new(program, Role::Lr);
    let rate = optimizer.rate().append(
        &mut editor,
        "learning_rate_0",
        TensorType::new(DType::Fp32, []),
        optimizer.lr,
    );
    editor.role = Role::Optimize;
    for pair in pairs {
        let factor = optimizer.lr_factors.iter().find(|(pattern, _)| matches(pattern, &pair.param));
        let decays = !optimizer.no_decay.iter().any(|pattern| matches(pattern, &pair.param));
        append_update(&mut editor, pair, &rate, factor.map(|(_, factor)| *factor), decays, optimizer);
    }
    // A copy of a parameter that is itself updated would fall behind, and be exported in its place.
    let updated: HashSet<&String> = pairs.iter().map(|pair| &pair.param).collect();
    training.masters.retain(|(param, _)| !updated.contains(param));
    training.learning_rate.get_or_insert(rate);
    program.set_record(training);
    Ok(())
}

pub(super) fn check_pairs(program: &Program, pairs: &[ParamGrad]) -> Result<()> {
    if pairs.is_empty() {
        return Err(Error::program("nothing to train: there is no parameter with a gradient"));
    }
    for ParamGrad { param, grad } in pairs {
        let persistable = program.main.var(param).is_some_and(|var| var.is_persistable());
        match (program.main.ty(param), program.main.ty(grad)) {
            (Some(ours), Some(theirs))
                if persistable && ours.dtype.is_float() && ours.shape_agrees(theirs) => {}
            _ => {
                return Err(Error::program(format!(
                    "`{param}` and `{grad}` are not a floating parameter and its gradient"
                )));
            }
        }
    }
    Ok(())
}

fn append_update(
    editor: &mut Editor,
    ParamGrad { param, grad }: &ParamGrad,
    rate: &str,
    rate_factor: Option<f64>,
    decays: bool,
    optimizer: &Optimizer,
) {
    let ty = editor.ty(param);
    let wide = ty.with_dtype(ty.dtype.widened());
    let mut rate = editor.converted(rate, wide.dtype);
    if let Some(factor) = rate_factor {
        rate = editor.apply(&format!("{param}.lr"), scale(&rate, factor, 0.0));
    }
    let decay = if decays { optimizer.weight_decay } else { 0.0 };
    let mut grad = grad.clone();
    if decay != 0.0
        && !matches!(optimizer.kind, OptimizerKind::Momentum | OptimizerKind::AdamW | OptimizerKind::Lamb)
    {
        let pull = editor.apply(&format!("{param}.decay"), scale(param, decay, 0.0));
        grad = editor.apply(&format!("{grad}.decayed"), Op::new("sum").input("X", &grad).input("X", pull));
    }

    let (op, state) = rule(optimizer, decay);
    let mut op =
        op.input("Param", param).input("Grad", grad).input("LearningRate", rate).output("ParamOut", param);
    let mut moves_power = None;
    for (slot, suffix) in state {
        let beta = [("Beta1Pow", optimizer.betas.0), ("Beta2Pow", optimizer.betas.1)]
            .into_iter()
            .find(|it| it.0 == slot);
        let beta = beta.map(|(_, beta)| DType::Fp32.round(beta));
        let ty = if beta.is_some() { TensorType::new(wide.dtype, [1]) } else { wide.clone() };
        let name = editor.state(&format!("{param}_{suffix}_0"), ty, beta.unwrap_or(0.0));
        op = op.input(slot, &name);
        match beta.filter(|_| optimizer.kind == OptimizerKind::Adamax) {
            // Paddle's `adamax` leaves this to another op.
            Some(beta) => moves_power = Some(scale(&name, beta, 0.0).output("Out", &name)),
            None => op = op.output(&format!("{slot}Out"), name),
        }
    }
    [op].into_iter().chain(moves_power).for_each(|op| editor.push(op));
}

/// The op with its attributes, and its slots of state. Each has the name that Paddle gives it, so that saved state loads.
fn rule(optimizer: &Optimizer, decay: f64) -> (Op, Vec<(&'static str, &'static str)>) {
    const FIRST_POWER: (&str, &str) = ("Beta1Pow", "beta1_pow_acc");
    let moments =
        vec![("Moment1", "moment1"), ("Moment2", "moment2"), FIRST_POWER, ("Beta2Pow", "beta2_pow_acc")];
    let Optimizer { kind, momentum, betas: (beta1, beta2), epsilon, rho, .. } = *optimizer;
    let op = Op::new(kind.name());
    let divides = |op: Op| op.attr("epsilon", epsilon as f32);
    let adam = |op: Op| divides(op.attr("beta1", beta1 as f32).attr("beta2", beta2 as f32));
    match kind {
        OptimizerKind::Sgd => (op, Vec::new()),
        OptimizerKind::Momentum => {
            let mut op = op.attr("mu", momentum as f32).attr("use_nesterov", optimizer.nesterov);
            if decay != 0.0 {
                op = op.attr("regularization_method", "l2_decay").attr("regularization_coeff", decay as f32);
            }
            (op, vec![("Velocity", "velocity")])
        }
        OptimizerKind::Adam => (adam(op), moments),
        OptimizerKind::AdamW => {
            (adam(op).attr("with_decay", decay != 0.0).attr("coeff", decay as f32), moments)
        }
        OptimizerKind::AmsGrad => (
            adam(Op::new("adam")).attr("amsgrad", true),
            [moments, vec![("Moment2Max", "moment2_max")]].concat(),
        ),
        OptimizerKind::Adamax => (adam(op), vec![("Moment", "moment"), ("InfNorm", "inf_norm"), FIRST_POWER]),
        OptimizerKind::Lamb => (adam(op).attr("weight_decay", decay as f32), moments),
        OptimizerKind::RmsProp => (
            divides(op).attr("decay", rho as f32).attr("momentum", momentum as f32),
            vec![("Moment", "momentum"), ("MeanSquare", "mean_square"), ("MeanGrad", "mean_grad")],
        ),
        OptimizerKind::Adagrad => (divides(op), vec![("Moment", "moment")]),
        OptimizerKind::Adadelta => (
            divides(op).attr("rho", rho as f32),
            vec![("AvgSquaredGrad", "_avg_squared_grad"), ("AvgSquaredUpdate", "_avg_squared_update")],
        ),
    }
}
