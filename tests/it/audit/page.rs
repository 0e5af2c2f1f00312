//! The HTML report and `show --svg`.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::json;

use super::example;
use crate::support::{Sandbox, floats};

const HOSTILE: &str = r#"</title></svg><img src=x onerror='alert(1)'>&\"\u0001"#;
const ESCAPED: &str = "&lt;/title&gt;&lt;/svg&gt;&lt;img src=x";

/// A failed audit and a drawing of a program in which the faulty op's result is named with markup.
fn written() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("net.json", example("audit/forward_overflow.json").replace("h2", HOSTILE));
    sandbox
        .run("audit net.json --synthetic --steps 2 --device cpu --html audit.html --policy-out policy.json")
        .ok();
    sandbox.run("rewrite net.json --optimizer sgd -o half.json").ok();
    assert_eq!(sandbox.run("show half.json --svg half.svg").ok().stdout, "");
    sandbox
}

#[test]
fn names_stay_text_and_nothing_is_loaded() {
    let sandbox = written();
    for (file, drawings) in [("audit.html", 4), ("half.svg", 1)] {
        let text = String::from_utf8(sandbox.read(file)).unwrap();
        assert!(text.contains(ESCAPED) && text.contains("cast to fp16"), "{file}");
        assert_eq!(text.matches("</svg>").count(), drawings, "{file}");
        let text = text.replace(r#"xmlns="http://www.w3.org/2000/svg""#, "");
        for banned in ["<img", "<script", "<link", "url(", "://", "\u{1}", "NaN"] {
            assert!(!text.contains(banned), "{file} has {banned}");
        }
    }
    sandbox.run("show net.json --svg net.json").exits(2, &["would overwrite"]);
}

#[test]
fn a_long_program_grows_downwards_with_no_box_over_another() {
    let sandbox = Sandbox::with("paddle/encoder12");
    sandbox.run("rewrite main.pdmodel --startup startup.pdmodel -o half.json").ok();
    sandbox.run("show half.json --svg half.svg").ok();
    let svg = String::from_utf8(sandbox.read("half.svg")).unwrap();
    let corners = svg.split("</title><rect ").skip(1).map(|rest| rest.split(" width").next().unwrap());
    let corners: Vec<&str> = corners.collect();
    assert!(corners.len() > 1000 && svg.contains(r#"width="1100""#), "{} ops", corners.len());
    assert_eq!(std::collections::HashSet::<&&str>::from_iter(&corners).len(), corners.len());
}

/// The document as Chromium has it after loading the file.
fn rendered(sandbox: &Sandbox, file: &str) -> String {
    let is_root = sandbox.path(file).metadata().unwrap().uid() == 0;
    let start = |browser: &str| {
        let mut command = Command::new(browser);
        command.args(["--headless", "--disable-gpu", "--disable-background-networking", "--dump-dom"]);
        command.args(["--disable-quic", "--no-first-run", "--disable-component-update", "--disable-sync"]);
        command.args(is_root.then_some("--no-sandbox"));
        command.arg(format!("--user-data-dir={}", sandbox.path("profile").display()));
        command.arg(sandbox.path(file)).output().ok()
    };
    let output = ["google-chrome", "chromium", "chromium-browser"].into_iter().find_map(start);
    let output = output.expect("no Chromium on PATH");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs Chromium"]
fn a_browser_sees_every_part_and_no_injected_element() {
    let sandbox = written();
    let page = rendered(&sandbox, "audit.html");
    let parts =
        ["forward overflow", "passes with the policy", "Exponents", "By step", r#"id="fault-0""#, "<tbody>"];
    for part in parts.into_iter().chain([ESCAPED]) {
        assert!(page.contains(part), "the page lacks {part}");
    }
    assert!(page.matches("<svg").count() == 4 && !page.contains("<img"));
    let drawing = rendered(&sandbox, "half.svg");
    assert!(drawing.contains(ESCAPED) && !drawing.contains("parsererror"), "{drawing}");
}

#[test]
fn a_long_program_without_modules_folds_into_stretches_with_the_fault_open() {
    let (sandbox, count) = (Sandbox::new(), 400);
    let step = |index: usize| {
        let op = if index == 300 { "exp" } else { "relu" };
        json!({"type": op, "inputs": {"X": [format!("v{index}")]}, "outputs": {"Out": [format!("v{}", index + 1)]}})
    };
    let input = json!({"name": "v0", "kind": "data", "dtype": "fp32", "shape": [-1, 1]});
    let main = json!({"vars": [input], "ops": Vec::from_iter((0..count).map(step))});
    let program = json!({"format": "halfpass", "version": 1, "outputs": [format!("v{count}")], "main": main});
    sandbox.write("net.json", program.to_string());
    sandbox.write_tensors("data.safetensors", [("v0", floats(&[2, 1], &[1.0, 20.0]))]);
    sandbox.run("audit net.json --data data.safetensors --device cpu --keep-half * --html audit.html");
    let page = String::from_utf8(sandbox.read("audit.html")).unwrap();
    let open = page.split("<details open>").skip(1).map(|rest| rest.split('"').nth(5).unwrap());
    assert_eq!(Vec::from_iter(open), ["the model", "forward ops 257–384, to v384"]);
    assert_eq!(page.matches("<title>relu\n").count(), count - 1, "each op is drawn once");
    assert_eq!(page.matches("inf, inherited").count(), 1);
}
