//! Numbers as they are spelt in tables.

use crate::formats::limits::excerpt;

/// What separates a number's whole part from its fraction.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Mark {
    Point,
    Comma,
}

/// These group thousands whatever the decimal mark is. The last is what Latin-1's no-break space becomes.
const GROUPERS: [char; 7] = [' ', '\u{A0}', '\u{202F}', '\u{2009}', '\'', '\u{2019}', '\u{FFFD}'];

impl Mark {
    pub fn parse(self, cell: &str) -> Option<f64> {
        let (mark, other) = if self == Self::Point { ('.', ',') } else { (',', '.') };
        if let Some(value) = cell.parse::<f64>().ok().filter(|_| !cell.contains(other)) {
            return Some(value);
        }
        if let Some(value) = ["false", "true"].iter().position(|word| word.eq_ignore_ascii_case(cell)) {
            return Some(value as f64);
        }
        let cell = cell.replace('\u{2212}', "-");
        let (sign, unsigned) = cell.split_at(usize::from(cell.starts_with(['-', '+'])));
        let (whole, fraction) = unsigned.split_once(mark).unwrap_or((unsigned, ""));
        let groups: Vec<&str> = whole.split(|c| c == other || GROUPERS.contains(&c)).collect();
        let has_digits = |group: &str, least| {
            (least..=3).contains(&group.len()) && group.bytes().all(|c| c.is_ascii_digit())
        };
        let starts_well = has_digits(groups[0], 1) && !groups[0].starts_with('0');
        let is_grouped_well = groups[1..].iter().all(|group| starts_well && has_digits(group, 3));
        let point = if unsigned.contains(mark) { "." } else { "" };
        format!("{sign}{}{point}{fraction}", groups.concat()).parse().ok().filter(|_| is_grouped_well)
    }
}

pub(super) fn is_number(cell: &str) -> bool {
    Mark::Point.parse(cell).or_else(|| Mark::Comma.parse(cell)).is_some()
}

/// Whether the cell is one of the usual stand-ins for a missing value, or a spreadsheet's error in any language.
pub(super) fn is_missing(cell: &str) -> bool {
    let is_error = |rest: &str| {
        (rest.starts_with("##") || rest.starts_with(|c: char| !c.is_ascii() || c.is_uppercase()))
            && !rest.contains(|c: char| c.is_lowercase() || c.is_whitespace())
    };
    ["", "na", "n/a", "null", "none", "?", "-"].iter().any(|word| word.eq_ignore_ascii_case(cell))
        || cell.strip_prefix('#').is_some_and(is_error)
}

/// Why `mark` cannot read the cell, and what to do.
pub(super) fn why_not(cell: &str, mark: Mark) -> String {
    let why = match mark {
        _ if cell.is_empty() => return "the value is missing; fill it in, or remove the row".to_owned(),
        _ if is_missing(cell) => "marks a missing value; fill it in, or remove the row",
        Mark::Point if is_number(cell) => "follows a number with a decimal point; use one decimal mark",
        Mark::Comma if is_number(cell) => "follows a number with a decimal comma; use one decimal mark",
        _ => "is not a number; leave out units, notes and totals, and number classes from 0",
    };
    format!("`{}` {why}", excerpt(cell))
}
