//! Turns a block into kernels, one op at a time, optimising nothing.
//!
//! Ops never write state: each variable is bound to the view that holds its latest value, and copies at the
//! end write the last values back.

mod arrays;
mod control;

use std::collections::{BTreeMap, HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};

use self::arrays::{Arrays, array_of};
use super::checks::{IndexCheck, Source};
use super::known::Known;
use super::state::{State, sized};
use super::work::{Storage, Task, Work};
use super::{Needed, Obstacles};
use crate::error::{Error, Result, suggest};
use crate::ir::{Attr, Block, DType, Op, Role, TensorType, VarKind};
use crate::kernel::{BufferId, Emitter, Expr, RangeCheck, Scalar, Tuning, View};
use crate::ops::{self, Call, Holds, Lower, OpResult, RandomStream};

/// Lowers `block` for the given data, keeping the variables in `fetch` for the host.
pub(crate) fn lower(
    state: &State,
    block: &Block,
    feed: &BTreeMap<String, TensorType>,
    fetch: &[String],
    tuning: Tuning,
) -> Result<Work> {
    let needed = Needed::of(block, fetch.iter().chain(state.vars.keys()).map(String::as_str));
    let mut obstacles = Obstacles::default();
    obstacles.add("", block, &needed);
    obstacles.refuse()?;
    let mut lowering = Lowering::new(state, block, needed);
    lowering.emit.multiplies_fp8 = tuning.multiplies_fp8;
    for (name, ty) in feed {
        lowering.feed(name, ty)?;
    }
    lowering.ops(block).map_err(Error::program)?;
    lowering.finish(fetch)
}

/// Whether the op has no definition, and runs all the same.
pub(super) fn is_planned(op: &Op) -> bool {
    op.is_selection() || array_of(op).is_some()
}

/// What a variable holds.
#[derive(Debug, Clone)]
enum Value {
    Plain(View),
    /// `yes` if the block with this index ran, else `no`. It is computed only if something reads it.
    Either {
        scope: usize,
        yes: Box<Value>,
        no: Box<Value>,
    },
}

/// A `conditional_block`.
struct Scope {
    parent: Option<usize>,
    /// One bool: its condition and those of the blocks around it.
    runs: View,
}

struct Lowering<'a> {
    state: &'a State,
    block: &'a Block,
    emit: Emitter,
    work: Work,
    key: View,
    /// The key that all ranks have.
    shared_key: View,
    random_ops: u32,
    /// For each state variable, its value before the step.
    old: Vec<View>,
    read_state: IndexSet<usize>,
    values: HashMap<&'a str, Value>,
    /// The op that last wrote each variable.
    writers: HashMap<&'a str, &'a Op>,
    scopes: Vec<Scope>,
    /// The open blocks, each with what the variables that it has written held before it.
    open: Vec<(usize, IndexMap<&'a str, Option<Value>>)>,
    /// Buffers that hold a data variable, or a cast of one, element for element.
    sources: HashMap<BufferId, Source>,
    known: Known,
    needed: Needed,
    arrays: Arrays<'a>,
    nothing: Option<View>,
    /// How many ops the loops have made so far.
    unrolled: usize,
}

impl<'a> Lowering<'a> {
    fn new(state: &'a State, block: &'a Block, needed: Needed) -> Self {
        let mut emit = Emitter::default();
        let old: Vec<View> = state.vars.values().map(|var| emit.alloc(var.dtype, &var.shape)).collect();
        let names = state.vars.keys().map(String::as_str);
        let values = names.zip(old.iter().cloned().map(Value::Plain)).collect();
        let [key, shared_key] = [(); 2].map(|()| emit.alloc(DType::Int64, &[]));
        let storage = (0..old.len()).map(Storage::Old).collect();
        Self {
            state,
            block,
            emit,
            work: Work { storage, keys: vec![key.buffer, shared_key.buffer], ..Work::default() },
            key,
            shared_key,
            random_ops: 0,
            old,
            read_state: IndexSet::new(),
            values,
            writers: HashMap::new(),
            scopes: Vec::new(),
            open: Vec::new(),
            sources: HashMap::new(),
            known: Known::default(),
            needed,
            arrays: Arrays::of(block),
            nothing: None,
            unrolled: 0,
        }
    }

    fn feed(&mut self, name: &'a str, ty: &TensorType) -> Result<()> {
        let view = self.emit.alloc(ty.dtype, &sized(name, ty)?);
        let (feed, row_len) = (self.work.feeds.len(), view.shape.iter().skip(1).product());
        let source = Source { feed, name: name.to_owned(), dtype: ty.dtype, row_len, view: view.clone() };
        self.sources.insert(view.buffer, source);
        self.work.feeds.push(view.buffer);
        self.values.insert(name, Value::Plain(view));
        Ok(())
    }

    fn ops(&mut self, block: &'a Block) -> OpResult {
        for (index, op) in block.ops.iter().enumerate() {
            self.op(op).map_err(|message| match &op.node {
                Some(node) => format!("op {index} ({}, node {node}): {message}", op.kind),
                None => format!("op {index} ({}): {message}", op.kind),
            })?;
        }
        Ok(())
    }

    fn op(&mut self, op: &'a Op) -> OpResult {
        if !self.needed.has(op) {
            // The other ops draw the same numbers whatever is fetched.
            let is_random = |op: &&Op| ops::find(&op.kind).is_some_and(|def| def.random);
            self.random_ops += op.nested().filter(is_random).count() as u32;
            return Ok(());
        }
        if let Some((condition, body)) = op.control() {
            return self.control(op, condition, body);
        }
        if let Some(array) = array_of(op) {
            return self.array_op(op, array);
        }
        match (op.inputs.first("X").or(op.inputs.first("Input")), op.outputs.first("Out")) {
            _ if op.is_selection() => self.select(op),
            (_, Some(out)) if op.is_placeholder() => {
                self.leave_undefined(out);
                Ok(())
            }
            (Some(x), Some(out)) if op.kind == "assign" && (self.arrays.has(x) || self.arrays.has(out)) => {
                self.copy_array(x, out)
            }
            (Some(x), Some(out)) if op.kind == "slice" && self.arrays.has(x) => self.slice_array(op, x, out),
            _ => self.plain_op(op),
        }
    }

    fn plain_op(&mut self, op: &'a Op) -> OpResult {
        let call = Call { op, def: ops::find(&op.kind).ok_or("it is unknown")? };
        let mut inputs: HashMap<&str, View> = HashMap::new();
        for (slot, name) in op.inputs.entries() {
            let needed = call.def.input_slot(slot).is_some_and(|slot| slot.holds != Holds::Nothing);
            if needed || self.values.contains_key(name) {
                inputs.insert(name, self.read(name)?);
            }
        }
        let sized = self.with_sizes(call, &inputs)?;
        let call = Call { op: sized.as_ref().unwrap_or(op), ..call };
        let key = if call.def.is_same_on_all_ranks { &self.shared_key } else { &self.key };
        let random = RandomStream { key: key.clone(), index: self.random_ops };
        self.random_ops += u32::from(call.def.random);
        let views = |name: &str| inputs.get(name).cloned();
        let outputs = Lower::run(call, &mut self.emit, &views, random)?;
        let outputs: HashMap<String, View> =
            outputs.into_iter().map(|(name, view)| (name.to_owned(), view)).collect();
        for check in std::mem::take(&mut self.emit.checks) {
            let indices = inputs.get(check.variable.as_str());
            self.add_check(check, indices);
        }
        // Unlike other ops, a collective is too costly to run whatever the condition is.
        let scope = self.open.last().filter(|_| ops::is_collective(&op.kind));
        let guard = scope.map(|(scope, _)| self.scopes[*scope].runs.buffer);
        self.collect(op, op.outputs.names().next().unwrap_or_default(), guard);
        for (name, view) in op.outputs.names().filter_map(|name| Some((name, outputs.get(name)?))) {
            let same_places = |x: &&View| op.kind == "cast" && x.offset == 0 && x.strides == view.strides;
            let cast_from = inputs.values().find(same_places);
            if let Some(source) = cast_from.and_then(|x| self.sources.get(&x.buffer)) {
                self.sources.insert(view.buffer, source.clone());
            }
            self.write(name, Some(Value::Plain(view.clone())));
            self.writers.insert(name, op);
        }
        Ok(())
    }

    /// The op with attributes in place of the variables that give it sizes, if it has any.
    fn with_sizes(&mut self, call: Call, inputs: &HashMap<&str, View>) -> OpResult<Option<Op>> {
        let mut sized = None;
        for slot in &call.def.inputs {
            let Some(attr) = slot.sets.filter(|_| call.has_input(&slot.name)) else { continue };
            self.known.catch_up(&self.emit.buffers, &self.work.tasks);
            let mut numbers = Vec::new();
            for name in call.op.inputs.get(&slot.name) {
                let values = inputs.get(name.as_str()).and_then(|view| self.known.values(view));
                numbers.extend(values.ok_or_else(|| {
                    format!(
                        "`{name}` sets its `{attr}`, but depends on data or state; \
                         compute it from shapes and constants"
                    )
                })?);
            }
            let op = sized.get_or_insert_with(|| call.op.clone());
            if slot.optional && !matches!(call.def.default_attr(attr), Some(Attr::Floats(_))) {
                op.attrs.set(attr, Vec::from_iter(numbers.into_iter().map(Scalar::to_int)));
            } else {
                op.attrs.set(attr, Vec::from_iter(numbers.into_iter().map(Scalar::to_f64)));
            }
            op.inputs.0.retain(|(name, _)| !slot.optional || *name != slot.name);
        }
        if let Some(fault) = sized.as_ref().and_then(|op| Call { op, ..call }.faults().pop()) {
            return Err(fault);
        }
        Ok(sized)
    }

    /// Turns the kernels emitted since the last call into tasks.
    fn collect(&mut self, op: &Op, variable: &str, guard: Option<BufferId>) {
        // The overflow check opens the update, whichever role it is given.
        let role = if op.kind == "check_finite_and_unscale" { Role::Optimize } else { op.role };
        self.work.tasks.extend(self.emit.kernels.drain(..).map(|kernel| Task {
            kernel,
            guard,
            ops: vec![op.kind.clone()],
            variable: variable.to_owned(),
            role,
            in_update: false,
        }));
    }

    /// As [`Self::collect`], for kernels that only move a variable's value.
    fn collect_moves(&mut self, name: &str, guard: Option<BufferId>) {
        match self.writers.get(name) {
            Some(writer) => self.collect(writer, name, guard),
            None => self.collect(&Op::new("assign"), name, guard),
        }
    }

    fn add_check(&mut self, check: RangeCheck, indices: Option<&View>) {
        let RangeCheck { mut first_bad, variable, shape, limit } = check;
        if let Some(&(scope, _)) = self.open.last() {
            let (found, masked) =
                (View::dense(first_bad, DType::Int64, &[]), self.emit.alloc(DType::Int64, &[]));
            self.emit.map(&masked, Expr::load(&self.scopes[scope].runs).select(&found, 0));
            first_bad = masked.buffer;
        }
        let indices = indices.filter(|view| view.len() == shape.iter().product::<usize>());
        let source = indices
            .and_then(|view| Some(Source { view: view.clone(), ..self.sources.get(&view.buffer)?.clone() }));
        self.work.checks.push(IndexCheck { first_bad, variable, shape, limit, source });
    }

    fn write(&mut self, name: &'a str, value: Option<Value>) {
        let before = match value {
            Some(value) => self.values.insert(name, value),
            None => self.values.remove(name),
        };
        if let Some((_, written)) = self.open.last_mut() {
            written.entry(name).or_insert(before);
        }
    }

    fn read(&mut self, name: &str) -> OpResult<View> {
        let Some((&name, value)) = self.values.get_key_value(name) else {
            let is_data = self.block.var(name).is_some_and(|var| var.kind == VarKind::Data);
            let fix = if is_data { "give data for it" } else { "no earlier op writes it" };
            return Err(format!("`{name}` has no value: {fix}"));
        };
        let value = value.clone();
        self.note_reads(&value);
        let view = self.resolve(name, &value)?;
        self.collect_moves(name, None);
        self.values.insert(name, Value::Plain(view.clone()));
        Ok(view)
    }

    fn note_reads(&mut self, value: &Value) {
        match value {
            Value::Plain(view) => self.read_state.extend(self.state_var_of(view)),
            Value::Either { yes, no, .. } => [yes, no].into_iter().for_each(|side| self.note_reads(side)),
        }
    }

    fn state_var_of(&self, view: &View) -> Option<usize> {
        Some(view.buffer.0).filter(|&index| index < self.old.len())
    }

    /// Emits the selections that `value` stands for.
    fn resolve(&mut self, name: &str, value: &Value) -> OpResult<View> {
        let (scope, yes, no) = match value {
            Value::Plain(view) => return Ok(view.clone()),
            Value::Either { scope, yes, no } => (*scope, self.resolve(name, yes)?, self.resolve(name, no)?),
        };
        if yes.len() != no.len() {
            return Err(format!(
                "a `conditional_block` changes the shape of `{name}`; write to another variable"
            ));
        }
        let no = self.emit.reshape(&no, &yes.shape);
        let chosen = self.emit.alloc_like(yes.dtype, &yes.shape, &yes);
        self.emit.map(&chosen, Expr::load(&self.scopes[scope].runs).select(&yes, &no));
        Ok(chosen)
    }

    fn finish(mut self, fetch: &[String]) -> Result<Work> {
        let changed =
            |var: &usize| !matches!(self.last_value(*var), Value::Plain(view) if *view == self.old[*var]);
        let changed: IndexSet<usize> = (0..self.old.len()).filter(changed).collect();
        let mut fetches = Vec::new();
        for name in fetch {
            let var = self.state.vars.get_index_of(name).filter(|var| changed.contains(var));
            fetches.push(match var {
                Some(var) => Err(var),
                None => Ok(self.fetch(name, &changed)?),
            });
        }
        let new = self.write_back(&changed).map_err(Error::program)?;
        self.work.fetches =
            fetches.into_iter().map(|view| view.unwrap_or_else(|var| new[&var].clone())).collect();
        let mut work = self.work;
        work.buffers = self.emit.buffers;
        let rest = work.buffers[work.storage.len()..].iter();
        work.storage.extend(rest.map(Storage::of_temporary));
        new.iter().for_each(|(&var, view)| work.storage[view.buffer.0] = Storage::New(var));
        work.reads_state = self.read_state.into_iter().collect();
        Ok(work)
    }

    fn state_name(&self, var: usize) -> &'a str {
        self.state.vars.get_index(var).map_or("", |(name, _)| name)
    }

    fn last_value(&self, var: usize) -> &Value {
        &self.values[self.state_name(var)]
    }

    fn fetch(&mut self, name: &str, changed: &IndexSet<usize>) -> Result<View> {
        if !self.values.contains_key(name) {
            let hint = suggest(name, self.values.keys().copied());
            return Err(Error::program(format!(
                "cannot fetch `{name}`: the step neither reads nor writes it{hint}"
            )));
        }
        let view = self.read(name).map_err(Error::program)?;
        let view = self.emit.dense(&view);
        let view = self.apart_from(changed, view);
        self.collect_moves(name, None);
        Ok(view)
    }

    /// `view`, or a copy of it if it lies in a state variable that the step overwrites.
    fn apart_from(&mut self, changed: &IndexSet<usize>, view: View) -> View {
        if !self.state_var_of(&view).is_some_and(|var| changed.contains(&var)) {
            return view;
        }
        let copy = self.emit.alloc(view.dtype, &view.shape);
        self.emit.map(&copy, &view);
        copy
    }

    /// Copies the last value of each changed variable back to the state, and returns the views written.
    fn write_back(&mut self, changed: &IndexSet<usize>) -> OpResult<HashMap<usize, View>> {
        // Only innermost blocks guard: what an outer one writes is selected, and so can share a launch with
        // unconditional work. The same goes for single numbers.
        let outer: HashSet<usize> = self.scopes.iter().filter_map(|scope| scope.parent).collect();
        let mut copies = Vec::new();
        for &var in changed {
            let (name, old) = (self.state_name(var), self.old[var].clone());
            let whole = self.last_value(var).clone();
            if matches!(whole, Value::Either { .. }) {
                self.work.may_keep_state.push(var);
            }
            let (mut value, mut scope) = (&whole, None);
            while let Value::Either { scope: inner, yes, no } = value
                && matches!(&**no, Value::Plain(view) if *view == old)
            {
                (value, scope) = (yes, Some(*inner));
            }
            let scope = scope.filter(|scope| old.len() > 1 && !outer.contains(scope));
            let view = self.resolve(name, if scope.is_some() { value } else { &whole })?;
            if view.len() != old.len()
                || (view.dtype != old.dtype && !(view.dtype.is_float() && old.dtype.is_float()))
            {
                let (kept, given) =
                    (format!("{}{:?}", old.dtype, old.shape), format!("{}{:?}", view.dtype, view.shape));
                return Err(format!(
                    "`{name}` is declared {kept}, but is given {given}; correct the declaration"
                ));
            }
            let view = self.apart_from(changed, view);
            self.collect_moves(name, None);
            copies.push((var, view, scope.map(|scope| self.scopes[scope].runs.buffer)));
        }
        let mut new = HashMap::new();
        for (var, view, guard) in copies {
            let to = self.emit.alloc(self.old[var].dtype, &self.old[var].shape);
            self.emit.map(&View::dense(to.buffer, to.dtype, &view.shape), &view);
            self.collect_moves(self.state_name(var), guard);
            new.insert(var, to);
        }
        Ok(new)
    }
}
