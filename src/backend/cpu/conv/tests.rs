//! Holds convolution against the reference device, to the bit, on small integers.

use super::{Conv, Method};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::matmul::tests::{FLOATS, Guarded, Random, encode, pools, reference};
use crate::backend::cpu::thread_pool::ThreadPool;
use crate::ir::DType;
use crate::kernel::{self, BufferId, ConvTarget, Kernel, View};

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    taps: usize,
    stride: usize,
    dilation: usize,
    padding: [usize; 2],
}

impl Axis {
    fn centred(size: usize, taps: usize, stride: usize) -> Self {
        Self { size, taps, stride, dilation: 1, padding: [taps / 2; 2] }
    }

    fn outputs(&self) -> usize {
        let padded = self.size + self.padding[0] + self.padding[1];
        padded.saturating_sub((self.taps - 1) * self.dilation + 1) / self.stride + 1
    }
}

/// Checks all three targets. The channels are those of one group.
fn check(
    random: &mut Random,
    [batch, groups, inputs, outputs]: [usize; 4],
    axes: [Axis; 2],
    pools: &[ThreadPool],
) {
    let [down, across] = axes;
    let shapes = [
        [batch, down.size, across.size, groups * inputs],
        [groups * outputs, inputs, down.taps, across.taps],
        [batch, down.outputs(), across.outputs(), groups * outputs],
    ];
    let values = shapes.map(|shape| random.integers(shape.iter().product()));
    for (target, written) in [(ConvTarget::Input, 0), (ConvTarget::Filter, 1), (ConvTarget::Output, 2)] {
        let kernel = |dtype| {
            let [x, filter, y] = [0, 1, 2].map(|index| View::dense(BufferId(index), dtype, &shapes[index]));
            let (stride, dilation) = (axes.map(|axis| axis.stride), axes.map(|axis| axis.dilation));
            kernel::Conv {
                target,
                x,
                filter,
                y,
                stride,
                dilation,
                groups,
                padding: axes.map(|axis| axis.padding[0]),
            }
        };
        let exact = reference(Kernel::Conv(kernel(DType::Fp64)), &values, written);
        for dtype in FLOATS {
            let (kernel, expected) = (kernel(dtype), encode(dtype, &exact));
            let mut buffers = values.each_ref().map(|values| Guarded::new(dtype, values));
            for isa in Isa::available() {
                let threads = &pools[random.up_to(pools.len()) - 1];
                let conv = Conv::new(&kernel, isa, threads.count());
                let mut workspace = Guarded::poisoned(conv.workspace_bytes());
                buffers[written] = Guarded::poisoned(expected.len());
                let [x, filter, y] = buffers.each_mut().map(Guarded::start);
                // SAFETY: the buffers have the sizes that the views and the plan ask for.
                unsafe { conv.run(x, filter, y, workspace.start(), threads) };
                workspace.checked();
                assert!(
                    buffers[written].checked() == expected,
                    "{isa:?}, {} threads: {kernel:?}",
                    threads.count()
                );
            }
        }
    }
}

#[test]
fn random_geometries_match_the_reference() {
    let (mut random, pools) = (Random(1), pools());
    for _ in 0..120 {
        let axes = [(); 2].map(|()| Axis {
            size: random.up_to(9),
            taps: random.pick(&[1, 1, 2, 3, 3, 5]),
            stride: random.pick(&[1, 1, 2, 3]),
            dilation: random.pick(&[1, 1, 2, 3]),
            padding: [random.up_to(4) - 1, random.up_to(4) - 1],
        });
        let channels = match random.up_to(4) {
            1 => [1 + random.up_to(70), 1, 1],
            2 => [1 + random.up_to(3), random.up_to(5), random.up_to(5)],
            _ => [1, random.up_to(20), random.up_to(20)],
        };
        let sizes = [random.up_to(3), channels[0], channels[1], channels[2]];
        check(&mut random, sizes, axes, &pools);
    }
}

#[test]
fn layers_of_many_bands_blocks_and_tasks_match_the_reference() {
    let (mut random, pools) = (Random(2), pools());
    let layers = [
        // Batch, groups, inputs and outputs; then size, taps and stride.
        ([3, 1, 3, 16], [37, 3, 1]),
        ([2, 1, 3, 5], [45, 7, 2]),
        ([3, 1, 8, 17], [51, 3, 2]),
        ([19, 1, 16, 18], [7, 3, 1]),
        ([1, 1, 151, 147], [4, 3, 1]),
        ([5, 1, 256, 20], [8, 1, 2]),
        ([4, 1, 33, 70], [13, 1, 1]),
        ([3, 4, 6, 8], [19, 3, 1]),
        ([3, 150, 1, 1], [25, 3, 2]),
        ([2, 37, 1, 1], [30, 7, 1]),
    ];
    for (sizes, [size, taps, stride]) in layers {
        check(&mut random, sizes, [Axis::centred(size, taps, stride); 2], &pools);
    }
}

#[test]
fn each_kind_of_layer_gets_its_method() {
    let method = |target, groups: usize, taps: usize| {
        let [x, filter, y] = [[2, 9, 9, 32], [32, 32 / groups, taps, taps], [2, 9, 9, 32]]
            .map(|shape| View::dense(BufferId(0), DType::Bf16, &shape));
        let (stride, dilation, padding) = ([1; 2], [1; 2], [taps / 2; 2]);
        Conv::new(&kernel::Conv { target, x, filter, y, stride, dilation, groups, padding }, Isa::detect(), 2)
            .method
    };
    for target in [ConvTarget::Output, ConvTarget::Input, ConvTarget::Filter] {
        assert!(matches!(method(target, 1, 1), Method::Pointwise(_)));
        assert!(matches!(method(target, 32, 3), Method::Depthwise(_)));
        assert!(matches!(method(target, 4, 3), Method::Correlation(_) | Method::FilterGradient(_)));
    }
}
