//! Prints one line for each public item in a file of rustdoc's JSON.

/// Users cannot name these traits on stable Rust, and they come and go with the compiler.
const UNSTABLE: [&str; 3] = ["::Freeze for ", "::StructuralPartialEq for ", "::UnsafeUnpin for "];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args_os().nth(1).ok_or("usage: list-api RUSTDOC_JSON")?;
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let lines = api.items().map(ToString::to_string);
    lines.filter(|line| !UNSTABLE.iter().any(|name| line.contains(name))).for_each(|line| println!("{line}"));
    Ok(())
}
