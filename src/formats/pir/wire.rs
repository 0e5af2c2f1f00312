//! The layout of a PIR file. Fields are in the order of their keys, as Paddle writes them.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::formats::input::exact_text;
use crate::formats::limits::{self, Census};

const MAGIC: &str = "pir";
/// The newest version that we know, and the one whose attribute kinds the table of ops has.
pub(super) const VERSION: i64 = 4;
/// Stands for an operand that is left out.
pub(super) const ABSENT: i64 = 0;

/// What a parsed file may take in memory for each of its bytes.
const BYTES_PER_BYTE: usize = 40;

#[derive(Serialize, Deserialize)]
pub(super) struct File {
    pub base_code: Header,
    pub program: Body,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub magic: String,
    /// Whether results have their flags.
    #[serde(default)]
    pub trainable: bool,
    pub version: i64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Body {
    pub regions: Vec<Region>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Region {
    #[serde(rename = "#", default)]
    pub name: String,
    pub blocks: Vec<Block>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Block {
    #[serde(rename = "#", default)]
    pub name: String,
    #[serde(default)]
    pub args: Vec<Argument>,
    pub ops: Vec<Op>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Argument {
    #[serde(rename = "#")]
    pub id: i64,
    #[serde(rename = "TT")]
    pub ty: Value,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Op {
    /// `DIALECT.name`, or `p` for a parameter, whose other fields are irregular too.
    #[serde(rename = "#")]
    pub name: String,
    #[serde(rename = "A", default)]
    pub attrs: Vec<Value>,
    #[serde(rename = "DA", skip_serializing_if = "Option::is_none")]
    pub distribution: Option<Value>,
    #[serde(rename = "I", skip_serializing_if = "Option::is_none")]
    pub operands: Option<Vec<Operand>>,
    #[serde(rename = "O")]
    pub results: Results,
    /// `stop_gradient` and `persistable`, for each result.
    #[serde(rename = "OA", default)]
    pub flags: Vec<Value>,
    #[serde(rename = "QA", skip_serializing_if = "Option::is_none")]
    pub quantisation: Option<Value>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub regions: Vec<Region>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Operand {
    #[serde(rename = "%")]
    pub id: i64,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "results, each with its id in `%` and its type in `TT`")]
pub(super) enum Results {
    Many(Vec<Output>),
    One(Output),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Output {
    #[serde(rename = "%")]
    pub id: i64,
    #[serde(rename = "TT")]
    pub ty: Value,
}

impl Default for Results {
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl Op {
    pub fn new(name: &str, operands: &[i64], attrs: Vec<Value>, results: Vec<Output>) -> Self {
        let operands = Some(operands.iter().map(|&id| Operand { id }).collect());
        Self { name: name.to_owned(), attrs, operands, results: Results::Many(results), ..Self::default() }
    }

    pub fn operands(&self) -> &[Operand] {
        self.operands.as_deref().unwrap_or_default()
    }

    pub fn results(&self) -> &[Output] {
        match &self.results {
            Results::Many(results) => results,
            Results::One(result) => std::slice::from_ref(result),
        }
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.regions.iter().flat_map(|region| &region.blocks)
    }
}

impl Block {
    /// Every op, those in regions included.
    pub fn visit<'a>(&'a self, visit: &mut impl FnMut(&'a Op)) {
        for op in &self.ops {
            visit(op);
            op.blocks().for_each(|block| block.visit(visit));
        }
    }
}

/// Whether this JSON has PIR's header. Of a damaged file, only the first key can tell.
pub(in crate::formats) fn is_program(bytes: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Marked {
        #[serde(rename = "base_code")]
        _header: IgnoredAny,
    }
    const KEY: &str = "\"base_code\"";
    let Ok(text) = exact_text(bytes) else { return false };
    let is_first = text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with(KEY));
    is_first || text.contains(KEY) && serde_json::from_str::<Marked>(&text).is_ok()
}

/// The file's version and its top block.
pub(super) fn parse(bytes: &[u8]) -> Result<(i64, Block), String> {
    limits::PIR_BYTES.check(bytes.len())?;
    if !crate::memory::has_room(bytes.len().saturating_mul(BYTES_PER_BYTE)) {
        return Err("there is not enough memory to read it; free some".to_owned());
    }
    let file: File = serde_json::from_str(&exact_text(bytes)?).map_err(|error| {
        let is_too_deep = error.to_string().starts_with("recursion limit");
        if is_too_deep { limits::PIR_NESTING.exceeded() } else { damaged(limits::excerpt(error)) }
    })?;
    let Header { magic, version, .. } = file.base_code;
    if magic != MAGIC || version < 1 {
        return Err(damaged(format_args!(
            "its header has `{}` and version {version}",
            limits::excerpt(magic)
        )));
    }
    let mut blocks = file.program.regions.into_iter().flat_map(|region| region.blocks);
    let (Some(top), None) = (blocks.next(), blocks.next()) else {
        return Err(damaged("it must have one top block"));
    };
    let mut census = Census::default();
    top.visit(&mut |op| census.add(Census { ops: 1, vars: op.results().len(), blocks: op.blocks().count() }));
    census.check().map(|()| (version, top))
}

pub(super) fn print(top: Block, version: i64) -> Vec<u8> {
    let regions = vec![Region { name: "region_0".to_owned(), blocks: vec![top] }];
    let base_code = Header { magic: MAGIC.to_owned(), trainable: true, version };
    serde_json::to_vec(&File { base_code, program: Body { regions } }).expect("all keys are text")
}

pub(super) fn damaged(what: impl std::fmt::Display) -> String {
    format!("this PIR file is truncated or damaged ({what}); save it again with Paddle")
}
