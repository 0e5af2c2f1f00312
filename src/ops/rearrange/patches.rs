//! Images to columns of patches, and back. Each op is the other's gradient.

use crate::ir::TensorType;
use crate::ops::rules::{merged, product, signed};
use crate::ops::window::{Layout, Slide, Taps, positive, resample};
use crate::ops::{Call, Form, Gradient, Linear, Lower, OpDef, OpResult};

pub(super) fn defs() -> [OpDef; 2] {
    [unfold(), fold()]
}

fn patches(name: &str, summary: &str) -> OpDef {
    let def = OpDef::new(name, summary).input("X").output("Y").linear(|_| Linear::InData);
    let attrs = ["kernel_sizes", "strides", "paddings", "dilations"];
    attrs.into_iter().fold(def, |def, attr| def.attr(attr, Vec::<i32>::new()))
}

fn unfold() -> OpDef {
    let summary =
        "The patches of images, as `[n, channels * cells, patches]`. `paddings` is top, left, bottom, right.";
    patches("unfold", summary)
        .form(Form::Select)
        .shape_rule(|cx| {
            let image = Layout::CHANNELS_FIRST.sizes(cx, "X", 2)?;
            let [cells, count] = counts(cx, &image.space).map_err(|why| cx.about("X", &why))?;
            let shape = [image.batch, product(&[image.channels, cells])?, count];
            cx.input("X").map(|x| cx.set("Y", TensorType::new(x.dtype, shape)))
        })
        .lowering(|cx| to_columns(cx, "X", "Y"))
        .gradient(Gradient::op(&["X"], &["Y"], &["X"]).lowering(|cx| to_images(cx, "Y@GRAD", "X@GRAD")))
}

fn fold() -> OpDef {
    patches("fold", "The transpose of `unfold`: adds patches into images of `output_sizes`.")
        .attr("output_sizes", Vec::<i32>::new())
        .shape_rule(|cx| {
            let (x, space) = (cx.floating("X")?, positive(cx, "output_sizes", 2)?);
            let [cells, count] = counts(cx, &space)?;
            match x.shape[..] {
                [batch, rows, given] if (rows < 0 || rows % cells == 0) && merged(given, count).is_some() => {
                    let channels = if rows < 0 { -1 } else { rows / cells };
                    cx.set("Y", TensorType::new(x.dtype, [batch, channels, space[0], space[1]]));
                    Ok(())
                }
                _ => {
                    Err(format!("{} must be [n, channels * {cells}, {count}]; reshape it", cx.describe("X")))
                }
            }
        })
        .lowering(|cx| to_images(cx, "X", "Y"))
        .gradient(Gradient::op(&["X"], &["Y"], &["X"]).lowering(|cx| to_columns(cx, "Y@GRAD", "X@GRAD")))
}

/// For the height and the width: how the patch moves, and how many places it has.
fn slides(cx: &Call, space: &[i64]) -> OpResult<[(Slide, i64); 2]> {
    let (cells, strides) = (positive(cx, "kernel_sizes", 2)?, positive(cx, "strides", 2)?);
    let (dilations, pads) = (positive(cx, "dilations", 2)?, cx.ints("paddings"));
    if pads.len() != 4 || pads.iter().any(|&cells| cells < 0) {
        return Err(format!("`paddings` cannot be {pads:?}; give 4 numbers of 0 or more"));
    }
    let along = |axis: usize| -> OpResult<(Slide, i64)> {
        let (size, pads) = (space[axis], [pads[axis], pads[axis + 2]]);
        let slide =
            Slide { size, cells: cells[axis], stride: strides[axis], dilation: dilations[axis], pads };
        slide.check_size()?;
        Ok((slide, slide.windows(false)?))
    };
    Ok([along(0)?, along(1)?])
}

/// The cells of a patch, and the patches of an image.
fn counts(cx: &Call, space: &[i64]) -> OpResult<[i64; 2]> {
    let [(down, rows), (across, columns)] = slides(cx, space)?;
    Ok([down.cells * across.cells, product(&[rows, columns])?])
}

/// The maps from images of this shape to `[n, channels, patch rows * rows, patch columns * columns]`,
/// and that shape with both products split.
fn maps(cx: &Call, image: &[usize]) -> OpResult<(Vec<Taps>, Vec<usize>)> {
    let (mut maps, mut split) = (Vec::new(), image[..2].to_vec());
    for (slide, count) in slides(cx, &signed(&image[2..]))? {
        let source = |place: usize| {
            let (tap, patch) = (place as i64 / count, place as i64 % count);
            let cell = patch * slide.stride + tap * slide.dilation - slide.pads[0];
            (0..slide.size).contains(&cell).then_some((cell as usize, 1.0))
        };
        maps.push(Taps::new(slide.size as usize, product(&[slide.cells, count])? as usize, source)?);
        split.extend([slide.cells as usize, count as usize]);
    }
    Ok((maps, split))
}

/// Swaps the rows of patches with the columns within a patch.
const SWAPPED: [usize; 6] = [0, 1, 2, 4, 3, 5];

fn joined(split: &[usize]) -> [usize; 4] {
    [split[0], split[1], split[2] * split[3], split[4] * split[5]]
}

fn to_columns(cx: &mut Lower, from: &str, to: &str) -> OpResult {
    let images = cx.input(from)?;
    let (maps, split) = maps(cx, &images.shape)?;
    let cells = cx.emit.alloc(images.dtype, &joined(&split));
    resample(cx.emit, &images, 2, &maps, &cells)?;
    let columns = cx.emit.reshape(&cells, &split).permuted(&SWAPPED);
    cx.set_reshaped(to, &columns)
}

fn to_images(cx: &mut Lower, from: &str, to: &str) -> OpResult {
    let (columns, images) = (cx.input(from)?, cx.output(to)?);
    let (maps, split) = maps(cx, &images.shape)?;
    let cells = cx.emit.reshape(&columns, &SWAPPED.map(|axis| split[axis])).permuted(&SWAPPED);
    let cells = cx.emit.reshape(&cells, &joined(&split));
    resample(cx.emit, &cells, 2, &Vec::from_iter(maps.iter().map(Taps::transposed)), &images)
}
