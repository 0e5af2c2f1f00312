"""What a forward pass leaves behind in Python: in buffers that it assigns, in attributes, lists and dicts."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._events import warn
from .._native import Error
from ._reach import Items, Place
from ._survey import Survey
from ._watch import Watch


class Snapshot:
    """All that a survey reaches, as it is now."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._values = [(place, place.holder.get(place.key)) for place in survey.places]
        self._contents = [(prefix, it, copy.copy(it)) for prefix, it in survey.containers]

    def changes(self) -> list[tuple[Place, Any]]:
        """Each place that holds something else, with what it held."""
        values = list(self._values)
        for prefix, container, before in self._contents:
            if isinstance(container, list):
                added = range(len(before), len(container))
                values += [(Place(f"{prefix}{at}", Items(container), at), None) for at in added]
            else:
                values += [(Place(f"{prefix}{key}", container, key), before.get(key)) for key in container]
        changed = [(place, old) for place, old in values if not _is_same(place.holder.get(place.key), old)]
        return list({(id(place.holder), place.key): (place, old) for place, old in changed}.values())

    def restore(self) -> None:
        """Otherwise the user would be left with the tensors of a trace, which have no values."""
        for _, container, before in self._contents:
            if isinstance(container, list):
                container[:] = before
            else:
                for key in container.keys() - before.keys():
                    del container[key]
                container.update(before)
        for place, old in self._values:
            if place.holder.get(place.key) is not old:
                place.holder[place.key] = old

    def write_buffers(self) -> list[Place]:
        """Turns `self.buffer = new` into a write that export sees, and returns the other changes."""
        tables = {id(module._buffers) for module in self._survey.modules.values()}
        others, writes = [], []
        with torch.no_grad():
            for place, old in self.changes():
                new = place.holder.get(place.key)
                if id(place.holder) in tables and _kind(old) and _kind(old) == _kind(new):
                    writes.append((place, old, new.clone()))
                else:
                    others.append(place)
            for place, old, new in writes:
                place.holder[place.key] = old.copy_(new)
        return others


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, int | float | str) and type(one) is type(other) and one == other)


def _kind(value: Any) -> tuple[Any, ...] | None:
    return (value.dtype, str(value.shape)) if isinstance(value, torch.Tensor) else None


def check_nothing_is_carried(
    survey: Survey, changed: list[Place], watch: Watch, run: Callable[[], Any]
) -> None:
    """Runs the pass again. What the first left for a log, or as a cache of constants, does no harm."""
    # A recurrent layer keeps a list of its own parameters.
    own = {id(it) for module in survey.modules.values() for it in module._parameters.values()}
    stored = {}
    for place in changed:
        value = place.holder.get(place.key)
        is_constant = not any(map(watch.varies, tree_leaves(value)))
        # The same tensor may be read for another reason, as an input is.
        value = tree_map_only(torch.Tensor, lambda it: it if id(it) in own else it.clone(), value)
        if tensors := [it for it in tree_leaves(value) if isinstance(it, torch.Tensor) and id(it) not in own]:
            place.holder[place.key] = value
            stored[place.name] = (tensors, is_constant)
    between, watch.read = Snapshot(survey), set()
    run()
    again = {place.name: old for place, old in between.changes()}
    for name, (tensors, is_constant) in stored.items():
        if watch.read & set(map(id, tensors)) and (name in again or not is_constant):
            raise Error(
                f"the forward pass carries `{name.lstrip('@')}` to the next, which a step can do only for "
                "a buffer of one shape; register one, or pass the tensor in the batch"
            )
    for name in [name for name, old in again.items() if isinstance(old, int | float)][:1]:
        warn(f"each forward pass changes `{name.lstrip('@')}`, which a step will not do; keep it in a buffer")
