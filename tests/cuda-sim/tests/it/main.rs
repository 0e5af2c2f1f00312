//! Tests of the stand-in, through the real cudarc and NVRTC. Run them under `scripts/cuda-sim`.

mod arithmetic;
mod cublaslt;
mod cudnn;
mod driver;
mod faults;
mod gemm;
mod kernels;
mod log;
mod matrix;
mod support;
mod triton;
