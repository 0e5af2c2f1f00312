//! The plots of the HTML report.

use super::measurement::Step;
use super::model::Model;
use super::report::{Report, Row, figure, percent};
use super::svg::{CAST, Canvas, FAINT, FAULT, HALF, INK, RULE, WIDE, colour, tail};
use crate::ir::{FloatFormat, Role};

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

/// A histogram of exponents for each row, over the ranges of the two half types.
pub(super) fn histograms(rows: &[Row]) -> String {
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
    let (mut canvas, bottom) = (Canvas::default(), TOP + ROW * rows.len() as f64);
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
    for (index, row) in rows.iter().enumerate() {
        let base = TOP + ROW * (index + 1) as f64;
        let (reading, dtype) = (row.reading, row.dtype());
        canvas.open(&format!(
            "{} ({}, {dtype}): {} overflows",
            row.name,
            row.source,
            percent(reading.overflow())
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

/// The error of each op's result, in program order.
pub(super) fn errors(model: &Model, report: &Report) -> String {
    let x = Axis { values: (0.0, model.nodes.len() as f64 - 1.0), pixels: (70.0, WIDTH - 24.0) };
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
    let backward = model.nodes.iter().position(|node| node.op.role == Role::Backward);
    let split = backward.map_or(WIDTH - 16.0, |first| x.at(first as f64 - 0.5));
    let mut phases = vec![("forward", 60.0, split, measurement.tolerance)];
    phases.extend(backward.map(|_| ("backward", split, WIDTH - 16.0, measurement.gradient_tolerance())));
    for (name, left, right, tolerance) in phases {
        let height = y.at(tolerance.log10());
        canvas.line(&[(left, height), (right, height)], INK, true);
        canvas.line(&[(left, broken), (left, 222.0)], RULE, false);
        canvas.text((left + 6.0, 220.0), "start", FAINT, &format!("{name}, with its tolerance dashed"));
    }
    if let Some(op) = report.finding.as_ref().and_then(|finding| finding.op) {
        let at = x.at(op as f64);
        canvas.line(&[(at, 22.0), (at, 204.0)], FAULT, false);
        let (anchor, shift) = if at > WIDTH / 2.0 { ("end", -6.0) } else { ("start", 6.0) };
        canvas.text((at + shift, 32.0), anchor, FAULT, &tail(&model.describe(op, None), 70));
    }
    let radius = if model.nodes.len() > 300 { 2.0 } else { 3.5 };
    for row in report.rows(model) {
        let Some(op) = model.writer(row.value) else { continue };
        let (error, precision) = (row.reading.error(), report.exam.rewrite.report.decisions[op].precision);
        canvas.open(&format!("{}: {}", model.describe(op, Some(row.value)), figure(error)));
        match error.is_finite() {
            true => canvas.dot((x.at(op as f64), y.at(error.log10())), radius, colour(precision)),
            false => canvas.dot((x.at(op as f64), broken), radius, FAULT),
        }
        canvas.close();
    }
    canvas.finish(WIDTH, 230.0, "the error of each op's result")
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
