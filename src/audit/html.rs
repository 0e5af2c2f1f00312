//! The report as one page that needs no script, no other file and no network.

use super::cure::Search;
use super::drawing::draw_ops;
use super::report::{Report, Row};
use super::svg::escape;
use super::{AuditReport, charts};
use crate::ir::Op;
use crate::passes::Marker;
use crate::setting::{Spelling, spell};

const HISTOGRAMS: usize = 12;
const TABLE_ROWS: usize = 200;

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
.mark { position: absolute; height: 1px; width: 1px; scroll-initial-target: nearest; }
</style>
"#;

pub(super) fn page(audit: &AuditReport) -> String {
    let AuditReport { title, model, reports, search, spelling, .. } = audit;
    let title = format!("Audit of {}", escape(title));
    let mut page = format!("{HEAD}<title>{title}</title>\n<h1>{title}</h1>\n");
    for (index, report) in reports.iter().enumerate() {
        let fault_id = format!("fault-{index}");
        page += "<section>\n";
        page += &card(audit.modes[index].passed, &audit.heading(report), &audit.fields(report));
        page += &search.as_ref().map_or_else(String::new, |search| policy(search, index, report, *spelling));
        page += &part(
            "Error along the graph",
            "The relative L2 error of each op's result against fp32, in program order. Hover over a point for its op.",
            &charts::errors(model, report),
        );
        page += &part(
            "Exponents",
            "The magnitudes of the elements in fp32, times the loss scale for gradients; the dot is the largest. \
             Red is out of range, and amber is subnormal.",
            &charts::histograms(&report.ranked(model, HISTOGRAMS)),
        );
        let steps = &report.measurement().steps;
        if steps.len() > 1 || model.loss.is_some() {
            page += &part("By step", "Every batch meets the same weights.", &charts::by_step(steps));
        }
        let fault = report.finding.as_ref().and_then(|finding| finding.op);
        let link = fault
            .map_or_else(String::new, |_| format!(r##" <a href="#{fault_id}">Go to the op at fault.</a>"##));
        page += &part(
            "Graph",
            &format!(
                "It reads like lines of text; a dotted stub joins another line. Hover over an op for its variables.{link}"
            ),
            &graph(report, fault, &fault_id),
        );
        page += &part(
            "Tensors",
            "Those that most deserve a look come first.",
            &table(&report.ranked(model, TABLE_ROWS)),
        );
        page += "</section>\n";
    }
    page + "</html>\n"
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

fn card(passes: bool, heading: &str, fields: &[(impl AsRef<str>, String)]) -> String {
    let fields: String =
        fields.iter().map(|(label, text)| format!("<dt>{}<dd>{}\n", label.as_ref(), prose(text))).collect();
    let class = if passes { "verdict" } else { "verdict fails" };
    format!("<div class=\"{class}\">\n<h2>{}</h2>\n<dl>{fields}</dl>\n</div>\n", escape(heading))
}

fn policy(search: &Search, index: usize, report: &Report, spelling: Spelling) -> String {
    match search {
        Search::Found(cure) if cure.added.is_empty() => String::new(),
        Search::NotFound(_) if report.passes() => String::new(),
        Search::NotFound(reason) => card(false, "No policy works", &[("why", spell(reason, spelling))]),
        Search::Found(cure) => {
            card(true, &format!("The policy {}", cure.heading()), &cure.fields(index, report, None, spelling))
        }
    }
}

fn graph(report: &Report, fault: Option<usize>, id: &str) -> String {
    let rewrite = &report.exam.rewrite;
    let is_drawn = |op: &&Op| Marker::of(op).is_none();
    let ops: Vec<&Op> = rewrite.model_ops().iter().filter(is_drawn).collect();
    let fault = fault.map(|op| rewrite.model_ops()[..rewrite.positions[op]].iter().filter(is_drawn).count());
    let (svg, depth) = draw_ops(&rewrite.program.main, &ops, fault);
    // Browsers scroll to an HTML element by themselves, but not to one inside the SVG.
    let mark = depth.map(|depth| {
        format!(r#"<div id="{id}" class="mark" style="top: max(0px, {:.2}% - 240px)"></div>"#, depth * 100.0)
    });
    format!(
        r#"<div class="scroll"><div style="position: relative">{}{svg}</div></div>"#,
        mark.unwrap_or_default()
    )
}

fn table(rows: &[Row]) -> String {
    let headings: String = Row::HEADINGS.iter().map(|heading| format!("<th>{heading}")).collect();
    let line = |row: &Row| {
        row.cells().iter().fold("<tr>".to_owned(), |line, cell| line + "<td>" + &escape(cell)) + "\n"
    };
    format!(
        "<div class=\"scroll\"><table>\n<tr>{headings}\n{}</table></div>",
        rows.iter().map(line).collect::<String>()
    )
}
