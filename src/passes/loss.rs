//! Gives a forward-only program a loss.

use std::str::FromStr;

use super::Pass;
use super::edit::{Editor, binary, unary};
use crate::error::{Error, Result, suggest};
use crate::ir::{DType, Op, Program, Role, TensorType, Var, VarKind};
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
            Error::program("the program lists no outputs; name a variable, as in --add-loss mse:NAME")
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
        let mut editor = Editor::new(program, Role::Forward);
        if editor.names.fresh(LABEL) != LABEL {
            return Err(Error::program(
                "the program already has a variable `label`; use its own loss, or rename that variable",
            ));
        }
        let label = match self.kind {
            LossKind::CrossEntropy => TensorType::new(DType::Int64, &ty.shape[..ty.shape.len() - 1]),
            LossKind::Mse => ty.with_dtype(ty.dtype.widened()),
        };
        editor.program.main.declare(Var { stop_gradient: true, ..Var::new(LABEL, VarKind::Data, label) });
        let output = editor.converted(&output, ty.dtype.widened());
        program.loss = Some(match self.kind {
            LossKind::CrossEntropy => cross_entropy(&mut editor, &output, ignored),
            LossKind::Mse => {
                let error = editor.apply("loss.error", binary("elementwise_sub", &output, LABEL));
                let squares = editor.apply("loss.squares", unary("square", &error));
                fold(&mut editor, "loss", "reduce_mean", &squares)
            }
        });
        Ok(())
    }
}

fn fold(editor: &mut Editor, stem: &str, kind: &str, x: &str) -> String {
    editor.compute(stem, TensorType::new(editor.ty(x).dtype, []), unary(kind, x).attr("reduce_all", true))
}

fn cross_entropy(editor: &mut Editor, logits: &str, ignored: i32) -> String {
    let ty = editor.ty(logits);
    let column = TensorType::new(ty.dtype, [&ty.shape[..ty.shape.len() - 1], &[1]].concat());
    let classes = editor.compute(
        "loss.classes",
        column.with_dtype(DType::Int64),
        unary("unsqueeze2", LABEL).attr("axes", vec![-1]),
    );
    let (softmax, rows) = (editor.temp("loss.softmax", ty.clone()), editor.temp("loss.rows", column.clone()));
    let op = Op::new("softmax_with_cross_entropy").input("Logits", logits).input("Label", &classes);
    editor.push(op.output("Softmax", softmax).output("Loss", &rows).attr("ignore_index", ignored));
    let total = fold(editor, "loss.total", "reduce_sum", &rows);

    let ignored = editor.constant("loss.ignored", TensorType::new(DType::Int64, []), ignored.into());
    let kept =
        editor.compute("loss.kept", column.with_dtype(DType::Bool), binary("not_equal", &classes, &ignored));
    let kept = editor.converted(&kept, ty.dtype);
    let count = fold(editor, "loss.count", "reduce_sum", &kept);
    // A batch with only ignored labels has a loss of 0, not NaN.
    let one = editor.constant("loss.one", editor.ty(&count), 1.0);
    let divisor = editor.apply("loss.divisor", binary("elementwise_max", &count, &one));
    editor.apply("loss", binary("elementwise_div", &total, &divisor))
}
