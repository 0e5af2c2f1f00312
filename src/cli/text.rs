//! Numbers and tables for people to read.

use crate::ir::Tensor;

/// Such as `1 op` or `3 ops`.
pub(super) fn count(number: impl Into<u128> + Copy, noun: &str) -> String {
    format!("{} {noun}{}", number.into(), if number.into() == 1 { "" } else { "s" })
}

/// Such as `512 B` or `1.5 MB`.
pub(super) fn bytes(count: u64) -> String {
    let units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|(size, _)| count as f64 >= *size) {
        Some((size, unit)) => format!("{:.1} {unit}", count as f64 / size),
        None => format!("{count} B"),
    }
}

/// To about five significant digits.
pub(super) fn number(value: f64) -> String {
    if !value.is_finite() || (value.fract() == 0.0 && value.abs() < 1e9) {
        value.to_string()
    } else if (1e-3..1e5).contains(&value.abs()) {
        let decimals = (4.0 - value.abs().log10().floor()) as usize;
        format!("{value:.decimals$}")
    } else {
        format!("{value:.4e}")
    }
}

/// The type and the first values.
pub(super) fn tensor(tensor: &Tensor) -> String {
    const SHOWN: usize = 8;
    let values: Vec<String> = tensor.values().take(SHOWN).map(number).collect();
    format!("{} [{}{}]", tensor.ty(), values.join(", "), if tensor.len() > SHOWN { ", ..." } else { "" })
}

/// The first few names, and how many more there are.
pub(super) fn names(names: &[String]) -> String {
    const SHOWN: usize = 3;
    let shown = names[..names.len().min(SHOWN)].join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

/// Aligns rows under their headings: the first `left` columns to the left, the others to the right.
pub(super) fn table(headings: &[&str], left: usize, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let headings = headings.iter().map(|&heading| heading.to_owned()).collect();
    let rows: Vec<Vec<String>> = std::iter::once(headings).chain(rows).collect();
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
    fn numbers_keep_five_digits() {
        let shown = [32768.0, 0.875, 12.345678, 0.00123456, 6.1e-5, -3e12, f64::INFINITY].map(number);
        assert_eq!(shown, ["32768", "0.87500", "12.346", "0.0012346", "6.1000e-5", "-3.0000e12", "inf"]);
    }
}
