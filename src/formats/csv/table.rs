//! Finds the table in a text: its separator, its header, and where its rows start.

use csv::{ReaderBuilder, StringRecord};

use super::number::{is_missing, is_number};
use crate::formats::limits::{self, excerpt};

/// Of two that fit equally well, the earlier wins. A space stands for any run of spaces.
const SEPARATORS: [u8; 5] = *b",;\t| ";
/// The layout is judged from this many rows, or from as many as start within this many bytes.
const SAMPLE_ROWS: usize = 100;
const SAMPLE_BYTES: usize = 1 << 20;

pub(super) struct Table<'a> {
    text: &'a str,
    pub separator: u8,
    /// The offset of the first row of numbers.
    start: usize,
    /// Where each column is among a row's cells; a spreadsheet may leave empty columns around them.
    cells: Vec<usize>,
    /// A name for each column.
    pub header: Option<Vec<String>>,
}

impl<'a> Table<'a> {
    pub fn find(text: &'a str) -> Result<Self, String> {
        // Every candidate separator makes a column, so this bounds what a row can allocate.
        let separators = |line: &str| line.bytes().filter(|byte| SEPARATORS.contains(byte)).count();
        let long_lines = text.split(['\n', '\r']).filter(|line| line.len() as u64 > limits::COLUMNS.most);
        long_lines.map(separators).try_for_each(|count| limits::COLUMNS.check(count))?;
        let (separator, sample) = choose_separator(text)?;
        let usual_width = sample.last().map_or(0, Sample::width);
        let first =
            sample.iter().position(|row| row.is_data(usual_width)).ok_or_else(|| no_numbers(&sample))?;
        let (above, rows) = sample.split_at(first);
        check_not_numbered_header(above, rows)?;
        let header = above.last().filter(|row| row.is_header_of(&rows[0]));
        let width = rows[0].width().max(header.map_or(0, Sample::width));
        let is_used = |&cell: &usize| header.into_iter().chain(rows).any(|row| !row.cell(cell).is_empty());
        let cells: Vec<usize> = (0..width).filter(is_used).collect();
        let names = |row: &Sample| cells.iter().map(|&cell| row.cell(cell).to_owned()).collect();
        Ok(Self { text, separator, start: rows[0].offset, header: header.map(names), cells })
    }

    pub fn width(&self) -> usize {
        self.cells.len()
    }

    pub fn rows(&self) -> Rows<'a> {
        Rows::new(self.text, self.start, self.separator)
    }

    pub fn cell<'r>(&self, row: &Row<'r>, column: usize) -> &'r str {
        row.cell(self.cells[column])
    }

    /// Fails if the row has a value outside the table's columns, or too few cells.
    pub fn check_width(&self, row: &Row) -> Result<(), String> {
        let (found, width) = (row.filled(), self.width());
        let inside = self.cells.iter().filter(|&&cell| !row.cell(cell).is_empty()).count();
        if found == inside && self.cells.last().is_some_and(|&last| last < row.record.len()) {
            return Ok(());
        }
        let (line, model) = (self.line(row), if self.header.is_some() { "header" } else { "first row" });
        Err(format!("line {line} has {found} values, which do not match the {width} columns of the {model}"))
    }

    pub fn place(&self, row: &Row, column: usize) -> String {
        let name = self.header.as_ref().map(|names| format!(" (`{}`)", excerpt(&names[column])));
        format!("line {}, column {}{}", self.line(row), self.cells[column] + 1, name.unwrap_or_default())
    }

    fn line(&self, row: &Row) -> usize {
        // A row's offset may lie before the line breaks that precede it.
        let bytes = self.text.as_bytes();
        let breaks = bytes[row.offset..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let count = |wanted: u8| bytes[..row.offset + breaks].iter().filter(|&&byte| byte == wanted).count();
        1 + count(b'\n').max(count(b'\r'))
    }
}

fn choose_separator(text: &str) -> Result<(u8, Vec<Sample>), String> {
    let mut best = (None, SEPARATORS[0], Vec::new());
    for separator in SEPARATORS {
        let mut sample = Vec::new();
        let mut rows = Rows::new(text, 0, separator);
        while let Some(row) = rows.next_row()? {
            if sample.len() == SAMPLE_ROWS || (sample.len() > 2 && row.offset > SAMPLE_BYTES) {
                break;
            }
            sample.push(Sample::of(&row));
        }
        let clean_rows = sample.iter().filter(|row| row.filled > 1 && row.numbers == row.filled).count();
        let fit = Some((clean_rows, sample.iter().map(|row| row.numbers).sum::<usize>()));
        if fit > best.0 {
            best = (fit, separator, sample);
        }
    }
    Ok((best.1, best.2))
}

fn no_numbers(sample: &[Sample]) -> String {
    let shown = |row: &Sample| format!(" (one row is `{}`)", excerpt(row.cells.join(", ")));
    let example = sample.last().map(shown).unwrap_or_default();
    format!("it has no rows of numbers{example}; a CSV file needs one row of numbers for each sample")
}

/// pandas numbers the columns of a table that has no names, and such a header looks like a row of data.
fn check_not_numbered_header(above: &[Sample], rows: &[Sample]) -> Result<(), String> {
    let [first, second, ..] = rows else { return Ok(()) };
    let is_numbered = first.filled > 2 && first.cell(0) == "0" && first.counts_up();
    if above.is_empty() && is_numbered && second.cells.iter().any(|cell| cell.contains('.')) {
        return Err(
            "its first row, 0, 1, 2 and so on, could be a header or data; remove it if it is a header, \
                    else add a header above it"
                .to_owned(),
        );
    }
    Ok(())
}

/// One of the first rows.
struct Sample {
    offset: usize,
    cells: Vec<String>,
    filled: usize,
    numbers: usize,
}

impl Sample {
    fn of(row: &Row) -> Self {
        let cells: Vec<String> = row.record.iter().map(|cell| clean(cell).to_owned()).collect();
        let numbers = cells.iter().filter(|cell| is_number(cell)).count();
        Self { offset: row.offset, filled: row.filled(), numbers, cells }
    }

    fn cell(&self, index: usize) -> &str {
        self.cells.get(index).map_or("", String::as_str)
    }

    fn width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    /// A row with a slip in it counts, so that it is reported and not skipped as a title or header.
    fn is_data(&self, usual_width: usize) -> bool {
        let missing = self.cells.iter().filter(|cell| !cell.is_empty() && is_missing(cell)).count();
        let has_words = self.numbers + missing < self.filled;
        let follows_index_column = self.cell(0).is_empty() && self.cell(1) == "0" && self.filled > 1;
        if self.counts_up() && missing == 0 && (has_words || follows_index_column) {
            return false;
        }
        !has_words || (self.width() == usual_width && 2 * (self.numbers + missing) >= self.filled)
    }

    /// Whether its numbers are 0, 1, 2... or 1, 2, 3..., as in a header.
    fn counts_up(&self) -> bool {
        let numbers = || self.cells.iter().filter(|cell| is_number(cell));
        (0..=1).any(|first: usize| numbers().zip(first..).all(|(cell, number)| *cell == number.to_string()))
    }

    /// A title fills a cell or two; a header names nearly every column.
    fn is_header_of(&self, row: &Self) -> bool {
        self.width() >= row.width() && (2 * self.filled > row.filled || self.cell(0).is_empty())
    }
}

/// The rows that hold anything, comments apart.
pub(super) struct Rows<'a> {
    reader: csv::Reader<&'a [u8]>,
    record: StringRecord,
    start: usize,
    separator: u8,
}

pub(super) struct Row<'r> {
    record: &'r StringRecord,
    offset: usize,
}

impl<'a> Rows<'a> {
    fn new(text: &'a str, start: usize, separator: u8) -> Self {
        let mut builder = ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(separator);
        Self {
            reader: builder.from_reader(&text.as_bytes()[start..]),
            record: StringRecord::new(),
            start,
            separator,
        }
    }

    pub fn next_row(&mut self) -> Result<Option<Row<'_>>, String> {
        loop {
            let offset = self.start + self.reader.position().byte() as usize;
            if !self.reader.read_record(&mut self.record).map_err(|error| error.to_string())? {
                return Ok(None);
            }
            if self.separator == b' ' {
                self.record = self.record.iter().filter(|cell| !cell.is_empty()).collect();
            }
            let first = self.record.iter().map(clean).find(|cell| !cell.is_empty());
            // NumPy writes its header as a comment, so a comment on the first line is kept.
            let is_comment = |cell: &str| cell.starts_with('#') && !is_missing(cell) && offset > 0;
            if first.is_some_and(|cell| !is_comment(cell)) {
                return Ok(Some(Row { record: &self.record, offset }));
            }
        }
    }
}

impl<'r> Row<'r> {
    fn cell(&self, index: usize) -> &'r str {
        self.record.get(index).map_or("", clean)
    }

    fn filled(&self) -> usize {
        self.record.iter().filter(|cell| !clean(cell).is_empty()).count()
    }
}

/// Without blanks, quotes that follow a blank, and the marks that keep a spreadsheet from reformatting it.
fn clean(cell: &str) -> &str {
    let is_blank = |c: char| c.is_whitespace() || matches!(c, '\u{FEFF}' | '\u{200B}' | '\u{1A}');
    let cell = cell.trim_matches(is_blank);
    let quoted = |open: &str, close: char| cell.strip_prefix(open)?.strip_suffix(close);
    quoted("\"", '"').or_else(|| quoted("=\"", '"')).or_else(|| quoted("'", '\'')).map_or(cell, str::trim)
}
