//! Backpropagation through time. Only the state's gradient is taken step by step; those of the input and
//! the weights are one product each, over all steps.

use super::cell::Kind;
use super::forward::{Saved, Unrolled, masked, part, product, store};
use super::network::Network;
use crate::kernel::{Emitter, Expr, View};
use crate::ops::matmul::{contract, transpose};
use crate::ops::{Lower, OpResult};

/// What one sweep's steps leave, with one row for each step of each sequence.
struct Rows {
    /// The gradients of the gates' products with the input.
    of_input: View,
    /// Those of their products with the state. Only a GRU's differ.
    of_state: View,
    /// The hidden state before the step.
    states: View,
    /// That state times the reset gate, where a product takes it.
    reset_states: View,
    /// `[rows, 3, hidden]`.
    of_peepholes: View,
}

struct Pass<'a> {
    unrolled: &'a Unrolled,
    /// The gradients of `State`.
    of_last: Vec<View>,
    /// Where those of `PreState`, `WeightList` and `Peephole` go.
    of_initial: Vec<View>,
    of_weights: Vec<View>,
    of_peepholes: Vec<View>,
}

pub(super) fn lower(cx: &mut Lower) -> OpResult {
    let (network, masks) = (Network::of(cx)?, cx.optional("Reserve"));
    let unrolled = Unrolled::of(cx, network, masks.clone())?;
    let trace = unrolled.trace(cx.emit, masks.as_ref());
    let mut alike =
        |views: &[View]| Vec::from_iter(views.iter().map(|it| cx.emit.alloc(it.dtype, &it.shape)));
    let [of_initial, of_weights, of_peepholes] =
        [&unrolled.initial, &unrolled.weights, &unrolled.peepholes].map(|views| alike(views));
    let of_last = cx.inputs("State@GRAD");
    let mut pass = Pass { unrolled: &unrolled, of_last, of_initial, of_weights, of_peepholes };

    let (mut grad, directions) = (cx.input("Out@GRAD")?, unrolled.network.directions());
    for (layer, x) in trace.inputs.iter().enumerate().rev() {
        let shape = [grad.shape[0], grad.shape[1], x.shape[1]];
        let mut terms = Vec::new();
        for direction in 0..directions {
            let (sweep, of_out) = (layer * directions + direction, unrolled.gates(&grad, 2, direction, 1));
            let rows = pass.through_time(cx.emit, sweep, &trace.steps[sweep], &of_out);
            pass.weights(cx.emit, sweep, x, &rows);
            let w_input = &unrolled.weights[unrolled.network.weights_of(sweep)[0]];
            let term = product(cx.emit, &rows.of_input, w_input);
            terms.push(Expr::load(&cx.emit.reshape(&term, &shape)));
        }
        let total = terms[1..].iter().fold(terms[0].clone(), |total, term| total + term);
        grad = cx.emit.alloc(x.dtype, &shape);
        cx.emit.map(&grad, if layer > 0 { unrolled.dropped(layer - 1, total) } else { total });
    }
    cx.set("Input@GRAD", grad);
    cx.set_all("PreState@GRAD", pass.of_initial);
    cx.set_all("WeightList@GRAD", pass.of_weights);
    cx.set_all("Peephole@GRAD", pass.of_peepholes);
    Ok(())
}

impl Pass<'_> {
    fn through_time(&self, emit: &mut Emitter, sweep: usize, steps: &[Saved], of_out: &View) -> Rows {
        let (unrolled, cell, dtype) = (self.unrolled, self.unrolled.network.cell, of_out.dtype);
        let (batch, hidden, shape) = (of_out.shape[1], of_out.shape[2], &of_out.shape[1..]);
        let (count, gates, is_gru) =
            (steps.len() * batch, cell.gates(), matches!(cell.kind, Kind::Gru { .. }));
        let of_input = emit.alloc(dtype, &[count, gates * hidden]);
        let rows = Rows {
            of_state: if is_gru { emit.alloc(dtype, &of_input.shape) } else { of_input.clone() },
            of_input,
            states: emit.alloc(dtype, &[count, hidden]),
            reset_states: emit.alloc(dtype, &[count, hidden]),
            of_peepholes: emit.alloc(dtype.widened(), &[count, 3, hidden]),
        };
        let w_hidden = emit.dense(&unrolled.weights[unrolled.network.weights_of(sweep)[1]]);
        let mut carried = Vec::from_iter(self.of_last.iter().map(|all| Expr::load(&part(all, 0, sweep))));
        for saved in steps.iter().rev() {
            let sums = (0..saved.sums.shape[1]).map(|at| Expr::load(&part(&saved.sums, 1, at))).collect();
            let (step, active) = (unrolled.step(sweep, sums, &saved.before), unrolled.active(saved.time));
            let or_zero = |value: &Expr| masked(active.as_ref(), value.clone(), 0.0);
            let now = |all: &View| all.sliced(0, saved.time * batch, batch, 1);
            let mut after = carried.clone();
            after[0] = &after[0] + &part(of_out, 0, saved.time);

            let mut stores = vec![(now(&rows.states), step.before[0].clone())];
            let mut slopes = step.slopes(&after, None);
            if cell.resets_first() {
                let of_candidate = emit.alloc(dtype, shape);
                emit.map(&of_candidate, or_zero(&slopes.sums[2]));
                let of_reset = product(emit, &of_candidate, &unrolled.gates(&w_hidden, 0, 2, 1));
                slopes = step.slopes(&after, Some(Expr::load(&of_reset)));
                stores.push((now(&rows.reset_states), step.reset_state()));
            }
            let operand = emit.alloc(dtype, &[batch, cell.direct_gates() * hidden]);
            for gate in 0..gates {
                let of_state = or_zero(&slopes.sums[if is_gru && gate == 2 { 3 } else { gate }]);
                let cell_of = |view: &View| unrolled.gates(view, 1, gate, 1);
                stores.push((cell_of(&now(&rows.of_input)), or_zero(&slopes.sums[gate])));
                stores.extend(is_gru.then(|| (cell_of(&now(&rows.of_state)), of_state.clone())));
                stores.extend((gate < cell.direct_gates()).then(|| (cell_of(&operand), of_state)));
            }
            for (hole, grad) in slopes.peepholes.iter().enumerate().filter(|_| step.peepholes.is_some()) {
                stores.push((part(&now(&rows.of_peepholes), 1, hole), or_zero(grad)));
            }
            for (carried, grad) in carried.iter_mut().zip(slopes.before) {
                let direct = emit.alloc(dtype.widened(), shape);
                stores.push((direct.clone(), masked(active.as_ref(), grad, &*carried)));
                *carried = Expr::load(&direct);
            }
            store(emit, &stores);
            let recurrent = unrolled.gates(&w_hidden, 0, 0, cell.direct_gates());
            carried[0] = &carried[0] + &product(emit, &operand, &recurrent);
        }
        self.of_initial.iter().zip(carried).for_each(|(all, grad)| emit.map(&part(all, 0, sweep), grad));
        rows
    }

    fn weights(&mut self, emit: &mut Emitter, sweep: usize, x: &View, rows: &Rows) {
        let (unrolled, cell) = (self.unrolled, self.unrolled.network.cell);
        let [w_input, w_hidden, b_input, b_hidden] = unrolled.network.weights_of(sweep);
        let mut outer = |grads: &View, values: &View| contract(emit, &transpose(grads), values, &[], x.dtype);
        self.of_weights[w_input] = outer(&rows.of_input, x);
        let direct = outer(&unrolled.gates(&rows.of_state, 1, 0, cell.direct_gates()), &rows.states);
        if cell.resets_first() {
            let reset = outer(&unrolled.gates(&rows.of_state, 1, 2, 1), &rows.reset_states);
            emit.map(&unrolled.gates(&self.of_weights[w_hidden], 0, 0, 2), &direct);
            emit.map(&unrolled.gates(&self.of_weights[w_hidden], 0, 2, 1), &reset);
        } else {
            self.of_weights[w_hidden] = direct;
        }
        let biases =
            [(&self.of_weights[b_input], &rows.of_input), (&self.of_weights[b_hidden], &rows.of_state)];
        for (total, terms) in
            biases.into_iter().chain(self.of_peepholes.get(sweep).zip(Some(&rows.of_peepholes)))
        {
            emit.run(&terms.shape, &[0], &[(total, Expr::load(terms).sum())]);
        }
    }
}
