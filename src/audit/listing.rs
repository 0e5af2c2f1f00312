//! An audit for people: a verdict for each mode, and at most a screen of tensors.

use std::path::Path;

use super::AuditReport;
use super::cure::{Cure, Search};
use super::model::Model;
use super::report::{Report, Row};
use crate::setting::Spelling;
use crate::text::{self, escape_controls};

/// The rows that all failing modes share.
const ROWS: usize = 10;
const WIDTH: usize = 100;
const LONGEST_NAME: usize = 32;

pub(super) fn text(audit: &AuditReport) -> String {
    let AuditReport { model, reports, search, policy_file, spelling, .. } = audit;
    let failing = reports.iter().filter(|report| !report.passes()).count();
    let offer = search.is_none().then(|| spelling("cure", None));
    let mut parts: Vec<String> =
        reports.iter().map(|report| mode(model, report, ROWS / failing.max(1), offer.as_deref())).collect();
    if let Some(Search::Found(cure)) = search {
        parts.push(policy(cure, reports, policy_file.as_deref(), *spelling));
    }
    parts.join(if failing > 0 { "\n" } else { "" })
}

/// `search` is the setting that would search for a cure, unless that has been done.
fn mode(model: &Model, report: &Report, rows: usize, search: Option<&str>) -> String {
    let measurement = report.measurement();
    let batches = match measurement.steps.len() {
        1 => "1 batch".to_owned(),
        count => format!("{count} batches"),
    };
    let verdict = if report.passes() { "all clear" } else { "FAILS" };
    let mut text = format!("{}: {verdict} on {batches}\n", report.mode());
    text += &field("measured", &measurement.summary());
    if let Some(finding) = &report.finding {
        text += &field("cause", &finding.cause.to_string());
        text += &field("first op", &finding.first_bad_op);
        text += &field("what", &finding.detail);
        text += &field("fix", &finding.remedy);
        if let Some(other) = &report.alternative {
            text += &field("or", &format!("{} passes: {}", other.dtype, other.summary()));
        }
        if let Some(search) = search
            && finding.op.is_some()
            && finding.scales.is_none()
            && !finding.cause.is_beyond_precision()
        {
            text += &field(
                "or",
                &format!("{search} searches for the ops to keep in fp32, and measures the result"),
            );
        }
    }
    report.notes.iter().for_each(|note| text += &field("note", note));
    if !report.passes() {
        let cells = |row: Row| {
            let mut cells = row.cells();
            cells[0] = shortened(row.name);
            cells
        };
        text += &format!(
            "\n{}",
            text::table(&Row::HEADINGS, 3, report.ranked(model, rows).into_iter().map(cells))
        );
    }
    text
}

fn policy(cure: &Cure, reports: &[Report], file: Option<&Path>, spelling: Spelling) -> String {
    let path = file.map(|path| escape_controls(&path.to_string_lossy()).into_owned());
    let done = path.as_ref().map_or("found a policy".to_owned(), |path| format!("wrote {path}"));
    let mut text = match cure.added.len() {
        0 => format!("{done}, which needs to keep no more ops in fp32\n"),
        count => format!(
            "{done}, which keeps {} in fp32: {}\n",
            text::count(count as u64, "op"),
            escape_controls(&text::names(&cure.added))
        ),
    };
    for (report, measurement) in reports.iter().zip(&cure.measurements) {
        text += &field(&report.mode(), &measurement.summary());
        let given = |name: &str, value: &dyn ToString| spelling(name, Some(&value.to_string()));
        let mut settings = vec![given("dtype", &measurement.dtype), given("level", &report.amp.level)];
        settings.push(spelling("policy", path.as_deref()));
        settings.extend(
            measurement
                .scale()
                .iter()
                .flat_map(|it| [given("loss_scale", &"dynamic"), given("init_scale", it)]),
        );
        text += &field("use", &settings.join(" "));
    }
    text
}

/// A label and its text, wrapped to the width of a terminal.
fn field(label: &str, text: &str) -> String {
    let mut lines = vec![format!("  {label:<9}")];
    let indent = lines[0].len();
    for word in escape_controls(text).split(' ') {
        let used = lines.last().map_or(0, |line| line.chars().count());
        if used > indent && used + 1 + word.chars().count() > WIDTH {
            lines.push(" ".repeat(indent));
        }
        lines.last_mut().into_iter().for_each(|line| line.extend([" ", word]));
    }
    lines.join("\n") + "\n"
}

/// The end of a long name, which is the part that tells it from its neighbours.
fn shortened(name: &str) -> String {
    match name.chars().count().checked_sub(LONGEST_NAME) {
        Some(excess @ 1..) => format!("...{}", name.chars().skip(excess + 3).collect::<String>()),
        _ => name.to_owned(),
    }
}
