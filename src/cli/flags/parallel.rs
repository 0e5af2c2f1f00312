//! Training on several ranks.

use clap::Args;
use halfpass::{Average, DType, DataParallel, Error, ErrorKind, Pipeline, Program, Result, World};

use super::{at_least_one, float_dtype, refuse, usage};
use crate::cli::console::Console;

#[derive(Debug, Args)]
#[command(next_help_heading = "Data parallel")]
pub(in crate::cli) struct ParallelFlags {
    /// The number of ranks, which `mpirun -n N` starts; --batch-size is that of all together
    #[arg(long, value_name = "N", value_parser = at_least_one::<usize>)]
    world_size: Option<usize>,
    /// Average gradients over the ranks, or over what a variable counts, such as tokens [default: world]
    #[arg(long, value_name = "world|VAR", conflicts_with = "grad_divisor")]
    average: Option<String>,
    /// Divide by the world size before the sum, so that a sum in fp16 cannot overflow
    #[arg(long)]
    divide_before: bool,
    /// Gradients share an all-reduce up to this many MiB; with 0 each has its own [default: 25]
    #[arg(long, value_name = "N", value_parser = mebibytes)]
    bucket_mb: Option<u64>,
    /// What gradients travel in: fp32, fp16 or bf16 [default: fp32]
    #[arg(long, value_name = "DTYPE", value_parser = float_dtype)]
    reduce_dtype: Option<DType>,
}

impl ParallelFlags {
    /// Joins the other ranks, if there are any. From then on only the first prints.
    pub fn join(&self, batch_size: Option<usize>, console: &mut Console) -> Result<World> {
        batch_size
            .zip(self.world_size)
            .into_iter()
            .try_for_each(|(batch, ranks)| check_divides(batch, ranks))?;
        let world = World::join(self.world_size)?;
        console.world = world;
        if let Some(expected) = self.world_size.filter(|&expected| expected != world.size()) {
            let (found, fix) = (world.size(), format!("start it with `mpirun -n {expected}`"));
            let doubt = if found == 1 { ", from the MPI that halfpass was built with" } else { "" };
            return Err(Error::new(
                ErrorKind::Device,
                format!("--world-size is {expected}, but the launcher's is {found}; {fix}{doubt}"),
            ));
        }
        batch_size.into_iter().try_for_each(|batch| check_divides(batch, world.size()))?;
        Ok(world)
    }

    /// The pass for a program that is written out, if the flags ask for one.
    pub fn pass_to_write(&self, program: &Program, pipeline: &Pipeline) -> Result<Option<DataParallel>> {
        self.pass_for(self.world_size, program, pipeline)
    }

    /// The pass that fits a program to the ranks that are about to run it.
    pub fn pass_to_run(
        &self,
        program: &Program,
        pipeline: &Pipeline,
        console: &Console,
    ) -> Result<Option<DataParallel>> {
        if !program.trains() && pipeline.minimize.is_none() {
            let reason = "does nothing, since the program has no gradients; give --optimizer";
            return refuse(&self.tuning(), reason).map(|()| None);
        }
        let (ranks, reduces) = (console.world.size(), program.is_data_parallel());
        if ranks == 1 && reduces {
            console.note("the program has all-reduce ops, which change nothing in a single process");
        }
        self.pass_for((self.world_size.is_some() || ranks > 1 || reduces).then_some(ranks), program, pipeline)
    }

    /// Refuses every flag, for an output that can hold only a forward pass.
    pub fn refuse_all(&self, reason: &str) -> Result<()> {
        refuse(&[("--world-size", self.world_size.is_some())], reason).and(refuse(&self.tuning(), reason))
    }

    fn pass_for(
        &self,
        ranks: Option<usize>,
        program: &Program,
        pipeline: &Pipeline,
    ) -> Result<Option<DataParallel>> {
        let average = match self.average.as_deref() {
            None if pipeline.update.grad_divisor.is_some() => Average::None,
            None | Some("world") => Average::World,
            Some(name) => Average::By(name.to_owned()),
        };
        let Some(ranks) = ranks.or(matches!(average, Average::By(_)).then_some(1)) else {
            return refuse(&self.tuning(), "does nothing without --world-size").map(|()| None);
        };
        if program.is_data_parallel() {
            refuse(&self.tuning(), "does nothing, since the program has its own all-reduce ops")?;
        }
        let mut pass = DataParallel::new(ranks);
        pass.average = average;
        pass.divide_before = self.divide_before;
        pass.bucket_bytes = self.bucket_mb.unwrap_or(pass.bucket_bytes);
        pass.reduce_dtype = self.reduce_dtype.unwrap_or(pass.reduce_dtype);
        Ok(Some(pass))
    }

    fn tuning(&self) -> [(&'static str, bool); 4] {
        [
            ("--average", self.average.is_some()),
            ("--divide-before", self.divide_before),
            ("--bucket-mb", self.bucket_mb.is_some()),
            ("--reduce-dtype", self.reduce_dtype.is_some()),
        ]
    }
}

/// Says so before any rank is started.
fn check_divides(batch_size: usize, ranks: usize) -> Result<()> {
    if batch_size.is_multiple_of(ranks) {
        return Ok(());
    }
    Err(usage(format!(
        "a batch of {batch_size} does not divide among {ranks} ranks; make --batch-size a multiple of the world size"
    )))
}

/// Parses a size in MiB into bytes.
fn mebibytes(text: &str) -> Result<u64, &'static str> {
    let size = text.parse::<f64>().ok().filter(|size| size.is_finite() && *size >= 0.0);
    size.map(|size| (size * f64::from(1 << 20)) as u64).ok_or("give a number of at least 0")
}
