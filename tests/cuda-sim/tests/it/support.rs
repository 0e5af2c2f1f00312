use std::ffi::CString;
use std::process::Command;
use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DeviceRepr, DriverError, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::{self, Ptx};
use serde_json::Value;

const CHILD: &str = "CUDA_SIM_TEST_CHILD";

fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

/// Runs the calling test again in a process with these settings, where it runs `body` and exits.
/// Gives that process's stderr.
pub fn isolated<F: FnOnce()>(settings: &[(&str, &str)], body: F) -> String {
    if is_child() {
        body();
        println!("finished in isolation");
        std::process::exit(0);
    }
    // The closure's type is named after the test that defines it.
    let test = std::any::type_name::<F>().trim_start_matches("it::").trim_end_matches("::{{closure}}");
    let output = Command::new(std::env::current_exe().unwrap())
        .args([test, "--exact", "--include-ignored", "--nocapture"])
        .env(CHILD, "1")
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("finished in isolation"),
        "{settings:?}: {stderr}"
    );
    stderr
}

/// Like `isolated`, but gives the events that the process logged.
pub fn logged<F: FnOnce()>(settings: &[(&str, &str)], body: F) -> Vec<Value> {
    let test = std::any::type_name::<F>();
    let log = format!("{}/{test}-{}.jsonl", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    if !is_child() {
        std::fs::write(&log, "").unwrap();
    }
    isolated(&[settings, &[("CUDA_SIM_STATS", &log)]].concat(), body);
    let text = std::fs::read_to_string(&log).unwrap();
    std::fs::remove_file(log).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// These members of every event of one kind.
pub fn members(events: &[Value], kind: &str, names: &[&str]) -> Value {
    let chosen = events.iter().filter(|event| event["event"] == kind);
    chosen.map(|event| names.iter().map(|name| event[name].clone()).collect::<Value>()).collect()
}

pub fn on_each_architecture(body: impl Fn() + Copy) {
    for sm in ["75", "90", "100"] {
        isolated(&[("CUDA_SIM_SM", sm)], body);
    }
}

pub fn cubin(source: &str, options: &[&str]) -> Ptx {
    let source = CString::new(source).unwrap();
    let program = nvrtc::result::create_program(&source, None).unwrap();
    // SAFETY: the program is alive, and the buffer has the size that NVRTC asked for.
    unsafe {
        if nvrtc::result::compile_program(program, options).is_err() {
            let log = nvrtc::result::get_program_log(program).unwrap();
            panic!("{}", log.iter().map(|&byte| byte as u8 as char).collect::<String>());
        }
        let mut size = 0;
        nvrtc::sys::nvrtcGetCUBINSize(program, &mut size).result().unwrap();
        let mut bytes = vec![0u8; size];
        nvrtc::sys::nvrtcGetCUBIN(program, bytes.as_mut_ptr().cast()).result().unwrap();
        nvrtc::result::destroy_program(program).unwrap();
        Ptx::from_binary(bytes)
    }
}

pub fn shape(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 }
}

/// The status code of a call that must fail.
pub fn status<T>(result: Result<T, DriverError>) -> u32 {
    result.err().expect("the call should fail").0 as u32
}

pub struct Gpu {
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
    pub sm: i32,
}

impl Gpu {
    /// A context of its own, so that one test's faults and captures do not reach another.
    pub fn new() -> Self {
        Self::on(CudaContext::new_non_primary(0, 0).unwrap())
    }

    pub fn on(context: Arc<CudaContext>) -> Self {
        assert!(context.name().unwrap().starts_with("cuda-sim"), "run this under scripts/cuda-sim");
        // SAFETY: the tests order their streams themselves.
        unsafe { context.disable_event_tracking() };
        let (major, minor) = context.compute_capability().unwrap();
        Self { stream: context.new_stream().unwrap(), context, sm: major * 10 + minor }
    }

    /// Compiles the source and gives its kernel `k`.
    pub fn kernel(&self, source: &str) -> CudaFunction {
        let image = cubin(source, &[&format!("-arch=sm_{}", self.sm), "-lineinfo", "-default-device"]);
        self.context.load_module(image).unwrap().load_function("k").unwrap()
    }

    /// The same, for source that calls the functions of `matrix.cuh`.
    pub fn matrix_kernel(&self, source: &str) -> CudaFunction {
        self.kernel(&[include_str!("matrix.cuh"), source].concat())
    }

    pub fn upload<T: DeviceRepr>(&self, values: &[T]) -> CudaSlice<T> {
        self.stream.clone_htod(values).unwrap()
    }

    pub fn download<T: DeviceRepr>(&self, values: &CudaSlice<T>) -> Vec<T> {
        self.stream.clone_dtoh(values).unwrap()
    }

    pub fn unwritten<T: DeviceRepr>(&self, len: usize) -> CudaSlice<T> {
        // SAFETY: the stand-in reports any read of these bytes.
        unsafe { self.stream.alloc(len) }.unwrap()
    }

    pub fn launch<T>(
        &self,
        kernel: &CudaFunction,
        shape: LaunchConfig,
        buffers: &[&CudaSlice<T>],
    ) -> Result<(), DriverError> {
        let mut launch = self.stream.launch_builder(kernel);
        for &buffer in buffers {
            launch.arg(buffer);
        }
        // SAFETY: each test passes one buffer for every parameter.
        unsafe { launch.launch(shape) }.map(drop)
    }
}

/// A 16-bit format.
#[derive(Clone, Copy)]
pub struct Half {
    pub name: &'static str,
    pub bits: fn(f32) -> u16,
    /// The largest relative error of one rounding.
    pub rounding_error: f32,
}

pub const HALVES: [Half; 2] = [
    Half { name: "bf16", bits: |value| half::bf16::from_f32(value).to_bits(), rounding_error: 1.0 / 256.0 },
    Half { name: "fp16", bits: |value| half::f16::from_f32(value).to_bits(), rounding_error: 1.0 / 2048.0 },
];

impl Half {
    pub fn encode(self, values: &[f32]) -> Vec<u16> {
        values.iter().copied().map(self.bits).collect()
    }
}

/// A seeded stream of random bits (SplitMix64).
pub fn random(mut state: u64) -> impl Iterator<Item = u64> {
    std::iter::repeat_with(move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    })
}
