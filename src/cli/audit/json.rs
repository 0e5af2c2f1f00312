//! An audit as JSON Lines.

use serde_json::{Value, json};

use crate::audit::{Finding, Measurement, Model, Report, Row, Search};
use crate::cli::console::json_number;

/// For each mode its batches, its tensors and its verdict; then the summary.
pub(super) fn lines(model: &Model, reports: &[Report], search: Option<&Search>) -> Vec<Value> {
    let mut lines = Vec::new();
    for report in reports {
        let mode = report.mode();
        lines.extend(report.measurement().steps.iter().map(|step| {
            json!({
                "mode": mode,
                "step": step.number,
                "loss": step.loss.map(json_number),
                "fp32_loss": step.reference_loss.map(json_number),
                "loss_scale": step.scale,
                "error": json_number(step.result_error()),
                "gradient_error": step.gradient_error().map(json_number),
            })
        }));
        lines.extend(report.rows(model).map(|row| tensor(&mode, &row)));
        let mut verdict = figures(report.measurement());
        verdict["error"] = json_number(report.error());
        verdict["passed"] = report.passes().into();
        verdict["finding"] = report.finding.as_ref().map(|it| finding(model, report, it)).into();
        verdict["alternative"] = report.alternative.as_ref().map(figures).into();
        verdict["notes"] = report.notes.clone().into();
        lines.push(json!({"mode": mode, "verdict": verdict}));
    }
    lines.extend(summary(reports, search).map(|summary| json!({"summary": summary})));
    lines
}

fn tensor(mode: &str, row: &Row) -> Value {
    let reading = row.reading;
    json!({
        "mode": mode,
        "tensor": row.name,
        "from": row.source,
        "node": row.node,
        "role": row.role.name(),
        "dtype": row.dtype().name(),
        "smallest": reading.least.min(reading.peak),
        "largest": reading.peak,
        "overflow": reading.overflow(),
        "subnormal": reading.subnormal(),
        "zero": reading.zero(),
        "error": json_number(reading.error()),
        "exponents": Vec::from_iter(reading.histogram()),
    })
}

fn figures(measurement: &Measurement) -> Value {
    json!({
        "dtype": measurement.dtype.name(),
        "error": json_number(measurement.error()),
        "gradient_error": measurement.gradient_error().map(json_number),
        "tolerance": measurement.tolerance,
        "half_flops": measurement.half_flops,
        "loss_scale": measurement.scale(),
    })
}

fn finding(model: &Model, report: &Report, finding: &Finding) -> Value {
    let op = finding.op.map(|op| &model.nodes[op].op);
    let row = report.rows(model).find(|row| Some(row.value) == finding.value);
    json!({
        "cause": finding.cause.key(),
        "op": op.map(|op| &op.kind),
        "node": op.and_then(|op| op.node.as_ref()),
        "tensor": row.as_ref().map(|row| row.name),
        "largest": row.as_ref().map(|row| row.reading.peak),
        "working_scales": finding.scales,
        "message": finding.to_string(),
    })
}

/// The figures of the worst mode, with the policy if one was found. The fault is that of the rewrite without it.
fn summary(reports: &[Report], search: Option<&Search>) -> Option<Value> {
    let worst =
        reports.iter().max_by(|a, b| b.passes().cmp(&a.passes()).then(a.error().total_cmp(&b.error())))?;
    let cure = if let Some(Search::Found(cure)) = search { Some(cure) } else { None };
    let cured = cure.and_then(|cure| cure.measurements.iter().max_by(|a, b| a.error().total_cmp(&b.error())));
    let mut summary = figures(cured.unwrap_or(worst.measurement()));
    if cured.is_none() {
        summary["error"] = json_number(worst.error());
    }
    summary["first_bad_op"] = worst.finding.as_ref().map(|it| it.first_bad_op.as_str()).into();
    summary["cause"] = worst.finding.as_ref().map(|it| it.cause.key()).into();
    summary["passed"] = (cured.is_some() || worst.passes() && search.is_none()).into();
    if let Some(cure) = cure {
        summary["policy"] = json!({"added": cure.added, "error_without": json_number(worst.error())});
    }
    Some(summary)
}
