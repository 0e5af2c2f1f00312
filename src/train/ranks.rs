//! What a session does when it is one of several ranks.

use std::collections::{BTreeMap, HashSet};

use super::{Session, StepReport, World};
use crate::error::{Error, ErrorKind, Result};
use crate::ir::{Program, Tensor, Var};
use crate::ops::is_collective;

/// Joins a variable's name and a rank in a checkpoint.
pub(super) const RANK_MARK: &str = "@rank";

/// Fails unless all ranks will make the same exchanges. Their startup programs may differ in all else.
pub(super) fn require_same_program(world: &World, program: &Program, device: String) -> Result<()> {
    if world.size == 1 {
        return Ok(());
    }
    let mut shared = Program { main: program.main.clone(), loss: program.loss.clone(), ..Program::default() };
    shared.startup.ops.extend(program.startup.nested_ops().filter(|op| is_collective(&op.kind)).cloned());
    let (ops, checksum) = (shared.main.nested_ops().count(), crc32fast::hash(shared.to_string().as_bytes()));
    world
        .require_same(&[("programs", format!("{ops} ops with checksum {checksum:08x}")), ("devices", device)])
}

impl Session {
    pub(crate) fn world(&self) -> World {
        self.options.world
    }

    /// Makes the step's loss that of all ranks' rows. `count` is what this rank's loss is a mean over.
    pub(super) fn pool(&self, report: &mut StepReport, count: Option<f64>) -> Result<()> {
        let world = self.world();
        if world.size == 1 && count.is_none() {
            return Ok(());
        }
        let is_sum = self.training.reduction.has_sum();
        let weight = count.filter(|_| !is_sum).unwrap_or(1.0);
        let term = if weight == 0.0 { 0.0 } else { weight * report.loss.unwrap_or(0.0) };
        let [total, weight, skips] = world.sum([term, weight, f64::from(report.skipped)])?;
        report.loss = report.loss.map(|_| if is_sum || weight == 0.0 { total } else { total / weight });
        if skips > 0.0 && skips < world.size as f64 {
            let message = format!(
                "only {skips} of {} ranks skipped step {}; the program's all-reduce ops must cover every gradient",
                world.size, report.step
            );
            return Err(Error::new(ErrorKind::Training, message).on_all_ranks());
        }
        Ok(())
    }

    /// Gives every rank the state that the first has loaded.
    pub(crate) fn follow_first_rank(&mut self) -> Result<()> {
        if self.world().size == 1 {
            return Ok(());
        }
        let own: HashSet<String> = self.training.per_rank_sums().iter().cloned().collect();
        self.copy_from_first_rank(|var| !own.contains(&var.name))
    }

    /// Gives every rank the first one's running statistics, which training keeps apart.
    pub(super) fn share_statistics(&mut self) -> Result<()> {
        let reads = self.forward().block.nested_ops().flat_map(|op| op.inputs.names());
        let read: HashSet<String> = reads.map(str::to_owned).collect();
        self.copy_from_first_rank(|var| !var.is_trainable() && read.contains(&var.name))
    }

    /// The trained parameters, masters and loss scale that are not bit for bit the same on all ranks.
    pub(crate) fn drifted(&mut self) -> Result<Vec<String>> {
        let updated = self.program.main.nested_ops().filter_map(|op| op.outputs.first("ParamOut"));
        let watched: HashSet<String> =
            updated.chain(self.training.loss_scale.as_deref()).map(str::to_owned).collect();
        self.unequal(|var| watched.contains(&var.name))
    }

    fn unequal(&mut self, chosen: impl Fn(&Var) -> bool) -> Result<Vec<String>> {
        if self.world().size == 1 {
            return Ok(Vec::new());
        }
        let names: Vec<String> =
            self.persistables().filter(|var| chosen(var)).map(|var| var.name.clone()).collect();
        let mut checksum = |name: &String| match self.engine.is_initialised(name) {
            true => self.engine.get(name).map(|tensor| crc32fast::hash(tensor.bytes()).into()),
            false => Ok(-1),
        };
        let checksums = names.iter().map(&mut checksum).collect::<Result<Vec<i64>>>()?;
        let are_equal = self.world().are_equal(&checksums)?;
        Ok(names.into_iter().zip(are_equal).filter(|(_, equal)| !equal).map(|(name, _)| name).collect())
    }

    fn copy_from_first_rank(&mut self, chosen: impl Fn(&Var) -> bool) -> Result<()> {
        for name in self.unequal(chosen)? {
            let value = self.value_on(0, &name)?;
            self.engine.set(&name, &value)?;
            self.scale = None;
        }
        Ok(())
    }

    fn value_on(&mut self, rank: usize, name: &str) -> Result<Tensor> {
        let (world, var) = (self.world(), self.engine.state().vars[name].clone());
        let mut bytes =
            if rank == world.rank { self.engine.get(name)?.bytes().to_vec() } else { vec![0; var.bytes] };
        world.broadcast(rank, &mut bytes)?;
        Tensor::from_bytes(var.dtype, &var.shape, bytes)
    }

    /// For the first rank's checkpoint: what the others have accumulated since the last update.
    pub(super) fn sums_of_other_ranks(&mut self) -> Result<BTreeMap<String, Tensor>> {
        let (world, mut sums) = (self.world(), BTreeMap::new());
        let local = self.training.per_rank_sums().to_vec();
        for name in local.iter().filter(|_| world.size > 1) {
            if world.any(self.engine.get(name)?.bytes().iter().any(|&byte| byte != 0))? {
                for rank in 1..world.size {
                    let sum = self.value_on(rank, name)?;
                    sums.extend(world.is_first().then(|| (format!("{name}{RANK_MARK}{rank}"), sum)));
                }
            }
        }
        Ok(sums)
    }

    /// Leaves a checkpoint's tensors with this rank's sums. If the number of ranks has changed, the first takes all.
    pub(super) fn pick_own_sums(&self, tensors: &mut BTreeMap<String, Tensor>) -> Result<()> {
        let (world, local) = (self.world(), self.training.per_rank_sums());
        for name in Vec::from_iter(tensors.keys().filter(|name| !name.contains(RANK_MARK)).cloned()) {
            let mut parts = vec![tensors[&name].clone()];
            parts.extend((1..).map_while(|rank| tensors.remove(&format!("{name}{RANK_MARK}{rank}"))));
            if parts.len() == world.size {
                tensors.insert(name, parts.swap_remove(world.rank));
            } else if parts.len() > 1 || local.contains(&name) {
                let mut total = vec![0.0; parts[0].len()];
                for part in parts.iter().filter(|_| world.is_first()) {
                    total.iter_mut().zip(part.values()).for_each(|(total, value)| *total += value);
                }
                tensors.insert(
                    name,
                    Tensor::from_values(parts[0].dtype(), parts[0].shape(), total.into_iter())?,
                );
            }
        }
        Ok(())
    }
}
