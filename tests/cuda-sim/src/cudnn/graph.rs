//! What descriptors mean, and the rules that finalizing them enforces.

use super::descriptor::{Descriptor, kind, name};
use super::engines::Engine;
use super::{Error, HANDLES, Result};
use crate::context::Handle;
use crate::convolution::{Convolution, Geometry, TENSORS};
use crate::float::Format;
use crate::memory;

/// By the tensor that they write.
const OPERATIONS: [u32; 3] = [kind::BACKWARD_DATA, kind::BACKWARD_FILTER, kind::FORWARD];
const DATA_FLOAT: i64 = 0;
const CROSS_CORRELATION: i64 = 1;

pub struct Tensor {
    id: i64,
    alignment: u64,
    format: Format,
    shape: [usize; 4],
}

pub struct Operation {
    pub geometry: Geometry,
    tensors: [Tensor; 3],
}

pub fn validate(descriptor: &Descriptor) -> Result {
    descriptor.require_all()?;
    let is_live = |name| {
        Error::BadParam
            .unless(HANDLES.get(descriptor.one(name) as Handle).is_ok(), "the handle does not exist")
    };
    match descriptor.kind {
        kind::TENSOR => Tensor::new(descriptor).map(drop),
        kind::CONVOLUTION => {
            let settings =
                [name::COMPUTE_TYPE, name::CONVOLUTION_MODE, name::SPATIAL_DIMS].map(|it| descriptor.one(it));
            let rule = "only 2-D cross-correlation with fp32 sums is served";
            Error::NotSupported.unless(settings == [DATA_FLOAT, CROSS_CORRELATION, 2], rule)?;
            let least = [
                (name::DILATIONS, 1),
                (name::FILTER_STRIDES, 1),
                (name::PRE_PADDINGS, 0),
                (name::POST_PADDINGS, 0),
            ];
            let in_range =
                least.iter().all(|(name, least)| descriptor.attributes[name].iter().all(|it| it >= least));
            Error::BadParam
                .unless(in_range, "strides and dilations must be positive, and paddings not negative")
        }
        kind::GRAPH => {
            is_live(name::GRAPH_HANDLE).and(descriptor.follow(name::GRAPH_OPS, &OPERATIONS).map(drop))
        }
        kind::HEURISTIC => {
            Error::BadParam
                .unless((0..4).contains(&descriptor.one(name::HEURISTIC_MODE)), "unknown heuristic mode")?;
            Operation::of_graph(descriptor, name::HEURISTIC_GRAPH).map(drop)
        }
        kind::ENGINE => Engine::of(descriptor).map(drop),
        kind::CONFIG => Err(Error::NotSupported.because("configurations come only from the heuristic")),
        kind::PLAN => {
            is_live(name::PLAN_HANDLE)?;
            // This is no mistake of the caller's, so nothing is printed.
            Engine::of_plan(descriptor)?.0.builds.then_some(()).ok_or(Error::NotSupported)
        }
        kind::VARIANT_PACK => {
            let [ids, pointers] =
                [name::PACK_IDS, name::PACK_POINTERS].map(|name| descriptor.attributes[&name].len());
            Error::BadParam.unless(ids == pointers, "a variant pack needs one pointer for each id")
        }
        _ => Operation::new(descriptor).map(drop),
    }
}

impl Tensor {
    fn new(descriptor: &Descriptor) -> Result<Self> {
        let format = match descriptor.one(name::DATA_TYPE) {
            DATA_FLOAT => Format::F32,
            2 => Format::F16,
            9 => Format::Bf16,
            other => return Err(Error::NotSupported.because(format_args!("data type {other} is not served"))),
        };
        let sizes = &descriptor.attributes[&name::DIMENSIONS];
        Error::BadParam.unless(sizes.iter().all(|&size| size > 0), "dimensions must be positive")?;
        let [count, channels, height, width] = [0, 1, 2, 3].map(|axis| sizes[axis]);
        let dense = [height * width * channels, 1, width * channels, channels];
        Error::NotSupported
            .unless(descriptor.attributes[&name::STRIDES] == dense, "tensors must be dense NHWC")?;
        let alignment = descriptor.one(name::ALIGNMENT) as u64;
        Error::BadParam.unless(alignment.is_power_of_two(), "the alignment must be a power of two")?;
        let shape = [count, height, width, channels].map(|size| size as usize);
        Ok(Self { id: descriptor.one(name::UNIQUE_ID), alignment, format, shape })
    }
}

impl Operation {
    /// That of the graph which an attribute names.
    pub fn of_graph(descriptor: &Descriptor, name: u32) -> Result<Self> {
        Self::new(&descriptor.follow(name, &[kind::GRAPH])?.follow(name::GRAPH_OPS, &OPERATIONS)?)
    }

    fn new(descriptor: &Descriptor) -> Result<Self> {
        let alpha = name::alpha(descriptor.kind).expect("it is an operation");
        let factors = [alpha, alpha + 1].map(|name| f32::from_bits(descriptor.one(name) as u32));
        Error::NotSupported.unless(factors == [1.0, 0.0], "alpha must be 1 and beta 0")?;
        let window = descriptor.follow(alpha + 2, &[kind::CONVOLUTION])?;
        let [stride, padding, after, dilation] =
            [name::FILTER_STRIDES, name::PRE_PADDINGS, name::POST_PADDINGS, name::DILATIONS]
                .map(|name| [0, 1].map(|axis| window.attributes[&name][axis] as usize));
        let tensor = |name| Tensor::new(&descriptor.follow(name, &[kind::TENSOR])?);
        let (filter, x, y) = (tensor(alpha + 3)?, tensor(alpha + 4)?, tensor(alpha + 5)?);

        Error::BadParam.unless(x.id != y.id && x.id != filter.id && y.id != filter.id, "ids must differ")?;
        Error::NotSupported
            .unless(x.format == filter.format && x.format == y.format, "types must be equal")?;
        let groups = x.shape[3] / filter.shape[3];
        let in_groups = x.shape[3].is_multiple_of(filter.shape[3]) && filter.shape[0].is_multiple_of(groups);
        Error::BadParam.unless(in_groups, "the channels do not divide into groups")?;
        let side = |axis: usize| {
            let window = (filter.shape[axis + 1] - 1) * dilation[axis] + 1;
            let room = (padding[axis] + x.shape[axis + 1] + after[axis]).checked_sub(window);
            room.map_or(0, |room| room / stride[axis] + 1)
        };
        let expected = [x.shape[0], side(0), side(1), filter.shape[0]];
        Error::BadParam
            .unless(y.shape == expected, format_args!("the output is {:?}, not {expected:?}", y.shape))?;

        let target = OPERATIONS.iter().position(|&kind| kind == descriptor.kind).expect("it is an operation");
        let shapes = [x.shape, filter.shape, y.shape];
        let geometry = Geometry { target, format: x.format, shapes, stride, padding, dilation };
        Ok(Self { geometry, tensors: [x, filter, y] })
    }

    pub fn is_aligned(&self) -> bool {
        self.tensors.iter().all(|tensor| tensor.alignment >= 16)
    }

    /// The work on the memory that a variant pack names.
    pub fn bound(self, pack: &Descriptor, workspace_bytes: usize) -> Result<Convolution> {
        let mut extents = [(pack.one(name::PACK_WORKSPACE) as u64, workspace_bytes); 4];
        for (index, tensor) in self.tensors.iter().enumerate() {
            let place = pack.attributes[&name::PACK_IDS].iter().position(|&id| id == tensor.id);
            let place = place
                .ok_or_else(|| Error::BadParam.because(format_args!("id {} has no pointer", tensor.id)))?;
            let address = pack.attributes[&name::PACK_POINTERS][place] as u64;
            extents[index] = (address, self.geometry.len(index) * tensor.format.bytes());
        }
        for (index, &(address, bytes)) in extents.iter().enumerate() {
            let what = TENSORS.get(index).unwrap_or(&"workspace");
            let alignment = self.tensors.get(index).map_or(256, |tensor| tensor.alignment);
            Error::BadParam
                .unless(address.is_multiple_of(alignment), format_args!("the {what} is misaligned"))?;
            memory::find(address, bytes)
                .map_err(|fault| Error::BadParam.because(fault.within(what).message))?;
            let meets =
                |&(start, len): &(u64, usize)| start < address + bytes as u64 && address < start + len as u64;
            let is_read = index < 3 && index != self.geometry.target;
            let is_alone = extents.iter().filter(|extent| meets(extent)).count() == 1;
            Error::BadParam
                .unless(is_read || is_alone, format_args!("the {what} overlaps another tensor"))?;
        }
        Ok(Convolution { geometry: self.geometry, extents })
    }
}
