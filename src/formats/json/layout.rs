//! The file, as serde types. `schema/program.schema.json` is derived from them, comments included.

use std::collections::HashSet;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::attr::Literal;
#[cfg(test)]
use super::read::{DIALECTS, KINDS, ROLES};
use crate::ir::{self, Dialect, Training};

pub(super) const FORMAT: &str = "halfpass";
/// The newest version. It adds the keys `training`, `checksum`, `origin` and those of an op's place to version 1.
pub(super) const VERSION: u32 = 2;

/// In [`File::paddle`], the key of the whole program's extras.
pub(super) const PROGRAM_EXTRAS: &str = "program";

/// A main program and its startup program. `halfpass check` also checks slots, shapes and dtypes.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(title = "halfpass program, versions 1 and 2"))]
#[serde(deny_unknown_fields, expecting = "a program: an object with `format`, `version` and `main`")]
pub(super) struct File {
    #[serde(rename = "$schema")]
    _schema: Option<String>,
    // These two are checked before the rest is read, since they say how to read it.
    #[serde(rename = "format")]
    #[cfg_attr(test, schemars(with = "String", extend("const" = FORMAT)))]
    _format: IgnoredAny,
    /// 2 if the file has `training`, `checksum` or an op's `origin`, `module`, `source` or `aten`.
    #[cfg_attr(test, schemars(extend("enum" = Vec::from_iter(1..=VERSION))))]
    pub version: f64,
    /// The variable to minimise.
    pub loss: Option<String>,
    /// The results of a forward pass, in order.
    #[serde(default)]
    pub outputs: Vec<String>,
    /// A safetensors file, relative to this one, loaded after startup.
    #[cfg_attr(test, schemars(pattern("^[^/]")))]
    pub weights: Option<String>,
    /// Written by the passes. It is ignored once it or the ops have been edited.
    pub training: Option<Training>,
    /// Ties `training` to the ops that it describes.
    pub checksum: Option<String>,
    /// Runs once a step.
    pub main: Block,
    /// Runs once, first. It sees main's parameters and state.
    pub startup: Option<Block>,
    /// Opaque: what Paddle stores beyond this format. Many ops have the same extras, so they refer to them by key.
    #[serde(default)]
    pub paddle: Entries<serde_json::Value>,
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "block"))]
#[serde(deny_unknown_fields, expecting = "a block: an object with `vars` and `ops`")]
pub(super) struct Block {
    #[serde(default)]
    pub vars: Vec<Var>,
    #[serde(default)]
    pub ops: Vec<Op>,
    /// A key of the file's `paddle` table.
    pub paddle: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "var"))]
#[cfg_attr(test, schemars(extend("anyOf" = [{"required": ["dtype"]}, {"required": ["paddle"]}])))]
#[cfg_attr(test, schemars(extend("dependentRequired" = {"dtype": ["shape"], "shape": ["dtype"]})))]
#[serde(deny_unknown_fields, expecting = "a variable: an object with `name`, `kind`, `dtype` and `shape`")]
pub(super) struct Var {
    #[cfg_attr(test, schemars(length(min = 1)))]
    pub name: String,
    #[cfg_attr(test, schemars(extend("enum" = KINDS.map(ir::VarKind::name), "default" = "temp")))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[cfg_attr(test, schemars(with = "Option<ir::DType>"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dtype: Option<String>,
    /// -1 where the data decides; `[]` for a scalar.
    #[cfg_attr(test, schemars(length(max = ir::TensorType::MOST_AXES), inner(range(min = -1))))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<Vec<i64>>,
    /// False freezes a parameter.
    #[cfg_attr(test, schemars(extend("default" = true)))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trainable: Option<bool>,
    /// The backward pass stops here.
    #[cfg_attr(test, schemars(extend("default" = false)))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_gradient: Option<bool>,
    /// A key of the file's `paddle` table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paddle: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "op"))]
#[serde(deny_unknown_fields, expecting = "an op: an object with `type`, `inputs` and `outputs`")]
pub(super) struct Op {
    /// Paddle's op type, such as `matmul_v2`.
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default, skip_serializing_if = "Entries::is_empty")]
    pub inputs: Entries<Vec<String>>,
    #[serde(default, skip_serializing_if = "Entries::is_empty")]
    pub outputs: Entries<Vec<String>>,
    #[serde(default, skip_serializing_if = "Entries::is_empty")]
    pub attrs: Entries<Literal>,
    #[cfg_attr(test, schemars(extend("enum" = ROLES.map(ir::Role::name), "default" = "forward")))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// The ONNX node that the op was translated from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The type of that node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_type: Option<String>,
    /// The path of the module or layer that made the op, such as `encoder.block.0.attention`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    /// The file, line and code that made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The PyTorch operator that its node was exported from, such as `layer_norm`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub aten: Option<String>,
    /// The format whose conventions the op keeps.
    #[cfg_attr(test, schemars(extend("enum" = DIALECTS.map(Dialect::name))))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// A key of the file's `paddle` table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paddle: Option<String>,
    // The writer lays these out itself, over several lines.
    #[serde(default, skip_serializing)]
    pub blocks: Vec<Block>,
}

/// Where an op of `block` comes from if it has no `origin` key.
///
/// Version 1 lacks that key. There, a translation from ONNX shows in both labels and in declared results.
pub(super) fn implied_dialect(op: &ir::Op, block: &ir::Block, version: u32) -> Dialect {
    let is_translated = || {
        op.node.is_some()
            && op.node_type.is_some()
            && op.outputs.names().all(|name| block.var(name).is_some())
    };
    match op.paddle {
        Some(_) => Dialect::Paddle,
        None if version == 1 && is_translated() => Dialect::Onnx,
        None => Dialect::Native,
    }
}

/// A JSON object that keeps its order and refuses a repeated key.
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline, description = ""))]
pub(super) struct Entries<T>(
    #[cfg_attr(test, schemars(with = "std::collections::BTreeMap<String, T>"))] pub Vec<(String, T)>,
);

impl<T> Entries<T> {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T> Default for Entries<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Serialize> Serialize for Entries<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(EntriesVisitor(PhantomData))
    }
}

struct EntriesVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for EntriesVisitor<T> {
    type Value = Entries<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries: Vec<(String, T)> = Vec::new();
        while let Some(entry) = map.next_entry()? {
            entries.push(entry);
        }
        let mut seen = HashSet::new();
        if let Some((key, _)) = entries.iter().find(|(key, _)| entries.len() > 1 && !seen.insert(key)) {
            return Err(A::Error::custom(format!("duplicate field `{key}`")));
        }
        entries.shrink_to_fit();
        Ok(Entries(entries))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_program_schema_is_up_to_date() {
        crate::schema_tests::assert_up_to_date::<super::File>("program");
    }
}
