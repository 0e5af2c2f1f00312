//! Runs shape rules.

use std::ops::Deref;

use super::{Call, Holds, OpResult};
use crate::ir::{EMPTY, TensorType};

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
