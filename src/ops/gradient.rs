//! How an op is differentiated: by a `_grad` op that follows from its definition, or by other ops.

use std::ops::Deref;
use std::sync::Arc;

use super::def::{Lowering, ShapeRule};
use super::infer::Types;
use super::{Call, Holds, Infer, Lower, OpDef, OpResult, Slot, Traits};
use crate::collections::HashMap;
use crate::ir::{GRAD, Names, Op, Role, Slots, TensorType, grad_name};

type Condition = fn(&Call) -> bool;
type Recipe = Arc<dyn Fn(&mut Grads) -> OpResult<Vec<Op>> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Gradient {
    /// The output slots whose gradients it needs.
    pub from: Vec<String>,
    /// The input slots that it gives gradients.
    pub to: Vec<String>,
    /// The forward op's slots that its `_grad` op reads.
    pub reads: Vec<String>,
    /// Slots that the `_grad` op also gets under some attributes.
    sometimes: Option<(&'static [&'static str], Condition)>,
    /// A slot in `reads`, and the other name that the `_grad` op has for it.
    renamed: Option<[&'static str; 2]>,
    lowering: Option<Lowering>,
    shape_rule: Option<ShapeRule>,
    recipe: Option<Recipe>,
}

fn owned(slots: &[&str]) -> Vec<String> {
    slots.iter().map(|slot| (*slot).to_owned()).collect()
}

impl Gradient {
    /// The op `TYPE_grad`, with Paddle's slots: `reads` as they are, and `from` and `to` ending in `@GRAD`.
    pub fn op(reads: &[&str], from: &[&str], to: &[&str]) -> Self {
        Self {
            from: owned(from),
            to: owned(to),
            reads: owned(reads),
            sometimes: None,
            renamed: None,
            lowering: None,
            shape_rule: None,
            recipe: None,
        }
    }

    /// Other ops compute the gradient, as for `scale` or `cast`.
    pub fn recipe(
        from: &[&str],
        to: &[&str],
        recipe: impl Fn(&mut Grads) -> OpResult<Vec<Op>> + Send + Sync + 'static,
    ) -> Self {
        Self { recipe: Some(Arc::new(recipe)), ..Self::op(&[], from, to) }
    }

    /// Adds input slots of the forward op to `reads` where `condition` holds.
    pub fn also_reads(self, slots: &'static [&'static str], condition: Condition) -> Self {
        Self { sometimes: Some((slots, condition)), ..self }
    }

    /// The `_grad` op reads the forward op's `slot` in one called `name`.
    pub fn renames(self, slot: &'static str, name: &'static str) -> Self {
        Self { renamed: Some([slot, name]), ..self }
    }

    fn name_for<'s>(&self, slot: &'s str) -> &'s str {
        self.renamed.filter(|[old, _]| *old == slot).map_or(slot, |[_, new]| new)
    }

    /// The lowering of the `_grad` op.
    pub fn lowering(self, lowering: impl Fn(&mut Lower) -> OpResult + Send + Sync + 'static) -> Self {
        Self { lowering: Some(Arc::new(lowering)), ..self }
    }

    /// Replaces the usual rule of the `_grad` op, for one that reads nothing of its result's shape.
    pub fn shape_rule(self, rule: impl Fn(&mut Infer) -> OpResult + Send + Sync + 'static) -> Self {
        Self { shape_rule: Some(Arc::new(rule)), ..self }
    }

    pub fn is_recipe(&self) -> bool {
        self.recipe.is_some()
    }

    /// The backward ops for one forward op, whose slots in `reads` are filled.
    pub fn ops(&self, grads: &mut Grads) -> OpResult<Vec<Op>> {
        let mut ops = match &self.recipe {
            Some(recipe) => recipe(grads)?,
            None => vec![self.grad_op(grads)],
        };
        for op in &mut ops {
            op.role = Role::Backward;
            op.inherit_origin(grads.op);
        }
        Ok(ops)
    }

    fn grad_op(&self, grads: &Grads) -> Op {
        let forward = grads.op;
        let mut op = Op { attrs: forward.attrs.clone(), ..Op::new(format!("{}_grad", forward.kind)) };
        let also =
            self.sometimes.filter(|(_, condition)| condition(grads)).map_or(&[][..], |(slots, _)| slots);
        for slot in self.reads.iter().map(String::as_str).chain(also.iter().copied()) {
            let side = if grads.def.input_slot(slot).is_some() { &forward.inputs } else { &forward.outputs };
            if !side.get(slot).is_empty() {
                op.inputs.set(self.name_for(slot), side.get(slot));
            }
        }
        for (slot, names) in grads.of_outputs.iter() {
            op.inputs.set(&grad_name(slot), names);
        }
        for (slot, names) in grads.of_inputs.iter() {
            op.outputs.set(&grad_name(slot), names);
        }
        op
    }
}

/// What the backward pass asks of one forward op.
pub(crate) struct Grads<'a> {
    pub call: Call<'a>,
    /// By forward output slot: the gradient of each variable there.
    pub of_outputs: Slots,
    /// By forward input slot: where each variable's gradient goes. A slot that needs none is absent,
    /// and within a list such a position holds `@EMPTY@`.
    pub of_inputs: Slots,
    pub types: Types<'a>,
    /// For a recipe's own temporaries.
    pub names: &'a mut Names,
}

impl<'a> Deref for Grads<'a> {
    type Target = Call<'a>;

    fn deref(&self) -> &Call<'a> {
        &self.call
    }
}

impl Grads<'_> {
    /// An op of type `kind` from the gradient of `Out`, in its slot `X`, to the gradient of `X`, in its slot `Out`.
    pub fn chain(&self, kind: &str) -> Op {
        let mut op = Op::new(kind);
        op.inputs.set("X", self.of_outputs.get("Out"));
        op.outputs.set("Out", self.of_inputs.get("X"));
        op
    }
}

impl OpDef {
    /// This definition, followed by that of its `_grad` op if it has one.
    pub(super) fn with_grad_op(self) -> Vec<Self> {
        let Some(gradient) = self.gradient.as_ref().filter(|gradient| gradient.recipe.is_none()) else {
            return vec![self];
        };
        let slots = |names: &[String]| -> Vec<Slot> {
            names
                .iter()
                .filter_map(|name| self.input_slot(name).or_else(|| self.output_slot(name)))
                .cloned()
                .collect()
        };
        let graded = |slot: Slot| Slot { name: grad_name(&slot.name), ..slot };
        // What the forward op may leave out stays optional, unless it is a result that the gradient needs.
        let read = |slot: Slot| Slot {
            name: gradient.name_for(&slot.name).to_owned(),
            optional: slot.optional && (!slot.side || slot.name == "ReserveSpace"),
            side: false,
            ..slot
        };
        let sometimes = gradient.sometimes.map(|(slots, _)| owned(slots)).unwrap_or_default();
        let grad = Self {
            name: format!("{}_grad", self.name),
            summary: format!("The gradient of `{}`.", self.name),
            inputs: slots(&gradient.reads)
                .into_iter()
                .map(read)
                .chain(slots(&sometimes).into_iter().map(Slot::optional))
                .chain(slots(&gradient.from).into_iter().map(graded))
                .collect(),
            outputs: slots(&gradient.to).into_iter().map(|slot| graded(slot).optional()).collect(),
            shape_rule: gradient.shape_rule.clone().unwrap_or_else(|| usual_rule(&self)),
            lowering: gradient.lowering.clone(),
            gradient: None,
            forward: Some(self.name.clone()),
            random: false,
            flops: None,
            traits: Traits::default(),
            ..self.clone()
        };
        vec![self, grad]
    }
}

/// A gradient has the type of its variable, known from the variable itself, from `XShape`, or from `Out@GRAD`.
fn usual_rule(forward: &OpDef) -> ShapeRule {
    let forward = forward.clone();
    Arc::new(move |cx| {
        if !cx.awaits_sizes() {
            check_against_forward(&forward, cx)?;
        }
        for slot in &cx.def.outputs {
            let source = slot.name.trim_end_matches(GRAD);
            if cx.def.input_slot(source).is_some() {
                if cx.wants(&slot.name) && !cx.has_input(source) {
                    return Err(format!("`{}` needs the input slot `{source}` too", slot.name));
                }
                cx.set_all(&slot.name, cx.inputs(source).into_iter().cloned());
                continue;
            }
            let grad = cx.input("Out@GRAD")?;
            let shape = cx.optional("XShape").map_or(Some(&grad.shape[..]), |x_shape| x_shape.shape.get(1..));
            cx.set(
                &slot.name,
                TensorType::new(grad.dtype, shape.ok_or("`XShape` must be the forward op's output")?),
            );
        }
        Ok(())
    })
}

/// Runs the forward rule on what the `_grad` op reads, so that its lowering can trust shapes and attributes.
fn check_against_forward(forward: &OpDef, cx: &Infer) -> OpResult {
    let mut op = Op { attrs: cx.op.attrs.clone(), ..Op::new(&forward.name) };
    let mut types: HashMap<&str, &TensorType> = HashMap::default();
    let stand_in;
    for slot in &forward.inputs {
        op.inputs.set(&slot.name, cx.op.inputs.get(&slot.name));
        types.extend(cx.op.inputs.get(&slot.name).iter().map(String::as_str).zip(cx.inputs(&slot.name)));
    }
    if let (false, Some(grad)) =
        (cx.has_input("X") || forward.input_slot("X").is_none(), cx.optional("Out@GRAD"))
    {
        let x_shape = cx.optional("XShape").and_then(|x_shape| x_shape.shape.get(1..));
        op.inputs.set("X", ["X"]);
        stand_in = TensorType::new(grad.dtype, x_shape.unwrap_or(&grad.shape));
        types.entry("X").or_insert(&stand_in);
    }
    if forward.inputs.iter().any(|slot| !slot.optional && op.inputs.get(&slot.name).is_empty()) {
        return Ok(());
    }
    // Each forward output is named after the slot that it is compared with.
    for slot in forward.outputs.iter().filter(|slot| slot.holds != Holds::Nothing && !slot.list) {
        op.outputs.set(&slot.name, [&slot.name]);
    }
    let lookup = |name: &str| types.get(name).copied();
    for (slot, expected) in Infer::new(Call { op: &op, def: forward }, &lookup).run()? {
        cx.expect(slot, &expected)?;
        // The gradient of a 0-D result may have the shape [1].
        let (grad, mut expected) = (grad_name(slot), expected);
        if expected.shape.is_empty() && cx.optional(&grad).is_some_and(|ty| ty.shape == [1]) {
            expected = TensorType::new(expected.dtype, [1]);
        }
        cx.expect(&grad, &expected)?;
    }
    Ok(())
}
