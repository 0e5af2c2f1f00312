//! Ops that move, repeat or leave out the cells of each axis on its own.

mod patches;
mod shuffle;

use super::rules::{merged, signed, without, wrap_axis};
use super::traits::linear_if_zero;
use super::{Call, Form, Gradient, Infer, Lower, OpDef, OpResult, Slot};
use crate::ir::TensorType;
use crate::kernel::{Expr, View};

/// Set on a `strided_slice` whose bounds are Python's, as in Paddle 3. No Paddle has this attribute.
pub(crate) const PYTHON_BOUNDS: &str = "python_bounds";

/// How often a border may repeat a cell, since each repeat is a term of the gradient.
const MOST_REPLICAS: i64 = 64;

/// `len` cells side by side in the result, taken every `step` cells of the input starting at `from`.
#[derive(Clone, Copy)]
struct Run {
    from: i64,
    len: i64,
    step: i64,
}

impl Run {
    fn forwards(from: i64, len: i64) -> Self {
        Self { from, len, step: 1 }
    }

    fn backwards(from: i64, len: i64) -> Self {
        Self { from, len, step: -1 }
    }
}

/// What becomes of one axis: `runs` one after another, between borders that hold a constant.
struct Layout {
    axis: usize,
    runs: Vec<Run>,
    borders: [i64; 2],
}

impl Layout {
    fn new(axis: usize, runs: impl Into<Vec<Run>>) -> Self {
        Self { axis, runs: runs.into(), borders: [0, 0] }
    }

    fn len(&self) -> i64 {
        self.runs.iter().map(|run| run.len).chain(self.borders).fold(0, i64::saturating_add)
    }

    /// Without as many cells at each end as a padding there is below zero.
    fn cropped(mut self, paddings: [i64; 2]) -> OpResult<Self> {
        let [front, back] = paddings.map(|cells| cells.saturating_neg().max(0));
        let (len, end) = (self.len(), self.len() - back);
        if front > end {
            return Err(format!(
                "`paddings` takes more cells from axis {} than it has; crop it less",
                self.axis
            ));
        }
        let kept = |from: i64, to: i64| (to.min(end) - from.max(front)).max(0);
        let crop = |(start, run): (i64, Run)| {
            let from = run.from + (front - start).clamp(0, run.len) * run.step;
            Run { from, len: kept(start, start.saturating_add(run.len)), ..run }
        };
        if front > 0 || back > 0 {
            self.runs = self.placed().map(crop).filter(|run| run.len > 0).collect();
            self.borders = [kept(0, self.borders[0]), kept(len - self.borders[1], len)];
        }
        Ok(self)
    }

    /// The runs that have cells, each with its place in the result.
    fn placed(&self) -> impl Iterator<Item = (i64, Run)> {
        let mut end = self.borders[0];
        self.runs.iter().filter(|run| run.len > 0).map(move |&run| {
            let start = end;
            end = end.saturating_add(run.len);
            (start, run)
        })
    }

    fn take(&self, input: &View, border: f64) -> Expr {
        let place = Expr::coordinate(self.axis, input.rank());
        self.placed().fold(Expr::from(border), |others, (start, run)| {
            let cell = Expr::lookup(input, self.axis, (&place - start) * run.step + run.from);
            place.ge(start).and(place.lt(start + run.len)).select(cell, others)
        })
    }

    fn give_back(&self, grad: &View) -> Expr {
        let place = Expr::coordinate(self.axis, grad.rank());
        let terms = self.placed().map(|(start, run)| {
            let distance = (&place - run.from) * run.step.signum();
            let count = &distance / run.step.abs();
            let is_taken =
                distance.ge(0).and(count.lt(run.len)).and((&count * run.step.abs()).equals(&distance));
            is_taken.select(Expr::lookup(grad, self.axis, count + start), 0)
        });
        terms.reduce(|sum, term| sum + term).unwrap_or(Expr::from(0))
    }
}

/// The layouts of distinct axes, for an input's shape. That of an axis of unknown size is not used.
type Rule = fn(&Call, &[i64]) -> OpResult<Vec<Layout>>;

pub(super) fn defs() -> Vec<OpDef> {
    let none = Vec::<i32>::new;
    let sliced = ["axes", "starts", "ends", "strides", "infer_flags", "decrease_axis"].into_iter().fold(
        rearranging(
            "strided_slice",
            "`slice`, taking a cell every `strides`, which may be negative.",
            "Input",
            strides,
        ),
        |def, name| def.attr(name, none()),
    );
    let by_axis = [
        sliced
            .sized_by("starts", "StartsTensor", "StartsTensorList")
            .sized_by("ends", "EndsTensor", "EndsTensorList")
            .sized_by("strides", "StridesTensor", "StridesTensorList")
            .tolerates(PYTHON_BOUNDS)
            .gradient(gradient(&["Input"], strides)),
        rearranging("flip", "Reverses the axes in `axis`.", "X", flips).attr("axis", none()).gradient(
            Gradient::recipe(&["Out"], &["X"], |cx| {
                let axes = cx.ints("axis").into_iter().map(|axis| axis as i32);
                Ok(vec![cx.chain("flip").attr("axis", Vec::from_iter(axes))])
            }),
        ),
        rearranging(
            "roll",
            "Rotates each of `axis` by its `shifts`; with none, the flattened tensor.",
            "X",
            rolls,
        )
        .attr("shifts", Vec::<i64>::new())
        .attr("axis", Vec::<i64>::new())
        .gradient(gradient(&["X"], rolls)),
        pad(),
        rearranging(
            "pad3d",
            "Pads width, height and depth, or crops them by negative `paddings`. `mode` is `constant`, `reflect`, `replicate` or `circular`.",
            "X",
            volume_borders,
        )
        .attr("paddings", none())
        .input(Slot::new("Paddings").sets("paddings").optional())
        .attr("mode", "constant")
        .attr("value", 0.0f32)
        .attr("data_format", "NCDHW")
        .constants(|cx| vec![cx.float("value")])
        .linear(|cx| linear_if_zero(cx.float("value")))
        .gradient(gradient(&["X"], volume_borders)),
    ];
    by_axis.into_iter().chain(shuffle::defs()).chain(patches::defs()).collect()
}

/// Whether the op works on its input flattened.
fn flattens(cx: &Call) -> bool {
    cx.op.kind.starts_with("roll") && cx.ints("axis").is_empty()
}

fn rearranged_type(cx: &Infer, slot: &str, rule: Rule) -> OpResult<TensorType> {
    let input = cx.input(slot)?;
    let mut shape = input.shape.clone();
    if flattens(cx) {
        return rule(cx, &[1]).map(|_| input.clone());
    }
    for layout in rule(cx, &input.shape).map_err(|why| cx.about(slot, &why))? {
        shape[layout.axis] = if shape[layout.axis] < 0 { -1 } else { layout.len() };
    }
    if cx.def.default_attr("decrease_axis").is_some() {
        let dropped = cx.axes("decrease_axis", shape.len())?;
        if let Some(axis) = dropped.iter().find(|&&axis| merged(shape[axis], 1).is_none()) {
            return Err(format!(
                "`decrease_axis` drops axis {axis}, of size {}; slice it to 1",
                shape[*axis]
            ));
        }
        shape = without(&shape, &dropped);
    }
    Ok(TensorType::new(input.dtype, shape))
}

fn working_input(cx: &mut Lower, slot: &str) -> OpResult<View> {
    let input = cx.input(slot)?;
    Ok(if flattens(cx) { cx.emit.reshape(&input, &[input.len()]) } else { input })
}

fn resized(shape: &[usize], axis: usize, size: usize) -> Vec<usize> {
    [&shape[..axis], &[size], &shape[axis + 1..]].concat()
}

fn rearranging(name: &str, summary: &str, slot: &'static str, rule: Rule) -> OpDef {
    OpDef::new(name, summary)
        .linear_form(Form::Select)
        .input(slot)
        .output("Out")
        .shape_rule(move |cx| rearranged_type(cx, slot, rule).map(|out| cx.set("Out", out)))
        .lowering(move |cx| {
            let mut view = working_input(cx, slot)?;
            let border = (cx.def.constants)(cx).first().copied().unwrap_or(0.0);
            for layout in rule(cx, &signed(&view.shape))? {
                let (axis, len) = (layout.axis, layout.len() as usize);
                view = match layout.runs[..] {
                    [Run { from, step: step @ 1.., .. }] if layout.borders == [0, 0] && len > 0 => {
                        view.sliced(axis, from as usize, len, step as usize)
                    }
                    _ => {
                        let next = cx.emit.alloc_like(view.dtype, &resized(&view.shape, axis, len), &view);
                        let value = if view.len() == 0 { border.into() } else { layout.take(&view, border) };
                        cx.emit.map(&next, value);
                        next
                    }
                };
            }
            cx.set_reshaped("Out", &view)
        })
}

fn gradient(input: &'static [&'static str; 1], rule: Rule) -> Gradient {
    Gradient::op(input, &["Out"], input).lowering(move |cx| {
        let (x, grad) = (working_input(cx, input[0])?, cx.input("Out@GRAD")?);
        let layouts = rule(cx, &signed(&x.shape))?;
        let mut shape = x.shape.clone();
        layouts.iter().for_each(|layout| shape[layout.axis] = layout.len() as usize);
        let mut view = cx.emit.reshape(&grad, &shape);
        for (index, layout) in layouts.iter().enumerate() {
            // Only the last sum is rounded.
            let dtype = if index + 1 == layouts.len() { x.dtype } else { x.dtype.widened() };
            let shape = resized(&view.shape, layout.axis, x.shape[layout.axis]);
            let next = cx.emit.alloc_like(dtype, &shape, &view);
            cx.emit.map(&next, if view.len() == 0 { 0.into() } else { layout.give_back(&view) });
            view = next;
        }
        cx.set_reshaped(&crate::ir::grad_name(input[0]), &view)
    })
}

fn strides(cx: &Call, shape: &[i64]) -> OpResult<Vec<Layout>> {
    let axes = cx.axes("axes", shape.len())?;
    let [starts, ends, steps] = ["starts", "ends", "strides"].map(|name| cx.ints(name));
    if [&starts, &ends, &steps].iter().any(|list| list.len() != axes.len()) || steps.contains(&0) {
        return Err(
            "`starts`, `ends` and `strides` need one entry for each of `axes`, and no stride of 0".to_owned()
        );
    }
    let dropped = cx.axes("decrease_axis", shape.len())?;
    let like_python = cx.switch(PYTHON_BOUNDS);
    let layout = |(index, &axis): (usize, &usize)| {
        let size = shape[axis].max(0);
        let step = steps[index].clamp(-size.max(1), size.max(1));
        let furthest = if step < 0 { size - 1 } else { size };
        let nearest = if step < 0 && like_python { -1 } else { 0 };
        let cell = |place: i64| (if place < 0 { place + size } else { place }).max(nearest).min(furthest);
        // Going backwards, Paddle 2 takes an end of -1, and no other, to lie before the first cell.
        let end = if step < 0 && !like_python && ends[index] == -1 { -1 } else { cell(ends[index]) };
        let from = cell(starts[index]);
        let is_last = (starts[index], ends[index]) == (-1, 0) && dropped.contains(&axis);
        let distance = if is_last { size.min(1) } else { (end - from) * step.signum() };
        let len = if distance > 0 { (distance - 1) / step.abs() + 1 } else { 0 };
        Layout::new(axis, [Run { from, len, step }])
    };
    Ok(axes.iter().enumerate().map(layout).collect())
}

fn flips(cx: &Call, shape: &[i64]) -> OpResult<Vec<Layout>> {
    let layout = |axis: usize| Layout::new(axis, [Run::backwards(shape[axis] - 1, shape[axis])]);
    Ok(cx.axes("axis", shape.len())?.into_iter().map(layout).collect())
}

fn rolls(cx: &Call, shape: &[i64]) -> OpResult<Vec<Layout>> {
    let (axes, shifts) = (if flattens(cx) { vec![0] } else { cx.ints("axis") }, cx.ints("shifts"));
    if axes.len() != shifts.len() || shape.is_empty() {
        return Err("`shifts` needs one entry for each of `axis`, and the input those axes".to_owned());
    }
    let mut totals = vec![0i128; shape.len()];
    for (axis, shift) in axes.into_iter().zip(shifts) {
        totals[wrap_axis("axis", axis, shape.len())?] += i128::from(shift);
    }
    let layout = |(axis, total): (usize, i128)| {
        let (size, shift) = (shape[axis], total.rem_euclid(shape[axis].max(1).into()) as i64);
        Layout::new(axis, [Run::forwards(size - shift, shift), Run::forwards(0, size - shift)])
    };
    Ok(totals.into_iter().enumerate().filter(|(_, total)| *total != 0).map(layout).collect())
}

fn paddings(cx: &Call, axes: usize) -> OpResult<Vec<[i64; 2]>> {
    let paddings = cx.ints("paddings");
    if paddings.len() != 2 * axes {
        return Err(format!("`paddings` cannot be {paddings:?}; give {} sizes", 2 * axes));
    }
    Ok(paddings.chunks(2).map(|pair| [pair[0], pair[1]]).collect())
}

/// Unlike `pad3d`, Paddle's `pad` does not crop.
fn borders(cx: &Call, axes: usize) -> OpResult<Vec<[i64; 2]>> {
    if let Some(cells) = cx.ints("paddings").into_iter().find(|&cells| cells < 0) {
        return Err(format!(
            "`paddings` cannot hold {cells}; give sizes of 0 or more, and crop with `slice`"
        ));
    }
    paddings(cx, axes)
}

fn bordered(axis: usize, size: i64, borders: [i64; 2]) -> Layout {
    Layout { axis, runs: vec![Run::forwards(0, size)], borders }
}

fn pad() -> OpDef {
    let rule: Rule = |cx, shape| {
        let axes = borders(cx, shape.len())?.into_iter().enumerate();
        Ok(axes.map(|(axis, borders)| bordered(axis, shape[axis], borders)).collect())
    };
    let inner_type = |cx: &mut Infer| {
        let mut ty = cx.input("Out@GRAD")?.clone();
        for ([before, after], size) in borders(cx, ty.shape.len())?.into_iter().zip(&mut ty.shape) {
            if *size >= 0 {
                let inner = Some(*size - before - after).filter(|&inner| inner >= 0);
                *size = inner.ok_or("`Out@GRAD` is smaller than `paddings`; give the result's gradient")?;
            }
        }
        cx.set("X@GRAD", ty);
        Ok(())
    };
    rearranging("pad", "Puts `paddings` cells of `pad_value` before and after each axis.", "X", rule)
        .linear(|cx| linear_if_zero(cx.float("pad_value")))
        .attr("paddings", Vec::<i32>::new())
        .attr("pad_value", 0.0f32)
        .constants(|cx| vec![cx.float("pad_value")])
        .gradient(Gradient::op(&[], &["Out"], &["X"]).shape_rule(inner_type).lowering(|cx| {
            let (mut view, (_, shape)) = (cx.input("Out@GRAD")?, cx.output_type("X@GRAD")?);
            for (axis, [before, _]) in borders(cx, shape.len())?.into_iter().enumerate() {
                view = view.sliced(axis, before as usize, shape[axis], 1);
            }
            cx.set("X@GRAD", view);
            Ok(())
        }))
}

fn volume_borders(cx: &Call, shape: &[i64]) -> OpResult<Vec<Layout>> {
    if shape.len() != 5 {
        return Err("it needs five axes; unsqueeze it".to_owned());
    }
    let mode = cx.choice("mode", &["constant", "reflect", "replicate", "circular"])?;
    let width = if cx.choice("data_format", &["NCDHW", "NDHWC"])? == "NCDHW" { 4 } else { 3 };
    let layout = |(index, paddings): (usize, [i64; 2])| {
        let [before, after] = paddings.map(|cells| cells.max(0));
        let (axis, size) = (width - index, shape[width - index]);
        let (whole, widest) = (Run::forwards(0, size), before.max(after));
        let replicas = |cell, count| vec![Run::forwards(cell, 1); count as usize];
        let runs = match mode {
            _ if size < 0 => return Ok(bordered(axis, size, [before, after])),
            "constant" => return bordered(axis, size, [before, after]).cropped(paddings),
            "reflect" if widest < size => {
                vec![Run::backwards(before, before), whole, Run::backwards(size - 2, after)]
            }
            "circular" if size > 0 && widest / size <= MOST_REPLICAS => {
                let wholes = vec![whole; (before / size + 1 + after / size) as usize];
                let [before, after] = [before % size, after % size];
                [vec![Run::forwards(size - before, before)], wholes, vec![Run::forwards(0, after)]].concat()
            }
            "replicate" if size > 0 && widest <= MOST_REPLICAS => {
                [replicas(0, before), vec![whole], replicas(size - 1, after)].concat()
            }
            _ => return Err(format!("`{mode}` cannot add {widest} cells to axis {axis}; pad it less")),
        };
        Layout::new(axis, runs).cropped(paddings)
    };
    paddings(cx, 3)?.into_iter().enumerate().filter(|(_, borders)| *borders != [0, 0]).map(layout).collect()
}
