//! Results go to stdout; notes, warnings and progress go to stderr. No failed write panics.

use std::fmt::Display;
use std::io::{self, BufWriter, Stdout, Write};

use halfpass::{Error, ErrorKind, Event, Result, World, escape_controls};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

pub(super) struct Console {
    stdout: BufWriter<Stdout>,
    /// The first failure to write to stdout, after which nothing more is written.
    failure: Option<io::Error>,
    bar: Option<ProgressBar>,
    /// Of several ranks, only the first prints anything but errors.
    pub world: World,
}

fn not_json(error: serde_json::Error) -> Error {
    Error::new(ErrorKind::File, "cannot write the report as JSON").with_source(error)
}

impl Console {
    pub fn new() -> Self {
        Self {
            stdout: BufWriter::with_capacity(1 << 16, io::stdout()),
            failure: None,
            bar: None,
            world: World::default(),
        }
    }

    /// Writes text to stdout, at once.
    pub fn print(&mut self, text: impl Display) {
        if self.failure.is_none() && self.world.rank() == 0 {
            let stdout = &mut self.stdout;
            let mut write = || write!(stdout, "{text}").and_then(|()| stdout.flush());
            self.failure = match &self.bar {
                Some(bar) => bar.suspend(write),
                None => write(),
            }
            .err();
        }
    }

    pub fn line(&mut self, text: impl Display) {
        self.print(format_args!("{}\n", escape_controls(&text.to_string())));
    }

    /// Prints a value as a line of JSON.
    pub fn json(&mut self, value: &impl Serialize) -> Result<()> {
        serde_json::to_string(value).map(|line| self.line(line)).map_err(not_json)
    }

    /// Prints a line of JSON for each item of a list.
    pub fn json_lines(&mut self, list: &impl Serialize) -> Result<()> {
        let list = serde_json::to_value(list).map_err(not_json)?;
        list.as_array().into_iter().flatten().for_each(|line| self.line(line));
        Ok(())
    }

    /// Shows the events that all commands have in common.
    pub fn show(&mut self, event: &Event) -> Result<()> {
        match *event {
            Event::Note(text) => self.note(text),
            Event::Warning(text) => self.warn(text),
            Event::Progress { done, total, doing, .. } => {
                if self.bar.is_none() {
                    self.start_progress(done, total);
                }
                self.progress(done, || doing.to_owned());
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether anyone still receives stdout.
    pub fn is_heard(&self) -> bool {
        self.failure.is_none()
    }

    pub fn note(&self, text: impl Display) {
        if self.world.rank() == 0 {
            self.aside("note", text);
        }
    }

    pub fn warn(&self, text: impl Display) {
        if self.world.rank() == 0 {
            self.aside("warning", text);
        }
    }

    pub fn error(&self, text: impl Display) {
        self.aside("error", text);
    }

    fn aside(&self, kind: &str, text: impl Display) {
        // If stderr fails too, there is nowhere left to say so.
        let write = || drop(io::stderr().write_all(format!("{kind}: {text}\n").as_bytes()));
        match &self.bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    /// Shows a progress bar, if stderr is a terminal.
    pub fn start_progress(&mut self, done: u64, total: u64) {
        let style = ProgressStyle::with_template("{bar:10} {pos}/{len} {eta} {wide_msg}");
        let bar = ProgressBar::new(total).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        self.bar = Some(bar.with_position(done)).filter(|bar| !bar.is_hidden() && self.world.rank() == 0);
        self.bar.iter().for_each(ProgressBar::reset_eta);
    }

    pub fn progress(&self, done: u64, message: impl FnOnce() -> String) {
        if let Some(bar) = &self.bar {
            bar.set_message(escape_controls(&message()).into_owned());
            bar.set_position(done);
        }
    }

    pub fn end_progress(&mut self) {
        self.bar.take().iter().for_each(ProgressBar::finish_and_clear);
    }

    /// Fails if results were lost, unless the reader closed the pipe because it had enough.
    pub fn finish(&mut self) -> Result<()> {
        self.end_progress();
        let written = self.failure.take().map_or(Ok(()), allow_closed_pipe);
        written.map_err(|error| {
            Error::new(ErrorKind::File, format!("cannot write to stdout: {error}")).with_source(error)
        })
    }
}

pub(super) fn allow_closed_pipe(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) }
}

/// Such as `1 op` or `3 ops`.
pub(super) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
