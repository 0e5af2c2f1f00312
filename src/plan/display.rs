//! A listing of a plan, for people who tune it.

use std::fmt;

use super::{Plan, Storage};
use crate::kernel::{BufferId, Kernel, Loop};

/// The loops of a group beyond these are only counted.
const MOST_LOOPS: usize = 6;

/// One line for each kernel, and one for each loop in it. `t` is scratch, `s` state and `c` a constant;
/// a star marks a reduced axis.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} kernels, {} bytes of arena", self.work.tasks.len(), self.memory.arena_bytes)?;
        for (index, task) in self.work.tasks.iter().enumerate() {
            let guard = task.guard.map(|guard| format!(" if {}", self.name(guard))).unwrap_or_default();
            writeln!(f, "{index}: {}{guard}", task.label())?;
            if let (inputs, Some(output)) = task.kernel.operands() {
                let inputs = self.names(inputs.iter().map(|view| view.buffer));
                writeln!(
                    f,
                    "    {} {:?} {inputs} => {}",
                    kind(&task.kernel),
                    output.shape,
                    self.name(output.buffer)
                )?;
            }
            if let Kernel::Attention(attention) = &task.kernel {
                let (reads, writes) = (self.names(attention.reads()), self.names(attention.writes()));
                let mask = if attention.mask.is_some() { " with a mask" } else { "" };
                writeln!(f, "    {} {:?}{mask} {reads} => {writes}", kind(&task.kernel), attention.shape())?;
                self.write_loop(f, &attention.body)?;
            }
            let loops = task.kernel.loops();
            loops.iter().take(MOST_LOOPS).try_for_each(|body| self.write_loop(f, body))?;
            if loops.len() > MOST_LOOPS {
                writeln!(f, "    and {} more loops", loops.len() - MOST_LOOPS)?;
            }
        }
        Ok(())
    }
}

impl Plan {
    fn write_loop(&self, f: &mut fmt::Formatter<'_>, body: &Loop) -> fmt::Result {
        let axis = |(size, &reduced)| format!("{size}{}", if reduced { "*" } else { "" });
        let axes: Vec<String> = body.shape.iter().zip(&body.reduced).map(axis).collect();
        let loads = self.names(body.loads().map(|load| load.buffer));
        let stores = self.names(body.stores.iter().map(|store| store.to.buffer));
        writeln!(f, "    loop [{}] of {} nodes {loads} => {stores}", axes.join(", "), body.nodes.len())
    }

    fn names(&self, buffers: impl Iterator<Item = BufferId>) -> String {
        buffers.map(|buffer| self.name(buffer)).collect::<Vec<_>>().join(" ")
    }

    fn name(&self, id: BufferId) -> String {
        let buffer = &self.work.buffers[id.0];
        let name = match self.work.storage[id.0] {
            Storage::Scratch => format!("t{}", id.0),
            Storage::Constant => format!("c{}", id.0),
            Storage::Old(var) | Storage::New(var) => format!("s{var}"),
        };
        if buffer.len == 1 { name } else { format!("{name}:{}[{}]", buffer.dtype, buffer.len) }
    }
}

fn kind(kernel: &Kernel) -> &'static str {
    match kernel {
        Kernel::Loop(_) | Kernel::Group(_) => "loop",
        Kernel::Matmul(_) => "matmul",
        Kernel::Fp8Matmul(_) => "fp8 matmul",
        Kernel::Attention(_) => "attention",
        Kernel::Conv(_) => "conv",
        Kernel::Pool(_) => "pool",
        Kernel::ScatterAdd(_) => "scatter",
        Kernel::Collective(_) => "collective",
    }
}
