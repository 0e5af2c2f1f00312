//! The limits of the runtime that will execute a rewrite.

use std::fmt;
use std::str::FromStr;

use super::flow::Flow;
use super::rules::Verdict;
use super::{Amp, Reason, Rounding};
use crate::error::{Error, Result};
use crate::ir::{DType, Op, Program, Recipe};
use crate::ops::Precision;
use crate::setting::setting_at;

/// What will run the rewritten program. It decides which ops may be half, and which must change together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// Our own back ends, which run every op in every floating dtype.
    #[default]
    Halfpass,
    /// Paddle's GPU build. What lacks a half kernel in release 2.6 stays fp32, also in a PIR file.
    Paddle,
    /// Any ONNX runtime, for a model that was read from ONNX. Each node has one precision, which its opset allows.
    Onnx,
}

/// The ops for which Paddle's GPU build has no kernel in a half dtype. Their `_grad` ops lack the same.
const PADDLE_LACKS: [(&[DType], &str); 3] = [
    (
        &[DType::Fp16, DType::Bf16],
        "affine_grid assign_value average_accumulates c_sync_comm_stream depthwise_conv2d_transpose fold \
         frobenius_norm grid_sampler increment kldiv_loss log_loss mv nll_loss reduce_all reduce_amax reduce_amin \
         reduce_any rnn searchsorted sequence_mask sigmoid_cross_entropy_with_logits truncated_gaussian_random \
         uniform_random_batch_size_like warpctc",
    ),
    (
        &[DType::Bf16],
        "adadelta adagrad adamax bce_loss c_allreduce_min c_sync_calc_stream cross_entropy determinant \
         fill_zeros_like lookup_table matmul mean momentum rmsprop share_data softmax_with_cross_entropy top_k",
    ),
    (&[DType::Fp16], "expand_as_v2 repeat_interleave"),
];

fn forward_kind(kind: &str) -> &str {
    kind.strip_suffix("_grad").unwrap_or(kind)
}

fn paddle_has_kernel(kind: &str, half: DType) -> bool {
    let lacking = PADDLE_LACKS.iter().filter(|(dtypes, _)| dtypes.contains(&half));
    lacking.flat_map(|(_, kinds)| kinds.split_whitespace()).all(|lacks| lacks != forward_kind(kind))
}

fn paddle_needs_cudnn(kind: &str) -> bool {
    matches!(forward_kind(kind), "conv2d" | "conv2d_transpose" | "conv3d" | "conv3d_transpose")
}

impl Target {
    /// Refuses a program or a setting that the target cannot hold at all.
    pub(crate) fn check(self, program: &Program, amp: &Amp) -> Result<()> {
        let recipe = amp.recipe.filter(|&recipe| (self, recipe) != (Self::Onnx, Recipe::Fp8));
        let beyond = [
            recipe.map(|recipe| setting_at("recipe", recipe)),
            (amp.weight_rounding == Rounding::Stochastic)
                .then(|| setting_at("weight_rounding", amp.weight_rounding)),
            amp.moments.is_half().then(|| setting_at("moments", amp.moments)),
        ];
        if let Some(setting) = beyond.into_iter().flatten().next().filter(|_| self != Self::Halfpass) {
            let other = if self == Self::Onnx {
                format!("use {}, or ", setting_at("recipe", Recipe::Fp8))
            } else {
                String::new()
            };
            return Err(Error::setting(format!(
                "the target {self} cannot hold {setting}; {other}write halfpass's own JSON, or run it here"
            )));
        }
        let message = match &program.graph_limits {
            _ if self != Self::Onnx => return Ok(()),
            None => {
                "the target onnx is only for a model that is read from an ONNX file; choose another target"
            }
            Some(_) if program.loss.is_some() => {
                "an ONNX file holds only the forward pass; choose another target for a program with a loss"
            }
            Some(limits) if amp.dtype == Some(DType::Bf16) && !limits.has_bf16 => {
                return Err(Error::program(format!(
                    "ONNX has bf16 only from opset 13, and this is older; \
                     use {}, or export the model again with opset 22 or later",
                    setting_at("dtype", "fp16")
                )));
            }
            Some(_) => return Ok(()),
        };
        Err(Error::setting(message))
    }

    /// Keeps in fp32 what the target cannot run in `half`, whatever the rules and the user ask.
    pub(super) fn limit(self, flow: &mut Flow, verdicts: &mut [Verdict], half: DType) {
        match self {
            Self::Halfpass => {}
            Self::Paddle => {
                for site in flow.sites.iter().filter(|site| !paddle_has_kernel(&site.op.kind, half)) {
                    verdicts[site.leader].forbid_half(Reason::NoKernel);
                }
            }
            Self::Onnx => join_nodes(flow, verdicts, half),
        }
    }

    /// Sets what the target needs in order to find an op's half kernel.
    pub(super) fn prepare_half(self, op: &mut Op) {
        if self == Self::Paddle && paddle_needs_cudnn(&op.kind) {
            op.attrs.set("use_cudnn", true);
        }
    }
}

/// Makes the first op of each node the leader of the others, and gives it the firmest of their verdicts.
fn join_nodes(flow: &mut Flow, verdicts: &mut [Verdict], half: DType) {
    // The user's choice beats ours, and fp32 beats half.
    let firmness = |verdict: &Verdict| {
        let is_chosen = matches!(verdict.reason, Reason::Policy { .. });
        (is_chosen, verdict.class == Precision::Fp32, verdict.class == Precision::Half)
    };
    for ops in flow.nodes() {
        let leader = ops[0];
        let firmest = ops.iter().map(|&op| &verdicts[op]).max_by_key(|verdict| firmness(verdict));
        verdicts[leader] = firmest.unwrap_or(&verdicts[leader]).clone();
        let limits = flow.node_limits(flow.sites[leader].op);
        if !limits.is_some_and(|limits| limits.takes_bf16 || half != DType::Bf16) {
            verdicts[leader].forbid_half(Reason::Opset);
        }
        for op in ops {
            let site = &mut flow.sites[op];
            (site.leader, site.precision) = (leader, limits.and(site.precision));
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Halfpass => "halfpass",
            Self::Paddle => "paddle",
            Self::Onnx => "onnx",
        })
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = [Self::Halfpass, Self::Paddle, Self::Onnx]
            .into_iter()
            .find(|target| target.to_string().eq_ignore_ascii_case(text));
        known.ok_or_else(|| Error::setting(format!("unknown target `{text}`: use halfpass, paddle or onnx")))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn the_table_agrees_with_the_registry_of_paddles_gpu_build() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/paddle/gpu_kernels.json");
        let registry: HashMap<String, Vec<String>> =
            serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let defs = crate::ops::all();
        let listed = Vec::from_iter(defs.iter().filter_map(|def| registry.get_key_value(&def.name)));
        assert!(listed.len() > 200);
        for (kind, kernels) in listed {
            for half in [DType::Fp16, DType::Bf16] {
                let kernel =
                    if paddle_needs_cudnn(kind) { format!("{half} cudnn") } else { half.to_string() };
                assert_eq!(paddle_has_kernel(kind, half), kernels.contains(&kernel), "{kind} in {half}");
            }
        }
    }
}
