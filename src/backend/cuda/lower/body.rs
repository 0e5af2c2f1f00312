//! Writes the device function that runs one loop.
//!
//! Node `n` is the array `vn`, with an element for each of a thread's neighbours if it varies among them.
//! Pointers and outermost sizes are arguments, so loops that differ in nothing else get the same text.

use super::code::Code;
use super::layout::Layout;
use super::stages::{Passes, exact_dtype, needed, reach};
use super::{Argument, Lowering, TICKETS, syntax};
use crate::backend::Address;
use crate::kernel::{Access, Affine, Loop, Node, NodeId, Reduce, Store, Ty};

/// Only a pass with at most this many nodes, all neighbours counted, is unrolled.
const MAX_UNROLLED_NODES: usize = 96;

impl Lowering {
    /// Returns the function's number and its arguments. `tickets` counts those that the launch has handed out.
    pub(super) fn body(
        &mut self,
        body: &Loop,
        layout: Layout,
        tickets: &mut usize,
    ) -> (usize, Vec<Argument>) {
        let wide = match layout.width {
            1 => vec![false; body.nodes.len()],
            _ => body.varying(body.shape.len() - 1),
        };
        let mut writer = Writer {
            passes: &self.passes(body),
            lowering: self,
            body,
            layout,
            types: body.types(),
            wide,
            known: vec![false; body.nodes.len()],
            code: Code::default(),
        };
        writer.function(tickets);
        let (code, arguments) = writer.code.finish();
        (self.bodies.insert_full(code).0, arguments)
    }
}

struct Writer<'a> {
    lowering: &'a mut Lowering,
    body: &'a Loop,
    layout: Layout,
    passes: &'a Passes,
    types: Vec<Ty>,
    /// For each node, whether it varies among a thread's neighbours.
    wide: Vec<bool>,
    /// For each node, whether its variable holds it at this point of the code.
    known: Vec<bool>,
    code: Code,
}

impl Writer<'_> {
    fn function(&mut self, tickets: &mut usize) {
        self.place_thread();
        for id in 0..self.body.nodes.len() {
            self.code.line(format!("{} v{id}[{}];", syntax::value_type(self.types[id]), self.len(id)));
        }
        for pass in 0..self.passes.count {
            self.pass(pass);
        }
        if self.layout.splits > 1 {
            self.join_blocks(tickets);
        }
        let stores = self.passes.stores(self.body, None);
        if !stores.is_empty() {
            self.code.open("if (live && lane == 0)");
            self.compute(&self.missing(stores.iter().map(|store| store.value)));
            stores.iter().for_each(|store| self.store(store, true));
            self.code.close();
        }
    }

    /// Declares which row the thread works on, and its place among those that share the row.
    fn place_thread(&mut self) {
        let Layout { lanes, splits, along_rows, .. } = self.layout;
        let rows_per_block = self.layout.rows_per_block();
        self.code.line(format!("typedef {} Index;", syntax::index_type(self.largest_index())));
        self.declare("Index rows", self.layout.rows);
        if self.passes.count > 0 {
            self.declare("Index chunks", self.layout.chunks);
        }
        if self.layout.ragged {
            self.declare("Index row_end", self.body.shape[self.body.shape.len() - 1]);
        }
        if splits > 1 {
            self.declare("u32 splits", splits);
            self.declare("Index share", self.layout.chunks.div_ceil(splits).next_multiple_of(lanes));
            self.code.line("const u32 tile = block / splits, split = block % splits;");
        } else {
            self.code.line("const u32 tile = block;");
        }
        self.code.line(match (lanes, along_rows) {
            (1, _) => "const u32 lane = 0, slot = threadIdx.x;".to_owned(),
            (_, true) => format!("const u32 lane = threadIdx.x % {lanes}, slot = threadIdx.x / {lanes};"),
            _ => format!(
                "const u32 lane = threadIdx.x / {rows_per_block}, slot = threadIdx.x % {rows_per_block};"
            ),
        });
        self.code.line(format!("const Index row = (Index)tile * {rows_per_block} + slot;"));
        self.code.line("const bool live = row < rows;");
        self.coordinates("row", false);
    }

    fn largest_index(&self) -> usize {
        self.body.affines().map(|at| reach(self.body, at)).fold(self.body.len(), usize::max)
    }

    /// Splits a flat index into a coordinate `cn` for each reduced axis `n`, or each kept one.
    fn coordinates(&mut self, index: &str, reduced: bool) {
        let body = self.body;
        let axes: Vec<usize> = (0..body.shape.len()).filter(|&axis| body.reduced[axis] == reduced).collect();
        let mut divisor = 1;
        for &axis in axes.iter().rev() {
            let step = if axis + 1 == body.shape.len() { self.layout.width } else { 1 };
            let size = body.shape[axis].div_ceil(step);
            let wrap = if axis == axes[0] { String::new() } else { format!(" % {size}u") };
            self.code.line(format!("const Index c{axis} = {index} / {divisor}u{wrap} * {step};"));
            divisor *= size;
            if self.layout.ragged && step > 1 {
                self.code.line(format!("const int valid = min(row_end - c{axis}, (Index){step});"));
            }
        }
    }

    /// Walks the thread's share of its row, then joins the reductions with the row's other threads.
    fn pass(&mut self, pass: usize) {
        let reductions = self.passes.reductions(self.body, pass);
        let stores = self.passes.stores(self.body, Some(pass));
        let roots =
            reductions.iter().map(|&(_, operand)| operand).chain(stores.iter().map(|store| store.value));
        let (per_point, per_row): (Vec<_>, Vec<_>) =
            self.missing(roots).into_iter().partition(|&id| self.passes.pointwise[id]);

        reductions.iter().for_each(|&(id, _)| self.reset(id));
        self.code.open("if (live)");
        self.compute(&per_row);
        // Loads cannot move across stores, so unrolling pays only without them.
        self.open_walk(stores.is_empty() && per_point.len() * self.layout.width <= MAX_UNROLLED_NODES);
        self.coordinates("chunk", true);
        self.compute(&per_point);
        for &(id, operand) in &reductions {
            let terms = if self.layout.along_rows { self.layout.width } else { self.len(id) };
            let (op, total, term) = (self.reduction(id), self.name(id), self.name(operand));
            let test = if self.layout.ragged && self.layout.along_rows { "if (j < valid) " } else { "" };
            self.code.line(format!("EACH(j, {terms}) {test}{total} = {op:?}::join({total}, {term});"));
        }
        stores.iter().for_each(|store| self.store(store, false));
        self.code.close();
        self.code.close();

        if !self.layout.single_trip() {
            per_point.iter().for_each(|&id| self.known[id] = false);
        }
        reductions.iter().for_each(|&(id, _)| self.join_lanes(id));
    }

    fn open_walk(&mut self, unroll: bool) {
        if self.layout.single_trip() {
            return self.code.open("if (const Index chunk = lane; chunk < chunks)");
        }
        let lanes = self.layout.lanes;
        let (start, end) = match self.layout.splits {
            1 => ("lane", "chunks"),
            _ => ("split * share + lane", "min(chunks, (split + 1) * share)"),
        };
        // With the trips counted first, an unrolled loop has no exits that would keep its loads apart.
        self.code.line(format!("const Index start = {start}, trips = count_trips<{lanes}>(start, {end});"));
        self.code.line(format!("#pragma unroll {}", if unroll { 4 } else { 1 }));
        self.code.open("for (Index trip = 0; trip < trips; trip++)");
        self.code.line(format!("const Index chunk = start + trip * {lanes};"));
    }

    fn reduction(&self, id: NodeId) -> Reduce {
        let Node::Reduce(op, _) = self.body.nodes[id] else { unreachable!("node {id} is not a reduction") };
        op
    }

    fn reset(&mut self, id: NodeId) {
        self.code
            .line(format!("fill(v{id}, {});", syntax::constant(self.reduction(id).identity(self.types[id]))));
    }

    fn join_lanes(&mut self, id: NodeId) {
        let Layout { lanes, along_rows, .. } = self.layout;
        if lanes > 1 {
            let step = if along_rows { 1 } else { self.layout.rows_per_block() };
            self.code.line(format!("join_lanes<{:?}, {lanes}, {step}>(v{id});", self.reduction(id)));
        }
        self.known[id] = true;
    }

    /// The second stage of split rows, which have only one pass. All blocks but the last to arrive end here.
    fn join_blocks(&mut self, tickets: &mut usize) {
        let Layout { rows, lanes, splits, .. } = self.layout;
        let reductions = self.passes.reductions(self.body, 0);
        let mut parts = Vec::new();
        for &(id, _) in &reductions {
            let view = self.lowering.scratch(exact_dtype(self.types[id]), &[splits, rows, self.len(id)]);
            let pointer = self.code.pointer(syntax::element(view.dtype), self.lowering.start(&view));
            self.code.line(format!("if (live && lane == 0) publish({pointer}, split * rows + row, v{id});"));
            parts.push((id, pointer));
        }
        let counters =
            self.code.pointer("u32", Address { region: TICKETS, offset: *tickets * size_of::<u32>() });
        *tickets += self.layout.tiles();
        self.code.line(format!("if (!arrives_last({counters} + tile, splits)) return;"));
        reductions.iter().for_each(|&(id, _)| self.reset(id));
        self.code.line("#pragma unroll 2");
        self.code.open(format!("for (u32 part = lane; live && part < splits; part += {lanes})"));
        for (id, pointer) in parts {
            self.code
                .line(format!("collect<{:?}>(v{id}, {pointer}, part * rows + row);", self.reduction(id)));
        }
        self.code.close();
        reductions.iter().for_each(|&(id, _)| self.join_lanes(id));
    }

    fn missing(&self, roots: impl IntoIterator<Item = NodeId>) -> Vec<NodeId> {
        let needed = needed(self.body, roots, |id| self.known[id]);
        (0..needed.len()).filter(|&id| needed[id]).collect()
    }

    /// What the neighbours share comes first, then wide loads, then the rest for one neighbour after another.
    fn compute(&mut self, nodes: &[NodeId]) {
        let (wide, shared): (Vec<NodeId>, Vec<NodeId>) = nodes.iter().partition(|&&id| self.wide[id]);
        shared.iter().for_each(|&id| self.assign(id));
        let rest: Vec<NodeId> = wide.into_iter().filter(|&id| !self.load_together(id)).collect();
        if !rest.is_empty() {
            self.code.open(format!("EACH(j, {})", self.layout.width));
            rest.iter().for_each(|&id| self.assign(id));
            self.code.close();
        }
        nodes.iter().for_each(|&id| self.known[id] = true);
    }

    /// Loads a node for all neighbours at once, if it is such a node.
    fn load_together(&mut self, id: NodeId) -> bool {
        let (from, jump) = match self.body.nodes[id] {
            Node::Load(ref from) => (from, 0),
            Node::Lookup { ref from, index, stride, .. } if !self.wide[index] => (from, stride),
            _ => return false,
        };
        let (packed, source) = (self.lowering.packing(from, self.layout.width, jump), self.source(id, from));
        let steps = self.steps(last_stride(&from.at));
        self.code.line(format!("load<{packed}>(v{id}, {source}, {steps});"));
        true
    }

    fn assign(&mut self, id: NodeId) {
        let value = match self.body.nodes[id] {
            Node::Load(ref from) | Node::Lookup { ref from, .. } => {
                format!("widen(*({}{}))", self.source(id, from), self.neighbour(&from.at))
            }
            Node::Position(ref at) => self.position(at),
            Node::Random { key, stream, ref position } => {
                let stream = self.code.argument(Argument::Number(stream as usize));
                format!("uniform({}, {stream}, {})", self.name(key), self.position(position))
            }
            ref node => syntax::operation(node, |operand| self.name(operand)),
        };
        self.code.line(format!("{} = {value};", self.name(id)));
    }

    /// Where several points name one element, the first of them stores it.
    fn store(&mut self, Store { to, value }: &Store, once_a_row: bool) {
        let axes = (0..self.body.shape.len()).filter(|&axis| !(once_a_row && self.body.reduced[axis]));
        let repeated = axes.filter(|&axis| to.at.strides[axis] == 0);
        let tests: String = repeated.map(|axis| format!("if (c{axis} == 0) ")).collect();
        let stride = last_stride(&to.at);
        let count = if stride == 0 { 1 } else { self.layout.width };
        let (packed, place) = (self.lowering.packing(to, self.layout.width, 0), self.element(to));
        self.code
            .line(format!("{tests}store<{count}, {packed}>({place}, v{value}, {});", self.steps(stride)));
    }

    /// The last arguments of `load` and `store`.
    fn steps(&self, stride: usize) -> String {
        if self.layout.ragged && stride != 0 { format!("{stride}, valid") } else { stride.to_string() }
    }

    /// The address that a load or lookup reads for the first neighbour.
    fn source(&mut self, id: NodeId, from: &Access) -> String {
        let element = self.element(from);
        let Node::Lookup { index, stride, count, .. } = self.body.nodes[id] else { return element };
        format!("{element} + clamp_index({}, {count}) * {stride}", self.name(index))
    }

    fn element(&mut self, access: &Access) -> String {
        let start = self.lowering.address(access.buffer, access.dtype, access.at.offset);
        format!("{} + {}", self.code.pointer(syntax::element(access.dtype), start), distance(&access.at))
    }

    fn position(&self, at: &Affine) -> String {
        format!("{}ll + ({}{})", at.offset, distance(at), self.neighbour(at))
    }

    /// What to add to the first neighbour's place to get that of neighbour `j`.
    fn neighbour(&self, at: &Affine) -> String {
        match (self.layout.width, last_stride(at)) {
            (1, _) | (_, 0) => String::new(),
            (_, stride) if self.layout.ragged => format!(" + (Index)min(j, valid - 1) * {stride}u"),
            (_, stride) => format!(" + (Index)j * {stride}u"),
        }
    }

    fn len(&self, id: NodeId) -> usize {
        if self.wide[id] { self.layout.width } else { 1 }
    }

    fn name(&self, id: NodeId) -> String {
        format!("v{id}[{}]", if self.wide[id] { "j" } else { "0" })
    }

    fn declare(&mut self, variable: &str, value: usize) {
        let argument = self.code.argument(Argument::Number(value));
        self.code.line(format!("const {variable} = {argument};"));
    }
}

/// How far the thread's point lies from the loop's first.
fn distance(at: &Affine) -> String {
    let moving = at.strides.iter().enumerate().filter(|(_, stride)| **stride != 0);
    let terms: Vec<String> = moving.map(|(axis, stride)| format!("c{axis} * {stride}u")).collect();
    if terms.is_empty() { "0".to_owned() } else { format!("({})", terms.join(" + ")) }
}

fn last_stride(at: &Affine) -> usize {
    at.strides.last().copied().unwrap_or(0)
}
