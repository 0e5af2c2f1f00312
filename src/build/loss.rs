//! Losses. They are computed in fp32 even from half inputs.

use super::draft::{binary, int, unary};
use super::{Draft, Init, Value};
use crate::ir::{DType, Op, TensorType};
use crate::ops::OpResult;

impl Value<'_> {
    /// The mean cross entropy of these logits, with classes on the last axis, against integer `labels`
    /// that lack that axis. Labels equal to `ignore_index` count neither in the sum nor in the divisor.
    pub fn cross_entropy(self, labels: Self, ignore_index: Option<i64>) -> Self {
        self.builder.step("cross_entropy", [self, labels], |draft, [logits, labels]| {
            draft.cross_entropy(logits, labels, ignore_index.map(int).transpose()?)
        })
    }

    /// The mean squared error against a `target` of the same shape.
    pub fn mse(self, target: Self) -> Self {
        self.builder.step("mse", [self, target], |draft, [x, target]| draft.mse(x, target))
    }
}

impl Draft {
    pub fn mse(&mut self, x: &str, target: &str) -> OpResult<String> {
        let (ours, theirs) = (self.floating(x)?, self.floating(target)?);
        // Broadcasting [n, 1] against [n] would quietly compare every pair.
        if !ours.shape_agrees(&theirs) {
            return Err(format!("`{x}` is {ours} but `{target}` is {theirs}; give them one shape"));
        }
        let dtype = ours.dtype.widened();
        let (x, target) = (self.converted(x, dtype)?, self.converted(target, dtype)?);
        let error = self.compute("loss.error", binary("elementwise_sub", &x, &target))?;
        let squares = self.compute("loss.squares", unary("square", &error))?;
        self.compute("loss", fold("reduce_mean", &squares))
    }

    pub fn cross_entropy(&mut self, logits: &str, labels: &str, ignored: Option<i32>) -> OpResult<String> {
        let (ours, theirs) = (self.floating(logits)?, self.ty(labels)?);
        let leading = ours.shape.split_last().map(|(_, leading)| TensorType::new(theirs.dtype, leading));
        let is_integer = matches!(theirs.dtype, DType::Int32 | DType::Int64);
        if !is_integer || !leading.is_some_and(|leading| leading.shape_agrees(&theirs)) {
            return Err(format!(
                "`{logits}` is {ours}, so `{labels}` ({theirs}) must be int64 or int32, in that shape without its last axis"
            ));
        }
        let dtype = ours.dtype.widened();
        let logits = self.converted(logits, dtype)?;
        let classes = self.compute("loss.classes", unary("unsqueeze2", labels).attr("axes", vec![-1]))?;
        let op = Op::new("softmax_with_cross_entropy").input("Logits", logits).input("Label", &classes);
        let op = op.output("Softmax", self.fresh("loss.softmax"));
        let Some(ignored) = ignored else {
            let rows = self.compute_in("Loss", "loss.rows", op)?;
            return self.compute("loss", fold("reduce_mean", &rows));
        };
        let rows = self.compute_in("Loss", "loss.rows", op.attr("ignore_index", ignored))?;
        let total = self.compute("loss.total", fold("reduce_sum", &rows))?;

        let ignored = self.number("loss.ignored", theirs.dtype, ignored.into())?;
        let kept = self.compute("loss.kept", binary("not_equal", &classes, &ignored))?;
        let kept = self.converted(&kept, dtype)?;
        let count = self.compute("loss.count", fold("reduce_sum", &kept))?;
        // A batch with only ignored labels has a loss of 0, not NaN.
        let one = self.number("loss.one", dtype, 1.0)?;
        let divisor = self.compute("loss.divisor", binary("elementwise_max", &count, &one))?;
        self.compute("loss", binary("elementwise_div", &total, &divisor))
    }

    fn number(&mut self, stem: &str, dtype: DType, value: f64) -> OpResult<String> {
        self.compute(stem, Init::Constant(value).op(&TensorType::new(dtype, []))?)
    }
}

fn fold(kind: &str, x: &str) -> Op {
    unary(kind, x).attr("reduce_all", true)
}
