"""Weights between `state_dict` keys, the names of variables, and Paddle's scopes."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle.base import framework

from .._events import warn
from .._native import Error
from .._program import Program, Variable
from .._session import Session
from .._tensors import Array, Tensors
from ._programs import declarations, is_paddles, record_of
from ._state import State, array_of, idle, masters_of, named, persistables, read_state, stored_as, weights_of

_FLOATS = ("fp16", "bf16", "fp32", "fp64")
# Paddle 3's flat copy of a recurrent layer's weights, which has no key and is never filled.
_FLAT_COPY = re.compile(r"(lstm|gru|simple_rnn)_\d+\.w_0")


def from_state_dict(
    program: Any, state: Any, keys: Mapping[str, str] | None = None, *, strict: bool = True
) -> dict[str, Array]:
    """The weights of a Layer, `state_dict` or `.pdparams`, by the names that they have in `program`.

    They suit `Session.load_weights`, `Program.with_weights`, `audit` and `set_weights`. `program` is
    halfpass's or Paddle's. `keys` comes from `keys_of`; only a static program's `state_dict` needs none.
    With `strict=False`, missing and unknown keys are a warning. A wrong shape is always an error.
    """
    program, given = declarations(program), read_state(state)
    variables = persistables(program)
    table = _own_keys(given, variables) if keys is None else _checked(keys)
    weights: dict[str, Array] = {}
    source: dict[str, str] = {}
    for key, value in given.values.items():
        name = table.get(key, "")
        if name not in variables:
            continue
        array = _fitted(key, value, variables[name])
        if name in weights and not np.array_equal(weights[name], array, equal_nan=True):
            raise Error(
                f"`{source[name]}` and `{key}` differ, but the program ties them in `{name}`; leave one out"
            )
        weights[name], source[name] = array, key

    # An export lists only one of the keys of a tied weight.
    used = {given.names[key] for key in source.values() if key in given.names}
    unknown = [key for key in given.values if key not in table and given.names.get(key) not in used]
    masters = masters_of(program)
    covered = {*weights, *masters.values(), *(name for name in masters if masters[name] in weights)}
    keyed = {name: key for key, name in table.items() if name in variables}
    covered |= idle(program) - keyed.keys()
    missing = [keyed.get(name, name) for name in keyed | program.params if name not in covered]
    faults = [f"the state lacks {named(missing)}"] if missing else []
    faults += [f"the program has no place for {named(unknown)}"] if unknown else []
    if not weights:
        raise Error(f"nothing fits: {', and '.join(faults)}; give the state and the `keys` of this model")
    if faults and strict:
        raise Error(f"{', and '.join(faults)}; give this model's state, or `strict=False` to take what fits")
    unset = [name for name in _buffers(program) if name not in covered and name not in keyed]
    faults += [f"nothing sets {named(unset)}"] if unset else []
    if faults:
        warn(", and ".join(faults))
    return weights


def to_state_dict(source: Any, keys: Mapping[str, str], *, scope: Any = None) -> dict[str, Array]:
    """Weights by their keys, for `Layer.set_state_dict` or `paddle.save`; in fp32, from their masters.

    `source` is a session, a halfpass program with weights, a Paddle program whose values are in `scope` (by
    default the global one), or a mapping or `.pdparams` by the names of variables.
    `keys` comes from `keys_of`.
    """
    table = _checked(keys)
    if isinstance(source, Session):
        weights = source.export()
    elif is_paddles(source):
        weights = _from_scope(declarations(source), set(table.values()), _scope(scope))
    else:
        weights = weights_of(source)
    state = {key: array_of(name, weights[name]) for key, name in table.items() if name in weights}
    absent = [key for key in table if key not in state]
    if not state:
        raise Error(f"there is no value for {named(absent)}; set the weights, or give this program's `keys`")
    names = set(table.values())
    unkeyed = [name for name in weights if name not in names and not _FLAT_COPY.fullmatch(name)]
    faults = [f"{named(absent)}, for which there is no value"] if absent else []
    faults += [f"{named(unkeyed)}, for which there is no key"] if unkeyed else []
    if faults:
        warn(f"the `state_dict` lacks {', and '.join(faults)}")
    return state


def set_weights(main: Any, weights: Tensors, *, scope: Any = None, place: Any = None) -> None:
    """Puts weights, by the names of variables, into Paddle's scope, in their dtypes and with their masters.

    Run the startup program first. The defaults are the global scope and Paddle's current device.
    """
    if not is_paddles(main):
        raise Error(
            f"`main` is a {type(main).__name__}; give Paddle's program, or use `Session.load_weights`"
        )
    if not isinstance(weights, Mapping):
        raise Error(f"`weights` is a {type(weights).__name__}; give what `from_state_dict` returns")
    program, scope, record = declarations(main), _scope(scope), record_of(main)
    variables, masters = persistables(program), masters_of(program)
    if unknown := [name for name in weights if name not in variables]:
        raise Error(f"the program has no {named(unknown)}; `from_state_dict` turns keys into its names")
    if record and record.had_startup and (unset := [it for it in program.params if not _has(scope, it)]):
        raise Error(f"the scope lacks {named(unset)}; run the new startup program in it first")
    arrays = {name: _fitted(name, value, variables[name]) for name, value in weights.items()}
    for pair in masters.items():
        for name, partner in (pair, pair[::-1]):
            if name in arrays:
                arrays.setdefault(partner, arrays[name])
    stored = {name: _narrowed(array, variables[name]) for name, array in arrays.items()}
    place = framework._get_paddle_place(paddle.get_device() if place is None else place)
    for name, array in stored.items():
        (scope.find_var(name) or scope.var(name)).get_tensor().set(array, place)


def _own_keys(state: State, variables: Mapping[str, Variable]) -> dict[str, str]:
    """The `state_dict` of a static program has the names of its variables for keys."""
    # Dygraph's generated names may be the program's too, and mean other layers.
    if generated := [key for key in state.values if key in variables and state.names.get(key) == key]:
        raise Error(
            f"{named(generated)}: dygraph numbers such names in the order in which layers were created, so "
            "they may be those of other layers here; give a Layer's `state_dict` with `keys`. The state of a "
            "dygraph optimizer has no other keys, and cannot be loaded"
        )
    table = {key: key for key in state.values if key in variables}
    if not table:
        raise Error(
            f"keys such as `{next(iter(state.values), '')}` are no variables of the program; "
            "give `keys`, from `halfpass.paddle.keys_of`"
        )
    return table


def _checked(keys: Mapping[str, str]) -> Mapping[str, str]:
    if not isinstance(keys, Mapping) or not all(isinstance(name, str) for name in keys.values()):
        raise Error(
            "`keys` must map each key to the name of a variable; get it from `halfpass.paddle.keys_of`"
        )
    return keys


def _fitted(key: str, value: Any, variable: Variable) -> Array:
    array, shape = array_of(key, value), variable.shape
    if array.size == 1 and all(size == 1 for size in shape):
        array = array.reshape(shape)
    fits = len(shape) == array.ndim and all(size in (-1, own) for size, own in zip(shape, array.shape))
    if fits and (array.dtype.kind == "f") == (variable.dtype in _FLOATS):
        return array
    target = "it" if key == variable.name else f"`{variable.name}`"
    raise Error(
        f"`{key}` is {array.dtype}{list(array.shape)}, but the program declares {target} as "
        f"{variable.dtype}{list(shape)}; give this model's weights, or leave that one out"
    )


def _narrowed(array: Array, variable: Variable) -> Array:
    """The rewrite chose the dtype without seeing the values."""
    stored = stored_as(array, variable.dtype)
    if variable.dtype == "fp16" and array.size:
        largest, rounded = np.abs(array).max(), np.abs(stored).max()
        if 0 < largest < math.inf and not 0 < rounded < math.inf:
            raise Error(
                f"the largest value of `{variable.name}` is {largest:g}, which fp16 cannot hold; "
                f'rewrite with `keep_fp32="weight:{variable.name}"`, or in bf16'
            )
    return stored


def _buffers(program: Program) -> list[str]:
    """State that looks like the model's own: an optimizer's is one number, or is named after a parameter."""
    params = program.params

    def serves_parameter(name: str) -> bool:
        return any(name[: mark.start()] in params for mark in re.finditer("[_.@]", name))

    return [
        it.name for it in program.state.values() if math.prod(it.shape) > 1 and not serves_parameter(it.name)
    ]


def _from_scope(program: Program, keyed: set[str], scope: Any) -> dict[str, Any]:
    masters = masters_of(program)
    wanted = (keyed | (program.params.keys() - idle(program))) - set(masters.values())
    sources = {name: masters.get(name, name) for name in persistables(program) if name in wanted}
    if unset := [name for name in sources.values() if not _has(scope, name)]:
        raise Error(f"the scope lacks {named(unset)}; give the `scope` in which the program runs")
    return {name: scope.find_var(source).get_tensor() for name, source in sources.items()}


def _scope(scope: Any) -> Any:
    return paddle.static.global_scope() if scope is None else scope


def _has(scope: Any, name: str) -> bool:
    variable = scope.find_var(name)
    return variable is not None and variable.get_tensor()._is_initialized()
