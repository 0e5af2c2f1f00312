//! The settings of the rewrite, their defaults and their limits.

use std::fmt;
use std::str::FromStr;

use wildmatch::WildMatch;

use super::narrow::Known;
use super::{Like, Policy, Target};
use crate::collections::HashSet;
use crate::error::{Error, Result, suggest};
use crate::ir::{DType, Program, Recipe, Var};
use crate::passes::{is_positive, require};
use crate::setting::{setting, setting_at};

/// The pass that rewrites a program to mixed precision. Start from [`Amp::new`] and set fields.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Amp {
    /// fp16 or bf16; fp32 widens the program instead. By default the program's own half type, else fp16.
    /// With a recipe it is bf16, but for an ONNX file, since few runtimes have that.
    pub dtype: Option<DType>,
    /// How weights are kept.
    pub level: Level,
    /// By default dynamic for fp16, and none otherwise.
    pub loss_scale: Option<LossScale>,
    /// Whether a step with a non-finite gradient is skipped. On by default; plain fp32 has no check.
    pub overflow_check: bool,
    /// Precisions chosen for single ops, usually read from a file.
    pub policy: Policy,
    /// More such choices, which beat `policy`.
    pub keep: Policy,
    /// What will run the result. Set [`Target::Paddle`] for a program that is to be saved as `.pdmodel`.
    pub target: Target,
    /// Patterns of the inputs and outputs that become half too, such as a key cache; `*` and `?` are wildcards.
    pub half_io: Vec<String>,
    /// Quantises the matmuls with a weight to 8 or 4 bits, but for the first and the last.
    pub recipe: Option<Recipe>,
    /// How a recipe rounds gradients: by default stochastically in nvfp4, and else to the nearest.
    pub grad_rounding: Option<Rounding>,
    /// How an update is stored in a weight that has no master, and so only for [`Level::O3`].
    pub weight_rounding: Rounding,
    /// The dtype of the optimizer's moments: fp32, or bf16, which is rounded stochastically.
    pub moments: DType,
    pub(crate) known: Known,
    /// Only an audit asks for other precisions than ours.
    pub(crate) like: Like,
}

/// How weights are kept.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// In fp32, cast where they are used.
    O1,
    /// In half precision, with fp32 masters.
    #[default]
    O2,
    /// In half precision alone; the master is a temporary, so small updates are lost.
    O3,
}

/// How a number goes into fewer bits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rounding {
    /// To the nearest, ties to even.
    #[default]
    Nearest,
    /// Up or down at random, so that the mean is exact. The seed and the step decide.
    Stochastic,
    /// To the nearest, keeping what is lost in two more bytes for the next update. Only for weights.
    Kahan,
}

/// What the loss's gradient is multiplied by, to keep small gradients from vanishing.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum LossScale {
    /// Nothing.
    None,
    /// One number.
    Static(f64),
    /// A number that falls on overflow and rises after a run of clean steps.
    Dynamic(DynamicScale),
}

/// The settings of a dynamic loss scale. A limit left unset makes room for the values that are set.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct DynamicScale {
    /// The first scale. Default 2^15.
    pub init: Option<f64>,
    /// The number of clean steps in a row after which the scale grows. Default 2000.
    pub window: u32,
    /// What the scale is multiplied by to grow, and divided by to back off. Default 2.
    pub factor: f64,
    /// The floor. Default 2^-14.
    pub min: Option<f64>,
    /// The cap. Default 2^24.
    pub max: Option<f64>,
    /// The number of overflows in a row after which the scale backs off. Default 1; Paddle uses 2.
    pub backoff_after: u32,
}

impl Default for DynamicScale {
    fn default() -> Self {
        Self { init: None, window: 2000, factor: 2.0, min: None, max: None, backoff_after: 1 }
    }
}

impl DynamicScale {
    /// The floor, the first scale and the cap.
    pub(crate) fn range(&self) -> [f64; 3] {
        let usual = 2f64.powi(15).min(self.max.unwrap_or(f64::INFINITY)).max(self.min.unwrap_or(0.0));
        let init = self.init.unwrap_or(usual);
        let max = self.max.unwrap_or(init.max(2f64.powi(24))).min(f32::MAX.into());
        [self.min.unwrap_or(init.min(2f64.powi(-14))), init, max]
    }

    fn check(&self) -> Result<()> {
        for (name, value) in [("init_scale", self.init), ("min_scale", self.min)] {
            value.map_or(Ok(()), |value| require(is_positive(value), name, value, POSITIVE))?;
        }
        self.max.map_or(Ok(()), |max| require(max as f32 > 0.0, "max_scale", max, "above 0"))?;
        let counts = 1..=i32::MAX.cast_unsigned();
        require(counts.contains(&self.window), "scale_window", self.window, "from 1 to 2147483647")?;
        require(
            counts.contains(&self.backoff_after),
            "backoff_after",
            self.backoff_after,
            "from 1 to 2147483647",
        )?;
        require(
            self.factor as f32 > 1.0 && is_positive(self.factor),
            "scale_factor",
            self.factor,
            "a finite number above 1",
        )?;
        let [min, init, max] = self.range();
        let at_most = format!("at most {} ({max})", setting("max_scale"));
        require(min <= max, "min_scale", min, &at_most)?;
        require(init <= max, "init_scale", init, &at_most)?;
        require(init >= min, "init_scale", init, &format!("at least {} ({min})", setting("min_scale")))
    }
}

const POSITIVE: &str = "a finite number above 0";

/// [`Amp`] with every default filled in.
pub(super) struct Settings {
    pub dtype: DType,
    pub level: Level,
    pub loss_scale: LossScale,
    pub overflow_check: bool,
    pub target: Target,
    pub recipe: Option<Recipe>,
    pub weight_rounding: Rounding,
    pub moments: DType,
    /// The inputs and outputs that the patterns match.
    pub half_io: HashSet<String>,
}

impl Default for Amp {
    fn default() -> Self {
        let (policy, keep, target, half_io) = Default::default();
        Self {
            dtype: None,
            level: Level::O2,
            loss_scale: None,
            overflow_check: true,
            policy,
            keep,
            target,
            half_io,
            recipe: None,
            grad_rounding: None,
            weight_rounding: Rounding::Nearest,
            moments: DType::Fp32,
            known: Known::default(),
            like: Like::Halfpass,
        }
    }
}

impl Amp {
    /// The rewrite to `dtype`, at level o2 and with that dtype's usual loss scale.
    pub fn new(dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..Self::default() }
    }

    /// The dtype that this program is rewritten to.
    pub(crate) fn dtype_for(&self, program: &Program) -> DType {
        let own = || {
            program
                .params()
                .chain(program.main.vars())
                .filter_map(|var| var.dtype())
                .find(|dtype| dtype.is_half())
        };
        let of_recipe = self.recipe.filter(|_| self.target != Target::Onnx).map(|_| DType::Bf16);
        self.dtype.or(of_recipe).or_else(own).unwrap_or(DType::Fp16)
    }

    /// The name of this rewrite to `dtype`, such as `fp16-o2` or `bf16-o2+mxfp8`.
    #[cfg(feature = "run")]
    pub(crate) fn mode(&self, dtype: DType) -> String {
        let recipe = self.recipe.map(|recipe| format!("+{recipe}")).unwrap_or_default();
        match self.like {
            _ if !dtype.is_half() => format!("{dtype}{recipe}"),
            Like::Halfpass => format!("{dtype}-{}{recipe}", self.level),
            like => format!("{dtype}-{like}{recipe}"),
        }
    }

    /// This rewrite's dtype and choices, with the weights and the loss scale of what `like` imitates.
    #[cfg(feature = "run")]
    pub(crate) fn imitating(&self, like: Like) -> Self {
        let (level, loss_scale) = match like {
            _ if self.dtype == Some(DType::Fp32) => return self.clone(),
            Like::Halfpass => return Self { like, ..self.clone() },
            Like::Autocast => (Level::O1, self.loss_scale),
            Like::Half => (Level::O3, self.loss_scale.or(Some(LossScale::None))),
        };
        Self { like, level, loss_scale, target: Target::Halfpass, ..self.clone() }
    }

    pub(super) fn settle(&self, program: &Program) -> Result<Settings> {
        let dtype = self.dtype_for(program);
        require(dtype.is_half() || dtype == DType::Fp32, "dtype", dtype, "fp16, bf16 or fp32")?;
        let usual = if dtype.has_short_range() {
            LossScale::Dynamic(DynamicScale::default())
        } else {
            LossScale::None
        };
        let loss_scale = self.loss_scale.unwrap_or(usual);
        match loss_scale {
            LossScale::None => {}
            LossScale::Static(scale) => require(is_positive(scale), "loss_scale", scale, POSITIVE)?,
            LossScale::Dynamic(_) if !self.overflow_check => {
                let fix = format!(
                    "drop {}, or give {} a number or none",
                    setting("no_overflow_check"),
                    setting("loss_scale")
                );
                return Err(Error::setting(format!("a dynamic loss scale needs the overflow check; {fix}")));
            }
            LossScale::Dynamic(dynamic) => dynamic.check()?,
        }
        let overflow_check = self.overflow_check && (dtype.is_half() || self.loss_scale.is_some());
        self.check_state(dtype)?;
        self.target.check(program, self)?;
        let Self { level, target, recipe, weight_rounding, moments, .. } = *self;
        let half_io = self.matched_io(program)?;
        Ok(Settings {
            dtype,
            level,
            loss_scale,
            overflow_check,
            target,
            recipe,
            weight_rounding,
            moments,
            half_io,
        })
    }

    fn check_state(&self, dtype: DType) -> Result<()> {
        let Self { weight_rounding, moments, .. } = *self;
        let of_gradients = self.grad_rounding.unwrap_or_default();
        require(of_gradients != Rounding::Kahan, "grad_rounding", of_gradients, "nearest or stochastic")?;
        require([DType::Fp32, DType::Bf16].contains(&moments), "moments", moments, "fp32 or bf16")?;
        let needs = if weight_rounding != Rounding::Nearest && (self.level != Level::O3 || !dtype.is_half()) {
            format!(
                "{} is for half weights without masters; add {}",
                setting("weight_rounding"),
                setting_at("level", "o3")
            )
        } else if moments.is_half() && !dtype.is_half() {
            format!("{} needs {} or fp16", setting_at("moments", moments), setting_at("dtype", "bf16"))
        } else {
            return Ok(());
        };
        Err(Error::setting(needs))
    }

    /// The program's temporaries must be declared.
    fn matched_io(&self, program: &Program) -> Result<HashSet<String>> {
        let outputs = program.outputs.iter().filter(|&name| Some(name) != program.loss.as_ref());
        let is_open = |var: &&Var| !var.is_persistable() && var.dtype().is_some_and(super::flow::is_movable);
        let io = program.data().chain(outputs.filter_map(|name| program.main.var(name))).filter(is_open);
        let names: Vec<&str> = io.map(|var| var.name.as_str()).collect();
        let mut matched = HashSet::default();
        for pattern in &self.half_io {
            let glob = WildMatch::new(pattern);
            let found: Vec<&str> = names.iter().copied().filter(|name| glob.matches(name)).collect();
            if found.is_empty() {
                let hint = suggest(pattern, names);
                return Err(Error::program(format!(
                    "the half-io pattern `{pattern}` matches no fp32 or half input or output (`show` lists them){hint}"
                )));
            }
            matched.extend(found.into_iter().map(str::to_owned));
        }
        Ok(matched)
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::O1 => "o1",
            Self::O2 => "o2",
            Self::O3 => "o3",
        })
    }
}

impl FromStr for Level {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = [Self::O1, Self::O2, Self::O3]
            .into_iter()
            .find(|level| level.to_string().eq_ignore_ascii_case(text));
        known.ok_or_else(|| Error::setting(format!("unknown level `{text}`: use o1, o2 or o3")))
    }
}

impl fmt::Display for Rounding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nearest => "nearest",
            Self::Stochastic => "stochastic",
            Self::Kahan => "kahan",
        })
    }
}

impl FromStr for Rounding {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut known = [Self::Nearest, Self::Stochastic, Self::Kahan].into_iter();
        known.find(|rounding| rounding.to_string().eq_ignore_ascii_case(text)).ok_or_else(|| {
            Error::setting(format!("unknown rounding `{text}`: use nearest, stochastic or kahan"))
        })
    }
}

impl FromStr for LossScale {
    type Err = Error;

    /// Reads a number, `dynamic` or `none`.
    fn from_str(text: &str) -> Result<Self> {
        match (text.to_ascii_lowercase().as_str(), text.parse()) {
            ("none", _) => Ok(Self::None),
            ("dynamic", _) => Ok(Self::Dynamic(DynamicScale::default())),
            (_, Ok(scale)) if is_positive(scale) => Ok(Self::Static(scale)),
            _ => Err(Error::setting(format!(
                "{} is `{text}`, but must be {POSITIVE}, dynamic or none",
                setting("loss_scale")
            ))),
        }
    }
}
