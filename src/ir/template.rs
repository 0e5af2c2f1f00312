//! Models whose inputs may change size from batch to batch.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use super::{DType, Program, Tensor};
use crate::collections::HashMap;
use crate::error::Result;

/// The shape of each input, by name.
pub(crate) type Shapes = BTreeMap<String, Vec<usize>>;

/// A model whose sizes are still open, with the passes that it goes through. It gives a program for each batch shape.
///
/// A [`Program`] remembers the template that it came from, and a `Session` asks that for another program when a batch
/// has other sizes. An ONNX model with symbolic axes has one without being told.
#[derive(Clone)]
pub struct Template(pub(crate) Arc<dyn Specialise>);

pub(crate) trait Specialise: Send + Sync + RefUnwindSafe {
    fn specialise(&self, shapes: &Shapes, state: State) -> Result<Program>;
}

/// Where the values of a program's persistables are.
#[derive(Clone, Copy)]
pub(crate) enum State<'a> {
    /// The program is to come with them. These add to the model's own.
    Weights(&'a BTreeMap<String, Tensor>),
    /// A session has them already.
    #[cfg_attr(not(feature = "run"), expect(dead_code, reason = "only a session has state"))]
    Held(&'a Arc<Held>),
}

/// What a program must agree with to run over a session's state.
#[derive(Debug, Default)]
pub(crate) struct Held {
    pub dtypes: HashMap<String, DType>,
    /// As [`Sizing::unfit`], since such a program comes without weights.
    pub unfit: HashMap<String, f64>,
}

/// What a program knows of its other sizes. No file stores it, and comparisons ignore it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Sizing {
    /// The template, and the shapes that it was asked for.
    pub source: Option<(Template, Shapes)>,
    /// Set if the program is for a session that runs already.
    pub held: Option<Arc<Held>>,
    /// The largest magnitude in each frozen weight that the rewrite's half type cannot hold.
    pub unfit: HashMap<String, f64>,
}

impl Template {
    pub(crate) fn specialise(&self, shapes: &Shapes, state: State) -> Result<Program> {
        let mut program = self.0.specialise(shapes, state)?;
        program.sizing.source = Some((self.clone(), shapes.clone()));
        Ok(program)
    }

    #[cfg(feature = "run")]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[cfg(feature = "run")]
impl Program {
    /// Whether no axis that the program fixes has another size. A wrong rank is left to the check of the data.
    pub(crate) fn takes(&self, shapes: &Shapes) -> bool {
        shapes.iter().all(|(name, given)| {
            let declared = self.main.ty(name).filter(|ty| ty.shape.len() == given.len());
            declared.is_none_or(|ty| {
                ty.shape.iter().zip(given).all(|(&size, &it)| size < 0 || size as usize == it)
            })
        })
    }

    /// Anyone may edit a program, and its template knows only of pipelines. `again` is what that gives for its sizes.
    pub(crate) fn require_unedited(&self, again: &Self) -> Result<()> {
        // A NaN in an attribute is unequal to itself.
        let same = |(one, other): (&super::Op, &super::Op)| {
            one == other || format!("{one:?}") == format!("{other:?}")
        };
        let facts = |it: &Self| {
            let frozen = it.params().filter(|var| var.stop_gradient).count();
            (it.main.ops.len(), it.loss.clone(), it.outputs.clone(), frozen)
        };
        if facts(self) == facts(again) && self.main.ops.iter().zip(&again.main.ops).all(same) {
            return Ok(());
        }
        Err(crate::error::Error::program(
            "the batch has other sizes than the program, which has been edited since it was read and so cannot follow \
             them; make every change through a `Pipeline`, or give all batches the same sizes",
        ))
    }
}

impl fmt::Debug for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Template").finish_non_exhaustive()
    }
}

impl PartialEq for Sizing {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

pub(crate) fn shapes_of(tensors: &BTreeMap<String, Tensor>) -> Shapes {
    tensors.iter().map(|(name, tensor)| (name.clone(), tensor.shape().to_vec())).collect()
}
