//! What the stand-in's cuDNN refuses. halfpass's own tests hold its results against other implementations.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as Type, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::{self, cudnnStatus_t as Status};
use cudarc::driver::DevicePtr;

use crate::support::Gpu;

/// The place of the first engine that can run an fp16 convolution.
const SUITABLE: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mistake {
    None,
    MissingAttribute,
    WrongType,
    WrongOutputSize,
    Unfinalized,
    Destroyed,
    Misaligned,
    ShortWorkspace,
    Overlap,
    FirstEngine,
}

fn check(status: Status) -> Result<(), u32> {
    if status as u32 == 0 { Ok(()) } else { Err(status as u32) }
}

fn create(kind: Kind) -> i64 {
    let mut descriptor = null_mut();
    // SAFETY: it writes one handle.
    check(unsafe { sys::cudnnBackendCreateDescriptor(kind, &mut descriptor) }).unwrap();
    descriptor as i64
}

/// An attribute of a 32-bit type has one element here, which is the low half of its word.
fn build(kind: Kind, attributes: &[(Name, Type, &[i64])]) -> Result<i64, u32> {
    let descriptor = create(kind) as *mut c_void;
    // SAFETY: each array is at least as long as it is said to be.
    unsafe {
        for &(name, ty, values) in attributes {
            check(sys::cudnnBackendSetAttribute(
                descriptor,
                name,
                ty,
                values.len() as i64,
                values.as_ptr().cast(),
            ))?;
        }
        check(sys::cudnnBackendFinalize(descriptor)).map(|()| descriptor as i64)
    }
}

/// Slides the filter `[2, 1]` along the row `[1, 2, 3]`.
fn convolve(mistake: Mistake) -> Result<Vec<f32>, u32> {
    let (gpu, is) = (Gpu::new(), |which| mistake == which);
    let mut handle = null_mut();
    // SAFETY: it writes one handle, and the stream is alive.
    unsafe {
        check(sys::cudnnCreate(&mut handle))?;
        check(sys::cudnnSetStream(handle, gpu.stream.cu_stream().cast()))?;
    }
    let tensor = |id, width| {
        let attributes: [(_, _, &[i64]); 5] = [
            (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, &[16]),
            (
                CUDNN_ATTR_TENSOR_UNIQUE_ID,
                if is(Mistake::WrongType) { CUDNN_TYPE_INT32 } else { CUDNN_TYPE_INT64 },
                &[id],
            ),
            (
                CUDNN_ATTR_TENSOR_DATA_TYPE,
                CUDNN_TYPE_DATA_TYPE,
                &[sys::cudnnDataType_t::CUDNN_DATA_HALF as i64],
            ),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, &[1, 1, 1, width]),
            (CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, &[width, 1, width, 1]),
        ];
        build(CUDNN_BACKEND_TENSOR_DESCRIPTOR, &attributes[usize::from(is(Mistake::MissingAttribute))..])
    };
    let x = if is(Mistake::Unfinalized) { create(CUDNN_BACKEND_TENSOR_DESCRIPTOR) } else { tensor(1, 3)? };
    let (filter, y) = (tensor(2, 2)?, tensor(3, 2 + i64::from(is(Mistake::WrongOutputSize)))?);
    let window = build(
        CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        &[
            (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &[0]),
            (CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, &[1]),
            (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, &[2]),
            (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, &[0, 0]),
            (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, &[0, 0]),
            (CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, &[1, 1]),
            (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, &[1, 1]),
        ],
    )?;
    let part = CUDNN_TYPE_BACKEND_DESCRIPTOR;
    let operation = build(
        CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
        &[
            (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, &[1f32.to_bits().into()]),
            (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, &[0]),
            (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, part, &[window]),
            (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, part, &[x]),
            (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, part, &[filter]),
            (CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, part, &[y]),
        ],
    )?;
    let on_gpu = &[handle as i64][..];
    let graph = build(
        CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
        &[
            (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, on_gpu),
            (CUDNN_ATTR_OPERATIONGRAPH_OPS, part, &[operation]),
        ],
    )?;
    let heuristic = build(
        CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
        &[
            (CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &[3]),
            (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, part, &[graph]),
        ],
    )?;
    let mut configs = [(); SUITABLE + 1].map(|()| create(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
    let (room, list) = (configs.len() as i64, configs.as_mut_ptr().cast());
    // SAFETY: the array holds that many descriptors.
    check(unsafe {
        sys::cudnnBackendGetAttribute(heuristic as _, CUDNN_ATTR_ENGINEHEUR_RESULTS, part, room, &mut 0, list)
    })?;
    let config = configs[if is(Mistake::FirstEngine) { 0 } else { SUITABLE }];
    let plan = build(
        CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
        &[
            (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, on_gpu),
            (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, part, &[config]),
        ],
    )?;

    let workspace = vec![0.0; 4 - usize::from(is(Mistake::ShortWorkspace))];
    let memory = [&[1.0, 2.0, 3.0, 4.0][..], &[2.0, 1.0], &[0.0; 2], &workspace].map(|values| {
        gpu.upload(&Vec::from_iter(values.iter().map(|&value| half::f16::from_f32(value).to_bits())))
    });
    let mut pointers = memory.each_ref().map(|memory| memory.device_ptr(&gpu.stream).0 as i64);
    match mistake {
        Mistake::Misaligned => pointers[0] += 2,
        Mistake::Overlap => pointers[2] = pointers[0],
        // SAFETY: `build` created it.
        Mistake::Destroyed => check(unsafe { sys::cudnnBackendDestroyDescriptor(window as _) })?,
        _ => {}
    }
    let pack = build(
        CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
        &[
            (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, &[1, 2, 3]),
            (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, &pointers[..3]),
            (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, &pointers[3..]),
        ],
    )?;
    // SAFETY: the stand-in looks every handle and address up.
    check(unsafe { sys::cudnnBackendExecute(handle, plan as _, pack as _) })?;
    Ok(gpu.download(&memory[2]).into_iter().map(|bits| half::f16::from_bits(bits).to_f32()).collect())
}

#[test]
#[ignore = "needs CUDA"]
fn a_convolution_runs_unless_one_thing_is_wrong() {
    use Mistake::*;
    assert_eq!(convolve(None), Ok(vec![4.0, 7.0]));
    for mistake in [
        MissingAttribute,
        WrongType,
        WrongOutputSize,
        Unfinalized,
        Destroyed,
        Misaligned,
        ShortWorkspace,
        Overlap,
    ] {
        assert_eq!(convolve(mistake), Err(Status::CUDNN_STATUS_BAD_PARAM as u32), "{mistake:?}");
    }
    assert_eq!(convolve(FirstEngine), Err(Status::CUDNN_STATUS_NOT_SUPPORTED as u32));
}
