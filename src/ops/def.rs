//! What an op definition holds.

use std::sync::Arc;

use super::{Call, Gradient, Infer, Lower, OpResult, Traits};
use crate::ir::Attr;

/// Which precision the rewrite gives an op.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Gains from half precision: matmul and convolution.
    Half,
    /// Needs the range of fp32: exponentials, logarithms, powers, sums and losses.
    Fp32,
    /// Works in either, and goes wherever it moves the fewest bytes.
    Free,
}

/// How a slot's dtype relates to the op's precision.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holds {
    /// The op's precision. All floating variables in such input slots have one dtype.
    Data,
    /// fp32 even beside half data: norm parameters, statistics, optimizer state, scales.
    Wide,
    /// A dtype of its own, which the rewrite leaves alone: indices, conditions, masks.
    Other,
    /// No elements, at most a shape: `XShape`, `ReserveSpace` and what `shape` measures.
    /// Declarations of it are not checked.
    Nothing,
}

#[derive(Debug, Clone)]
pub(crate) struct Slot {
    pub name: String,
    pub holds: Holds,
    pub optional: bool,
    /// Takes any number of variables.
    pub list: bool,
    /// An optional output that Paddle wants filled all the same.
    pub side: bool,
    /// The attribute that its numbers replace. A plan must be able to work them out from shapes and constants.
    pub sets: Option<&'static str>,
}

impl Slot {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            holds: Holds::Data,
            optional: false,
            list: false,
            side: false,
            sets: None,
        }
    }

    pub fn holds(self, holds: Holds) -> Self {
        Self { holds, ..self }
    }

    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    pub fn list(self) -> Self {
        Self { list: true, ..self }
    }

    pub fn sets(self, attr: &'static str) -> Self {
        Self { sets: Some(attr), holds: Holds::Other, ..self }
    }

    pub fn side(self) -> Self {
        Self { side: true, ..self.optional() }
    }
}

impl From<&str> for Slot {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

pub(crate) type ShapeRule = Arc<dyn Fn(&mut Infer) -> OpResult + Send + Sync>;
pub(crate) type Flops = fn(&Infer, u64) -> OpResult<f64>;
pub(crate) type Lowering = Arc<dyn Fn(&mut Lower) -> OpResult + Send + Sync>;

#[derive(Clone)]
pub(crate) struct OpDef {
    pub name: String,
    /// One line for the manual.
    #[cfg_attr(not(test), allow(dead_code, reason = "a test generates the manual's page from it"))]
    pub summary: String,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    /// Every attribute that Paddle declares or its kernels read, with Paddle's type and default.
    /// That includes hints such as `use_mkldnn`: Paddle cannot differentiate an op that lacks them.
    pub attrs: Vec<(&'static str, Attr)>,
    /// Attributes that programs may carry besides, each with the only value that runs, or `None` if any does.
    pub extras: Vec<(&'static str, Option<Attr>)>,
    pub precision: Precision,
    pub traits: Traits,
    /// It has no shape rule, and is not in the table that the verifier and plans go by.
    pub is_outline: bool,
    /// Paddle 2 has this op, so a ProgramDesc can hold it.
    pub is_in_paddle2: bool,
    pub shape_rule: ShapeRule,
    /// `None` for ops that only a planner or another runtime can run.
    pub lowering: Option<Lowering>,
    pub gradient: Option<Gradient>,
    /// For a `_grad` op, the forward op's type.
    pub forward: Option<String>,
    /// Takes a place among the program's random streams.
    pub random: bool,
    /// Its random numbers do not depend on the rank, so that all ranks keep the same state.
    #[cfg_attr(not(feature = "run"), expect(dead_code))]
    pub is_same_on_all_ranks: bool,
    /// The numbers in its attributes that enter its results, so that half precision must hold them.
    pub constants: fn(&Call) -> Vec<f64>,
    /// Floating-point operations of a matmul or convolution, counting an unknown axis as the given size.
    pub flops: Option<Flops>,
}

impl OpDef {
    /// A free op without slots or gradient, whose output `Out` has the type of its input `X`.
    pub fn new(name: &str, summary: &str) -> Self {
        Self {
            name: name.to_owned(),
            summary: summary.to_owned(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            attrs: Vec::new(),
            extras: Vec::new(),
            precision: Precision::Free,
            traits: Traits::default(),
            is_outline: false,
            is_in_paddle2: true,
            shape_rule: Arc::new(|cx| cx.input("X").map(|x| cx.set("Out", x.clone()))),
            lowering: None,
            gradient: None,
            forward: None,
            random: false,
            is_same_on_all_ranks: false,
            constants: |_| Vec::new(),
            flops: None,
        }
    }

    pub fn input(mut self, slot: impl Into<Slot>) -> Self {
        self.inputs.push(slot.into());
        self
    }

    pub fn output(mut self, slot: impl Into<Slot>) -> Self {
        self.outputs.push(slot.into());
        self
    }

    pub fn attr(mut self, name: &'static str, default: impl Into<Attr>) -> Self {
        self.attrs.push((name, default.into()));
        self
    }

    /// Lets a list of sizes come from one tensor, or from a tensor for each size. The `_grad` op gets them too.
    pub fn sized_by(self, attr: &'static str, whole: &str, each: &str) -> Self {
        self.input(Slot::new(whole).sets(attr).optional()).input(Slot::new(each).sets(attr).optional().list())
    }

    /// Accepts an attribute that Paddle does not declare, whatever its value.
    pub fn tolerates(mut self, name: &'static str) -> Self {
        self.extras.push((name, None));
        self
    }

    /// Runs only if the attribute, declared or not, is absent or has this value.
    pub fn only(mut self, name: &'static str, value: impl Into<Attr>) -> Self {
        self.extras.push((name, Some(value.into())));
        self
    }

    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    pub fn shape_rule(self, rule: impl Fn(&mut Infer) -> OpResult + Send + Sync + 'static) -> Self {
        Self { shape_rule: Arc::new(rule), ..self }
    }

    pub fn lowering(self, lowering: impl Fn(&mut Lower) -> OpResult + Send + Sync + 'static) -> Self {
        Self { lowering: Some(Arc::new(lowering)), ..self }
    }

    pub fn gradient(self, mut gradient: Gradient) -> Self {
        // A gradient that reads `XShape` has its sizes from there.
        if !gradient.reads.iter().any(|slot| slot == "XShape") {
            let sizes = self.inputs.iter().filter(|slot| slot.sets.is_some());
            gradient.reads.extend(sizes.map(|slot| slot.name.clone()));
        }
        Self { gradient: Some(gradient), ..self }
    }

    pub fn not_in_paddle2(self) -> Self {
        Self { is_in_paddle2: false, ..self }
    }

    pub fn random(self) -> Self {
        Self { random: true, ..self }
    }

    pub fn same_on_all_ranks(self) -> Self {
        Self { is_same_on_all_ranks: true, ..self }
    }

    pub fn constants(self, constants: fn(&Call) -> Vec<f64>) -> Self {
        Self { constants, ..self }
    }

    pub fn flops(self, flops: Flops) -> Self {
        Self { flops: Some(flops), ..self }
    }

    pub fn input_slot(&self, name: &str) -> Option<&Slot> {
        self.inputs.iter().find(|slot| slot.name == name)
    }

    pub fn output_slot(&self, name: &str) -> Option<&Slot> {
        self.outputs.iter().find(|slot| slot.name == name)
    }

    pub fn default_attr(&self, name: &str) -> Option<&Attr> {
        self.attrs.iter().find(|(key, _)| *key == name).map(|(_, default)| default)
    }
}
