//! Writes the tables of `docs/ops.md` from the definitions.

use crate::ops::{FAMILIES, OpDef, Precision, Slot};

/// What follows this line in the manual is generated.
const MARKER: &str =
    "<!-- Generated from src/ops. To refresh: UPDATE_DOCS=1 cargo test --lib ops::tests::manual -->\n";

fn slots(slots: &[Slot]) -> String {
    let marked = |slot: &Slot| {
        format!("`{}{}{}`", slot.name, if slot.list { "*" } else { "" }, if slot.optional { "?" } else { "" })
    };
    slots.iter().map(marked).collect::<Vec<_>>().join(" ")
}

fn row(def: &OpDef) -> String {
    let attrs: Vec<String> = def.attrs.iter().map(|(name, default)| format!("`{name}={default}`")).collect();
    let class = match def.precision {
        Precision::Half => "half",
        Precision::Fp32 => "fp32",
        Precision::Free => "free",
    };
    let cells = [
        format!("`{}`", def.name),
        def.summary.clone(),
        format!("{} → {}", slots(&def.inputs), slots(&def.outputs)),
        attrs.join(" "),
        class.to_owned(),
        def.gradient
            .iter()
            .flat_map(|gradient| &gradient.to)
            .map(|slot| format!("`{slot}`"))
            .collect::<Vec<_>>()
            .join(" "),
    ];
    format!("| {} |\n", cells.join(" | "))
}

#[test]
fn the_manual_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/ops.md");
    let old = std::fs::read_to_string(path).unwrap();
    let mut new = old.split_once(MARKER).expect("the marker is missing").0.to_owned() + MARKER;
    for (title, defs) in FAMILIES {
        new += &format!(
            "\n## {title}\n\n| Op | Computes | Slots | Attributes | Class | Gradients |\n|---|---|---|---|---|---|\n"
        );
        new.extend(defs().iter().map(row));
    }
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, new).unwrap();
    } else {
        assert!(old == new, "docs/ops.md is stale: run this test with UPDATE_DOCS=1");
    }
}
