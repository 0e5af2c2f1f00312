//! Branches and loops. A plan has neither: it unrolls a loop, and takes a branch whose condition follows from shapes.
//!
//! Any other branch runs whatever its condition is. Only the variables that outlive it depend on that, through a
//! guard on their copy or through a selection.

use indexmap::IndexMap;

use super::{Lowering, Scope, Value, arrays};
use crate::ir::{Block, DType, Op, Role};
use crate::kernel::{Expr, View};
use crate::ops::OpResult;
use crate::plan::runnable::depends_on_data;

/// How many ops all loops of a step may unroll to.
pub(super) const MOST_OPS: usize = 250_000;

impl<'a> Lowering<'a> {
    /// The innermost open branch on a value.
    pub(super) fn scope(&self) -> Option<usize> {
        self.open.last().map(|(scope, _)| *scope)
    }

    /// The empty tensor that a variable holds if the ops that would write it do not run.
    pub(super) fn nothing(&mut self) -> View {
        self.nothing.get_or_insert_with(|| self.emit.alloc(DType::Fp32, &[0])).clone()
    }

    fn is_nothing(&self, value: &Value) -> bool {
        matches!(value, Value::Plain(view) if Some(view) == self.nothing.as_ref())
    }

    pub(super) fn leave_undefined(&mut self, name: &'a str) {
        let nothing = self.nothing();
        self.write(name, Some(Value::Plain(nothing)));
    }

    /// The only element of a variable, if it follows from shapes and constants.
    pub(super) fn known_number(&mut self, name: &str) -> OpResult<Option<i64>> {
        let view = self.read(name)?;
        if view.len() != 1 {
            return Err(format!("`{name}` must hold one number"));
        }
        self.known.catch_up(&self.emit.buffers, &self.work.tasks);
        Ok(self.known.values(&view).map(|values| values[0].to_int()))
    }

    pub(super) fn control(&mut self, op: &'a Op, condition: &str, body: &'a Block) -> OpResult {
        let view = self.read(condition)?;
        if view.len() != 1 || view.dtype != DType::Bool {
            return Err(format!("the condition `{condition}` must be one bool"));
        }
        let is_on_value =
            op.is_branch() && (op.role != Role::Forward || self.known_number(condition)?.is_none());
        if is_on_value {
            return self.predicate(op, condition, body);
        }
        let hidden = self.forget_locals(body);
        while self.known_number(condition)?.ok_or_else(|| depends_on_data(condition))? != 0 {
            self.forget_locals(body);
            self.ops(body)?;
            if op.is_branch() {
                break;
            }
            self.unrolled += 1 + body.nested_ops().count();
            if self.unrolled > MOST_OPS {
                return Err(format!("it unrolls to more than {MOST_OPS} ops; give it fewer passes"));
            }
        }
        for name in body.nested_ops().flat_map(|op| op.outputs.names()) {
            if !self.values.contains_key(name) {
                self.leave_undefined(name);
            }
        }
        self.values.extend(hidden);
        Ok(())
    }

    /// Takes away the values that have the names of a block's own temporaries.
    fn forget_locals(&mut self, body: &'a Block) -> Vec<(&'a str, Value)> {
        let forget = |name: &'a str| {
            self.arrays.clear(name);
            self.values.remove_entry(name)
        };
        body.vars()
            .filter(|var| !var.is_persistable())
            .map(|var| var.name.as_str())
            .filter_map(forget)
            .collect()
    }

    /// Runs the body whatever the condition is, and makes what it writes depend on that.
    fn predicate(&mut self, op: &'a Op, name: &str, body: &'a Block) -> OpResult {
        let (condition, parent) = (self.read(name)?, self.scope());
        let condition = Expr::load(&self.emit.reshape(&condition, &[]));
        let runs = self.emit.alloc(DType::Bool, &[]);
        self.emit
            .map(&runs, parent.into_iter().fold(condition, |own, outer| own.and(&self.scopes[outer].runs)));
        self.collect(op, name, None);
        let scope = self.scopes.len();
        self.scopes.push(Scope { parent, runs });
        self.open.push((scope, IndexMap::new()));
        self.ops(body)?;
        let written = self.open.pop().map(|(_, written)| written).unwrap_or_default();
        for (name, before) in written {
            let inside = match before.clone() {
                Some(before) => self.values.insert(name, before),
                None => self.values.remove(name),
            };
            let is_local = body.var(name).is_some_and(|var| !var.is_persistable());
            let after = match (inside, before.filter(|before| !self.is_nothing(before))) {
                // With no earlier value to hide or keep, the block's stays, so that it can be fetched.
                (inside, None) => inside,
                (Some(yes), Some(mut no)) if !is_local => {
                    // Settling the choices of earlier blocks keeps values shallow, however many blocks there are.
                    if matches!(no, Value::Either { .. }) {
                        self.work.may_keep_state.extend(self.state.vars.get_index_of(name));
                        no = Value::Plain(self.resolve(name, &no)?);
                        self.collect_moves(name, None);
                    }
                    Some(Value::Either { scope, yes: Box::new(yes), no: Box::new(no) })
                }
                _ => continue,
            };
            self.write(name, after);
        }
        Ok(())
    }

    /// `select_input`: the variable of `X` that `Mask` numbers, which is how branches give their results.
    pub(super) fn select(&mut self, op: &'a Op) -> OpResult {
        let (mask, names) = (op.inputs.first("Mask"), op.inputs.get("X"));
        let (Some(mask), Some(out), [first, ..]) = (mask, op.outputs.first("Out"), names) else {
            return Err("it needs variables in `X`, `Mask` and `Out`".to_owned());
        };
        let is_array = self.arrays.has(out) || self.arrays.has(first);
        let view = match self.known_number(mask)? {
            Some(place) => {
                let name = usize::try_from(place).ok().and_then(|place| names.get(place));
                let name = name.ok_or_else(|| format!("`{mask}` is {place}, but `X` has {}", names.len()))?;
                if is_array {
                    return self.copy_array(name, out);
                }
                self.read(name)?
            }
            None if is_array => return Err(arrays::in_branch(out)),
            None => self.select_by_value(op, mask, names)?,
        };
        self.write(out, Some(Value::Plain(view)));
        self.writers.insert(out, op);
        Ok(())
    }

    fn select_by_value(&mut self, op: &Op, mask: &str, names: &[String]) -> OpResult<View> {
        let mask = self.read(mask)?;
        let mut choices = Vec::new();
        for (place, name) in names.iter().enumerate() {
            choices.push((place as i64, name, self.read(name)?));
        }
        // A variable that one branch leaves undefined means something only after the other.
        choices.retain(|(.., view)| Some(view) != self.nothing.as_ref());
        let Some((_, last, model)) = choices.pop() else { return Ok(self.nothing()) };
        let (mask, mut chosen) = (Expr::load(&self.emit.reshape(&mask, &[])), Expr::load(&model));
        for (place, name, view) in choices {
            let is_alike = view.shape == model.shape || view.len() == 1 && model.len() == 1;
            if !is_alike || view.dtype != model.dtype {
                return Err(format!(
                    "a branch on a value gives `{name}` as {}{:?}, and the other `{last}` as {}{:?}; give both one type",
                    view.dtype, view.shape, model.dtype, model.shape
                ));
            }
            chosen = mask.equals(place).select(&self.emit.reshape(&view, &model.shape), chosen);
        }
        let out = self.emit.alloc_like(model.dtype, &model.shape, &model);
        self.emit.map(&out, chosen);
        self.collect(op, op.outputs.first("Out").unwrap_or_default(), None);
        Ok(out)
    }
}
