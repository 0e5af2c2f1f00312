//! Convolution: plain, transposed and deformable; and `Col2Im`, which is half of a transposed one.

use super::{MOST_SIZE, Node, Slide, as_image, as_input, each, list, shared_out, sliding, space};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, listed};
use crate::formats::import::value::{Element, Value};
use crate::ir::Op;

fn convolution(kind: &str, node: &Node, slides: &[Slide]) -> Op {
    sliding(kind, slides)
        .attr("dilations", each(slides, |slide| slide.dilation))
        .attr("groups", node.int("group", 1))
}

fn with_bias(graph: &mut Graph, node: &Node, image: Value, position: usize) -> Outcome<Value> {
    let image = match node.optional(position) {
        Some(bias) => {
            graph.emit(Op::new("elementwise_add").attr("axis", 1), &[("X", &image), ("Y", bias)])?
        }
        None => image,
    };
    as_input(graph, node, &image)
}

pub(super) fn plain(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (image, slides) = Slide::over_input(graph, node, &space(node.input(1)?)?)?;
    let filter = as_image(graph, node.input(1)?)?;
    let result =
        graph.emit(convolution("conv?d", node, &slides), &[("Input", &image), ("Filter", &filter)])?;
    with_bias(graph, node, result, 2)
}

pub(super) fn transposed(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let window = space(node.input(1)?)?;
    let (image, mut slides) = Slide::over_input(graph, node, &window)?;
    let (count, first) = (window.len(), slides.len() - window.len());
    let (extras, asked) =
        (list(node, "output_padding", count, 0)?, node.ints("output_shape").unwrap_or_default());
    if ![0, count, count + 2].contains(&asked.len())
        || !asked.iter().all(|size| (0..MOST_SIZE).contains(size))
    {
        return Err(format!("`output_shape` cannot be {asked:?}"));
    }
    // The cells at the end of each axis that no window reaches.
    let mut beyond = vec![0; slides.len()];
    for (axis, slide) in slides[first..].iter_mut().enumerate() {
        let whole = Slide { pads: [0, 0], ..*slide }.spread() + extras[axis];
        let mut end = slide.pads[1];
        if !asked.is_empty() || node.text("auto_pad", "").starts_with("SAME") {
            let size = asked.get(asked.len().saturating_sub(count) + axis).copied();
            if size.is_none() && whole < slide.size * slide.stride {
                return Err(
                    "halfpass does not translate `auto_pad` for a stride wider than the window; give `pads`"
                        .to_owned(),
                );
            }
            let padding = whole - size.unwrap_or(slide.size * slide.stride);
            if padding < 0 && extras[axis] - padding >= slide.stride {
                return Err(format!(
                    "`output_shape` cannot be {asked:?}, which is a stride beyond its windows"
                ));
            }
            [slide.pads[0], end] = if padding < 0 { [0, padding] } else { shared_out(node, padding) };
        }
        (slide.pads[1], beyond[first + axis]) = ((end - extras[axis]).max(0), (extras[axis] - end).max(0));
    }
    let within =
        Vec::from_iter(slides.iter().zip(&beyond).map(|(slide, &cells)| cells.min(slide.stride - 1)));
    let op = convolution("conv?d_transpose", node, &slides).attr("output_padding", within.clone());
    let filter = as_image(graph, node.input(1)?)?;
    let mut result = graph.emit(op, &[("Input", &image), ("Filter", &filter)])?;
    let zero = graph.number(result.dtype, 0.0)?;
    for (axis, (beyond, within)) in (2..).zip(beyond.into_iter().zip(within)) {
        result = graph.pad(&result, axis, [0, beyond - within], &zero)?;
    }
    with_bias(graph, node, result, 2)
}

/// Samples the image under every moved tap, and applies the filter to those samples as channels.
pub(super) fn deformable(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, filter, offsets) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let [rows, columns] = Slide::all(node, &space(x)?, &space(filter)?)?[..] else {
        return Err("halfpass translates deformable windows of two axes".to_owned());
    };
    let (groups, channels) = (node.int("offset_group", 1), x.fixed_size(1)?);
    if groups < 1 || channels % groups != 0 {
        return Err(format!("`offset_group` cannot be {groups}"));
    }
    let (taps, across) = (Size::from(rows.window * columns.window), columns.count()?);
    let places = [rows.count()?.into(), across.into()];
    let expected = [x.shape[0], Size::product(&[groups.into(), taps, 2.into()])?, places[0], places[1]];
    if offsets.shape != expected {
        return Err(format!("its offsets should be {}", listed(&expected)));
    }
    let (images, points) = (Size::product(&[x.shape[0], groups.into()])?, Size::product(&places)?);
    let offsets = graph.reshape(offsets, &[images, taps, 2.into(), places[0], places[1]])?;
    let mut coordinates = Vec::new();
    for (axis, slide) in [(1, columns), (0, rows)] {
        let cell = |at: &[usize]| {
            let tap = [at[0] as i64 / columns.window, at[0] as i64 % columns.window][axis];
            Some(Element::int(slide.cell(at[1 + axis] as i64, tap)))
        };
        let mut shape = [taps, Size::ONE, Size::ONE];
        shape[1 + axis] = places[axis];
        let cells = graph.fold(x.dtype, &shape, cell).ok_or("it is too large")?;
        let offset = graph.cell(&offsets, 2, (axis as i64).into())?;
        let moved = graph.add(&offset, &cells)?;
        coordinates.push(graph.reshape(&moved, &[images, taps, points, Size::ONE])?);
    }
    let grid = graph.concat(&coordinates, 3)?;
    let grouped = graph.reshape(x, &[images, (channels / groups).into(), x.shape[2], x.shape[3]])?;
    let op = Op::new("grid_sample").attr("normalized", false);
    let mut samples = graph.emit(op, &[("X", &grouped), ("Grid", &grid)])?;
    if let Some(mask) = node.optional(4) {
        let mask = graph.reshape(mask, &[images, Size::ONE, taps, points])?;
        samples = graph.mul(&samples, &mask)?;
    }
    let samples =
        graph.reshape(&samples, &[x.shape[0], Size::product(&[x.shape[1], taps])?, places[0], places[1]])?;
    let filter = graph
        .reshape(filter, &[filter.shape[0], Size::product(&filter.shape[1..])?, Size::ONE, Size::ONE])?;
    let result = graph
        .emit(convolution("conv?d", node, &[Slide::NONE; 2]), &[("Input", &samples), ("Filter", &filter)])?;
    with_bias(graph, node, result, 3)
}

/// `fold` takes two axes: first the last two, and then each earlier one beside all that are done.
pub(super) fn columns_to_image(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, sizes) = (node.input(0)?, node.input(1)?.ints()?);
    let mut rest = Slide::all(node, &sizes, &node.input(2)?.ints()?)?;
    let taps = |slides: &[Slide]| {
        Size::product(&Vec::from_iter(slides.iter().map(|slide| Size::from(slide.window))))
    };
    let places = |slides: &[Slide]| {
        Size::product(&slides.iter().map(|slide| slide.count().map(Size::from)).collect::<Outcome<Vec<_>>>()?)
    };
    if x.rank() != 3 || x.shape[2] != places(&rest)? {
        return Err(format!("`{}` should hold {} columns", x.name, places(&rest)?));
    }
    let channels = Size::from(x.fixed_size(1)? / taps(&rest)?.base);
    let planes = Size::product(&[x.shape[0], channels])?;
    let (mut image, mut last) = (x.clone(), rest.pop().unwrap_or(Slide::NONE));
    loop {
        let pair = [rest.pop().unwrap_or(Slide::NONE), last];
        let split = [planes, taps(&rest)?, taps(&pair)?, places(&rest)?, places(&pair)?];
        image = graph.reshape(&image, &split)?;
        image = graph.transpose(&image, &[0, 1, 3, 2, 4])?;
        image = graph.reshape(&image, &[Size::product(&image.shape[..3])?, split[2], split[4]])?;
        let op = Op::new("fold")
            .attr("output_sizes", each(&pair, |slide| slide.size))
            .attr("kernel_sizes", each(&pair, |slide| slide.window))
            .attr("strides", each(&pair, |slide| slide.stride))
            .attr("dilations", each(&pair, |slide| slide.dilation))
            .attr("paddings", [0, 1].map(|side| each(&pair, |slide| slide.pads[side])).concat());
        image = graph.emit(op, &[("X", &image)])?;
        if rest.is_empty() {
            let shape = [x.shape[0], channels].into_iter().chain(sizes.into_iter().map(Size::from));
            return graph.reshape(&image, &Vec::from_iter(shape));
        }
        last = Slide { size: pair[0].size * pair[1].size, ..Slide::NONE };
    }
}
