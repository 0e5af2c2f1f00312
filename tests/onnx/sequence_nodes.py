"""Store graphs of recurrent, attention, einsum and loss nodes: python sequence_nodes.py tests/data

They are written as in `graphs.py`. With --torch, sequences/torch_lstm and torch_gru are exported again too.
"""

import json
import sys
from pathlib import Path
from typing import Any

import onnx
from fixtures import graph_case
from safetensors.numpy import save_file

# Lengths from 1 to 3, and labels from 0 to 3.
COUNTS = """size = Abs(ids)  lens = ReduceMax<axes=[1], keepdims=0>(size)  some = Max(lens, {1})"""

GRAPHS: dict[str, tuple[int, list[int], str]] = {
    "lstm": (14, [3, 2], COUNTS + """
        t = Transpose<perm=[1, 0, 2]>(x)  n = Cast<to=6>(some)
        y, y1, y2 = LSTM<hidden_size=3, direction="bidirectional">(t, w2x12x2, w2x12x3, w2x24, n)
        y3, , y4 = LSTM<hidden_size=3, direction="bidirectional", clip=1.5>(
            t, w2x12x2, w2x12x3, , n, y1, y2, w2x9)
        , y5 = LSTM<hidden_size=3, direction="reverse", input_forget=1>(t, w1x12x2, w1x12x3)"""),
    "gru": (14, [3, 2], COUNTS + """
        t = Transpose<perm=[1, 0, 2]>(x)  n = Cast<to=6>(some)
        y, y1 = GRU<hidden_size=3, direction="bidirectional">(t, w2x9x2, w2x9x3, w2x18, n)
        y2 = GRU<hidden_size=3, direction="bidirectional", linear_before_reset=1>(
            t, w2x9x2, w2x9x3, w2x18, , y1)
        y3 = GRU<hidden_size=3, activations=["HardSigmoid", "Softsign"], activation_alpha=[0.25],
                 activation_beta=[0.5]>(t, w1x9x2, w1x9x3)"""),
    "rnn_over_the_open_axis": (14, [2, 2], """
        y, y1 = RNN<hidden_size=3, direction="bidirectional">(x, w2x3x2, w2x3x3, w2x6)
        y2 = RNN<hidden_size=3, activations=["Relu"], direction="reverse">(x, w1x3x2, w1x3x3)"""),
    "cached_attention": (23, [2, 4], """
        k = MatMul(x, w4x2)  flat = Reshape(x, {[0, 1, 4, 2]})  past = Tanh(flat)
        y, y1, y2, y3 = Attention<q_num_heads=2, kv_num_heads=1, is_causal=1, softcap=2.0,
                                  qk_matmul_output_mode=3>(x, k, k, w2x6, past, flat)"""),
    "einsums": (13, [3, 3], """
        y = Einsum<equation="bij,Jk,jJ->kbi">(x, w2x4, w3x2)  y1 = Einsum<equation="...ii->...i">(x)
        y2 = Einsum<equation="...ij, ...jk">(x, x)  y3 = Einsum<equation="bi,bj->b">(ids, ids)
        y4 = Einsum<equation="bij,bj->bij">(x, w1x3)"""),
    "losses": (13, [4, 4], """
        labels = Abs(ids)  y, y1 = SoftmaxCrossEntropyLoss<reduction="none", ignore_index=1>(x, labels)
        y2 = SoftmaxCrossEntropyLoss(x, labels, {[0.5, 1.0, 2.0, 0.25]})
        y3 = NegativeLogLikelihoodLoss<reduction="sum">(x, labels)"""),
}  # fmt: skip


def torch_case(kind: str, folder: Path) -> None:
    """A classifier on two bidirectional layers, and torch's losses under plain SGD."""
    import torch

    torch.manual_seed(0)
    steps, batch, rate = 4, 3, 0.5
    x, label = torch.randn(steps * batch, 5, 3), torch.randint(4, [steps * batch, 5])

    class Tagger(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = getattr(torch.nn, kind)(3, 4, 2, batch_first=True, bidirectional=True)
            self.head = torch.nn.Linear(8, 4)

        def forward(self, rows: torch.Tensor) -> Any:
            return self.head(self.layers(rows)[0])

    model = Tagger()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    torch.onnx.export(
        model, (x[:1],), path, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False
    )
    exported = onnx.load(path)
    onnx.helper.strip_doc_string(exported)
    onnx.save(exported, path)
    save_file({"x": x.numpy(), "label": label.numpy()}, folder / "feed.safetensors")
    optimizer, losses = torch.optim.SGD(model.parameters(), rate), []
    for rows, labels in zip(x.split(batch), label.split(batch)):
        loss = torch.nn.functional.cross_entropy(model(rows).flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    (folder / "expected.json").write_text(json.dumps({"lr": rate, "batch": batch, "losses": losses}) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    cases = {f"{name}/{key}": it for name, case in GRAPHS.items() for key, it in graph_case(*case).items()}
    save_file(cases, target / "onnx" / "sequence_graphs.safetensors")
    if "--torch" in sys.argv:
        for layer in "LSTM", "GRU":
            torch_case(layer, target / "sequences" / f"torch_{layer.lower()}")
