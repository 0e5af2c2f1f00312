//! The processes of a data-parallel run, and the few things that they tell each other.

#[cfg(feature = "mpi")]
#[expect(unsafe_code, reason = "hands raw memory to MPI")]
mod mpi;

use std::fmt;
use std::process::exit;

use bytemuck::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, Result};
use crate::ir::DType;
use crate::kernel::Exchange;
use crate::setting;

/// An engine that connects all ranks: MPI for host memory, NCCL for a GPU's.
pub(crate) trait Communicator {
    /// Replaces `len` elements by what `exchange` makes of those of all ranks, which make the same calls in the
    /// same order. MPI returns when that is done, and NCCL when it is queued.
    ///
    /// # Safety
    /// The elements lie in the engine's kind of memory, and nothing else touches them until the exchange is over.
    #[expect(unsafe_code, reason = "the memory may be a device's")]
    unsafe fn exchange(&self, exchange: Exchange, dtype: DType, data: *mut u8, len: usize) -> Result<()>;
}

pub(crate) type HostLink = &'static (dyn Communicator + Sync);

/// This process's place among the ranks of a data-parallel run. Every rank must make the same calls on its sessions.
#[derive(Clone, Copy)]
pub struct World {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Its number among the ranks on its host.
    pub(crate) local_rank: usize,
    /// How many ranks, itself included, share the cores that it may run on.
    core_sharers: usize,
    pub(crate) spans_hosts: bool,
    /// There once MPI has been started.
    pub(crate) link: Option<HostLink>,
}

impl Default for World {
    /// A process on its own.
    fn default() -> Self {
        Self { rank: 0, size: 1, local_rank: 0, core_sharers: 1, spans_hosts: false, link: None }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.size)
    }
}

impl World {
    /// Joins the ranks that a launcher has started, if `expected` or the launcher says that there are several.
    ///
    /// # Errors
    /// If there are not as many as expected, or this build lacks the feature `mpi`.
    pub fn join(expected: Option<usize>) -> Result<Self> {
        let announced = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"]
            .into_iter()
            .find_map(|name| std::env::var(name).ok()?.parse::<usize>().ok());
        let ranks = expected.max(announced).unwrap_or(1);
        if ranks <= 1 {
            return Ok(Self::default());
        }
        let is_launched = announced.is_some()
            || ["PMIX_RANK", "PMI_RANK"].into_iter().any(|name| std::env::var_os(name).is_some());
        if cfg!(feature = "mpi") && !is_launched {
            return Err(Error::device(format!(
                "the world size is {ranks}, but this is the only process; start it with `mpirun -n {ranks}`"
            )));
        }
        let mut world = Self::connect(ranks)?;
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let cores = status.lines().find(|line| line.starts_with("Cpus_allowed_list")).unwrap_or_default();
        let own = (host_name(), cores.to_owned());
        let places = world.gather(&own)?;
        world.local_rank = places[..world.rank].iter().filter(|(host, _)| *host == own.0).count();
        world.core_sharers = places.iter().filter(|place| **place == own).count();
        world.spans_hosts = places.iter().any(|(host, _)| *host != own.0);
        Ok(world)
    }

    #[cfg(feature = "mpi")]
    fn connect(_: usize) -> Result<Self> {
        let link = mpi::Mpi::start()?;
        Ok(Self { rank: link.rank, size: link.size, link: Some(link), ..Self::default() })
    }

    #[cfg(not(feature = "mpi"))]
    fn connect(ranks: usize) -> Result<Self> {
        Err(Error::device(format!(
            "running on {ranks} ranks needs MPI, which this build lacks; build halfpass with `--features mpi`"
        )))
    }

    /// This process's number, from 0. The first rank writes all files.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Waits for all ranks to end as well.
    pub fn leave(self) {
        #[cfg(feature = "mpi")]
        if self.link.is_some() {
            mpi::finish();
        }
    }

    /// Ends this process and all other ranks, whatever they are waiting for.
    pub fn abort(self, status: u8) -> ! {
        #[cfg(feature = "mpi")]
        if self.link.is_some() {
            mpi::abort(status);
        }
        exit(status.into())
    }

    /// Whether this is the rank that prints and writes.
    pub(crate) fn is_first(&self) -> bool {
        self.rank == 0
    }

    /// The cores that this rank has to itself, or 1.
    pub(crate) fn cores(&self) -> usize {
        (std::thread::available_parallelism().map_or(1, usize::from) / self.core_sharers).max(1)
    }

    /// Whether the other ranks may not know of this failure, so that nothing more can be exchanged with them.
    pub fn is_cut_off_by(&self, error: &Error) -> bool {
        self.size > 1 && !error.is_on_all_ranks
    }

    /// This rank's part of a batch's rows.
    pub(crate) fn slice<'a, T>(&self, rows: &'a [T]) -> &'a [T] {
        &rows[rows.len() * self.rank / self.size..rows.len() * (self.rank + 1) / self.size]
    }

    #[expect(unsafe_code, reason = "a link takes raw memory")]
    fn exchange<T: Pod>(&self, exchange: Exchange, dtype: DType, values: &mut [T]) -> Result<()> {
        assert_eq!(size_of::<T>(), dtype.size());
        let Some(link) = self.link.filter(|_| self.size > 1) else { return Ok(()) };
        // SAFETY: the slice is host memory of that many elements, borrowed until the exchange is over.
        unsafe { link.exchange(exchange, dtype, values.as_mut_ptr().cast(), values.len()) }
    }

    pub(crate) fn sum<const N: usize>(&self, mut values: [f64; N]) -> Result<[f64; N]> {
        self.exchange(Exchange::Sum, DType::Fp64, &mut values).map(|()| values)
    }

    /// For each value, whether all ranks have the same.
    pub(crate) fn are_equal(&self, values: &[i64]) -> Result<Vec<bool>> {
        let mut extremes: Vec<i64> = values.iter().flat_map(|&value| [value, !value]).collect();
        self.exchange(Exchange::Max, DType::Int64, &mut extremes)?;
        Ok(extremes.chunks(2).map(|pair| pair[0] == !pair[1]).collect())
    }

    pub(crate) fn any(&self, holds: bool) -> Result<bool> {
        Ok(self.sum([f64::from(holds)])?[0] > 0.0)
    }

    pub(crate) fn broadcast(&self, root: usize, bytes: &mut [u8]) -> Result<()> {
        self.exchange(Exchange::Broadcast(root), DType::Uint8, bytes)
    }

    /// The first rank's value.
    pub(crate) fn first<T: Pod>(&self, mut value: T) -> Result<T> {
        self.broadcast(0, bytemuck::bytes_of_mut(&mut value)).map(|()| value)
    }

    /// Every rank's small value, in order.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let garbled = |error| Error::device(format!("the ranks do not understand each other: {error}"));
        let own = serde_json::to_vec(value).map_err(garbled)?;
        let mut longest = [own.len() as i64];
        self.exchange(Exchange::Max, DType::Int64, &mut longest)?;
        // JSON has no byte below a space, and may end in any number of them.
        let width = longest[0] as usize;
        let mut all = vec![b' '; width * self.size];
        all[width * self.rank..][..own.len()].copy_from_slice(&own);
        self.exchange(Exchange::Max, DType::Uint8, &mut all)?;
        all.chunks(width).map(|text| serde_json::from_slice(text).map_err(garbled)).collect()
    }

    /// Fails on every rank if it has failed on any, with an error that says so.
    ///
    /// # Errors
    /// That of the first rank that failed.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        if self.size == 1 || !self.any(outcome.is_err())? {
            return outcome;
        }
        let messages = self.gather(&outcome.as_ref().err().map(|error| error.spelled(setting::marked)))?;
        let culprit = messages.iter().enumerate().find_map(|(rank, message)| Some((rank, message.as_ref()?)));
        let error = match (outcome, culprit) {
            (Err(own), Some((0, _))) => own,
            (_, Some((rank, message))) => Error::new(ErrorKind::Training, format!("rank {rank}: {message}")),
            (outcome, None) => return outcome,
        };
        Err(error.on_all_ranks())
    }

    /// Runs `work` on the first rank alone. The others wait for it, and fail if it does.
    pub(crate) fn on_first(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.agree(if self.is_first() { work() } else { Ok(()) })
    }

    /// Fails unless all ranks give the same description of each thing.
    pub(crate) fn require_same(&self, things: &[(&str, String)]) -> Result<()> {
        let all = self.gather(&Vec::from_iter(things.iter().map(|(_, text)| text.clone())))?;
        for (index, (thing, _)) in things.iter().enumerate() {
            if let Some(rank) = all.iter().position(|texts| texts.get(index) != all[0].get(index)) {
                let [first, other] = [0, rank].map(|rank| all[rank].get(index).map_or("", String::as_str));
                return Err(Error::data(format!(
                    "the ranks have different {thing}: {first} on rank 0, but {other} on rank {rank}; \
                     give all ranks the same files and settings"
                ))
                .on_all_ranks());
            }
        }
        Ok(())
    }
}

fn host_name() -> String {
    #[cfg(feature = "mpi")]
    return ::mpi::environment::processor_name().unwrap_or_default();
    #[cfg(not(feature = "mpi"))]
    String::new()
}
