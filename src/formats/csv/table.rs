//! Finds the table in a text: its separator, its header, and its rows.

use std::io::{Cursor, SeekFrom};

use csv::{Position, ReaderBuilder, StringRecord};

use super::number::{is_missing, is_number};
use crate::formats::limits::{self, excerpt};

/// Of two that fit equally well, the later wins. A space stands for any run of spaces.
const SEPARATORS: [u8; 5] = *b" |\t;,";
const NO_NUMBERS: &str = "it has no rows of numbers; a CSV file needs one for each sample";

pub(super) struct Table<'a> {
    text: &'a str,
    pub separator: u8,
    pub header: Option<Row<'a>>,
    /// The offset of the first row of data.
    start: usize,
    /// Where each column is among a row's cells; a spreadsheet may leave empty columns around them.
    pub cells: Vec<usize>,
}

impl<'a> Table<'a> {
    pub fn find(text: &'a str, notes: &mut Vec<String>) -> Result<Self, String> {
        // Every candidate separator makes a column, so this bounds what a row can allocate.
        let separators = |line: &str| line.bytes().filter(|byte| SEPARATORS.contains(byte)).count();
        let long_lines = text.split(['\n', '\r']).filter(|line| line.len() as u64 > limits::COLUMNS.most);
        long_lines.map(separators).try_for_each(|count| limits::COLUMNS.check(count))?;
        let sample = |separator| {
            let rows = rows(text, separator).filter(|row| !row.is_aside).enumerate().take(100);
            rows.take_while(|(index, row)| *index < 3 || row.offset < 1 << 20).map(|(_, row)| row)
        };
        let fit = |row: Row| (row.count(is_number), row.words() == 0 && row.count(is_number) > 1);
        let add = |(clean, all), (numbers, is_clean)| (clean + usize::from(is_clean), all + numbers);
        let best = SEPARATORS.into_iter().max_by_key(|&it| sample(it).map(fit).fold((0, 0), add));
        let separator = best.unwrap_or(b',');

        let sample: Vec<Row> = sample(separator).collect();
        // The first of the cleanest rows shows what data looks like. One above it may have a slip.
        let flaws = |row: &&Row| (row.values() <= row.words(), row.words());
        let model = sample.iter().filter(|row| row.values() > 0).min_by_key(flaws).ok_or(NO_NUMBERS)?;
        let above = rows(text, separator).take_while(|row| row.offset < model.offset);
        // A comment may be the header, as NumPy writes it, but any other line of names comes first.
        let names = above.filter(|row| row.values() == 0 && row.spans(model));
        let mut header = names.max_by_key(|row| !row.is_aside);
        let is_below = |row: &&Row| header.as_ref().is_none_or(|header| row.offset > header.offset);
        let is_data = |row: &&Row| row.values() > 0 && (row.spans(model) || row.offset == model.offset);
        let mut data = sample.iter().skip_while(|row| !(is_below(row) && is_data(row))).collect::<Vec<_>>();
        if let (None, [first, next, ..]) = (&header, &data[..]) {
            let is_name = |cell: &str| cell.starts_with(char::is_alphabetic) && !is_value(cell);
            // pandas numbers the columns that have no names.
            let numbers = first.filled().filter(|cell| is_number(cell));
            let is_numbered = first.values() > 1 && numbers.zip(0..).all(|(cell, n)| cell == n.to_string());
            let stands_out = first.values() < first.width()
                || (first.width() > 2 && next.count(|cell| cell.contains('.')) > 0);
            if (first.offset < model.offset && first.count(is_name) > 0) || (is_numbered && stands_out) {
                notes.push(format!("{first} is read as the header; if it is data, add a header above it"));
                header = Some(data.remove(0).clone());
            } else if is_numbered {
                notes.push(format!("{first} is read as data; if it is a header, give the columns names"));
            }
        }
        let long = header.iter().filter(|row| row.breaks() > 0);
        notes.extend(long.map(|row| format!("{row} are read as the header, since a quote opens there")));
        let is_used = |&cell: &usize| header.iter().chain(data.clone()).any(|row| !row.cell(cell).is_empty());
        let cells = (0..header.as_ref().unwrap_or(model).width()).filter(is_used).collect();
        Ok(Self { text, separator, start: data.first().ok_or(NO_NUMBERS)?.offset, header, cells })
    }

    /// Every row but the header: `Ok` for data, and `Err` for one that is passed over.
    pub fn rows(&self) -> impl Iterator<Item = Result<Row<'a>, Row<'a>>> {
        let header = self.header.as_ref().map(|header| header.offset);
        let rows = rows(self.text, self.separator).filter(move |row| Some(row.offset) != header);
        rows.map(|row| if row.is_aside || row.offset < self.start { Err(row) } else { Ok(row) })
    }

    /// Fails if the row has a value outside the table's columns, or too few cells.
    pub fn check_width(&self, row: &Row) -> Result<(), String> {
        let (found, width) = (row.filled().count(), self.cells.len());
        let inside = self.cells.iter().filter(|&&cell| !row.cell(cell).is_empty()).count();
        let fits = found == inside && self.cells.last().is_some_and(|&last| last < row.record.len());
        if fits {
            Ok(())
        } else {
            Err(format!("{row} has {found} values, but the table has {width} columns"))
        }
    }

    pub fn place(&self, row: &Row, cell: usize) -> String {
        let name = self.header.as_ref().map(|header| format!(" (`{}`)", excerpt(header.cell(cell))));
        format!("line {}, column {}{}", row.line(), cell + 1, name.unwrap_or_default())
    }
}

/// A row for each line that is not blank, or for several where quotes hold a line break.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = Row<'_>> {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(separator);
    let (mut reader, mut record) = (builder.from_reader(Cursor::new(text)), StringRecord::new());
    let rows = std::iter::from_fn(move || {
        let rest = text[reader.position().byte() as usize..].trim_start_matches(['\n', '\r']);
        // A flexible reader of text in memory cannot fail.
        reader.read_record(&mut record).ok().filter(|&has_read| has_read)?;
        let first = record.iter().map(clean).find(|cell| !cell.is_empty()).unwrap_or("#");
        let is_kept = |cell: &&str| !matches!(*cell, "" | "#");
        let record = if separator == b' ' { record.iter().filter(is_kept).collect() } else { record.clone() };
        let mut row = Row { text, offset: text.len() - rest.len(), record, is_aside: false };
        // A spreadsheet's errors start with `#` too, and are data that needs mending.
        if first.starts_with('#') && !(is_missing(first) && (row.width() > 1 || first.contains(['/', '!']))) {
            row.is_aside = true;
            // A quote that a comment opens must not swallow the rows below.
            let end = (row.offset + row.source().len()) as u64;
            reader.seek_raw(SeekFrom::Start(end), Position::new().set_byte(end).clone()).ok()?;
        }
        Some(row)
    });
    rows.filter(|row| !row.is_aside || !clean(row.source()).is_empty() || row.source().contains('"'))
}

#[derive(Clone)]
pub(super) struct Row<'a> {
    text: &'a str,
    offset: usize,
    record: StringRecord,
    /// A comment, or nothing but separators.
    is_aside: bool,
}

impl Row<'_> {
    pub fn cell(&self, index: usize) -> &str {
        self.record.get(index).map_or("", clean)
    }

    fn filled(&self) -> impl Iterator<Item = &str> {
        self.record.iter().map(clean).filter(|cell| !cell.is_empty())
    }

    fn count(&self, test: impl Fn(&str) -> bool) -> usize {
        self.filled().filter(|cell| test(cell)).count()
    }

    fn values(&self) -> usize {
        self.count(is_value)
    }

    fn words(&self) -> usize {
        self.count(|cell| !is_value(cell))
    }

    fn width(&self) -> usize {
        (0..self.record.len()).rfind(|&index| !self.cell(index).is_empty()).map_or(0, |last| last + 1)
    }

    /// A title fills a cell or two; a header fills nearly every column.
    fn spans(&self, model: &Self) -> bool {
        let is_full = 2 * self.filled().count() > model.filled().count() || self.cell(0).is_empty();
        is_full && if self.is_aside { self.width() == model.width() } else { self.width() >= model.width() }
    }

    fn line(&self) -> usize {
        let count = |wanted: u8| self.text.bytes().take(self.offset).filter(|&byte| byte == wanted).count();
        1 + count(b'\n').max(count(b'\r'))
    }

    /// The line breaks within its quotes.
    fn breaks(&self) -> usize {
        let count = |wanted| self.record.as_slice().matches(wanted).count();
        if self.is_aside { 0 } else { count('\n').max(count('\r')) }
    }

    /// Its first line, as the file has it.
    fn source(&self) -> &str {
        self.text[self.offset..].split(['\n', '\r']).next().unwrap_or_default()
    }
}

impl std::fmt::Display for Row<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (line, source) = (self.line(), excerpt(self.source().trim()));
        match self.breaks() {
            0 => write!(f, "line {line} (`{source}`)"),
            breaks => write!(f, "lines {line} to {} (`{source}`)", line + breaks),
        }
    }
}

fn is_value(cell: &str) -> bool {
    is_number(cell) || is_missing(cell)
}

/// Without blanks, quotes that follow a blank, and the marks that keep a spreadsheet from reformatting it.
fn clean(cell: &str) -> &str {
    let is_blank = |c: char| c.is_whitespace() || matches!(c, '\u{FEFF}' | '\u{200B}' | '\u{1A}');
    let cell = cell.trim_matches(is_blank);
    let quoted = |open: &str, close: char| cell.strip_prefix(open)?.strip_suffix(close);
    quoted("\"", '"').or_else(|| quoted("=\"", '"')).or_else(|| quoted("'", '\'')).map_or(cell, str::trim)
}
