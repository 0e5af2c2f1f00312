//! Matrix products. Those in this file are one op, seen through different attributes.

mod einsum;
mod equation;
mod quantise;
mod recipe;
mod terms;

use self::quantise::Quantiser;
pub(crate) use self::recipe::LayerRecipe;
use self::recipe::quantisers;
use super::rules::{broadcast, merged, padded, product, signed, stretches, unsigned};
use super::{Call, Gradient, Infer, Linear, Lower, OpDef, OpResult, Precision};
use crate::ir::{DType, TensorType};
use crate::kernel::{Emitter, Expr, Kernel, Matmul, View};

pub(super) fn defs() -> Vec<OpDef> {
    let plain = [
        matrix_op("matmul_v2", "A matrix product; batch axes broadcast, and a 1-D operand loses its axis.")
            .attr("trans_x", false)
            .attr("trans_y", false),
        matrix_op("matmul", "`matmul_v2`, times `alpha`.")
            .attr("transpose_X", false)
            .attr("transpose_Y", false)
            .attr("alpha", 1.0f32)
            .attr("Scale_x", 1.0f32)
            .attr("Scale_y", 1.0f32)
            .attr("Scale_out", 1.0f32)
            .attr("force_fp32_output", false)
            .attr("head_number", 1)
            .attr("use_mkldnn", false)
            .attr("use_quantizer", false)
            .attr("mkldnn_data_type", "float32")
            .only("head_number", 1)
            .constants(|cx| vec![cx.float("alpha")]),
        matrix_op("bmm", "The products of two stacks of matrices."),
        matrix_op(
            "mul",
            "A product of tensors flattened to matrices at `x_num_col_dims` and `y_num_col_dims`.",
        )
        .attr("x_num_col_dims", 1)
        .attr("y_num_col_dims", 1),
        addmm(),
    ];
    plain.into_iter().chain(einsum::defs()).collect()
}

fn addmm() -> OpDef {
    const INPUTS: [&str; 3] = ["Input", "X", "Y"];
    matrix_op("addmm", "`Beta * Input + Alpha * x * y` for matrices `x` and `y`; `Input` broadcasts.")
        .input("Input")
        .attr("Alpha", 1.0f32)
        .attr("Beta", 1.0f32)
        .linear(|_| Linear::No)
        .constants(|cx| vec![cx.float("Alpha"), cx.float("Beta")])
        .shape_rule(|cx| {
            let ((shape, _), term) = (Form::of(cx).infer(cx)?, cx.floating("Input")?);
            if OPERANDS.iter().flat_map(|slot| cx.inputs(slot)).any(|ty| ty.shape.len() != 2) {
                return Err("`X` and `Y` must be matrices; use `matmul_v2`".to_owned());
            }
            if term.shape.len() > 2 || !stretches(&term.shape, &shape) {
                return Err(format!("{} must broadcast to {shape:?}", cx.describe("Input")));
            }
            cx.set("Out", TensorType::new(term.dtype, shape));
            Ok(())
        })
        .lowering(|cx| {
            let (term, x, y) = (cx.input("Input")?, cx.input("X")?, cx.input("Y")?);
            let narrow = quantisers(cx, None)?;
            let product = contract_narrow(cx.emit, [&x, &y], &[], x.dtype.widened(), narrow);
            cx.fill("Out", Expr::load(&product) * cx.float("Alpha") + Expr::load(&term) * cx.float("Beta"))
        })
        .gradient(Gradient::op(&INPUTS, &["Out"], &INPUTS).lowering(|cx| {
            let (term, grad) = (cx.input("Input")?, cx.input("Out@GRAD")?);
            cx.sum_into("Input@GRAD", &term.shape, &grad, Expr::load(&grad) * cx.float("Beta"))?;
            Form::of(cx).backward(cx)
        }))
}

/// How an op turns its operands into stacks of matrices.
struct Form {
    transposed: [bool; 2],
    /// How many leading axes of each operand make its rows.
    flatten_at: Option<[i64; 2]>,
    alpha: f64,
}

const OPERANDS: [&str; 2] = ["X", "Y"];

impl Form {
    fn of(cx: &Call) -> Self {
        let plain = Self { transposed: [false; 2], flatten_at: None, alpha: 1.0 };
        match cx.def.forward.as_deref().unwrap_or(&cx.def.name) {
            "matmul_v2" => Self { transposed: [cx.flag("trans_x"), cx.flag("trans_y")], ..plain },
            "matmul" => Self {
                transposed: [cx.flag("transpose_X"), cx.flag("transpose_Y")],
                alpha: cx.float("alpha"),
                ..plain
            },
            "mul" => Self { flatten_at: Some([cx.int("x_num_col_dims"), cx.int("y_num_col_dims")]), ..plain },
            "addmm" => Self { alpha: cx.float("Alpha"), ..plain },
            _ => plain,
        }
    }

    /// The shape of an operand as a stack of matrices, and whether they are then transposed.
    fn stacked(&self, side: usize, shape: &[i64]) -> OpResult<(Vec<i64>, bool)> {
        Ok(match (self.flatten_at, shape) {
            (Some(at), _) => {
                let at = usize::try_from(at[side]).ok().filter(|at| (1..shape.len()).contains(at));
                let (rows, columns) =
                    shape.split_at(at.ok_or("`num_col_dims` must leave an axis on each side")?);
                (vec![product(rows)?, product(columns)?], false)
            }
            (None, []) => return Err("a matrix product needs an axis; use `elementwise_mul`".to_owned()),
            (None, &[size]) => (if side == 0 { vec![1, size] } else { vec![size, 1] }, false),
            (None, _) => (shape.to_vec(), self.transposed[side]),
        })
    }

    /// The result's shape, and the length of each sum.
    fn infer(&self, cx: &Infer) -> OpResult<(Vec<i64>, i64)> {
        let (x, y) = (cx.floating("X")?, cx.floating("Y")?);
        LayerRecipe::check(cx, &[x.dtype, y.dtype])?;
        let (x, y) = (&x.shape, &y.shape);
        let oriented = |side: usize, shape: &[i64]| -> OpResult<(Vec<i64>, i64, i64)> {
            let (mut batch, transposed) =
                self.stacked(side, shape).map_err(|why| cx.about(OPERANDS[side], &why))?;
            let last = batch.split_off(batch.len() - 2);
            Ok(if transposed { (batch, last[1], last[0]) } else { (batch, last[0], last[1]) })
        };
        let ((x_batch, m, x_inner), (y_batch, y_inner, n)) = (oriented(0, x)?, oriented(1, y)?);
        let misfit =
            |why: String| format!("cannot multiply {} by {}: {why}", cx.describe("X"), cx.describe("Y"));
        let k = merged(x_inner, y_inner).ok_or_else(|| {
            misfit(format!("{x_inner} columns meet {y_inner} rows; transpose or reshape one of them"))
        })?;
        let mut shape = broadcast(&x_batch, &y_batch)
            .ok_or_else(|| misfit("batch sizes must be equal or 1".to_owned()))?;
        if let Some([x_at, y_at]) = self.flatten_at {
            return Ok(([&x[..x_at as usize], &y[y_at as usize..]].concat(), k));
        }
        shape.extend((x.len() > 1).then_some(m));
        shape.extend((y.len() > 1).then_some(n));
        Ok((shape, k))
    }

    /// Both operands as stacks of matrices of one rank, and the batch shape that they broadcast to.
    fn operands(&self, cx: &mut Lower) -> OpResult<([View; 2], Vec<usize>)> {
        let (x, y) = (cx.input("X")?, cx.input("Y")?);
        let rank = if self.flatten_at.is_some() { 2 } else { x.rank().max(y.rank()).max(2) };
        let mut stack = |side: usize, view: &View| -> OpResult<View> {
            let (shape, transposed) = self.stacked(side, &signed(&view.shape))?;
            let shape = unsigned(padded(&shape, rank, 1));
            let view = cx.emit.reshape(view, &shape);
            Ok(if transposed { transpose(&view) } else { view })
        };
        let (a, b) = (stack(0, &x)?, stack(1, &y)?);
        let batch = (0..rank - 2)
            .map(|axis| if a.shape[axis] == 1 { b.shape[axis] } else { a.shape[axis] })
            .collect();
        Ok(([a, b], batch))
    }

    /// `alpha * a x b`, summed over the batch axes where `batch` has size 1.
    fn multiply(&self, emit: &mut Emitter, [a, b]: [&View; 2], batch: &[usize], narrow: Narrow) -> View {
        if self.alpha == 1.0 {
            return contract_narrow(emit, [a, b], batch, a.dtype, narrow);
        }
        let wide = contract_narrow(emit, [a, b], batch, a.dtype.widened(), narrow);
        let out = emit.alloc(a.dtype, &wide.shape);
        emit.map(&out, Expr::load(&wide) * self.alpha);
        out
    }

    fn forward(&self, cx: &mut Lower) -> OpResult {
        let ([a, b], batch) = self.operands(cx)?;
        let narrow = quantisers(cx, None)?;
        let out = self.multiply(cx.emit, [&a, &b], &batch, narrow);
        cx.set_reshaped("Out", &out)
    }

    fn backward(&self, cx: &mut Lower) -> OpResult {
        let (([a, b], batch), grad) = (self.operands(cx)?, cx.input("Out@GRAD")?);
        let rows = batch.len();
        let grad = cx.emit.reshape(&grad, &[&batch[..], &[a.shape[rows], b.shape[rows + 1]]].concat());
        let factors = [(&a, grad.clone(), transpose(&b)), (&b, transpose(&a), grad)];
        for (side, (operand, left, right)) in factors.into_iter().enumerate() {
            let slot = ["X@GRAD", "Y@GRAD"][side];
            if !cx.wants(slot) {
                continue;
            }
            // The gradient lies in memory as its operand does, so that the optimizer walks both together.
            let batch = &operand.shape[..rows];
            let by_columns = operand.memory_order().last() == Some(&rows);
            let narrow = quantisers(cx, Some(side))?;
            let result = if by_columns {
                let narrow = narrow.map(|[left, right]| [right, left]);
                transpose(&self.multiply(cx.emit, [&transpose(&right), &transpose(&left)], batch, narrow))
            } else {
                self.multiply(cx.emit, [&left, &right], batch, narrow)
            };
            let transposed = self.transposed[side] && cx.input(OPERANDS[side])?.rank() > 1;
            cx.set_reshaped(slot, &if transposed { transpose(&result) } else { result })?;
        }
        Ok(())
    }
}

fn matrix_op(name: &str, summary: &str) -> OpDef {
    OpDef::new(name, summary)
        .input("X")
        .input("Y")
        .output("Out")
        .precision(Precision::Half)
        .form(super::Form::Matmul)
        .takes_recipe()
        .linear(|_| Linear::InEach(&OPERANDS))
        .shape_rule(|cx| {
            let (shape, _) = Form::of(cx).infer(cx)?;
            cx.input("X").map(|x| cx.set("Out", TensorType::new(x.dtype, shape)))
        })
        .flops(|cx, unknown| {
            let (mut sizes, k) = Form::of(cx).infer(cx)?;
            sizes.push(k);
            Ok(2.0 * TensorType::new(DType::Fp32, sizes).elements_given(unknown) as f64)
        })
        .lowering(|cx| Form::of(cx).forward(cx))
        .gradient(Gradient::op(&OPERANDS, &["Out"], &OPERANDS).lowering(|cx| Form::of(cx).backward(cx)))
}

pub(super) fn transpose(view: &View) -> View {
    let mut order = Vec::from_iter(0..view.rank());
    order.swap(view.rank() - 2, view.rank() - 1);
    view.permuted(&order)
}

/// The dense `[batch.., m, n]` product of two stacks of one rank, summed over the batch axes that `batch` lacks.
pub(super) fn contract(emit: &mut Emitter, a: &View, b: &View, batch: &[usize], dtype: DType) -> View {
    contract_narrow(emit, [a, b], batch, dtype, None)
}

/// The quantisers of a product's left and right operand, if it follows a recipe.
type Narrow = Option<[Quantiser; 2]>;

fn contract_narrow(
    emit: &mut Emitter,
    [a, b]: [&View; 2],
    batch: &[usize],
    dtype: DType,
    narrow: Narrow,
) -> View {
    let (rows, columns) = (batch.len(), batch.len() + 1);
    let out = emit.alloc(dtype, &[batch, &[a.shape[rows], b.shape[columns]]].concat());
    if out.len() == 0 || a.len() == 0 || b.len() == 0 {
        emit.map(&out, 0.0);
        return out;
    }
    let full: Vec<usize> = (0..rows).map(|axis| a.shape[axis].max(b.shape[axis])).collect();
    let (kept, summed): (Vec<usize>, Vec<usize>) = (0..rows).partition(|&axis| batch[axis] == full[axis]);
    let spread = |view: &View| view.broadcast(&[&full, &view.shape[rows..]].concat());
    let inner = |axis: usize| [&summed[..], &[axis]].concat();
    // One tall matmul beats a batch of short ones that share their right side.
    let (a, b) = if kept.iter().all(|&axis| b.shape[axis] == 1) {
        let b = kept.iter().fold(spread(b), |b, &axis| b.sliced(axis, 0, 1, 1));
        let tall = [&kept[..], &[rows]].concat();
        (
            matrices(emit, &spread(a), [&[], &tall, &inner(columns)]),
            matrices(emit, &b, [&kept, &inner(rows), &[columns]]),
        )
    } else {
        (
            matrices(emit, &spread(a), [&kept, &[rows], &inner(columns)]),
            matrices(emit, &spread(b), [&kept, &inner(rows), &[columns]]),
        )
    };
    let stack = View::dense(out.buffer, dtype, &[a.shape[0], a.shape[1], b.shape[2]]);
    let matmul = Matmul { a, b, out: stack, epilogue: None };
    match narrow {
        Some(quantisers) => quantise::multiply(emit, matmul, &quantisers),
        None => emit.kernels.push(Kernel::Matmul(matmul)),
    }
    out
}

/// `view` as `[batch, rows, columns]`, each made of a group of its axes; copied only if BLAS cannot read it.
fn matrices(emit: &mut Emitter, view: &View, groups: [&[usize]; 3]) -> View {
    let shape = groups.map(|axes| axes.iter().map(|&axis| view.shape[axis]).product());
    if let Some(direct) = view.permuted(&groups.concat()).reshaped(&shape).and_then(with_blas_strides) {
        return direct;
    }
    // The copy keeps the fastest axis fastest.
    let fastest = view.memory_order().into_iter().rfind(|&axis| view.shape[axis] > 1);
    let order = if fastest.is_some_and(|axis| groups[1].contains(&axis)) { [0, 2, 1] } else { [0, 1, 2] };
    let source = view.permuted(&order.map(|group| groups[group]).concat());
    let copy = emit.alloc(view.dtype, &source.shape);
    emit.map(&copy, &source);
    let stack = View::dense(copy.buffer, copy.dtype, &order.map(|group| shape[group])).permuted(&order);
    with_blas_strides(stack.clone()).unwrap_or(stack)
}

/// Gives axes of size 1 the strides that [`Matmul`] asks for; `None` if the others do not suit it.
fn with_blas_strides(mut view: View) -> Option<View> {
    let (rows, columns) = (view.shape[1], view.shape[2]);
    (view.strides[1], view.strides[2]) = match (view.strides[1], view.strides[2]) {
        _ if rows == 1 && columns == 1 => (1, 1),
        (_, 1) if rows == 1 => (columns, 1),
        (1, _) if columns == 1 => (1, rows),
        (_, step @ 2..) if rows == 1 => (1, step),
        (step @ 2.., _) if columns == 1 => (step, 1),
        _ if rows == 1 || columns == 1 => return None,
        (step, 1) if step >= columns => (step, 1),
        (1, step) if step >= rows => (1, step),
        _ => return None,
    };
    if view.shape[0] == 1 {
        view.strides[0] = rows * columns;
    }
    Some(view)
}
