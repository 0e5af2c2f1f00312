//! Four lanes in plain Rust, which the compiler maps to whatever vectors the target always has.

use half::f16;

use super::{Vector, Word};

#[derive(Clone, Copy)]
pub(crate) struct Portable([u32; 4]);

/// A vector from an expression of the lane number, unrolled so that it needs no optimiser.
macro_rules! lanes {
    (|$lane:ident| $value:expr) => {
        lanes!($lane, $value, 0, 1, 2, 3)
    };
    ($lane:ident, $value:expr, $($number:literal),*) => {
        Portable([$({
            let $lane: usize = $number;
            $value
        }),*])
    };
}

/// Methods of two vectors, from an expression of two lanes seen as `$ty`.
macro_rules! pairwise {
    ($ty:ty: $($name:ident |$a:ident, $b:ident| $value:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            lanes!(|lane| {
                let $a = <$ty>::from_ne_bytes(self.0[lane].to_ne_bytes());
                let $b = <$ty>::from_ne_bytes(other.0[lane].to_ne_bytes());
                u32::from_ne_bytes($value.to_ne_bytes())
            })
        }
    )*};
}

macro_rules! operators {
    ($($trait:ident $name:ident $ty:ident $operator:tt),*) => {$(
        impl std::ops::$trait for Portable {
            type Output = Self;
            pairwise!($ty: $name |a, b| a $operator b;);
        }
    )*};
}

operators!(Add add f32 +, Sub sub f32 -, Mul mul f32 *, Div div f32 /);
operators!(BitAnd bitand u32 &, BitOr bitor u32 |, BitXor bitxor u32 ^);

#[inline(always)]
fn mask(holds: bool) -> u32 {
    u32::from(holds).wrapping_neg()
}

impl Vector for Portable {
    const LANES: usize = 4;

    pairwise! { f32:
        greater |a, b| if a > b { a } else { b };
        lesser |a, b| if a < b { a } else { b };
        lt |a, b| mask(a < b);
        le |a, b| mask(a <= b);
        eq |a, b| mask(a == b);
        ne |a, b| mask(a != b);
    }

    pairwise! { i32:
        int_add |a, b| a.wrapping_add(b);
        int_sub |a, b| a.wrapping_sub(b);
        int_mul |a, b| a.wrapping_mul(b);
        int_lt |a, b| mask(a < b);
    }

    #[inline(always)]
    fn bits(bits: u32) -> Self {
        Self([bits; 4])
    }

    #[inline(always)]
    fn iota() -> Self {
        Self([0, 1, 2, 3])
    }

    #[inline(always)]
    unsafe fn read<W: Word>(from: *const W) -> Self {
        // SAFETY: the caller vouches for four words.
        let words = unsafe { *from.cast::<[W; 4]>() };
        lanes!(|lane| words[lane].into())
    }

    #[inline(always)]
    unsafe fn write<W: Word>(self, to: *mut W) {
        let [a, b, c, d] = self.0;
        // SAFETY: the caller vouches for four words.
        unsafe { *to.cast() = [W::truncate(a), W::truncate(b), W::truncate(c), W::truncate(d)] }
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        lanes!(|lane| f32::from_bits(self.0[lane]).sqrt().to_bits())
    }

    #[inline(always)]
    fn floor(self) -> Self {
        lanes!(|lane| f32::from_bits(self.0[lane]).floor().to_bits())
    }

    #[inline(always)]
    fn mul_add(self, by: Self, plus: Self) -> Self {
        self * by + plus
    }

    #[inline(always)]
    fn select(self, yes: Self, no: Self) -> Self {
        no ^ (self & (yes ^ no))
    }

    #[inline(always)]
    fn int_to_float(self) -> Self {
        lanes!(|lane| (self.0[lane] as i32 as f32).to_bits())
    }

    #[inline(always)]
    fn shl(self, by: u32) -> Self {
        lanes!(|lane| self.0[lane] << by)
    }

    #[inline(always)]
    fn shr(self, by: u32) -> Self {
        lanes!(|lane| self.0[lane] >> by)
    }

    #[inline]
    fn widen_fp16(self) -> Self {
        lanes!(|lane| f16::from_bits(self.0[lane] as u16).to_f32().to_bits())
    }

    #[inline]
    fn narrow_fp16(self) -> Self {
        lanes!(|lane| f16::from_f32(f32::from_bits(self.0[lane])).to_bits().into())
    }

    #[inline(always)]
    fn exchange(self, distance: usize) -> Self {
        lanes!(|lane| self.0[lane ^ distance])
    }

    #[inline(always)]
    fn first(self) -> f32 {
        f32::from_bits(self.0[0])
    }

    #[inline(always)]
    fn splat_double(value: f64) -> Self {
        Self(bytemuck::cast([value; 2]))
    }

    #[inline(always)]
    fn mul_add_doubles(self, by: Self, plus: Self) -> Self {
        let (a, b, c): ([f64; 2], [f64; 2], [f64; 2]) =
            (bytemuck::cast(self.0), bytemuck::cast(by.0), bytemuck::cast(plus.0));
        Self(bytemuck::cast([a[0] * b[0] + c[0], a[1] * b[1] + c[1]]))
    }
}
