//! An audit for people: a verdict for each mode, and at most a screen of tensors.

use std::path::Path;

use crate::audit::{Cure, Model, Report, Row, Search};
use crate::cli::text;

/// The rows that all failing modes share.
const ROWS: usize = 10;
const WIDTH: usize = 100;
const LONGEST_NAME: usize = 32;

pub(super) fn text(model: &Model, reports: &[Report], search: Option<(&Search, &Path)>) -> String {
    let failing = reports.iter().filter(|report| !report.passes()).count();
    let mut parts: Vec<String> =
        reports.iter().map(|report| mode(model, report, ROWS / failing.max(1), search.is_none())).collect();
    if let Some((Search::Found(cure), path)) = search {
        parts.push(policy(cure, reports, path));
    }
    parts.join(if failing > 0 { "\n" } else { "" })
}

fn mode(model: &Model, report: &Report, rows: usize, offers_search: bool) -> String {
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
        if offers_search
            && finding.op.is_some()
            && finding.scales.is_none()
            && !finding.cause.is_beyond_precision()
        {
            text += &field(
                "or",
                "--policy-out FILE searches for the ops to keep in fp32, and measures the result",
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

fn policy(cure: &Cure, reports: &[Report], path: &Path) -> String {
    let path = path.display();
    let mut text = match cure.added.len() {
        0 => format!("wrote {path}, which needs to keep no more ops in fp32\n"),
        count => format!(
            "wrote {path}, which keeps {} in fp32: {}\n",
            text::count(count as u64, "op"),
            text::names(&cure.added)
        ),
    };
    for (report, measurement) in reports.iter().zip(&cure.measurements) {
        text += &field(&report.mode(), &measurement.summary());
        let scale = measurement
            .scale()
            .map_or_else(String::new, |scale| format!(" --loss-scale dynamic --init-scale {scale}"));
        text += &field(
            "use",
            &format!("--dtype {} --level {} --policy {path}{scale}", measurement.dtype, report.amp.level),
        );
    }
    text
}

/// A label and its text, wrapped to the width of a terminal.
fn field(label: &str, text: &str) -> String {
    let mut lines = vec![format!("  {label:<9}")];
    let indent = lines[0].len();
    for word in text.split(' ') {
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
