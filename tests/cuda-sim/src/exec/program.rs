//! A kernel in the form that the interpreter runs: no names, and every operand a register.

use std::ops::Range;
use std::sync::Arc;

use super::lanes::LaneOp;
use crate::float::Format;
use crate::ptx::{Space, Type};

/// An index into a warp's registers.
pub type Reg = u32;
/// Always holds zero.
pub const ZERO: Reg = 0;
/// Takes results that nobody wants.
pub const SINK: Reg = 1;
pub const CARRY: Reg = 2;
pub const RESERVED_REGISTERS: Reg = 3;

/// Shared variable `n` starts at address `(n + 1) << SHARED_SHIFT`, so that an overrun cannot reach the next.
pub const SHARED_SHIFT: u32 = 20;

/// Where the generic address space maps another space. Global addresses are generic already.
pub fn window(space: Space) -> u64 {
    match space {
        Space::Generic | Space::Global => 0,
        Space::Shared => 1 << 32,
        Space::Local => 2 << 32,
        Space::Param => 3 << 32,
    }
}

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub code: Vec<Step>,
    /// The module's PTX, and the part of it that each step came from.
    pub text: Arc<str>,
    pub origins: Vec<Range<usize>>,
    pub registers: Reg,
    pub constants: Vec<(Reg, u64)>,
    pub specials: Vec<(Reg, Special)>,
    pub parameters: Vec<Range<usize>>,
    /// Where each shared variable lies. An empty range stands for the dynamic shared memory.
    pub shared: Vec<Range<usize>>,
    pub shared_bytes: usize,
    /// The narrowest access that may reach shared memory, which is how finely races are tracked there.
    pub shared_granule: usize,
    pub local_bytes: usize,
    /// A kernel with fences orders its blocks by hand, which the race check cannot follow.
    pub has_fence: bool,
    pub max_threads: Option<u32>,
    pub required_block: Option<[u32; 3]>,
}

impl Kernel {
    pub fn parameter_bytes(&self) -> usize {
        self.parameters.last().map_or(0, |last| last.end)
    }
}

pub struct Step {
    pub op: Op,
    /// The predicate register, and the value it must have.
    pub guard: Option<(Reg, bool)>,
    pub destination: Reg,
    pub sources: [Reg; 3],
}

pub enum Op {
    Lanes(LaneOp),
    Access(Box<Access>),
    Branch(usize),
    BranchTable(Box<[usize]>),
    Barrier(Option<Vote>),
    /// Waits for the lanes named in register `members`. `flag` is a second destination.
    Collective {
        kind: Collective,
        members: Reg,
        flag: Reg,
    },
    /// Waits for the whole warp.
    Matrix(Box<Matrix>),
    AsyncCopy(Box<AsyncCopy>),
    ActiveMask,
    Exit,
    Trap,
}

/// Its address is the step's first source plus `offset`.
pub struct Access {
    pub kind: AccessKind,
    pub space: Space,
    pub ty: Type,
    pub offset: u64,
    /// One register for each element of the vector.
    pub values: Vec<Reg>,
    /// Volatile or ordered, and so exempt from the race check.
    pub may_race: bool,
}

pub enum AccessKind {
    Load,
    Store,
    /// Makes the new value from the old one and the step's other two sources.
    Atomic(Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>),
}

pub enum Matrix {
    /// `ldmatrix`. A row's address is the step's first source plus `offset`.
    Load {
        offset: u64,
        tiles: Vec<Reg>,
        transposes: bool,
    },
    Multiply(Mma),
}

/// `d = a * b + c`. For every eight of `k`, `b` has one tile and `a` has an upper and a lower one.
pub struct Mma {
    pub format: Format,
    pub a: Vec<Reg>,
    pub b: Vec<Reg>,
    pub c: Vec<Reg>,
    pub d: Vec<Reg>,
}

pub enum AsyncCopy {
    /// The step's sources are the destination and the source, less these offsets, and the bytes to read.
    Start {
        offsets: [u64; 2],
        len: usize,
    },
    Commit,
    /// Waits for every committed group but the latest few.
    Wait {
        spared_groups: u32,
    },
}

#[derive(Clone, Copy)]
pub enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    /// A function of the thread's linear index in its block.
    Linear(fn(u64) -> u64),
    DynamicSharedBytes,
}

#[derive(Clone, Copy)]
pub enum Vote {
    All,
    Any,
    Uniform,
    Count,
}

impl Vote {
    pub fn result(self, ayes: u32, voters: u32) -> u64 {
        match self {
            Self::All => (ayes == voters).into(),
            Self::Any => (ayes > 0).into(),
            Self::Uniform => (ayes == 0 || ayes == voters).into(),
            Self::Count => ayes.into(),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Collective {
    Sync,
    Shuffle(Shuffle),
    Vote(Vote),
    Ballot,
    MatchAny(Type),
    Reduce(Type, fn(i128, i128) -> i128),
}

#[derive(Clone, Copy)]
pub enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}
