//! Which copies of the driver and the libraries are found.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use super::run_with;
use crate::support::{Sandbox, root, source_files};

/// A file in the folders that `scripts/cuda-sim` puts on the search path.
fn installed(name: &str) -> PathBuf {
    let folders = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    std::env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| path.exists()).expect(name)
}

fn folder_of(name: &str) -> String {
    installed(name).parent().unwrap().display().to_string()
}

/// A library that, like the toolkit's stub, calls itself `libcuda.so.1`. It can only answer `cuInit`.
fn fake_driver(sandbox: &Sandbox, path: &str, status: u32) {
    std::fs::create_dir_all(sandbox.path(path).parent().unwrap()).unwrap();
    sandbox.write("fake.c", format!("int cuInit(unsigned flags) {{ return {status}; }}"));
    let arguments = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "fake.c", "-o", path];
    assert!(Command::new("cc").args(arguments).current_dir(sandbox.path("")).status().unwrap().success());
}

#[test]
#[ignore = "needs CUDA"]
fn a_stub_never_hides_the_driver() {
    let sandbox = Sandbox::new();
    fake_driver(&sandbox, "stubs/libcuda.so", 34);
    std::fs::create_dir(sandbox.path("real")).unwrap();
    for name in ["libcuda.so.1", "libcublas.so"] {
        symlink(installed("libcuda.so"), sandbox.path("real").join(name)).unwrap();
    }
    let doctor = |folders: &str| {
        let folders = format!("{folders}:{}", folder_of("libnvrtc.so.13"));
        run_with(&sandbox, &[("LD_LIBRARY_PATH", &folders)], "doctor --device cuda")
    };
    doctor("real:stubs").ok().prints(&["cuda-sim sm_"]);
    doctor("stubs:real").ok().prints(&["cuda-sim sm_"]);
    symlink("libcuda.so", sandbox.path("stubs/libcuda.so.1")).unwrap();
    doctor("stubs:real").ok().prints(&["cuda-sim sm_"]);
    // Unless the machine has a driver of its own.
    if !std::fs::exists("/proc/driver/nvidia").unwrap() {
        doctor("stubs")
            .exits(1, &["no NVIDIA driver was found", "only the CUDA toolkit's stub (libcuda.so)"]);
    }
}

#[test]
#[ignore = "needs CUDA"]
fn the_stand_in_wins_over_an_installed_driver() {
    let sandbox = Sandbox::new();
    fake_driver(&sandbox, "system/libcuda.so.1", 0);
    let doctor = |folders: &str| run_with(&sandbox, &[("LD_LIBRARY_PATH", folders)], "doctor --device cuda");
    doctor("system").exits(1, &["the NVIDIA driver is too old: it lacks cuDriverGetVersion"]);
    let folders = format!("system:{}:{}", folder_of("libcuda.so"), folder_of("libnvrtc.so.13"));
    doctor(&folders).ok().prints(&["cuda-sim sm_"]);
}

#[test]
#[ignore = "needs CUDA"]
fn wheels_in_an_environment_that_is_only_on_the_path_compile_a_step() {
    let sandbox = Sandbox::with("cli");
    let wheel = sandbox.path("venv/lib/python3.12/site-packages/nvidia/cu13");
    for folder in [&wheel, &sandbox.path("venv/bin")] {
        std::fs::create_dir_all(folder).unwrap();
    }
    symlink(folder_of("libnvrtc.so.13"), wheel.join("lib")).unwrap();
    sandbox.write("venv/bin/python", "");
    let (driver, bin) = (folder_of("libcuda.so"), sandbox.path("venv/bin").display().to_string());
    let settings = [("LD_LIBRARY_PATH", &*driver), ("PATH", &bin), ("VIRTUAL_ENV", ""), ("CONDA_PREFIX", "")];
    let run = "run one.json --optimizer sgd --synthetic --steps 1 --device cuda --json";
    assert_eq!(run_with(&sandbox, &settings, run).ok().summary()["applied"], 1);
}

#[test]
#[ignore = "needs CUDA"]
fn a_copy_of_cudnn_that_does_not_suit_hides_no_other() {
    let sandbox = Sandbox::new();
    let wheel = sandbox.path("venv/lib/python3.12/site-packages/nvidia/cudnn/lib");
    fake_driver(&sandbox, "first/libcudnn.so.9", 0);
    let path = format!("{}:{}", sandbox.path("first").display(), std::env::var("LD_LIBRARY_PATH").unwrap());
    let venv = sandbox.path("venv").display().to_string();
    std::fs::create_dir_all(&wheel).unwrap();
    symlink(installed("libcudnn.so.9"), wheel.join("libcudnn.so.9")).unwrap();
    let settings = [("LD_LIBRARY_PATH", &*path), ("VIRTUAL_ENV", &venv)];
    run_with(&sandbox, &settings, "doctor --device cuda").ok().prints(&["9.19 (", "nvidia/cudnn/lib"]);
}

/// cudarc would open a driver of its own choice, which may be a stub.
#[test]
fn only_one_file_takes_anything_from_cudarcs_driver() {
    let mut files = source_files(root().join("src"));
    files.retain(|file| std::fs::read_to_string(file).unwrap().contains("cudarc::driver"));
    assert_eq!(files, [root().join("src/backend/cuda/sys.rs")]);
}
