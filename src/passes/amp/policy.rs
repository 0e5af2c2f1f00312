//! Precisions that the user chooses for single ops. `schema/policy.schema.json` is derived from [`Stored`].

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::error::{Error, ErrorKind, Result, suggest};
use crate::ir::{Op, enclosing};

/// The first has no `narrow`, and no patterns of products.
const VERSIONS: [u32; 2] = [1, 2];

/// Patterns of ops to keep in one precision. `*` and `?` are wildcards.
///
/// A pattern is matched against an op's type, its outputs' names and its ONNX node's name and type.
/// If no op has such a label, or after `module:`, it is matched against the op's module and those around it.
/// An op's gradient follows the op, and fp32 beats half.
/// After `weight:`, a pattern means the weights that such ops read, or else the weights of that name.
///
/// Under a recipe, `half` leaves a layer out and beats `narrow`. In those two, a pattern after `forward:`, `input_grad:`
/// or `weight_grad:` means only that product of the layer.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Policy {
    /// Ops that stay in fp32.
    pub fp32: Vec<String>,
    /// Ops that run in half precision.
    pub half: Vec<String>,
    /// Layers that follow the recipe, if there is one, although they are the first or the last.
    pub narrow: Vec<String>,
}

/// Precisions chosen for single ops. An op's gradient follows the op, and fp32 beats half.
///
/// A pattern is an op's type, the name of one of its outputs, or its ONNX node's name or type.
/// If no op has such a label, or after `module:`, it is the path of a module, and means all ops inside.
/// `*` and `?` are wildcards. It must match some op.
/// After `weight:`, a pattern means the weights that such ops read, or else the weights of that name.
/// From version 2, a pattern in `half` or `narrow` after `forward:`, `input_grad:` or `weight_grad:` means
/// only that product of a layer under a recipe.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(title = "halfpass policy, versions 1 and 2"))]
#[serde(deny_unknown_fields)]
struct Stored {
    #[serde(rename = "$schema", default, skip_serializing)]
    _schema: Option<String>,
    #[cfg_attr(test, schemars(extend("enum" = VERSIONS)))]
    version: serde_json::Number,
    /// Patterns of the ops that stay in fp32.
    #[serde(default)]
    fp32: Vec<String>,
    /// Patterns of the ops that run in half precision.
    #[serde(default)]
    half: Vec<String>,
    /// From version 2: patterns of the layers that follow a recipe although they are the first or the last.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    narrow: Vec<String>,
}

impl Policy {
    /// Reads `{"version": 1, "fp32": [...], "half": [...]}`, or version 2, which may also have `narrow`.
    ///
    /// # Errors
    /// If the text is anything else.
    pub fn from_json(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let bad = |message: String| Error::new(ErrorKind::File, message);
        let example = r#"a policy looks like {"version": 1, "fp32": ["softmax"], "half": []}"#;
        let value: serde_json::Value = serde_json::from_str(text)
            .map_err(|error| bad(format!("{error}; {example}")).with_source(error))?;
        match value.get("version").and_then(serde_json::Value::as_f64) {
            Some(1.0) if value.get("narrow").is_some() => {
                return Err(bad("`narrow` came with version 2; set `version` to that".to_owned()));
            }
            Some(version) if VERSIONS.map(f64::from).contains(&version) => {}
            Some(other) => {
                return Err(bad(format!(
                    "the policy has version {other}, but this release reads only 1 and 2"
                )));
            }
            None => return Err(bad(format!("the key `version` must be the number 1 or 2; {example}"))),
        }
        let stored: Stored = serde_json::from_str(text)
            .map_err(|error| bad(format!("{error}; {example}")).with_source(error))?;
        Ok(Self { fp32: stored.fp32, half: stored.half, narrow: stored.narrow })
    }

    /// The text that [`Self::from_json`] reads, with one pattern a line. It has the oldest version that can hold it.
    pub fn to_json(&self) -> String {
        let is_of_recipe =
            !self.narrow.is_empty() || self.half.iter().any(|it| Self::of_product(it).is_some());
        let stored = Stored {
            _schema: None,
            version: VERSIONS[usize::from(is_of_recipe)].into(),
            fp32: self.fp32.clone(),
            half: self.half.clone(),
            narrow: self.narrow.clone(),
        };
        serde_json::to_string_pretty(&stored).unwrap_or_default() + "\n"
    }
}

fn labels(op: &Op) -> impl Iterator<Item = &str> {
    let node = op.node.iter().chain(&op.node_type).map(String::as_str);
    std::iter::once(op.kind.as_str()).chain(op.outputs.names()).chain(node)
}

fn modules(op: &Op) -> impl Iterator<Item = &str> {
    op.module().into_iter().flat_map(enclosing)
}

impl Policy {
    /// Before a pattern, it says that only modules are meant.
    pub(crate) const MODULE: &str = "module:";

    /// The positions of the ops that a pattern selects. `ops` must be all that it could mean, since it falls to
    /// modules only if none of them has such a label.
    pub(crate) fn select(pattern: &str, ops: &[&Op]) -> Vec<usize> {
        let of_modules = pattern.strip_prefix(Self::MODULE);
        let pattern = of_modules.unwrap_or(pattern);
        let glob = pattern.contains(['*', '?']).then(|| WildMatch::new(pattern));
        let matches = |name: &str| glob.as_ref().map_or(name == pattern, |glob| glob.matches(name));
        let those = |test: &dyn Fn(&Op) -> bool| Vec::from_iter((0..ops.len()).filter(|&op| test(ops[op])));
        let labelled = if of_modules.is_some() { Vec::new() } else { those(&|op| labels(op).any(matches)) };
        if labelled.is_empty() { those(&|op| modules(op).any(matches)) } else { labelled }
    }
}

/// The error for a pattern that selects none of `ops`.
pub(super) fn unmatched(pattern: &str, ops: &[&Op]) -> Error {
    let known = BTreeSet::from_iter(ops.iter().flat_map(|op| modules(op)));
    let what = match pattern.strip_prefix(Policy::MODULE) {
        Some(_) if known.is_empty() => {
            "nothing, since the program's file names no modules; name ops by type or output".to_owned()
        }
        Some(path) => format!("the module of no forward or backward op{}", suggest(path, known)),
        None => {
            let module = if known.is_empty() { "" } else { ", the module" };
            let hint = suggest(pattern, ops.iter().flat_map(|op| labels(op)).chain(known));
            format!("the type{module} or an output of no forward or backward op (`show` lists them){hint}")
        }
    };
    Error::program(format!("the pattern `{pattern}` matches {what}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_policy_schema_is_up_to_date() {
        crate::schema_tests::assert_up_to_date::<super::Stored>("policy");
    }
}
