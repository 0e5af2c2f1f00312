"""What a trace takes for granted about a model and its loss function, and a quick check of that."""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn

from .._native import Error
from ._batch import PLAIN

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
_OF_MODULE = (
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
)
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Survey:
    """A model's tensors by name, with the Python values that its forward pass may read.

    What the loss function refers to, such as a teacher or a temperature, has a name that starts with `@`.
    """

    def __init__(self, model: nn.Module, loss: Loss, others: list[torch.Tensor]) -> None:
        self.model, self.loss = model, loss
        self.modules: dict[str, nn.Module] = {}
        #: The paths of those that lie in no other.
        self.roots: list[str] = []
        #: A tensor that has several names, as a tied weight does, is here under the first.
        self.tensors: dict[str, torch.Tensor] = {}
        #: By `id`.
        self.names: dict[int, str] = {}
        self.values: dict[str, Hashable] = {}
        self._seen: set[int] = set()
        self._dicts: list[dict[Any, Any]] = []
        self._slots: list[tuple[dict[str, Any], str]] = []
        self._cells: list[types.CellType] = []
        # The names and strings in the code of the loss function.
        self._words: tuple[str, ...] = ()
        self._add_module("", model)
        self._add_value("@loss", loss, depth=3)
        for place, tensor in enumerate(others):
            self._add_tensor(f"@parameter.{place}", tensor)
        self._owners, self._keys = [it[0] for it in self._slots], [it[1] for it in self._slots]
        self._objects, self._numbers = self._look()
        kinds = {name: (it.dtype, it.shape, it.requires_grad) for name, it in self.tensors.items()}
        #: Two surveys with the same facts give the same trace.
        self.facts: dict[str, Hashable] = {**self.values, **kinds}

    def is_current(self) -> bool:
        objects, numbers = self._look()
        return numbers == self._numbers and all(map(operator.is_, objects, self._objects))

    def _look(self) -> tuple[list[Any], list[int]]:
        """This runs in every step, so its loops are left to C."""
        tensors = self.tensors.values()
        objects = [*map(dict.get, self._owners, self._keys), *(cell.cell_contents for cell in self._cells)]
        return objects, [
            *map(len, self._dicts),
            *map(_REQUIRES_GRAD, tensors),
            *map(torch.Tensor.data_ptr, tensors),
        ]

    def _add_module(self, root: str, top: nn.Module) -> None:
        self.roots += [root] * (id(top) not in self._seen)
        for path, module in top.named_modules(prefix=root):
            if id(module) in self._seen:
                continue
            self._seen.add(id(module))
            self.modules[path] = module
            prefix, own = path and f"{path}.", vars(module)
            tables = [own[table] for table in _OF_MODULE]
            self._dicts += [own, *tables]
            self.values[f"{prefix}forward"] = (id(module), id(own.get("forward")), *map(tuple, tables[3:]))
            for table in tables[:3]:
                self._slots += [(table, key) for key in table]
            for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
                self._add_tensor(prefix + name, tensor)
            for name, value in own.items():
                if name != "_is_full_backward_hook" and self._add_value(prefix + name, value, depth=0):
                    self._slots.append((own, name))

    def _add_tensor(self, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is None or id(tensor) in self.names or tensor.dtype not in DTYPES:
            return
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise Error(f"`{name}` has no values yet; load the weights, or run the model once, first")
        if tensor.layout == torch.strided and tensor.grad_fn is None:
            self.tensors[name], self.names[id(tensor)] = tensor, name

    def _add_value(self, name: str, value: Any, depth: int) -> bool:
        """Says whether it is worth watching. `depth` is how many more functions are looked into."""
        if _is_plain(value):
            self.values[name] = repr(value)
        elif isinstance(value, torch.Tensor):
            self._add_tensor(name, value)
            self.values[f"{name}.name"] = self.names.get(id(value))
        elif depth and isinstance(value, nn.Module):
            self._add_module(name, value)
            self.values[f"{name}.id"] = id(value)
        elif depth and id(value) not in self._seen:
            self._seen.add(id(value))
            self._look_into(name, value, depth)
        return bool(depth) or isinstance(value, torch.Tensor) or _is_plain(value)

    def _look_into(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, types.FunctionType):
            self._add_function(value, depth - 1)
        elif isinstance(value, functools.partial):
            for key, part in [("func", value.func), *enumerate(value.args), *value.keywords.items()]:
                self._add_value(f"{name}.{key}", part, depth)
        elif isinstance(value, types.MethodType):
            self._add_value(name, value.__func__, depth)
            self._add_value(f"{name}.self", value.__self__, depth)
        elif not isinstance(value, types.ModuleType | type | torch.optim.Optimizer):
            # Settings often come in a dict or a namespace, of which the function reads a few.
            own = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            self._add_value(name, getattr(type(value), "__call__", None), depth)
            for key in [key for key in self._words if key in own]:
                self._slots.append((own, key))
                self._add_value(f"{name}.{key}", own[key], depth)

    def _add_function(self, function: types.FunctionType, depth: int) -> None:
        steps = list(_instructions(function.__code__))
        words = [it.argval for it in steps if isinstance(it.argval, str)]
        self._words = tuple(dict.fromkeys([*self._words, *words]))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            # A cell is empty until its variable is set.
            with contextlib.suppress(ValueError):
                self._add_value(f"@{name}", cell.cell_contents, depth)
                self._cells.append(cell)
        for name in dict.fromkeys(it.argval for it in steps if it.opname == "LOAD_GLOBAL"):
            self._slots.append((function.__globals__, name))
            self._add_value(f"@{name}", function.__globals__.get(name), depth)
        for place, default in enumerate(function.__defaults__ or ()):
            self._add_value(f"@{function.__name__}.{place}", default, depth)


def _is_plain(value: Any) -> bool:
    return isinstance(value, PLAIN) or (isinstance(value, tuple) and all(map(_is_plain, value)))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def first_change(before: dict[str, Hashable], after: dict[str, Hashable]) -> str | None:
    return next((name for name in {**before, **after} if before.get(name) != after.get(name)), None)
