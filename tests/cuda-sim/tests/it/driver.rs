//! Devices, streams, graphs, limits and the event log.

use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, DriverError, LaunchConfig};
use serde_json::json;

use crate::support::{Gpu, cubin, isolated, logged, members, shape, status};

const DOUBLE: &str =
    r#"extern "C" __global__ void __launch_bounds__(256) k(int* x) { x[threadIdx.x] *= 2; }"#;

pub fn capture(gpu: &Gpu, body: impl FnOnce()) -> Result<CudaGraph, DriverError> {
    gpu.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    body();
    gpu.stream.end_capture(CUgraphInstantiate_flags(0)).map(Option::unwrap)
}

#[test]
#[ignore = "needs CUDA"]
fn settings_shape_the_machine() {
    isolated(&[("CUDA_SIM_SM", "86"), ("CUDA_SIM_DEVICES", "2"), ("CUDA_SIM_MEMORY", "1000")], || {
        assert_eq!(status(CudaContext::new(2)), 101);
        let gpu = Gpu::on(CudaContext::new(1).unwrap());
        let held = gpu.unwritten::<u8>(600);
        assert_eq!((gpu.sm, gpu.context.mem_get_info().unwrap()), (86, (400, 1000)));
        assert_eq!(status(gpu.stream.alloc_zeros::<u8>(401)), 2);
        drop(held);
        gpu.stream.alloc_zeros::<u8>(1000).unwrap();
        let load = |options| gpu.context.load_module(cubin(DOUBLE, options));
        assert_eq!(status(load(&["-arch=sm_80", "-lineinfo"]).unwrap().load_function("absent")), 500);
        assert_eq!(status(load(&["-arch=sm_75", "-lineinfo"])), 209);
        assert_eq!(status(load(&["-arch=sm_86"])), 200);
    });
}

#[test]
#[ignore = "needs CUDA"]
fn no_device_fails_initialisation() {
    isolated(&[("CUDA_SIM_DEVICES", "0")], || {
        let error = CudaContext::new(0).unwrap_err();
        assert_eq!(error.error_name().unwrap(), c"CUDA_ERROR_NO_DEVICE");
    });
}

#[test]
#[ignore = "needs CUDA"]
fn launch_limits_are_enforced() {
    let gpu = Gpu::new();
    let (kernel, x) = (gpu.kernel(DOUBLE), gpu.upload(&[1; 256]));
    let fine = shape(1, 256);
    let tall = LaunchConfig { grid_dim: (1, 65536, 1), ..fine };
    for bad in [shape(0, 1), shape(1, 257), tall, LaunchConfig { shared_mem_bytes: 49153, ..fine }] {
        assert_eq!(status(gpu.launch(&kernel, bad, &[&x])), 1);
    }
    gpu.launch(&kernel, fine, &[&x]).unwrap();
    assert_eq!(gpu.download(&x), [2; 256]);
    assert!((4..32).contains(&kernel.num_regs().unwrap()));
    let large = r#"struct S { int v[1025]; }; extern "C" __global__ void k(S s) {}"#;
    assert_eq!(status(gpu.context.load_module(cubin(large, &["-arch=sm_90", "-lineinfo"]))), 218);
}

#[test]
#[ignore = "needs CUDA"]
fn streams_are_ordered_only_by_events() {
    let gpu = Gpu::new();
    let (kernel, x, other) = (gpu.kernel(DOUBLE), gpu.upload(&[1]), gpu.context.new_stream().unwrap());
    let timed = Some(CUevent_flags::CU_EVENT_DEFAULT);
    let start = gpu.stream.record_event(timed).unwrap();
    start.synchronize().unwrap();
    gpu.launch(&kernel, shape(1, 1), &[&x]).unwrap();
    let end = gpu.stream.record_event(timed).unwrap();
    assert_eq!(other.clone_dtoh(&x).unwrap(), [1]);
    other.wait(&end).unwrap();
    assert_eq!(other.clone_dtoh(&x).unwrap(), [2]);
    assert!(start.elapsed_ms(&end).unwrap() > 0.0);
}

#[test]
#[ignore = "needs CUDA"]
fn threads_share_the_primary_context() {
    std::thread::scope(|scope| {
        for seed in 1..5 {
            scope.spawn(move || {
                let gpu = Gpu::on(CudaContext::new(0).unwrap());
                let kernel = gpu.kernel(DOUBLE);
                for _ in 0..50 {
                    let x = gpu.upload(&[seed; 200]);
                    let graph = capture(&gpu, || gpu.launch(&kernel, shape(1, 200), &[&x]).unwrap()).unwrap();
                    graph.launch().unwrap();
                    assert_eq!(gpu.download(&x), [2 * seed; 200]);
                }
            });
        }
    });
}

#[test]
#[ignore = "needs CUDA"]
fn a_capture_refuses_syncs_allocations_and_outside_events() {
    let gpu = Gpu::new();
    let outside = gpu.stream.record_event(None).unwrap();
    let refused: [(&dyn Fn() -> u32, u32); 4] = [
        (&|| status(gpu.stream.synchronize()), 900),
        (&|| status(gpu.context.synchronize()), 900),
        (&|| status(gpu.stream.alloc_zeros::<u8>(1)), 900),
        (&|| status(gpu.stream.wait(&outside)), 905),
    ];
    for (call, expected) in refused {
        assert_eq!(status(capture(&gpu, || assert_eq!(call(), expected))), 901);
    }
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    assert_eq!(status(gpu.context.default_stream().begin_capture(mode)), 900);
    gpu.stream.begin_capture(mode).unwrap();
    let end = || status(gpu.stream.end_capture(CUgraphInstantiate_flags(0)));
    assert_eq!(std::thread::scope(|scope| scope.spawn(end).join().unwrap()), 908);
}

#[test]
#[ignore = "needs CUDA"]
fn a_graph_that_outlives_its_buffer_faults() {
    let gpu = Gpu::new();
    let (kernel, x) = (gpu.kernel(DOUBLE), gpu.upload(&[1]));
    let graph = capture(&gpu, || gpu.launch(&kernel, shape(1, 1), &[&x]).unwrap()).unwrap();
    drop(x);
    graph.launch().unwrap();
    assert_eq!(status(gpu.stream.synchronize()), 700);
}

#[test]
#[ignore = "needs CUDA"]
fn a_replayed_graph_reads_pinned_memory_afresh_and_is_logged() {
    let events = logged(&[], || {
        let gpu = Gpu::new();
        let (kernel, mut x) = (gpu.kernel(DOUBLE), gpu.unwritten::<i32>(1));
        // SAFETY: the memory is written before it is read, and only while the stream is idle.
        unsafe {
            let pinned = cudarc::driver::result::malloc_host(4, 0).unwrap().cast::<i32>();
            let graph = capture(&gpu, || {
                gpu.stream.memcpy_htod(std::slice::from_raw_parts(pinned, 1), &mut x).unwrap();
                gpu.launch(&kernel, shape(1, 1), &[&x]).unwrap();
            });
            let graph = graph.unwrap();
            graph.upload().unwrap();
            for value in [3, 4] {
                pinned.write(value);
                graph.launch().unwrap();
                assert_eq!(gpu.download(&x), [2 * value]);
            }
        }
    });
    let kinds: Vec<_> = events.iter().map(|event| event["event"].as_str().unwrap()).collect();
    let step = ["graph_launch", "h2d", "kernel", "d2h", "sync", "kernel_ran"];
    assert_eq!(kinds[..13], [&["alloc"][..], &step, &step].concat());
    let launch = json!(["k", [1, 1, 1], [1, 1, 1], true]);
    assert_eq!(members(&events, "kernel", &["name", "grid", "block", "in_graph"]), json!([launch, launch]));
    assert_eq!(members(&events, "d2h", &["bytes", "in_graph"]), json!([[4, false], [4, false]]));
}
