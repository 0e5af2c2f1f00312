//! The axes that a value shares with the rows of a model's inputs.

use super::axes::{Axis, axes};
use crate::formats::onnx::Model;
use crate::formats::onnx::wire::ValueInfoProto;

impl Model {
    /// Each axis of the value that is declared with the symbol of an input's first axis, with that input.
    pub fn row_axes(&self, name: &str) -> Vec<(usize, &str)> {
        let symbols = |info: &ValueInfoProto| {
            let symbol = |axis| if let Axis::Symbol(symbol) = axis { Some(symbol) } else { None };
            Vec::from_iter(axes(info).into_iter().flatten().map(symbol))
        };
        let declared = self.graph.output.iter().chain(&self.graph.value_info).find(|it| it.name() == name);
        let shared = |(axis, symbol): (usize, Option<String>)| {
            let has_it =
                |input: &&ValueInfoProto| symbol.is_some() && symbols(input).first() == Some(&symbol);
            Some((axis, self.fed_inputs().find(has_it)?.name()))
        };
        declared.into_iter().flat_map(symbols).enumerate().filter_map(shared).collect()
    }
}
