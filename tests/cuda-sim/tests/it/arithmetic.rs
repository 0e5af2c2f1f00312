//! C expressions, compiled for each architecture and compared with Rust's results.

use half::{bf16, f16};

use crate::support::{Gpu, on_each_architecture, random, shape};

const PRELUDE: &str = r#"
typedef unsigned char u8; typedef signed char i8; typedef unsigned short u16; typedef short i16;
typedef unsigned u32; typedef int i32; typedef unsigned long long u64; typedef long long i64;
typedef float f32; typedef double f64;
template <class T> __device__ T from(u64 bits) { T value; memcpy(&value, &bits, sizeof value); return value; }
template <class T> __device__ u64 to(T value) { u64 bits = 0; memcpy(&bits, &value, sizeof value); return bits; }
#define ASM(T, text, result, ...) [&] { T r; asm(text ";" : result(r) : __VA_ARGS__); return r; }()
"#;

trait Value: Copy {
    fn from_raw(bits: u64) -> Self;
    /// Whether the bits hold this value, or a float within `ulps` of it.
    fn agrees(self, bits: u64, ulps: u64) -> bool;
}

macro_rules! values {
    ($($integer:ty),*; $($float:ty),*) => {
        $(impl Value for $integer {
            fn from_raw(bits: u64) -> Self {
                bits as Self
            }

            fn agrees(self, bits: u64, _: u64) -> bool {
                self == bits as Self
            }
        })*
        $(impl Value for $float {
            fn from_raw(bits: u64) -> Self {
                Self::from_bits(bits as _)
            }

            fn agrees(self, bits: u64, ulps: u64) -> bool {
                let nans = [self, Self::from_raw(bits)].map(Self::is_nan);
                nans == [true; 2] || nans == [false; 2] && u64::from(self.to_bits()).abs_diff(bits) <= ulps
            }
        })*
    };
}

values!(u8, i8, u16, i16, u32, i32, u64, i64; f16, bf16, f32, f64);

struct Case {
    ty: &'static str,
    expression: &'static str,
    check: fn([u64; 3], u64) -> bool,
}

/// Pairs C expressions of `a`, `b` and `c` with Rust ones, for each of the listed types.
macro_rules! cases {
    ([$($ty:ident),*] $ulps:literal $names:tt $table:tt) => {
        [$(cases!(@one $ty $ulps $names $table)),*].into_iter().flatten()
    };
    (@one $ty:ident $ulps:literal ($a:ident, $b:ident, $c:ident) {$($c_text:literal => $rust:expr,)*}) => {
        vec![$(Case {
            ty: stringify!($ty),
            expression: $c_text,
            check: |inputs, result| {
                #[allow(unused_variables)]
                let [$a, $b, $c] = inputs.map($ty::from_raw);
                Value::agrees($rust, result, $ulps)
            },
        }),*]
    };
}

/// Every pair of edge values, then random ones.
fn inputs(edges: &[u64], mut sample: impl Iterator<Item = u64>) -> Vec<[u64; 3]> {
    let mut next = || sample.next().unwrap();
    let pairs = edges.iter().flat_map(|&a| edges.iter().map(move |&b| (a, b)));
    let mut inputs: Vec<_> = pairs.map(|(a, b)| [a, b, next()]).collect();
    inputs.resize_with(2048, || [next(), next(), next()]);
    inputs
}

fn integers() -> Vec<[u64; 3]> {
    let edges =
        [0, 1, 2, 31, 32, 0x80, 0x8000, 0x7fff_ffff, 1 << 31, 0xffff_ffff, 1 << 63, u64::MAX >> 1, u64::MAX];
    inputs(&edges, random(1).map(|bits| (bits as i64 >> (bits % 3 * 23)) as u64))
}

/// Edge values, values of every magnitude, and values near one.
fn floats(encode: fn(f64) -> u64) -> Vec<[u64; 3]> {
    let edges =
        [0.0, 0.5, 1.0, 2.5, 3e-8, 1e-40, 1e-310, 2049.0, 65520.0, 88.8, 3e9, 1e30, f64::INFINITY, f64::NAN];
    let edges: Vec<_> = edges.into_iter().flat_map(|edge| [encode(edge), encode(-edge)]).collect();
    let moderate = move |bits: u64| encode(bits as i64 as f64 / 2f64.powi(58 + (bits % 11) as i32));
    inputs(&edges, random(2).map(|bits| if bits % 5 == 0 { bits } else { moderate(bits) }))
}

fn singles() -> Vec<[u64; 3]> {
    floats(|value| (value as f32).to_bits().into())
}

fn check(cases: impl Iterator<Item = Case>, inputs: &[[u64; 3]]) {
    let cases: Vec<_> = cases.collect();
    let mut source = format!("{PRELUDE} extern \"C\" __global__ void k(const u64* in, u64* out) {{\n");
    source += "int i = blockIdx.x * blockDim.x + threadIdx.x; in += 3 * i; out += i;\n";
    for Case { ty, expression, .. } in &cases {
        source +=
            &format!("{{ typedef {ty} T; T a = from<T>(in[0]), b = from<T>(in[1]), c = from<T>(in[2]);");
        source += &format!("*out = to({expression}); out += {}; }}\n", inputs.len());
    }
    let gpu = Gpu::new();
    let (kernel, output) = (gpu.kernel(&(source + "}")), gpu.unwritten(cases.len() * inputs.len()));
    gpu.launch(&kernel, shape(inputs.len() as u32 / 64, 64), &[&gpu.upload(inputs.as_flattened()), &output])
        .unwrap();
    let mut failures = Vec::new();
    for (case, results) in cases.iter().zip(gpu.download(&output).chunks(inputs.len())) {
        if let Some((input, result)) =
            inputs.iter().zip(results).find(|&(&input, &result)| !(case.check)(input, result))
        {
            failures.push(format!("{} `{}` of {input:x?} gave {result:x}", case.ty, case.expression));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs CUDA"]
#[allow(clippy::unnecessary_cast, clippy::manual_checked_ops, reason = "one table serves every type")]
fn integer_operators_match_rust() {
    on_each_architecture(|| {
        let all = cases!([u8, i8, u16, i16, u32, i32, u64, i64] 0 (a, b, c) {
            "T((u64)a * b + c)" => a.wrapping_mul(b).wrapping_add(c),
            "T((u64)a - b)" => a.wrapping_sub(b),
            "T(b > 0 ? a / b : 0)" => if b > 0 { a / b } else { 0 },
            "T(b > 0 ? a % b : 0)" => if b > 0 { a % b } else { 0 },
            "T(a / 7 + a % 10)" => a / 7 + a % 10,
            "T(a & ~b | b ^ c)" => a & !b | b ^ c,
            "T((u64)a << (b & 7))" => a << (b & 7),
            "T(a >> (b & 7))" => a >> (b & 7),
            "T(a >> 2 & 15)" => a >> 2 & 15,
            "T(a < b ? a : b)" => a.min(b),
            "T(a > b ? a : b)" => a.max(b),
            "u8((a <= b) != (b == c) && !(a >= c))" => u8::from((a <= b) != (b == c) && a < c),
            "(i64)a" => a as i64,
            "(i64)(i8)a" => a as i8 as i64,
            "(f32)a" => a as f32,
            "(f64)a" => a as f64,
        });
        check(all, &integers());
    });
}

#[test]
#[ignore = "needs CUDA"]
fn integer_intrinsics_match_rust() {
    on_each_architecture(|| {
        let words = cases!([u32] 0 (a, b, c) {
            "__umulhi(a, b)" => ((u64::from(a) * u64::from(b)) >> 32) as u32,
            "__mulhi(a, b)" => ((i64::from(a as i32) * i64::from(b as i32)) >> 32) as i32,
            "(i64)(i32)a * (i32)b + c" => i64::from(a as i32) * i64::from(b as i32) + i64::from(c),
            "__clz(a)" => a.leading_zeros(),
            "__ffs(a)" => (a.trailing_zeros() + 1) % 33,
            "__popc(a)" => a.count_ones(),
            "__brev(a)" => a.reverse_bits(),
            "abs((i32)a)" => (a as i32).wrapping_abs(),
            "__vadd2(a, b)" => a.wrapping_add(b) & 0xffff | ((a >> 16) + (b >> 16)) << 16,
            "__usad(a, b, c)" => a.abs_diff(b).wrapping_add(c),
            "__umul24(a, b)" => (a & 0xff_ffff).wrapping_mul(b & 0xff_ffff),
            "__funnelshift_l(a, a, b)" => a.rotate_left(b),
            "__funnelshift_rc(a, 0, b)" => a.unbounded_shr(b),
            "__byte_perm(a, b, 0x5410)" => b << 16 | a & 0xffff,
            "__byte_perm(a, b, 0x0123)" => a.swap_bytes(),
            r#"ASM(u32, "lop3.b32 %0, %1, %2, %3, 0xca", "=r", "r"(a), "r"(b), "r"(c))"# => a & b | !a & c,
            r#"ASM(u32, "dp2a.hi.u32.u32 %0, %1, %2, %3", "=r", "r"(a), "r"(b), "r"(c))"# => c.wrapping_add((a & 0xffff) * (b >> 16 & 255) + (a >> 16) * (b >> 24)),
            r#"ASM(u32, "dp4a.s32.u32 %0, %1, 0x01000002, %2", "=r", "r"(a), "r"(c))"# => c.wrapping_add_signed(2 * i32::from(a as i8) + (a as i32 >> 24)),
            r#"ASM(u32, "bfe.s32 %0, %1, 4, 9", "=r", "r"(a))"# => (a as i32) << 19 >> 23,
            r#"ASM(u32, "bfi.b32 %0, %1, %2, 8, 4", "=r", "r"(a), "r"(b))"# => b & !0xf00 | (a & 15) << 8,
            r#"ASM(u32, "set.lt.u32.s32 %0, %1, %2", "=r", "r"(a), "r"(b))"# => -i32::from((a as i32) < b as i32),
            r#"ASM(u32, "slct.u32.s32 %0, %1, %2, %3", "=r", "r"(a), "r"(b), "r"(c))"# => if c >> 31 == 0 { a } else { b },
            r#"ASM(u32, "cvt.sat.u8.s32 %0, %1", "=r", "r"(a))"# => (a as i32).clamp(0, 255),
        });
        let longs = cases!([u64] 0 (a, b, c) {
            "__umul64hi(a, b)" => ((u128::from(a) * u128::from(b)) >> 64) as u64,
            "__mul64hi(a, b)" => ((i128::from(a as i64) * i128::from(b as i64)) >> 64) as i64,
            "__clzll(a) + 100 * __popcll(a)" => a.leading_zeros() + 100 * a.count_ones(),
            "__brevll(a)" => a.reverse_bits(),
            "a << 13 | a >> 51" => a.rotate_left(13),
            r#"ASM(u64, "sub.cc.u64 %0, %1, %2; subc.u64 %0, %3, 0", "=&l", "l"(a), "l"(b), "l"(c))"# => c.wrapping_sub((a < b).into()),
        });
        check(words.chain(longs), &integers());
    });
}

/// Rounds down a result whose exact value the `f64` holds.
fn below(exact: f64) -> f32 {
    if f64::from(exact as f32) > exact { (exact as f32).next_down() } else { exact as f32 }
}

#[test]
#[ignore = "needs CUDA"]
fn conversions_and_rounding_modes_match_rust() {
    on_each_architecture(|| {
        let portable = cases!([f32] 0 (a, b, c) {
            "(i32)a" => a as i32,
            "(u32)a" => a as u32,
            "a == a ? (i64)a : 0" => a as i64,
            "__float2int_rn(a)" => a.round_ties_even() as i32,
            "__float2int_rd(a)" => a.floor() as i32,
            "(f64)a" => f64::from(a),
            "__saturatef(a)" => if a > 0.0 { a.min(1.0) } else { 0.0 },
            "__fmul_rd(a, b)" => below(f64::from(a) * f64::from(b)),
            "__fmul_ru(a, b)" => -below(-f64::from(a) * f64::from(b)),
            "__fmul_rz(a, b)" => below((f64::from(a) * f64::from(b)).abs()).copysign(a * b),
            "__fmaf_rd(a, b, -0.0f)" => if a == 0.0 || b == 0.0 { -(-a * b + 0.0) } else { below(f64::from(a) * f64::from(b)) },
            "__fadd_ru(fabsf(a), 1e-45f)" => a.abs().next_up(),
            "__int2float_rd(__float_as_int(a))" => below((a.to_bits() as i32).into()),
            r#"ASM(u16, "cvt.rn.f16.f32 %0, %1", "=h", "f"(a))"# => f16::from_f32(a),
            r#"ASM(f32, "cvt.ftz.f32.f32 %0, %1", "=f", "f"(a))"# => if a.is_subnormal() { a * 0.0 } else { a },
        });
        let halves = cases!([u16] 0 (a, b, c) {
            r#"ASM(f32, "cvt.f32.f16 %0, %1", "=f", "h"(a))"# => f16::from_bits(a).to_f32(),
            r#"ASM(u16, "mul.f16 %0, %1, %2", "=h", "h"(a), "h"(b))"# => f16::from_bits(a) * f16::from_bits(b),
            r#"ASM(u32, "mov.b32 %0, {%1, %2}", "=r", "h"(a), "h"(b))"# => u32::from(b) << 16 | u32::from(a),
        });
        let hopper = cases!([f32] 0 (a, b, c) {
            r#"ASM(u16, "cvt.rn.bf16.f32 %0, %1", "=h", "f"(a))"# => bf16::from_f32(a),
            r#"ASM(u32, "cvt.rn.f16x2.f32 %0, %1, %2", "=r", "f"(a), "f"(b)) >> 16"# => f16::from_f32(a),
            r#"ASM(u32, "cvt.rn.bf16x2.f32 %0, %1, %2", "=r", "f"(a), "f"(b)) & 65535"# => bf16::from_f32(b),
            r#"ASM(u16, "cvt.rn.satfinite.f16.f32 %0, %1", "=h", "f"(a))"# => f16::from_f32(a.clamp(-65504.0, 65504.0)),
            r#"ASM(f32, "cvt.f32.bf16 %0, %1", "=f", "h"(u16(to(a))))"# => bf16::from_bits(a.to_bits() as u16).to_f32(),
        });
        let is_hopper = Gpu::new().sm >= 90;
        check(portable.chain(halves).chain(hopper.filter(|_| is_hopper)), &singles());
    });
}

/// The number after the type is the tolerance, in units in the last place.
macro_rules! math {
    ($ty:ident) => {{
        let exact = cases!([$ty] 0 (a, b, c) {
            "a - b" => a - b,
            "a * b" => a * b,
            "a / b" => a / b,
            "1 / a" => 1.0 / a,
            "fma(a, b, c)" => a.mul_add(b, c),
            "sqrt(a)" => a.sqrt(),
            "-fabs(a)" => -a.abs(),
            "copysign(a, b)" => a.copysign(b),
            "fabs(fmax(a, b))" => a.max(b).abs(),
            "fabs(fmin(a, b))" => a.min(b).abs(),
            "floor(a)" => a.floor(),
            "ceil(a)" => a.ceil(),
            "trunc(a)" => a.trunc(),
            "rint(a)" => a.round_ties_even(),
            "round(a)" => a.round(),
            "fmod(a, b)" => a % b,
            "(f32)a" => a as f32,
            "u8(isfinite(a) + 2 * isnan(b))" => u8::from(a.is_finite()) + 2 * u8::from(b.is_nan()),
            "u8((a < b) + 2 * (a != b) + 4 * (a >= b))" => u8::from(a < b) + 2 * u8::from(a != b) + 4 * u8::from(a >= b),
        });
        let close = cases!([$ty] 2 (a, b, c) {
            "exp(a)" => (a as f64).exp() as $ty,
            "exp2(a)" => (a as f64).exp2() as $ty,
            "expm1(a)" => (a as f64).exp_m1() as $ty,
            "log(a)" => (a as f64).ln() as $ty,
            "log2(a)" => (a as f64).log2() as $ty,
            "log1p(a)" => (a as f64).ln_1p() as $ty,
            "tanh(a)" => (a as f64).tanh() as $ty,
            "erf(a)" => libm::erf(a as f64) as $ty,
            "sin(a)" => (a as f64).sin() as $ty,
            "cos(a)" => (a as f64).cos() as $ty,
            "rsqrt(a)" => (1.0 / (a as f64).sqrt()) as $ty,
        });
        let loose = cases!([$ty] 4 (a, b, c) {
            "pow(a, b)" => (a as f64).powf(b as f64) as $ty,
            "tan(a)" => (a as f64).tan() as $ty,
            "atan2(a, b)" => (a as f64).atan2(b as f64) as $ty,
            "erfc(a)" => libm::erfc(a as f64) as $ty,
        });
        exact.chain(close).chain(loose)
    }};
}

#[test]
#[ignore = "needs CUDA"]
#[allow(clippy::unnecessary_cast, reason = "one table serves both types")]
fn math_library_matches_rust() {
    on_each_architecture(|| {
        check(math!(f32), &singles());
        check(math!(f64), &floats(f64::to_bits));
    });
}
