//! `Einsum`, as transposes, sums and matrix products from left to right.

use super::{Node, Rule, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::Value;

pub(super) const RULES: &[Rule] = &[one("Einsum", "equation", einsum)];

/// Letters are their own codes. The axes of an ellipsis count down from here, from the last one.
const ELLIPSIS_END: u8 = b'A';

/// A tensor with a label for each axis.
struct Term {
    value: Value,
    labels: Vec<u8>,
}

fn einsum(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let equation = node.text("equation", "").replace(' ', "");
    let refused = || node.unsupported("equation");
    let (left, right) =
        equation.split_once("->").map_or((&equation[..], None), |(left, right)| (left, Some(right)));
    let mut terms = Vec::new();
    for (position, text) in left.split(',').enumerate() {
        let value = node.input(position)?.clone();
        let hidden = value.rank().saturating_sub(text.replace("...", "").len());
        let labels =
            labels(text, hidden).filter(|labels| labels.len() == value.rank()).ok_or_else(refused)?;
        terms.push(Term { value, labels });
    }
    let uses = |label: &u8| terms.iter().filter(|term| term.labels.contains(label)).count();
    let hidden = (0..ELLIPSIS_END).filter(|label| uses(label) > 0).count();
    let output = match right {
        Some(text) => {
            labels(text, hidden).filter(|it| it.iter().all(|label| uses(label) > 0)).ok_or_else(refused)?
        }
        None => {
            (0..=b'z').filter(|label| uses(label) == 1 || *label < ELLIPSIS_END && uses(label) > 0).collect()
        }
    };
    terms.reverse();
    let mut result = terms.pop().ok_or_else(refused)?;
    while let Some(next) = terms.pop() {
        let later = terms.iter().flat_map(|term| &term.labels).chain(&output);
        result = contract(graph, result, next, &Vec::from_iter(later.copied()))?;
    }
    let result = result.summed(graph, &output)?;
    graph.transpose(&result.value, &result.axes(&output))
}

/// `None` if the text is malformed or repeats a label, which asks for a diagonal.
fn labels(text: &str, hidden: usize) -> Option<Vec<u8>> {
    let (before, after, hidden) = text.split_once("...").map_or((text, "", 0), |(a, b)| (a, b, hidden as u8));
    let labels =
        Vec::from_iter(before.bytes().chain(ELLIPSIS_END - hidden..ELLIPSIS_END).chain(after.bytes()));
    let are_letters = before.bytes().chain(after.bytes()).all(|label| label.is_ascii_alphabetic());
    (are_letters && (1..labels.len()).all(|end| !labels[..end].contains(&labels[end]))).then_some(labels)
}

impl Term {
    fn axes(&self, labels: &[u8]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    fn sizes(&self, labels: &[u8]) -> Vec<Size> {
        self.axes(labels).into_iter().map(|axis| self.value.shape[axis]).collect()
    }

    /// Sums the axes that are not `kept`.
    fn summed(self, graph: &mut Graph, kept: &[u8]) -> Outcome<Self> {
        let (labels, dropped): (Vec<u8>, Vec<u8>) =
            self.labels.iter().partition(|label| kept.contains(label));
        Ok(Self { value: graph.reduce("reduce_sum", &self.value, &self.axes(&dropped), false)?, labels })
    }

    /// A stack of matrices.
    fn matrices(&self, graph: &mut Graph, stack: &[u8], rows: &[u8], columns: &[u8]) -> Outcome<Value> {
        let moved = graph.transpose(&self.value, &self.axes(&[stack, rows, columns].concat()))?;
        let matrix = vec![Size::product(&self.sizes(rows))?, Size::product(&self.sizes(columns))?];
        graph.reshape(&moved, &[self.sizes(stack), matrix].concat())
    }
}

/// Multiplies two terms, and sums over the labels that are not `kept`.
fn contract(graph: &mut Graph, x: Term, y: Term, kept: &[u8]) -> Outcome<Term> {
    let x = x.summed(graph, &[kept, &y.labels].concat())?;
    let y = y.summed(graph, &[kept, &x.labels].concat())?;
    let (shared, rows): (Vec<u8>, Vec<u8>) = x.labels.iter().partition(|label| y.labels.contains(label));
    let (stack, inner): (Vec<u8>, Vec<u8>) = shared.iter().partition(|label| kept.contains(label));
    let columns = Vec::from_iter(y.labels.iter().copied().filter(|label| !shared.contains(label)));
    if x.sizes(&inner) != y.sizes(&inner) {
        return Err("the axes that it sums over differ in size".to_owned());
    }
    let (left, right) =
        (x.matrices(graph, &stack, &rows, &inner)?, y.matrices(graph, &stack, &inner, &columns)?);
    let product = graph.matmul(&left, &right, false)?;
    let shape = [&product.shape[..stack.len()], &x.sizes(&rows), &y.sizes(&columns)].concat();
    Ok(Term { value: graph.reshape(&product, &shape)?, labels: [stack, rows, columns].concat() })
}
