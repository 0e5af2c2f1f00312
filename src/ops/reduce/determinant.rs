//! Determinants, by Gauss-Jordan elimination with partial pivoting.

use crate::ir::{DType, TensorType};
use crate::kernel::{Emitter, Expr, Reduce, View};
use crate::ops::position::scan::stored;
use crate::ops::rules::merged;
use crate::ops::{Gradient, Lower, OpDef, OpResult, Precision};

/// Each row takes three kernels.
const MOST_ROWS: i64 = 256;

pub(super) fn def() -> OpDef {
    OpDef::new("determinant", "The determinant of each matrix in the last two axes.")
        .precision(Precision::Fp32)
        .input("Input")
        .output("Out")
        .shape_rule(|cx| {
            let x = cx.floating("Input")?;
            match x.shape[..] {
                [ref batch @ .., rows, columns]
                    if merged(rows, columns).is_some_and(|size| size <= MOST_ROWS) =>
                {
                    cx.set("Out", TensorType::new(x.dtype, batch));
                    Ok(())
                }
                _ => Err(format!(
                    "{} must hold square matrices of at most {MOST_ROWS} rows",
                    cx.describe("Input")
                )),
            }
        })
        .lowering(|cx| {
            let x = matrices(cx)?;
            let (determinant, _) = eliminate(cx.emit, &x);
            if let Some(out) = cx.output_as("Out", &[x.shape[0], 1, 1], &x)? {
                cx.emit.map(&out, determinant);
            }
            Ok(())
        })
        .gradient(Gradient::op(&["Input", "Out"], &["Out"], &["Input"]).lowering(|cx| {
            let (x, grad) = (matrices(cx)?, cx.input("Out@GRAD")?);
            let (size, grad) = (x.shape[1], cx.emit.reshape(&grad, &[x.shape[0], 1, 1]));
            // Beside each matrix stands the identity, which becomes its inverse.
            let both = cx.emit.alloc(x.dtype.widened(), &[x.shape[0], size, 2 * size]);
            let (row, column) = (Expr::coordinate(1, 3), Expr::coordinate(2, 3));
            let identity = column.equals(row + size as i64).to(Expr::load(&x).ty());
            cx.emit.map(&both, column.lt(size as i64).select(Expr::lookup(&x, 2, &column), identity));
            let (determinant, both) = eliminate(cx.emit, &both);
            let inverse = both.sliced(2, size, size, 1).permuted(&[0, 2, 1]);
            // As in Paddle, a singular matrix gets no gradient.
            let value = determinant.equals(0.0).select(0.0, &determinant * &grad * &inverse);
            if let Some(out) = cx.output_as("Input@GRAD", &x.shape, &x)? {
                cx.emit.map(&out, value);
            }
            Ok(())
        }))
}

fn matrices(cx: &mut Lower) -> OpResult<View> {
    let x = cx.input("Input")?;
    let (batch, matrix) = x.shape.split_at(x.rank() - 2);
    Ok(cx.emit.reshape(&x, &[batch.iter().product(), matrix[0], matrix[1]]))
}

/// Turns the left square of each matrix into the identity, and gives that square's determinant.
fn eliminate(emit: &mut Emitter, matrices: &View) -> (Expr, View) {
    let (mut matrices, mut determinant) = (matrices.clone(), Expr::from(1.0));
    let row = Expr::coordinate(1, 3);
    for step in 0..matrices.shape[1] {
        let (column, here) = (matrices.sliced(2, step, 1, 1), step as i64);
        let size = row.lt(here).select(-1.0, Expr::load(&column).abs());
        let wins = size.equals(size.reduce(Reduce::Max)).or(size.differs(&size));
        let chosen = emit.alloc(DType::Int64, &[column.shape[0], 1, 1]);
        emit.run(&column.shape, &[1], &[(&chosen, wins.select(&row, i64::MAX).reduce(Reduce::Min))]);
        let (chosen, pivot) = (Expr::load(&chosen), Expr::lookup(&column, 1, &chosen));
        let signed = chosen.equals(here).select(&pivot, -pivot.clone());
        determinant = Expr::load(&stored(emit, &column.sliced(1, 0, 1, 1), determinant * signed));
        // The two rows change places, and the pivot's is taken from every other.
        let (source, divisor) =
            (row.equals(&chosen).select(here, &row), pivot.equals(0.0).select(1.0, &pivot));
        let pivot_row = Expr::lookup(&matrices, 1, &chosen);
        let reduced =
            Expr::lookup(&matrices, 1, &source) - Expr::lookup(&column, 1, &source) / &divisor * &pivot_row;
        matrices = stored(emit, &matrices, row.equals(here).select(pivot_row / divisor, reduced));
    }
    (determinant, matrices)
}
