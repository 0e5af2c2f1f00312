"""Which variable each `state_dict` key stands for.

Paddle numbers its names in the order in which a process creates layers. So those of one model say nothing
about another, even of the same class, and they count only where the tensors themselves bear them out.
"""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from typing import Any

from .._native import Error
from .._program import Program
from .._tensors import Array
from ._state import State, array_of, is_symbolic, named, read_state, unpickle, weights_of

_INFO = ".pdiparams.info"
_BY_HAND = (
    "use the very Layer that the program was made from, and write "
    "`keys = {key: it.name for key, it in layer.state_dict().items()}`"
)


def keys_of(source: Any, program: Program | None = None) -> dict[str, str]:
    """The name of the variable for each `state_dict` key. It never goes by order. `source` is one of:

    - the Layer that was built in the static program;
    - the path of a `jit.save` export that has a `.pdiparams.info`, which Paddle 3 does not write;
    - a Layer, `state_dict` or `.pdparams` that holds the same weights as the exported `program`.
    """
    if isinstance(source, str | os.PathLike) and (prefix := _export_prefix(os.fspath(source))):
        return _from_info(prefix)
    state = read_state(source)
    if any(map(is_symbolic, state.values.values())):
        # Paddle 3 lists a recurrent layer's random state here, and in no dygraph model.
        return {key: name for key, name in state.names.items() if key.split(".")[-1] != "_dropout_state"}
    weights = weights_of(program) if isinstance(program, Program) else {}
    if not weights:
        raise Error(
            "the names in a dygraph model depend on the order in which layers were created, and there are "
            "no weights to check them against; give the Layer that was built in the static program, or an "
            f"export from `halfpass.load` as `program`, or {_BY_HAND}"
        )
    return _from_values(state, weights)


def _export_prefix(path: str) -> str | None:
    for suffix in (_INFO, ".pdiparams", ".pdmodel", ".json"):
        if path.endswith(suffix):
            return path.removesuffix(suffix)
    return path if not os.path.isfile(path) and os.path.isfile(path + ".pdiparams") else None


def _from_info(prefix: str) -> dict[str, str]:
    if not os.path.isfile(prefix + _INFO):
        raise Error(
            f"{prefix + _INFO}: there is no such file, and only that holds an export's keys; call "
            "`keys_of(layer, program)` with a Layer or `.pdparams` that has the exported weights, "
            f"or {_BY_HAND}"
        )
    info = unpickle(prefix + _INFO)
    if not all(isinstance(facts, dict) for facts in info.values()):
        raise Error(f"{prefix + _INFO}: `paddle.jit.save` did not write this; export the model again")
    return {facts["structured_name"]: name for name, facts in info.items() if "structured_name" in facts}


def _from_values(state: State, weights: dict[str, Array]) -> dict[str, str]:
    ours = {name: _digest(value) for name, value in weights.items()}
    theirs = {key: _digest(array_of(key, value)) for key, value in state.values.items()}
    names = set(state.names.values())
    keyed = {name: digest for name, digest in ours.items() if name in names}
    # What has no key must be a constant, and not a weight under another name.
    unkeyed = {weights[name].shape for name in ours if name not in names}
    unplaced = {tuple(it.shape) for key, it in state.values.items() if state.names.get(key) not in ours}
    agrees = all(keyed.get(state.names.get(key, ""), digest) == digest for key, digest in theirs.items())
    if keyed and agrees and not unkeyed & unplaced:
        return dict(state.names)

    variables, holders = defaultdict(list), defaultdict(list)
    for name, digest in ours.items():
        variables[digest].append(name)
    for key, digest in theirs.items():
        holders[digest].append(key)
    if absent := [name for name, digest in ours.items() if digest not in holders]:
        raise Error(
            f"no key holds the program's value of {named(absent)}, so this is not the model that was "
            f"exported, or it has changed since; load the exported weights into it, or {_BY_HAND}"
        )
    for digest, found in variables.items():
        # Tied keys are one tensor.
        if len(found) > 1 or len({state.names.get(key, key) for key in holders[digest]}) > 1:
            raise Error(
                f"{named(holders[digest])} and {named(found)} all hold the same values, and the generated "
                f"names do not fit the program, so nothing tells which is which; {_BY_HAND}"
            )
    return {key: variables[digest][0] for key, digest in theirs.items() if digest in variables}


def _digest(array: Array) -> tuple[object, ...]:
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
