//! Works out the small tensors that follow from shapes and constants alone, such as the sizes of a reshape.

use super::work::Task;
use crate::collections::HashMap;
use crate::ir::{DType, Tensor};
use crate::kernel::{Access, Affine, Buffer, BufferId, Kernel, Loop, Node, Scalar, Ty, View};

/// Larger loops and buffers hold no sizes, and are not worth evaluating.
const MOST_ELEMENTS: usize = 256;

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
            .map(|point| self.get(view.buffer, view.dtype, locate(&at, &view.shape, point)))
            .collect()
    }

    fn get(&self, buffer: BufferId, dtype: DType, place: usize) -> Option<Scalar> {
        self.elements.get(&(buffer, place)).map(|value| value.convert(Ty::of(dtype)))
    }

    fn run(&mut self, body: &Loop) -> Option<()> {
        let points: usize = body.shape.iter().product();
        for point in 0..Some(points).filter(|&points| points <= MOST_ELEMENTS)? {
            let place = |at: &Affine| locate(at, &body.shape, point);
            let load = |from: &Access, past: usize| self.get(from.buffer, from.dtype, place(&from.at) + past);
            let mut values: Vec<Scalar> = Vec::new();
            for node in &body.nodes {
                values.push(match *node {
                    Node::Const(value) => value,
                    Node::Load(ref from) => load(from, 0)?,
                    Node::Lookup { ref from, index, stride, count } => {
                        load(from, values[index].to_int().min(count as i64 - 1).max(0) as usize * stride)?
                    }
                    Node::Position(ref at) => Scalar::Int(place(at) as i64),
                    Node::Unary(op, x) => values[x].unary(op),
                    Node::Binary(op, x, y) => values[x].binary(op, values[y]),
                    Node::Select(test, yes, no) => values[if values[test].is_true() { yes } else { no }],
                    Node::Convert(ty, x) => values[x].convert(ty),
                    Node::Round(dtype, x) => values[x].round(dtype),
                    Node::Random { .. } | Node::Reduce(..) => return None,
                });
            }
            for store in &body.stores {
                let value = values[store.value].round(store.to.dtype);
                self.elements.insert((store.to.buffer, place(&store.to.at)), value);
            }
        }
        Some(())
    }
}

/// Where `at` leads from the point of `shape` with this row-major position.
fn locate(at: &Affine, shape: &[usize], mut point: usize) -> usize {
    let mut place = at.offset;
    for (size, stride) in shape.iter().zip(&at.strides).rev() {
        place += point % size * stride;
        point /= size;
    }
    place
}
