//! Writes an op by its row of the table.

use std::rc::Rc;

use serde_json::Value as Json;

use super::super::attr::{self, Kind};
use super::super::extras::OpExtras;
use super::super::table::{self, Field, Operand, Row};
use super::super::types;
use super::super::wire::{self, ABSENT, Output};
use super::Writer;
use crate::collections::HashMap;
use crate::formats::import::Outcome;
use crate::ir::{Attr, DType, EMPTY, GRAD, Op, TensorType};
use crate::ops::{Call, Holds};

/// A forward op as it was written, from which its gradient takes the operands that ours lacks.
pub(super) struct Written<'a> {
    op: &'a Op,
    ids: HashMap<&'static str, i64>,
}

/// The elements of a list that an op gives, which `0.split` unpacks after it.
pub(super) type Unpacked = (i64, Vec<Output>, bool);

/// Why the row cannot hold the op, if it cannot.
fn misfit(row: &Row, op: &Op, extras: &OpExtras) -> Option<String> {
    let (call, def) = (Call { op, def: row.def }, row.def);
    let is_operand = |slot: &str| {
        let computed = row.operands.iter().flat_map(|&operand| row.computed_slots(operand));
        row.slots().map(|(_, name)| name).chain(computed.map(|(name, _)| name)).any(|name| name == slot)
    };
    // What else our gradient reads, it has from its forward op.
    let is_implied =
        |slot: &str| def.forward.is_some() && def.input_slot(slot).is_some_and(|it| it.sets.is_none());
    if let Some((slot, _)) = op.inputs.entries().find(|(slot, _)| !is_operand(slot) && !is_implied(slot)) {
        return Some(format!("PIR's `{}` has no operand for its `{slot}`", row.name));
    }
    let is_result = |slot: &str| {
        row.results.iter().any(|result| result.slot == slot)
            || def.output_slot(slot).is_some_and(|slot| slot.side || slot.holds == Holds::Nothing)
    };
    if let Some((slot, _)) = op.outputs.entries().find(|(slot, _)| !is_result(slot)) {
        return Some(format!("PIR's `{}` has no result for its `{slot}`", row.name));
    }
    let mode = op.attrs.get("mode").and_then(Attr::as_str).unwrap_or_default();
    match (op.kind.as_str(), mode) {
        // Paddle 3 would take the first for `bilinear`, and rounds otherwise than Paddle 2 in the second.
        ("grid_sample", "bicubic") | ("grid_sampler", "nearest") => {
            return Some(format!("PIR's `{}` computes something else for `{mode}`", row.name));
        }
        ("einsum", _) if op.inputs.get("Operands").len() > 2 => {
            return Some("it has over two operands".into());
        }
        _ => {}
    }
    let value = |name: &str| op.attrs.get(name).or(def.default_attr(name));
    let differs = row.attrs.iter().find_map(|field| match field {
        Field::Ours { name, value: wanted, is_required: true } => {
            (value(name).and_then(|it| it.converted_like(wanted)).as_ref() != Some(wanted)).then_some(*name)
        }
        _ => None,
    });
    let is_lost = |name: &&str| {
        row.covered_attrs().all(|covered| covered != *name)
            && attr::find(&extras.attrs, name).is_none()
            && !call.is_idle(name)
    };
    let name = differs.or_else(|| op.attrs.iter().map(|(name, _)| name).find(is_lost))?;
    Some(format!("PIR's `{}` cannot hold `{name}` = {}", row.name, value(name)?))
}

impl<'a> Writer<'a> {
    pub(super) fn by_table(&mut self, op: &'a Op, extras: &OpExtras) -> Outcome<()> {
        let rows = table::rows_of_kind(&op.kind).iter().filter(|row| row.is_written());
        let Some(row) = rows.clone().find(|row| op.blocks.is_empty() && misfit(row, op, extras).is_none())
        else {
            let why = rows.clone().find_map(|row| misfit(row, op, extras));
            return Err(why.unwrap_or_else(|| "halfpass knows no such op in PIR".to_owned()));
        };
        let forward = self.forward_of(op, row);
        let mut operands = Vec::new();
        for &operand in &row.operands {
            operands.push(self.operand(op, row, operand, extras, forward.as_deref())?);
        }
        let mut ids: HashMap<&str, i64> =
            row.slots().map(|(position, slot)| (slot, operands[position])).collect();
        let (mut results, mut stops, mut lists) = (Vec::new(), Vec::new(), Vec::new());
        for output in &row.results {
            let names = op.outputs.get(output.slot);
            let stop_gradient = self.stops_gradient(op, names);
            let mut is_in_place = false;
            if let Some(position) = output.overwrites.filter(|&position| operands[position] != ABSENT) {
                let sources = op.inputs.get(row.operands[position].name());
                is_in_place = names.is_empty() || sources == names;
                if !is_in_place {
                    operands[position] = self.copy(sources, output.is_list)?;
                }
            }
            // A result that nobody wants still needs a type if the kernel writes it.
            let source = output.slot.strip_suffix(GRAD).and_then(|slot| ids.get(slot));
            let is_written =
                output.is_list && !names.is_empty() || self.needs_first_gradient(op, output.slot);
            let spare =
                output.overwrites.map(|position| &operands[position]).or(source.filter(|_| is_written));
            let spare = spare.and_then(|id| self.types.get(id)).cloned().unwrap_or_else(types::null);
            let shape = extras.shapes.get(output.slot);
            let mut result = match output.is_list {
                true => self.list_result(names, &spare, is_in_place, stop_gradient, &mut lists)?,
                false => self.result(names.first(), spare, shape, is_in_place)?,
            };
            // Paddle declares as fp32 what is only a kernel's notes to its gradient.
            if row
                .def
                .output_slot(output.slot)
                .is_some_and(|it| it.side && (it.list || it.holds == Holds::Nothing))
            {
                let elements = lists.last_mut().filter(|(list, ..)| *list == result.id).map(|it| &mut it.1);
                for output in elements.into_iter().flatten().chain([&mut result]) {
                    types::widen(&mut output.ty);
                    self.types.insert(output.id, output.ty.clone());
                }
            }
            ids.insert(output.slot, result.id);
            results.push(result);
            stops.push(stop_gradient);
        }
        let attrs = attrs(op, row, extras, results.first())?;
        self.push(wire::Op::new(&format!("1.{}", row.name), &operands, attrs, results), stops);
        self.unpack(lists);
        if row.def.gradient.is_some() {
            let written = Rc::new(Written { op, ids });
            for name in op.inputs.names().chain(op.outputs.names()) {
                self.forward_ops.entry((&op.kind, name)).or_default().push(Rc::clone(&written));
            }
        }
        Ok(())
    }

    /// Paddle's CPU kernel for bf16 crashes without it.
    fn needs_first_gradient(&self, op: &Op, slot: &str) -> bool {
        let dtype = || self.var(op.inputs.first("X")?).ok()?.dtype();
        op.kind == "matmul_v2_grad" && slot == "X@GRAD" && dtype() == Some(DType::Bf16)
    }

    /// The last op of the forward type that has the most variables in the same slots.
    fn forward_of(&self, op: &'a Op, row: &Row) -> Option<Rc<Written<'a>>> {
        let kind = row.def.forward.as_deref()?;
        // A shared weight has many ops, and their other variables few.
        let lists = op.inputs.names().filter_map(|name| self.forward_ops.get(&(kind, name)));
        let candidates = lists.min_by_key(|list| list.len())?.iter();
        let shared = |written: &&Rc<Written>| {
            let Op { inputs, outputs, .. } = written.op;
            op.inputs
                .iter()
                .filter(|(slot, names)| inputs.get(slot) == *names || outputs.get(slot) == *names)
                .count()
        };
        candidates.max_by_key(shared).cloned()
    }

    fn operand(
        &mut self,
        op: &'a Op,
        row: &Row,
        operand: Operand,
        extras: &OpExtras,
        forward: Option<&Written>,
    ) -> Outcome<i64> {
        match operand {
            Operand::Slot { name, is_list } if op.inputs.get(name).iter().any(|it| it != EMPTY) => {
                self.values(op, op.inputs.get(name), is_list)
            }
            Operand::Slot { name, .. } if row.def.forward.is_some() && row.def.input_slot(name).is_none() => {
                let id = forward.and_then(|forward| forward.ids.get(name));
                id.copied()
                    .ok_or_else(|| format!("PIR wants the `{name}` of its forward op, which is not there"))
            }
            Operand::Slot { .. } => Ok(ABSENT),
            Operand::Setting { attr, kind, .. } => {
                let mut computed = row.computed_slots(operand);
                match computed.find(|(slot, _)| op.inputs.first(slot).is_some()) {
                    Some((slot, is_list)) => self.values(op, op.inputs.get(slot), is_list),
                    None => {
                        let value = op.attrs.get(attr).or(row.def.default_attr(attr));
                        self.constant(value.ok_or_else(|| format!("it lacks `{attr}`"))?, kind)
                    }
                }
            }
            // Only a recurrent layer is written with one: the state of cuDNN's dropout.
            Operand::Ignored(_) => match extras.ignored.as_deref().and_then(|name| self.ids.get(name)) {
                Some(&id) => Ok(id),
                None => self.empty_bytes(),
            },
        }
    }

    fn empty_bytes(&mut self) -> Outcome<i64> {
        let (ty, shape) =
            (types::tensor(&TensorType::new(DType::Uint8, [0])), self.constant(&vec![0].into(), Kind::Ints)?);
        let attrs = vec![attr::entry("dtype", types::shape_and_dtype(&ty).1), attr::place(false)];
        Ok(self.helper("1.empty", &[shape], attrs, ty, true))
    }

    /// The value of one variable, or a list of several.
    pub(super) fn values(&mut self, op: &Op, names: &[String], is_list: bool) -> Outcome<i64> {
        let id = |name: &String| if name == EMPTY { Ok(ABSENT) } else { self.id(name) };
        let ids: Vec<i64> = names.iter().map(id).collect::<Outcome<_>>()?;
        Ok(if is_list {
            self.combine(&ids, self.stops_gradient(op, names))
        } else {
            ids.first().map_or(ABSENT, |id| *id)
        })
    }

    /// Copies for an op that PIR has only in place.
    fn copy(&mut self, names: &[String], is_list: bool) -> Outcome<i64> {
        let mut copies = Vec::new();
        for name in names {
            copies.push(self.helper("1.assign", &[self.id(name)?], Vec::new(), self.type_of(name)?, true));
        }
        Ok(if is_list { self.combine(&copies, true) } else { copies.first().map_or(ABSENT, |id| *id) })
    }

    /// `spare` is its type if it belongs to no variable.
    pub(super) fn result(
        &mut self,
        name: Option<&'a String>,
        spare: Json,
        shape: Option<&Vec<i64>>,
        is_in_place: bool,
    ) -> Outcome<Output> {
        let Some(name) = name.filter(|name| *name != EMPTY) else { return Ok(self.fresh(spare)) };
        let ty = match shape.zip(self.var(name)?.dtype()) {
            Some((shape, dtype)) => types::tensor(&TensorType::new(dtype, shape.clone())),
            None => self.type_of(name)?,
        };
        Ok(if is_in_place && self.stored.contains(name.as_str()) {
            self.fresh(ty)
        } else {
            self.define(name, ty)
        })
    }

    pub(super) fn list_result(
        &mut self,
        names: &'a [String],
        spare: &Json,
        is_in_place: bool,
        stop_gradient: bool,
        lists: &mut Vec<Unpacked>,
    ) -> Outcome<Output> {
        if names.is_empty() {
            return Ok(self.fresh(spare.clone()));
        }
        let mut elements = Vec::new();
        for (place, name) in names.iter().enumerate() {
            let spare = spare["D"].get(place).cloned().unwrap_or_else(types::null);
            elements.push(self.result(Some(name), spare, None, is_in_place)?);
        }
        let list = self.fresh(types::list(elements.iter().map(|element| element.ty.clone()).collect()));
        lists.push((list.id, elements, stop_gradient));
        Ok(list)
    }

    /// Finishes an op: unpacks its lists, and stores its results.
    pub(super) fn unpack(&mut self, lists: Vec<Unpacked>) {
        for (list, elements, stop_gradient) in lists {
            let stops = vec![stop_gradient; elements.len()];
            self.push(wire::Op::new("0.split", &[list], Vec::new(), elements), stops);
        }
        self.store();
    }
}

fn attrs(op: &Op, row: &Row, extras: &OpExtras, result: Option<&Output>) -> Outcome<Vec<Json>> {
    let entry = |name: &str, kind: Kind, value: &Attr| {
        let tagged = kind.encode(value).ok_or_else(|| format!("PIR's `{name}` cannot be {value}"))?;
        Ok::<_, String>(attr::entry(name, tagged))
    };
    let mut attrs = Vec::new();
    for field in &row.attrs {
        attrs.push(match *field {
            Field::Mapped { theirs, ours, kind, ref absent } => {
                let value = op.attrs.get(ours).or(row.def.default_attr(ours)).or(absent.as_ref());
                let value = value.ok_or_else(|| format!("it lacks `{ours}`"))?;
                // A list of values may have elements of any kind, and no double holds every int64.
                let own = Kind::of(value).filter(|_| ours == "values" && matches!(value, Attr::Longs(_)));
                entry(theirs, own.or(extras.kinds.get(theirs).copied()).unwrap_or(kind), value)?
            }
            Field::Theirs { name, kind, ref value } => entry(name, kind, value)?,
            Field::ResultDType(name) => {
                attr::entry(name, types::shape_and_dtype(&result.ok_or("it has no result")?.ty).1)
            }
            Field::Place if attr::find(&extras.attrs, "place").is_none() => attr::place(false),
            Field::Place | Field::Ours { .. } => continue,
        });
    }
    Ok([attrs, extras.attrs.clone()].concat())
}
