//! What a PIR file holds beyond the IR. It travels in the opaque extras, as an object where ProgramDesc's are text.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::attr::Kind;
use crate::collections::HashMap;
use crate::ir::{Block, Opaque, Program};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ProgramExtras {
    /// Paddle patches the ops of an older version as it loads them, so they must be written under that one.
    pub version: Option<i64>,
    /// The pickle that `jit.save` wrote beside the weights, packed as for a ProgramDesc.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub params_info: Option<Value>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct BlockExtras {
    /// The variables that are its arguments.
    pub args: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct VarExtras {
    /// The type of what is no tensor of ours.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ty: Option<Value>,
    /// For one that a `p` op declares: whether it is distributed, a parameter, and to be clipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parameter: Option<[u8; 3]>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct OpExtras {
    /// The attributes that are written back as they came.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attrs: Vec<Value>,
    /// The kinds of attribute that differ from the table's.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub kinds: BTreeMap<String, Kind>,
    /// By slot, the shapes that the file gives results which only a gradient reads.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub shapes: BTreeMap<String, Vec<i64>>,
    /// A persistable in an operand that our op lacks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ignored: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub carried: Option<Carried>,
    /// The reader added this `assign` to pass a value into or out of a region.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_alias: bool,
}

/// The form of an op that has no translation. Its slots are named after their positions.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Carried {
    pub name: String,
    /// For each operand, whether it is a list.
    pub operands: Vec<bool>,
    pub results: Vec<bool>,
    /// How many blocks each region has.
    pub regions: Vec<usize>,
}

/// Packs extras, and shares the equal ones.
#[derive(Default)]
pub(super) struct Packer(HashMap<String, Arc<Value>>);

impl Packer {
    pub fn pack(&mut self, extras: &impl Serialize) -> Opaque {
        let value = serde_json::to_value(extras).ok()?;
        Some(Arc::clone(self.0.entry(value.to_string()).or_insert_with(|| Arc::new(value))))
    }
}

pub(super) fn unpack<T: DeserializeOwned + Default>(extras: &Opaque) -> Result<T, String> {
    let Some(value) = extras.as_deref().filter(|value| value.is_object()) else { return Ok(T::default()) };
    T::deserialize(value).map_err(|_| {
        "an entry of the program's `paddle` table is damaged; convert the original again".to_owned()
    })
}

pub(super) fn is_ours(extras: &Opaque) -> bool {
    extras.as_deref().is_some_and(Value::is_object)
}

/// The program as if no PIR file had been its source, for writing as a ProgramDesc.
pub(in crate::formats) fn without_extras(program: &Program) -> Result<Option<Program>, String> {
    if !is_ours(&program.paddle) {
        return Ok(None);
    }
    let mut program = program.clone();
    program.paddle = unpack::<ProgramExtras>(&program.paddle)?.params_info.map(Arc::new);
    strip(&mut program.main)?;
    strip(&mut program.startup)?;
    Ok(Some(program))
}

fn strip(block: &mut Block) -> Result<(), String> {
    block.paddle = None;
    block.vars_mut().for_each(|var| var.paddle = None);
    for op in &mut block.ops {
        if unpack::<OpExtras>(&op.paddle.take())?.carried.is_some() {
            return Err(format!("the op `{}` exists only in PIR; write a .json file instead", op.kind));
        }
        op.blocks.iter_mut().try_for_each(strip)?;
    }
    Ok(())
}
