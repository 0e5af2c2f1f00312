//! Holds a device against the reference on the whole suite, and goes on after a failure.

use super::running::Spread;
use super::suite::{Need, Topic, topics};
use super::{Case, Contents};
use crate::backend::Device;
use crate::backend::reference::Reference;
use crate::error::Result;
use crate::text;

/// How one case went, or a whole topic if its cases cannot be told apart.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Outcome {
    pub name: String,
    pub verdict: Verdict,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Verdict {
    Passed,
    /// The first wrong element, or what the device refused.
    Failed(String),
    /// What the machine lacks for it.
    LeftOut(String),
}

type Open<'a> = &'a dyn Fn() -> Result<Box<dyn Device>>;

/// Gives `report` each topic's name and outcomes as it ends, and returns the device's notes.
///
/// A refusal may leave a device in any state, so `reopen` then gives another.
pub(crate) fn self_test(
    device: Box<dyn Device>,
    reopen: Open,
    report: impl FnMut(&str, Vec<Outcome>),
) -> Vec<String> {
    let topics = topics(device.as_ref());
    test_topics(topics, device, reopen, report)
}

pub(super) fn test_topics(
    topics: Vec<Topic>,
    device: Box<dyn Device>,
    reopen: Open,
    mut report: impl FnMut(&str, Vec<Outcome>),
) -> Vec<String> {
    let (mut tester, mut passed) = (Tester { device: Ok(device), reopen, notes: Vec::new() }, true);
    for topic in topics {
        let outcomes = tester.outcomes(&topic);
        passed &= !outcomes.iter().any(|outcome| matches!(outcome.verdict, Verdict::Failed(_)));
        report(topic.name, outcomes);
    }
    if let (true, Ok(device)) = (passed, &mut tester.device) {
        device.passed_self_test();
    }
    tester.take_notes();
    tester.notes
}

struct Tester<'a> {
    /// Or why there is none any more. After a fault in a kernel, CUDA may refuse the process for good.
    device: Result<Box<dyn Device>, String>,
    reopen: Open<'a>,
    notes: Vec<String>,
}

impl Tester<'_> {
    /// A topic's cases share one executable, since each costs a compile. After a refusal they go one by one.
    fn outcomes(&mut self, Topic { name, cases, need }: &Topic) -> Vec<Outcome> {
        let outcome = |name: &str, verdict| Outcome { name: name.to_owned(), verdict };
        let refusal = match self.attempt(cases, need) {
            Ok(verdicts) => {
                return cases.iter().zip(verdicts).map(|(case, it)| outcome(&case.name, it)).collect();
            }
            Err(refusal) => refusal,
        };
        let mut outcomes = Vec::new();
        for (index, case) in cases.iter().enumerate() {
            if let Err(reason) = &self.device {
                let name = format!("{name}, {}", text::count((cases.len() - index) as u64, "case"));
                let reason = if index == 0 { refusal } else { reason.clone() };
                outcomes.push(outcome(&name, Verdict::Failed(reason)));
                return outcomes;
            }
            let alone = self.attempt(std::slice::from_ref(case), need);
            outcomes.push(outcome(&case.name, alone.map_or_else(Verdict::Failed, |mut it| it.remove(0))));
        }
        if !outcomes.iter().any(|outcome| matches!(outcome.verdict, Verdict::Failed(_))) {
            outcomes.push(outcome(&format!("{name}, all in one executable"), Verdict::Failed(refusal)));
        }
        outcomes
    }

    /// A verdict on each case, or the refusal.
    fn attempt(&mut self, cases: &[Case], need: &Need) -> Result<Vec<Verdict>, String> {
        let device = self.device.as_mut().map_err(|reason| reason.clone())?;
        verdicts(device.as_mut(), cases, need).map_err(|refusal| {
            self.take_notes();
            // The old one goes first, as it may hold the context that has failed.
            self.device = Err(String::new());
            self.device = (self.reopen)()
                .map_err(|error| format!("not run, since the device could not be opened again: {error}"));
            refusal.to_string()
        })
    }

    fn take_notes(&mut self) {
        for note in self.device.iter_mut().flat_map(|device| device.take_notes()) {
            if !self.notes.contains(&note) {
                self.notes.push(note);
            }
        }
    }
}

/// Runs three times. CUDA launches the first run kernel by kernel, and replays it as a graph for the others.
fn verdicts(device: &mut dyn Device, cases: &[Case], need: &Need) -> Result<Vec<Verdict>> {
    let (spread, lack) = match need {
        Need::Nothing => (None, None),
        Need::Collectives => (None, device.connect_alone()?),
        Need::Memory(spread) => (Some(spread), lack_of_memory(device, spread)),
    };
    if let Some(lack) = lack {
        return Ok(vec![Verdict::LeftOut(lack); cases.len()]);
    }
    let whole = Case::joined(cases);
    let (first, second) = (whole.contents(), whole.changed_contents());
    let found = whole.run_on_each(device, spread, &[&first, &second, &first])?;
    let expected = whole.run_on_each(&mut Reference::default(), None, &[&first, &second])?;
    let mut end = 0;
    let verdict = |case: &Case| {
        let own = end..end + case.buffers.len();
        end = own.end;
        let [found, expected] = [&found, &expected]
            .map(|runs| Vec::from_iter(runs.iter().map(|run: &Contents| &run[own.clone()])));
        let changed = (0..own.len()).find(|&id| found[0][id] != found[2][id]);
        let fault = (case.compare(found[0], expected[0]))
            .or_else(|| Some(format!("replayed on other data, {}", case.compare(found[1], expected[1])?)))
            .or_else(|| Some(format!("repeated on the same data, buffer {} has other bits", changed?)));
        fault.map_or(Verdict::Passed, Verdict::Failed)
    };
    Ok(cases.iter().map(verdict).collect())
}

fn lack_of_memory(device: &mut dyn Device, spread: &Spread) -> Option<String> {
    let refusal = device.alloc(spread.region_bytes()).map(|region| device.free(region)).err();
    refusal.map(|_| format!("the device could not allocate {}", text::bytes(spread.region_bytes() as u64)))
}
