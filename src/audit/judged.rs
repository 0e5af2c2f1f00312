//! What an audit judges, and by which measure.

use super::model::Model;
use crate::ir::graph::{Use, ValueId};
use crate::ir::{DType, Recipe, Role, VarKind};
use crate::ops::{self, Form, Makes};

/// A gradient or a change of state may have this many times the tolerance.
pub(super) const ALLOWANCE: f64 = 10.0;

/// The default tolerance of a mode, and how many times that a gradient or a change of state may have.
///
/// One product has an error of about 0.04 in E4M3 and 0.14 in E2M1. Ten times the tolerance would pass any gradient.
pub(super) fn usual_limits(dtype: DType, recipe: Option<Recipe>) -> (f64, f64) {
    match recipe {
        None => (if dtype == DType::Bf16 { 5e-2 } else { 1e-2 }, ALLOWANCE),
        Some(Recipe::Fp8 | Recipe::Fp8Row | Recipe::Mxfp8) => (0.125, 4.0),
        Some(Recipe::Nvfp4) => (0.375, 2.0),
    }
}

/// A value that is fetched whole from both runs.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Judged {
    pub value: usize,
    pub measure: Measure,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Measure {
    /// A floating output, by its relative error.
    Output,
    /// The same.
    Loss,
    /// An integer or boolean output, by the share that differs.
    Exact,
    /// By the relative error once each row is centred, since an offset changes no probability.
    Logits { axis: Option<i64>, kind: Logits },
    /// What a step writes into state, by the relative error of the change.
    State,
    /// All the weights' gradients, as one vector.
    Gradient,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Logits {
    Output,
    /// They go into the loss, or into probabilities that are an output.
    Inner,
    /// An output of a linear layer, which may as well be a regression's. It is never a failure.
    Perhaps,
}

impl Measure {
    /// Whether its error is of the kind that the tolerance speaks of, and counts in a report's `error` even if it passes.
    pub fn is_result(self) -> bool {
        matches!(self, Self::Output | Self::Loss | Self::Exact | Self::Logits { kind: Logits::Output, .. })
    }

    pub fn is_inner_logits(self) -> bool {
        matches!(self, Self::Logits { kind: Logits::Inner, .. })
    }

    /// The multiple of the tolerance that it may have, where a gradient may have `of_gradient`.
    pub fn allowance(self, of_gradient: f64) -> f64 {
        match self {
            Self::State | Self::Gradient => of_gradient,
            Self::Logits { kind: Logits::Perhaps, .. } => f64::INFINITY,
            _ => 1.0,
        }
    }
}

impl Model {
    /// All but the gradient. `is_outside` says whether an op lies in no branch or loop.
    pub(super) fn find_judged(&self, is_outside: impl Fn(usize) -> bool) -> Vec<Judged> {
        let mut judged = Vec::new();
        let mut add = |value, measure| judged.push(Judged { value, measure });
        for &value in &self.results {
            let float = if Some(value) == self.loss { Measure::Loss } else { Measure::Output };
            add(value, if self.values[value].is_float { float } else { Measure::Exact });
        }
        for value in (0..self.values.len()).filter(|&value| self.values[value].is_float) {
            let Some(writer) = self.writer(value).filter(|_| Some(value) != self.loss) else { continue };
            let (axis, is_output) = (self.class_axis(value), self.results.contains(&value));
            let kind = match () {
                () if !is_output => axis.filter(|_| is_outside(writer)).map(|_| Logits::Inner),
                () if axis.is_some() || self.values[value].name.to_lowercase().contains("logit") => {
                    Some(Logits::Output)
                }
                () => self.ends_a_layer(value).then_some(Logits::Perhaps),
            };
            kind.into_iter().for_each(|kind| add(value, Measure::Logits { axis, kind }));
        }
        for (id, value) in self.values.iter().enumerate() {
            let is_state = matches!(value.kind, VarKind::State | VarKind::Param) && value.is_probed;
            let is_last =
                self.values[id + 1..].iter().take_while(|_| is_state).all(|it| it.name != value.name);
            if is_state && is_last && self.writer(id).is_some() {
                add(id, Measure::State);
            }
        }
        judged
    }

    pub fn form(&self, op: usize) -> Form {
        ops::form(&self.nodes[op].op.kind)
    }

    /// The axis of a softmax that turns the value into the loss's or an output's probabilities.
    fn class_axis(&self, value: usize) -> Option<i64> {
        let passes_on =
            |read: Use| self.nodes[read.op.0].op.role == Role::Forward && !self.is_layer(read.op.0);
        self.readers(value).into_iter().find_map(|reader| {
            let node = &self.nodes[reader];
            let call = ops::describe(&node.op).filter(|_| node.operands.first() == Some(&value))?;
            let is_softmax = match node.op.kind.as_str() {
                "softmax_with_cross_entropy" => call.flag("use_softmax"),
                "log_softmax" => true,
                _ => call.makes() == Some(Makes::Probability) && call.form() != Form::Function,
            };
            let axis = is_softmax.then(|| node.op.attrs.get("axis").or(call.def.default_attr("axis")))??;
            let reached =
                self.graph.walk_forward(self.writes(reader).into_iter().map(ValueId), passes_on, |_| true);
            self.results.iter().any(|&result| reached.has(ValueId(result))).then_some(axis.as_int()?)
        })
    }

    pub fn is_layer(&self, op: usize) -> bool {
        matches!(self.form(op), Form::Matmul | Form::Convolution)
    }

    /// Whether the value is a matmul's result, but for a bias and its shape.
    fn ends_a_layer(&self, value: usize) -> bool {
        let Some(op) = self.writer(value) else { return false };
        let mut computed = self.nodes[op].operands.iter().filter(|&&it| self.writer(it).is_some());
        match (self.form(op), computed.next(), computed.next()) {
            (Form::Add | Form::Copy | Form::Cast, Some(&only), None) => self.ends_a_layer(only),
            (form, ..) => form == Form::Matmul,
        }
    }
}
