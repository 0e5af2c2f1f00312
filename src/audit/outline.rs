//! The page's table of modules. A row opens to the module's parts and the graph of its ops.

use std::collections::HashMap;

use super::drawing::Drawing;
use super::model::Model;
use super::modules::Group;
use super::report::{Report, figure, percent};
use super::svg::escape;
use crate::ir::{DType, Op};
use crate::passes::Marker;

/// A module of at most this many ops is drawn in one piece.
const WHOLE: usize = 64;

/// `budget` is about how many ops to draw, from around the one at fault. `id` becomes that op's anchor.
pub(super) fn outline(model: &Model, root: &Group, report: &Report, budget: usize, id: &str) -> String {
    let fault = report.finding.as_ref().and_then(|finding| finding.op);
    let first = fault.unwrap_or(0).saturating_sub(budget / 2).min(model.nodes.len().saturating_sub(budget));
    let mut outline = Outline {
        report,
        fault,
        id,
        drawn: first..first + budget,
        drawing: Drawing::of(&report.exam.rewrite.program.main),
        rewritten: rewritten(report),
        figures: figures(model, report),
        html: String::new(),
    };
    outline.group(root, 0);
    let headings = ["module", "ops", "in half", "smallest", "largest", "overflow", "worst error"];
    let headings: String = headings.iter().map(|heading| format!("<b>{heading}</b>")).collect();
    format!("<div class=\"scroll tree\"><div class=\"row head\">{headings}</div>\n{}</div>", outline.html)
}

struct Outline<'a> {
    report: &'a Report,
    fault: Option<usize>,
    id: &'a str,
    drawn: std::ops::Range<usize>,
    drawing: Drawing<'a>,
    rewritten: Vec<Vec<usize>>,
    figures: Vec<Figures>,
    html: String,
}

impl Outline<'_> {
    fn group(&mut self, group: &Group, depth: usize) {
        let is_open = depth == 0 || group.has(self.fault) || 2 * group.ops.len() > self.figures.len();
        let row = self.row("summary", group, depth);
        self.html += &format!("<details{}>{row}", if is_open { " open" } else { "" });
        if group.ops.len() <= WHOLE {
            self.draw(group, &group.ops);
            self.list(group, depth);
        } else {
            group.parts.iter().for_each(|part| self.group(part, depth + 1));
            if !group.own.is_empty() && !group.parts.is_empty() {
                let name = "its own ops".to_owned();
                let (ops, own) = (group.own.clone(), group.own.clone());
                self.group(&Group { path: group.path, name, ops, own, parts: Vec::new() }, depth + 1);
            } else if !group.own.is_empty() {
                self.draw(group, &group.own);
            }
        }
        self.html += "</details>\n";
    }

    fn list(&mut self, group: &Group, depth: usize) {
        for part in &group.parts {
            self.html += &self.row("div", part, depth + 1);
            self.list(part, depth + 1);
        }
    }

    fn row(&self, tag: &str, group: &Group, depth: usize) -> String {
        let all = group.ops.iter().map(|&op| self.figures[op]).fold(Figures::NONE, Figures::merge);
        let half =
            if all.floats > 0 { percent(all.halves as f64 / all.floats as f64) } else { String::new() };
        let [least, peak, overflow] = match all.error {
            Some(_) => [figure(all.least.min(all.peak)), figure(all.peak), percent(all.overflow)],
            None => Default::default(),
        };
        let error = match all.error {
            None => "<i></i>".to_owned(),
            Some(error) if !error.is_finite() && !all.breaks => {
                "<i class=\"late\">inf, inherited</i>".to_owned()
            }
            // The bar runs from 1e-6 to 1.
            Some(error) => {
                let length = (100.0 + error.log10() * 100.0 / 6.0).clamp(0.0, 100.0);
                format!("<i class=\"bar\" style=\"--b:{length:.0}%\">{}</i>", figure(error))
            }
        };
        let class = if group.has(self.fault) { "row bad" } else { "row" };
        let cells: String = [group.ops.len().to_string(), half, least, peak, overflow]
            .map(|it| format!("<i>{it}</i>"))
            .concat();
        let (title, name) = (escape(group.title()), escape(&group.name));
        format!(
            "<{tag} class=\"{class}\"><span style=\"--d:{depth}\" title=\"{title}\">{name}</span>{cells}{error}</{tag}>\n"
        )
    }

    fn draw(&mut self, group: &Group, ops: &[usize]) {
        if !ops.iter().any(|op| self.drawn.contains(op)) {
            self.html += "<p>These ops are not drawn, to keep the page small.</p>";
            return;
        }
        let rewrite = &self.report.exam.rewrite;
        let mut positions = Vec::from_iter(ops.iter().flat_map(|&op| &self.rewritten[op]).copied());
        positions.sort_unstable();
        let fault = self.fault.and_then(|op| positions.binary_search(&rewrite.positions[op]).ok());
        let ops = Vec::from_iter(positions.iter().map(|&position| &rewrite.model_ops()[position]));
        let (svg, depth) = self.drawing.part(&ops, fault, group.path);
        // Browsers scroll to an HTML element by themselves, but not to one inside the SVG.
        let mark = depth.map(|depth| {
            format!(
                r#"<div id="{}" class="mark" style="top: max(-130px, {:.2}% - 560px)"></div>"#,
                self.id,
                depth * 100.0
            )
        });
        self.html += &format!(r#"<div class="graph">{}{svg}</div>"#, mark.unwrap_or_default());
    }
}

/// For each op of the model, its position in the rewrite and those of the casts that go with it.
fn rewritten(report: &Report) -> Vec<Vec<usize>> {
    let rewrite = &report.exam.rewrite;
    let (ops, mut all) = (rewrite.model_ops(), vec![Vec::new(); rewrite.positions.len()]);
    // Going backwards, the reader of an added op's result is known already.
    let mut readers: HashMap<&str, usize> = HashMap::new();
    for (position, op) in ops.iter().enumerate().rev().filter(|(_, op)| Marker::of(op).is_none()) {
        let owner = rewrite.positions.binary_search(&position).unwrap_or_else(|next| {
            let reader = |op: &Op| op.outputs.names().find_map(|name| readers.get(name).copied());
            reader(op).unwrap_or(next.saturating_sub(1))
        });
        readers.extend(op.inputs.names().map(|name| (name, owner)));
        all.get_mut(owner).into_iter().for_each(|positions| positions.push(position));
    }
    all
}

/// What a row says of some ops and their results.
#[derive(Clone, Copy)]
struct Figures {
    floats: usize,
    halves: usize,
    least: f64,
    peak: f64,
    /// Without what is inherited.
    overflow: f64,
    /// `None` if no result was measured.
    error: Option<f64>,
    /// A result is not finite, though all that it is computed from is.
    breaks: bool,
}

impl Figures {
    const NONE: Self = Self {
        floats: 0,
        halves: 0,
        least: f64::INFINITY,
        peak: 0.0,
        overflow: 0.0,
        error: None,
        breaks: false,
    };

    fn merge(self, other: Self) -> Self {
        Self {
            floats: self.floats + other.floats,
            halves: self.halves + other.halves,
            least: self.least.min(other.least),
            peak: self.peak.max(other.peak),
            overflow: self.overflow.max(other.overflow),
            error: self.error.into_iter().chain(other.error).reduce(f64::max),
            breaks: self.breaks || other.breaks,
        }
    }
}

/// For each op of the model.
fn figures(model: &Model, report: &Report) -> Vec<Figures> {
    let of_precision = |precision: Option<DType>| Figures {
        floats: precision.is_some_and(DType::is_float).into(),
        halves: precision.is_some_and(DType::is_half).into(),
        ..Figures::NONE
    };
    let decisions = &report.exam.rewrite.report.decisions;
    let mut all = Vec::from_iter((0..model.nodes.len()).map(|op| of_precision(decisions[op].precision)));
    let is_sound =
        |&value: &usize| report.exam.readings[value].as_ref().is_none_or(|it| it.error().is_finite());
    for row in report.rows(model) {
        let Some(op) = model.writer(row.value) else { continue };
        let (reading, error) = (row.reading, row.reading.error());
        let is_own = model.reads(op).iter().all(is_sound);
        let (breaks, overflow) =
            (is_own && !error.is_finite(), if is_own { reading.overflow() } else { 0.0 });
        let (least, peak) = (reading.least, reading.peak);
        all[op] =
            all[op].merge(Figures { least, peak, overflow, error: Some(error), breaks, ..Figures::NONE });
    }
    all
}
