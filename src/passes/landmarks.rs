//! Finds the variables that have a meaning in training. It goes by structure, so it works on a program from any file.

use super::phases::is_constant;
use crate::collections::HashMap;
use crate::ir::{DType, Op, Program, Role, VarKind, grad_name};

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Landmarks {
    pub learning_rate: Option<String>,
    /// The persistable that the loss's gradient is multiplied by.
    pub loss_scale: Option<String>,
    /// A bool that is true on a skipped step.
    pub found_infinite: Option<String>,
    /// The global norm before clipping. It may be declared inside the update's block.
    pub grad_norm: Option<String>,
    /// What the overflow check reads.
    pub gradients: Vec<String>,
    /// Each half parameter with its persistable fp32 master.
    pub masters: Vec<(String, String)>,
}

impl Landmarks {
    pub fn of(program: &Program) -> Self {
        let ops = |kind: &'static str| program.main.nested_ops().filter(move |op| op.kind == kind);
        let persistable = |name: &&str| program.main.var(name).is_some_and(|var| var.is_persistable());
        let mut writers: HashMap<&str, &Op> = HashMap::default();
        for op in program.main.nested_ops().filter(|op| op.blocks.is_empty()) {
            writers.extend(op.outputs.names().map(|name| (name, op)));
        }
        let writer = |name: &str, kind: &str| writers.get(name).copied().filter(|op| op.kind == kind);

        let rate = program.main.nested_ops().find_map(|op| op.inputs.first("LearningRate"));
        // A parameter's own rate is a multiple of the program's.
        let shared_rate =
            rate.filter(|name| !persistable(name)).and_then(|name| writer(name, "scale")?.inputs.first("X"));

        let checks = || ops("check_finite_and_unscale");
        let divisors = checks().filter_map(|op| op.inputs.first("Scale"));
        let usual_seed = program.loss.as_deref().map(grad_name);
        let factors = ops("scale")
            .filter(|op| scales_seed(op, &writers, usual_seed.as_deref()))
            .filter_map(|op| op.inputs.first("ScaleTensor"));

        let guards =
            program.main.ops.iter().filter(|op| op.kind == "conditional_block" && op.role == Role::Optimize);
        let negated = guards
            .filter_map(|op| writer(op.inputs.first("Cond")?, "logical_not")?.inputs.first("X"))
            .next_back();
        let flagged = checks().find_map(|op| op.outputs.first("FoundInfinite"));

        let is_square = |name: &str| writer(name, "squared_l2_norm").is_some();
        let is_total = |name: &str| {
            is_square(name) || writer(name, "sum").is_some_and(|sum| sum.inputs.names().any(is_square))
        };
        let norm = ops("sqrt").find(|op| op.role == Role::Optimize && op.inputs.names().all(is_total));

        Self {
            learning_rate: shared_rate.filter(persistable).or(rate).map(str::to_owned),
            loss_scale: factors.chain(divisors).find(persistable).map(str::to_owned),
            found_infinite: flagged.map(|flag| negated.unwrap_or(flag).to_owned()),
            grad_norm: norm.and_then(|op| op.outputs.first("Out")).map(str::to_owned),
            gradients: checks().flat_map(|op| op.inputs.get("X")).cloned().collect(),
            masters: program.main.nested_ops().filter_map(|op| master_pair(program, op)).collect(),
        }
    }
}

fn scales_seed(op: &Op, writers: &HashMap<&str, &Op>, usual_seed: Option<&str>) -> bool {
    let Some(source) = op.inputs.first("X").and_then(|name| writers.get(name)) else { return false };
    let is_seed = is_constant(source) || op.outputs.first("Out") == usual_seed;
    op.role == Role::Backward && source.role == Role::Backward && is_seed
}

/// The parameter and master of one of our sync casts, or of Paddle's own multi-precision optimizers.
fn master_pair(program: &Program, op: &Op) -> Option<(String, String)> {
    let (param, master) = match op.inputs.first("MasterParam") {
        Some(master) => (op.inputs.first("Param")?, master),
        None if op.kind == "cast" && op.role == Role::Optimize => {
            (op.outputs.first("Out")?, op.inputs.first("X")?)
        }
        None => return None,
    };
    let (half, wide) = (program.main.var(param)?, program.main.var(master)?);
    let fits = half.kind == VarKind::Param
        && half.dtype()?.is_half()
        && wide.is_persistable()
        && wide.dtype()? == DType::Fp32;
    fits.then(|| (param.to_owned(), master.to_owned()))
}
