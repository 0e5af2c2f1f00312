//! Reports what a machine has of CUDA, without opening a GPU.

use super::cublas::Cublas;
use super::cudnn::Cudnn;
use super::driver::{Driver, NO_DRIVER, NO_GPU};
use super::library::Version;
use super::nvrtc::Nvrtc;
use crate::error::Result;

/// One thing that running on CUDA needs.
#[derive(Debug, Clone)]
pub(crate) struct Finding {
    /// `CUDA driver`, `GPU 0`, `NVRTC`, `cuBLAS` or `cuDNN`.
    pub name: String,
    /// What was found; or what is wrong and how to fix it.
    pub outcome: Result<String>,
}

/// CUDA can be used if no finding is an error.
pub(crate) fn probe() -> Vec<Finding> {
    let finding = |name: &str, outcome| Finding { name: name.to_owned(), outcome };
    let driver = Driver::get();
    let supported = driver.as_ref().map_or(Version::NEWEST, |driver| driver.version);
    let (nvrtc, cublas) = (Nvrtc::get(supported), Cublas::get(supported));

    let mut findings =
        vec![finding("CUDA driver", driver.clone().map(|_| format!("supports CUDA {supported}")))];
    if let Ok(driver) = driver {
        // With no GPU at all, asking for the first gives the explanation.
        for ordinal in 0..driver.gpu_count().unwrap_or(0).max(1) {
            let described = driver.gpu(ordinal).and_then(|gpu| {
                if let Ok(nvrtc) = nvrtc {
                    nvrtc.architecture_for(&gpu)?;
                }
                Ok(format!("{}, sm_{}, {} MiB", gpu.name, gpu.sm, gpu.memory_bytes >> 20))
            });
            findings.push(finding(&format!("GPU {ordinal}"), described));
        }
    }
    findings.push(finding(
        "NVRTC",
        nvrtc.map(|found| format!("{} ({})", found.version, found.file.path.display())),
    ));
    let cudnn = Cudnn::get(cublas.as_ref().map_or(supported, |found| found.version));
    findings.push(finding(
        "cuBLAS",
        cublas.map(|found| format!("{} ({})", found.version, found.file.path.display())),
    ));
    let cudnn = cudnn.map(|found| format!("{} ({})", found.version, found.file.path.display()));
    findings.push(finding("cuDNN", cudnn.or_else(|missing| Ok(format!("optional; {missing}")))));
    findings
}

/// Whether there is an NVIDIA GPU, usable or not.
pub(crate) fn has_gpu() -> bool {
    let Err(error) = Driver::get().and_then(|driver| driver.gpu(0)) else { return true };
    if error.message.starts_with(NO_DRIVER) {
        // The kernel's module lists its GPUs even in a container that was not given the driver's library.
        return std::fs::read_dir("/proc/driver/nvidia/gpus").is_ok_and(|mut gpus| gpus.next().is_some());
    }
    !error.message.starts_with(NO_GPU)
}
