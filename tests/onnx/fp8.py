"""`fp8.py write` writes models and their data, and `fp8.py CASE...` has onnxruntime run CASE.fp8.onnx.

That prints a line of JSON for each: its first output, that of the original, and the initializers' types.
"""

import json
import sys

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from safetensors.numpy import load_file, save_file

MODELS = {
    # onnxruntime may drop a ReLU that comes before a quantiser. The IR version is too old for fp8.
    "relu": """<ir_version: 8, opset_import: ["": 21]> relu (float[N, 16] x) => (float[N, 16] y) {
        a = MatMul(x, w0)  b = Relu(a)  c = Gemm<transB = 1, alpha = 0.5>(b, w1, bias)  d = Relu(c)
        turned = Transpose(w2)  e = MatMul(d, turned)  y = MatMul(e, w1)
    }""",
    # Each of these nodes is written otherwise in opset 21.
    "old": """<ir_version: 6, opset_import: ["": 11]> old (float[N, 16] x) => (float[N, 1, 8] y) {
        a = MatMul(x, w0)  b = Unsqueeze<axes = [1]>(a)  p, q = Split<axis = 2>(b)  c = Concat<axis = 1>(p, q)
        d = Softmax<axis = 1>(c)  e = Flatten(d)  doubled = Add(w1, w1)  f = MatMul(e, doubled)
        g = Unsqueeze<axes = [1]>(f)  r, s = Split<axis = 2, split = [8, 8]>(g)  h = Concat<axis = 1>(r, s)
        i = ReduceMean<axes = [1]>(h)  j = ReduceSum<axes = [1]>(h)  y = Add(i, j)
    }""",
}


def write():
    random = np.random.default_rng(0)
    for name, text in MODELS.items():
        model = onnx.parser.parse_model(text)
        for weight in sorted(
            {it for node in model.graph.node for it in node.input} & {"w0", "w1", "w2", "bias"}
        ):
            values = random.normal(0, 0.3, 16 if weight == "bias" else (16, 16)).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, weight))
        onnx.save(model, f"{name}.onnx")
        save_file({"x": random.standard_normal((32, 16), np.float32)}, f"{name}.safetensors")


def first_output(path, feed):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {it.name: feed[it.name] for it in session.get_inputs()})[0].ravel().tolist()


def judge(case):
    feed, model = load_file(f"{case}.safetensors"), onnx.load(f"{case}.fp8.onnx")
    onnx.checker.check_model(model, full_check=True)
    types = {
        it.name: onnx.TensorProto.DataType.Name(it.data_type) for it in model.graph.initializer if it.dims
    }
    outputs = {key: first_output(f"{case}{part}.onnx", feed) for key, part in [("fp8", ".fp8"), ("fp32", "")]}
    print(json.dumps(outputs | {"types": types}))


if sys.argv[1:] == ["write"]:
    write()
else:
    for case in sys.argv[1:]:
        judge(case)
