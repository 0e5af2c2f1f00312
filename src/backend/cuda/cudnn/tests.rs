//! Plans for an H100, built by the real cuDNN with no GPU.

use std::process::Command;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{
    CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP,
    CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP,
};
use cudarc::cudnn::sys::cudnnBackendNumericalNote_t::{
    CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP, CUDNN_NUMERICAL_NOTE_TENSOR_CORE,
};
use cudarc::cudnn::sys::{cudnnBackendAttributeType_t as Type, cudnnBackendDescriptorType_t as Kind};

use super::super::library::Version;
use super::api::{Cudnn, Descriptor, Element, NumericalNote};
use super::convolution::Convolution;
use super::plan::{Plan, numerical_notes, variant_pack};
use crate::error::Result;
use crate::ir::DType::{self, Bf16, Fp16, Fp32, Fp64};
use crate::kernel::{BufferId, Conv, ConvTarget, View};

const H100: &str = r#"{
    "deviceName": "NVIDIA H100 80GB HBM3", "deviceVer": 900, "driverVer": 13000, "cudaDeviceId": 0, "pciDeviceId": 0,
    "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": 132, "smCountOrigin": 0, "warpSize": 32,
    "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64], "regsPerBlock": 65536,
    "maxRegistersPerSM": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048,
    "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": 232448, "oversizedSharedMemoryPerBlock": 0,
    "reservedSharedMemoryPerBlock": 1024, "totalGlobalMem": 85017493504, "smClockRateKHz": 1980000,
    "memClockRateKHz": 2619000, "memoryBusWidth": 5120, "l2CacheSize": 52428800
}"#;

/// The side of the input, the channels in and out, the taps and the stride, of all but the plain products.
const RESNET_50: [[usize; 5]; 11] = [
    [224, 3, 64, 7, 2],
    [56, 64, 64, 3, 1],
    [56, 128, 128, 3, 2],
    [28, 128, 128, 3, 1],
    [28, 256, 256, 3, 2],
    [14, 256, 256, 3, 1],
    [14, 512, 512, 3, 2],
    [7, 512, 512, 3, 1],
    [56, 256, 512, 1, 2],
    [28, 512, 1024, 1, 2],
    [14, 1024, 2048, 1, 2],
];

#[expect(unsafe_code, reason = "names a C type")]
// SAFETY: a C char is one byte.
unsafe impl Element for u8 {
    const TYPE: Type = Type::CUDNN_TYPE_CHAR;
}

/// At batch 128, with the padding that keeps the size.
fn layer(dtype: DType, [side, ins, outs, taps, stride]: [usize; 5], groups: usize) -> Conv {
    let shapes =
        [[128, side, side, ins], [outs, ins / groups, taps, taps], [128, side / stride, side / stride, outs]];
    let [x, filter, y] = shapes.map(|shape| View::dense(BufferId(0), dtype, &shape));
    let (stride, padding) = ([stride; 2], [taps / 2; 2]);
    Conv { target: ConvTarget::Output, x, filter, y, stride, padding, dilation: [1, 1], groups }
}

fn check_plans() {
    let library = Cudnn::get(Version::NEWEST).unwrap();
    let h100 = Descriptor::new(library, Kind::CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
        .and_then(|it| it.with(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, format!("{H100}\0").as_bytes()))
        .and_then(Descriptor::finalized)
        .unwrap();
    let plan = |convolution: &Convolution| -> Result<Plan> {
        Plan::new(library, convolution, |descriptor| match descriptor.kind {
            Kind::CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR => {
                descriptor.with(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, &[h100.raw])
            }
            Kind::CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR => {
                descriptor.with(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, &[h100.raw])
            }
            _ => Ok(descriptor),
        })
    };
    let others = [
        layer(Fp16, RESNET_50[0], 1),
        layer(Fp16, RESNET_50[2], 1),
        layer(Fp32, RESNET_50[0], 1),
        layer(Fp32, RESNET_50[1], 1),
        layer(Fp32, RESNET_50[2], 1),
        layer(Bf16, RESNET_50[3], 4),
        layer(Bf16, RESNET_50[3], 32),
        Conv { dilation: [2, 3], padding: [2, 3], ..layer(Bf16, RESNET_50[5], 1) },
        // Its padding lies only below and to the right.
        Conv { padding: [0, 0], ..layer(Fp16, RESNET_50[4], 1) },
    ];
    for conv in RESNET_50.map(|sizes| layer(Bf16, sizes, 1)).into_iter().chain(others) {
        for target in [ConvTarget::Output, ConvTarget::Input, ConvTarget::Filter] {
            let mut convolution = Convolution::of(&Conv { target, ..conv.clone() }, 90).unwrap();
            let chosen = plan(&convolution).unwrap_or_else(|error| panic!("{convolution}: {error}"));
            let mut notes = numerical_notes(&chosen._config).unwrap();
            notes.retain(|&note| note != NumericalNote(CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP as u32));
            let tensor_cores =
                conv.x.dtype.is_half().then_some(NumericalNote(CUDNN_NUMERICAL_NOTE_TENSOR_CORE as u32));
            assert_eq!(notes, tensor_cores.as_slice(), "{convolution}");

            convolution.axes[1].outputs += 1;
            let refusal = plan(&convolution).err().unwrap_or_else(|| panic!("{convolution} has a plan"));
            assert!(refusal.to_string().contains("CUDNN_STATUS_BAD_PARAM"), "{convolution}: {refusal}");
        }
    }
    variant_pack(library, [1, 2, 3, 4].map(|index| index << 30)).unwrap();
}

/// It runs in a process of its own, since one process cannot hold both the real library and the stand-in's.
#[test]
#[ignore = "installs cuDNN"]
fn the_real_library_has_a_repeatable_engine_for_each_of_resnets_convolutions() {
    const IN_CHILD: &str = "HALFPASS_TEST_REAL_CUDNN";
    if std::env::var_os(IN_CHILD).is_some() {
        return check_plans();
    }
    let run = |command: &mut Command| {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{stdout}{stderr}");
        stdout
    };
    let folder = run(&mut Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/real-cudnn")));
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--ignored", "cudnn::tests::the_real_library"]);
    let report = run(child.env(IN_CHILD, "1").env("LD_LIBRARY_PATH", folder.trim_end()));
    assert!(report.contains(" 1 passed"), "{report}");
}

#[test]
fn the_padding_after_an_image_gives_the_outputs_size() {
    let padding = |before: usize, outputs: usize| {
        let mut conv = Conv { padding: [before, 1], ..layer(Bf16, [8, 8, 8, 3, 2], 1) };
        conv.y.shape[1] = outputs;
        Convolution::of(&conv, 90).map(|convolution| convolution.axes[0].padding)
    };
    assert_eq!(padding(1, 4), Some([1, 1]));
    assert_eq!(padding(0, 4), Some([0, 1]));
    assert_eq!(padding(2, 4), Some([2, 0]));
    assert_eq!(padding(1, 6), Some([1, 4]));
    // No padding leaves so few.
    assert_eq!(padding(0, 2), None);
}

#[test]
fn products_depthwise_filters_and_types_without_engines_stay_with_our_kernels() {
    assert!(Convolution::of(&layer(Fp16, RESNET_50[1], 1), 75).is_some());
    for (conv, sm) in [
        (layer(Bf16, [56, 64, 256, 1, 1], 1), 90),
        (layer(Bf16, RESNET_50[1], 64), 90),
        (layer(Fp64, RESNET_50[1], 1), 90),
        (layer(Bf16, RESNET_50[1], 1), 75),
    ] {
        assert_eq!(Convolution::of(&conv, sm), None);
    }
}
