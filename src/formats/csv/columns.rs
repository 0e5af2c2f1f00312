//! Decides which columns go to which data variable.

use super::table::Table;
use crate::error::suggest;
use crate::formats::limits::excerpt;
use crate::ir::{DType, Var};

/// The columns of one variable.
pub(super) struct Share<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub columns: Vec<usize>,
    /// The shape that those columns have in one sample.
    pub row_shape: Vec<usize>,
}

const LABEL_NAMES: [&str; 5] = ["label", "labels", "y", "target", "targets"];

pub(super) fn assign<'a>(
    table: &Table,
    vars: &[&'a Var],
    label: Option<&str>,
) -> Result<Vec<Share<'a>>, String> {
    let header = table.header.as_deref().unwrap_or_default();
    // pandas and R write the row numbers first, under an empty name.
    let has_index = header.len() > 1 && matches!(header[0].as_str(), "" | "Unnamed: 0");
    let mut columns: Vec<usize> = (usize::from(has_index)..table.width()).collect();
    let mut vars = vars.to_vec();
    let mut shares = Vec::new();
    if let Some(label) = label {
        let column = find_column(table, label)?;
        columns.retain(|&other| other != column);
        // A program with one input has no use for labels.
        if vars.len() > 1 {
            let var = label_var(&vars, header.get(column).map_or(label, String::as_str))?;
            shares.push(share(vars.remove(var), vec![column], "")?);
        }
    }
    match vars[..] {
        [] => Err("the program has no data variable left for this file".to_owned()),
        [var] => {
            let hint = if label.is_none() {
                "; --label-column sets one aside"
            } else {
                " besides the label; remove any that are no features, such as ids"
            };
            share(var, columns, hint).map(|share| shares.push(share))
        }
        _ => by_name(header, &vars, &columns).map(|named| shares.extend(named)),
    }?;
    Ok(shares)
}

/// Column names are compared without case, spaces and punctuation.
fn plain(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn find_column(table: &Table, wanted: &str) -> Result<usize, String> {
    let header = table.header.as_deref().unwrap_or_default();
    let matching = |spell: fn(&str) -> String| -> Vec<usize> {
        (0..header.len()).filter(|&column| spell(&header[column]) == spell(wanted)).collect()
    };
    let position = wanted.trim().parse::<isize>().ok();
    let exact = matching(str::to_owned);
    match (if exact.is_empty() && position.is_none() { matching(plain) } else { exact }).as_slice() {
        [column] => return Ok(*column),
        [] => {}
        _ => {
            return Err(format!(
                "several columns are named `{wanted}`; give --label-column a position, from 0"
            ));
        }
    }
    let width = table.width();
    match position {
        Some(position) => {
            (if position < 0 { width.checked_add_signed(position) } else { Some(position as usize) })
                .filter(|&column| column < width)
                .ok_or_else(|| {
                    format!(
                        "there is no column {position}: its {width} columns count from 0, and -1 is the last"
                    )
                })
        }
        None if header.is_empty() => Err(format!(
            "it has no header that could name a column `{wanted}`; give --label-column a position, from 0 (-1 is the last)"
        )),
        None => {
            let (all, hint) =
                (excerpt(header.join(", ")), suggest(wanted, header.iter().map(String::as_str)));
            Err(format!("there is no column `{wanted}` (the columns are: {all}){hint}"))
        }
    }
}

/// The position in `vars` of the only one that the first telling test picks.
fn label_var(vars: &[&Var], column: &str) -> Result<usize, String> {
    let is_single = |var: &Var| row_shape(var, 1).is_some();
    let tests: [&dyn Fn(&Var) -> bool; 4] = [
        &|var| plain(&var.name) == plain(column),
        &|var| LABEL_NAMES.contains(&plain(&var.name).as_str()),
        &is_single,
        &|var| is_single(var) && var.dtype().is_some_and(|dtype| !dtype.is_float()),
    ];
    let only = |test: &&dyn Fn(&Var) -> bool| {
        let mut passing = (0..vars.len()).filter(|&index| test(vars[index]));
        passing.next().filter(|_| passing.next().is_none())
    };
    tests.iter().find_map(only).ok_or_else(|| {
        format!("it is unclear which of {} is the label; name the column after it", listed(vars))
    })
}

/// A column belongs to the variable that it is named after: `x`, or `x0`, `x_1`, `x[2]` and so on.
fn by_name<'a>(header: &[String], vars: &[&'a Var], columns: &[usize]) -> Result<Vec<Share<'a>>, String> {
    let names: Vec<String> = vars.iter().map(|var| plain(&var.name)).collect();
    let mut groups = vec![Vec::new(); vars.len()];
    for &column in columns {
        let title = header.get(column).map(|title| plain(title));
        let owns = |&var: &usize| {
            let suffix = title.as_ref().and_then(|title| title.strip_prefix(&names[var]));
            suffix.is_some_and(|suffix| suffix.bytes().all(|byte| byte.is_ascii_digit()))
        };
        let Some(var) = (0..vars.len()).filter(owns).max_by_key(|&var| names[var].len()) else {
            return Err(format!(
                "the program reads {}; say which column is the label with --label-column, name the columns \
                 after the variables, or give each its own file with --data NAME=FILE",
                listed(vars)
            ));
        };
        groups[var].push(column);
    }
    let filled = vars.iter().zip(groups).filter(|(_, columns)| !columns.is_empty());
    filled.map(|(var, columns)| share(var, columns, " named after it")).collect()
}

fn listed(vars: &[&Var]) -> String {
    vars.iter().map(|var| format!("`{}`", var.name)).collect::<Vec<_>>().join(", ")
}

fn share<'a>(var: &'a Var, columns: Vec<usize>, hint: &str) -> Result<Share<'a>, String> {
    let name = &var.name;
    let ty = var.ty.as_ref().ok_or_else(|| format!("`{name}` is no tensor, so a table cannot feed it"))?;
    let row_shape = row_shape(var, columns.len()).ok_or_else(|| {
        let (found, each) = (columns.len(), ty.shape.iter().skip(1).map(|size| size.unsigned_abs()));
        let needed = each.fold(1, u64::saturating_mul);
        format!("`{name}` is {ty} and takes {needed} values a row, but the file has {found} for it{hint}")
    })?;
    Ok(Share { name, dtype: ty.dtype, columns, row_shape })
}

/// The variable's shape after its first axis, if that holds `count` values. One axis may be left to the data.
fn row_shape(var: &Var, count: usize) -> Option<Vec<usize>> {
    let axes = var.ty.as_ref()?.shape.get(1..).unwrap_or_default();
    let known = axes.iter().filter_map(|&size| usize::try_from(size).ok()).try_fold(1, usize::checked_mul)?;
    let free = count.checked_div(known)?;
    let shape: Vec<usize> = axes.iter().map(|&size| size.try_into().unwrap_or(free)).collect();
    (count > 0 && shape.iter().copied().try_fold(1, usize::checked_mul) == Some(count)).then_some(shape)
}
