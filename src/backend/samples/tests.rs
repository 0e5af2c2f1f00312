//! The self-test against devices with planted faults.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::self_test::test_topics;
use super::sizes::{self, Values};
use super::suite::{Need, Topic};
use super::{Case, Outcome, Verdict, decode, matmul};
use crate::backend::reference::Reference;
use crate::backend::{Address, Device, ExecutableId, RegionId};
use crate::error::{Error, Result};
use crate::ir::DType::{Bf16, Fp32};
use crate::kernel::{Dispatch, Exchange};

/// The reference, with the faults that its dispatches' labels name.
#[derive(Default)]
struct Faulty {
    inner: Reference,
    /// The label and the result of each dispatch of the latest executable.
    results: Vec<(String, Address)>,
    runs: usize,
    has_crashed: bool,
    was_told: Arc<AtomicBool>,
}

impl Device for Faulty {
    fn name(&self) -> &'static str {
        "faulty"
    }

    fn take_notes(&mut self) -> Vec<String> {
        vec![format!("has crashed: {}", self.has_crashed)]
    }

    fn passed_self_test(&mut self) {
        self.was_told.store(true, Relaxed);
    }

    fn connect_alone(&mut self) -> Result<Option<String>> {
        Ok(Some("no NCCL".to_owned()))
    }

    fn free_bytes(&self) -> Option<u64> {
        None
    }

    fn alloc(&mut self, bytes: usize) -> Result<RegionId> {
        if bytes > 1 << 30 { Err(Error::device("out of memory")) } else { self.inner.alloc(bytes) }
    }

    fn free(&mut self, region: RegionId) {
        self.inner.free(region);
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.inner.write(to, bytes)
    }

    fn read(&mut self, reads: &mut [(Address, &mut [u8])]) -> Result<()> {
        if self.has_crashed { Err(Error::device("illegal address")) } else { self.inner.read(reads) }
    }

    fn load(&mut self, dispatches: &[Dispatch], buffers: &[Address]) -> Result<ExecutableId> {
        let has = |label: &str| dispatches.iter().any(|dispatch| dispatch.label == label);
        if has("refused") || has("refused in company") && dispatches.len() > 1 {
            return Err(Error::device("not supported"));
        }
        let result = |it: &Dispatch| (it.label.clone(), buffers[it.kernel.writes().next().unwrap().0]);
        (self.results, self.runs) = (dispatches.iter().map(result).collect(), 0);
        self.inner.load(dispatches, buffers)
    }

    fn unload(&mut self, executable: ExecutableId) {
        self.inner.unload(executable);
    }

    fn run(&mut self, executable: ExecutableId) -> Result<()> {
        self.inner.run(executable)?;
        self.runs += 1;
        for (label, result) in &self.results {
            self.has_crashed |= label == "crashes";
            let flipped = match (label.as_str(), self.runs) {
                ("wrong", _) | ("wrong when replayed", 2) => 1 << 31,
                ("unsteady", 3) => 1,
                _ => 0,
            };
            let mut bytes = [0; 4];
            self.inner.read(&mut [(*result, &mut bytes)])?;
            self.inner.write(*result, &(u32::from_le_bytes(bytes) ^ flipped).to_le_bytes())?;
        }
        Ok(())
    }

    fn profile(&mut self, executable: ExecutableId) -> Result<Vec<Duration>> {
        self.inner.profile(executable)
    }
}

fn topic(name: &'static str, labels: &[&str]) -> Topic {
    let case = |label: &&str| {
        let mut case = sizes::product([Fp32, Fp32], [1, 2, 30, 2], [false, false], Values::Real);
        case.dispatches[0].label = label.to_string();
        Case { name: label.to_string(), ..case }
    };
    Topic::new(name, labels.iter().map(case))
}

/// The outcomes in words, the notes, and whether a device was told of a pass.
fn test(topics: Vec<Topic>, reopenings: usize) -> (Vec<String>, Vec<String>, bool) {
    let (was_told, left, mut lines) =
        (Arc::new(AtomicBool::new(false)), Cell::new(reopenings + 1), Vec::new());
    let open = || -> Result<Box<dyn Device>> {
        left.set(left.get().checked_sub(1).ok_or_else(|| Error::device("the context is lost"))?);
        Ok(Box::new(Faulty { was_told: was_told.clone(), ..Faulty::default() }))
    };
    let line = |Outcome { name, verdict }| match verdict {
        Verdict::Passed => name,
        Verdict::Failed(why) => format!("{name}: {}", why.split(" is F32").next().unwrap()),
        Verdict::LeftOut(why) => format!("{name} is left out: {why}"),
    };
    let notes = test_topics(topics, open().unwrap(), &open, |_, all| lines.extend(all.into_iter().map(line)));
    (lines, notes, was_told.load(Relaxed))
}

#[test]
fn every_planted_fault_is_listed_under_its_own_case() {
    let topics = vec![
        topic("results", &["sound", "wrong", "wrong when replayed", "unsteady", "sound"]),
        topic("refusals", &["refused", "wrong", "crashes", "sound"]),
        topic("company", &["sound", "refused in company"]),
    ];
    let (lines, notes, was_told) = test(topics, 9);
    let expected = [
        "sound",
        "wrong: element 0 of buffer 2",
        "wrong when replayed: replayed on other data, element 0 of buffer 2",
        "unsteady: repeated on the same data, buffer 2 has other bits",
        "sound",
        "refused: not supported",
        "wrong: element 0 of buffer 2",
        "crashes: illegal address",
        "sound",
        "sound",
        "refused in company",
        "company, all in one executable: not supported",
    ];
    assert_eq!(lines, expected);
    assert_eq!(notes, ["has crashed: false", "has crashed: true"]);
    assert!(!was_told);
}

#[test]
fn what_a_lost_device_could_not_run_has_failed() {
    let topics = || vec![topic("first", &["crashes", "sound", "sound"]), topic("second", &["sound"])];
    let lost = "not run, since the device could not be opened again: the context is lost";
    let second = format!("second, 1 case: {lost}");
    assert_eq!(test(topics(), 0).0, ["first, 3 cases: illegal address", &second]);
    assert_eq!(
        test(topics(), 1).0,
        ["crashes: illegal address", &format!("first, 2 cases: {lost}"), &second]
    );
}

#[test]
fn what_a_machine_lacks_is_left_out_and_the_rest_may_pass() {
    let (far, spread) = sizes::far_product();
    let topics = vec![
        Topic { need: Need::Memory(spread), ..Topic::new("far", [far]) },
        Topic { need: Need::Collectives, ..Topic::new("ranks", [sizes::collective(Fp32, Exchange::Sum)]) },
        topic("plain", &["sound"]),
    ];
    let (lines, _, was_told) = test(topics, 0);
    let expected = [
        "matmul with a batch stride past 2^31 is left out: the device could not allocate 4.3 GB",
        "collective sum of fp32 is left out: no NCCL",
        "sound",
    ];
    assert_eq!(lines, expected);
    assert!(was_told);
}

#[test]
fn a_replay_that_ignores_new_data_or_a_new_guard_would_show() {
    for case in [matmul(0, Bf16, 8), sizes::updates(2)] {
        let inputs = [&case.contents(), &case.changed_contents()];
        let results = case.run_on_each(&mut Reference::default(), None, &inputs).unwrap();
        assert_ne!(results[0][2], results[1][2], "{}", case.name);
        let is_guarded = case.dispatches[0].guard.is_some();
        assert_eq!((results[0] == *inputs[0], results[1] == *inputs[1]), (false, is_guarded));
    }
}

#[test]
fn only_real_numbers_have_sums_that_depend_on_their_order() {
    for values in [Values::Exact, Values::Real] {
        let case = sizes::reduction(Fp32, [1, 70_000], 1, values);
        let terms = || case.buffers[0].bytes.chunks(4).map(|bytes| decode(Fp32, bytes).to_f64() as f32);
        assert_eq!(terms().sum::<f32>() == terms().rev().sum::<f32>(), values == Values::Exact);
    }
}

#[test]
fn a_wrong_bit_in_an_exact_result_is_reported() {
    let case = matmul(0, Bf16, 8);
    let expected = case.run(&mut Reference::default()).unwrap();
    let mut found = expected.clone();
    assert_eq!(case.compare(&found, &expected), None);
    found[2][0] ^= 1;
    assert!(case.compare(&found, &expected).unwrap().starts_with("element 0 of buffer 2"));
}
