//! An audit as JSON Lines.

use serde_json::{Value, json};

use super::AuditReport;
use super::cure::Search;
use super::findings::Finding;
use super::measurement::Measurement;
use super::model::Model;
use super::report::{Report, Row};
use super::survey::{Loss, Surveyed};
use crate::ir::Op;
use crate::train::JsonNumber;

/// For each mode its batches, its tensors, its quantised products and its verdict; then the summary.
pub(super) fn lines(audit: &AuditReport) -> Vec<Value> {
    let AuditReport { model, reports, .. } = audit;
    let mut lines = Vec::new();
    for report in reports {
        let mode = report.mode();
        lines.extend(report.measurement().steps.iter().map(|step| {
            json!({
                "mode": mode,
                "step": step.number,
                "loss": step.loss.map(JsonNumber),
                "fp32_loss": step.reference_loss.map(JsonNumber),
                "loss_scale": step.scale,
                "error": JsonNumber(step.result_error()),
                "gradient_error": step.gradient_error().map(JsonNumber),
            })
        }));
        lines.extend(report.rows(model).map(|row| tensor(&mode, &row)));
        lines.extend(report.exam.surveys.iter().map(|it| product(model, report, it)));
        let mut verdict = figures(report.measurement());
        report.planned_bytes.into_iter().for_each(|bytes| verdict["planned_bytes"] = bytes.into());
        verdict["error"] = json!(JsonNumber(report.error()));
        verdict["passed"] = (report.passes() && audit.gap.is_none()).into();
        verdict["finding"] = report.finding.as_ref().map(|it| finding(model, report, it)).into();
        verdict["alternative"] = report.alternative.as_ref().map(figures).into();
        if let Some((recipe, measurement)) = &report.finer {
            verdict["alternative"] = figures(measurement);
            verdict["alternative"]["recipe"] = recipe.name().into();
        }
        verdict["like"] = report.amp.like.to_string().into();
        verdict["logits"] = logits(model, report);
        verdict["protected"] = protected(model, report);
        verdict["notes"] = report.notes.clone().into();
        lines.push(json!({"mode": mode, "verdict": verdict}));
    }
    lines.push(json!({"summary": summary(audit)}));
    lines
}

fn tensor(mode: &str, row: &Row) -> Value {
    let reading = row.reading;
    json!({
        "mode": mode,
        "tensor": row.name,
        "from": row.source,
        "node": row.op.and_then(|op| op.node.as_ref()),
        "module": row.op.and_then(Op::module),
        "source": row.op.and_then(Op::source),
        "role": row.role.name(),
        "dtype": row.dtype().name(),
        "smallest": reading.least.min(reading.peak),
        "largest": reading.peak,
        "overflow": reading.overflow(),
        "subnormal": reading.subnormal(),
        "zero": reading.zero(),
        "error": JsonNumber(reading.error()),
        "exponents": Vec::from_iter(reading.histogram()),
    })
}

fn product(model: &Model, report: &Report, product: &Surveyed) -> Value {
    let (rewrite, op) = (&report.exam.rewrite, &model.nodes[product.op].op);
    let operand = |loss: &Loss| {
        json!({
            "name": product.operand_name(model, rewrite, loss.factor),
            "is": loss.factor.name(),
            "format": loss.format.to_string(),
            "clipped": loss.clipped(),
            "flushed": loss.flushed(),
            "subnormal": loss.subnormal(),
            "outlier": JsonNumber(loss.spreads[0].ratio().max(loss.spreads[1].ratio())),
        })
    };
    json!({
        "mode": report.mode(),
        "product": product.product,
        "layer": rewrite.report.decisions[product.op].output,
        "node": op.node,
        "module": op.module(),
        "error": JsonNumber(product.error()),
        "operands": product.operands.each_ref().map(operand),
    })
}

fn figures(measurement: &Measurement) -> Value {
    let mut figures = json!({
        "dtype": measurement.dtype.name(),
        "error": JsonNumber(measurement.error()),
        "gradient_error": measurement.gradient_error().map(JsonNumber),
        "state_error": measurement.state_error().map(JsonNumber),
        "tolerance": measurement.tolerance,
        "half_flops": measurement.half_flops,
        "loss_scale": measurement.scale(),
    });
    measurement.narrow_flops.into_iter().for_each(|share| figures["narrow_flops"] = share.into());
    figures
}

fn logits(model: &Model, report: &Report) -> Value {
    let each = report.agreements(model).into_iter().map(|it| {
        json!({
            "tensor": it.name,
            "error": JsonNumber(it.error),
            "top1_agreement": it.share(),
            "rows": it.rows as u64,
            "differing": it.differing as u64,
            "kl_divergence": JsonNumber(it.divergence),
        })
    });
    each.collect()
}

fn protected(model: &Model, report: &Report) -> Value {
    let each = report
        .protections(model)
        .into_iter()
        .map(|it| json!({"what": it.what, "ops": it.count, "first_op": model.describe(it.first, None)}));
    each.collect()
}

fn finding(model: &Model, report: &Report, finding: &Finding) -> Value {
    let op = finding.op.map(|op| &model.nodes[op].op);
    let row = report.rows(model).find(|row| Some(row.value) == finding.value);
    let mut json = json!({
        "cause": finding.cause.key(),
        "op": finding.kind,
        "node": op.and_then(|op| op.node.as_ref()),
        "module": op.and_then(Op::module),
        "source": op.and_then(Op::source),
        "tensor": row.as_ref().map(|row| row.name),
        "largest": row.as_ref().map(|row| row.reading.peak),
        "working_scales": finding.scales,
        "message": finding.to_string(),
    });
    finding.cheapest.into_iter().for_each(|name| json["cheapest"] = name.into());
    json
}

fn summary(audit: &AuditReport) -> Value {
    let worst = audit.worst();
    let mut summary = figures(audit.cured().unwrap_or(worst.measurement()));
    summary["error"] = json!(JsonNumber(audit.error));
    summary["first_bad_op"] = audit.first_bad_op.as_deref().into();
    summary["module"] = audit.module.as_deref().into();
    summary["source"] = audit.source.as_deref().into();
    summary["like"] = worst.amp.like.to_string().into();
    summary["logits"] = logits(&audit.model, worst);
    summary["cause"] = audit.cause.into();
    summary["passed"] = audit.passed.into();
    summary["unmeasured"] = audit.unmeasured.into();
    if let Some(Search::Found(cure)) = &audit.search {
        summary["policy"] = cure.json();
        summary["policy"]["error_without"] = json!(JsonNumber(worst.error()));
    }
    summary
}
