//! Steps that rearrange or pick elements. Each is folded if its inputs are known, and otherwise becomes ops.

use super::Outcome;
use super::graph::Graph;
use super::size::{PROBES, Size, broadcast, listed, product_at, replaced, with_rank};
use super::value::{Contents, Element, Value};
use crate::formats::limits;
use crate::ir::{DType, Op};

impl Graph {
    pub fn reshape(&mut self, x: &Value, shape: &[Size]) -> Outcome<Value> {
        check_shape(shape)?;
        let misfit = || format!("`{}` is {}, and cannot become {}", x.name, listed(&x.shape), listed(shape));
        if PROBES.iter().any(|&batch| product_at(shape, batch) != product_at(&x.shape, batch)) {
            return Err(misfit());
        }
        let sizes = Vec::from_iter(shape.iter().map(|size| size.base as usize));
        let contents = match &x.contents {
            _ if x.shape == shape => return Ok(x.clone()),
            _ if shape.iter().any(|size| size.is_open()) => None,
            Contents::Constant(tensor) => tensor.reshaped(&sizes).ok().map(Contents::Constant),
            Contents::Sizes(_) => Some(x.contents.clone()),
            _ => None,
        };
        if let Some(contents) = contents {
            return Ok(Value {
                name: self.fresh("constant"),
                dtype: x.dtype,
                shape: shape.to_vec(),
                contents,
            });
        }
        let entry = |(axis, &size): (usize, &Size)| match size.fixed() {
            Some(size @ 1..) => size,
            _ if x.shape.get(axis) == Some(&size) => 0,
            _ => -1,
        };
        let op = Op::new("reshape2").attr("shape", Vec::from_iter(shape.iter().enumerate().map(entry)));
        self.emit(op, &[("X", x)])
    }

    /// Gives `x` an axis of size 1 at `axis`.
    pub fn unsqueeze(&mut self, x: &Value, axis: usize) -> Outcome<Value> {
        self.reshape(x, &[&x.shape[..axis], &[Size::ONE], &x.shape[axis..]].concat())
    }

    /// Makes a list broadcast along `axis` of a tensor with `rank` axes.
    pub fn along(&mut self, list: &Value, axis: usize, rank: usize) -> Outcome<Value> {
        let ones = vec![Size::ONE; rank.saturating_sub(axis + 1)];
        self.reshape(list, &[&list.shape[..], &ones].concat())
    }

    pub fn transpose(&mut self, x: &Value, order: &[usize]) -> Outcome<Value> {
        let inverse: Option<Vec<usize>> =
            (0..x.rank()).map(|axis| order.iter().position(|&from| from == axis)).collect();
        let inverse = inverse.filter(|_| order.len() == x.rank());
        let inverse = inverse.ok_or_else(|| format!("{order:?} is no order of the axes of `{}`", x.name))?;
        if order.is_sorted() {
            return Ok(x.clone());
        }
        let shape = Vec::from_iter(order.iter().map(|&axis| x.shape[axis]));
        let source = |place: &[usize]| x.at(&Vec::from_iter(inverse.iter().map(|&axis| place[axis])));
        let op = Op::new("transpose2").attr("axis", Vec::from_iter(order.iter().map(|&axis| axis as i64)));
        self.fold(x.dtype, &shape, source).map_or_else(|| self.emit(op, &[("X", x)]), Ok)
    }

    /// Broadcasts `x` against `shape`.
    pub fn expand(&mut self, x: &Value, shape: &[Size]) -> Outcome<Value> {
        check_shape(shape)?;
        let shape = broadcast(&x.shape, shape)?;
        let mut x = self.reshape(x, &with_rank(&x.shape, shape.len()))?;
        // No attribute can hold a size that depends on the batch, so a product with ones stretches such an axis.
        for (axis, &size) in shape.iter().enumerate() {
            if size.is_open() && x.shape[axis] != size {
                let mut ones = self.ones(size)?;
                ones = self.along(&ones, axis, shape.len())?;
                if x.dtype != ones.dtype {
                    ones = self.filled_like(&ones, x.dtype, 1.0)?;
                }
                let kind = if x.dtype == DType::Bool { "logical_and" } else { "elementwise_mul" };
                x = self.binary(kind, &x, &ones)?;
            }
        }
        if x.shape == shape {
            return Ok(x);
        }
        let op = Op::new("expand_v2").attr("shape", Vec::from_iter(shape.iter().map(|size| size.declared())));
        self.fold(x.dtype, &shape, |place| x.at(place)).map_or_else(|| self.emit(op, &[("X", &x)]), Ok)
    }

    /// A list of `count` int64 ones.
    pub fn ones(&mut self, count: Size) -> Outcome<Value> {
        match count {
            Size { per_row: 0, .. } => {
                let one = self.size(Size::ONE)?;
                self.expand(&one, &[count])
            }
            Size::BATCH => self.one_for_each_row(),
            Size { per_row: 1.., base: 0.. } => {
                let rows = self.one_for_each_row()?;
                let op = Op::new("tile").attr("repeat_times", vec![count.per_row]);
                let parts = [self.emit(op, &[("X", &rows)])?, self.ones(count.base.into())?];
                self.concat(&parts, 0)
            }
            Size { per_row: 1.., base: ..0 } if count.at(1) >= 0 => {
                let more = self.ones(Size { base: 0, ..count })?;
                self.slice(&more, 0, Size::ZERO, count)
            }
            _ => Err(format!("it needs an axis of size {count}")),
        }
    }

    fn one_for_each_row(&mut self) -> Outcome<Value> {
        if let Some(ones) = self.batch_ones.as_ref().filter(|ones| self.has_variable(&ones.name)) {
            return Ok(ones.clone());
        }
        let mut column = self.batched_input.clone().ok_or("no input has the batch as its first axis")?;
        for axis in 1..column.rank() {
            column = self.slice(&column, axis, Size::ZERO, Size::ONE)?;
        }
        let column = self.filled_like(&column, DType::Int64, 1.0)?;
        let ones = self.reshape(&column, &[Size::BATCH])?;
        self.batch_ones = Some(ones.clone());
        Ok(ones)
    }

    /// The `count` int64s `start`, `start + step` and so on.
    pub fn range(&mut self, start: Size, count: Size, step: i64) -> Outcome<Value> {
        let term = |place: &[usize]| {
            let offset = step.checked_mul(place[0] as i64)?;
            Some(Element::Int(Size { base: start.base.checked_add(offset)?, ..start }))
        };
        if let Some(value) = self.fold(DType::Int64, &[count], term) {
            return Ok(value);
        }
        let ones = self.ones(count)?;
        let mut terms = self.emit(Op::new("cumsum").attr("exclusive", true), &[("X", &ones)])?;
        if (start, step) != (Size::ZERO, 1) {
            let (start, step) = (self.size(start)?, self.size(step.into())?);
            terms = self.mul(&terms, &step)?;
            terms = self.add(&terms, &start)?;
        }
        Ok(terms)
    }

    /// The int64 place of each cell along one axis of `shape`, ready to broadcast to it.
    pub fn places(&mut self, shape: &[Size], axis: usize) -> Outcome<Value> {
        let places = self.range(Size::ZERO, shape[axis], 1)?;
        self.along(&places, axis, shape.len())
    }

    /// `count` cells of an axis from `start` on.
    pub fn slice(&mut self, x: &Value, axis: usize, start: Size, count: Size) -> Outcome<Value> {
        self.strided(x, axis, start, count, 1)
    }

    /// `count` cells of an axis, `step` apart.
    pub fn strided(&mut self, x: &Value, axis: usize, start: Size, count: Size, step: i64) -> Outcome<Value> {
        let size = x.shape[axis];
        if (start, count, step) == (Size::ZERO, size, 1) {
            return Ok(x.clone());
        }
        // As `slice` writes a place: from the start, or if negative from the end.
        let bound = |place: Size| match place.fixed() {
            None if place == size => Some(i32::MAX.into()),
            None => (place.per_row == size.per_row).then(|| place.base.saturating_sub(size.base)),
            fixed => fixed,
        };
        let end = Size::of(|batch| start.at(batch).checked_add(count.at(batch)))?;
        match (bound(start), bound(end)) {
            (Some(start), Some(end)) if step == 1 && !x.is_known() => {
                let op = Op::new("slice").attr("axes", vec![axis as i64]);
                self.emit(op.attr("starts", vec![start]).attr("ends", vec![end]), &[("Input", x)])
            }
            _ => {
                let cells = self.range(start, count, step)?;
                self.gather(x, axis, &cells)
            }
        }
    }

    /// The cell of an axis at `place`, without that axis.
    pub fn cell(&mut self, x: &Value, axis: usize, place: Size) -> Outcome<Value> {
        let cell = self.slice(x, axis, place, Size::ONE)?;
        self.reshape(&cell, &replaced(&x.shape, axis, &[]))
    }

    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Outcome<Value> {
        let first = parts.first().ok_or("it has nothing to join")?;
        let parts = Vec::from_iter(parts.iter().filter(|part| part.shape.get(axis) != Some(&Size::ZERO)));
        let rest =
            |part: &Value| (axis < part.rank()).then(|| (part.dtype, replaced(&part.shape, axis, &[])));
        match parts[..] {
            [] => return Ok(first.clone()),
            _ if parts.iter().any(|part| rest(part).is_none() || rest(part) != rest(parts[0])) => {
                return Err("its inputs differ in dtype or shape".to_owned());
            }
            [only] => return Ok(only.clone()),
            _ => {}
        }
        let total = Size::of(|batch| {
            parts.iter().try_fold(0i64, |total, part| total.checked_add(part.shape[axis].at(batch)))
        })?;
        let mut starts = vec![0usize];
        for (index, part) in parts.iter().enumerate() {
            starts.push(starts[index].saturating_add(part.shape[axis].base as usize));
        }
        let source = |place: &[usize]| {
            let part = starts.partition_point(|&start| start <= place[axis]) - 1;
            let mut place = place.to_vec();
            place[axis] -= starts[part];
            parts.get(part)?.at(&place)
        };
        let inputs = Vec::from_iter(parts.iter().map(|&part| ("X", part)));
        let folded = self.fold(parts[0].dtype, &replaced(&parts[0].shape, axis, &[total]), source);
        folded.map_or_else(|| self.emit(Op::new("concat").attr("axis", axis as i64), &inputs), Ok)
    }

    /// Puts `before` and `after` cells of a 0-D value around an axis.
    pub fn pad(&mut self, x: &Value, axis: usize, [before, after]: [i64; 2], fill: &Value) -> Outcome<Value> {
        let mut parts = vec![x.clone()];
        for (position, count) in [(1, after), (0, before)].into_iter().filter(|&(_, count)| count > 0) {
            parts.insert(position, self.expand(fill, &replaced(&x.shape, axis, &[count.into()]))?);
        }
        self.concat(&parts, axis)
    }

    /// Replaces an axis by the shape of `indices`, which must not be negative.
    pub fn gather(&mut self, x: &Value, axis: usize, indices: &Value) -> Outcome<Value> {
        let shape = replaced(&x.shape, axis, &indices.shape);
        let source = |place: &[usize]| {
            let (outer, rest) = place.split_at(axis);
            let (own, inner) = rest.split_at(indices.rank());
            let index =
                indices.at(own)?.size()?.fixed().filter(|index| (0..x.shape[axis].base).contains(index))?;
            x.at(&[outer, &[index as usize], inner].concat())
        };
        if let Some(value) = self.fold(x.dtype, &shape, source) {
            return Ok(value);
        }
        if axis == 0 && x.rank() == 2 && x.dtype.is_float() && indices.rank() > 0 {
            return self.emit(Op::new("lookup_table_v2"), &[("W", x), ("Ids", indices)]);
        }
        let list = self.reshape(indices, &[Size::product(&indices.shape)?])?;
        let picked = self.emit(Op::new("gather").attr("axis", axis as i64), &[("X", x), ("Index", &list)])?;
        self.reshape(&picked, &shape)
    }

    /// The cells of an axis that `source` names for each of `count` places.
    pub fn pick(
        &mut self,
        x: &Value,
        axis: usize,
        count: i64,
        source: impl Fn(i64) -> i64,
    ) -> Outcome<Value> {
        let cells = self.fold(DType::Int64, &[count.into()], |at| Some(Element::int(source(at[0] as i64))));
        self.gather(x, axis, &cells.ok_or_else(|| format!("an axis of size {count} is out of range"))?)
    }

    /// Indices as int64, with the negative ones counted from the end of an axis of this size.
    pub fn wrap(&mut self, indices: &Value, size: Size) -> Outcome<Value> {
        if !matches!(indices.dtype, DType::Int32 | DType::Int64) {
            return Err(format!("the indices `{}` are {}", indices.name, indices.dtype));
        }
        let (indices, size) = (self.cast(indices, DType::Int64)?, self.size(size)?);
        let is_negative = self.with_number("less_than", &indices, 0.0)?;
        let from_end = self.add(&indices, &size)?;
        let wrapped = self.select(&is_negative, &from_end, &indices)?;
        // The error for an index out of range names this variable.
        let name = self.names.fresh(&format!("{}.wrapped", indices.name));
        Ok(self.name_outputs(vec![wrapped], &[name])?.remove(0))
    }
}

fn check_shape(shape: &[Size]) -> Outcome<()> {
    if shape.iter().any(|size| size.per_row < 0 || size.at(1) < 0) {
        return Err(format!("the shape {} has a negative size", listed(shape)));
    }
    limits::check_shape(&Vec::from_iter(shape.iter().map(|size| size.at(1))))
}
