"""What a trace takes for granted about a model and its loss function, and a quick check of that."""

from __future__ import annotations

import enum
import operator
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import nn

from .._native import Error
from ._batch import PLAIN
from ._reach import Place, is_short, places_in

Loss = Callable[[Any, Any], Any]

DTYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "int32",
    torch.int64: "int64",
    torch.uint8: "uint8",
    torch.bool: "bool",
}
_PARTS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Survey:
    """A model's tensors by name, with the Python values that its forward pass may read.

    What lies outside the model, such as a teacher or a temperature, has a name that starts with `@`.
    """

    def __init__(self, model: nn.Module, loss: Loss, others: list[torch.Tensor]) -> None:
        self.model, self.loss = model, loss
        # Each function that is found may name attributes of what was passed before.
        self._words: set[str] = set()
        known = -1
        while known < len(self._words):
            known = len(self._words)
            self._walk(others)
        self._getters = [(place.holder.get, place.key) for place in self.places]
        self._objects, self._numbers = self._look()
        kinds = {name: (it.dtype, it.shape, it.requires_grad) for name, it in self.tensors.items()}
        #: Two surveys with the same facts give the same trace.
        self.facts: dict[str, Hashable] = {**self._values, **kinds}

    def is_current(self) -> bool:
        objects, numbers = self._look()
        return numbers == self._numbers and all(map(operator.is_, objects, self._objects))

    def _look(self) -> tuple[list[Any], list[int]]:
        """This runs in every step."""
        tensors = self.tensors.values()
        numbers = [
            *map(len, self._sized),
            *map(_REQUIRES_GRAD, tensors),
            *map(torch.Tensor.data_ptr, tensors),
        ]
        return [get(key) for get, key in self._getters], numbers

    def _walk(self, others: list[torch.Tensor]) -> None:
        self.modules: dict[str, nn.Module] = {}
        #: The paths of the modules that lie in no other.
        self.roots: list[str] = []
        #: A tensor that has several names, as a tied weight does, is here under the first.
        self.tensors: dict[str, torch.Tensor] = {}
        #: By `id`.
        self.names: dict[int, str] = {}
        self.places: list[Place] = []
        #: The dicts and lists that a forward pass might add to, each with the start of its items' names.
        self.containers: list[tuple[str, Any]] = []
        self._values: dict[str, Any] = {}
        self._sized: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._pending = [Place("@loss", {0: self.loss}, 0)]
        self._add_module("", self.model)
        for place in self._pending:
            self._add(place)
        for index, tensor in enumerate(others):
            self._add_tensor(f"@parameter.{index}", tensor)

    def _add(self, place: Place) -> None:
        name, value = place.name, place.holder.get(place.key)
        # Two functions may have variables of one name.
        while name in self._values or name in self.tensors or name in self.modules:
            name += "'"
        self.places.append(place)
        if _is_plain(value):
            self._values[name] = repr(value)
        elif isinstance(value, torch.Tensor):
            self._add_tensor(name, value)
            self._values[f"{name}.name"] = self.names.get(id(value))
        elif isinstance(value, nn.Module):
            self._add_module(name, value)
            self._values[f"{name}.id"] = id(value)
        else:
            self._values[name] = value.__code__ if isinstance(value, types.FunctionType) else type(value)
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._add_parts(name, value)

    def _add_parts(self, name: str, value: Any) -> None:
        self._pending += places_in(name, value, self._words)
        if isinstance(value, list | dict) and is_short(value):
            self.containers.append((f"{name}.", value))
            self._sized.append(value)
        elif isinstance(own := getattr(value, "__dict__", None), dict) and not isinstance(
            value, types.ModuleType
        ):
            self.containers.append((f"{name}.", own))

    def _add_module(self, root: str, top: nn.Module) -> None:
        self.roots += [root] * (id(top) not in self._seen)
        for path, module in top.named_modules(prefix=root):
            if id(module) in self._seen:
                continue
            self._seen[id(module)] = self.modules[path] = module
            prefix, own = path and f"{path}.", vars(module)
            self._sized += [own, *(own[table] for table in _PARTS + _HOOKS)]
            self.containers += [(prefix, own), (prefix, own["_buffers"])]
            hooks = [hook for table in _HOOKS for hook in own[table].values()]
            self._values[f"{prefix}hooks"] = (id(module), id(own.get("forward")), *map(id, hooks))
            self.places += [Place(prefix + key, own[table], key) for table in _PARTS for key in own[table]]
            for key, tensor in [*module._parameters.items(), *module._buffers.items()]:
                self._add_tensor(prefix + key, tensor)
            # A library's code may read any of these, and the user's also what it names.
            simple = [key for key, it in own.items() if _is_plain(it) or isinstance(it, torch.Tensor)]
            self._pending += [Place(prefix + key, own, key) for key in simple if key not in self._words]
            self._pending += places_in(path, module, self._words)
            self._pending += [Place(f"{prefix}hook", {0: hook}, 0) for hook in hooks]

    def _add_tensor(self, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is None or id(tensor) in self.names or tensor.dtype not in DTYPES:
            return
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Error(f"`{name}` has no values yet; load the weights, or run the model once, first")
        if tensor.layout == torch.strided and tensor.grad_fn is None:
            self.tensors[name], self.names[id(tensor)] = tensor, name


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, (*PLAIN, np.generic, enum.Enum))


def first_change(before: dict[str, Hashable], after: dict[str, Hashable]) -> str | None:
    return next((name for name in {**before, **after} if before.get(name) != after.get(name)), None)
