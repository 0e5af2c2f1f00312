//! From one ProgramDesc to a block and its extras.

use bytes::Bytes;

use super::boundary::{self, Port};
use super::kinds::{self, Evidence};
use super::roles::{self, RoleVars};
use super::wire::{
    BlockDesc, BlockExtras, FileExtras, OpDesc, OpExtras, Packer, Placed, ProgramDesc, VarDesc, count_fields,
    damaged, decode, decode_into,
};
use super::{op, slices, var};
use crate::formats::limits::{self, Census};
use crate::ir::{Attr, Block, DType, Dialect, Op, Opaque, VarKind};

pub(super) struct File {
    pub block: Block,
    pub loss: Option<String>,
    pub outputs: Vec<String>,
    pub extras: FileExtras,
}

pub(super) fn file(bytes: &Bytes) -> Result<File, String> {
    let [_, blocks, ..] = count_fields(bytes);
    limits::BLOCKS.check(blocks)?;
    let mut desc: ProgramDesc = decode(bytes, "the file")?;
    if desc.blocks.is_empty() {
        return Err(damaged("it has no blocks"));
    }
    let mut reader = Reader { used: vec![false; desc.blocks.len()], ..Reader::default() };
    reader.blocks = std::mem::take(&mut desc.blocks);
    let version = desc.version.map_or(0, |version| version.number());
    reader.extras.program = Some(desc);
    reader.top(version)
}

#[derive(Default)]
struct Reader {
    blocks: Vec<Bytes>,
    used: Vec<bool>,
    /// The blocks that are being read, outermost first.
    open: Vec<usize>,
    census: Census,
    /// A block that several ops share is read for each, so the file's size alone bounds nothing.
    bytes_read: usize,
    /// For every op in program order, with those of sub-blocks after their owner.
    op_extras: Vec<Pending>,
    packer: Packer,
    extras: FileExtras,
}

/// Decoded extras take many times the room of packed ones, so only those that must wait stay decoded.
enum Pending {
    Packed(Opaque),
    WithRoleVars(Box<OpExtras>),
}

impl Reader {
    fn top(mut self, version: i64) -> Result<File, String> {
        let desc = self.open_block(0)?;
        self.extras.top = Some(self.block_extras(&desc, -1)?);
        let mut block = Block::default();
        let mut bits = Vec::new();
        for (position, bytes) in desc.ops.into_iter().enumerate() {
            let desc = decode_op(&bytes)?;
            match Port::of(&desc) {
                Some(Port::Feed) => self.extras.feeds.push(Placed::new(position, bytes)),
                Some(Port::Fetch) => self.extras.fetches.push(Placed::new(position, bytes)),
                None => {
                    bits.push(roles::stored_bits(&desc));
                    block.ops.push(self.op(desc, 0)?);
                }
            }
        }
        let fed = Port::Feed.vars(&self.extras.feeds)?;
        self.declare_top(&mut block, desc.vars, &fed, version)?;
        if let Some(name) = fed.iter().find(|name| block.var(name).is_none()) {
            return Err(damaged(format_args!("a feed op writes `{name}`, which is not declared")));
        }
        slices::mark(&mut block, version);
        correct_declarations(&mut block);
        boundary::record(&mut self.extras, &block, &fed);
        super::places::label_gradients(&mut block);
        self.attach_op_extras(&mut block);
        let unused = self.blocks.into_iter().enumerate().filter(|(index, _)| !self.used[*index]);
        self.extras.unused_blocks = unused.map(|(index, bytes)| Placed::new(index, bytes)).collect();
        Ok(File {
            loss: roles::marked_loss(&block.ops, &bits).map(|(_, name)| name.to_owned()),
            outputs: Port::Fetch.vars(&self.extras.fetches)?,
            block,
            extras: self.extras,
        })
    }

    fn declare_top(
        &mut self,
        block: &mut Block,
        vars: Vec<Bytes>,
        fed: &[String],
        version: i64,
    ) -> Result<(), String> {
        let mut descs = Vec::new();
        for (position, bytes) in vars.into_iter().enumerate() {
            let desc: VarDesc = decode(&bytes, "a variable")?;
            if boundary::is_holder(&desc) {
                self.extras.holders.push(Placed::new(position, bytes));
            } else {
                descs.push(desc);
            }
        }
        let evidence = Evidence::new(&block.ops, fed, &descs, version);
        let kinds = descs.iter().map(|desc| Ok(evidence.kind(desc, var::tensor_type(desc)?.as_ref())));
        let kinds: Vec<VarKind> = kinds.collect::<Result<_, String>>()?;
        descs.into_iter().zip(kinds).try_for_each(|(desc, kind)| self.declare(block, desc, kind))
    }

    fn declare(&mut self, block: &mut Block, desc: VarDesc, kind: VarKind) -> Result<(), String> {
        let var = var::split(desc, kind, &mut self.packer)?;
        if block.var(&var.name).is_some() {
            return Err(damaged(format_args!("the variable `{}` is declared twice", var.name)));
        }
        block.declare(var);
        Ok(())
    }

    /// This comes last, because `op_role_var` is judged against all the variables.
    fn attach_op_extras(&mut self, top: &mut Block) {
        let role_vars = RoleVars::of(top);
        let packed =
            top.nested_ops().zip(std::mem::take(&mut self.op_extras)).map(|(op, extras)| match extras {
                Pending::Packed(packed) => packed,
                Pending::WithRoleVars(mut extras) => {
                    role_vars.compact(op, &mut extras);
                    self.packer.pack(&*extras)
                }
            });
        let mut packed = packed.collect::<Vec<_>>().into_iter();
        for op in &mut top.ops {
            op.visit_mut(&mut |op| {
                (op.paddle, op.origin.dialect) = (packed.next().flatten(), Dialect::Paddle)
            });
        }
    }

    fn op(&mut self, desc: OpDesc, block: usize) -> Result<Op, String> {
        let (mut op, extras) = op::split(desc)?;
        self.op_extras.push(
            match extras.rest.as_ref().is_some_and(|rest| !roles::stored_names(rest).is_empty()) {
                true => Pending::WithRoleVars(Box::new(extras)),
                false => Pending::Packed(self.packer.pack(&extras)),
            },
        );
        for (_, value) in &mut op.attrs.0 {
            let indices = match value {
                Attr::Block(index) => std::slice::from_mut(index),
                Attr::Blocks(indices) => indices,
                _ => continue,
            };
            for index in indices {
                op.blocks.push(self.sub_block(*index, block)?);
                *index = op.blocks.len() - 1;
            }
        }
        Ok(op)
    }

    fn sub_block(&mut self, index: usize, owner: usize) -> Result<Block, String> {
        let desc = self.open_block(index)?;
        let mut block = Block::default();
        let extras = self.block_extras(&desc, owner as i32)?;
        block.paddle = self.packer.pack(&extras);
        for bytes in &desc.vars {
            let desc = decode(bytes, "a variable")?;
            let kind = kinds::flagged(&desc);
            self.declare(&mut block, desc, kind)?;
        }
        for bytes in &desc.ops {
            block.ops.push(self.op(decode_op(bytes)?, index)?);
        }
        self.open.pop();
        Ok(block)
    }

    fn open_block(&mut self, index: usize) -> Result<BlockDesc, String> {
        let missing = || damaged(format_args!("an op refers to block {index}, which does not exist"));
        let bytes = self.blocks.get(index).ok_or_else(missing)?;
        if self.open.contains(&index) {
            return Err(damaged(format_args!("block {index} contains itself")));
        }
        limits::NESTING.check(self.open.len())?;
        let [_, _, _, vars, ops, ..] = count_fields(bytes);
        self.census.add(Census { ops, vars, blocks: 1 });
        self.census.check()?;
        self.bytes_read += bytes.len();
        limits::PROGRAM_BYTES.check(self.bytes_read)?;
        let desc: BlockDesc = decode(bytes, "a block")?;
        if desc.index != Some(index as i32) {
            return Err(damaged(format_args!("block {index} does not have that index")));
        }
        self.open.push(index);
        self.used[index] = true;
        Ok(desc)
    }

    fn block_extras(&self, desc: &BlockDesc, owner: i32) -> Result<BlockExtras, String> {
        let is_other_block =
            |other: i32| (0..self.blocks.len() as i32).contains(&other) && other != desc.index();
        let has_parent =
            desc.parent.is_some_and(|parent| parent == owner || owner >= 0 && is_other_block(parent));
        // Paddle's gradient merging makes a block its own forward block.
        if !has_parent || !(-1..self.blocks.len() as i32).contains(&desc.forward_block.unwrap_or(-1)) {
            return Err(damaged(format_args!("block {} has no valid parent or forward block", desc.index())));
        }
        let parent = desc.parent.filter(|&parent| parent != owner);
        Ok(BlockExtras { index: desc.index, parent, forward_block: desc.forward_block })
    }
}

fn decode_op(bytes: &Bytes) -> Result<OpDesc, String> {
    let [_, inputs, outputs, _, attrs, ..] = count_fields(bytes);
    limits::OP_FIELDS.check(inputs + outputs + attrs).map_err(|why| format!("an op: {why}"))?;
    decode_into(OpDesc { attrs: Vec::with_capacity(attrs), ..OpDesc::default() }, bytes, "an op")
}

/// Paddle 2 declares the indices of `kthvalue` with the dtype of its values.
fn correct_declarations(block: &mut Block) {
    let ranking = block.ops.iter().filter(|op| op.kind == "kthvalue");
    for name in Vec::from_iter(ranking.filter_map(|op| op.outputs.first("Indices")).map(str::to_owned)) {
        block
            .var_mut(&name)
            .and_then(|var| var.ty.as_mut())
            .into_iter()
            .for_each(|ty| ty.dtype = DType::Int64);
    }
    block.ops.iter_mut().flat_map(|op| &mut op.blocks).for_each(correct_declarations);
}
