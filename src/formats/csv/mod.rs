//! Tables of numbers, as spreadsheets, scripts and people write them.

mod columns;
mod number;
mod table;

use std::borrow::Cow;

use super::input::decode_text;
use super::{Tensors, limits};
use crate::ir::{DType, Tensor, Var, non_float};
use columns::Share;
use number::Mark;
use table::{Row, Table};

/// One tensor for each of `vars` that gets columns, with a row for each row of the table.
pub(super) fn parse(bytes: &[u8], vars: &[&Var], label_column: Option<&str>) -> Result<Tensors, String> {
    let text = decode(bytes)?;
    let table = Table::find(&text)?;
    let shares = columns::assign(&table, vars, label_column)?;
    let mark = decimal_mark(&table)?;
    let mut values = vec![Vec::new(); shares.len()];
    let mut rows = 0;
    let mut reader = table.rows();
    while let Some(row) = reader.next_row()? {
        table.check_width(&row)?;
        for (share, values) in shares.iter().zip(&mut values) {
            let bytes = share.columns.len() * stored_as(share.dtype).size();
            limits::COPIED_BYTES.check(values.len() + bytes)?;
            limits::reserve(values, bytes)?;
            for &column in &share.columns {
                append(values, table.cell(&row, column), mark, share)
                    .map_err(|why| format!("{}: {why}", table.place(&row, column)))?;
            }
        }
        rows += 1;
    }
    let tensor = |(share, values): (Share, Vec<u8>)| {
        let shape = [&[rows], &share.row_shape[..]].concat();
        let tensor = Tensor::from_bytes(stored_as(share.dtype), &shape, values);
        Ok((share.name.to_owned(), tensor.map_err(|error| error.to_string())?))
    };
    shares.into_iter().zip(values).map(tensor).collect()
}

fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    // Numbers are ASCII in every 8-bit code page, and Latin-1 is the likeliest for the header.
    let latin1 = |_| Cow::Owned(bytes.iter().copied().map(char::from).collect());
    let is_text = |text: &Cow<str>| !text.chars().take(4096).any(|c| c == '\0');
    Some(decode_text(bytes).unwrap_or_else(latin1))
        .filter(is_text)
        .ok_or_else(|| "this is no data file: use safetensors, .npy, .npz, or CSV in UTF-8".to_owned())
}

/// Wide enough that checking the values against the variable's own dtype can wait for the batch.
fn stored_as(dtype: DType) -> DType {
    match dtype {
        DType::Fp64 => DType::Fp64,
        DType::Fp16 | DType::Bf16 | DType::Fp32 => DType::Fp32,
        non_float!() => DType::Int64,
    }
}

fn append(values: &mut Vec<u8>, cell: &str, mark: Mark, share: &Share) -> Result<(), String> {
    let value = mark.parse(cell).ok_or_else(|| number::why_not(cell, mark))?;
    let (name, dtype) = (share.name, share.dtype);
    match stored_as(dtype) {
        DType::Fp64 => values.extend(value.to_le_bytes()),
        DType::Fp32 if value.is_finite() && (value as f32).is_infinite() => {
            return Err(format!("{value:e} is too large for `{name}`, which is {dtype}"));
        }
        DType::Fp32 => values.extend((value as f32).to_le_bytes()),
        _ => {
            // A float holds only 53 bits of a long integer.
            let whole = cell.parse().ok().or(crate::ir::Attr::Double(value).as_int());
            let whole: i64 =
                whole.ok_or_else(|| format!("{value} is no integer, and `{name}` is {dtype}"))?;
            values.extend(whole.to_le_bytes());
        }
    }
    Ok(())
}

/// The first number that can be read in only one way decides for the whole file.
fn decimal_mark(table: &Table) -> Result<Mark, String> {
    let mut doubt = None;
    let mut reader = table.rows();
    while let Some(row) = reader.next_row()? {
        for column in 0..table.width() {
            let cell = table.cell(&row, column);
            if !cell.contains(['.', ',']) {
                continue;
            }
            match (Mark::Point.parse(cell), Mark::Comma.parse(cell)) {
                (Some(_), None) => return Ok(Mark::Point),
                (None, Some(_)) => return Ok(Mark::Comma),
                // Only where semicolons separate is a point likely to group thousands.
                (Some(point), Some(comma))
                    if doubt.is_none() && (cell.contains(',') || table.separator == b';') =>
                {
                    doubt = Some(ambiguous(table, &row, column, [point, comma]));
                }
                _ => {}
            }
        }
    }
    doubt.map_or(Ok(Mark::Point), Err)
}

fn ambiguous(table: &Table, row: &Row, column: usize, [point, comma]: [f64; 2]) -> String {
    format!(
        "{}: `{}` is ambiguous: {point} with a decimal point, {comma} with a decimal comma, and no other number \
         tells which; save the file with commas between columns, decimal points and no thousands separators",
        table.place(row, column),
        table.cell(row, column)
    )
}
