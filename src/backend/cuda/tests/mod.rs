//! The CUDA back end against the reference device.
