//! Splits ops between half precision and fp32 at the least cost, as a minimum cut.

use std::collections::VecDeque;

use petgraph::graph::{DiGraph, EdgeIndex, NodeIndex};

/// Something with a precision: fixed, or the free choice with this number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    Half,
    Fp32,
    Free(usize),
}

/// `cost` is paid once unless all `members` get the same precision.
#[derive(Debug, Clone)]
pub(super) struct Tie {
    pub members: Vec<Side>,
    pub cost: u64,
}

/// For each free choice, whether it is half. Of equally cheap answers this has the fewest halves.
pub(super) fn solve(choices: usize, ties: &[Tie]) -> Vec<bool> {
    let mut network = Network { graph: DiGraph::default() };
    for _ in 0..choices + 2 {
        network.graph.add_node(());
    }
    let node = |side: &Side| match side {
        Side::Half => SOURCE,
        Side::Fp32 => SINK,
        Side::Free(choice) => choice + 2,
    };
    for Tie { members, cost } in ties {
        let mut nodes: Vec<usize> = members.iter().map(node).collect();
        nodes.sort_unstable();
        nodes.dedup();
        match nodes[..] {
            [] | [_] | [SOURCE, SINK, ..] => {}
            [a, b] => network.connect(a, b, (*cost).into(), (*cost).into()),
            _ => {
                // Every path between two members crosses one inner edge, so any split pays for it once.
                let (entry, exit) = (network.graph.add_node(()).index(), network.graph.add_node(()).index());
                network.connect(entry, exit, (*cost).into(), 0);
                for member in nodes {
                    network.connect(member, entry, UNCUTTABLE, 0);
                    network.connect(exit, member, UNCUTTABLE, 0);
                }
            }
        }
    }
    loop {
        let levels = network.levels();
        if levels[SINK].is_none() {
            return levels[2..choices + 2].iter().map(Option::is_some).collect();
        }
        network.saturate(&levels);
    }
}

const SOURCE: usize = 0;
const SINK: usize = 1;
const UNCUTTABLE: u128 = u128::MAX / 4;

/// A residual network for Dinic's algorithm. Edges come in pairs, so that `edge ^ 1` runs the other way.
///
/// petgraph's own maximum flow starts afresh for every path, which is quadratic on long programs.
struct Network {
    graph: DiGraph<(), u128, usize>,
}

impl Network {
    fn connect(&mut self, from: usize, to: usize, there: u128, back: u128) {
        self.graph.add_edge(NodeIndex::new(from), NodeIndex::new(to), there);
        self.graph.add_edge(NodeIndex::new(to), NodeIndex::new(from), back);
    }

    fn first_edge(&self, node: usize) -> Option<EdgeIndex<usize>> {
        self.graph.first_edge(NodeIndex::new(node), petgraph::Outgoing)
    }

    fn next_edge(&self, edge: EdgeIndex<usize>) -> Option<EdgeIndex<usize>> {
        self.graph.next_edge(edge, petgraph::Outgoing)
    }

    fn ends(&self, edge: EdgeIndex<usize>) -> (usize, usize) {
        let edge = &self.graph.raw_edges()[edge.index()];
        (edge.source().index(), edge.target().index())
    }

    /// Each node's distance from the source over edges with capacity left.
    fn levels(&self) -> Vec<Option<usize>> {
        let mut levels = vec![None; self.graph.node_count()];
        levels[SOURCE] = Some(0);
        let mut queue = VecDeque::from([SOURCE]);
        while let Some(node) = queue.pop_front() {
            for edge in std::iter::successors(self.first_edge(node), |&edge| self.next_edge(edge)) {
                let (_, to) = self.ends(edge);
                if self.graph[edge] > 0 && levels[to].is_none() {
                    levels[to] = levels[node].map(|level| level + 1);
                    queue.extend((to != SINK).then_some(to));
                }
            }
        }
        levels
    }

    /// Pushes flow along paths that climb one level an edge, until none is left.
    ///
    /// The last edge may reach the sink from any level, so that paths of all lengths fill in one round.
    fn saturate(&mut self, levels: &[Option<usize>]) {
        let mut untried: Vec<_> = (0..levels.len()).map(|node| self.first_edge(node)).collect();
        let (mut path, mut node): (Vec<EdgeIndex<usize>>, _) = (Vec::new(), SOURCE);
        loop {
            if node == SINK {
                let flow = path.iter().map(|&edge| self.graph[edge]).min().unwrap_or(0);
                for &edge in &path {
                    self.graph[edge] -= flow;
                    self.graph[EdgeIndex::new(edge.index() ^ 1)] += flow;
                }
                path.truncate(path.iter().position(|&edge| self.graph[edge] == 0).unwrap_or(0));
                node = path.last().map_or(SOURCE, |&edge| self.ends(edge).1);
            } else if let Some(edge) = untried[node] {
                let (_, to) = self.ends(edge);
                if self.graph[edge] > 0 && (to == SINK || levels[to] == levels[node].map(|level| level + 1)) {
                    path.push(edge);
                    node = to;
                } else {
                    untried[node] = self.next_edge(edge);
                }
            } else if let Some(edge) = path.pop() {
                node = self.ends(edge).0;
                untried[node] = self.next_edge(edge);
            } else {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const CHOICES: usize = 8;

    fn cost(ties: &[Tie], half: &[bool]) -> u64 {
        let is_half =
            |side: &Side| matches!(side, Side::Half) || matches!(side, Side::Free(choice) if half[*choice]);
        let split = |tie: &&Tie| tie.members.iter().any(is_half) && !tie.members.iter().all(is_half);
        ties.iter().filter(split).map(|tie| tie.cost).sum()
    }

    fn ties() -> impl Strategy<Value = Vec<Tie>> {
        let side =
            prop_oneof![1 => Just(Side::Half), 1 => Just(Side::Fp32), 5 => (0..CHOICES).prop_map(Side::Free)];
        let tie =
            (prop::collection::vec(side, 1..5), 0..9u64).prop_map(|(members, cost)| Tie { members, cost });
        prop::collection::vec(tie, 0..24)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..ProptestConfig::default() })]

        #[test]
        fn the_cut_equals_brute_force_with_ties_going_to_fp32(ties in ties()) {
            let all = (0..1u32 << CHOICES).map(|bits| Vec::from_iter((0..CHOICES).map(|choice| bits >> choice & 1 == 1)));
            let best = all.min_by_key(|half| (cost(&ties, half), half.iter().filter(|is| **is).count()));
            prop_assert_eq!(Some(solve(CHOICES, &ties)), best);
        }
    }
}
