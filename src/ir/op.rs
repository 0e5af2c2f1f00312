//! Ops and their slots.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use super::{Attr, Attrs, Block, EMPTY, Opaque, Place};

/// The part of a training step that an op belongs to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Computes the outputs and the loss.
    #[default]
    Forward,
    /// Computes gradients.
    Backward,
    /// Updates parameters.
    Optimize,
    /// Computes the learning rate.
    Lr,
}

impl Role {
    /// The name used in files, such as `backward`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Optimize => "optimize",
            Self::Lr => "lr",
        }
    }
}

/// An op's inputs or outputs: named slots, each with a list of variable names.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Slots(pub(crate) Vec<(String, Vec<String>)>);

impl Slots {
    /// The names in a slot; none if it is absent.
    pub fn get(&self, slot: &str) -> &[String] {
        self.0.iter().find(|(key, _)| key == slot).map_or(&[], |(_, names)| names)
    }

    /// The first variable in a slot.
    pub fn first(&self, slot: &str) -> Option<&str> {
        self.get(slot).first().map(String::as_str).filter(|name| *name != EMPTY)
    }

    /// Fills a slot, keeping its position if it exists.
    pub fn set<S: Into<String>>(&mut self, slot: &str, names: impl IntoIterator<Item = S>) {
        let names = names.into_iter().map(Into::into).collect();
        match self.0.iter_mut().find(|(key, _)| key == slot) {
            Some((_, old)) => *old = names,
            None => self.0.push((slot.to_owned(), names)),
        }
    }

    /// Every slot with its names, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[String])> {
        self.0.iter().map(|(slot, names)| (slot.as_str(), names.as_slice()))
    }

    /// Every variable, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries().map(|(_, name)| name)
    }

    /// Replaces every use of one variable by another.
    pub fn rename(&mut self, from: &str, to: &str) {
        self.entries_mut().filter(|(_, name)| *name == from).for_each(|(_, name)| to.clone_into(name));
    }

    /// Replaces each variable that has an alias.
    pub(crate) fn apply(&mut self, aliases: &HashMap<String, String, impl BuildHasher>) {
        for (_, name) in self.entries_mut() {
            if let Some(alias) = aliases.get(name) {
                name.clone_from(alias);
            }
        }
    }

    /// Every variable with its slot, in order.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, &str)> {
        self.iter()
            .flat_map(|(slot, names)| names.iter().map(move |name| (slot, name.as_str())))
            .filter(|(_, name)| *name != EMPTY)
    }

    pub(crate) fn entries_mut(&mut self) -> impl Iterator<Item = (&str, &mut String)> {
        self.0
            .iter_mut()
            .flat_map(|(slot, names)| names.iter_mut().map(|name| (slot.as_str(), name)))
            .filter(|(_, name)| *name != EMPTY)
    }
}

/// Where an op comes from. Rewrites keep it, and gradient ops have that of their forward op.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Origin {
    /// A number by which to find the op again after a rewrite. Inserted ops have none, and files keep none.
    pub id: Option<usize>,
    pub dialect: Dialect,
    /// Its author has switched `torch.autocast` off around it. Files keep none.
    pub without_autocast: bool,
}

/// The format that an op was first written in, whose conventions it keeps in any file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Dialect {
    /// Written by hand, by the builder or by a pass, and checked strictly.
    #[default]
    Native,
    /// It may have slots, attributes and dtypes that no definition describes.
    Paddle,
    /// Translated from a node, with the model's fixed sizes folded into constants.
    Onnx,
    /// Translated from an ATen operator, for one shape of batch.
    Torch,
}

impl Dialect {
    /// The name used in files, such as `onnx`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Paddle => "paddle",
            Self::Onnx => "onnx",
            Self::Torch => "torch",
        }
    }
}

/// One operation. Types, slots and attributes are Paddle's.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Op {
    /// The op type, such as `matmul_v2`.
    pub kind: String,
    /// What it reads.
    pub inputs: Slots,
    /// What it writes.
    pub outputs: Slots,
    /// Attributes that are set; the others have their defaults.
    pub attrs: Attrs,
    /// The part of the step that it belongs to.
    pub role: Role,
    /// The sub-blocks that it owns.
    pub blocks: Vec<Block>,
    /// The name of the ONNX node that it was translated from: a label, for messages and policies.
    pub node: Option<String>,
    /// The type of that node, such as `Gemm`.
    pub node_type: Option<String>,
    pub(crate) place: Option<Arc<Place>>,
    pub(crate) origin: Origin,
    pub(crate) paddle: Opaque,
}

impl Op {
    /// A forward op with no inputs, outputs or attributes yet.
    pub fn new(kind: impl Into<String>) -> Self {
        Self {
            kind: kind.into(),
            inputs: Slots::default(),
            outputs: Slots::default(),
            attrs: Attrs::default(),
            role: Role::Forward,
            blocks: Vec::new(),
            node: None,
            node_type: None,
            place: None,
            origin: Origin::default(),
            paddle: None,
        }
    }

    /// Adds a variable to an input slot.
    #[must_use]
    pub fn input(mut self, slot: &str, name: impl Into<String>) -> Self {
        push_name(&mut self.inputs, slot, name.into());
        self
    }

    /// Adds a variable to an output slot.
    #[must_use]
    pub fn output(mut self, slot: &str, name: impl Into<String>) -> Self {
        push_name(&mut self.outputs, slot, name.into());
        self
    }

    /// Sets an attribute.
    #[must_use]
    pub fn attr(mut self, name: &str, value: impl Into<Attr>) -> Self {
        self.attrs.set(name, value);
        self
    }

    /// Sets the role.
    #[must_use]
    pub fn with_role(mut self, role: Role) -> Self {
        self.role = role;
        self
    }

    /// The path of the module or layer that made the op, if its file says.
    pub fn module(&self) -> Option<&str> {
        self.place.as_ref()?.module.as_deref()
    }

    /// The file, line and code that made the op, if its file says.
    pub fn source(&self) -> Option<&str> {
        self.place.as_ref()?.source.as_deref()
    }

    pub(crate) fn is_from(&self, dialect: Dialect) -> bool {
        self.origin.dialect == dialect
    }

    /// Takes the origin and the labels of the op that this one is derived from.
    pub(crate) fn inherit_origin(&mut self, from: &Op) {
        (self.origin, self.node, self.node_type) = (from.origin, from.node.clone(), from.node_type.clone());
        self.place.clone_from(&from.place);
    }

    /// Replaces each variable that has an alias, in sub-blocks too.
    pub(crate) fn rename_all(&mut self, aliases: &HashMap<String, String, impl BuildHasher>) {
        self.visit_mut(&mut |op| {
            op.inputs.apply(aliases);
            op.outputs.apply(aliases);
        });
    }

    /// Edits this op, then all ops in its sub-blocks.
    pub(crate) fn visit_mut(&mut self, edit: &mut impl FnMut(&mut Op)) {
        edit(self);
        self.blocks.iter_mut().flat_map(|block| &mut block.ops).for_each(|op| op.visit_mut(edit));
    }

    /// This op, then all ops in its sub-blocks, in program order.
    pub(crate) fn nested(&self) -> impl Iterator<Item = &Op> {
        let (mut first, mut pending) = (Some(self), Vec::new());
        std::iter::from_fn(move || {
            let op = first.take().or_else(|| pending.pop())?;
            pending.extend(op.blocks.iter().flat_map(|block| &block.ops).rev());
            Some(op)
        })
    }
}

fn push_name(slots: &mut Slots, slot: &str, name: String) {
    match slots.0.iter_mut().find(|(key, _)| key == slot) {
        Some((_, names)) => names.push(name),
        None => slots.0.push((slot.to_owned(), vec![name])),
    }
}
