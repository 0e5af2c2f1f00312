"""ProgramDesc, the programs of Paddle 2, which Paddle 3 still has."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core, framework

from .._native import Error
from .._program import Program

SUFFIX = ".pdmodel"


def write(program: Any, path: Path, outputs: Sequence[Any] = (), loss: Any = None) -> str | None:
    """Returns the name of `loss`. Any `outputs` replace the program's own."""
    desc = core.ProgramDesc(program.desc)
    block = desc.block(0)
    # Only Python knows `trainable`.
    for parameter in program.all_parameters():
        if not parameter.trainable:
            block.find_var(parameter.name.encode()).set_stop_gradient(True)
    if outputs:
        _remove(block, "fetch")
        holder = block.var(b"fetch")
        holder.set_type(core.VarDesc.VarType.FETCH_LIST)
        holder.set_persistable(True)
    for column, output in enumerate(outputs):
        op = block.append_op()
        op.set_type("fetch")
        op.set_input("X", [_name(program, output, f"outputs[{column}]")])
        op.set_output("Out", ["fetch"])
        op._set_attr("col", column)
    path.write_bytes(desc.serialize_to_string())
    return None if loss is None else _name(program, loss, "loss")


def _name(program: Any, variable: Any, what: str) -> str:
    # `isinstance` answers by Paddle's current mode.
    name = variable.name if issubclass(type(variable), framework.Variable) else variable
    if not isinstance(name, str):
        raise Error(f"`{what}` is a {type(variable).__name__}; give a variable of the main program")
    if not program.global_block().has_var(name):
        raise Error(f"`{what}` is `{name}`, which the main program lacks; give one of its variables")
    return name


def _remove(block: Any, kind: str) -> None:
    """Drops the `feed` or `fetch` ops, and the variable that holds their values."""
    for index in reversed(range(block.op_size())):
        op = block.op(index)
        if op.type() == kind:
            (holder,) = op.input("X") if kind == "feed" else op.output("Out")
            block._remove_op(index, index + 1)
            block._remove_var(holder.encode())


def read(path: Path, source: Program | None = None) -> tuple[Any, Any, list[Any]]:
    """The program, with the loss and the outputs of the `source` that was written there."""
    desc = core.ProgramDesc(path.read_bytes())
    # With them, an executor takes no other list to fetch.
    for kind in ("feed", "fetch"):
        _remove(desc.block(0), kind)
    # In any other mode, Paddle makes the wrong kind of variables.
    old_ir = getattr(paddle.pir_utils, "OldIrGuard", contextlib.nullcontext)
    with framework._dygraph_guard(None), old_ir():
        program = framework.Program.parse_from_string(desc.serialize_to_string())
    if source is None:
        return program, None, []
    var = program.global_block().var
    return program, None if source.loss is None else var(source.loss), [var(name) for name in source.outputs]


def carry_over(old: Any, new: Any) -> None:
    """Copies what Paddle keeps only in Python."""
    for parameter in old.all_parameters():
        if new.global_block().has_var(parameter.name):
            new.global_block().var(parameter.name).trainable = parameter.trainable
    if hasattr(old, "lr_scheduler"):
        new.lr_scheduler = old.lr_scheduler
        new.lr_var = new.global_block().var(old.lr_scheduler._var_name)
