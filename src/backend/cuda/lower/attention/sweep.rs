//! Writes one walk of a block over the side that it does not own, a tile at a time.

use indexmap::IndexSet;

use super::super::stages::needed;
use super::super::syntax;
use super::online::Online;
use super::writer::{Writer, extent, tile_type};
use super::{OWN, Output, Side, tile_bytes, width};
use crate::kernel::{Loop, Node, NodeId, Reduce, View};

pub(super) struct Sweep<'a> {
    pub body: &'a Loop,
    pub reductions: Vec<NodeId>,
    /// Each with its number.
    pub outputs: Vec<(usize, &'a Output)>,
    pub online: Option<&'a Online>,
    /// A rare sweep has no second copy of its code for tiles that no mask touches.
    pub is_rare: bool,
}

impl Writer<'_> {
    pub(super) fn sweep(&mut self, sweep: Sweep) {
        if sweep.reductions.is_empty() && sweep.outputs.is_empty() {
            return;
        }
        let (parts, side, types) = (self.parts, self.side as usize, sweep.body.types());
        let ([kept, walked], step) = (parts.matrices(self.side), parts.step);
        let place =
            |list: &[&View], view: &View| list.iter().position(|&it| it == view).expect("it is listed");
        let used = needed(sweep.body, sweep.roots(), |id| self.known.iter().any(|(known, _)| *known == id));
        let loads =
            sweep.body.nodes.iter().zip(used).filter(|(_, used)| *used).filter_map(|(it, _)| it.source());
        let products = IndexSet::<usize>::from_iter(loads.filter_map(|from| parts.product_of(from)));
        let factors = products.iter().map(|&index| &parts.factors[index][1 - side]);
        let views = Vec::from_iter(factors.chain(sweep.outputs.iter().map(|(_, output)| &output.values)));
        if !sweep.is_rare {
            let ([own, other], batch) = (self.lengths(), parts.attention.shape()[0]);
            let points = batch * own.next_multiple_of(OWN) * other.next_multiple_of(step);
            self.cost.flops += 2 * points * views.iter().map(|view| width(view)).sum::<usize>();
        }

        for &id in &sweep.reductions {
            let identity = syntax::constant(reduction(sweep.body, id).0.identity(types[id]));
            self.code.line(format!("fill(r{id}, {identity});"));
        }
        for (index, output) in &sweep.outputs {
            self.code.line(format!("EACH(n, {}) fill(sum{index}[n], 0.0f);", width(&output.values) / 8));
        }
        let (stage, mut offset, mut tiles, mut fetches) =
            (parts.stage_bytes(self.side), 0, Vec::new(), Vec::new());
        for (index, view) in walked.iter().enumerate() {
            if views.contains(view) {
                let ty = tile_type(view, step);
                tiles.push(format!("const {ty} tile{index}{{tile_address(stage * {stage} + {offset})}};"));
                fetches.push(format!("tile{index}.fetch(matrix{index}, {});", extent(view, "first")));
            }
            offset += tile_bytes(step, view);
        }
        let other = self.lengths()[1];
        let (range, is_plain) = if self.side == Side::Queries {
            (
                "reach.start, reach.end, [](int) { return true; }".to_owned(),
                format!("reach.is_plain(first, {step})"),
            )
        } else {
            let count = parts.values_per_row();
            tiles.push(format!("const RowValues<{count}, {step}> rows{{stage * {stage} + {offset}}};"));
            fetches.push(format!("rows.fetch(row_values, {}, first);", other.next_multiple_of(OWN)));
            let reach = "((const Reach*)reaches)[first / OWN]";
            (
                format!("0, {other}, [&](int first) {{ return {reach}.meets(own, OWN); }}"),
                format!("{reach}.is_plain(own, OWN) && first + {step} <= {other}"),
            )
        };
        self.code.open(format!("sweep<{step}>({range}, [&](int first, int stage)"));
        tiles.iter().chain(&fetches).for_each(|line| self.code.line(line));
        self.code.close();
        self.code.open(", [&](int first, int stage)");
        tiles.iter().for_each(|line| self.code.line(line));
        for &index in &products {
            let pair = &parts.factors[index];
            let (left, right) = (place(&kept, &pair[side]), place(&walked, &pair[1 - side]));
            self.code.line(format!("Fragment<{step}> product{index};"));
            self.code.line(format!("multiply_rows(product{index}, kept{left}, tile{right});"));
        }
        sweep
            .outputs
            .iter()
            .for_each(|(index, _)| self.code.line(format!("Fragment<{step}> weights{index};")));
        if !sweep.is_rare {
            let mut plain = sweep.body.clone();
            for &(id, value) in parts.attention.mask.iter().flat_map(|mask| &mask.neutral) {
                plain.nodes[id] = Node::Const(value);
            }
            self.code.open(format!("if ({is_plain})"));
            self.tile(&sweep, &plain, true);
            self.code.close();
        }
        self.code.open(if sweep.is_rare { "" } else { "else" });
        self.tile(&sweep, sweep.body, false);
        self.code.close();
        for (index, output) in &sweep.outputs {
            let values = place(&walked, &output.values);
            self.code.line(format!("add_product(sum{index}, weights{index}, tile{values});"));
        }
        self.code.close();
        self.code.line(");");
        for &id in &sweep.reductions {
            self.code.line(format!("join_lanes<{:?}, 4, 1>(r{id});", reduction(sweep.body, id).0));
        }
    }

    /// Opens a loop over a thread's elements of a tile. `is_seen` is false past either end, and outside a row's keys.
    fn open_elements(&mut self, is_plain: bool) {
        let ([own, other], count) = (self.lengths(), self.parts.row_values.len());
        self.code.open(format!("EACH(n, {}) EACH(i, 4)", self.parts.step / 8));
        self.code.line("const int h = i / 2, across = first + column(n, i), down = own + own_row(h);");
        let across = if is_plain { "across".to_owned() } else { format!("min(across, {})", other - 1) };
        let down = format!("min(down, {})", own - 1);
        let bound = |index: usize| format!("__float_as_int(rows.get({index}, column(n, i)))");
        let (query, key, is_seen) = match self.side {
            Side::Queries => (down, across, "seen_start[h] <= across && across < seen_end[h]".to_owned()),
            Side::Keys => (across, down, format!("{} <= down && down < {}", bound(count), bound(count + 1))),
        };
        self.code.line(format!("const int query = {query}, key = {key};"));
        self.code.line(format!("const bool is_seen = {};", if is_plain { "true" } else { &is_seen }));
    }

    /// Runs the loop's nodes on the products of one tile.
    fn tile(&mut self, sweep: &Sweep, body: &Loop, is_plain: bool) {
        let mut known = self.known.clone();
        if let Some(&Online { score, peak, total, .. }) = sweep.online {
            self.code.line(format!("Fragment<{}> scores;", self.parts.step));
            self.code.line(format!("float peaks[] = {{r{peak}[0], r{peak}[1]}}, shifts[2], decays[2];"));
            self.open_elements(is_plain);
            self.evaluate(body, &[score], &known);
            self.code.line(format!("scores[n][i] = v{score};"));
            self.code.line(format!("if (is_seen) peaks[h] = Peak::join(peaks[h], v{score});"));
            self.code.close();
            self.code.line("join_lanes<Peak, 4, 1>(peaks);");
            self.code.line(format!("raise_peaks(r{peak}, peaks, shifts, decays);"));
            self.scale(&sweep.reductions, &sweep.outputs, "decays");
            known.extend(
                [(score, "scores[n][i]"), (peak, "shifts[h]"), (total, "1.0f")]
                    .map(|(id, it)| (id, it.into())),
            );
        }
        self.open_elements(is_plain);
        self.evaluate(body, &Vec::from_iter(sweep.roots()), &known);
        for &id in &sweep.reductions {
            let (op, term) = reduction(body, id);
            self.code.line(format!("if (is_seen) r{id}[h] = {op:?}::join(r{id}[h], v{term});"));
        }
        for (index, output) in &sweep.outputs {
            self.code.line(format!("weights{index}[n][i] = is_seen ? v{} : 0.0f;", output.weight));
        }
        self.code.close();
    }
}

impl Sweep<'_> {
    /// The nodes that it needs at each point.
    fn roots(&self) -> impl Iterator<Item = NodeId> {
        let terms = self.reductions.iter().map(|&id| reduction(self.body, id).1);
        terms.chain(self.outputs.iter().map(|(_, output)| output.weight))
    }
}

fn reduction(body: &Loop, id: NodeId) -> (Reduce, NodeId) {
    let Node::Reduce(op, term) = body.nodes[id] else { unreachable!("node {id} is not a reduction") };
    (op, term)
}
