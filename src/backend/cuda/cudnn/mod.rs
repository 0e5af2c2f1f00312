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

use self::handle::Dnn;
use super::Cuda;
use super::trial::Vetted;
use crate::collections::HashMap;
use crate::error::Result;
use crate::kernel::{Dispatch, Kernel};

/// The convolutions that cuDNN runs, each with the bytes of workspace that it needs.
pub(super) type Workspaces = HashMap<Convolution, usize>;

/// cuDNN is slow to load, so it waits for the first convolution.
#[derive(Default)]
pub(super) enum Convolver {
    #[default]
    Unopened,
    Missing,
    Open(Vetted<Dnn>),
}

impl Convolver {
    /// `pointers` are those of the input, the filter, the output and the workspace.
    pub fn enqueue(&self, convolution: &Convolution, pointers: [u64; 4]) -> Result<()> {
        let Self::Open(cudnn) = self else { unreachable!("only an open cuDNN is given convolutions") };
        cudnn.enqueue(convolution, pointers)
    }
}

impl Cuda {
    /// Plans and checks those of the convolutions in `dispatches` that are new.
    pub(super) fn plan_convolutions(&mut self, dispatches: &[Dispatch]) -> Result<Workspaces> {
        let suitable = dispatches.iter().filter_map(|dispatch| match &dispatch.kernel {
            Kernel::Conv(conv) if self.paths.cudnn => Convolution::of(conv, self.target.sm),
            _ => None,
        });
        let suitable: Vec<Convolution> = suitable.collect();
        if suitable.is_empty() {
            return Ok(Workspaces::default());
        }
        let mut convolver = std::mem::take(&mut self.convolver);
        if matches!(convolver, Convolver::Unopened) {
            let library = Cudnn::get(self.cublas.version);
            convolver = match library.and_then(|library| Dnn::new(library, &self.context, &self.stream)) {
                Ok(dnn) => Convolver::Open(Vetted::new(dnn)),
                Err(error) => {
                    self.notes.push(format!("convolutions run on halfpass's own kernels: {error}"));
                    Convolver::Missing
                }
            };
        }
        let workspaces = match &mut convolver {
            Convolver::Open(cudnn) => self.vet(cudnn, &suitable),
            _ => Ok(Workspaces::default()),
        };
        self.convolver = convolver;
        workspaces
    }
}
