//! Nodes that measure, make or rearrange tensors.

use super::{Node, Rule, Translate, axes_of, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, product_at, replaced};
use crate::formats::import::value::{Contents, Element, Value, wrap_axis};
use crate::formats::onnx::tensor::dtype_of;
use crate::ir::{DType, Op};

/// The most parts that a tensor is split into.
const MOST_PARTS: i64 = 1 << 12;

pub(super) const RULES: &[Rule] = &[
    one("Identity", "", |_, node| node.input(0).cloned()),
    one("Shape", "start end", shape),
    one("Size", "", |graph, node| graph.size(Size::product(&node.input(0)?.shape)?)),
    one("ConstantOfShape", "value", constant_of_shape),
    one("Range", "stash_type", range),
    one("Reshape", "allowzero", reshape),
    one("Flatten", "axis", |graph, node| flatten(graph, node.input(0)?, node.int("axis", 1))),
    one("Squeeze", "axes", squeeze),
    one("Unsqueeze", "axes", unsqueeze),
    one("Transpose", "perm", |graph, node| {
        let x = node.input(0)?;
        let order = node.ints("perm").map_or(Ok((0..x.rank()).rev().collect()), |it| axes_of(x, &it))?;
        graph.transpose(x, &order)
    }),
    one("Expand", "", |graph, node| graph.expand(node.input(0)?, &node.input(1)?.sizes()?)),
    one("Tile", "", tile),
    one("Concat", "axis", |graph, node| {
        let parts = Vec::from_iter(node.inputs.iter().flatten().cloned());
        let rank = parts.iter().map(Value::rank).max().unwrap_or(0);
        graph.concat(&parts, wrap_axis(node.int("axis", 0), rank)?)
    }),
    many("Split", "axis split num_outputs", split),
    Rule {
        kind: "SplitToSequence",
        attrs: "axis keepdims",
        translate: Translate::ToSequence(split_to_sequence),
    },
    one("DepthToSpace", "blocksize mode", depth_to_space),
    one("SpaceToDepth", "blocksize mode", space_to_depth),
];

fn shape(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let x = node.input(0)?;
    let rank = x.rank() as i64;
    let place = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let sizes = x.shape.get(place(node.int("start", 0))..place(node.int("end", rank))).unwrap_or_default();
    graph.constant(DType::Int64, &[sizes.len()], &Vec::from_iter(sizes.iter().copied().map(Element::Int)))
}

fn constant_of_shape(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let fill = match node.proto.attr("value").and_then(|attr| attr.t.as_ref()) {
        None => graph.number(DType::Fp32, 0.0)?,
        Some(proto) => {
            dtype_of(proto.data_type()).ok_or("halfpass lacks the element type of its value")?;
            let tensor = node.model.tensor(proto).and_then(|tensor| tensor.reshaped(&[]));
            let tensor = tensor.map_err(|_| "its value is not one number")?;
            Value::of_tensor(&graph.fresh("constant"), tensor, Contents::Constant)
        }
    };
    graph.expand(&fill, &node.input(0)?.sizes()?)
}

/// How many of `start`, `start + step` and so on come before `end`.
pub(super) fn count_steps(start: i64, end: i64, step: i64) -> Option<i64> {
    let distance = end.checked_sub(start)?.checked_mul(step.signum())?;
    let count = distance.max(0).unsigned_abs().div_ceil(step.unsigned_abs().max(1));
    i64::try_from(count).ok().filter(|_| step != 0)
}

fn range(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (start, end, step) = (node.input(0)?, node.input(1)?, node.input(2)?);
    if start.dtype.is_float() {
        let (first, last, stride) =
            (start.only(Value::reals)?, end.only(Value::reals)?, step.only(Value::reals)?);
        let count = ((last - first) / stride).ceil().max(0.0) as i64;
        let term = |place: &[usize]| Some(Element::Float(first + place[0] as f64 * stride));
        return graph
            .fold(start.dtype, &[count.into()], term)
            .ok_or_else(|| format!("it has {count} elements"));
    }
    let (first, last, step) = (start.only(Value::sizes)?, end.only(Value::sizes)?, step.only(Value::ints)?);
    let count = Size::of(|batch| count_steps(first.at(batch), last.at(batch), step))?;
    let terms = graph.range(first, count, step)?;
    graph.cast(&terms, start.dtype)
}

fn reshape(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, mut shape) = (node.input(0)?, node.input(1)?.sizes()?);
    for (size, &old) in shape.iter_mut().zip(&x.shape) {
        if *size == Size::ZERO && !node.flag("allowzero") {
            *size = old;
        }
    }
    if let Some(axis) = shape.iter().position(|&size| size == Size::from(-1)) {
        let others = replaced(&shape, axis, &[]);
        shape[axis] =
            Size::of(|batch| product_at(&x.shape, batch)?.checked_div(product_at(&others, batch)?))?;
    }
    graph.reshape(x, &shape)
}

/// A matrix whose rows are the axes before `axis`.
pub(super) fn flatten(graph: &mut Graph, x: &Value, axis: i64) -> Outcome<Value> {
    let (rows, columns) = x.shape.split_at(if axis == x.rank() as i64 { x.rank() } else { x.axis(axis)? });
    graph.reshape(x, &[Size::product(rows)?, Size::product(columns)?])
}

fn squeeze(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let x = node.input(0)?;
    // An empty input names no axis, and an empty attribute is as good as none.
    let axes =
        match node.ints_or_input("axes", 1)?.filter(|axes| !axes.is_empty() || node.optional(1).is_some()) {
            Some(axes) => axes_of(x, &axes)?,
            None if x.shape.iter().any(|size| size.is_open() && size.at(1) == 1) => {
                return Err("it would drop the batch axis of a single row".to_owned());
            }
            None => (0..x.rank()).filter(|&axis| x.shape[axis] == Size::ONE).collect(),
        };
    let kept = (0..x.rank()).filter(|axis| !axes.contains(axis));
    graph.reshape(x, &Vec::from_iter(kept.map(|axis| x.shape[axis])))
}

fn unsqueeze(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, axes) = (node.input(0)?, node.ints_or_input("axes", 1)?.ok_or("it names no axes")?);
    let mut is_new = vec![false; x.rank() + axes.len()];
    for axis in axes {
        let axis = wrap_axis(axis, is_new.len())?;
        is_new[axis] = true;
    }
    let mut old = x.shape.iter().copied();
    let shape: Option<Vec<Size>> =
        is_new.iter().map(|&new| if new { Some(Size::ONE) } else { old.next() }).collect();
    graph.reshape(x, &shape.ok_or("it names an axis twice")?)
}

fn tile(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (mut x, repeats) = (node.input(0)?.clone(), node.input(1)?.sizes()?);
    if repeats.len() != x.rank() {
        return Err("it needs one count for each axis".to_owned());
    }
    for (axis, &count) in repeats.iter().enumerate().filter(|&(_, &count)| count != Size::ONE) {
        let sizes = [count, x.shape[axis]];
        let single = graph.unsqueeze(&x, axis)?;
        let copies = graph.expand(&single, &replaced(&x.shape, axis, &sizes))?;
        x = graph.reshape(&copies, &replaced(&x.shape, axis, &[Size::product(&sizes)?]))?;
    }
    Ok(x)
}

fn split(graph: &mut Graph, node: &Node) -> Outcome<Vec<Value>> {
    let x = node.input(0)?;
    let axis = x.axis(node.int("axis", 0))?;
    let sizes = match (node.optional(1), node.ints("split")) {
        (Some(sizes), _) => sizes.sizes()?,
        (None, Some(sizes)) => sizes.into_iter().map(Size::from).collect(),
        (None, None) => {
            let (size, parts) = (x.shape[axis], node.proto.output.len() as i64);
            let part = Size::of(|batch| count_steps(0, size.at(batch), parts))?;
            let last = Size::of(|batch| size.at(batch).checked_sub(part.at(batch).checked_mul(parts - 1)?))?;
            [vec![part; parts as usize - 1], vec![last]].concat()
        }
    };
    cut(graph, x, axis, &sizes)
}

fn split_to_sequence(graph: &mut Graph, node: &Node) -> Outcome<Vec<Value>> {
    let x = node.input(0)?;
    let axis = x.axis(node.int("axis", 0))?;
    let part = match node.optional(1) {
        Some(sizes) if sizes.rank() > 0 => return cut(graph, x, axis, &sizes.sizes()?),
        Some(size) => size.only(Value::ints)?,
        None => 1,
    };
    let size = x.fixed_size(axis)?;
    let count =
        count_steps(0, size, part).filter(|&count| count <= MOST_PARTS).ok_or("it has too many parts")?;
    let parts = cut(graph, x, axis, &Vec::from_iter((0..count).map(|it| part.min(size - it * part).into())))?;
    // onnxruntime also drops the axis beside a part size of 1, which is how PyTorch exports `unbind`.
    if part != 1 || node.int("keepdims", 1) != 0 {
        return Ok(parts);
    }
    parts.iter().map(|part| graph.reshape(part, &replaced(&x.shape, axis, &[]))).collect()
}

/// Consecutive parts of an axis.
fn cut(graph: &mut Graph, x: &Value, axis: usize, sizes: &[Size]) -> Outcome<Vec<Value>> {
    let mut starts = vec![Size::ZERO];
    for (part, size) in sizes.iter().enumerate() {
        starts.push(Size::of(|batch| starts[part].at(batch).checked_add(size.at(batch)))?);
    }
    let fit = starts.last() == Some(&x.shape[axis]) && sizes.iter().all(|size| size.at(1) >= 0);
    if !fit || sizes.len() > MOST_PARTS as usize {
        return Err(format!("its parts do not make up axis {axis} of `{}`", x.name));
    }
    match sizes.iter().map(|size| size.fixed()).collect::<Option<Vec<i64>>>() {
        Some(sections) if !x.is_known() => {
            let op = Op::new("split").attr("sections", sections).attr("axis", axis as i64);
            graph.emit_many(op, &[("X", x)], sizes.len())
        }
        _ => sizes.iter().zip(starts).map(|(&size, start)| graph.slice(x, axis, start, size)).collect(),
    }
}

/// The channels, the height, the width and the side of a block.
fn blocks(node: &Node) -> Outcome<[i64; 4]> {
    let (x, block) = (node.input(0)?, node.int("blocksize", 0));
    if x.rank() != 4 || !(1..=1 << 10).contains(&block) {
        return Err("it needs images and a block size".to_owned());
    }
    Ok([x.fixed_size(1)?, x.fixed_size(2)?, x.fixed_size(3)?, block])
}

fn regroup(
    graph: &mut Graph,
    x: &Value,
    split: [i64; 5],
    order: [usize; 6],
    joined: [i64; 3],
) -> Outcome<Value> {
    let batched =
        |sizes: &[i64]| Vec::from_iter(x.shape[..1].iter().copied().chain(sizes.iter().map(|&it| it.into())));
    let split = graph.reshape(x, &batched(&split))?;
    let moved = graph.transpose(&split, &order)?;
    graph.reshape(&moved, &batched(&joined))
}

fn depth_to_space(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let [channels, height, width, block] = blocks(node)?;
    let depth = channels / (block * block);
    let (split, order) = match node.text("mode", "DCR") {
        "DCR" => ([block, block, depth, height, width], [0, 3, 4, 1, 5, 2]),
        "CRD" => ([depth, block, block, height, width], [0, 1, 4, 2, 5, 3]),
        _ => return Err(node.unsupported("mode")),
    };
    regroup(graph, node.input(0)?, split, order, [depth, height * block, width * block])
}

fn space_to_depth(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let [channels, height, width, block] = blocks(node)?;
    let (rows, columns) = (height / block, width / block);
    let split = [channels, rows, block, columns, block];
    let order = match node.text("mode", "DCR") {
        "DCR" => [0, 3, 5, 1, 2, 4],
        "CRD" => [0, 1, 3, 5, 2, 4],
        _ => return Err(node.unsupported("mode")),
    };
    regroup(graph, node.input(0)?, split, order, [channels * block * block, rows, columns])
}
