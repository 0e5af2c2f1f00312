"""Has onnx and onnxruntime judge models that were written from others.

Each argument is a JSON object: `original` and `written` are paths, `runs` says whether onnxruntime can run
the latter, and `feed` may name its inputs and `rows` the batch sizes.
With `half_io`, the dtypes of inputs and outputs may differ. Prints a line of JSON for each.
"""

import copy
import json
import sys
from typing import Any

import numpy as np
import onnx
import onnxruntime
from control_flow import graphs
from onnx import helper, numpy_helper, shape_inference
from safetensors.numpy import load_file

BATCH_SIZES = [4, 7]
LENGTHS = {"T": 1000}


def require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(what)


def check_survival(old: onnx.ModelProto, new: onnx.ModelProto, half_io: bool) -> None:
    if half_io:
        old = copy.deepcopy(old)
        for before, after in zip(
            [*old.graph.input, *old.graph.output], [*new.graph.input, *new.graph.output]
        ):
            before.type.tensor_type.elem_type = after.type.tensor_type.elem_type
    for field in ["ir_version", "opset_import", "metadata_props", "producer_name", "functions"]:
        require(getattr(old, field) == getattr(new, field), f"{field} changed")
    for field in ["name", "input", "output"]:
        require(getattr(old.graph, field) == getattr(new.graph, field), f"the graph's {field} changed")
    weights = [[(it.name, list(it.dims)) for it in model.graph.initializer] for model in (old, new)]
    require(weights[0] == weights[1], "the initializers' names or shapes changed")
    names = [node.name for node in new.graph.node]
    require(len(set(names)) == len(names), "node names repeat")
    calls = {node.name for node in old.graph.node if any(it.name == node.op_type for it in old.functions)}
    own = [node.name for node in old.graph.node if node.name not in calls]
    require([name for name in names if name in own] == own, "nodes were lost, renamed or moved")
    for node in old.graph.node:
        if node.domain and node.op_type == "Trilu":
            require(node in new.graph.node, f"{node.name} changed")
    for was, now in zip(graphs(old.graph), graphs(new.graph), strict=True):
        require((was.input, was.output) == (now.input, now.output), f"the body {was.name} changed its types")
    added = [node for node in new.graph.node if node.name not in own and node.name.split("/")[0] not in calls]
    require(all(node.op_type == "Cast" for node in added), "a new node is no cast")
    require(len({(node.input[0], node.attribute[0].i) for node in added}) == len(added), "a cast repeats")


def inputs(model: onnx.ModelProto, feed: str | None, batch: int) -> dict[str, np.ndarray]:
    if feed:
        tensors = load_file(feed)
        return {it.name: tensors[it.name][:batch] for it in model.graph.input}
    random = np.random.default_rng(batch)
    made = {}
    for value in model.graph.input:
        ty = value.type.tensor_type
        values = random.normal(
            size=[axis.dim_value or LENGTHS.get(axis.dim_param, batch) for axis in ty.shape.dim]
        )
        dtype = helper.tensor_dtype_to_np_dtype(ty.elem_type)
        made[value.name] = np.asarray(values > 0 if dtype == np.bool_ else values, dtype)
    return made


def compare(job: dict[str, Any], old: onnx.ModelProto, new: onnx.ModelProto) -> dict[str, Any]:
    """The worst relative L2 error, and the written model's first output on the first batch."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    sessions = [onnxruntime.InferenceSession(job[key], options) for key in ("original", "written")]
    errors, firsts = [], []
    for batch in job.get("rows", BATCH_SIZES):
        feeds = [inputs(model, job.get("feed"), batch) for model in (old, new)]
        before, after = (it.run(None, feed) for it, feed in zip(sessions, feeds))
        firsts.append(after[0].ravel().tolist())
        for wanted, found in zip(before, after, strict=True):
            require(wanted.shape == found.shape and bool(np.isfinite(found).all()), "an output is bad")
            wanted = wanted.astype(np.float64)
            errors.append(float(np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) + 1e-30)))
    return {"error": max(errors), "output": firsts[0]}


def describe(model: onnx.ModelProto) -> dict[str, Any]:
    """The dtypes that each node reads and writes, and each initializer's dtype and first value."""
    graph = shape_inference.infer_shapes(model).graph
    infos = [it for part in graphs(graph) for it in (*part.value_info, *part.input, *part.output)]
    codes = {it.name: it.type.tensor_type.elem_type for it in infos}
    codes |= {it.name: it.data_type for it in graph.initializer}
    dtypes = {name: onnx.TensorProto.DataType.Name(code).lower() for name, code in codes.items()}
    nodes = {
        node.name: " ".join(
            [*(dtypes.get(it, "-") for it in node.input), "->", dtypes.get(node.output[0], "-")]
        )
        for part in graphs(graph)
        for node in part.node
    }
    arrays = {it.name: numpy_helper.to_array(it) for it in graph.initializer}
    weights = {name: [dtypes[name], float(array.flat[0])] for name, array in arrays.items() if array.size}
    io = {it.name: dtypes[it.name] for it in [*graph.input, *graph.output]}
    weight_bytes = sum(it.nbytes for it in arrays.values())
    return {"nodes": nodes, "weights": weights, "io": io, "weight_bytes": weight_bytes}


def judge(job: dict[str, Any]) -> dict[str, Any]:
    old, new = onnx.load(job["original"]), onnx.load(job["written"])
    # onnxruntime puts this node of its own in the standard domain, where ONNX's checker refuses it.
    if all(node.op_type != "SimplifiedLayerNormalization" for node in old.graph.node):
        onnx.checker.check_model(job["written"], full_check=True)
    check_survival(old, new, job["half_io"])
    before, after = (sum(len(graph.node) for graph in graphs(model.graph)) for model in (old, new))
    verdict = describe(new) | {"added": after - before}
    return verdict | compare(job, old, new) if job["runs"] else verdict


def main() -> None:
    for argument in sys.argv[1:]:
        try:
            print(json.dumps(judge(json.loads(argument))))
        except Exception as error:
            print(json.dumps({"fault": f"{type(error).__name__}: {error}"}))


if __name__ == "__main__":
    main()
