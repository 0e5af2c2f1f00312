//! Exchanges host memory through MPI.
//!
//! A reduction is an all-to-all, a local fold and an all-gather, a cache-sized round at a time. That moves the bytes
//! of a ring all-reduce, and unlike `MPI_Allreduce` it adds in the order of the ranks whatever the library, the
//! bucket size and the network, and adds half-precision numbers in fp32.

use std::sync::{Mutex, PoisonError};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use mpi::Threading;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, CommunicatorCollectives, Root};

use super::Communicator;
use crate::error::{Error, Result};
use crate::ir::DType;
use crate::kernel::Exchange;

/// What each rank folds in one round.
const PIECE_BYTES: usize = 512 << 10;
/// Up to this size every rank folds everything, which takes one call instead of two.
const SMALL_BYTES: usize = 2 << 10;
/// MPI counts in 32 bits.
const BROADCAST_BYTES: usize = 1 << 30;

pub(super) struct Mpi {
    pub rank: usize,
    pub size: usize,
    /// A piece from each rank, then their fold, aligned for any dtype. The lock also keeps calls to MPI apart.
    scratch: Mutex<Vec<u64>>,
}

impl Mpi {
    pub fn start() -> Result<&'static Self> {
        let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
            .ok_or_else(|| Error::device("MPI has been started already"))?;
        let (rank, size) = (universe.world().rank() as usize, universe.world().size() as usize);
        // Dropping it would wait for all ranks, which one that has failed must not do.
        std::mem::forget(universe);
        if threading < Threading::Serialized {
            return Err(Error::device(
                "this MPI library lacks MPI_THREAD_SERIALIZED; use one built with threads",
            ));
        }
        let scratch = Mutex::new(vec![0; (size + 1) * PIECE_BYTES / size_of::<u64>()]);
        Ok(Box::leak(Box::new(Self { rank, size, scratch })))
    }

    fn reduce(&self, exchange: Exchange, dtype: DType, data: &mut [u8], scratch: &mut [u8]) {
        let (world, ranks) = (SimpleCommunicator::world(), self.size);
        let (pieces, folded) = scratch.split_at_mut(ranks * PIECE_BYTES);
        let unit = ranks * dtype.size();
        let shared_out = if data.len() <= SMALL_BYTES { 0 } else { data.len() / unit * unit };
        let (bulk, rest) = data.split_at_mut(shared_out);
        for round in bulk.chunks_mut(ranks * PIECE_BYTES) {
            let (pieces, folded) = (&mut pieces[..round.len()], &mut folded[..round.len() / ranks]);
            world.all_to_all_into(&*round, pieces);
            fold(exchange, dtype, pieces, folded);
            world.all_gather_into(&*folded, round);
        }
        for round in rest.chunks_mut(PIECE_BYTES) {
            let (pieces, folded) = (&mut pieces[..round.len() * ranks], &mut folded[..round.len()]);
            world.all_gather_into(&*round, pieces);
            fold(exchange, dtype, pieces, folded);
            round.copy_from_slice(folded);
        }
    }
}

impl Communicator for Mpi {
    unsafe fn exchange(&self, exchange: Exchange, dtype: DType, data: *mut u8, len: usize) -> Result<()> {
        // SAFETY: the caller's conditions.
        let data = unsafe { std::slice::from_raw_parts_mut(data, len * dtype.size()) };
        let mut scratch = self.scratch.lock().unwrap_or_else(PoisonError::into_inner);
        match exchange {
            Exchange::Broadcast(root) if root >= self.size => {
                return Err(Error::program(format!(
                    "there is no rank {root} to broadcast from; lower `root`"
                )));
            }
            Exchange::Broadcast(root) => {
                let world = SimpleCommunicator::world();
                let root = world.process_at_rank(root as i32);
                data.chunks_mut(BROADCAST_BYTES).for_each(|part| root.broadcast_into(part));
            }
            _ => self.reduce(exchange, dtype, data, cast_slice_mut(&mut scratch)),
        }
        Ok(())
    }
}

pub(super) fn finish() {
    // SAFETY: MPI has been started, and nothing uses it afterwards.
    unsafe { mpi::ffi::MPI_Finalize() };
}

pub(super) fn abort(status: u8) -> ! {
    SimpleCommunicator::world().abort(status.into())
}

/// Joins the pieces, each as long as `out`, element by element and in order.
fn fold(exchange: Exchange, dtype: DType, pieces: &[u8], out: &mut [u8]) {
    match dtype {
        DType::Fp16 => fold_halves::<f16>(exchange, cast_slice(pieces), cast_slice_mut(out)),
        DType::Bf16 => fold_halves::<bf16>(exchange, cast_slice(pieces), cast_slice_mut(out)),
        DType::Fp32 => fold_as(exchange, pieces, out, |a: f32, b| a + b),
        DType::Fp64 => fold_as(exchange, pieces, out, |a: f64, b| a + b),
        DType::Int32 => fold_as(exchange, pieces, out, i32::wrapping_add),
        DType::Int64 => fold_as(exchange, pieces, out, i64::wrapping_add),
        DType::Uint8 | DType::Bool => fold_as(exchange, pieces, out, u8::wrapping_add),
    }
}

fn fold_as<T: Pod + PartialOrd>(exchange: Exchange, pieces: &[u8], out: &mut [u8], add: impl Fn(T, T) -> T) {
    let (first, others) = pieces.split_at(out.len());
    out.copy_from_slice(first);
    for piece in others.chunks(out.len()) {
        join(exchange, cast_slice_mut(out), cast_slice(piece), &add);
    }
}

fn fold_halves<T>(exchange: Exchange, pieces: &[T], out: &mut [T])
where
    [T]: HalfFloatSliceExt,
{
    const BLOCK: usize = 512;
    let (mut total, mut term, len) = ([0.0; BLOCK], [0.0; BLOCK], out.len());
    for (index, out) in out.chunks_mut(BLOCK).enumerate() {
        let (total, term) = (&mut total[..out.len()], &mut term[..out.len()]);
        pieces[index * BLOCK..][..out.len()].convert_to_f32_slice(total);
        for piece in pieces.chunks(len).skip(1) {
            piece[index * BLOCK..][..out.len()].convert_to_f32_slice(term);
            join(exchange, total, term, |a, b| a + b);
        }
        out.convert_from_f32_slice(total);
    }
}

fn join<T: Copy + PartialOrd>(exchange: Exchange, totals: &mut [T], terms: &[T], add: impl Fn(T, T) -> T) {
    let pairs = totals.iter_mut().zip(terms.iter().copied());
    if exchange == Exchange::Sum {
        return pairs.for_each(|(total, term)| *total = add(*total, term));
    }
    for (total, term) in pairs {
        let wins = if exchange == Exchange::Max { term > *total } else { term < *total };
        if wins {
            *total = term;
        }
    }
}
