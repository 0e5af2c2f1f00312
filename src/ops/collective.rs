//! Ops of data-parallel programs. Every `ring_id` stands for all ranks.

use super::{Form, Holds, Lower, OpDef, OpResult, Precision, Slot};
use crate::ir::DType;
use crate::kernel::{Collective, Emitter, Exchange, Expr, Kernel, View};

pub(super) fn defs() -> Vec<OpDef> {
    vec![
        all_reduce("c_allreduce_sum", "The sum over all ranks.", Exchange::Sum),
        all_reduce("c_allreduce_max", "The maximum over all ranks.", Exchange::Max),
        all_reduce("c_allreduce_min", "The minimum over all ranks.", Exchange::Min),
        broadcast(),
        on_tensor("c_sync_calc_stream", NO_WAIT).lowering(|cx| cx.input("X").map(|x| cx.set("Out", x))),
        wait("c_sync_comm_stream"),
        wait("c_wait_comm"),
        wait("c_wait_compute"),
        set_up("c_gen_nccl_id")
            .output(Slot::new("Out").holds(Holds::Nothing))
            .tolerates("rank")
            .tolerates("ring_id")
            .tolerates("endpoint")
            .tolerates("other_endpoints"),
        set_up("c_comm_init")
            .input(Slot::new("X").holds(Holds::Nothing))
            .attr("nranks", 1)
            .attr("rank", 0)
            .attr("device_id", -1)
            .attr("ring_id", 0)
            .attr("endpoints", ""),
    ]
}

const NO_WAIT: &str = "Passes `X` on; a plan finds for itself where to wait.";

fn on_tensor(name: &str, summary: &str) -> OpDef {
    OpDef::new(name, summary)
        .linear_form(Form::Collective)
        .input("X")
        .output("Out")
        .precision(Precision::Fp32)
}

fn all_reduce(name: &str, summary: &str, exchange: Exchange) -> OpDef {
    on_tensor(name, summary)
        .attr("ring_id", 0)
        .attr("use_calc_stream", false)
        .attr("use_model_parallel", false)
        .only("use_model_parallel", false)
        .shape_rule(|cx| {
            let x = cx.input("X")?;
            if x.dtype == DType::Bool {
                return Err(format!("{} must be numbers; cast it to int32", cx.describe("X")));
            }
            cx.set("Out", x.clone());
            Ok(())
        })
        .lowering(move |cx| lower(cx, exchange))
}

fn broadcast() -> OpDef {
    on_tensor("c_broadcast", "The tensor of rank `root`.")
        .attr("ring_id", 0)
        .attr("root", 0)
        .attr("use_calc_stream", false)
        .lowering(|cx| {
            let root = usize::try_from(cx.int("root")).map_err(|_| "`root` must be a rank, from 0 up")?;
            lower(cx, Exchange::Broadcast(root))
        })
}

fn lower(cx: &mut Lower, exchange: Exchange) -> OpResult {
    let (x, out) = (cx.input("X")?, cx.output("Out")?);
    if out.len() == 0 {
        return Ok(());
    }
    if x.dtype.is_float() && matches!(exchange, Exchange::Max | Exchange::Min) {
        extreme(cx.emit, exchange, &x, &out);
    } else {
        let input = cx.emit.dense(&x);
        cx.emit.kernels.push(Kernel::Collective(Collective { exchange, input, out }));
    }
    Ok(())
}

/// A NaN on any rank wins, so that it is noticed. NCCL would drop it, so the ranks also exchange where they have one.
fn extreme(emit: &mut Emitter, exchange: Exchange, x: &View, out: &View) {
    let is_nan = emit.alloc(DType::Uint8, &x.shape);
    emit.map(&is_nan, Expr::load(x).differs(x));
    let [number, any_nan] = [(exchange, emit.dense(x)), (Exchange::Max, is_nan)].map(|(exchange, input)| {
        let out = emit.alloc(input.dtype, &input.shape);
        emit.kernels.push(Kernel::Collective(Collective { exchange, input, out: out.clone() }));
        out
    });
    emit.map(out, Expr::load(&any_nan).gt(0).select(f64::NAN, &number));
}

fn wait(name: &str) -> OpDef {
    let tensors = |slot| Slot::new(slot).holds(Holds::Wide).list();
    OpDef::new(name, NO_WAIT)
        .linear_form(Form::Collective)
        .input(tensors("X"))
        .output(tensors("Out"))
        .attr("ring_id", 0)
        .precision(Precision::Fp32)
        .shape_rule(|cx| {
            cx.set_all("Out", cx.inputs("X").into_iter().cloned());
            Ok(())
        })
        .lowering(|cx| {
            cx.set_all("Out", cx.inputs("X"));
            Ok(())
        })
}

fn set_up(name: &str) -> OpDef {
    OpDef::new(name, "Does nothing; the launcher has connected the ranks.")
        .shape_rule(|_| Ok(()))
        .lowering(|_| Ok(()))
}
