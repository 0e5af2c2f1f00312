//! Runs lowerings, which turn an op into kernels.

#![cfg_attr(
    not(feature = "run"),
    expect(dead_code, reason = "an op's definition has its lowering in every build")
)]

use std::collections::HashMap;
use std::ops::Deref;

use super::{Call, Infer, OpResult};
use crate::ir::{DType, EMPTY, GRAD, TensorType};
use crate::kernel::{Emitter, Expr, View};

/// Where a random op gets its numbers.
#[derive(Clone)]
pub(crate) struct RandomStream {
    /// One int64, which the host derives from seed, step and rank.
    pub key: View,
    /// The op's place among the random ops of its program.
    pub index: u32,
}

/// What a lowering sees. It never writes an input: an output is a new tensor, or a view of an input.
pub(crate) struct Lower<'a> {
    call: Call<'a>,
    pub emit: &'a mut Emitter,
    views: &'a dyn Fn(&str) -> Option<View>,
    random: RandomStream,
    types: HashMap<&'a str, (DType, Vec<usize>)>,
    outputs: Vec<(&'a str, View)>,
    /// An input slot whose one element is to be read as a 0-D tensor.
    scalar_slot: Option<&'a str>,
}

impl<'a> Deref for Lower<'a> {
    type Target = Call<'a>;

    fn deref(&self) -> &Call<'a> {
        &self.call
    }
}

impl Call<'_> {
    /// Refuses an op that the executors could not run exactly as written.
    pub fn check_runnable(&self) -> OpResult {
        if self.def.lowering.is_none() {
            return Err("it has no kernel; write the program out and run it in its own runtime".to_owned());
        }
        if self.is_dynamic() {
            return Err("it takes an attribute from a variable; give it a constant instead".to_owned());
        }
        self.check_attrs_honoured()
    }
}

impl<'a> Lower<'a> {
    /// Emits the op's kernels, and returns each output variable with the view that holds it.
    pub fn run(
        call: Call<'a>,
        emit: &'a mut Emitter,
        views: &'a dyn Fn(&str) -> Option<View>,
        random: RandomStream,
    ) -> OpResult<Vec<(&'a str, View)>> {
        call.check_runnable()?;
        let types = output_types(call, views)?;
        let scalar_slot = gradient_of_scalar(call, views, &types);
        let mut this = Self { call, emit, views, random, types, outputs: Vec::new(), scalar_slot };
        // So the lowering of a `_grad` op with one result need not ask whether it is wanted.
        if let Some(lowering) =
            call.def.lowering.as_ref().filter(|_| call.op.outputs.names().next().is_some())
        {
            lowering(&mut this)?;
        }
        debug_assert!(
            this.outputs.iter().all(|(name, view)| this.types[name] == (view.dtype, view.shape.clone()))
        );
        Ok(this.outputs)
    }

    pub fn input(&self, slot: &str) -> OpResult<View> {
        self.optional(slot).ok_or_else(|| format!("the input slot `{slot}` has no value"))
    }

    pub fn optional(&self, slot: &str) -> Option<View> {
        let view = (self.views)(self.op.inputs.first(slot)?)?;
        if self.scalar_slot == Some(slot) { view.reshaped(&[]) } else { Some(view) }
    }

    pub fn inputs(&self, slot: &str) -> Vec<View> {
        self.op.inputs.get(slot).iter().filter_map(|name| (self.views)(name)).collect()
    }

    /// The dtype and shape that the shape rule gave the first variable of an output slot.
    pub fn output_type(&self, slot: &str) -> OpResult<(DType, Vec<usize>)> {
        let ty = self.op.outputs.first(slot).and_then(|name| self.types.get(name));
        ty.cloned().ok_or_else(|| format!("the output slot `{slot}` needs a variable"))
    }

    /// Makes a row-major tensor for an output.
    pub fn output(&mut self, slot: &str) -> OpResult<View> {
        let (dtype, shape) = self.output_type(slot)?;
        let view = self.emit.alloc(dtype, &shape);
        self.set(slot, view.clone());
        Ok(view)
    }

    /// Makes a tensor for an output, laid out like `model`, which has its rank.
    pub fn output_like(&mut self, slot: &str, model: &View) -> OpResult<View> {
        let (dtype, shape) = self.output_type(slot)?;
        let view = self.emit.alloc_like(dtype, &shape, model);
        self.set(slot, view.clone());
        Ok(view)
    }

    /// Says where an output is; does nothing if the op leaves the slot empty.
    pub fn set(&mut self, slot: &str, view: View) {
        self.set_all(slot, [view]);
    }

    /// Says where the variables of a list slot are, by position.
    pub fn set_all(&mut self, slot: &str, views: impl IntoIterator<Item = View>) {
        let names = self.call.op.outputs.get(slot).iter().map(String::as_str);
        self.outputs.extend(names.zip(views).filter(|(name, _)| *name != EMPTY));
    }

    /// A uniform fp32 in `[0, 1)` for each element of `shape`. An op may take two independent draws, 0 and 1.
    pub fn uniform(&self, shape: &[usize], draw: u32) -> Expr {
        Expr::random(self.random_key(), self.random.index * 2 + draw, shape)
    }

    pub fn random_key(&self) -> Expr {
        Expr::load(&self.random.key)
    }
}

/// The slot of a `_grad` op that has the shape [1] where the forward op's result is 0-D.
fn gradient_of_scalar<'a>(
    call: Call<'a>,
    views: &dyn Fn(&str) -> Option<View>,
    types: &HashMap<&'a str, (DType, Vec<usize>)>,
) -> Option<&'a str> {
    let mut gradients = call.op.inputs.entries().filter(|(slot, _)| slot.ends_with(GRAD));
    let (slot, gradient) = gradients.find(|(_, name)| views(name).is_some_and(|view| view.shape == [1]))?;
    let as_scalar = |name: &str| if name == gradient { views(name)?.reshaped(&[]) } else { views(name) };
    output_types(call, &as_scalar).is_ok_and(|others| others == *types).then_some(slot)
}

/// Runs the shape rule on the inputs' actual shapes.
fn output_types<'a>(
    call: Call<'a>,
    views: &dyn Fn(&str) -> Option<View>,
) -> OpResult<HashMap<&'a str, (DType, Vec<usize>)>> {
    let type_of =
        |view: View| TensorType::new(view.dtype, Vec::from_iter(view.shape.iter().map(|&size| size as i64)));
    let inputs: HashMap<&str, TensorType> =
        call.op.inputs.names().filter_map(|name| Some((name, type_of(views(name)?)))).collect();
    let lookup = |name: &str| inputs.get(name);
    let inferred: HashMap<&str, TensorType> = Infer::new(call, &lookup).run()?.into_iter().collect();
    let typed = call.op.outputs.names().filter_map(|name| Some((name, inferred.get(name)?)));
    typed
        .map(|(name, ty)| match ty.dims() {
            // Sizes in bytes must fit an `isize`, whatever the plan then adds up.
            Some(dims)
                if dims.iter().fold(1usize, |len, &size| len.saturating_mul(size.max(1))) <= 1 << 56 =>
            {
                Ok((name, (ty.dtype, dims)))
            }
            Some(_) => Err(format!("`{name}` would be {ty}, which no machine can hold")),
            None => Err(format!(
                "the shape of `{name}` ({ty}) does not follow from the data; give every axis a size"
            )),
        })
        .collect()
}
