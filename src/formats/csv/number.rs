//! Numbers as they are spelt in tables.

use crate::formats::limits::excerpt;

/// What separates a number's whole part from its fraction.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Mark {
    Point,
    Comma,
}

/// These group thousands whatever the decimal mark is.
const GROUPERS: [char; 6] = [' ', '\u{A0}', '\u{202F}', '\u{2009}', '\'', '\u{2019}'];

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
        let is_grouped_well = match groups[..] {
            [first, ref rest @ ..] if !rest.is_empty() => {
                has_digits(first, 1)
                    && !first.starts_with('0')
                    && rest.iter().all(|group| has_digits(group, 3))
            }
            _ => true,
        };
        let point = if unsigned.contains(mark) { "." } else { "" };
        format!("{sign}{}{point}{fraction}", groups.concat()).parse().ok().filter(|_| is_grouped_well)
    }
}

pub(super) fn is_number(cell: &str) -> bool {
    Mark::Point.parse(cell).or_else(|| Mark::Comma.parse(cell)).is_some()
}

/// Whether the cell is one of the usual stand-ins for a missing value.
pub(super) fn is_missing(cell: &str) -> bool {
    ["", "na", "n/a", "null", "none", "?", "-"].iter().any(|word| word.eq_ignore_ascii_case(cell))
        || ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!"].contains(&cell)
}

/// Why `mark` cannot read the cell, and what to do.
pub(super) fn why_not(cell: &str, mark: Mark) -> String {
    let shown = excerpt(cell);
    if cell.is_empty() {
        "the value is missing; fill it in, or remove the row".to_owned()
    } else if is_missing(cell) {
        format!("`{shown}` marks a missing value; fill it in, or remove the row")
    } else if is_number(cell) {
        let used = if mark == Mark::Point { "point" } else { "comma" };
        format!(
            "`{shown}` does not fit the decimal {used} of an earlier number; use one decimal mark throughout"
        )
    } else if cell.contains(|c: char| c.is_ascii_digit()) {
        format!("`{shown}` is not a number; write plain numbers, without units")
    } else {
        format!("`{shown}` is not a number; number classes from 0, and remove rows of notes or totals")
    }
}
