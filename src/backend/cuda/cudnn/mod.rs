//! Convolutions by cuDNN, where it is installed and passes its trial. `lower/conv.rs` does the others.

#[expect(unsafe_code, reason = "calls cuDNN")]
mod api;
mod convolution;
#[expect(unsafe_code, reason = "calls cuDNN")]
mod handle;
mod plan;
#[cfg(test)]
mod tests;

pub(super) use api::Cudnn;
pub(super) use convolution::Convolution;
pub(super) use handle::Dnn;

use super::Cuda;
use crate::collections::HashMap;
use crate::error::Result;
use crate::kernel::{Dispatch, Kernel};

/// The convolutions that cuDNN runs, each with the bytes of workspace that it needs.
pub(super) type Workspaces = HashMap<Convolution, usize>;

impl Cuda {
    /// Plans and checks those of the convolutions in `dispatches` that are new.
    pub(super) fn plan_convolutions(&mut self, dispatches: &[Dispatch]) -> Result<Workspaces> {
        let suitable = dispatches.iter().filter_map(|dispatch| match &dispatch.kernel {
            Kernel::Conv(conv) if self.paths.cudnn => Convolution::of(conv, self.target.sm),
            _ => None,
        });
        let suitable: Vec<Convolution> = suitable.collect();
        let open = |cuda: &Self| Dnn::new(Cudnn::get(cuda.cublas.version)?, &cuda.context, &cuda.stream);
        self.vet(|cuda| &mut cuda.cudnn, open, "convolutions", &suitable)
    }
}
