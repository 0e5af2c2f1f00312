//! The op that measures what quantising does to each product of a matmul, and the host's view of what it gives.

use std::sync::Once;

use crate::ir::{DType, Factor, NarrowFormat, Op, Product, TensorType};
use crate::kernel::{Emitter, Expr, Kernel, Matmul, QuantisedOperand, QuantisedProduct, Reduce, Ty, View};
use crate::ops::{self, Holds, Lower, OpDef, OpResult, Slot};
use crate::train::Stage;

const KIND: &str = "audit_survey";

/// For each axis of an operand: its largest line, that line's largest magnitude, and the same of a usual line.
const SPREAD: usize = 3;
/// What it is, its format, the counts of [`Loss`], and a spread along each axis.
const OPERAND: usize = 2 + 4 + 2 * SPREAD;
/// Whether there is such a product, the squares of its error and of its result, and its operands.
const PRODUCT: usize = 3 + 2 * OPERAND;

const FACTORS: [Factor; 3] = [Factor::Input, Factor::Weight, Factor::Gradient];
const FORMATS: [NarrowFormat; 3] = [NarrowFormat::E4M3, NarrowFormat::E5M2, NarrowFormat::E2M1];

/// One quantised product, over the batches so far.
#[derive(Debug, Clone)]
pub(crate) struct Surveyed {
    /// The layer's forward op in the model.
    pub op: usize,
    pub product: Product,
    /// The sums of squares of what quantising changes in the result, and of the result without it.
    squares: [f64; 2],
    pub operands: [Loss; 2],
}

/// What one operand loses.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Loss {
    pub factor: Factor,
    pub format: NarrowFormat,
    /// The elements that are not zero, and of those: the ones beyond the format's range, that become zero, and that
    /// keep fewer digits than the format has.
    counts: [f64; 4],
    /// Among the lines across the summed axis, and among those along it.
    pub spreads: [Spread; 2],
}

/// How far one row or column stands out.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Spread {
    pub line: usize,
    pub largest: f64,
    /// The geometric mean of all lines' largest magnitudes.
    pub usual: f64,
}

impl Spread {
    pub fn ratio(&self) -> f64 {
        if self.usual > 0.0 { self.largest / self.usual } else { 1.0 }
    }
}

impl Loss {
    fn share(&self, count: usize) -> f64 {
        self.counts[count] / self.counts[0].max(1.0)
    }

    pub fn clipped(&self) -> f64 {
        self.share(1)
    }

    pub fn flushed(&self) -> f64 {
        self.share(2)
    }

    pub fn subnormal(&self) -> f64 {
        self.share(3)
    }
}

impl Surveyed {
    /// The products of the op whose survey gave `bytes`. `op` is their layer.
    pub fn read(op: usize, bytes: &[u8]) -> Vec<Self> {
        let numbers = Vec::from_iter(bytes.as_chunks().0.iter().map(|&it| f64::from(f32::from_le_bytes(it))));
        let spread = |it: &[f64]| Spread { line: it[0] as usize, largest: it[1], usual: it[2] };
        let loss = |it: &[f64]| Loss {
            factor: FACTORS[it[0] as usize],
            format: FORMATS[it[1] as usize],
            counts: [it[2], it[3], it[4], it[5]],
            spreads: [spread(&it[6..]), spread(&it[6 + SPREAD..])],
        };
        let product = |(product, it): (Product, &[f64])| {
            let operands = || [loss(&it[3..]), loss(&it[3 + OPERAND..])];
            (it[0] > 0.0).then(|| Self { op, product, squares: [it[1], it[2]], operands: operands() })
        };
        Product::ALL.into_iter().zip(numbers.chunks(PRODUCT)).filter_map(product).collect()
    }

    pub fn merge(&mut self, other: &Self) {
        self.squares = [0, 1].map(|index| self.squares[index] + other.squares[index]);
        for (own, other) in self.operands.iter_mut().zip(&other.operands) {
            own.counts = [0, 1, 2, 3].map(|index| own.counts[index] + other.counts[index]);
            let wider = |axis: usize| {
                [own.spreads[axis], other.spreads[axis]]
                    .into_iter()
                    .max_by(|a, b| a.ratio().total_cmp(&b.ratio()))
            };
            own.spreads = [0, 1].map(|axis| wider(axis).unwrap_or(own.spreads[axis]));
        }
    }

    /// The relative L2 error that quantising alone gives this product.
    pub fn error(&self) -> f64 {
        super::distance::ratio(self.squares[0], self.squares[1]).sqrt()
    }
}

/// Surveys the op that was pushed last, which has a recipe, and returns the name to fetch.
pub(super) fn survey(stage: &mut Stage, op: &Op) -> String {
    static REGISTERED: Once = Once::new();
    // If the name is taken, planning says that the op does not fit its definition.
    REGISTERED.call_once(|| drop(ops::register(definition())));
    let (mut survey, totals) = (Op::new(KIND), stage.fresh("survey"));
    survey.inputs.set("X", op.outputs.names());
    survey.inputs.set("When", stage.conditions());
    stage.push(&survey.output("Out", &totals));
    totals
}

fn definition() -> OpDef {
    OpDef::new(KIND, "What the products that gave its inputs have lost to their recipe.")
        .input(Slot::new("X").holds(Holds::Other).list())
        .input(Slot::new("When").holds(Holds::Other).list().optional())
        .output("Out")
        .shape_rule(|cx| {
            cx.set("Out", TensorType::new(DType::Fp32, [(Product::ALL.len() * PRODUCT) as i64]));
            Ok(())
        })
        .lowering(lower)
}

fn lower(cx: &mut Lower) -> OpResult {
    let (out, products) = (cx.output("Out")?, std::mem::take(&mut cx.emit.quantised));
    let conditions =
        Vec::from_iter(cx.inputs("When").iter().map(|view| Expr::load(&cx.emit.reshape(view, &[]))));
    let is_taken = conditions.iter().fold(Expr::from(1.0), |taken, holds| holds.select(taken, 0.0));
    for product in Product::ALL {
        let cells = out.sliced(0, product as usize * PRODUCT, PRODUCT, 1);
        let Some(QuantisedProduct { wide, operands, .. }) = products.iter().rfind(|it| it.product == product)
        else {
            cx.emit.map(&cells, 0.0);
            continue;
        };
        let mut numbers = vec![is_taken.clone()];
        numbers.extend(squares(cx.emit, wide));
        numbers.extend(operands.iter().flat_map(|operand| losses(cx.emit, operand)));
        let cells = Vec::from_iter((0..PRODUCT).map(|index| cells.sliced(0, index, 1, 1).permuted(&[])));
        cx.emit.run(&[], &[], &Vec::from_iter(cells.iter().zip(numbers)));
    }
    Ok(())
}

/// Folds all of a loop over `shape`, once for each value.
fn totals<const N: usize>(emit: &mut Emitter, shape: &[usize], values: [Expr; N]) -> [Expr; N] {
    let cells = [(); N].map(|()| emit.alloc(DType::Fp32, &[]));
    emit.run(shape, &Vec::from_iter(0..shape.len()), &Vec::from_iter(cells.iter().zip(values)));
    cells.map(|cell| Expr::load(&cell))
}

fn squares(emit: &mut Emitter, Matmul { a, b, out, .. }: &Matmul) -> [Expr; 2] {
    let exact = emit.alloc(DType::Fp32, &out.shape);
    emit.kernels.push(Kernel::Matmul(Matmul {
        a: a.clone(),
        b: b.clone(),
        out: exact.clone(),
        epilogue: None,
    }));
    let (exact, error) = (Expr::load(&exact), Expr::load(out) - &exact);
    totals(emit, &out.shape, [(&error * &error).sum(), (&exact * &exact).sum()])
}

fn losses(emit: &mut Emitter, operand: &QuantisedOperand) -> Vec<Expr> {
    let QuantisedOperand { factor, format, blocks, in_block, scaled, rounded } = operand;
    // A scale that takes the largest element to the very top may overshoot by a rounding.
    let (top, least) = (f64::from(format.largest()) * 1.0001, 2f64.powi(format.min_exponent()));
    let (is_some, kept) = (Expr::load(blocks).differs(0.0), rounded.abs());
    let tests = [
        is_some.clone(),
        scaled.abs().gt(top),
        is_some.and(kept.equals(0.0)),
        kept.gt(0.0).and(kept.lt(least)),
    ];
    let mut shape = blocks.shape.clone();
    in_block.iter().for_each(|&axis| shape[axis] = 1);
    let counts = [(); 4].map(|()| emit.alloc_like(DType::Fp32, &shape, blocks));
    emit.run(
        &blocks.shape,
        in_block,
        &Vec::from_iter(counts.iter().zip(tests.map(|test| test.to(Ty::F32).sum()))),
    );

    let index = |position: Option<usize>| Expr::from(position.unwrap_or(0) as f64);
    let mut numbers = vec![
        index(FACTORS.iter().position(|it| it == factor)),
        index(FORMATS.iter().position(|it| it == format)),
    ];
    numbers.extend(totals(emit, &shape, counts.map(|counts| Expr::load(&counts).sum())));
    numbers.extend([[1, 2], [3, 4]].into_iter().flat_map(|kept| spread(emit, blocks, kept)));
    numbers
}

/// `kept` are the two axes of `blocks` that count the lines.
fn spread(emit: &mut Emitter, blocks: &View, kept: [usize; 2]) -> [Expr; SPREAD] {
    let (axes, size) =
        (0..blocks.rank(), |axis: usize| if kept.contains(&axis) { blocks.shape[axis] } else { 1 });
    let peaks = emit.alloc(DType::Fp32, &Vec::from_iter(axes.clone().map(size)));
    let folded = Vec::from_iter(axes.filter(|axis| !kept.contains(axis)));
    emit.run(&blocks.shape, &folded, &[(&peaks, Expr::load(blocks).abs().reduce(Reduce::Max))]);
    let (peak, position) = (Expr::load(&peaks), Expr::position(&peaks.shape).to(Ty::F32));
    let (largest, is_some) = (peak.reduce(Reduce::Max), peak.gt(0.0));
    let usual = (is_some.select(peak.log(), 0.0).sum() / is_some.to(Ty::F32).sum().max(1.0)).exp();
    totals(
        emit,
        &peaks.shape,
        [peak.equals(&largest).select(position, 0.0).reduce(Reduce::Max), largest, usual],
    )
}
