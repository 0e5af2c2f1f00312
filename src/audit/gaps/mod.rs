//! What an audit does about ops that cannot run: tensors in the data stand in for them, or they are left out
//! with all that depends on them.

mod cut;
mod find;
mod words;

use std::collections::BTreeMap;

use self::cut::cut;
use self::find::{Gap, Survey, read, written};
use super::AuditOptions;
use crate::collections::HashSet;
use crate::error::{Error, Result};
use crate::ir::{Dialect, Op, Program, Role, Tensor};
use crate::onnx::OnnxModel;
use crate::passes::{Amp, Pipeline, Policy};
use crate::plan::blocked;
use crate::train::Data;
use crate::train::supply::{Offered, Supply, Wanted};
use crate::verify::declare_temporaries;

/// The part of a program that an audit could not run.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Unmeasured {
    /// Of the program's ops, from 0 to 1.
    pub share: f64,
    /// Says what is missing, and how to supply it.
    pub message: String,
}

/// How the program under audit differs from the one that was given. By default it does not.
#[derive(Default)]
pub(super) struct Gaps {
    pub notes: Vec<String>,
    pub unmeasured: Option<Unmeasured>,
    /// What the ops that do not run would read, if there are any.
    pub read_elsewhere: Option<HashSet<String>>,
    /// The stand-ins without elements, such as the places of a mask that selects none.
    empty: Vec<String>,
    programs: Option<Programs>,
    /// The patterns that were given, and those that the part got instead.
    patterns: [Policy; 2],
}

struct Programs {
    whole: Program,
    /// An ONNX model as it was translated without stand-ins.
    first: Option<Program>,
    part: Program,
    /// See [`cut::Cut::scalings`].
    scalings: Vec<String>,
}

impl Gaps {
    /// Returns what can run of the program, after the passes ahead of the rewrite. `data` learns of its stand-ins.
    pub fn bridge(
        mut program: Program,
        onnx: Option<&OnnxModel>,
        data: &mut Data,
        options: &AuditOptions,
    ) -> Result<(Program, Self)> {
        let passes = options.pipeline.before_amp();
        let plain = |program| Ok((passes.apply(program)?.0, Self::default()));
        if [&program.main, &program.startup].iter().all(|block| blocked(block, &[]).is_empty()) {
            return plain(program);
        }
        passes.check()?;
        let (unset, unset_reason) = drop_from_startup(&mut program, options.weights.as_ref());
        // The loss decides what is needed, but a backward pass can only be made for what runs.
        let add_loss =
            Pipeline { loss: passes.loss.clone(), add_loss: passes.add_loss.clone(), ..Pipeline::default() };
        let survey = |program: Program, supplied: &[&str]| {
            let (mut program, _) = add_loss.apply(program)?;
            declare_temporaries(&mut program).map(|()| Survey::of(program, supplied))
        };
        let first = survey(program.clone(), &[])?;
        if first.gaps.is_empty() && unset.is_empty() {
            return plain(program);
        }
        let all = Vec::from_iter(first.program.main.nested_ops());
        let outputs = first.gaps.iter().flat_map(|gap| written(all[gap.ops.start]));
        let is_computed = |name: &&str| first.program.data().all(|var| var.name != *name);
        let tensors = first.gaps.iter().flat_map(|gap| &gap.tensors).map(String::as_str);
        let offered = data.offered(&Vec::from_iter(outputs.filter(is_computed).chain(tensors)))?;
        // A node that only gives sizes to other gaps needs no tensor, but with one those may turn out to run.
        let feeders = first
            .gaps
            .iter()
            .filter(|gap| onnx.is_some() && gap.outputs.is_empty() && !gap.reason.is_empty());
        let held =
            feeders.flat_map(|gap| written(all[gap.ops.start])).filter_map(|it| offered.get_key_value(it));
        let sizes =
            Vec::from_iter(held.filter(|(_, (array, _))| !array.dtype().is_float()).map(|(name, _)| &**name));
        let first = if sizes.is_empty() { first } else { survey(program.clone(), &sizes)? };
        let translate = |supply: &Supply| {
            let types: BTreeMap<_, _> = supply
                .stand_ins
                .iter()
                .map(|(name, it)| (name.clone(), (it.ty.clone(), it.sizes.clone())))
                .collect();
            let again =
                onnx.map(|onnx| onnx.model.translate_supplied(&program, supply.batch_size(), types.clone()));
            survey(
                again.unwrap_or_else(|| Ok(program.clone()))?,
                &Vec::from_iter(types.keys().map(String::as_str)),
            )
        };
        let (supply, last) = take_stand_ins(&first, onnx, &offered, data, translate)?.unzip();
        let survey = last.as_ref().unwrap_or(&first);

        let supplied = supply.as_ref().map(|it| it.stand_ins.clone()).unwrap_or_default();
        let (bridged, open): (Vec<&Gap>, Vec<&Gap>) = partition(survey, |name| supplied.contains_key(name));
        let mut cut = cut(survey, &bridged, &supplied, unset.iter().map(String::as_str).collect());
        cut.part.main.retain_vars(|var| !unset.contains(&var.name));
        let suspects = suspects(&first, survey, &open, |name| supplied.contains_key(name));
        let message = words::left_out(cut.share, &open, &offered, &suspects, (&unset, &unset_reason));
        if cut.part.outputs.is_empty() && cut.part.loss.is_none() {
            let why =
                if cut.share > 0.0 { message } else { words::stood_in(&bridged, false).unwrap_or_default() };
            return Err(Error::program(format!("nothing is left to measure: {why}")));
        }
        let one_batch = supply.as_ref().and_then(|supply| supply.note.clone());
        if let Some(mut supply) = supply {
            supply.stand_ins = std::mem::take(&mut cut.stand_ins);
            data.set_supply(supply);
        }
        let whole = &survey.program;
        let is_lent = whole.loss.is_some() && !whole.trains();
        let stood_in = words::stood_in(&bridged, is_lent && cut.hides_weights);
        let mut notes =
            Vec::from_iter(stood_in.filter(|_| !supplied.is_empty()).into_iter().chain(one_batch));
        let empty = supplied.values().filter(|it| it.ty.shape.contains(&0));
        let empty = Vec::from_iter(empty.map(|it| it.name.clone()));
        notes.extend(words::ran_on_nothing(&empty));
        let audited = if whole.loss.is_some() && !cut.has_gradients {
            notes.push(words::no_backward(cut.part.loss.is_some()));
            cut.part.clone()
        } else {
            Pipeline { loss: None, add_loss: None, ..passes.clone() }.apply(cut.part.clone())?.0
        };
        let unmeasured = (cut.share > 0.0).then_some(Unmeasured { share: cut.share, message });
        let (whole, first) = (whole.clone(), last.is_some().then_some(first.program));
        let programs = Some(Programs { whole, first, part: cut.part, scalings: cut.scalings });
        let read_elsewhere = Some(cut.read_elsewhere);
        Ok((audited, Self { notes, unmeasured, read_elsewhere, empty, programs, ..Self::default() }))
    }

    /// Refuses stand-ins that leave an output without elements, since it would pass whatever its ops do.
    pub fn check_outputs<'a>(&self, mut empty_results: impl Iterator<Item = &'a str>) -> Result<()> {
        let is_output = |name: &&str| self.read_elsewhere.as_ref().is_none_or(|it| !it.contains(*name));
        match empty_results.find(is_output).filter(|_| !self.empty.is_empty()) {
            Some(output) => Err(Error::data(words::empty_output(output, &self.empty))),
            None => Ok(()),
        }
    }

    /// Turns rewrites of the whole program into the same of the part that runs.
    pub fn fit(&mut self, mut amps: Vec<Amp>) -> Result<Vec<Amp>> {
        let Some(Programs { whole, first, part, scalings }) = self.programs.take() else { return Ok(amps) };
        for amp in &mut amps {
            let mut fitted = amp.for_part(&whole, first.as_ref(), &part)?;
            if part.has_role(Role::Backward) && part.loss.is_some() {
                fitted.policy.fp32.extend(scalings.iter().cloned());
            }
            for (patterns, amp) in self.patterns.iter_mut().zip([&*amp, &fitted]) {
                patterns.fp32.extend(amp.policy.fp32.iter().chain(&amp.keep.fp32).cloned());
                patterns.half.extend(amp.policy.half.iter().chain(&amp.keep.half).cloned());
                patterns.narrow.extend(amp.policy.narrow.iter().chain(&amp.keep.narrow).cloned());
            }
            *amp = fitted;
        }
        Ok(amps)
    }

    /// Makes a policy for the part one for the whole program. `added` is what the search added to it.
    pub fn widen(&self, policy: &mut Policy, added: &[String]) {
        let [given, fitted] = &self.patterns;
        let sides = [
            (&mut policy.fp32, &given.fp32, &fitted.fp32),
            (&mut policy.half, &given.half, &fitted.half),
            (&mut policy.narrow, &given.narrow, &fitted.narrow),
        ];
        for ((patterns, given, fitted), added) in sides.into_iter().zip([added, &[], &[]]) {
            patterns.retain(|it| !fitted.contains(it) || given.contains(it) || added.contains(it));
            for pattern in given {
                patterns.extend((!patterns.contains(pattern)).then(|| pattern.clone()));
            }
        }
    }
}

/// The gaps that need nothing but what is supplied, and the others.
///
/// A gap that only feeds others needs no tensor, and is as good as they are.
fn partition(survey: &Survey, is_supplied: impl Fn(&str) -> bool) -> (Vec<&Gap>, Vec<&Gap>) {
    let (all, mut unfed) = (Vec::from_iter(survey.program.main.nested_ops()), HashSet::default());
    let (mut bridged, mut open): (Vec<&Gap>, Vec<&Gap>) = survey.gaps.iter().rev().partition(|gap| {
        let op = all[gap.ops.start];
        let is_bridged = match gap.outputs.is_empty() {
            true => !gap.reason.is_empty() && !written(op).any(|name| unfed.contains(name)),
            false => !gap.is_closed && gap.tensors.iter().all(|name| is_supplied(name)),
        };
        unfed.extend(read(op).filter(|_| !is_bridged));
        is_bridged
    });
    bridged.reverse();
    open.reverse();
    (bridged, open)
}

/// The supplied tensors behind those `open` gaps that had no fault of their own in the `first` survey.
fn suspects(first: &Survey, last: &Survey, open: &[&Gap], is_supplied: impl Fn(&str) -> bool) -> Vec<String> {
    let all = Vec::from_iter(last.program.main.nested_ops());
    let was_innocent = |gap: &Gap| first.gaps.iter().all(|it| it.name != gap.name || it.reason.is_empty());
    let refused = open.iter().filter(|gap| !gap.reason.is_empty() && was_innocent(gap));
    let mut behind: HashSet<&str> = refused.flat_map(|gap| read(all[gap.ops.start])).collect();
    for op in all.iter().rev() {
        if written(op).any(|name| behind.contains(name) && !is_supplied(name)) {
            behind.extend(read(op));
        }
    }
    let tensors = last.gaps.iter().flat_map(|gap| &gap.tensors);
    tensors.filter(|name| behind.contains(name.as_str()) && is_supplied(name)).cloned().collect()
}

/// Takes tensors for gaps until no more fit. Each round may tell an ONNX model's later nodes their sizes.
fn take_stand_ins(
    first: &Survey,
    onnx: Option<&OnnxModel>,
    offered: &Offered,
    data: &mut Data,
    translate: impl Fn(&Supply) -> Result<Survey>,
) -> Result<Option<(Supply, Survey)>> {
    let Some((array, _)) = offered.values().next() else { return Ok(None) };
    let rows = array.shape().first().map_or(1, |&rows| rows.max(1));
    let (mut supply, mut last) = (data.supply(&first.program, rows)?, None);
    loop {
        let Survey { program, gaps, .. } = last.as_ref().unwrap_or(first);
        let is_due = |gap: &&Gap| {
            !gap.is_closed
                && gap.tensors.iter().all(|name| offered.contains_key(name))
                && !gap.tensors.iter().all(|name| supply.stand_ins.contains_key(name))
        };
        let (mut due, waiting): (Vec<&Gap>, Vec<&Gap>) =
            gaps.iter().filter(is_due).partition(|gap| !gap.reason.is_empty());
        // A node that only lacks sizes may well run once those before it have their tensors.
        due.extend(waiting.first().filter(|_| due.is_empty()));
        if due.is_empty() {
            return Ok(last.map(|last| (supply, last)));
        }
        let is_onnx = program.is_from(Dialect::Onnx);
        let mut take = |gap: &Gap, output: &str, name: &str| {
            let ty = program.main.nested_blocks().find_map(|block| block.ty(output));
            // In a translation, one open axis stands for a shape that is unknown.
            let shape = ty.map(|ty| ty.shape.as_slice()).filter(|shape| !is_onnx || *shape != [-1]);
            let varies = gap.varies || !is_onnx && shape.is_some_and(|shape| shape.first() == Some(&-1));
            let row_axes = onnx.map(|onnx| onnx.model.row_axes(output)).unwrap_or_default();
            let wanted = Wanted { name, dtype: ty.map(|ty| ty.dtype), shape, row_axes, varies };
            supply.add(&wanted, &offered[name]).map_err(|error| (name.to_owned(), error))
        };
        let taken = due.iter().try_for_each(|gap| {
            gap.outputs.iter().zip(&gap.tensors).try_for_each(|(output, name)| take(gap, output, name))
        });
        last = match taken {
            Ok(()) => Some(translate(&supply)?),
            Err((name, _)) if data.make_one_batch(&mut supply, &name, offered[&name].0.shape()) => None,
            Err((_, error)) => return Err(error),
        };
    }
}

/// Drops startup's ops that cannot run. Returns the weights of main that then have no value, and the first such op.
fn drop_from_startup(
    program: &mut Program,
    given: Option<&BTreeMap<String, Tensor>>,
) -> (Vec<String>, String) {
    let found = blocked(&program.startup, &[]);
    let tops: HashSet<usize> = found.iter().map(|it| it.top).collect();
    let reason = found
        .first()
        .map(|it| words::cannot_run(&[(find::name_of(it.op), find::without_advice(&it.reason))]));
    let (mut index, mut lost) = (0.., HashSet::<String>::default());
    program.startup.ops.retain(|op: &Op| {
        let runs =
            index.next().is_some_and(|at| !tops.contains(&at)) && !read(op).any(|name| lost.contains(name));
        for name in written(op) {
            if runs {
                lost.remove(name)
            } else {
                lost.insert(name.to_owned())
            };
        }
        runs
    });
    program.startup.retain_vars(|var| !lost.contains(&var.name));
    let used: HashSet<&str> = program.main.ops.iter().flat_map(read).collect();
    let is_lost = |name: &&String| lost.contains(*name) && used.contains(name.as_str());
    let mut unset = Vec::new();
    for name in program.main.vars().filter(|var| var.is_persistable()).map(|var| &var.name).filter(is_lost) {
        match given.and_then(|given| given.get(name)) {
            Some(tensor) => drop(program.weights.insert(name.clone(), tensor.clone())),
            None => unset.extend((!program.weights.contains_key(name)).then(|| name.clone())),
        }
    }
    (unset, reason.unwrap_or_default())
}
