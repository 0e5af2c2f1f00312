//! Convolution, pooling and resizing. A signal of one axis is taken for an image of one row.

use super::arithmetic::scaled;
use super::{Call, Rule, apply, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{replaced, with_rank};
use crate::formats::import::value::Value;
use crate::formats::torch::call::Item;
use crate::ir::{Attr, DType, Op};

pub(super) const RULES: &[Rule] = &[
    one("convolution", convolution),
    one("max_pool2d max_pool3d avg_pool2d avg_pool3d", |graph, call| on_batch(graph, call, pool)),
    many(
        "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d",
        pool_with_places,
    ),
    one("_adaptive_avg_pool2d _adaptive_avg_pool3d", |graph, call| {
        on_batch(graph, call, |graph, call, x| {
            let op =
                Op::new(format!("pool{}d", space(call))).attr("pooling_type", "avg").attr("adaptive", true);
            apply(graph, op.attr("ksize", each(call, "output_size", space(call), 1)?), x)
        })
    }),
    one(
        "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec upsample_linear1d.vec \
         upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_bicubic2d.vec",
        resize,
    ),
    one("grid_sampler_2d grid_sampler_3d", |graph, call| {
        let pick = |name: &str, words: [&'static str; 3]| -> Outcome<&str> {
            words.get(call.int(name)? as usize).copied().ok_or_else(|| format!("its `{name}` is unknown"))
        };
        let op = Op::new("grid_sample")
            .attr("mode", pick("interpolation_mode", ["bilinear", "nearest", "bicubic"])?);
        let op = op
            .attr("padding_mode", pick("padding_mode", ["zeros", "border", "reflection"])?)
            .attr("flat_at_border", true);
        let inputs = [("X", call.x()?), ("Grid", call.tensor("grid")?)];
        graph.emit(op.attr("align_corners", call.flag("align_corners")), &inputs)
    }),
];

/// The number of axes of space that the operator's name has.
fn space(call: &Call) -> usize {
    [1, 2, 3].into_iter().find(|axes| call.name().contains(&format!("{axes}d"))).unwrap_or(2)
}

/// A number for each axis, where one stands for all.
fn each(call: &Call, name: &str, axes: usize, usual: i64) -> Outcome<Vec<i64>> {
    let given = call.ints(name)?;
    Ok(if given.len() > 1 { given } else { vec![given.first().copied().unwrap_or(usual); axes] })
}

fn convolution(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (mut x, mut filter) = (call.x()?.clone(), call.tensor("weight")?.clone());
    let (axes, is_transposed) = (filter.rank().saturating_sub(2), call.flag("transposed"));
    let list = |name: &str, usual: i64| -> Outcome<Vec<i64>> {
        Ok([vec![usual; usize::from(axes == 1)], each(call, name, axes, usual)?].concat())
    };
    if axes == 1 {
        (x, filter) = (graph.unsqueeze(&x, 2)?, graph.unsqueeze(&filter, 2)?);
    }
    let mut op = Op::new(format!("conv{}d{}", axes.max(2), if is_transposed { "_transpose" } else { "" }));
    op = op.attr("strides", list("stride", 1)?).attr("paddings", list("padding", 0)?);
    op = op.attr("dilations", list("dilation", 1)?).attr("groups", call.int("groups")?);
    let extra = list("output_padding", 0)?;
    op = if is_transposed { op.attr("output_padding", extra) } else { op };
    let mut result = graph.emit(op, &[("Input", &x), ("Filter", &filter)])?;
    if let Some(bias) = call.optional("bias") {
        result = graph.emit(Op::new("elementwise_add").attr("axis", 1), &[("X", &result), ("Y", bias)])?;
    }
    if axes == 1 { graph.reshape(&result, &replaced(&result.shape, 2, &[])) } else { Ok(result) }
}

/// Gives an image that comes alone a batch of one.
fn on_batch(
    graph: &mut Graph,
    call: &Call,
    work: fn(&mut Graph, &Call, &Value) -> Outcome<Value>,
) -> Outcome<Value> {
    let x = call.x()?;
    if x.rank() == space(call) + 2 {
        return work(graph, call, x);
    }
    let result = graph.unsqueeze(x, 0).and_then(|batch| work(graph, call, &batch))?;
    graph.reshape(&result, &result.shape[1..])
}

/// A pool's windows along each axis.
struct Windows {
    sizes: Vec<i64>,
    strides: Vec<i64>,
    pads: Vec<i64>,
    /// The padding at the end that gives PyTorch's number of windows, of which the last must start inside the image.
    ends: Vec<i64>,
}

impl Windows {
    fn of(call: &Call, x: &Value) -> Outcome<Self> {
        let axes = space(call);
        if each(call, "dilation", axes, 1)?.iter().any(|&step| step != 1) {
            return Err("halfpass does not translate a pool with a `dilation`".to_owned());
        }
        let (sizes, pads) = (each(call, "kernel_size", axes, 1)?, each(call, "padding", axes, 0)?);
        let strides =
            if call.ints("stride")?.is_empty() { sizes.clone() } else { each(call, "stride", axes, 1)? };
        let end = |axis: usize| {
            let (size, pad, stride) = (x.fixed_size(2 + axis)?, pads[axis], strides[axis].max(1));
            let room = size + 2 * pad - sizes[axis];
            let last =
                (room + if call.flag("ceil_mode") { stride - 1 } else { 0 }).div_euclid(stride) * stride;
            Ok(pad + (if last >= size + pad { last - stride } else { last } - room).max(0))
        };
        let ends = (0..axes).map(end).collect::<Outcome<_>>()?;
        Ok(Self { sizes, strides, pads, ends })
    }

    fn op(&self, kind: &str, pads: &[i64], ends: &[i64]) -> Op {
        let paddings = Vec::from_iter(pads.iter().zip(ends).flat_map(|(&before, &after)| [before, after]));
        let op = Op::new(format!("pool{}d", self.sizes.len())).attr("pooling_type", kind);
        op.attr("ksize", self.sizes.clone()).attr("strides", self.strides.clone()).attr("paddings", paddings)
    }
}

fn pool(graph: &mut Graph, call: &Call, x: &Value) -> Outcome<Value> {
    let windows = Windows::of(call, x)?;
    let Windows { pads, ends, sizes, .. } = &windows;
    let (counts_padding, divisor) = (call.flag("count_include_pad"), call.int_or("divisor_override", 0)?);
    if divisor == 0 && (!counts_padding || pads == ends) {
        return apply(graph, windows.op(&call.name()[..3], pads, ends).attr("exclusive", !counts_padding), x);
    }
    // The padding counts, but without a divisor not what a last window reaches beyond it.
    let counted = if divisor == 0 { pads } else { ends };
    let paddings = pads.iter().zip(counted).flat_map(|(&before, &after)| [before, after]);
    let padded =
        apply(graph, Op::new("pad").attr("paddings", Vec::from_iter([0; 4].into_iter().chain(paddings))), x)?;
    let beyond = Vec::from_iter(ends.iter().zip(counted).map(|(end, counted)| end - counted));
    let mean = apply(graph, windows.op("avg", &vec![0; pads.len()], &beyond), &padded)?;
    if divisor == 0 {
        Ok(mean)
    } else {
        scaled(graph, &mean, sizes.iter().product::<i64>() as f64 / divisor as f64)
    }
}

fn pool_with_places(graph: &mut Graph, call: &Call) -> Outcome<Vec<Value>> {
    let (given, axes) = (call.x()?, space(call));
    let x = graph.reshape(given, &with_rank(&given.shape, axes + 2))?;
    let mut op = Op::new(format!("max_pool{axes}d_with_index"));
    op = if call.has("output_size") {
        op.attr("adaptive", true).attr("ksize", each(call, "output_size", axes, 1)?)
    } else {
        let Windows { sizes, strides, pads, ends } = Windows::of(call, &x)?;
        let op = op.attr("ksize", sizes).attr("strides", strides).attr("partial_windows", pads != ends);
        op.attr("paddings", pads)
    };
    let results = graph.emit_pair(op, &x, "Mask", DType::Int32)?;
    let shape = &results[0].shape[x.rank() - given.rank()..];
    let places = graph.cast(&results[1], DType::Int64)?;
    Ok(vec![graph.reshape(&results[0], shape)?, graph.reshape(&places, shape)?])
}

fn resize(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (x, axes) = (call.x()?, space(call));
    let method = call.name().trim_start_matches("upsample_").trim_end_matches(['1', '2', '3', 'd']);
    let mut scales =
        Vec::from_iter(call.list("scale_factors").unwrap_or_default().iter().filter_map(Item::float));
    let mut sizes = call.ints("output_size")?;
    // The op for the nearest cell takes no signal.
    let is_row = axes == 1 && method == "nearest";
    let image = if is_row { graph.unsqueeze(x, 2)? } else { x.clone() };
    let mut op = Op::new(format!("{method}_interp_v2")).attr("interp_method", method).attr("align_mode", 0);
    op = op.attr("align_corners", call.flag("align_corners")).attr("uniform_ratio", true);
    if sizes.is_empty() {
        scales.splice(..0, is_row.then_some(1.0));
        op = op.attr("double_scale", Attr::Doubles(scales));
    } else {
        sizes.splice(..0, is_row.then_some(1));
        op = ["out_w", "out_h", "out_d"]
            .into_iter()
            .zip(sizes.into_iter().rev())
            .fold(op, |op, (name, size)| op.attr(name, size));
    }
    let result = apply(graph, op, &image)?;
    if is_row { graph.reshape(&result, &replaced(&result.shape, 2, &[])) } else { Ok(result) }
}
