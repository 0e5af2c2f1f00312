//! An op seen through its definition: attributes with their defaults, and checks of its slots.

use super::{OpDef, OpResult, Slot};
use crate::error::suggest;
use crate::ir::{Attr, DType, Dialect, Op, Slots};

/// The getters are for attributes that the definition lists, on an op that [`Call::faults`] accepts.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub op: &'a Op,
    pub def: &'a OpDef,
}

impl<'a> Call<'a> {
    fn attr(&self, name: &str) -> Option<&'a Attr> {
        debug_assert!(self.def.default_attr(name).is_some(), "{} defines no {name}", self.def.name);
        self.op.attrs.get(name).or_else(|| self.def.default_attr(name))
    }

    pub fn flag(&self, name: &str) -> bool {
        self.attr(name).and_then(Attr::as_bool).unwrap_or_default()
    }

    pub fn int(&self, name: &str) -> i64 {
        self.attr(name).and_then(Attr::as_int).unwrap_or_default()
    }

    /// Rounded to the declared type, so that a program means the same before and after it is stored.
    pub fn float(&self, name: &str) -> f64 {
        let value = self.attr(name).and_then(Attr::as_float).unwrap_or_default();
        if matches!(self.def.default_attr(name), Some(Attr::Float(_))) {
            DType::Fp32.round(value)
        } else {
            value
        }
    }

    pub fn text(&self, name: &str) -> &'a str {
        self.attr(name).and_then(Attr::as_str).unwrap_or_default()
    }

    pub fn ints(&self, name: &str) -> Vec<i64> {
        self.attr(name).and_then(Attr::as_ints).unwrap_or_default()
    }

    /// `None` if the attribute is unset (-1) or names a dtype that we lack.
    pub fn optional_dtype(&self, name: &str) -> Option<DType> {
        self.attr(name).and_then(Attr::as_dtype)
    }

    pub fn dtype(&self, name: &str) -> OpResult<DType> {
        self.optional_dtype(name)
            .ok_or_else(|| format!("set the attribute `{name}` to a supported dtype, such as fp32"))
    }

    pub fn has_input(&self, slot: &str) -> bool {
        self.op.inputs.get(slot).iter().any(|name| name != crate::ir::EMPTY)
    }

    /// Whether the op has a variable in this output slot.
    pub fn wants(&self, slot: &str) -> bool {
        self.op.outputs.get(slot).iter().any(|name| name != crate::ir::EMPTY)
    }

    /// Whether variables stand in for attributes that its shape rule needs, until a plan works them out.
    pub fn awaits_sizes(&self) -> bool {
        self.def.inputs.iter().any(|slot| slot.sets.is_some() && slot.optional && self.has_input(&slot.name))
    }

    /// Whether the types of its outputs follow from those of its inputs. If not, they must be declared.
    pub fn is_inferable(&self) -> bool {
        !self.is_dynamic() && (self.def.forward.is_some() || !self.awaits_sizes())
    }

    /// Whether the op takes an axis or another attribute from a variable, or is one of Paddle's with a dtype
    /// that we lack, such as int8. No definition describes those.
    /// Such an op is treated as an unknown one: carried through at its declared types, and never run.
    pub fn is_dynamic(&self) -> bool {
        let undescribed = |(slot, _): (&str, &[String])| {
            self.op.is_from(Dialect::Paddle) && self.def.input_slot(slot).is_none() && self.has_input(slot)
        };
        let foreign_dtype = |(name, value): (&str, &Attr)| {
            matches!((value, self.def.default_attr(name)), (Attr::Int(0..), Some(Attr::DType(_))))
                && value.as_dtype().is_none()
        };
        self.op.inputs.iter().any(undescribed)
            || (self.op.is_from(Dialect::Paddle) && self.op.attrs.iter().any(foreign_dtype))
            || self.op.attrs.iter().any(|(_, value)| matches!(value, Attr::Var(_) | Attr::Vars(_)))
    }

    /// What is wrong with the op's slots and the types of its attributes.
    pub fn faults(&self) -> Vec<String> {
        let mut faults = slot_faults("input", &self.op.inputs, &self.def.inputs);
        faults.extend(slot_faults("output", &self.op.outputs, &self.def.outputs));
        for (name, value) in self.op.attrs.iter() {
            if let Some(default) = self.def.default_attr(name).filter(|default| !fits(name, value, default)) {
                faults.push(format!(
                    "the attribute `{name}` cannot be {value}; give a value like its default, {default}"
                ));
            }
        }
        faults
    }
}

/// A dtype attribute that is unset by default is declared as the integer -1, yet may be given by name.
fn fits(name: &str, value: &Attr, default: &Attr) -> bool {
    value.converted_like(default).is_some() || name.ends_with("dtype") && value.as_dtype().is_some()
}

fn slot_faults(side: &str, given: &Slots, defined: &[Slot]) -> Vec<String> {
    let mut faults = Vec::new();
    let known = || defined.iter().map(|slot| slot.name.as_str());
    for (name, variables) in given.iter().filter(|(_, variables)| !variables.is_empty()) {
        match defined.iter().find(|slot| slot.name == name) {
            None => {
                let (all, hint) = (known().collect::<Vec<_>>().join(", "), suggest(name, known()));
                faults.push(format!("there is no {side} slot `{name}` (the slots are: {all}){hint}"));
            }
            Some(slot) if variables.len() > 1 && !slot.list => {
                faults.push(format!("the {side} slot `{name}` takes one variable, not {}", variables.len()));
            }
            Some(_) => {}
        }
    }
    let missing =
        defined.iter().filter(|slot| !slot.optional && !given.entries().any(|(name, _)| name == slot.name));
    faults.extend(missing.map(|slot| format!("the {side} slot `{}` needs a variable", slot.name)));
    faults
}
