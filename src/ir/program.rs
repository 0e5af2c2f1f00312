//! A whole training program.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Block, DType, GraphLimits, Opaque, Record, Role, Sizing, Tensor, Var, VarKind};
use crate::collections::{HashMap, HashSet};

/// A main program that runs once a step, and a startup program that initialises its state.
///
/// Its `Display` is a stable listing, meant for people and for snapshot tests.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Program {
    /// One step.
    pub main: Block,
    /// Runs once, first. It also sees main's persistable variables.
    pub startup: Block,
    /// The variable to minimise.
    pub loss: Option<String>,
    /// The results of a forward pass, in order.
    pub outputs: Vec<String>,
    /// Values for persistable variables, loaded after startup has run.
    pub weights: BTreeMap<String, Tensor>,
    /// Read it through [`crate::passes::training_of`], which knows whether it still fits.
    pub(crate) record: Option<Box<Record>>,
    pub(crate) paddle: Opaque,
    pub(crate) originals: Originals,
    /// Set if the program was read from an ONNX file.
    pub(crate) graph_limits: Option<Arc<GraphLimits>>,
    pub(crate) sizing: Sizing,
}

impl Program {
    /// The variables that each step is fed.
    pub fn data(&self) -> impl Iterator<Item = &Var> {
        self.main.vars().filter(|var| var.kind == VarKind::Data)
    }

    /// The parameters, trainable or not.
    pub fn params(&self) -> impl Iterator<Item = &Var> {
        self.main.vars().filter(|var| var.kind == VarKind::Param)
    }

    /// Whether any op was first written in this format.
    #[cfg(feature = "run")]
    pub(crate) fn is_from(&self, dialect: super::Dialect) -> bool {
        self.main.ops.iter().any(|op| op.is_from(dialect))
    }

    /// Whether any op of the main program has this role.
    pub fn has_role(&self, role: Role) -> bool {
        self.main.nested_ops().any(|op| op.role == role)
    }
}

/// The weights that a rewrite converted, as they came. No file stores them, and comparisons ignore them.
///
/// From these a session exports a frozen weight unrounded, and knows that a master has only half precision.
#[derive(Debug, Clone, Default)]
pub(crate) struct Originals(Vec<Original>);

#[derive(Debug, Clone)]
#[cfg_attr(not(feature = "run"), expect(dead_code, reason = "only a session reads it"))]
struct Original {
    name: String,
    given: Tensor,
    converted: Tensor,
}

impl PartialEq for Originals {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Program {
    /// Gives a weight another dtype, and remembers what it was.
    pub(crate) fn convert_weight(&mut self, name: &str, given: Tensor, dtype: DType) {
        let converted = given.cast(dtype);
        self.weights.insert(name.to_owned(), converted.clone());
        self.originals.0.push(Original { name: name.to_owned(), given, converted });
    }

    /// Takes out the weights as they were before any rewrite, except those that someone has replaced since.
    #[cfg(feature = "run")]
    pub(crate) fn take_originals(&mut self) -> BTreeMap<String, Tensor> {
        let mut originals = BTreeMap::new();
        for Original { name, given, converted } in std::mem::take(&mut self.originals).0.into_iter().rev() {
            let now = originals.get(&name).or(self.weights.get(&name));
            if now.is_some_and(|now: &Tensor| std::ptr::eq(now.bytes(), converted.bytes())) {
                originals.insert(name, given);
            }
        }
        originals
    }
}

/// Hands out names that nothing in a program uses yet.
#[derive(Debug, Default)]
pub(crate) struct Names {
    taken: HashSet<String>,
    /// The last suffix tried for a stem, so that asking often stays linear.
    suffixes: HashMap<String, usize>,
}

impl Names {
    pub fn of(program: &Program) -> Self {
        let mut taken = HashSet::default();
        for block in program.main.nested_blocks().chain(program.startup.nested_blocks()) {
            let written = block.ops.iter().flat_map(|op| op.outputs.names());
            for name in block.vars().map(|var| var.name.as_str()).chain(written) {
                if !taken.contains(name) {
                    taken.insert(name.to_owned());
                }
            }
        }
        Self { taken, suffixes: HashMap::default() }
    }

    /// `stem` if it is free, else the first free one of `stem_1`, `stem_2` and so on.
    pub fn fresh(&mut self, stem: &str) -> String {
        let mut name = stem.to_owned();
        while !self.taken.insert(name.clone()) {
            let suffix = self.suffixes.entry(stem.to_owned()).or_default();
            *suffix += 1;
            name = format!("{stem}_{suffix}");
        }
        name
    }
}

/// Starts with these names taken.
impl<'a> FromIterator<&'a str> for Names {
    fn from_iter<I: IntoIterator<Item = &'a str>>(names: I) -> Self {
        Self { taken: names.into_iter().map(str::to_owned).collect(), ..Self::default() }
    }
}
