//! The unknown op that stands for a node which cannot be translated.

use super::{Walk, computed};
use crate::formats::import::Outcome;
use crate::formats::import::value::{Contents, Value};
use crate::formats::onnx::import::axes::declared_type;
use crate::formats::onnx::import::order;
use crate::formats::onnx::signature::{Signature, Slot, measures};
use crate::formats::onnx::wire::NodeProto;
use crate::ir::{Op, VarKind};
use crate::ops::{KEPT, MEASURED, TIED, UNTRANSLATED};

impl<'a> Walk<'a> {
    /// Its slots say which of its values change precision together.
    ///
    /// If the node's bodies have ops of their own, it reads `from_bodies` in place of all that they capture.
    pub(super) fn carry(
        &mut self,
        proto: &'a NodeProto,
        from_bodies: Option<Vec<String>>,
        reason: String,
    ) -> Outcome<()> {
        let domain = if proto.is_standard() { "onnx" } else { proto.domain() };
        let mut op = Op::new(format!("{domain}.{}", proto.op_type())).attr(UNTRANSLATED, reason);
        if let Some(filled) =
            proto.is_one_of("ConstantOfShape").then(|| self.model.held_by(proto).ok()?).flatten()
        {
            op.attrs.set("value", filled.values().next().unwrap_or(0.0) as f32);
        }
        let signature = Signature::of(proto, self.model.opset);
        let is_kept = |slot: Option<Slot>| matches!(slot, Some(Slot::Kept | Slot::Always(_)));
        let captured = if from_bodies.is_some() { Vec::new() } else { order::captured(proto) };
        let inputs = proto.input.iter().map(String::as_str).chain(captured);
        for (position, name) in inputs.enumerate().filter(|(_, name)| !name.is_empty()) {
            let slot = match signature.map(|signature| signature.input(position)) {
                _ if measures(proto, position) => MEASURED,
                slot if is_kept(slot) => KEPT,
                _ => TIED[0],
            };
            op = op.input(slot, self.place(name)?);
            // Through these, the op depends on the nodes that made its sequence.
            let tensors = self.sequences.get(name).into_iter().flatten().filter(|tensor| !tensor.is_known());
            op = tensors.fold(op, |op, tensor| op.input(KEPT, &tensor.name));
        }
        op = from_bodies.into_iter().flatten().fold(op, |op, variable| op.input(TIED[0], variable));
        for (position, name) in proto.output.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            // What a body declares is not checked against its passes, and often holds for the first alone.
            let info = self.declared.get(name.as_str()).copied().filter(|_| self.depth == 0);
            let ty = info.and_then(|info| declared_type(info, self.symbols)).or(self.sizeless(name));
            let variable = self.variable_for(name);
            let supplied = self.supplied.get(&variable);
            self.declare(&variable, VarKind::Temp, supplied.map(|(ty, _)| ty.clone()).or(ty));
            let supplied = supplied.map(|(ty, sizes)| {
                self.doubtful.remove(name.as_str());
                let value = computed(name, ty.dtype, ty.shape.iter().map(|&size| size.into()).collect());
                Value { contents: sizes.clone().map_or(Contents::Computed, Contents::Constant), ..value }
            });
            match supplied.or_else(|| self.declared_value(info?)) {
                Some(value) => {
                    self.guesses.remove(name.as_str());
                    self.values.insert(name.clone(), Value { name: variable.clone(), ..value });
                }
                None => self.doubt(name, proto),
            }
            let is_kept = is_kept(signature.map(|signature| signature.output(position)));
            op = op.output(if is_kept { KEPT } else { TIED[1] }, variable);
        }
        self.graph.push(op, &[]);
        Ok(())
    }

    /// Notes that a result's sizes are unknown. They are most likely those of its node's first input.
    fn doubt(&mut self, name: &'a str, proto: &NodeProto) {
        self.doubtful.insert(name);
        let first =
            proto.input.first().and_then(|first| self.values.get(first).or(self.guesses.get(&**first)));
        if let Some((first, dtype)) = first.zip(self.dtypes.get(name)) {
            let guess = computed(name, dtype, first.shape.clone());
            self.guesses.entry(name).or_insert(guess);
        }
    }
}
