//! What an audit says about ops that cannot run.

use super::find::Gap;
use crate::audit::report::percent;
use crate::setting::setting;
use crate::train::supply::Offered;

/// Further ops are only counted. Tensors are all listed, since each must be added.
const MOST_NAMED: usize = 3;

/// Names ops, each with its reason, but gives no reason twice.
pub(super) fn cannot_run(ops: &[(String, &str)]) -> String {
    let mut groups: indexmap::IndexMap<&str, Vec<&str>> = indexmap::IndexMap::new();
    ops.iter().for_each(|(name, reason)| groups.entry(reason).or_default().push(name));
    let group = |(reason, names): (&&str, &Vec<&str>)| {
        let reason = if reason.is_empty() { "the sizes of its inputs are unknown" } else { reason };
        format!("{} cannot run: {reason}", some_of(names))
    };
    let others: usize = groups.values().skip(MOST_NAMED).map(Vec::len).sum();
    let others = (others > 0).then(|| format!("nor can {others} more"));
    Vec::from_iter(groups.iter().take(MOST_NAMED).map(group).chain(others)).join("; ")
}

fn some_of(names: &[&str]) -> String {
    match names.split_at_checked(MOST_NAMED) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

fn listed(names: &[String]) -> String {
    Vec::from_iter(names.iter().map(|name| format!("`{name}`"))).join(", ")
}

/// `suspects` are supplied tensors that may be to blame. `unset` are the weights that startup cannot give a value, with the reason.
pub(super) fn left_out(
    share: f64,
    open: &[&Gap],
    offered: &Offered,
    suspects: &[String],
    unset: (&[String], &str),
) -> String {
    let (mut roots, waiting): (Vec<&Gap>, Vec<&Gap>) = open.iter().partition(|gap| !gap.reason.is_empty());
    // With tensors for all that is to blame, the next node must stand in for itself.
    roots.extend(waiting.first().filter(|_| roots.iter().all(|gap| gap.is_closed || gap.outputs.is_empty())));
    let mut text = format!("{} of the ops were not measured", percent(share));
    if !roots.is_empty() {
        let ops = Vec::from_iter(roots.iter().map(|gap| (gap.name.clone(), gap.reason.as_str())));
        text += &format!(", since {}", cannot_run(&ops));
    }
    if !suspects.is_empty() {
        text += &format!(". The supplied {} may not fit, so check that first", listed(suspects));
    }
    let (closed, roots): (Vec<&Gap>, Vec<&Gap>) = roots.into_iter().partition(|gap| gap.is_closed);
    let describe = |(output, tensor): (&String, &String)| match output == tensor {
        true => format!("`{tensor}`"),
        false => format!("`{tensor}` (what `{output}` holds just after that op)"),
    };
    let pairs = roots.iter().flat_map(|gap| gap.outputs.iter().zip(&gap.tensors));
    let wanted = Vec::from_iter(pairs.filter(|(_, it)| !offered.contains_key(*it)).map(describe)).join(", ");
    if !wanted.is_empty() {
        let data = setting("data");
        text += &format!(
            ". Add to {data} what the program's own runtime computes in fp32 on the same rows for {wanted}"
        );
    }
    if !closed.is_empty() {
        let names = some_of(&Vec::from_iter(closed.iter().map(|gap| gap.name.as_str())));
        text += &format!(". No data can stand in for {names}, whose output is no plain tensor");
    }
    if let (names @ [_, ..], reason) = unset {
        text += &format!(". In startup, {reason}. Give {} with {}", listed(names), setting("weights"));
    }
    text
}

pub(super) fn stood_in(bridged: &[&Gap], hides_weights: bool) -> Option<String> {
    let names = Vec::from_iter(bridged.iter().map(|gap| gap.name.as_str()));
    let (it, verb) = if names.len() == 1 { ("it", "is") } else { ("them", "are") };
    let mut text =
        format!("the data stands in for {}, which cannot run and {verb} not measured", some_of(&names));
    if hides_weights {
        text +=
            &format!("; no gradient passes through {it}, so that part of the backward pass is not audited");
    }
    (!names.is_empty()).then_some(text)
}

fn supplied(names: &[String]) -> String {
    let names = Vec::from_iter(names.iter().map(|name| format!("`{name}`")));
    format!("the supplied {}", some_of(&Vec::from_iter(names.iter().map(String::as_str))))
}

pub(super) fn ran_on_nothing(empty: &[String]) -> Option<String> {
    let verb = if empty.len() == 1 { "is" } else { "are" };
    let text =
        format!("{} {verb} empty, so some ops ran on nothing, as in a branch not taken", supplied(empty));
    (!empty.is_empty()).then_some(text)
}

pub(super) fn empty_output(output: &str, empty: &[String]) -> String {
    format!("`{output}` would be measured on nothing; give rows that leave elements in {}", supplied(empty))
}

pub(super) fn no_backward(has_loss: bool) -> String {
    let why = match has_loss {
        true => "every weight lies before an op that cannot run",
        false => "the loss comes from an op that cannot run",
    };
    format!("only the forward pass is audited: {why}")
}
