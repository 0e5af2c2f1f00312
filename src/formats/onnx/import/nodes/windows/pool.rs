//! Pooling. Along an axis whose windows no op describes, such as dilated ones, their cells are first laid side by side.

use super::{MOST_CELLS, Node, Slide, as_input, each, sliding, space};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, listed};
use crate::formats::import::value::{Element, Value};
use crate::ir::{DType, Op};

impl Slide {
    /// With the padding that `ceil_mode` adds for a last window. None may start in the padding after.
    fn rounded_up(self, node: &Node) -> Self {
        let last_start = (self.room() + self.stride - 1).div_euclid(self.stride) * self.stride;
        let is_kept = node.flag("ceil_mode") && last_start < self.size + self.pads[0];
        Self {
            pads: [self.pads[0], self.pads[1] + if is_kept { last_start - self.room() } else { 0 }],
            ..self
        }
    }

    /// The same windows, once they lie side by side.
    fn unrolled(self) -> Outcome<Self> {
        let size = self.count()?.checked_mul(self.window).filter(|&size| size <= 2 * MOST_CELLS);
        Ok(Self {
            size: size.ok_or("it has too many windows")?,
            window: self.window,
            stride: self.window,
            ..Self::NONE
        })
    }

    /// The first and the last tap of a window that lie in the image.
    fn taps_inside(self, window: i64) -> [i64; 2] {
        let start = self.cell(window, 0);
        [
            -start.min(0).div_euclid(self.dilation),
            (self.size - 1 - start).div_euclid(self.dilation).min(self.window - 1),
        ]
    }

    fn check_windows_hold_cells(self) -> Outcome<()> {
        let is_empty = |window: i64| matches!(self.taps_inside(window), [first, last] if first > last);
        let count = self.count()?;
        // Only an image narrower than the dilation can slip between the taps of a middle window.
        let slips = self.size < self.dilation && (0..count.min(4 * MOST_CELLS)).any(is_empty);
        if is_empty(0) || is_empty(count - 1) || slips {
            return Err("halfpass does not translate a window that lies wholly in the padding".to_owned());
        }
        Ok(())
    }
}

fn windows(graph: &mut Graph, node: &Node) -> Outcome<(Value, Vec<Slide>)> {
    Slide::over_input(graph, node, &node.ints("kernel_shape").unwrap_or_default())
}

fn pooling(kind: &str, slides: &[Slide]) -> Op {
    sliding(kind, slides).attr("ksize", each(slides, |slide| slide.window))
}

pub(super) fn max(graph: &mut Graph, node: &Node) -> Outcome<Vec<Value>> {
    let (mut image, mut slides) = windows(graph, node)?;
    let (original, wants_indices) =
        (image.clone(), node.proto.output.get(1).is_some_and(|name| !name.is_empty()));
    if image.dtype == DType::Uint8 {
        image = graph.cast(&image, DType::Fp32)?;
    }
    let mut sources = Vec::new();
    for (axis, slide) in (2..).zip(&mut slides) {
        let given = slide.rounded_up(node);
        given.check_windows_hold_cells()?;
        if given.dilation == 1 && (!wants_indices || given.pads[0] == given.pads[1]) {
            *slide = given;
            sources.push(None);
            continue;
        }
        *slide = given.unrolled()?;
        // A tap in the padding repeats its window's nearest cell, which changes no maximum.
        let cell = |at: &[usize]| {
            let (window, tap) = (at[0] as i64 / given.window, at[0] as i64 % given.window);
            let [first, last] = given.taps_inside(window);
            Some(Element::int(given.cell(window, tap.max(first).min(last))))
        };
        let cells = graph.fold(DType::Int64, &[slide.size.into()], cell).ok_or("it is too large")?;
        image = graph.gather(&image, axis, &cells)?;
        sources.push(Some(cells));
    }
    let mut results = match wants_indices {
        true => with_indices(graph, node, &image, &slides, &sources, &original)?,
        false => vec![graph.emit(pooling("pool?d", &slides).attr("pooling_type", "max"), &[("X", &image)])?],
    };
    results[0] = graph.cast(&results[0], original.dtype)?;
    results.iter().map(|result| as_input(graph, node, result)).collect()
}

/// The maxima, and their places in all of `original`. `sources` has the cells of each axis that was unrolled.
fn with_indices(
    graph: &mut Graph,
    node: &Node,
    image: &Value,
    slides: &[Slide],
    sources: &[Option<Value>],
    original: &Value,
) -> Outcome<Vec<Value>> {
    let pooled = graph.emit_pair(pooling("max_pool?d_with_index", slides), image, "Mask", DType::Int32)?;
    let sizes = space(original)?;
    let planes = graph.range(Size::ZERO, Size::product(&original.shape[..2])?, sizes.iter().product())?;
    let mut places =
        graph.reshape(&planes, &[&original.shape[..2], &vec![Size::ONE; sizes.len()]].concat())?;
    let mut rest = graph.cast(&pooled[1], DType::Int64)?;
    for (axis, (slide, source)) in slides.iter().zip(sources).enumerate().rev() {
        let mut cell = graph.with_number("elementwise_mod", &rest, slide.size as f64)?;
        rest = graph.with_number("elementwise_div", &rest, slide.size as f64)?;
        if let Some(source) = source {
            cell = graph.gather(source, 0, &cell)?;
        }
        let faster = if node.flag("storage_order") { &sizes[..axis] } else { &sizes[axis + 1..] };
        let term = graph.with_number("elementwise_mul", &cell, faster.iter().product::<i64>() as f64)?;
        places = graph.add(&places, &term)?;
    }
    Ok(vec![pooled[0].clone(), places])
}

/// The mean of each window. Its divisor counts the cells of the image, and of the padding that `counted` gives.
fn mean(
    graph: &mut Graph,
    node: &Node,
    image: &Value,
    slides: &[Slide],
    counted: impl Fn(Slide) -> [i64; 2],
) -> Outcome<Value> {
    let (mut image, zero) = (image.clone(), graph.number(image.dtype, 0.0)?);
    let (mut plain, mut corrections) = (Vec::new(), Vec::new());
    for (axis, &given) in (2..).zip(slides) {
        // The ops count no padding, so zeros that should count become part of the image.
        let (zeros, pads) = (counted(given), given.rounded_up(node).pads);
        image = graph.pad(&image, axis, zeros, &zero)?;
        let slide = Slide {
            size: given.size + zeros[0] + zeros[1],
            pads: [pads[0] - zeros[0], pads[1] - zeros[1]],
            ..given
        };
        slide.check_windows_hold_cells()?;
        if slide.dilation == 1 {
            plain.push(slide);
            continue;
        }
        let size = plain.push_mut(slide.unrolled()?).size;
        image = graph.pad(&image, axis, slide.pads, &zero)?;
        image = graph.pick(&image, axis, size, |at| {
            slide.cell(at / slide.window, at % slide.window) + slide.pads[0]
        })?;
        if slide.pads != [0, 0] {
            let correction = |at: &[usize]| {
                let [first, last] = slide.taps_inside(at[0] as i64);
                Some(Element::Float(slide.window as f64 / (last - first + 1) as f64))
            };
            let factors =
                graph.fold(image.dtype, &[slide.count()?.into()], correction).ok_or("it is too large")?;
            corrections.push(graph.along(&factors, axis, image.rank())?);
        }
    }
    let means = graph.emit(pooling("pool?d", &plain).attr("pooling_type", "avg"), &[("X", &image)])?;
    corrections.iter().try_fold(means, |means, factors| graph.mul(&means, factors))
}

pub(super) fn average(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (image, slides) = windows(graph, node)?;
    // onnxruntime leaves these taps out of the divisor, and ONNX's own tests count them.
    let overhangs = |slide: &Slide| slide.dilation > 1 && slide.rounded_up(node).pads != slide.pads;
    if node.flag("count_include_pad") && slides.iter().any(overhangs) {
        return Err(
            "halfpass does not translate `count_include_pad` for a dilated window that `ceil_mode` adds, \
                    on which runtimes differ; pad the input instead"
                .to_owned(),
        );
    }
    let counted = |slide: Slide| if node.flag("count_include_pad") { slide.pads } else { [0, 0] };
    let means = mean(graph, node, &image, &slides, counted)?;
    as_input(graph, node, &means)
}

fn order(node: &Node) -> Outcome<f64> {
    match node.int("p", 2) {
        order @ 1.. => Ok(order as f64),
        order => Err(format!("`p` cannot be {order}")),
    }
}

pub(super) fn norm(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let ((image, slides), order) = (windows(graph, node)?, order(node)?);
    let sizes = graph.unary("abs", &image)?;
    let powers = graph.emit(Op::new("pow").attr("factor", order as f32), &[("X", &sizes)])?;
    let means = mean(graph, node, &powers, &slides, |slide| slide.rounded_up(node).pads)?;
    let cells = slides.iter().map(|slide| slide.window as f64).product();
    let sums = graph.with_number("elementwise_mul", &means, cells)?;
    // A root has no slope at 0, and a window of zeros should pass no gradient.
    let (is_zero, one) = (graph.with_number("equal", &sums, 0.0)?, graph.number(sums.dtype, 1.0)?);
    let positive = graph.select(&is_zero, &one, &sums)?;
    let roots = graph.with_number("elementwise_pow", &positive, 1.0 / order)?;
    let norms = graph.select(&is_zero, &sums, &roots)?;
    as_input(graph, node, &norms)
}

pub(super) fn global(graph: &mut Graph, node: &Node, kind: &str) -> Outcome<Value> {
    let x = node.input(0)?;
    if x.rank() != 4 {
        let axes = Vec::from_iter(2..x.rank());
        return graph.reduce(if kind == "max" { "reduce_max" } else { "reduce_mean" }, x, &axes, true);
    }
    let op = Op::new("pool2d").attr("pooling_type", kind).attr("ksize", vec![1, 1]);
    graph.emit(op.attr("global_pooling", true), &[("X", x)])
}

pub(super) fn global_norm(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let x = node.input(0)?;
    let (planes, cells) = x.shape.split_at_checked(2).ok_or("its input has no channels")?;
    let rows = graph.reshape(x, &[planes, &[Size::product(cells)?]].concat())?;
    let norms = graph.emit(Op::new("p_norm").attr("porder", order(node)? as f32), &[("X", &rows)])?;
    graph.reshape(&norms, &[planes, &vec![Size::ONE; cells.len()]].concat())
}

pub(super) fn unpool(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, indices) = (node.input(0)?, node.input(1)?);
    let slides = Slide::all(node, &space(x)?, &node.ints("kernel_shape").unwrap_or_default())?;
    let spread = x.shape[..2].iter().copied().chain(slides.iter().map(|slide| slide.spread().into()));
    let shape = node.optional(2).map_or(Ok(spread.collect()), Value::sizes)?;
    if indices.shape != x.shape || shape.len() != x.rank() {
        return Err(format!("its indices or its result do not go with an input of {}", listed(&x.shape)));
    }
    let (count, zero) = ([Size::product(&x.shape)?], graph.number(x.dtype, 0.0)?);
    let (values, indices) = (graph.reshape(x, &count)?, graph.reshape(indices, &count)?);
    let zeros = graph.expand(&zero, &[Size::product(&shape)?])?;
    let cells = graph
        .emit(Op::new("put_along_axis"), &[("Input", &zeros), ("Index", &indices), ("Value", &values)])?;
    graph.reshape(&cells, &shape)
}
