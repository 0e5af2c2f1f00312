//! Planted faults. Each must fail the next sync and name the kernel, the thread and the instruction.

use cudarc::nvrtc::Ptx;

use crate::support::{Gpu, isolated, shape, status};

/// Runs the body on two blocks of 64 threads, with 126 floats in `x` and 128 unwritten ones in `y`.
fn run(body: &str, expected_status: u32) {
    let gpu = Gpu::new();
    let kernel = gpu.matrix_kernel(&format!(
        r#"extern "C" __global__ void k(float* x, float* y) {{
            __shared__ __align__(16) float s[64], after[64];
            int t = threadIdx.x, i = blockIdx.x * 64 + t;
            {body}
        }}"#
    ));
    let (x, y) = (gpu.upload(&[1f32; 126]), gpu.unwritten(128));
    gpu.launch(&kernel, shape(2, 64), &[&x, &y]).unwrap();
    assert_eq!(status(gpu.stream.synchronize()), expected_status);
    assert_eq!(status(gpu.stream.alloc_zeros::<u8>(1)), expected_status, "a fault should be sticky");
}

fn assert_mentions(report: &str, parts: &[&str]) {
    for part in parts {
        assert!(report.contains(part), "no `{part}` in: {report}");
    }
}

macro_rules! faults {
    ($($name:ident: $body:literal, $status:literal, $parts:expr;)*) => {$(
        #[test]
        #[ignore = "needs CUDA"]
        fn $name() {
            let report = isolated(&[], || run($body, $status));
            assert_mentions(&report, &["kernel `k`"]);
            assert_mentions(&report, &$parts);
        }
    )*};
}

faults! {
    out_of_bounds_write: "x[i] = 2;", 700,
        ["block (1,0,0), thread (62,0,0)", "st.global", "out-of-bounds", "offset 504 of an allocation of 504"];
    vector_over_read: "if (i < 32) ((float4*)y)[i] = ((float4*)x)[i];", 700,
        ["thread (31,0,0)", "ld.global.v4", "out-of-bounds access of 16 bytes"];
    misaligned_vector_load: "if (i == 5) *(float4*)y = *(float4*)(x + 2);", 716,
        ["thread (5,0,0)", "ld.global.v4", "misaligned"];
    uninitialised_read: "if (i != 9) y[i] = 0; __syncthreads(); if (i < 64) x[t] = y[i ^ 1];", 719,
        ["thread (8,0,0)", "ld.global", "uninitialised read at offset 36"];
    missing_barrier_before_a_read: "s[t] = t; y[i] = s[t % 32];", 719,
        ["thread (32,0,0)", "ld.shared", "data race in shared memory: thread 0 wrote"];
    shuffle_from_an_exited_lane: "if (t >= 20) return; y[i] = __shfl_down_sync(~0u, x[t], 4);", 719,
        ["thread (16,0,0)", "shfl.sync.down", "lane 20, which has exited"];
    missing_barrier_before_a_write: "s[t] = t; __syncthreads(); y[i] = s[0]; if (t == 63) s[0] = 7;
        __syncthreads(); y[i] += s[t];", 719,
        ["thread (63,0,0)", "st.shared", "data race in shared memory"];
    missing_warp_barrier: "s[t] = t; y[i] = s[t ^ 1];", 719, ["thread (0,0,0)", "ld.shared", "thread 1 wrote"];
    shared_memory_of_the_last_block: "if (atomicAdd(x, 1) < 65) s[t] = t; __syncthreads(); y[i] = s[t];", 719,
        ["ld.shared", "uninitialised"];
    overrun_into_the_next_shared_array: "s[t] = after[t] = t; __syncthreads(); y[i] = s[t + 1] + after[t];", 700,
        ["thread (63,0,0)", "ld.shared", "out-of-bounds"];
    race_between_blocks: "y[i] = x[0]; if (atomicAdd(x + 1, 1) == 128) x[0] = 3;", 719,
        ["thread (63,0,0)", "st.global", "data race in global memory", "another block"];
    shift_in_place: "if (i < 32) x[i] = x[i + 1] + t;", 719, ["st.global", "data race in global memory"];
    shuffle_that_others_skip: "if (t < 8) y[i] = __shfl_sync(~0u, x[t], 0); __syncthreads(); x[t] = 1;", 719,
        ["thread (0,0,0)", "shfl.sync", "deadlock"];

    product_in_part_of_a_warp: "if (t >= 48) return; y[i] = product(t, t, t, 0).x;", 719,
        ["thread (32,0,0)", "mma.sync", "whole warp, and lane 16 takes no part"];
    tile_load_that_others_skip: "s[t] = t; __syncthreads(); if (t) y[i] = tile(s); __syncthreads(); y[i] += 1;", 719,
        ["thread (1,0,0)", "ldmatrix", "deadlock"];
    misaligned_tile_row: "s[t] = t; __syncthreads(); y[i] = tile(s + 2 * t);", 716,
        ["thread (1,0,0)", "ldmatrix", "misaligned access of 16 bytes"];
    tile_row_out_of_bounds: "s[t] = t; __syncthreads(); y[i] = tile(s + 4 * t + 36);", 700,
        ["thread (7,0,0)", "ldmatrix", "out-of-bounds"];
    unwritten_tile_row: "if (t != 23) s[t] = t; __syncthreads(); y[i] = tile(s + 4 * t);", 719,
        ["thread (5,0,0)", "ldmatrix", "uninitialised"];
    tile_overwritten_with_no_barrier: "s[t] = t; __syncthreads(); y[i] = tile(s + t % 8 * 4 + t / 32 * 32);
        if (t == 40) s[9] = 1;", 719, ["thread (40,0,0)", "st.shared", "thread 2 read"];
    read_before_the_wait: "if (t < 16) copy(s + 4 * t, x); commit(); __syncthreads(); y[i] = tile(s + 4);", 719,
        ["thread (0,0,0)", "ldmatrix", "thread 1 has not waited for its cp.async"];
    write_before_the_wait: "if (t == 3) { copy(s, x); s[2] = 1; wait_all(); y[i] = s[0]; }", 719,
        ["thread (3,0,0)", "st.shared", "has not waited"];
    wait_that_spares_the_group: "if (t == 3) { copy(s, x); commit(); copy(s + 4, x); commit(); wait<1>();
        y[i] = s[0]; y[i + 1] = s[4]; }", 719, ["ld.shared", "has not waited for its cp.async to offset 16"];
    wait_with_no_commit: "if (t == 3) { copy(s, x); wait<0>(); y[i] = s[0]; }", 719, ["ld.shared", "has not waited"];
    wait_by_another_thread: "if (t == 3) copy(s, x); commit(); if (t != 3) wait<0>(); __syncthreads(); y[i] = s[0];",
        719, ["ld.shared", "thread 3 has not waited"];
    barrier_before_the_wait: "if (t == 3) copy(s, x); __syncthreads(); wait_all(); if (t == 40) y[i] = s[0];", 719,
        ["thread (40,0,0)", "ld.shared", "data race in shared memory: thread 3 wrote"];
    copy_over_what_others_read: "s[t] = t; __syncthreads(); y[i] = s[t]; if (t == 40) copy(s, x);", 719,
        ["thread (40,0,0)", "cp.async", "data race in shared memory: thread 3 read"];
    copy_past_the_source: "if (t < 16) copy(s + 4 * t, x + 124, t);", 700, ["thread (9,0,0)", "cp.async", "out-of-bounds"];
    copy_past_the_destination: "if (t < 17) copy(s + 4 * t, x);", 700, ["thread (16,0,0)", "cp.async", "shared array"];
    misaligned_copy: "if (t < 16) copy(s + 4 * t, x + 2 * t);", 716, ["thread (1,0,0)", "cp.async", "misaligned"];
    copy_of_unwritten_bytes: "if (t < 16) copy(s + 4 * t, y, t);", 719, ["thread (1,0,0)", "cp.async", "uninitialised"];
    source_longer_than_the_copy: "if (t < 16) copy(s + 4 * t, x, t + 2);", 719, ["thread (15,0,0)", "src-size of 17"];
    copy_that_races_for_its_source: "if (t == 0) x[i] = 2; if (t == 40) copy(s, x + i - 40);", 719,
        ["thread (40,0,0)", "cp.async", "data race in global memory"];
    source_changed_before_the_wait: "if (t == 4) { copy(s, x + i); x[i] = 2; wait_all(); }", 719,
        ["thread (4,0,0)", "cp.async.wait_all", "source of a cp.async changed"];
}

#[test]
#[ignore = "needs CUDA"]
fn copies_carry_unwritten_bytes_along_until_the_host_reads_them() {
    let report = isolated(&[], || {
        let gpu = Gpu::new();
        let (mut source, mut copy) = (gpu.unwritten::<u8>(9), gpu.upload(&[0u8; 10]));
        gpu.stream.memcpy_htod(&[7u8; 6], &mut source.slice_mut(..6)).unwrap();
        gpu.stream.memcpy_dtod(&source, &mut copy.slice_mut(1..)).unwrap();
        assert_eq!(gpu.stream.clone_dtoh(&copy.slice(..7)).unwrap(), [0, 7, 7, 7, 7, 7, 7]);
        assert_eq!(status(gpu.stream.clone_dtoh(&copy)), 719);
    });
    assert_mentions(&report, &["d2h: uninitialised read at offset 7"]);
}

#[test]
#[ignore = "needs CUDA"]
fn unknown_instructions_are_refused_at_load() {
    let report = isolated(&[], || {
        let gpu = Gpu::new();
        for instruction in ["frob.b32 r, r", "add.shiny.s32 r, r, r", "add.s32 r, r", "mov.b32 r, %clock"] {
            let ptx = format!(".version 9.0 .target sm_75 .entry k() {{ .reg .b32 r; {instruction}; }}");
            assert_eq!(status(gpu.context.load_module(Ptx::from_src(ptx))), 218);
        }
    });
    assert_mentions(
        &report,
        &["`frob.b32 r, r`: unsupported", "modifier `.shiny`", "3 operands", "`%clock`"],
    );
}

#[test]
#[ignore = "needs CUDA"]
fn instructions_are_refused_on_too_old_a_target() {
    let gpu = Gpu::new();
    let cases = [
        ("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {r,r,r,r}, {r,r,r,r}, {r,r}, {r,r,r,r}", 75, 80),
        ("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {r,r,r,r}, {r,r}, {r}, {r,r,r,r}", 75, 80),
        ("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {r,r,r,r}, {r,r}, {r}, {r,r,r,r}", 70, 75),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r}, [r]", 70, 75),
        ("cp.async.wait_all", 75, 80),
    ];
    for (instruction, too_old, oldest) in cases {
        let load = |sm| {
            let ptx = format!(".version 9.0 .target sm_{sm} .entry k() {{ .reg .b32 r; {instruction}; }}");
            gpu.context.load_module(Ptx::from_src(ptx))
        };
        assert_eq!(status(load(too_old)), 218);
        load(oldest).unwrap();
    }
}
