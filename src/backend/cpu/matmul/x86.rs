//! The vector operations in AVX2 and AVX-512.

// SAFETY, for the whole file: each method is a few intrinsics under the contract of `Simd`, by which the CPU
// has the features and the pointers are valid for `count` elements. Masks keep accesses within those.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::simd::{Interleave, MAX_LANES, Simd, get, get_prefix, put_prefix, unroll, wrong_engine};
use crate::ir::{DType, non_float};

/// Selects the first `count` of up to 32 lanes.
#[inline(always)]
fn first(count: usize) -> u32 {
    if count >= 32 { u32::MAX } else { (1u32 << count).wrapping_sub(1) }
}

/// With `BF16`, inputs are pairs of bf16 for `vdpbf16ps`.
pub(super) struct Avx512Single<const BF16: bool>;

impl<const BF16: bool> Simd for Avx512Single<BF16> {
    type Word = f32;
    type Vector = __m512;
    const PAIRED: bool = BF16;

    #[inline(always)]
    unsafe fn splat(word: f32) -> __m512 {
        _mm512_set1_ps(word)
    }

    #[inline(always)]
    unsafe fn add(a: __m512, b: __m512) -> __m512 {
        _mm512_add_ps(a, b)
    }

    #[inline(always)]
    unsafe fn multiply_add(a: __m512, b: __m512, sum: __m512) -> __m512 {
        if BF16 {
            _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(b), transmute::<__m512, __m512bh>(a))
        } else {
            _mm512_fmadd_ps(a, b, sum)
        }
    }

    #[inline(always)]
    unsafe fn read(dtype: DType, from: *const u8, count: usize) -> __m512 {
        let mask = first(count);
        match dtype {
            DType::Bf16 if BF16 => _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(mask, from.cast())),
            DType::Bf16 => _mm512_castsi512_ps(_mm512_slli_epi32::<16>(spread(from, count))),
            DType::Fp16 if !BF16 => _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(mask as u16, from.cast())),
            DType::Fp32 => _mm512_maskz_loadu_ps(mask as u16, from.cast()),
            DType::Fp16 | DType::Fp64 | non_float!() => wrong_engine(),
        }
    }

    #[inline(always)]
    unsafe fn read_pairs(dtype: DType, from: *const u8, partner: Option<*const u8>, count: usize) -> __m512 {
        if !BF16 {
            return Self::read(dtype, from, count);
        }
        let low = spread(from, count);
        _mm512_castsi512_ps(match partner {
            Some(partner) => _mm512_or_si512(low, _mm512_slli_epi32::<16>(spread(partner, count))),
            None => low,
        })
    }

    #[inline(always)]
    unsafe fn write(dtype: DType, to: *mut u8, sums: __m512, count: usize) {
        let mask = first(count) as u16;
        let halves = match dtype {
            DType::Bf16 if BF16 => transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(sums)),
            DType::Bf16 => {
                let bits = _mm512_castps_si512(sums);
                let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
                let rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
                let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(sums, sums);
                let bits = _mm512_mask_or_epi32(rounded, nan, bits, _mm512_set1_epi32(0x40_0000));
                _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(bits))
            }
            DType::Fp16 if !BF16 => _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(sums),
            DType::Fp32 => return _mm512_mask_storeu_ps(to.cast(), mask, sums),
            DType::Fp16 | DType::Fp64 | non_float!() => wrong_engine(),
        };
        _mm256_mask_storeu_epi16(to.cast(), mask, halves);
    }

    #[inline(always)]
    unsafe fn transpose(square: &mut [__m512; MAX_LANES]) {
        // Four perfect shuffles of the rows rotate the row bits of an index into its column bits.
        let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
        unroll!(_ROUND in [0 1 2 3] < 4, {
            let rows = *square;
            unroll!(ROW in [0 1 2 3 4 5 6 7] < 8, {
                square[2 * ROW] = _mm512_permutex2var_ps(rows[ROW], low, rows[ROW + 8]);
                square[2 * ROW + 1] = _mm512_permutex2var_ps(rows[ROW], high, rows[ROW + 8]);
            });
        });
    }
}

impl<const BF16: bool> Interleave for Avx512Single<BF16> {
    #[inline(always)]
    unsafe fn splat_two(from: *const u8) -> __m512 {
        _mm512_castpd_ps(_mm512_set1_pd(get(from)))
    }

    #[inline(always)]
    unsafe fn interleave(first: __m512, second: __m512) -> [__m512; 2] {
        [_mm512_unpacklo_ps(first, second), _mm512_unpackhi_ps(first, second)]
    }

    #[inline(always)]
    unsafe fn deinterleave([low, high]: [__m512; 2]) -> [__m512; 2] {
        [_mm512_shuffle_ps::<0b10_00_10_00>(low, high), _mm512_shuffle_ps::<0b11_01_11_01>(low, high)]
    }
}

/// Up to 16 halves, each in the low bits of a lane.
#[inline(always)]
unsafe fn spread(from: *const u8, count: usize) -> __m512i {
    _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first(count) as u16, from.cast()))
}

pub(super) struct Avx512Double;

impl Simd for Avx512Double {
    type Word = f64;
    type Vector = __m512d;

    #[inline(always)]
    unsafe fn splat(word: f64) -> __m512d {
        _mm512_set1_pd(word)
    }

    #[inline(always)]
    unsafe fn add(a: __m512d, b: __m512d) -> __m512d {
        _mm512_add_pd(a, b)
    }

    #[inline(always)]
    unsafe fn multiply_add(a: __m512d, b: __m512d, sum: __m512d) -> __m512d {
        _mm512_fmadd_pd(a, b, sum)
    }

    #[inline(always)]
    unsafe fn read(_: DType, from: *const u8, count: usize) -> __m512d {
        _mm512_maskz_loadu_pd(first(count) as u8, from.cast())
    }

    #[inline(always)]
    unsafe fn write(_: DType, to: *mut u8, sums: __m512d, count: usize) {
        _mm512_mask_storeu_pd(to.cast(), first(count) as u8, sums);
    }
}

pub(super) struct Avx2Single;

impl Simd for Avx2Single {
    type Word = f32;
    type Vector = __m256;

    #[inline(always)]
    unsafe fn splat(word: f32) -> __m256 {
        _mm256_set1_ps(word)
    }

    #[inline(always)]
    unsafe fn add(a: __m256, b: __m256) -> __m256 {
        _mm256_add_ps(a, b)
    }

    #[inline(always)]
    unsafe fn multiply_add(a: __m256, b: __m256, sum: __m256) -> __m256 {
        _mm256_fmadd_ps(a, b, sum)
    }

    #[inline(always)]
    unsafe fn read(dtype: DType, from: *const u8, count: usize) -> __m256 {
        match dtype {
            DType::Fp16 => _mm256_cvtph_ps(get_prefix(from, 2 * count)),
            DType::Bf16 => {
                let halves = get_prefix(from, 2 * count);
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves)))
            }
            DType::Fp32 => get_prefix(from, 4 * count),
            DType::Fp64 | non_float!() => wrong_engine(),
        }
    }

    #[inline(always)]
    unsafe fn write(dtype: DType, to: *mut u8, sums: __m256, count: usize) {
        let halves = match dtype {
            DType::Fp16 => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(sums),
            DType::Bf16 => {
                let bits = _mm256_castps_si256(sums);
                let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
                let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
                let nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(sums, sums));
                let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x40_0000));
                let bits = _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, quiet, nan));
                _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256::<1>(bits))
            }
            DType::Fp32 => return put_prefix(to, sums, 4 * count),
            DType::Fp64 | non_float!() => wrong_engine(),
        };
        put_prefix(to, halves, 2 * count);
    }

    #[inline(always)]
    unsafe fn transpose(square: &mut [__m256; MAX_LANES]) {
        // Transposes the 4 x 4 quarters in place, then swaps the two that are off the diagonal.
        unroll!(_ROUND in [0 1] < 2, {
            let rows = *square;
            unroll!(PAIR in [0 1 2 3] < 4, {
                const ROW: usize = PAIR / 2 * 4 + PAIR % 2;
                square[2 * PAIR] = _mm256_unpacklo_ps(rows[ROW], rows[ROW + 2]);
                square[2 * PAIR + 1] = _mm256_unpackhi_ps(rows[ROW], rows[ROW + 2]);
            });
        });
        let rows = *square;
        unroll!(ROW in [0 1 2 3] < 4, {
            square[ROW] = _mm256_permute2f128_ps::<0x20>(rows[ROW], rows[ROW + 4]);
            square[ROW + 4] = _mm256_permute2f128_ps::<0x31>(rows[ROW], rows[ROW + 4]);
        });
    }
}

pub(super) struct Avx2Double;

impl Simd for Avx2Double {
    type Word = f64;
    type Vector = __m256d;

    #[inline(always)]
    unsafe fn splat(word: f64) -> __m256d {
        _mm256_set1_pd(word)
    }

    #[inline(always)]
    unsafe fn add(a: __m256d, b: __m256d) -> __m256d {
        _mm256_add_pd(a, b)
    }

    #[inline(always)]
    unsafe fn multiply_add(a: __m256d, b: __m256d, sum: __m256d) -> __m256d {
        _mm256_fmadd_pd(a, b, sum)
    }

    #[inline(always)]
    unsafe fn read(_: DType, from: *const u8, count: usize) -> __m256d {
        get_prefix(from, 8 * count)
    }

    #[inline(always)]
    unsafe fn write(_: DType, to: *mut u8, sums: __m256d, count: usize) {
        put_prefix(to, sums, 8 * count);
    }
}
