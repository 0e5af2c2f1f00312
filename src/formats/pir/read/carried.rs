//! Ops that have no translation. Each becomes an unknown op, from which the writer can restore it.

use super::super::extras::{BlockExtras, Carried, OpExtras};
use super::super::slots::{Side, UPDATED, array_kind};
use super::super::types::Type;
use super::super::{attr, wire};
use super::overwriting::overwritten;
use super::{Held, Reader};
use crate::formats::import::Outcome;
use crate::formats::limits::excerpt;
use crate::ir::Op;
use crate::ops::UNTRANSLATED;

/// The names of the dialects, by their numbers.
const DIALECTS: [(&str, &str); 3] = [("0", "builtin"), ("1", "pd_op"), ("2", "cf")];

/// An op on arrays, with the attributes that Paddle 2 gives it.
fn array_op(source: &wire::Op) -> Option<Op> {
    let mut op = Op::new(array_kind(&source.name)?);
    for name in ["axis", "use_stack"] {
        let value = attr::find(&source.attrs, name).and_then(attr::decode);
        value.into_iter().for_each(|(value, _)| op.attrs.set(name, value));
    }
    Some(match source.name.as_str() {
        "1.slice_array" => op.attr("axes", vec![0]),
        "1.slice_array_dense" => op.attr("axes", vec![0]).attr("decrease_axis", vec![0]),
        _ => op,
    })
}

impl Reader<'_> {
    /// `why` is empty for an op that the table lacks.
    pub(super) fn carry(&mut self, source: &wire::Op, why: String) -> Outcome<()> {
        let (number, name) = source.name.split_once('.').ok_or("its name has no dialect")?;
        let dialect = DIALECTS.iter().find(|(own, _)| *own == number).map_or(number, |(_, name)| name);
        let mut op = array_op(source).unwrap_or_else(|| Op::new(excerpt(format_args!("{dialect}.{name}"))));
        if !why.is_empty() {
            op.attrs.set(UNTRANSLATED, why);
        }
        let mut form = Carried { name: source.name.clone(), ..Carried::default() };
        let (target, mut state) = (overwritten(source), Vec::new());
        for position in 0..source.operands().len() {
            let held = self.operand(source, position)?;
            form.operands.push(matches!(held, Held::List(_)));
            self.fill(&mut op.inputs, &Side::Operands.slot(&source.name, position), &held);
            // An optimizer overwrites more than its first operand.
            let names = held.cells().into_iter().flatten().map(|cell| self.cells[cell].name.clone());
            let is_state = |name: &String| self.named.get(name).is_some_and(|(var, _)| var.is_persistable());
            let may_change = target.is_some_and(|target| target != position) && source.results().len() > 1;
            state.extend(names.filter(|name| may_change && is_state(name)));
        }
        self.forget_overwritten(source);
        for region in &source.regions {
            form.regions.push(region.blocks.len());
            for block in &region.blocks {
                let mut args = Vec::new();
                let mut inner = self.region(|reader| {
                    for arg in &block.args {
                        let cell = reader.temporary(&arg.id.to_string(), &arg.ty, false)?;
                        args.push(reader.cells[cell].name.clone());
                        reader.bind(arg.id, Held::One(cell))?;
                    }
                    reader.ops(&block.ops)
                })?;
                inner.paddle = self.packer.pack(&BlockExtras { args });
                op.blocks.push(inner);
            }
        }
        for (position, result) in source.results().iter().enumerate() {
            let target = target.filter(|_| position == 0).map(|operand| self.operand(source, operand));
            form.results.push(matches!(Type::of(&result.ty)?, Type::List(_)));
            let overwrites =
                target.transpose()?.filter(|held| matches!(held, Held::List(_)) == form.results[0]);
            let held = self.result(source, position, overwrites.unwrap_or(Held::Nothing))?;
            self.fill(&mut op.outputs, &Side::Results.slot(&source.name, position), &held);
        }
        if !state.is_empty() {
            op.outputs.set(UPDATED, state);
        }
        // Recurrent layers pack their weights for cuDNN, but read them as they were.
        if name == "coalesce_tensor" {
            self.dispensable.extend(op.outputs.names().map(str::to_owned));
        }
        self.push(op, &OpExtras { attrs: source.attrs.clone(), carried: Some(form), ..OpExtras::default() });
        Ok(())
    }
}
