//! The report as one page that needs no script, no other file and no network.

use super::cure::Search;
use super::drawing::LEGEND;
use super::model::Model;
use super::modules::{Group, owner};
use super::outline::outline;
use super::report::{Report, Row};
use super::svg::escape;
use super::{AuditReport, charts};
use crate::setting::spell;

const HISTOGRAMS: usize = 12;
const TABLE_ROWS: usize = 200;
/// About how many ops a page draws, over all its modes.
const DRAWN_OPS: usize = 4000;
/// A model of more ops gets a second chart of errors, for a module of at most so many around the op at fault.
const CLOSE_UP: usize = 150;

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2733; background: white; max-width: 1120px; margin: 24px auto; padding: 0 16px; }
h1 { font-size: 22px; overflow-wrap: anywhere; }
h2 { font-size: 18px; margin: 0 0 4px; }
h3 { font-size: 15px; margin: 24px 0 0; }
p { margin: 2px 0 8px; color: #66717e; font-size: 13px; }
svg { max-width: 100%; height: auto; }
section { margin-bottom: 40px; }
.verdict { border-left: 5px solid #2a9d8f; background: #eef8f6; padding: 12px 16px; margin: 12px 0; border-radius: 4px; }
.verdict.fails { border-color: #d62839; background: #fdf0f1; }
.verdict.incomplete { border-color: #d99a1b; background: #fdf6e7; }
dl { display: grid; grid-template-columns: 9em 1fr; gap: 2px 16px; margin: 0; }
code { font-size: 14px; }
dt { color: #66717e; }
dd { margin: 0; overflow-wrap: anywhere; }
.scroll { max-height: 640px; overflow: auto; border: 1px solid #dfe3e8; border-radius: 4px; }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 10px; text-align: right; border-bottom: 1px solid #dfe3e8; white-space: nowrap; }
th { position: sticky; top: 0; background: white; }
tr > :nth-child(-n+3) { text-align: left; }
td:first-child { white-space: normal; overflow-wrap: anywhere; }
td small { display: block; color: #66717e; }
.key { border-left: 10px solid; padding: 0 10px 0 4px; }
.tree { max-height: 760px; font-size: 13px; font-variant-numeric: tabular-nums; }
.tree p { margin: 6px 16px; }
.row { display: grid; grid-template-columns: minmax(12em, 1fr) repeat(5, 6.5em) 11em; border-bottom: 1px solid #dfe3e8; }
.row > * { padding: 2px 10px; text-align: right; font-style: normal; white-space: nowrap; }
.row > :first-child { text-align: left; overflow: hidden; text-overflow: ellipsis; }
.row > span::before { content: ""; display: inline-block; width: 14px; color: #66717e; }
summary.row > span::before { content: "▸"; }
[open] > summary.row > span::before { content: "▾"; }
summary { cursor: pointer; }
summary:hover { background: #f3f5f7; }
.head { position: sticky; top: 0; z-index: 1; background: white; }
.bad { background: #fdf0f1; color: #b01c2c; font-weight: 600; }
.bar { background: linear-gradient(#5b7fc740, #5b7fc740) no-repeat; }
.late { color: #66717e; font-weight: 400; }
.graph { position: relative; border-bottom: 1px solid #dfe3e8; }
.graph svg { display: block; }
.mark { position: absolute; height: 1px; width: 1px; scroll-initial-target: nearest; }
</style>
"#;

pub(super) fn page(audit: &AuditReport) -> String {
    let AuditReport { title, model, reports, search, .. } = audit;
    let title = format!("Audit of {}", escape(title));
    let mut page = format!("{HEAD}<title>{title}</title>\n<h1>{title}</h1>\n");
    if let Some(rows) = audit.comparison() {
        let caption = "The error is the worst of an output, the loss or the logits. The memory is that of a whole step.";
        page += &part("Side by side", caption, &plain_table(&AuditReport::COMPARISON_HEADINGS, &rows));
    }
    let root = Group::of(model);
    for (index, report) in reports.iter().enumerate() {
        let fault_id = format!("fault-{index}");
        page += "<section>\n";
        let fault = report.finding.as_ref().and_then(|finding| finding.op);
        page += &card(verdict(audit, report.passes()), &audit.heading(report), &audit.fields(report));
        page += &search.as_ref().map_or_else(String::new, |search| policy(audit, search, index));
        let products = report.product_rows(model);
        if !products.is_empty() {
            let caption = "Each quantised product, with its operand that loses more. The outlier is how many times larger \
                           a row or channel is than a usual one, and the error is what quantising alone does to the result.";
            page += &part(
                "Products",
                caption,
                &plain_table(&Report::PRODUCT_HEADINGS, &products[..products.len().min(TABLE_ROWS)]),
            );
        }
        page += &errors(model, &root, report, fault);
        let link = fault
            .map_or_else(String::new, |_| format!(r##" <a href="#{fault_id}">Go to the op at fault.</a>"##));
        let keys = LEGEND.map(|(fill, meaning)| {
            format!(r#"<span class="key" style="border-color: {fill}">{meaning}</span>"#)
        });
        page += &part(
            if root.modules().next().is_some() { "Modules and graph" } else { "Graph" },
            &format!(
                "The worst error is that of any one result, even one too small to matter. \
                 A row opens to its ops, which read like lines of text; a dotted stub joins another line. \
                 Hover over an op for its variables.{link}<br>{}",
                keys.concat()
            ),
            &outline(model, &root, report, DRAWN_OPS / reports.len(), &fault_id),
        );
        page += &part(
            "Exponents",
            "The magnitudes of the elements in fp32, times the loss scale for gradients; the dot is the largest. \
             Red is out of range, and amber is subnormal.",
            &charts::histograms(model, &report.ranked(model, HISTOGRAMS)),
        );
        let steps = &report.measurement().steps;
        if steps.len() > 1 || model.loss.is_some() {
            page += &part("By step", "Every batch meets the same weights.", &charts::by_step(steps));
        }
        page += &part(
            "Tensors",
            "Those that most deserve a look come first.",
            &table(model, &report.ranked(model, TABLE_ROWS)),
        );
        page += "</section>\n";
    }
    page + "</html>\n"
}

fn errors(model: &Model, root: &Group, report: &Report, fault: Option<usize>) -> String {
    let crowded =
        if root.ops.len() > 300 { " Of ops that lie close together, the worst is shown." } else { "" };
    let caption = format!(
        "The relative L2 error of each op's result against fp32, in program order.{crowded} Hover over a point for its op."
    );
    let mut html = part("Error along the graph", &caption, &charts::errors(model, report, root));
    let near = fault.and_then(|op| root.way_to(op).find(|group| group.ops.len() <= CLOSE_UP));
    if let Some(group) = near.filter(|group| (2..root.ops.len()).contains(&group.ops.len())) {
        let heading = format!("Error in {}", escape(group.title()));
        html += &part(&heading, "The same around the op at fault.", &charts::errors(model, report, group));
    }
    html
}

fn part(heading: &str, caption: &str, body: &str) -> String {
    format!("<h3>{heading}</h3>\n<p>{caption}</p>\n{body}\n")
}

/// Text in which backticks mark names.
fn prose(text: &str) -> String {
    let part = |(index, part): (usize, &str)| match index % 2 {
        0 => escape(part),
        _ => format!("<code>{}</code>", escape(part)),
    };
    text.split('`').enumerate().map(part).collect()
}

/// The class of a card. What passes in an audit that left ops out must not look like a pass.
fn verdict(audit: &AuditReport, passes: bool) -> &'static str {
    match (passes, &audit.gap) {
        (false, _) => "verdict fails",
        (true, Some(_)) => "verdict incomplete",
        (true, None) => "verdict",
    }
}

fn card(class: &str, heading: &str, fields: &[(impl AsRef<str>, String)]) -> String {
    let field = |label: &str, text: &str| match label {
        "module" | "source" => format!("<dt>{label}<dd><code>{}</code>\n", escape(text)),
        _ => format!("<dt>{label}<dd>{}\n", prose(text)),
    };
    let fields: String = fields.iter().map(|(label, text)| field(label.as_ref(), text)).collect();
    format!("<div class=\"{class}\">\n<h2>{}</h2>\n<dl>{fields}</dl>\n</div>\n", escape(heading))
}

fn policy(audit: &AuditReport, search: &Search, index: usize) -> String {
    let (report, spelling) = (&audit.reports[index], audit.spelling);
    let file = audit.policy_file.as_ref().map(|path| path.to_string_lossy());
    match search {
        Search::Found(cure) if cure.is_empty() => String::new(),
        Search::NotFound(_) if report.passes() => String::new(),
        Search::NotFound(reason) => {
            card(verdict(audit, false), "No policy works", &[("why", spell(reason, spelling))])
        }
        Search::Found(cure) => {
            let heading = format!("The policy {}", cure.heading());
            card(verdict(audit, true), &heading, &cure.fields(index, report, file.as_deref(), spelling))
        }
    }
}

fn table(model: &Model, rows: &[Row]) -> String {
    let line = |row: &Row| {
        let mut cells = Vec::from_iter(row.cells().iter().map(|cell| escape(cell)));
        let labels = owner(model, row).into_iter().flat_map(|op| [op.module(), op.source()]).flatten();
        cells[0].extend(labels.map(|label| format!("<small>{}</small>", escape(label))));
        cells
    };
    marked_up_table(&Row::HEADINGS, rows.iter().map(line))
}

fn plain_table(headings: &[&str], rows: &[Vec<String>]) -> String {
    marked_up_table(headings, rows.iter().map(|cells| cells.iter().map(|cell| escape(cell)).collect()))
}

fn marked_up_table(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let headings: String = headings.iter().map(|heading| format!("<th>{heading}")).collect();
    let lines: String = rows.map(|cells| format!("<tr><td>{}\n", cells.join("<td>"))).collect();
    format!("<div class=\"scroll\"><table>\n<tr>{headings}\n{lines}</table></div>")
}
