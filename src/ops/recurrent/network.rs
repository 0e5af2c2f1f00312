//! What the attributes of a recurrent op describe, and the shapes that follow.

use super::activation::Activation;
use super::cell::{Cell, Kind};
use crate::ir::{Attr, DType, TensorType};
use crate::ops::rules::merged;
use crate::ops::{Call, Infer, OpResult};

/// Layers of cells. Each direction of each layer is a *sweep*; they are numbered layer by layer.
#[derive(Clone, PartialEq)]
pub(super) struct Network {
    pub cell: Cell,
    /// The activations of each direction.
    pub activations: Vec<Vec<Activation>>,
    pub layers: usize,
    pub hidden: usize,
    /// The first direction runs from the last step to the first.
    pub reverse: bool,
    /// The share of each layer's output that the next does not see.
    pub dropout: f64,
}

impl Network {
    pub fn of(cx: &Call) -> OpResult<Self> {
        use Activation::{Relu, Sigmoid, Tanh};
        let is_general = cx.def.default_attr("activations").is_some();
        let (kind, usual) = match cx.choice("mode", &["LSTM", "GRU", "RNN_TANH", "RNN_RELU"])? {
            "LSTM" => {
                (Kind::Lstm { coupled: is_general && cx.flag("input_forget") }, vec![Sigmoid, Tanh, Tanh])
            }
            "GRU" => (
                Kind::Gru { resets_first: is_general && !cx.flag("linear_before_reset") },
                vec![Sigmoid, Tanh],
            ),
            "RNN_TANH" => (Kind::Plain, vec![Tanh]),
            _ => (Kind::Plain, vec![Relu]),
        };
        let count = |attr: &str| {
            let count = usize::try_from(cx.int(attr)).ok().filter(|count| (1..=1 << 28).contains(count));
            count.ok_or_else(|| format!("`{attr}` cannot be {}; give a number from 1 to 2^28", cx.int(attr)))
        };
        let directions = 1 + usize::from(cx.flag("is_bidirec"));
        let listed = listed_activations(cx)?;
        let activations = match listed.len() {
            0 => vec![usual; directions],
            count if count == usual.len() * directions => listed.chunks(usual.len()).map(Vec::from).collect(),
            _ => return Err(format!("`activations` must list {} for each direction", usual.len())),
        };
        let clip = if is_general { cx.float_in("clip", 0.0..=f64::INFINITY)? } else { 0.0 };
        let dropout = cx.float_in("dropout_prob", 0.0..=1.0)?;
        Ok(Self {
            cell: Cell { kind, clip: (clip > 0.0).then_some(clip) },
            activations,
            layers: count("num_layers")?,
            hidden: count("hidden_size")?,
            reverse: is_general && cx.flag("reverse"),
            dropout: if cx.flag("is_test") { 0.0 } else { dropout },
        })
    }

    pub fn directions(&self) -> usize {
        self.activations.len()
    }

    pub fn sweeps(&self) -> usize {
        self.layers * self.directions()
    }

    /// The places in `WeightList` of a sweep's input and hidden matrices, and then of their biases.
    pub fn weights_of(&self, sweep: usize) -> [usize; 4] {
        let (matrices, biases) = (2 * sweep, 2 * (self.sweeps() + sweep));
        [matrices, matrices + 1, biases, biases + 1]
    }

    /// Checks the inputs, and returns the types of `Out` and of each variable in `State`.
    pub fn results(&self, cx: &Infer) -> OpResult<(TensorType, TensorType)> {
        let x = cx.floating("Input")?;
        let &[steps, mut batch, features] = &x.shape[..] else {
            return Err(cx.about("Input", "the axes must be time, batch and features; reshape it"));
        };
        let (hidden, sweeps) = (self.hidden as i64, self.sweeps());
        let (rows, width) = (self.cell.gates() as i64 * hidden, self.directions() as i64 * hidden);
        let ty = |shape: &[i64]| TensorType::new(x.dtype, shape);
        let given = cx.op.inputs.get("WeightList").len();
        if given != 4 * sweeps {
            return Err(format!(
                "`WeightList` has {given} variables, and needs {}: \
                 two matrices for each layer and direction, then two biases for each",
                4 * sweeps
            ));
        }
        let matrices = (0..sweeps).flat_map(|sweep| {
            [ty(&[rows, if sweep < self.directions() { features } else { width }]), ty(&[rows, hidden])]
        });
        cx.expect_all("WeightList", &Vec::from_iter(matrices.chain(vec![ty(&[rows]); 2 * sweeps])))?;
        if cx.has_input("Peephole") {
            if !matches!(self.cell.kind, Kind::Lstm { .. }) {
                return Err("only an LSTM has peepholes; leave the slot `Peephole` empty".to_owned());
            }
            cx.expect_all("Peephole", &vec![ty(&[3, hidden]); sweeps])?;
        }
        let stated = cx.optional("PreState").and_then(|state| merged(*state.shape.get(1)?, batch));
        batch = stated.unwrap_or(batch);
        let state = ty(&[sweeps as i64, batch, hidden]);
        cx.expect_all("PreState", &vec![state.clone(); self.cell.states()])?;
        if cx.has_input("SequenceLength") {
            cx.expect("SequenceLength", &TensorType::new(cx.indices("SequenceLength")?.dtype, [batch]))?;
        }
        Ok((ty(&[steps, batch, width]), state))
    }

    /// The type of `Reserve`, which holds the dropout mask after each layer but the last.
    pub fn masks(&self, out: &TensorType) -> TensorType {
        let count = if self.dropout > 0.0 { self.layers as i64 - 1 } else { 0 };
        TensorType::new(DType::Uint8, [&[count], &out.shape[..]].concat())
    }
}

/// Those in the attribute `activations`. Each takes the next alpha and beta if it has a use for them.
fn listed_activations(cx: &Call) -> OpResult<Vec<Activation>> {
    let attr = |name: &str| cx.op.attrs.get(name)?.converted_like(cx.def.default_attr(name)?);
    let numbers = |name: &str| match attr(name) {
        Some(Attr::Floats(numbers)) => numbers.into_iter(),
        _ => Vec::new().into_iter(),
    };
    let Some(Attr::Strs(names)) = attr("activations") else { return Ok(Vec::new()) };
    let (mut alphas, mut betas) = (numbers("activation_alpha"), numbers("activation_beta"));
    names.iter().map(|name| Activation::named(name, &mut alphas, &mut betas)).collect()
}

impl Infer<'_> {
    /// A list slot has tensors of these types.
    pub(super) fn expect_all(&self, slot: &str, expected: &[TensorType]) -> OpResult {
        let (names, types) = (self.op.inputs.get(slot), self.inputs(slot));
        if (names.len(), types.len()) != (expected.len(), expected.len()) {
            return Err(format!("the input slot `{slot}` needs {} tensors", expected.len()));
        }
        let mut given = names.iter().zip(types).zip(expected);
        match given.find(|((_, ty), expected)| ty.dtype != expected.dtype || !ty.shape_agrees(expected)) {
            Some(((name, ty), expected)) => Err(format!("`{name}` ({ty}) in `{slot}` should be {expected}")),
            None => Ok(()),
        }
    }
}
