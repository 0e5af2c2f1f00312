//! The kernels for one instruction set and dtype, behind function pointers, so that drivers are compiled once.

use super::pack::{self, Panels, Rounding, Source};
use super::panel::{self, Adjacent, Gemm};
#[cfg(target_arch = "x86_64")]
use super::words::Pairs;
use super::words::{Doubles, Singles, Words};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::simd;
use crate::ir::DType;

type NarrowGemm = unsafe fn(&Gemm) -> usize;

/// Its functions need the CPU to have the instruction set, and valid pointers in their arguments.
pub(crate) struct Engine {
    pub lanes: usize,
    /// The bytes in a word: one lane of a vector.
    pub word: usize,
    /// The inputs in a word: two for `vdpbf16ps`, else one.
    pub per_word: usize,
    /// For panels of one vector, of two, and so on.
    microkernels: &'static [unsafe fn(&Gemm)],
    /// For one vector, where steps and where rows are adjacent.
    narrow: Option<[NarrowGemm; 2]>,
    pub copy: unsafe fn(&Source, &Panels),
    pub transpose: unsafe fn(&Source, &Panels),
    pub round: unsafe fn(&Rounding),
}

/// Compiles the kernels for some words, with the tiles (height, short height, vectors) that fill the registers.
macro_rules! engine {
    ($words:ty, #[$features:meta], $(($height:literal, $short:literal, $vectors:literal)),*) => {{
        #[$features]
        unsafe fn multiply<const HEIGHT: usize, const SHORT: usize, const VECTORS: usize>(gemm: &Gemm) {
            // SAFETY: the caller's contract is the kernel's.
            unsafe { panel::multiply::<$words, HEIGHT, SHORT, VECTORS>(gemm) }
        }
        #[$features]
        unsafe fn copy(from: &Source, to: &Panels) {
            // SAFETY: as above.
            unsafe { pack::copy::<$words>(from, to) }
        }
        #[$features]
        unsafe fn transpose(from: &Source, to: &Panels) {
            // SAFETY: as above.
            unsafe { pack::transpose::<$words>(from, to) }
        }
        #[$features]
        unsafe fn round(job: &Rounding) {
            // SAFETY: as above.
            unsafe { pack::round::<$words>(job) }
        }
        Engine {
            lanes: <$words>::LANES,
            word: <$words>::BYTES,
            per_word: if <$words>::PAIRED { 2 } else { 1 },
            microkernels: &[$(multiply::<$height, $short, $vectors>),*],
            narrow: None,
            copy,
            transpose,
            round,
        }
    }};
}

static PORTABLE: [Engine; 2] = [
    engine!(Singles<simd::Portable>, #[inline(never)], (8, 2, 1), (4, 1, 2)),
    engine!(Doubles<simd::Portable>, #[inline(never)], (8, 2, 1), (4, 1, 2)),
];

#[cfg(target_arch = "aarch64")]
static NEON: [Engine; 2] = [
    engine!(Singles<simd::Neon>, #[inline(never)], (8, 4, 1), (8, 4, 2), (8, 4, 3), (6, 2, 4)),
    engine!(Doubles<simd::Neon>, #[inline(never)], (8, 4, 1), (8, 4, 2), (8, 4, 3), (6, 2, 4)),
];

#[cfg(target_arch = "x86_64")]
static AVX2: [Engine; 2] = [
    engine!(Singles<simd::Avx2>, #[target_feature(enable = "avx2,fma,f16c")], (8, 4, 1), (6, 2, 2)),
    engine!(Doubles<simd::Avx2>, #[target_feature(enable = "avx2,fma")], (8, 4, 1), (6, 2, 2)),
];

/// An engine of 16 lanes, which is wide enough for whole matmuls to have a single vector of columns.
#[cfg(target_arch = "x86_64")]
macro_rules! wide_engine {
    ($words:ty, #[$features:meta]) => {{
        #[$features]
        unsafe fn narrow<const ROWS: bool>(gemm: &Gemm) -> usize {
            // SAFETY: the caller's contract is the kernel's.
            unsafe { panel::multiply_narrow::<$words, ROWS>(gemm) }
        }
        Engine {
            narrow: Some([narrow::<false>, narrow::<true>]),
            ..engine!($words, #[$features], (8, 4, 1), (8, 4, 2), (8, 4, 3), (6, 2, 4))
        }
    }};
}

#[cfg(target_arch = "x86_64")]
static AVX512: [Engine; 2] = [
    wide_engine!(Singles<simd::Avx512>, #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]),
    engine!(Doubles<simd::Avx512>, #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")], (8, 4, 1), (8, 4, 2), (8, 4, 3), (6, 2, 4)),
];

#[cfg(target_arch = "x86_64")]
static AVX512_BF16: Engine =
    wide_engine!(Pairs, #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]);

impl Engine {
    /// The fastest engine for inputs of `dtype`.
    pub fn new(isa: Isa, dtype: DType) -> &'static Self {
        #[cfg(target_arch = "x86_64")]
        if isa == Isa::Avx512Bf16 && dtype == DType::Bf16 {
            return &AVX512_BF16;
        }
        Self::widening(isa, dtype)
    }

    /// An engine with one input in each word.
    pub fn widening(isa: Isa, dtype: DType) -> &'static Self {
        let engines = match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx512Bf16 => &AVX512,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => &AVX2,
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => &NEON,
            _ => &PORTABLE,
        };
        &engines[usize::from(dtype == DType::Fp64)]
    }

    pub fn vector_bytes(&self) -> usize {
        self.lanes * self.word
    }

    /// The width of the panels that `columns` are cut into, in whole vectors' worth of columns.
    pub fn panel_width(&self, columns: usize) -> usize {
        even_share(columns.div_ceil(self.lanes), self.microkernels.len()) * self.lanes
    }

    /// Whether elements of `dtype` that lie side by side are words as they stand.
    pub fn reads_in_place(&self, dtype: DType) -> bool {
        dtype.size() * self.per_word == self.word
    }

    pub unsafe fn multiply(&self, gemm: &Gemm) {
        let vectors = gemm.columns.div_ceil(self.lanes);
        // SAFETY: the caller's contract is the kernels'.
        unsafe {
            let done = match (self.narrow.filter(|_| vectors == 1), gemm.adjacent) {
                (Some([steps, _]), Adjacent::Steps) if gemm.steps.len().is_multiple_of(2) => steps(gemm),
                (Some([_, rows]), Adjacent::Rows) => rows(gemm),
                _ => return self.microkernels[vectors - 1](gemm),
            };
            self.microkernels[0](&Gemm { rows: &gemm.rows[done..], ..*gemm });
        }
    }
}

/// The size of the pieces when `total` is cut evenly into the fewest pieces of at most `limit`.
pub(crate) fn even_share(total: usize, limit: usize) -> usize {
    total.div_ceil(total.div_ceil(limit.max(1)).max(1)).max(1)
}
