//! What the rewrite did, as data. The summary and the JSON are two views of it.

use std::fmt::{self, Display, Formatter};

use indexmap::IndexMap;
use serde::{Serialize, Serializer};

use super::casts::Model;
use super::flow::{ASSUMED_SIZE, Flow, Site};
use super::narrow::{Layer, Wide};
use super::options::Settings;
use super::placement::CAST_BYTES;
use super::rules::Verdict;
use super::storage::Storage;
use super::{Level, Target};
use crate::collections::{HashMap, HashSet};
use crate::ir::graph::OpId;
use crate::ir::{DType, Program, Recipe, Role, Training, Var, VarKind};
use crate::ops::{Infer, types_at};
use crate::passes::blocks::Marker;
use crate::setting::{Spelling, setting_at, spell};
use crate::text::escape_controls;

/// The outcome of [`super::Amp::apply`]. Its `Display` is a short summary.
///
/// Bytes and FLOPs count an axis that the data decides as 32.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct AmpReport {
    /// The half type.
    #[serde(serialize_with = "as_text")]
    pub dtype: DType,
    /// How weights are kept.
    #[serde(serialize_with = "as_text")]
    pub level: Level,
    /// What is to run the result.
    #[serde(serialize_with = "as_text")]
    pub target: Target,
    /// The variable that holds the loss, unscaled.
    pub loss: Option<String>,
    /// The variable that holds the learning rate.
    pub learning_rate: Option<String>,
    /// The variable that holds the loss scale.
    pub loss_scale: Option<String>,
    /// Each half weight that is trained, with its master.
    pub masters: Vec<(String, String)>,
    /// The casts inserted, apart from each weight's own gradient and sync casts.
    pub casts: usize,
    /// The bytes that those casts read and write in a step.
    pub cast_bytes: u64,
    /// The share, from 0 to 1, of matmul and convolution FLOPs that run in half precision.
    /// It counts ops that cannot run here too, where their FLOPs can be worked out.
    pub half_flops: f64,
    /// The recipe below 16 bits, if there is one.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "recipe_name")]
    pub recipe: Option<Recipe>,
    /// With a recipe, the share of those FLOPs that follow it. The backward pass counts too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub narrow_flops: Option<f64>,
    /// The size of the weights that unknown ops read, and that therefore keep their dtypes.
    pub unknown_weight_bytes: u64,
    /// The size of all parameters and state before the rewrite.
    pub state_bytes_before: u64,
    /// The same afterwards.
    pub state_bytes_after: u64,
    /// One for each forward and backward op of the original, in order.
    pub decisions: Vec<Decision>,
}

/// The precision of one op, and the reason for it.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Decision {
    /// The op's type.
    pub op: String,
    /// Its main output, by its name in the original.
    pub output: String,
    /// The ONNX node that it comes from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Forward or backward.
    #[serde(serialize_with = "role_name")]
    pub role: Role,
    /// What it computes in; `None` if it has no floating data.
    #[serde(serialize_with = "dtype_name")]
    pub precision: Option<DType>,
    /// Why.
    #[serde(flatten)]
    pub reason: Reason,
    /// Under a recipe, what becomes of a matmul with a weight.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) layer: Option<Box<Layer>>,
}

/// Why an op has its precision. `Display` gives the words.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "reason", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// It is a matmul or a convolution.
    HalfClass,
    /// Its type needs the range of fp32.
    Fp32Class,
    /// It is free, and this choice casts and stores the fewest bytes.
    FewestBytes,
    /// It holds a constant that half precision would flush to zero or overflow.
    Constant {
        /// That constant.
        value: f64,
    },
    /// Such a constant reaches it with no half op between.
    AfterConstant {
        /// The variable where the constant enters.
        source: String,
    },
    /// It lies between the last fp32 op and the loss, or seeds the loss's gradient.
    LossPath,
    /// It is a sine or cosine, or computes the angle of one.
    Angle,
    /// It adds up or passes on a weight's gradient.
    WeightGradient,
    /// The user chose.
    Policy {
        /// The pattern that matched.
        pattern: String,
    },
    /// It is the gradient of an op, and shares its precision.
    Forward {
        /// That op's main output.
        of: String,
    },
    /// It is a cast that the program came with.
    ExistingCast,
    /// It is an unknown op or owns a sub-block, so it keeps its dtypes.
    Unknown,
    /// It reads no fp32 or half data.
    Untouched,
    /// Its ONNX node cannot be written in this dtype at the model's opset.
    Opset,
    /// The target has no kernel for it in this dtype.
    NoKernel,
    /// It updates state from that state's old value, as a moving average does.
    StateUpdate {
        /// That state.
        state: String,
    },
    /// It computes a probability whose logarithm is taken.
    Probability,
    /// It leads to an index, a length, a choice or a sampling coordinate.
    Exact,
    /// It computes on integers that were cast to floats, such as positions.
    FromIntegers,
    /// It lies between a square that is summed and its root.
    Square,
    /// It lies between the program's own cast to fp32 and a cast back.
    OwnCast,
    /// It normalises fp32 data, or leads that data to a norm.
    DataIntoNorm,
    /// The PyTorch model switches autocast off around it.
    WithoutAutocast,
}

#[cfg(feature = "run")]
impl Reason {
    /// What the rewrite has saved by it, if that is more than any list of op types would.
    pub(crate) fn protects(&self) -> Option<&'static str> {
        Some(match self {
            Self::Constant { .. } | Self::AfterConstant { .. } => {
                "a constant that half precision cannot hold"
            }
            Self::Angle => "an angle",
            Self::StateUpdate { .. } => "small updates of state",
            Self::Probability => "a probability ahead of a logarithm",
            Self::Exact => "an index, length or choice",
            Self::FromIntegers => "positions or counts",
            Self::Square => "a summed square",
            Self::OwnCast => "the model's own cast to fp32",
            Self::WithoutAutocast => "what the model keeps out of autocast",
            Self::DataIntoNorm => "data on its way into a norm",
            _ => return None,
        })
    }
}

impl Display for Reason {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::HalfClass => write!(f, "gains from half precision"),
            Self::Fp32Class => write!(f, "needs the range of fp32"),
            Self::FewestBytes => write!(f, "moves the fewest bytes this way"),
            Self::Constant { value } => {
                write!(f, "holds the constant {:e}, which half precision cannot", *value as f32)
            }
            Self::AfterConstant { source } => {
                write!(
                    f,
                    "depends on a constant in `{}` that half precision cannot hold",
                    escape_controls(source)
                )
            }
            Self::LossPath => write!(f, "is on the path of the loss"),
            Self::Angle => write!(f, "works on an angle, which rounding would turn"),
            Self::WeightGradient => write!(f, "sums a weight's gradient"),
            Self::Policy { pattern } => write!(f, "matches the pattern `{}`", escape_controls(pattern)),
            Self::Forward { of } => write!(f, "follows its forward op (`{}`)", escape_controls(of)),
            Self::ExistingCast => write!(f, "is the program's own cast"),
            Self::Unknown => write!(f, "is unknown or has a sub-block, so it keeps its dtypes"),
            Self::Opset => write!(f, "cannot be written in this half type at the model's ONNX opset"),
            Self::NoKernel => write!(f, "has no kernel in this half type in Paddle's GPU build"),
            Self::StateUpdate { state } => {
                write!(
                    f,
                    "updates `{}` from its old value, and small updates would vanish",
                    escape_controls(state)
                )
            }
            Self::Probability => {
                write!(f, "leads a probability to a logarithm, and it would round to 0 or 1")
            }
            Self::Exact => write!(f, "leads to an index, length, choice or coordinate, which must be exact"),
            Self::FromIntegers => write!(f, "computes on integers such as positions, which would collapse"),
            Self::Square => write!(f, "lies between a summed square and its root, which would overflow"),
            Self::OwnCast => write!(f, "lies between the program's own casts to fp32 and back"),
            Self::WithoutAutocast => write!(f, "lies where the model switches autocast off"),
            Self::DataIntoNorm => write!(f, "leads fp32 data into a norm, where close values cancel"),
            Self::Untouched => write!(f, "reads no fp32 or half data"),
        }
    }
}

impl Display for Decision {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let precision = self.precision.map_or("-", DType::name);
        write!(
            f,
            "{precision:<4}  {} -> {}: {}",
            escape_controls(&self.op),
            escape_controls(self.node.as_ref().unwrap_or(&self.output)),
            self.reason
        )?;
        self.layer.iter().try_for_each(|layer| write!(f, "; {layer}"))
    }
}

impl AmpReport {
    pub(super) fn begin(
        flow: &Flow,
        verdicts: &[Verdict],
        precisions: &[Option<DType>],
        layers: &[(usize, Layer)],
        settings: &Settings,
    ) -> Self {
        let (mut half_flops, mut all_flops, mut decisions) = (0.0, 0.0, Vec::new());
        let (mut narrow_flops, mut step_flops) = (0.0, 0.0);
        let sized = types_at(&flow.program.main, ASSUMED_SIZE);
        let mut layers: HashMap<usize, Layer> = layers.iter().cloned().collect();
        let markers =
            Vec::from_iter((0..flow.sites.len()).filter(|&site| Marker::of(flow.sites[site].op).is_some()));
        let gradients = layers.values_mut().flat_map(|layer| &mut layer.gradients);
        gradients.for_each(|site| *site -= markers.partition_point(|marker| marker < site));
        let leaders = flow.nodes().into_iter().map(|ops| ops[0]);
        let leaders: HashMap<_, _> = leaders.map(|leader| (&flow.sites[leader].op.node, leader)).collect();
        for (index, site) in flow.sites.iter().enumerate().filter(|(_, site)| Marker::of(site.op).is_none()) {
            // A constant of an ONNX graph is listed with the first node that reads it, in the dtype that it is read in.
            let reader = leaders
                .get(&site.op.node)
                .filter(|_| flow.is_shared(OpId(index)) && site.precision.is_some());
            let (own, leader) = reader.map_or((index, site.leader), |&reader| (reader, reader));
            let floating = site
                .writes
                .iter()
                .filter_map(|write| flow.ty(write.value))
                .map(|ty| ty.dtype)
                .find(|dtype| dtype.is_float());
            let precision = precisions[own].or(floating);
            let reason = if leader == index || site.op.role != Role::Backward {
                verdicts[leader].reason.clone()
            } else {
                Reason::Forward { of: main_output(&flow.sites[leader]) }
            };
            let (op, layer) = (site.op, layers.remove(&index));
            let gradients = site.followers.iter().flat_map(|op| flow.sites[op.0].op.outputs.names()).take(2);
            let (narrow, wide) =
                layer.as_ref().map_or((0, 1 + gradients.count()), |it| (it.narrow.len(), it.wide.len()));
            decisions.push(Decision {
                op: op.kind.clone(),
                output: main_output(site),
                node: op.node.clone(),
                role: op.role,
                precision,
                reason,
                layer: layer.map(Box::new),
            });

            let types = |name: &str| sized.get(name).or(flow.program.main.ty(name));
            let flops = site
                .call
                .or(flow.meaning(OpId(index)).filter(|call| call.def.is_outline))
                .and_then(|call| (call.def.flops?)(&Infer::new(call, &types), ASSUMED_SIZE).ok())
                .unwrap_or(0.0);
            all_flops += flops;
            narrow_flops += flops * narrow as f64;
            step_flops += flops * (narrow + wide) as f64;
            half_flops += if precision.is_some_and(DType::is_half) { flops } else { 0.0 };
        }
        let state_bytes = state_bytes(flow.program);
        let unknown = (0..flow.sites.len()).filter(|&op| verdicts[op].reason == Reason::Unknown);
        let held: HashSet<_> = unknown.flat_map(|op| flow.operands(OpId(op))).collect();
        let held =
            held.into_iter().filter_map(|value| flow.var(value)).filter(|var| var.kind == VarKind::Param);
        Self {
            dtype: settings.dtype,
            level: settings.level,
            target: settings.target,
            unknown_weight_bytes: bytes(held),
            loss: flow.program.loss.clone(),
            learning_rate: None,
            loss_scale: None,
            masters: Vec::new(),
            casts: 0,
            cast_bytes: 0,
            half_flops: if all_flops > 0.0 { half_flops / all_flops } else { 0.0 },
            recipe: settings.recipe,
            narrow_flops: settings
                .recipe
                .map(|_| if step_flops > 0.0 { narrow_flops / step_flops } else { 0.0 }),
            state_bytes_before: state_bytes,
            state_bytes_after: state_bytes,
            decisions,
        }
    }

    /// What an audit needs to know of ops that are rewritten already, or never were.
    #[cfg(feature = "run")]
    pub(crate) fn of_run(program: &Program, training: &Training) -> Self {
        let mut program = program.clone();
        crate::passes::Opened::open(&mut program, usize::MAX);
        let decide = |op: &crate::ir::Op| {
            let read = op.inputs.names().filter(|_| op.kind != "cast");
            let mut dtypes =
                op.outputs.names().chain(read).filter_map(|name| program.main.var(name)?.dtype());
            let (precision, reason) = (dtypes.find(|dtype| dtype.is_half()), Reason::Untouched);
            Decision {
                op: op.kind.clone(),
                output: String::new(),
                node: None,
                role: op.role,
                precision,
                reason,
                layer: None,
            }
        };
        let decisions =
            Vec::from_iter(program.main.ops.iter().filter(|op| Marker::of(op).is_none()).map(decide));
        Self {
            dtype: decisions.iter().find_map(|decision| decision.precision).unwrap_or(DType::Fp32),
            level: Level::default(),
            target: Target::Halfpass,
            loss: program.loss.clone(),
            learning_rate: training.learning_rate.clone(),
            loss_scale: training.loss_scale.clone(),
            masters: training.masters.clone(),
            casts: 0,
            cast_bytes: 0,
            half_flops: 0.0,
            recipe: None,
            narrow_flops: None,
            unknown_weight_bytes: 0,
            state_bytes_before: 0,
            state_bytes_after: 0,
            decisions,
        }
    }

    /// Says so if the rewrite has a recipe that no layer follows.
    pub fn idle_recipe(&self, spelling: Spelling) -> Option<String> {
        self.why_idle().map(|words| spell(&words, spelling))
    }

    pub(crate) fn why_idle(&self) -> Option<String> {
        let recipe = self.recipe.filter(|_| self.layers().all(|(_, layer)| layer.narrow.is_empty()))?;
        let is_end =
            |(_, layer): (usize, &Layer)| matches!(layer.why, Some(Wide::FirstLayer | Wide::LastLayer));
        let why = match self.layers().count() {
            0 => "the program has no matmul of an activation with a weight".to_owned(),
            _ if self.layers().any(is_end) => {
                format!("the first and the last stay wide without {}", setting_at("keep_narrow", "*"))
            }
            _ => "all are kept wide".to_owned(),
        };
        Some(format!("no layer runs in {recipe}: {why}"))
    }

    /// Each layer under a recipe, with the position of its decision.
    pub(crate) fn layers(&self) -> impl Iterator<Item = (usize, &Layer)> {
        self.decisions
            .iter()
            .enumerate()
            .filter_map(|(index, decision)| Some((index, decision.layer.as_deref()?)))
    }

    pub(super) fn count_casts(&mut self, model: &Model) {
        (self.casts, self.cast_bytes) = (model.casts, model.cast_bytes);
    }

    /// Counts one cast of each of `values`. Those that the program has folded into its ops are scalars.
    pub(crate) fn count_casts_of(&mut self, values: &[String], program: &Program) {
        let elements =
            |value: &String| program.main.ty(value).map_or(1, |ty| ty.elements_given(ASSUMED_SIZE));
        self.casts = values.len();
        self.cast_bytes = values.iter().map(elements).fold(0, u64::saturating_add).saturating_mul(CAST_BYTES);
    }

    pub(super) fn finish(&mut self, program: &Program, storage: &Storage, training: &Training) {
        (self.learning_rate, self.loss_scale) = (training.learning_rate.clone(), training.loss_scale.clone());
        self.masters = storage.masters.clone().into_iter().collect();
        self.state_bytes_after = state_bytes(program);
    }
}

/// The first output that is no side result.
fn main_output(site: &Site) -> String {
    let is_side =
        |slot: &str| site.call.and_then(|call| call.def.output_slot(slot)).is_some_and(|slot| slot.side);
    let main = site.op.outputs.entries().find(|(slot, _)| !is_side(slot)).map(|(_, name)| name);
    main.or_else(|| site.op.outputs.names().next()).unwrap_or_default().to_owned()
}

fn state_bytes(program: &Program) -> u64 {
    bytes(program.main.vars().filter(|var| var.is_persistable()))
}

fn bytes<'a>(vars: impl Iterator<Item = &'a Var>) -> u64 {
    vars.filter_map(|var| var.ty.as_ref())
        .map(|ty| ty.elements_given(ASSUMED_SIZE).saturating_mul(ty.dtype.size() as u64))
        .fold(0, u64::saturating_add)
}

/// The summary names this many groups of fp32 ops, and this many op types in each.
const SHOWN: usize = 6;

impl Display for AmpReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let half_ops =
            self.decisions.iter().filter(|decision| decision.precision.is_some_and(DType::is_half)).count();
        let target =
            if self.target == Target::Halfpass { String::new() } else { format!(" for {}", self.target) };
        writeln!(
            f,
            "{} {}{target}: {half_ops} of {} ops in half precision",
            self.dtype,
            self.level,
            self.decisions.len()
        )?;
        writeln!(f, "  masters        {}", self.masters.len())?;
        let apart = match (self.learning_rate.is_some() && self.dtype.is_half(), self.masters.is_empty()) {
            (_, false) => ", besides each weight's gradient and sync casts",
            (true, true) => ", besides each weight's gradient cast",
            (false, true) => "",
        };
        writeln!(f, "  casts          {}, moving {} a step{apart}", self.casts, Bytes(self.cast_bytes))?;
        writeln!(f, "  half FLOPs     {:.1}% of matmul and convolution", self.half_flops * 100.0)?;
        if let Some((recipe, share)) = self.recipe.zip(self.narrow_flops) {
            let narrow = self.layers().filter(|(_, layer)| !layer.narrow.is_empty()).count();
            writeln!(
                f,
                "  {recipe:<14} {narrow} of {} layers, {:.1}% of those FLOPs",
                self.layers().count(),
                share * 100.0
            )?;
        }
        if self.unknown_weight_bytes > 0 {
            let held = Bytes(self.unknown_weight_bytes);
            writeln!(
                f,
                "  unknown ops    hold {held} of weights, which keep their dtypes; not all their FLOPs may be counted"
            )?;
        }
        writeln!(
            f,
            "  state          {} before, {} after",
            Bytes(self.state_bytes_before),
            Bytes(self.state_bytes_after)
        )?;
        for (label, name) in
            [("loss", &self.loss), ("learning rate", &self.learning_rate), ("loss scale", &self.loss_scale)]
        {
            name.iter().try_for_each(|name| writeln!(f, "  {label:<14} {}", escape_controls(name)))?;
        }
        let mut kept: IndexMap<String, IndexMap<&str, usize>> = IndexMap::new();
        for decision in
            self.decisions.iter().filter(|decision| decision.role != Role::Backward && self.dtype.is_half())
        {
            if decision.precision == Some(DType::Fp32) && decision.reason != Reason::Untouched {
                *kept.entry(decision.reason.to_string()).or_default().entry(&decision.op).or_default() += 1;
            }
        }
        if !kept.is_empty() {
            writeln!(f, "forward ops kept in fp32:")?;
        }
        for (reason, ops) in kept.iter().take(SHOWN) {
            let mut shown: Vec<String> =
                ops.iter().take(SHOWN).map(|(op, count)| format!("{count} {op}")).collect();
            shown.extend((ops.len() > SHOWN).then(|| "and more".to_owned()));
            writeln!(f, "  {}: {reason}", escape_controls(&shown.join(", ")))?;
        }
        if kept.len() > SHOWN {
            writeln!(f, "  and others, for {} more reasons", kept.len() - SHOWN)?;
        }
        Ok(())
    }
}

struct Bytes(u64);

impl Display for Bytes {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")].into_iter().find(|(size, _)| self.0 as f64 >= *size) {
            Some((size, unit)) => write!(f, "{:.1} {unit}", self.0 as f64 / size),
            None => write!(f, "{} bytes", self.0),
        }
    }
}

fn as_text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

fn role_name<S: Serializer>(role: &Role, serializer: S) -> Result<S::Ok, S::Error> {
    role.name().serialize(serializer)
}

fn recipe_name<S: Serializer>(recipe: &Option<Recipe>, serializer: S) -> Result<S::Ok, S::Error> {
    recipe.map(Recipe::name).serialize(serializer)
}

fn dtype_name<S: Serializer>(dtype: &Option<DType>, serializer: S) -> Result<S::Ok, S::Error> {
    dtype.map(DType::name).serialize(serializer)
}
