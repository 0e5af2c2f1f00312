//! `feed` and `fetch` ops, which the IR has as data variables and a list of outputs.

use bytes::Bytes;

use super::roles::ROLE;
use super::wire::{FileExtras, OpDesc, Placed, SlotDesc, VarDesc, damaged, decode, encode, reinsert};
use super::{op, var};
use crate::collections::HashSet;
use crate::ir::{Attr, Block, Role, VarKind};

/// One side of a program's boundary.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Port {
    Feed,
    Fetch,
}

impl Port {
    pub fn of(desc: &OpDesc) -> Option<Self> {
        [Self::Feed, Self::Fetch].into_iter().find(|port| port.name() == desc.kind())
    }

    /// The op type, and also the usual name of the variable that holds all the values.
    fn name(self) -> &'static str {
        match self {
            Self::Feed => "feed",
            Self::Fetch => "fetch",
        }
    }

    fn holder_kind(self) -> i32 {
        match self {
            Self::Feed => var::FEED_HOLDER,
            Self::Fetch => var::FETCH_HOLDER,
        }
    }

    /// The variables of this port's ops, in the order of their columns.
    pub fn vars(self, ops: &[Placed]) -> Result<Vec<String>, String> {
        let mut columns = Vec::new();
        for placed in ops {
            let desc: OpDesc = decode(&placed.message, "an op")?;
            let slots = if self == Self::Feed { &desc.outputs } else { &desc.inputs };
            let name = slots.iter().flat_map(|slot| &slot.vars).next();
            let name = name.ok_or_else(|| damaged(format_args!("a {} op has no variable", self.name())))?;
            columns.push((op::get(&desc, "col").and_then(|column| column.as_int()), name.clone()));
        }
        columns.sort_by_key(|(column, _)| *column);
        Ok(columns.into_iter().map(|(_, name)| name).collect())
    }

    fn op(self, column: usize, var: &str, holder: &str) -> Bytes {
        let (input, output) = if self == Self::Feed { (holder, var) } else { (var, holder) };
        let slot = |slot: &str, var: &str| {
            vec![SlotDesc { name: Some(slot.to_owned()), vars: vec![var.to_owned()] }]
        };
        let mut desc = OpDesc {
            inputs: slot("X", input),
            outputs: slot("Out", output),
            kind: Some(self.name().to_owned()),
            ..OpDesc::default()
        };
        op::set(&mut desc, "col", &Attr::Int(column as i32));
        op::set(&mut desc, ROLE, &Attr::Int(0));
        encode(&desc)
    }

    /// New ops for `vars`. Adds a holder to `holders` unless it has one.
    fn ops(self, vars: &[String], holders: &mut Vec<Placed>, top: &Block) -> Result<Vec<Bytes>, String> {
        if vars.is_empty() {
            return Ok(Vec::new());
        }
        let mut stored =
            holders.iter().filter_map(|placed| decode::<VarDesc>(&placed.message, "a variable").ok());
        let found = stored.find(|desc| desc.ty.as_ref().is_some_and(|ty| ty.kind() == self.holder_kind()));
        let holder = found.as_ref().map_or(self.name(), VarDesc::name);
        if top.var(holder).is_some() {
            return Err(format!(
                "Paddle needs the name `{holder}` for its {} ops; rename that variable",
                self.name()
            ));
        }
        if found.is_none() {
            let ty = Some(var::of_kind(self.holder_kind()));
            let desc =
                VarDesc { name: Some(holder.to_owned()), ty, persistable: Some(true), ..VarDesc::default() };
            holders.push(Placed::new(top.vars().len() + holders.len(), encode(&desc)));
        }
        Ok(vars.iter().enumerate().map(|(column, var)| self.op(column, var, holder)).collect())
    }
}

pub(super) fn is_holder(desc: &VarDesc) -> bool {
    desc.ty.as_ref().is_some_and(|ty| matches!(ty.kind(), var::FEED_HOLDER | var::FETCH_HOLDER))
}

pub(super) fn is_forward_only(top: &Block) -> bool {
    top.nested_ops().all(|op| op.role == Role::Forward)
}

fn data_names(top: &Block) -> impl Iterator<Item = &str> {
    top.vars().filter(|var| var.kind == VarKind::Data).map(|var| var.name.as_str())
}

/// Notes what the writer needs in order to tell whether the boundary is still as it was read.
pub(super) fn record(extras: &mut FileExtras, top: &Block, fed: &[String]) {
    if !extras.feeds.is_empty() || !extras.fetches.is_empty() {
        let fed: HashSet<&str> = fed.iter().map(String::as_str).collect();
        extras.unfed = data_names(top).filter(|name| !fed.contains(name)).map(str::to_owned).collect();
        extras.op_count = Some(top.ops.len() as u64);
        extras.forward_only = Some(is_forward_only(top));
    }
}

/// The `feed` and `fetch` ops of a file that is being written, and their holders.
pub(super) struct Boundary {
    pub has_feeds: bool,
    ops: Vec<Placed>,
    holders: Vec<Placed>,
}

impl Boundary {
    /// A forward-only program with outputs has these ops, and so has one that came with them and is of the same sort.
    pub fn new(top: &Block, outputs: &[String], extras: &FileExtras) -> Result<Self, String> {
        let mut holders = extras.holders.clone();
        let forward_only = is_forward_only(top);
        if !(forward_only && !outputs.is_empty() || extras.forward_only == Some(forward_only)) {
            return Ok(Self { has_feeds: false, ops: Vec::new(), holders });
        }
        let were_fed = Port::Feed.vars(&extras.feeds)?;
        let known: HashSet<&str> = were_fed.iter().chain(&extras.unfed).map(String::as_str).collect();
        let still_fed =
            were_fed.iter().filter(|name| top.var(name).is_some_and(|var| var.kind == VarKind::Data));
        let new = data_names(top).filter(|name| !known.contains(name)).map(str::to_owned);
        let fed: Vec<String> = still_fed.cloned().chain(new).collect();
        let is_same = fed == were_fed && outputs == Port::Fetch.vars(&extras.fetches)?;
        let has_feeds = !fed.is_empty();
        if is_same && extras.op_count == Some(top.ops.len() as u64) {
            return Ok(Self { has_feeds, ops: [&extras.feeds[..], &extras.fetches].concat(), holders });
        }
        let mut feeds = Port::Feed.ops(&fed, &mut holders, top)?;
        // `paddle.jit.load` ignores the columns, and counts on the last input coming first.
        feeds.reverse();
        let fetches = Port::Fetch.ops(outputs, &mut holders, top)?;
        let positions = (0..feeds.len()).chain(feeds.len() + top.ops.len()..);
        let ops =
            positions.zip(feeds.into_iter().chain(fetches)).map(|(at, op)| Placed::new(at, op)).collect();
        Ok(Self { has_feeds, ops, holders })
    }

    /// The top block's variables and ops, with the boundary's among them.
    pub fn around(self, vars: Vec<Bytes>, ops: Vec<Bytes>) -> (Vec<Bytes>, Vec<Bytes>) {
        (reinsert(vars, self.holders), reinsert(ops, self.ops))
    }
}
