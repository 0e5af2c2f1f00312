//! The small edits that all passes make.

use crate::ir::{Block, DType, Names, Op, Program, Role, TensorType, Var, VarKind};

/// Appends ops to a program's main block, declaring what they write.
pub(super) struct Editor<'a> {
    pub program: &'a mut Program,
    pub names: Names,
    /// The role of the ops appended next.
    pub role: Role,
}

impl<'a> Editor<'a> {
    pub fn new(program: &'a mut Program, role: Role) -> Self {
        Self { names: Names::of(program), program, role }
    }

    /// The type of a variable that the caller knows to be a declared tensor.
    pub fn ty(&self, name: &str) -> TensorType {
        self.program.main.ty(name).cloned().unwrap_or_else(|| TensorType::new(DType::Fp32, []))
    }

    pub fn push(&mut self, op: Op) {
        self.program.main.ops.push(op.with_role(self.role));
    }

    pub fn temp(&mut self, stem: &str, ty: TensorType) -> String {
        let name = self.names.fresh(stem);
        self.program.main.declare(Var::new(&name, VarKind::Temp, ty));
        name
    }

    /// Appends `op` with a new temporary as its `Out`, and returns that.
    pub fn compute(&mut self, stem: &str, ty: TensorType, op: Op) -> String {
        let name = self.temp(stem, ty);
        self.push(op.output("Out", &name));
        name
    }

    /// As [`Self::compute`], for an op whose result has the type of its input `X`.
    pub fn apply(&mut self, stem: &str, op: Op) -> String {
        self.compute(stem, self.ty(op.inputs.first("X").unwrap_or_default()), op)
    }

    pub fn constant(&mut self, stem: &str, ty: TensorType, value: f64) -> String {
        let op = fill(&ty, value);
        self.compute(stem, ty, op)
    }

    /// `name` itself if it has that dtype, else a converted copy.
    pub fn converted(&mut self, name: &str, dtype: DType) -> String {
        let ty = self.ty(name);
        if ty.dtype == dtype {
            return name.to_owned();
        }
        let copy = self.temp(&format!("{name}.{dtype}"), ty.with_dtype(dtype));
        self.copy(name, &copy);
        copy
    }

    /// Appends a cast between two declared variables, or an `assign` if their dtypes agree.
    pub fn copy(&mut self, from: &str, to: &str) {
        self.push(copy(from, self.ty(from).dtype, to, self.ty(to).dtype));
    }

    /// Declares a persistable that startup fills with `value`.
    pub fn state(&mut self, stem: &str, ty: TensorType, value: f64) -> String {
        let name = self.names.fresh(stem);
        self.program.startup.ops.push(fill(&ty, value).output("Out", &name));
        let var = Var { stop_gradient: true, ..Var::new(&name, VarKind::State, ty) };
        self.program.startup.declare(var.clone());
        self.program.main.declare(var);
        name
    }
}

pub(super) fn cast(from: &str, from_dtype: DType, to: &str, to_dtype: DType) -> Op {
    Op::new("cast")
        .input("X", from)
        .output("Out", to)
        .attr("in_dtype", from_dtype)
        .attr("out_dtype", to_dtype)
}

pub(super) fn copy(from: &str, from_dtype: DType, to: &str, to_dtype: DType) -> Op {
    if from_dtype == to_dtype {
        unary("assign", from).output("Out", to)
    } else {
        cast(from, from_dtype, to, to_dtype)
    }
}

/// A `fill_constant` that lacks its output.
pub(super) fn fill(ty: &TensorType, value: f64) -> Op {
    let op = Op::new("fill_constant")
        .attr("shape", ty.shape.clone())
        .attr("value", value as f32)
        .attr("dtype", ty.dtype);
    // `value` is fp32, so wider numbers travel as text.
    if ty.dtype == DType::Fp32 || f64::from(value as f32) == value {
        op
    } else {
        op.attr("str_value", value.to_string())
    }
}

pub(super) fn unary(kind: &str, x: &str) -> Op {
    Op::new(kind).input("X", x)
}

pub(super) fn binary(kind: &str, x: &str, y: &str) -> Op {
    unary(kind, x).input("Y", y)
}

/// `x * factor + bias`, lacking its output.
pub(super) fn scale(x: &str, factor: f64, bias: f64) -> Op {
    let op = unary("scale", x).attr("scale", factor as f32);
    if bias == 0.0 { op } else { op.attr("bias", bias as f32) }
}

/// Changes a variable's dtype in the block that declares it, if this one does.
pub(super) fn retype(block: &mut Block, name: &str, dtype: DType) {
    if let Some(ty) = block.var_mut(name).and_then(|var| var.ty.as_mut()) {
        ty.dtype = dtype;
    }
}

/// Makes every half variable and op of a block fp32, with no recipe, and changes nothing else.
pub(crate) fn widen(block: &mut Block) {
    let half = block.vars().filter(|var| var.dtype().is_some_and(DType::is_half));
    Vec::from_iter(half.map(|var| var.name.clone())).iter().for_each(|name| retype(block, name, DType::Fp32));
    for op in &mut block.ops {
        retype_attrs(op, DType::is_half, DType::Fp32);
        op.clear_recipe();
        if op.kind == "cast"
            && op.attrs.get("in_dtype").and_then(|it| it.as_dtype()).is_some_and(DType::is_half)
        {
            op.attrs.set("in_dtype", DType::Fp32);
        }
        op.blocks.iter_mut().for_each(widen);
    }
}

/// Points the op's dtype attributes that `applies` accepts at `dtype`.
///
/// A cast's `in_dtype` chooses nothing, and is left to [`restate_cast_inputs`].
pub(super) fn retype_attrs(op: &mut Op, applies: impl Fn(DType) -> bool, dtype: DType) {
    let def = crate::ops::find(&op.kind);
    let names: &[&str] = if op.kind == "cast" { &["out_dtype"] } else { &["dtype", "in_dtype", "out_dtype"] };
    for name in names {
        let current = op.attrs.get(name).or_else(|| def?.default_attr(name)).and_then(|attr| attr.as_dtype());
        if current.is_some_and(|current| current != dtype && applies(current)) {
            op.attrs.set(name, dtype);
        }
    }
}

/// Makes each `in_dtype` that a cast states that of its input. `outer` holds the enclosing blocks, innermost first.
pub(super) fn restate_cast_inputs(block: &mut Block, outer: &[&Block]) {
    let mut ops = std::mem::take(&mut block.ops);
    let scopes = [&[&*block], outer].concat();
    for op in &mut ops {
        op.blocks.iter_mut().for_each(|inner| restate_cast_inputs(inner, &scopes));
        let Some(stated) = op.attrs.get("in_dtype").filter(|_| op.kind == "cast") else { continue };
        let input = op.inputs.first("X").and_then(|name| scopes.iter().find_map(|scope| scope.var(name)));
        if let Some(dtype) = input.and_then(Var::dtype).filter(|&dtype| stated.as_dtype() != Some(dtype)) {
            op.attrs.set("in_dtype", dtype);
        }
    }
    block.ops = ops;
}
