//! An audit for people: a verdict for each mode, and at most a screen of tensors.

use super::AuditReport;
use super::cure::{Cure, Search};
use super::report::{Report, Row};
use crate::text::{self, escape_controls};

/// The rows that all failing modes share.
const ROWS: usize = 10;
const WIDTH: usize = 100;
const LONGEST_NAME: usize = 32;

pub(super) fn text(audit: &AuditReport) -> String {
    let failing = audit.reports.iter().filter(|report| !report.passes()).count();
    let mut parts =
        Vec::from_iter(audit.reports.iter().map(|report| mode(audit, report, ROWS / failing.max(1))));
    let table = audit.comparison().map(|rows| text::table(&AuditReport::COMPARISON_HEADINGS, 2, rows));
    parts.extend(table.map(|table| if failing > 0 { table } else { format!("\n{table}") }));
    if let Some(Search::Found(cure)) = &audit.search {
        parts.push(policy(audit, cure));
    }
    parts.join(if failing > 0 { "\n" } else { "" })
}

fn mode(audit: &AuditReport, report: &Report, rows: usize) -> String {
    let mut text = audit.heading(report) + "\n";
    text.extend(audit.fields(report).iter().map(|(label, words)| field(label, words)));
    if report.finding.as_ref().is_some_and(|finding| finding.cause.is_of_recipe()) {
        let mut products = report.product_rows(&audit.model);
        products.iter_mut().for_each(|cells| cells[0] = shortened(&cells[0]));
        text += &format!("\n{}", text::table(&Report::PRODUCT_HEADINGS, 4, products.into_iter().take(rows)));
    } else if !report.passes() {
        let cells = |row: Row| {
            let mut cells = row.cells();
            cells[0] = shortened(row.name);
            cells
        };
        text += &format!(
            "\n{}",
            text::table(&Row::HEADINGS, 3, report.ranked(&audit.model, rows).into_iter().map(cells))
        );
    }
    text
}

fn policy(audit: &AuditReport, cure: &Cure) -> String {
    let path = audit.policy_file.as_ref().map(|path| path.to_string_lossy());
    let done = path.as_ref().map_or("found a policy".to_owned(), |path| format!("wrote {path}"));
    let mut text = escape_controls(&format!("{done}, which {}", cure.heading())).into_owned() + "\n";
    for (index, report) in audit.reports.iter().enumerate() {
        let fields = cure.fields(index, report, path.as_deref(), audit.spelling);
        text.extend(fields.iter().map(|(label, words)| field(label, words)));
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
