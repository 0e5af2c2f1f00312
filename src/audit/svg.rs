//! What the page and the drawings share: colours, and text that is safe to embed.

use crate::ir::{DType, Op};

pub(super) const HALF: &str = "#2a9d8f";
pub(super) const WIDE: &str = "#5b7fc7";
pub(super) const OTHER: &str = "#9aa3ad";
pub(super) const CAST: &str = "#d99a1b";
pub(super) const FAULT: &str = "#d62839";
pub(super) const FAULT_TINT: &str = "#fbd9dc";
pub(super) const INK: &str = "#1d2733";
pub(super) const FAINT: &str = "#66717e";
pub(super) const RULE: &str = "#dfe3e8";

pub(super) fn colour(precision: Option<DType>) -> &'static str {
    match precision {
        Some(dtype) if dtype.is_half() => HALF,
        Some(dtype) if dtype.is_float() => WIDE,
        _ => OTHER,
    }
}

/// Text that stays text in HTML and XML, in an element or a quoted attribute.
pub(super) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '"' => escaped.push_str("&quot;"),
            '\'' => escaped.push_str("&#39;"),
            '\n' => escaped.push('\n'),
            // XML cannot hold these in any form.
            '\u{fffe}' | '\u{ffff}' => escaped.push(char::REPLACEMENT_CHARACTER),
            _ => escaped.push_str(&crate::text::escape_controls(character.encode_utf8(&mut [0; 4]))),
        }
    }
    escaped
}

/// At most `length` characters, from the end of `text`.
pub(super) fn tail(text: &str, length: usize) -> String {
    match text.chars().count().checked_sub(length) {
        Some(excess @ 1..) => std::iter::once('…').chain(text.chars().skip(excess + 1)).collect(),
        _ => text.to_owned(),
    }
}

/// The lines that end a tooltip about an op: its module and its source, as far as they are known.
pub(super) fn place(op: &Op) -> String {
    let module = op.module().map(|module| format!("\nin {module}"));
    module.into_iter().chain(op.source().map(|source| format!("\n{source}"))).collect()
}

/// An SVG element under construction. Every method escapes the text that it is given.
#[derive(Default)]
pub(super) struct Canvas(String);

impl Canvas {
    /// Adds markup that holds no user's text.
    pub fn markup(&mut self, markup: impl AsRef<str>) {
        self.0.push_str(markup.as_ref());
    }

    /// Opens a group that shows `tip` on hovering.
    pub fn open(&mut self, tip: &str) {
        self.markup(format!("<g><title>{}</title>", escape(tip)));
    }

    pub fn close(&mut self) {
        self.markup("</g>\n");
    }

    /// `anchor` is `start`, `middle` or `end`.
    pub fn text(&mut self, (x, y): (f64, f64), anchor: &str, fill: &str, text: &str) {
        self.markup(format!(
            r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" fill="{fill}">{}</text>"#,
            escape(text)
        ));
    }

    pub fn rect(&mut self, (x, y): (f64, f64), (width, height): (f64, f64), fill: &str, attributes: &str) {
        self.markup(format!(r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" fill="{fill}"{attributes}/>"#));
    }

    pub fn dot(&mut self, (x, y): (f64, f64), radius: f64, fill: &str) {
        self.markup(format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="{radius}" fill="{fill}"/>"#));
    }

    pub fn line(&mut self, points: &[(f64, f64)], stroke: &str, is_dashed: bool) {
        let points: Vec<String> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        let dashes = if is_dashed { r#" stroke-dasharray="4 3""# } else { "" };
        self.markup(format!(
            r#"<polyline points="{}" fill="none" stroke="{stroke}"{dashes}/>"#,
            points.join(" ")
        ));
    }

    /// A row of colours with their meanings.
    pub fn legend(&mut self, (mut x, y): (f64, f64), entries: &[(&str, &str)]) {
        for (fill, meaning) in entries {
            self.rect((x, y - 9.0), (10.0, 10.0), fill, r#" rx="2""#);
            self.text((x + 14.0, y), "start", FAINT, meaning);
            x += 30.0 + 6.4 * meaning.len() as f64;
        }
    }

    pub fn finish(self, width: f64, height: f64, label: &str) -> String {
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" width=\"{width}\" height=\"{height}\" \
             font-family=\"system-ui, sans-serif\" font-size=\"11\" role=\"img\" aria-label=\"{}\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
            escape(label),
            self.0
        )
    }
}
