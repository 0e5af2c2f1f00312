"""Writes small models that halfpass can convert but not run into the current folder.

Only `fused_typed.onnx` has `value_info`.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

# A node is named after its first output. The names in SHAPES are random weights.
GRAPHS = {
    "counted": """(float[N,16] x) => (float[M,16] y) <float zero = {0}, int64 first = {0}> {
        a = MatMul(x, w1)
        score = Gather<axis=1>(x, first)
        positive = Greater(score, zero)
        places = NonZero(positive)
        rows = Gather(places, first)
        picked = Gather(a, rows)
        b = MatMul(picked, w2)
        active = Relu(b)
        count = Size(rows)
        step = Constant<value_int=1>()
        at = Range(first, count, step)
        real = Cast<to=1>(at)
        axes = Constant<value_ints=[1]>()
        column = Unsqueeze(real, axes)
        angle = Mul(column, b1)
        code = Sin(angle)
        coded = Add(active, code)
        y = MatMul(coded, w3)
    }""",
    "long": """(float[N,1,T] x) => (float[N,K,16] y) {
        frames = Conv<strides=[8]>(x, taps)
        turned = Transpose<perm=[0, 2, 1]>(frames)
        active = Relu(turned)
        y = MatMul(active, w1)
    }""",
    "fused": """(float[N,5,16] x) => (float[N,5,16] y) {
        a = MatMul(x, w1)
        attended = com.microsoft.Attention<num_heads=2>(a, qkv, b48)
        normed = com.microsoft.SkipLayerNormalization(attended, a, b1, b2)
        b = com.microsoft.FusedMatMul<alpha=0.5>(normed, w2)
        gelu = com.microsoft.BiasGelu(b, b1)
        heads = com.microsoft.MultiHeadAttention<num_heads=2>(gelu, gelu, gelu)
        rms = com.microsoft.SkipSimplifiedLayerNormalization(heads, gelu, b2)
        simple = SimplifiedLayerNormalization(rms, b1)
        fast = com.microsoft.FastGelu(simple)
        foreign = com.microsoft.Trilu(fast)
        active = Tanh(foreign)
        y = MatMul(active, w3)
    }""",
}
SHAPES = {"qkv": (16, 48), "b48": (48,), "b1": (16,), "b2": (16,), "taps": (16, 1, 400)}
SHAPES |= dict.fromkeys(["w1", "w2", "w3"], (16, 16))


def build(text: str) -> onnx.ModelProto:
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20, "com.microsoft" : 1]> graph {text}')
    random = np.random.default_rng(0)
    for name in sorted({name for node in model.graph.node for name in node.input} & set(SHAPES)):
        values = random.normal(size=SHAPES[name]) * 0.25
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def main() -> None:
    for name, text in GRAPHS.items():
        onnx.save(build(text), f"{name}.onnx")
    typed = build(GRAPHS["fused"])
    for node in typed.graph.node[:-1]:
        typed.graph.value_info.append(helper.make_tensor_value_info(node.name, 1, ["N", 5, 16]))
    onnx.save(typed, "fused_typed.onnx")


if __name__ == "__main__":
    main()
