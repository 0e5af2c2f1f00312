//! Works out the small tensors that follow from shapes and constants alone, such as the sizes of a reshape.

use super::work::Task;
use crate::collections::HashMap;
use crate::ir::{DType, Tensor};
use crate::kernel::{Access, Affine, Buffer, BufferId, Kernel, Loop, Node, Reduce, Scalar, Ty, View};

/// Larger loops and buffers hold no sizes, and are not worth evaluating.
const MOST_ELEMENTS: usize = 256;
/// The same for a list of integers, such as the range that a loop runs over.
const LONGEST_LIST: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Known {
    elements: HashMap<(BufferId, usize), Scalar>,
    buffers_seen: usize,
    tasks_seen: usize,
}

impl Known {
    /// Takes in the buffers and tasks that have been appended since the last call.
    pub fn catch_up(&mut self, buffers: &[Buffer], tasks: &[Task]) {
        for (index, buffer) in buffers.iter().enumerate().skip(self.buffers_seen) {
            let bytes = buffer.constant.as_ref().filter(|_| buffer.len <= MOST_ELEMENTS);
            let tensor = bytes.map(|bytes| Tensor::from_bytes(buffer.dtype, &[buffer.len], bytes.clone()));
            if let Some(Ok(tensor)) = tensor {
                let places = tensor.values().enumerate();
                self.elements.extend(places.map(|(at, value)| ((BufferId(index), at), Scalar::F64(value))));
            }
        }
        for task in &tasks[self.tasks_seen..] {
            if let Kernel::Loop(body) = &task.kernel {
                self.run(body);
            }
        }
        (self.buffers_seen, self.tasks_seen) = (buffers.len(), tasks.len());
    }

    /// The elements of `view` in row-major order, unless one depends on data, state or chance.
    pub fn values(&self, view: &View) -> Option<Vec<Scalar>> {
        let at = Affine { offset: view.offset, strides: view.strides.clone() };
        (0..view.len())
            .map(|point| self.get(view.buffer, view.dtype, at.locate(&view.shape, point)))
            .collect()
    }

    fn get(&self, buffer: BufferId, dtype: DType, place: usize) -> Option<Scalar> {
        self.elements.get(&(buffer, place)).map(|value| value.convert(Ty::of(dtype)))
    }

    fn run(&mut self, body: &Loop) -> Option<()> {
        let is_list = body.shape.len() == 1 && body.stores.iter().all(|store| !store.to.dtype.is_float());
        let most = if is_list { LONGEST_LIST } else { MOST_ELEMENTS };
        let points = Some(body.shape.iter().product()).filter(|&points: &usize| points <= most)?;
        // For each node, its value at each point.
        let mut values: Vec<Vec<Scalar>> = Vec::new();
        for node in &body.nodes {
            values.push(match *node {
                Node::Reduce(op, x) => reduced(body, op, &values[x]),
                _ => (0..points)
                    .map(|point| self.evaluate(body, node, &values, point))
                    .collect::<Option<_>>()?,
            });
        }
        for store in &body.stores {
            for (point, value) in values[store.value].iter().enumerate() {
                let place = store.to.at.locate(&body.shape, point);
                self.elements.insert((store.to.buffer, place), value.round(store.to.dtype));
            }
        }
        Some(())
    }

    fn evaluate(&self, body: &Loop, node: &Node, values: &[Vec<Scalar>], point: usize) -> Option<Scalar> {
        let (place, value) = (|at: &Affine| at.locate(&body.shape, point), |node: usize| values[node][point]);
        let load = |from: &Access, past: usize| self.get(from.buffer, from.dtype, place(&from.at) + past);
        Some(match *node {
            Node::Const(value) => value,
            Node::Load(ref from) => load(from, 0)?,
            Node::Lookup { ref from, index, stride, count } => {
                load(from, value(index).to_int().min(count as i64 - 1).max(0) as usize * stride)?
            }
            Node::Position(ref at) => Scalar::Int(place(at) as i64),
            Node::Unary(op, x) => value(x).unary(op),
            Node::Binary(op, x, y) => value(x).binary(op, value(y)),
            Node::Select(test, yes, no) => value(if value(test).is_true() { yes } else { no }),
            Node::Convert(ty, x) => value(x).convert(ty),
            Node::Round(dtype, x) => value(x).round(dtype),
            Node::Random { .. } | Node::Reduce(..) => return None,
        })
    }
}

/// For each point of a loop, the reduction of `terms` over its row.
fn reduced(body: &Loop, op: Reduce, terms: &[Scalar]) -> Vec<Scalar> {
    let strides = View::dense(BufferId(0), DType::Bool, &body.shape).strides.into_iter().zip(&body.reduced);
    let rows = Affine {
        offset: 0,
        strides: strides.map(|(stride, &folds)| if folds { 0 } else { stride }).collect(),
    };
    let row = |point: usize| rows.locate(&body.shape, point);
    let mut totals = Vec::from_iter(terms.iter().map(|term| op.identity(term.ty())));
    for (point, &term) in terms.iter().enumerate() {
        totals[row(point)] = totals[row(point)].binary(op.binary(), term);
    }
    (0..terms.len()).map(|point| totals[row(point)]).collect()
}
