//! The sums from which Paddle's `ModelAverage` takes the mean of a parameter over recent steps.

use super::emitting::{only_element, scalar};
use super::{Holds, Infer, Lower, OpDef, OpResult, Precision, Slot};
use crate::kernel::{Expr, Ty, View};

/// Each has an input slot `in_NAME` and an output slot `out_NAME`.
const SUMS: [&str; 3] = ["sum_1", "sum_2", "sum_3"];
const COUNTS: [&str; 3] = ["num_accumulates", "old_num_accumulates", "num_updates"];
/// After this many steps `sum_1` is emptied into `sum_2`, before its new terms would be rounded away.
const SPILL_EVERY: i64 = 16384;

pub(super) fn defs() -> Vec<OpDef> {
    let summary = "Adds `param` to `sum_1`. When a window of steps is full, its total moves to `sum_3`.";
    let mut def = OpDef::new("average_accumulates", summary).input("param");
    for (names, holds) in [(SUMS, Holds::Data), (COUNTS, Holds::Other)] {
        for name in names {
            let slot = |side: &str| Slot::new(&format!("{side}_{name}")).holds(holds);
            def = def.input(slot("in")).output(slot("out"));
        }
    }
    let def = def
        .attr("average_window", 0.0f32)
        .attr("max_average_window", i64::MAX)
        .attr("min_average_window", 10000i64);
    vec![def.precision(Precision::Fp32).shape_rule(infer).lowering(accumulate)]
}

fn infer(cx: &mut Infer) -> OpResult {
    let param = cx.floating("param")?;
    for name in SUMS.into_iter().chain(COUNTS) {
        let slot = format!("in_{name}");
        match SUMS.contains(&name) {
            true => cx.expect(&slot, param)?,
            false => cx.indices(&slot).and(cx.one_number(&slot))?,
        }
        cx.input(&slot).map(|ty| cx.set(&format!("out_{name}"), ty.clone()))?;
    }
    Ok(())
}

fn accumulate(cx: &mut Lower) -> OpResult {
    let param = cx.input("param")?;
    let input = |name: &str| cx.input(&format!("in_{name}"));
    let [recent, spilled, previous] = SUMS.map(|name| input(name).map(|view| Expr::load(&view)));
    let [count, previous_count, updates] = COUNTS.map(|name| input(name).map(|view| scalar(&view)));
    let (recent, spilled, count, updates) =
        (recent? + Expr::load(&param), spilled?, count? + 1, updates? + 1);

    let window =
        (updates.to(Ty::F32) * cx.float("average_window")).to(Ty::Int).min(cx.int("max_average_window"));
    let is_full = count.ge(window.max(cx.int("min_average_window")));
    let spills = (&updates / SPILL_EVERY * SPILL_EVERY).equals(&updates);
    let total = &recent + &spilled;
    let sums = [
        is_full.or(&spills).select(0.0, recent),
        is_full.select(0.0, spills.select(&total, spilled)),
        is_full.select(&total, previous?),
    ];
    let counts = [is_full.select(0, &count), is_full.select(&count, previous_count?), updates];

    let mut outputs = |names: [&str; 3]| -> OpResult<Vec<View>> {
        names.iter().map(|name| cx.output(&format!("out_{name}"))).collect()
    };
    let (sum_views, count_views) = (outputs(SUMS)?, outputs(COUNTS)?);
    cx.emit.run(&param.shape, &[], &Vec::from_iter(sum_views.iter().zip(sums)));
    let count_views: Vec<View> = count_views.iter().map(only_element).collect();
    cx.emit.run(&[], &[], &Vec::from_iter(count_views.iter().zip(counts)));
    Ok(())
}
