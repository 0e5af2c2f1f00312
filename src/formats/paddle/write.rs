//! From a completed program to its two ProgramDescs.

use bytes::Bytes;
use prost::Message;

use super::boundary::Boundary;
use super::numbering::Numbering;
use super::roles::{self, RoleVars};
use super::wire::{
    BlockDesc, FileExtras, ProgramDesc, ProgramExtras, VarDesc, Version, encode, reinsert, unpack, unpack_all,
};
use super::{kinds, op, slices, var};
use crate::concurrent::{OPS_WORTH_A_THREAD, both};
use crate::ir::{Block, Program, VarKind};

/// Paddle 2.6.2, whose ops the definitions follow.
const VERSION: i64 = 2_006_002;

/// The main file and the startup file.
pub(super) fn files(program: &Program) -> Result<(Vec<u8>, Vec<u8>), String> {
    let extras = unpack::<ProgramExtras>(&program.paddle)?.unwrap_or_default();
    let (main, startup) = both(
        program.startup.ops.len() >= OPS_WORTH_A_THREAD,
        || file(&program.main, program.loss.as_deref(), &program.outputs, extras.main.unwrap_or_default()),
        || file(&program.startup, None, &[], extras.startup.clone().unwrap_or_default()),
    );
    Ok((main?, startup?))
}

fn file(top: &Block, loss: Option<&str>, outputs: &[String], extras: FileExtras) -> Result<Vec<u8>, String> {
    let version =
        extras.program.as_ref().map_or(VERSION, |desc| desc.version.map_or(0, |version| version.number()));
    slices::check(top, version)?;
    let writer = Writer { numbering: Numbering::new(top, &extras)?, role_vars: RoleVars::of(top) };
    let mut blocks = Vec::new();
    for (block, position) in writer.numbering.blocks() {
        let mut descs: Vec<VarDesc> = block.vars().map(var::join).collect::<Result<_, _>>()?;
        let (vars, ops) = if position.index == 0 {
            let boundary = Boundary::new(top, outputs, &extras)?;
            flag_implied_kinds(top, &mut descs, boundary.has_feeds, extras.feeds.is_empty());
            boundary.around(descs.iter().map(encode).collect(), writer.ops(block, Some(loss))?)
        } else {
            (descs.iter().map(encode).collect(), writer.ops(block, None)?)
        };
        let (index, parent) = (Some(position.index as i32), Some(position.parent));
        blocks.push(encode(&BlockDesc { index, parent, vars, ops, forward_block: position.forward_block }));
    }
    if writer.numbering.is_original {
        blocks = reinsert(blocks, extras.unused_blocks);
    }
    let fresh = || ProgramDesc { version: Some(Version { number: Some(VERSION) }), ..ProgramDesc::default() };
    Ok(ProgramDesc { blocks, ..extras.program.unwrap_or_else(fresh) }.encode_to_vec())
}

/// Flags the variables whose kind was inferred on reading, where a reader could no longer infer it.
fn flag_implied_kinds(top: &Block, descs: &mut [VarDesc], has_feeds: bool, had_no_feeds: bool) {
    let flag_params = !kinds::params_may_be_unflagged(has_feeds, descs);
    let flag_data = !has_feeds && (!had_no_feeds || descs.iter().any(VarDesc::need_check_feed));
    for (var, desc) in top.vars().zip(descs) {
        match var.kind {
            VarKind::Param if flag_params => desc.is_parameter = Some(true),
            VarKind::Data if flag_data => desc.need_check_feed = Some(true),
            _ => {}
        }
    }
}

struct Writer<'a> {
    numbering: Numbering<'a>,
    role_vars: RoleVars<'a>,
}

impl Writer<'_> {
    /// `top_loss` is given for a top block only: there the loss, or its absence, is marked.
    fn ops(&self, block: &Block, top_loss: Option<Option<&str>>) -> Result<Vec<Bytes>, String> {
        let unpacked = unpack_all(block.ops.iter().map(|op| &op.paddle))?;
        let extras =
            Vec::from_iter(block.ops.iter().zip(&unpacked).map(|(op, it)| op::own_extras(op, it.as_deref())));
        let kept: Vec<_> =
            block.ops.iter().zip(&extras).map(|(op, extras)| roles::kept_bits(op, *extras)).collect();
        let bits = match top_loss {
            Some(loss) => roles::top_bits(&block.ops, &kept, loss),
            None => roles::unmarked_bits(&block.ops, &kept),
        };
        let mut ops = Vec::with_capacity(block.ops.len());
        for ((op, extras), role_bits) in block.ops.iter().zip(extras).zip(bits) {
            let blocks: Vec<usize> = op.blocks.iter().map(|inner| self.numbering.index(inner)).collect();
            let role_vars = self.role_vars.restored(op, extras);
            ops.push(encode(&op::join(
                op,
                extras.cloned(),
                op::Context { role_bits, role_vars, blocks: &blocks },
            )?));
        }
        Ok(ops)
    }
}
