//! How far weights without masters stray from fp32's, under each way to round their updates.

use super::distance::ratio;
use super::report::figure;
use crate::ir::DType;
use crate::passes::Rounding;
use crate::setting::setting_at;

/// One update is repeated this often. Stochastic rounding is right only on average, so it needs some to show that.
pub(super) const STEPS: usize = 1024;
/// A rounding works if the weights end within this share of the way that they should have gone.
pub(super) const WORKS: f64 = 0.25;
const MOST_SAMPLES: usize = 4096;

/// An element of a weight, its update, and how many elements it stands for.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub weight: f64,
    pub update: f64,
    pub count: f64,
}

/// The relative L2 error of the way that the samples go in [`STEPS`] equal updates; if left to chance, as expected.
pub(super) fn drift(samples: &[Sample], half: DType, rounding: Rounding) -> f64 {
    let (mut errors, mut ways) = (0.0, 0.0);
    let chosen = samples.iter().step_by(samples.len().div_ceil(MOST_SAMPLES).max(1));
    for &Sample { weight: first, update, count } in chosen {
        let (mut weight, mut owed, mut variance, format) = (first, 0.0, 0.0, half.format_or_fp32());
        for _ in 0..STEPS {
            weight = match rounding {
                Rounding::Nearest => half.round(weight + update),
                Rounding::Stochastic => {
                    let exponent = libm::ilogb(weight + update).max(format.min_exponent());
                    let last_bit = libm::ldexp(1.0, exponent - format.mantissa_bits);
                    let chance = (update.abs() / last_bit).fract();
                    variance += chance * (1.0 - chance) * last_bit * last_bit;
                    weight + update
                }
                Rounding::Kahan => {
                    owed = DType::Bf16.round(owed + update);
                    let new = half.round(weight + owed);
                    owed = DType::Bf16.round(owed - half.round(new - weight));
                    new
                }
            };
        }
        let way = update * STEPS as f64;
        errors += count * ((weight + owed - first - way).powi(2) + variance);
        ways += count * way * way;
    }
    ratio(errors, ways).sqrt()
}

/// The cheapest way to keep these updates, by its name in JSON and as advice.
pub(super) fn cheapest(samples: &[Sample], half: DType) -> (&'static str, String) {
    let [stochastic, kahan] = [Rounding::Stochastic, Rounding::Kahan].map(|it| drift(samples, half, it));
    let (name, choice) = match (stochastic <= WORKS, kahan <= WORKS) {
        (true, _) => ("stochastic", setting_at("weight_rounding", Rounding::Stochastic)),
        (_, true) => ("kahan", setting_at("weight_rounding", Rounding::Kahan)),
        _ => ("o2", setting_at("level", "o2")),
    };
    let advice = format!(
        "Use {choice}, the cheapest that works. Over {STEPS} such updates, the error of the way gone is {} with \
         stochastic rounding, which takes no memory, and {} with Kahan's summation, which takes 2 bytes a weight; \
         the fp32 masters of {} take 4",
        figure(stochastic),
        figure(kahan),
        setting_at("level", "o2")
    );
    (name, advice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rounding_works_down_to_its_own_size_of_update() {
        let samples = |exponent: i32| [Sample { weight: 1.5, update: -2f64.powi(exponent), count: 1.0 }];
        assert_eq!(drift(&samples(-13), DType::Bf16, Rounding::Nearest), 1.0);
        assert_eq!(drift(&samples(-13), DType::Bf16, Rounding::Kahan), 0.0);
        // 16 of 1,024 steps should move, by 2^-7 each: the binomial's deviation is a quarter of that.
        assert!((drift(&samples(-13), DType::Bf16, Rounding::Stochastic) - 0.248).abs() < 1e-3);
        let advised = [-11, -15, -20].map(|exponent| cheapest(&samples(exponent), DType::Bf16).0);
        assert_eq!(advised, ["stochastic", "kahan", "o2"]);
    }
}
