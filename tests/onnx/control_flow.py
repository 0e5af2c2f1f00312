"""Writes small models with branches, loops and functions, and what onnxruntime computes with them.

    python control_flow.py tests/data/control_flow

`NAME.safetensors` has two batches, which take different branches, with their `y`. For each weight it has
the slope of the mean of `y` squared as that weight is scaled, once for each batch.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser
from safetensors.numpy import save_file

ROWS = 3
SIGN = """total = ReduceSum<keepdims=0>(x)
    zero = Constant<value_float=0.0>()
    positive = Greater(total, zero)"""
# Names that start with `w` are random 4 x 4 weights, stored in the graph that first reads them.
RUNNABLE = {
    # The branch that is not taken makes NaN, and looks up rows that the table lacks.
    "branch": f"""(float[N,5,4] x, int64[N,5] ids) => (float[N,5,4] y) {{
        {SIGN}
        a = MatMul(x, w1)
        picked = If(positive) <
            then_branch = yes () => (float[N,5,4] out) {{
                root = Sqrt(x)
                rows = Gather(w_table, ids)
                both = Add(rows, a)
                scaled = Mul(both, root)
                out = MatMul(scaled, w2)
            }},
            else_branch = no () => (float[N,5,4] out) {{
                turned = Neg(x)
                root = Log(turned)
                scaled = Mul(a, root)
                out = MatMul(scaled, w3)
            }}>
        y = MatMul(picked, w1)
    }}""",
    "loop": f"""(float[N,5,4] x) => (float[N,5,4] y) <int64 one = {{1}}, int64 first = {{0}}> {{
        {SIGN}
        shape = Shape(x)
        length = Gather(shape, one)
        start = Gather<axis=1>(x, first)
        last, states = Loop(length, "", start) <
            body = step (int64 i, bool more, float[N,4] h)
                    => (bool again, float[N,4] next, float[N,4] seen) {{
                again = Identity(more)
                row = Gather<axis=1>(x, i)
                mixed = Gemm(h, w1, row)
                next = If(positive) <
                    then_branch = yes () => (float[N,4] out) {{ out = Tanh(mixed) }},
                    else_branch = no () => (float[N,4] out) {{ out = MatMul(mixed, w2) }}>
                seen = MatMul(next, w3)
            }}>
        y = Transpose<perm=[1, 0, 2]>(states)
    }}""",
    "counter": """(float[N,5,4] x) => (float[N,5,4] y) <int64 from = {7}, bool go = {1}, int64 none = {0}> {
        left, looped = Loop("", go, from, x) <
            body = step (int64 i, bool more, int64 n, float[N,5,4] h)
                    => (bool again, int64 m, float[N,5,4] next) {
                three = Constant<value_int=3>()
                m = Sub(n, three)
                again = Greater(m, none)
                next = Loop(i, more, h) <
                    body = inner (int64 j, bool on, float[N,5,4] g) => (bool still, float[N,5,4] out) {
                        still = Identity(on)
                        product = MatMul(g, w1)
                        out = Tanh(product)
                    }>
            }>
        y = MatMul(looped, w2)
    }""",
    "scan": """(float[N,5,4] x) => (float[N,5,4] y) <int64[1] time = {1}> {
        start = ReduceMean<keepdims=0>(x, time)
        a = MatMul(x, w1)
        last, y = Scan(start, x, a) <
            num_scan_inputs = 2, scan_input_axes = [1, -2], scan_input_directions = [0, 1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = step (float[N,4] h, float[N,4] early, float[N,4] late)
                    => (float[N,4] next, float[N,4] seen) {
                mixed = Gemm(h, w2, early)
                next = Tanh(mixed)
                seen = Mul(next, late)
            }>
    }""",
    # What PyTorch writes for a list that a loop over the batch appends to.
    "sequence": """(float[N,5,4] x) => (float[N,5,4] y) <bool go = {1}> {
        rows = SplitToSequence<keepdims=0>(x)
        count = SequenceLength(rows)
        empty = SequenceEmpty<dtype=1>()
        full = Loop(count, go, empty) <
            body = step (int64 i, bool more, seq(float[5,4]) list) => (bool again, seq(float[5,4]) longer) {
                again = Identity(more)
                row = SequenceAt(rows, i)
                product = MatMul(row, w1)
                longer = SequenceInsert(list, product)
            }>
        y = ConcatFromSequence<axis=0, new_axis=1>(full)
    }""",
    "functions": """(float[N,5,4] x) => (float[N,5,4] y) {
        a = own.Layer<slope=0.5>(x, w1)
        y = own.Twice(a, w2)
    }
    <domain: "own", opset_import: ["" : 20]>
    Layer <slope: float = 0.25> (x, weight) => (y) {
        a = MatMul(x, weight)
        y = LeakyRelu<alpha: float = @slope>(a)
    }
    <domain: "own", opset_import: ["" : 20, "own" : 1]>
    Twice (x, weight) => (y) {
        a = own.Layer(x, weight)
        y = own.Layer(a, weight)
    }""",
}
BLOCKED = {
    "blocked": f"""(float[N,5,4] x) => (float[N,5,4] y, float[N,5,M] z) <int64 most = {{4}}> {{
        {SIGN}
        a = MatMul(x, w1)
        y = Loop(most, positive, a) <
            body = step (int64 i, bool more, float[N,5,4] h) => (bool again, float[N,5,4] next) {{
                again = Identity(more)
                next = MatMul(h, w2)
            }}>
        z = If(positive) <
            then_branch = yes () => (float[N,5,4] out) {{ out = MatMul(a, w3) }},
            else_branch = no () => (float[N,5,8] out) {{ out = Concat<axis=2>(a, a) }}>
        unread = com.microsoft.Trilu(a)
    }}""",
    "unneeded": """(float[N,5,4] x) => (float[N,5,4] y) {
        y = MatMul(x, w1)
        unread = com.microsoft.Trilu(y)
        later = Relu(unread)
    }""",
}


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (it for node in graph.node for it in node.attribute if it.HasField("g")):
        yield from graphs(attribute.g)


def build(text: str) -> onnx.ModelProto:
    header = '<ir_version: 9, opset_import: ["" : 20, "own" : 1, "com.microsoft" : 1]>'
    model = parser.parse_model(f"{header} graph {text}")
    random, stored = np.random.default_rng(0), set()
    for graph in graphs(model.graph):
        for name in sorted({it for node in graph.node for it in node.input if it.startswith("w")} - stored):
            values = random.normal(size=(4, 4)).astype(np.float32) / 2
            graph.initializer.append(numpy_helper.from_array(values, name))
            stored.add(name)
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def predict(model: onnx.ModelProto, feed: dict[str, np.ndarray]) -> np.ndarray:
    """One batch after the other."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    batches = [{it.name: feed[it.name][at : at + ROWS] for it in model.graph.input} for at in (0, ROWS)]
    return np.stack([session.run(["y"], batch)[0] for batch in batches])


def slopes(model: onnx.ModelProto, feed: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    step = 1e-2
    for weight in (it for graph in graphs(model.graph) for it in graph.initializer if it.name[0] == "w"):
        values, losses = numpy_helper.to_array(weight).copy(), []
        for factor in (1 + step, 1 - step, 1):
            weight.raw_data = (values * np.float32(factor)).tobytes()
            losses.append(np.square(predict(model, feed), dtype=np.float64).mean(axis=(1, 2, 3)))
        yield f"slope/{weight.name}", (losses[0] - losses[1]) / (2 * step)


def main(folder: Path) -> None:
    random = np.random.default_rng(1)
    x = random.uniform(0.2, 1.5, size=(2 * ROWS, 5, 4)).astype(np.float32)
    ids = random.integers(0, 4, size=(2 * ROWS, 5))
    x[ROWS:] *= -1
    ids[ROWS:] += 100
    feed = {"x": x, "ids": ids, "label": np.zeros_like(x)}
    save_file(feed, folder / "feed.safetensors")
    for name, text in (RUNNABLE | BLOCKED).items():
        model = build(text)
        onnx.checker.check_model(model, full_check=name in RUNNABLE)
        onnx.save(model, folder / f"{name}.onnx")
        if name in RUNNABLE:
            save_file(
                {"y": predict(model, feed), **dict(slopes(model, feed))}, folder / f"{name}.safetensors"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
