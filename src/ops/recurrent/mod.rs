//! Recurrent layers. A plan knows the number of steps, so a layer is unrolled into a product and a loop for each.
//!
//! Products take their operands in the op's dtype. Sums and the state that passes between steps are fp32.

mod activation;
mod backward;
mod cell;
mod clock;
mod forward;
mod network;
mod support;

use super::index::index_slot;
use super::{Form, Gradient, Holds, Infer, OpDef, OpResult, Precision, Slot, Usage};
use crate::ir::{Attr, DType, TensorType, grad_name};
pub(super) use clock::Clock;
use network::Network;

pub(super) fn defs() -> Vec<OpDef> {
    let general = layers(
        "general_rnn",
        "`rnn` with ONNX's variants: other `activations`, a `clip` on their inputs, peepholes, `input_forget`, \
         a GRU that resets before its product, and one direction that runs in `reverse`.",
        &["Input", "PreState", "WeightList", "Peephole"],
    );
    vec![
        layers(
            "rnn",
            "Layers of `LSTM`, `GRU`, `RNN_TANH` or `RNN_RELU` cells over `[time, batch, features]`. \
             Past its length, a row gives zeros and keeps its state.",
            &["Input", "PreState", "WeightList"],
        ),
        general
            .input(Slot::new("Peephole").list().optional())
            .attr("activations", Attr::Strs(Vec::new()))
            .attr("activation_alpha", Vec::<f32>::new())
            .attr("activation_beta", Vec::<f32>::new())
            .attr("clip", 0.0f32)
            .attr("input_forget", false)
            .attr("linear_before_reset", true)
            .attr("reverse", false)
            .not_in_paddle2(),
        support::sequence_mask(),
        support::coalesce_tensor(),
    ]
}

/// `trained` names the input slots that get gradients.
fn layers(name: &str, summary: &str, trained: &'static [&'static str]) -> OpDef {
    let reads = [trained, &["SequenceLength", "Out", "DropoutState", "Reserve"]].concat();
    let gradient = Gradient::op(&reads, &["Out", "State"], trained)
        .shape_rule(move |cx| infer_gradients(cx, trained))
        .lowering(backward::lower);
    OpDef::new(name, summary)
        .input("Input")
        .input(Slot::new("PreState").list())
        .input(Slot::new("WeightList").list())
        .input(index_slot("SequenceLength").optional())
        .uses("SequenceLength", |_| Some(Usage::Length { table: "Input", axis: 0 }))
        .output("Out")
        .output(Slot::new("State").list())
        .output(Slot::new("DropoutState").holds(Holds::Nothing).side())
        .output(Slot::new("Reserve").holds(Holds::Nothing).side())
        .attr("mode", "RNN_TANH")
        .attr("input_size", 10)
        .attr("hidden_size", 100)
        .attr("num_layers", 1)
        .attr("is_bidirec", false)
        .attr("dropout_prob", 0.0f32)
        .attr("is_test", false)
        .attr("seed", 0)
        .precision(Precision::Half)
        .form(Form::Matmul)
        .random()
        .shape_rule(infer)
        .flops(|cx, unknown| {
            let (out, _) = Network::of(cx)?.results(cx)?;
            let positions = TensorType::new(out.dtype, &out.shape[..2]).elements_given(unknown);
            let matrices = cx.inputs("WeightList").into_iter().filter(|ty| ty.shape.len() == 2);
            Ok(2.0 * positions as f64 * matrices.map(|ty| ty.elements_given(unknown) as f64).sum::<f64>())
        })
        .lowering(forward::lower)
        .gradient(gradient)
}

fn infer(cx: &mut Infer) -> OpResult {
    let network = Network::of(cx)?;
    let (out, state) = network.results(cx)?;
    let count = network.cell.states();
    if cx.op.outputs.get("State").len() != count {
        return Err(format!("the output slot `State` needs as many variables as `PreState`, {count}"));
    }
    cx.set("DropoutState", TensorType::new(DType::Uint8, []));
    cx.set("Reserve", network.masks(&out));
    cx.set_all("State", vec![state; count]);
    cx.set("Out", out);
    Ok(())
}

fn infer_gradients(cx: &mut Infer, trained: &[&str]) -> OpResult {
    let network = Network::of(cx)?;
    let (out, state) = network.results(cx)?;
    cx.expect("Out@GRAD", &out)?;
    cx.expect_all("State@GRAD", &vec![state; network.cell.states()])?;
    for slot in trained {
        let (graded, types) = (grad_name(slot), cx.inputs(slot));
        if cx.op.outputs.get(&graded).len() > types.len() {
            return Err(format!("the output slot `{graded}` has more variables than `{slot}`"));
        }
        cx.set_all(&graded, types.into_iter().cloned());
    }
    Ok(())
}
