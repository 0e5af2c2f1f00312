//! Launches loops, alone or as the members of a group.

use indexmap::IndexSet;

use super::cost::{Cost, bytes_of};
use super::layout::Layout;
use super::{Argument, Entry, Lowering, TABLE, WARP};
use crate::backend::Address;
use crate::error::Result;
use crate::kernel::{BufferId, Emitter, Expr, Loop, Node, Unary, View};

/// A kernel's parameters may take 4 KiB. A loop with more arguments than this reads them from the table.
const MAX_DIRECT_ARGUMENTS: usize = 256;

/// A loop's part in a launch.
struct Member {
    body: usize,
    blocks: usize,
    arguments: Vec<Argument>,
}

impl Lowering {
    /// Runs independent loops side by side: in one launch, unless one of them has several stages.
    pub(super) fn loops(&mut self, loops: &[Loop], guard: Option<BufferId>) -> Result<()> {
        let mut launches: Vec<Vec<(Loop, Layout)>> = Vec::new();
        for body in loops.iter().filter(|body| !body.stores.is_empty()) {
            let stages = self.stages(body);
            launches.resize_with(launches.len().max(stages.len()), Vec::new);
            launches.iter_mut().zip(stages).for_each(|(launch, stage)| launch.extend(stage));
        }
        launches.iter().try_for_each(|loops| self.launch_loops(loops, guard))
    }

    /// Computes every element of `out`.
    pub(super) fn map(&mut self, out: &View, value: impl Into<Expr>) -> Result<()> {
        self.run(&out.shape, &[], out, value.into())
    }

    /// One loop over `shape` whose reductions fold the axes in `reduced`.
    pub(super) fn run(&mut self, shape: &[usize], reduced: &[usize], out: &View, value: Expr) -> Result<()> {
        let mut emitter = Emitter::default();
        emitter.run(shape, reduced, &[(out, value)]);
        emitter.kernels.iter().try_for_each(|kernel| self.loops(kernel.loops(), None))
    }

    fn launch_loops(&mut self, loops: &[(Loop, Layout)], guard: Option<BufferId>) -> Result<()> {
        let threads = loops.iter().map(|(_, layout)| layout.threads).fold(WARP, usize::max);
        let (mut members, mut tickets) = (Vec::new(), 0);
        for (body, layout) in loops {
            let layout = layout.with_threads(threads);
            let (body, arguments) = self.body(body, layout, &mut tickets);
            members.push(Member { body, blocks: layout.blocks(), arguments });
        }
        self.tickets = self.tickets.max(tickets);
        let blocks = members.iter().map(|member| member.blocks).sum();
        let (kind, mut code, mut arguments) = match &members[..] {
            [Member { body, arguments, .. }] if arguments.len() <= MAX_DIRECT_ARGUMENTS => {
                ("loop", format!("    body_{body}(arg, blockIdx.x);\n"), arguments.clone())
            }
            _ => {
                let (code, arguments) = self.dispatch(&members);
                ("group", code, arguments)
            }
        };
        if let Some(guard) = guard {
            code.insert_str(0, &format!("    if (*global<u8>(arg[{}]) == 0) return;\n", arguments.len()));
            arguments.push(Argument::Pointer(self.buffers[guard.0]));
        }
        let bytes = loops.iter().map(|(body, _)| bytes_of(body, |_, _| true)).sum();
        let mut entry = Entry::new(kind, threads, code);
        // Sines keep an array on the stack, which would pass for a spill under any limit.
        let mut nodes = loops.iter().flat_map(|(body, _)| &body.nodes);
        if nodes.any(|node| matches!(node, Node::Unary(Unary::Sin | Unary::Cos, _))) {
            entry.resident = 1;
        }
        self.launch(entry, blocks, arguments, Cost { bytes, flops: 0 })
    }

    /// Adds the members to the table, as `find_member` reads it, and returns the code that sends a block to its own.
    fn dispatch(&mut self, members: &[Member]) -> (String, Vec<Argument>) {
        let table = Address { region: TABLE, offset: self.table.len() * size_of::<u64>() };
        let (mut first_block, mut first_argument) = (0, 2 * members.len());
        for member in members {
            self.table.extend([first_block, member.body << 32 | first_argument].map(Argument::Number));
            first_block += member.blocks;
            first_argument += member.arguments.len();
        }
        self.table.extend(members.iter().flat_map(|member| &member.arguments));

        let mut code = String::from(
            "    const u64* table = global<u64>(arg[0]);\n    \
             const Member member = find_member(table, arg[1]);\n    \
             const u32 block = blockIdx.x - member.first_block;\n    \
             switch (member.body) {\n",
        );
        for body in members.iter().map(|member| member.body).collect::<IndexSet<_>>() {
            code += &format!("        case {body}: return body_{body}(table + member.arguments, block);\n");
        }
        (code + "    }\n", vec![Argument::Pointer(table), Argument::Number(members.len())])
    }
}
