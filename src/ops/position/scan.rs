//! Running sums and products along an axis, and the passes that compute them.

use crate::kernel::{Emitter, Expr, Ty, View};
use crate::ops::position::along_axis;
use crate::ops::rules::product;
use crate::ops::{Call, Gradient, Linear, Lower, Makes, OpDef, OpResult, Precision};

/// How many partial results each pass joins.
const RADIX: usize = 8;

pub(in crate::ops) fn defs() -> Vec<OpDef> {
    vec![cumsum(), cumprod(), logcumsumexp()]
}

/// A direction along an axis.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Scan {
    pub axis: usize,
    pub reverse: bool,
}

impl Scan {
    pub fn reversed(self) -> Self {
        Self { reverse: !self.reverse, ..self }
    }

    /// Whether an element lies this far before each one, and that element.
    fn earlier(self, view: &View, distance: usize) -> (Expr, Expr) {
        let place = Expr::coordinate(self.axis, view.rank());
        let index = place + if self.reverse { distance as i64 } else { -(distance as i64) };
        let inside = if self.reverse { index.lt(view.shape[self.axis] as i64) } else { index.ge(0) };
        (inside, Expr::lookup(view, self.axis, index))
    }

    /// The element before each one, or else `first`.
    fn previous(self, view: &View, first: f64) -> Expr {
        let (inside, element) = self.earlier(view, 1);
        inside.select(&element, Expr::from(first).to(element.ty().max(Ty::Int)))
    }

    /// Joins each state with all before it. `join` takes the later state first, and must be associative.
    ///
    /// Each pass joins the results of the spans before, so the spans grow by a factor until they cover the axis.
    /// The first part of a state has the shape of the result.
    pub fn run<const N: usize>(
        self,
        emit: &mut Emitter,
        mut states: [View; N],
        join: impl Fn(&[Expr; N], &[Expr; N]) -> [Expr; N],
    ) -> [Expr; N] {
        let (size, mut span) = (states[0].shape[self.axis], 1usize);
        loop {
            let mut totals = states.each_ref().map(Expr::load);
            for distance in (1..RADIX).map(|term| term * span).take_while(|&distance| distance < size) {
                let joined = join(&totals, &states.each_ref().map(|view| self.earlier(view, distance).1));
                let (inside, _) = self.earlier(&states[0], distance);
                totals = std::array::from_fn(|part| inside.select(&joined[part], &totals[part]));
            }
            span *= RADIX;
            if span >= size {
                return totals;
            }
            states = std::array::from_fn(|part| stored(emit, &states[part], &totals[part]));
        }
    }

    /// The running results of one operation. With its `identity`, each element is left out of its own.
    fn fold(
        self,
        emit: &mut Emitter,
        x: &View,
        identity: Option<f64>,
        join: fn(&Expr, &Expr) -> Expr,
    ) -> Expr {
        let x = identity.map_or(x.clone(), |first| stored(emit, x, self.previous(x, first)));
        let [total] = self.run(emit, [x], |[later], [earlier]| [join(later, earlier)]);
        total
    }

    pub fn products(self, emit: &mut Emitter, x: &View, exclusive: bool) -> Expr {
        self.fold(emit, x, exclusive.then_some(1.0), |later, earlier| later * earlier)
    }

    /// Each result is its term, plus its factor times the result before.
    fn recurrence(self, emit: &mut Emitter, model: &View, terms: Expr, factors: Expr) -> Expr {
        let states = [terms, factors].map(|value| stored(emit, model, value));
        let [total, _] = self.run(emit, states, |[term, factor], [earlier, its_factor]| {
            [term + factor * earlier, factor * its_factor]
        });
        total
    }
}

/// A value in a tensor like `model`, unrounded.
pub(in crate::ops) fn stored(emit: &mut Emitter, model: &View, value: impl Into<Expr>) -> View {
    let view = emit.alloc_like(model.dtype.widened(), &model.shape, model);
    emit.map(&view, value);
    view
}

fn is_exclusive(cx: &Call) -> bool {
    cx.switch("exclusive")
}

/// Makes `output` from the rows of `input`, and the direction that the attributes give them.
fn scanning(
    cx: &mut Lower,
    [input, output]: [&str; 2],
    value: impl Fn(&mut Lower, Scan, &View) -> OpResult<Expr>,
) -> OpResult {
    let (x, axis) = along_axis(cx, input)?;
    let value = value(cx, Scan { axis, reverse: cx.switch("reverse") }, &x)?;
    if let Some(out) = cx.output_as(output, &x.shape, &x)? {
        cx.emit.map(&out, value);
    }
    Ok(())
}

/// The gradient of each result, under the last element that enters it.
fn gradients(cx: &mut Lower, scan: Scan) -> OpResult<Expr> {
    let (grad, _) = along_axis(cx, "Out@GRAD")?;
    Ok(if is_exclusive(cx) { scan.reversed().previous(&grad, 0.0) } else { Expr::load(&grad) })
}

fn running(name: &str, summary: &str) -> OpDef {
    OpDef::new(name, summary)
        .input("X")
        .output("Out")
        .attr("axis", -1)
        .attr("flatten", false)
        .attr("exclusive", false)
        .attr("reverse", false)
        .precision(Precision::Fp32)
        .shape_rule(|cx| {
            let mut out = if cx.op.kind == "cumsum" { cx.input("X") } else { cx.floating("X") }?.clone();
            if cx.flag("flatten") {
                out.shape = vec![product(&out.shape)?];
            } else {
                cx.axis_of("X", "axis")?;
            }
            cx.set("Out", out);
            Ok(())
        })
}

fn cumsum() -> OpDef {
    fn sums(cx: &mut Lower, scan: Scan, x: &View) -> OpResult<Expr> {
        let identity = is_exclusive(cx).then_some(0.0);
        Ok(scan.fold(cx.emit, x, identity, |later, earlier| later + earlier))
    }
    running("cumsum", "Running sums along `axis`; `exclusive` leaves each element out of its own.")
        .linear(|_| Linear::InData)
        .makes(|_| Some(Makes::WindowSum))
        .lowering(|cx| scanning(cx, ["X", "Out"], sums))
        .gradient(Gradient::op(&["X"], &["Out"], &["X"]).lowering(|cx| {
            scanning(cx, ["Out@GRAD", "X@GRAD"], |cx, scan, grad| sums(cx, scan.reversed(), grad))
        }))
}

fn cumprod() -> OpDef {
    OpDef::new("cumprod", "Running products along `dim`.")
        .input("X")
        .output("Out")
        .attr("dim", -1)
        .tolerates("exclusive")
        .tolerates("reverse")
        .precision(Precision::Fp32)
        .shape_rule(|cx| cx.axis_of("X", "dim").and(cx.input("X")).map(|x| cx.set("Out", x.clone())))
        .lowering(|cx| {
            let exclusive = is_exclusive(cx);
            scanning(cx, ["X", "Out"], |cx, scan, x| Ok(scan.products(cx.emit, x, exclusive)))
        })
        .gradient(Gradient::op(&["X", "Out"], &["Out"], &["X"]).lowering(|cx| {
            // Nothing is divided by an element, which may be 0.
            scanning(cx, ["X", "X@GRAD"], |cx, scan, x| {
                let (back, grads) = (scan.reversed(), gradients(cx, scan)?);
                Ok(scan.products(cx.emit, x, true)
                    * back.recurrence(cx.emit, x, grads, back.previous(x, 0.0)))
            })
        }))
}

/// `log(exp(x) + exp(y))`. Equal infinities have no difference.
fn log_add_exp(x: &Expr, y: &Expr) -> Expr {
    x.max(y) + x.equals(y).select(0.0, -(x - y).abs()).exp().log1p()
}

fn logcumsumexp() -> OpDef {
    running(
        "logcumsumexp",
        "The logarithms of running sums of exponentials, with the attributes of `cumsum`.",
    )
    .lowering(|cx| {
        let identity = is_exclusive(cx).then_some(f64::NEG_INFINITY);
        scanning(cx, ["X", "Out"], |cx, scan, x| Ok(scan.fold(cx.emit, x, identity, log_add_exp)))
    })
    .gradient(Gradient::op(&["X", "Out"], &["Out"], &["X"]).lowering(|cx| {
        scanning(cx, ["X", "X@GRAD"], |cx, scan, x| {
            let totals = scan.fold(cx.emit, x, None, log_add_exp);
            let (totals, back) = (stored(cx.emit, x, totals), scan.reversed());
            let share =
                |part: Expr, whole: Expr| part.equals(f64::NEG_INFINITY).select(0.0, (&part - whole).exp());
            let (grads, carried) =
                (gradients(cx, scan)?, share((&totals).into(), back.previous(&totals, f64::INFINITY)));
            Ok(share(x.into(), (&totals).into()) * back.recurrence(cx.emit, x, grads, carried))
        })
    }))
}
