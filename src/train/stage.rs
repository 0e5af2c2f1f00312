//! Builds a block that runs a program's ops over a session's state, and changes none of it.

use std::collections::{HashMap, HashSet};

use super::Session;
use super::data::Batch;
use crate::error::Result;
use crate::ir::{Attrs, Block, DType, Names, Op, Program, Tensor, VarKind};
use crate::passes::{Marker, Opened};

/// The data variable that stands in for the loss scale. Names that begin with `@` are ours.
const SCALE: &str = "@loss_scale";

/// The program's persistables and data become temporaries, made from the session's when first needed.
///
/// The program may be another rewrite of the session's than the one that it runs.
pub(crate) struct Stage<'a> {
    session: &'a Session,
    program: &'a Program,
    opened: &'a Opened,
    ops: Vec<Op>,
    /// The position of the start of each body that is open.
    open: Vec<usize>,
    names: Names,
    aliases: HashMap<String, String>,
    /// A master that the session lacks is made from its parameter, and an fp32 parameter from a master that it has.
    sources: HashMap<&'a str, &'a str>,
    /// Weights and data that pass through a half type on their way in.
    pub rounded: HashMap<&'a str, DType>,
}

impl<'a> Stage<'a> {
    /// `masters` pairs parameters with their masters. If there is a loss `scale`, feed it by [`Batch::with_scale`].
    pub fn new(
        session: &'a Session,
        (program, opened): (&'a Program, &'a Opened),
        masters: &'a [(String, String)],
        scale: Option<&str>,
    ) -> Self {
        let source = |(param, master): &'a (String, String)| match session.held_dtype(master) {
            None => Some((master.as_str(), param.as_str())),
            held => (program.main.var(param)?.dtype() == held).then_some((param.as_str(), master.as_str())),
        };
        Self {
            session,
            program,
            opened,
            ops: Vec::new(),
            open: Vec::new(),
            names: Names::of(program),
            aliases: scale.map(|name| (name.to_owned(), SCALE.to_owned())).into_iter().collect(),
            sources: masters.iter().filter_map(source).collect(),
            rounded: HashMap::new(),
        }
    }

    pub fn push(&mut self, op: &Op) {
        let written: HashSet<&str> = op.nested().flat_map(|op| op.outputs.names()).collect();
        let read: Vec<&str> = op.nested().flat_map(|op| op.inputs.names()).collect();
        for name in read.iter().copied().chain(op.nested().flat_map(|op| op.outputs.names())) {
            // What a body writes may be read in its next pass, or keep its old value.
            let crosses = self.opened.crossing.contains(name);
            self.stand_in(
                name,
                crosses || written.contains(name),
                crosses || read.contains(&name) || !op.blocks.is_empty(),
            );
        }
        let mut op = op.clone();
        op.rename_all(&self.aliases);
        op.visit_mut(&mut keep_on_this_rank);
        match Marker::of(&op) {
            Some(Marker::Start) => self.open.push(self.ops.len()),
            Some(Marker::End) => drop(self.open.pop()),
            None => {}
        }
        self.ops.push(op);
    }

    /// Gives a persistable or data variable a temporary, if it is written or the session holds it in another form.
    fn stand_in(&mut self, name: &str, is_written: bool, is_read: bool) {
        let var = self.program.main.var(name).filter(|var| var.kind != VarKind::Temp);
        let Some(dtype) = var.and_then(|var| var.dtype()).filter(|_| !self.aliases.contains_key(name)) else {
            return;
        };
        let source = self.sources.get(name).copied().unwrap_or(name);
        let (held, rounded) = (self.session.held_dtype(source).unwrap_or(dtype), self.rounded.get(name));
        if source == name && held == dtype && !is_written && rounded.is_none() {
            return;
        }
        let (mut from, mut from_dtype) = (source.to_owned(), held);
        for &to_dtype in rounded.into_iter().chain([&dtype]) {
            let to = self.names.fresh(name);
            if is_read {
                let copy = match from_dtype == to_dtype {
                    true => Op::new("assign"),
                    false => Op::new("cast").attr("in_dtype", from_dtype).attr("out_dtype", to_dtype),
                };
                // Inside a body, the copy might not be made, or be made again.
                let place = self.open.first().copied().unwrap_or(self.ops.len());
                self.ops.insert(place, copy.input("X", from).output("Out", &to));
                self.open.iter_mut().for_each(|start| *start += 1);
            }
            (from, from_dtype) = (to, to_dtype);
        }
        self.aliases.insert(name.to_owned(), from);
    }

    /// A name that nothing uses yet.
    pub fn fresh(&mut self, stem: &str) -> String {
        self.names.fresh(stem)
    }

    /// Pushes `op` with the variable for its `X`, and returns its `Out`.
    pub fn apply(&mut self, op: Op, name: &str) -> String {
        let result = self.fresh(&op.kind);
        self.push(&op.input("X", name).output("Out", &result));
        result
    }

    /// A name for what the variable holds now, which later writes leave alone.
    pub fn keep(&mut self, name: &str) -> String {
        self.apply(Op::new("assign"), name)
    }

    /// The conditions of the branches that are open.
    pub fn conditions(&self) -> impl Iterator<Item = &str> {
        self.open.iter().flat_map(|&start| self.ops[start].inputs.names())
    }

    pub fn finish(self) -> Block {
        let mut block = Block::default();
        block.ops = self.opened.close(self.ops, &mut block);
        block
    }
}

/// Each rank looks into a step on its own, as often as it needs to.
fn keep_on_this_rank(op: &mut Op) {
    if op.kind.starts_with("c_allreduce_") || op.kind == "c_broadcast" {
        "assign".clone_into(&mut op.kind);
        op.attrs = Attrs::default();
    }
}

impl Batch {
    /// The feed of a stage's block.
    pub fn with_scale(&self, scale: Option<f64>) -> Result<Self> {
        let mut batch = self.clone();
        if let Some(scale) = scale {
            batch.tensors.insert(SCALE.to_owned(), Tensor::from_f32(&[1], &[scale as f32])?);
        }
        Ok(batch)
    }
}
