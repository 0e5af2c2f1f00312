//! The op that sums a tensor up where it lies, and the host's view of what it gives.

use std::sync::Once;

use crate::ir::{DType, Op, Tensor, TensorType};
use crate::kernel::scalar::derive_key;
use crate::kernel::{Expr, Reduce, Ty, View, offset_of};
use crate::ops::{self, Holds, Lower, OpDef, OpResult, Slot};
use crate::train::engine::PlanId;
use crate::train::{Session, Stage};

const KIND: &str = "audit_probe";

/// `Totals` holds the largest finite magnitude, the smallest above zero, the count of non-finite elements and of all.
const TOTALS: usize = 4;

/// What a probe found. The sample is taken at the same positions whatever the tensor's dtype and layout.
pub(super) struct Probed {
    pub peak: f64,
    pub least: f64,
    pub non_finite: f64,
    pub elements: f64,
    pub sample: Vec<f32>,
}

/// Probes what a variable holds now, and returns the two names to fetch.
///
/// It finds only zeros in a branch that is not taken, since that computes anything.
pub(super) fn probe(stage: &mut Stage, tensor: &str, sample_size: usize) -> [String; 2] {
    static REGISTERED: Once = Once::new();
    // If the name is taken, planning says that the op does not fit its definition.
    REGISTERED.call_once(|| drop(ops::register(definition())));
    let [totals, sample] = ["totals", "sample"].map(|stem| stage.fresh(stem));
    let mut op = Op::new(KIND).input("X", tensor).output("Totals", &totals).output("Sample", &sample);
    op.inputs.set("When", stage.conditions());
    stage.push(&op.attr("size", sample_size as i64));
    [totals, sample]
}

impl Probed {
    /// The probe whose two variables are fetched from `first` on.
    pub fn fetched(session: &Session, plan: PlanId, first: usize) -> Self {
        let (totals, sample) = (session.fetched(plan, first).1, session.fetched(plan, first + 1).1);
        let floats =
            |bytes: &[u8]| Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        // A body that the plan leaves out has no totals.
        let totals = floats(totals);
        let [peak, least, non_finite, elements] =
            std::array::from_fn(|index| totals.get(index).copied().map_or(0.0, f64::from));
        Self { peak: peak.max(0.0), least, non_finite, elements, sample: floats(sample) }
    }
}

fn definition() -> OpDef {
    OpDef::new(KIND, "The range of a tensor, its count of non-finite elements, and a sample of it.")
        .input(Slot::new("X").holds(Holds::Other))
        .input(Slot::new("When").holds(Holds::Other).list().optional())
        .output("Totals")
        .output("Sample")
        .attr("size", 0i64)
        .shape_rule(|cx| {
            let size = cx.input("X")?.elements_given(1).min(cx.int("size") as u64);
            cx.set("Totals", TensorType::new(DType::Fp32, [TOTALS as i64]));
            cx.set("Sample", TensorType::new(DType::Fp32, [size as i64]));
            Ok(())
        })
        .lowering(lower)
}

fn lower(cx: &mut Lower) -> OpResult {
    let (x, totals, sample) = (cx.input("X")?, cx.output("Totals")?, cx.output("Sample")?);
    let total = |offset| View { offset, ..View::dense(totals.buffer, DType::Fp32, &[]) };
    let conditions = Vec::from_iter(cx.inputs("When").iter().map(|view| cx.emit.reshape(view, &[])));
    let seen =
        |value: Expr| conditions.iter().fold(value, |value, holds| Expr::load(holds).select(value, 0.0));
    let magnitude = seen(Expr::load(&x).to(Ty::F32)).abs();
    let is_finite = magnitude.lt(f64::INFINITY);
    let stores = [
        (&total(0), is_finite.select(&magnitude, 0.0).reduce(Reduce::Max)),
        (&total(1), magnitude.gt(0.0).select(&magnitude, f64::INFINITY).reduce(Reduce::Min)),
        (&total(2), is_finite.not().to(Ty::F32).sum()),
    ];
    cx.emit.run(&x.shape, &Vec::from_iter(0..x.rank()), &stores);
    cx.emit.map(&total(3), seen((x.len() as f64).into()));

    if sample.len() == x.len() {
        cx.emit.map(&View::dense(sample.buffer, DType::Fp32, &x.shape), seen(Expr::load(&x).to(Ty::F32)));
        return Ok(());
    }
    let offset = |position: usize| offset_of(&x.shape, &x.strides, position);
    let offsets: Vec<i64> =
        positions(x.len(), sample.len()).map(|position| offset(position) as i64).collect();
    let offsets = Tensor::from_i64(&sample.shape, &offsets).map_err(|error| error.to_string())?;
    let offsets = cx.emit.constant(&offsets);
    let stored = View { offset: x.offset, ..View::dense(x.buffer, x.dtype, &[offset(x.len() - 1) + 1]) };
    cx.emit.map(&sample, seen(Expr::lookup(&stored, 0, &offsets).to(Ty::F32)));
    Ok(())
}

/// One random position in each of `count` equal stretches, so that no row length can line up with the sample.
fn positions(len: usize, count: usize) -> impl Iterator<Item = usize> {
    let stretch = len / count;
    (0..count).map(move |index| {
        let start = index * stretch + index * (len % count) / count;
        start + (derive_key(len as u64, index as u64) % stretch as u64) as usize
    })
}
