//! A cure, for people and as JSON.

use serde_json::{Value, json};

use super::Cure;
use crate::audit::report::Report;
use crate::setting::Spelling;
use crate::text;

impl Cure {
    /// Completes "found a policy, which".
    pub fn heading(&self) -> String {
        match self.added.len() {
            0 => "needs to keep no more ops in fp32".to_owned(),
            count => {
                format!("keeps {} in fp32: {}", text::count(count as u64, "op"), text::names(&self.added))
            }
        }
    }

    /// The labelled lines for `report`, which is mode `index`. `file` is where the policy was saved.
    pub fn fields(
        &self,
        index: usize,
        report: &Report,
        file: Option<&str>,
        spelling: Spelling,
    ) -> Vec<(String, String)> {
        let measurement = &self.measurements[index];
        let given = |name: &str, value: &dyn ToString| spelling(name, Some(&value.to_string()));
        let mut settings = vec![given("dtype", &measurement.dtype), given("level", &report.amp.level)];
        settings.push(spelling("policy", file));
        settings.extend(
            measurement
                .scale()
                .iter()
                .flat_map(|it| [given("loss_scale", &"dynamic"), given("init_scale", it)]),
        );
        vec![(report.mode(), measurement.summary()), ("use".to_owned(), settings.join(" "))]
    }

    /// The summary's `policy`.
    pub fn json(&self) -> Value {
        json!({"added": self.added})
    }
}
