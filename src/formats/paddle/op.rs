//! Ops to and from OpDesc.

use super::attr;
use super::roles::{self, ROLE, ROLE_VARS};
use super::wire::{AttrDesc, OpDesc, OpExtras, SlotDesc, damaged};
use crate::collections::HashSet;
use crate::ir::{Attr, Op, Slots};
use crate::ops::{self, OpDef, PYTHON_BOUNDS};

/// Splits an op into the IR's part and its extras. Block attributes still hold the file's indices.
pub(super) fn split(mut desc: OpDesc) -> Result<(Op, OpExtras), String> {
    let kind = desc.kind.as_deref().filter(|kind| !kind.is_empty());
    let mut op = Op::new(kind.ok_or_else(|| damaged("an op has no type"))?);
    let fault = |what: String| {
        damaged(format_args!("an op of type `{}` {what}", desc.kind.as_deref().unwrap_or_default()))
    };
    op.inputs = take_slots(&mut desc.inputs).map_err(fault)?;
    op.outputs = take_slots(&mut desc.outputs).map_err(fault)?;
    let def = ops::find(&op.kind);
    let mut shown = Vec::new();
    for (index, attr) in desc.attrs.iter().enumerate() {
        let (Some(name), Some(_)) = (&attr.name, attr.kind) else {
            return Err(fault("has an attribute without a name or type".to_owned()));
        };
        let same_name = |other: &&AttrDesc| other.name == attr.name;
        if attr::is_bookkeeping(name) || desc.attrs[index + 1..].iter().any(|other| same_name(&other)) {
            continue;
        }
        let default = def.and_then(|def| def.default_attr(name));
        let value = match attr::value(attr) {
            Some(value) => attr::with_named_dtype(name, value, default),
            None if default.is_none() && !attr::names_blocks(attr) => continue,
            None => return Err(fault(format!("has no valid value in its attribute `{name}`"))),
        };
        if attr::is_notable(name, &value, def) {
            op.attrs.0.push((name.clone(), value));
            // Paddle repeats some attributes; the copies follow the one that counts.
            shown.extend((0..index).filter(|&earlier| desc.attrs[earlier] == *attr).chain([index]));
        }
    }
    for &index in &shown {
        let attr = &mut desc.attrs[index];
        *attr = AttrDesc { name: attr.name.take(), kind: attr.kind, ..AttrDesc::default() };
    }
    op.role = roles::role_of(roles::stored_bits(&desc).unwrap_or_default());
    op.place = super::places::of_desc(&desc);
    let shown = shown.into_iter().map(|index| index as u32).collect();
    Ok((op, OpExtras { rest: Some(desc), shown, ..OpExtras::default() }))
}

/// Moves the variables out, and leaves the slots' names and order behind.
fn take_slots(descs: &mut [SlotDesc]) -> Result<Slots, String> {
    let mut slots = Vec::new();
    let mut seen = HashSet::default();
    for SlotDesc { name, vars } in descs {
        let name = name.as_ref().ok_or("has a slot without a name")?;
        if !seen.insert(name) {
            return Err(format!("has the slot `{name}` twice"));
        }
        if !vars.is_empty() {
            slots.push((name.clone(), std::mem::take(vars)));
        }
    }
    Ok(Slots(slots))
}

/// An op's extras, unless it has none or has changed its type since they were taken.
pub(super) fn own_extras<'a>(op: &Op, extras: Option<&'a OpExtras>) -> Option<&'a OpExtras> {
    extras.filter(|extras| extras.rest.as_ref().is_some_and(|rest| rest.kind() == op.kind))
}

/// What the writer has worked out about one op from the program around it.
pub(super) struct Context<'a> {
    pub role_bits: i32,
    /// `None` keeps what the extras have.
    pub role_vars: Option<Vec<String>>,
    /// The file's index for each of the op's blocks.
    pub blocks: &'a [usize],
}

pub(super) fn join(op: &Op, extras: Option<OpExtras>, context: Context) -> Result<OpDesc, String> {
    let def = ops::find(&op.kind);
    let (mut desc, shown) = match extras {
        Some(OpExtras { rest: Some(rest), shown, .. }) => (rest, shown),
        _ => (fresh(op, def), Vec::new()),
    };
    fill_slots(&mut desc.inputs, &op.inputs);
    fill_slots(&mut desc.outputs, &op.outputs);
    let mut written: HashSet<&str> = HashSet::default();
    let stored_count = desc.attrs.len();
    let mut attrs = Vec::with_capacity(stored_count + 1);
    let mut stored_attrs = std::mem::take(&mut desc.attrs).into_iter();
    while let Some(stored) = stored_attrs.next() {
        let (name, index) = (stored.name(), stored_count - stored_attrs.len() - 1);
        let is_blank = shown.contains(&(index as u32));
        let is_last = || stored_attrs.as_slice().iter().all(|later| later.name() != name);
        match op.attrs.get(name).filter(|_| is_blank || is_last()) {
            Some(value) => {
                written.extend(op.attrs.iter().map(|(key, _)| key).find(|key| *key == name));
                attrs.push(typed(name, &numbered(value, context.blocks)?, stored.kind, def));
            }
            None if is_blank => {
                attrs.extend(
                    def.and_then(|def| def.default_attr(name)).map(|default| attr::desc(name, default)),
                );
            }
            None => attrs.push(stored),
        }
    }
    let is_ours = |name: &str| def.is_some() && (name == PYTHON_BOUNDS || ops::EDGES.contains(&name));
    for (name, value) in op.attrs.iter().filter(|(name, _)| !written.contains(name) && !is_ours(name)) {
        attrs.push(typed(name, &numbered(value, context.blocks)?, None, def));
    }
    desc.attrs = attrs;
    if roles::stored_bits(&desc).unwrap_or_default() != context.role_bits {
        set(&mut desc, ROLE, &Attr::Int(context.role_bits));
    }
    if let Some(names) = context.role_vars {
        set(&mut desc, ROLE_VARS, &Attr::Strs(names));
    }
    Ok(desc)
}

/// The attributes and empty slots that Paddle's own front end would give an op: its kernels have no defaults to fall
/// back on, and `jit.load` looks up every input.
fn fresh(op: &Op, def: Option<&OpDef>) -> OpDesc {
    let defined = def.into_iter().flat_map(|def| &def.attrs).map(|(name, default)| attr::desc(name, default));
    let attrs = defined.chain([attr::desc(ROLE, &Attr::Int(0))]).collect();
    let slots = def.into_iter().flat_map(|def| &def.inputs).map(|slot| &slot.name);
    let absent = slots.filter(|slot| op.inputs.get(slot).is_empty());
    let mut inputs = Vec::new();
    fill_slots(&mut inputs, &op.inputs);
    inputs.extend(absent.map(|slot| SlotDesc { name: Some(slot.clone()), vars: Vec::new() }));
    OpDesc { kind: Some(op.kind.clone()), inputs, attrs, ..OpDesc::default() }
}

fn fill_slots(descs: &mut Vec<SlotDesc>, slots: &Slots) {
    for (name, vars) in slots.iter() {
        match descs.iter_mut().find(|desc| desc.name() == name) {
            Some(desc) => desc.vars = vars.to_vec(),
            None => descs.push(SlotDesc { name: Some(name.to_owned()), vars: vars.to_vec() }),
        }
    }
}

/// In the type that the attribute was read with if the value still has it, else in its definition's.
fn typed(name: &str, value: &Attr, stored_kind: Option<i32>, def: Option<&OpDef>) -> AttrDesc {
    let desc = attr::desc(name, value);
    if desc.kind == stored_kind {
        return desc;
    }
    let default = def.and_then(|def| def.default_attr(name));
    default.and_then(|default| value.converted_like(default)).map_or(desc, |value| attr::desc(name, &value))
}

fn numbered(value: &Attr, blocks: &[usize]) -> Result<Attr, String> {
    let number = |index: &usize| {
        blocks
            .get(*index)
            .copied()
            .ok_or_else(|| format!("an attribute names block {index}, which its op lacks"))
    };
    Ok(match value {
        Attr::Block(index) => Attr::Block(number(index)?),
        Attr::Blocks(indices) => Attr::Blocks(indices.iter().map(number).collect::<Result<_, _>>()?),
        _ => value.clone(),
    })
}

/// Sets every copy of an attribute, or adds it.
pub(super) fn set(desc: &mut OpDesc, name: &str, value: &Attr) {
    if desc.attrs.iter().all(|stored| stored.name() != name) {
        desc.attrs.push(attr::desc(name, value));
    }
    for stored in desc.attrs.iter_mut().filter(|stored| stored.name() == name) {
        *stored = attr::desc(name, value);
    }
}

/// The value of the copy of an attribute that counts.
pub(super) fn get(desc: &OpDesc, name: &str) -> Option<Attr> {
    desc.attrs.iter().rev().find(|stored| stored.name() == name).and_then(attr::value)
}
