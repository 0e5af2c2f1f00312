//! Finds the author's line in the Python call stack that a framework stored with an op.

/// Bytes to keep of a path or a line of code.
const LONGEST: usize = 200;
/// Installed packages that run a model and are no part of it.
const FRAMEWORKS: [&str; 6] = ["torch", "paddle", "decorator", "decorator.py", "onnxscript", "wrapt"];
/// How a framework's files are known where it is not installed but checked out. A user's folder may be `torch` too.
const CHECKED_OUT: [&str; 7] = [
    "/torch/nn/",
    "/torch/_",
    "/torch/jit/",
    "/torch/onnx/",
    "/torch/fx/",
    "/torch/export/",
    "/python/paddle/",
];

/// `file:line: code` of the innermost frame that is the model's own. `lines` are a traceback's, the outermost first.
pub(super) fn source<'a>(lines: impl DoubleEndedIterator<Item = &'a str>) -> Option<String> {
    let mut code = "";
    for line in lines.rev().map(str::trim) {
        let Some((path, number)) = traceback_frame(line) else {
            // Python underlines the expression; of a statement over several lines, the first is kept.
            code = if line.trim_matches(['^', '~']).is_empty() { code } else { line };
            continue;
        };
        match own_file(path) {
            Some(file) if code.is_empty() => return Some(format!("{file}:{number}")),
            Some(file) => return Some(format!("{file}:{number}: {}", cut(code))),
            None => code = "",
        }
    }
    None
}

/// `file:line` of the same in TorchScript's stack, whose lines are `file(line): function`, the innermost first.
pub(super) fn traced_source(text: &str) -> Option<String> {
    let frames = text.lines().map_while(|line| line.rsplit_once("): ")?.0.rsplit_once('('));
    frames
        .into_iter()
        .find_map(|(path, number)| Some(format!("{}:{}", own_file(path)?, number.parse::<u32>().ok()?)))
}

/// Reads `File "model.py", line 12, in forward`.
fn traceback_frame(line: &str) -> Option<(&str, u32)> {
    let (path, rest) = line.strip_prefix("File \"")?.split_once("\", line ")?;
    Some((path, rest.split([',', ' ']).next()?.parse().ok()?))
}

/// The path to show, unless the file is Python's or a framework's. An installed file's starts at its package.
fn own_file(path: &str) -> Option<String> {
    let plain = path.replace('\\', "/");
    if let Some((_, inside)) = plain.rsplit_once("/site-packages/").or(plain.rsplit_once("/dist-packages/")) {
        let package = inside.split('/').next()?;
        return (!FRAMEWORKS.contains(&package)).then(|| cut(inside));
    }
    let is_generated =
        ["<frozen ", "<eval_with_key>", "<decorator-gen"].iter().any(|it| path.starts_with(it));
    let is_foreign = plain.contains("/lib/python3") || CHECKED_OUT.iter().any(|part| plain.contains(part));
    (!path.is_empty() && !is_generated && !is_foreign).then(|| cut(path))
}

fn cut(text: &str) -> String {
    if text.len() <= LONGEST {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(LONGEST)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_frame_outside_the_framework_is_the_source() {
        let linear =
            "File \"/v/site-packages/torch/nn/modules/linear.py\", line 134, in forward\n  F.linear(x)";
        let cases = [
            (
                "File \"/me/torch/net.py\", line 3, in f\n  y = g(x)\n      ^^^^",
                Some("/me/torch/net.py:3: y = g(x)"),
            ),
            (
                "File \"a.py\", line 1, in f\n a\nFile \"C:\\v\\site-packages\\transformers\\t5.py\", line 9, in g\n b(\n c)",
                Some("transformers/t5.py:9: b("),
            ),
            ("File \"<stdin>\", line 2, in f", Some("<stdin>:2")),
            ("File \"/usr/lib/python3.11/contextlib.py\", line 81, in inner\n  f()", None),
            ("File \"a.py\", line many, in f\n  f()", None),
            ("", None),
        ];
        for (outer, expected) in cases {
            assert_eq!(source(outer.lines().chain(linear.lines())).as_deref(), expected, "{outer}");
        }
        let traced =
            "/v/site-packages/torch/nn/modules/linear.py(134): forward\n/a (b)/net.py(11): forward\n";
        assert_eq!(traced_source(traced).as_deref(), Some("/a (b)/net.py:11"));
        assert_eq!(traced_source("Adds two tensors (see above): the sum"), None);
    }
}
