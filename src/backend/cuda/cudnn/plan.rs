//! Describes a convolution to cuDNN, and chooses the engine that will run it.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnBackendHeurMode_t::{CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
use cudarc::cudnn::sys::cudnnBackendNumericalNote_t::*;
use cudarc::cudnn::sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
use cudarc::cudnn::sys::cudnnDataType_t::{CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT, CUDNN_DATA_HALF};

use super::api::{Cudnn, Descriptor, DevicePointer, NumericalNote};
use super::convolution::{Axis, Convolution};
use crate::error::{Error, Result};
use crate::ir::DType;
use crate::kernel::ConvTarget;

/// An engine's workspace may hold a copy of each tensor, and this much more.
const SPARE_WORKSPACE: usize = 256 << 20;
/// The names of the input, the filter and the output.
const IDS: [i64; 3] = [1, 2, 3];

/// Its fields are dropped in order, each descriptor before those that it names.
pub(in super::super) struct Plan {
    pub(super) execution: Descriptor,
    pub(super) workspace_bytes: usize,
    pub(super) _config: Descriptor,
    _parts: [Descriptor; 7],
}

impl Plan {
    /// Takes the first engine in the heuristic's order that suits. `on_gpu` is given the graph, the heuristic and
    /// each plan before they are finalized, to say which GPU they are for.
    pub(super) fn new(
        library: &'static Cudnn,
        convolution: &Convolution,
        on_gpu: impl Fn(Descriptor) -> Result<Descriptor>,
    ) -> Result<Self> {
        let for_gpu = |kind| on_gpu(Descriptor::new(library, kind)?);
        let [x, filter, y] = [0, 1, 2].map(|index| tensor(library, convolution, index));
        let (x, filter, y, window) = (x?, filter?, y?, window(library, convolution.axes)?);
        let operation = operation(library, convolution.target, [&window, &x, &filter, &y])?;
        let graph = for_gpu(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .with(CUDNN_ATTR_OPERATIONGRAPH_OPS, &[operation.raw])?
            .finalized()?;
        let elements: usize = convolution.shapes().iter().map(|shape| shape.iter().product::<usize>()).sum();
        let limit = elements * convolution.dtype.size() + SPARE_WORKSPACE;
        // For fp32 the first list may hold only TF32. For halves, our own products have the tensor cores that
        // the second list lacks.
        let fallback = (convolution.dtype == DType::Fp32).then_some(CUDNN_HEUR_MODE_FALLBACK);
        for mode in [CUDNN_HEUR_MODE_A].into_iter().chain(fallback) {
            let heuristic = for_gpu(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
                .with(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &[graph.raw])?
                .with(CUDNN_ATTR_ENGINEHEUR_MODE, &[mode])?
                .finalized()?;
            let configs =
                heuristic.descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)?;
            for config in configs {
                // The lists also hold engines that turn out not to support the convolution.
                if !numerical_notes(&config).is_ok_and(|notes| keeps_arithmetic(&notes, convolution.dtype)) {
                    continue;
                }
                let execution = for_gpu(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
                    .with(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &[config.raw]);
                let Ok(execution) = execution.and_then(Descriptor::finalized) else { continue };
                if let [bytes] = execution.values::<i64>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?[..]
                    && bytes as usize <= limit
                {
                    let _parts = [heuristic, graph, operation, window, x, filter, y];
                    return Ok(Self { execution, workspace_bytes: bytes as usize, _config: config, _parts });
                }
            }
        }
        Err(Error::device("it has no deterministic engine that keeps the precision and fits the workspace"))
    }
}

/// What one run needs beside its plan: the addresses of the three tensors and of the workspace.
pub(super) fn variant_pack(library: &'static Cudnn, pointers: [u64; 4]) -> Result<Descriptor> {
    let pointers = pointers.map(DevicePointer);
    Descriptor::new(library, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
        .with(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &IDS)?
        .with(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &pointers[..3])?
        .with(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, &pointers[3..])?
        .finalized()
}

pub(super) fn numerical_notes(config: &Descriptor) -> Result<Vec<NumericalNote>> {
    match &config.descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR)?[..] {
        [engine] => engine.values(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE),
        _ => Err(Error::device("a configuration has no engine")),
    }
}

/// Whether the engine sums the products of the inputs as they are, in fp32 and in a fixed order.
fn keeps_arithmetic(notes: &[NumericalNote], dtype: DType) -> bool {
    let has = |note| notes.contains(&NumericalNote(note as u32));
    // Winograd's and Fourier's transforms round the inputs, and carry an overflow to outputs that never read it.
    let departures = [
        CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
        CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
        CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
        CUDNN_NUMERICAL_NOTE_WINOGRAD,
        CUDNN_NUMERICAL_NOTE_FFT,
    ];
    // No other note marks the engines that cut fp32 to TF32.
    let is_tf32 = dtype == DType::Fp32 && has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
    !is_tf32 && !departures.into_iter().any(has)
}

/// cuDNN lists the channels second wherever they lie in memory.
fn tensor(library: &'static Cudnn, convolution: &Convolution, index: usize) -> Result<Descriptor> {
    let [count, height, width, channels] = convolution.shapes()[index].map(|size| size as i64);
    let dtype = match convolution.dtype {
        DType::Fp16 => CUDNN_DATA_HALF,
        DType::Bf16 => CUDNN_DATA_BFLOAT16,
        DType::Fp32 => CUDNN_DATA_FLOAT,
        other => unreachable!("a convolution in {other} does not go to cuDNN"),
    };
    Descriptor::new(library, CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
        .with(CUDNN_ATTR_TENSOR_UNIQUE_ID, &[IDS[index]])?
        .with(CUDNN_ATTR_TENSOR_DATA_TYPE, &[dtype])?
        .with(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[Convolution::ALIGNMENT as i64])?
        .with(CUDNN_ATTR_TENSOR_DIMENSIONS, &[count, channels, height, width])?
        .with(CUDNN_ATTR_TENSOR_STRIDES, &[height * width * channels, 1, width * channels, channels])?
        .finalized()
}

/// The number of groups follows from the tensors' channels.
fn window(library: &'static Cudnn, axes: [Axis; 2]) -> Result<Descriptor> {
    let each = |size: fn(Axis) -> usize| axes.map(|axis| size(axis) as i64);
    Descriptor::new(library, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
        .with(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, &[CUDNN_DATA_FLOAT])?
        .with(CUDNN_ATTR_CONVOLUTION_CONV_MODE, &[CUDNN_CROSS_CORRELATION])?
        .with(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &[axes.len() as i64])?
        .with(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &each(|axis| axis.padding[0]))?
        .with(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &each(|axis| axis.padding[1]))?
        .with(CUDNN_ATTR_CONVOLUTION_DILATIONS, &each(|axis| axis.dilation))?
        .with(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &each(|axis| axis.stride))?
        .finalized()
}

/// `parts` are the window, the input, the filter and the output.
fn operation(library: &'static Cudnn, target: ConvTarget, parts: [&Descriptor; 4]) -> Result<Descriptor> {
    let (kind, [names @ .., alpha, beta]) = match target {
        ConvTarget::Output => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
        ConvTarget::Input => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        ConvTarget::Filter => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    };
    let mut operation = Descriptor::new(library, kind)?;
    for (name, part) in names.into_iter().zip(parts) {
        operation = operation.with(name, &[part.raw])?;
    }
    operation.with(alpha, &[1f32])?.with(beta, &[0f32])?.finalized()
}
