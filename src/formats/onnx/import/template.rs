//! Translates a model again for inputs of other sizes.

use std::sync::Arc;

use super::Dims;
use super::axes::{Axis, axes};
use crate::error::Result;
use crate::formats::onnx::Model;
use crate::ir::{Program, Shapes, Specialise, State, Template};

struct Resizable {
    model: Model,
    /// The size that each symbolic axis had in the first translation, unless it stayed open.
    first: Dims,
}

impl Model {
    /// Lets `program`, a translation, follow other sizes, if it has fixed that of any symbolic axis.
    pub(super) fn attach_template(&self, program: &mut Program) {
        let mut first = Dims::default();
        for input in self.fed_inputs() {
            let sizes = program.main.ty(input.name()).into_iter().flat_map(|ty| &ty.shape);
            for (axis, &size) in axes(input).into_iter().flatten().zip(sizes) {
                if let (Axis::Symbol(name), Ok(size)) = (axis, usize::try_from(size)) {
                    first.given.insert(name, size);
                }
            }
        }
        if !first.given.is_empty() {
            let template = Template(Arc::new(Resizable { model: self.clone(), first }));
            program.sizing.source = Some((template, Shapes::new()));
        }
    }
}

impl Specialise for Resizable {
    fn specialise(&self, shapes: &Shapes, state: State) -> Result<Program> {
        let mut dims = self.first.clone();
        // The first input that has an axis decides its size, so it comes last here.
        for input in Vec::from_iter(self.model.fed_inputs()).into_iter().rev() {
            let given = shapes.get(input.name()).into_iter().flatten();
            for (axis, &size) in axes(input).into_iter().flatten().zip(given) {
                if let Axis::Symbol(name) = axis {
                    dims.given.entry(name).and_modify(|known| *known = size);
                }
            }
        }
        let mut program = self.model.translate_graph(&dims)?;
        program.take_state(state);
        Ok(program)
    }
}
