"""Writes small models that fp16 converters tend to break into the current folder."""

import numpy as np
import onnx
from control_flow import graphs
from onnx import helper, numpy_helper, parser, shape_inference

# A node is named after its first output. Names that start with `w` are random 16 x 16 weights.
GRAPHS = {
    "casts": """(float[N,16] x, float16[N,16] h, bool[N,16] keep) => (float[N,16] y, float16[N,16] z) {
        wide = Cast<to=1>(h)
        mask = Cast<to=1>(keep)
        a = MatMul(x, w1)
        same = Cast<to=1>(a)
        b = Add(same, wide)
        c = MatMul(b, w2)
        d = Mul(c, mask)
        two = Constant<value_int=2>()
        like = CastLike(two, d)
        e = Mul(d, like)
        f = MatMul(e, w3)
        y = Cast<to=1>(f)
        z = Cast<to=10>(f)
    }""",
    "resize": """(float[N,1,16,16] x) => (float[N,1,32,32] y) <float[4] scales = {1, 1, 2, 2}> {
        a = MatMul(x, w1)
        y = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">
            (a, "", scales)
    }""",
    "fp32_only": """(float[N,16] x) => (float[N,16] y) {
        a = MatMul(x, w1)
        celu = Celu(a)
        y = MatMul(celu, w2)
    }""",
    "adding_scatter": """(float[N,16] x) => (float[N,16] y) <int64[1,1] row = {0}> {
        a = MatMul(x, w1)
        first = GatherND(a, row)
        added = ScatterND<reduction="add">(a, row, first)
        y = MatMul(added, w2)
    }""",
    "branch": """(float[N,16] x, bool flag) => (float[N,16] y) {
        a = MatMul(x, w1)
        b = MatMul(a, w2)
        picked = If(flag) <
            then_branch = yes () => (float[N,16] one) { one = MatMul(a, w2) },
            else_branch = no () => (float[N,16] other) { other = Add(a, b) }>
        y = MatMul(picked, w3)
    }""",
    "loop": """(float[N,16] x) => (float[N,16] y) <int64 trips = {3}, bool go = {1}> {
        a = MatMul(x, w1)
        b = MatMul(a, w2)
        total = Loop(trips, go, b) <
            body = step (int64 i, bool more, float[N,16] sum) => (bool again, float[N,16] next) {
                again = Identity(more)
                next = If(more) <
                    then_branch = yes () => (float[N,16] one) { one = Add(sum, a) },
                    else_branch = no () => (float[N,16] other) { other = Identity(sum) }>
            }>
        y = MatMul(total, w3)
    }""",
    "custom": """(float[N,16] x) => (float[N,16] y) {
        a = MatMul(x, w1)
        upper = com.microsoft.Trilu(a)
        y = MatMul(upper, w2)
    }""",
    "constants": """(float[N,16] x, bool[N,16] keep) => (float[N,16] big, float[N,16] ratio, float[N,16] p,
            float[N,16] huge)
        <float large = {30000}, float[1] tiny = {1e-12}, float lowest = {-3.4e38}, float zero = {0}> {
        a = MatMul(x, w1)
        t = Tanh(a)
        big = Mul(t, large)
        nothing = Mul(a, zero)
        padded = Add(nothing, tiny)
        ratio = Div(nothing, padded)
        masked = Where(keep, a, lowest)
        p = Softmax(masked)
        huge = MatMul(x, w_huge)
    }""",
    "filled": """(float[N,16] x) => (float[N,16] y) {
        a = MatMul(x, w1)
        half = Constant<value_float=0.5>()
        b = Mul(a, half)
        shape = Shape(b)
        ones = ConstantOfShape<value=float[1] {1}>(shape)
        c = Add(b, ones)
        y = MatMul(c, w2)
    }""",
    "shared": """(float[N,16] x) => (float[N,16] a, float[N,16] y, float[16,16] e) {
        a = MatMul(x, w1)
        b = MatMul(x, w2)
        c = MatMul(a, w2)
        y = Add(b, c)
        e = Exp(w2)
    }""",
    "norm": """(float[N,2,16,16] x) => (float[N,2,16,16] y)
        <float[2] scale = {1, 2}, float[2] bias = {0, 1}, float[2] mean = {0, 1}, float[2] var = {1, 3}> {
        a = MatMul(x, w1)
        norm = BatchNormalization(a, scale, bias, mean, var)
        y = MatMul(norm, w2)
    }""",
    "power": """(float[N,16] x) => (float[N,16] y) <float exponent = {3}> {
        a = MatMul(x, w1)
        cube = Pow(a, exponent)
        y = MatMul(cube, w2)
    }""",
}
ATTENTION = """(float[N,2,16,16] x, bool[16,16] keep, float[16,16] bias) => (float[N,2,16,16] y) {
    a = MatMul(x, w1)
    masked = Attention(a, a, a, keep)
    biased = Attention(masked, a, a, bias)
    y = MatMul(biased, w2)
}"""
ALSO_AT_OPSET_11 = ["branch", "filled", "norm", "power"]


def build(text: str, opset: int) -> onnx.ModelProto:
    if opset < 12:
        text = text.replace("value_float=0.5", "value=float {0.5}")
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = parser.parse_model(f"{header} graph {text}")
    helper.set_model_props(model, {"author": "a test"})
    random = np.random.default_rng(0)
    read = {name for node in model.graph.node for name in node.input}
    for name in sorted(read & {"w1", "w2", "w3", "w_huge"}):
        values = random.normal(size=(16, 16)) * (1e5 if name == "w_huge" else 0.25)
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    for node in (it for graph in graphs(model.graph) for it in graph.node):
        node.name = node.output[0]
    return shape_inference.infer_shapes(model)


def main() -> None:
    for name, text in GRAPHS.items():
        onnx.save(build(text, 20), f"{name}.onnx")
    for name in ALSO_AT_OPSET_11:
        onnx.save(build(GRAPHS[name], 11), f"{name}_11.onnx")
    onnx.save(build(ATTENTION, 23), "attention.onnx")
    for name in ["external", "in_place"]:
        model = build(GRAPHS["shared"], 20)
        onnx.save(model, f"{name}.onnx", save_as_external_data=True, location=f"{name}.onnx.data")
    # Its names are the ones that new casts would get.
    model = build(GRAPHS["fp32_only"], 20)
    model.graph.node[0].name, model.graph.node[1].name = "x.to_fp16", ""
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "x.cast_fp16"
    onnx.save(model, "taken_names.onnx")


if __name__ == "__main__":
    main()
