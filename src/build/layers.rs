//! Layers with parameters.

use super::draft::{binary, int, unary};
use super::{Draft, Init, Value};
use crate::ir::{Op, TensorType};
use crate::ops::OpResult;

/// The settings of [`Value::conv2d`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Conv2d {
    channels: usize,
    size: usize,
    stride: usize,
    padding: usize,
    groups: usize,
    bias: bool,
}

impl Conv2d {
    /// A square filter of `size` that gives `channels` channels, with stride 1, no padding and a bias.
    pub fn new(channels: usize, size: usize) -> Self {
        Self { channels, size, stride: 1, padding: 0, groups: 1, bias: true }
    }

    /// Sets the step between windows.
    #[must_use]
    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// Sets the number of zeros added on every side.
    #[must_use]
    pub fn padding(self, padding: usize) -> Self {
        Self { padding, ..self }
    }

    /// Splits the channels into groups that are convolved apart.
    #[must_use]
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Sets whether there is a bias. One before a batch norm has no effect.
    #[must_use]
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }
}

impl Value<'_> {
    /// `x · weight + bias` over the last axis, initialised as in torch. The weight is `[inputs, outputs]`.
    pub fn linear(self, name: &str, outputs: usize) -> Self {
        self.then(&format!("linear `{name}`"), |draft, x| draft.linear(name, x, int(outputs)?.into()))
    }

    /// Convolves `[batch, channels, height, width]` images, initialised as in torch.
    pub fn conv2d(self, name: &str, settings: Conv2d) -> Self {
        self.then(&format!("conv2d `{name}`"), |draft, x| draft.conv2d(name, x, settings))
    }

    /// Normalises each channel (axis 1) over the batch. Evaluation uses the running `NAME.mean` and
    /// `NAME.variance`. These and the parameters are fp32 even for a half input.
    pub fn batch_norm(self, name: &str) -> Self {
        self.then(&format!("batch_norm `{name}`"), |draft, x| {
            let (mut op, ty) = draft.norm("batch_norm", name, x, 1)?;
            for (slot, suffix, first) in [("Mean", "mean", 0.0), ("Variance", "variance", 1.0)] {
                let running = draft.state(&format!("{name}.{suffix}"), ty.clone(), Init::Constant(first))?;
                op = op.input(slot, &running).output(&format!("{slot}Out"), running);
            }
            let y = draft.fresh(name);
            op.outputs.0.insert(0, ("Y".to_owned(), vec![y.clone()]));
            draft.push(op).map(|()| y)
        })
    }

    /// Normalises the last axis. The parameters are fp32 even for a half input.
    pub fn layer_norm(self, name: &str) -> Self {
        self.then(&format!("layer_norm `{name}`"), |draft, x| {
            let (op, _) = draft.norm("layer_norm", name, x, -1)?;
            let last = int(draft.ty(x)?.shape.len())? - 1;
            draft.compute_in("Y", name, op.attr("begin_norm_axis", last))
        })
    }

    /// Looks these integer ids up in the rows of `table`. The id `padding` gives zeros and no gradient.
    pub fn embedding(self, table: Self, padding: Option<usize>) -> Self {
        self.builder.step("embedding", [self, table], |draft, [ids, table]| {
            let mut op = Op::new("lookup_table_v2").input("Ids", ids).input("W", table);
            if let Some(padding) = padding {
                op.attrs.set("padding_idx", i64::from(int(padding)?));
            }
            draft.compute("embedding", op)
        })
    }
}

impl Draft {
    pub(super) fn linear(&mut self, name: &str, x: &str, outputs: i64) -> OpResult<String> {
        let (dtype, inputs) = (self.floating(x)?.dtype, self.fixed_size(x, -1)?);
        let init = Init::for_layer(inputs as f64);
        let weight =
            self.param(&format!("{name}.weight"), TensorType::new(dtype, [inputs, outputs]), init)?;
        let bias = self.param(&format!("{name}.bias"), TensorType::new(dtype, [outputs]), init)?;
        let product = self.compute(&format!("{name}.product"), binary("matmul_v2", x, &weight))?;
        self.compute(name, binary("elementwise_add", &product, &bias))
    }

    fn conv2d(&mut self, name: &str, x: &str, settings: Conv2d) -> OpResult<String> {
        let (dtype, inputs) = (self.floating(x)?.dtype, self.fixed_size(x, 1)?);
        let (channels, size) = (i64::from(int(settings.channels)?), i64::from(int(settings.size)?));
        let groups = i64::from(int(settings.groups)?);
        if size == 0 || inputs.checked_rem(groups) != Some(0) {
            return Err(format!(
                "the size ({size}) must be above 0, and the groups ({groups}) must divide the {inputs} channels of `{x}`"
            ));
        }
        let init = Init::for_layer((inputs / groups) as f64 * (size * size) as f64);
        let filter = TensorType::new(dtype, [channels, inputs / groups, size, size]);
        let filter = self.param(&format!("{name}.weight"), filter, init)?;
        let mut op = Op::new("conv2d").input("Input", x).input("Filter", filter);
        if settings.stride != 1 {
            op.attrs.set("strides", vec![int(settings.stride)?; 2]);
        }
        if settings.padding != 0 {
            op.attrs.set("paddings", vec![int(settings.padding)?; 2]);
        }
        if groups != 1 {
            op.attrs.set("groups", int(groups)?);
        }
        if !settings.bias {
            return self.compute_in("Output", name, op);
        }
        let bias = self.param(&format!("{name}.bias"), TensorType::new(dtype, [channels]), init)?;
        let product = self.compute_in("Output", &format!("{name}.product"), op)?;
        self.compute(name, binary("elementwise_add", &product, &bias).attr("axis", 1))
    }

    /// A norm op with a scale and a bias along `axis`, and their type.
    fn norm(&mut self, kind: &str, name: &str, x: &str, axis: isize) -> OpResult<(Op, TensorType)> {
        let ty = TensorType::new(self.floating(x)?.dtype.widened(), [self.fixed_size(x, axis)?]);
        let scale = self.param(&format!("{name}.weight"), ty.clone(), Init::Constant(1.0))?;
        let bias = self.param(&format!("{name}.bias"), ty.clone(), Init::Constant(0.0))?;
        Ok((unary(kind, x).input("Scale", scale).input("Bias", bias), ty))
    }
}
