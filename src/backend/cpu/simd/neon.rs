//! Vectors for 64-bit Arm, which always has NEON with fused multiply-add.

use std::arch::aarch64::*;
use std::mem::transmute;

use super::{Vector, WIDEST, Word, methods, operators};

#[derive(Clone, Copy)]
pub(crate) struct Neon(float32x4_t);

operators!(Neon: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);
operators!(Neon by int: BitAnd bitand vandq_u32, BitOr bitor vorrq_u32, BitXor bitxor veorq_u32);

impl Neon {
    #[inline(always)]
    fn int(self) -> uint32x4_t {
        // SAFETY: any bits are a valid vector.
        unsafe { transmute(self) }
    }

    #[inline(always)]
    fn doubles(self) -> float64x2_t {
        // SAFETY: as above.
        unsafe { transmute(self) }
    }
}

impl Vector for Neon {
    const LANES: usize = 4;

    methods! {
        bits(bits: u32) vdupq_n_u32(bits);
        iota() [0, 1, 2, 3_u32];
        sqrt(self) vsqrtq_f32(self.0);
        floor(self) vrndmq_f32(self.0);
        mul_add(self, by: Self, plus: Self) vfmaq_f32(plus.0, self.0, by.0);
        greater(self, other: Self) vbslq_f32(vcgtq_f32(self.0, other.0), self.0, other.0);
        lesser(self, other: Self) vbslq_f32(vcltq_f32(self.0, other.0), self.0, other.0);
        lt(self, other: Self) vcltq_f32(self.0, other.0);
        le(self, other: Self) vcleq_f32(self.0, other.0);
        eq(self, other: Self) vceqq_f32(self.0, other.0);
        ne(self, other: Self) vmvnq_u32(vceqq_f32(self.0, other.0));
        select(self, yes: Self, no: Self) vbslq_f32(self.int(), yes.0, no.0);
        int_add(self, other: Self) vaddq_u32(self.int(), other.int());
        int_sub(self, other: Self) vsubq_u32(self.int(), other.int());
        int_mul(self, other: Self) vmulq_u32(self.int(), other.int());
        int_lt(self, other: Self) vcltq_s32(vreinterpretq_s32_f32(self.0), vreinterpretq_s32_f32(other.0));
        int_to_float(self) vcvtq_f32_s32(vreinterpretq_s32_f32(self.0));
        shl(self, by: u32) vshlq_u32(self.int(), vdupq_n_s32(by as i32));
        shr(self, by: u32) vshlq_u32(self.int(), vdupq_n_s32(-(by as i32)));
        widen_fp16(self) vcvt_f32_f16(transmute(vmovn_u32(self.int())));
        narrow_fp16(self) vmovl_u16(transmute(vcvt_f16_f32(self.0)));
        exchange(self, distance: usize) if distance == 1 { vrev64q_f32(self.0) } else { vextq_f32::<2>(self.0, self.0) };
        splat_double(value: f64) vdupq_n_f64(value);
        mul_add_doubles(self, by: Self, plus: Self) vfmaq_f64(plus.doubles(), self.doubles(), by.doubles());
    }

    #[inline(always)]
    unsafe fn read<W: Word>(from: *const W) -> Self {
        // SAFETY: the caller vouches for four words.
        unsafe {
            Self(vreinterpretq_f32_u32(match size_of::<W>() {
                1 => {
                    vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(from.cast::<u32>().read_unaligned().into()))))
                }
                2 => vmovl_u16(vld1_u16(from.cast())),
                _ => vld1q_u32(from.cast()),
            }))
        }
    }

    #[inline(always)]
    unsafe fn write<W: Word>(self, to: *mut W) {
        // SAFETY: the caller vouches for four words.
        unsafe {
            let halves = vmovn_u32(self.int());
            match size_of::<W>() {
                1 => {
                    let bytes = vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves)));
                    to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(bytes));
                }
                2 => vst1_u16(to.cast(), halves),
                _ => vst1q_f32(to.cast(), self.0),
            }
        }
    }

    #[inline(always)]
    fn first(self) -> f32 {
        // SAFETY: every such processor has NEON.
        unsafe { vgetq_lane_f32::<0>(self.0) }
    }

    #[inline(always)]
    fn transpose(square: &mut [Self; WIDEST]) {
        // Two perfect shuffles of the rows rotate the row bits of an index into its column bits.
        for _ in 0..2 {
            let [a, b, c, d] = [square[0].0, square[1].0, square[2].0, square[3].0];
            // SAFETY: every such processor has NEON.
            let rows = unsafe { [vzip1q_f32(a, c), vzip2q_f32(a, c), vzip1q_f32(b, d), vzip2q_f32(b, d)] };
            square[..4].copy_from_slice(&rows.map(Self));
        }
    }
}
