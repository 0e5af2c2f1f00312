//! Fixes in PyTorch's terms, for an audit that imitates it.

use super::cause::Cause;
use super::diagnose::Origin;
use super::model::Model;
use super::report::{Report, Row};
use crate::ir::{DType, Dialect, Role};
use crate::ops::Form;
use crate::passes::Like;

/// The fix for a forward or backward op of this form; `None` where the usual words serve.
pub(super) fn remedy(like: Like, dtype: DType, cause: Cause, origin: Origin, form: Form) -> Option<String> {
    let in_fp32 = match like {
        Like::Halfpass => return None,
        Like::Autocast => "on `.float()` inputs under `torch.autocast(\"cuda\", enabled=False)`",
        Like::Half => "on `.float()` inputs",
    };
    let or_bf16 = if dtype.has_short_range() { ", or use `torch.bfloat16`" } else { "" };
    let fix = match (cause, origin) {
        _ if cause.is_beyond_precision() => return None,
        (Cause::GradientsLost | Cause::ScaleTooHigh, _) if like == Like::Half => {
            return Some(format!(
                "Keep the model in fp32, and use `torch.autocast` with `torch.amp.GradScaler`{or_bf16}"
            ));
        }
        (Cause::GradientsLost | Cause::ScaleTooHigh, _) => {
            return Some(format!("Let `torch.amp.GradScaler` choose the scale{or_bf16}"));
        }
        (_, Origin::Constant { constant, .. }) if constant.abs() > 1.0 => {
            format!("Use a constant that leaves room, such as -1e4 for a mask, or compute this {in_fp32}")
        }
        (_, Origin::Constant { .. }) => {
            format!("Use an epsilon that {dtype} holds, such as 1e-4, or compute this {in_fp32}{or_bf16}")
        }
        (Cause::ForwardOverflow, _) if form == Form::Matmul => format!(
            "Scale the operands before the product, as `F.scaled_dot_product_attention` does, or compute it {in_fp32}{or_bf16}"
        ),
        (Cause::ForwardOverflow | Cause::BackwardOverflow, _) => format!("Compute this {in_fp32}{or_bf16}"),
        (Cause::StateLost, _) => format!("Keep that buffer in fp32, and update it {in_fp32}"),
        _ => format!("Compute this, and what needs its digits, {in_fp32}"),
    };
    Some(fix)
}

/// The fix for an optimizer whose state is half.
pub(super) const MASTERS: &str =
    "Keep the model in fp32 and use `torch.autocast`, so that the optimizer's state is fp32 too";

/// What the imitation cannot know of the code behind the file, where that bears on this verdict.
pub(super) fn caveats(model: &Model, report: &Report) -> Vec<String> {
    let (like, finding, dtype) = (report.amp.like, report.finding.as_ref(), report.measurement().dtype);
    let overflows = |row: &Row| row.role == Role::Forward && dtype.round(row.reading.peak).is_infinite();
    let has_wide_mask = || {
        let is_mask = |row: &Row| {
            row.op.is_some_and(|op| op.kind != "fill_constant") && row.reading.least == row.reading.peak
        };
        report.rows(model).any(|row| row.half.is_none() && overflows(&row) && is_mask(&row))
    };
    let is_traced = model.nodes.iter().any(|node| node.op.is_from(Dialect::Torch));
    let is_in_fp32 = like != Like::Halfpass && !model.came_in_half;
    let is_fp32_export = is_in_fp32 && !is_traced;
    let caveats = [
        (
            is_in_fp32 && is_traced && finding.is_some_and(|it| it.is_of_finfo),
            "the model was traced in fp32, where `torch.finfo(x.dtype)` has fp32's limits. If `x` is half under autocast, \
             PyTorch has a milder constant",
        ),
        (
            is_fp32_export && finding.is_some_and(|it| it.is_of_finfo),
            "an export in fp32 turns `torch.finfo(x.dtype)` into fp32's limits. If your code takes the constant from there, \
             PyTorch has a milder one: export the model after `.half()` and audit that",
        ),
        (
            is_fp32_export
                && finding
                    .is_some_and(|it| matches!(it.cause, Cause::ForwardOverflow | Cause::PrecisionLost)),
            "an export in fp32 drops the model's own `.float()` calls; if it has one there, export it after `.half()` and audit that",
        ),
        (
            like == Like::Autocast && finding.is_none() && has_wide_mask(),
            "a mask that half precision cannot hold is taken to stay in fp32. If your code casts it to an activation's dtype, \
             it is infinite in PyTorch, as the imitation `half` has it",
        ),
        (
            like != Like::Halfpass && model.nodes.iter().any(|node| !node.op.blocks.is_empty()),
            "a branch or loop with no matmul or convolution keeps its dtypes, so what half precision does inside it was not measured",
        ),
    ];
    caveats.into_iter().filter(|(applies, _)| *applies).map(|(_, words)| words.to_owned()).collect()
}
