//! Translates a model to a program, each node exactly or not at all.
//!
//! A node that cannot be translated becomes an unknown op that says why. Its results keep their dtypes even where
//! their sizes are lost, so the nodes behind it can still be given a precision.

mod axes;
mod limits;
mod nodes;
pub(super) mod order;
mod outline;
#[cfg(feature = "run")]
mod rows;
mod template;
mod walk;
mod weights;

pub(crate) use axes::Dims;

use std::sync::Arc;

use self::axes::Symbols;
use self::walk::Translation;
use super::Model;
use super::dtypes::Dtypes;
use super::wire::damaged;
use crate::collections::HashMap;
use crate::error::{Error, Result};
use crate::formats::import::size::Size;
use crate::ir::{Dialect, Op, Program};
use crate::setting::setting_at;

const OLDEST_OPSET: i64 = 11;
/// Sizes to try for axes that have none: one that suits most models, an image's side, and a single step.
const STAND_INS: [usize; 3] = [32, 224, 1];

impl Model {
    /// Values keep their names, and each op remembers its node. A folded node leaves no op.
    pub fn translate(&self, dims: &Dims) -> Result<Program> {
        let inlined = self.inlined()?;
        let model = inlined.fed_from(dims);
        let mut program = model.translate_graph(dims)?;
        model.attach_template(&mut program);
        Ok(program)
    }

    /// Translates it again with the inputs of `earlier`, for batches of one size, now that the types of some
    /// untranslated results are known. What was set in `earlier` since it was read is kept.
    #[cfg(feature = "run")]
    pub fn translate_supplied(
        &self,
        earlier: &Program,
        batch: usize,
        supplied: axes::Supplied,
    ) -> Result<Program> {
        let mut model = Self::clone(&*self.inlined()?);
        model.graph.initializer.retain(|tensor| earlier.data().all(|var| var.name != tensor.name()));
        let mut dims = Dims { supplied, ..Dims::default() };
        for input in model.fed_inputs() {
            let sizes = earlier.main.ty(input.name()).into_iter().flat_map(|ty| &ty.shape);
            for (axis, &size) in axes::axes(input).into_iter().flatten().zip(sizes) {
                if let axes::Axis::Symbol(name) = axis {
                    dims.given.insert(name, usize::try_from(size).unwrap_or(batch));
                }
            }
        }
        let mut program = model.translate_graph(&dims)?;
        (program.loss, program.outputs) = (earlier.loss.clone(), earlier.outputs.clone());
        for (name, weight) in &mut program.weights {
            earlier.weights.get(name).into_iter().for_each(|set| weight.clone_from(set));
        }
        for var in program.main.vars_mut() {
            var.stop_gradient |= earlier.main.var(&var.name).is_some_and(|var| var.stop_gradient);
        }
        Ok(program)
    }

    fn translate_graph(&self, dims: &Dims) -> Result<Program> {
        if self.opset < OLDEST_OPSET {
            let fix = "export it with a later one, or convert it with onnx.version_converter";
            let message =
                format!("it has opset {}, and halfpass reads {OLDEST_OPSET} and later; {fix}", self.opset);
            return Err(Error::file(&self.path, message));
        }
        let order =
            order::sorted(&self.graph, false).map_err(|message| Error::file(&self.path, damaged(message)))?;
        let mut dims = dims.clone();
        self.size_from_data(&mut dims)?;
        let open = self.open_axes(&dims)?;
        let named =
            |batch: bool| Vec::from_iter(open.iter().filter(|it| *it.1 == batch).map(|it| it.0.as_str()));
        let (batch_axes, other_axes) = (named(true), named(false));
        if !other_axes.is_empty() && !dims.stand_ins {
            return Err(self.needs_sizes("only the batch axis of its inputs can stay open", &other_axes));
        }
        let dtypes = Dtypes::of(self);
        let attempt = |batch: Size, other: usize| {
            let given = dims.given.iter().map(|(name, &size)| (name.clone(), fixed(size)));
            let rest = open
                .iter()
                .map(|(name, &is_batch)| (name.clone(), if is_batch { batch } else { fixed(other) }));
            Translation::of(self, &dtypes, &order, &Symbols::from_iter(given.chain(rest)), &dims.supplied)
        };
        let mut stand_in = STAND_INS[0];
        let mut best = attempt(Size::BATCH, stand_in)?;
        for &size in &STAND_INS[1..] {
            if best.refused > 0 && !other_axes.is_empty() {
                let other = attempt(Size::BATCH, size)?;
                if other.refused < best.refused {
                    (best, stand_in) = (other, size);
                }
            }
        }
        if best.refused > 0 && !batch_axes.is_empty() {
            let other = attempt(fixed(dims.batch.unwrap_or(STAND_INS[0])), stand_in)?;
            if other.refused < best.refused {
                if dims.batch.is_none() && !dims.stand_ins {
                    return Err(self.needs_sizes("some of its nodes need a fixed batch size", &batch_axes));
                }
                best = other;
            }
        }
        self.mark_ops(&mut best.program);
        best.program.graph_limits = Some(Arc::new(limits::of(self, &dtypes, &best.program, best.counts)));
        Ok(best.program)
    }

    fn mark_ops(&self, program: &mut Program) {
        let types: HashMap<&str, &str> = self.nodes().map(|node| (node.name(), node.op_type())).collect();
        let places = self.places();
        let mut mark = |op: &mut Op| {
            op.origin.dialect = Dialect::Onnx;
            op.node_type = op.node.as_deref().and_then(|name| types.get(name)).map(|&kind| kind.to_owned());
            op.place = op.node.as_deref().and_then(|name| places.get(name)).cloned();
            op.unclamp();
        };
        program.main.ops.iter_mut().for_each(|op| op.visit_mut(&mut mark));
    }

    fn needs_sizes(&self, why: &str, axes: &[&str]) -> Error {
        let flags: String = axes
            .iter()
            .take(16)
            .map(|name| format!(" {}", setting_at("dim", format_args!("{name}=N"))))
            .collect();
        Error::setting(format!("{why}; give{flags}")).context(self.path.display())
    }
}

fn fixed(size: usize) -> Size {
    i64::try_from(size).unwrap_or(i64::MAX).into()
}
