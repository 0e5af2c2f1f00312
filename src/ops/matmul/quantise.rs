//! Matmuls of operands that are scaled and rounded to 8 or 4 bits.
//!
//! A code times its block's scale is exact in bf16. So a device without such matmuls multiplies those values, sums in
//! fp32, and applies the tensors' own scales before the one rounding, as the hardware does.

use super::{contract, matrices, transpose};
use crate::ir::NarrowFormat::{E2M1, E4M3, E8M0};
use crate::ir::{DType, Factor, NarrowFormat, Product, Recipe, Tensor};
use crate::kernel::{
    Emitter, Expr, Fp8Matmul, Kernel, Matmul, QuantisedOperand, QuantisedProduct, Reduce, Ty, Unary, View,
};
use crate::ops::rounding::Noise;

const MX_BLOCK: usize = 32;
const NV_BLOCK: usize = 16;
/// Transformer Engine's signs, which go ahead of the Hadamard matrix.
const SIGNS: &[u8; NV_BLOCK] = b"+++-+------+-+--";
/// The axes of [`Quantiser::blocks`] along which elements share a scale.
const IN_BLOCK: [usize; 2] = [2, 4];

/// How one operand of one product is quantised.
#[derive(Clone)]
pub(super) struct Quantiser {
    pub recipe: Recipe,
    pub product: Product,
    pub factor: Factor,
    /// The magnitude that the tensor's scale is fixed for.
    pub amax: Option<f32>,
    /// Makes the rounding stochastic.
    pub noise: Option<Noise>,
}

/// An operand as `[batch, lines, summed axis]`, made ready for its scales.
struct Operand<'a> {
    quantiser: &'a Quantiser,
    /// Without repeats, padded with zeros to whole blocks, and rotated if the recipe says so.
    wide: View,
    /// What the whole tensor is multiplied by, if the recipe has such a scale.
    scale: Option<Expr>,
}

/// As a [`Matmul`] kernel, with quantised operands.
pub(super) fn multiply(emit: &mut Emitter, matmul: Matmul, quantisers: &[Quantiser; 2]) {
    let Matmul { a, b, out, .. } = &matmul;
    let sides = [a.clone(), transpose(b)];
    let operands = [0, 1].map(|side| quantisers[side].prepare(emit, &sides[side]));
    let factors = operands.each_ref().map(|operand| operand.scale.as_ref().map(|scale| 1.0 / scale));
    match factors {
        [Some(of_a), Some(of_b)]
            if emit.multiplies_fp8 && quantisers[0].recipe == Recipe::Fp8 && Fp8Matmul::suits(&matmul) =>
        {
            let codes = operands.each_ref().map(|operand| operand.dense_codes(emit));
            let scales = [of_a, of_b].map(|factor| {
                let scale = emit.alloc(DType::Fp32, &[]);
                emit.map(&scale, factor);
                scale
            });
            let formats = quantisers.each_ref().map(Quantiser::format);
            emit.kernels.push(Kernel::Fp8Matmul(Box::new(Fp8Matmul {
                codes,
                formats,
                scales,
                out: out.clone(),
            })));
        }
        factors => {
            let [left, right] = [0, 1].map(|side| {
                let values = operands[side].values(emit).sliced(1, 0, sides[side].shape[1], 1);
                values.broadcast(&[out.shape[0], values.shape[1], values.shape[2]])
            });
            let is_final = factors[0].is_none() && out.dtype != DType::Fp16;
            let sums = if is_final { out.clone() } else { emit.alloc(DType::Fp32, &out.shape) };
            let [a, b] = [left, transpose(&right)].map(|view| matrices(emit, &view, [&[0], &[1], &[2]]));
            emit.kernels.push(Kernel::Matmul(Matmul { a, b, out: sums.clone(), epilogue: None }));
            if !is_final {
                let sums = Expr::load(&sums);
                // The smaller goes first, or the sums might overflow on the way to a result that fits.
                emit.map(
                    out,
                    match factors {
                        [Some(one), Some(other)] => sums * one.min(&other) * one.max(&other),
                        _ => sums,
                    },
                );
            }
        }
    }
    let operands = operands.each_ref().map(Operand::described);
    emit.quantised.push(QuantisedProduct { product: quantisers[0].product, wide: matmul, operands });
}

impl Quantiser {
    fn format(&self) -> NarrowFormat {
        self.recipe.format(self.factor)
    }

    /// How many lines, and how many elements of each, share a scale.
    fn block(&self, summed: usize) -> [usize; 2] {
        match self.recipe {
            Recipe::Fp8 | Recipe::Fp8Row => [1, summed],
            Recipe::Mxfp8 => [1, MX_BLOCK],
            // A weight has squares, so that the backward pass sees the same numbers as the forward one.
            Recipe::Nvfp4 => [if self.factor == Factor::Weight { NV_BLOCK } else { 1 }, NV_BLOCK],
        }
    }

    /// `[batch, lines, summed axis]` with each of the last two cut into blocks.
    fn blocks(&self, view: &View) -> View {
        let [lines, len] = self.block(view.shape[2]);
        let (shape, by) = (&view.shape, &view.strides);
        View {
            shape: vec![shape[0], shape[1] / lines, lines, shape[2] / len, len],
            strides: vec![by[0], by[1] * lines, by[1], by[2] * len, by[2]],
            ..*view
        }
    }

    fn prepare(&self, emit: &mut Emitter, view: &View) -> Operand<'_> {
        let distinct = if view.strides[0] == 0 { view.sliced(0, 0, 1, 1) } else { view.clone() };
        let mut wide = padded(emit, &distinct, self.block(view.shape[2]));
        if (self.recipe, self.product) == (Recipe::Nvfp4, Product::WeightGrad) {
            wide = rotated(emit, &wide);
        }
        let top = match self.recipe {
            Recipe::Fp8 => Some(self.format().largest()),
            Recipe::Fp8Row | Recipe::Mxfp8 => None,
            Recipe::Nvfp4 => Some(E4M3.largest() * E2M1.largest()),
        };
        // A magnitude that is not finite gives a scale of 0 or NaN, and so a result that is not finite either.
        let scale = top.map(|top| {
            let amax = self.amax.map(|amax| Expr::from(f64::from(amax)).to(Ty::F32)).unwrap_or_else(|| {
                let amax = emit.alloc(DType::Fp32, &[]);
                emit.run(&wide.shape, &[0, 1, 2], &[(&amax, Expr::load(&wide).abs().reduce(Reduce::Max))]);
                Expr::load(&amax)
            });
            amax.equals(0.0).select(1.0, (f64::from(top) / &amax).min(f64::from(f32::MAX)))
        });
        Operand { quantiser: self, wide, scale }
    }
}

/// The scale of a block.
struct BlockScale {
    format: NarrowFormat,
    value: Expr,
}

impl Operand<'_> {
    /// The scale of the block that `parts` make up, if the recipe has blocks, and each part in the format's range.
    fn scaled(&self, parts: &[View]) -> (Option<BlockScale>, Vec<Expr>) {
        let values = Vec::from_iter(parts.iter().map(Expr::load));
        let magnitude = values[1..].iter().fold(values[0].abs(), |most, value| most.max(value.abs()));
        let (amax, top) = (magnitude.reduce(Reduce::Max), f64::from(self.quantiser.format().largest()));
        let times = |factor: &Expr| values.iter().map(|value| value * factor).collect();
        match (self.quantiser.recipe, &self.scale) {
            (Recipe::Fp8, Some(scale)) => (None, times(scale)),
            // Ties are common, so the order of these operations shows in the result.
            (_, Some(scale)) => {
                let value = (amax * (scale * (1.0 / top))).unary(Unary::Narrow(E4M3));
                let factor = (1.0 / (&value * (1.0 / scale))).min(f64::from(f32::MAX));
                (Some(BlockScale { format: E4M3, value }), times(&factor))
            }
            // Zeros would get a subnormal scale, which is slow. An infinity must not saturate, so it becomes a NaN.
            (_, None) => {
                let amax = amax.equals(0.0).select(1.0, &amax + &amax * 0.0);
                let value = (amax / top).unary(Unary::Narrow(E8M0));
                let scaled = values.iter().map(|element| element / &value).collect();
                (Some(BlockScale { format: E8M0, value }), scaled)
            }
        }
    }

    /// What the nearest number of the format is taken of.
    fn dithered(&self, scaled: &Expr, shape: &[usize]) -> Expr {
        let format = self.quantiser.format();
        let round =
            |noise: &Noise| noise.round(scaled, shape, format.mantissa_bits() as i32, format.min_exponent());
        self.quantiser.noise.as_ref().map_or_else(|| scaled.clone(), round)
    }

    fn described(&self) -> QuantisedOperand {
        let (blocks, format) = (self.quantiser.blocks(&self.wide), self.quantiser.format());
        let scaled = self.scaled(std::slice::from_ref(&blocks)).1.remove(0);
        let rounded = self.dithered(&scaled, &blocks.shape).unary(Unary::Narrow(format));
        QuantisedOperand {
            factor: self.quantiser.factor,
            format,
            blocks,
            in_block: IN_BLOCK,
            scaled,
            rounded,
        }
    }

    /// The codes under the tensor's one scale, with the summed axis fastest.
    fn dense_codes(&self, emit: &mut Emitter) -> View {
        let (blocks, codes) = (self.quantiser.blocks(&self.wide), emit.alloc(DType::Uint8, &self.wide.shape));
        let scaled = self.scaled(std::slice::from_ref(&blocks)).1.remove(0);
        let code = self.dithered(&scaled, &blocks.shape).unary(Unary::Encode(self.quantiser.format()));
        emit.map(&self.quantiser.blocks(&codes), code);
        codes
    }

    /// Each code times its block's scale, in bf16.
    fn values(&self, emit: &mut Emitter) -> View {
        let Quantiser { product, factor, .. } = *self.quantiser;
        let values = emit.alloc_like(DType::Bf16, &self.wide.shape, &self.wide);
        let (from, to) = (self.quantiser.blocks(&self.wide), self.quantiser.blocks(&values));
        if (product, factor) == (Product::WeightGrad, Factor::Input) {
            self.by_way_of_codes(emit, &from, &to);
            return values;
        }
        let (scale, scaled) = self.scaled(std::slice::from_ref(&from));
        let rounded = self.dithered(&scaled[0], &from.shape).unary(Unary::Narrow(self.quantiser.format()));
        match scale {
            Some(scale) => emit.run(&from.shape, &IN_BLOCK, &[(&to, rounded * scale.value)]),
            None => emit.map(&to, rounded),
        }
        values
    }

    /// A layer's input waits for the backward pass, so it is stored as codes, which a plan can make early.
    /// Of 4-bit codes, a byte has one from each half of a block.
    fn by_way_of_codes(&self, emit: &mut Emitter, from: &View, to: &View) {
        let format = self.quantiser.format();
        let count = if format == E2M1 { 2 } else { 1 };
        let len = from.shape[4] / count;
        let parts = |view: &View| Vec::from_iter((0..count).map(|part| view.sliced(4, part * len, len, 1)));
        let (from, to) = (parts(from), parts(to));
        let (shape, (scale, scaled)) = (&from[0].shape, self.scaled(&from));

        let bytes = emit.alloc_like(DType::Uint8, shape, &from[0]);
        let codes = scaled.iter().map(|value| value.unary(Unary::Encode(format)));
        let mut stores =
            Vec::from_iter(codes.reduce(|low, high| low + high * 16.0).map(|byte| (&bytes, byte)));
        let scale = scale.map(|scale| {
            (emit.alloc_like(DType::Uint8, &[shape[0], shape[1], 1, shape[3], 1], &bytes), scale)
        });
        stores.extend(scale.iter().map(|(to, scale)| (to, scale.value.unary(Unary::Encode(scale.format)))));
        emit.run(shape, if scale.is_some() { &IN_BLOCK } else { &[] }, &stores);

        let byte = Expr::load(&bytes).to(Ty::F32);
        let high = (&byte / 16.0).floor();
        let codes = if count == 2 { vec![&byte - &high * 16.0, high] } else { vec![byte] };
        let scale = scale.as_ref().map(|(codes, scale)| Expr::load(codes).unary(Unary::Decode(scale.format)));
        let value =
            |code: Expr| scale.iter().fold(code.unary(Unary::Decode(format)), |value, scale| value * scale);
        emit.run(shape, &[], &Vec::from_iter(to.iter().zip(codes.into_iter().map(value))));
    }
}

/// `view`, with zeros that make whole blocks of its last two axes.
fn padded(emit: &mut Emitter, view: &View, block: [usize; 2]) -> View {
    let [batch, lines, len] = [0, 1, 2].map(|axis| view.shape[axis]);
    let shape = [batch, lines.next_multiple_of(block[0]), len.next_multiple_of(block[1])];
    if shape[..] == view.shape {
        return view.clone();
    }
    let whole = emit.alloc_like(view.dtype, &shape, view);
    let own_lines = whole.sliced(1, 0, lines, 1);
    emit.map(&own_lines.sliced(2, 0, len, 1), view);
    emit.map(&own_lines.sliced(2, len, shape[2] - len, 1), 0.0);
    emit.map(&whole.sliced(1, lines, shape[1] - lines, 1), 0.0);
    whole
}

/// Each run of 16 along the last axis times an orthogonal matrix, which spreads an outlier over the run. In bf16.
fn rotated(emit: &mut Emitter, view: &View) -> View {
    let entry = |index: usize| {
        let (row, column) = (index / NV_BLOCK, index % NV_BLOCK);
        let flips = (row & column).count_ones() + u32::from(SIGNS[row] == b'-');
        if flips.is_multiple_of(2) { 0.25 } else { -0.25 }
    };
    let matrix =
        Tensor::from_values(view.dtype, &[1, NV_BLOCK, NV_BLOCK], (0..NV_BLOCK * NV_BLOCK).map(entry));
    let matrix = emit.constant(&matrix.expect("it has a value for each element"));
    let dtype = if view.dtype == DType::Bf16 { DType::Bf16 } else { DType::Fp32 };
    let runs = view.shape[0] * view.shape[2] / NV_BLOCK;
    let sums = if view.memory_order().last() == Some(&2) {
        let rows = emit.reshape(view, &[1, runs * view.shape[1], NV_BLOCK]);
        let sums = contract(emit, &rows, &matrix, &[1], dtype);
        emit.reshape(&sums, &view.shape)
    } else {
        let columns = transpose(view);
        let stack = emit.reshape(&columns, &[runs, NV_BLOCK, view.shape[1]]);
        let sums = contract(emit, &transpose(&matrix), &stack, &[runs], dtype);
        transpose(&emit.reshape(&sums, &columns.shape))
    };
    if dtype == DType::Bf16 {
        return sums;
    }
    let rounded = emit.alloc_like(DType::Bf16, &sums.shape, &sums);
    emit.map(&rounded, &sums);
    rounded
}
