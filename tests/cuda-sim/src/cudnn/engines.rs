//! The engines that the heuristic offers. Each of the first ones has its own reason not to be chosen.

use super::descriptor::{Descriptor, kind, name};
use super::graph::Operation;
use super::{Error, FLAW, Flaw, Result};
use crate::float::Format;
use crate::settings::SETTINGS;

const TENSOR_CORE: i64 = 0;
const DOWN_CONVERT_INPUTS: i64 = 1;
const REDUCED_PRECISION_REDUCTION: i64 = 2;
const FFT: i64 = 3;
const NONDETERMINISTIC: i64 = 4;
const WINOGRAD: i64 = 5;
const STRICT_NAN_PROP: i64 = 9;

pub struct Engine {
    pub notes: Vec<i64>,
    pub workspace_bytes: usize,
    /// Whether a plan can be made of it.
    pub builds: bool,
    /// Whether it would give the declared result, and the same one each time. No other is run.
    pub is_exact: bool,
    /// Whether the heuristic lists it in its fallback mode, and not in the others.
    pub is_fallback: bool,
}

impl Engine {
    pub fn all(operation: &Operation) -> Vec<Self> {
        let geometry = &operation.geometry;
        if !operation.is_aligned() || geometry.format == Format::Bf16 && SETTINGS.sm < 80 {
            return Vec::new();
        }
        let workspace_bytes = geometry.len(1) * 4;
        let engine = |notes: &[i64], is_exact| Self {
            notes: notes.to_vec(),
            workspace_bytes,
            builds: true,
            is_exact,
            is_fallback: false,
        };
        let departures = [NONDETERMINISTIC, REDUCED_PRECISION_REDUCTION, DOWN_CONVERT_INPUTS, WINOGRAD, FFT];
        let mut engines = Vec::from(departures.map(|note| engine(&[note], false)));
        engines.push(Self { workspace_bytes: 1 << 40, ..engine(&[], true) });
        engines.push(Self { builds: false, ..engine(&[], true) });
        if *FLAW != Some(Flaw::NoEngine) {
            // As in the real library, no other note tells that fp32 is cut to TF32.
            engines.push(engine(&[TENSOR_CORE], geometry.format != Format::F32));
            engines.push(Self { is_fallback: true, ..engine(&[STRICT_NAN_PROP], true) });
        }
        engines
    }

    /// That of an engine's descriptor or a configuration's, which here hold the same attributes.
    pub fn of(descriptor: &Descriptor) -> Result<(Self, Operation)> {
        let operation = Operation::of_graph(descriptor, name::ENGINE_GRAPH)?;
        let engine = Self::all(&operation).into_iter().nth(descriptor.one(name::ENGINE_INDEX) as usize);
        Ok((engine.ok_or_else(|| Error::BadParam.because("there is no such engine"))?, operation))
    }

    pub fn of_plan(plan: &Descriptor) -> Result<(Self, Operation)> {
        Self::of(&plan.follow(name::PLAN_CONFIG, &[kind::CONFIG])?)
    }
}
