//! Windows, Fourier transforms and mel filters. A transform is a product with its matrix.

use std::f64::consts::TAU;

use super::named_dtype;
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Contents, Value};
use crate::formats::onnx::import::nodes::Node;
use crate::ir::{DType, Tensor};

/// The most elements in a table: enough for a real transform of 4,096 samples.
const MOST_ELEMENTS: i64 = 1 << 25;

/// A constant matrix, from the element in each row and column.
fn table(
    graph: &mut Graph,
    dtype: DType,
    [rows, columns]: [i64; 2],
    element: impl Fn(i64, i64) -> f64,
) -> Outcome<Value> {
    if rows < 0 || columns < 0 || rows.max(1).saturating_mul(columns.max(1)) > MOST_ELEMENTS {
        return Err(format!("it needs a table of {rows} by {columns} numbers; use a shorter transform"));
    }
    let elements = (0..rows * columns).map(|at| element(at / columns, at % columns));
    let tensor = Tensor::from_values(dtype, &[rows as usize, columns as usize], elements);
    Ok(Value::of_tensor(
        &graph.fresh("constant"),
        tensor.map_err(|error| error.to_string())?,
        Contents::Constant,
    ))
}

/// A sum of cosines, with these weights for no turn, one turn and two.
pub(super) fn window(graph: &mut Graph, node: &Node, weights: [f64; 3]) -> Outcome<Value> {
    let (size, dtype) =
        (node.input(0)?.only(Value::ints)?, named_dtype(node, "output_datatype", DType::Fp32)?);
    let period = size as f64 - f64::from(node.int("periodic", 1) == 0);
    let window = table(graph, dtype, [1, size], |_, at| {
        let angle = TAU * at as f64 / period;
        weights[0] - weights[1] * libm::cos(angle) + weights[2] * libm::cos(2.0 * angle)
    })?;
    graph.reshape(&window, &[size.into()])
}

pub(super) fn hamming_window(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let [alpha, beta] = match node.model.opset {
        ..29 => [25.0 / 46.0, 21.0 / 46.0],
        _ => [node.float("alpha", 0.54), node.float("beta", 0.46)].map(f64::from),
    };
    window(graph, node, [alpha, beta, 0.0])
}

#[derive(Clone, Copy)]
struct Transform {
    length: i64,
    inverse: bool,
    /// The signal is real, and its spectrum stops at the middle.
    onesided: bool,
}

impl Transform {
    /// The last axis of `x` holds real numbers, or their real and imaginary parts.
    fn apply(self, graph: &mut Graph, x: &Value, axis: usize) -> Outcome<Value> {
        let (Self { length, inverse, onesided }, last) = (self, x.axis(-1)?);
        let parts = x.fixed_size(last)?;
        if axis == last || !(1..=2).contains(&parts) || !(1..=MOST_ELEMENTS).contains(&length) {
            return Err(format!(
                "`{}` must be a signal of some length, with 1 or 2 parts in its last axis",
                x.name
            ));
        }
        let half = length / 2 + 1;
        let (read, made, made_parts) = match (onesided, inverse) {
            (true, true) => (half, length, 1),
            (true, false) => (length, half, 2),
            _ => (length, length, 2),
        };
        let read = read.min(x.fixed_size(axis)?);
        let matrix = table(graph, x.dtype, [read * parts, made * made_parts], |row, column| {
            let (from, to) = (row / parts, column / made_parts);
            // A frequency of a real signal stands for its mirror image too.
            let copies = if onesided && inverse && from > 0 && 2 * from != length { 2.0 } else { 1.0 };
            let (turn, weight) =
                if inverse { (from * to, copies / length as f64) } else { (-from * to, 1.0) };
            // An imaginary part lies a quarter turn further on.
            weight * cosine(4 * turn + (row % parts - column % made_parts) * length, 4 * length)
        })?;
        let x = graph.slice(x, axis, Size::ZERO, read.into())?;
        let order = Vec::from_iter((0..last).filter(|&other| other != axis).chain([axis, last]));
        let x = graph.transpose(&x, &order)?;
        let outer = &x.shape[..last - 1];
        let rows = graph.reshape(&x, &[Size::product(outer)?, (read * parts).into()])?;
        let product = graph.matmul(&rows, &matrix, false)?;
        let result = graph.reshape(&product, &[outer, &[made.into(), made_parts.into()]].concat())?;
        graph.transpose(
            &result,
            &Vec::from_iter((0..axis).chain([last - 1]).chain(axis..last - 1).chain([last])),
        )
    }
}

/// The cosine of a fraction of a turn, exactly 0 where it should be.
fn cosine(numerator: i64, denominator: i64) -> f64 {
    let part = numerator.rem_euclid(denominator);
    if 4 * part % (2 * denominator) == denominator {
        0.0
    } else {
        libm::cos(TAU * part as f64 / denominator as f64)
    }
}

pub(super) fn fourier(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, inverse, onesided) = (node.input(0)?, node.flag("inverse"), node.flag("onesided"));
    let axis = match node.optional(2) {
        Some(axis) => axis.only(Value::ints)?,
        None => node.int("axis", if node.model.opset < 20 { 1 } else { -2 }),
    };
    let axis = x.axis(axis)?;
    let length = match node.optional(1) {
        Some(length) => length.only(Value::ints)?,
        None if inverse && onesided => (x.fixed_size(axis)? - 1).saturating_mul(2),
        None => x.fixed_size(axis)?,
    };
    Transform { length, inverse, onesided }.apply(graph, x, axis)
}

pub(super) fn short_time_fourier(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, step, window) = (node.input(0)?, node.input(1)?.only(Value::ints)?, node.optional(2));
    let length = match (node.optional(3), window) {
        (Some(length), _) => length.only(Value::ints)?,
        (None, Some(window)) => window.fixed_size(0)?,
        (None, None) => x.fixed_size(1)?,
    };
    let samples = x.fixed_size(1)?;
    if x.rank() != 3 || step < 1 || !(1..=samples).contains(&length) {
        return Err(format!(
            "`{}` must be a batch of signals that hold a frame, and the step positive",
            x.name
        ));
    }
    let starts = graph.range(Size::ZERO, ((samples - length) / step + 1).into(), step)?;
    let (starts, offsets) = (graph.unsqueeze(&starts, 1)?, graph.range(Size::ZERO, length.into(), 1)?);
    let cells = graph.add(&starts, &offsets)?;
    let mut frames = graph.gather(x, 1, &cells)?;
    if let Some(window) = window {
        let window = graph.reshape(window, &[length.into(), Size::ONE])?;
        frames = graph.mul(&frames, &window)?;
    }
    Transform { length, inverse: false, onesided: node.int("onesided", 1) != 0 }.apply(graph, &frames, 2)
}

/// Triangles whose corners lie evenly on the mel scale, each moved down to a whole frequency bin.
pub(super) fn mel_filters(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let [filters, length, rate, low, high] =
        [0, 1, 2, 3, 4].map(|position| node.input(position)?.only(Value::reals));
    let (filters, length, rate) = (filters?, length?, rate?);
    let [low, high] = [low?, high?].map(|hertz| libm::log1p(hertz / 700.0));
    let corner = |number: i64| {
        let hertz = 700.0 * libm::expm1(low + (high - low) * number as f64 / (filters + 2.0));
        ((length + 1.0) * hertz / rate).floor()
    };
    let shape = [length as i64 / 2 + 1, filters as i64];
    table(graph, named_dtype(node, "output_datatype", DType::Fp32)?, shape, |bin, filter| {
        let (bin, [left, top, right]) = (bin as f64, [0, 1, 2].map(|side| corner(filter + side)));
        if bin == top {
            1.0
        } else {
            (if bin < top { (bin - left) / (top - left) } else { (right - bin) / (right - top) }).max(0.0)
        }
    })
}
