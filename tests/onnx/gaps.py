"""Writes small models with nodes that halfpass cannot run, and what onnxruntime computes with them.

    python gaps.py tests/data/gaps

`NAME.safetensors` has the inputs, the outputs of those nodes, `y`, and zeros as `label`.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser
from safetensors.numpy import save_file

ROWS = 6
# Each has the values to store. `acme.Twist` is a tanh, and `w1` and `w2` are random 4 x 4 weights.
MODELS = {
    # Nothing tells the shape of `twisted`, which has three entries for each row.
    "custom": (
        """(float[N,3,4] x) => (float[N,3,4] y) <int64[2] flat = {-1, 4}> {
        h = MatMul(x, w1)
        tokens = Reshape(h, flat)
        twisted = acme.Twist(tokens)
        out = MatMul(twisted, w2)
        shape = Shape(x)
        y = Reshape(out, shape)
        }""",
        ["twisted"],
    ),
    # Two sizes depend on the data, and the second node is behind the first.
    "sized": (
        """(float[N,3,4] x, int64[N] counts) => (float[K,3,4] y) <int64 zero = {0}, int64 one = {1}> {
        h = MatMul(x, w1)
        places = NonZero(counts)
        picked = Gather(places, zero)
        rows = Gather(h, picked)
        total = ReduceSum<keepdims=0>(picked)
        steps = Range(zero, total, one)
        ramp = Cast<to=1>(steps)
        middle = ReduceMean<keepdims=0>(ramp)
        moved = Add(rows, middle)
        y = MatMul(moved, w2)
        }""",
        ["places", "steps"],
    ),
    # The values of `sizes`, and not its shape, decide those of `folded`.
    "shaped": (
        """(float[N,3,4] x) => (float[K,4] y) <int64[2] flat = {-1, 4}> {
        h = MatMul(x, w1)
        sizes = acme.Same(flat)
        folded = Reshape(h, sizes)
        y = MatMul(folded, w2)
        }""",
        ["sizes"],
    ),
    # A rewrite runs the fused node in half precision, which cannot hold its result.
    "fused": (
        """(float[N,3,4] x) => (float[N,3,1] y) <float[N,3,4] large> {
        h = MatMul(x, w1)
        large = com.microsoft.FusedMatMul<alpha=30000.0>(h, w2)
        y = ReduceMean<axes=[2]>(large)
        }""",
        ["large"],
    ),
    # The same of what it reads.
    "fused_input": (
        """(float[N,3,4] x) => (float[N,3,4] y) <float far = {12.0}> {
        h = MatMul(x, w1)
        moved = Add(h, far)
        large = Exp(moved)
        y = com.microsoft.FusedMatMul<alpha=0.0001>(large, w2)
        }""",
        [],
    ),
    # The branch that is not taken looks up rows that the table lacks.
    "branch": (
        """(float[N,3,4] x, int64[N] counts) => (float[N,3,4] y) <int64 far = {100}> {
        h = MatMul(x, w1)
        total = ReduceSum<keepdims=0>(counts)
        is_far = Greater(total, far)
        chosen = If(is_far) <
            then_branch = yes () => (float[N,3,4] out) {
                ids = Add(counts, far)
                rows = Gather(h, ids)
                out = acme.Twist(rows)
            },
            else_branch = no () => (float[N,3,4] out) { out = Neg(h) }>
        y = MatMul(chosen, w2)
        }""",
        ["chosen"],
    ),
}


def build(text: str) -> onnx.ModelProto:
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "acme": 1]> model {text}')
    if "com.microsoft" in text:
        model.opset_import.add(domain="com.microsoft", version=1)
    random = np.random.default_rng(0)
    for name in ("w1", "w2"):
        model.graph.initializer.append(numpy_helper.from_array(random.normal(size=(4, 4)).astype("f"), name))
    return model


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    x = np.random.default_rng(1).normal(size=(ROWS, 3, 4)).astype("f")
    data = {"x": x, "counts": np.array([0, 2, 1, 0, 3, 1])}
    for name, (text, stored) in MODELS.items():
        onnx.save(build(text), folder / f"{name}.onnx")
        model = build(text.replace("acme.Twist", "Tanh").replace("acme.Same", "Identity"))
        model.graph.output.extend(onnx.ValueInfoProto(name=it) for it in stored)
        feed = {it.name: data[it.name] for it in model.graph.input}
        names = ["y", *stored]
        found = onnxruntime.InferenceSession(model.SerializeToString()).run(names, feed)
        tensors = feed | dict(zip(names, found, strict=True)) | {"label": np.zeros_like(found[0])}
        save_file(tensors, folder / f"{name}.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
