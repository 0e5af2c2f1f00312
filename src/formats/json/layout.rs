//! The file, as serde types. `schema/program.schema.json` describes the same.

use std::collections::HashSet;
use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::attr::Literal;
use crate::ir::{self, Dialect, Training};

pub(super) const FORMAT: &str = "halfpass";
/// The newest version. It adds the keys `training`, `checksum` and `origin` to version 1.
pub(super) const VERSION: u32 = 2;

/// In [`File::paddle`], the key of the whole program's extras.
pub(super) const PROGRAM_EXTRAS: &str = "program";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a program: an object with `format`, `version` and `main`")]
pub(super) struct File {
    #[serde(rename = "$schema")]
    _schema: Option<String>,
    // These two are checked before the rest is read, since they say how to read it.
    #[serde(rename = "format")]
    _format: IgnoredAny,
    pub version: f64,
    pub loss: Option<String>,
    #[serde(default)]
    pub outputs: Vec<String>,
    pub weights: Option<String>,
    pub training: Option<Training>,
    pub checksum: Option<String>,
    pub main: Block,
    pub startup: Option<Block>,
    /// What Paddle stores beyond the IR. Many ops have the same extras, so they refer to them by key.
    #[serde(default)]
    pub paddle: Entries<serde_json::Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a block: an object with `vars` and `ops`")]
pub(super) struct Block {
    #[serde(default)]
    pub vars: Vec<Var>,
    #[serde(default)]
    pub ops: Vec<Op>,
    pub paddle: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a variable: an object with `name`, `kind`, `dtype` and `shape`")]
pub(super) struct Var {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dtype: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shape: Option<Vec<i64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trainable: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_gradient: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paddle: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "an op: an object with `type`, `inputs` and `outputs`")]
pub(super) struct Op {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default, skip_serializing_if = "Entries::is_empty")]
    pub inputs: Entries<Vec<String>>,
    #[serde(default, skip_serializing_if = "Entries::is_empty")]
    pub outputs: Entries<Vec<String>>,
    #[serde(default, skip_serializing_if = "Entries::is_empty")]
    pub attrs: Entries<Literal>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paddle: Option<String>,
    /// The writer lays these out itself, over several lines.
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
pub(super) struct Entries<T>(pub Vec<(String, T)>);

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
