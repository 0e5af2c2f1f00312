//! `Einsum`, in the form that Paddle's op takes too: two operands at a time, small letters and a stated result.

use std::collections::BTreeSet;

use super::{Node, Rule, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::Value;
use crate::ir::Op;

pub(super) const RULES: &[Rule] = &[one("Einsum", "equation", einsum)];

fn letters(text: &str) -> BTreeSet<char> {
    text.chars().filter(char::is_ascii_alphabetic).collect()
}

/// A term with the ellipsis of `text`, if it has one, and those of its letters that are `kept`.
fn term_of(text: &str, kept: impl Fn(&char) -> bool) -> String {
    let ellipsis = if text.contains("...") { "..." } else { "" };
    ellipsis.chars().chain(letters(text).into_iter().filter(kept)).collect()
}

fn einsum(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let equation = node.text("equation", "").replace(' ', "");
    let (left, result) = match equation.split_once("->") {
        Some((left, result)) => (left, result.to_owned()),
        None => (&*equation, term_of(&equation, |&letter| equation.matches(letter).count() == 1)),
    };
    let terms = Vec::from_iter(left.split(','));
    if terms.len() != node.inputs.len() {
        return Err(node.unsupported("equation"));
    }
    let (mut value, mut term) = (node.input(0)?.clone(), terms[0].to_owned());
    if terms.len() == 1 {
        return step(graph, &format!("{term}->{result}"), &[&value]);
    }
    for (position, next) in terms.iter().enumerate().skip(1) {
        let (pair, later) = (format!("{term},{next}"), terms[position + 1..].concat() + &result);
        let is_last = position + 1 == terms.len();
        let other = node.input(position)?;
        let operands = [
            stretched(graph, (&term, &value), (next, other))?,
            stretched(graph, (next, other), (&term, &value))?,
        ];
        term = if is_last { result.clone() } else { term_of(&pair, |&letter| later.contains(letter)) };
        value = step(graph, &format!("{pair}->{term}"), &operands.each_ref())?;
    }
    Ok(value)
}

/// The letters of a term, each with its axis.
fn axes(term: &str, rank: usize) -> impl Iterator<Item = (char, usize)> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    before.chars().zip(0..rank).chain(after.chars().rev().zip((0..rank).rev()))
}

/// Repeats each lettered axis of size 1 to its size in the other operand, since Paddle broadcasts only ellipses.
fn stretched(graph: &mut Graph, (term, value): (&str, &Value), other: (&str, &Value)) -> Outcome<Value> {
    let mut shape = value.shape.clone();
    for (letter, axis) in axes(term, value.rank()).filter(|(_, axis)| value.shape[*axis] == Size::ONE) {
        let found = axes(other.0, other.1.rank()).find(|(own, _)| *own == letter);
        shape[axis] = found.map_or(Size::ONE, |(_, axis)| other.1.shape[axis]);
    }
    graph.expand(value, &shape)
}

fn step(graph: &mut Graph, equation: &str, operands: &[&Value]) -> Outcome<Value> {
    let used = letters(equation);
    let mut spare = ('a'..='z').filter(|letter| !used.contains(letter));
    let capitals = used.iter().filter(|letter| letter.is_ascii_uppercase());
    let equation = capitals
        .zip(&mut spare)
        .fold(equation.to_owned(), |text, (&capital, small)| text.replace(capital, &small.to_string()));
    let inputs = Vec::from_iter(operands.iter().map(|&operand| ("Operands", operand)));
    graph.emit(Op::new("einsum").attr("equation", equation.as_str()), &inputs)
}
