//! `Resize`, axis by axis. Positions are computed in fp32, as onnxruntime does, since a tie decides the cell.

use super::{Node, Rule, axes_of, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Element, Value};

const ATTRS: &str = "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside \
    extrapolation_value keep_aspect_ratio_policy mode nearest_mode";

pub(super) const RULES: &[Rule] = &[one("Resize", ATTRS, resize)];

fn resize(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    node.without("antialias")?;
    if node.text("keep_aspect_ratio_policy", "stretch") != "stretch" {
        return Err(node.unsupported("keep_aspect_ratio_policy"));
    }
    let mut x = node.input(0)?.clone();
    let axes = axes_of(&x, &node.ints("axes").unwrap_or_else(|| (0..x.rank() as i64).collect()))?;
    let scales = node.optional(2).map_or(Ok(Vec::new()), Value::reals)?;
    let sizes = node.optional(3).map_or(Ok(Vec::new()), Value::sizes)?;
    for (entry, &axis) in axes.iter().enumerate() {
        let (count, scale) = match (sizes.get(entry), scales.get(entry)) {
            (Some(&size), _) if size == x.shape[axis] => continue,
            (None, Some(1.0)) => continue,
            (Some(&Size { per_row: 0, base }), _) => (base, base as f32 / x.fixed_size(axis)? as f32),
            (None, Some(&scale)) => ((x.fixed_size(axis)? as f32 * scale as f32) as i64, scale as f32),
            _ => return Err(format!("it has no fixed size or scale for axis {axis}")),
        };
        x = resize_axis(graph, node, &x, axis, count, scale)?;
    }
    Ok(x)
}

fn resize_axis(
    graph: &mut Graph,
    node: &Node,
    x: &Value,
    axis: usize,
    count: i64,
    scale: f32,
) -> Outcome<Value> {
    let last = (x.fixed_size(axis)? - 1).max(0);
    let transformation = "coordinate_transformation_mode";
    let position: &dyn Fn(f32) -> f32 = match (node.text(transformation, "half_pixel"), count) {
        ("pytorch_half_pixel" | "align_corners", ..=1) => &|_| 0.0,
        ("half_pixel" | "pytorch_half_pixel", _) => &|place| (place + 0.5) / scale - 0.5,
        ("align_corners", _) => &|place| place * last as f32 / (count - 1) as f32,
        ("asymmetric", _) => &|place| place / scale,
        _ => return Err(node.unsupported(transformation)),
    };
    let source = |place: i64| position(place as f32).clamp(0.0, last as f32);
    match node.text("mode", "nearest") {
        "nearest" => {
            let round: fn(f32) -> f32 = match node.text("nearest_mode", "round_prefer_floor") {
                "floor" => f32::floor,
                "ceil" => f32::ceil,
                "round_prefer_floor" => |position| (position - 0.5).ceil(),
                "round_prefer_ceil" => f32::round,
                _ => return Err(node.unsupported("nearest_mode")),
            };
            graph.pick(x, axis, count, |place| round(source(place)) as i64)
        }
        "linear" if x.dtype.is_float() => {
            let mut neighbour = |round: fn(f32) -> f32, weight: fn(f32) -> f32| {
                let cells = graph.pick(x, axis, count, |place| round(source(place)) as i64)?;
                let share =
                    |place: &[usize]| Some(Element::Float(weight(source(place[0] as i64).fract()).into()));
                let shares = graph.fold(x.dtype, &[count.into()], share).ok_or("it is too large")?;
                let shares = graph.along(&shares, axis, x.rank())?;
                graph.mul(&cells, &shares)
            };
            let (low, high) =
                (neighbour(f32::floor, |share| 1.0 - share)?, neighbour(f32::ceil, |share| share)?);
            graph.add(&low, &high)
        }
        _ => Err(node.unsupported("mode")),
    }
}
