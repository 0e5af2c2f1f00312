//! The model as the rewrite sees it: which ops can change precision, which change together,
//! and which dtype each use of a value needs.

use indexmap::IndexMap;

use super::Target;
use crate::collections::{HashMap, HashSet};
use crate::ir::graph::{DefUse, OpId, Use, ValueId};
use crate::ir::{DType, GraphLimits, NodeLimits, Op, Program, Role, TensorType, Var, VarKind};
use crate::ops::{self, Call, Form, Holds, Makes, Precision};
use crate::passes::phases::Phases;

/// The size that an axis counts as when the data decides it.
pub(super) const ASSUMED_SIZE: u64 = 32;

/// The dtype that an op reads or writes a value in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// Whatever the value has.
    Any,
    /// The op's precision.
    Precision,
    Exactly(DType),
}

pub(super) struct Flow<'a> {
    pub program: &'a Program,
    pub phases: &'a Phases,
    pub graph: DefUse<'a>,
    /// One for each op of the model.
    pub sites: Vec<Site<'a>>,
    /// The declaration of each value's variable.
    vars: Vec<Option<&'a Var>>,
    /// The definition or outline of each op, those of the update included.
    meanings: Vec<Option<Call<'a>>>,
    /// The ONNX nodes that have a matmul or a convolution.
    products: HashSet<&'a str>,
    /// Set for the ONNX target.
    pub limits: Option<&'a GraphLimits>,
}

pub(super) struct Site<'a> {
    pub op: &'a Op,
    /// `None` for an op whose dtypes we cannot change.
    pub call: Option<Call<'a>>,
    /// The precision that the op came with, if it can be given another.
    pub precision: Option<DType>,
    /// The op whose precision it shares: its forward op, the first op of its ONNX node, or itself.
    pub leader: usize,
    /// Its gradient ops.
    pub followers: Vec<OpId>,
    pub reads: Vec<Use<'a>>,
    pub writes: Vec<Use<'a>>,
}

/// Whether the rewrite moves values into and out of this dtype. It leaves fp64 and integers alone.
pub(super) fn is_movable(dtype: DType) -> bool {
    dtype.is_half() || dtype == DType::Fp32
}

impl<'a> Flow<'a> {
    pub fn new(program: &'a Program, phases: &'a Phases, target: Target) -> Self {
        let graph = DefUse::of(&program.main);
        let vars = graph.values().map(|value| program.main.var(graph.name(value))).collect();
        let describe = |op: &'a Op| ops::describe(op).filter(|_| op.blocks.is_empty());
        let meanings = program.main.ops.iter().map(describe).collect();
        let limits = program.graph_limits.as_deref().filter(|_| target == Target::Onnx);
        let gains = |op: &&Op| ops::describe(op).is_some_and(|call| call.def.precision == Precision::Half);
        let products = program.main.ops.iter().filter(|op| op.node.is_some()).filter(gains);
        let products = products.filter_map(|op| op.node.as_deref()).collect();
        let mut flow = Self { program, phases, graph, sites: Vec::new(), vars, meanings, products, limits };
        for (index, op) in program.main.ops[..phases.update_start].iter().enumerate() {
            let (reads, writes) = (flow.graph.reads(OpId(index)), flow.graph.writes(OpId(index)));
            let mut site =
                Site { op, call: None, precision: None, leader: index, followers: Vec::new(), reads, writes };
            // An op on something that is no plain tensor, such as a sparse gradient, is as good as unknown.
            let is_plain = |used: &Use| flow.ty(used.value).is_some() || used.slot == "ReserveSpace";
            site.call = flow.meanings[index].filter(|call| match call.def.is_outline {
                true => program
                    .graph_limits
                    .as_ref()
                    .zip(op.node.as_ref())
                    .is_some_and(|(limits, node)| limits.nodes.contains_key(node)),
                false => !call.is_dynamic() && site.reads.iter().chain(&site.writes).all(is_plain),
            });
            site.precision = flow.own_precision(&site).filter(|&dtype| is_movable(dtype));
            flow.sites.push(site);
        }
        flow.pair_gradients();
        for index in 0..flow.sites.len() {
            let leader = flow.sites[index].leader;
            flow.sites[leader].followers.extend((leader != index).then_some(OpId(index)));
        }
        flow
    }

    /// What the ONNX target allows the op's node; `None` if that must stay as it is.
    pub fn node_limits(&self, op: &Op) -> Option<NodeLimits> {
        self.limits?.nodes.get(op.node.as_deref()?).copied()
    }

    /// For the ONNX target: the ops of each node that have a precision to choose.
    pub fn nodes(&self) -> Vec<Vec<usize>> {
        let mut nodes: IndexMap<&str, Vec<usize>> = IndexMap::new();
        let sites = self.sites.iter().enumerate().filter(|_| self.limits.is_some());
        for (index, site) in
            sites.filter(|(index, it)| it.precision.is_some() && !self.is_shared(OpId(*index)))
        {
            site.op.node.as_deref().into_iter().for_each(|node| nodes.entry(node).or_default().push(index));
        }
        nodes.into_values().collect()
    }

    /// Whether the op stands for a constant of an ONNX graph, which all nodes share.
    pub fn is_shared(&self, op: OpId) -> bool {
        self.limits.is_some() && self.form(op) == Form::Constant && self.sites[op.0].reads.is_empty()
    }

    pub fn meaning(&self, op: OpId) -> Option<Call<'a>> {
        self.meanings[op.0]
    }

    pub fn form(&self, op: OpId) -> Form {
        self.meaning(op).map_or(Form::Other, |call| call.form())
    }

    pub fn makes(&self, op: OpId) -> Option<Makes> {
        self.meaning(op)?.makes()
    }

    pub fn sums(&self, op: OpId) -> bool {
        self.meaning(op).is_some_and(|call| call.sums())
    }

    /// What a cast of the model reads and writes.
    pub fn cast_of(&self, op: OpId) -> Option<(ValueId, ValueId)> {
        let site = self.sites.get(op.0).filter(|_| self.form(op) == Form::Cast)?;
        Some((site.reads.first()?.value, site.writes.first()?.value))
    }

    /// Whether the op is one of the casts that keep a half node's ops from rounding, and the rewrite may undo it.
    ///
    /// It may where the node gets one precision anyway, or has a product that gains from half precision.
    pub fn is_inner_cast(&self, op: OpId) -> bool {
        let is_movable = |value| self.movable_dtype(value).is_some();
        let Some(Site { op: cast, .. }) = self.sites.get(op.0) else { return false };
        self.cast_of(op).is_some_and(|(from, to)| is_movable(from) && is_movable(to))
            && cast.node_type.as_deref().is_some_and(|node| !node.starts_with("Cast"))
            && (self.limits.is_some() || cast.node.as_deref().is_some_and(|it| self.products.contains(it)))
    }

    pub fn is_forward(&self, op: OpId) -> bool {
        self.sites.get(op.0).is_some_and(|site| site.op.role != Role::Backward)
    }

    pub fn forward_ops(&self) -> impl Iterator<Item = OpId> {
        (0..self.sites.len()).map(OpId).filter(|&op| self.is_forward(op))
    }

    /// The values that a step is fed.
    pub fn data(&self) -> impl Iterator<Item = ValueId> {
        let is_data = |value: ValueId| self.var(value).is_some_and(|var| var.kind == VarKind::Data);
        self.graph.values().filter(move |&value| is_data(value) && self.graph.writer(value).is_none())
    }

    /// Whether the op's result depends on the value's elements.
    pub fn reads_elements(&self, read: Use) -> bool {
        self.meaning(read.op).is_none_or(|call| call.reads_elements(read.slot))
    }

    pub fn reads_floats(&self, read: Use) -> bool {
        self.is_float(read.value) && self.reads_elements(read)
    }

    /// Whether the op computes on the value, which is then no index, condition or setting.
    pub fn is_data(&self, read: Use) -> bool {
        let holds_data = |call: Call| call.holds(read.slot) == Holds::Data && call.reads_elements(read.slot);
        self.meaning(read.op).is_none_or(holds_data)
    }

    pub fn is_operand(&self, read: Use) -> bool {
        self.is_float(read.value) && self.is_data(read)
    }

    pub fn data_reads(&self, op: OpId) -> impl Iterator<Item = Use<'a>> {
        let reads = self.sites.get(op.0).into_iter().flat_map(|site| &site.reads);
        reads.copied().filter(|&read| self.is_data(read))
    }

    /// The floating data of an op of the model.
    pub fn operands(&self, op: OpId) -> impl Iterator<Item = ValueId> {
        self.data_reads(op).map(|read| read.value).filter(|&value| self.is_float(value))
    }

    pub fn dtype(&self, value: ValueId) -> Option<DType> {
        self.ty(value).map(|ty| ty.dtype)
    }

    pub fn is_float(&self, value: ValueId) -> bool {
        self.dtype(value).is_some_and(DType::is_float)
    }

    /// Whether the value came as a float with more digits than half precision has.
    pub fn is_wide(&self, value: ValueId) -> bool {
        self.dtype(value).is_some_and(|dtype| dtype.is_float() && !dtype.is_half())
    }

    pub fn var(&self, value: ValueId) -> Option<&'a Var> {
        self.vars[value.0]
    }

    pub fn ty(&self, value: ValueId) -> Option<&'a TensorType> {
        self.var(value)?.ty.as_ref()
    }

    /// The dtype that the value came with, if the rewrite may change it.
    pub fn movable_dtype(&self, value: ValueId) -> Option<DType> {
        self.dtype(value).filter(|&dtype| is_movable(dtype))
    }

    pub fn in_model(&self, op: OpId) -> bool {
        op.0 < self.sites.len()
    }

    /// The ops after the model.
    pub fn update_ops(&self) -> impl Iterator<Item = OpId> + use<> {
        (self.sites.len()..self.program.main.ops.len()).map(OpId)
    }

    pub fn read_need(&self, read: &Use) -> Need {
        let Some(site) = self.sites.get(read.op.0) else {
            return self.movable_dtype(read.value).map_or(Need::Any, |_| Need::Exactly(DType::Fp32));
        };
        match site.call.and_then(|call| call.def.input_slot(read.slot)).map(|slot| slot.holds) {
            Some(Holds::Nothing) => Need::Any,
            Some(_) if self.form(read.op) == Form::Cast => Need::Any,
            Some(Holds::Wide) if self.node_limits(site.op).is_some_and(|limits| limits.ties_inputs) => {
                self.need(site, Some(Holds::Data), read.value)
            }
            holds => self.need(site, holds, read.value),
        }
    }

    pub fn write_need(&self, write: &Use) -> Need {
        let site = &self.sites[write.op.0];
        self.need(
            site,
            site.call.and_then(|call| call.def.output_slot(write.slot)).map(|slot| slot.holds),
            write.value,
        )
    }

    fn need(&self, site: &Site, holds: Option<Holds>, value: ValueId) -> Need {
        match (self.movable_dtype(value), holds) {
            (None, _) => Need::Any,
            (Some(_), Some(Holds::Wide)) => Need::Exactly(DType::Fp32),
            (Some(dtype), Some(Holds::Data | Holds::Nothing)) if site.precision == Some(dtype) => {
                Need::Precision
            }
            (Some(dtype), _) => Need::Exactly(dtype),
        }
    }

    /// That of the op's floating data; for a cast or a fill, that of its result.
    fn own_precision(&self, site: &Site) -> Option<DType> {
        let def = site.call?.def;
        let floating = |used: &Use| self.dtype(used.value).filter(|dtype| dtype.is_float());
        let mut data = site
            .reads
            .iter()
            .filter(|read| def.input_slot(read.slot).is_some_and(|slot| slot.holds == Holds::Data));
        let result = site.writes.first().and_then(floating);
        match def.traits.form {
            Form::Cast => result,
            Form::Constant => result.or_else(|| data.find_map(floating)),
            // A node such as `OneHot` may have its floats in outputs alone.
            _ if def.is_outline => data.find_map(floating).or(result),
            _ => data.find_map(floating),
        }
    }

    /// Gives each `_grad` op the forward op that has the same values in its same-named slots.
    fn pair_gradients(&mut self) {
        let mut users: HashMap<(&str, &str, ValueId), Vec<usize>> = HashMap::default();
        for (index, site) in self.sites.iter_mut().enumerate() {
            let Some(def) = site.call.filter(|_| site.precision.is_some()).map(|call| call.def) else {
                continue;
            };
            let Some(forward) = def.forward.as_deref().filter(|_| site.op.role == Role::Backward) else {
                for used in site.reads.iter().chain(&site.writes) {
                    let list = users.entry((&def.name, used.slot, used.value)).or_default();
                    // An op may read one value many times.
                    list.extend((list.last() != Some(&index)).then_some(index));
                }
                continue;
            };
            let has = |slot| {
                ops::find(forward).is_some_and(|it| it.input_slot(slot).or(it.output_slot(slot)).is_some())
            };
            let shared = site.reads.iter().filter(|read| has(read.slot));
            let keys: Vec<_> = shared.map(|read| (forward, read.slot, read.value)).collect();
            let candidates = |key| users.get(key).map_or(&[][..], Vec::as_slice);
            let fewest = keys.iter().map(candidates).min_by_key(|list| list.len()).unwrap_or_default();
            // The backward pass runs in reverse, so of several equal ops the last one left is meant.
            let mut fitting = fewest
                .iter()
                .rev()
                .filter(|op| keys.iter().all(|key| candidates(key).binary_search(op).is_ok()));
            let Some(&leader) = fitting.next() else { continue };
            site.leader = leader;
            if fitting.next().is_some() {
                for key in &keys {
                    let list = users.entry(*key).or_default();
                    list.binary_search(&leader).map(|position| list.remove(position)).ok();
                }
            }
        }
    }
}
