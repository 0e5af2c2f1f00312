//! A program under construction, in which every variable has a known type.

use super::Init;
use crate::error::suggest;
use crate::ir::{DType, EMPTY, Names, Op, Program, TensorType, Var, VarKind};
use crate::ops::{self, Call, Infer, OpResult};

#[derive(Default)]
pub(crate) struct Draft {
    pub program: Program,
    names: Names,
}

impl Draft {
    /// Continues a program whose temporaries are declared.
    pub fn continuing(program: Program) -> Self {
        Self { names: Names::of(&program), program }
    }

    pub(super) fn ty(&self, name: &str) -> OpResult<TensorType> {
        self.program.main.ty(name).cloned().ok_or_else(|| {
            let hint = suggest(name, self.program.main.vars().map(|var| var.name.as_str()));
            format!("there is no variable `{name}`{hint}")
        })
    }

    pub(super) fn floating(&self, name: &str) -> OpResult<TensorType> {
        let ty = self.ty(name)?;
        if ty.dtype.is_float() {
            Ok(ty)
        } else {
            Err(format!("`{name}` is {ty}; cast it to a floating type"))
        }
    }

    /// The size of an axis that decides the shape of a parameter. A negative axis counts from the end.
    pub(super) fn fixed_size(&self, name: &str, axis: isize) -> OpResult<i64> {
        let ty = self.ty(name)?;
        let index =
            if axis < 0 { ty.shape.len().checked_add_signed(axis) } else { Some(axis.unsigned_abs()) };
        let size = index.and_then(|index| ty.shape.get(index)).copied().filter(|&size| size > 0);
        size.ok_or_else(|| format!("`{name}` is {ty}, but needs an axis {axis} with a fixed size above 0"))
    }

    /// Reserves exactly this name.
    fn claim(&mut self, name: &str) -> OpResult {
        if name.is_empty() || name == EMPTY {
            Err("the name stands for no variable; choose another".to_owned())
        } else if self.names.fresh(name) == name {
            Ok(())
        } else {
            Err(format!("the program already has a variable `{name}`; choose another name"))
        }
    }

    pub fn data(&mut self, name: &str, ty: TensorType) -> OpResult<String> {
        if ty.shape.iter().any(|&size| size < -1) {
            return Err(format!("its shape is {:?}; an axis has a size of 0 or more, or -1", ty.shape));
        }
        self.claim(name)?;
        self.program.main.declare(Var { stop_gradient: true, ..Var::new(name, VarKind::Data, ty) });
        Ok(name.to_owned())
    }

    pub(super) fn param(&mut self, name: &str, ty: TensorType, init: Init) -> OpResult<String> {
        self.persistable(Var::new(name, VarKind::Param, ty), init)
    }

    pub(super) fn state(&mut self, name: &str, ty: TensorType, init: Init) -> OpResult<String> {
        self.persistable(Var { stop_gradient: true, ..Var::new(name, VarKind::State, ty) }, init)
    }

    /// Declares and initialises the variable, or shares the one that has its name.
    fn persistable(&mut self, var: Var, init: Init) -> OpResult<String> {
        let (name, Some(ty)) = (var.name.clone(), &var.ty) else { return Ok(var.name) };
        match self.program.main.var(&name) {
            Some(old) if old.kind == var.kind && old.ty == var.ty => return Ok(name),
            Some(old) => return Err(format!("it needs {var}, but there is {old}; choose another name")),
            None => self.claim(&name)?,
        }
        let op = init.op(ty)?.output("Out", &name);
        self.infer(&op)?;
        self.program.startup.ops.push(op);
        self.program.startup.declare(var.clone());
        self.program.main.declare(var);
        Ok(name)
    }

    /// Keeps the names that a user gave an op's outputs from being handed out again.
    pub(super) fn reserve_outputs(&mut self, op: &Op) -> OpResult {
        for name in op.outputs.names() {
            if self.program.main.var(name).is_none() {
                self.claim(name)?;
            }
        }
        Ok(())
    }

    /// Appends an op and declares the variables that it is the first to write.
    pub(super) fn push(&mut self, op: Op) -> OpResult {
        for (name, ty) in self.infer(&op)? {
            match self.program.main.ty(&name) {
                Some(old) if old.dtype == ty.dtype && old.shape_agrees(&ty) => {}
                Some(old) => return Err(format!("`{name}` is {old}, but the op gives {ty}; use a new name")),
                None => self.program.main.declare(Var::new(name, VarKind::Temp, ty)),
            }
        }
        self.program.main.ops.push(op);
        Ok(())
    }

    fn infer(&self, op: &Op) -> OpResult<Vec<(String, TensorType)>> {
        let def = ops::find(&op.kind).ok_or_else(|| {
            let hint = suggest(&op.kind, ops::all().iter().map(|def| def.name.as_str()));
            format!("`{}` is an unknown op; register it as a `CustomOp` first{hint}", op.kind)
        })?;
        op.inputs.names().try_for_each(|name| self.ty(name).map(drop))?;
        let call = Call { op, def };
        call.faults().into_iter().next().map_or(Ok(()), Err)?;
        let types = |name: &str| self.program.main.ty(name);
        let outputs = Infer::new(call, &types).run()?;
        Ok(outputs.into_iter().map(|(name, ty)| (name.to_owned(), ty)).collect())
    }

    /// A free name that starts with `stem`, for an op to write next.
    pub(super) fn fresh(&mut self, stem: &str) -> String {
        self.names.fresh(stem)
    }

    /// Appends `op` with a new temporary in its output slot `slot`, and returns that.
    pub(super) fn compute_in(&mut self, slot: &str, stem: &str, op: Op) -> OpResult<String> {
        let name = self.fresh(stem);
        self.push(op.output(slot, &name)).map(|()| name)
    }

    pub(super) fn compute(&mut self, stem: &str, op: Op) -> OpResult<String> {
        self.compute_in("Out", stem, op)
    }

    /// `name` itself if it has that dtype, else a converted copy.
    pub(super) fn converted(&mut self, name: &str, dtype: DType) -> OpResult<String> {
        let from = self.ty(name)?.dtype;
        if from == dtype {
            return Ok(name.to_owned());
        }
        let cast = unary("cast", name).attr("in_dtype", from).attr("out_dtype", dtype);
        self.compute(&format!("{name}.{dtype}"), cast)
    }

    /// Gives a temporary another name, in every op so far.
    pub(super) fn rename(&mut self, from: &str, to: &str) -> OpResult {
        let var = self.program.main.var(from).filter(|var| var.kind == VarKind::Temp).cloned();
        let var = var.ok_or_else(|| format!("`{from}` is not computed by an op, so it keeps its name"))?;
        self.claim(to)?;
        let Program { main, loss, outputs, .. } = &mut self.program;
        main.retain_vars(|var| var.name != from);
        main.declare(Var { name: to.to_owned(), ..var });
        for op in &mut main.ops {
            op.inputs.rename(from, to);
            op.outputs.rename(from, to);
        }
        loss.iter_mut().chain(outputs).filter(|name| *name == from).for_each(|name| to.clone_into(name));
        Ok(())
    }
}

pub(super) fn unary(kind: &str, x: &str) -> Op {
    Op::new(kind).input("X", x)
}

pub(super) fn binary(kind: &str, x: &str, y: &str) -> Op {
    unary(kind, x).input("Y", y)
}

/// Sizes as a shape.
pub(super) fn signed(sizes: &[usize]) -> OpResult<Vec<i64>> {
    sizes.iter().map(|&size| int(size).map(i64::from)).collect()
}

/// A number as an attribute, which has 32 bits.
pub(super) fn int<T: TryInto<i32> + Copy + std::fmt::Display>(number: T) -> OpResult<i32> {
    number.try_into().map_err(|_| format!("{number} is too large; it must fit 32 bits"))
}

pub(super) fn ints<T: TryInto<i32> + Copy + std::fmt::Display>(numbers: &[T]) -> OpResult<Vec<i32>> {
    numbers.iter().copied().map(int).collect()
}
