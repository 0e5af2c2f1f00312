//! Attributes that Paddle attaches to many ops for its other back ends, and which values of them run here.

use super::{Call, OpResult};
use crate::error::suggest;
use crate::ir::Attr;

/// These only choose among Paddle's kernels or serve its tools; no value of them changes a result.
const HINTS: &[&str] = &[
    "exhaustive_search",
    "force_cpu",
    "grad_merge_cond_name",
    "is_test",
    "mkldnn_data_type",
    "onednn_data_type",
    "op_callstack",
    "op_device",
    "op_namescope",
    "op_role",
    "op_role_var",
    "place_type",
    "skip_eager_deletion_vars",
    "use_cudnn",
    "use_mkldnn",
    "use_onednn",
    "use_quantizer",
    "with_quant_attr",
    "workspace_size_MB",
];

/// No Paddle has these. They say what an op does at an edge, such as a tie, and in a file Paddle has its own say.
pub(crate) const EDGES: &[&str] = &[
    "clamp",
    "finite_at_zero",
    "flat_at_border",
    "inclusive",
    "leaks_at_zero",
    "nan_if_empty",
    "negative_indices",
    "split_ties",
    "uniform_ratio",
];

/// The value that switches off an attribute for quantisation, fusion or parameter servers.
fn neutral(name: &str) -> Option<Attr> {
    Some(match name {
        "Scale_in" | "Scale_in_eltwise" | "Scale_out" | "Scale_x" | "Scale_y" | "scale_out" | "scale_x" => {
            1.0f32.into()
        }
        "Scale_weights" | "scale_y" => vec![1.0f32].into(),
        "force_fp32_output" | "use_addto" | "is_distributed" | "remote_prefetch" => false.into(),
        "fuse_relu" | "fuse_with_relu" | "fuse_residual_connection" => false.into(),
        "fuse_relu_before_depthwise_conv" => false.into(),
        "fuse_alpha" | "fuse_beta" => 0.0f32.into(),
        "fuse_activation" | "x_data_format" | "y_data_format" => "".into(),
        "epmap" | "table_names" => Attr::Strs(Vec::new()),
        "height_sections" => Attr::Longs(Vec::new()),
        _ => return None,
    })
}

impl Call<'_> {
    /// Whether the op would compute the same without this attribute, except at an edge.
    pub fn is_idle(&self, name: &str) -> bool {
        let required =
            self.def.extras.iter().find(|(key, _)| *key == name).and_then(|(_, only)| only.clone());
        let usual = self.def.default_attr(name).cloned().or(required).or_else(|| neutral(name));
        let is_usual =
            |usual: Attr| self.op.attrs.get(name).is_none_or(|it| it.converted_like(&usual) == Some(usual));
        EDGES.contains(&name)
            || HINTS.contains(&name) && name != "is_test"
            || usual.map_or(name == "is_test", is_usual)
    }

    /// Refuses an attribute that would change the result in a way that the lowering does not.
    pub(super) fn check_attrs_honoured(&self) -> OpResult {
        for (name, value) in self.op.attrs.iter() {
            let extra = self.def.extras.iter().find(|(key, _)| *key == name);
            let required = extra.map_or_else(|| neutral(name), |(_, required)| required.clone());
            let known = extra.is_some() || self.def.default_attr(name).is_some() || HINTS.contains(&name);
            let advice = match required {
                Some(required) if value.converted_like(&required).as_ref() == Some(&required) => continue,
                Some(required) => format!("; only {required} is supported"),
                None if known => continue,
                None => suggest(name, self.def.attrs.iter().map(|(name, _)| *name)),
            };
            return Err(format!("cannot honour the attribute `{name}` = {value}{advice}"));
        }
        Ok(())
    }
}
