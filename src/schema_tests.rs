//! Derives the files in `schema/` from the types that read programs and policies.

use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, generate::SchemaSettings};
use serde_json::{Value, json};

/// Compares `schema/NAME.schema.json` with what `T` reads, or rewrites it if `HALFPASS_UPDATE_SCHEMAS` is set.
pub(crate) fn assert_up_to_date<T: JsonSchema>(name: &str) {
    let settings = SchemaSettings::draft2020_12().with_transform(RecursiveTransform(tidy));
    let schema = settings.into_generator().into_root_schema_for::<T>();
    let text = serde_json::to_string_pretty(&schema).unwrap() + "\n";
    let path = format!("{}/schema/{name}.schema.json", env!("CARGO_MANIFEST_DIR"));
    if std::env::var_os("HALFPASS_UPDATE_SCHEMAS").is_some() {
        std::fs::write(&path, &text).unwrap();
    }
    assert!(
        std::fs::read_to_string(&path).unwrap() == text,
        "{path} is out of date; run `HALFPASS_UPDATE_SCHEMAS=1 cargo test --lib schema_is_up_to_date`"
    );
}

/// Drops what only reflects Rust: the widths of numbers, what the writer skips, and `null` for a key that may be left out.
fn tidy(schema: &mut Schema) {
    let Some(keys) = schema.as_object_mut() else { return };
    keys.retain(|key, value| key != "format" && key != "writeOnly" && !value.is_null());
    if let Some([plain, null]) = keys.get("type").and_then(Value::as_array).map(Vec::as_slice)
        && null == "null"
    {
        keys.insert("type".to_owned(), plain.clone());
    }
    if let Some([Value::Object(plain), null]) = keys.get("anyOf").and_then(Value::as_array).map(Vec::as_slice)
        && *null == json!({"type": "null"})
    {
        keys.extend(plain.clone());
        keys.shift_remove("anyOf");
    }
}
