//! Walks the ops in order, inferring each one's outputs from the types that its inputs have by then.

use std::cell::LazyCell;

use super::fault;
use crate::collections::{HashMap, HashSet};
use crate::error::{Fault, suggest};
use crate::ir::{Attr, Block, Dialect, Op, Program, TensorType, Var, VarKind};
use crate::ops::{self, Call, Holds, Infer};

/// An inferred type of a variable that no block declares.
pub(super) struct Write {
    /// The index of the top-level op that is, or holds, the writer.
    pub op: usize,
    pub name: String,
    pub ty: TensorType,
}

pub(super) fn startup(program: &Program, faults: &mut Vec<Fault>, warnings: &mut Vec<Fault>) -> Vec<Write> {
    let mut walker = Walker::new(&program.startup, Some(&program.main), faults, warnings);
    walker.block("startup", &program.startup);
    walker.undeclared
}

pub(super) fn main(program: &Program, faults: &mut Vec<Fault>, warnings: &mut Vec<Fault>) -> Vec<Write> {
    let mut walker = Walker::new(&program.main, None, faults, warnings);
    walker.block("main", &program.main);
    let loss = program.loss.iter().map(|name| ("loss", name));
    for (what, name) in loss.chain(program.outputs.iter().map(|name| ("output", name))) {
        let message = match (walker.unreadable(name), walker.type_of(name)) {
            (Some(message), _) => message,
            (None, Some(ty)) if what == "loss" && !ty.dtype.is_float() => {
                format!("`{name}` is {ty}; a loss must be floating")
            }
            _ => continue,
        };
        walker.faults.push(fault(format!("the program's {what}"), message));
    }
    walker.undeclared
}

struct Walker<'a, 'f> {
    /// The open blocks, outermost first.
    scopes: Vec<&'a Block>,
    /// In startup: main, whose persistables it sees.
    main: Option<&'a Block>,
    /// What sub-blocks declare. Paddle's backward blocks read the variables of their forward blocks.
    inner_vars: HashMap<&'a str, &'a Var>,
    /// What has been written so far; `None` where a fault or an opaque variable hides the type.
    written: HashMap<&'a str, Option<TensorType>>,
    reported: HashSet<&'a str>,
    top_op: usize,
    /// In a loop, and in Paddle's blocks, a temporary may hold a value from another pass or another block.
    values_carry_over: bool,
    undeclared: Vec<Write>,
    faults: &'f mut Vec<Fault>,
    warnings: &'f mut Vec<Fault>,
}

impl<'a, 'f> Walker<'a, 'f> {
    fn new(
        top: &'a Block,
        main: Option<&'a Block>,
        faults: &'f mut Vec<Fault>,
        warnings: &'f mut Vec<Fault>,
    ) -> Self {
        let inner_vars =
            top.nested_blocks().skip(1).flat_map(Block::vars).map(|var| (var.name.as_str(), var)).collect();
        let (written, reported) = Default::default();
        Self {
            scopes: Vec::new(),
            main,
            inner_vars,
            written,
            reported,
            top_op: 0,
            values_carry_over: false,
            undeclared: Vec::new(),
            faults,
            warnings,
        }
    }

    fn block(&mut self, title: &str, block: &'a Block) {
        self.scopes.push(block);
        for (index, op) in block.ops.iter().enumerate() {
            if self.scopes.len() == 1 {
                self.top_op = index;
            }
            let place = || match &op.node {
                Some(node) => format!("{title} op {index} ({}, node {node})", op.kind),
                None => format!("{title} op {index} ({})", op.kind),
            };
            let source = LazyCell::new(|| shortened(op.to_string()));
            let beside = |message| Fault { place: place(), source: source.clone(), message };
            let (faults, warnings) = self.op(op);
            self.faults.extend(faults.into_iter().map(beside));
            self.warnings.extend(warnings.into_iter().map(beside));
            let outside = self.values_carry_over;
            self.values_carry_over |= op.kind != "conditional_block" || op.is_from(Dialect::Paddle);
            for (number, inner) in op.blocks.iter().enumerate() {
                self.block(&format!("{title} op {index} block {number}"), inner);
            }
            self.values_carry_over = outside;
            for name in op.outputs.names() {
                let declared = self.declared(name).and_then(|var| var.ty.clone());
                self.written.entry(name).or_insert(declared);
            }
        }
        if self.scopes.len() > 1 {
            self.scopes.pop();
        }
    }

    /// Returns the op's faults and warnings.
    fn op(&mut self, op: &'a Op) -> (Vec<String>, Vec<String>) {
        let mut faults = Vec::new();
        // Paddle lists variables in a control-flow op's slots that only its blocks declare or write.
        let strict = op.blocks.is_empty() || !op.is_from(Dialect::Paddle);
        for name in op.inputs.names().filter(|_| strict) {
            if let Some(message) = self.unreadable(name).filter(|_| self.reported.insert(name)) {
                faults.push(message);
            }
        }
        let call = ops::find(&op.kind).map(|def| Call { op, def });
        let call = call.filter(|call| call.is_inferable() && !op.is_placeholder());
        let Some(call) = call.filter(|_| op.blocks.is_empty()) else {
            if op.blocks.is_empty() {
                faults.extend(self.opaque_op(op));
            }
            return (faults, Vec::new());
        };
        faults.extend(call.faults());
        let holds_nothing =
            |slot: &str| call.def.input_slot(slot).is_some_and(|slot| slot.holds == Holds::Nothing);
        let typed =
            op.inputs.entries().all(|(slot, name)| self.type_of(name).is_some() || holds_nothing(slot));
        if !typed || !faults.is_empty() {
            for name in op.outputs.names() {
                self.written.insert(name, self.declared(name).and_then(|var| var.ty.clone()));
            }
            return (faults, Vec::new());
        }
        let lookup = |name: &str| self.type_of(name);
        match Infer::new(call, &lookup).run() {
            Ok(outputs) => {
                let mut outputs: HashMap<String, TensorType> =
                    outputs.into_iter().map(|(name, ty)| (name.to_owned(), ty)).collect();
                for (slot, name) in op.outputs.entries() {
                    // Paddle leaves a side output that it will not fill, as in eval mode, with the shape [].
                    let is_blank = || {
                        self.declared(name).is_some_and(|var| {
                            var.kind == VarKind::Temp && var.ty.as_ref().is_some_and(|ty| ty.shape.is_empty())
                        })
                    };
                    let checked = call
                        .def
                        .output_slot(slot)
                        .is_some_and(|slot| slot.holds != Holds::Nothing && !(slot.side && is_blank()));
                    let Some(ty) = outputs.remove(name) else { continue };
                    let fault = self.write(name, ty, checked);
                    faults.extend(fault.filter(|_| !self.waits_for_loop(op, name)));
                }
            }
            Err(message) => faults.push(message),
        }
        (faults, misspelt_attrs(call))
    }

    /// Paddle fills a variable that a loop assigns to in place with one number, whatever shape it will have.
    fn waits_for_loop(&self, op: &Op, name: &str) -> bool {
        let ops = self.scopes.last().into_iter().flat_map(|block| &block.ops);
        let mut loops = ops.filter(|op| op.is_loop() && op.is_from(Dialect::Paddle));
        let is_one_number =
            op.attrs.get("shape").and_then(Attr::as_ints).is_none_or(|shape| shape.is_empty());
        op.kind == "fill_constant"
            && is_one_number
            && loops.any(|op| op.outputs.names().any(|written| written == name))
    }

    /// An op without a definition leaves its outputs at their declared types.
    fn opaque_op(&mut self, op: &'a Op) -> Option<String> {
        let undeclared = op.outputs.names().find(|name| self.declared(name).is_none());
        for name in op.outputs.names() {
            self.written.insert(name, self.declared(name).and_then(|var| var.ty.clone()));
        }
        let name = undeclared?;
        if ops::find(&op.kind).is_some() {
            return Some(format!(
                "it takes sizes or attributes from variables, so declare its output `{name}` with a dtype and shape"
            ));
        }
        let hint = suggest(&op.kind, ops::all().iter().map(|def| def.name.as_str()));
        Some(format!(
            "`{}` is an unknown op, so its output `{name}` must be declared with a dtype and shape{hint}",
            op.kind
        ))
    }

    fn write(&mut self, name: &'a str, mut ty: TensorType, checked: bool) -> Option<String> {
        let mut fault = None;
        if !ty.is_within_limits() {
            self.written.insert(name, None);
            let (axes, elements) = (TensorType::MOST_AXES, TensorType::MOST_ELEMENTS);
            return Some(format!(
                "`{name}` would be {ty}, beyond the limit of {axes} axes and {elements} elements; check the shapes"
            ));
        }
        match self.declared(name).map(|var| &var.ty) {
            None => self.undeclared.push(Write { op: self.top_op, name: name.to_owned(), ty: ty.clone() }),
            Some(Some(declared)) if declared.dtype == ty.dtype && declared.shape_agrees(&ty) => {
                // A declaration may know a size that inference does not.
                ty.shape
                    .iter_mut()
                    .zip(&declared.shape)
                    .for_each(|(size, known)| *size = (*size).max(*known));
            }
            // Programs in the style of Paddle 2.4 and earlier give a 0-D result the shape [1].
            Some(Some(declared))
                if declared.dtype == ty.dtype
                    && ty.shape.is_empty()
                    && declared.shape == [1]
                    && self.declared(name).is_some_and(|var| var.kind == VarKind::Temp) => {}
            Some(Some(declared)) if checked => {
                fault = Some(format!(
                    "`{name}` is declared {declared}, but the op gives {ty}; correct the declaration"
                ));
                ty = declared.clone();
            }
            Some(_) => {}
        }
        self.written.insert(name, Some(ty));
        fault
    }

    fn declared(&self, name: &str) -> Option<&'a Var> {
        let visible = self.scopes.iter().rev().find_map(|block| block.var(name));
        visible
            .or_else(|| self.main?.var(name).filter(|var| var.is_persistable()))
            .or_else(|| self.inner_vars.get(name).copied())
    }

    fn type_of(&self, name: &str) -> Option<&TensorType> {
        // A sub-block's own declaration hides whatever was written under that name outside.
        let shadowing = self.scopes.iter().skip(1).rev().find_map(|block| block.var(name));
        match (shadowing, self.written.get(name)) {
            (None, Some(written)) => written.as_ref(),
            _ => self.declared(name)?.ty.as_ref(),
        }
    }

    /// Why a variable has no value here, if it has none.
    fn unreadable(&self, name: &str) -> Option<String> {
        if self.written.contains_key(name) {
            return None;
        }
        let Some(var) = self.declared(name) else {
            // Looking for a near miss is linear, so only the first faults get one.
            let declared = self.scopes.iter().flat_map(|block| block.vars()).map(|var| var.name.as_str());
            let hint = if self.faults.len().max(self.reported.len()) < 20 {
                suggest(name, declared.chain(self.written.keys().copied()))
            } else {
                String::new()
            };
            return Some(format!("`{name}` is not declared, and no earlier op writes it{hint}"));
        };
        let has_value =
            var.ty.is_none() || self.values_carry_over || (var.kind != VarKind::Temp && self.main.is_none());
        (!has_value).then(|| {
            format!("`{name}` is read before any op writes it; reorder the ops, or declare it as data")
        })
    }
}

/// Ops from Paddle carry attributes that we have no use for; in any other, an unknown one is likely a slip.
fn misspelt_attrs(call: Call) -> Vec<String> {
    if call.op.is_from(Dialect::Paddle) || call.def.attrs.is_empty() && call.def.lowering.is_none() {
        return Vec::new();
    }
    let unknown = call.op.attrs.iter().filter(|(name, _)| call.def.default_attr(name).is_none());
    let hinted = unknown.map(|(name, _)| (name, suggest(name, call.def.attrs.iter().map(|(name, _)| *name))));
    hinted
        .filter(|(_, hint)| !hint.is_empty())
        .map(|(name, hint)| format!("there is no attribute `{name}`{hint}"))
        .collect()
}

fn shortened(mut source: String) -> String {
    if let Some((end, _)) = source.char_indices().nth(300) {
        source.replace_range(end.., "...");
    }
    source
}
