//! What `run` prints: JSON Lines for programs, or a progress bar and a summary for people.

use std::time::Instant;

use halfpass::{Event, Result, StepReport};
use serde_json::json;

use crate::cli::console::{Console, count};

/// People are told of this many skipped steps; later ones are only counted.
const SKIPS_SHOWN: u64 = 10;

pub(super) struct Reporter<'a> {
    pub console: &'a mut Console,
    json: bool,
    began: Instant,
    rows: usize,
    skips: u64,
}

impl<'a> Reporter<'a> {
    pub fn new(console: &'a mut Console, json: bool) -> Self {
        Self { console, json, began: Instant::now(), rows: 0, skips: 0 }
    }

    pub fn show(&mut self, event: &Event) -> Result<()> {
        match event {
            Event::Step { report, .. } if self.json => self.console.json(report)?,
            Event::End(report) if self.json => self.console.json(&json!({ "summary": report }))?,
            Event::Start { done, total, .. } if !self.json => {
                self.began = Instant::now();
                self.console.start_progress(*done, total.unwrap_or(*done));
            }
            Event::Step { report, .. } => self.step(report),
            Event::End(report) => {
                self.console.end_progress();
                self.console.print(report);
            }
            _ => self.console.show(event)?,
        }
        Ok(())
    }

    fn step(&mut self, report: &StepReport) {
        let (step, done) = (report.step, report.step + 1);
        self.rows += report.rows;
        self.skips += u64::from(report.skipped);
        if report.skipped && self.skips <= SKIPS_SHOWN {
            let more = if self.skips == SKIPS_SHOWN { "; further skips are only counted" } else { "" };
            self.console.note(format_args!("{report}{more}"));
        }
        for (name, tensor) in &report.fetched {
            self.console.line(format_args!("step {step}: {name} = {tensor}"));
        }
        if let Some(evaluation) = report.evaluation {
            self.console.line(format_args!("after {}: {evaluation}", count(done, "step")));
        }
        self.console.progress(done, || {
            let skips = if self.skips > 0 { format!(", {} skipped", self.skips) } else { String::new() };
            format!("{report}{skips}, {:.0} samples/s", self.rows as f64 / self.began.elapsed().as_secs_f64())
        });
    }
}
