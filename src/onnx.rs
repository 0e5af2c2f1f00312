//! ONNX in, ONNX out: carries what the passes decide, and what training learns, back to the original graph.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::collections::HashMap;
use crate::error::{Error, Result};
use crate::formats::onnx::{Dims, Fp8Layer, Model, Precisions};
use crate::ir::{Program, Tensor};
use crate::passes::{Amp, AmpReport};
use crate::setting::setting;

/// An ONNX model as its file has it, for changes that keep it an ONNX model.
///
/// To train or inspect one, read it with [`Program::load`].
///
/// ```no_run
/// use halfpass::{Amp, DType, OnnxModel};
///
/// let mut model = OnnxModel::load("model.onnx")?;
/// println!("{}", model.rewrite(&Amp::new(DType::Fp16))?);
/// model.save("half.onnx")?;
/// # Ok::<(), halfpass::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct OnnxModel {
    pub(crate) model: Model,
    /// The external data that it came with, which the original still needs after a save.
    pub(crate) data_files: Vec<PathBuf>,
    /// It was rewritten to fp8 without a calibration, which is good for the report alone.
    pub(crate) lacks_scales: bool,
}

impl OnnxModel {
    /// Reads a model. Its external data is read when it is needed.
    ///
    /// # Errors
    /// If the file cannot be read or is no ONNX model.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Model::read(path.as_ref()).map(|model| Self {
            data_files: model.data_files(),
            model,
            lacks_scales: false,
        })
    }

    /// Rewrites the graph to mixed precision, and says what was done and why.
    ///
    /// Names, opset, symbolic axes and unknown nodes stay as they are, and so do the dtypes of the inputs and
    /// outputs that [`Amp::half_io`] does not name. The target is ONNX, and the loss scale plays no part.
    /// The recipe fp8 raises an older opset to 21, and its result can be saved only after `Amp::calibrate`.
    ///
    /// # Errors
    /// As [`Amp::apply`], and if the model's opset lacks the dtype. The model is then unchanged.
    pub fn rewrite(&mut self, amp: &Amp) -> Result<AmpReport> {
        let program = self.translate(&Dims { stand_ins: true, ..Dims::default() })?;
        self.rewrite_from(program, amp)
    }

    /// Replaces weights by those of the same names, such as all that `Session::export` returns.
    ///
    /// Each keeps the dtype that it has in the model. Names that the model does not store are passed over.
    ///
    /// # Errors
    /// If a shape differs, or the model has none of the names. The model is then unchanged.
    pub fn set_weights(&mut self, weights: &BTreeMap<String, Tensor>) -> Result<()> {
        self.model.set_weights(weights)
    }

    /// Writes the model. If it came with external data or passes 1 GiB, its large tensors go to `PATH.data`,
    /// or to `PATH.1.data` if the original uses that name.
    ///
    /// # Errors
    /// If a file cannot be written, which leaves all files as they were, or its fp8 scales were not calibrated.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        if self.lacks_scales {
            let message = format!(
                "an ONNX file has fixed scales for fp8; give {} like its real inputs, to find them",
                setting("data")
            );
            return Err(Error::setting(message).context(path.as_ref().display()));
        }
        self.model.write(path.as_ref(), &self.data_files)
    }

    pub(crate) fn translate(&self, dims: &Dims) -> Result<Program> {
        self.model.translate(dims)
    }

    /// As [`Self::rewrite`], given the [`ProgramFile::program`](crate::ProgramFile::program) that was loaded with
    /// this model, and so with sizes of your own for its axes.
    ///
    /// # Errors
    /// As [`Self::rewrite`].
    pub fn rewrite_from(&mut self, mut program: Program, amp: &Amp) -> Result<AmpReport> {
        let placement = amp.place_nodes(&mut program)?;
        let (nodes, values, mut report) = (&placement.nodes, &placement.values, placement.report);
        report.state_bytes_before = self.model.weight_bytes();
        let mut model = self.model.clone();
        let casts = model.retype(&Precisions { nodes, values, half_constants: placement.half_constants })?;
        report.count_casts_of(&casts, &program);
        let layers = fp8_layers(&report);
        if !layers.is_empty() {
            model.quantise(&layers)?;
            self.lacks_scales |= report.layers().any(|(_, layer)| layer.recipe.amax.is_none());
        }
        report.state_bytes_after = model.weight_bytes();
        self.model = model;
        Ok(report)
    }
}

/// By their nodes.
fn fp8_layers(report: &AmpReport) -> HashMap<&str, Fp8Layer> {
    let layers = report.layers().filter(|(_, layer)| !layer.narrow.is_empty());
    let layers = layers.filter_map(|(index, layer)| {
        let (weight, amax) = (layer.recipe.weight, layer.recipe.amax.unwrap_or_default());
        Some((report.decisions[index].node.as_deref()?, Fp8Layer { weight, amax, dtype: report.dtype }))
    });
    layers.collect()
}
