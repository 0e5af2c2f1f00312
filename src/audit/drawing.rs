//! Draws a program's ops, coloured by precision.
//!
//! Ops go into columns by depth, and the columns wrap like lines of text, so the picture keeps one width and its
//! labels one size however long the program is. An edge that leaves its line is drawn as a stub at both ends.

use std::collections::HashMap;
use std::path::Path;

use super::svg::{CAST, Canvas, FAINT, FAULT, HALF, INK, OTHER, RULE, WIDE, colour, place, tail};
use crate::error::Result;
use crate::formats::write_atomic;
use crate::ir::{Block, DType, Op, Program, Role, TensorType};

const COLUMNS: usize = 8;
/// The most ops in one column.
const LANES: usize = 4;
const BOX: (f64, f64) = (116.0, 30.0);
const PITCH: (f64, f64) = (136.0, 38.0);
const MARGIN: f64 = 16.0;
const WIDTH: f64 = 2.0 * MARGIN + (COLUMNS - 1) as f64 * PITCH.0 + BOX.0;
const LABEL_LENGTH: usize = 18;

impl Program {
    /// Draws the main program as an SVG file, coloured by precision. Call [`Self::infer_types`] first.
    ///
    /// # Errors
    /// If the file cannot be written, which leaves it as it was.
    pub fn save_svg(&self, path: impl AsRef<Path>) -> Result<()> {
        let ops: Vec<&Op> = self.main.nested_ops().collect();
        write_atomic(path.as_ref(), Drawing::of(&self.main).whole(&ops))
    }
}

pub(super) const LEGEND: [(&str, &str); 5] =
    [(HALF, "half precision"), (WIDE, "fp32"), (CAST, "cast"), (OTHER, "no floats"), (FAULT, "at fault")];

/// Draws ops of one block.
pub(super) struct Drawing<'a> {
    types: HashMap<&'a str, &'a TensorType>,
}

impl<'a> Drawing<'a> {
    pub fn of(block: &'a Block) -> Self {
        let vars = block.nested_blocks().flat_map(Block::vars);
        Self { types: vars.filter_map(|var| Some((var.name.as_str(), var.ty.as_ref()?))).collect() }
    }

    fn whole(&self, ops: &[&Op]) -> String {
        let mut canvas = Canvas::default();
        canvas.legend((MARGIN, 20.0), &LEGEND[..4]);
        self.draw(canvas, 34.0, ops, None, "").0
    }

    /// Ops of `module`, without a legend. `fault` is the position of an op to mark; how far down the picture that
    /// lies, from 0 to 1, is returned too.
    pub fn part(&self, ops: &[&Op], fault: Option<usize>, module: &str) -> (String, Option<f64>) {
        self.draw(Canvas::default(), 0.0, ops, fault, module)
    }

    fn draw(
        &self,
        mut canvas: Canvas,
        mut top: f64,
        ops: &[&Op],
        fault: Option<usize>,
        module: &str,
    ) -> (String, Option<f64>) {
        let mut fault_top = None;
        for role in [Role::Forward, Role::Backward, Role::Lr, Role::Optimize] {
            let positions: Vec<usize> =
                (0..ops.len()).filter(|&position| ops[position].role == role).collect();
            if positions.is_empty() {
                continue;
            }
            let of = if module.is_empty() { String::new() } else { format!(" of {}", tail(module, 120)) };
            canvas.text(
                (MARGIN, top + 14.0),
                "start",
                INK,
                &format!("{}: {} ops{of}", role.name(), positions.len()),
            );
            let section: Vec<&Op> = positions.iter().map(|&position| ops[position]).collect();
            let layout = Layout::of(&section, top + 24.0);
            layout.draw_edges(&mut canvas);
            for ((op, position), corner) in section.iter().zip(positions).zip(&layout.corners) {
                let is_at_fault = fault == Some(position);
                fault_top = fault_top.or(is_at_fault.then_some(corner.1));
                draw_op(&mut canvas, op, *corner, &self.types, is_at_fault, module);
            }
            top = layout.bottom;
        }
        let height = top + MARGIN;
        (canvas.finish(WIDTH, height, "ops, coloured by precision"), fault_top.map(|top| top / height))
    }
}

struct Layout {
    /// For each op: the ops that it reads from, its column, and the top left corner of its box.
    sources: Vec<Vec<usize>>,
    columns: Vec<usize>,
    corners: Vec<(f64, f64)>,
    line_tops: Vec<f64>,
    bottom: f64,
}

impl Layout {
    fn of(ops: &[&Op], top: f64) -> Self {
        let mut writers: HashMap<&str, usize> = HashMap::new();
        let (mut sources, mut columns, mut lanes) = (Vec::new(), Vec::<usize>::new(), Vec::new());
        let mut filled: Vec<usize> = Vec::new();
        for (index, op) in ops.iter().enumerate() {
            let mut read: Vec<usize> =
                op.inputs.names().filter_map(|name| writers.get(name).copied()).collect();
            read.sort_unstable();
            read.dedup();
            // Staying near the front keeps an op beside the ops that it is listed with.
            let front = filled.len().saturating_sub(if read.is_empty() { 1 } else { COLUMNS / 2 });
            let earliest = read.iter().map(|&source| columns[source] + 1).fold(front, usize::max);
            let column =
                (earliest..filled.len()).find(|&column| filled[column] < LANES).unwrap_or(filled.len());
            filled.resize(filled.len().max(column + 1), 0);
            lanes.push(filled[column]);
            filled[column] += 1;
            columns.push(column);
            sources.push(read);
            writers.extend(op.outputs.names().map(|name| (name, index)));
        }
        let (mut line_tops, mut bottom) = (Vec::new(), top);
        for line in filled.chunks(COLUMNS) {
            line_tops.push(bottom);
            bottom += 18.0 + line.iter().copied().max().unwrap_or(1) as f64 * PITCH.1;
        }
        let corner = |(column, lane): (&usize, &usize)| {
            (
                MARGIN + (column % COLUMNS) as f64 * PITCH.0,
                line_tops[column / COLUMNS] + 14.0 + *lane as f64 * PITCH.1,
            )
        };
        Self {
            corners: columns.iter().zip(&lanes).map(corner).collect(),
            sources,
            columns,
            line_tops,
            bottom,
        }
    }

    fn draw_edges(&self, canvas: &mut Canvas) {
        for &top in &self.line_tops {
            canvas.line(&[(0.0, top), (WIDTH, top)], RULE, false);
        }
        let (mut curves, mut stubs) = (String::new(), String::new());
        for (reader, sources) in self.sources.iter().enumerate() {
            for &source in sources {
                let (x1, y1) = (self.corners[source].0 + BOX.0, self.corners[source].1 + BOX.1 / 2.0);
                let (x2, y2) = (self.corners[reader].0, self.corners[reader].1 + BOX.1 / 2.0);
                let (from, to) = (self.columns[source], self.columns[reader]);
                if from / COLUMNS != to / COLUMNS {
                    stubs += &format!("M{x1} {}h10M{x2} {}h-10", y1 + 7.0, y2 + 7.0);
                } else if to == from + 1 {
                    curves += &format!("M{x1} {y1}C{x2} {y1} {x1} {y2} {x2} {y2}");
                } else {
                    // The gap above the reader's lane is free of boxes.
                    let (gap, left, right) = (y2 - PITCH.1 / 2.0, x1 + 20.0, x2 - 20.0);
                    curves += &format!(
                        "M{x1} {y1}C{left} {y1} {x1} {gap} {left} {gap}H{right}C{x2} {gap} {right} {y2} {x2} {y2}"
                    );
                }
            }
        }
        canvas.markup(format!(r#"<path d="{curves}" fill="none" stroke="{FAINT}"/>"#));
        canvas.markup(format!(r#"<path d="{stubs}" fill="none" stroke="{FAINT}" stroke-dasharray="2 2"/>"#));
    }
}

fn draw_op(
    canvas: &mut Canvas,
    op: &Op,
    (x, y): (f64, f64),
    types: &HashMap<&str, &TensorType>,
    is_at_fault: bool,
    module: &str,
) {
    let is_main = |(slot, _): &(&str, &str)| {
        crate::ops::find(&op.kind).and_then(|def| def.output_slot(slot)).is_none_or(|slot| !slot.side)
    };
    let results = || op.outputs.entries().filter(is_main).map(|(_, name)| name);
    let dtypes = results().chain(op.inputs.names()).filter_map(|name| Some(types.get(name)?.dtype));
    let precision = dtypes.into_iter().find(|dtype| dtype.is_float());
    let typed = |name: &str| types.get(name).map_or(name.to_owned(), |ty| format!("{name}: {ty}"));
    let listed = |names: Vec<&str>| names.into_iter().take(8).map(typed).collect::<Vec<_>>().join(", ");
    let node = op.node.as_ref().map_or_else(String::new, |node| format!(" (node {node})"));
    let (read, written) = (listed(op.inputs.names().collect()), listed(results().collect()));
    canvas.open(&format!("{}{node}\nreads {read}\nwrites {written}{}", op.kind, place(op)));

    let is_cast = op.kind == "cast";
    let hue = if is_cast { CAST } else { colour(precision) };
    let radius = if is_cast { 15 } else { 4 };
    match is_at_fault {
        true => canvas.rect((x, y), BOX, FAULT, &format!(r#" rx="{radius}""#)),
        false => {
            canvas.rect((x, y), BOX, hue, &format!(r#" rx="{radius}" fill-opacity="0.2" stroke="{hue}""#))
        }
    }
    let title = match precision.filter(|_| is_cast).map(DType::name) {
        Some(dtype) => format!("cast to {dtype}"),
        None => op.kind.replace("elementwise_", ""),
    };
    let (strong, weak) = if is_at_fault { ("white", "white") } else { (INK, FAINT) };
    let middle = x + BOX.0 / 2.0;
    canvas.text((middle, y + 13.0), "middle", strong, &tail(&title, LABEL_LENGTH));
    // A part's name says more than an exporter's name for its result.
    let part = op.module().and_then(|own| {
        if module.is_empty() { Some(own) } else { own.strip_prefix(module)?.strip_prefix('.') }
    });
    let label = part.or(results().next()).unwrap_or_default();
    canvas.markup(r#"<g font-size="9">"#);
    canvas.text((middle, y + 25.0), "middle", weak, &tail(label, LABEL_LENGTH + 2));
    canvas.markup("</g>");
    canvas.close();
}
