"""A batch taken apart into named tensors, and put together again."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .._native import Error

PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)


class Batch:
    """Tensors in dicts, lists, tuples and dataclasses. A trace fixes any other value in it."""

    def __init__(self, batch: Any) -> None:
        self._given = batch
        self._unread: set[Any] = set()
        #: By their paths, such as `batch['labels']`.
        self.tensors: dict[str, torch.Tensor] = {}
        #: All that a trace depends on but the sizes.
        self.facts: dict[str, Hashable] = {}
        _map(batch, "batch", self._note, rebuilds=False)
        self.shapes = tuple(tensor.shape for tensor in self.tensors.values())

    def _note(self, path: str, leaf: Any) -> None:
        if isinstance(leaf, np.ndarray):
            leaf = torch.tensor(np.ascontiguousarray(leaf).reshape(leaf.shape))
        if isinstance(leaf, torch.Tensor):
            self.tensors[path] = leaf
            self.facts[path] = (leaf.dtype, leaf.ndim)
        elif isinstance(leaf, (*PLAIN, np.generic)):
            self.facts[path] = repr(leaf)
        else:
            raise Error(
                f"`{path}` is a {type(leaf).__name__}; a batch holds tensors in dicts, lists and tuples"
            )

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        rebuilt = _map(self._given, "batch", lambda path, leaf: tensors.get(path, leaf), rebuilds=True)
        if type(rebuilt) is dict and any(path not in self.tensors for path in self.facts):
            self._unread = set(rebuilt)
            rebuilt = _Noting(rebuilt, self._unread)
        return rebuilt

    @property
    def unread(self) -> tuple[str, ...]:
        """The paths of the keys that the last user of `with_tensors` did not look at, such as file names."""
        return tuple(f"batch[{key!r}]" for key in self._unread)

    def facts_without(self, unread: tuple[str, ...]) -> dict[str, Hashable]:
        facts = self.facts.items()
        return {path: it for path, it in facts if path in self.tensors or not path.startswith(unread)}


class _Noting(dict[Any, Any]):
    """Takes the keys that are read out of `unread`. Any other use reads them all."""

    def __init__(self, items: dict[Any, Any], unread: set[Any]) -> None:
        super().__init__(items)
        self._unread = unread

    def __getitem__(self, key: Any) -> Any:
        self._unread.discard(key)
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default

    def __iter__(self) -> Iterator[Any]:
        # With this, `**batch` goes through `keys`.
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name not in ("_unread", "get", "__class__"):
            self._unread.clear()
        return super().__getattribute__(name)


def _map(item: Any, path: str, change: Callable[[str, Any], Any], rebuilds: bool) -> Any:
    if isinstance(item, torch.Tensor):
        return change(path, item)
    if isinstance(item, Mapping):
        values = {key: _map(value, f"{path}[{key!r}]", change, rebuilds) for key, value in item.items()}
        if not rebuilds or not hasattr(item, "__setitem__"):
            return values
        # A tokenizer's batch also has its keys as attributes.
        rebuilt: Any = copy.copy(item)
        for key, value in values.items():
            rebuilt[key] = value
        return rebuilt
    if isinstance(item, list | tuple):
        items = [_map(value, f"{path}[{place}]", change, rebuilds) for place, value in enumerate(item)]
        return getattr(type(item), "_make", type(item))(items) if rebuilds else None
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        names = [field.name for field in dataclasses.fields(item) if field.init]
        fields = {name: _map(getattr(item, name), f"{path}.{name}", change, rebuilds) for name in names}
        return dataclasses.replace(item, **fields) if rebuilds else None
    return change(path, item)
