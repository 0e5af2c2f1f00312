//! Fixes in PyTorch's terms, for an audit that imitates it.

use super::cause::Cause;
use super::diagnose::Origin;
use crate::ir::DType;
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
        (_, Origin::Constant { constant, .. }) if constant.abs() > 1.0 => format!(
            "Use a constant that leaves room, such as `torch.finfo(x.dtype).min / 2` for a mask, or compute this {in_fp32}"
        ),
        (_, Origin::Constant { .. }) => {
            format!(
                "Use an epsilon that {dtype} holds, such as `torch.finfo(x.dtype).tiny`, or compute this {in_fp32}{or_bf16}"
            )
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

/// An fp32 export has no trace of a cast that changes nothing in it.
pub(super) const UPCASTS: &str = "an export in fp32 drops the model's own `.float()` calls; if it has one there, \
    export it after `.half()` and audit that";
