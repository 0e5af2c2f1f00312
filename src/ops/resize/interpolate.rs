//! Resizing, one axis at a time. Positions are computed in fp32, as Paddle does, since a rounding may decide the cell.

use super::CUBIC;
use crate::ir::Attr;
use crate::ops::rules::signed;
use crate::ops::window::{Layout, Sizes, Taps, resample};
use crate::ops::{Call, Gradient, Infer, Linear, Lower, OpDef, OpResult, Slot};

/// Where a plan puts the numbers of `SizeTensor`, which overrides any scale, and of `OutSize`, which does not.
const SIZES: [&str; 2] = ["size_list", "out_size"];
/// Paddle 3's `scale`, which is a list of doubles and gives the sizes in that precision.
const DOUBLE_SCALE: &str = "double_scale";
/// An axis resized to one cell follows the same rule as any other. Paddle 2 takes its first cell.
const UNIFORM_RATIO: &str = "uniform_ratio";

pub(super) fn defs() -> [OpDef; 5] {
    [
        ("nearest_interp_v2", "Resizes to `out_d`, `out_h` and `out_w`, or by `scale`. As in Paddle, `interp_method` and not the op's type says how."),
        ("linear_interp_v2", "The same, for signals and the method `linear`."),
        ("bilinear_interp_v2", "The same, for images and `bilinear`. Without `align_corners`, an `align_mode` of 0 aligns the centres of cells."),
        ("trilinear_interp_v2", "The same, for volumes and `trilinear`."),
        ("bicubic_interp_v2", "The same, for images and `bicubic`."),
    ]
    .map(|(name, summary)| interpolation(name, summary))
}

fn interpolation(name: &str, summary: &str) -> OpDef {
    let def = OpDef::new(name, summary)
        .input("X")
        .input(Slot::new("OutSize").sets(SIZES[1]).optional())
        .input(Slot::new("SizeTensor").sets(SIZES[0]).optional().list())
        .input(Slot::new("Scale").sets("scale").optional())
        .output("Out")
        .attr("data_layout", "NCHW")
        .attr("out_d", 0)
        .attr("out_h", 0)
        .attr("out_w", 0)
        .attr("scale", Vec::<f32>::new())
        .attr("interp_method", "bilinear")
        .attr("align_corners", true)
        .attr("align_mode", 1)
        .linear(|_| Linear::InData)
        .shape_rule(shape_rule)
        .lowering(|cx| lower(cx, "X", "Out"))
        .gradient(Gradient::op(&["X"], &["Out"], &["X"]).lowering(|cx| lower(cx, "Out@GRAD", "X@GRAD")));
    SIZES.into_iter().chain([DOUBLE_SCALE, UNIFORM_RATIO]).fold(def, OpDef::tolerates)
}

fn shape_rule(cx: &mut Infer) -> OpResult {
    let (layout, x) = (Layout::of(cx)?, cx.input("X")?);
    let axes = match cx.choice("interp_method", &["nearest", "linear", "bilinear", "trilinear", "bicubic"])? {
        "linear" => 1,
        "trilinear" => 3,
        "nearest" if x.shape.len() == 5 => 3,
        _ => 2,
    };
    let image = match cx.text("interp_method") {
        "nearest" => layout.sizes_of_any_dtype(cx, "X", axes)?,
        _ => layout.sizes(cx, "X", axes)?,
    };
    let targets = targets(cx, &image.space).map_err(|why| cx.about("X", &why))?;
    let space = targets.into_iter().map(|(size, _)| size).collect();
    cx.set("Out", layout.image(x.dtype, Sizes { space, ..image }));
    Ok(())
}

/// For each axis of space, its new size and the scale, if one places the cells.
fn targets(cx: &Call, space: &[i64]) -> OpResult<Vec<(i64, Option<f64>)>> {
    let axes = space.len();
    let [listed, whole] = SIZES.map(|attr| cx.op.attrs.get(attr).and_then(Attr::as_ints));
    let floats = |attr| cx.op.attrs.get(attr).and_then(Attr::as_floats).filter(|list| !list.is_empty());
    let (doubles, singles) = (floats(DOUBLE_SCALE), floats("scale"));
    let is_double = doubles.is_some();
    let scales = doubles.or(singles).filter(|_| listed.is_none());
    if let Some(scales) = &scales
        && (![1, axes].contains(&scales.len()) || !scales.iter().all(|&scale| scale > 0.0 && scale < 1e9))
    {
        return Err(format!("`scale` cannot be {scales:?}; give {axes} positive numbers"));
    }
    let sizes = listed.or(whole);
    if let Some(sizes) = sizes.as_ref().filter(|sizes| sizes.len() != axes) {
        return Err(format!("the new size cannot be {sizes:?}; give {axes} numbers"));
    }
    let target = |(axis, &size): (usize, &i64)| {
        let scale = scales.as_ref().map(|scales| scales[axis % scales.len()]);
        let scale = scale.map(|scale| if is_double { scale } else { f64::from(scale as f32) });
        let new = match (&sizes, scale) {
            (Some(sizes), _) => sizes[axis],
            (None, Some(_)) if size < 0 => return Ok((-1, scale)),
            (None, Some(scale)) if is_double => (size as f64 * scale) as i64,
            (None, Some(scale)) => (size as f32 * scale as f32) as i64,
            (None, None) => cx.int(["out_d", "out_h", "out_w"][3 - axes + axis]),
        };
        if size == 0 || new < 1 {
            return Err(format!(
                "an axis of {size} cells cannot become one of {new}; give positive sizes or scales"
            ));
        }
        Ok((new, scale))
    };
    space.iter().enumerate().map(target).collect()
}

fn taps(cx: &Call, inputs: usize, outputs: usize, scale: Option<f64>) -> OpResult<Taps> {
    let (method, corners) = (cx.text("interp_method"), cx.flag("align_corners"));
    let is_uniform = cx.switch(UNIFORM_RATIO);
    let ratio = match scale {
        _ if outputs == 1 && (corners || !is_uniform) => 0.0,
        _ if corners => (inputs - 1) as f32 / (outputs - 1) as f32,
        Some(scale) => (1.0 / scale) as f32,
        None => inputs as f32 / outputs as f32,
    };
    let centres = !corners && (method == "bicubic" || method != "nearest" && cx.int("align_mode") == 0);
    let cell = |place: f64| (place as usize).min(inputs - 1);
    Taps::new(inputs, outputs, |place| {
        let position = if centres { ratio * (place as f32 + 0.5) - 0.5 } else { ratio * place as f32 };
        let position = f64::from(if method == "bicubic" { position } else { position.max(0.0) });
        let (low, share) = (position.floor(), position - position.floor());
        match method {
            "nearest" => vec![(cell(if corners { position.round() } else { low }), 1.0)],
            "bicubic" => Vec::from([-1.0, 0.0, 1.0, 2.0].map(|tap: f64| {
                let distance = (tap - share).abs();
                let piece = CUBIC[usize::from(distance > 1.0)];
                (
                    cell(low + tap),
                    piece.into_iter().fold(0.0, |sum, coefficient| sum * distance + coefficient),
                )
            })),
            _ => vec![(cell(low), 1.0 - share), (cell(low + 1.0), share)],
        }
    })
}

/// The op, or with the transposed maps its gradient.
fn lower(cx: &mut Lower, from: &str, to: &str) -> OpResult {
    let (first, x, source) = (Layout::of(cx)?.first_space_axis(), cx.input("X")?, cx.input(from)?);
    // Paddle copies an image that keeps its size, whatever the scale.
    if cx.output_type(to)?.1 == source.shape {
        return cx.set_reshaped(to, &source);
    }
    let space = &x.shape[first..][..x.rank() - 2];
    let mut maps = Vec::new();
    for (&size, (new, scale)) in space.iter().zip(targets(cx, &signed(space))?) {
        let taps = taps(cx, size, new as usize, scale)?;
        maps.push(if from == "X" { taps } else { taps.transposed() });
    }
    let out = cx.output_like(to, &source)?;
    resample(cx.emit, &source, first, &maps, &out)
}
