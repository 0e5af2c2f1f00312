//! Paddle 3's PIR files, in and out, against what Paddle 3.3.1 makes of them.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Sandbox, assert_close, numbers, root};

const CASES: [&str; 3] = ["mlp", "convbn", "encoder"];
const DATA: &str = "--data feed.safetensors --json --device cpu";

/// The flags that name `STEM.json` and its startup program. Paddle's own are `main.json` and `startup.json`.
fn pair(folder: &str, stem: &str) -> String {
    let startup = if stem == "main" { "startup".to_owned() } else { format!("{stem}_startup") };
    format!("{folder}{stem}.json --startup {folder}{startup}.json")
}

fn write(sandbox: &Sandbox, folder: &str, command: &str, stem: &str) {
    let output = format!("-o {folder}{stem}.json --startup-out {folder}{stem}_startup.json");
    sandbox.run(&format!("{command} {} {output}", pair(folder, "main"))).ok();
}

/// Trains as Paddle did, and holds the losses against Paddle's.
#[track_caller]
fn trains(sandbox: &Sandbox, folder: &str, program: &str, tolerance: f64) -> Vec<f64> {
    let expected = sandbox.read_json(&format!("{folder}expected.json"));
    let data = format!("--data {folder}feed.safetensors --weights {folder}init.safetensors");
    let command = format!("run {program} {data} --batch-size {} --json --device cpu", expected["batch"]);
    let losses = sandbox.run(&command).ok().column("loss");
    assert_close(&losses, &numbers(&expected["losses"]), tolerance, &command);
    losses
}

fn paddle3(sandbox: &Sandbox, script: &str, arguments: &[String]) {
    let python = std::env::var_os("HALFPASS_PADDLE3_PYTHON").expect("set it, or run scripts/test");
    let mut command = Command::new(python);
    command.arg(root().join("tests/pir").join(script)).args(arguments).current_dir(sandbox.path(""));
    let output = command.env("PYTHONWARNINGS", "ignore").output().unwrap();
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
}

fn top_ops(file: &mut Value) -> &mut Vec<Value> {
    file["program"]["regions"][0]["blocks"][0]["ops"].as_array_mut().unwrap()
}

fn first_op<'a>(file: &'a mut Value, name: &str) -> &'a mut Value {
    top_ops(file).iter_mut().find(|op| op["#"] == name).expect(name)
}

#[test]
fn the_cases_train_to_paddles_losses_and_weights() {
    for case in CASES {
        let sandbox = Sandbox::with(&format!("pir/{case}"));
        let exact = trains(&sandbox, "", &format!("{} --export trained.safetensors", pair("", "main")), 1e-4);
        let ours = sandbox.read_tensors("trained.safetensors");
        for (name, theirs) in sandbox.read_tensors("final.safetensors") {
            let errors = ours[&name].to_f64().into_iter().zip(theirs.to_f64()).map(|(a, b)| (a - b).abs());
            // Adam blows up the rounding errors in a gradient that is 0, as that of a key's bias is.
            assert!(
                name == "linear_1.b_0" && case == "encoder" || errors.fold(0.0, f64::max) < 1e-3,
                "{name}"
            );
        }
        for dtype in ["fp16", "bf16"] {
            let half = trains(&sandbox, "", &format!("{} --dtype {dtype}", pair("", "main")), 3e-2);
            assert_ne!(half, exact, "{case} must round in {dtype}");
        }
    }
}

#[test]
fn gradients_are_named_after_their_parameters() {
    for case in CASES {
        let sandbox = Sandbox::with(&format!("pir/{case}"));
        let (expected, gradients) =
            (sandbox.read_json("expected.json"), sandbox.read_tensors("grads.safetensors"));
        let fetch: String = gradients.keys().map(|name| format!(" --fetch {name}")).collect();
        let flags = format!("--weights init.safetensors --steps 1 --batch-size {}", expected["batch"]);
        let outcome = sandbox.run(&format!("run {} {DATA} {flags}{fetch}", pair("", "main"))).ok();
        for (name, theirs) in gradients {
            let errors = outcome.fetched(&name).remove(0).into_iter().zip(theirs.to_f64());
            assert!(errors.into_iter().all(|(a, b)| (a - b).abs() < 1e-5), "{case}: {name}");
        }
    }
}

#[test]
fn written_pairs_read_back_as_the_same_training() {
    for case in CASES {
        let sandbox = Sandbox::with(&format!("pir/{case}"));
        let exact = trains(&sandbox, "", &pair("", "main"), 1e-4);
        write(&sandbox, "", "convert", "copy");
        assert_eq!(trains(&sandbox, "", &pair("", "copy"), 1e-4), exact);
        sandbox.run(&format!("convert {} -o native.json --format native", pair("", "main"))).ok();
        assert_eq!(sandbox.read_json("native.json")["format"], "halfpass");
        assert_eq!(trains(&sandbox, "", "native.json", 1e-4), exact);
        sandbox
            .run(&format!("convert {} -o main.pdmodel --startup-out startup.pdmodel", pair("", "main")))
            .ok();
        assert_eq!(trains(&sandbox, "", "main.pdmodel --startup startup.pdmodel", 1e-4), exact);

        write(&sandbox, "", "rewrite", "half");
        sandbox
            .run(&format!("rewrite {} --target paddle -o kept.json --format native", pair("", "main")))
            .ok();
        assert_eq!(trains(&sandbox, "", &pair("", "half"), 3e-2), trains(&sandbox, "", "kept.json", 3e-2));
        sandbox.run(&format!("rewrite {} --explain", pair("", "half"))).exits(1, &["already"]);
        let loss = &sandbox.read_json("expected.json")["loss"];
        sandbox.run(&format!("show {}", pair("", "half"))).ok().prints(&[&format!("loss %{loss}\n")]);
    }
}

#[test]
fn a_forward_pass_has_its_last_number_for_a_loss() {
    let sandbox = Sandbox::with("pir/mlp");
    let mut weights = sandbox.read_tensors("init.safetensors");
    weights.retain(|name, _| name.ends_with(".w_0") || name.ends_with(".b_0"));
    halfpass::write_tensors(sandbox.path("init.safetensors"), &weights).unwrap();
    let update = "--optimizer momentum --lr 0.05 --momentum 0.9 --weight-decay 0.01";
    trains(&sandbox, "", &format!("forward.json --startup startup.json {update}"), 1e-4);
}

#[test]
fn exports_run_with_their_weights_and_take_trained_ones() {
    for case in CASES {
        let sandbox = Sandbox::with(&format!("pir/{case}"));
        let batch = &sandbox.read_json("expected.json")["batch"];
        let theirs = sandbox.read_tensors("output.safetensors")["fetch_name_0"].to_f64();
        let error = |file: &str| {
            let outcome = sandbox.run(&format!("run {file} {DATA} --batch-size {batch} --steps 1")).ok();
            let pairs = outcome.fetched("fetch_name_0").remove(0).into_iter().zip(&theirs);
            pairs.map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
        };
        assert!(error("model.json") < 1e-5, "{case}");
        sandbox.run("rewrite model.json -o half.json").ok();
        assert!((1e-5..2e-2).contains(&error("half.json")), "{case}");
        assert!(sandbox.read("half.pdiparams").len() < sandbox.read("model.pdiparams").len() * 2 / 3);

        std::fs::remove_file(sandbox.path("model.pdiparams")).unwrap();
        trains(&sandbox, "", &format!("{} --export model.pdiparams", pair("", "main")), 1e-4);
        assert!(error("model.json") < 1e-3, "{case}");
    }
}

#[test]
fn unknown_ops_regions_and_attributes_are_carried() {
    let sandbox = Sandbox::with("pir/mlp");
    let mut file = sandbox.read_json("model.json");
    let attribute = json!({"AT": {"#": "9.a_custom", "D": {"deep": [1.5, "<b>"]}}, "N": "novel"});
    first_op(&mut file, "1.relu")["A"].as_array_mut().unwrap().push(attribute.clone());
    let op = first_op(&mut file, "1.tanh");
    let (input, ty) = (op["I"][0].clone(), op["O"][0]["TT"].clone());
    let inner = json!({"#": "1.exp", "A": [], "I": [input], "O": [{"%": 900, "TT": ty}], "OA": []});
    let end = json!({"#": "2.yield", "A": [], "I": [{"%": 900}, {"%": -1}], "O": [], "OA": []});
    let block = json!({"#": "block_1", "args": [{"#": -1, "TT": ty}], "ops": [inner, end]});
    (op["#"], op["A"]) = ("7.mystery".into(), json!([attribute]));
    op["regions"] = json!([{"#": "region_1", "blocks": [block]}]);
    sandbox.write("model.json", file.to_string());

    sandbox.run("check model.json").exits(0, &["7.mystery", "`novel`"]);
    sandbox.run("rewrite model.json -o half.json").ok();
    let mut half = sandbox.read_json("half.json");
    assert!(first_op(&mut half, "1.relu")["A"].as_array().unwrap().contains(&attribute));
    let op = first_op(&mut half, "7.mystery");
    assert_eq!((&op["A"], &op["O"][0]["TT"]), (&json!([attribute]), &ty));
    let block = &op["regions"][0]["blocks"][0];
    assert_eq!(block["ops"][0]["I"], op["I"], "the region must read the same fp32 value");
    assert_eq!(block["ops"][1]["I"], json!([{"%": 900}, {"%": block["args"][0]["#"]}]));
    sandbox.run("convert model.json -o model2.pdmodel").exits(1, &["7.mystery", "only in PIR"]);
}

#[test]
fn a_damaged_file_gets_an_error_that_names_the_op() {
    type Damage = fn(&mut Value);
    fn wrap(op: &mut Value) {
        op["regions"] = json!([{"#": "region", "blocks": [{"#": "block", "args": [], "ops": [op]}]}]);
    }
    let damages: [(Damage, &str); 10] = [
        (|file| first_op(file, "1.matmul")["I"][0]["%"] = 999.into(), "`1.matmul`: it reads %999"),
        (|file| first_op(file, "1.matmul")["I"] = json!([{"%": 7}]), "1 operands, not 2"),
        (|file| first_op(file, "1.matmul")["A"] = json!([]), "lacks the attribute `transpose_x`"),
        (
            |file| first_op(file, "1.matmul")["A"][0]["AT"] = json!({"#": "0.a_str", "D": "no"}),
            "`transpose_x` cannot be",
        ),
        (|file| first_op(file, "1.relu")["O"][0]["%"] = 1.into(), "the id 1 is taken"),
        (|file| first_op(file, "1.relu")["O"][0]["TT"]["D"][1] = json!([-1, 5]), "is declared fp32[-1, 5]"),
        (|file| first_op(file, "1.data")["O"][0]["TT"]["D"][1] = json!([1u64 << 50]), "limit"),
        (|file| first_op(file, "p")["A"] = json!([]), "it has no name"),
        (|file| file["base_code"]["version"] = 0.into(), "version 0"),
        (|file| (0..30).for_each(|_| wrap(first_op(file, "1.relu"))), "limit of 18 levels"),
    ];
    let sandbox = Sandbox::with("pir/mlp");
    let intact = sandbox.read("model.json");
    for (damage, phrase) in damages {
        let mut file = serde_json::from_slice(&intact).unwrap();
        damage(&mut file);
        sandbox.write("model.json", file.to_string());
        sandbox.run("check model.json").exits(1, &["model.json", phrase]);
    }
    sandbox.write("model.json", &intact[..intact.len() / 2]);
    sandbox.run("check model.json").exits(1, &["model.json", "truncated or damaged"]);
}

#[test]
fn files_that_do_not_go_together_are_refused() {
    let sandbox = Sandbox::with("pir/mlp");
    sandbox.run("check startup.json --startup main.json").exits(1, &["main.json", "this is a main program"]);
    sandbox.run(&format!("rewrite {} -o half.json", pair("", "main"))).exits(2, &["--startup-out"]);
    sandbox.run("convert model.json -o m.pdmodel --format pir").exits(2, &["--format", ".json"]);
    assert!(!sandbox.files().iter().any(|file| file.starts_with("half") || file.starts_with("m.")));
}

/// Every half op of a rewrite is emulated, since Paddle's CPU build has few.
#[test]
#[ignore = "needs Paddle 3"]
fn paddle_trains_the_rewrites_and_skips_an_overflow() {
    let sandboxes = CASES.map(|case| Sandbox::with(&format!("pir/{case}")));
    let rewrites = [
        ("copy", "convert", 1e-5),
        ("fp16", "rewrite --init-scale 1024", 3e-2),
        ("bf16", "rewrite --dtype bf16", 3e-2),
        ("o1", "rewrite --level o1 --loss-scale 128", 3e-2),
        ("overflow", "rewrite --init-scale 16777216", f64::INFINITY),
    ];
    let mut jobs = Vec::new();
    for (sandbox, (stem, command, _)) in sandboxes.iter().flat_map(|it| rewrites.map(|rewrite| (it, rewrite)))
    {
        write(sandbox, "", command, stem);
        jobs.push(sandbox.path(stem).display().to_string());
    }
    paddle3(&sandboxes[0], "train_pairs.py", &jobs);
    for (sandbox, (stem, _, tolerance)) in
        sandboxes.iter().flat_map(|it| rewrites.map(|rewrite| (it, rewrite)))
    {
        let report = sandbox.read_json(&format!("{stem}.report.json"));
        let expected = numbers(&sandbox.read_json("expected.json")["losses"]);
        assert_close(&numbers(&report["losses"]), &expected, tolerance, stem);
        if stem == "overflow" {
            let changed = report["changed"][0].as_array().unwrap();
            assert!(
                changed.iter().all(|name| name == "loss_scaling_0" || name == "num_bad_steps_0"),
                "{changed:?}"
            );
            // Paddle and halfpass skip the same steps, and go on alike.
            let flags = format!(
                "--weights init.safetensors --batch-size {}",
                sandbox.read_json("expected.json")["batch"]
            );
            let ours = sandbox.run(&format!("run {} {DATA} {flags}", pair("", stem))).ok();
            assert!(ours.summary()["skipped"].as_u64() > Some(0));
            assert_close(&numbers(&report["losses"]), &ours.column("loss"), 3e-2, stem);
            assert_eq!(numbers(&report["scales"]), ours.column("loss_scale"));
        }
    }
}

#[test]
#[ignore = "needs Paddle 3"]
fn ordinary_programs_train_alike_here_and_in_paddle() {
    let sandbox = Sandbox::new();
    paddle3(&sandbox, "programs.py", &[".".to_owned()]);
    let (names, mut jobs) = (sandbox.files(), Vec::new());
    assert!(["unet", "tagger", "crnn"].iter().all(|name| names.iter().any(|it| it == name)));
    for name in &names {
        let folder = format!("{name}/");
        if name.starts_with("unknown") {
            sandbox.run(&format!("check {}", pair(&folder, "main"))).exits(0, &["pd_op."]);
        } else {
            trains(&sandbox, &folder, &pair(&folder, "main"), 1e-4);
        }
        write(&sandbox, &folder, "convert", "copy");
        write(&sandbox, &folder, "rewrite --init-scale 16", "half");
        jobs.extend(["copy", "half"].map(|stem| format!("{folder}{stem}")));
    }
    paddle3(&sandbox, "train_pairs.py", &jobs);
    for (job, tolerance) in jobs.iter().zip([1e-5, 3e-2].into_iter().cycle()) {
        let expected = sandbox.read_json(&format!("{}/expected.json", job.split('/').next().unwrap()));
        let losses = &sandbox.read_json(&format!("{job}.report.json"))["losses"];
        assert_close(&numbers(losses), &numbers(&expected["losses"]), tolerance, job);
    }
}

#[test]
#[ignore = "needs Paddle 3"]
fn paddle_opens_converted_and_rewritten_exports() {
    let arguments = [
        env!("CARGO_BIN_EXE_halfpass"),
        "branching",
        "listing",
        "overwriting",
        "reader",
        "LeNet",
        "shufflenet_v2_x0_25",
    ];
    paddle3(&Sandbox::new(), "hold_exports.py", &arguments.map(str::to_owned));
}

#[test]
#[ignore = "needs Paddle 3"]
fn paddle_3_trains_programs_of_paddle_2() {
    let sandboxes = CASES.map(|case| Sandbox::with(&format!("paddle/{case}")));
    for sandbox in &sandboxes {
        let output = "-o pir.json --startup-out pir_startup.json --format pir";
        sandbox.run(&format!("convert main.pdmodel --startup startup.pdmodel {output}")).ok();
        let mut expected = sandbox.read_json("expected.json");
        expected["loss"] = first_op(&mut sandbox.read_json("pir.json"), "1.full_like")["I"][0]["%"].take();
        sandbox.write("expected.json", expected.to_string());
    }
    paddle3(
        &sandboxes[0],
        "train_pairs.py",
        &sandboxes.each_ref().map(|it| it.path("pir").display().to_string()),
    );
    for sandbox in &sandboxes {
        let [ours, theirs] =
            ["pir.report.json", "expected.json"].map(|file| numbers(&sandbox.read_json(file)["losses"]));
        assert_close(&ours, &theirs, 1e-4, "a converted program");
    }
}
