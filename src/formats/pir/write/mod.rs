//! Turns a block into a file's top block.
//!
//! Each write of a temporary becomes a new value. A persistable stays one value, which is overwritten in place.

mod branches;
mod carried;
mod prepare;
mod regions;
mod rows;

use std::rc::Rc;

use serde_json::{Value as Json, json};

pub(super) use self::prepare::for_pir;
use self::rows::Written;
use super::attr::{self, Element, Kind};
use super::extras::{OpExtras, VarExtras, unpack};
use super::types;
use super::wire::{self, Output, Results};
use crate::collections::{HashMap, HashSet};
use crate::formats::import::Outcome;
use crate::ir::{Attr, Block, Op, Program, Role, TensorType, Var, VarKind};

struct Writer<'a> {
    vars: HashMap<&'a str, &'a Var>,
    loss: Option<&'a str>,
    /// The value that each variable has now.
    ids: HashMap<&'a str, i64>,
    types: HashMap<i64, Json>,
    /// The variables that stay one value.
    stored: HashSet<&'a str>,
    /// Results that are yet to be copied to such variables.
    copies: Vec<(i64, i64)>,
    /// The ops of the open block.
    ops: Vec<wire::Op>,
    last_id: i64,
    last_argument: i64,
    last_region: usize,
    liveness: regions::Liveness<'a>,
    /// The forward ops, by type and by a variable that they read or write.
    forward_ops: HashMap<(&'a str, &'a str), Vec<Rc<Written<'a>>>>,
    /// Values that served only branches which have become one `if`.
    spare: HashSet<i64>,
}

/// The id in a name that the reader made.
fn id_in(name: &str) -> Option<i64> {
    name.strip_prefix('%')?.parse::<u32>().ok().filter(|&id| id > 0).map(i64::from)
}

pub(super) fn main(program: &Program) -> Outcome<wire::Block> {
    let mut writer = Writer::new(program, &program.main, program.loss.iter().chain(&program.outputs));
    let parameters = parameters(program);
    for var in program.main.vars().filter(|var| var.kind != VarKind::Temp || was_parameter(var)) {
        writer.declare(var, was_parameter(var) || parameters.contains(var.name.as_str()))?;
    }
    writer.write_all(program.main.ops.iter().collect())?;
    for (column, name) in program.outputs.iter().enumerate() {
        let (value, stop_gradient) = (writer.id(name)?, writer.var(name)?.stop_gradient);
        let column = Kind::One(Element::I32).encode(&Attr::Long(column as i64)).unwrap_or_default();
        let result = writer.fresh(writer.types[&value].clone());
        let mut op = wire::Op::new("1.fetch", &[value], vec![attr::text("name", name)], vec![result]);
        op.attrs.push(attr::entry("col", column));
        op.flags = vec![flag("persistable", true), flag("stop_gradient", stop_gradient)];
        writer.ops.push(op);
    }
    Ok(writer.finish())
}

/// Here a persistable is a temporary until the end, when it gets its name.
pub(super) fn startup(program: &Program) -> Outcome<wire::Block> {
    let top = &program.startup;
    let is_persistable =
        |name: &&String| top.var(name).or(program.main.var(name)).is_some_and(Var::is_persistable);
    let written = top.nested_ops().flat_map(|op| op.outputs.0.iter().flat_map(|(_, names)| names));
    let written: indexmap::IndexSet<&String> = written.filter(is_persistable).collect();
    let mut writer = Writer::new(program, top, written.iter().copied());
    let parameters = parameters(program);
    let read: HashSet<&str> = top.nested_ops().flat_map(|op| op.inputs.names()).collect();
    for var in top.vars().filter(|var| read.contains(var.name.as_str()) && !written.contains(&var.name)) {
        if var.kind != VarKind::Temp {
            writer.declare(var, true)?;
        }
    }
    writer.write_all(top.ops.iter().collect())?;
    let mut values = HashSet::default();
    for name in written {
        let (kind, key) = match parameters.contains(name.as_str()) {
            true => ("0.set_parameter", "parameter_name"),
            false => ("0.shadow_output", "output_name"),
        };
        let value = writer.id(name)?;
        values.insert(value);
        writer.ops.push(wire::Op::new(kind, &[value], vec![attr::text(key, name)], Vec::new()));
    }
    for op in writer.ops.iter_mut().filter(|op| op.results().iter().any(|it| values.contains(&it.id))) {
        let flags = attr::flags("persistable", op.results().iter().map(|it| values.contains(&it.id)));
        op.flags.insert(0, flags);
    }
    Ok(writer.finish())
}

/// The persistables that Paddle is to take for the model's own, which `jit.load` and `static.save` go by.
fn parameters(program: &Program) -> HashSet<&str> {
    let forward = program.main.nested_ops().filter(|op| op.role == Role::Forward);
    let in_model: HashSet<&str> = forward.flat_map(|op| op.inputs.names()).collect();
    let is_parameter = |var: &&Var| {
        let has_weight = program.startup.ops.is_empty() && program.weights.contains_key(&var.name);
        var.kind == VarKind::Param || was_parameter(var) || has_weight || in_model.contains(var.name.as_str())
    };
    let vars = program.main.vars().chain(program.startup.vars()).filter(|var| var.is_persistable());
    vars.filter(is_parameter).map(|var| var.name.as_str()).collect()
}

fn was_parameter(var: &Var) -> bool {
    unpack::<VarExtras>(&var.paddle).is_ok_and(|extras| extras.parameter.is_some())
}

fn flag(name: &str, value: bool) -> Json {
    attr::flags(name, std::iter::once(value))
}

impl<'a> Writer<'a> {
    /// `results` are the variables whose last values matter.
    fn new(program: &'a Program, top: &'a Block, results: impl Iterator<Item = &'a String>) -> Self {
        let vars = program.main.vars().chain(top.nested_blocks().flat_map(Block::vars));
        let vars: HashMap<&str, &Var> = vars.map(|var| (var.name.as_str(), var)).collect();
        Self {
            last_id: vars.keys().filter_map(|name| id_in(name)).max().unwrap_or_default(),
            vars,
            loss: program.loss.as_deref(),
            ids: HashMap::default(),
            types: HashMap::default(),
            stored: HashSet::default(),
            copies: Vec::new(),
            ops: Vec::new(),
            last_argument: 0,
            last_region: 0,
            liveness: regions::Liveness::of(top, results),
            forward_ops: HashMap::default(),
            spare: HashSet::default(),
        }
    }

    fn declare(&mut self, var: &'a Var, is_parameter: bool) -> Outcome<()> {
        let result = self.fresh(self.type_of(&var.name)?);
        self.ids.insert(&var.name, result.id);
        self.stored.extend(var.is_persistable().then_some(var.name.as_str()));
        let stop_gradient = var.stop_gradient || var.kind == VarKind::State;
        if is_parameter {
            let [distributed, parameter, clipped] =
                unpack::<VarExtras>(&var.paddle)?.parameter.unwrap_or([0, 1, 1]);
            self.ops.push(wire::Op {
                name: "p".to_owned(),
                attrs: vec![distributed.into(), parameter.into(), clipped.into(), var.name.clone().into()],
                results: Results::One(result),
                flags: [var.is_persistable(), stop_gradient, !stop_gradient]
                    .map(|flag| u8::from(flag).into())
                    .into(),
                distribution: Some(json!([])),
                quantisation: Some(json!([])),
                ..wire::Op::default()
            });
            return Ok(());
        }
        let (shape, dtype) = types::shape_and_dtype(&result.ty);
        let attrs =
            vec![attr::text("name", &var.name), attr::entry("shape", shape), attr::entry("dtype", dtype)];
        let mut op = wire::Op::new("1.data", &[], attrs, vec![result]);
        op.attrs.push(attr::place(false));
        op.flags.extend(var.is_persistable().then(|| flag("persistable", true)));
        op.flags.push(flag("stop_gradient", stop_gradient));
        self.ops.push(op);
        Ok(())
    }

    fn write(&mut self, op: &'a Op) -> Outcome<()> {
        let extras: OpExtras = unpack(&op.paddle)?;
        let done = match (op.kind.as_str(), &extras.carried) {
            (_, Some(form)) => self.restore(op, form, &extras.attrs),
            ("while", _) => self.repeat(op, extras),
            ("assign", _) if extras.is_alias && self.alias(op) => Ok(()),
            _ => self.by_table(op, &extras),
        };
        let result =
            op.outputs.names().next().map(|name| format!(" that gives `{name}`")).unwrap_or_default();
        done.map_err(|why| format!("the `{}`{result}: {why}", op.kind))
    }

    /// Makes the copy's result the same value as its source, if nothing can tell the difference.
    fn alias(&mut self, op: &'a Op) -> bool {
        let names = op.inputs.first("X").zip(op.outputs.first("Out"));
        let is_plain = |name: &str| !self.stored.contains(name) && Some(name) != self.loss;
        let source =
            names.filter(|(_, to)| is_plain(to)).and_then(|(from, to)| Some((to, *self.ids.get(from)?)));
        self.ids.extend(source);
        source.is_some()
    }

    fn var(&self, name: &str) -> Outcome<&'a Var> {
        self.vars.get(name).copied().ok_or_else(|| format!("`{name}` is not declared"))
    }

    fn id(&self, name: &str) -> Outcome<i64> {
        self.ids
            .get(name)
            .copied()
            .ok_or_else(|| format!("`{name}` may have no value here, which PIR forbids"))
    }

    fn type_of(&self, name: &str) -> Outcome<Json> {
        let var = self.var(name)?;
        let foreign = || unpack::<VarExtras>(&var.paddle)?.ty.ok_or_else(|| format!("`{name}` is no tensor"));
        var.ty.as_ref().map_or_else(foreign, |ty| Ok(types::tensor(ty)))
    }

    fn fresh(&mut self, ty: Json) -> Output {
        self.last_id += 1;
        self.types.insert(self.last_id, ty.clone());
        Output { id: self.last_id, ty }
    }

    /// A value that a variable has from the next op on. It keeps the id that it was read with.
    fn define(&mut self, name: &'a str, ty: Json) -> Output {
        let result = match id_in(name).filter(|id| !self.types.contains_key(id)) {
            Some(id) => Output { id, ty: self.types.entry(id).or_insert(ty).clone() },
            None => self.fresh(ty),
        };
        match self.ids.get(name).filter(|_| self.stored.contains(name)) {
            Some(&target) => self.copies.push((result.id, target)),
            None => _ = self.ids.insert(name, result.id),
        }
        result
    }

    /// Adds an op, with a `stop_gradient` for each of its results.
    fn push(&mut self, mut op: wire::Op, stops: Vec<bool>) {
        op.flags.extend((!stops.is_empty()).then(|| attr::flags("stop_gradient", stops.into_iter())));
        self.ops.push(op);
    }

    /// Adds an op of one result that belongs to no variable.
    fn helper(
        &mut self,
        name: &str,
        operands: &[i64],
        attrs: Vec<Json>,
        ty: Json,
        stop_gradient: bool,
    ) -> i64 {
        let result = self.fresh(ty);
        let id = result.id;
        self.push(wire::Op::new(name, operands, attrs, vec![result]), vec![stop_gradient]);
        id
    }

    /// Copies the last op's results to the variables that stay one value.
    fn store(&mut self) {
        for (source, target) in std::mem::take(&mut self.copies) {
            self.helper("1.assign_out_", &[source, target], Vec::new(), self.types[&target].clone(), true);
        }
    }

    fn stops_gradient(&self, op: &Op, names: &[String]) -> bool {
        op.role != Role::Forward
            || names.iter().all(|name| self.var(name).map_or(true, |var| var.stop_gradient))
    }

    fn combine(&mut self, ids: &[i64], stop_gradient: bool) -> i64 {
        let ty = types::list(
            ids.iter().map(|id| self.types.get(id).cloned().unwrap_or_else(types::null)).collect(),
        );
        self.helper("0.combine", ids, Vec::new(), ty, stop_gradient)
    }

    /// A constant where a kernel looks for a setting.
    fn constant(&mut self, value: &Attr, kind: Kind) -> Outcome<i64> {
        let misfit = || format!("PIR cannot hold the setting {value}");
        let entry = |name: &str, kind: Kind, value: &Attr| kind.encode(value).map(|it| attr::entry(name, it));
        let (name, ty, attrs) = match kind {
            Kind::One(element) => {
                let shape = entry("shape", Kind::Ints, &vec![1].into());
                let attrs = vec![shape, entry("value", Kind::One(Element::F64), value)];
                ("1.full", TensorType::new(element.dtype().ok_or_else(misfit)?, [1]), attrs)
            }
            _ => {
                let count = value.as_ints().ok_or_else(misfit)?.len() as i64;
                let attrs = vec![entry("value", Kind::List(Element::I64), value)];
                ("1.full_int_array", TensorType::new(crate::ir::DType::Int64, [count]), attrs)
            }
        };
        let rest = [entry("dtype", Kind::DType, &ty.dtype.into()), Some(attr::place(true))];
        let attrs = attrs.into_iter().chain(rest).collect::<Option<_>>().ok_or_else(misfit)?;
        Ok(self.helper(name, &[], attrs, types::tensor(&ty), true))
    }

    fn finish(self) -> wire::Block {
        let mut top = wire::Block { name: "block_0".to_owned(), args: Vec::new(), ops: self.ops };
        let mut unread = self.spare;
        top.visit(&mut |op| op.operands().iter().for_each(|operand| _ = unread.remove(&operand.id)));
        drop_ops(&mut top, &unread);
        top
    }
}

fn drop_ops(block: &mut wire::Block, results: &HashSet<i64>) {
    block.ops.retain(|op| !matches!(op.results(), [result] if results.contains(&result.id)));
    let regions = block.ops.iter_mut().flat_map(|op| &mut op.regions);
    regions.flat_map(|region| &mut region.blocks).for_each(|inner| drop_ops(inner, results));
}
