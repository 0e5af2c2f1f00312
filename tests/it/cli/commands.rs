//! `check`, `show`, `convert`, `rewrite`, `doctor` and `completions`, and programs that are refused.

use serde_json::json;

use super::sandbox;
use crate::support::Sandbox;

#[test]
fn a_converted_program_checks_and_lists_like_its_source() {
    let sandbox = Sandbox::with("paddle/mlp");
    let source = "main.pdmodel --startup startup.pdmodel";
    assert_eq!(sandbox.run(&format!("convert {source} -o net.json")).ok().stdout, "");
    sandbox.run("check net.json").ok().prints(&["net.json: ok"]);
    let listing = sandbox.run("show net.json").ok().prints(&["momentum("]).stdout;
    assert_eq!(listing, sandbox.run(&format!("show {source}")).ok().stdout);
}

#[test]
fn the_table_of_state_counts_a_weight_and_its_master_once() {
    let sandbox = sandbox();
    sandbox
        .run("rewrite tagger.json --add-loss cross-entropy --optimizer sgd --freeze table -o half.json")
        .ok();
    let table = sandbox.run("show half.json --params").ok().prints(&["24 trainable elements"]).stdout;
    let rows: Vec<String> =
        table.lines().map(|row| Vec::from_iter(row.split_whitespace()).join(" ")).collect();
    for row in
        ["table frozen fp16[5, 8] 40 80", "w param fp16[8, 3] 24 48", "w.master master fp32[8, 3] 24 96"]
    {
        assert!(rows.iter().any(|shown| shown == row), "{table}");
    }
}

#[test]
fn a_rewrite_names_its_variables_and_explains_itself() {
    let sandbox = sandbox();
    let rewrite = "rewrite one.json --optimizer sgd --lr 0.125 --loss-scale 128";
    let report = sandbox.run(&format!("{rewrite} --json -o half.json")).ok().lines().remove(0);
    assert_eq!((&report["dtype"], &report["masters"]), (&json!("fp16"), &json!([["w", "w.master"]])));
    let [loss, lr, scale] = ["loss", "learning_rate", "loss_scale"].map(|key| report[key].as_str().unwrap());
    let run = format!(
        "run half.json --data x.safetensors --device cpu --json --fetch {loss} --fetch {lr} --fetch {scale}"
    );
    assert_eq!(sandbox.run(&run).ok().steps()[0]["fetch"], json!({loss: [1.0], lr: [0.125], scale: [128.0]}));

    sandbox.run(&format!("{rewrite} -o half.json")).ok().prints(&[loss, lr, scale]);
    sandbox
        .run(&format!("{rewrite} --explain"))
        .ok()
        .prints(&["fp16  matmul_v2 -> y: gains from half precision"]);
    sandbox
        .run(&format!("{rewrite} --diff"))
        .ok()
        .prints(&["-  param w: fp32[1, 1]", "+  param w: fp16[1, 1]"]);
    sandbox.run("rewrite half.json -o twice.json").exits(1, &["half.json", "already rewritten"]);
}

#[test]
fn a_policy_file_is_read_and_flags_beat_it() {
    let sandbox = sandbox();
    sandbox.write("policy.json", r#"{"version": 1, "fp32": ["matmul*"]}"#);
    let half_flops = |flags: &str| {
        sandbox.run(&format!("rewrite one.json --json {flags}")).ok().lines()[0]["half_flops"].take()
    };
    assert_eq!(half_flops("--policy policy.json"), 0.0);
    assert_eq!(half_flops("--policy policy.json --keep-half y"), 1.0);
    sandbox.run("rewrite one.json --json --policy one.json").exits(1, &["one.json", "a policy looks like"]);
}

#[test]
fn a_bad_program_is_refused_by_every_command_with_its_file_and_fault() {
    let sandbox = sandbox();
    let good = String::from_utf8(sandbox.read("one.json")).unwrap();
    for (program, phrase) in [
        (good[..100].to_owned(), "line"),
        (good.replace(r#""X": ["y"]"#, r#""X": ["why"]"#), "`why` is not declared"),
        (good.replace("[-1, 1]", "[-1, 2]"), "matmul_v2"),
    ] {
        sandbox.write("bad.json", program);
        for command in
            ["check", "show", "convert -o out.json", "rewrite -o out.json", "run --synthetic", "bench"]
        {
            sandbox.run(&format!("{command} bad.json")).exits(1, &["bad.json", phrase]);
        }
    }
    sandbox.run("check absent.json").exits(1, &["absent.json"]);
    assert!(!sandbox.path("out.json").exists());
}

#[test]
fn what_cannot_run_is_refused_by_name_before_the_first_step() {
    let sandbox = Sandbox::with("paddle/exotic");
    let mut program =
        halfpass::Program::load_with_startup(sandbox.path("main.pdmodel"), sandbox.path("startup.pdmodel"))
            .unwrap();
    program.main.ops.iter_mut().filter(|op| op.kind == "rmsprop").for_each(|op| op.kind = "ftrl".to_owned());
    program.save(sandbox.path("ftrl.json")).unwrap();
    sandbox.run("check ftrl.json").exits(0, &["can be rewritten", "ftrl"]);
    let refused = sandbox.run("run ftrl.json --synthetic --json").exits(1, &["ftrl.json", "`ftrl`"]);
    assert_eq!(refused.stdout, "");

    let sandbox = Sandbox::with("paddle/mlp");
    sandbox
        .run("run main.pdmodel --synthetic --device cpu")
        .exits(1, &["main.pdmodel", "startup", "fc_0.w_0"]);
    let source = "main.pdmodel --startup startup.pdmodel";
    let fetch = format!("run {source} --synthetic --fetch fc_0.w0");
    sandbox.run(&fetch).exits(1, &["`fc_0.w0`", "did you mean"]);
}

#[test]
fn the_doctor_and_the_device_choice_agree_about_cuda() {
    let sandbox = sandbox();
    let report = sandbox.run("doctor").ok().prints(&["CPU", "CUDA driver", "NVRTC", "cuBLAS"]).stdout;
    let run =
        |device: &str| sandbox.run(&format!("run one.json --data x.safetensors --json --device {device}"));
    if report.contains("missing") {
        assert_eq!(run("auto").exits(0, &["running on the CPU"]).summary()["device"], "cpu");
        assert_eq!(run("cuda").exits(1, &["CUDA"]).stdout, "");
        sandbox.run("doctor --device cuda").exits(1, &["CUDA"]);
    } else {
        assert_eq!(run("auto").ok().summary()["device"], "cuda");
    }
    assert_eq!(run("cpu").ok().stderr, "");
}

#[test]
fn completions_know_the_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        Sandbox::new().run(&format!("completions {shell}")).ok().prints(&["rewrite", "loss-scale"]);
    }
}
