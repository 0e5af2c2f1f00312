//! An exported graph as the Python package describes it. Both come from one release, so this is no stored format.

use indexmap::IndexMap;
use serde::Deserialize;

use crate::formats::import::Outcome;
use crate::ir::DType;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Export {
    pub inputs: Vec<Input>,
    /// All parameters and buffers, read or not, so that every graph of a model has the same.
    pub state: Vec<Weight>,
    pub nodes: Vec<Node>,
    /// What the graph returns, by name. If the first is called `loss`, it is the loss.
    pub outputs: Vec<(String, Argument)>,
    /// The new value of each buffer that it changes.
    pub updates: Vec<(String, Argument)>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    pub name: String,
    pub dtype: KnownDType,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Weight {
    pub name: String,
    pub dtype: KnownDType,
    pub shape: Vec<usize>,
    pub is_parameter: bool,
    pub is_trained: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Node {
    pub name: String,
    /// Such as `aten.add.Tensor`, or `floordiv` for arithmetic on sizes.
    pub target: String,
    /// By their names in the operator's schema.
    pub arguments: IndexMap<String, Argument>,
    /// The arguments that have their default values.
    pub defaults: IndexMap<String, Argument>,
    pub results: Vec<ResultType>,
    pub module: Option<String>,
    pub source: Option<String>,
    /// The operator that it is, or was decomposed from.
    pub aten: Option<String>,
    pub without_autocast: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ResultType {
    dtype: String,
    /// `None` for a size that depends on the batch.
    pub shape: Vec<Option<i64>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Argument {
    None,
    Bool(bool),
    Int(i64),
    /// As text, since JSON has no infinity.
    Float(String),
    Text(String),
    List(Vec<Argument>),
    /// A node's result at this place; an input, weight or constant has one.
    Result(String, usize),
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct KnownDType(pub DType);

impl TryFrom<String> for KnownDType {
    type Error = String;

    fn try_from(name: String) -> Outcome<Self> {
        name.parse()
            .map(Self)
            .map_err(|_| format!("halfpass has no dtype `{name}`; convert the tensor with `.to()`"))
    }
}

impl ResultType {
    /// Its shape, if it has no elements whatever the batch is.
    pub fn empty_shape(&self) -> Option<Vec<usize>> {
        let shape: Vec<usize> =
            self.shape.iter().map(|size| usize::try_from((*size)?).ok()).collect::<Option<_>>()?;
        shape.contains(&0).then_some(shape)
    }

    pub fn dtype(&self) -> Outcome<DType> {
        KnownDType::try_from(self.dtype.clone()).map(|known| known.0)
    }
}
