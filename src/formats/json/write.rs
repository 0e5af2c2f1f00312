//! From a program to JSON text, with one variable or op a line.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;
use serde_json::ser::Formatter;

use super::attr::Literal;
use super::layout::{self, Entries};
use crate::collections::HashMap;
use crate::formats::paddle;
use crate::ir::{Block, Op, Opaque, Program, Role, Var, VarKind};
use crate::ops;

/// `weights` is the name of the file that holds the program's weights.
pub(in crate::formats) fn print(program: &Program, weights: Option<&str>) -> String {
    let record = program.recorded();
    let fits_version_1 = |block: &Block| {
        block.ops.iter().all(|op| op.place.is_none() && op.is_from(layout::implied_dialect(op, block, 1)))
    };
    let mut blocks = program.main.nested_blocks().chain(program.startup.nested_blocks());
    // Earlier releases can read a file that needs nothing new.
    let version = if record.is_none() && blocks.all(fits_version_1) { 1 } else { layout::VERSION };
    let mut printer = Printer { version, ..Printer::default() };
    printer.text(&format!("{{\"format\": \"{}\", \"version\": {version}", layout::FORMAT));
    printer.optional("loss", program.loss.as_ref());
    printer.optional("outputs", Some(&program.outputs).filter(|outputs| !outputs.is_empty()));
    printer.optional("weights", weights);
    if let Some(record) = record {
        printer.text(",\n \"training\": ");
        printer.value(&record.training);
        printer.optional("checksum", Some(&record.checksum));
    }
    printer.text(",\n \"main\": ");
    printer.block(&program.main, 2);
    if program.startup != Block::default() {
        printer.text(",\n \"startup\": ");
        printer.block(&program.startup, 2);
    }
    printer.extras_table(&program.paddle);
    printer.text("}\n");
    String::from_utf8(printer.out).expect("JSON is UTF-8")
}

#[derive(Default)]
struct Printer {
    version: u32,
    out: Vec<u8>,
    extras: BTreeMap<String, Arc<Value>>,
    /// The key of each of `extras`, by address, since most ops share theirs.
    keys: HashMap<*const Value, String>,
}

impl Printer {
    fn block(&mut self, block: &Block, indent: usize) {
        self.text("{");
        if let Some(key) = self.key(&block.paddle) {
            self.text(&format!("\"paddle\": \"{key}\","));
        }
        if block.vars().len() > 0 {
            self.list("vars", block.vars(), indent, Self::var);
            self.text(",");
        }
        self.list("ops", &block.ops, indent, |printer, op| printer.op(op, block, indent + 1));
        self.text("}");
    }

    fn list<T>(
        &mut self,
        key: &str,
        items: impl IntoIterator<Item = T>,
        indent: usize,
        mut print: impl FnMut(&mut Self, T),
    ) {
        self.line(indent);
        self.text(&format!("\"{key}\": ["));
        for (index, item) in items.into_iter().enumerate() {
            self.text(if index == 0 { "" } else { "," });
            self.line(indent + 1);
            print(self, item);
        }
        self.text("]");
    }

    fn var(&mut self, var: &Var) {
        let is_param = var.kind == VarKind::Param;
        let extras = var.paddle.clone().or_else(|| var.ty.is_none().then(paddle::scope_extras));
        let line = layout::Var {
            name: var.name.clone(),
            kind: Some(var.kind.name().to_owned()),
            dtype: var.dtype().map(|dtype| dtype.name().to_owned()),
            shape: var.ty.as_ref().map(|ty| ty.shape.clone()),
            trainable: (var.stop_gradient && is_param).then_some(false),
            stop_gradient: (var.stop_gradient && !is_param).then_some(true),
            paddle: self.key(&extras),
        };
        self.value(&line);
    }

    fn op(&mut self, op: &Op, block: &Block, indent: usize) {
        let def = ops::find(&op.kind);
        let attrs = op.attrs.iter().map(|(name, value)| {
            let default = def.and_then(|def| def.default_attr(name));
            (name.to_owned(), Literal::of(name, value, default, op.paddle.is_some()))
        });
        let is_implied = op.is_from(layout::implied_dialect(op, block, self.version));
        let line = layout::Op {
            kind: op.kind.clone(),
            inputs: Entries(op.inputs.0.clone()),
            outputs: Entries(op.outputs.0.clone()),
            attrs: Entries(attrs.collect()),
            role: (op.role != Role::Forward).then(|| op.role.name().to_owned()),
            node: op.node.clone(),
            node_type: op.node_type.clone(),
            module: op.module().map(str::to_owned),
            source: op.source().map(str::to_owned),
            aten: op.place.as_ref().and_then(|place| place.aten.clone()),
            origin: (!is_implied).then(|| op.origin.dialect.name().to_owned()),
            paddle: self.key(&op.paddle),
            blocks: Vec::new(),
        };
        self.value(&line);
        if !op.blocks.is_empty() {
            // Reopens the op's object.
            self.out.pop();
            self.text(", \"blocks\": [");
            for (index, block) in op.blocks.iter().enumerate() {
                self.text(if index == 0 { "" } else { ", " });
                self.block(block, indent + 1);
            }
            self.text("]}");
        }
    }

    /// A key that follows from the content, so that it is the same in every file and no edit renumbers it.
    fn key(&mut self, extras: &Opaque) -> Option<String> {
        let extras = extras.as_ref()?;
        if let Some(key) = self.keys.get(&Arc::as_ptr(extras)) {
            return Some(key.clone());
        }
        let mut hash = fnv1a(extras.to_string().as_bytes());
        loop {
            let key = format!("{hash:08x}");
            let stored = self.extras.entry(key.clone()).or_insert_with(|| Arc::clone(extras));
            if stored == extras {
                self.keys.insert(Arc::as_ptr(stored), key.clone());
                return Some(key);
            }
            hash = hash.wrapping_add(1);
        }
    }

    fn extras_table(&mut self, of_program: &Opaque) {
        let mut table = std::mem::take(&mut self.extras);
        table.extend(of_program.clone().map(|extras| (layout::PROGRAM_EXTRAS.to_owned(), extras)));
        for (index, (key, extras)) in table.iter().enumerate() {
            self.text(if index == 0 { ",\n \"paddle\": {" } else { "," });
            self.text(&format!("\n  \"{key}\": "));
            self.value(&**extras);
        }
        self.text(if table.is_empty() { "" } else { "}" });
    }

    fn optional(&mut self, key: &str, value: Option<impl Serialize>) {
        if let Some(value) = value {
            self.text(&format!(", \"{key}\": "));
            self.value(&value);
        }
    }

    fn value(&mut self, value: &impl Serialize) {
        let mut serializer = serde_json::Serializer::with_formatter(&mut self.out, Spaced);
        value.serialize(&mut serializer).expect("keys are strings, and a vector takes any bytes");
    }

    fn line(&mut self, indent: usize) {
        self.out.push(b'\n');
        self.out.resize(self.out.len() + indent, b' ');
    }

    fn text(&mut self, text: &str) {
        self.out.extend_from_slice(text.as_bytes());
    }
}

/// The standard library's hashers may change between releases, and these keys must not.
fn fnv1a(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811C_9DC5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}
