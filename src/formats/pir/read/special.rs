//! What the table cannot say: ops that change more than their spelling, and constants.

use super::super::extras::OpExtras;
use super::super::types::Type;
use super::super::wire;
use super::{Held, Misfit, Reader, only_result};
use crate::formats::import::value::{Contents, Element, Value};
use crate::ir::{Attr, DType, Op, TensorType};
use crate::ops::{self, Infer};

/// No setting has more elements, so a larger constant need not be known.
const SETTING_ELEMENTS: usize = 64;

fn first_type(op: &wire::Op) -> Option<TensorType> {
    if let Ok(Type::Tensor(ty)) = Type::of(&op.results().first()?.ty) { Some(ty) } else { None }
}

impl Reader<'_> {
    /// Completes an op that has its inputs and attributes.
    pub(super) fn adapt(
        &mut self,
        source: &wire::Op,
        op: &mut Op,
        extras: &mut OpExtras,
    ) -> Result<(), Misfit> {
        let result = first_type(source);
        let input = self.optional_cell(source, 0).ok().flatten().and_then(|cell| self.cells[cell].ty.clone());
        let (result_dtype, input_dtype) = (result.as_ref().map(|it| it.dtype), input.map(|it| it.dtype));
        match op.kind.as_str() {
            "cast" => input_dtype.into_iter().for_each(|dtype| op.attrs.set("in_dtype", dtype)),
            // The first value of a loop is declared with the type that it has later, which a shape from a variable allows.
            "fill_constant" if op.inputs.names().next().is_none() => {
                let shape = op.attrs.get("shape").and_then(Attr::as_ints).unwrap_or_default();
                if result.is_some_and(|ty| !ty.shape_agrees(&TensorType::new(ty.dtype, &shape[..]))) {
                    let shape = self.graph.list(&shape)?;
                    self.graph.place(&shape)?;
                    self.graph.commit(None);
                    op.inputs.set("ShapeTensor", [shape.name]);
                }
            }
            "reduce_any" | "reduce_all" => self.promote(source, 0, op, "X", Some(DType::Bool))?,
            // Its gradient is dense in PIR, whatever this says.
            "lookup_table_v2" => op.attrs.remove("is_sparse"),
            "set_value" => input_dtype.into_iter().for_each(|dtype| op.attrs.set("dtype", dtype)),
            // A sum of small integers is an int64, and one that keeps its dtype must follow a rewrite.
            "reduce_sum" => match result_dtype.filter(|_| result_dtype != input_dtype) {
                Some(dtype) => op.attrs.set("out_dtype", dtype),
                None => op.attrs.remove("out_dtype"),
            },
            "assign_value" if op.attrs.get("shape").is_none() => {
                let count = op.attrs.get("values").and_then(Attr::as_floats).map_or(0, |values| values.len());
                op.attrs.set("shape", vec![count as i32]);
                extras.kinds.clear();
            }
            "range" => {
                for (position, slot) in ["Start", "End", "Step"].into_iter().enumerate() {
                    self.promote(source, position, op, slot, result_dtype)?;
                }
            }
            // PIR keeps no record of the shape, and the way back is itself a transposition.
            "transpose2_grad" => {
                let order = op.attrs.get("axis").and_then(Attr::as_ints).unwrap_or_default();
                let mut inverse = Vec::from_iter(0..order.len() as i32);
                inverse.sort_by_key(|&axis| order[axis as usize].rem_euclid(order.len() as i64));
                let gradient = op.inputs.first("Out@GRAD").unwrap_or_default();
                *op = Op::new("transpose2").input("X", gradient).attr("axis", inverse);
            }
            "floor" | "ceil" | "trunc" | "rint" if !input_dtype.is_some_and(DType::is_float) => {
                *op = Op { inputs: op.inputs.clone(), ..Op::new("assign") };
            }
            // Scales that fp32 holds give the same sizes in Paddle 2, so a ProgramDesc can have them.
            kind if kind.contains("_interp_v2") => {
                let scales = op.attrs.get("double_scale").and_then(Attr::as_floats).unwrap_or_default();
                if scales.iter().all(|&scale| f64::from(scale as f32) == scale) {
                    op.attrs.remove("double_scale");
                    op.attrs.set("scale", Vec::from_iter(scales.into_iter().map(|scale| scale as f32)));
                }
            }
            "sum" => {}
            // Paddle 3 promotes by itself, as in the quotient of two integers.
            kind if ops::form(kind).is_elementwise() && result_dtype.is_some_and(DType::is_float) => {
                for (position, slot) in ["X", "Y"].into_iter().enumerate() {
                    if op.inputs.first(slot).is_some() {
                        self.promote(source, position, op, slot, result_dtype)?;
                    }
                }
            }
            _ => {}
        }
        let value = op.attrs.get("value").and_then(Attr::as_float);
        let is_wide = result_dtype.is_some_and(|it| matches!(it, DType::Fp64 | DType::Int32 | DType::Int64));
        match value.filter(|&value| is_wide && value.is_finite() && f64::from(value as f32) != value) {
            Some(value) if op.kind == "fill_constant" => op.attrs.set("str_value", value.to_string()),
            Some(value) if op.kind.starts_with("fill_") => {
                return Err(Misfit::Unsupported(format!("halfpass would round its value, {value}, to fp32")));
            }
            _ => {}
        }
        Ok(())
    }

    /// Paddle 3.3 declares the `any` of floats to be a float, but computes a truth value.
    pub(super) fn correct_result(&mut self, op: &Op, result: &Held) {
        let (&Held::One(cell), "reduce_any" | "reduce_all") = (result, op.kind.as_str()) else { return };
        let (cell, block) = (&mut self.cells[cell], &mut self.graph.program.main);
        let declared = block.var_mut(&cell.name).and_then(|var| var.ty.as_mut());
        cell.ty.iter_mut().chain(declared).for_each(|ty| ty.dtype = DType::Bool);
    }

    /// Paddle 3 has kernels for integers and truth values that we lack, such as their mean.
    pub(super) fn check_dtypes(&self, source: &wire::Op, op: &Op) -> Result<(), Misfit> {
        let Some(call) = ops::describe(op).filter(|call| call.def.forward.is_none() && call.is_inferable())
        else {
            return Ok(());
        };
        if first_type(source).is_none_or(|result| result.dtype.is_float()) {
            return Ok(());
        }
        let operands =
            (0..source.operands().len()).filter_map(|position| self.operand(source, position).ok());
        let cells =
            Vec::from_iter(operands.flat_map(|held| held.cells()).flatten().map(|cell| &self.cells[cell]));
        let lookup = |name: &str| {
            let own = cells.iter().find(|cell| cell.name == name).and_then(|cell| cell.ty.as_ref());
            own.or_else(|| self.graph.program.main.ty(name))
        };
        Infer::new(call, &lookup).run().map(drop).map_err(Misfit::Unsupported)
    }

    fn promote(
        &mut self,
        source: &wire::Op,
        position: usize,
        op: &mut Op,
        slot: &str,
        dtype: Option<DType>,
    ) -> Result<(), Misfit> {
        let x = self.computed(self.cell(source, position)?)?;
        op.inputs.set(slot, [self.graph.cast(&x, dtype.unwrap_or(x.dtype))?.name]);
        self.graph.commit(None);
        Ok(())
    }

    /// The elements of the op's result, if they are few and follow from constants.
    pub(super) fn fold(&mut self, source: &wire::Op, op: &Op) -> Option<Contents> {
        let ty = first_type(source)?;
        let shape = ty.dims().filter(|shape| shape.iter().product::<usize>() <= SETTING_ELEMENTS)?;
        let count = shape.iter().product();
        let element = |value: &Attr| match value.as_int().filter(|_| !ty.dtype.is_float()) {
            Some(whole) => Some(Element::int(whole)),
            None => value.as_float().map(Element::Float),
        };
        let known = |cell: Option<usize>| self.value(cell?).filter(Value::is_known);
        let inputs =
            || self.operand(source, 0).ok()?.cells().into_iter().map(known).collect::<Option<Vec<_>>>();
        let folded = match op.kind.as_str() {
            "fill_constant" if op.inputs.names().next().is_none() => {
                let value = op.attrs.get("value").map_or(Some(Element::int(0)), element)?;
                self.graph.constant(ty.dtype, &shape, &vec![value; count])
            }
            "assign_value" => {
                let values =
                    op.attrs.get("values")?.elements()?.iter().map(element).collect::<Option<Vec<_>>>()?;
                self.graph.constant(ty.dtype, &shape, &values)
            }
            "assign" | "cast" => {
                let x = inputs()?.pop()?;
                self.graph.cast(&x, ty.dtype)
            }
            "stack" | "concat" if shape.len() == 1 => {
                let parts = inputs()?;
                let flat =
                    |part: &Value| self.graph.reshape(part, &[*part.shape.first().unwrap_or(&1.into())]);
                let parts = parts.iter().map(flat).collect::<Result<Vec<_>, _>>().ok()?;
                self.graph.concat(&parts, 0)
            }
            _ => return None,
        };
        folded.ok().filter(|value| value.is_known() && value.ty() == ty).map(|value| value.contents)
    }

    /// Our `shape` gives int32, as Paddle 2's does.
    pub(super) fn shape64(&mut self, op: &wire::Op) -> Result<(), Misfit> {
        let x = self.computed(self.cell(op, 0)?)?;
        only_result(op)?;
        let narrow = self.graph.emit(Op::new("shape"), &[("Input", &x)]).map_err(Misfit::Unsupported)?;
        self.graph.commit(None);
        let mut cast = Op::new("cast").input("X", narrow.name).attr("in_dtype", narrow.dtype);
        let result = self.result(op, 0, Held::Nothing)?;
        self.fill(&mut cast.outputs, "Out", &result);
        self.push(cast.attr("out_dtype", DType::Int64), &OpExtras::default());
        Ok(())
    }
}
