//! Sampling at coordinates.

use super::{Node, Rule, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Element, Value};
use crate::ir::Op;

pub(super) const RULES: &[Rule] = &[
    one("GridSample", "align_corners mode padding_mode", grid_sample),
    one("AffineGrid", "align_corners", affine_grid),
    one(
        "RoiAlign",
        "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
        roi_align,
    ),
];

fn grid_sample(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, grid) = (node.input(0)?, node.input(1)?);
    let op = match node.text("mode", "linear") {
        "linear" | "bilinear" => Op::new(if x.rank() == 3 { "grid_sample" } else { "grid_sampler" }),
        "nearest" => Op::new("grid_sample").attr("mode", "nearest").attr("round_first", true),
        "cubic" | "bicubic" => Op::new("grid_sample").attr("mode", "bicubic"),
        _ => return Err(node.unsupported("mode")),
    };
    let op = op.attr("padding_mode", node.text("padding_mode", "zeros"));
    let dtype = if x.dtype == grid.dtype { x.dtype } else { x.dtype.widened() };
    let (image, grid) = (graph.cast(x, dtype)?, graph.cast(grid, dtype)?);
    let samples = graph
        .emit(op.attr("align_corners", node.flag("align_corners")), &[("X", &image), ("Grid", &grid)])?;
    graph.cast(&samples, x.dtype)
}

fn affine_grid(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    // The batch size is that of the matrices, so any will do in the attribute.
    let shape = Vec::from_iter(node.input(1)?.sizes()?.into_iter().map(Size::declared));
    let op =
        Op::new("affine_grid").attr("output_shape", shape).attr("align_corners", node.flag("align_corners"));
    graph.emit(op, &[("Theta", node.input(0)?)])
}

/// Samples the batch as one volume, in which a region's image is its depth, and reduces the samples of each bin.
///
/// `max` takes the largest weighted corner of any sample, so there each corner is a sample of its own.
fn roi_align(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, boxes, ratio) = (node.input(0)?, node.input(1)?, node.int("sampling_ratio", 0));
    let (reduction, corners) = match node.text("mode", "avg") {
        "avg" => ("reduce_mean", 1),
        "max" => ("reduce_max", 2),
        _ => return Err(node.unsupported("mode")),
    };
    if !(1..1 << 20).contains(&ratio) {
        return Err(
            "halfpass does not translate a `sampling_ratio` that follows from each region; set it".to_owned()
        );
    }
    let transformation = "coordinate_transformation_mode";
    let is_centred = match node
        .text(transformation, if node.model.opset < 16 { "output_half_pixel" } else { "half_pixel" })
    {
        "half_pixel" => true,
        "output_half_pixel" => false,
        _ => return Err(node.unsupported(transformation)),
    };
    let (4, &[regions, Size { per_row: 0, base: 4 }]) = (x.rank(), &boxes.shape[..]) else {
        return Err("it needs a batch of images, and four numbers for each region".to_owned());
    };
    let bins = ["output_height", "output_width"].map(|name| Size::from(node.int(name, 1)));
    let per_bin = Size::from(ratio * corners);
    let counts = [Size::product(&[bins[0], per_bin])?, Size::product(&[bins[1], per_bin])?];
    let points = [Size::ONE, regions, counts[0], counts[1], Size::ONE];
    // As in the frameworks that export this node, the boxes get no gradient.
    let boxes = graph.emit(Op::new("share_data"), &[("X", boxes)])?;
    let boxes =
        graph.affine(&boxes, node.float("spatial_scale", 1.0), if is_centred { -0.5 } else { 0.0 })?;
    let (mut coordinates, mut weights) = (Vec::new(), Vec::new());
    for (column, axis) in [(0, 1), (1, 0)] {
        let start = graph.slice(&boxes, 1, column.into(), Size::ONE)?;
        let end = graph.slice(&boxes, 1, (column + 2).into(), Size::ONE)?;
        let mut extent = graph.binary("elementwise_sub", &end, &start)?;
        if !is_centred {
            extent = graph.with_number("elementwise_max", &extent, 1.0)?;
        }
        let samples = counts[axis].base / corners;
        let share = |at: &[usize]| Some(Element::Float((at[0] as f64 + 0.5) / samples as f64));
        let shares = graph.fold(x.dtype, &[samples.into()], share).ok_or("its bins are out of range")?;
        let steps = graph.mul(&extent, &shares)?;
        let positions = graph.add(&start, &steps)?;
        let [positions, weight] = roi_samples(graph, &positions, x.fixed_size(2 + axis)?, corners > 1)?;
        let mut shape = [regions, Size::ONE, Size::ONE];
        shape[1 + axis] = counts[axis];
        weights.push(graph.reshape(&weight, &shape)?);
        let positions = graph.reshape(&positions, &[&shape[..], &[Size::ONE]].concat())?;
        coordinates.push(graph.expand(&positions, &points)?);
    }
    // Looking the images up fails the step if there is no such image.
    let images = graph.range(Size::ZERO, x.shape[0], 1)?;
    let depths = graph.gather(&images, 0, node.input(2)?)?;
    let depths = graph.cast(&depths, x.dtype)?;
    let depths = graph.along(&depths, 1, 5)?;
    coordinates.push(graph.expand(&depths, &points)?);
    let grid = graph.concat(&coordinates, 4)?;

    let volume = graph.transpose(x, &[1, 0, 2, 3])?;
    let volume = graph.unsqueeze(&volume, 0)?;
    let op = Op::new("grid_sample").attr("normalized", false).attr("padding_mode", "border");
    let mut samples = graph.emit(op, &[("X", &volume), ("Grid", &grid)])?;
    for weight in weights {
        samples = graph.mul(&samples, &weight)?;
    }
    let samples = graph.reshape(&samples, &[x.shape[1], regions, bins[0], per_bin, bins[1], per_bin])?;
    let pooled = graph.reduce(reduction, &samples, &[3, 5], false)?;
    graph.transpose(&pooled, &[1, 0, 2, 3])
}

/// Where to sample an axis of `size` cells, and with what weight: none if that is more than a cell outside.
fn roi_samples(graph: &mut Graph, positions: &Value, size: i64, by_corner: bool) -> Outcome<[Value; 2]> {
    let positions = graph.unsqueeze(positions, 2)?;
    let after = graph.with_number("greater_equal", &positions, -1.0)?;
    let before = graph.with_number("less_equal", &positions, size as f64)?;
    let is_near = graph.binary("logical_and", &after, &before)?;
    let weights = graph.cast(&is_near, positions.dtype)?;
    if !by_corner {
        return Ok([positions, weights]);
    }
    let op = Op::new("clip").attr("min", 0.0f32).attr("max", (size - 1) as f32);
    let inside = graph.emit(op, &[("X", &positions)])?;
    let low = graph.unary("floor", &inside)?;
    let (high, share) = (graph.affine(&low, 1.0, 1.0)?, graph.binary("elementwise_sub", &inside, &low)?);
    let shares = [graph.affine(&share, -1.0, 1.0)?, share];
    let shares = graph.concat(&shares, 2)?;
    Ok([graph.concat(&[low, high], 2)?, graph.mul(&shares, &weights)?])
}
