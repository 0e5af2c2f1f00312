//! Says where in the text a problem is, and words serde's errors for people.

use std::fmt::{self, Write};

use serde::Deserializer;
use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::error::suggest;
use crate::formats::limits::{self, excerpt};

/// One step of a JSON path.
pub(super) enum Step {
    Key(String),
    Index(usize),
}

/// Something wrong in well-formed JSON. Its path grows as it is passed up.
pub(super) struct Problem {
    /// Innermost first.
    path: Vec<Step>,
    message: String,
}

impl From<String> for Problem {
    fn from(message: String) -> Self {
        Self { path: Vec::new(), message }
    }
}

impl Problem {
    pub fn at(key: &str, message: impl Into<String>) -> Self {
        Self::from(message.into()).under(key)
    }

    pub fn under(mut self, key: &str) -> Self {
        self.path.push(Step::Key(key.to_owned()));
        self
    }

    pub fn in_item(mut self, list: &str, index: usize) -> Self {
        self.path.push(Step::Index(index));
        self.under(list)
    }

    pub fn describe(mut self, text: &str) -> String {
        self.path.reverse();
        let mut path = String::new();
        for step in &self.path {
            match step {
                Step::Key(key) => write!(path, ".{key}").ok(),
                Step::Index(index) => write!(path, "[{index}]").ok(),
            };
        }
        // serde_json tells positions only in errors, so walk down the path and fail there.
        let found = Finder(&self.path).deserialize(&mut serde_json::Deserializer::from_str(text)).err();
        let (line, column) = found.map_or((0, 0), |error| (error.line(), error.column()));
        format!("{}{}", place(line, column, path.trim_start_matches('.')), self.message)
    }
}

/// A syntax error, or a value of the wrong form at `path`.
pub(super) fn describe_error(error: &serde_json::Error, path: &str, text: &str) -> String {
    let full = error.to_string();
    let message = full.rsplit_once(" at line ").map_or(&full[..], |(message, _)| message);
    let message = if error.is_eof() {
        "the JSON ends too early; the file is truncated, or a closing bracket or quote is missing".to_owned()
    } else if error.is_syntax() {
        syntax_message(message, error, text)
    } else {
        form_message(message, path)
    };
    format!("{}{message}", place(error.line(), error.column(), path.trim_end_matches(['.', '?'])))
}

fn place(line: usize, column: usize, path: &str) -> String {
    match (line, excerpt(path).as_str()) {
        (0, "") => String::new(),
        (0, path) => format!("at {path}: "),
        (_, "") => format!("line {line}, column {}: ", column.max(1)),
        (_, path) => format!("line {line}, column {}, at {path}: ", column.max(1)),
    }
}

fn syntax_message(message: &str, error: &serde_json::Error, text: &str) -> String {
    if message.starts_with("recursion limit") {
        return limits::NESTING.exceeded();
    }
    let line = text.split('\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
    let rest = &line[line.floor_char_boundary(error.column().saturating_sub(1))..];
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| rest.starts_with(prefix));
    let hint = if starts(&["//", "/*", "#"]) {
        "; JSON has no comments"
    } else if starts(&["'", "\u{201C}", "\u{201D}", "\u{2018}"]) {
        "; strings take straight double quotes"
    } else if starts(&["```"]) {
        "; remove the Markdown fence around it"
    } else if starts(&["NaN", "Infinity"]) {
        "; write a non-finite number as the string \"inf\", \"-inf\" or \"nan\""
    } else if starts(&["True", "False", "TRUE", "FALSE"]) {
        "; write true and false in lower case"
    } else if starts(&["\u{A0}"]) {
        "; this is a no-break space, so replace it by a plain one"
    } else {
        ""
    };
    format!("invalid JSON: {message}{hint}")
}

fn form_message(message: &str, path: &str) -> String {
    if let Some((key, known)) =
        message.strip_prefix("unknown field `").and_then(|rest| rest.rsplit_once("`, expected "))
    {
        let known: Vec<&str> = known.split('`').skip(1).step_by(2).collect();
        let hint = suggest(key, known.iter().copied());
        return format!("unknown key `{}` (the keys are: {}){hint}", excerpt(key), known.join(", "));
    }
    if let Some(key) = message.strip_prefix("duplicate field ") {
        return format!("the key {} is given twice; keep one", excerpt(key));
    }
    if let Some(key) = message.strip_prefix("missing field ") {
        return format!("the key {key} is missing");
    }
    let hint = if path.contains(".shape[") { "; write -1 for an axis that the data decides" } else { "" };
    let message =
        message.replace("a sequence", "a list in [ ]").replace("expected i64", "expected an integer");
    format!(
        "{}{hint}",
        excerpt(message.replace("type: sequence", "type: list").replace("type: map", "type: object"))
    )
}

/// Follows a path and fails at its end.
struct Finder<'a>(&'a [Step]);

impl<'de> DeserializeSeed<'de> for Finder<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.0.is_empty() { Err(D::Error::custom("found")) } else { deserializer.deserialize_any(self) }
    }
}

impl<'de> Visitor<'de> for Finder<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        if let [Step::Index(index), rest @ ..] = self.0 {
            for _ in 0..*index {
                items.next_element::<IgnoredAny>()?;
            }
            items.next_element_seed(Finder(rest))?;
        }
        Err(A::Error::custom("not found"))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            match self.0 {
                [Step::Key(wanted), rest @ ..] if *wanted == key => entries.next_value_seed(Finder(rest))?,
                _ => drop(entries.next_value::<IgnoredAny>()?),
            }
        }
        Err(A::Error::custom("not found"))
    }
}
