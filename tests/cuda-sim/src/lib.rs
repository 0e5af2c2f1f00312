//! A stand-in for the CUDA driver, cuBLAS, cuDNN and NCCL that interprets PTX and checks every memory access.
//!
//! A module goes from `cubin` through `ptx` (syntax) and `decode` (lowering) to `exec`. `api` holds the
//! exported C functions, which queue work on a `stream`.

mod api;
mod context;
mod convolution;
mod cubin;
mod cudnn;
mod decode;
mod exec;
mod float;
mod gemm;
mod memory;
mod module;
mod ptx;
mod ranks;
mod settings;
mod stats;
mod status;
mod stream;
mod work;
