//! Ops that move cells between channels and space, or among channels. The gradient of each is its inverse.

use crate::ops::rules::product;
use crate::ops::window::Layout;
use crate::ops::{Form, Gradient, Infer, Lower, OpDef, OpResult};

#[derive(Clone, Copy, PartialEq)]
enum Move {
    ToSpace,
    ToChannels,
    Interleave,
    Deinterleave,
}

pub(super) fn defs() -> [OpDef; 3] {
    [
        shuffle(
            "pixel_shuffle",
            "Spreads each run of channels over a square of `upscale_factor` cells a side.",
            "upscale_factor",
            [Move::ToSpace, Move::ToChannels],
        ),
        shuffle(
            "pixel_unshuffle",
            "The inverse of `pixel_shuffle`.",
            "downscale_factor",
            [Move::ToChannels, Move::ToSpace],
        ),
        shuffle(
            "channel_shuffle",
            "Interleaves `groups` runs of channels.",
            "groups",
            [Move::Interleave, Move::Deinterleave],
        ),
    ]
}

fn shuffle(name: &str, summary: &str, attr: &'static str, [forward, backward]: [Move; 2]) -> OpDef {
    OpDef::new(name, summary)
        .linear_form(Form::Copy)
        .input("X")
        .output("Out")
        .attr(attr, 1)
        .attr("data_format", "NCHW")
        .shape_rule(move |cx| forward.infer(cx, attr, "X", "Out"))
        .lowering(move |cx| forward.lower(cx, attr, "X", "Out"))
        .gradient(
            Gradient::op(&[], &["Out"], &["X"])
                .shape_rule(move |cx| backward.infer(cx, attr, "Out@GRAD", "X@GRAD"))
                .lowering(move |cx| backward.lower(cx, attr, "Out@GRAD", "X@GRAD")),
        )
}

impl Move {
    fn infer(self, cx: &mut Infer, attr: &str, from: &str, to: &str) -> OpResult {
        let (layout, factor) = (Layout::of(cx)?, cx.int(attr));
        let mut sizes = layout.sizes(cx, from, 2)?;
        let misfit =
            || cx.about(from, &format!("`{attr}` cannot be {factor}; it must divide what it splits"));
        if factor < 1 {
            return Err(misfit());
        }
        let divided = |size: i64, by: i64| match size {
            ..0 => Ok(-1),
            _ if size % by == 0 => Ok(size / by),
            _ => Err(misfit()),
        };
        let space = sizes.space.iter();
        (sizes.channels, sizes.space) = match self {
            Self::ToSpace => (
                divided(sizes.channels, factor * factor)?,
                space.map(|&size| product(&[size, factor])).collect::<OpResult<_>>()?,
            ),
            Self::ToChannels => (
                product(&[sizes.channels, factor, factor])?,
                space.map(|&size| divided(size, factor)).collect::<OpResult<_>>()?,
            ),
            Self::Interleave | Self::Deinterleave => {
                return divided(sizes.channels, factor).and(cx.input(from)).map(|x| cx.set(to, x.clone()));
            }
        };
        let out = layout.image(cx.input(from)?.dtype, sizes);
        cx.set(to, out);
        Ok(())
    }

    fn lower(self, cx: &mut Lower, attr: &str, from: &str, to: &str) -> OpResult {
        let (layout, factor, x) = (Layout::of(cx)?, cx.int(attr) as usize, cx.input(from)?);
        let (out, x) = (layout.nhwc(&cx.output_like(to, &x)?), layout.nhwc(&x));
        if x.len() == 0 {
            return Ok(());
        }
        let [n, h, w, c] = [0, 1, 2, 3].map(|axis| x.shape[axis]);
        let (split, order) = match self {
            Self::ToSpace => (vec![n, h, w, c / factor / factor, factor, factor], &[0, 1, 4, 2, 5, 3][..]),
            Self::ToChannels => (vec![n, h / factor, factor, w / factor, factor, c], &[0, 1, 3, 5, 2, 4][..]),
            Self::Interleave => (vec![n, h, w, factor, c / factor], &[0, 1, 2, 4, 3][..]),
            Self::Deinterleave => (vec![n, h, w, c / factor, factor], &[0, 1, 2, 4, 3][..]),
        };
        let moved = cx.emit.reshape(&x, &split).permuted(order);
        // Splitting axes never copies.
        let out = cx.emit.reshape(&out, &moved.shape);
        cx.emit.map(&out, &moved);
        Ok(())
    }
}
