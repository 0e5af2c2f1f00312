//! What the log says of kernels, whether they run or are only recorded.

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as MULTIPROCESSORS;
use cudarc::driver::{DeviceRepr, LaunchConfig, PushKernelArg};
use serde_json::json;

use crate::support::{Gpu, logged, members, shape, status};

#[test]
#[ignore = "needs CUDA"]
fn a_kernel_that_ran_gives_its_distinct_bytes_and_flops() {
    let events = logged(&[], || {
        let gpu = Gpu::new();
        let kernel = gpu.matrix_kernel(
            r#"extern "C" __global__ void k(float* x, float* y) {
                __shared__ float4 s[32];
                int t = threadIdx.x, i = blockIdx.x * 32 + t;
                copy(s + t, x + 4 * t, t < 10 ? 16 : 0);
                wait_all();
                float sum = product(t, t, t, s[t].x + x[t / 2]).x + ((volatile float*)x)[100];
                ((short*)y)[i] = sum;
                __syncthreads();
                ((short*)y)[i ^ 2] += 1;
                atomicAdd(x + 200 + t % 3, 1);
                ((volatile float*)y)[60] = 1;
            }"#,
        );
        let (x, y) = (gpu.upload(&[1f32; 256]), gpu.unwritten(64));
        for blocks in [3, 1] {
            gpu.launch(&kernel, shape(blocks, 32), &[&x, &y]).unwrap();
        }
        gpu.stream.synchronize().unwrap();
    });
    // In words: 40 copied, one volatile each way, three atomics, and 16 of `y` for each block.
    let counts =
        |blocks| json!(["k", 4 * (44 + 16 * blocks), 4 * (4 + 16 * blocks), blocks * 2 * 16 * 8 * 8]);
    assert_eq!(
        members(&events, "kernel_ran", &["name", "read", "written", "mma"]),
        json!([counts(3), counts(1)])
    );
    assert_eq!(members(&events, "kernel_ran", &["parameters"]), members(&events, "kernel", &["parameters"]));
}

#[test]
#[ignore = "needs CUDA"]
fn recording_checks_and_logs_a_launch_but_runs_and_stores_nothing() {
    #[repr(C)]
    struct Triple([u32; 3]);
    // SAFETY: it has the layout of the kernel's `uint3`.
    unsafe impl DeviceRepr for Triple {}

    let events = logged(&[("CUDA_SIM_RECORD", "1")], || {
        let gpu = Gpu::new();
        assert_eq!(gpu.context.attribute(MULTIPROCESSORS).unwrap(), 132);
        let kernel = gpu.kernel(
            r#"__device__ int table[2] = {1, 2};
            extern "C" __global__ void k(short a, uint3 b, int* out) {
                __shared__ int s[50];
                volatile int stack[100];
                s[a] = stack[b.x] = table[b.z];
                __syncthreads();
                out[-1] = stack[b.y] + s[b.y];
            }"#,
        );
        let mut huge = gpu.stream.alloc_zeros::<u8>(79 << 30).unwrap();
        assert_eq!(status(gpu.stream.alloc_zeros::<u8>(2 << 30)), 2);
        let launch = |shape| {
            let mut launch = gpu.stream.launch_builder(&kernel);
            // SAFETY: the arguments match the kernel.
            unsafe { launch.arg(&-1i16).arg(&Triple([1, 2, 3])).arg(&7u64).launch(shape) }
        };
        launch(LaunchConfig { shared_mem_bytes: 1000, ..shape(1 << 30, 64) }).unwrap();
        assert_eq!(status(launch(shape(1, 1025))), 1);
        gpu.stream.memcpy_htod(&[5; 4], &mut huge.slice_mut(..4)).unwrap();
        let mut back = [9; 4];
        gpu.stream.memcpy_dtoh(&huge.slice(..4), &mut back).unwrap();
        assert_eq!(back, [0; 4]);
    });
    let launch = json!([[[0xffff], [2u64 << 32 | 1, 3], [7]], 400, 1200]);
    assert_eq!(members(&events, "kernel", &["parameters", "local_bytes", "shared_bytes"]), json!([launch]));
    assert!((8..=32).contains(&members(&events, "kernel", &["registers"])[0][0].as_u64().unwrap()));
    assert_eq!(members(&events, "memset", &["bytes"]), json!([[79u64 << 30]]));
    assert_eq!(members(&events, "h2d", &["bytes"]), json!([[4]]));
    assert_eq!(members(&events, "kernel_ran", &[]), json!([]));
}
