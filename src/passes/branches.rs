//! Turns branches into straight code that computes both sides and selects, which a backward pass can follow.

use indexmap::IndexSet;

use super::edit::{Editor, binary, unary};
use crate::collections::{HashMap, HashSet};
use crate::ir::graph::{DefUse, OpId};
use crate::ir::{DType, Names, Op, Program, Role, TensorType, Var, VarKind};
use crate::ops::{self, Holds};

/// For the position of each op that was in a branch: the 0-D bool that holds if the branch is taken.
pub(super) type Guards = HashMap<usize, String>;

/// Dissolves the branches that `loss` depends on, if its gradient passes through any. Temporaries must be declared.
pub(super) fn dissolve(program: &mut Program, loss: &str) -> Guards {
    let behind = branches_to_dissolve(program, loss);
    if behind.is_empty() {
        return Guards::default();
    }
    let ops = std::mem::take(&mut program.main.ops);
    let lasting = program.main.vars().filter(|var| var.kind != VarKind::Temp);
    let written = lasting.map(|var| var.name.clone()).collect();
    let mut editor = Editor::new(program, Role::Forward);
    // The names inside the branches are taken too.
    let blocks = ops.iter().flat_map(Op::nested).flat_map(|op| &op.blocks);
    blocks.flat_map(|block| block.vars()).for_each(|var| drop(editor.names.fresh(&var.name)));
    let mut pass = Dissolver { editor, guards: Guards::default(), written };
    for (index, op) in ops.into_iter().enumerate() {
        if behind.contains(&index) { pass.op(op, None) } else { pass.keep(op, None) }
    }
    pass.guards
}

fn branches_to_dissolve(program: &Program, loss: &str) -> HashSet<usize> {
    let ops = &program.main.ops;
    // What is in a loop cannot be guarded from outside.
    let is_plain = |op: &Op| op.blocks.is_empty() || op.is_branch() && op.control().is_some();
    let is_part = |op: &Op| op.role == Role::Forward && (op.is_branch() || op.is_selection());
    let mut parts =
        HashSet::from_iter((0..ops.len()).filter(|&at| is_part(&ops[at]) && ops[at].nested().all(is_plain)));
    if parts.is_empty() {
        return parts;
    }
    let graph = DefUse::of(&program.main);
    let behind = graph.ops_behind(graph.last_value(loss));
    parts.retain(|&at| behind[at]);
    let params =
        graph.values().filter(|&value| program.main.var(graph.name(value)).is_some_and(Var::is_trainable));
    let trained = graph.walk_forward(params, |_| true, |_| true);
    if parts.iter().any(|&at| trained.has(OpId(at))) { parts } else { HashSet::default() }
}

/// The ops that give `out` the value of `yes` if a 0-D bool holds, else that of `no`, or zeros.
pub(crate) fn select(names: &mut Names, condition: &str, yes: &str, no: Option<&str>, out: &str) -> Vec<Op> {
    let [truths, mask] = ["truths", "taken"].map(|what| names.fresh(&format!("{out}.{what}")));
    let mut ops = vec![
        unary("fill_any_like", yes).attr("value", 1.0f32).attr("dtype", DType::Bool).output("Out", &truths),
        binary("logical_and", &truths, condition).output("Out", &mask),
    ];
    let no = no.map_or_else(
        || {
            let zeros = names.fresh(&format!("{out}.zeros"));
            ops.push(unary("fill_any_like", yes).output("Out", &zeros));
            zeros
        },
        str::to_owned,
    );
    ops.push(binary("where", yes, &no).input("Condition", mask).output("Out", out));
    ops
}

struct Dissolver<'a> {
    editor: Editor<'a>,
    guards: Guards,
    /// The variables that have a value by now.
    written: HashSet<String>,
}

impl Dissolver<'_> {
    fn keep(&mut self, op: Op, guard: Option<&str>) {
        let ops = &mut self.editor.program.main.ops;
        self.written.extend(op.nested().flat_map(|op| op.outputs.names()).map(str::to_owned));
        self.guards.extend(guard.map(|guard| (ops.len(), guard.to_owned())));
        ops.push(op);
    }

    /// Adds an op that does part of the work of `whole`.
    fn derive(&mut self, mut op: Op, whole: &Op, guard: Option<&str>) {
        (op.node, op.node_type) = (whole.node.clone(), whole.node_type.clone());
        op.place.clone_from(&whole.place);
        self.keep(op, guard);
    }

    fn select(
        &mut self,
        condition: &str,
        yes: &str,
        no: Option<&str>,
        out: &str,
        whole: &Op,
        guard: Option<&str>,
    ) {
        for op in select(&mut self.editor.names, condition, yes, no, out) {
            self.derive(op, whole, guard);
        }
    }

    /// One number as a 0-D bool.
    fn truth(&mut self, name: &str) -> String {
        let (name, ty) = (self.editor.converted(name, DType::Bool), TensorType::new(DType::Bool, []));
        match self.editor.ty(&name) == ty {
            true => name,
            false => {
                self.editor.compute("holds", ty, unary("reshape2", &name).attr("shape", Vec::<i32>::new()))
            }
        }
    }

    fn op(&mut self, mut op: Op, guard: Option<&str>) {
        if op.is_branch() {
            return self.branch(op, guard);
        }
        let ends = op.inputs.first("Mask").zip(op.outputs.first("Out")).filter(|_| op.is_selection());
        if let (Some((mask, out)), [no, yes]) = (ends, op.inputs.get("X")) {
            let condition = self.truth(mask);
            // A variable that one branch leaves undefined means something only after the other.
            return match [yes, no].map(|name| self.is_undefined(name)) {
                [false, false] => self.select(&condition, yes, Some(no), out, &op, guard),
                [only_no, _] => self.derive(
                    unary("assign", if only_no { no } else { yes }).output("Out", out),
                    &op,
                    guard,
                ),
            };
        }
        if let Some(taken) = guard {
            for name in self.indices(&op) {
                let safe = self.editor.temp(&format!("{name}.guarded"), self.editor.ty(&name));
                self.select(taken, &name, None, &safe, &op, guard);
                op.inputs.rename(&name, &safe);
            }
        }
        self.keep(op, guard);
    }

    fn is_undefined<'n>(&'n self, mut name: &'n str) -> bool {
        for op in self.editor.program.main.ops.iter().rev() {
            match op.inputs.first("X") {
                _ if op.outputs.first("Out") != Some(name) => {}
                Some(source) if op.kind == "assign" => name = source,
                _ => return op.is_placeholder(),
            }
        }
        false
    }

    /// The inputs that could fail a step by being out of range. Zeros stand in while their branch is not taken.
    fn indices(&self, op: &Op) -> IndexSet<String> {
        let Some(call) = ops::describe(op) else { return IndexSet::new() };
        let is_index = |(slot, name): &(&str, &str)| {
            matches!(self.editor.ty(name).dtype, DType::Int32 | DType::Int64)
                && call.def.input_slot(slot).is_some_and(|slot| slot.sets.is_none())
                && (call.holds(slot) == Holds::Other || call.usage(slot).is_some())
        };
        op.inputs.entries().filter(is_index).map(|(_, name)| name.to_owned()).collect()
    }

    fn branch(&mut self, mut op: Op, outer: Option<&str>) {
        let mut body = op.blocks.remove(0);
        let own = self.truth(op.inputs.first("Cond").unwrap_or_default());
        // The copy lasts even if the condition's variable is written again.
        let both = outer.map_or_else(|| unary("assign", &own), |outer| binary("logical_and", &own, outer));
        let taken = self.editor.apply("taken", both);

        let mut aliases = HashMap::default();
        for var in body.vars() {
            let is_taken = self.editor.program.main.var(&var.name).is_some();
            let name = if is_taken { self.editor.names.fresh(&var.name) } else { var.name.clone() };
            aliases.insert(var.name.clone(), name.clone());
            self.editor.program.main.declare(Var { name, ..var.clone() });
        }
        body.ops.iter_mut().for_each(|op| op.rename_all(&aliases));
        let written = body.nested_ops().flat_map(|op| op.outputs.names());
        let changed: IndexSet<&str> = written.filter(|name| self.written.contains(*name)).collect();
        let saved = |name: &str| {
            (name.to_owned(), self.editor.apply(&format!("{name}.before"), unary("assign", name)))
        };
        let saved: Vec<(String, String)> = changed.into_iter().map(saved).collect();

        body.ops.into_iter().for_each(|op| self.op(op, Some(&taken)));
        for (name, before) in saved {
            self.select(&taken, &name, Some(&before), &name, &op, outer);
        }
    }
}
