//! Runs shape rules.

use std::ops::Deref;

use super::{Call, Holds, OpResult};
use crate::collections::HashMap;
use crate::ir::{Block, EMPTY, Role, TensorType, VarKind};

/// The types of variables, by name.
pub(crate) type Types<'a> = &'a dyn Fn(&str) -> Option<&'a TensorType>;

/// What a shape rule sees. Axes of size -1 are unknown until a plan runs the rule again with the data's shapes.
pub(crate) struct Infer<'a> {
    call: Call<'a>,
    types: Types<'a>,
    outputs: Vec<(&'a str, TensorType)>,
}

impl<'a> Deref for Infer<'a> {
    type Target = Call<'a>;

    fn deref(&self) -> &Call<'a> {
        &self.call
    }
}

impl<'a> Infer<'a> {
    pub fn new(call: Call<'a>, types: Types<'a>) -> Self {
        Self { call, types, outputs: Vec::new() }
    }

    /// Each output variable with its type. The op must have no [`Call::faults`].
    pub fn run(mut self) -> OpResult<Vec<(&'a str, TensorType)>> {
        self.check_floating_types()?;
        (self.call.def.shape_rule)(&mut self)?;
        Ok(self.outputs)
    }

    fn check_floating_types(&self) -> OpResult {
        // The gradient of a sum that converts reads both types.
        if self.def.default_attr("out_dtype").is_some() && self.optional_dtype("out_dtype").is_some() {
            return Ok(());
        }
        let data = self
            .op
            .inputs
            .entries()
            .filter(|(slot, _)| self.def.input_slot(slot).is_some_and(|slot| slot.holds == Holds::Data));
        let mut floats = data
            .filter_map(|(_, name)| Some((name, (self.types)(name)?.dtype)))
            .filter(|(_, dtype)| dtype.is_float());
        let Some((first, dtype)) = floats.next() else { return Ok(()) };
        match floats.find(|(_, other)| *other != dtype) {
            Some((second, other)) => {
                Err(format!("`{first}` is {dtype} but `{second}` is {other}; cast one of them"))
            }
            None => Ok(()),
        }
    }

    pub fn input(&self, slot: &str) -> OpResult<&'a TensorType> {
        self.optional(slot).ok_or_else(|| format!("the input slot `{slot}` needs a tensor"))
    }

    pub fn optional(&self, slot: &str) -> Option<&'a TensorType> {
        (self.types)(self.op.inputs.first(slot)?)
    }

    pub fn inputs(&self, slot: &str) -> Vec<&'a TensorType> {
        self.op.inputs.get(slot).iter().filter_map(|name| (self.types)(name)).collect()
    }

    /// An input for an error message, such as `` `x` (fp32[-1, 3]) ``.
    pub fn describe(&self, slot: &str) -> String {
        match (self.op.inputs.first(slot), self.optional(slot)) {
            (Some(name), Some(ty)) => format!("`{name}` ({ty})"),
            _ => slot.to_owned(),
        }
    }

    /// Gives an output its type; does nothing if the op leaves the slot empty.
    pub fn set(&mut self, slot: &str, ty: TensorType) {
        self.set_all(slot, [ty]);
    }

    /// Gives the variables of a list slot their types, by position.
    pub fn set_all(&mut self, slot: &str, types: impl IntoIterator<Item = TensorType>) {
        let names = self.call.op.outputs.get(slot).iter().map(String::as_str);
        self.outputs.extend(names.zip(types).filter(|(name, _)| *name != EMPTY));
    }
}

/// The types in a verified block's forward pass if each open axis of its data has `size`, where they are not as declared.
///
/// An open axis need not be the batch's: a reshape may have merged that with the tokens'.
pub(crate) fn types_at(block: &Block, size: u64) -> HashMap<&str, TensorType> {
    let is_open = |name: &str| block.ty(name).is_some_and(|ty| ty.shape.contains(&-1));
    let data = block.vars().filter(|var| var.kind == VarKind::Data && is_open(&var.name));
    let mut known: HashMap<&str, TensorType> =
        data.filter_map(|var| Some((var.name.as_str(), var.ty.clone()?))).collect();
    known
        .values_mut()
        .flat_map(|ty| &mut ty.shape)
        .filter(|axis| **axis < 0)
        .for_each(|axis| *axis = size as i64);
    for op in block.ops.iter().filter(|op| op.role == Role::Forward && op.outputs.names().any(is_open)) {
        let Some(def) = super::find(&op.kind).filter(|_| op.blocks.is_empty()) else { continue };
        let (call, types) = (Call { op, def }, |name: &str| known.get(name).or(block.ty(name)));
        if call.faults().is_empty() {
            let outputs = Infer::new(call, &types).run().unwrap_or_default().into_iter();
            let own = |(name, ty): (&str, _)| Some((op.outputs.names().find(|it| *it == name)?, ty));
            let outputs = Vec::from_iter(outputs.filter_map(own));
            known.extend(outputs);
        }
    }
    known
}
