//! Precisions that the user chooses for single ops. `schema/policy.schema.json` is derived from [`Stored`].

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::error::{Error, ErrorKind, Result};
use crate::ir::Op;

const VERSION: u32 = 1;

/// Patterns of ops to keep in one precision. `*` and `?` are wildcards.
///
/// A pattern is matched against an op's type, its outputs' names and its ONNX node's name and type.
/// An op's gradient follows the op, and fp32 beats half.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Policy {
    /// Ops that stay in fp32.
    pub fp32: Vec<String>,
    /// Ops that run in half precision.
    pub half: Vec<String>,
}

/// Precisions chosen for single ops. An op's gradient follows the op, and fp32 beats half.
///
/// A pattern is an op's type, the name of one of its outputs, or its ONNX node's name or type.
/// `*` and `?` are wildcards. It must match some op.
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(title = "halfpass policy, version 1"))]
#[serde(deny_unknown_fields)]
struct Stored {
    #[serde(rename = "$schema", default, skip_serializing)]
    _schema: Option<String>,
    #[cfg_attr(test, schemars(extend("const" = VERSION)))]
    version: serde_json::Number,
    /// Patterns of the ops that stay in fp32.
    #[serde(default)]
    fp32: Vec<String>,
    /// Patterns of the ops that run in half precision.
    #[serde(default)]
    half: Vec<String>,
}

impl Policy {
    /// Reads `{"version": 1, "fp32": [...], "half": [...]}`.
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
            Some(version) if version == f64::from(VERSION) => {}
            Some(other) => {
                return Err(bad(format!(
                    "the policy has version {other}, but this release reads only {VERSION}"
                )));
            }
            None => return Err(bad(format!("the key `version` must be the number {VERSION}; {example}"))),
        }
        let stored: Stored = serde_json::from_str(text)
            .map_err(|error| bad(format!("{error}; {example}")).with_source(error))?;
        Ok(Self { fp32: stored.fp32, half: stored.half })
    }

    /// The text that [`Self::from_json`] reads, with one pattern a line.
    pub fn to_json(&self) -> String {
        let stored = Stored {
            _schema: None,
            version: VERSION.into(),
            fp32: self.fp32.clone(),
            half: self.half.clone(),
        };
        serde_json::to_string_pretty(&stored).unwrap_or_default() + "\n"
    }
}

/// What a pattern can match in an op.
pub(super) fn labels(op: &Op) -> impl Iterator<Item = &str> {
    let node = op.node.iter().chain(&op.node_type).map(String::as_str);
    std::iter::once(op.kind.as_str()).chain(op.outputs.names()).chain(node)
}

pub(super) fn matcher(pattern: &str) -> impl Fn(&Op) -> bool {
    let glob = pattern.contains(['*', '?']).then(|| WildMatch::new(pattern));
    move |op| labels(op).any(|label| glob.as_ref().map_or(label == pattern, |glob| glob.matches(label)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_policy_schema_is_up_to_date() {
        crate::schema_tests::assert_up_to_date::<super::Stored>("policy");
    }
}
