//! Finds the gradients to reduce, when each is ready, and where the step first needs their sum.

use crate::collections::{HashMap, HashSet};
use crate::setting::setting;

use crate::error::{Error, Result};
use crate::ir::{Op, Program, Role, Training};
use crate::ops;
use crate::passes::phases;

pub(super) struct Gradients {
    /// Those that depend on the batch.
    pub varying: Vec<String>,
    /// Those that are alike on all ranks, such as a decay's terms.
    pub alike: Vec<String>,
    /// The first op that unscales, checks or applies them.
    pub boundary: usize,
    /// The op that starts the backward pass, or 0 if the gradients come as data.
    pub seed: usize,
}

impl Gradients {
    /// May reorder main, without changing what it computes.
    pub fn of(program: &mut Program, training: &Training) -> Result<Self> {
        let is_check = |op: &Op| op.kind == "check_finite_and_unscale";
        let (names, boundary) = match program.main.ops.iter().position(is_check) {
            Some(first) => (training.gradients.iter().map(|(name, _)| name.clone()).collect(), first),
            None => {
                let phases = phases::separate(program, training)?;
                let names: Vec<String> = phases.gradients.into_iter().map(|gradient| gradient.name).collect();
                let model = &mut program.main.ops[..phases.update_start];
                let boundary = unscale_last(model, &names, training.loss_scale.as_deref());
                (names, boundary)
            }
        };
        let ops = &program.main.ops;
        let mut applied = program.main.nested_ops().filter_map(|op| op.inputs.first("Grad"));
        if let Some(sparse) = applied.find(|name| program.main.var(name).is_some_and(|var| var.ty.is_none()))
        {
            return Err(Error::program(format!(
                "the gradient `{sparse}` is not a dense tensor, so ranks cannot sum it; make it dense"
            )));
        }
        let seed = phases::seed_op(program, training)
            .or_else(|| ops.iter().position(|op| op.role == Role::Backward));
        if names.is_empty() {
            return Err(Error::setting(format!(
                "the program has no gradients for ranks to share; add an optimizer with {}",
                setting("optimizer")
            )));
        }

        let mut varies: HashSet<&str> = program.data().map(|var| var.name.as_str()).collect();
        for (index, op) in ops.iter().enumerate() {
            let draws = |op: &Op| ops::find(&op.kind).is_some_and(|def| def.random);
            let reads_varying = |op: &Op| draws(op) || op.inputs.names().any(|name| varies.contains(name));
            if index < boundary && (Some(index) == seed || op.nested().any(reads_varying)) {
                varies.extend(op.nested().flat_map(|op| op.outputs.names()));
            }
        }
        let written: HashSet<&str> = ops[..boundary].iter().flat_map(|op| op.outputs.names()).collect();
        let is_late = |name: &&String| !written.contains(name.as_str()) && !varies.contains(name.as_str());
        if let Some(late) = names.iter().find(is_late) {
            return Err(Error::program(format!(
                "the gradient `{late}` is computed after the first overflow check; check all gradients together"
            )));
        }
        let (varying, alike) = names.into_iter().partition(|name| varies.contains(name.as_str()));
        Ok(Self { varying, alike, boundary, seed: seed.filter(|&seed| seed < boundary).unwrap_or(0) })
    }

    /// For each op of `model`, the op after which it should run; and for each variable, the last such place of use.
    ///
    /// The rewrite widens all gradients at the end. Each cast moves up to its source, so that its bucket can leave early.
    pub fn places(&self, model: &[Op]) -> (Vec<usize>, HashMap<String, usize>) {
        let gradients: HashSet<&str> = self.varying.iter().map(String::as_str).collect();
        let (mut places, mut written, mut used) =
            (Vec::new(), HashMap::default(), HashMap::<String, usize>::default());
        for (index, op) in model.iter().enumerate() {
            let widens = matches!(op.kind.as_str(), "cast" | "assign")
                && op.outputs.names().all(|name| gradients.contains(name) && !used.contains_key(name));
            let source = op.inputs.first("X").filter(|_| widens).and_then(|name| written.get(name).copied());
            let place = source.unwrap_or(index);
            for op in op.nested() {
                written.extend(op.outputs.names().map(|name| (name, place)));
                for name in op.inputs.names().chain(op.outputs.names()) {
                    let last = used.entry(name.to_owned()).or_default();
                    *last = place.max(*last);
                }
            }
            places.push(place);
        }
        (places, used)
    }
}

/// Makes the divisions of the gradients by the loss scale the end of `model`, and returns where they start.
fn unscale_last(model: &mut [Op], gradients: &[String], loss_scale: Option<&str>) -> usize {
    let gradients: HashSet<&String> = gradients.iter().collect();
    let unscales = |op: &Op| {
        op.kind == "elementwise_div"
            && op.inputs.first("Y") == loss_scale
            && op.inputs.get("X") == op.outputs.get("Out")
            && op.inputs.get("X").iter().all(|name| gradients.contains(name))
    };
    model.sort_by_key(unscales);
    model.partition_point(|op| !unscales(op))
}
