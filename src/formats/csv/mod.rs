//! Tables of numbers, as spreadsheets, scripts and people write them.

mod columns;
mod number;
mod table;

use super::array::{Array, Arrays};
use super::header::Header;
use super::input::lossy_text;
use super::limits;
use crate::ir::{Attr, DType, Tensor, Var};
use number::Mark;
use table::Table;

/// An array for each of `vars` that gets columns, and notes for the user.
pub(super) fn parse(
    bytes: &[u8],
    vars: &[&Var],
    label: Option<&str>,
    headers: (&mut Header, &[Header]),
) -> Result<(Arrays, Vec<String>), String> {
    // Numbers are ASCII in every 8-bit code page, so only names can lose letters.
    let ((text, is_lossy), mut notes) = (lossy_text(bytes)?, Vec::new());
    if is_lossy {
        headers.0.undecoded = bytes.iter().copied().filter(|byte| !byte.is_ascii()).take(1 << 16).collect();
    }
    let table = Table::find(&text, &mut notes)?;
    let shares = columns::assign(&table, vars, label, headers)?;
    let mark = decimal_mark(&table)?;
    let mut values = vec![Vec::new(); shares.len()];
    let (mut rows, mut passed, mut shown) = (0, 0, Vec::new());
    for row in table.rows() {
        let Ok(row) = row.inspect_err(|row| shown.extend((passed < 3).then(|| row.to_string()))) else {
            passed += 1;
            continue;
        };
        table.check_width(&row)?;
        for (share, values) in shares.iter().zip(&mut values) {
            let bytes = share.cells.len() * share.stored.size();
            limits::COPIED_BYTES.check(values.len() + bytes)?;
            limits::reserve(values, bytes)?;
            for &cell in &share.cells {
                append(values, row.cell(cell), mark, share)
                    .map_err(|why| format!("{}: {why}", table.place(&row, cell)))?;
            }
        }
        rows += 1;
    }
    shown.extend((passed > 3).then(|| format!("and {} more", passed - 3)));
    notes.extend((passed > 0).then(|| format!("not read as data: {}", shown.join(", "))));
    let array = |(share, values): (columns::Share, Vec<u8>)| {
        let tensor = Tensor::from_bytes(share.stored, &[&[rows], &share.row_shape[..]].concat(), values);
        Ok((share.name.to_owned(), Array::from(&tensor.map_err(|error| error.to_string())?)))
    };
    Ok((shares.into_iter().zip(values).map(array).collect::<Result<_, String>>()?, notes))
}

fn append(values: &mut Vec<u8>, cell: &str, mark: Mark, share: &columns::Share) -> Result<(), String> {
    let value = mark.parse(cell).ok_or_else(|| number::why_not(cell, mark))?;
    match share.stored {
        DType::Fp64 => values.extend(value.to_le_bytes()),
        DType::Fp32 if value.is_finite() && (value as f32).is_infinite() => {
            return Err(format!("{value:e} is too large for `{}`, even as fp32", share.name));
        }
        DType::Fp32 => values.extend((value as f32).to_le_bytes()),
        // A float holds only 53 bits of a long integer.
        _ => match cell.parse::<i64>().ok().or(Attr::Double(value).as_int()) {
            Some(whole) => values.extend(whole.to_le_bytes()),
            None => return Err(format!("{value} is no integer, and `{}` holds integers", share.name)),
        },
    }
    Ok(())
}

/// The first number that can be read in only one way decides for the whole file.
fn decimal_mark(table: &Table) -> Result<Mark, String> {
    let mut doubt = None;
    for row in table.rows().flatten() {
        let cells = table.cells.iter().map(|&cell| (cell, row.cell(cell)));
        for (cell, text) in cells.filter(|(_, text)| text.contains(['.', ','])) {
            match (Mark::Point.parse(text), Mark::Comma.parse(text)) {
                (Some(_), None) => return Ok(Mark::Point),
                (None, Some(_)) => return Ok(Mark::Comma),
                // Only where semicolons separate is a point likely to group thousands.
                (Some(point), Some(comma))
                    if doubt.is_none() && (text.contains(',') || table.separator == b';') =>
                {
                    doubt = Some(format!(
                        "{}: `{text}` is ambiguous: {point} with a decimal point, {comma} with a decimal comma; \
                         save the file with commas between columns, decimal points and no thousands separators",
                        table.place(&row, cell)
                    ));
                }
                _ => {}
            }
        }
    }
    doubt.map_or(Ok(Mark::Point), Err)
}
