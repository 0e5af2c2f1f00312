//! Lays the bodies of branches and loops out in line, so that what works on a list of ops can see into them.
//!
//! An opened body lies between two markers, which [`Opened::close`] turns back into its op.

use crate::collections::{HashMap, HashSet};
use crate::ir::{Block, Op, Program, Role, Slots, VarKind};
use crate::ops::{self, Precision};

const START: &str = "@start";
const END: &str = "@end";

/// One end of an opened body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Marker {
    Start,
    End,
}

impl Marker {
    /// The start of a branch has the condition in its slot `Cond`.
    pub fn of(op: &Op) -> Option<Self> {
        match op.kind.as_str() {
            START => Some(Self::Start),
            END => Some(Self::End),
            _ => None,
        }
    }
}

/// What it takes to close the bodies again.
#[derive(Debug, Clone, Default)]
pub(crate) struct Opened {
    /// The op of each start marker, with an empty body.
    shells: Vec<Op>,
    /// What a body writes for the ops outside it, or for its next pass. A body may not run, so no copy can stand in.
    pub crossing: HashSet<String>,
    /// How many variables main declared once it had those of the bodies.
    declared: usize,
}

impl Opened {
    /// Opens those of main's first `count` ops whose bodies gain from half precision, and returns each op's new position.
    ///
    /// A loop on data stays closed, since with coarser numbers it might never end. Temporaries must be declared.
    pub fn open(program: &mut Program, count: usize) -> (Self, Vec<usize>) {
        if program.main.ops.iter().all(|op| op.control().is_none()) {
            return (Self::default(), (0..=program.main.ops.len()).collect());
        }
        let mut uses = count_uses(&program.main);
        let lasting = program.main.vars().filter(|var| var.kind != VarKind::Temp).map(|var| &var.name);
        for name in lasting.chain(&program.loss).chain(&program.outputs) {
            *uses.entry(name.clone()).or_default() += 1;
        }
        let on_data = program.main.conditions_from_data().into_iter().map(str::to_owned).collect();
        let ops = std::mem::take(&mut program.main.ops);
        let mut opener = Opener { main: &mut program.main, uses, on_data, opened: Self::default() };
        let mut positions = vec![0];
        for (index, op) in ops.into_iter().enumerate() {
            if index < count {
                opener.push(op)
            } else {
                opener.main.ops.push(op)
            }
            positions.push(opener.main.ops.len());
        }
        (Self { declared: opener.main.vars().len(), ..opener.opened }, positions)
    }

    /// Puts the ops between markers back into their bodies, with their own variables and any new temporaries.
    pub fn close(&self, ops: Vec<Op>, main: &mut Block) -> Vec<Op> {
        if self.shells.is_empty() {
            return ops;
        }
        let new = main.vars().skip(self.declared).filter(|var| var.kind == VarKind::Temp);
        let new: HashSet<&str> = new.map(|var| var.name.as_str()).collect();
        let (mut shells, mut open, mut closed) = (self.shells.iter(), Vec::<Op>::new(), Vec::new());
        let mut moved = HashSet::default();
        for mut op in ops {
            match Marker::of(&op) {
                Some(Marker::Start) => {
                    open.extend(shells.next().cloned());
                    continue;
                }
                Some(Marker::End) => {
                    let Some(shell) = open.pop() else { continue };
                    op = shell;
                    let body = &mut op.blocks[0];
                    let written =
                        body.ops.iter().flat_map(|op| op.outputs.names()).filter(|it| new.contains(it));
                    let own = body.vars().map(|var| var.name.as_str()).chain(written);
                    for var in Vec::from_iter(own.filter_map(|name| main.var(name))) {
                        moved.insert(var.name.clone());
                        body.declare(var.clone());
                    }
                    list_what_it_reads(&mut op);
                }
                None => {}
            }
            open.last_mut().map_or(&mut closed, |shell| &mut shell.blocks[0].ops).push(op);
        }
        main.retain_vars(|var| !moved.contains(&var.name));
        closed
    }
}

/// Where an op that is in no body lies once they are closed.
pub(super) fn closed_position(ops: &[Op], position: usize) -> usize {
    let mut depth = 0;
    let ends_outside = |op: &&Op| {
        depth += Marker::of(op).map_or(0, |marker| if marker == Marker::Start { 1 } else { -1 });
        depth == 0
    };
    ops[..position].iter().filter(ends_outside).count()
}

struct Opener<'a> {
    main: &'a mut Block,
    uses: HashMap<String, usize>,
    on_data: HashSet<String>,
    opened: Opened,
}

impl Opener<'_> {
    fn push(&mut self, mut op: Op) {
        let Some(crossing) = self.crossing(&op) else { return self.main.ops.push(op) };
        self.opened.crossing.extend(crossing);
        let mut start = Op::new(START);
        start.inputs.set("Cond", op.inputs.get("Cond"));
        self.main.ops.push(start);
        op.blocks[0].vars().for_each(|var| self.main.declare(var.clone()));
        let body = std::mem::take(&mut op.blocks[0].ops);
        self.opened.shells.push(op);
        body.into_iter().for_each(|op| self.push(op));
        self.main.ops.push(Op::new(END));
    }

    /// What the op's body writes for others; `None` if it is to stay closed.
    fn crossing(&self, op: &Op) -> Option<Vec<String>> {
        let (condition, body) = op.control().filter(|_| op.role == Role::Forward)?;
        let gains = |op: &Op| ops::describe(op).is_some_and(|call| call.def.precision == Precision::Half);
        if op.is_loop() && self.on_data.contains(condition) || !body.nested_ops().any(gains) {
            return None;
        }
        let inside = count_uses(body);
        let is_used_outside = |name: &str| self.uses.get(name) > inside.get(name);
        // Paddle's gradient of the op finds the body's values through its scope, in the dtypes that they have now.
        let mut scopes = ["Scope", "StepScopes"].into_iter().filter_map(|slot| op.outputs.first(slot));
        let is_shared = body.vars().any(|var| {
            var.kind != VarKind::Temp || self.main.var(&var.name).is_some() || is_used_outside(&var.name)
        });
        if is_shared || scopes.any(is_used_outside) {
            return None;
        }
        let written = body.nested_ops().flat_map(|op| op.outputs.names());
        Some(written.filter(|name| is_used_outside(name)).map(str::to_owned).collect())
    }
}

/// How often each variable is read or written. The lists of a branch or loop only repeat what its body does.
fn count_uses(block: &Block) -> HashMap<String, usize> {
    let mut uses: HashMap<String, usize> = HashMap::default();
    for op in block.nested_ops() {
        let names: Vec<&str> = match op.control() {
            Some((condition, _)) => vec![condition],
            None => op.inputs.names().chain(op.outputs.names()).collect(),
        };
        names.into_iter().for_each(|name| *uses.entry(name.to_owned()).or_default() += 1);
    }
    uses
}

/// Brings the op's list of outer variables up to date, if it has one: the body may now read copies of them.
fn list_what_it_reads(op: &mut Op) {
    let (slot, body) = (if op.is_loop() { "X" } else { "Input" }, &op.blocks[0]);
    let names = |side: fn(&Op) -> &Slots| body.nested_ops().flat_map(move |op| side(op).names());
    let used: HashSet<&str> = names(|op| &op.inputs).chain(names(|op| &op.outputs)).collect();
    let kept = op.inputs.get(slot).iter().map(String::as_str).filter(|name| used.contains(name));
    let mut seen: HashSet<&str> = kept.clone().chain(names(|op| &op.outputs)).collect();
    seen.extend(body.nested_blocks().flat_map(Block::vars).map(|var| var.name.as_str()));
    let listed: Vec<String> =
        kept.chain(names(|op| &op.inputs).filter(|name| seen.insert(name))).map(str::to_owned).collect();
    if !op.inputs.get(slot).is_empty() {
        op.inputs.set(slot, listed);
    }
}
