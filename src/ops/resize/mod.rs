//! Resizing and sampling.

mod affine;
mod interpolate;
mod sample;

use super::OpDef;

pub(super) fn defs() -> Vec<OpDef> {
    interpolate::defs().into_iter().chain(sample::defs()).chain([affine::def()]).collect()
}

/// The pieces of Keys' cubic kernel with `a = -0.75`, as coefficients from the highest power down:
/// for a distance of up to 1, and from there to 2.
const CUBIC: [[f64; 4]; 2] = [[1.25, -2.25, 0.0, 1.0], [-0.75, 3.75, -6.0, 3.0]];
