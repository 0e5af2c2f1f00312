//! Runs the manual's commands that work on the repository's own files, and follows its links.

use std::path::PathBuf;

use crate::support::{Outcome, Sandbox, root};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = std::fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .chain([root().join("README.md")]);
    pages.map(|path| (path.clone(), std::fs::read_to_string(path).unwrap())).collect()
}

#[cfg(unix)]
#[test]
fn the_commands_on_shipped_examples_work() {
    let mut count = 0;
    for (_, text) in pages() {
        let sandbox = Sandbox::new();
        for folder in ["ir-examples", "data", "tests"] {
            std::os::unix::fs::symlink(root().join(folder), sandbox.path(folder)).unwrap();
        }
        let blocks =
            text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap().replace("\\\n", " "));
        for block in blocks.filter(|block| block.contains("ir-examples/")) {
            for line in block.lines() {
                let (command, comment) = line.split_once('#').unwrap_or((line, ""));
                let Some(arguments) =
                    command.strip_prefix("cargo run --release -- ").or(command.strip_prefix("halfpass "))
                else {
                    continue;
                };
                // The stand-in driver would take minutes over a whole training run.
                let output = sandbox.command(arguments).env("CUDA_SIM_DEVICES", "0").output().unwrap();
                Outcome::new(arguments, output).exits(comment.contains("exits 1").into(), &[]);
                count += 1;
            }
        }
    }
    assert!(count >= 4, "only {count} commands were found");
}

#[test]
fn links_lead_somewhere_and_the_readme_lists_every_page() {
    let readme = std::fs::read_to_string(root().join("README.md")).unwrap();
    for (path, text) in pages() {
        let name = path.file_name().unwrap().to_str().unwrap();
        assert!(name == "README.md" || readme.contains(&format!("(docs/{name})")), "the README lacks {name}");
        let prose: String = text.split("```").step_by(2).collect();
        for link in prose.split("](").skip(1).map(|rest| rest.split([')', '#']).next().unwrap()) {
            assert!(link.starts_with("http") || path.with_file_name(link).exists(), "{name} links to {link}");
        }
    }
}
