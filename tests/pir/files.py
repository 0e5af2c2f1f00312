"""Load, emulate and run PIR files in Paddle 3."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import static
from paddle.base import core

Json = dict[str, Any]
Tensors = dict[str, np.ndarray]


def load(path: Path) -> static.Program:
    """Loading alone verifies nothing, and a pass manager with no passes does."""
    program = static.Program()
    core.deserialize_pir_program(str(path), program)
    paddle.pir.PassManager().run(program)
    return program


def save(program: static.Program, path: Path) -> None:
    core.serialize_pir_program(program, str(path))


def blocks(node: Json) -> Iterator[Json]:
    """The blocks of a file's `program`, or of an op, with those inside them."""
    for region in node.get("regions", []):
        for block in region["blocks"]:
            yield block
            for op in block["ops"]:
                yield from blocks(op)


def results(op: Json) -> list[Json]:
    return op["O"] if isinstance(op["O"], list) else [op["O"]]


def value_with_id(path: Path, program: static.Program, number: int) -> Any:
    """Loading renumbers values, but keeps the order of ops."""
    top = next(blocks(json.loads(path.read_text())["program"]))
    for op, loaded in zip(top["ops"], program.global_block().ops, strict=True):
        for position, result in enumerate(results(op)):
            if result["%"] == number:
                return loaded.result(position)
    raise KeyError(f"{path} has no value {number}")


def state_names(program: static.Program) -> list[str]:
    keys = {"builtin.parameter": "parameter_name", "pd_op.data": "name"}
    ops = [op for op in program.global_block().ops if op.name() in keys]
    return [op.attrs()[keys[op.name()]] for op in ops if op.result(0).persistable]


def read_state(scope: static.Scope, names: list[str]) -> Tensors:
    return {name: np.array(scope.find_var(name).get_tensor()) for name in names}
