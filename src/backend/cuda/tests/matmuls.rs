//! Matrix products, convolutions, pooling and scatter-add.

use super::super::Cuda;
use super::{Case, H100, cuda};
use crate::ir::DType::{self, Bf16, Fp16, Fp32, Fp64, Int64};
use crate::kernel::{Conv, ConvTarget, Expr, Kernel, Matmul, Pool, PoolAxis, PoolKind, ScatterAdd, View};

/// Height and width differ in everything, so that a mix-up shows.
#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub channels: [usize; 2],
    pub groups: usize,
    pub taps: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

pub(super) const PLAIN: Layer =
    Layer { channels: [8, 6], groups: 1, taps: [3, 2], stride: [1, 1], padding: [1, 0], dilation: [1, 1] };
pub(super) const STRIDED: Layer = Layer { stride: [2, 3], padding: [2, 1], dilation: [2, 1], ..PLAIN };
pub(super) const DEPTHWISE: Layer = Layer { channels: [8, 8], groups: 8, ..STRIDED };
const POINTWISE: Layer = Layer { taps: [1, 1], padding: [0, 0], ..PLAIN };

impl Case {
    fn matmul(&mut self, a: View, b: View, dtype: DType) -> View {
        let out = self.alloc(dtype, &[a.shape[0], a.shape[1], b.shape[2]]);
        self.kernels.push(Kernel::Matmul(Matmul { a, b, out: out.clone(), epilogue: None }));
        out
    }

    /// The convolution and both gradients.
    pub(super) fn conv(&mut self, dtype: DType, layer: Layer) {
        let Layer { channels, groups, taps, stride, padding, dilation } = layer;
        let sides = [7, 6];
        let side = |i: usize| (sides[i] + 2 * padding[i] - dilation[i] * (taps[i] - 1) - 1) / stride[i] + 1;
        for target in [ConvTarget::Output, ConvTarget::Input, ConvTarget::Filter] {
            let x = self.input(dtype, &[3, sides[0], sides[1], channels[0]]);
            let filter = self.input(dtype, &[channels[1], channels[0] / groups, taps[0], taps[1]]);
            let y = self.input(dtype, &[3, side(0), side(1), channels[1]]);
            self.kernels.push(Kernel::Conv(Conv { target, x, filter, y, stride, padding, dilation, groups }));
        }
    }

    /// Each kind of pooling and its gradient. The values repeat, and one is a NaN.
    pub(super) fn pools(&mut self, dtype: DType, channels: usize, axes: [PoolAxis; 2], outputs: [usize; 2]) {
        let shape = [2, 7, 6, channels];
        let x = self.given(dtype, &shape, |i| if i == 50 { f64::NAN } else { (i * i % 11) as f64 - 9.0 });
        for kind in
            [PoolKind::Max, PoolKind::Average { exclusive: true }, PoolKind::Average { exclusive: false }]
        {
            for x_grad in [None, Some(self.alloc(dtype, &shape))] {
                let y = self.input(dtype, &[2, outputs[0], outputs[1], channels]);
                self.kernels.push(Kernel::Pool(Pool { kind, axes, x: x.clone(), y, x_grad }));
            }
        }
    }

    pub(super) fn scatter(&mut self, dtype: DType, [outer, count, rows, inner]: [usize; 4]) {
        let index = self.given(Int64, &[count], |i| (i * i % (rows + 3)) as f64 - 1.0);
        let (updates, out) =
            (self.input(dtype, &[outer, count, inner]), self.alloc(dtype, &[outer, rows, inner]));
        self.kernels.push(Kernel::ScatterAdd(ScatterAdd { index, updates, out }));
    }
}

fn matmuls(dtypes: &[(DType, DType)]) -> Case {
    let mut case = Case::default();
    for &(dtype, out) in dtypes {
        for [batch, m, k, n] in [[1, 5, 7, 3], [2, 3, 5, 7], [2, 1, 4, 3], [1, 3, 1, 4], [3, 4, 3, 1]] {
            // Each factor is cut from a larger matrix, as it is or transposed.
            let [lefts, rights] = [[m, k], [k, n]].map(|[rows, columns]| {
                let plain = case.input(dtype, &[batch, rows, columns + 3]).sliced(2, 1, columns, 1);
                let transposed = case.input(dtype, &[batch, columns, rows]).permuted(&[0, 2, 1]);
                [plain, transposed]
            });
            for (a, b) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                case.matmul(lefts[a].clone(), rights[b].clone(), out);
            }
            let shared = rights[0].sliced(0, 0, 1, 1).broadcast(&[batch, k, n]);
            case.matmul(lefts[0].clone(), shared, out);
        }
    }
    case
}

#[test]
#[ignore = "needs CUDA"]
fn matrices_multiply_in_every_layout() {
    matmuls(&[(Fp16, Fp16), (Fp16, Fp32), (Bf16, Bf16), (Bf16, Fp32), (Fp32, Fp32), (Fp64, Fp64)]).check(0.0);
}

#[test]
#[ignore = "needs CUDA"]
fn an_epilogue_follows_its_matmul() {
    let mut case = Case::default();
    let (a, b, bias) = (case.input(Fp16, &[1, 6, 5]), case.input(Fp16, &[1, 5, 8]), case.input(Fp16, &[8]));
    let out = case.matmul(a, b, Fp16).reshaped(&[6, 8]).unwrap();
    case.map(&out, (Expr::load(&out) + &bias).max(0.0));
    let (Some(Kernel::Loop(body)), [Kernel::Matmul(matmul)]) = (case.kernels.pop(), &mut case.kernels[..])
    else {
        unreachable!()
    };
    matmul.epilogue = Some(body);
    case.check(0.0);
}

fn without_cudnn() -> Cuda {
    let mut cuda = cuda();
    cuda.paths.cudnn = false;
    cuda
}

fn convolutions() -> Case {
    let mut case = Case::default();
    case.conv(Fp16, PLAIN);
    case.conv(Bf16, STRIDED);
    case.conv(Fp32, Layer { channels: [3, 5], dilation: [1, 2], padding: [3, 2], ..PLAIN });
    case.conv(Fp64, Layer { groups: 2, ..STRIDED });
    case.conv(Fp16, Layer { channels: [3, 6], groups: 3, ..PLAIN });
    case.conv(Bf16, Layer { groups: 2, ..POINTWISE });
    case.conv(Fp16, Layer { stride: [2, 2], ..POINTWISE });
    case.conv(Bf16, DEPTHWISE);
    case.conv(Fp32, Layer { channels: [3, 3], groups: 3, ..PLAIN });
    case
}

#[test]
#[ignore = "needs CUDA"]
fn convolutions_and_their_gradients_round_once() {
    convolutions().check_on(without_cudnn(), 0.0);
}

#[test]
#[ignore = "needs CUDA"]
fn cudnn_takes_the_same_convolutions_and_rounds_once() {
    let mut case = convolutions();
    // One more row of outputs lies over padding that only the bottom has, and no tensor is aligned.
    for target in [ConvTarget::Output, ConvTarget::Input, ConvTarget::Filter] {
        let [x, filter, y] = [[2, 6, 5, 3], [5, 3, 3, 1], [2, 3, 5, 5]].map(|shape| {
            let len = shape.iter().product();
            case.input(Fp16, &[len + 1]).sliced(0, 1, len, 1).reshaped(&shape).unwrap()
        });
        let (stride, padding, dilation) = ([2, 1], [0, 0], [1, 1]);
        case.kernels.push(Kernel::Conv(Conv { target, x, filter, y, stride, padding, dilation, groups: 1 }));
    }
    let mut cuda = cuda();
    let planned = cuda.plan_convolutions(&case.dispatches()).unwrap();
    assert_eq!(cuda.notes, [""; 0]);
    assert_eq!(planned.len(), 3 * if cuda.target.sm < 80 { 5 } else { 6 });
    case.check_on(cuda, 0.0);
}

#[test]
#[ignore = "needs CUDA"]
fn convolutions_work_in_pieces_within_a_small_workspace() {
    let mut case = Case::default();
    case.conv(Fp16, Layer { groups: 2, ..PLAIN });
    case.conv(Bf16, STRIDED);
    let mut cuda = without_cudnn();
    cuda.target.patch_bytes = 2000;
    assert!(case.lowered(cuda.target).unwrap().dispatches.iter().all(|launches| launches.len() > 4));
    case.check_on(cuda, 0.0);
}

#[test]
fn a_pointwise_convolution_copies_nothing() {
    let mut case = Case::default();
    case.conv(Fp16, POINTWISE);
    let lowered = case.lowered(H100).unwrap();
    assert_eq!((lowered.scratch_bytes, lowered.kernels.len()), (0, 0));
}

#[test]
fn a_matmul_too_large_for_cublas_is_refused() {
    let mut case = Case::default();
    let (a, b) = (case.alloc(Fp16, &[1, 1 << 31, 2]), case.alloc(Fp16, &[1, 2, 2]));
    case.matmul(a, b, Fp16);
    let message = case.lowered(H100).err().unwrap().to_string();
    assert!(
        message.starts_with("dispatch 0: the number of rows in a matrix product is 2147483648"),
        "{message}"
    );
}

#[test]
#[ignore = "needs CUDA"]
fn pools_and_their_gradients_match() {
    let sliding =
        |size, stride, pad_before, pad_after| PoolAxis::Sliding { size, stride, pad_before, pad_after };
    let mut case = Case::default();
    case.pools(Fp16, 8, [sliding(3, 2, 1, 1), sliding(2, 1, 0, 0)], [4, 5]);
    // Some windows lie wholly in the padding, and some cells in no window.
    case.pools(Fp32, 3, [sliding(2, 3, 2, 0), sliding(3, 2, 0, 1)], [4, 4]);
    case.pools(Fp64, 2, [PoolAxis::Adaptive; 2], [3, 8]);
    case.check(2.0);
}

#[test]
#[ignore = "needs CUDA"]
fn scattered_rows_add_up() {
    let mut case = Case::default();
    case.scatter(Fp16, [1, 200, 10, 264]);
    case.scatter(Fp32, [3, 40, 50, 5]);
    case.scatter(Fp64, [2, 1, 2, 1]);
    // Of these rows, some are frequent enough to be summed in parts and some are not.
    case.scatter(Bf16, [2, 1003, 29, 24]);
    case.scatter(Fp32, [1, 600, 2, 3]);
    case.check(0.0);
}
