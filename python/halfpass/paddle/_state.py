"""Reads a Layer, a `state_dict` or a `.pdparams`, and converts between Paddle's arrays and ours."""

from __future__ import annotations

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle.base import framework

from .._native import Error
from .._options import Path
from .._program import Program, Variable
from .._tensors import Array, widen_bf16

_NAME_TABLE = "StructuredToParameterName@@"
_MOST_NAMED = 5
_HALVES = ("fp16", "bf16", "float16", "uint16")


@dataclasses.dataclass(frozen=True)
class State:
    values: dict[str, Any]
    #: By key, the name that Paddle generated in the process that made the tensor, where that is known.
    names: dict[str, str]


def read_state(source: Any) -> State:
    if isinstance(source, paddle.nn.Layer):
        source = source.state_dict()
    elif isinstance(source, str | os.PathLike):
        source = unpickle(source)
    if not isinstance(source, Mapping):
        raise Error(f"this is a {type(source).__name__}; give a Layer, a `state_dict` or a `.pdparams` file")
    values = {key: value for key, value in source.items() if key != _NAME_TABLE}
    names = {key: it.name for key, it in values.items() if isinstance(it, paddle.Tensor) or is_symbolic(it)}
    return State(values, names | dict(source.get(_NAME_TABLE, {})))


def unpickle(path: Path) -> Any:
    name = os.fspath(path)
    if not os.path.isfile(name):
        raise Error(f"{name}: there is no such file")
    try:
        loaded = paddle.load(name, return_numpy=True, keep_name_table=True)
    except Exception as error:  # A damaged pickle can raise anything.
        fix = "give a file from `paddle.save`, or read others with `halfpass.read_tensors`"
        raise Error(f"{name}: Paddle cannot read it ({type(error).__name__}: {error}); {fix}") from error
    if not isinstance(loaded, Mapping):
        raise Error(f"{name}: it holds a {type(loaded).__name__}; give a saved `state_dict`")
    return loaded


def is_symbolic(value: object) -> bool:
    """Whether it belongs to a static program. Paddle lets a tensor pass for a `Variable` in `isinstance`."""
    return issubclass(type(value), framework.Variable | paddle.pir.Value)


def _raw(key: str, value: Any) -> Array:
    if is_symbolic(value):
        raise Error(f"`{key}` is in a static program, and holds no value; get that with `to_state_dict`")
    if isinstance(value, Mapping):
        raise Error(f"`{key}` holds a mapping, and no tensor; give the model's own `state_dict`")
    return np.array(value.numpy() if isinstance(value, paddle.Tensor) else value)


def array_of(key: str, value: Any) -> Array:
    """A copy, in at least fp32 if it is floating."""
    array = _raw(key, value)
    # That is how Paddle hands bf16 to NumPy.
    if array.dtype == np.uint16:
        return widen_bf16(array)
    if array.dtype.name in ("float16", "bfloat16"):
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise Error(f"`{key}` is a {type(value).__name__}, and must be a tensor of real numbers")
    return array


def stored_as(array: Array, dtype: str) -> Array:
    """As Paddle takes it from NumPy. It rounds to nearest even, which Paddle 2's own cast does not."""
    if dtype == "bf16":
        bits = array.astype(np.float32).reshape(-1).view(np.uint32)
        rounded = np.where(np.isnan(array).reshape(-1), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return rounded.astype(np.uint16).reshape(array.shape)
    with np.errstate(over="ignore"):
        return array.astype(dtype.replace("fp", "float"), order="C")


def persistables(program: Program) -> dict[str, Variable]:
    return program.params | program.state


def masters_of(program: Program) -> dict[str, str]:
    """By half weight. A program that was read again has no report, and then only the names tell."""
    if program.report is not None:
        return dict(program.report.masters)
    return _masters_by_name({name: it.dtype for name, it in persistables(program).items()})


def _masters_by_name(dtypes: Mapping[str, str]) -> dict[str, str]:
    matches = (re.fullmatch(r"(.+?)(\.master|_fp32_master)(_\d+)?", name) for name in dtypes)
    pairs = ((match[1], match[0]) for match in matches if match)
    return {name: master for name, master in pairs if dtypes.get(name) in _HALVES}


def weights_of(source: Any) -> dict[str, Array]:
    """The values of a halfpass program, or of a state by the names of variables, from their masters."""
    if isinstance(source, Program):
        weights, masters = source.weights, masters_of(source)
    else:
        weights = {name: _raw(name, value) for name, value in read_state(source).values.items()}
        masters = _masters_by_name({name: value.dtype.name for name, value in weights.items()})
    for name, master in masters.items():
        if master in weights:
            weights[name] = weights.pop(master)
    return {name: array_of(name, value) for name, value in weights.items()}


def idle(program: Program) -> set[str]:
    """The persistables that main only declares, such as the flat copy of a recurrent layer's weights."""
    words = Counter(re.split(r"[\s,:=()\[\]]+", str(program).rpartition("main:\n")[2]))
    return {name for name in persistables(program) if words[name] == 1}


def named(names: Iterable[object]) -> str:
    quoted = [f"`{name}`" for name in names]
    rest = len(quoted) - _MOST_NAMED
    return ", ".join(quoted[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
