//! Ops that users define.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use super::{Call, Gradient, Grads, Holds, Infer, OpDef, OpResult, Precision, Slot};
use crate::error::{Error, Result, suggest};
use crate::ir::{Attr, GRAD, Op, TensorType, grad_name};

/// The definition of a user's op. Once it is registered, the verifier, the builder, the backward pass and the
/// rewrite treat the op like a built-in one. It has no kernel, so a session refuses to run it.
///
/// ```
/// use halfpass::{CustomOp, Precision, SlotPrecision};
///
/// CustomOp::new("rms_normalise", Precision::Free)
///     .input("X", SlotPrecision::Op)
///     .input("Scale", SlotPrecision::Fp32)
///     .output("Out", SlotPrecision::Op)
///     .attr("epsilon", 1e-6f32)
///     .grad_op(&["X", "Scale"], &["Out"], &["X", "Scale"])
///     .register()?;
/// # Ok::<(), halfpass::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct CustomOp {
    def: OpDef,
    attrs: Vec<(String, Attr)>,
    shape_rule: Option<ShapeRule>,
}

type ShapeRule = Arc<dyn Fn(&Op, &[TensorType]) -> Result<Vec<TensorType>, String> + Send + Sync>;

/// Which dtype the rewrite gives a slot of a [`CustomOp`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SlotPrecision {
    /// The op's own precision. All floating inputs of this kind have one dtype.
    Op,
    /// fp32 even when the op is in half precision, as for a norm's scale. A parameter here needs no master.
    Fp32,
    /// The dtype that it came with, as for indices and masks.
    Unchanged,
}

impl SlotPrecision {
    fn slot(self, name: &str) -> Slot {
        Slot::new(name).holds(match self {
            Self::Op => Holds::Data,
            Self::Fp32 => Holds::Wide,
            Self::Unchanged => Holds::Other,
        })
    }
}

impl CustomOp {
    /// An op type without slots, attributes or gradient yet.
    pub fn new(kind: &str, precision: Precision) -> Self {
        let def = OpDef::new(kind, "A user's op.").precision(precision);
        Self { def, attrs: Vec::new(), shape_rule: None }
    }

    /// Adds an input slot, which takes one variable.
    pub fn input(self, slot: &str, precision: SlotPrecision) -> Self {
        Self { def: self.def.input(precision.slot(slot)), ..self }
    }

    /// Adds an output slot, which takes one variable.
    pub fn output(self, slot: &str, precision: SlotPrecision) -> Self {
        Self { def: self.def.output(precision.slot(slot)), ..self }
    }

    /// Adds an attribute. It has the type of its default.
    pub fn attr(mut self, name: &str, default: impl Into<Attr>) -> Self {
        self.attrs.push((name.to_owned(), default.into()));
        self
    }

    /// Sets how the outputs' types follow from the inputs', both in the order of their slots. The rule sees
    /// the op with its default attributes filled in, and its error says what is wrong with the inputs.
    ///
    /// Without a rule, every output has the type of the first input. An fp32 slot is widened in either case.
    pub fn shape_rule(
        self,
        rule: impl Fn(&Op, &[TensorType]) -> Result<Vec<TensorType>, String> + Send + Sync + 'static,
    ) -> Self {
        Self { shape_rule: Some(Arc::new(rule)), ..self }
    }

    /// Differentiates the op with one op of type `TYPE_grad`, which is registered too. That has the
    /// attributes of the op, and these slots:
    ///
    /// - as inputs, the op's slots in `reads`, and `SLOT@GRAD` for each output slot in `from`;
    /// - as outputs, `SLOT@GRAD` for each input slot in `to`. One that is not in `reads` has the type of `Out@GRAD`.
    pub fn grad_op(self, reads: &[&str], from: &[&str], to: &[&str]) -> Self {
        Self { def: self.def.gradient(Gradient::op(reads, from, to)), ..self }
    }

    /// Differentiates the op with other ops, which `recipe` lists for a given forward op.
    ///
    /// In them, a slot's name stands for its variable, and any other name is a temporary. They get
    /// `SLOT@GRAD` for each output slot in `from`, and must write it for each input slot in `to`.
    /// Ops that only serve a gradient that nothing needs are left out.
    pub fn grad_recipe(
        self,
        from: &[&str],
        to: &[&str],
        recipe: impl Fn(&Op) -> Vec<Op> + Send + Sync + 'static,
    ) -> Self {
        let gradient = Gradient::recipe(from, to, move |grads| bind(recipe(&with_defaults(grads)), grads));
        Self { def: self.def.gradient(gradient), ..self }
    }

    /// Makes the op known to the whole process, for good.
    ///
    /// # Errors
    /// If the type is already defined, or the slots do not fit together.
    pub fn register(self) -> Result<()> {
        let place = format!("custom op `{}`", self.def.name);
        let registered = self.check().and_then(|()| {
            let Self { mut def, attrs, shape_rule } = self;
            def.attrs.extend(attrs.into_iter().map(|(name, default)| (&*name.leak(), default)));
            super::register(def.shape_rule(move |cx| infer(cx, shape_rule.as_ref())))
        });
        registered.map_err(|message| Error::setting(message).context(place))
    }

    fn check(&self) -> OpResult {
        let OpDef { name, inputs, outputs, gradient, .. } = &self.def;
        if name.is_empty() || outputs.is_empty() || inputs.is_empty() && self.shape_rule.is_none() {
            return Err("it needs a name, an output, and an input or a shape rule".to_owned());
        }
        let mut seen = HashSet::new();
        let is_clash = |name: &&String| name.ends_with(GRAD) || !seen.insert((*name).clone());
        if let Some(slot) = inputs.iter().chain(outputs).map(|slot| &slot.name).find(is_clash) {
            return Err(format!("the slot name `{slot}` is taken; give each slot its own, without `{GRAD}`"));
        }
        let Some(gradient) = gradient else { return Ok(()) };
        if gradient.from.is_empty() || gradient.to.is_empty() {
            return Err("its gradient needs a slot in `from` and one in `to`".to_owned());
        }
        check_listed(&gradient.reads, "slot", inputs.iter().chain(outputs))?;
        check_listed(&gradient.from, "floating output slot", outputs.iter().filter(is_differentiable))?;
        check_listed(&gradient.to, "floating input slot", inputs.iter().filter(is_differentiable))?;
        let typed_by_out = gradient.from.iter().any(|slot| slot == "Out");
        match gradient.to.iter().find(|slot| !gradient.reads.contains(slot)) {
            Some(slot) if !gradient.is_recipe() && !typed_by_out => {
                Err(format!("nothing gives `{slot}{GRAD}` its shape; add `{slot}` to `reads`"))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomOp").field("kind", &self.def.name).finish_non_exhaustive()
    }
}

fn is_differentiable(slot: &&Slot) -> bool {
    slot.holds != Holds::Other
}

fn check_listed<'a>(names: &[String], what: &str, slots: impl Iterator<Item = &'a Slot>) -> OpResult {
    let known: Vec<&str> = slots.map(|slot| slot.name.as_str()).collect();
    names.iter().find(|name| !known.contains(&name.as_str())).map_or(Ok(()), |name| {
        Err(format!("its gradient names `{name}`, which is no {what} of it{}", suggest(name, known)))
    })
}

fn with_defaults(call: &Call) -> Op {
    let mut op = call.op.clone();
    for (name, default) in &call.def.attrs {
        let given = call.op.attrs.get(name).and_then(|given| given.converted_like(default));
        op.attrs.set(name, given.unwrap_or_else(|| default.clone()));
    }
    op
}

fn infer(cx: &mut Infer, rule: Option<&ShapeRule>) -> OpResult {
    let mut inputs = Vec::new();
    for slot in &cx.def.inputs {
        let ty = cx.input(&slot.name)?;
        if slot.holds == Holds::Wide && ty.dtype.is_half() {
            return Err(format!("{} is in the fp32 slot `{}`; cast it", cx.describe(&slot.name), slot.name));
        }
        inputs.push(ty.clone());
    }
    let slots = &cx.def.outputs;
    let outputs = match rule {
        Some(rule) => rule(&with_defaults(cx), &inputs)?,
        None => inputs.into_iter().take(1).cycle().take(slots.len()).collect(),
    };
    if outputs.len() != slots.len() {
        return Err(format!("its shape rule gave {} types for {} output slots", outputs.len(), slots.len()));
    }
    for (slot, ty) in slots.iter().zip(outputs) {
        cx.set(&slot.name, if slot.holds == Holds::Wide { ty.with_dtype(ty.dtype.widened()) } else { ty });
    }
    Ok(())
}

/// Keeps the ops of a recipe that the wanted gradients need, and puts variables in place of slot names.
fn bind(mut ops: Vec<Op>, grads: &mut Grads) -> OpResult<Vec<Op>> {
    let wanted: Vec<(String, &str)> =
        grads.of_inputs.entries().map(|(slot, name)| (grad_name(slot), name)).collect();
    let mut needed: HashSet<String> = wanted.iter().map(|(slot, _)| slot.clone()).collect();
    ops.reverse();
    ops.retain(|op| {
        let written = op.outputs.names().filter(|name| needed.remove(*name)).count();
        if written > 0 {
            needed.extend(op.inputs.names().map(str::to_owned));
        }
        written > 0
    });
    ops.reverse();

    let forward = grads.call.op;
    let values = forward.inputs.entries().chain(forward.outputs.entries());
    let given = values
        .map(|(slot, name)| (slot.to_owned(), name.to_owned()))
        .chain(grads.of_outputs.entries().map(|(slot, name)| (grad_name(slot), name.to_owned())));
    let mut variables: HashMap<String, String> = given.collect();
    if let Some(name) = needed.iter().filter(|name| !variables.contains_key(*name)).min() {
        return Err(format!("its gradient recipe needs `{name}`, but no op of it writes that"));
    }
    let written: Vec<&str> = ops.iter().flat_map(|op| op.outputs.names()).collect();
    if let Some(name) = written.iter().find(|name| variables.contains_key(**name)) {
        return Err(format!("its gradient recipe overwrites `{name}`; write a temporary instead"));
    }
    variables.extend(wanted.into_iter().map(|(slot, name)| (slot, name.to_owned())));
    for name in written {
        variables
            .entry(name.to_owned())
            .or_insert_with(|| grads.names.fresh(&format!("{}.{name}", forward.kind)));
    }
    ops.iter_mut().for_each(|op| op.rename_all(&variables));
    Ok(ops)
}
