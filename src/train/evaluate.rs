//! Evaluation: the forward pass alone, with running statistics and no dropout.

use std::collections::BTreeMap;

use super::data::{Batch, FeedTypes};
use super::session::{Plan, Purpose};
use super::source::{Batches, Feed};
use super::{Data, Evaluation, Event, Observer, Session, World};
use crate::error::Result;
use crate::ir::graph::DefUse;
use crate::ir::{Block, Reduction, Tensor};
use crate::ops::{self, Call, Labels, Usage};
use crate::passes::{append_loss_without, append_winners, has_collectives};

/// What evaluation measures in a program.
#[derive(Debug, Clone)]
pub(super) struct Metrics {
    loss: Option<(String, Reduction)>,
    /// What is left of a mixed loss without its sums.
    rest: Option<String>,
    classifier: Option<Classifier>,
}

#[derive(Debug, Clone)]
struct Classifier {
    labels: Labels,
    /// The variables that [`Self::score`] takes. Of scores for many classes it takes only the winners, so that
    /// the scores need never be whole.
    fetches: Vec<String>,
    ignored: i64,
}

/// The running totals of an evaluation.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Tally {
    /// The part of the loss that is a sum over the samples, if there is a loss.
    sum: Option<f64>,
    /// The other part, of each batch times its weight.
    weighted: f64,
    weight: f64,
    correct: usize,
    counted: usize,
    rows: usize,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.sum = other.sum.map(|sum| sum + self.sum.unwrap_or(0.0));
        self.weighted += other.weighted;
        self.weight += other.weight;
        self.correct += other.correct;
        self.counted += other.counted;
        self.rows += other.rows;
    }

    pub fn summed_over(self, world: &World) -> Result<Self> {
        let (sum, has_loss) = (self.sum.unwrap_or(0.0), f64::from(self.sum.is_some()));
        let [correct, counted, rows] = [self.correct, self.counted, self.rows].map(|count| count as f64);
        let own = [sum, has_loss, self.weighted, self.weight, correct, counted, rows];
        let [sum, has_loss, weighted, weight, counts @ ..] = world.sum(own)?;
        let [correct, counted, rows] = counts.map(|count| count as usize);
        Ok(Self { sum: (has_loss > 0.0).then_some(sum), weighted, weight, correct, counted, rows })
    }

    pub fn evaluation(&self) -> Evaluation {
        Evaluation {
            loss: self.sum.map(|sum| sum + self.weighted / self.weight.max(1.0)),
            accuracy: (self.counted > 0).then(|| self.correct as f64 / self.counted as f64),
            rows: self.rows,
        }
    }
}

impl Session {
    /// Reads each row of `data` once, in batches of `batch_size`, and changes no state.
    ///
    /// Batch norm uses its running statistics, and dropout is off.
    ///
    /// # Errors
    /// If the data does not fit the program, or the device fails.
    pub fn evaluate(&mut self, data: &BTreeMap<String, Tensor>, batch_size: usize) -> Result<Evaluation> {
        self.evaluate_on(Data::tensors(data.clone()).batch_size(batch_size), |_| Ok(()))
    }

    /// As [`Self::evaluate`], for any data. The observer gets the progress after each batch.
    ///
    /// # Errors
    /// As [`Self::evaluate`].
    pub fn evaluate_on(
        &mut self,
        data: Data<'_>,
        mut observer: impl FnMut(Event<'_>) -> Result<()>,
    ) -> Result<Evaluation> {
        let mut observer = Observer { send: &mut observer, spelling: self.options.spelling };
        observer.note_device(self)?;
        let batches = self.open_for_evaluation(data, None, &mut observer)?;
        let mut done = 0;
        let evaluation = self.evaluate_all(&batches, &mut || {
            done += 1;
            observer.progress(done, batches.count() as u64, "evaluating")
        })?;
        observer.note_device(self).map(|()| evaluation)
    }

    /// A table's columns are matched by name to those of `like`.
    pub(crate) fn open_for_evaluation(
        &mut self,
        data: Data,
        like: Option<&Feed>,
        observer: &mut Observer,
    ) -> Result<Batches> {
        let inputs = self.evaluation_inputs(&[]);
        let feed = data
            .open(self, &inputs, 1, like, |session, types| session.evaluation_plan(types, &[]).map(drop))?;
        feed.notes().try_for_each(|note| observer.note(note))?;
        feed.into_batches(u64::MAX, self)
    }

    /// Computes variables of the forward pass for one batch, as evaluation does, and changes no state.
    ///
    /// # Errors
    /// If the forward pass lacks one of the variables, the batch does not fit, or the device fails.
    pub fn predict(&mut self, batch: &BTreeMap<String, Tensor>, names: &[&str]) -> Result<Vec<Tensor>> {
        let names: Vec<String> = names.iter().map(|&name| name.to_owned()).collect();
        let batch = self.batch_of(("the batch", batch), None, |session| session.inputs_behind(&names))?;
        self.sized_for(&batch, |session| {
            let plan = session.plan(Purpose::Evaluate, batch.types(), names)?;
            session.run(&plan, session.step, &batch)
        })
    }

    pub(crate) fn evaluate_all(
        &mut self,
        data: &Batches,
        on_batch: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Evaluation> {
        // Ranks take the batches in turn, unless the forward pass itself needs them to keep in step.
        let world = if has_collectives(&self.forward().block) { World::default() } else { self.world() };
        self.share_statistics()?;
        let mut tally = Tally::default();
        for index in data.share(world) {
            tally.add(self.evaluate_batch(&data.get(index)?, &[])?.0);
            on_batch()?;
        }
        Ok(tally.summed_over(&world)?.evaluation())
    }

    /// The plan that computes `fetch`, and after that what evaluation measures.
    pub(crate) fn evaluation_plan(&mut self, types: FeedTypes, fetch: &[String]) -> Result<Plan> {
        let Metrics { loss, rest, classifier } = self.forward().metrics.clone();
        let mut names = fetch.to_vec();
        names.extend(classifier.iter().flat_map(|it| it.fetches.clone()));
        names.extend(rest.clone());
        names.extend(loss.iter().map(|(name, _)| name.clone()));
        self.plan(Purpose::Evaluate, types, names)
    }

    /// Measures one batch, and also returns the variables called `fetch`.
    pub(crate) fn evaluate_batch(&mut self, batch: &Batch, fetch: &[String]) -> Result<(Tally, Vec<Tensor>)> {
        self.sized_for(batch, |session| session.measure(batch, fetch))
    }

    fn measure(&mut self, batch: &Batch, fetch: &[String]) -> Result<(Tally, Vec<Tensor>)> {
        let Metrics { loss, rest, classifier } = self.forward().metrics.clone();
        let plan = self.evaluation_plan(batch.types(), fetch)?;
        let mut fetched = self.run(&plan, self.step, batch)?;
        let measured = fetched.split_off(fetch.len());

        let mut tally = Tally { rows: batch.rows.len(), ..Tally::default() };
        if let Some(classifier) = &classifier {
            (tally.correct, tally.counted) = classifier.score(&measured);
        }
        if let Some((_, reduction)) = loss {
            let from_end = |place: usize| super::session::mean(&measured[measured.len() - place]);
            let (sum, mean) = match reduction {
                Reduction::Sum => (from_end(1), 0.0),
                _ if rest.is_some() => (from_end(1) - from_end(2), from_end(2)),
                _ => (0.0, from_end(1)),
            };
            let by_labels = reduction == Reduction::MeanOfCounted && classifier.is_some();
            tally.weight = if by_labels { tally.counted } else { tally.rows } as f64;
            // With no label counted, the batch's loss may be 0 / 0.
            tally.weighted = if tally.weight == 0.0 { 0.0 } else { mean * tally.weight };
            tally.sum = Some(sum);
        }
        Ok((tally, fetched))
    }
}

impl Metrics {
    /// May add ops to `block` that only measure.
    pub fn of(block: &mut Block, loss: Option<&str>, reduction: &Reduction) -> Self {
        let graph = DefUse::of(block);
        let Some((name, value)) = loss.and_then(|name| Some((name, graph.last_value(name)?))) else {
            return Self { loss: None, rest: None, classifier: None };
        };
        let behind = graph.ops_behind([value]);
        let mut loss_ops = block.ops.iter().zip(behind).filter(|(_, behind)| *behind).rev();
        let classifier = loss_ops.find_map(|(op, _)| Classifier::of(Call { op, def: ops::find(&op.kind)? }));
        let classifier = classifier.map(|classifier| classifier.by_winners(block));
        let rest = match reduction {
            Reduction::Mixed(sums) => append_loss_without(block, name, sums),
            _ => None,
        };
        Self { loss: Some((name.to_owned(), reduction.clone())), rest, classifier }
    }
}

impl Classifier {
    fn of(call: Call) -> Option<Self> {
        call.op.inputs.entries().find_map(|(slot, label)| {
            let Usage::Label { logits, labels } = call.usage(slot)? else { return None };
            let fetches = vec![call.op.inputs.first(logits)?.to_owned(), label.to_owned()];
            Some(Self { labels, fetches, ignored: call.int("ignore_index") })
        })
    }

    fn by_winners(mut self, block: &mut Block) -> Self {
        let (scored, axis) = match self.labels {
            Labels::Binary => return self,
            Labels::Classes(axis) => (1, axis),
            Labels::Distribution(axis) => (2, axis),
        };
        let winners = self.fetches[..scored].iter().flat_map(|scores| append_winners(block, scores, axis));
        self.fetches = winners.chain(self.fetches[scored..].iter().cloned()).collect();
        self
    }

    /// How many labels are predicted, and how many count. A row with a NaN has no winner.
    fn score(&self, fetched: &[Tensor]) -> (usize, usize) {
        let winners = |first: usize| {
            let places = fetched[first].values().zip(fetched[first + 1].values());
            places.map(|(place, largest)| (!largest.is_nan()).then_some(place))
        };
        let counted =
            |at: usize| fetched[at].values().map(|label| (label != self.ignored as f64).then_some(label));
        let is_hit = |(found, wanted): (Option<f64>, Option<f64>)| Some(found == Some(wanted?));
        let hits: Vec<bool> = match self.labels {
            Labels::Classes(_) => winners(0).zip(counted(2)).filter_map(is_hit).collect(),
            Labels::Distribution(_) => winners(0).zip(winners(2)).filter_map(is_hit).collect(),
            Labels::Binary => {
                let agrees = |score: f64, label: f64| !score.is_nan() && (score > 0.0) == (label > 0.5);
                let pairs = fetched[0].values().zip(counted(1));
                pairs.filter_map(|(score, label)| Some(agrees(score, label?))).collect()
            }
        };
        (hits.iter().filter(|hit| **hit).count(), hits.len())
    }
}
