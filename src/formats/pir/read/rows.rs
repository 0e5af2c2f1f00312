//! Translates an op by its row of the table.

use std::sync::Arc;

use super::super::attr::{self, Kind};
use super::super::extras::OpExtras;
use super::super::table::{Field, Operand, Row};
use super::super::types::Type;
use super::super::wire;
use super::{Cell, Held, Misfit, Reader};
use crate::formats::import::value::Element;
use crate::formats::limits::excerpt;
use crate::ir::{Attr, GRAD, Op, Place, Slots, TensorType, Var, VarKind};
use crate::ops::{self, Call, Holds, OpDef};

/// Attributes by which Paddle's tools label an op, and which no kernel reads.
const LABELS: &[&str] = &[
    "chunk_id",
    "op_device",
    "op_dist_attr",
    "op_namescope",
    "op_role",
    "origin_id",
    "persistable",
    "place",
    "stop_gradient",
    "struct_name",
    "value_name",
];

impl Reader<'_> {
    /// Changes nothing unless the op fits. With `in_place`, its first result overwrites its first operand.
    pub(super) fn translate(&mut self, source: &wire::Op, row: &Row, in_place: bool) -> Result<(), Misfit> {
        check_count("operands", source.operands().len(), row.operands.len())?;
        check_count("results", source.results().len(), row.results.len())?;
        let (mut op, mut extras) = (Op::new(&row.def.name), OpExtras::default());
        for (position, &operand) in row.operands.iter().enumerate() {
            self.read_operand(&mut op, &mut extras, row, operand, self.operand(source, position)?)?;
        }
        read_attrs(source, row, &mut op, &mut extras)?;
        for (result, output) in source.results().iter().zip(&row.results) {
            let holds_data = row.def.output_slot(output.slot).is_some_and(|it| it.holds != Holds::Nothing);
            match Type::of(&result.ty)? {
                Type::Other if holds_data => {
                    return Err(Misfit::Unsupported("its result has a type that halfpass lacks".to_owned()));
                }
                Type::List(_) if !output.is_list => return Err("a result is a list".to_owned().into()),
                Type::Tensor(_) if output.is_list => return Err("a result is no list".to_owned().into()),
                _ => {}
            }
        }
        op.place = self.place_of_forward(row, &op);
        self.adapt(source, &mut op, &mut extras)?;
        self.check_dtypes(source, &op)?;
        if op.kind == row.def.name {
            self.link_to_forward(source, row, &mut op)?;
        }
        let def = ops::find(&op.kind).unwrap_or(row.def);
        let contents = self.fold(source, &op);
        for (position, output) in row.results.iter().enumerate() {
            let slot = if def.name == row.def.name { output.slot } else { "Out" };
            let overwritten = output.overwrites.or((in_place && position == 0).then_some(0));
            let overwrites =
                overwritten.map_or(Ok(Held::Nothing), |operand| self.operand(source, operand))?;
            let is_absent = overwritten.is_some() && matches!(overwrites, Held::Nothing);
            if is_absent || def.output_slot(slot).is_none() {
                self.bind(source.results()[position].id, Held::Nothing)?;
                continue;
            }
            let held = self.result(source, position, overwrites)?;
            self.fill(&mut op.outputs, slot, &held);
            self.correct_result(&op, &held);
            if let (Held::One(cell), Some(contents)) = (held, &contents)
                && self.is_own(cell)
            {
                self.cells[cell].contents = contents.clone();
                self.dispensable.insert(self.cells[cell].name.clone());
            }
        }
        if row.name.starts_with("share_data") {
            self.share_memory(source)?;
        }
        self.undeclare_side_results(Call { op: &op, def }, &mut extras);
        if def.gradient.is_some() {
            let position = self.graph.program.main.ops.len();
            for name in op.inputs.names().chain(op.outputs.names()) {
                self.forward_ops.entry((op.kind.clone(), name.to_owned())).or_default().push(position);
            }
        }
        self.push(op, &extras);
        Ok(())
    }

    fn read_operand(
        &self,
        op: &mut Op,
        extras: &mut OpExtras,
        row: &Row,
        operand: Operand,
        held: Held,
    ) -> Result<(), Misfit> {
        let is_list = matches!(held, Held::List(_));
        let slot = match operand {
            _ if matches!(held, Held::Nothing) => return Ok(()),
            Operand::Ignored(_) => {
                let cell = held.cells().into_iter().flatten().next().map(|cell| &self.cells[cell]);
                extras.ignored =
                    cell.map(|cell| cell.name.clone()).filter(|name| self.named.contains_key(name));
                return Ok(());
            }
            Operand::Slot { name, is_list: takes_list } if is_list != takes_list => {
                let (is, belongs) = if is_list { ("a list", "a tensor") } else { ("a tensor", "a list") };
                return Err(format!("its operand `{name}` is {is}, where {belongs} belongs").into());
            }
            Operand::Slot { name, .. } if row.def.input_slot(name).is_some() => name,
            // PIR gives some gradients more than ours need.
            Operand::Slot { .. } if row.def.forward.is_some() => return Ok(()),
            Operand::Slot { name, .. } => {
                return Err(Misfit::Unsupported(format!("halfpass does not translate its operand `{name}`")));
            }
            Operand::Setting { attr, kind, .. } => {
                if let Some(value) = self.setting(&held, kind) {
                    op.attrs.set(attr, converted(row.def, attr, value)?);
                    return Ok(());
                }
                let slot_for =
                    |is_list| row.computed_slots(operand).find(|&(_, takes_list)| takes_list == is_list);
                let slot = slot_for(is_list);
                if let (None, Some((slot, _)), Some(parts)) = (slot, slot_for(true), self.stacked(&held)) {
                    op.inputs.set(slot, parts);
                    return Ok(());
                }
                slot.ok_or_else(|| Misfit::Unsupported(format!("its `{attr}` is only known at run time")))?.0
            }
        };
        let holds_data = row.def.input_slot(slot).is_some_and(|slot| slot.holds != Holds::Nothing);
        match held.cells().into_iter().flatten().find(|&cell| holds_data && self.cells[cell].ty.is_none()) {
            Some(cell) => Err(self.no_tensor(cell)),
            None => {
                self.fill(&mut op.inputs, slot, &held);
                Ok(())
            }
        }
    }

    /// The single numbers that a recent op has stacked into this operand.
    fn stacked(&self, held: &Held) -> Option<&[String]> {
        const RECENT: usize = 256;
        let Held::One(cell) = held else { return None };
        let Cell { name, ty, .. } = &self.cells[*cell];
        let mut recent = self.graph.program.main.ops.iter().rev().take(RECENT);
        let writer = recent.find(|op| op.outputs.names().any(|output| output == name))?;
        (writer.kind == "stack" && ty.as_ref()?.shape.len() == 1).then(|| writer.inputs.get("X"))
    }

    /// The numbers in an operand, if they are known.
    fn setting(&self, held: &Held, kind: Kind) -> Option<Attr> {
        let mut numbers = Vec::new();
        for cell in held.cells() {
            let value = self.value(cell?).filter(|value| value.is_known())?;
            numbers.extend((0..).map_while(|index| value.element(index)).map(|element| match element {
                Element::Int(size) => Attr::Long(size.base),
                Element::Float(real) => Attr::Double(real),
            }));
        }
        match (kind, &numbers[..]) {
            (Kind::Ints, _) => numbers.iter().map(Attr::as_int).collect::<Option<_>>().map(Attr::Longs),
            (_, [number]) => Some(number.clone()),
            _ => None,
        }
    }

    /// Gives a gradient op the attributes and the slots of its forward op that PIR leaves out.
    fn link_to_forward(&mut self, source: &wire::Op, row: &Row, op: &mut Op) -> Result<(), Misfit> {
        let Some(position) = self.forward_of(source, row) else {
            let is_missing = |slot: &&ops::Slot| !slot.optional && op.inputs.get(&slot.name).is_empty();
            let is_in_row = |slot: &&ops::Slot| row.slots().any(|(_, name)| name == slot.name);
            return match row.def.inputs.iter().filter(is_missing).find(|slot| !is_in_row(slot)) {
                Some(_) => Err(Misfit::Unsupported("its forward op was not translated".to_owned())),
                None => Ok(()),
            };
        };
        let block = &mut self.graph.program.main;
        if row.def.input_slot("XShape").is_some_and(|slot| !slot.list) {
            let forward = &block.ops[position];
            let x = forward
                .inputs
                .first("X")
                .and_then(|x| block.ty(x).or_else(|| self.named.get(x)?.0.ty.as_ref()));
            let stem = forward.outputs.names().next().filter(|_| forward.outputs.first("XShape").is_none());
            if let Some(stem) = stem {
                let name = self.graph.names.fresh(&format!("{stem}.XShape"));
                let ty = x.map(|x| TensorType::new(x.dtype, [&[0], &x.shape[..]].concat()));
                block.ops[position].outputs.set("XShape", [&name]);
                ty.into_iter().for_each(|ty| block.declare(Var::new(&name, VarKind::Temp, ty)));
            }
        }
        let forward = &block.ops[position];
        for (name, value) in forward.attrs.iter().filter(|(name, _)| row.dropped.contains(name)) {
            if op.attrs.get(name).is_none() {
                op.attrs.set(name, value.clone());
            }
        }
        for slot in row.def.inputs.iter().filter(|slot| !slot.optional) {
            let names = [forward.inputs.get(&slot.name), forward.outputs.get(&slot.name)].concat();
            if op.inputs.get(&slot.name).is_empty() && !names.is_empty() {
                op.inputs.set(&slot.name, names);
            }
        }
        Ok(())
    }

    /// Paddle labels no gradient op. Its forward op is the last that has all its other operands.
    fn place_of_forward(&self, row: &Row, op: &Op) -> Option<Arc<Place>> {
        let shared = || op.inputs.entries().filter(|(slot, _)| !slot.ends_with(GRAD)).map(|(_, name)| name);
        let key = (row.def.forward.clone()?, shared().next()?.to_owned());
        let has_all = |forward: &&Op| {
            shared().all(|name| forward.inputs.names().chain(forward.outputs.names()).any(|own| own == name))
        };
        let candidates = self.forward_ops.get(&key)?.iter().rev();
        candidates.map(|&at| &self.graph.program.main.ops[at]).find(has_all)?.place.clone()
    }

    /// The last op that has the gradient's first other operand in the same slot, and results like its gradients.
    fn forward_of(&self, source: &wire::Op, row: &Row) -> Option<usize> {
        let kind = row.def.forward.clone()?;
        let first_cell = |position: usize| self.operand(source, position).ok()?.cells().first().copied()?;
        let (gradients, shared): (Vec<_>, Vec<_>) = row.slots().partition(|(_, slot)| slot.ends_with(GRAD));
        let (slot, cell) =
            shared.into_iter().find_map(|(position, slot)| Some((slot, first_cell(position)?)))?;
        let (name, block) = (&self.cells[cell].name, &self.graph.program.main);
        let has = |slots: &Slots| slots.first(slot) == Some(name);
        let fits = |forward: &Op| {
            gradients.iter().all(|&(position, slot)| {
                let result =
                    forward.outputs.first(slot.trim_end_matches(GRAD)).and_then(|name| block.ty(name));
                let gradient = first_cell(position).and_then(|cell| self.cells[cell].ty.as_ref());
                result.zip(gradient).is_none_or(|(result, gradient)| result.shape_agrees(gradient))
            })
        };
        let candidates = self.forward_ops.get(&(kind, name.clone()))?.iter().rev().copied();
        let sharing = candidates.filter(|&at| has(&block.ops[at].inputs) || has(&block.ops[at].outputs));
        sharing.clone().find(|&at| fits(&block.ops[at])).or_else(|| sharing.clone().next())
    }

    /// Paddle 3 gives other shapes than ours to some results that only a gradient reads, so those are inferred.
    fn undeclare_side_results(&mut self, call: Call, extras: &mut OpExtras) {
        let sides = call.def.outputs.iter().filter(|slot| slot.side && slot.holds != Holds::Nothing);
        for slot in sides.filter(|_| call.is_inferable()) {
            let is_new = |name: &&String| call.op.inputs.names().all(|input| input != *name);
            for name in call.op.outputs.get(&slot.name).iter().filter(is_new) {
                let Some(ty) = self.graph.program.main.ty(name) else { continue };
                extras.shapes.extend((!slot.list).then(|| (slot.name.clone(), ty.shape.clone())));
                self.inferred.insert(name.clone());
            }
        }
    }
}

/// Another release of Paddle may have added some, but none takes fewer.
fn check_count(what: &str, given: usize, known: usize) -> Result<(), Misfit> {
    let misfit = if given < known { Misfit::Damaged } else { Misfit::Unsupported };
    if given == known { Ok(()) } else { Err(misfit(format!("it has {given} {what}, not {known}"))) }
}

fn read_attrs(source: &wire::Op, row: &Row, op: &mut Op, extras: &mut OpExtras) -> Result<(), Misfit> {
    let decoded = |name: &str| {
        let unsupported = || Misfit::Unsupported(format!("halfpass does not translate its `{name}`"));
        attr::find(&source.attrs, name).map(|tagged| attr::decode(tagged).ok_or_else(unsupported)).transpose()
    };
    let mut taken = Vec::new();
    for field in &row.attrs {
        match *field {
            Field::Mapped { theirs, ours, kind, ref absent } => {
                taken.push(theirs);
                match decoded(theirs)? {
                    // What Paddle has added since 2.6 must not stop an op that does not use it.
                    Some((value, _)) if absent.as_ref().is_some_and(|absent| is_same(&value, absent)) => {}
                    Some((value, given)) if kind.holds(&value) => {
                        extras
                            .kinds
                            .extend(given.filter(|&given| given != kind).map(|it| (theirs.into(), it)));
                        op.attrs.set(ours, converted(row.def, ours, value)?);
                    }
                    Some((value, _)) => {
                        return Err(format!("its `{theirs}` cannot be {}", excerpt(value)).into());
                    }
                    None if absent.is_some() => {}
                    None => return Err(format!("it lacks the attribute `{theirs}`").into()),
                }
            }
            Field::Theirs { name, ref value, .. } => {
                taken.push(name);
                if let Some((given, _)) = decoded(name)?.filter(|(given, _)| !is_same(given, value)) {
                    let given = excerpt(given);
                    return Err(Misfit::Unsupported(format!(
                        "halfpass does not translate `{name}` = {given}"
                    )));
                }
            }
            Field::Ours { name, ref value, .. } => op.attrs.set(name, value.clone()),
            Field::ResultDType(name) => taken.push(name),
            Field::Place => {}
        }
    }
    for entry in &source.attrs {
        let name = entry["N"].as_str().ok_or_else(|| "an attribute has no name".to_owned())?;
        if taken.contains(&name) {
            continue;
        }
        // On our op, it keeps a run from ignoring it.
        if !LABELS.contains(&name) {
            let is_free = op.attrs.get(name).is_none() && row.def.default_attr(name).is_none();
            let value = attr::decode(&entry["AT"]).map_or(Attr::Str("?".to_owned()), |(value, _)| value);
            if !is_free {
                return Err(Misfit::Unsupported(format!("halfpass does not know its `{}`", excerpt(name))));
            }
            op.attrs.set(name, value);
        }
        extras.attrs.push(entry.clone());
    }
    Ok(())
}

fn is_same(given: &Attr, wanted: &Attr) -> bool {
    given == wanted || given.as_float().is_some() && given.as_float() == wanted.as_float()
}

/// In the type that our op declares, unless that would round it.
fn converted(def: &OpDef, name: &str, value: Attr) -> Result<Attr, Misfit> {
    let value = match value {
        // A bound beyond any axis means "to the end".
        Attr::Longs(bounds) if matches!(name, "starts" | "ends") => {
            Attr::Longs(bounds.into_iter().map(|it| it.clamp(i32::MIN.into(), i32::MAX.into())).collect())
        }
        value => value,
    };
    let Some(default) = def.default_attr(name).filter(|_| !matches!(value, Attr::DType(_))) else {
        return Ok(value);
    };
    match value.converted_like(default) {
        Some(own) if own.as_float() == value.as_float() && own.as_floats() == value.as_floats() => Ok(own),
        Some(_) => Ok(value),
        None if value.as_float().is_some() == default.as_float().is_some() => {
            Err(Misfit::Unsupported(format!("halfpass does not translate `{name}` = {}", excerpt(value))))
        }
        None => Err(format!("its `{name}` cannot be {}", excerpt(value)).into()),
    }
}
