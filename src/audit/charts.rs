//! The plots of the HTML report.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use super::measure::Step;
use super::model::Model;
use super::modules::{Group, owner};
use super::report::{Report, Row, figure, percent};
use super::svg::{CAST, Canvas, FAINT, FAULT, FAULT_TINT, HALF, INK, RULE, WIDE, colour, place, tail};
use crate::ir::{FloatFormat, Op, Role};

const WIDTH: f64 = 1100.0;

/// The binary exponents of the smallest subnormal, the smallest normal and the first number past the largest.
fn exponents(format: FloatFormat) -> [f64; 3] {
    let normal = format.min_exponent();
    [normal - format.mantissa_bits, normal, format.max_exponent() + 1].map(f64::from)
}

/// Maps an interval of values onto an interval of the canvas, clamping.
#[derive(Clone, Copy)]
struct Axis {
    values: (f64, f64),
    pixels: (f64, f64),
}

impl Axis {
    fn at(self, value: f64) -> f64 {
        let (Self { values, pixels }, span) = (self, self.values.1 - self.values.0);
        let share = if span > 0.0 { ((value - values.0) / span).clamp(0.0, 1.0) } else { 0.5 };
        pixels.0 + share * (pixels.1 - pixels.0)
    }
}

/// A histogram of exponents for each row, over the ranges of the two half types. A module's rows go together.
pub(super) fn histograms(model: &Model, rows: &[Row]) -> String {
    const ROW: f64 = 26.0;
    const TOP: f64 = 56.0;
    // Nearly everything happens around fp16's range, so the rest of bf16's is squeezed into the margins.
    let x = |exponent: f64| {
        let (values, pixels) = match exponent {
            ..-40.0 => ((-150.0, -40.0), (250.0, 340.0)),
            32.0.. => ((32.0, 132.0), (1000.0, WIDTH - 16.0)),
            _ => ((-40.0, 32.0), (340.0, 1000.0)),
        };
        Axis { values, pixels }.at(exponent)
    };
    let mut modules: IndexMap<Option<&str>, Vec<&Row>> = IndexMap::new();
    rows.iter().for_each(|row| modules.entry(owner(model, row).and_then(Op::module)).or_default().push(row));
    let (mut canvas, mut bottom, mut bases) = (Canvas::default(), TOP, Vec::new());
    for (module, rows) in &modules {
        if module.is_some() || modules.len() > 1 {
            bottom += 20.0;
            canvas.text((0.0, bottom - 2.0), "start", FAINT, &tail(module.unwrap_or("in no module"), 90));
        }
        for &row in rows {
            bottom += ROW;
            bases.push((row, bottom));
        }
    }
    let [fp16, bf16] = [FloatFormat::FP16, FloatFormat::BF16].map(exponents);
    for (name, [least, normal, most], y, fill) in [("bf16", bf16, 6.0, WIDE), ("fp16", fp16, 28.0, HALF)] {
        canvas.rect((x(least), y), (x(normal) - x(least), 18.0), fill, r#" fill-opacity="0.12""#);
        canvas.rect((x(normal), y), (x(most) - x(normal), 18.0), fill, r#" fill-opacity="0.3""#);
        canvas.text((x(1.0), y + 13.0), "middle", INK, name);
        [least, most]
            .into_iter()
            .for_each(|limit| canvas.line(&[(x(limit), y), (x(limit), bottom)], fill, true));
    }
    canvas.text((x(-19.0), 41.0), "middle", FAINT, "subnormal");
    canvas.text((x(fp16[2]) + 5.0, 41.0), "start", FAINT, &FloatFormat::FP16.largest().to_string());
    for exponent in [-126, -40, -32, -24, -14, -8, 0, 8, 16, 24, 32, 128] {
        canvas.text((x(exponent.into()), bottom + 16.0), "middle", FAINT, &format!("2^{exponent}"));
    }
    for (row, base) in bases {
        let (reading, dtype) = (row.reading, row.dtype());
        canvas.open(&format!(
            "{} ({}, {dtype}): {} overflows{}",
            row.name,
            row.source,
            percent(reading.overflow()),
            owner(model, row).map(place).unwrap_or_default()
        ));
        canvas.text((200.0, base - 6.0), "end", INK, &tail(row.name, 30));
        canvas.text((208.0, base - 6.0), "start", colour(Some(dtype)), dtype.name());
        canvas.line(&[(250.0, base), (WIDTH - 16.0, base)], RULE, false);
        let tallest = reading.histogram().map(|(_, count)| count).max().unwrap_or(1);
        let limits = exponents(dtype.format_or_fp32());
        let fill = |exponent: f64| match row.half {
            Some(_) if exponent >= limits[2] || exponent < limits[0] - 1.0 => FAULT,
            Some(_) if exponent < limits[1] => CAST,
            _ => colour(Some(dtype)),
        };
        for (exponent, count) in reading.histogram() {
            let (exponent, height) =
                (f64::from(exponent), (ROW - 5.0) * (f64::from(count) / f64::from(tallest)).sqrt());
            let width = (x(exponent + 1.0) - x(exponent) - 1.0).max(1.5);
            canvas.rect((x(exponent), base - height.max(1.5)), (width, height.max(1.5)), fill(exponent), "");
        }
        if reading.scaled_peak > 0.0 {
            let peak = reading.scaled_peak.log2();
            canvas.dot((x(peak), base), 2.5, if fill(peak) == FAULT { FAULT } else { INK });
        }
        canvas.close();
    }
    canvas.finish(WIDTH, bottom + 24.0, "histograms of exponents")
}

/// The error of the result of each op of a group, in program order, over a strip of the group's modules.
pub(super) fn errors(model: &Model, report: &Report, group: &Group) -> String {
    let x = Axis { values: (-0.5, group.ops.len() as f64 - 0.5), pixels: (60.0, WIDTH - 16.0) };
    let column = |op: usize| group.ops.binary_search(&op).ok().map(|rank| x.at(rank as f64));
    let y = Axis { values: (-6.0, 1.0), pixels: (200.0, 62.0) };
    let (mut canvas, broken) = (Canvas::default(), 42.0);
    canvas.legend((60.0, 14.0), &[(HALF, "half precision"), (WIDE, "fp32"), (FAULT, "not finite")]);
    for (height, label) in
        (-6..=1).map(|power| (y.at(power.into()), format!("1e{power}"))).chain([(broken, "inf".to_owned())])
    {
        canvas.line(&[(60.0, height), (WIDTH - 16.0, height)], RULE, false);
        canvas.text((52.0, height + 4.0), "end", FAINT, &label);
    }
    let measurement = report.measurement();
    let backward = group.ops.iter().position(|&op| model.nodes[op].op.role == Role::Backward);
    let split = backward.map_or(WIDTH - 16.0, |first| x.at(first as f64 - 0.5));
    let mut phases = vec![("forward", 60.0, split, measurement.tolerance)];
    phases.extend(backward.map(|_| ("backward", split, WIDTH - 16.0, measurement.gradient_tolerance())));
    for (name, left, right, tolerance) in phases.into_iter().filter(|phase| phase.1 < phase.2) {
        let height = y.at(tolerance.log10());
        canvas.line(&[(left, height), (right, height)], INK, true);
        canvas.line(&[(left, broken), (left, 222.0)], RULE, false);
        canvas.text((left + 6.0, 220.0), "start", FAINT, &format!("{name}, with its tolerance dashed"));
    }
    let fault = report.finding.as_ref().and_then(|finding| finding.op);
    if let Some((op, at)) = fault.and_then(|op| Some((op, column(op)?))) {
        canvas.line(&[(at, 22.0), (at, 204.0)], FAULT, false);
        let (anchor, shift) = if at > WIDTH / 2.0 { ("end", -6.0) } else { ("start", 6.0) };
        let module =
            model.nodes[op].op.module().map(|module| format!("{} in {module}", model.nodes[op].op.kind));
        canvas.text(
            (at + shift, 32.0),
            anchor,
            FAULT,
            &tail(&module.unwrap_or(model.describe(op, None)), 70),
        );
    }
    // Of the points of one colour that would cover each other's column, the worst stands for all.
    let radius = if group.ops.len() > 300 { 2.0 } else { 3.5 };
    let mut points = BTreeMap::new();
    for row in report.rows(model) {
        let Some((op, at)) = model.writer(row.value).and_then(|op| Some((op, column(op)?))) else { continue };
        let (error, precision) = (row.reading.error(), report.exam.rewrite.report.decisions[op].precision);
        let fill = if error.is_finite() { colour(precision) } else { FAULT };
        let point = (error, at, op, row.value);
        let worst = points.entry(((at / 3.0) as usize, fill)).or_insert(point);
        if error > worst.0 {
            *worst = point;
        }
    }
    for ((_, fill), (error, at, op, value)) in points {
        canvas.open(&format!(
            "{}: {}{}",
            model.describe(op, Some(value)),
            figure(error),
            place(&model.nodes[op].op)
        ));
        canvas.dot((at, if error.is_finite() { y.at(error.log10()) } else { broken }), radius, fill);
        canvas.close();
    }
    let bottom = draw_modules(&mut canvas, group, x, fault, 230.0);
    canvas.finish(WIDTH, bottom, "the error of each op's result")
}

/// A row of bars for each depth of modules, each bar under its ops. Returns where the rows end.
fn draw_modules(canvas: &mut Canvas, group: &Group, x: Axis, fault: Option<usize>, mut top: f64) -> f64 {
    const ROWS: usize = 4;
    const NARROWEST: f64 = 10.0;
    let mut modules = Vec::from_iter(group.modules());
    for _ in 0..ROWS {
        let mut is_empty = true;
        for module in &modules {
            let ranks = Vec::from_iter(module.ops.iter().filter_map(|op| group.ops.binary_search(op).ok()));
            for run in ranks.chunk_by(|a, b| a + 1 == *b) {
                let (left, right) = (x.at(run[0] as f64 - 0.5), x.at(run[run.len() - 1] as f64 + 0.5));
                if right - left < NARROWEST {
                    continue;
                }
                let (fill, ink) = if module.has(fault) { (FAULT_TINT, FAULT) } else { (RULE, INK) };
                let fits = ((right - left) / 6.0) as usize;
                canvas.open(module.path);
                canvas.rect((left, top), (right - left - 1.0, 16.0), fill, r#" rx="2""#);
                // Such as `23` for `23.layer`.
                let short = module.name.split('.').next().unwrap_or_default();
                let name = if module.name.len() <= fits { &module.name } else { short };
                if fits >= name.chars().count().min(4) {
                    canvas.text(((left + right - 1.0) / 2.0, top + 12.0), "middle", ink, &tail(name, fits));
                }
                canvas.close();
                is_empty = false;
            }
        }
        top += if is_empty { 0.0 } else { 18.0 };
        modules = modules.iter().flat_map(|module| module.modules()).collect();
    }
    top
}

type Series = (&'static str, &'static str, fn(&Step) -> Option<f64>);

/// The loss, the loss scale and the errors, by step.
pub(super) fn by_step(steps: &[Step]) -> String {
    let panels: [&[Series]; 3] = [
        &[("fp32 loss", WIDE, |step| step.reference_loss), ("rewritten", HALF, |step| step.loss)],
        &[("loss scale", CAST, |step| step.scale)],
        &[("error", HALF, |step| Some(step.result_error())), ("of the gradient", CAST, Step::gradient_error)],
    ];
    let has_values = |(_, _, value): &&Series| steps.iter().any(|step| value(step).is_some());
    let panels = panels.map(|panel| Vec::from_iter(panel.iter().filter(has_values)));
    let mut canvas = Canvas::default();
    for (index, panel) in panels.iter().filter(|panel| !panel.is_empty()).enumerate() {
        draw_panel(&mut canvas, 70.0 + index as f64 * WIDTH / 3.0, steps, panel);
    }
    canvas.finish(WIDTH, 160.0, "loss, loss scale and error by step")
}

fn draw_panel(canvas: &mut Canvas, left: f64, steps: &[Step], panel: &[&Series]) {
    let values = panel
        .iter()
        .flat_map(|(_, _, value)| steps.iter().filter_map(value))
        .filter(|value| value.is_finite());
    let range = values.fold(None, |range: Option<(f64, f64)>, it| {
        Some(range.map_or((it, it), |(a, b)| (a.min(it), b.max(it))))
    });
    let (y, right) = (Axis { values: range.unwrap_or_default(), pixels: (126.0, 48.0) }, left + 276.0);
    let x = Axis { values: (0.0, steps.len() as f64 - 1.0), pixels: (left + 8.0, right - 8.0) };
    canvas.legend((left, 14.0), &Vec::from_iter(panel.iter().map(|(name, fill, _)| (*fill, *name))));
    for value in range.into_iter().flat_map(<[f64; 2]>::from) {
        canvas.line(&[(left, y.at(value)), (right, y.at(value))], RULE, false);
        canvas.text((left - 6.0, y.at(value) + 4.0), "end", FAINT, &figure(value));
    }
    for (index, step) in steps.iter().enumerate().filter(|(index, _)| *index == 0 || index + 1 == steps.len())
    {
        canvas.text((x.at(index as f64), 148.0), "middle", FAINT, &format!("step {}", step.number));
    }
    let mut any_broken = false;
    for (order, (_, fill, value)) in panel.iter().enumerate() {
        let points =
            steps.iter().enumerate().filter_map(|(index, step)| Some((x.at(index as f64), value(step)?)));
        let (finite, broken): (Vec<_>, Vec<_>) = points.partition(|(_, value)| value.is_finite());
        let finite: Vec<(f64, f64)> = finite.into_iter().map(|(x, value)| (x, y.at(value))).collect();
        canvas.line(&finite, fill, false);
        finite.iter().for_each(|&point| canvas.dot(point, if order == 0 { 4.0 } else { 2.5 }, fill));
        broken.iter().for_each(|&(x, _)| canvas.dot((x, 30.0), 3.0, FAULT));
        any_broken |= !broken.is_empty();
    }
    if any_broken {
        canvas.text((left - 6.0, 34.0), "end", FAULT, "inf");
    }
}
