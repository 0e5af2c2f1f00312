//! Descriptors, and the attributes that each kind takes.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Mutex;

use super::{Error, Result};
use crate::context::{Handle, Registry};

pub static DESCRIPTORS: Registry<Mutex<Descriptor>> = Registry::new();

/// `cudnnBackendDescriptorType_t`.
pub mod kind {
    pub const CONVOLUTION: u32 = 1;
    pub const ENGINE: u32 = 2;
    pub const CONFIG: u32 = 3;
    pub const HEURISTIC: u32 = 4;
    pub const PLAN: u32 = 5;
    pub const FORWARD: u32 = 10;
    pub const BACKWARD_FILTER: u32 = 11;
    pub const BACKWARD_DATA: u32 = 12;
    pub const GRAPH: u32 = 15;
    pub const VARIANT_PACK: u32 = 16;
    pub const TENSOR: u32 = 17;
}

/// `cudnnBackendAttributeType_t`.
pub mod ty {
    pub const HANDLE: u32 = 0;
    pub const DATA_TYPE: u32 = 1;
    pub const INT64: u32 = 3;
    pub const FLOAT: u32 = 4;
    pub const POINTER: u32 = 6;
    pub const CONVOLUTION_MODE: u32 = 7;
    pub const HEURISTIC_MODE: u32 = 8;
    pub const NUMERICAL_NOTE: u32 = 11;
    pub const DESCRIPTOR: u32 = 15;

    pub fn is_wide(ty: u32) -> bool {
        matches!(ty, HANDLE | INT64 | POINTER | DESCRIPTOR)
    }
}

/// `cudnnBackendAttributeName_t`.
pub mod name {
    pub const COMPUTE_TYPE: u32 = 100;
    pub const CONVOLUTION_MODE: u32 = 101;
    pub const DILATIONS: u32 = 102;
    pub const FILTER_STRIDES: u32 = 103;
    pub const POST_PADDINGS: u32 = 104;
    pub const PRE_PADDINGS: u32 = 105;
    pub const SPATIAL_DIMS: u32 = 106;
    pub const HEURISTIC_MODE: u32 = 200;
    pub const HEURISTIC_GRAPH: u32 = 201;
    pub const HEURISTIC_RESULTS: u32 = 202;
    pub const CONFIG_ENGINE: u32 = 300;
    pub const PLAN_HANDLE: u32 = 400;
    pub const PLAN_CONFIG: u32 = 401;
    pub const PLAN_WORKSPACE_SIZE: u32 = 402;
    pub const GRAPH_HANDLE: u32 = 800;
    pub const GRAPH_OPS: u32 = 801;
    pub const ALIGNMENT: u32 = 900;
    pub const DATA_TYPE: u32 = 901;
    pub const DIMENSIONS: u32 = 902;
    pub const STRIDES: u32 = 903;
    pub const UNIQUE_ID: u32 = 906;
    pub const PACK_IDS: u32 = 1000;
    pub const PACK_POINTERS: u32 = 1001;
    pub const PACK_WORKSPACE: u32 = 1003;
    pub const ENGINE_GRAPH: u32 = 1300;
    pub const ENGINE_INDEX: u32 = 1301;
    pub const ENGINE_NOTES: u32 = 1303;

    /// An operation's alpha. Its beta, its convolution and its three tensors follow.
    pub fn alpha(operation: u32) -> Option<u32> {
        use super::kind::*;
        [FORWARD, BACKWARD_DATA, BACKWARD_FILTER]
            .iter()
            .position(|&it| it == operation)
            .map(|at| 700 + 6 * at as u32)
    }
}

/// The name, the type and the number of elements of each attribute of a kind. All are required.
fn schema(of: u32) -> Option<Vec<(u32, u32, RangeInclusive<usize>)>> {
    use name::*;
    let one = |name, ty| (name, ty, 1..=1);
    Some(match of {
        kind::CONVOLUTION => [DILATIONS, FILTER_STRIDES, POST_PADDINGS, PRE_PADDINGS]
            .map(|name| (name, ty::INT64, 2..=2))
            .into_iter()
            .chain([
                one(COMPUTE_TYPE, ty::DATA_TYPE),
                one(CONVOLUTION_MODE, ty::CONVOLUTION_MODE),
                one(SPATIAL_DIMS, ty::INT64),
            ])
            .collect(),
        kind::TENSOR => vec![
            one(ALIGNMENT, ty::INT64),
            one(DATA_TYPE, ty::DATA_TYPE),
            (DIMENSIONS, ty::INT64, 4..=4),
            (STRIDES, ty::INT64, 4..=4),
            one(UNIQUE_ID, ty::INT64),
        ],
        kind::GRAPH => vec![one(GRAPH_HANDLE, ty::HANDLE), one(GRAPH_OPS, ty::DESCRIPTOR)],
        kind::HEURISTIC => {
            vec![one(HEURISTIC_MODE, ty::HEURISTIC_MODE), one(HEURISTIC_GRAPH, ty::DESCRIPTOR)]
        }
        kind::ENGINE => vec![one(ENGINE_GRAPH, ty::DESCRIPTOR), one(ENGINE_INDEX, ty::INT64)],
        // Only the heuristic fills one in.
        kind::CONFIG => vec![],
        kind::PLAN => vec![one(PLAN_HANDLE, ty::HANDLE), one(PLAN_CONFIG, ty::DESCRIPTOR)],
        kind::VARIANT_PACK => vec![
            (PACK_IDS, ty::INT64, 1..=64),
            (PACK_POINTERS, ty::POINTER, 1..=64),
            one(PACK_WORKSPACE, ty::POINTER),
        ],
        _ => {
            let first = alpha(of)?;
            (first..first + 6)
                .map(|name| one(name, if name < first + 2 { ty::FLOAT } else { ty::DESCRIPTOR }))
                .collect()
        }
    })
}

#[derive(Clone)]
pub struct Descriptor {
    pub kind: u32,
    /// Every element is widened to 64 bits; a float keeps its bits.
    pub attributes: BTreeMap<u32, Vec<i64>>,
    pub finalized: bool,
}

impl Descriptor {
    pub fn new(kind: u32) -> Result<Self> {
        Error::NotSupported.unless(schema(kind).is_some(), format_args!("unknown descriptor type {kind}"))?;
        Ok(Self { kind, attributes: BTreeMap::new(), finalized: false })
    }

    /// A copy of a descriptor that is alive and finalized.
    pub fn find(handle: Handle, kinds: &[u32]) -> Result<Self> {
        let found =
            DESCRIPTORS.get(handle).map_err(|_| Error::BadParam.because("a descriptor does not exist"))?;
        let found = found.lock().unwrap().clone();
        let kind = found.kind;
        Error::BadParam
            .unless(kinds.contains(&kind), format_args!("descriptor type {kind} is not in {kinds:?}"))?;
        Error::BadParam
            .unless(found.finalized, format_args!("a descriptor of type {kind} is not finalized"))?;
        Ok(found)
    }

    pub fn set(&mut self, name: u32, ty: u32, values: Vec<i64>) -> Result {
        Error::BadParam.unless(!self.finalized, "a finalized descriptor cannot change")?;
        let (kind, count) = (self.kind, values.len());
        let fits = |entry: &(u32, u32, RangeInclusive<usize>)| {
            (entry.0, entry.1) == (name, ty) && entry.2.contains(&count)
        };
        Error::BadParam.unless(
            schema(kind).iter().flatten().any(fits),
            format_args!("descriptor type {kind} has no attribute {name} of {count} elements of type {ty}"),
        )?;
        self.attributes.insert(name, values);
        Ok(())
    }

    pub fn require_all(&self) -> Result {
        schema(self.kind).iter().flatten().try_for_each(|(name, ..)| {
            Error::BadParam
                .unless(self.attributes.contains_key(name), format_args!("attribute {name} is not set"))
        })
    }

    pub fn one(&self, name: u32) -> i64 {
        self.attributes[&name][0]
    }

    /// The descriptor that an attribute names.
    pub fn follow(&self, name: u32, kinds: &[u32]) -> Result<Self> {
        Self::find(self.one(name) as Handle, kinds)
    }
}
