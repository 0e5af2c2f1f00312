//! A cure, for people and as JSON.

use serde_json::{Value, json};

use super::{Cure, HeldOut};
use crate::audit::report::{Report, figure, percent};
use crate::passes::{Amp, Like, Policy, Rounding};
use crate::setting::Spelling;
use crate::text;
use crate::train::JsonNumber;

impl Cure {
    /// Completes "found a policy, which".
    pub fn heading(&self) -> String {
        let (ops, names) = (text::count(self.kept as u64, "op"), text::names(&self.added));
        let in_fp32 = match self.added.len() {
            0 => None,
            count if count == self.kept => Some(format!("keeps {ops} in fp32: {names}")),
            count => {
                Some(format!("keeps {ops} in fp32 by {}: {names}", text::count(count as u64, "pattern")))
            }
        };
        let wide = &self.added_layers;
        let products = wide.iter().filter(|it| Policy::of_product(it).is_some()).count();
        let counts = [(wide.len() - products, "layer"), (products, "single product")];
        let counts =
            Vec::from_iter(counts.into_iter().filter(|it| it.0 > 0).map(|it| text::count(it.0 as u64, it.1)));
        let in_half = (!wide.is_empty())
            .then(|| format!("keeps {} out of the recipe: {}", counts.join(" and "), text::names(wide)));
        let parts = Vec::from_iter(in_fp32.into_iter().chain(in_half));
        if parts.is_empty() { "needs to keep no more ops in fp32".to_owned() } else { parts.join("; and ") }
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
        let how = match report.amp.like {
            Like::Halfpass => given("level", &report.amp.level),
            like => given("like", &like),
        };
        let mut settings = vec![given("dtype", &measurement.dtype), how];
        settings.extend(report.amp.recipe.map(|recipe| given("recipe", &recipe)));
        let Amp { grad_rounding, weight_rounding, moments, .. } = report.amp;
        settings.extend(
            grad_rounding.filter(|_| report.amp.recipe.is_some()).map(|it| given("grad_rounding", &it)),
        );
        settings.extend(
            (weight_rounding != Rounding::Nearest).then(|| given("weight_rounding", &weight_rounding)),
        );
        settings.extend(moments.is_half().then(|| given("moments", &moments)));
        settings.push(spelling("policy", file));
        settings.extend(
            measurement
                .scale()
                .iter()
                .flat_map(|it| [given("loss_scale", &"dynamic"), given("init_scale", it)]),
        );
        let weights = self.half_weights.get(index).map(|&it| format!(", half weights {}", percent(it)));
        let figures = measurement.summary() + &weights.unwrap_or_default();
        // With its recipe, a mode is too long for a label.
        let mut fields = match report.amp.recipe {
            Some(recipe) => vec![(recipe.to_string(), figures)],
            None => vec![(report.mode(), figures)],
        };
        fields.push(("use".to_owned(), settings.join(" ")));
        if index + 1 == self.measurements.len() {
            if !self.added_weights.is_empty() {
                let names = text::names(&self.added_weights);
                fields
                    .push(("weights".to_owned(), format!("ops in fp32 still read half weights, by {names}")));
            }
            fields.push(("held out".to_owned(), self.held_out.words()));
            if !self.for_others.is_empty() {
                let names = text::names(&self.for_others);
                let words = format!(
                    "for other parts of the data the policy also has {names}, which these figures leave out"
                );
                fields.push(("also".to_owned(), words));
            }
        }
        fields
    }

    /// The summary's `policy`.
    pub fn json(&self) -> Value {
        let (batches, error, failed) = match self.held_out {
            HeldOut::Nothing | HeldOut::NearLimit { .. } => (0, None, None),
            HeldOut::Passed { batches, error } => (batches, Some(JsonNumber(error)), None),
            HeldOut::TakenIn { error, .. } => (0, None, Some(JsonNumber(error))),
        };
        json!({
            "added": self.added,
            "added_half": Vec::from_iter(self.added_weights.iter().chain(&self.added_layers)),
            "half_weights": self.half_weights.iter().copied().reduce(f64::min),
            "held_out_batches": batches,
            "held_out_error": error,
            "failed_held_out_error": failed,
            "held_out_near_limit": matches!(self.held_out, HeldOut::NearLimit { .. }),
        })
    }
}

impl HeldOut {
    fn words(&self) -> String {
        let counted =
            |count: usize| if count == 1 { "1 batch".to_owned() } else { format!("{count} batches") };
        let advice = "so audit other data with this policy";
        match *self {
            Self::Nothing => format!("nothing was held out of a single batch, {advice}"),
            Self::Passed { batches, error } => {
                format!("error {} on {} that the search did not see", figure(error), counted(batches))
            }
            Self::TakenIn { batches, error } => format!(
                "a first policy failed on {} held out, with error {}. The search then took in all batches and \
                 nothing was held out, {advice}",
                counted(batches),
                figure(error)
            ),
            Self::NearLimit { batches } => format!(
                "a first policy left a value near the limit on {} held out. The search then took in all batches and \
                 nothing was held out, {advice}",
                counted(batches)
            ),
        }
    }
}
