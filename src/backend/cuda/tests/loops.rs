use super::{Case, H100};
use crate::ir::DType::{self, Bf16, Bool, Fp16, Fp32, Fp64, Int32, Int64, Uint8};
use crate::kernel::{Binary, Expr, Reduce, Scalar, Ty, Unary, View};

const AWKWARD: [f64; 16] = [
    0.0,
    -1.0,
    0.3,
    -2.5,
    7.0,
    257.0,
    259.0,
    2049.0,
    65519.0,
    65520.0,
    5.960464477539063e-8,
    3e9,
    -1e30,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];

impl Case {
    fn awkward(&mut self, dtype: DType, shape: &[usize]) -> View {
        self.given(dtype, shape, |i| AWKWARD[i])
    }

    fn per_row(&mut self, dtype: DType, shape: &[usize], reduced: &[usize]) -> View {
        let kept =
            shape.iter().enumerate().map(|(axis, &size)| if reduced.contains(&axis) { 1 } else { size });
        self.alloc(dtype, &Vec::from_iter(kept))
    }

    fn sum_and_max(&mut self, dtype: DType, shape: &[usize], reduced: &[usize]) {
        let x = Expr::load(&self.input(dtype, shape));
        let (sum, max) = (self.per_row(dtype.widened(), shape, reduced), self.per_row(dtype, shape, reduced));
        self.run(shape, reduced, &[(&sum, x.sum()), (&max, (x + Expr::position(shape)).reduce(Reduce::Max))]);
    }

    /// Three passes, with results both for each point and for each row.
    pub(super) fn normalise(&mut self, x: &View, y: &View, reduced: &[usize]) {
        let count = reduced.iter().map(|&axis| x.shape[axis]).product::<usize>() as f64;
        let mean = Expr::load(x).sum() / count;
        let centred = Expr::load(x) - &mean;
        let variance = (&centred * &centred).sum() / count;
        let [means, variances] = [(); 2].map(|()| self.per_row(Fp32, &x.shape, reduced));
        let normal = centred / (&variance + 1e-5).sqrt();
        self.run(&x.shape, reduced, &[(y, normal), (&means, mean), (&variances, variance)]);
    }
}

#[test]
#[ignore = "needs CUDA"]
fn arithmetic_is_exact_on_awkward_values() {
    use Binary::{Add, Div, Eq, Le, Lt, Max, Min, Mul, Ne, Sub};
    let mut case = Case::default();
    for dtype in [Fp32, Fp64, Int64] {
        let (x, y) = (Expr::load(&case.awkward(dtype, &[16, 1])), case.awkward(dtype, &[16]));
        let mut values = Vec::from([Add, Sub, Mul, Div, Max, Min, Eq, Ne, Lt, Le].map(|op| x.binary(op, &y)));
        values.extend([-x.clone(), x.abs(), x.floor(), x.sqrt(), &x * &y + &x]);
        values.push(x.lt(&y).or(x.not()).and(&y).select(&x, &y));
        let outputs: Vec<View> = values.iter().map(|_| case.alloc(dtype, &[16, 16])).collect();
        case.run(&[16, 16], &[], &Vec::from_iter(outputs.iter().zip(values)));
    }
    case.check(0.0);
}

#[test]
#[ignore = "needs CUDA"]
fn every_dtype_converts_to_every_other() {
    let all = [Fp16, Bf16, Fp32, Fp64, Int32, Int64, Uint8, Bool];
    let mut case = Case::default();
    for from in all {
        let x = Expr::load(&case.awkward(from, &[16]));
        let stored = all.map(|to| (case.alloc(to, &[16]), x.clone()));
        let rounded = all.map(|to| (case.alloc(Fp64, &[16]), x.round(to)));
        let stores = stored.iter().chain(&rounded).map(|(view, value)| (view, value.clone()));
        case.run(&[16], &[], &Vec::from_iter(stores));
    }
    case.check(0.0);
}

#[test]
#[ignore = "needs CUDA"]
fn functions_are_accurate() {
    use Unary::{Cos, Erf, Exp, Log, Log1p, Sin, Tanh};
    let mut case = Case::default();
    for dtype in [Fp32, Fp64] {
        let x = Expr::load(&case.given(dtype, &[15], |i| AWKWARD[i + 1]));
        for value in [Exp, Log, Log1p, Tanh, Erf, Sin, Cos].map(|op| x.unary(op)) {
            case.output(dtype, &[15], value);
        }
        case.output(dtype, &[15], x.pow(3.0) + x.abs().pow(0.3));
    }
    case.check(8.0);
}

#[test]
#[ignore = "needs CUDA"]
fn views_of_any_stride_and_alignment_are_read_and_written() {
    let mut case = Case::default();
    let x = case.input(Fp16, &[6, 40]);
    for (start, len, step) in [(0, 32, 1), (1, 32, 1), (2, 16, 1), (4, 12, 1), (3, 8, 4), (0, 7, 1)] {
        let (part, out) = (x.sliced(1, start, len, step), case.alloc(Fp32, &[6, 44]));
        let (per_row, per_column) = (case.input(Bf16, &[6, 1]), case.input(Fp64, &[len]));
        case.map(&out.sliced(1, start, len, step), Expr::load(&part) * &per_row + &per_column);
    }
    for shape in [[3, 64, 96], [2, 40, 6]] {
        let square = case.input(Bf16, &shape);
        case.output(Bf16, &[shape[0], shape[2], shape[1]], &square.permuted(&[0, 2, 1]));
    }
    let ragged = case.input(Fp16, &[(1 << 14) + 5]);
    case.output(Fp32, &ragged.shape, Expr::load(&ragged) + Expr::position(&ragged.shape));
    case.output(Uint8, &[48], 7);
    case.check(0.0);
}

#[test]
#[ignore = "needs CUDA"]
fn lookups_clamp_and_random_numbers_match() {
    let mut case = Case::default();
    let table = case.input(Bf16, &[5, 24]);
    let rows = case.given(Int64, &[9, 1], |i| i as f64 - 2.0);
    case.output(Bf16, &[9, 24], Expr::lookup(&table, 0, &rows));
    let columns = case.given(Int32, &[5, 16], |i| (i * 7 % 30) as f64 - 3.0);
    case.output(Fp32, &[5, 16], Expr::lookup(&table, 1, &columns));
    let key = case.given(Int64, &[], |_| -1234567890123.0);
    for (stream, shape) in [(0, [7, 24]), (u32::MAX, [3, 5])] {
        case.output(Fp32, &shape, Expr::random(Expr::load(&key), stream, &shape));
    }
    // Positions beyond 32 bits also switch the kernel to 64-bit indices.
    let (far, out) = (Expr::random(Expr::load(&key), 3, &[4, 1 << 33]), case.alloc(Fp32, &[4, 8]));
    case.map(&out, far);
    assert!(case.lowered(H100).unwrap().source.contains("typedef u64 Index"));
    case.check(0.0);
}

#[test]
#[ignore = "needs CUDA"]
fn rows_of_every_length_are_reduced() {
    let mut case = Case::default();
    for shape in [[70, 3], [37, 24], [5, 100], [3, 768], [2, 2051], [2, 20_000], [1, 9001]] {
        case.sum_and_max(Fp16, &shape, &[1]);
    }
    case.sum_and_max(Fp64, &[3, 300], &[0, 1]);
    case.sum_and_max(Int32, &[3, 9000], &[1]);
    case.sum_and_max(Fp32, &[5, 1], &[1]);
    case.check(0.0);
}

#[test]
#[ignore = "needs CUDA"]
fn columns_and_mixed_axes_are_reduced() {
    let mut case = Case::default();
    for shape in [[3, 70], [50, 3], [33, 136], [700, 40], [2100, 5]] {
        case.sum_and_max(Bf16, &shape, &[0]);
    }
    for reduced in [&[0, 2][..], &[1, 3], &[1], &[0, 3]] {
        case.sum_and_max(Fp32, &[5, 6, 7, 4], reduced);
    }
    case.check(0.0);
}

#[test]
#[ignore = "needs CUDA"]
fn aligned_rows_with_ragged_ends_take_wide_loads() {
    let mut case = Case::default();
    for (shape, axis) in [([5, 67], 1), ([2, 9001], 1), ([300, 70], 0)] {
        let mut padded =
            |dtype| case.input(dtype, &[shape[0], shape[1] / 8 * 8 + 8]).sliced(1, 0, shape[1], 1);
        let (x, y, z) = (padded(Bf16), padded(Fp32), padded(Bf16));
        case.normalise(&x, &y, &[axis]);
        // The last element of these ends their memory.
        let (dense, bias) = (case.input(Fp16, &shape), case.input(Fp32, &shape[1..]));
        let picked = Expr::lookup(&dense, 1, Expr::coordinate(1, 2) - 1);
        case.map(&z, Expr::load(&x) + &dense + &bias + picked + Expr::position(&shape));
        let counts = case.per_row(Fp32, &shape, &[axis]);
        case.run(
            &shape,
            &[axis],
            &[(&counts, Expr::load(&x).sum() + Expr::constant(Scalar::F32(1.0)).sum())],
        );
    }
    let source = case.lowered(H100).unwrap().source;
    assert!(source.contains("load<8>") && source.contains(", valid);"));
    case.check(32.0);
}

#[test]
#[ignore = "needs CUDA"]
fn one_nan_reaches_a_maximum_and_a_minimum() {
    let mut case = Case::default();
    for place in [0, 4321, 9999] {
        let x = Expr::load(&case.given(Fp32, &[10_000], |i| if i == place { f64::NAN } else { i as f64 }));
        let (max, min) = (case.alloc(Fp32, &[]), case.alloc(Fp32, &[]));
        case.run(&[10_000], &[0], &[(&max, x.reduce(Reduce::Max)), (&min, x.reduce(Reduce::Min))]);
    }
    case.check(0.0);
}

#[test]
#[ignore = "needs CUDA"]
fn later_passes_see_earlier_reductions_also_in_place() {
    let mut case = Case::default();
    let shapes =
        [([9, 24], 1), ([3, 1001], 1), ([2, 4100], 1), ([1, 32_771], 1), ([40, 12], 0), ([1100, 20], 0)];
    for (shape, axis) in shapes {
        let (x, y) = (case.input(Fp32, &shape), case.alloc(Fp32, &shape));
        case.normalise(&x, &y, &[axis]);
        case.normalise(&x, &x, &[axis]);
    }
    let launches: Vec<usize> =
        case.lowered(H100).unwrap().dispatches.iter().step_by(2).map(Vec::len).collect();
    assert_eq!(launches, [1, 1, 1, 3, 1, 3]);
    case.check(32.0);
}

#[test]
#[ignore = "needs CUDA"]
fn an_element_that_many_points_load_is_updated_once() {
    let mut case = Case::default();
    let (count, x) = (case.input(Fp32, &[1]), case.input(Fp32, &[3001]));
    case.run(&[3001], &[], &[(&count, Expr::load(&count) + 1.0), (&x, Expr::load(&x) + &count)]);
    for (shape, axis) in [([4, 200], 1), ([900, 12], 0)] {
        let (x, y) = (case.input(Fp32, &shape), case.alloc(Fp32, &shape));
        let totals = case.input(Fp32, &if axis == 1 { [shape[0], 1] } else { [1, shape[1]] });
        let updated = Expr::load(&totals) + Expr::load(&x).sum();
        case.run(&shape, &[axis], &[(&totals, updated.clone())]);
        case.run(&shape, &[axis], &[(&y, Expr::load(&x) - &totals + &updated), (&totals, updated)]);
    }
    case.check(0.0);
}

fn many_parameters(sizes: impl Iterator<Item = usize>) -> Case {
    let mut case = Case::default();
    for size in sizes {
        let (master, gradient) = (case.input(Fp32, &[size]), Expr::load(&case.input(Fp16, &[size])));
        let (half, norm, count) = (case.alloc(Fp16, &[size]), case.alloc(Fp32, &[]), case.alloc(Int64, &[]));
        let updated = Expr::load(&master) - &gradient * 0.125;
        case.map(&master, &updated);
        case.map(&half, &gradient * 2.0);
        case.run(
            &[size],
            &[0],
            &[(&norm, (&gradient * &gradient).sum()), (&count, gradient.gt(0.0).to(Ty::Int).sum())],
        );
    }
    case.group();
    case
}

#[test]
#[ignore = "needs CUDA"]
fn a_group_runs_only_under_a_true_guard() {
    for open in [1.0, 0.0] {
        let mut case = many_parameters([1, 8, 20_000, 30, 64, 9001, 2048, 17_000].into_iter());
        case.guard = Some(case.given(Bool, &[], |_| open).buffer);
        case.check(0.0);
    }
}

#[test]
fn a_group_is_one_launch_whose_members_share_code() {
    let bodies = |count: usize| {
        let lowered = many_parameters((0..count).map(|index| 8 + 24 * index)).lowered(H100).unwrap();
        assert_eq!(lowered.dispatches[0].len(), 1);
        lowered.source.matches("void body_").count()
    };
    assert!(bodies(300) <= 4, "{} bodies", bodies(300));
}

#[test]
fn equal_layers_share_their_kernels() {
    let mut case = Case::default();
    for _ in 0..12 {
        let (x, y) = (case.alloc(Bf16, &[4096, 768]), case.alloc(Bf16, &[4096, 768]));
        case.normalise(&x, &y, &[1]);
    }
    assert_eq!(case.lowered(H100).unwrap().kernels.len(), 1);
}

#[test]
#[ignore = "needs CUDA"]
fn a_loop_may_have_more_operands_than_a_kernel_has_parameters() {
    let mut case = Case::default();
    let mut terms: Vec<Expr> = (0..512).map(|_| Expr::load(&case.input(Fp32, &[]))).collect();
    while terms.len() > 1 {
        terms = terms.chunks(2).map(|pair| &pair[0] + &pair[1]).collect();
    }
    case.output(Fp32, &[], &terms[0]);
    case.check(0.0);
}
