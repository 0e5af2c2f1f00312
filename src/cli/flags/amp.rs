//! The settings of the mixed-precision rewrite.

use std::path::PathBuf;
use std::str::FromStr;

use clap::Args;
use halfpass::{Amp, DType, DynamicScale, Level, LossScale, Policy, Recipe, Result, Rounding, Target};

use super::refuse;

/// For commands that make one rewrite.
#[derive(Debug, Args)]
#[command(next_help_heading = "Mixed precision")]
pub(in crate::cli) struct AmpFlags {
    /// fp16 or bf16; fp32 widens a half program. `rewrite` defaults to the program's half type, else fp16,
    /// and a recipe to bf16
    #[arg(long, value_name = "DTYPE", value_parser = float_dtype)]
    dtype: Option<DType>,
    /// Weights in fp32 (o1), in half with fp32 masters (o2), or in half alone (o3) [default: o2]
    #[arg(long)]
    level: Option<Level>,
    #[command(flatten)]
    pub tuning: AmpTuning,
}

/// The settings beside dtype and level, which commands that compare several modes also take.
#[derive(Debug, Args)]
#[command(next_help_heading = "Mixed precision")]
pub(in crate::cli) struct AmpTuning {
    /// A number, dynamic or none [default: dynamic for fp16, else none]
    #[arg(long, value_name = "SCALE")]
    loss_scale: Option<LossScale>,
    /// The first dynamic scale [default: 32768]
    #[arg(long, value_name = "N")]
    init_scale: Option<f64>,
    /// Clean steps in a row after which a dynamic scale grows [default: 2000]
    #[arg(long, value_name = "N")]
    scale_window: Option<u32>,
    /// What a dynamic scale grows by, and shrinks by on overflow [default: 2]
    #[arg(long, value_name = "N")]
    scale_factor: Option<f64>,
    /// The floor of a dynamic scale [default: 2^-14]
    #[arg(long, value_name = "N")]
    min_scale: Option<f64>,
    /// The cap of a dynamic scale [default: 2^24]
    #[arg(long, value_name = "N")]
    max_scale: Option<f64>,
    /// Apply the update even when a gradient is not finite
    #[arg(long)]
    no_overflow_check: bool,
    /// Keep the ops whose type or output matches in fp32; repeatable
    #[arg(long, value_name = "GLOB")]
    keep_fp32: Vec<String>,
    /// Run the ops whose type or output matches in half precision; repeatable
    #[arg(long, value_name = "GLOB")]
    keep_half: Vec<String>,
    /// Such patterns in a file: {"version": 1, "fp32": [...], "half": [...]}; flags beat the file
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    /// Make the inputs and outputs that match half too, such as a key cache; repeatable
    #[arg(long, value_name = "GLOB")]
    half_io: Vec<String>,
    /// Quantise the matmuls with a weight, but for the first and the last: fp8, fp8-row, mxfp8 or nvfp4
    #[arg(long, help_heading = BELOW_16_BITS)]
    pub recipe: Option<Recipe>,
    /// Quantise the layers whose output or module matches too; '*' takes all, and --keep-half leaves one out; repeatable
    #[arg(long, value_name = "GLOB", help_heading = BELOW_16_BITS)]
    keep_narrow: Vec<String>,
    /// How a recipe rounds gradients: nearest or stochastic [default: stochastic for nvfp4, else nearest]
    #[arg(long, value_name = "HOW", help_heading = BELOW_16_BITS)]
    grad_rounding: Option<Rounding>,
    /// How o3 stores an update: nearest, stochastic or kahan [default: nearest]
    #[arg(long, value_name = "HOW", help_heading = BELOW_16_BITS)]
    weight_rounding: Option<Rounding>,
    /// The dtype of the optimizer's moments: fp32 or bf16 [default: fp32]
    #[arg(long, value_name = "DTYPE", help_heading = BELOW_16_BITS)]
    moments: Option<DType>,
}

const BELOW_16_BITS: &str = "Fewer bits";

/// For commands whose rewrite another runtime may execute.
#[derive(Debug, Args)]
#[command(next_help_heading = "Mixed precision")]
pub(in crate::cli) struct TargetFlag {
    /// What will run the result: halfpass, paddle or onnx [default: by -o; else the input's format if the
    /// program is forward-only, and halfpass if it trains]
    #[arg(long)]
    pub target: Option<Target>,
}

/// A dtype with a level and perhaps a recipe, such as `bf16-o2` or `bf16-o2+mxfp8`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::cli) struct Mode {
    /// `None` leaves it to the rewrite.
    dtype: Option<DType>,
    level: Level,
    recipe: Option<Recipe>,
}

impl AmpFlags {
    /// The rewrite that the flags ask for; without `--dtype`, to the rewrite's own default.
    pub fn amp(&self) -> Result<Amp> {
        let mode =
            Mode { dtype: self.dtype, level: self.level.unwrap_or_default(), recipe: self.tuning.recipe };
        if self.dtype == Some(DType::Fp32) {
            let no_check = self.tuning.no_overflow_check && self.tuning.loss_scale.is_none();
            let level = [("--level", self.level.is_some()), ("--no-overflow-check", no_check)];
            let placement =
                self.tuning.placement_flags().map(|(flag, given)| (flag, given && mode.recipe.is_none()));
            refuse(&[&level[..], &placement].concat(), "does nothing with --dtype fp32")?;
        }
        self.tuning.check(&[mode])?;
        self.tuning.amp(mode)
    }

    /// As [`Self::amp`], but there is no rewrite without `--dtype` or `--recipe`.
    pub fn optional_amp(&self) -> Result<Option<Amp>> {
        if self.dtype.is_some() || self.tuning.recipe.is_some() {
            return self.amp().map(Some);
        }
        refuse(&self.tuning.recipe_flags(), NEEDS_RECIPE)?;
        refuse(&[("--level", self.level.is_some())], NEEDS_DTYPE)?;
        refuse(&self.tuning.all_flags(), NEEDS_DTYPE)?;
        Ok(None)
    }
}

const NEEDS_DTYPE: &str = "does nothing without --dtype fp16 or bf16; a rewritten program keeps its settings";
const NEEDS_RECIPE: &str = "does nothing without --recipe";

impl AmpTuning {
    /// One rewrite for each mode. The fp32 mode is the plain baseline, which no flag touches.
    pub fn amps(&self, modes: &[Mode]) -> Result<Vec<Amp>> {
        if modes.iter().any(|mode| mode.recipe.is_some()) {
            let reason = "is for all modes, and some have their own; write it into those that should take it";
            refuse(&[("--recipe", self.recipe.is_some())], reason)?;
        }
        let is_baseline = |mode: &Mode| *mode == Mode::FP32 && (modes.len() > 1 || self.recipe.is_none());
        let with_recipe = |mode: &Mode| Mode { recipe: mode.recipe.or(self.recipe), ..*mode };
        let others = Vec::from_iter(modes.iter().filter(|mode| !is_baseline(mode)).map(with_recipe));
        if others.is_empty() {
            refuse(&self.all_flags(), "does nothing when the only mode is fp32")?;
        }
        self.check(&others)?;
        let amp = |mode: &Mode| {
            if is_baseline(mode) { Ok(Amp::new(DType::Fp32)) } else { self.amp(with_recipe(mode)) }
        };
        modes.iter().map(amp).collect()
    }

    /// Refuses flags that are about gradients, unless the program that goes into the rewrite has some.
    pub fn check_against(&self, has_gradients: bool) -> Result<()> {
        if has_gradients {
            return Ok(());
        }
        self.refuse_scaling("does nothing, since the program has no backward pass; add one with --optimizer")
    }

    pub fn refuse_scaling(&self, reason: &str) -> Result<()> {
        let mut flags =
            [&self.scale_flags()[..], &self.scaler_flags(), &self.update_flags(), &self.recipe_flags()[1..]]
                .concat();
        // Asking for no scale where there is none contradicts nothing.
        flags[0].1 &= self.loss_scale != Some(LossScale::None);
        refuse(&flags, reason)
    }

    fn amp(&self, mode: Mode) -> Result<Amp> {
        let is_tuned = self.scaler_flags().iter().any(|(_, given)| *given);
        let mut amp = Amp::default();
        (amp.dtype, amp.level, amp.recipe) = (mode.dtype, mode.level, mode.recipe);
        amp.loss_scale = self.loss_scale;
        if is_tuned && self.is_dynamic(mode) {
            let mut scale = DynamicScale::default();
            scale.init = self.init_scale;
            scale.min = self.min_scale;
            scale.max = self.max_scale;
            scale.window = self.scale_window.unwrap_or(scale.window);
            scale.factor = self.scale_factor.unwrap_or(scale.factor);
            amp.loss_scale = Some(LossScale::Dynamic(scale));
        }
        amp.policy = self.policy.as_ref().map(Policy::load).transpose()?.unwrap_or_default();
        (amp.keep.fp32, amp.keep.half) = (self.keep_fp32.clone(), self.keep_half.clone());
        amp.overflow_check = !self.no_overflow_check;
        amp.half_io = self.half_io.clone();
        (amp.keep.narrow, amp.grad_rounding) = (self.keep_narrow.clone(), self.grad_rounding);
        amp.weight_rounding = self.weight_rounding.filter(|_| mode.level == Level::O3).unwrap_or_default();
        amp.moments = self.moments.unwrap_or(amp.moments);
        Ok(amp)
    }

    fn is_dynamic(&self, mode: Mode) -> bool {
        let is_fp16 = mode.dtype.map_or(mode.recipe.is_none(), |dtype| dtype == DType::Fp16);
        self.loss_scale.map_or(is_fp16, |scale| matches!(scale, LossScale::Dynamic(_)))
    }

    /// Refuses the flags that none of the modes has a use for.
    fn check(&self, modes: &[Mode]) -> Result<()> {
        let unless = |uses: &dyn Fn(&Mode) -> bool, flags: &[(&str, bool)], reason: &str| {
            if modes.iter().any(uses) { Ok(()) } else { refuse(flags, reason) }
        };
        let not_dynamic = "does nothing unless the scale is dynamic; use --loss-scale dynamic";
        unless(&|mode| self.is_dynamic(*mode), &self.scaler_flags(), not_dynamic)?;
        unless(&|mode| mode.recipe.is_some(), &self.recipe_flags(), NEEDS_RECIPE)?;
        let rounding =
            [("--weight-rounding", self.weight_rounding.is_some_and(|it| it != Rounding::Nearest))];
        unless(
            &|mode| mode.level == Level::O3,
            &rounding,
            "is for half weights without masters; add --level o3",
        )
    }

    fn all_flags(&self) -> Vec<(&'static str, bool)> {
        [&self.scale_flags()[..], &self.scaler_flags(), &self.placement_flags(), &self.update_flags()]
            .concat()
    }

    fn recipe_flags(&self) -> [(&'static str, bool); 2] {
        [("--keep-narrow", !self.keep_narrow.is_empty()), ("--grad-rounding", self.grad_rounding.is_some())]
    }

    fn update_flags(&self) -> [(&'static str, bool); 2] {
        [("--weight-rounding", self.weight_rounding.is_some()), ("--moments", self.moments.is_some())]
    }

    fn scale_flags(&self) -> [(&'static str, bool); 2] {
        [("--loss-scale", self.loss_scale.is_some()), ("--no-overflow-check", self.no_overflow_check)]
    }

    fn scaler_flags(&self) -> [(&'static str, bool); 5] {
        [
            ("--init-scale", self.init_scale.is_some()),
            ("--scale-window", self.scale_window.is_some()),
            ("--scale-factor", self.scale_factor.is_some()),
            ("--min-scale", self.min_scale.is_some()),
            ("--max-scale", self.max_scale.is_some()),
        ]
    }

    fn placement_flags(&self) -> [(&'static str, bool); 4] {
        [
            ("--keep-fp32", !self.keep_fp32.is_empty()),
            ("--keep-half", !self.keep_half.is_empty()),
            ("--policy", self.policy.is_some()),
            ("--half-io", !self.half_io.is_empty()),
        ]
    }
}

impl Mode {
    pub const FP32: Self = Self { dtype: Some(DType::Fp32), level: Level::O2, recipe: None };

    pub fn new(dtype: Option<DType>, level: Level) -> Self {
        Self { dtype, level, recipe: None }
    }

    pub fn check_distinct(modes: &[Self]) -> Result<()> {
        let repeated = modes.iter().enumerate().any(|(index, mode)| modes[..index].contains(mode));
        refuse(&[("--modes", repeated)], "names a mode twice")
    }
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "a mode is fp32, or fp16 or bf16 followed by -o1, -o2 or -o3, \
                            and perhaps by +fp8, +fp8-row, +mxfp8 or +nvfp4";
        if let Ok(recipe) = text.trim().parse() {
            return Ok(Self { dtype: None, level: Level::default(), recipe: Some(recipe) });
        }
        let (text, recipe) = text.trim().split_once('+').map_or((text.trim(), None), |it| (it.0, Some(it.1)));
        let recipe = recipe.map(str::parse).transpose().map_err(|_| FORM)?;
        let (dtype, level) = text.split_once('-').map_or((text, None), |it| (it.0, Some(it.1)));
        match (float_dtype(dtype), level.map(str::parse)) {
            (Ok(dtype), None) => Ok(Self { dtype: Some(dtype), level: Level::default(), recipe }),
            (Ok(dtype), Some(Ok(level))) if dtype.is_half() => Ok(Self { dtype: Some(dtype), level, recipe }),
            _ => Err(FORM),
        }
    }
}

pub(in crate::cli) fn float_dtype(text: &str) -> Result<DType, &'static str> {
    let dtype = text.parse::<DType>().ok().filter(|dtype| dtype.is_half() || *dtype == DType::Fp32);
    dtype.ok_or("use fp16, bf16 or fp32")
}
