//! The arithmetic of one step, between its matrix products.

use super::activation::Activation;
use crate::kernel::Expr;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Plain,
    /// Its gates are reset, update and candidate.
    Gru {
        /// The reset gate multiplies the state before the candidate's product, not the product's result.
        resets_first: bool,
    },
    /// Its gates are input, forget, candidate and output.
    Lstm {
        /// The forget gate is 1 minus the input gate.
        coupled: bool,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Cell {
    pub kind: Kind,
    /// The largest magnitude that a gate's activation sees.
    pub clip: Option<f64>,
}

impl Cell {
    pub fn gates(self) -> usize {
        match self.kind {
            Kind::Plain => 1,
            Kind::Gru { .. } => 3,
            Kind::Lstm { .. } => 4,
        }
    }

    /// The hidden state, and for an LSTM the cell state.
    pub fn states(self) -> usize {
        if matches!(self.kind, Kind::Lstm { .. }) { 2 } else { 1 }
    }

    pub fn resets_first(self) -> bool {
        self.kind == Kind::Gru { resets_first: true }
    }

    /// How many gates take their product with the hidden state itself.
    pub fn direct_gates(self) -> usize {
        self.gates() - usize::from(self.resets_first())
    }
}

/// One step of one cell.
pub(super) struct Step<'a> {
    pub cell: Cell,
    pub activations: &'a [Activation],
    /// For each gate, its products and biases added up. A GRU's candidate has two: from the input, and from the state.
    pub sums: Vec<Expr>,
    /// The state before the step.
    pub before: Vec<Expr>,
    /// What the cell state is multiplied by for the input, forget and output gates.
    pub peepholes: Option<[Expr; 3]>,
}

/// The gradients of what a [`Step`] holds.
pub(super) struct Slopes {
    pub sums: Vec<Expr>,
    /// Without what reaches the hidden state through its product.
    pub before: Vec<Expr>,
    pub peepholes: Vec<Expr>,
}

/// A value, and its slope with respect to the sum that it came from.
type Gate = (Expr, Expr);

impl Step<'_> {
    fn gate(&self, activation: usize, sum: Expr) -> Gate {
        let activation = self.activations[activation];
        let Some(clip) = self.cell.clip else { return activation.at(&sum) };
        let (value, slope) = activation.at(&sum.max(-clip).min(clip));
        (value, sum.abs().lt(clip).select(slope, 0.0))
    }

    /// The hidden state times a GRU's reset gate. It needs only the first sum.
    pub fn reset_state(&self) -> Expr {
        self.gate(0, self.sums[0].clone()).0 * &self.before[0]
    }

    fn gru_gates(&self) -> [Gate; 3] {
        let [reset, update] = [0, 1].map(|gate| self.gate(0, self.sums[gate].clone()));
        let recalled = if self.cell.resets_first() { self.sums[3].clone() } else { &reset.0 * &self.sums[3] };
        [reset, update, self.gate(1, &self.sums[2] + recalled)]
    }

    /// The gates, and the new cell state.
    fn lstm_gates(&self, coupled: bool) -> ([Gate; 4], Expr) {
        let peeping = |gate: usize, hole: usize, state: &Expr| match &self.peepholes {
            Some(holes) => self.gate(0, &self.sums[gate] + &holes[hole] * state),
            None => self.gate(0, self.sums[gate].clone()),
        };
        let (old, candidate) = (&self.before[1], self.gate(1, self.sums[2].clone()));
        let input = peeping(0, 0, old);
        let forget = if coupled { (1.0 - &input.0, -input.1.clone()) } else { peeping(1, 1, old) };
        let new = &forget.0 * old + &input.0 * &candidate.0;
        ([input, forget, candidate, peeping(3, 2, &new)], new)
    }

    /// The state after the step.
    pub fn after(&self) -> Vec<Expr> {
        match self.cell.kind {
            Kind::Plain => vec![self.gate(0, self.sums[0].clone()).0],
            Kind::Gru { .. } => {
                let [_, (update, _), (candidate, _)] = self.gru_gates();
                vec![(1.0 - &update) * candidate + update * &self.before[0]]
            }
            Kind::Lstm { coupled } => {
                let ([.., (output, _)], new) = self.lstm_gates(coupled);
                vec![output * self.activations[2].at(&new).0, new]
            }
        }
    }

    /// The chain rule, from the gradients of [`Self::after`] and, if the cell uses it, of [`Self::reset_state`].
    pub fn slopes(&self, after: &[Expr], reset_state: Option<Expr>) -> Slopes {
        let (hidden, zero) = (&after[0], Expr::from(0.0).to(after[0].ty()));
        let (sums, before, peepholes) = match self.cell.kind {
            Kind::Plain => (vec![hidden * self.gate(0, self.sums[0].clone()).1], vec![zero], Vec::new()),
            Kind::Gru { .. } => {
                let [reset, update, candidate] = self.gru_gates();
                let (old, kept) = (&self.before[0], hidden * &update.0);
                let of_candidate = hidden * (1.0 - &update.0) * candidate.1;
                let of_update = hidden * (old - candidate.0) * update.1;
                let (of_reset, recalled, kept) = match reset_state {
                    Some(grad) => (&grad * old, of_candidate.clone(), kept + grad * reset.0),
                    None => (&of_candidate * &self.sums[3], &of_candidate * reset.0, kept),
                };
                (vec![of_reset * reset.1, of_update, of_candidate, recalled], vec![kept], Vec::new())
            }
            Kind::Lstm { coupled } => {
                let ([input, forget, candidate, output], new) = self.lstm_gates(coupled);
                let peeped = |total: Expr, hole: usize, grad: &Expr| match &self.peepholes {
                    Some(holes) => total + grad * &holes[hole],
                    None => total,
                };
                let (old, (shown, slope)) = (&self.before[1], self.activations[2].at(&new));
                let of_output = hidden * shown * output.1;
                let of_new = peeped(&after[1] + hidden * output.0 * slope, 2, &of_output);
                let (of_input, of_forget) = (&of_new * candidate.0 * input.1, &of_new * old * forget.1);
                let (of_input, of_forget) =
                    if coupled { (of_input + of_forget, zero.clone()) } else { (of_input, of_forget) };
                let of_old = peeped(peeped(&of_new * forget.0, 0, &of_input), 1, &of_forget);
                let peepholes = vec![&of_input * old, &of_forget * old, &of_output * new];
                let of_candidate = of_new * input.0 * candidate.1;
                (vec![of_input, of_forget, of_candidate, of_output], vec![zero, of_old], peepholes)
            }
        };
        Slopes { sums, before, peepholes }
    }
}
