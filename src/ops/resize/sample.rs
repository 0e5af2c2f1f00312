//! Sampling images at coordinates that are data.
//!
//! Each point reads a small block of cells, its taps. Their places and weights are worked out once, for all channels.

use super::CUBIC;
use crate::ir::{DType, TensorType};
use crate::kernel::{Emitter, Expr, Ty, View};
use crate::ops::index::sum_rows;
use crate::ops::rules::merged;
use crate::ops::window::{Layout, Sizes, scratch, unsqueezed};
use crate::ops::{Call, Gradient, Infer, Linear, Lower, OpDef, OpResult, Precision};

pub(super) fn defs() -> [OpDef; 2] {
    [
        sampler(
            "grid_sampler",
            "Samples images or volumes at `Grid`, whose last axis starts with the width and spans -1 to 1. \
             `mode` is `bilinear` or `nearest`, and `padding_mode` `zeros`, `border` or `reflection`.",
        ),
        sampler(
            "grid_sample",
            "The same, with ties going to the even cell, and also `bicubic`. Unless `normalized`, `Grid` counts cells. \
             With `round_first`, `nearest` rounds before it reflects.",
        )
        .not_in_paddle2()
        .attr("normalized", true)
        .attr("round_first", false).tolerates("flat_at_border"),
    ]
}

fn sampler(name: &str, summary: &str) -> OpDef {
    OpDef::new(name, summary)
        .input("X")
        .input("Grid")
        .output("Output")
        .attr("mode", "bilinear")
        .attr("padding_mode", "zeros")
        .attr("align_corners", true)
        .precision(Precision::Fp32)
        .exact("Grid")
        .linear(|_| Linear::InEach(&["X"]))
        .shape_rule(shape_rule)
        .lowering(forward)
        .gradient(Gradient::op(&["X", "Grid"], &["Output"], &["X", "Grid"]).lowering(backward))
}

fn shape_rule(cx: &mut Infer) -> OpResult {
    let modes = ["bilinear", "nearest", "bicubic"];
    cx.choice("mode", if cx.def.is_in_paddle2 { &modes[..2] } else { &modes })?;
    cx.choice("padding_mode", &["zeros", "border", "reflection"])?;
    let (x, grid) = (cx.input("X")?, cx.floating("Grid")?);
    let axes = x.shape.len().saturating_sub(2).clamp(if cx.def.is_in_paddle2 { 2 } else { 1 }, 3);
    let image = Layout::CHANNELS_FIRST.sizes(cx, "X", axes)?;
    if image.space.contains(&0) {
        return Err(format!("{} has no cell to sample; give it a height and a width", cx.describe("X")));
    }
    cx.expect(
        "Grid",
        &TensorType::new(x.dtype, [&[image.batch], &vec![-1; axes][..], &[axes as i64]].concat()),
    )?;
    let (batch, space) = (merged(image.batch, grid.shape[0]).unwrap_or(-1), grid.shape[1..=axes].to_vec());
    cx.set("Output", Layout::CHANNELS_FIRST.image(x.dtype, Sizes { batch, space, ..image }));
    Ok(())
}

/// What one axis gives to a tap.
struct Tap {
    cell: Expr,
    is_inside: Expr,
    weight: Expr,
    /// The derivative of the weight by the grid's coordinate.
    slope: Expr,
}

/// One axis of the sampled image.
struct Axis<'a> {
    cx: &'a Call<'a>,
    size: f64,
    is_in_volume: bool,
}

impl Axis<'_> {
    fn tap(&self, coordinate: Expr, tap: &Expr) -> Tap {
        let Self { cx, size, is_in_volume } = *self;
        let (position, stretch) = match cx.flag("align_corners") {
            _ if !cx.def.is_in_paddle2 && !cx.flag("normalized") => (coordinate, 1.0),
            true => ((coordinate + 1.0) * ((size - 1.0) / 2.0), (size - 1.0) / 2.0),
            false => ((coordinate + 1.0) * (size / 2.0) - 0.5, size / 2.0),
        };
        let tap = tap.to(position.ty());
        let within = |cell: &Expr| cell.ge(0.0).and(cell.le(size - 1.0));
        let (cell, weight, slope) = match cx.text("mode") {
            "nearest" if cx.def.is_in_paddle2 => {
                let position = self.padded(&position).0;
                let cell = rounded(&position, position.gt(0.0));
                // In a volume, Paddle 2 tests the bounds before it rounds.
                (
                    if is_in_volume { within(&position).select(cell, -1.0) } else { cell },
                    1.0.into(),
                    0.0.into(),
                )
            }
            "nearest" if cx.flag("round_first") => {
                (self.padded(&to_even(&position)).0, 1.0.into(), 0.0.into())
            }
            "nearest" => (to_even(&self.padded(&position).0), 1.0.into(), 0.0.into()),
            "bilinear" => {
                let (position, turn) = self.padded(&position);
                let (share, is_far) = (&position - position.floor(), tap.gt(0.0));
                let weight = is_far.select(&share, 1.0 - &share);
                (position.floor() + &tap, weight, (&tap * 2.0 - 1.0) * turn * stretch)
            }
            _ => {
                let offset = &tap - 1.0;
                let distance = (&position - position.floor() - &offset).abs();
                let horner =
                    |terms: &[f64]| terms.iter().fold(Expr::from(0.0), |sum, &term| sum * &distance + term);
                let is_near = offset.ge(0.0).and(offset.le(1.0));
                let weight = is_near.select(horner(&CUBIC[0]), horner(&CUBIC[1]));
                let [near, far] = CUBIC.map(|[a, b, c, _]| horner(&[3.0 * a, 2.0 * b, c]));
                let slope = is_near.select(near, far) * offset.le(0.0).select(1.0, -1.0) * stretch;
                (self.padded(&(position.floor() + offset)).0, weight, slope)
            }
        };
        Tap { is_inside: within(&cell), cell, weight, slope }
    }

    /// Where `padding_mode` moves a position, and the derivative of that.
    fn padded(&self, position: &Expr) -> (Expr, Expr) {
        let (last, corners) = (self.size - 1.0, self.cx.flag("align_corners"));
        let (position, turn) = match self.cx.text("padding_mode") {
            "zeros" => return (position.clone(), 1.0.into()),
            "reflection" if last > 0.0 => {
                let (edge, period) = if corners { (0.0, 2.0 * last) } else { (-0.5, 2.0 * self.size) };
                let distance = (position - edge).abs();
                let rest = &distance - (&distance / period).floor() * period;
                let is_forwards = position.lt(edge).equals(rest.gt(period - &rest));
                (rest.min(period - &rest) + edge, is_forwards.select(1.0, -1.0))
            }
            _ => (position.clone(), Expr::from(1.0)),
        };
        let clamped = position.max(0.0).min(last);
        let moves = match self.cx.switch("flat_at_border") {
            true => position.gt(0.0).and(position.lt(last)),
            false => clamped.equals(&position),
        };
        let turn = moves.select(turn, 0.0);
        (clamped, turn)
    }
}

/// The nearest whole number; a tie goes up where `tie_rises` holds.
fn rounded(value: &Expr, tie_rises: Expr) -> Expr {
    let (low, share) = (value.floor(), value - value.floor());
    share.gt(0.5).or(share.equals(0.5).and(tie_rises)).select(&low + 1.0, &low)
}

fn to_even(value: &Expr) -> Expr {
    let half = value.floor() * 0.5;
    rounded(value, half.differs(half.floor()))
}

/// The op's tensors in a loop over `[n, points, taps, channels]`.
struct Samples {
    shape: [usize; 4],
    /// The images, with their cells in place of the taps.
    images: View,
    /// Each tap's cell within its image, or -1.
    cells: View,
    weights: Expr,
    /// For each coordinate of the grid, the derivative of the weights.
    slopes: Vec<Expr>,
}

impl Samples {
    fn of(cx: &mut Lower) -> OpResult<Self> {
        let (x, grid) = (Layout::CHANNELS_FIRST.nhwc(&cx.input("X")?), cx.input("Grid")?);
        let (axes, n, channels) = (x.rank() - 2, x.shape[0], x.shape[x.rank() - 1]);
        let (space, points) = (&x.shape[1..=axes], grid.shape[1..=axes].iter().product());
        let width: i64 = match cx.text("mode") {
            "nearest" => 1,
            "bilinear" => 2,
            _ => 4,
        };
        let grid = cx.emit.reshape(&grid, &[n, points, axes, 1]);
        let mut rest = Expr::coordinate(2, 4);
        let mut taps = Vec::new();
        for (index, &size) in space.iter().rev().enumerate() {
            let axis = Axis { cx, size: size as f64, is_in_volume: axes == 3 };
            let next = &rest / width;
            taps.push(axis.tap(Expr::load(&grid.sliced(2, index, 1, 1)), &(rest - &next * width)));
            rest = next;
        }
        let (mut cell, mut is_inside) = (Expr::from(0), Expr::from(1));
        for (tap, &size) in taps.iter().rev().zip(space) {
            cell = cell * size as i64 + tap.is_inside.select(&tap.cell, 0.0).to(Ty::Int);
            is_inside = is_inside.and(&tap.is_inside);
        }
        let product = |derived: Option<usize>| {
            let factors = taps.iter().enumerate();
            let factors =
                factors.map(|(index, tap)| if derived == Some(index) { &tap.slope } else { &tap.weight });
            factors.fold(Expr::from(1.0), |product, factor| product * factor)
        };
        let shape = [n, points, width.pow(axes as u32) as usize, channels];
        let table = [n, points, shape[2], 1];
        let (cells, weights) =
            (scratch(cx.emit, DType::Int64, &table)?, cx.emit.alloc(x.dtype.widened(), &table));
        cx.emit.run(&table, &[], &[(&cells, is_inside.select(cell, -1)), (&weights, product(None))]);
        let images = cx.emit.reshape(&x, &[n, 1, space.iter().product(), channels]);
        let slopes = (0..axes).map(|index| product(Some(index))).collect();
        Ok(Self { shape, images, cells, weights: Expr::load(&weights), slopes })
    }

    fn values(&self) -> Expr {
        Expr::load(&self.cells).ge(0).select(Expr::lookup(&self.images, 2, &self.cells), 0.0)
    }

    /// The result or its gradient, given as `[n, space.., channels]`, in the loop.
    fn of_points(&self, emit: &mut Emitter, view: &View) -> View {
        unsqueezed(&emit.reshape(view, &[self.shape[0], self.shape[1], self.shape[3]]), 2)
    }
}

fn forward(cx: &mut Lower) -> OpResult {
    let (samples, out) = (Samples::of(cx)?, Layout::CHANNELS_FIRST.output(cx, "Output")?);
    let out = samples.of_points(cx.emit, &out);
    cx.emit.run(&samples.shape, &[2], &[(&out, (samples.values() * &samples.weights).sum())]);
    Ok(())
}

fn backward(cx: &mut Lower) -> OpResult {
    let (samples, grad) = (Samples::of(cx)?, Layout::CHANNELS_FIRST.nhwc(&cx.input("Output@GRAD")?));
    if grad.len() == 0 {
        return cx.fill("X@GRAD", 0.0).and(cx.fill("Grid@GRAD", 0.0));
    }
    let (grad, wide) = (samples.of_points(cx.emit, &grad), grad.dtype.widened());
    let ([n, points, taps, channels], table) = (samples.shape, &samples.cells.shape);
    if cx.wants("Grid@GRAD") {
        let pulls = cx.emit.alloc(wide, table);
        cx.emit.run(&samples.shape, &[3], &[(&pulls, (samples.values() * &grad).sum())]);
        let grid_grad = cx.output("Grid@GRAD")?;
        let grid_grad = cx.emit.reshape(&grid_grad, &[n, points, samples.slopes.len(), 1]);
        let columns = Vec::from_iter((0..samples.slopes.len()).map(|index| grid_grad.sliced(2, index, 1, 1)));
        let sums = samples.slopes.iter().map(|slope| (slope * &pulls).sum());
        cx.emit.run(table, &[2], &Vec::from_iter(columns.iter().zip(sums)));
    }
    if cx.wants("X@GRAD") {
        let (area, count) = (samples.images.shape[2], n * points * taps);
        let (rows, cell) = (cx.emit.alloc(DType::Int64, table), Expr::load(&samples.cells));
        cx.emit.map(&rows, cell.ge(0).select(Expr::coordinate(0, 4) * area as i64 + &cell, -1));
        let updates = scratch(cx.emit, wide, &samples.shape)?;
        cx.emit.map(&updates, &samples.weights * &grad);
        let x_grad = Layout::CHANNELS_FIRST.output(cx, "X@GRAD")?;
        let sums = if x_grad.dtype == wide { x_grad.clone() } else { cx.emit.alloc(wide, &x_grad.shape) };
        let updates = cx.emit.reshape(&updates, &[1, count, channels]);
        let cells = cx.emit.reshape(&sums, &[1, n * area, channels]);
        sum_rows(cx.emit, &rows, &updates, &cells);
        if sums != x_grad {
            cx.emit.map(&x_grad, &sums);
        }
    }
    Ok(())
}
