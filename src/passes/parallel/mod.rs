//! Data parallelism: every rank runs the program on its slice of the batch, and all apply the same update.
//!
//! `gradients` finds what to reduce and where, `reduce` writes the ops, and `existing` deals with programs
//! that have collective ops already.

mod existing;
mod gradients;
mod reduce;

use crate::collections::HashSet;

#[cfg(feature = "run")]
pub(crate) use existing::has_collectives;
pub(super) use existing::{agree_on_skips, is_all_reduce, unfuse};

use super::edit::unary;
use super::{Pass, recover, require};
use crate::error::Result;
use crate::ir::{DType, Op, Program, VarKind};
use crate::verify::declare_temporaries;

/// What the variables of [`crate::ir::Ranks`] are called.
pub(super) const RANK_SHARE: &str = "data_parallel.share";
pub(super) const RANK_COUNT: &str = "data_parallel.count";

/// The pass that makes a training program fit to run on several ranks. Run it last, after [`super::Amp`].
///
/// Startup broadcasts rank 0's state, and main sums the gradients over all ranks ahead of the overflow check, so
/// that all skip together. A program that already reduces its gradients keeps its own ops.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct DataParallel {
    /// The number of ranks.
    pub world_size: usize,
    /// What the summed gradients are divided by.
    pub average: Average,
    /// Divides by the world size before the sum instead of after it, so that a sum in fp16 cannot overflow.
    pub divide_before: bool,
    /// Gradients share an all-reduce up to this size, by default 25 MiB. With 0, each has its own.
    pub bucket_bytes: u64,
    /// What gradients travel in: fp32, the default, or fp16 or bf16.
    pub reduce_dtype: DType,
}

/// How the gradients of all ranks become one.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Average {
    /// Their mean.
    #[default]
    World,
    /// Their mean over what this variable counts, such as tokens; it is summed over its elements and all ranks.
    ///
    /// A loss that is a mean has each rank weighted by its count, and one that is a sum is divided by the total.
    /// A rank that counts 0 adds nothing, even if its gradients are NaN.
    By(String),
    /// Their sum, for a program that divides it, as with [`super::UpdateRule::grad_divisor`].
    None,
}

impl DataParallel {
    /// The mean over this many ranks, taken in fp32.
    pub fn new(world_size: usize) -> Self {
        Self {
            world_size,
            average: Average::World,
            divide_before: false,
            bucket_bytes: 25 << 20,
            reduce_dtype: DType::Fp32,
        }
    }
}

impl Pass for DataParallel {
    fn name(&self) -> &str {
        "data-parallel"
    }

    fn run(&mut self, program: &mut Program) -> Result<()> {
        require(self.world_size > 0, "world_size", 0, "1 or more")?;
        let dtype = self.reduce_dtype;
        require(dtype.is_half() || dtype == DType::Fp32, "reduce_dtype", dtype, "fp32, fp16 or bf16")?;
        declare_temporaries(program)?;
        unfuse(program)?;
        let mut training = recover::training_of(program);
        if let Some(ranks) = &training.data_parallel {
            existing::resize(program, ranks, self.world_size)?;
        } else {
            training = recover::training_with_roles(program);
            training.data_parallel = Some(reduce::insert(program, &training, self)?);
            training.accumulation.iter_mut().for_each(|accumulation| accumulation.per_rank = true);
        }
        agree_on_skips(program, &training);
        broadcast_state(program);
        program.set_record(training);
        Ok(())
    }
}

/// Ends startup with a broadcast of each parameter, and of all other state that is not a mere constant.
fn broadcast_state(program: &mut Program) {
    if program.startup.nested_ops().any(|op| op.kind == "c_broadcast") {
        return;
    }
    let ops = || program.startup.nested_ops();
    let written: HashSet<&str> = ops().flat_map(|op| op.outputs.names()).collect();
    let computed: HashSet<&str> =
        ops().filter(|op| op.kind != "fill_constant").flat_map(|op| op.outputs.names()).collect();
    let shared = program.main.vars().filter(|var| match var.kind {
        _ if var.ty.is_none() => false,
        VarKind::Param => written.contains(var.name.as_str()),
        VarKind::State => computed.contains(var.name.as_str()),
        _ => false,
    });
    let broadcasts: Vec<Op> = shared.map(|var| in_place("c_broadcast", &var.name)).collect();
    program.startup.ops.extend(broadcasts);
}

/// A collective op on one variable. Paddle then needs no further ops to wait for it.
fn in_place(kind: &str, name: &str) -> Op {
    unary(kind, name).output("Out", name).attr("use_calc_stream", true)
}
