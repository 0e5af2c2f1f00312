//! From JSON text to a program.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::layout;
use super::locate::{Problem, describe_error};
use crate::collections::HashMap;
use crate::error::suggest;
use crate::formats::limits::{self, Census, excerpt};
use crate::ir::{
    Attr, Attrs, Block, DType, Dialect, Op, Opaque, Origin, Place, Program, Record, Role, Slots, TensorType,
    Var, VarKind,
};
use crate::ops;

pub(super) const KINDS: [VarKind; 4] = [VarKind::Data, VarKind::Param, VarKind::State, VarKind::Temp];
pub(super) const ROLES: [Role; 4] = [Role::Forward, Role::Backward, Role::Optimize, Role::Lr];
const PIR: &str = "this is a Paddle 3 PIR program, not native JSON; read its file with `Program::load`";
pub(super) const DIALECTS: [Dialect; 4] = [Dialect::Native, Dialect::Paddle, Dialect::Onnx, Dialect::Torch];

/// The program, and the name of its weights file if it has one.
pub(in crate::formats) fn parse(text: &str) -> Result<(Program, Option<String>), String> {
    let text = text.trim_start_matches('\u{FEFF}');
    if text.trim().is_empty() {
        return Err("the file is empty".to_owned());
    }
    // A first pass, which keeps nothing, sees whether this is a file to read at all.
    let header = serde_json::from_str::<Header>(text).ok();
    if let Some(header) = &header {
        header.check().map_err(|problem| problem.describe(text))?;
    }
    let file = serde_json::from_str::<layout::File>(text).map_err(|error| {
        // Tracking the path is slow, so only a file that fails is read that way.
        let mut again = serde_json::Deserializer::from_str(text);
        let tracked = serde_path_to_error::deserialize::<_, layout::File>(&mut again).err();
        describe_error(&error, &tracked.map_or_else(String::new, |error| error.path().to_string()), text)
    })?;
    if header.is_none() {
        return Err("a program is a JSON object with `format`, `version` and `main`".to_owned());
    }
    program(file).map_err(|problem| problem.describe(text))
}

#[derive(Deserialize)]
struct Header {
    format: Option<Value>,
    version: Option<Value>,
    /// The first key of Paddle 3's own JSON.
    base_code: Option<IgnoredAny>,
    main: Option<BlockSize>,
    startup: Option<BlockSize>,
}

#[derive(Deserialize)]
struct BlockSize {
    #[serde(default)]
    vars: Vec<IgnoredAny>,
    #[serde(default)]
    ops: Vec<OpSize>,
}

#[derive(Deserialize)]
struct OpSize {
    #[serde(default)]
    blocks: Box<[BlockSize]>,
}

impl BlockSize {
    fn census(&self) -> Census {
        let mut census = Census { ops: self.ops.len(), vars: self.vars.len(), blocks: 1 };
        self.ops.iter().flat_map(|op| &op.blocks).for_each(|inner| census.add(inner.census()));
        census
    }
}

impl Header {
    fn check(&self) -> Result<(), Problem> {
        let (format, version) = (layout::FORMAT, layout::VERSION);
        match &self.format {
            Some(given) if given.as_str().is_some_and(|given| given.eq_ignore_ascii_case(format)) => {}
            Some(given) => {
                let message = format!("the format is {}, not \"{format}\"", excerpt(given));
                return Err(Problem::at("format", message));
            }
            None if self.base_code.is_some() => return Err(PIR.to_owned().into()),
            // The full reading names the missing key, or the misspelt one.
            None if self.main.is_some() => {}
            None => return Err(format!("this is no program: it lacks \"format\": \"{format}\"").into()),
        }
        match self.version.as_ref().map(Value::as_f64) {
            Some(Some(given)) if given > f64::from(version) && given.fract() == 0.0 => {
                let message = format!(
                    "the file has version {given}, and this halfpass reads up to version {version}; upgrade it"
                );
                return Err(Problem::at("version", message));
            }
            Some(given) if !(1..=version).any(|known| given == Some(known.into())) => {
                return Err(Problem::at("version", format!("the version must be the number 1 or {version}")));
            }
            _ => {}
        }
        Ok(self.main.iter().chain(&self.startup).try_for_each(|block| block.census().check())?)
    }
}

fn program(file: layout::File) -> Result<(Program, Option<String>), Problem> {
    if file.weights.as_ref().is_some_and(|weights| weights.is_empty() || Path::new(weights).has_root()) {
        return Err(Problem::at("weights", "give the weights file's path relative to this file"));
    }
    let extras = file.paddle.0.into_iter().map(|(key, value)| (key, value.into())).collect();
    let reader = Reader { extras, version: file.version as u32 };
    reader.needs_version_2("training", file.training.is_some())?;
    reader.needs_version_2("checksum", file.checksum.is_some())?;
    let checksum = file.checksum.unwrap_or_default();
    let startup = file.startup.map(|block| reader.block(block, 0)).transpose();
    let mut program = Program {
        main: reader.block(file.main, 0).map_err(|problem| problem.under("main"))?,
        startup: startup.map_err(|problem| problem.under("startup"))?.unwrap_or_default(),
        loss: file.loss,
        outputs: file.outputs,
        record: file.training.map(|training| Box::new(Record { training, checksum, edited_in_file: false })),
        paddle: reader.extras.get(layout::PROGRAM_EXTRAS).cloned(),
        ..Program::default()
    };
    let is_edited = program.recorded().is_none();
    program.record.iter_mut().for_each(|record| record.edited_in_file = is_edited);
    Ok((program, file.weights))
}

struct Reader {
    extras: HashMap<String, Arc<Value>>,
    version: u32,
}

impl Reader {
    fn needs_version_2(&self, key: &str, is_given: bool) -> Result<(), Problem> {
        if is_given && self.version < 2 {
            return Err(Problem::at(key, format!("version 1 has no key `{key}`; set `version` to 2")));
        }
        Ok(())
    }

    fn block(&self, given: layout::Block, depth: usize) -> Result<Block, Problem> {
        limits::NESTING.check(depth)?;
        let mut block = Block::default();
        block.paddle = self.extras(given.paddle)?;
        for (index, var) in given.vars.into_iter().enumerate() {
            let var = if block.var(&var.name).is_some() {
                Err(Problem::at("name", format!("`{}` is declared twice; keep one", var.name)))
            } else {
                self.var(var)
            };
            block.declare(var.map_err(|problem| problem.in_item("vars", index))?);
        }
        block.ops.reserve_exact(given.ops.len());
        for (index, op) in given.ops.into_iter().enumerate() {
            let op = self.op(op, &block, depth).map_err(|problem| problem.in_item("ops", index))?;
            block.ops.push(op);
        }
        Ok(block)
    }

    fn var(&self, given: layout::Var) -> Result<Var, Problem> {
        let name = given.name;
        let kind = named("kind", given.kind, KINDS, VarKind::name)?.unwrap_or(VarKind::Temp);
        let ty = match (given.dtype, given.shape) {
            (Some(dtype), Some(shape)) => {
                let dtype =
                    dtype.parse::<DType>().map_err(|error| Problem::at("dtype", error.to_string()))?;
                limits::check_shape(&shape)
                    .map_err(|why| Problem::at("shape", format!("`{name}`: {why}")))?;
                Some(TensorType::new(dtype, shape))
            }
            (None, None) if given.paddle.is_some() => None,
            (None, None) => return Err(format!("`{name}` needs a `dtype` and a `shape`").into()),
            (None, Some(_)) => return Err(format!("`{name}` needs a `dtype`, such as \"fp32\"").into()),
            (Some(_), None) => return Err(format!("`{name}` needs a `shape`; a scalar's is []").into()),
        };
        let stop_gradient = match (given.trainable, given.stop_gradient) {
            (Some(true), _) if kind != VarKind::Param => {
                return Err(Problem::at(
                    "trainable",
                    format!("only a param is trainable, and `{name}` is none"),
                ));
            }
            (Some(trainable), Some(stop)) if trainable == stop => {
                return Err(Problem::at("trainable", "this contradicts `stop_gradient`; keep one of them"));
            }
            (Some(trainable), _) => !trainable,
            (None, stop) => stop.unwrap_or_default(),
        };
        Ok(Var { name, kind, ty, stop_gradient, paddle: self.extras(given.paddle)? })
    }

    fn op(&self, given: layout::Op, block: &Block, depth: usize) -> Result<Op, Problem> {
        limits::OP_FIELDS.check(given.inputs.0.len() + given.outputs.0.len() + given.attrs.0.len())?;
        let def = ops::find(&given.kind);
        let mut attrs = Vec::with_capacity(given.attrs.0.len());
        for (name, literal) in given.attrs.0 {
            let attr = literal
                .into_attr(&name, def.and_then(|def| def.default_attr(&name)))
                .and_then(|attr| check_blocks(attr, given.blocks.len()))
                .map_err(|message| Problem::at(&name, message).under("attrs"))?;
            attrs.push((name, attr));
        }
        let blocks = given.blocks.into_iter().enumerate().map(|(index, block)| {
            self.block(block, depth + 1).map_err(|problem| problem.in_item("blocks", index))
        });
        for (key, value) in [
            ("origin", &given.origin),
            ("module", &given.module),
            ("source", &given.source),
            ("aten", &given.aten),
        ] {
            self.needs_version_2(key, value.is_some())?;
        }
        let stated = named("origin", given.origin, DIALECTS, Dialect::name)?;
        let mut op = Op {
            kind: given.kind,
            inputs: Slots(given.inputs.0),
            outputs: Slots(given.outputs.0),
            attrs: Attrs(attrs),
            role: named("role", given.role, ROLES, Role::name)?.unwrap_or_default(),
            blocks: blocks.collect::<Result<_, _>>()?,
            node: given.node,
            node_type: given.node_type,
            place: Place { module: given.module, source: given.source, aten: given.aten }.shared(),
            origin: Origin::default(),
            paddle: self.extras(given.paddle)?,
        };
        op.origin.dialect = stated.unwrap_or_else(|| layout::implied_dialect(&op, block, self.version));
        Ok(op)
    }

    fn extras(&self, key: Option<String>) -> Result<Opaque, Problem> {
        let missing = |key| format!("the file's own `paddle` table has no entry `{key}`; remove this key");
        let entry = |key| self.extras.get(&key).cloned().ok_or_else(|| Problem::at("paddle", missing(key)));
        key.map(entry).transpose()
    }
}

fn check_blocks(attr: Attr, count: usize) -> Result<Attr, String> {
    let highest = match &attr {
        Attr::Block(index) => Some(index),
        Attr::Blocks(indices) => indices.iter().max(),
        _ => None,
    };
    match highest.filter(|&&index| index >= count) {
        Some(index) => Err(format!("there is no block {index}: the op has {count} `blocks`, counted from 0")),
        None => Ok(attr),
    }
}

/// The one of `choices` that the value of `key` names.
fn named<T: Copy, const N: usize>(
    key: &str,
    given: Option<String>,
    choices: [T; N],
    name: fn(T) -> &'static str,
) -> Result<Option<T>, Problem> {
    let Some(given) = given else { return Ok(None) };
    choices.into_iter().find(|&choice| name(choice).eq_ignore_ascii_case(&given)).map(Some).ok_or_else(|| {
        let names = choices.map(name);
        let (all, hint) = (names.join(", "), suggest(&given, names));
        Problem::at(key, format!("unknown {key} `{}`: use one of {all}{hint}", excerpt(&given)))
    })
}
