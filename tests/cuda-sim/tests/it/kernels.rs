//! Whole kernels that use memory spaces, calls, divergence and cooperation between threads.

use std::collections::HashSet;

use cudarc::driver::{DeviceRepr, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::support::{Gpu, isolated, on_each_architecture, random, shape};

#[test]
#[ignore = "needs CUDA"]
fn block_reduction_with_vector_loads_and_atomics() {
    on_each_architecture(|| {
        let gpu = Gpu::new();
        let kernel = gpu.kernel(
            r#"extern "C" __global__ void k(const int4* __restrict__ x, int* out) {
                __shared__ int partial[32];
                extern __shared__ int staged[];
                int t = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y, sum = 0;
                for (int i = blockIdx.y * threads + t; i < 1001; i += gridDim.y * threads) {
                    int4 v = x[i];
                    sum += v.x + v.y + v.z + v.w;
                }
                staged[t] = sum;
                __syncthreads();
                sum = staged[threads - 1 - t];
                for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
                if (t % 32 == 0) partial[t / 32] = sum;
                int odd = __syncthreads_count(t & 1);
                if (t >= 32) return;
                sum = t < threads / 32 ? partial[t] : 0;
                for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
                if (t == 7) { atomicAdd(out, sum); atomicMin(out + 1, -odd); atomicCAS(out + 2, 0, 5); }
            }"#,
        );
        let values: Vec<_> = random(3).take(4004).map(|bits| i32::from(bits as i16)).collect();
        let out = gpu.upload(&[0; 3]);
        let shape = LaunchConfig { grid_dim: (1, 3, 1), block_dim: (16, 6, 1), shared_mem_bytes: 96 * 4 };
        gpu.launch(&kernel, shape, &[&gpu.upload(&values), &out]).unwrap();
        assert_eq!(gpu.download(&out), [values.iter().sum(), -48, 5]);
    });
}

#[test]
#[ignore = "needs CUDA"]
fn warp_collectives_respect_masks_and_segments() {
    on_each_architecture(|| {
        let gpu = Gpu::new();
        let kernel = gpu.kernel(
            r#"extern "C" __global__ void k(unsigned* out) {
                __shared__ unsigned ring[32];
                unsigned t = threadIdx.x, half = t < 16 ? 0xffff : 0xffff0000;
                out += t * 8;
                out[0] = __shfl_up_sync(~0u, t, 3, 8);
                out[1] = __shfl_sync(half, t, 2, 16);
                out[2] = __ballot_sync(half, t % 3 == 0);
                out[3] = __any_sync(half, t == 20) + 2 * __all_sync(half, t != 20);
                out[4] = __match_any_sync(~0u, t / 4);
                if (t & 1) out[5] = __shfl_xor_sync(0xaaaaaaaa, t, 2); else out[5] = __activemask() >> t & 1;
                ring[t] = t * t;
                __syncwarp();
                out[6] = ring[(t + 1) % 32];
            #if __CUDA_ARCH__ >= 800
                out[7] = __reduce_max_sync(half, t);
            #else
                out[7] = t | 15;
            #endif
            }"#,
        );
        let out = gpu.unwritten::<u32>(256);
        gpu.launch(&kernel, shape(1, 32), &[&out]).unwrap();
        for (t, found) in (0..).zip(gpu.download(&out).chunks(8)) {
            let expected = [
                if t % 8 < 3 { t } else { t - 3 },
                t / 16 * 16 + 2,
                0x4924_9249 & 0xffff << (t / 16 * 16),
                if t < 16 { 2 } else { 1 },
                15 << (t / 4 * 4),
                if t % 2 == 1 { t ^ 2 } else { 1 },
                ((t + 1) % 32u32).pow(2),
                t | 15,
            ];
            assert_eq!(found, expected, "lane {t}");
        }
    });
}

#[test]
#[ignore = "needs CUDA"]
fn calls_tables_and_struct_parameters() {
    #[repr(C)]
    struct Table {
        flag: u8,
        weights: [i64; 200],
    }
    // SAFETY: it has the layout of the kernel's `Table`.
    unsafe impl DeviceRepr for Table {}

    on_each_architecture(|| {
        let gpu = Gpu::new();
        let kernel = gpu.kernel(
            r#"struct Table { bool flag; long long weights[200]; };
            struct Pair { char small; double large; };
            __constant__ short primes[5] = {2, 3, -5, 7};
            __device__ int squares[3] = {1, 4, 9};
            __device__ int* last = squares + 2;
            __noinline__ __device__ Pair bump(Pair pair, int* anywhere) {
                if (pair.small & 1) return pair;
                return {char(pair.small + 1), pair.large + *anywhere};
            }
            extern "C" __global__ void k(short bias, const __grid_constant__ Table direct, Table copied, long long* out) {
                __shared__ int cells[40];
                int t = threadIdx.x, collatz[12], steps = 0;
                for (int n = t + 1; n != 1; n = n % 2 ? 3 * n + 1 : n / 2) collatz[steps++ % 12] = n;
                cells[t] = 100;
                Pair pair = bump({char(t), 0.0}, t % 4 ? cells + t : last);
                if (steps) pair.large += bump({0, 0.0}, collatz + (steps - 1) % 12).large;
                out[t] = bias + direct.flag + direct.weights[5 * t] + copied.weights[t] + primes[t % 5]
                    + pair.small + (int)pair.large + 1000 * steps;
            }"#,
        );
        let table = Table { flag: 1, weights: std::array::from_fn(|index| (index as i64) << 33) };
        let out = gpu.unwritten::<i64>(40);
        let mut launch = gpu.stream.launch_builder(&kernel);
        // SAFETY: the arguments match the kernel.
        unsafe { launch.arg(&-3i16).arg(&table).arg(&table).arg(&out).launch(shape(1, 40)) }.unwrap();
        for (t, found) in (0i64..).zip(gpu.download(&out)) {
            let collatz =
                std::iter::successors(Some(t + 1), |n| Some(if n % 2 == 1 { 3 * n + 1 } else { n / 2 }));
            let steps = collatz.take_while(|&n| n != 1).count() as i64;
            let pair = (t | 1) + [9, 0, 100, 0][t as usize % 4] + if steps > 0 { 2 } else { 0 };
            assert_eq!(found, -2 + ((6 * t) << 33) + [2, 3, -5, 7, 0][t as usize % 5] + pair + 1000 * steps);
        }
    });
}

#[test]
#[ignore = "needs CUDA"]
fn plain_ptx_with_a_branch_table_and_eight_wide_stores() {
    let ptx = ".version 9.0 .target sm_75 .address_size 64
        .visible .entry k(.param .u64 out) {
            .reg .b32 %r<2>; .reg .b64 %rd<2>; .reg .pred p, q;
            ld.param.u64 %rd0, [out];
            mov.u32 %r0, %tid.x;
            mad.wide.u32 %rd1, %r0, 32, %rd0;
            mov.u32 %r1, 10;
            cases: .branchtargets one, done, two;
            brx.idx %r0, cases;
            two: add.u32 %r1, %r1, 1;
            one: add.u32 %r1, %r1, 1;
            done: setp.eq.u32 p|q, %r0, 1;
            @!q neg.s32 %r1, %r1;
            st.global.L1::no_allocate.v8.b32 [%rd1], {%r1, 1, 2, 3, 4, 5, 6, %r0};
        }";
    let gpu = Gpu::new();
    let kernel = gpu.context.load_module(Ptx::from_src(ptx)).unwrap().load_function("k").unwrap();
    let out = gpu.unwritten::<i32>(24);
    gpu.launch(&kernel, shape(1, 3), &[&out]).unwrap();
    let expected = [(11, 0), (-10, 1), (12, 2)].map(|(first, last)| [first, 1, 2, 3, 4, 5, 6, last]);
    assert_eq!(gpu.download(&out), expected.as_flattened());
}

#[test]
#[ignore = "needs CUDA"]
fn neighbouring_halves_and_a_common_flag_are_not_races() {
    let gpu = Gpu::new();
    let kernel = gpu.kernel(
        r#"extern "C" __global__ void k(short* x, short* flag) {
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            x[i] += 1;
            __syncthreads();
            x[i ^ 33] *= 2;
            *flag = 1;
        }"#,
    );
    let (x, flag) = (gpu.upload(&[4i16; 128]), gpu.upload(&[0]));
    gpu.launch(&kernel, shape(2, 64), &[&x, &flag]).unwrap();
    assert_eq!((gpu.download(&x), gpu.download(&flag)), (vec![10; 128], vec![1]));
}

#[test]
#[ignore = "needs CUDA"]
fn blocks_run_once_each_in_orders_that_follow_the_seed() {
    let orders = |seed| {
        isolated(&[("CUDA_SIM_SEED", seed)], || {
            let gpu = Gpu::new();
            let kernel = gpu.kernel(
                r#"extern "C" __global__ void k(unsigned* turns, unsigned* order) {
                    order[atomicAdd(turns, 1)] = blockIdx.x;
                }"#,
            );
            let order = |blocks: u32| {
                let order = gpu.unwritten(blocks as usize);
                gpu.launch(&kernel, shape(blocks, 1), &[&gpu.upload(&[0u32]), &order]).unwrap();
                gpu.download(&order)
            };
            for blocks in [1, 2, 16, 17, 1000] {
                let mut found = order(blocks);
                eprintln!("{found:?}");
                found.sort_unstable();
                assert!(found.into_iter().eq(0..blocks));
            }
            assert_eq!((0..100).map(|_| order(3)).collect::<HashSet<_>>().len(), 6);
        })
    };
    let first = orders("1");
    assert!(first == orders("1") && first != orders("2"));
}
