"""Train written PIR pairs in Paddle 3: train_pairs.py JOB...

A job is `FOLDER/STEM`: `STEM.json` and `STEM_startup.json`, in a folder like those of tests/data/pir.
`STEM.report.json` gets the losses, the state that each step changed, and the scale.

Paddle's CPU build lacks half kernels. So each half value is held in fp32, and rounded once it is made.
"""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from files import Json, blocks, load, read_state, results, state_names, value_with_id
from paddle import static
from safetensors.numpy import load_file

HALVES = {"0.t_f16": "float16", "0.t_bf16": "bfloat16"}
SCALE = "loss_scaling_0"


def widened(node: Any) -> Any:
    if isinstance(node, list):
        return [widened(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("#") in HALVES:
        return {"#": "0.t_f32"}
    if node.get("#") == "1.a_dtype" and node["D"] in HALVES.values():
        return node | {"D": "float32"}
    return {key: widened(item) for key, item in node.items()}


def cast(source: int, result: Json, dtype: str) -> Json:
    attrs = [{"N": "dtype", "AT": {"#": "1.a_dtype", "D": dtype}}]
    return {"#": "1.cast", "A": attrs, "I": [{"%": source}], "O": [result], "OA": []}


def emulated(op: Json, ids: Iterator[int]) -> Iterator[Json]:
    wide = widened({key: item for key, item in op.items() if key != "regions"})
    yield wide | ({"regions": op["regions"]} if "regions" in op else {})
    # These only pass on what is rounded already.
    if op["#"] in ("p", "1.data", "1.assign_out_", "1.fetch"):
        return
    for half, result in zip(results(op), results(wide)):
        if half["TT"]["#"] == "0.t_dtensor" and (dtype := HALVES.get(half["TT"]["D"][0]["#"])):
            final, exact, rounded = dict(result), next(ids), next(ids)
            result["%"] = exact
            yield cast(exact, half | {"%": rounded}, dtype)
            # A persistable result lives in another scope.
            yield cast(rounded, final, "float32") | {"OA": op["OA"] if len(results(op)) == 1 else []}


def emulate(path: Path) -> Path:
    file, ids = json.loads(path.read_text()), itertools.count(1 << 24)
    for block in list(blocks(file["program"])):
        block["args"] = widened(block["args"])
        block["ops"] = [new for op in block["ops"] for new in emulated(op, ids)]
    target = path.with_suffix(".emulated")
    target.write_text(json.dumps(file))
    return target


def train(job: Path) -> Json:
    folder = job.parent
    paths = [folder / f"{job.name}{end}.json" for end in ("", "_startup")]
    originals = [load(path) for path in paths]
    dtypes = {
        op.result(0).name: op.result(0).dtype
        for op in originals[0].global_block().ops
        if op.name() == "builtin.parameter"
    }
    paths = [emulate(path) for path in paths]
    main, startup = (load(path) for path in paths)
    expected, feed = (
        json.loads((folder / "expected.json").read_text()),
        load_file(folder / "feed.safetensors"),
    )
    loss, names = value_with_id(paths[0], main, expected["loss"]), state_names(main)

    executor, scope, place = static.Executor(paddle.CPUPlace()), static.Scope(), paddle.CPUPlace()
    executor.run(startup, scope=scope)
    for name, value in load_file(folder / "init.safetensors").items():
        if f"{name}.master" in names:
            scope.find_var(f"{name}.master").get_tensor().set(value, place)
            with paddle.base.dygraph.guard():
                value = paddle.to_tensor(value).astype(dtypes[name]).astype("float32").numpy()
        scope.find_var(name).get_tensor().set(value, place)
    report: Json = {"losses": [], "changed": [], "scales": []}
    size = expected["batch"]
    for step in range(expected["steps"]):
        before = read_state(scope, names)
        batch = {name: rows[step * size :][:size] for name, rows in feed.items()}
        report["losses"].append(executor.run(main, batch, [loss], scope=scope)[0].item())
        after = read_state(scope, names)
        report["changed"].append(
            sorted(name for name in names if not np.array_equal(before[name], after[name]))
        )
        report["scales"] += after.get(SCALE, np.zeros(0)).tolist()
    return report


if __name__ == "__main__":
    paddle.enable_static()
    for argument in map(Path, sys.argv[1:]):
        print(argument, file=sys.stderr)
        argument.with_suffix(".report.json").write_text(json.dumps(train(argument)))
