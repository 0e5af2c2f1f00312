//! Holds the modules to the table in `docs/architecture.md`.

use crate::support::{root, source_files};

/// Imports within one row.
const SIDEWAYS: [(&str, &str); 3] = [("build", "verify"), ("kernel", "ir"), ("setting", "text")];

/// Imports from rows above that the table's last column rules out.
const FORBIDDEN: [(&str, &str); 6] = [
    ("backend", "ops"),
    ("backend", "passes"),
    ("backend", "formats"),
    ("passes", "kernel"),
    ("formats", "kernel"),
    ("verify", "kernel"),
];

/// Each module with the number of its row.
fn rows() -> Vec<(String, usize)> {
    let page = std::fs::read_to_string(root().join("docs/architecture.md")).unwrap();
    let cells = page
        .lines()
        .filter(|line| line.starts_with("| `"))
        .skip(1)
        .map(|line| line.split('|').nth(1).unwrap());
    let named = cells
        .enumerate()
        .flat_map(|(row, cell)| cell.split('`').skip(1).step_by(2).map(move |name| (name.to_owned(), row)));
    named.collect()
}

#[test]
fn a_module_imports_only_from_rows_above_and_only_the_cli_prints_or_names_flags() {
    let (rows, mut faults) = (rows(), Vec::new());
    let row = |name: &str| rows.iter().find(|(module, _)| module == name).map(|(_, row)| *row);
    for file in source_files(root().join("src")) {
        let first = file.strip_prefix(root().join("src")).unwrap().iter().next().unwrap().to_string_lossy();
        let module = first.trim_end_matches(".rs");
        if matches!(module, "lib" | "main") {
            continue;
        }
        let own = row(module).unwrap_or_else(|| panic!("the table lacks `{module}`"));
        let text = std::fs::read_to_string(&file).unwrap();
        let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        for line in product.lines().filter(|line| !line.trim_start().starts_with("//")) {
            for path in line.split("crate::").skip(1) {
                let used = path.split(|c: char| !c.is_ascii_lowercase()).next().unwrap();
                // The command line reaches the rest as `halfpass::`; `cli_from_outside.rs` compiles it so.
                let allowed = used == module
                    || row(used).is_some_and(|row| row < own && module != "cli")
                    || SIDEWAYS.contains(&(module, used));
                if !allowed || FORBIDDEN.contains(&(module, used)) {
                    faults.push(format!("{}: {}", file.display(), line.trim()));
                }
            }
            let prose = line.split('`').step_by(2).collect::<String>();
            if module != "cli"
                && !file.ends_with("nvrtc.rs")
                && [" --", "\"--", "(--"].iter().any(|it| prose.contains(it))
            {
                faults.push(format!("{} names a flag, not a setting: {}", file.display(), line.trim()));
            }
            if module != "cli" && ["println!", "print!", "dbg!"].iter().any(|word| line.contains(word)) {
                faults.push(format!("{} prints: {}", file.display(), line.trim()));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
