//! Spells the nodes of an attention's loop for one query and one key.
//!
//! In an epilogue, a position of either side takes the place of the query, and a feature that of the key.

use super::super::{Argument, syntax};
use super::online::source;
use super::writer::Writer;
use crate::kernel::{Access, Affine, Loop, Node, NodeId, Unary};

/// The nodes whose values are at hand, each with the C++ for it.
pub(super) type Known = Vec<(NodeId, String)>;

impl Writer<'_> {
    /// Declares `vn` for each of the roots. The code around it has `batch`, `query` and `key`, and the products as
    /// elements `[n][i]` of their fragments.
    pub(super) fn evaluate(&mut self, body: &Loop, roots: &[NodeId], known: &Known) {
        let types = body.types();
        let given = |id: NodeId| known.iter().find(|(known, _)| *known == id).map(|(_, text)| text.clone());
        let sources = Vec::from_iter(
            (0..types.len()).map(|id| if given(id).is_some() { id } else { source(body, id) }),
        );
        let mut needed = vec![false; types.len()];
        roots.iter().for_each(|&root| needed[root] = true);
        for id in (0..types.len()).rev() {
            if needed[id] && sources[id] != id {
                needed[sources[id]] = true;
            } else if needed[id] && given(id).is_none() {
                body.nodes[id].operands().for_each(|operand| needed[operand] = true);
            }
        }
        for id in (0..needed.len()).filter(|&id| needed[id]) {
            let same = (sources[id] != id).then(|| format!("v{}", sources[id]));
            let value = given(id).or(same).unwrap_or_else(|| self.value(body, id));
            self.code.line(format!("const {} v{id} = {value};", syntax::value_type(types[id])));
        }
    }

    fn value(&mut self, body: &Loop, id: NodeId) -> String {
        let (node, name) = (&body.nodes[id], |id: NodeId| format!("v{id}"));
        match *node {
            Node::Load(ref from) => match self.parts.product_of(from) {
                Some(index) => syntax::round(from.dtype, &format!("product{index}[n][i]")),
                None => format!("widen(*({}))", self.element(body, from)),
            },
            Node::Lookup { ref from, index, stride, count } => {
                format!("widen(*({} + clamp_index(v{index}, {count}) * {stride}))", self.element(body, from))
            }
            Node::Position(ref at) => format!("{}ll + {}", at.offset, self.distance(body, at)),
            Node::Random { key, stream, ref position } => {
                let stream = self.code.argument(Argument::Number(stream as usize));
                format!(
                    "uniform(v{key}, {stream}, {}ll + {})",
                    position.offset,
                    self.distance(body, position)
                )
            }
            Node::Unary(Unary::Exp, a) if body.reduced.contains(&true) => format!("quick_exp(v{a})"),
            _ => syntax::operation(node, name),
        }
    }

    pub(super) fn element(&mut self, body: &Loop, access: &Access) -> String {
        let start = self.lowering.address(access.buffer, access.dtype, access.at.offset);
        format!(
            "{} + {}",
            self.code.pointer(syntax::element(access.dtype), start),
            self.distance(body, &access.at)
        )
    }

    /// How far the point lies from the loop's first. Its axes before the keys split up the batch and the queries.
    pub(super) fn distance(&self, body: &Loop, at: &Affine) -> String {
        let (shape, queries) =
            (&body.shape, body.len() / body.shape[body.shape.len() - 1] / self.parts.attention.shape()[0]);
        let (last, mut terms, mut inner) = (shape.len() - 1, Vec::new(), 1);
        for axis in (0..last).rev() {
            let (size, stride) = (shape[axis], at.strides[axis]);
            let (index, divisor) = match inner {
                _ if inner % queries == 0 => ("(Index)batch".to_owned(), inner / queries),
                _ if queries % (inner * size) == 0 => ("(Index)query".to_owned(), inner),
                _ => (format!("((Index)batch * {queries}u + query)"), inner),
            };
            let is_whole = size == queries && inner == 1 || axis == 0;
            let wrap = if is_whole { String::new() } else { format!(" % {size}u") };
            terms.extend((stride != 0).then(|| format!("{index} / {divisor}u{wrap} * {stride}u")));
            inner *= size;
        }
        terms.push(format!("(Index)key * {}u", at.strides[last]));
        format!("({})", terms.join(" + "))
    }
}
