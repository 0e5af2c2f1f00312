//! Prints the GFLOP/s of bare multiply-adds on some threads, in fp32 and then in bf16. `scripts/bench` builds it.
//!
//! It knows x86-64 with AVX2 or AVX-512, and prints nothing elsewhere.

fn main() {
    #[cfg(target_arch = "x86_64")]
    x86::report(std::env::args().nth(1).and_then(|text| text.parse().ok()).unwrap_or(1));
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::time::Instant;

    const TURNS: u64 = 5_000_000;
    const TRIALS: usize = 40;

    /// The best rate of an instruction that does `$flops`, run on 14 sums that do not wait for each other.
    macro_rules! rate {
        ($threads:expr, $instruction:literal, $flops:expr) => {{
            // SAFETY: the caller has detected the instruction, and the loop touches only the registers that it declares.
            let spin = || unsafe {
                std::arch::asm!(
                    "vzeroall", "2:", ".irp sum,0,1,2,3,4,5,6,7,8,9,10,11,12,13", $instruction, ".endr",
                    "dec rcx", "jnz 2b", "vzeroupper", inout("rcx") TURNS => _, clobber_abi("C"),
                )
            };
            let trial = |_| {
                let start = Instant::now();
                std::thread::scope(|scope| (0..$threads).for_each(|_| drop(scope.spawn(spin))));
                ($threads * TURNS * 14 * $flops) as f64 / start.elapsed().as_secs_f64() / 1e9
            };
            (0..TRIALS).map(trial).fold(0.0, f64::max)
        }};
    }

    pub fn report(threads: u64) {
        let fp32 = if is_x86_feature_detected!("avx512f") {
            rate!(threads, r"vfmadd231ps zmm\sum, zmm14, zmm15", 32)
        } else if is_x86_feature_detected!("fma") {
            rate!(threads, r"vfmadd231ps ymm\sum, ymm14, ymm15", 16)
        } else {
            return;
        };
        let paired = is_x86_feature_detected!("avx512bf16")
            .then(|| rate!(threads, r"vdpbf16ps zmm\sum, zmm14, zmm15", 64));
        println!("{fp32:.0} {:.0}", fp32.max(paired.unwrap_or(0.0)));
    }
}
