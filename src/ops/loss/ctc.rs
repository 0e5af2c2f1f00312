//! Connectionist temporal classification, by the forward-backward algorithm on logarithms.
//!
//! A row's *states* are its labels with a blank before, between and after them.

use crate::ir::{DType, TensorType};
use crate::kernel::{Emitter, Expr, Reduce, Ty, View};
use crate::ops::index::{index_slot, sum_rows};
use crate::ops::recurrent::Clock;
use crate::ops::rows::Rows;
use crate::ops::{Gradient, Holds, Infer, Lower, OpDef, OpResult, Precision, Slot, Usage};

const NEVER: f64 = f64::NEG_INFINITY;

pub(super) fn def() -> OpDef {
    let summary = "The CTC loss of `softmax(Logits)`, whose axes are time, batch and class. \
                   `norm_by_times` divides the gradient alone.";
    let gradient = Gradient::op(&["Logits", "LogitsLength", "WarpCTCGrad"], &["Loss"], &["Logits"]);
    OpDef::new("warpctc", summary)
        .input("Logits")
        .input(index_slot("Label"))
        .input(index_slot("LogitsLength").optional())
        .input(index_slot("LabelLength").optional())
        .exact("Label")
        .uses("LogitsLength", |_| Some(Usage::Length { table: "Logits", axis: 0 }))
        .uses("LabelLength", |_| Some(Usage::Length { table: "Label", axis: 1 }))
        .output("Loss")
        .output(Slot::new("WarpCTCGrad").holds(Holds::Wide).side())
        .attr("blank", 0)
        .attr("norm_by_times", false)
        .precision(Precision::Fp32)
        .shape_rule(infer)
        .lowering(forward)
        .gradient(gradient.shape_rule(infer_gradient).lowering(|cx| {
            let (slopes, grad) = (cx.input("WarpCTCGrad")?, cx.input("Loss@GRAD")?);
            let (frames, mut share) = (lengths(cx, "LogitsLength")?, Expr::load(&grad));
            if cx.flag("norm_by_times") {
                share = share / frames.max(1);
            }
            cx.map("Logits@GRAD", &slopes, share * &slopes)
        }))
}

/// Checks the logits and their lengths, and returns the type of the loss.
fn loss_type(cx: &Infer) -> OpResult<TensorType> {
    let logits = cx.floating("Logits")?;
    // Without lengths the sequences are packed, which only Paddle can run.
    if !cx.has_input("LogitsLength") {
        return Ok(TensorType::new(logits.dtype, [-1, 1]));
    }
    let &[_, batch, classes] = &logits.shape[..] else {
        return Err(cx.about("Logits", "the axes must be time, batch and class; reshape it"));
    };
    if cx.int("blank") < 0 || (0..=cx.int("blank")).contains(&classes) {
        return Err(cx.about("Logits", &format!("`blank` cannot be {}; give a class", cx.int("blank"))));
    }
    cx.expect("LogitsLength", &TensorType::new(cx.indices("LogitsLength")?.dtype, [batch]))?;
    Ok(TensorType::new(logits.dtype, [batch, 1]))
}

fn infer(cx: &mut Infer) -> OpResult {
    let (loss, logits) = (loss_type(cx)?, cx.input("Logits")?);
    if cx.has_input("LogitsLength") {
        cx.expect("Label", &TensorType::new(cx.indices("Label")?.dtype, [loss.shape[0], -1]))?;
        cx.expect("LabelLength", &TensorType::new(cx.indices("LabelLength")?.dtype, [loss.shape[0]]))?;
        cx.set("WarpCTCGrad", logits.with_dtype(logits.dtype.widened()));
    }
    cx.set("Loss", loss);
    Ok(())
}

fn infer_gradient(cx: &mut Infer) -> OpResult {
    let (loss, logits) = (loss_type(cx)?, cx.input("Logits")?);
    cx.set("Logits@GRAD", logits.clone());
    cx.expect("Loss@GRAD", &loss)?;
    if cx.has_input("LogitsLength") { cx.expect("WarpCTCGrad", logits) } else { Ok(()) }
}

/// One number for each row of a loop whose last two axes are the batch and another.
fn lengths(cx: &mut Lower, slot: &str) -> OpResult<Expr> {
    let lengths = cx.input(slot)?;
    Ok(Expr::load(&cx.emit.reshape(&lengths, &[lengths.len(), 1])))
}

fn log_sum(terms: [Expr; 3]) -> Expr {
    let top = terms[0].max(&terms[1]).max(&terms[2]);
    let top = top.equals(NEVER).select(0.0, &top);
    let [a, b, c] = terms.map(|term| (term - &top).exp());
    (a + b + c).log() + top
}

/// The ways through each row's states. Its views are `[batch, states]`.
struct Paths {
    /// The class of each state.
    classes: View,
    /// Whether a path may come to the state from two before, leaving out a blank.
    skips: View,
    /// The number of frames, and the last state.
    frames: Expr,
    last: Expr,
}

impl Paths {
    fn of(cx: &mut Lower, classes: usize) -> OpResult<Self> {
        let (labels, blank) = (cx.input("Label")?, cx.int("blank"));
        let (frames, count) = (lengths(cx, "LogitsLength")?, lengths(cx, "LabelLength")?);
        let (state, shape) = (Expr::coordinate(1, 2), [labels.shape[0], 2 * labels.shape[1] + 1]);
        let variable = cx.op.inputs.first("Label").unwrap_or_default();
        cx.emit.check_range(variable, &labels, classes, Some(state.ge(&count)));
        let place = &state / 2;
        let label =
            |place: &Expr| if labels.len() == 0 { blank.into() } else { Expr::lookup(&labels, 1, place) };
        let is_label = (&place * 2).differs(&state).and(place.lt(&count));
        let class = is_label.select(label(&place), blank);
        let skips = class.differs(blank).and(place.gt(0)).and(class.differs(label(&(&place - 1))));
        let views = [DType::Int64, DType::Bool].map(|dtype| cx.emit.alloc(dtype, &shape));
        cx.emit.run(&shape, &[], &[(&views[0], class), (&views[1], skips)]);
        let [classes, skips] = views;
        Ok(Self { classes, skips, frames, last: count * 2 })
    }

    /// Sums `scores` over the states that are one move away: earlier ones for a `step` of -1, later ones for 1.
    fn neighbours(&self, scores: &View, step: i64) -> Expr {
        let state = Expr::coordinate(1, 2);
        let at = |distance: i64| {
            let other = &state + distance * step;
            other.ge(0).and(other.lt(scores.shape[1] as i64)).select(Expr::lookup(scores, 1, other), NEVER)
        };
        let skips = if step < 0 { Expr::load(&self.skips) } else { Expr::lookup(&self.skips, 1, &state + 2) };
        log_sum([Expr::load(scores), at(1), skips.select(at(2), NEVER)])
    }

    fn is_end(&self) -> Expr {
        let state = Expr::coordinate(1, 2);
        state.equals(&self.last).or((state + 1).equals(&self.last))
    }

    /// Whether each row has frames enough: one for each label, and one more between two that are equal.
    fn is_possible(&self, emit: &mut Emitter) -> Expr {
        let (state, possible) = (Expr::coordinate(1, 2), emit.alloc(DType::Bool, &[self.skips.shape[0], 1]));
        let is_later_label = (&state / 2 * 2).differs(&state).and(state.gt(1)).and(state.lt(&self.last));
        let repeats = is_later_label.and(Expr::load(&self.skips).not()).sum();
        emit.run(&self.skips.shape, &[1], &[(&possible, (&self.last / 2 + repeats).le(&self.frames))]);
        Expr::load(&possible)
    }
}

fn forward(cx: &mut Lower) -> OpResult {
    let logits = cx.input("Logits")?;
    let (frames, batch, classes) = (logits.shape[0], logits.shape[1], logits.shape[2]);
    let clock = Clock::new(cx.emit, frames, 1)?;
    cx.check_indices("LogitsLength", frames + 1, None)?;
    cx.check_indices("LabelLength", cx.input("Label")?.shape[1] + 1, None)?;
    let (paths, wide) = (Paths::of(cx, classes)?, logits.dtype.widened());
    let (shape, possible) = (paths.classes.shape.clone(), paths.is_possible(cx.emit));
    let only = |condition: Expr| condition.select(Expr::from(0.0).to(Ty::of(wide)), NEVER);

    let rows = Rows::new(&logits, [2]);
    let [top, log_total] = [(); 2].map(|()| cx.emit.alloc(wide, &rows.shape()));
    let largest = rows.reduce(cx.emit, Reduce::Max, &Expr::load(&logits));
    let total = rows.sum(cx.emit, &(Expr::load(&logits) - &largest).exp());
    rows.store(cx.emit, &[(&top, largest), (&log_total, total.log())], &[]);
    let log_chance = |logit: Expr| logit - &top - &log_total;
    let emitted = cx.emit.alloc(wide, &[frames, batch, shape[1]]);
    cx.emit.map(&emitted, log_chance(Expr::lookup(&logits, 2, &paths.classes)));
    let at = |all: &View, frame: usize| all.sliced(0, frame, 1, 1).permuted(&[1, 2]);

    // For each number of frames, the chance of being in each state after them.
    let mut reached = vec![cx.emit.alloc(wide, &shape)];
    cx.emit.map(&reached[0], only(Expr::coordinate(1, 2).equals(0)));
    for frame in 0..frames {
        let (before, after) = (&reached[frame], cx.emit.alloc(wide, &shape));
        let moved = paths.neighbours(before, -1) + &at(&emitted, frame);
        cx.emit.map(&after, paths.frames.gt(clock.at(frame)).select(moved, before));
        reached.push(after);
    }
    let (end, likelihood) = (&reached[frames], cx.emit.alloc(wide, &[batch, 1]));
    let in_label = paths.last.gt(0).select(Expr::lookup(end, 1, &paths.last - 1), NEVER);
    cx.emit.map(&likelihood, log_sum([Expr::lookup(end, 1, &paths.last), in_label, NEVER.into()]));
    cx.fill("Loss", possible.select(0.0 - Expr::load(&likelihood), 0.0))?;
    if !cx.wants("WarpCTCGrad") || logits.len() == 0 {
        return cx.fill("WarpCTCGrad", 0.0);
    }

    // The share of all paths that pass through each state at each frame. Time is innermost, for the sum by class.
    let shares = cx.emit.alloc(wide, &[batch, shape[1], frames]).permuted(&[2, 0, 1]);
    let mut ahead: Option<View> = None;
    for frame in (0..frames).rev() {
        let ends = only(paths.is_end());
        let goes_on = paths.frames.gt(clock.at(frame + 1));
        let rest = ahead.map_or(ends.clone(), |ahead| goes_on.select(paths.neighbours(&ahead, 1), ends));
        let (next, share) = (cx.emit.alloc(wide, &shape), (&rest + &reached[frame + 1] - &likelihood).exp());
        cx.emit.run(&shape, &[], &[(&at(&shares, frame), share), (&next, rest + &at(&emitted, frame))]);
        ahead = Some(next);
    }
    let index = cx.emit.alloc(DType::Int64, &shape);
    cx.emit.map(&index, Expr::coordinate(0, 2) * classes as i64 + &paths.classes);
    let by_class = cx.emit.alloc(wide, &[batch, classes, frames]);
    let classes_by_row = cx.emit.reshape(&by_class, &[1, batch * classes, frames]);
    sum_rows(cx.emit, &index, &shares.permuted(&[1, 2, 0]), &classes_by_row);
    let counts = possible.and(Expr::coordinate(0, 3).lt(&paths.frames));
    let slope = log_chance(Expr::load(&logits)).exp() - &by_class.permuted(&[2, 0, 1]);
    cx.map("WarpCTCGrad", &logits, counts.select(slope, 0.0))
}
