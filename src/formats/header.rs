//! Puts named columns in the order that an earlier file has them in.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use super::limits::listed;

/// A column's name, empty if there is no header, and its place among a row's cells.
pub(super) type Column<'a> = (&'a str, usize);

/// What a file calls the columns that were read from it. Other files are held to that.
#[derive(Debug, Clone)]
pub(crate) struct Header {
    pub(super) path: PathBuf,
    /// The label's column, if its name tells it from the others.
    pub(super) label: Option<String>,
    /// If the file is not UTF-8, and so its names have lost letters: its first bytes outside ASCII.
    pub(super) undecoded: Vec<u8>,
    by_var: BTreeMap<String, Vec<String>>,
}

impl Header {
    pub(super) fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), label: None, undecoded: Vec::new(), by_var: BTreeMap::new() }
    }

    /// Records the names of the columns of `var`, and orders them as an earlier file has them.
    pub(super) fn arrange(
        &mut self,
        var: &str,
        columns: &mut Vec<Column>,
        like: &[Self],
    ) -> Result<(), String> {
        if let Some((names, other)) = like.iter().find_map(|it| Some((it.by_var.get(var)?, it))) {
            let path = other.path.display();
            let keys: HashSet<String> = names.iter().map(|name| plain(name)).collect();
            let has_letters = |name: &String| name.contains(|c: char| c.is_ascii_alphabetic());
            if self.undecoded != other.undecoded
                && (keys.len() < names.len() || !names.iter().all(has_letters))
            {
                return Err(format!(
                    "its columns cannot be matched by name with those of {path}; save both files as UTF-8"
                ));
            }
            let differs = |why| format!("its columns differ from those of {path}: {why}");
            *columns = reordered(columns.clone(), names).map_err(differs)?;
        }
        self.by_var.insert(var.to_owned(), columns.iter().map(|column| column.0.to_owned()).collect());
        Ok(())
    }
}

/// Names are compared by their ASCII letters and digits, which no encoding changes, if they have such letters.
pub(super) fn plain(name: &str) -> String {
    let is_latin = name.contains(|c: char| c.is_ascii_alphabetic());
    let is_kept = |c: &char| c.is_alphanumeric() && (c.is_ascii() || !is_latin);
    name.chars().filter(is_kept).flat_map(char::to_lowercase).collect()
}

/// Whether a column is named after `var`: `x`, or `x0`, `x_1`, `x[2][3]` and so on.
pub(super) fn is_named_after(var: &str, column: &str) -> bool {
    plain(column).strip_prefix(&plain(var)).is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_digit()))
}

/// The columns in the order of `names`. Those with one name keep their order.
fn reordered<'a>(mut columns: Vec<Column<'a>>, names: &[String]) -> Result<Vec<Column<'a>>, String> {
    let mut wanted: Vec<Column> = names.iter().map(String::as_str).zip(0..).collect();
    columns.sort_by_cached_key(|&(name, _)| (plain(name), name));
    wanted.sort_by_cached_key(|&(name, _)| (plain(name), name));
    if columns.iter().map(|it| plain(it.0)).eq(wanted.iter().map(|it| plain(it.0))) {
        return Ok(BTreeMap::from_iter(wanted.iter().map(|it| it.1).zip(columns)).into_values().collect());
    }
    let only = |verb: &str, list: &[Column], others: &[Column]| {
        let others: HashSet<String> = others.iter().map(|it| plain(it.0)).collect();
        let own = Vec::from_iter(list.iter().map(|it| it.0).filter(|name| !others.contains(&plain(name))));
        (!own.is_empty()).then(|| format!("{verb} {}", listed(own)))
    };
    let faults = [only("lacks", &wanted, &columns), only("adds", &columns, &wanted)];
    let faults = faults.into_iter().flatten().reduce(|lacks, adds| format!("{lacks} and {adds}"));
    let faults = faults.as_deref().unwrap_or("repeats other names");
    Err(format!("it {faults}; give both files the same columns"))
}
