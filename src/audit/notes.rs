//! What a report says besides its verdict.

use indexmap::IndexMap;

use super::diagnose::Case;
use super::findings::span;
use super::judged::{Logits, Measure};
use super::measurement::Grade;
use super::model::Model;
use super::report::{HEADROOM, Report, Row, figure, percent};
use crate::ir::{DType, FloatFormat, Role};
use crate::setting::setting;

/// How the classes that logits choose compare with fp32's.
pub(crate) struct Agreement<'a> {
    pub name: &'a str,
    /// After centring, in the worst batch.
    pub error: f64,
    pub rows: f64,
    /// The rows whose top class is another.
    pub differing: f64,
    /// The mean KL divergence from fp32's probabilities.
    pub divergence: f64,
}

/// The ops that the rewrite keeps in fp32 for the sake of one thing.
pub(crate) struct Protection {
    pub what: &'static str,
    /// The first of them, in the model.
    pub first: usize,
    pub count: usize,
}

impl<'a> Agreement<'a> {
    fn of(model: &'a Model, grade: &Grade) -> Option<Self> {
        let (name, total) = (&model.values[grade.value(&model.judged)?].name, grade.total);
        let (rows, differing, divergence) = (total.count, total.differing, total.divergence / total.count);
        (rows > 0.0 && total.is_finite()).then_some(Self {
            name,
            error: grade.error,
            rows,
            differing,
            divergence,
        })
    }

    pub fn share(&self) -> f64 {
        1.0 - self.differing / self.rows
    }

    pub fn words(&self) -> String {
        let Self { name, rows, differing, .. } = self;
        let (error, share, divergence) = (figure(self.error), percent(self.share()), figure(self.divergence));
        format!(
            "`{name}`: centred error {error}, top-1 agreement {share} (differs at {differing} of {rows}), KL divergence {divergence}"
        )
    }
}

impl Report {
    pub fn agreements<'a>(&self, model: &'a Model) -> Vec<Agreement<'a>> {
        let is_known =
            |it: &Grade| matches!(it.measure, Measure::Logits { kind, .. } if kind != Logits::Perhaps);
        self.measurement().grades().filter(is_known).filter_map(|it| Agreement::of(model, &it)).collect()
    }

    pub fn protections(&self, model: &Model) -> Vec<Protection> {
        let mut found: IndexMap<&str, Protection> = IndexMap::new();
        for (first, decision) in self.exam.rewrite.report.decisions.iter().enumerate() {
            let is_kept = decision.precision == Some(DType::Fp32) && self.measurement().dtype.is_half();
            let varies = model.output(first).is_some_and(|value| !model.values[value].is_constant);
            if let Some(what) =
                decision.reason.protects().filter(|_| is_kept && varies && decision.role != Role::Backward)
            {
                found.entry(what).or_insert(Protection { what, first, count: 0 }).count += 1;
            }
        }
        found.into_values().collect()
    }

    /// What is worth knowing of a mode that passes.
    pub(super) fn remarks(&self, model: &Model) -> Vec<String> {
        let grades = Vec::from_iter(self.measurement().grades());
        let if_logits = grades.iter().filter_map(|grade| self.if_logits(model, grade));
        let state = grades.iter().find_map(|grade| self.unjudged_state(model, grade));
        let of_ranges = self.harmless_overflows(model).into_iter().chain(self.close_call(model));
        sensitivity(model, &grades).into_iter().chain(if_logits).chain(state).chain(of_ranges).collect()
    }

    /// State that is rounded, but whose change at these weights is too small to show whether that does harm.
    fn unjudged_state(&self, model: &Model, grade: &Grade) -> Option<String> {
        let is_unjudged = grade.measure == Measure::State && (grade.is_excused() || grade.total.norm == 0.0);
        let value = grade.value(&model.judged).filter(|_| is_unjudged)?;
        let op = *Case::new(model, &self.exam).half_update(value).first()?;
        Some(format!(
            "`{}` is updated in half precision, by {}, where small changes vanish. It changes too little here to judge that",
            model.values[value].name,
            model.describe(op, None)
        ))
    }

    fn if_logits(&self, model: &Model, grade: &Grade) -> Option<String> {
        let would_fail = grade.error > self.measurement().tolerance && grade.limit.is_infinite();
        let words = Agreement::of(model, grade).filter(|_| would_fail)?.words();
        Some(format!("if this output holds logits, it fails; name it `logits` to have it judged so. {words}"))
    }

    fn harmless_overflows(&self, model: &Model) -> Option<String> {
        let case = Case::new(model, &self.exam);
        let mut overflows = case.overflows();
        let (op, value) = overflows.next()?;
        let others = match overflows.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        let (name, range) = (&model.values[value].name, span(case.reading(value)?));
        Some(format!(
            "an overflow does no harm here, at {}{others}: `{name}` {range}",
            model.describe(op, Some(value))
        ))
    }

    /// The forward value that comes nearest to overflowing, if that leaves little room for other batches.
    fn close_call(&self, model: &Model) -> Option<String> {
        let limit = FloatFormat::FP16.largest();
        let is_close = |row: &Row| {
            let is_computed = row.role == Role::Forward && !model.values[row.value].is_constant;
            is_computed
                && row.half == Some(DType::Fp16)
                && (limit / HEADROOM..=limit).contains(&row.reading.peak)
        };
        let row =
            self.rows(model).filter(is_close).max_by(|a, b| a.reading.peak.total_cmp(&b.reading.peak))?;
        let peak = figure(row.reading.peak);
        Some(format!(
            "`{}` reaches {peak} of fp16's {limit}, so other batches may overflow; {} makes room",
            row.name,
            setting("cure")
        ))
    }
}

/// A norm's statistics move with everything else, and there are many, so state goes unmentioned.
fn sensitivity(model: &Model, grades: &[Grade]) -> Option<String> {
    let excused = grades.iter().filter(|it| it.is_excused() && it.measure != Measure::State);
    let each = Vec::from_iter(excused.rev().map(|grade| {
        let (error, own) = (figure(grade.error), figure(grade.sensitivity));
        match grade.value(&model.judged) {
            _ if grade.measure == Measure::Loss => format!("the loss's {error} follows from that"),
            Some(value) => format!("`{}` has {error} where fp32 has {own}", model.values[value].name),
            None => format!("the gradient has {error} where fp32 has {own}"),
        }
    }));
    (!each.is_empty()).then(|| {
        format!(
            "the model's own sensitivity gives fp32 such errors too, once only what goes in is rounded: {}",
            each.join("; ")
        )
    })
}

pub(super) fn synthetic() -> String {
    format!(
        "the data is synthetic, so this proves little: real inputs have other ranges, padding and outliers. Give {}",
        setting("data")
    )
}
