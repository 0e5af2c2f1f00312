//! Writes the kernel of one side of an attention.
//!
//! Reduction `n` of a thread's two rows is the array `rn`, and the sums of output `k` are the fragment `sumk`.

use super::super::code::Code;
use super::super::cost::{Cost, bytes_of};
use super::super::stages::reach;
use super::super::{Argument, Entry, Lowering, syntax};
use super::element::Known;
use super::online::Online;
use super::sweep::Sweep;
use super::{OWN, Output, Parts, Side, THREADS, tile_bytes, width};
use crate::error::Result;
use crate::kernel::{Affine, Node, NodeId, Reduce, Store, Ty, View};

pub(super) struct Writer<'a> {
    pub lowering: &'a mut Lowering,
    pub parts: &'a Parts<'a>,
    pub code: Code,
    pub side: Side,
    /// The reductions that are finished at this point of the code, or the row values on the keys' side.
    pub known: Known,
    pub cost: Cost,
}

impl<'a> Writer<'a> {
    pub fn new(lowering: &'a mut Lowering, parts: &'a Parts<'a>, side: Side) -> Self {
        Self { lowering, parts, code: Code::default(), side, known: Vec::new(), cost: Cost::default() }
    }

    /// `handover` takes the row values and each block's `Reach`.
    pub fn queries(mut self, handover: Option<&[View; 2]>) -> Result<()> {
        let (parts, outputs) = (self.parts, self.start());
        let (body, types) = (&parts.attention.body, parts.attention.body.types());
        self.survey();
        let reductions =
            Vec::from_iter((0..types.len()).filter(|&id| matches!(body.nodes[id], Node::Reduce(..))));
        reductions
            .iter()
            .for_each(|&id| self.code.line(format!("{} r{id}[2];", syntax::value_type(types[id]))));
        let mut left = outputs.clone();
        if let Some(online) = &Online::of(body) {
            let at_once =
                if outputs.iter().all(|(_, it)| online.can_sum(it.weight)) { &outputs[..] } else { &[] };
            left.drain(..at_once.len());
            self.one_pass(online, at_once);
            if online.is_guarded {
                let (peak, total) = (online.peak, online.total);
                self.code.line("bool is_odd = false;");
                self.code.line(format!("EACH(h, 2) is_odd |= !isfinite(r{peak}[h] + r{total}[h]);"));
                self.code.open("if (__syncthreads_or(is_odd))");
                self.pass_by_pass(&reductions, at_once, true);
                self.code.close();
            }
        } else {
            self.pass_by_pass(&reductions, &[], false);
        }
        self.known = reductions.iter().map(|&id| (id, format!("r{id}[h]"))).collect();
        self.sweep(Sweep { body, reductions: Vec::new(), outputs: left, online: None, is_rare: false });
        self.store_row_results(handover);
        self.finish(&outputs)
    }

    pub fn keys(mut self, [values, reaches]: &[View; 2]) -> Result<()> {
        let (parts, outputs) = (self.parts, self.start());
        for (name, view) in [("row_values", values), ("reaches", reaches)] {
            let start = self.matrix(view);
            self.code.line(format!("const auto* {name} = {start};"));
        }
        let value = |(index, &id): (usize, &NodeId)| (id, format!("rows.get({index}, column(n, i))"));
        self.known = parts.row_values.iter().enumerate().map(value).collect();
        let body = &parts.attention.body;
        self.sweep(Sweep {
            body,
            reductions: Vec::new(),
            outputs: outputs.clone(),
            online: None,
            is_rare: false,
        });
        self.finish(&outputs)
    }

    /// The positions on the block's side, and on the other.
    pub fn lengths(&self) -> [usize; 2] {
        let [_, queries, keys] = self.parts.attention.shape();
        if self.side == Side::Queries { [queries, keys] } else { [keys, queries] }
    }

    /// The start of the block's own matrix of a batch, which counts as read or written once.
    fn matrix(&mut self, view: &View) -> String {
        self.cost.bytes += view.distinct_len() * view.dtype.size();
        let start = self.code.pointer(syntax::element(view.dtype), self.lowering.start(view));
        format!("{start} + (u64)batch * {}u", view.strides[0])
    }

    /// Finds the block's place, and starts to fetch its own rows.
    fn start(&mut self) -> Vec<(usize, &'a Output)> {
        let (parts, [own, _]) = (self.parts, self.lengths());
        let (body, blocks) = (&parts.attention.body, own.div_ceil(OWN));
        let loops = parts.outputs.iter().map(|output| &output.epilogue).chain([body]);
        let largest = loops.flat_map(|it| it.affines().map(|at| reach(it, at))).fold(body.len(), usize::max);
        self.code.line(format!("typedef {} Index;", syntax::index_type(largest)));
        self.code.line(format!("const u32 batch = blockIdx.x / {blocks}u;"));
        // Under a causal mask the last queries and the first keys have the most to do, so they go first.
        let backwards = if self.side == Side::Queries { format!("{} - ", blocks - 1) } else { String::new() };
        self.code.line(format!("const int own = ({backwards}blockIdx.x % {blocks}u) * OWN;"));
        let ([kept, walked], mut offset) = (parts.matrices(self.side), 2 * parts.stage_bytes(self.side));
        for (index, view) in kept.into_iter().enumerate() {
            self.code.line(format!("const {} kept{index}{{tile_address({offset})}};", tile_type(view, OWN)));
            let start = self.matrix(view);
            self.code.line(format!("kept{index}.fetch({start}, {});", extent(view, "own")));
            offset += tile_bytes(OWN, view);
        }
        for (index, view) in walked.into_iter().enumerate() {
            let start = self.matrix(view);
            self.code.line(format!("const auto* matrix{index} = {start};"));
        }
        let outputs = Vec::from_iter(parts.outputs_on(self.side).enumerate());
        for (index, output) in &outputs {
            self.code.line(format!("Fragment<{}> sum{index};", width(&output.values)));
        }
        outputs
    }

    /// Opens a loop over a thread's two rows. Those past the end repeat the last.
    fn open_rows(&mut self) {
        self.code.open("EACH(h, 2)");
        self.code
            .line(format!("const int query = min(own + own_row(h), {}), key = 0;", self.lengths()[0] - 1));
    }

    /// Finds the keys that the thread's rows see, and the block's.
    fn survey(&mut self) {
        let keys = self.lengths()[1];
        let Some(mask) = &self.parts.attention.mask else {
            self.code.line(format!("const int seen_start[2] = {{}}, seen_end[] = {{{keys}, {keys}}};"));
            return self.code.line(format!("const Reach reach = {{0, {keys}, 0, {keys}}};"));
        };
        self.code.line("int seen_start[2], seen_end[2];");
        self.code.line("bool is_plain[2];");
        self.open_rows();
        let start = self.code.pointer("int", self.lowering.start(&mask.keys));
        let distance = self
            .distance(&self.parts.attention.body, &Affine { offset: 0, strides: mask.keys.strides.clone() });
        self.code.line(format!("const int* seen = {start} + {distance};"));
        self.code.line("seen_start[h] = seen[0], seen_end[h] = seen[1], is_plain[h] = seen[2];");
        self.code.close();
        self.code.line("const Reach reach = Reach::of(seen_start, seen_end, is_plain);");
    }

    /// Takes all reductions, and these outputs, in one sweep.
    fn one_pass(&mut self, online: &Online, outputs: &[(usize, &Output)]) {
        let Online { body, peak, total, sums, guards, .. } = online;
        guards.iter().for_each(|id| self.code.line(format!("r{id}[0] = r{id}[1] = 0;")));
        self.code.line(format!("fill(r{peak}, {});", syntax::constant(Reduce::Max.identity(Ty::F32))));
        let reductions = Vec::from_iter([*total].into_iter().chain(sums.iter().copied()));
        self.sweep(Sweep {
            body,
            reductions,
            outputs: outputs.to_vec(),
            online: Some(online),
            is_rare: false,
        });
        // The difference is NaN for a row that sees nothing, as its results are without fusion.
        self.code.line(format!("EACH(h, 2) r{total}[h] += r{peak}[h] - r{peak}[h];"));
        self.code.line(format!("const float shares[] = {{1 / r{total}[0], 1 / r{total}[1]}};"));
        self.scale(sums, outputs, "shares");
    }

    pub fn scale(&mut self, reductions: &[NodeId], outputs: &[(usize, &Output)], factors: &str) {
        reductions.iter().for_each(|id| self.code.line(format!("EACH(h, 2) r{id}[h] *= {factors}[h];")));
        outputs.iter().for_each(|(index, _)| self.code.line(format!("scale_rows(sum{index}, {factors});")));
    }

    /// Takes the reductions as the loop declares them, each after those that it needs, and then these outputs.
    fn pass_by_pass(&mut self, reductions: &[NodeId], outputs: &[(usize, &Output)], is_rare: bool) {
        let body = &self.parts.attention.body;
        let phases = body.phases();
        for phase in 1..=phases.iter().copied().max().unwrap_or(0) {
            let now = Vec::from_iter(reductions.iter().copied().filter(|&id| phases[id] == phase));
            self.sweep(Sweep { body, reductions: now.clone(), outputs: Vec::new(), online: None, is_rare });
            self.known.extend(now.into_iter().map(|id| (id, format!("r{id}[h]"))));
        }
        self.sweep(Sweep { body, reductions: Vec::new(), outputs: outputs.to_vec(), online: None, is_rare });
    }

    fn store_row_results(&mut self, handover: Option<&[View; 2]>) {
        let (parts, queries) = (self.parts, self.lengths()[0]);
        let body = &parts.attention.body;
        let stores = Vec::from_iter(body.stores.iter().filter(|it| !parts.attention.is_inner(it.to.buffer)));
        let roots = Vec::from_iter(stores.iter().map(|it| it.value).chain(parts.row_values.iter().copied()));
        self.open_rows();
        self.code.line("if (threadIdx.x % 4 != 0) continue;");
        self.code.line(format!("const bool is_live = own + own_row(h) < {queries};"));
        self.evaluate(body, &roots, &self.known.clone());
        for store in stores {
            let (place, ty) = (self.element(body, &store.to), syntax::element(store.to.dtype));
            self.code.line(format!("if (is_live) *({place}) = narrow<{ty}>(v{});", store.value));
        }
        if let Some([values, reaches]) = handover {
            let start = self.matrix(values);
            self.code.line(format!("float* values = {start} + own + own_row(h);"));
            let bounds =
                ["seen_start[h]", "is_live ? seen_end[h] : 0"].map(|it| format!("__int_as_float({it})"));
            for (index, value) in parts.row_values.iter().map(|id| format!("v{id}")).chain(bounds).enumerate()
            {
                self.code.line(format!("values[{}] = {value};", index * values.strides[1]));
            }
            let start = self.matrix(reaches);
            self.code.line(format!("if (threadIdx.x + h == 0) ((Reach*)({start}))[own / OWN] = reach;"));
        }
        self.code.close();
    }

    fn store_output(&mut self, index: usize, Output { epilogue, result, values, .. }: &Output) {
        let (rows, features, types) =
            (self.lengths()[0], epilogue.shape[epilogue.shape.len() - 1], epilogue.types());
        // A thread's two neighbours go together, unless the last has none.
        let count = if features % 2 == 0 { 2 } else { 1 };
        self.code.open(format!("EACH(n, {}) EACH(part, {})", width(values) / 8, 4 / count));
        self.code.line(format!(
            "const int query = own + own_row(part * {count} / 2), key = column(n, part * {count});"
        ));
        self.code.line(format!("if (query >= {rows} || key >= {features}) continue;"));
        for (number, store) in epilogue.stores.iter().enumerate() {
            self.code.line(format!("{} out{number}[{count}];", syntax::value_type(types[store.value])));
        }
        self.code.open(format!("EACH(j, {count})"));
        self.code.line(format!("const int i = part * {count} + j, key = column(n, i);"));
        let sums = epilogue.nodes.iter().enumerate().filter_map(|(id, node)| {
            let from = node.source().filter(|from| from.buffer == *result)?;
            Some((id, syntax::round(from.dtype, &format!("sum{index}[n][i]"))))
        });
        self.evaluate(epilogue, &Vec::from_iter(epilogue.stores.iter().map(|it| it.value)), &sums.collect());
        for (number, store) in epilogue.stores.iter().enumerate() {
            self.code.line(format!("out{number}[j] = v{};", store.value));
        }
        self.code.close();
        for (number, Store { to, .. }) in epilogue.stores.iter().enumerate() {
            let (packed, place) = (self.lowering.packing(to, count, 0), self.element(epilogue, to));
            let stride = to.at.strides[to.at.strides.len() - 1];
            self.code.line(format!("store<{count}, {packed}>({place}, out{number}, {stride});"));
        }
        self.code.close();
        self.cost.bytes += bytes_of(epilogue, |buffer, is_store| is_store || buffer != *result);
    }

    /// Stores the outputs, and launches the kernel.
    fn finish(mut self, outputs: &[(usize, &Output)]) -> Result<()> {
        let (parts, own) = (self.parts, self.lengths()[0]);
        outputs.iter().for_each(|&(index, output)| self.store_output(index, output));
        self.cost.bytes += bytes_of(&parts.attention.body, |buffer, _| !parts.attention.is_inner(buffer));
        let (code, arguments): (String, Vec<Argument>) = self.code.finish();
        // Three blocks leave a thread 168 registers, which is enough if fragments take at most half of them.
        let sums: usize = outputs.iter().map(|(_, output)| width(&output.values)).sum();
        let resident = if sums + parts.factors.len() * parts.step <= 2 * OWN { 3 } else { 2 };
        let kind = if self.side == Side::Queries { "attention" } else { "attention_keys" };
        let entry =
            Entry { kind, threads: THREADS, resident, shared_bytes: parts.shared_bytes(self.side), code };
        self.lowering.launch(entry, parts.attention.shape()[0] * own.div_ceil(OWN), arguments, self.cost)
    }
}

pub(super) fn tile_type(view: &View, rows: usize) -> String {
    format!("Tile<{}, {rows}, {}>", syntax::element(view.dtype), width(view))
}

/// The arguments of `Tile::fetch` after the matrix.
pub(super) fn extent(view: &View, first: &str) -> String {
    format!("{}, {first}, {}, {}", view.strides[1], view.shape[1], view.shape[2])
}
