//! cuDNN, set up for one stream.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{
    CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_ATTR_OPERATIONGRAPH_HANDLE,
};
use cudarc::cudnn::sys::{cudnnBackendDescriptorType_t as Kind, cudnnHandle_t as Handle};

use super::super::driver::Context;
use super::super::stream::Stream;
use super::super::trial::{Library, Trial};
use super::api::{Cudnn, Descriptor};
use super::convolution::Convolution;
use super::plan::{Plan, variant_pack};
use crate::error::Result;

pub(in super::super) struct Dnn {
    library: &'static Cudnn,
    handle: Handle,
    context: Arc<Context>,
}

// SAFETY: a handle may move between threads, as long as only one uses it at a time.
unsafe impl Send for Dnn {}
// SAFETY: as above, for a plan's descriptors.
unsafe impl Send for Plan {}

impl Dnn {
    pub fn new(library: &'static Cudnn, context: &Arc<Context>, stream: &Stream) -> Result<Self> {
        let mut handle = null_mut();
        let no_capture = context.exclusive();
        // SAFETY: it writes one handle.
        let status = unsafe { (library.create)(&mut handle) };
        drop(no_capture);
        library.check(status, "start")?;
        let dnn = Self { library, handle, context: context.clone() };
        // SAFETY: both handles are alive.
        library.check(unsafe { (library.set_stream)(handle, stream.handle()) }, "start").map(|()| dnn)
    }
}

impl Library for Dnn {
    type Problem = Convolution;
    type Plan = Plan;

    const FAST_PATH: &str = "cudnn";

    fn title(&self) -> String {
        format!("cuDNN {}", self.library.version)
    }

    fn plan(&self, convolution: &Convolution) -> Result<(Plan, usize)> {
        // Finalizing a plan may load its kernels.
        let _no_capture = self.context.exclusive();
        let plan = Plan::new(self.library, convolution, |descriptor: Descriptor| match descriptor.kind {
            Kind::CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR => {
                descriptor.with(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, &[self.handle])
            }
            Kind::CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR => {
                descriptor.with(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, &[self.handle])
            }
            _ => Ok(descriptor),
        })?;
        let workspace_bytes = plan.workspace_bytes;
        Ok((plan, workspace_bytes))
    }

    fn trial(convolution: &Convolution) -> Trial {
        convolution.trial()
    }

    fn enqueue(&self, plan: &Plan, pointers: &[u64]) -> Result<()> {
        let pack = variant_pack(self.library, std::array::from_fn(|index| pointers[index]))?;
        // SAFETY: the handle and both descriptors are alive, and the addresses are used only on the GPU.
        let status = unsafe { (self.library.execute)(self.handle, plan.execution.raw, pack.raw) };
        self.library.check(status, "run a convolution")
    }

    fn discard(&self, plan: Plan) {
        self.context.release(|| drop(plan));
    }
}

impl Drop for Dnn {
    fn drop(&mut self) {
        // SAFETY: `new` created it.
        self.context.release(|| unsafe { (self.library.destroy)(self.handle) });
    }
}
