//! The model as the rewrite sees it: which ops can change precision, which change together,
//! and which dtype each use of a value needs.

use crate::collections::HashMap;
use crate::ir::graph::{DefUse, OpId, Use, ValueId};
use crate::ir::{DType, Op, Program, Role, TensorType, Var};
use crate::ops::{self, Call, Holds};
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
}

pub(super) struct Site<'a> {
    pub op: &'a Op,
    /// `None` for an op that we cannot look into.
    pub call: Option<Call<'a>>,
    /// The precision that the op came with, if it can be given another.
    pub precision: Option<DType>,
    /// The op whose precision it shares: its forward op, or itself.
    pub leader: usize,
    pub reads: Vec<Use<'a>>,
    pub writes: Vec<Use<'a>>,
}

/// Whether the rewrite moves values into and out of this dtype. It leaves fp64 and integers alone.
pub(super) fn is_movable(dtype: DType) -> bool {
    dtype.is_half() || dtype == DType::Fp32
}

impl<'a> Flow<'a> {
    pub fn new(program: &'a Program, phases: &'a Phases) -> Self {
        let graph = DefUse::of(&program.main);
        let vars = graph.values().map(|value| program.main.var(graph.name(value))).collect();
        let mut flow = Self { program, phases, graph, sites: Vec::new(), vars };
        for (index, op) in program.main.ops[..phases.update_start].iter().enumerate() {
            let call = ops::find(&op.kind)
                .map(|def| Call { op, def })
                .filter(|call| op.blocks.is_empty() && !call.is_dynamic());
            let (reads, writes) = (flow.graph.reads(OpId(index)), flow.graph.writes(OpId(index)));
            let mut site = Site { op, call, precision: None, leader: index, reads, writes };
            // An op on something that is no plain tensor, such as a sparse gradient, is as good as unknown.
            let plain = site
                .reads
                .iter()
                .chain(&site.writes)
                .all(|used| flow.ty(used.value).is_some() || used.slot == "ReserveSpace");
            site.call = call.filter(|_| plain);
            site.precision = flow.own_precision(&site).filter(|&dtype| is_movable(dtype));
            flow.sites.push(site);
        }
        flow.pair_gradients();
        flow
    }

    pub fn var(&self, value: ValueId) -> Option<&'a Var> {
        self.vars[value.0]
    }

    pub fn ty(&self, value: ValueId) -> Option<&'a TensorType> {
        self.var(value)?.ty.as_ref()
    }

    /// The dtype that the value came with, if the rewrite may change it.
    pub fn movable_dtype(&self, value: ValueId) -> Option<DType> {
        self.ty(value).map(|ty| ty.dtype).filter(|&dtype| is_movable(dtype))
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
            Some(_) if site.op.kind == "cast" => Need::Any,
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
        let floating = |used: &Use| self.ty(used.value).map(|ty| ty.dtype).filter(|dtype| dtype.is_float());
        let mut data = site
            .reads
            .iter()
            .filter(|read| def.input_slot(read.slot).is_some_and(|slot| slot.holds == Holds::Data));
        match site.op.kind.as_str() {
            "cast" | "fill_constant" => site.writes.first().and_then(floating),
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
                    users.entry((&def.name, used.slot, used.value)).or_default().push(index);
                }
                continue;
            };
            let shared = site.reads.iter().filter(|read| !read.slot.ends_with(crate::ir::GRAD));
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
