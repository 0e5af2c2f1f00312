//! Runs the layers.
//!
//! A plan orders kernels by whole buffers, so whatever one step hands to the next has a buffer of its own.

use std::rc::Rc;

use super::cell::{Kind, Step};
use super::clock::Clock;
use super::network::Network;
use crate::ir::DType;
use crate::kernel::{Emitter, Expr, View};
use crate::ops::matmul::{contract, transpose};
use crate::ops::{Lower, OpResult};

/// A network with the tensors that it runs on.
pub(super) struct Unrolled {
    pub network: Network,
    pub x: View,
    pub initial: Vec<View>,
    pub weights: Vec<View>,
    pub peepholes: Vec<View>,
    lengths: Option<View>,
    masks: Option<View>,
    clock: Clock,
}

/// What the backward pass needs of one step.
#[derive(Clone)]
pub(super) struct Saved {
    pub time: usize,
    /// `[batch, sums, hidden]`.
    pub sums: View,
    pub before: Vec<View>,
}

#[derive(Clone, Default)]
pub(super) struct Trace {
    /// For each layer, its input with one row for each step of each sequence.
    pub inputs: Vec<View>,
    /// For each sweep, its steps in the order they ran.
    pub steps: Vec<Vec<Saved>>,
    /// For each sweep, its last state.
    last: Vec<Vec<View>>,
}

pub(super) fn lower(cx: &mut Lower) -> OpResult {
    let (network, (_, shape)) = (Network::of(cx)?, cx.output_type("Out")?);
    if cx.has_input("SequenceLength") {
        cx.check_indices("SequenceLength", shape[0] + 1, None)?;
    }
    let count = if network.dropout > 0.0 { network.layers - 1 } else { 0 };
    let masks = cx.emit.alloc(DType::Uint8, &[&[count], &shape[..]].concat());
    let keep = cx.uniform(&masks.shape, 0).ge(network.dropout);
    cx.emit.map(&masks, keep);
    cx.set("Reserve", masks.clone());
    cx.fill("DropoutState", 0)?;

    let unrolled = Unrolled::of(cx, network, Some(masks.clone()))?;
    let (out, trace) = unrolled.run(cx.emit);
    cx.set("Out", out);
    let states =
        Vec::from_iter(unrolled.initial.iter().map(|state| cx.emit.alloc(state.dtype, &state.shape)));
    for (sweep, last) in trace.last.iter().enumerate() {
        states.iter().zip(last).for_each(|(all, state)| cx.emit.map(&part(all, 0, sweep), state));
    }
    cx.set_all("State", states);
    cx.emit.traces.insert(masks.buffer, Rc::new((unrolled, trace)));
    Ok(())
}

/// The cell of `axis` at `place`, without that axis.
pub(super) fn part(view: &View, axis: usize, place: usize) -> View {
    view.sliced(axis, place, 1, 1).permuted(&Vec::from_iter((0..view.rank()).filter(|&other| other != axis)))
}

/// The product of two matrices, in the wide dtype.
pub(super) fn product(emit: &mut Emitter, a: &View, b: &View) -> View {
    contract(emit, a, b, &[], a.dtype.widened())
}

/// One loop that makes all the stores, which have one shape.
pub(super) fn store(emit: &mut Emitter, stores: &[(View, Expr)]) {
    let listed = Vec::from_iter(stores.iter().map(|(view, value)| (view, value.clone())));
    emit.run(&stores[0].0.shape, &[], &listed);
}

/// `value` for the rows that are `active`, which by default all are.
pub(super) fn masked(active: Option<&Expr>, value: Expr, otherwise: impl Into<Expr>) -> Expr {
    active.map_or(value.clone(), |active| active.select(value, otherwise))
}

impl Unrolled {
    pub fn of(cx: &mut Lower, network: Network, masks: Option<View>) -> OpResult<Self> {
        let x = cx.input("Input")?;
        let (steps, batch) = (x.shape[0], x.shape[1]);
        let clock = Clock::new(cx.emit, steps, network.sweeps())?;
        let shape = [network.layers - 1, steps, batch, network.directions() * network.hidden];
        let masks = match masks {
            _ if network.dropout == 0.0 || network.layers == 1 => None,
            Some(masks) if masks.shape == shape && masks.dtype == DType::Uint8 => Some(masks),
            _ => return Err("the slot `Reserve` must hold the forward op's output".to_owned()),
        };
        let lengths = cx.optional("SequenceLength").map(|lengths| cx.emit.reshape(&lengths, &[batch, 1]));
        let [initial, weights, peepholes] =
            ["PreState", "WeightList", "Peephole"].map(|slot| cx.inputs(slot));
        Ok(Self { network, x, initial, weights, peepholes, lengths, masks, clock })
    }

    /// Whether each row has a step at `time`; `None` if all do.
    pub fn active(&self, time: usize) -> Option<Expr> {
        self.lengths.as_ref().map(|lengths| Expr::load(lengths).gt(self.clock.at(time)))
    }

    /// Applies the dropout that follows `layer` to its output, or to that output's gradient.
    pub fn dropped(&self, layer: usize, value: Expr) -> Expr {
        let Some(masks) = &self.masks else { return value };
        let (keep, kept) = (View { dtype: DType::Bool, ..part(masks, 0, layer) }, 1.0 - self.network.dropout);
        Expr::load(&keep).select(value * if kept > 0.0 { kept.recip() } else { 0.0 }, 0.0)
    }

    pub fn step(&self, sweep: usize, sums: Vec<Expr>, before: &[View]) -> Step<'_> {
        let holes = self.peepholes.get(sweep);
        Step {
            cell: self.network.cell,
            activations: &self.network.activations[sweep % self.network.directions()],
            sums,
            before: before.iter().map(Expr::load).collect(),
            peepholes: holes.map(|holes| [0, 1, 2].map(|hole| Expr::load(&part(holes, 0, hole)))),
        }
    }

    /// `count` gates from `first` on, out of an axis that holds all of them.
    pub fn gates(&self, view: &View, axis: usize, first: usize, count: usize) -> View {
        view.sliced(axis, first * self.network.hidden, count * self.network.hidden, 1)
    }

    fn views(&self) -> impl Iterator<Item = &View> {
        let lists = [&self.initial, &self.weights, &self.peepholes].into_iter().flatten();
        lists.chain([&self.x]).chain(&self.lengths).chain(&self.masks)
    }

    /// The steps of the forward op that wrote `reserve`, or new ones if that ran on other tensors.
    pub fn trace(&self, emit: &mut Emitter, reserve: Option<&View>) -> Trace {
        let left = reserve.and_then(|view| emit.traces.get(&view.buffer)?.downcast_ref::<(Self, Trace)>());
        let reused = left
            .filter(|(forward, _)| forward.network == self.network && forward.views().eq(self.views()))
            .map(|(_, trace)| trace.clone());
        reused.unwrap_or_else(|| self.run(emit).1)
    }

    /// The last layer's output, and how it came about.
    fn run(&self, emit: &mut Emitter) -> (View, Trace) {
        let (network, mut trace, mut x) = (&self.network, Trace::default(), self.x.clone());
        let (steps, batch, directions) = (x.shape[0], x.shape[1], network.directions());
        for layer in 0..network.layers {
            if layer > 0 && self.masks.is_some() {
                let thinned = emit.alloc(x.dtype, &x.shape);
                emit.map(&thinned, self.dropped(layer - 1, Expr::load(&x)));
                x = thinned;
            }
            let rows = emit.reshape(&x, &[steps * batch, x.shape[2]]);
            x = emit.alloc(x.dtype, &[steps, batch, directions * network.hidden]);
            for direction in 0..directions {
                let out = self.gates(&x, 2, direction, 1);
                self.sweep(emit, layer * directions + direction, &rows, &out, &mut trace);
            }
            trace.inputs.push(rows);
        }
        (x, trace)
    }

    fn sweep(&self, emit: &mut Emitter, sweep: usize, rows: &View, out: &View, trace: &mut Trace) {
        let (network, cell, dtype) = (&self.network, self.network.cell, out.dtype);
        let [w_input, w_hidden, b_input, b_hidden] = network.weights_of(sweep).map(|at| &self.weights[at]);
        let (steps, shape) = (out.shape[0], &out.shape[1..]);
        let from_input = product(emit, rows, &transpose(w_input));
        let w_hidden = emit.dense(w_hidden);
        let recurrent = |first: usize, count: usize| transpose(&self.gates(&w_hidden, 0, first, count));
        let biased = |sums: &View, gate: usize, bias: &View, own: usize| {
            Expr::load(&self.gates(sums, 1, gate, 1)) + &self.gates(bias, 0, own, 1)
        };

        let mut state = Vec::from_iter(self.initial.iter().map(|all| part(all, 0, sweep)));
        let (mut operand, mut saved) = (state[0].clone(), Vec::new());
        let is_reversed = network.reverse != (sweep % network.directions() == 1);
        for turn in 0..steps {
            let time = if is_reversed { steps - 1 - turn } else { turn };
            let now = from_input.sliced(0, time * shape[0], shape[0], 1);
            let from_state = product(emit, &operand, &recurrent(0, cell.direct_gates()));
            let input = |gate: usize| biased(&now, gate, b_input, gate);
            let recalled = |gate: usize| biased(&from_state, gate, b_hidden, gate);
            let sums = |count: usize| Vec::from_iter((0..count).map(|gate| input(gate) + recalled(gate)));
            let sums = match cell.kind {
                Kind::Gru { resets_first: true } => {
                    let reset = emit.alloc(dtype, shape);
                    emit.map(&reset, self.step(sweep, sums(1), &state).reset_state());
                    let from_reset = product(emit, &reset, &recurrent(2, 1));
                    [sums(2), vec![input(2), biased(&from_reset, 0, b_hidden, 2)]].concat()
                }
                Kind::Gru { .. } => [sums(2), vec![input(2), recalled(2)]].concat(),
                _ => sums(cell.gates()),
            };

            let (step, active) = (self.step(sweep, sums, &state), self.active(time));
            let (after, sums) =
                (step.after(), emit.alloc(dtype.widened(), &[shape[0], step.sums.len(), shape[1]]));
            let mut stores = Vec::from_iter(after.iter().zip(&state).map(|(new, old)| {
                (emit.alloc(dtype.widened(), shape), masked(active.as_ref(), new.clone(), old))
            }));
            let next = Vec::from_iter(stores.iter().map(|(view, _)| view.clone()));
            operand = if dtype.is_half() { emit.alloc(dtype, shape) } else { next[0].clone() };
            if dtype.is_half() {
                stores.push((operand.clone(), stores[0].1.clone()));
            }
            stores.extend(step.sums.into_iter().enumerate().map(|(at, sum)| (part(&sums, 1, at), sum)));
            stores.push((part(out, 0, time), masked(active.as_ref(), after[0].clone(), 0.0)));
            store(emit, &stores);
            saved.push(Saved { time, sums, before: std::mem::replace(&mut state, next) });
        }
        trace.steps.push(saved);
        trace.last.push(state);
    }
}
