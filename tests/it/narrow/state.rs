//! Weights without masters, and moments in bf16.

use halfpass::{Builder, DType, Init};

use super::stack;
use crate::support::{Sandbox, floats};

const WEIGHTS: usize = 256;

/// Where weights of 1 are after `steps` updates of -2^-13.
fn after_small_updates(flags: &str, steps: usize) -> Vec<f64> {
    let net = Builder::new();
    let weight = net.param("w", DType::Fp32, &[1, WEIGHTS], Init::Constant(1.0));
    net.loss(net.data("x", DType::Fp32, &[-1, 1]).matmul(weight).mean());
    let sandbox = Sandbox::new();
    net.finish().unwrap().save(sandbox.path("net.json")).unwrap();
    sandbox.write_tensors("x.safetensors", [("x", floats(&[1, 1], &[1.0]))]);
    let rate = WEIGHTS as f64 / 8192.0;
    let run = format!(
        "run net.json --data x.safetensors --batch-size 1 --optimizer sgd --lr {rate} --steps {steps}"
    );
    sandbox.run(&format!("{run} --dtype bf16 --level o3 --save w.safetensors {flags}")).ok();
    sandbox.read_tensors("w.safetensors")["w"].to_f64()
}

#[test]
fn small_updates_add_up_with_kahan_and_on_average_with_stochastic_rounding() {
    let after =
        |rounding: &str| after_small_updates(&format!("--device cpu --weight-rounding {rounding}"), 1024);
    assert_eq!(after("nearest"), [1.0; WEIGHTS]);
    assert_eq!(after("kahan"), [0.875; WEIGHTS]);
    let weights = after("stochastic");
    let mean = weights.iter().sum::<f64>() / WEIGHTS as f64;
    let deviation = (weights.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / WEIGHTS as f64).sqrt();
    // A step of 2^-8 with a chance of 1 in 32 gives each weight a deviation of 0.022.
    assert!((mean - 0.875).abs() < 0.005 && (deviation - 0.022).abs() < 0.004, "{mean}, {deviation}");
}

#[test]
#[ignore = "needs CUDA"]
fn cuda_rounds_as_the_cpu_does() {
    for rounding in ["stochastic", "kahan"] {
        let on = |device: &str| {
            after_small_updates(&format!("--device {device} --weight-rounding {rounding}"), 40)
        };
        assert!(on("cuda") == on("cpu") && on("cpu") != [1.0; WEIGHTS], "{rounding}");
    }
}

const LEAN: [&str; 2] = [
    "--level o3 --moments bf16 --weight-rounding stochastic",
    "--level o3 --moments bf16 --weight-rounding kahan",
];

#[test]
fn adam_holds_6_or_8_bytes_a_parameter_in_place_of_14() {
    let sandbox = stack(2, 256);
    let parameters = 2 * 256 * 256 + 257 * 16;
    for (flags, bytes) in [("", 14), ("--moments bf16", 10), (LEAN[0], 6), (LEAN[1], 8)] {
        let rewrite = format!("rewrite net.json --optimizer adam --dtype bf16 {flags} -o half.json --json");
        let held = sandbox.run(&rewrite).ok().lines()[0]["state_bytes_after"].as_i64().unwrap();
        assert!((0..100).contains(&(held - bytes * parameters)), "{flags}: {held}");
    }
}

#[test]
fn the_roundings_take_no_kernel_of_their_own() {
    let sandbox = stack(2, 32);
    let kernels = |flags: &str| {
        let bench = "bench net.json --optimizer adamw --warmup 0 --steps 1 --device cpu --profile --json";
        let profile =
            sandbox.run(&format!("{bench} --modes bf16-o3 {flags}")).ok().lines()[0]["profile"].take();
        profile.as_array().unwrap().iter().filter(|it| it["role"] == "optimize").count()
    };
    let plain = kernels("");
    assert!(plain > 0);
    assert_eq!(LEAN.map(|flags| kernels(flags.trim_start_matches("--level o3"))), [plain; 2]);
}

#[test]
fn a_run_resumes_bit_for_bit_and_keeps_its_dropout_masks() {
    let sandbox = stack(2, 16);
    let run = |flags: &str| {
        let run = "run net.json --optimizer adam --lr 0.01 --accumulate 2 --dtype bf16 --synthetic --device cpu --json";
        sandbox.run(&format!("{run} --fetch h1 {flags}")).ok()
    };
    let dropped =
        |flags: &str| Vec::from_iter(run(flags).fetched("h1").concat().into_iter().map(|it| it == 0.0));
    for flags in LEAN {
        let straight = run(&format!("{flags} --steps 7 --checkpoint straight.safetensors"));
        run(&format!("{flags} --steps 3 --no-fusion --checkpoint run.safetensors"));
        let resumed =
            run(&format!("{flags} --steps 7 --resume run.safetensors --checkpoint run.safetensors"));
        assert_eq!(resumed.steps(), straight.steps()[3..], "{flags}");
        assert!(sandbox.read("run.safetensors") == sandbox.read("straight.safetensors"), "{flags}");
        assert!(straight.column("loss")[6] < straight.column("loss")[0]);
        assert!(
            dropped(&format!("{flags} --recipe fp8 --grad-rounding stochastic --steps 3"))
                == dropped("--steps 3")
        );
    }
}

#[test]
fn a_checkpoint_moves_between_the_kinds_of_state() {
    let sandbox = stack(2, 16);
    let run = "run net.json --optimizer adam --lr 0.01 --dtype bf16 --synthetic --device cpu --json";
    let wanted = sandbox.run(&format!("{run} --steps 8")).ok().column("loss");
    for (leg, flags) in ["", LEAN[1], LEAN[0], ""].into_iter().enumerate() {
        let resume = if leg > 0 { "--resume run.safetensors" } else { "" };
        let leg_run = format!("{run} {flags} {resume} --steps {} --checkpoint run.safetensors", 2 * leg + 2);
        crate::support::assert_close(
            &sandbox.run(&leg_run).ok().column("loss"),
            &wanted[2 * leg..][..2],
            0.01,
            flags,
        );
    }
}

#[test]
fn a_second_moment_in_bf16_still_decays() {
    let sandbox = stack(1, 16);
    let mean_moment = |flags: &str| {
        let rows =
            |value: f32| [("x", floats(&[1, 16], &[value; 16])), ("label", crate::support::ints(&[1], &[0]))];
        sandbox.write_tensors("ones.safetensors", rows(1.0));
        sandbox.write_tensors("zeros.safetensors", rows(0.0));
        let run =
            format!("run net.json --optimizer adam --lr 0 --dtype bf16 --batch-size 1 --device cpu {flags}");
        sandbox.run(&format!("{run} --data ones.safetensors --steps 1 --checkpoint run.safetensors")).ok();
        sandbox.run(&format!("{run} --data zeros.safetensors --steps 700 --resume run.safetensors --checkpoint run.safetensors")).ok();
        let state = sandbox.read_tensors("run.safetensors");
        let (_, moment) =
            state.iter().find(|(name, _)| name.contains("w0") && name.contains("moment2")).unwrap();
        moment.to_f64().iter().sum::<f64>()
    };
    // To the nearest, it would stay twice as large.
    crate::support::assert_close(
        &[mean_moment("--moments bf16")],
        &[mean_moment("")],
        0.05,
        "the second moment",
    );
}

#[cfg(feature = "mpi")]
#[test]
fn all_ranks_round_alike() {
    let sandbox = stack(3, 16);
    let run = format!(
        "run net.json --optimizer adam --synthetic --steps 3 --device cpu --json --recipe nvfp4 {}",
        LEAN[0]
    );
    assert_eq!(sandbox.on_ranks(2, &run).in_step().summary()["applied"], 3);
}

#[test]
fn an_export_holds_only_the_models_own_weights() {
    let sandbox = stack(1, 16);
    let run = "run net.json --optimizer adam --dtype bf16 --synthetic --steps 2 --device cpu --export out.safetensors";
    sandbox.run(&format!("{run} {}", LEAN[1])).ok();
    assert_eq!(
        Vec::from_iter(sandbox.read_tensors("out.safetensors").into_keys()),
        ["head.bias", "head.weight", "w0"]
    );
}
