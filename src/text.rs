//! Names, numbers and tables for people to read.

use std::borrow::Cow;

/// Writes out the characters that would steer a terminal or break a line, as JSON does: `\n`, `\u001b`.
///
/// Listings, reports and messages have been through it. It is for names that a front end prints by itself.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
    // Besides the control codes: line separators, and the marks that reverse the order of text.
    let steers = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    if !text.contains(steers) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::new();
    for c in text.chars() {
        match c {
            '\n' | '\r' | '\t' => escaped.extend(c.escape_default()),
            _ if steers(c) => escaped += &format!("\\u{:04x}", u32::from(c)),
            _ => escaped.push(c),
        }
    }
    Cow::Owned(escaped)
}

/// Such as `1 op` or `3 ops`.
pub(crate) fn count(number: impl Into<u128> + Copy, noun: &str) -> String {
    format!("{} {noun}{}", number.into(), if number.into() == 1 { "" } else { "s" })
}

/// Such as `512 B` or `1.5 MB`.
pub(crate) fn bytes(count: u64) -> String {
    let units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|(size, _)| count as f64 >= *size) {
        Some((size, unit)) => format!("{:.1} {unit}", count as f64 / size),
        None => format!("{count} B"),
    }
}

/// To about five significant digits.
pub(crate) fn number(value: f64) -> String {
    if !value.is_finite() || (value.fract() == 0.0 && value.abs() < 1e9) {
        value.to_string()
    } else if (1e-3..1e5).contains(&value.abs()) {
        let decimals = (4.0 - value.abs().log10().floor()) as usize;
        format!("{value:.decimals$}")
    } else {
        format!("{value:.4e}")
    }
}

/// The first few names, and how many more there are.
#[cfg(feature = "run")]
pub(crate) fn names(names: &[String]) -> String {
    const SHOWN: usize = 3;
    let shown = names[..names.len().min(SHOWN)].join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

/// Aligns rows under their headings: the first `left` columns to the left, the others to the right.
pub(crate) fn table(headings: &[&str], left: usize, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let headings = headings.iter().map(|&heading| heading.to_owned()).collect();
    let escaped = |row: Vec<String>| row.iter().map(|cell| escape_controls(cell).into_owned()).collect();
    let rows: Vec<Vec<String>> = std::iter::once(headings).chain(rows).map(escaped).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    // One very long name must not pad every other row.
    let widths: Vec<usize> = (0..rows[0].len()).map(|column| width(column).min(100)).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            if column < left { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        });
        format!("{}\n", cells.collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_steers_a_terminal_is_written_out() {
        let shown = escape_controls("größe\u{1b}[31m\r\n\0\u{9b}\u{202e}");
        assert_eq!(shown, r"größe\u001b[31m\r\n\u0000\u009b\u202e");
    }

    #[test]
    fn numbers_keep_five_digits() {
        let shown = [32768.0, 0.875, 12.345678, 0.00123456, 6.1e-5, -3e12, f64::INFINITY].map(number);
        assert_eq!(shown, ["32768", "0.87500", "12.346", "0.0012346", "6.1000e-5", "-3.0000e12", "inf"]);
    }
}
