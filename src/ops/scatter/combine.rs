//! Brings updates into the rows that their indices name, in a way that does not depend on any order of threads.

use crate::ir::DType;
use crate::kernel::{Emitter, Expr, Ty, View};
use crate::ops::index::sum_rows;
use crate::ops::position::scan::{Scan, stored};
use crate::ops::sort::ranking::{Order, partition_point};

/// What becomes of the updates of one element.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Combine {
    /// The last one stays, and all get the gradient.
    Assign,
    /// The last one stays, and gets the gradient alone.
    Last,
    Add,
    Mean,
    Mul,
    Max,
    Min,
}

/// Updates of the shape `[outer, count, inner]` for a tensor of the shape `[outer, rows, inner]`. Neither is empty.
pub(super) struct Updates {
    /// Int64 `[count, 1]`: the row of each.
    pub rows: View,
    pub values: View,
    pub shape: [usize; 3],
    pub combine: Combine,
    /// Whether the old value takes part.
    pub includes_old: bool,
}

/// The updates in the order of their rows.
struct Groups {
    /// `[count, 1]`: the number of each, and its row.
    order: View,
    rows: View,
    /// For each row of the tensor, whether it has updates, and where the last is in this order.
    is_hit: Expr,
    last: Expr,
}

impl Updates {
    fn groups(&self, emit: &mut Emitter) -> Groups {
        let count = self.rows.len();
        let list = emit.reshape(&self.rows, &[1, count]);
        let order = Order::Ascending.first_places(emit, &list, count).permuted(&[1, 0]);
        let rows = stored(emit, &self.rows, Expr::lookup(&self.rows, 0, &order));
        let (row, last) = (Expr::coordinate(0, 2), emit.alloc(DType::Int64, &[self.shape[1], 1]));
        let place = partition_point(&rows, 0, |other| other.le(&row)) - 1;
        emit.map(&last, Expr::lookup(&rows, 0, &place).equals(&row).select(&place, -1));
        Groups { order, rows, is_hit: Expr::load(&last).ge(0), last: Expr::load(&last) }
    }

    /// Folds the values of each row's updates. The result means nothing for a row without any.
    fn fold(
        &self,
        emit: &mut Emitter,
        groups: &Groups,
        values: &View,
        join: fn(&Expr, &Expr) -> Expr,
    ) -> Expr {
        let states = [
            stored(emit, values, Expr::lookup(values, 1, &groups.order)),
            emit.reshape(&groups.rows, &[1, self.rows.len(), 1]),
        ];
        let model = states[0].clone();
        let [totals, _] =
            Scan { axis: 1, reverse: false }.run(emit, states, |[total, row], [earlier, its_row]| {
                [row.equals(its_row).select(join(total, earlier), total), row.clone()]
            });
        Expr::lookup(&stored(emit, &model, totals), 1, &groups.last)
    }

    /// Adds up a number for each update, in its row.
    fn sum(&self, emit: &mut Emitter, terms: Expr) -> Expr {
        let wide = emit.alloc(self.values.dtype.widened(), &self.values.shape);
        emit.map(&wide, terms);
        if !wide.dtype.is_float() {
            let groups = self.groups(emit);
            return groups.is_hit.select(self.fold(emit, &groups, &wide, |a, b| a + b), 0);
        }
        let sums = emit.alloc(wide.dtype, &self.shape);
        sum_rows(emit, &self.rows, &wide, &sums);
        Expr::load(&sums)
    }

    /// How many updates each row has.
    fn counts(&self, emit: &mut Emitter) -> Expr {
        let (ones, counts) = (
            emit.alloc(DType::Fp64, &[1, self.rows.len(), 1]),
            emit.alloc(DType::Fp64, &[1, self.shape[1], 1]),
        );
        emit.map(&ones, 1.0);
        sum_rows(emit, &self.rows, &ones, &counts);
        Expr::load(&counts).to(Ty::Int)
    }

    /// The number of each row's last update, or -1.
    fn winners(&self, emit: &mut Emitter) -> View {
        let (groups, winners) = (self.groups(emit), emit.alloc(DType::Int64, &[self.shape[1], 1]));
        emit.map(&winners, groups.is_hit.select(Expr::lookup(&groups.order, 0, &groups.last), -1));
        winners
    }

    /// The tensor after the updates.
    pub fn applied(&self, emit: &mut Emitter, old: &View) -> Expr {
        let join: fn(&Expr, &Expr) -> Expr = match self.combine {
            Combine::Assign | Combine::Last => {
                let winner = Expr::load(&self.winners(emit));
                return winner.ge(0).select(Expr::lookup(&self.values, 1, &winner), old);
            }
            Combine::Add if self.includes_old => return self.sum(emit, (&self.values).into()) + old,
            Combine::Add | Combine::Mean => {
                let (sum, count) = (self.sum(emit, (&self.values).into()), self.counts(emit));
                let total = if self.includes_old { sum + old } else { sum };
                let divisor = &count + i64::from(self.includes_old);
                return count
                    .gt(0)
                    .select(if self.combine == Combine::Mean { total / divisor } else { total }, old);
            }
            Combine::Mul => |a, b| a * b,
            Combine::Max => |a, b| a.max(b),
            Combine::Min => |a, b| a.min(b),
        };
        let groups = self.groups(emit);
        let folded = self.fold(emit, &groups, &self.values, join);
        groups.is_hit.select(if self.includes_old { join(&folded, &old.into()) } else { folded }, old)
    }

    /// The gradients of the old tensor and of the updates. Only products and extremes read `old`.
    pub fn gradients(&self, emit: &mut Emitter, old: &View, grad: &View) -> [Expr; 2] {
        // Something of the tensor's shape, as each update sees it.
        let seen = |emit: &mut Emitter, value: Expr| Expr::lookup(&stored(emit, grad, value), 1, &self.rows);
        let (values, own) = (Expr::load(&self.values), Expr::lookup(grad, 1, &self.rows));
        if self.combine == Combine::Add && self.includes_old {
            return [grad.into(), own];
        }
        let count = self.counts(emit);
        let [of_old, of_updates] = match self.combine {
            Combine::Assign | Combine::Add => [0.0.into(), own],
            Combine::Last => {
                let winner = Expr::lookup(&self.winners(emit), 0, &self.rows);
                [0.0.into(), winner.equals(Expr::coordinate(0, 2)).select(own, 0.0)]
            }
            Combine::Mean => {
                let share = Expr::load(grad) / (&count + i64::from(self.includes_old));
                [share.clone(), seen(emit, share)]
            }
            Combine::Mul => {
                let (groups, is_zero) = (self.groups(emit), values.equals(0.0));
                let factors = stored(emit, &self.values, is_zero.select(1.0, &values));
                let (product, zeros) = (
                    self.fold(emit, &groups, &factors, |a, b| a * b) * grad,
                    self.sum(emit, is_zero.clone()),
                );
                let whole = if self.includes_old { &product * old } else { product.clone() };
                let of_updates =
                    seen(emit, zeros.clone()).equals(is_zero).select(seen(emit, whole) / &factors, 0.0);
                [zeros.gt(0.0).select(0.0, product), of_updates]
            }
            Combine::Max | Combine::Min => {
                let result = self.applied(emit, old);
                let result = stored(emit, grad, result);
                let (wins, old_wins) =
                    (values.equals(Expr::lookup(&result, 1, &self.rows)), Expr::load(old).equals(&result));
                let ties = self.sum(emit, wins.clone());
                let share = Expr::load(grad) / if self.includes_old { ties + &old_wins } else { ties };
                [old_wins.select(&share, 0.0), wins.select(seen(emit, share), 0.0)]
            }
        };
        [count.gt(0).select(if self.includes_old { of_old } else { 0.0.into() }, grad), of_updates]
    }
}
