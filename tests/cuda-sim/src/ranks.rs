//! Collectives between processes. Each rank posts its part as a file in a shared folder, and reads all of them.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::float::Format;
use crate::memory;
use crate::status::Fault;

/// After this long, a wait that the real library would never end is a fault.
const PATIENCE: Duration = Duration::from_secs(60);

/// One rank's end of a communicator.
pub struct Member {
    folder: PathBuf,
    pub rank: usize,
    pub size: usize,
    /// The number of collectives that it has run.
    turn: AtomicU64,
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
    pub fn new(folder: PathBuf, rank: usize, size: usize) -> Self {
        Self { folder, rank, size, turn: AtomicU64::new(0) }
    }

    /// What every rank has posted, once all have made the same `call`.
    pub fn meet(&self, call: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Fault> {
        let turn = self.turn.fetch_add(1, Ordering::Relaxed);
        let (header, draft) = (format!("{call}\n"), self.file("draft", self.rank));
        fs::write(&draft, [header.as_bytes(), bytes].concat())
            .and_then(|()| fs::rename(&draft, self.file(turn, self.rank)))
            .map_err(|error| Fault::undefined(format_args!("cannot post to the other ranks: {error}")))?;
        let part = |rank| {
            let posted = self.wait_for(turn, rank)?;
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

    /// The last rank to leave removes the folder.
    pub fn leave(&self) {
        let _ = fs::write(self.file("left", self.rank), []);
        if (0..self.size).all(|rank| self.file("left", rank).exists()) {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }

    fn wait_for(&self, turn: u64, rank: usize) -> Result<Vec<u8>, Fault> {
        let start = Instant::now();
        loop {
            let is_lost = self.file("left", rank).exists() || start.elapsed() > PATIENCE;
            match fs::read(self.file(turn, rank)) {
                Ok(posted) => return Ok(posted),
                Err(_) if is_lost => {
                    return Err(Fault::undefined(format_args!("rank {rank} never takes part")));
                }
                Err(_) => std::thread::sleep(Duration::from_micros(200)),
            }
        }
    }

    fn file(&self, stem: impl std::fmt::Display, rank: usize) -> PathBuf {
        self.folder.join(format!("{stem}.{rank}"))
    }
}

impl Collective {
    pub fn run(&self) -> Result<(), Fault> {
        let Self { member, action, element, count, from, to } = self;
        let len = count * element.bytes();
        let own = match action {
            Action::Broadcast(root) if *root != member.rank => Vec::new(),
            _ => memory::find(*from, len)?.read(<[u8]>::to_vec)?,
        };
        let mut parts = member.meet(&format!("{action:?} of {count} {element:?}"), &own)?;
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

    /// Like the real library, it rounds every partial sum to the element's type.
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
    fn a_mismatch_or_a_missing_rank_is_a_fault_and_not_a_hang() {
        let folder = std::env::temp_dir().join(format!("cuda-sim-test-{}", std::process::id()));
        fs::create_dir_all(&folder).unwrap();
        let [first, second] = [0, 1].map(|rank| Member::new(folder.clone(), rank, 2));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                second.meet("sum of 1", &[2]).unwrap();
                second.meet("sum of 3", &[]).unwrap_err();
                second.leave();
            });
            assert_eq!(first.meet("sum of 1", &[1]).unwrap(), [[1], [2]]);
            assert_eq!(
                first.meet("sum of 2", &[]).unwrap_err().message,
                "`sum of 2` meets `sum of 3` on rank 1"
            );
            assert_eq!(first.meet("sum of 1", &[1]).unwrap_err().message, "rank 1 never takes part");
        });
        first.leave();
        assert!(!folder.exists());
    }
}
