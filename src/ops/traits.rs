//! What an op means, as far as passes need to know. Every default is the one that is safe to assume.

use super::{Call, Holds, OpDef};
use crate::ir::{EMPTY, GRAD, Op};

/// What an op does with its data.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Form {
    #[default]
    Other,
    /// Its result depends on no input's elements.
    Constant,
    /// Its result holds every element of its data, unchanged.
    Copy,
    /// A copy in another dtype.
    Cast,
    /// Its result holds some elements of its data, unchanged.
    Select,
    /// Selects by index. On a weight, this is an embedding lookup.
    Lookup,
    /// Adds or subtracts, element by element.
    Add,
    /// Any other arithmetic, element by element: products, quotients and bounds.
    Arithmetic,
    /// A function of each element, such as an activation.
    Function,
    /// Sums along axes.
    Sum,
    /// Averages along axes.
    Mean,
    /// Any other reduction.
    Reduce,
    /// A matrix product.
    Matmul,
    Convolution,
    /// Scores, mask, softmax and the product with the values, as one op.
    Attention,
    Norm,
    Optimizer,
    /// Moves tensors between ranks, or waits for that.
    Collective,
}

impl Form {
    /// Whether it only moves elements.
    pub fn moves(self) -> bool {
        matches!(self, Self::Copy | Self::Cast | Self::Select | Self::Lookup)
    }

    pub fn is_arithmetic(self) -> bool {
        matches!(self, Self::Add | Self::Arithmetic)
    }

    pub fn is_elementwise(self) -> bool {
        self.is_arithmetic() || self == Self::Function
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::Sum | Self::Mean | Self::Reduce)
    }
}

/// In which inputs an op is linear: if they are multiplied by a positive number, so is its result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Linear {
    No,
    /// In all its data together, as a sum is.
    InData,
    /// In any one of these slots, as a product is.
    InEach(&'static [&'static str]),
    /// In all its gradient slots together.
    InGradients,
}

/// A kind of result whose precision matters further on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Makes {
    /// Values that may come close to 0 or 1, and still matter to a logarithm.
    Probability,
    Square,
    /// Sums or means over windows, as pooling and running sums give.
    WindowSum,
    /// Its data with a constant added.
    Shift,
    /// A square root, or its reciprocal.
    Root,
    /// Whole numbers of any magnitude, whatever the dtype.
    Count,
    /// Zeros and ones, whatever the dtype.
    Mask,
}

/// What an op takes the values in a slot for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Usage {
    /// Places along an axis of the slot `table`.
    Index {
        table: &'static str,
        axis: i64,
    },
    /// How many cells count, along an axis of the slot `table`.
    Length {
        table: &'static str,
        axis: usize,
    },
    /// Any other index, size, coordinate or choice, which the least error changes.
    Exact,
    Angle,
    /// Numbers whose logarithm it takes.
    Probability,
    Positive,
    /// What the slot `logits` should predict.
    Label {
        logits: &'static str,
        labels: Labels,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Labels {
    /// Class numbers along this axis of the logits.
    Classes(i64),
    /// Shares that add up to 1 along this axis.
    Distribution(i64),
    /// 0 or 1 for each logit.
    Binary,
}

type Trait<T> = fn(&Call) -> T;

#[derive(Clone)]
pub(crate) struct Traits {
    pub form: Form,
    linear: Trait<Linear>,
    makes: Trait<Option<Makes>>,
    uses: Vec<(&'static str, Trait<Option<Usage>>)>,
}

impl Default for Traits {
    fn default() -> Self {
        Self { form: Form::Other, linear: |_| Linear::No, makes: |_| None, uses: Vec::new() }
    }
}

impl OpDef {
    pub fn form(mut self, form: Form) -> Self {
        self.traits.form = form;
        self
    }

    /// Sets the form of an op that is linear in its data whatever its attributes are.
    pub fn linear_form(self, form: Form) -> Self {
        self.form(form).linear(|_| Linear::InData)
    }

    pub fn linear(mut self, linear: Trait<Linear>) -> Self {
        self.traits.linear = linear;
        self
    }

    pub fn makes(mut self, makes: Trait<Option<Makes>>) -> Self {
        self.traits.makes = makes;
        self
    }

    pub fn uses(mut self, slot: &'static str, usage: Trait<Option<Usage>>) -> Self {
        self.traits.uses.push((slot, usage));
        self
    }

    pub fn exact(self, slot: &'static str) -> Self {
        self.uses(slot, |_| Some(Usage::Exact))
    }
}

/// For an op that is linear unless it adds or fills in a constant.
pub(super) fn linear_if_zero(constant: f64) -> Linear {
    if constant == 0.0 { Linear::InData } else { Linear::No }
}

impl Call<'_> {
    pub fn form(&self) -> Form {
        self.def.traits.form
    }

    pub fn makes(&self) -> Option<Makes> {
        (self.def.traits.makes)(self)
    }

    /// Whether an element of its result adds up many of its data.
    pub fn sums(&self) -> bool {
        matches!(self.form(), Form::Sum | Form::Mean) || self.makes() == Some(Makes::WindowSum)
    }

    pub fn usage(&self, slot: &str) -> Option<Usage> {
        match self.def.traits.uses.iter().find(|(name, _)| *name == slot) {
            Some((_, usage)) => usage(self),
            None => self.def.input_slot(slot).and_then(|slot| slot.sets).map(|_| Usage::Exact),
        }
    }

    /// Whether the result depends on the elements in an input slot, and not only on their shape.
    pub fn reads_elements(&self, slot: &str) -> bool {
        self.form() != Form::Constant && self.holds(slot) != Holds::Nothing
    }

    /// What an input slot holds. One that the definition does not list is taken for data.
    pub fn holds(&self, slot: &str) -> Holds {
        self.def.input_slot(slot).map_or(Holds::Data, |slot| slot.holds)
    }

    /// Whether every element of its result is 0.
    pub fn is_zero(&self) -> bool {
        self.form() == Form::Constant && (self.def.constants)(self).iter().all(|&value| value == 0.0)
    }
}

/// Known or not, an op that takes a gradient in a `@GRAD` slot applies the chain rule to it.
pub(crate) fn linearity(op: &Op) -> Linear {
    if op.inputs.iter().any(|(slot, names)| slot.ends_with(GRAD) && names.iter().any(|name| name != EMPTY)) {
        return Linear::InGradients;
    }
    // A factor or a bias that comes from a variable may be anything.
    let call = super::describe(op).filter(|call| call.def.is_outline || !call.is_dynamic());
    call.map_or(Linear::No, |call| (call.def.traits.linear)(&call))
}
