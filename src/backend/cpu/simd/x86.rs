//! Vectors for AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Vector, WIDEST, Word, get, methods, operators, unroll};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(__m256);

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512);

operators!(Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);
operators!(Avx2: BitAnd bitand _mm256_and_ps, BitOr bitor _mm256_or_ps, BitXor bitxor _mm256_xor_ps);
operators!(Avx512: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);
operators!(Avx512: BitAnd bitand _mm512_and_ps, BitOr bitor _mm512_or_ps, BitXor bitxor _mm512_xor_ps);

impl Avx2 {
    #[inline(always)]
    fn int(self) -> __m256i {
        // SAFETY: any bits are a valid vector.
        unsafe { transmute(self) }
    }

    /// The lanes as 16-bit words, which they must fit.
    #[inline(always)]
    fn packed(self) -> __m128i {
        // SAFETY: the type is used only where AVX2 exists.
        unsafe {
            _mm_packus_epi32(_mm256_castsi256_si128(self.int()), _mm256_extracti128_si256::<1>(self.int()))
        }
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;

    methods! {
        bits(bits: u32) _mm256_set1_epi32(bits as i32);
        iota() [0, 1, 2, 3, 4, 5, 6, 7_u32];
        sqrt(self) _mm256_sqrt_ps(self.0);
        floor(self) _mm256_floor_ps(self.0);
        mul_add(self, by: Self, plus: Self) _mm256_fmadd_ps(self.0, by.0, plus.0);
        greater(self, other: Self) _mm256_max_ps(self.0, other.0);
        lesser(self, other: Self) _mm256_min_ps(self.0, other.0);
        lt(self, other: Self) _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0);
        le(self, other: Self) _mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0);
        eq(self, other: Self) _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0);
        ne(self, other: Self) _mm256_cmp_ps::<_CMP_NEQ_UQ>(self.0, other.0);
        select(self, yes: Self, no: Self) _mm256_blendv_ps(no.0, yes.0, self.0);
        int_add(self, other: Self) _mm256_add_epi32(self.int(), other.int());
        int_sub(self, other: Self) _mm256_sub_epi32(self.int(), other.int());
        int_mul(self, other: Self) _mm256_mullo_epi32(self.int(), other.int());
        int_lt(self, other: Self) _mm256_cmpgt_epi32(other.int(), self.int());
        int_to_float(self) _mm256_cvtepi32_ps(self.int());
        shl(self, by: u32) _mm256_sllv_epi32(self.int(), Self::bits(by).int());
        shr(self, by: u32) _mm256_srlv_epi32(self.int(), Self::bits(by).int());
        widen_fp16(self) _mm256_cvtph_ps(self.packed());
        narrow_fp16(self) _mm256_cvtepu16_epi32(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        exchange(self, distance: usize)
            _mm256_permutevar8x32_ps(self.0, (Self::iota() ^ Self::bits(distance as u32)).int());
        splat_double(value: f64) _mm256_set1_pd(value);
        mul_add_doubles(self, by: Self, plus: Self)
            _mm256_fmadd_pd(_mm256_castps_pd(self.0), _mm256_castps_pd(by.0), _mm256_castps_pd(plus.0));
    }

    #[inline(always)]
    fn transpose(square: &mut [Self; WIDEST]) {
        // Transposes the 4 x 4 quarters in place, then swaps the two that are off the diagonal.
        // SAFETY: the type is used only where AVX2 exists.
        unsafe {
            unroll!(_ROUND in [0 1] < 2, {
                let rows = *square;
                unroll!(PAIR in [0 1 2 3] < 4, {
                    const ROW: usize = PAIR / 2 * 4 + PAIR % 2;
                    square[2 * PAIR].0 = _mm256_unpacklo_ps(rows[ROW].0, rows[ROW + 2].0);
                    square[2 * PAIR + 1].0 = _mm256_unpackhi_ps(rows[ROW].0, rows[ROW + 2].0);
                });
            });
            let rows = *square;
            unroll!(ROW in [0 1 2 3] < 4, {
                square[ROW].0 = _mm256_permute2f128_ps::<0x20>(rows[ROW].0, rows[ROW + 4].0);
                square[ROW + 4].0 = _mm256_permute2f128_ps::<0x31>(rows[ROW].0, rows[ROW + 4].0);
            });
        }
    }

    #[inline(always)]
    unsafe fn read<W: Word>(from: *const W) -> Self {
        // SAFETY: the caller vouches for eight words.
        unsafe {
            Self(_mm256_castsi256_ps(match size_of::<W>() {
                1 => _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())),
                2 => _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())),
                _ => _mm256_loadu_si256(from.cast()),
            }))
        }
    }

    #[inline(always)]
    unsafe fn write<W: Word>(self, to: *mut W) {
        // SAFETY: the caller vouches for eight words.
        unsafe {
            match size_of::<W>() {
                1 => _mm_storel_epi64(to.cast(), _mm_packus_epi16(self.packed(), self.packed())),
                2 => _mm_storeu_si128(to.cast(), self.packed()),
                _ => _mm256_storeu_ps(to.cast(), self.0),
            }
        }
    }

    #[inline(always)]
    fn first(self) -> f32 {
        // SAFETY: the type is used only where AVX2 exists.
        unsafe { _mm256_cvtss_f32(self.0) }
    }
}

/// A mask of up to 32 lanes.
#[inline(always)]
fn first_lanes(count: usize) -> u32 {
    if count >= 32 { u32::MAX } else { (1_u32 << count).wrapping_sub(1) }
}

impl Avx512 {
    #[inline(always)]
    fn int(self) -> __m512i {
        // SAFETY: any bits are a valid vector.
        unsafe { transmute(self) }
    }

    /// Repeats the two adjacent lanes at `from`.
    #[inline(always)]
    pub unsafe fn splat_two(from: *const u8) -> Self {
        // SAFETY: the caller vouches for both lanes.
        Self::splat_double(unsafe { get(from) })
    }

    /// Puts each lane beside the same lane of `other`.
    #[inline(always)]
    pub fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: the type is used only where AVX-512 exists.
        unsafe { [Self(_mm512_unpacklo_ps(self.0, other.0)), Self(_mm512_unpackhi_ps(self.0, other.0))] }
    }

    /// Undoes `interleave`.
    #[inline(always)]
    pub fn deinterleave([Self(low), Self(high)]: [Self; 2]) -> [Self; 2] {
        // SAFETY: as above.
        unsafe {
            [
                Self(_mm512_shuffle_ps::<0b10_00_10_00>(low, high)),
                Self(_mm512_shuffle_ps::<0b11_01_11_01>(low, high)),
            ]
        }
    }

    /// Reads up to two 16-bit words for each lane; the rest is zero.
    #[inline(always)]
    pub unsafe fn read_halves(from: *const u16, count: usize) -> Self {
        // SAFETY: the caller vouches for `count` words, and the mask keeps to them.
        unsafe { Self(_mm512_castsi512_ps(_mm512_maskz_loadu_epi16(first_lanes(count), from.cast()))) }
    }

    /// Adds the products of the two bf16 in each lane to `sums`. The processor must have AVX-512 with bf16.
    #[inline(always)]
    pub unsafe fn dot_pairs(self, other: Self, sums: Self) -> Self {
        // SAFETY: the caller's condition.
        unsafe {
            Self(_mm512_dpbf16_ps(
                sums.0,
                transmute::<Self, __m512bh>(other),
                transmute::<Self, __m512bh>(self),
            ))
        }
    }

    /// Writes up to `count` lanes as bf16, flushing subnormals as `dot_pairs` does, and under its condition.
    #[inline(always)]
    pub unsafe fn write_flushed_bf16(self, to: *mut u16, count: usize) {
        // SAFETY: the caller vouches for the processor and for `count` words, and the mask keeps to them.
        unsafe {
            let halves = transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(self.0));
            _mm256_mask_storeu_epi16(to.cast(), first_lanes(count) as u16, halves);
        }
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;

    methods! {
        bits(bits: u32) _mm512_set1_epi32(bits as i32);
        iota() [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15_u32];
        sqrt(self) _mm512_sqrt_ps(self.0);
        floor(self) _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0);
        mul_add(self, by: Self, plus: Self) _mm512_fmadd_ps(self.0, by.0, plus.0);
        scale(self, power: Self) _mm512_scalef_ps(self.0, power.0);
        greater(self, other: Self) _mm512_max_ps(self.0, other.0);
        lesser(self, other: Self) _mm512_min_ps(self.0, other.0);
        lt(self, other: Self) _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0));
        le(self, other: Self) _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0));
        eq(self, other: Self) _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0));
        ne(self, other: Self) _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_NEQ_UQ>(self.0, other.0));
        select(self, yes: Self, no: Self) _mm512_mask_blend_ps(_mm512_movepi32_mask(self.int()), no.0, yes.0);
        int_add(self, other: Self) _mm512_add_epi32(self.int(), other.int());
        int_sub(self, other: Self) _mm512_sub_epi32(self.int(), other.int());
        int_mul(self, other: Self) _mm512_mullo_epi32(self.int(), other.int());
        int_lt(self, other: Self) _mm512_movm_epi32(_mm512_cmplt_epi32_mask(self.int(), other.int()));
        int_to_float(self) _mm512_cvtepi32_ps(self.int());
        shl(self, by: u32) _mm512_sllv_epi32(self.int(), Self::bits(by).int());
        shr(self, by: u32) _mm512_srlv_epi32(self.int(), Self::bits(by).int());
        widen_fp16(self) _mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.int()));
        narrow_fp16(self) _mm512_cvtepu16_epi32(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        exchange(self, distance: usize)
            _mm512_permutexvar_ps((Self::iota() ^ Self::bits(distance as u32)).int(), self.0);
        splat_double(value: f64) _mm512_set1_pd(value);
        mul_add_doubles(self, by: Self, plus: Self)
            _mm512_fmadd_pd(_mm512_castps_pd(self.0), _mm512_castps_pd(by.0), _mm512_castps_pd(plus.0));
    }

    #[inline(always)]
    fn transpose(square: &mut [Self; WIDEST]) {
        // Four perfect shuffles of the rows rotate the row bits of an index into its column bits.
        // SAFETY: the type is used only where AVX-512 exists.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            unroll!(_ROUND in [0 1 2 3] < 4, {
                let rows = *square;
                unroll!(ROW in [0 1 2 3 4 5 6 7] < 8, {
                    square[2 * ROW].0 = _mm512_permutex2var_ps(rows[ROW].0, low, rows[ROW + 8].0);
                    square[2 * ROW + 1].0 = _mm512_permutex2var_ps(rows[ROW].0, high, rows[ROW + 8].0);
                });
            });
        }
    }

    #[inline(always)]
    unsafe fn read<W: Word>(from: *const W) -> Self {
        // SAFETY: the caller vouches for sixteen words.
        unsafe {
            Self(_mm512_castsi512_ps(match size_of::<W>() {
                1 => _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())),
                2 => _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())),
                _ => _mm512_loadu_si512(from.cast()),
            }))
        }
    }

    #[inline(always)]
    unsafe fn write<W: Word>(self, to: *mut W) {
        // SAFETY: the caller vouches for sixteen words.
        unsafe {
            match size_of::<W>() {
                1 => _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(self.int())),
                2 => _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(self.int())),
                _ => _mm512_storeu_ps(to.cast(), self.0),
            }
        }
    }

    #[inline(always)]
    unsafe fn read_first<W: Word>(from: *const W, count: usize) -> Self {
        let mask = !(u16::MAX << count);
        // SAFETY: the caller vouches for `count` words, and the mask keeps to them.
        unsafe {
            Self(_mm512_castsi512_ps(match size_of::<W>() {
                1 => _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask, from.cast())),
                2 => _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from.cast())),
                _ => _mm512_maskz_loadu_epi32(mask, from.cast()),
            }))
        }
    }

    #[inline(always)]
    unsafe fn write_first<W: Word>(self, to: *mut W, count: usize) {
        let mask = !(u16::MAX << count);
        // SAFETY: as for `read_first`.
        unsafe {
            match size_of::<W>() {
                1 => _mm_mask_storeu_epi8(to.cast(), mask, _mm512_cvtepi32_epi8(self.int())),
                2 => _mm256_mask_storeu_epi16(to.cast(), mask, _mm512_cvtepi32_epi16(self.int())),
                _ => _mm512_mask_storeu_ps(to.cast(), mask, self.0),
            }
        }
    }

    #[inline(always)]
    fn first(self) -> f32 {
        // SAFETY: the type is used only where AVX-512 exists.
        unsafe { _mm512_cvtss_f32(self.0) }
    }
}
