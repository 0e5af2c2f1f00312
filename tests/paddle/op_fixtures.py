"""Run the op cases in Paddle 2.6.2, forward and backward, and store what it gives.

Usage: op_fixtures.py FOLDER [GROUP...]. Writes `GROUP.cases.jsonl` and `GROUP.registry.jsonl` for each
`GROUP_cases.py` in GROUPS; the tests read tests/data/ops.
"""

from __future__ import annotations

import importlib
import json
import math
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from op_cases import CASES, Case, Draw
from paddle import static
from paddle.base import core
from paddle.base.proto import framework_pb2 as pb

GROUPS = ["op", "vision", "sequence", "tensor"]
PROTOS = {proto.type: proto for proto in map(pb.OpProto.FromString, core.get_all_op_protos())}
# Outputs whose elements are each runtime's own business.
OPAQUE = {"XShape", "ReserveSpace", "Reserve", "DropoutState", "InnerCache"}
# Inputs that an op updates, where Paddle needs or assumes one variable in both slots.
IN_PLACE = {"LossScaling": "PrevLossScaling", "OutGoodSteps": "InGoodSteps", "OutBadSteps": "InBadSteps"}
# Odd 64ths are no whole numbers, where functions have their kinks, and bf16 holds those below 4.
GRID = np.arange(-255, 256, 2) / 64

Slots = dict[str, list[str]]


class Source:
    """Draws inputs that depend on the case alone, and repeat no value until the grid is used up."""

    def __init__(self, case: Case) -> None:
        self.random = np.random.RandomState(zlib.crc32(repr((case.op, case.attrs)).encode()))
        self.unused = list(self.random.permutation(GRID))

    def tensor(self, spec: Any) -> np.ndarray:
        if isinstance(spec, np.ndarray):
            return spec.copy()
        draw = spec if isinstance(spec, Draw) else Draw(tuple(spec))
        count = math.prod(draw.shape)
        values = [value for value in self.unused if draw.low < value < draw.high][:count]
        self.unused = [value for value in self.unused if value not in values]
        values += list(self.random.choice(GRID[(draw.low < GRID) & (GRID < draw.high)], count - len(values)))
        return np.array(values, "float32").reshape(draw.shape)


def encode(value: np.ndarray) -> list[Any]:
    """Dtype, shape and elements, with inf and NaN as text."""
    elements: list[Any] = value.ravel().tolist()
    if value.dtype.kind == "f":
        elements = [float(f"{x:.7g}") if math.isfinite(x) else str(x) for x in elements]
    elif value.dtype.kind == "b":
        elements = [int(x) for x in elements]
    return [value.dtype.name, list(value.shape), elements]


def output_slots(case: Case, inputs: Slots) -> Slots:
    outputs = {}
    for slot in PROTOS[case.op].outputs:
        updated = IN_PLACE.get(slot.name, slot.name.removesuffix("Out"))
        if case.op == "update_loss_scaling" and slot.name == "Out":
            updated = "X"
        if case.op == "average_accumulates":
            updated = slot.name.replace("out_", "in_")
        if case.op == "coalesce_tensor" and slot.name == "Output":
            updated = "Input"
        if updated in inputs:
            outputs[slot.name] = inputs[updated]
        elif slot.name != "MasterParamOut":
            outputs[slot.name] = [f"{slot.name}.{place}" for place in range(case.counts.get(slot.name, 1))]
    return outputs


def execute(program: static.Program, feed: dict[str, np.ndarray], names: list[str]) -> dict[str, np.ndarray]:
    scope = static.Scope()
    for name, value in feed.items():
        scope.var(name).get_tensor().set(value, paddle.CPUPlace())
    results = static.Executor(paddle.CPUPlace()).run(program.clone(), fetch_list=names, scope=scope)
    # An empty tensor may come back as None.
    shapes = [program.global_block().var(name).shape for name in names]
    return {
        name: np.zeros(shape, "float32") if result is None and 0 in shape else result
        for name, shape, result in zip(names, shapes, results)
    }


def declare(block: Any, name: str, value: np.ndarray) -> None:
    block.create_var(name=name, shape=value.shape, dtype=value.dtype, persistable=True)


def append_backward(block: Any, forward: Any) -> list[Any]:
    """Paddle's backward ops, with only the attributes that its registry declares."""
    declared = {attr.name for attr in PROTOS[forward.type].attrs}
    ops = core.get_grad_op_desc(forward.desc, set(), [])[0]
    for op in ops:
        desc = block.desc.append_op()
        desc.copy_from(op)
        for name in set(desc.attr_names()) - declared if op.type().endswith("_grad") else ():
            desc.remove_attr(name)
        for name in desc.output_arg_names():
            block.desc.var(name.encode())
        desc.infer_var_type(block.desc)
        desc.infer_shape(block.desc)
    block._sync_with_cpp()
    return list(ops)


def filled(slots: Slots) -> list[str]:
    return sorted(slot for slot, names in slots.items() if names)


def run(case: Case) -> dict[str, Any]:
    source, program = Source(case), static.Program()
    block = program.global_block()
    feed: dict[str, np.ndarray] = {}
    inputs: Slots = {}
    for slot, specs in case.inputs.items():
        tensors = [source.tensor(spec) for spec in (specs if isinstance(specs, list) else [specs])]
        inputs[slot] = [f"{slot}.{place}" for place in range(len(tensors))]
        feed.update(zip(inputs[slot], tensors))
    outputs = output_slots(case, inputs)
    for name, value in feed.items():
        declare(block, name, value)
    for name in {name for names in outputs.values() for name in names} - feed.keys():
        block.create_var(name=name)
    forward = block.append_op(type=case.op, inputs=inputs, outputs=outputs, attrs=dict(case.attrs))
    defined = {slot: names for slot, names in outputs.items() if slot not in {*OPAQUE, *case.undefined}}
    values = execute(program, feed, [name for names in defined.values() for name in names])

    record: dict[str, Any] = {"op": case.op, "attrs": case.attrs, "smooth": case.smooth}
    record["inputs"] = {slot: [encode(feed[name]) for name in names] for slot, names in inputs.items()}
    record["slots"] = {slot: len(names) for slot, names in outputs.items()}
    record["outputs"] = {slot: [encode(values[name]) for name in names] for slot, names in defined.items()}
    floating = [name for name, value in feed.items() if value.dtype.kind == "f"]
    if not core.has_non_empty_grad_op_maker(case.op) or not floating:
        return record
    if any(value.dtype.kind != "f" for name, value in values.items() if name != "Mask.0"):
        return record

    record["seeds"] = {}
    wanted = {
        name for op in core.get_grad_op_desc(forward.desc, set(), [])[0] for name in op.input_arg_names()
    }
    for slot, names in defined.items():
        for name in (name for name in names if f"{name}@GRAD" in wanted):
            feed[f"{name}@GRAD"] = seed = source.tensor(values[name].shape).astype(values[name].dtype)
            declare(block, f"{name}@GRAD", seed)
            record["seeds"].setdefault(slot, []).append(encode(seed))
    if not case.backward:
        return record
    ops = append_backward(block, forward)
    names = [name for op in ops for name in op.output_arg_names()]
    grads = execute(program, feed, names)
    record["backward"] = [[op.type(), filled(op.inputs()), filled(op.outputs())] for op in ops]
    record["grads"] = {
        slot: [encode(grads[f"{name}@GRAD"]) for name in names]
        for slot, names in inputs.items()
        if f"{names[0]}@GRAD" in grads
    }
    return record


WITHOUT_CASES = {
    "range",
    "c_allreduce_max",
    "c_allreduce_min",
    "c_allreduce_sum",
    "c_broadcast",
    "c_comm_init",
    "c_sync_calc_stream",
    "c_sync_comm_stream",
    "c_wait_comm",
    "c_wait_compute",
    "conditional_block",
}


def describe(kind: str) -> dict[str, Any]:
    """Slots with whether they are lists and optional; attributes with their types and defaults; extras."""
    proto, defaults = PROTOS[kind], core.get_op_attrs_default_value(kind.encode())
    ours = [
        attr for attr in proto.attrs if not attr.name.startswith("op_") and attr.name != "with_quant_attr"
    ]
    return {
        "op": kind,
        "inputs": {slot.name: [slot.duplicable, slot.dispensable] for slot in proto.inputs},
        "outputs": {slot.name: [slot.duplicable, slot.dispensable] for slot in proto.outputs},
        "attrs": {attr.name: [pb.AttrType.Name(attr.type), defaults.get(attr.name)] for attr in ours},
        "extras": dict(sorted(core.get_op_extra_attrs(kind).items())),
    }


def write(path: Path, records: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))


def store(folder: Path, group: str) -> None:
    CASES.clear()
    module = importlib.import_module(f"{group}_cases")
    for family in module.FAMILIES:
        family()
    records = []
    for case in CASES:
        try:
            records.append(run(case))
        except Exception as error:
            raise SystemExit(f"Paddle cannot run {case}: {error}") from error
    write(folder / f"{group}.cases.jsonl", records)
    others = WITHOUT_CASES if group == "op" else getattr(module, "WITHOUT_CASES", set())
    kinds = sorted({case.op for case in CASES} | others)
    write(folder / f"{group}.registry.jsonl", [describe(kind) for kind in kinds])


def main() -> None:
    paddle.enable_static()
    for group in sys.argv[2:] or GROUPS:
        store(Path(sys.argv[1]), group)


if __name__ == "__main__":
    main()
