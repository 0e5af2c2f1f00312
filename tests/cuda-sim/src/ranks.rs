//! Collectives between processes. Each rank posts its part as a file in a shared folder, and reads all of them.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::float::Format;
use crate::memory;
use crate::settings::SETTINGS;
use crate::status::Fault;

/// After this long, a rank that has not joined is a fault.
const PATIENCE: Duration = Duration::from_secs(60);

/// One rank's end of a communicator.
pub struct Member {
    folder: PathBuf,
    pub rank: usize,
    pub size: usize,
    /// Joining is turn 0, and each collective one more.
    turn: AtomicU64,
    /// Locked for as long as the process lives.
    _alive: File,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Sum,
    Max,
    Min,
    Broadcast(usize),
}

#[derive(Clone, Copy, Debug)]
pub enum Element {
    U8,
    I32,
    I64,
    Float(Format),
}

pub struct Collective {
    pub member: Arc<Member>,
    pub action: Action,
    pub element: Element,
    pub count: usize,
    pub from: u64,
    pub to: u64,
}

impl Member {
    /// Returns once all ranks have joined.
    pub fn join(folder: PathBuf, rank: usize, size: usize) -> Result<Self, Fault> {
        let alive = File::create(folder.join(format!("alive.{rank}")));
        let _alive = alive.and_then(|file| file.lock().map(|()| file)).map_err(unposted)?;
        let member = Self { folder, rank, size, turn: AtomicU64::new(0), _alive };
        let (call, start) = (format!("a communicator of {size}"), Instant::now());
        member.post(&call, &[])?;
        while member.absent().next().is_some() && start.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_micros(200));
        }
        member.collect(&call).map(|_| member)
    }

    /// The last rank to leave removes the folder.
    pub fn leave(&self) {
        let _ = fs::write(self.file("left", self.rank), []);
        if (0..self.size).all(|rank| self.file("left", rank).exists()) {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }

    /// Whether it waits for a rank that has left or died.
    pub fn is_deserted(&self) -> bool {
        let is_dead =
            |rank| File::open(self.file("alive", rank)).is_ok_and(|file| file.try_lock_shared().is_ok());
        // A rank may post and then leave, so its part is looked for afterwards.
        let gone = Vec::from_iter((0..self.size).filter(|&rank| self.has_left(rank) || is_dead(rank)));
        self.has_posted(self.rank) && self.absent().any(|rank| gone.contains(&rank))
    }

    fn has_left(&self, rank: usize) -> bool {
        self.file("left", rank).exists() || !self.folder.exists()
    }

    fn turn(&self) -> u64 {
        self.turn.load(Ordering::Relaxed)
    }

    fn has_posted(&self, rank: usize) -> bool {
        self.file(self.turn(), rank).exists()
    }

    fn absent(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| !self.has_posted(rank))
    }

    fn post(&self, call: &str, bytes: &[u8]) -> Result<(), Fault> {
        let draft = self.file("draft", self.rank);
        fs::write(&draft, [call.as_bytes(), b"\n", bytes].concat())
            .and_then(|()| fs::rename(&draft, self.file(self.turn(), self.rank)))
            .map_err(unposted)
    }

    /// What every rank has posted, if all have made the same `call`. It ends the turn.
    fn collect(&self, call: &str) -> Result<Vec<Vec<u8>>, Fault> {
        let (turn, header) = (self.turn.fetch_add(1, Ordering::Relaxed), format!("{call}\n"));
        let part = |rank| {
            let posted = fs::read(self.file(turn, rank))
                .map_err(|_| Fault::undefined(format_args!("rank {rank} never takes part")))?;
            posted.strip_prefix(header.as_bytes()).map(<[u8]>::to_vec).ok_or_else(|| {
                let theirs = posted.split(|&byte| byte == b'\n').next().map(String::from_utf8_lossy);
                Fault::undefined(format_args!(
                    "`{call}` meets `{}` on rank {rank}",
                    theirs.unwrap_or_default()
                ))
            })
        };
        let parts = (0..self.size).map(part).collect::<Result<_, _>>()?;
        // Whoever has posted for this turn has read all of the one before.
        let _ = fs::remove_file(self.file(turn.wrapping_sub(1), self.rank));
        Ok(parts)
    }

    fn file(&self, stem: impl std::fmt::Display, rank: usize) -> PathBuf {
        self.folder.join(format!("{stem}.{rank}"))
    }
}

fn unposted(error: std::io::Error) -> Fault {
    Fault::undefined(format_args!("cannot post to the other ranks: {error}"))
}

impl Collective {
    /// Posts this rank's part, and says whether another's is still missing. Only an abort ends that wait.
    pub fn must_wait(&self) -> bool {
        let member = &self.member;
        if SETTINGS.records {
            return false;
        }
        if member.turn() == SETTINGS.nccl_die {
            std::process::exit(9);
        }
        let is_stalled = member.turn() == SETTINGS.nccl_stall;
        !member.has_left(member.rank)
            && (is_stalled || self.post().is_ok() && member.absent().next().is_some())
    }

    fn call(&self) -> String {
        format!("{:?} of {} {:?}", self.action, self.count, self.element)
    }

    fn post(&self) -> Result<(), Fault> {
        let Self { member, action, element, count, from, .. } = self;
        let own = match action {
            _ if member.has_posted(member.rank) => return Ok(()),
            Action::Broadcast(root) if *root != member.rank => Vec::new(),
            _ => memory::find(*from, count * element.bytes())?.read(<[u8]>::to_vec)?,
        };
        member.post(&self.call(), &own)
    }

    /// One that was aborted ends as if all were well, and leaves its output as it was.
    pub fn run(&self) -> Result<(), Fault> {
        let Self { member, action, element, count, to, .. } = self;
        if member.has_left(member.rank) {
            return Ok(());
        }
        self.post()?;
        let (len, mut parts) = (count * element.bytes(), member.collect(&self.call())?);
        let mut result = parts.remove(if let Action::Broadcast(root) = action { *root } else { 0 });
        for part in parts {
            for (total, term) in result.chunks_mut(element.bytes()).zip(part.chunks(element.bytes())) {
                let joined = element.join(*action, bits(total), bits(term));
                total.copy_from_slice(&joined.to_le_bytes()[..element.bytes()]);
            }
        }
        memory::find(*to, len)?.write(|to| to.copy_from_slice(&result));
        Ok(())
    }
}

impl Element {
    fn bytes(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::I32 => 4,
            Self::I64 => 8,
            Self::Float(format) => format.bytes(),
        }
    }

    /// Like the real library, it rounds every partial sum to the element's type, and its extremes drop a NaN.
    fn join(self, action: Action, a: u64, b: u64) -> u64 {
        let is_less = match self {
            Self::U8 => a < b,
            Self::I32 => (a as i32) < b as i32,
            Self::I64 => (a as i64) < b as i64,
            Self::Float(format) => format.decode(a) < format.decode(b),
        };
        match (action, self) {
            (Action::Sum, Self::Float(format)) => format.nearest_bits(format.decode(a) + format.decode(b)),
            (Action::Sum, _) => a.wrapping_add(b),
            (_, Self::Float(format)) if format.decode(a).is_nan() => b,
            (_, Self::Float(format)) if format.decode(b).is_nan() => a,
            _ if is_less == (action == Action::Max) => b,
            _ => a,
        }
    }
}

fn bits(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mismatch_is_a_fault_and_a_dead_rank_is_told_from_a_slow_one() {
        let folder = std::env::temp_dir().join(format!("cuda-sim-test-{}", std::process::id()));
        fs::create_dir_all(&folder).unwrap();
        let [first, second] = std::thread::scope(|scope| {
            let folder = &folder;
            let joining =
                [0, 1].map(|rank| scope.spawn(move || Member::join(folder.clone(), rank, 2).unwrap()));
            joining.map(|thread| thread.join().unwrap())
        });
        first.post("sum of 1", &[1]).unwrap();
        assert!(first.absent().eq([1]) && !first.is_deserted());
        second.post("sum of 1", &[2]).unwrap();
        for member in [&first, &second] {
            assert_eq!(member.collect("sum of 1").unwrap(), [[1], [2]]);
        }
        first.post("sum of 2", &[]).unwrap();
        second.post("sum of 3", &[]).unwrap();
        drop(second);
        assert!(!first.is_deserted());
        assert_eq!(first.collect("sum of 2").unwrap_err().message, "`sum of 2` meets `sum of 3` on rank 1");
        first.post("sum of 1", &[1]).unwrap();
        assert!(first.is_deserted());
        fs::remove_dir_all(folder).unwrap();
    }

    #[test]
    fn extremes_drop_a_nan_on_either_side() {
        let (nan, one) = (f32::NAN.to_bits().into(), 1f32.to_bits().into());
        for action in [Action::Max, Action::Min] {
            let join = |a, b| Element::Float(Format::F32).join(action, a, b);
            assert_eq!([join(nan, one), join(one, nan)], [one; 2]);
        }
    }
}
