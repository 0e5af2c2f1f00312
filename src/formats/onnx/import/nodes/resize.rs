//! `Resize`. Positions are computed in fp32, as onnxruntime does, since a tie decides the cell.

use super::{Node, Rule, axes_of, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, replaced};
use crate::formats::import::value::{Element, Value};
use crate::ir::{DType, Op};

const ATTRS: &str = "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside \
    extrapolation_value keep_aspect_ratio_policy mode nearest_mode";
const TRANSFORMATION: &str = "coordinate_transformation_mode";

pub(super) const RULES: &[Rule] = &[one("Resize", ATTRS, resize)];

/// What becomes of one axis.
#[derive(Clone, Copy)]
struct Stretch {
    axis: usize,
    size: i64,
    count: i64,
    scale: f32,
    /// The part of the axis that `tf_crop_and_resize` takes, as shares of it.
    crop: [f32; 2],
}

fn crops(node: &Node) -> bool {
    node.text(TRANSFORMATION, "") == "tf_crop_and_resize"
}

/// The axes that change.
fn stretches(node: &Node) -> Outcome<Vec<Stretch>> {
    let x = node.input(0)?;
    let axes = axes_of(x, &node.ints("axes").unwrap_or_else(|| (0..x.rank() as i64).collect()))?;
    let scales = node.optional(2).map_or(Ok(Vec::new()), Value::reals)?;
    let sizes = node.optional(3).map_or(Ok(Vec::new()), Value::sizes)?;
    let region = if crops(node) {
        node.input(1)?.reals()?
    } else {
        [0.0, 1.0].map(|end| vec![end; axes.len()]).concat()
    };
    if sizes.len().max(scales.len()) != axes.len() || region.len() != 2 * axes.len() {
        return Err(format!("its sizes, scales or region are not those of {} axes", axes.len()));
    }
    let ratio = |(&asked, &axis): (&Size, &usize)| match asked.fixed() {
        _ if asked == x.shape[axis] => Ok(1.0),
        Some(count) => Ok(count as f32 / x.fixed_size(axis)? as f32),
        None => Err(format!("it has no fixed size for axis {axis}")),
    };
    let ratios: Vec<f32> = sizes.iter().zip(&axes).map(ratio).collect::<Outcome<_>>()?;
    let common = match node.text("keep_aspect_ratio_policy", "stretch") {
        "stretch" => None,
        "not_larger" => ratios.iter().copied().reduce(f32::min),
        "not_smaller" => ratios.iter().copied().reduce(f32::max),
        _ => return Err(node.unsupported("keep_aspect_ratio_policy")),
    };
    let mut stretches = Vec::new();
    for (entry, &axis) in axes.iter().enumerate() {
        let scale = common.or(ratios.get(entry).copied()).or(scales.get(entry).map(|&scale| scale as f32));
        let (scale, crop) = (scale.unwrap_or(1.0), [entry, axes.len() + entry].map(|end| region[end] as f32));
        let keeps_size = common.is_some() || sizes.get(entry).is_none_or(|&asked| asked == x.shape[axis]);
        if scale == 1.0 && keeps_size && crop == [0.0, 1.0] {
            continue;
        }
        let size = x.fixed_size(axis)?;
        let count = match sizes.get(entry) {
            Some(_) if common.is_some() => (size as f32 * scale).round() as i64,
            Some(count) => count.base,
            None => (size as f32 * scale) as i64,
        };
        if size == 0 || !(0.0..f32::INFINITY).contains(&scale) || count > i32::MAX.into() {
            return Err(format!("axis {axis} has {size} cells, and cannot get {count}"));
        }
        stretches.push(Stretch { axis, size, count, scale, crop });
    }
    Ok(stretches)
}

fn resize(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (mut x, stretches) = (node.input(0)?.clone(), stretches(node)?);
    if let Some(op) = interpolation(node, &x, &stretches) {
        return graph.emit(op, &[("X", &x)]);
    }
    for &stretch in &stretches {
        x = match node.text("mode", "nearest") {
            "nearest" => stretch.nearest(graph, node, &x)?,
            "linear" | "cubic" if x.dtype.is_float() => stretch.filtered(graph, node, &x)?,
            _ => return Err(node.unsupported("mode")),
        };
    }
    for stretch in stretches.iter().filter(|_| crops(node)) {
        let position = stretch.positions(node)?;
        let is_inside = |at: &[usize]| {
            Some(Element::int((0.0..=(stretch.size - 1) as f32).contains(&position(at[0] as i64))))
        };
        let inside = graph.fold(DType::Bool, &[stretch.count.into()], is_inside).ok_or("it is too large")?;
        let inside = graph.along(&inside, stretch.axis, x.rank())?;
        let outside = graph.number(x.dtype, node.float("extrapolation_value", 0.0).into())?;
        x = graph.select(&inside, &x, &outside)?;
    }
    Ok(x)
}

/// The one op that does all this, if there is one. It keeps images channels-last, and its gradient needs no scatter.
fn interpolation(node: &Node, x: &Value, stretches: &[Stretch]) -> Option<Op> {
    let all = |holds: &dyn Fn(&Stretch) -> bool| stretches.iter().all(holds);
    let fits = x.dtype.is_float() && (3..=5).contains(&x.rank()) && !node.flag("antialias");
    if !fits || !all(&|it| it.axis > 0 && it.count > 1) || all(&|it| it.count == it.size) {
        return None;
    }
    let (corners, centres) = match node.text(TRANSFORMATION, "half_pixel") {
        "half_pixel" | "pytorch_half_pixel" => (false, true),
        "align_corners" => (true, false),
        "asymmetric" => (false, false),
        _ => return None,
    };
    let is_plain_cubic = node.float("cubic_coeff_a", -0.75) == -0.75 && !node.flag("exclude_outside");
    // The op multiplies by the inverse of the scale, which for other scales may round into the cell before.
    let is_exact = all(&|it| it.scale.fract() == 0.0 && (it.scale as u64).is_power_of_two());
    let method = match (node.text("mode", "nearest"), x.rank()) {
        ("linear", rank) => ["linear", "bilinear", "trilinear"][rank - 3],
        ("cubic", 4) if is_plain_cubic && (corners || centres) => "bicubic",
        ("nearest", 4..) if is_exact && !corners && !centres && node.text("nearest_mode", "") == "floor" => {
            "nearest"
        }
        _ => return None,
    };
    let (layout, first) = match (all(&|it| it.axis != 1), all(&|it| it.axis + 1 < x.rank())) {
        (true, _) => ("NCHW", 2),
        (_, true) => ("NHWC", 1),
        _ => return None,
    };
    let of_axis = |axis: usize| match stretches.iter().find(|it| it.axis == axis) {
        Some(stretch) => Some((stretch.count, stretch.scale)),
        None => x.shape[axis].fixed().filter(|&size| size > 0).map(|size| (size, 1.0)),
    };
    let (counts, scales): (Vec<i64>, Vec<f32>) =
        (first..first + x.rank() - 2).map(of_axis).collect::<Option<_>>()?;
    let op = Op::new(format!("{method}_interp_v2")).attr("interp_method", method).attr("data_layout", layout);
    let op = op.attr("align_corners", corners).attr("align_mode", i64::from(!centres));
    if all(&|it| it.scale == it.count as f32 / it.size as f32) {
        let sizes = ["out_w", "out_h", "out_d"].into_iter().zip(counts.into_iter().rev());
        return Some(sizes.fold(op, |op, (name, count)| op.attr(name, count)));
    }
    all(&|it| it.count == (it.size as f32 * it.scale) as i64).then(|| op.attr("scale", scales))
}

impl Stretch {
    /// Where each cell of the result lies in the input.
    fn positions(self, node: &Node) -> Outcome<impl Fn(i64) -> f32> {
        let Self { scale, crop: [start, end], .. } = self;
        let (size, last, steps) = (self.size as f32, (self.size - 1) as f32, (self.count - 1) as f32);
        let shift = size / 2.0 * (1.0 - self.count as f32 / (scale * size));
        let position: Box<dyn Fn(f32) -> f32> = match (node.text(TRANSFORMATION, "half_pixel"), self.count) {
            ("pytorch_half_pixel" | "align_corners", ..=1) => Box::new(|_| 0.0),
            ("half_pixel" | "pytorch_half_pixel", _) => Box::new(move |place| (place + 0.5) / scale - 0.5),
            ("half_pixel_symmetric", _) => Box::new(move |place| shift + (place + 0.5) / scale - 0.5),
            ("tf_half_pixel_for_nn", _) => Box::new(move |place| (place + 0.5) / scale),
            ("align_corners", _) => Box::new(move |place| place * last / steps),
            ("asymmetric", _) => Box::new(move |place| place / scale),
            ("tf_crop_and_resize", ..=1) => Box::new(move |_| 0.5 * (start + end) * last),
            ("tf_crop_and_resize", _) => {
                Box::new(move |place| start * last + place * (end - start) * last / steps)
            }
            _ => return Err(node.unsupported(TRANSFORMATION)),
        };
        Ok(move |place: i64| position(place as f32))
    }

    fn nearest(self, graph: &mut Graph, node: &Node, x: &Value) -> Outcome<Value> {
        let round: fn(f32) -> f32 = match node.text("nearest_mode", "round_prefer_floor") {
            "floor" => f32::floor,
            "ceil" => f32::ceil,
            "round_prefer_floor" => |position| (position - 0.5).ceil(),
            "round_prefer_ceil" => f32::round,
            _ => return Err(node.unsupported("nearest_mode")),
        };
        let position = self.positions(node)?;
        graph.pick(x, self.axis, self.count, |place| (round(position(place)) as i64).clamp(0, self.size - 1))
    }

    /// Picks the cells around each position, and adds them up under the mode's kernel, which `antialias` widens.
    fn filtered(self, graph: &mut Graph, node: &Node, x: &Value) -> Outcome<Value> {
        let (is_cubic, a) = (node.text("mode", "") == "cubic", f64::from(node.float("cubic_coeff_a", -0.75)));
        let kernel = |distance: f64| match distance {
            _ if !is_cubic => (1.0 - distance).max(0.0),
            ..=1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
            ..2.0 => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
            _ => 0.0,
        };
        let squeeze =
            if node.flag("antialias") && self.count > 0 { f64::from(self.scale.min(1.0)) } else { 1.0 };
        let reach = if is_cubic { 2.0 } else { 1.0 } / squeeze;
        let (width, position) = ((2.0 * reach).ceil() as i64, self.positions(node)?);
        let cell = |place: i64, tap: i64| (f64::from(position(place)) - reach).floor() + 1.0 + tap as f64;
        let weight = |place: i64, tap: i64| match cell(place, tap) {
            cell if node.flag("exclude_outside") && !(0.0..self.size as f64).contains(&cell) => 0.0,
            cell => kernel((cell - f64::from(position(place))).abs() * squeeze),
        };
        let source = |at: i64| (cell(at / width, at % width) as i64).clamp(0, self.size - 1);
        let cells = graph.pick(x, self.axis, self.count.saturating_mul(width), source)?;
        let taps = [self.count.into(), width.into()];
        let cells = graph.reshape(&cells, &replaced(&x.shape, self.axis, &taps))?;
        let total = |place: i64| {
            Some((0..width).map(|tap| weight(place, tap)).sum::<f64>()).filter(|&sum| sum != 0.0)
        };
        let totals = Vec::from_iter((0..self.count).map(|place| total(place).unwrap_or(1.0)));
        let share = |at: &[usize]| Some(Element::Float(weight(at[0] as i64, at[1] as i64) / totals[at[0]]));
        let shares = graph.fold(x.dtype, &taps, share).ok_or("it is too large")?;
        let shares = graph.along(&shares, self.axis, x.rank())?;
        let terms = graph.mul(&cells, &shares)?;
        graph.reduce("reduce_sum", &terms, &[self.axis + 1], false)
    }
}
