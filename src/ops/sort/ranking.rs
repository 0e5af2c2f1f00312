//! Puts rows in order with loops alone. The order is stable, and NaN counts as the largest number.

use crate::ir::DType;
use crate::kernel::{Emitter, Expr, Reduce, Ty, View};

/// Up to here, a pass over the row for each place costs less than merging.
const MOST_SELECTED: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::ops) enum Order {
    Ascending,
    Descending,
}

impl Order {
    /// Whether `a` comes strictly before `b`.
    fn precedes(self, a: &Expr, b: &Expr) -> Expr {
        let (low, high) = if self == Self::Ascending { (a, b) } else { (b, a) };
        if low.ty() > Ty::Int { low.ge(high).not().and(low.equals(low)) } else { low.lt(high) }
    }

    /// Where the first `count` elements of each row of a matrix lie in it, as int64.
    pub fn first_places(self, emit: &mut Emitter, rows: &View, count: usize) -> View {
        match count {
            _ if rows.len() == 0 || count == 0 => emit.alloc(DType::Int64, &[rows.shape[0], count]),
            ..=MOST_SELECTED => self.select(emit, rows, count),
            _ => self.merge_sort(emit, rows, count),
        }
    }

    /// Each pass finds the first of the elements that come after the last one found.
    fn select(self, emit: &mut Emitter, rows: &View, count: usize) -> View {
        let (places, size) = (emit.alloc(DType::Int64, &[rows.shape[0], count]), rows.shape[1] as i64);
        let (value, place) = (Expr::load(rows), Expr::coordinate(1, 2));
        let (value, mut is_left) = (value.to(value.ty().max(Ty::Int)), Expr::from(1).to(Ty::Bool));
        let is_nan = value.differs(&value);
        for rank in 0..count {
            // A NaN is the maximum of a row, as it should be, but must be kept out of the minimum.
            let (extreme, competes) = match self {
                Self::Descending => (Reduce::Max, is_left.clone()),
                Self::Ascending => (Reduce::Min, is_left.and(is_nan.not())),
            };
            let best = competes.select(&value, Expr::constant(extreme.identity(value.ty()))).reduce(extreme);
            let wins = is_left.and(value.equals(best).or(&is_nan));
            let first = wins.select(is_nan.select(&place + size, &place), i64::MAX).reduce(Reduce::Min);
            let found = emit.alloc(DType::Int64, &[rows.shape[0], 1]);
            emit.run(&rows.shape, &[1], &[(&found, first.ge(size).select(&first - size, &first))]);
            emit.map(&places.sliced(1, rank, 1, 1), &found);
            let last = Expr::lookup(rows, 1, &found);
            is_left =
                self.precedes(&last, &value).or(place.gt(&found).and(self.precedes(&value, &last).not()));
        }
        places
    }

    /// Each pass merges neighbouring runs, and keeps the first `count` of each. An element of the result finds
    /// its source by a binary search for how many of those before it come from the first run.
    fn merge_sort(self, emit: &mut Emitter, rows: &View, count: usize) -> View {
        let (height, size) = (rows.shape[0], rows.shape[1]);
        let (mut keys, mut places) = (emit.reshape(rows, &[height, 1, size]), None);
        let (pair, at) = (Expr::coordinate(1, 3), Expr::coordinate(2, 3));
        let mut span = 1;
        loop {
            let width = span.min(count) as i64;
            let [first, second] = [0, 1].map(|run| &pair * 2 + run);
            let [first_len, second_len] =
                [&first, &second].map(|run| (Expr::from(size as i64) - run * span as i64).min(width).max(0));
            let [first, second] = [first, second].map(|run| run * width);
            // Whether the first run's element goes before the second's, which has the other `at - taken` before it.
            let goes_first = |taken: &Expr| {
                let [ours, theirs] =
                    [&first + taken, &second + &at - taken].map(|cell| Expr::lookup(&keys, 2, cell));
                taken
                    .lt(&first_len)
                    .and((&at - taken).ge(&second_len).or(self.precedes(&theirs, &ours).not()))
            };
            let mut taken = (&at - &second_len).max(0);
            for step in (0..=width.ilog2()).rev().map(|power| 1i64 << power) {
                // The last one taken must go before the second run's next, which is one place further back.
                let more = &taken + step;
                let [ours, theirs] =
                    [&first + &more - 1, &second + &at - &more].map(|cell| Expr::lookup(&keys, 2, cell));
                taken = more
                    .le(at.min(&first_len))
                    .and(self.precedes(&theirs, &ours).not())
                    .select(&more, &taken);
            }
            let source = goes_first(&taken).select(&first + &taken, &second + &at - &taken);
            span *= 2;
            let shape = [height, size.div_ceil(span), span.min(count)];
            let (merged, origins) = (emit.alloc(keys.dtype, &shape), emit.alloc(DType::Int64, &shape));
            let origin = places.as_ref().map_or(source.clone(), |places| Expr::lookup(places, 2, &source));
            if span >= size {
                emit.map(&origins, origin);
                return emit.reshape(&origins, &[height, count]);
            }
            emit.run(&shape, &[], &[(&merged, Expr::lookup(&keys, 2, source)), (&origins, origin)]);
            let flat = [height, 1, shape[1] * shape[2]];
            (keys, places) = (emit.reshape(&merged, &flat), Some(emit.reshape(&origins, &flat)));
        }
    }
}

/// How many elements at the start of a sorted `axis` satisfy `holds`.
pub(in crate::ops) fn partition_point(sorted: &View, axis: usize, holds: impl Fn(Expr) -> Expr) -> Expr {
    let size = sorted.shape[axis];
    let steps = (0..size.checked_ilog2().map_or(0, |power| power + 1)).rev().map(|power| 1i64 << power);
    steps.fold(Expr::from(0), |count, step| {
        let more = &count + step;
        more.le(size as i64).and(holds(Expr::lookup(sorted, axis, &more - 1))).select(&more, count)
    })
}
