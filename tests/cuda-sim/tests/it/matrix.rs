//! The forms of the tensor-core instructions, and of their companions, that the Triton kernels lack.

use cudarc::driver::LaunchConfig;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as OPT_IN;

use crate::support::{Gpu, HALVES, random, shape, status};

#[test]
#[ignore = "needs CUDA"]
fn a_product_of_depth_eight_after_the_lanes_have_parted() {
    let gpu = Gpu::new();
    let kernel = gpu.matrix_kernel(
        r#"extern "C" __global__ void k(const uint4* x, float* out) {
            __shared__ uint4 rows[24];
            int t = threadIdx.x;
            if (t < 24) { copy(rows + t, x + t); wait_all(); }
            __syncwarp();
            unsigned upper, lower;
            asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                : "=r"(upper), "=r"(lower) : "r"(t < 16 ? shared(rows + t) : 1));
            float4 d = product(upper, lower, tile(rows + 16 + t), 0.5f);
            ((float2*)out)[t] = {d.x, d.y};
            ((float2*)out)[t + 32] = {d.z, d.w};
        }"#,
    );
    let x: Vec<_> = random(1).take(24 * 8).map(|bits| f32::from(bits as i8)).collect();
    let (input, out) = (gpu.upload(&HALVES[1].encode(&x)), gpu.unwritten::<u16>(256));
    gpu.launch(&kernel, shape(1, 32), &[&input, &out]).unwrap();
    for (at, found) in gpu.download(&out).chunks(2).enumerate() {
        let dot: f32 = (0..8).map(|k| x[at / 8 * 8 + k] * x[(16 + at % 8) * 8 + k]).sum();
        assert_eq!(f32::from_bits(u32::from(found[1]) << 16 | u32::from(found[0])), dot + 0.5);
    }
}

#[test]
#[ignore = "needs CUDA"]
fn short_sources_are_filled_with_zeros_in_opted_in_shared_memory() {
    let gpu = Gpu::new();
    let kernel = gpu.matrix_kernel(
        r#"extern "C" __global__ void k(const char* x, uint4* out) {
            extern __shared__ uint4 pool[];
            int t = threadIdx.x;
            uint4* mine = pool + 6000 + 2 * t;
            copy(mine, t ? x : nullptr, t);
            commit();
            asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0;"
                "cp.async.ca.shared::cta.global.L2::128B [%0 + 16], [%1], 8, p;"
                "cp.async.ca.shared.global [%0 + 24], [%1 + 8], 4, !p;"
                "cp.async.ca.shared.global [%0 + 28], [%1 + 4], 4; }" :: "r"(shared(mine)), "l"(x), "r"(t & 1) : "memory");
            commit();
            wait<1>();
            out[2 * t] = mine[0];
            wait<0>();
            out[2 * t + 1] = mine[1];
        }"#,
    );
    let x: Vec<u8> = (1..=15).collect();
    let (input, out) = (gpu.upload(&x), gpu.unwritten(16 * 32));
    let large = LaunchConfig { shared_mem_bytes: 6032 * 16, ..shape(1, 16) };
    assert_eq!(status(gpu.launch(&kernel, large, &[&input, &out])), 1);
    kernel.set_attribute(OPT_IN, 6032 * 16).unwrap();
    gpu.launch(&kernel, large, &[&input, &out]).unwrap();
    for (t, found) in gpu.download(&out).chunks(32).enumerate() {
        let chosen = if t % 2 == 0 { [&x[..8], &[0; 4]] } else { [&[0; 8], &x[8..12]] };
        assert_eq!(found, [&x[..t], &[0; 16][t..], chosen[0], chosen[1], &x[4..8]].concat(), "thread {t}");
    }
}

#[test]
#[ignore = "needs CUDA"]
fn the_scalar_instructions_of_a_softmax() {
    let gpu = Gpu::new();
    let kernel = gpu.kernel(
        r#"extern "C" __global__ void k(const float* x, float* out) {
            float a = x[threadIdx.x], b = x[threadIdx.x ^ 1];
            unsigned* pairs = (unsigned*)(out += 6 * threadIdx.x);
            asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[0]) : "f"(a), "f"(b));
            asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pairs[1]) : "f"(a), "f"(b));
            asm("max.NaN.f32 %0, %1, %2;" : "=f"(out[2]) : "f"(a), "f"(b));
            asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(out[3]) : "f"(a));
            asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(out[4]) : "f"(a));
            asm("rcp.approx.f32 %0, %1;" : "=f"(out[5]) : "f"(a));
        }"#,
    );
    let x = [0.3, -7.7, f32::NAN, 1.0, f32::NEG_INFINITY, -130.0, 70000.0, 0.0];
    let out = gpu.unwritten(6 * x.len());
    gpu.launch(&kernel, shape(1, x.len() as u32), &[&gpu.upload(&x), &out]).unwrap();
    let near = |found: f32, exact: f32| {
        found == exact || (found / exact - 1.0).abs() < 3e-7 || found.is_nan() && exact.is_nan()
    };
    for (t, found) in gpu.download(&out).chunks(6).enumerate() {
        let (a, b) = (x[t], x[t ^ 1]);
        for (half, pair) in HALVES.iter().zip(found) {
            let bits = |value: f32| if value.is_nan() { 0x7fff } else { u32::from((half.bits)(value)) };
            assert_eq!(pair.to_bits(), bits(a) << 16 | bits(b));
        }
        let largest = if (a + b).is_nan() { f32::NAN } else { a.max(b) };
        let expected = [largest, if a < -126.0 { 0.0 } else { a.exp2() }, 1.0 / a, 1.0 / a];
        assert!(found[2..].iter().zip(expected).all(|(&found, exact)| near(found, exact)), "{a}: {found:?}");
    }
}
