"""PIR, the programs of Paddle 3. Their values have no names, but keep their places in a file."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core

from .. import _native
from .._native import Error
from .._program import Program

SUFFIX = ".json"
_FETCH = "1.fetch"
_Json = dict[str, Any]


def write(program: Any, path: Path, outputs: Sequence[Any] = (), loss: Any = None) -> str | None:
    """Returns the name of `loss`. Any `outputs` replace the program's own."""
    live = program.global_block().ops
    # Paddle would abort the process.
    if any(op.name() == "cf.stack_create" for op in live):
        raise Error(
            "Paddle cannot save the gradient of an `if` or a `while`, so halfpass cannot read it; give the "
            "program as it is before `minimize`, or compute both sides and choose with `paddle.where`"
        )
    core.serialize_pir_program(program, str(path))
    file = json.loads(path.read_bytes())
    top = _top(file)
    saved = list(zip(live, top["ops"], strict=True))

    def find(value: Any, what: str) -> _Json:
        if not isinstance(value, paddle.pir.Value):
            raise Error(f"`{what}` is a {type(value).__name__}; give a value of the main program")
        for op, written in saved:
            for own, result in zip(op.results(), _results(written), strict=True):
                if own.is_same(value):
                    return result
        raise Error(f"`{what}` is no value of the main program; give one that was made in it, not in a copy")

    if outputs:
        results = [find(value, f"outputs[{column}]") for column, value in enumerate(outputs)]
        last = max(result["%"] for op in _nested(top) for result in _results(op))
        top["ops"] = [op for op in top["ops"] if op["#"] != _FETCH]
        top["ops"] += [_fetch(result, column, last + 1 + column) for column, result in enumerate(results)]
        path.write_text(json.dumps(file, sort_keys=True))
    if loss is None or isinstance(loss, str):
        return loss
    number = find(loss, "loss")["%"]
    # A value that is only fetched takes the name that it is fetched by.
    readers = [op for op in _nested(top) if {"%": number} in op.get("I", [])]
    return _name(readers[0]) if [op["#"] for op in readers] == [_FETCH] else f"%{number}"


def read(path: Path, source: Program | None = None) -> tuple[Any, Any, list[Any]]:
    """The program, with the loss and the outputs of the `source` that was written there."""
    file = json.loads(path.read_bytes())
    top = _top(file)
    # An executor would return these whatever it is asked for, and put its own in the same columns.
    fetched = {_name(op): op["I"][0]["%"] for op in top["ops"] if op["#"] == _FETCH}
    top["ops"] = [op for op in top["ops"] if op["#"] != _FETCH]
    path.write_text(json.dumps(file, sort_keys=True))
    program = paddle.pir.Program()
    core.deserialize_pir_program(str(path), program)
    if source is None:
        return program, None, []
    values = {
        result["%"]: value
        for op, written in zip(program.global_block().ops, top["ops"], strict=True)
        for value, result in zip(op.results(), _results(written), strict=True)
    }
    named = {f"%{number}": value for number, value in values.items()}
    named |= {name: values[number] for name, number in fetched.items()}
    loss = source.loss
    if loss is not None and loss not in named:
        # A loss that the rewrite added has lost its name, but the reader can tell it.
        loss = _native.Program.load(path, None, [], [], path)[0].loss
        if loss not in named:
            raise Error(f"PIR cannot mark `{source.loss}` as the loss; give an `optimizer` too")
    return program, None if loss is None else named[loss], [named[name] for name in source.outputs]


def carry_over(old: Any, new: Any) -> None:
    """Copies what Paddle keeps only in Python."""
    if hasattr(old, "lr_scheduler"):
        new.lr_scheduler, new.lr_name = old.lr_scheduler, old.lr_name
        new.lr_var = new.get_parameter_value_by_name(old.lr_name)


def _top(file: _Json) -> _Json:
    return file["program"]["regions"][0]["blocks"][0]


def _nested(block: _Json) -> Iterator[_Json]:
    for op in block["ops"]:
        yield op
        for region in op.get("regions", []):
            for inner in region["blocks"]:
                yield from _nested(inner)


def _results(op: _Json) -> list[_Json]:
    return op["O"] if isinstance(op["O"], list) else [op["O"]]


def _name(fetch: _Json) -> str:
    return next(attr["AT"]["D"] for attr in fetch["A"] if attr["N"] == "name")


def _fetch(result: _Json, column: int, number: int) -> _Json:
    attrs = [
        {"N": "name", "AT": {"#": "0.a_str", "D": f"output_{column}"}},
        {"N": "col", "AT": {"#": "0.a_i32", "D": column}},
    ]
    return {"#": _FETCH, "A": attrs, "I": [{"%": result["%"]}], "O": [result | {"%": number}], "OA": []}
