//! Ops that have no definition, but whose meaning the passes should know.
//!
//! An outline has the traits, the precision class and the FLOPs of an op, and no shape rule or kernel.
//! So its outputs must be declared, and it cannot run.

use std::sync::LazyLock;

use super::{Form, Holds, Infer, Linear, Makes, OpDef, OpResult, Precision, Slot, Usage, find};
use crate::collections::HashMap;

/// The slots of the op that stands for an untranslated ONNX node. These follow the node's precision.
pub(crate) const TIED: [&str; 2] = ["X", "Out"];
/// Its inputs and outputs that keep their dtypes.
pub(crate) const KEPT: &str = "Kept";
/// Its inputs of which only the shape matters.
pub(crate) const MEASURED: &str = "Measured";

static OUTLINES: LazyLock<HashMap<String, OpDef>> = LazyLock::new(|| {
    let mut outlines = HashMap::default();
    let families = [("", paddle()), ("pd_op.", pir()), ("onnx.", onnx()), ("com.microsoft.", onnxruntime())];
    for (prefix, rows) in families {
        for (def, kinds) in rows {
            let def = if matches!(prefix, "" | "pd_op.") { def } else { with_node_slots(def) };
            for name in kinds.split_whitespace().map(|kind| format!("{prefix}{kind}")) {
                outlines.insert(name.clone(), OpDef { name, is_outline: true, ..def.clone() });
            }
        }
    }
    outlines
});

pub(super) fn outline(kind: &str) -> Option<&'static OpDef> {
    OUTLINES.get(kind)
}

/// An outline, and the op types that share it.
type Row = (OpDef, &'static str);

fn free(form: Form) -> OpDef {
    OpDef::new("", "").form(form)
}

fn fp32(form: Form) -> OpDef {
    free(form).precision(Precision::Fp32)
}

fn layer(form: Form) -> OpDef {
    free(form).precision(Precision::Half).flops(weight_flops)
}

/// The keys count as one axis of unknown size.
fn attention() -> OpDef {
    layer(Form::Attention)
        .flops(|cx, unknown| Ok(4.0 * cx.input(TIED[0])?.elements_given(unknown) as f64 * unknown as f64))
}

/// The traits, class and constants of an op that has a definition.
fn like(kind: &str) -> OpDef {
    let Some(def) = find(kind) else { return fp32(Form::Other) };
    OpDef { inputs: Vec::new(), outputs: Vec::new(), lowering: None, gradient: None, ..def.clone() }
}

fn with_node_slots(def: OpDef) -> OpDef {
    let kept = Slot::new(KEPT).holds(Holds::Other);
    def.input(TIED[0])
        .input(kept.clone())
        .input(Slot::new(MEASURED).holds(Holds::Nothing))
        .output(TIED[1])
        .output(kept)
}

fn paddle() -> Vec<Row> {
    vec![
        (
            like("assign"),
            "reshape transpose squeeze unsqueeze flatten flatten2 reverse expand \
             memcpy_d2h memcpy_h2d share_buffer depend c_identity c_concat c_allgather \
             select_output write_to_array tensor_array_to_tensor merge_selected_rows get_tensor_from_selected_rows",
        ),
        (free(Form::Select).linear(|_| Linear::InData), "select_input read_from_array c_split"),
        (like("elementwise_add"), "grad_add"),
        (like("fill_zeros_like"), "fill_zeros_like2"),
        (like("c_allreduce_sum"), "c_allreduce_avg"),
        (fp32(Form::Collective), "c_allreduce_prod"),
        (fp32(Form::Other).linear(|_| Linear::InData), "mp_allreduce_sum c_reducescatter"),
        (fp32(Form::Optimizer), "lars_momentum ftrl merged_adam merged_momentum"),
        (fp32(Form::Convolution).flops(weight_flops), "deformable_conv deformable_conv_v1"),
        (fp32(Form::Matmul).flops(weight_flops), "fc"),
        (fp32(Form::Norm), "rms_norm sync_batch_norm"),
        (like("log"), "cross_entropy2"),
        (fp32(Form::Other).exact("X"), "mode multinomial unique"),
        (fp32(Form::Other).exact("ROIs"), "roi_align roi_pool psroi_pool"),
        (fp32(Form::Other).exact("Condition"), "where_index"),
        (fp32(Form::Other).exact("Boxes"), "nms"),
        (fp32(Form::Other).exact("BBoxes").exact("Scores"), "multiclass_nms3 matrix_nms"),
    ]
}

/// The slots of a PIR op that has no translation are named after their positions.
fn pir() -> Vec<Row> {
    vec![
        (fp32(Form::Other).exact("X0"), "mode multinomial nms nonzero unique"),
        (fp32(Form::Other).exact("X1"), "roi_align roi_pool psroi_pool"),
        (fp32(Form::Other).exact("X0").exact("X1"), "multiclass_nms3 matrix_nms"),
    ]
}

fn onnx() -> Vec<Row> {
    vec![
        (free(Form::Copy), "Identity Concat Transpose Flatten DepthToSpace SpaceToDepth Dropout"),
        (free(Form::Copy).exact(KEPT), "Reshape Squeeze Unsqueeze Expand Tile"),
        (free(Form::Cast), "Cast CastLike"),
        (free(Form::Select), "Where Trilu"),
        (free(Form::Select).exact(KEPT), "Slice Split Pad ScatterElements ScatterND Compress"),
        (free(Form::Lookup).exact(KEPT), "Gather GatherElements GatherND"),
        (like("fill_constant"), "Constant ConstantOfShape"),
        (
            free(Form::Other),
            "Shape Size Equal Greater GreaterOrEqual Less LessOrEqual IsNaN IsInf Not And Or Xor",
        ),
        (free(Form::Add), "Add Sub Sum"),
        (like("elementwise_mul"), "Mul"),
        (free(Form::Arithmetic), "Div Mod Max Min Mean Clip Neg"),
        (free(Form::Function), "Abs Ceil Floor Round Sign Erf Relu LeakyRelu PRelu Elu Selu ThresholdedRelu"),
        (free(Form::Function), "Tanh Softplus Softsign HardSigmoid HardSwish Mish Gelu Swish Atan Asinh"),
        (fp32(Form::Function), "Reciprocal Sinh Cosh Acos Asin Acosh Atanh"),
        (like("sigmoid"), "Sigmoid"),
        (like("softmax"), "Softmax"),
        (like("exp"), "Exp"),
        (like("log"), "Log"),
        (like("sqrt"), "Sqrt"),
        (like("elementwise_pow"), "Pow"),
        (like("sin"), "Sin Cos Tan"),
        (fp32(Form::Sum), "ReduceSum"),
        (fp32(Form::Mean), "ReduceMean"),
        (free(Form::Reduce), "ReduceMax ReduceMin"),
        (fp32(Form::Reduce), "ReduceL1 ReduceL2 ReduceLogSumExp ReduceProd"),
        (fp32(Form::Reduce).uses(TIED[0], |_| Some(Usage::Probability)), "ReduceLogSum"),
        (fp32(Form::Reduce).makes(|_| Some(Makes::Square)), "ReduceSumSquare"),
        (like("cumsum"), "CumSum"),
        (free(Form::Other).makes(|_| Some(Makes::WindowSum)), "AveragePool GlobalAveragePool"),
        (free(Form::Other), "MaxPool GlobalMaxPool RotaryEmbedding"),
        (free(Form::Other).exact(KEPT), "Resize"),
        (fp32(Form::Other).exact(KEPT), "GridSample RoiAlign NonMaxSuppression"),
        (fp32(Form::Other).exact(TIED[0]), "AffineGrid Multinomial"),
        (free(Form::Other).exact(TIED[0]), "ArgMax ArgMin TopK Hardmax NonZero"),
        (free(Form::Other).exact(KEPT).makes(|_| Some(Makes::Mask)), "OneHot"),
        (fp32(Form::Other).exact(TIED[0]).makes(|_| Some(Makes::Count)), "Range"),
        (fp32(Form::Other).random(), "RandomNormalLike RandomUniformLike"),
        (fp32(Form::Other), "LogSoftmax LRN SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss"),
        (free(Form::Norm), "BatchNormalization LayerNormalization InstanceNormalization GroupNormalization"),
        (free(Form::Norm), "RMSNormalization SimplifiedLayerNormalization"),
        (fp32(Form::Norm), "LpNormalization MeanVarianceNormalization"),
        (layer(Form::Convolution), "Conv ConvTranspose"),
        (layer(Form::Matmul), "MatMul Gemm Einsum LSTM GRU RNN"),
        (attention(), "Attention"),
    ]
}

/// The fused nodes that onnxruntime's optimisers write.
fn onnxruntime() -> Vec<Row> {
    vec![
        (free(Form::Function), "Gelu FastGelu BiasGelu QuickGelu BiasSplitGelu"),
        (free(Form::Add), "BiasAdd"),
        (free(Form::Other), "RotaryEmbedding"),
        (like("softmax"), "BiasSoftmax"),
        (free(Form::Norm), "SkipLayerNormalization SkipSimplifiedLayerNormalization GroupNorm SkipGroupNorm"),
        (free(Form::Lookup).exact(KEPT), "EmbedLayerNormalization"),
        (layer(Form::Convolution), "FusedConv NhwcConv"),
        (layer(Form::Matmul), "FusedMatMul FusedGemm GemmFastGelu MatMulNBits"),
        (layer(Form::Attention), "Attention"),
        (attention(), "MultiHeadAttention GroupQueryAttention"),
    ]
}

/// An estimate from the inputs alone: each element of a weight is used once for each position of the data.
///
/// The data is Paddle's `Input` or ONNX's first input. The weights are the other matrices and filters of known size.
fn weight_flops(cx: &Infer, unknown: u64) -> OpResult<f64> {
    let mut operands = ["Input", TIED[0], "Filter", "W"].iter().flat_map(|slot| cx.inputs(slot));
    let x = operands.next().ok_or("it has no data")?;
    let weights = operands.filter(|ty| ty.shape.len() > 1 && ty.dims().is_some());
    let channels = if cx.form() == Form::Convolution { x.shape.get(1) } else { x.shape.last() };
    let positions = match channels.filter(|_| x.shape.len() > 1) {
        Some(&channels) => x.elements_given(unknown) / u64::try_from(channels).unwrap_or(unknown).max(1),
        // Not even the rank is known; take it for a batch of sequences.
        None => unknown * unknown,
    };
    Ok(2.0 * positions as f64 * weights.map(|ty| ty.elements_given(unknown) as f64).sum::<f64>())
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_outline_hides_behind_a_definition() {
        let hidden = Vec::from_iter(super::OUTLINES.keys().filter(|kind| super::find(kind).is_some()));
        assert!(hidden.is_empty(), "{hidden:?}");
    }
}
