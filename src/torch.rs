//! A PyTorch model with its optimizer, as a template.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::formats::torch::export::Export;
use crate::formats::{Tensors, torch};
use crate::ir::{Program, Shapes, Specialise, State, Template, Tensor};
use crate::passes::{ParamGroup, minimize_in_groups};

struct Model {
    export: Export,
    constants: Tensors,
    /// With none, the model only runs forward.
    groups: Vec<ParamGroup>,
}

impl Template {
    /// A graph of `torch.export` and its optimizer's groups, in the JSON that this release's Python package writes.
    /// `constants` are the tensors that the graph makes from literals.
    ///
    /// # Errors
    /// Lists each operator that has no translation in [`Error::faults`], with its line of source.
    pub fn from_torch(graph: &str, groups: &str, constants: BTreeMap<String, Tensor>) -> Result<Self> {
        let (export, groups): (Export, _) = (parse(graph)?, parse(groups)?);
        export.check_operators()?;
        Ok(Self(Arc::new(Model { export, constants, groups })))
    }

    /// The operators that [`Self::from_torch`] translates, such as `aten.add.Tensor`. PyTorch must decompose the rest.
    pub fn torch_operators() -> Vec<&'static str> {
        torch::operators().collect()
    }
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let unfit = |error: serde_json::Error| {
        Error::program(format!("cannot read the exported model: {error}")).with_source(error)
    };
    serde_json::from_str(text).map_err(unfit)
}

impl Specialise for Model {
    fn specialise(&self, shapes: &Shapes, state: State) -> Result<Program> {
        let mut program = self.export.translate(shapes, &self.constants, state)?;
        if !self.groups.is_empty() {
            minimize_in_groups(&mut program, &self.groups)?;
        }
        Ok(program)
    }
}
