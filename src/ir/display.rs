//! The text listing. Users keep it in snapshots, so it changes only to correct a fault.

use std::fmt::{self, Display, Formatter};

use super::{Attr, Block, Op, Program, Role, Slots, Tensor, Var, VarKind};
use crate::text::{escape_controls, number};

/// Longer lists of constants are cut short.
const SHOWN_ELEMENTS: usize = 16;

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if let Some(loss) = &self.loss {
            writeln!(f, "loss {}", escape_controls(loss))?;
        }
        if !self.outputs.is_empty() {
            writeln!(f, "outputs {}", escape_controls(&self.outputs.join(", ")))?;
        }
        for (title, block) in [("startup", &self.startup), ("main", &self.main)] {
            writeln!(f, "{title}:")?;
            write_block(f, block, &[&self.main], 1)?;
        }
        Ok(())
    }
}

fn write_block(f: &mut Formatter<'_>, block: &Block, outer: &[&Block], depth: usize) -> fmt::Result {
    let indent = "  ".repeat(depth);
    let scopes = [&[block], outer].concat();
    for var in block.vars().filter(|var| var.kind != VarKind::Temp) {
        writeln!(f, "{indent}{var}")?;
    }
    let mut role = Role::Forward;
    for op in &block.ops {
        if op.role != role && depth == 1 {
            writeln!(f, "{indent}# {}", op.role.name())?;
        }
        role = op.role;
        write!(f, "{indent}")?;
        write_op(f, op, &scopes)?;
        writeln!(f)?;
        for inner in &op.blocks {
            writeln!(f, "{indent}{{")?;
            write_block(f, inner, &scopes, depth + 1)?;
            writeln!(f, "{indent}}}")?;
        }
    }
    Ok(())
}

impl Display for Var {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.name(), escape_controls(&self.name))?;
        if let Some(ty) = &self.ty {
            write!(f, ": {ty}")?;
        }
        if self.kind == VarKind::Param && self.stop_gradient {
            write!(f, " frozen")?;
        }
        Ok(())
    }
}

/// The type and the first values.
impl Display for Tensor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let values: Vec<String> = self.values().take(SHOWN).map(number).collect();
        write!(f, "{} [{}{}]", self.ty(), values.join(", "), if self.len() > SHOWN { ", ..." } else { "" })
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write_op(f, self, &[])
    }
}

/// Writes `outputs = type(inputs) {attributes}`, with the types of temporaries that `scopes` declare.
fn write_op(f: &mut Formatter<'_>, op: &Op, scopes: &[&Block]) -> fmt::Result {
    let typed = |name: &str| match scopes.iter().find_map(|block| block.var(name)) {
        Some(Var { kind: VarKind::Temp, ty: Some(ty), .. }) => format!("{name}: {ty}"),
        _ => name.to_owned(),
    };
    let outputs = slot_list(&op.outputs, op.outputs.names().count() > 1, typed);
    if !outputs.is_empty() {
        write!(f, "{} = ", escape_controls(&outputs))?;
    }
    write!(
        f,
        "{}({})",
        escape_controls(&op.kind),
        escape_controls(&slot_list(&op.inputs, true, str::to_owned))
    )?;
    let attrs: Vec<String> = op.attrs.iter().map(|(name, value)| format!("{name}={value}")).collect();
    if !attrs.is_empty() {
        write!(f, " {{{}}}", escape_controls(&attrs.join(", ")))?;
    }
    Ok(())
}

fn slot_list(slots: &Slots, labelled: bool, show: impl Fn(&str) -> String) -> String {
    let filled = slots.iter().filter(|(_, names)| !names.is_empty());
    let shown = filled.map(|(slot, names)| match names {
        [name] if labelled => format!("{slot}={}", show(name)),
        [name] => show(name),
        _ => format!("{slot}=[{}]", names.iter().map(|name| show(name)).collect::<Vec<_>>().join(", ")),
    });
    shown.collect::<Vec<_>>().join(", ")
}

impl Display for Attr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Long(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Double(value) => write!(f, "{value:?}"),
            Self::Str(value) => write!(f, "{value:?}"),
            Self::DType(value) => write!(f, "{value}"),
            Self::Bools(values) => write_list(f, values),
            Self::Ints(values) => write_list(f, values),
            Self::Longs(values) => write_list(f, values),
            Self::Floats(values) => write_list(f, values),
            Self::Doubles(values) => write_list(f, values),
            Self::Strs(values) | Self::Vars(values) => write_list(f, values),
            Self::Var(name) => write!(f, "{name}"),
            Self::Scalar(value) => write!(f, "{value:?}"),
            Self::Scalars(values) => write_list(f, values),
            Self::Block(index) => write!(f, "block {index}"),
            Self::Blocks(indices) => write!(f, "blocks {indices:?}"),
        }
    }
}

fn write_list<T: fmt::Debug>(f: &mut Formatter<'_>, values: &[T]) -> fmt::Result {
    match values.split_at_checked(SHOWN_ELEMENTS) {
        Some((shown, rest)) if !rest.is_empty() => write!(f, "{shown:?} and {} more", rest.len()),
        _ => write!(f, "{values:?}"),
    }
}
