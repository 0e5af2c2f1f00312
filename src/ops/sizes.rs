//! Ops that tell a tensor's sizes, or count up to one. Their results are known once a plan is made.

use super::emitting::scalar;
use super::rules::signed;
use super::{Call, Holds, Makes, OpDef, OpResult, Slot};
use crate::ir::{DType, Tensor, TensorType};
use crate::kernel::{Expr, Ty};

pub(super) fn defs() -> Vec<OpDef> {
    vec![shape(), size(), range(), linspace()]
}

fn measure(name: &str, summary: &str) -> OpDef {
    OpDef::new(name, summary).input(Slot::new("Input").holds(Holds::Nothing)).output("Out")
}

fn shape() -> OpDef {
    measure("shape", "The size of each axis, as int32.")
        .shape_rule(|cx| {
            let rank = cx.optional("Input").map_or(-1, |input| input.shape.len() as i64);
            cx.set("Out", TensorType::new(DType::Int32, [rank]));
            Ok(())
        })
        .lowering(|cx| {
            let sizes = signed(&cx.input("Input")?.shape);
            if sizes.is_empty() {
                return cx.fill("Out", 0);
            }
            let tensor = Tensor::from_i64(&[sizes.len()], &sizes).map_err(|error| error.to_string())?;
            let view = cx.emit.constant(&tensor.cast(DType::Int32));
            cx.set("Out", view);
            Ok(())
        })
}

fn size() -> OpDef {
    measure("size", "The number of elements, as a 0-D int64.")
        .shape_rule(|cx| {
            cx.set("Out", TensorType::new(DType::Int64, Vec::new()));
            Ok(())
        })
        .lowering(|cx| cx.input("Input").and_then(|input| cx.fill("Out", input.len() as i64)))
}

/// The slots of a `range`, each with the attribute that a plan puts its value in.
const BOUNDS: [(&str, &str); 3] = [("Start", "start"), ("End", "end"), ("Step", "step")];

fn bounds(cx: &Call) -> Option<[f64; 3]> {
    let [start, end, step] = BOUNDS.map(|(_, attr)| cx.op.attrs.get(attr)?.as_floats()?.first().copied());
    Some([start?, end?, step?])
}

fn count([start, end, step]: [f64; 3], dtype: DType) -> OpResult<i64> {
    let wide = if dtype.is_float() { dtype.widened() } else { DType::Fp64 };
    let steps = wide.round(wide.round(end - start) / step);
    if !(0.0..f64::INFINITY).contains(&steps) {
        return Err(format!("steps of {step} do not lead from {start} to {end}; change `Step`"));
    }
    Ok(steps.ceil() as i64)
}

fn linspace() -> OpDef {
    OpDef::new("linspace", "`Num` evenly spaced numbers from `Start` to `Stop`, both included.")
        .makes(|_| Some(Makes::Count))
        .input(Slot::new("Start").holds(Holds::Other))
        .input(Slot::new("Stop").holds(Holds::Other))
        .input(Slot::new("Num").sets("num"))
        .output("Out")
        .attr("dtype", DType::Fp32)
        .tolerates("num")
        .shape_rule(|cx| {
            ["Start", "Stop", "Num"].iter().try_for_each(|slot| cx.one_number(slot))?;
            let count = cx.op.attrs.get("num").and_then(|count| count.as_ints()?.first().copied());
            if let Some(count @ ..0) = count {
                return Err(format!("`Num` cannot be {count}; give 0 or more"));
            }
            let out = TensorType::new(cx.dtype("dtype")?, [count.unwrap_or(-1)]);
            cx.set("Out", out);
            Ok(())
        })
        .lowering(|cx| {
            let (dtype, shape) = cx.output_type("Out")?;
            let end = |slot| cx.input(slot).map(|end| scalar(&end).round(dtype.widened()).to(Ty::F64));
            let (start, stop, last) = (end("Start")?, end("Stop")?, shape[0].max(2) as i64 - 1);
            let (step, place) = ((&stop - &start) / last, Expr::coordinate(0, 1));
            // Each half counts from its own end, so that both ends are exact.
            let from_stop = stop - &step * (Expr::from(last) - &place);
            cx.fill("Out", (&place * 2).lt(last).select(start + step * &place, from_stop))
        })
}

fn range() -> OpDef {
    let def = OpDef::new("range", "The numbers from `Start` up to `End`, every `Step`.")
        .makes(|_| Some(Makes::Count));
    BOUNDS
        .into_iter()
        .fold(def, |def, (slot, attr)| def.input(Slot::new(slot).sets(attr)).tolerates(attr))
        .output("Out")
        .shape_rule(|cx| {
            BOUNDS.iter().try_for_each(|(slot, _)| cx.one_number(slot))?;
            let dtype = cx.input("Start")?.dtype;
            let len = bounds(cx).map_or(Ok(-1), |bounds| count(bounds, dtype))?;
            cx.set("Out", TensorType::new(dtype, [len]));
            Ok(())
        })
        .lowering(|cx| {
            let [start, _, step] = bounds(cx).ok_or("its bounds are unknown")?;
            cx.fill("Out", Expr::coordinate(0, 1).to(Ty::F64) * step + start)
        })
}
