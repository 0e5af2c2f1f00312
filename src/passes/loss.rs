//! Gives a forward-only program a loss.

use std::str::FromStr;

use super::{Pass, training_of};
use crate::build::Draft;
use crate::error::{Error, Result, suggest};
use crate::ir::{DType, Dialect, Op, Program, Reduction, TensorType, Training};
use crate::setting::setting_at;
use crate::verify::declare_temporaries;

/// The name of the input that an added loss compares with.
const LABEL: &str = "label";

/// Which loss [`AddLoss`] adds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossKind {
    /// Mean cross entropy of logits, with classes on the last axis, against int64 class numbers.
    CrossEntropy,
    /// Mean squared error over all elements.
    Mse,
}

/// The pass that compares an output with a new input, `label`, and makes the result the program's loss.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct AddLoss {
    /// Which loss.
    pub kind: LossKind,
    /// The variable to compare, if it is not the program's first output.
    pub output: Option<String>,
    /// For cross entropy: labels with this value count neither in the sum nor in the divisor. Default -100.
    pub ignore_index: i64,
}

impl AddLoss {
    /// A loss on the program's first output.
    pub fn new(kind: LossKind) -> Self {
        Self { kind, output: None, ignore_index: -100 }
    }
}

impl FromStr for AddLoss {
    type Err = Error;

    /// Reads `cross-entropy` or `mse`, optionally followed by `:OUTPUT`.
    fn from_str(text: &str) -> Result<Self> {
        let (kind, output) =
            text.split_once(':').map_or((text, None), |(kind, output)| (kind, Some(output.to_owned())));
        let kind = match kind.to_ascii_lowercase().replace('_', "-").as_str() {
            "cross-entropy" => LossKind::CrossEntropy,
            "mse" => LossKind::Mse,
            _ => {
                return Err(Error::setting(format!(
                    "unknown loss `{kind}`: use cross-entropy or mse, optionally with :OUTPUT"
                )));
            }
        };
        Ok(Self { output, ..Self::new(kind) })
    }
}

impl Pass for AddLoss {
    fn name(&self) -> &str {
        "add-loss"
    }

    fn run(&mut self, program: &mut Program) -> Result<()> {
        let ignored =
            i32::try_from(self.ignore_index).map_err(|_| Error::setting("ignore-index must fit 32 bits"))?;
        declare_temporaries(program)?;
        let output = self.output.clone().or_else(|| program.outputs.first().cloned());
        let output = output.ok_or_else(|| {
            Error::program(format!(
                "the program lists no outputs; name a variable, as in {}",
                setting_at("add_loss", "mse:NAME")
            ))
        })?;
        let least_rank = usize::from(self.kind == LossKind::CrossEntropy);
        let Some(ty) = program
            .main
            .ty(&output)
            .filter(|ty| ty.dtype.is_float() && ty.shape.len() >= least_rank)
            .cloned()
        else {
            let hint = suggest(&output, program.main.vars().map(|var| var.name.as_str()));
            return Err(Error::program(format!(
                "cannot add a loss on `{output}`, which is no floating tensor of the program{hint}"
            )));
        };
        let label = match self.kind {
            LossKind::CrossEntropy => TensorType::new(DType::Int64, &ty.shape[..ty.shape.len() - 1]),
            LossKind::Mse => ty.with_dtype(ty.dtype.widened()),
        };
        let mut draft = Draft::continuing(program.clone());
        draft.data(LABEL, label).map_err(|_| {
            Error::program(
                "the program already has a variable `label`; use its own loss, or rename that variable",
            )
        })?;
        let (loss, reduction) = match self.kind {
            LossKind::CrossEntropy => {
                (draft.cross_entropy(&output, LABEL, Some(ignored)), Reduction::MeanOfCounted)
            }
            LossKind::Mse => (draft.mse(&output, LABEL), Reduction::Mean),
        };
        // The loss follows the conventions of the framework that the model is from.
        if program.main.ops.iter().any(|op| op.is_from(Dialect::Onnx)) {
            draft.program.main.ops[program.main.ops.len()..].iter_mut().for_each(Op::unclamp);
        }
        let training = Training { reduction, ..training_of(program) };
        *program = Program { loss: Some(loss.map_err(Error::program)?), ..draft.program };
        program.set_record(training);
        Ok(())
    }
}
