//! Decides which columns go to which data variable.

use std::collections::BTreeMap;

use super::table::Table;
use crate::error::suggest;
use crate::formats::header::{Column, Header, is_named_after, plain};
use crate::formats::limits::listed;
use crate::ir::{DType, Var};
use crate::setting::{setting, setting_at};

/// The columns of one variable.
pub(super) struct Share<'a> {
    pub name: &'a str,
    /// Wide enough that checking the values against the variable's own dtype can wait for the batch.
    pub stored: DType,
    pub cells: Vec<usize>,
    /// The shape that those cells have in one sample.
    pub row_shape: Vec<usize>,
}

/// Records the names in `own`. Those in `like` decide the label's column and the order of the others.
pub(super) fn assign<'a>(
    table: &Table,
    vars: &[&'a Var],
    label: Option<&str>,
    (own, like): (&mut Header, &[Header]),
) -> Result<Vec<Share<'a>>, String> {
    let name = |cell| table.header.as_ref().map_or("", |header| header.cell(cell));
    let mut columns: Vec<Column> = table.cells.iter().map(|&cell| (name(cell), cell)).collect();
    let has_header = table.header.is_some();
    // pandas and R write the row numbers first, under an empty name.
    let index = columns.first().copied().filter(|it| has_header && matches!(it.0, "" | "Unnamed: 0"));
    let (mut vars, mut groups) = (vars.to_vec(), BTreeMap::new());
    if let Some(label) = label {
        let earlier = like.iter().find_map(|it| Some((it.label.as_ref()?, it.path.display())));
        let column = columns.remove(match earlier.filter(|_| has_header) {
            Some((label, path)) => find(&columns, label).map_err(|why| format!("unlike in {path}, {why}"))?,
            None => find(&columns, label)?,
        });
        own.label = (has_header && columns.iter().all(|it| it.0 != column.0)).then(|| column.0.to_owned());
        // A program with one input has no use for labels.
        if vars.len() > 1 {
            let var = vars.remove(label_var(&vars, if has_header { column.0 } else { label })?);
            groups.insert(&var.name, (var, vec![column]));
        }
    }
    for column in columns.into_iter().filter(|&column| Some(column) != index) {
        let owners = vars.iter().filter(|var| vars.len() == 1 || is_named_after(&var.name, column.0));
        let Some(&var) = owners.max_by_key(|var| var.name.len()) else {
            let (all, number) = (listed(vars.iter().map(|var| &var.name)), column.1 + 1);
            return Err(format!(
                "column {number} is named after none of the variables left ({all}); pick the label with \
                 {}, rename the columns, or give each variable a file with {}",
                setting("label_column"),
                setting_at("data", "NAME=FILE")
            ));
        };
        groups.entry(&var.name).or_insert((var, Vec::new())).1.push(column);
    }
    for (var, columns) in groups.values_mut().filter(|_| has_header) {
        own.arrange(&var.name, columns, like)?;
    }
    groups.values().map(|(var, columns)| share(var, columns)).collect()
}

/// The position of the column that `wanted` names or numbers.
fn find(columns: &[Column], wanted: &str) -> Result<usize, String> {
    let (width, names) = (columns.len(), Vec::from_iter(columns.iter().map(|column| column.0)));
    let position = wanted.trim().parse::<isize>().ok();
    let spell = if position.is_some() || names.contains(&wanted) { str::to_owned } else { plain };
    let fix = format!("give {} a position, from 0 (-1 is the last)", setting("label_column"));
    match (&Vec::from_iter((0..width).filter(|&at| spell(names[at]) == spell(wanted)))[..], position) {
        (&[column], _) => Ok(column),
        ([], Some(position)) => (if position < 0 { width } else { 0 }.checked_add_signed(position))
            .filter(|&column| column < width)
            .ok_or_else(|| format!("there is no column {position} among its {width}; {fix}")),
        _ if names.concat().is_empty() => Err(format!("it has no header to name a column `{wanted}`; {fix}")),
        ([], _) => {
            Err(format!("there is no column `{wanted}`, only {}{}", listed(&names), suggest(wanted, names)))
        }
        _ => Err(format!("several columns are named `{wanted}`; {fix}")),
    }
}

/// The position in `vars` of the only one that the first telling test picks.
fn label_var(vars: &[&Var], column: &str) -> Result<usize, String> {
    let is_single = |var: &Var| row_shape(var, 1).is_some();
    let tests: [&dyn Fn(&Var) -> bool; 4] = [
        &|var| plain(&var.name) == plain(column),
        &|var| matches!(plain(&var.name).as_str(), "label" | "labels" | "y" | "target" | "targets"),
        &is_single,
        &|var| is_single(var) && var.dtype().is_some_and(|dtype| !dtype.is_float()),
    ];
    let only = |test: &&dyn Fn(&Var) -> bool| {
        let mut passing = (0..vars.len()).filter(|&index| test(vars[index]));
        passing.next().filter(|_| passing.next().is_none())
    };
    let all = listed(vars.iter().map(|var| &var.name));
    tests.iter().find_map(only).ok_or(format!("any of {all} could be the label; name the column after one"))
}

fn share<'a>(var: &'a Var, columns: &[Column]) -> Result<Share<'a>, String> {
    let (name, found) = (&var.name, columns.len());
    let ty = var.ty.as_ref().ok_or_else(|| format!("`{name}` is no tensor, so a table cannot feed it"))?;
    let row_shape = row_shape(var, found).ok_or_else(|| {
        let needed = ty.shape.iter().skip(1).map(|size| size.unsigned_abs()).fold(1, u64::saturating_mul);
        format!(
            "`{name}` is {ty} and takes {needed} values a row, but the file has {found} for it; \
             {} sets the label aside, and other columns that are no features, such as ids, must go",
            setting("label_column")
        )
    })?;
    let float = if ty.dtype == DType::Fp64 { DType::Fp64 } else { DType::Fp32 };
    let stored = if ty.dtype.is_float() { float } else { DType::Int64 };
    Ok(Share { name, stored, cells: columns.iter().map(|column| column.1).collect(), row_shape })
}

/// The variable's shape after its first axis, if that holds `count` values. One axis may be left to the data.
fn row_shape(var: &Var, count: usize) -> Option<Vec<usize>> {
    let axes = var.ty.as_ref()?.shape.get(1..).unwrap_or_default();
    let known = axes.iter().filter_map(|&size| usize::try_from(size).ok()).try_fold(1, usize::checked_mul)?;
    let free = count.checked_div(known)?;
    let shape: Vec<usize> = axes.iter().map(|&size| size.try_into().unwrap_or(free)).collect();
    (shape.iter().copied().try_fold(1, usize::checked_mul) == Some(count)).then_some(shape)
}
