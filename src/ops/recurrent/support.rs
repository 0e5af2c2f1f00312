//! The ops that Paddle puts around its recurrent layers.

use crate::ir::{Attr, DType, TensorType};
use crate::kernel::Expr;
use crate::ops::index::index_slot;
use crate::ops::rules::product;
use crate::ops::{Call, Holds, Makes, OpDef, Slot};

/// Where a plan puts the number in `MaxLenTensor`.
const COMPUTED_LENGTH: &str = "computed_maxlen";

pub(super) fn sequence_mask() -> OpDef {
    fn length(cx: &Call) -> i64 {
        let computed = cx.op.attrs.get(COMPUTED_LENGTH).and_then(Attr::as_ints);
        computed.and_then(|numbers| numbers.first().copied()).unwrap_or_else(|| cx.int("maxlen"))
    }
    OpDef::new(
        "sequence_mask",
        "Adds a last axis of size `maxlen`, whose first `x` cells are 1 and the rest 0.",
    )
    .input(index_slot("X"))
    .exact("X")
    .input(Slot::new("MaxLenTensor").sets(COMPUTED_LENGTH).optional())
    .output("Y")
    .attr("maxlen", -1)
    .attr("out_dtype", DType::Int64)
    .tolerates(COMPUTED_LENGTH)
    .makes(|_| Some(Makes::Mask))
    .shape_rule(|cx| {
        let shape = [&cx.input("X")?.shape[..], &[length(cx).max(-1)]].concat();
        let out = TensorType::new(cx.dtype("out_dtype")?, shape);
        cx.set("Y", out);
        Ok(())
    })
    .lowering(|cx| {
        let x = cx.input("X")?;
        let lengths = cx.emit.reshape(&x, &[&x.shape[..], &[1]].concat());
        cx.fill("Y", Expr::coordinate(x.rank(), x.rank() + 1).lt(&lengths))
    })
}

pub(super) fn coalesce_tensor() -> OpDef {
    let summary = "Copies tensors one after another into `FusedOutput`, as startup does with a recurrent layer's weights.";
    OpDef::new("coalesce_tensor", summary)
        .input(Slot::new("Input").holds(Holds::Other).list())
        .output(Slot::new("Output").holds(Holds::Other).list())
        .output(Slot::new("FusedOutput").holds(Holds::Other))
        .attr("dtype", DType::Fp32)
        .attr("copy_data", false)
        .attr("set_constant", false)
        .attr("constant", 0.0f32)
        .attr("persist_output", false)
        .attr("use_align", true)
        .attr("align_size", -1)
        .attr("user_defined_size_of_dtype", -1)
        .attr("concated_shapes", Vec::<i64>::new())
        .attr("concated_ranks", Vec::<i64>::new())
        .shape_rule(|cx| {
            let parts = cx.inputs("Input");
            if parts.len() != cx.op.outputs.get("Output").len() {
                return Err("`Output` needs one variable for each in `Input`".to_owned());
            }
            let sizes: Vec<i64> = parts.iter().map(|ty| product(&ty.shape)).collect::<Result<_, _>>()?;
            let is_known = !cx.flag("use_align") && !sizes.contains(&-1);
            let total = sizes.into_iter().try_fold(0i64, i64::checked_add).filter(|_| is_known);
            let fused = TensorType::new(cx.input("Input")?.dtype, [total.unwrap_or(-1)]);
            cx.set("FusedOutput", fused);
            cx.set_all("Output", parts.into_iter().cloned());
            Ok(())
        })
        .lowering(|cx| {
            // Its other uses, such as one collective for many gradients, need the results to share memory.
            if !cx.flag("copy_data") {
                return Err(
                    "it shares memory between variables; set `copy_data`, or fuse no tensors".to_owned()
                );
            }
            let (parts, fused, mut start) = (cx.inputs("Input"), cx.output("FusedOutput")?, 0);
            for part in &parts {
                let place = cx.emit.reshape(&fused.sliced(0, start, part.len(), 1), &part.shape);
                cx.emit.map(&place, part);
                start += part.len();
            }
            cx.set_all("Output", parts);
            Ok(())
        })
}
