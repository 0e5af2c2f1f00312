//! Describes matrix products in cuBLAS's terms.

use super::super::cublaslt::Problem;
use super::{Argument, Launch, Lowering, int};
use crate::error::Result;
use crate::ir::DType;
use crate::kernel::{Expr, Fp8Matmul, Unary, View};

/// A grid has at most this many layers, and some of cuBLAS's kernels give one to each matrix of a batch.
const MAX_BATCHES: usize = 65_535;

/// `c = a x b` on column-major matrices, or with `accumulate`, `c += a x b`.
pub(in super::super) struct Gemm<A> {
    pub m: i32,
    pub n: i32,
    pub k: i32,
    pub batches: i32,
    /// `a`, `b` and `c`.
    pub operands: [Operand; 3],
    pub pointers: [A; 3],
    pub accumulate: bool,
}

#[derive(Debug, Clone, Copy)]
pub(in super::super) struct Operand {
    pub dtype: DType,
    pub transposed: bool,
    pub leading: i32,
    pub batch_stride: i64,
}

impl Lowering {
    /// Multiplies `[batch, m, k]` by `[batch, k, n]`. The rows of `out` are dense.
    pub(super) fn multiply(&mut self, a: &View, b: &View, out: &View, accumulate: bool) -> Result<()> {
        if a.dtype == DType::Bf16 && self.target.sm < 80 {
            return self.multiply_widened(a, b, out, accumulate);
        }
        if out.shape[0] > MAX_BATCHES {
            return (0..out.shape[0]).step_by(MAX_BATCHES).try_for_each(|first| {
                let [a, b, out] =
                    [a, b, out].map(|it| it.sliced(0, first, MAX_BATCHES.min(it.shape[0] - first), 1));
                self.multiply(&a, &b, &out, accumulate)
            });
        }
        // A row-major matrix is its own transpose in column-major order, so cuBLAS gets the factors swapped.
        let gemm = Gemm {
            m: int(out.shape[2], "the number of columns in a matrix product")?,
            n: int(out.shape[1], "the number of rows in a matrix product")?,
            k: int(a.shape[2], "the inner size of a matrix product")?,
            batches: int(out.shape[0], "the batch of a matrix product")?,
            operands: [operand(b)?, operand(a)?, operand(out)?],
            pointers: [b, a, out].map(|view| Argument::Pointer(self.start(view))),
            accumulate,
        };
        self.launches.push(Launch::Gemm(gemm));
        Ok(())
    }

    /// What cuBLASLt may not do goes to cuBLAS, since bf16 holds every fp8 number.
    pub(super) fn multiply_fp8(&mut self, matmul: &Fp8Matmul) -> Result<()> {
        let (Fp8Matmul { codes, formats, scales, out }, problem) = (matmul, Problem::of(matmul));
        if let Some(&bytes) = self.by_libraries.fp8_matmuls.get(&problem) {
            let workspace = self.scratch(DType::Uint8, &[bytes]);
            let views = [&codes[0], &codes[1], out, &workspace, &scales[0], &scales[1]];
            self.launches
                .push(Launch::Fp8Matmul(problem, views.map(|view| Argument::Pointer(self.start(view)))));
            return Ok(());
        }
        let values = codes.each_ref().map(|codes| self.scratch(DType::Bf16, &codes.shape));
        for side in 0..2 {
            self.map(&values[side], Expr::load(&codes[side]).unary(Unary::Decode(formats[side])))?;
        }
        let sums = self.scratch(DType::Fp32, &out.shape);
        self.multiply(&values[0], &values[1].permuted(&[0, 2, 1]), &sums, false)?;
        self.map(out, Expr::load(&sums) * &scales[0] * &scales[1])
    }

    /// cuBLAS has no bf16 before sm_80. Widening is exact, so the matmul is the same in fp32.
    fn multiply_widened(&mut self, a: &View, b: &View, out: &View, accumulate: bool) -> Result<()> {
        let scratch_used = self.scratch_used;
        let (a, b) = (self.widened(a)?, self.widened(b)?);
        if out.dtype == DType::Fp32 {
            self.multiply(&a, &b, out, accumulate)?;
        } else {
            debug_assert!(!accumulate, "partial sums are never kept in half precision");
            let wide = self.scratch(DType::Fp32, &out.shape);
            self.multiply(&a, &b, &wide, false)?;
            self.map(out, &wide)?;
        }
        self.scratch_used = scratch_used;
        Ok(())
    }

    fn widened(&mut self, matrices: &View) -> Result<View> {
        let distinct = if matrices.strides[0] == 0 { matrices.sliced(0, 0, 1, 1) } else { matrices.clone() };
        let order = if matrices.strides[2] == 1 { [0, 1, 2] } else { [0, 2, 1] };
        let wide = self.scratch(DType::Fp32, &distinct.permuted(&order).shape).permuted(&order);
        self.map(&wide, &distinct)?;
        Ok(wide.broadcast(&matrices.shape))
    }
}

/// The stride of an axis of size 1 means nothing, but cuBLAS still checks it.
fn operand(view: &View) -> Result<Operand> {
    let [rows, columns] = [view.shape[1], view.shape[2]];
    let row_stride = if rows == 1 { columns } else { view.strides[1] };
    let transposed = columns > 1 && view.strides[2] != 1 || row_stride < columns;
    let leading = int(if transposed { view.strides[2].max(rows) } else { row_stride }, "a matrix's stride")?;
    Ok(Operand { dtype: view.dtype, transposed, leading, batch_stride: view.strides[0] as i64 })
}
