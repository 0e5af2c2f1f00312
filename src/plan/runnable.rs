//! Finds, before anything runs, every op that a plan needs and could not run.

use indexmap::IndexMap;

use super::Needed;
use super::lower::is_planned;
use crate::collections::HashSet;
use crate::error::{Error, Fault, Result, suggest};
use crate::ir::{Attr, Block, Op};
use crate::ops::{self, Call};

const ELSEWHERE: &str = "write the program out and run it in its own runtime";

pub(super) fn depends_on_data(condition: &str) -> String {
    format!(
        "the loop's condition `{condition}` depends on data or state, and only a count that follows from \
         shapes and constants can run; {ELSEWHERE}"
    )
}

/// The unknown ops, untranslated nodes, refused attributes and loops on data of some blocks, each kind once.
#[derive(Default)]
pub(crate) struct Obstacles {
    /// By subject and reason: the first place, and how many ops there are.
    found: IndexMap<(String, String), (String, usize)>,
    has_nodes: bool,
}

impl Obstacles {
    /// `title` goes before each place, unless it is empty.
    pub fn add(&mut self, title: &str, block: &Block, needed: &Needed) {
        let loops = block.conditions_from_data();
        for (index, top) in block.ops.iter().enumerate() {
            let mut pending = vec![top];
            while let Some(op) = pending.pop() {
                if !needed.has(op) {
                    continue;
                }
                pending.extend(op.control().into_iter().flat_map(|(_, body)| body.ops.iter().rev()));
                let Err(reason) = check_op(op, &loops) else { continue };
                if let Some(node) = op.node.as_ref().filter(|_| untranslated(op).is_some()) {
                    // A node in a loop is there once for each pass.
                    let place =
                        format!("node `{node}` ({})", op.kind.strip_prefix("onnx.").unwrap_or(&op.kind));
                    self.found.insert((place.clone(), reason), (place, 1));
                    self.has_nodes = true;
                    continue;
                }
                let node = op.node.as_ref().map_or_else(String::new, |node| format!(", node {node}"));
                let place = || format!("{title} op {index} ({}{node})", op.kind).trim_start().to_owned();
                self.found.entry((op.kind.clone(), reason)).or_insert_with(|| (place(), 0)).1 += 1;
            }
        }
    }

    pub fn refuse(mut self) -> Result<()> {
        // A node without a reason only follows from another.
        if self.found.keys().any(|(_, reason)| !reason.is_empty()) {
            self.found.retain(|(_, reason), _| !reason.is_empty());
        }
        let fault = |((_, message), (place, count)): ((String, String), (String, usize))| {
            let place = if count > 1 { format!("{place} and {} more", count - 1) } else { place };
            Fault { place, source: String::new(), message }
        };
        let faults: Vec<Fault> = self.found.into_iter().map(fault).collect();
        let subject = if self.has_nodes { "model has nodes" } else { "program has ops" };
        match faults.is_empty() {
            true => Ok(()),
            false => Err(Error::with_faults(format!("the {subject} that halfpass cannot run"), faults)),
        }
    }
}

/// An op that cannot run.
pub(crate) struct Blocked<'a> {
    pub op: &'a Op,
    /// The outermost loop around it, or else the op itself.
    pub site: &'a Op,
    /// The position of the op of the block that is or holds it.
    pub top: usize,
    /// Empty for an ONNX node that only lacks the sizes which an earlier one hides.
    pub reason: String,
}

/// Every op that cannot run, in order, also those that take a size from data or from a variable that is `given`.
pub(crate) fn blocked<'a>(block: &'a Block, given: &[&'a str]) -> Vec<Blocked<'a>> {
    let (varying, mut found) = (block.varying(given), Vec::new());
    let sized_by_data = |op: &Op| {
        let name = sizes_of(op).find(|name| varying.contains(name))?;
        Some(format!("its sizes come from `{name}`, which depends on data or state"))
    };
    for (top, outer) in block.ops.iter().enumerate() {
        let mut pending = vec![(outer, None)];
        while let Some((op, in_loop)) = pending.pop() {
            let refusal = check_op(op, &varying).err();
            if let Some(reason) =
                refusal.clone().filter(|it| !it.is_empty()).or_else(|| sized_by_data(op)).or(refusal)
            {
                found.push(Blocked { op, site: in_loop.unwrap_or(op), top, reason });
            } else if let Some((_, body)) = op.control() {
                let in_loop = in_loop.or(op.is_loop().then_some(op));
                pending.extend(body.ops.iter().rev().map(|inner| (inner, in_loop)));
            }
        }
    }
    found
}

/// The inputs whose values must be known before a step runs.
fn sizes_of(op: &Op) -> impl Iterator<Item = &str> {
    let is_size = move |slot: &str| match op.kind.strip_prefix("onnx.") {
        Some("Range" | "ConstantOfShape") => true,
        Some("Expand" | "Pad" | "Reshape" | "Slice" | "Split" | "Tile" | "TopK") => slot == ops::KEPT,
        _ if is_planned(op) => slot == "I",
        _ => ops::find(&op.kind).and_then(|def| def.input_slot(slot)).is_some_and(|slot| slot.sets.is_some()),
    };
    op.inputs.entries().filter(move |(slot, _)| is_size(slot)).map(|(_, name)| name)
}

/// Whether [`drop_obstacles`] has anything to remove.
pub(crate) fn has_obstacles(block: &Block, needed: &Needed) -> bool {
    let loops = block.conditions_from_data();
    let mut spare = block.nested_ops().filter(|op| !needed.has(op));
    spare.any(|op| check_op(op, &loops).is_err())
}

/// Removes the ops that cannot run and are not needed, with all that follows from them. Says whether there were any.
pub(crate) fn drop_obstacles(block: &mut Block, needed: &Needed) -> bool {
    let loops = block.conditions_from_data().into_iter().map(str::to_owned).collect::<Vec<_>>();
    drop_from(block, needed, &loops.iter().map(String::as_str).collect(), &mut HashSet::default())
}

fn drop_from(block: &mut Block, needed: &Needed, loops: &HashSet<&str>, lost: &mut HashSet<String>) -> bool {
    let mut dropped = false;
    block.ops.retain_mut(|op| {
        if needed.has(op) {
            if op.control().is_some() {
                dropped |= drop_from(&mut op.blocks[0], needed, loops, lost);
            }
            return true;
        }
        let is_stuck =
            |op: &Op| check_op(op, loops).is_err() || op.inputs.names().any(|it| lost.contains(it));
        let stays = !op.nested().any(is_stuck);
        if !stays {
            lost.extend(op.nested().flat_map(|op| op.outputs.names()).map(str::to_owned));
            dropped = true;
        }
        stays
    });
    dropped
}

/// Why the ONNX node or PIR op that the op stands for was not translated.
fn untranslated(op: &Op) -> Option<&str> {
    op.attrs.get(ops::UNTRANSLATED)?.as_str()
}

fn check_op(op: &Op, loops: &HashSet<&str>) -> Result<(), String> {
    if let Some(reason) = untranslated(op) {
        return Err(if op.node.is_some() { reason.to_owned() } else { format!("{reason}; {ELSEWHERE}") });
    }
    let is_on_sizes = op.attrs.get("is_scalar_condition").and_then(Attr::as_bool) == Some(false);
    match op.control() {
        Some((condition, _)) if op.is_loop() && loops.contains(condition) => Err(depends_on_data(condition)),
        Some(_) if is_on_sizes => Err("cannot honour the attribute `is_scalar_condition` = false".to_owned()),
        Some(_) => Ok(()),
        None if op.is_loop() || op.is_branch() => Err("it needs one block, and one condition".to_owned()),
        None if !op.blocks.is_empty() => Err(format!(
            "`{}` owns a block, which only `conditional_block` and `while` may; {ELSEWHERE}",
            op.kind
        )),
        None if is_planned(op) => Ok(()),
        None => {
            let Some(def) = ops::find(&op.kind) else {
                let hint = suggest(&op.kind, ops::all().iter().map(|def| def.name.as_str()));
                return Err(format!("`{}` is an unknown op; {ELSEWHERE}{hint}", op.kind));
            };
            let call = Call { op, def };
            call.check_runnable()?;
            call.faults().into_iter().next().map_or(Ok(()), Err)
        }
    }
}
