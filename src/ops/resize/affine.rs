//! The coordinates at which an affine map samples an image.

use crate::ir::TensorType;
use crate::kernel::{Expr, Ty, View};
use crate::ops::window::unsqueezed;
use crate::ops::{Call, Gradient, Infer, Linear, Lower, OpDef, OpResult, Precision, Slot};

pub(super) fn def() -> OpDef {
    let summary = "The grid for `grid_sampler` that matrices of `[n, 2, 3]` or `[n, 3, 4]` give an image of `output_shape`.";
    OpDef::new("affine_grid", summary)
        .input("Theta")
        .input(Slot::new("OutputShape").sets("output_shape").optional())
        .output("Output")
        .attr("output_shape", Vec::<i32>::new())
        .attr("align_corners", true)
        .precision(Precision::Fp32)
        .exact("Theta")
        .linear(|_| Linear::InData)
        .shape_rule(shape_rule)
        .lowering(forward)
        .gradient(Gradient::op(&["Theta"], &["Output"], &["Theta"]).lowering(backward))
}

fn shape_rule(cx: &mut Infer) -> OpResult {
    let (theta, image) = (cx.floating("Theta")?, cx.ints("output_shape"));
    let space = image.get(2..).unwrap_or_default();
    let (axes, least) = (space.len() as i64, 1 + i64::from(cx.flag("align_corners")));
    if !(2..=3).contains(&axes) || space.iter().any(|&size| size < least) {
        return Err(format!(
            "`output_shape` cannot be {image:?}; give the batch, the channels, and 2 or 3 sizes of {least} or more"
        ));
    }
    cx.expect("Theta", &TensorType::new(theta.dtype, [-1, axes, axes + 1]))?;
    cx.set("Output", TensorType::new(theta.dtype, [&theta.shape[..1], space, &[axes]].concat()));
    Ok(())
}

/// The homogeneous coordinates of each cell, width first, in a loop over `grid`.
fn coordinates(cx: &Call, grid: &View) -> Vec<Expr> {
    let along = |axis: usize| {
        let (place, size) = (Expr::coordinate(axis, grid.rank()), grid.shape[axis] as i64);
        let span = if cx.flag("align_corners") { size - 1 } else { size };
        (place * 2 - (size - 1)).to(Ty::of(grid.dtype)) / span as f64
    };
    (1..grid.rank() - 1).rev().map(along).chain([1.0.into()]).collect()
}

/// One column of each matrix, so that it broadcasts to a grid.
fn column(matrices: &View, index: usize) -> View {
    let column = matrices.sliced(2, index, 1, 1).permuted(&[0, 2, 1]);
    (1..matrices.shape[1]).fold(column, |column, _| unsqueezed(&column, 1))
}

fn forward(cx: &mut Lower) -> OpResult {
    let (theta, grid) = (cx.input("Theta")?, cx.output("Output")?);
    let terms = coordinates(cx, &grid).into_iter().enumerate();
    cx.emit
        .map(&grid, terms.fold(Expr::from(0.0), |sum, (index, place)| sum + place * &column(&theta, index)));
    Ok(())
}

fn backward(cx: &mut Lower) -> OpResult {
    let (grad, theta_grad) = (cx.input("Output@GRAD")?, cx.output("Theta@GRAD")?);
    let columns = Vec::from_iter((0..theta_grad.shape[2]).map(|index| column(&theta_grad, index)));
    let sums = coordinates(cx, &grad).into_iter().map(|place| (place * &grad).sum());
    cx.emit.run(&grad.shape, &Vec::from_iter(1..grad.rank() - 1), &Vec::from_iter(columns.iter().zip(sums)));
    Ok(())
}
