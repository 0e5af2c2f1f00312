"""Watches a forward pass while it is exported, for all that `torch.export` would lose without a word."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.fx.traceback import annotate, preserve_node_meta
from torch.utils._pytree import tree_leaves, tree_map_only

from .._native import Error

#: Keys of a node's `meta["custom"]`.
SOURCE, WITHOUT_AUTOCAST = "halfpass_source", "halfpass_without_autocast"

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
    "<frozen",
    "<eval_with_key>",
)
_IN_PLACE = {f"__i{name}__" for name in "add sub mul truediv floordiv mod pow and or xor".split()} | {
    "__setitem__"
}


# The sizes in a deep convolutional net have about 20.
_MOST_TERMS = 50


def source_of(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The first of these lines that is the user's, as `model.py:12: scores = q @ k`."""
    for frame, line in frames:
        path = frame.f_code.co_filename
        if not path.startswith(_NOT_THE_USERS):
            code = linecache.getline(path, line).strip()
            return f"{os.path.basename(path)}:{line}" + (code and f": {code}")
    return None


def refusal(message: str, source: str | None) -> Error:
    return Error(f"{message}\n    | {source}" if source else message)


class TooIntricate(Exception):
    """A size has become a formula on which PyTorch would spend minutes, as when a model pads by its sizes."""


class Watch(torch.overrides.TorchFunctionMode):
    """Turns `no_grad` into `detach`, notes each call's line, and refuses hidden changes to gradients.

    With `marks_float`, a `.float()` that does nothing in fp32 leaves a mark, for an imitation of autocast.
    """

    def __init__(self, marks_float: bool, inputs: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._marks_float = marks_float
        self._autocast = [True]
        # By `id`. They are kept, so that no other tensor gets the same.
        self._detached: dict[int, torch.Tensor] = {}
        self._draws: dict[int, torch.Tensor] = {}
        self._varying = {id(tensor): tensor for tensor in inputs}
        #: The `id` of each tensor that a call has read.
        self.read: set[int] = set()

    def varies(self, value: Any) -> bool:
        """Whether it is a tensor that depends on the batch's values, on a trained weight or on chance."""
        return id(value) in self._varying or (isinstance(value, torch.Tensor) and value.requires_grad)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """The rewrite stands in for autocast, so that counts as on, and is only noted where it is off."""
        regions = mock.patch.multiple(
            torch.amp.autocast,
            __enter__=lambda region: self._autocast.append(region._enabled),
            __exit__=lambda *_: self._autocast.pop() and None,
        )
        is_on = mock.patch.object(torch, "is_autocast_enabled", lambda *_, **__: self._autocast[-1])
        # It only chooses a kernel, by looking at the mask's values.
        is_causal = mock.patch.object(
            torch.nn.modules.transformer,
            "_detect_is_causal_mask",
            lambda _, hint=None, size=None: hint is True,
        )
        before = _random_states()
        with regions, is_on, is_causal, preserve_node_meta(), self:
            yield
        if _random_states() != before:
            raise Error(
                "the forward pass draws from `random` or `numpy.random`, and every step would get "
                "the same numbers; draw with torch, or in the data loader. In Hugging Face's speech models, "
                "switch `apply_spec_augment` off"
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "_set_grad_enabled":
            # Export would move the region into a graph of its own, and lose its modules.
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        if name == "__get__" and func.__self__.__name__ not in ("data", "T", "mT", "H", "mH", "real"):
            return func(*args, **kwargs)
        if name == "__get__" and func.__self__.__name__ == "data":
            # Export cannot follow it.
            name, func = "detach", torch.Tensor.detach
        source = source_of(traceback.walk_stack(sys._getframe()))
        self._check(name, func, args, kwargs, source)
        if name.strip("_") in ("lt", "gt", "ge") and id(args[0]) in self._draws:
            # LayerDrop asks this in every layer, even if it is off.
            if isinstance(args[1], int | float) and args[1] <= 0:
                return torch.tensor(name.strip("_") != "lt")
        is_float = self._marks_float and name == "float" and args[0].dtype == torch.float32
        with annotate({SOURCE: source, WITHOUT_AUTOCAST: is_float or not self._autocast[-1]}):
            result = self._call(torch.ops.aten.alias.default if is_float else func, args, kwargs)
        if name == "rand":
            self._draws[id(result)] = result
        elif name == "detach" and args[0].requires_grad:
            self._detached[id(result)] = result
        self._follow(name, tree_leaves((args, kwargs)), tree_leaves(result))
        return result

    def _follow(self, name: str, given: list[Any], results: list[Any]) -> None:
        tensors = [it for it in results if isinstance(it, torch.Tensor)]
        takes_only_sizes = not tensors or name.startswith("new_") or name.endswith("_like")
        if not takes_only_sizes or name == "__setitem__":
            self.read.update(map(id, given))
        if "rand" in name or (not takes_only_sizes and any(map(self.varies, given))):
            self._varying.update({id(it): it for it in tensors})
        sizes = [size for it in tensors for size in it.shape if isinstance(size, torch.SymInt)]
        if any(_terms(size.node.expr) > _MOST_TERMS for size in sizes):
            raise TooIntricate

    @staticmethod
    def _call(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            return func(*args, **kwargs)
        originals: dict[int, torch.Tensor] = {}

        def detach(tensor: torch.Tensor) -> torch.Tensor:
            fixed = tensor.detach() if tensor.requires_grad else tensor
            originals[id(fixed)] = tensor
            return fixed

        args, kwargs = tree_map_only(torch.Tensor, detach, (args, kwargs))
        result = func(*args, **kwargs)
        # A call that has nothing to do returns its argument, which keeps its gradient.
        return originals.get(id(result), result)

    def _check(self, name: str, func: Any, args: Any, kwargs: Any, source: str | None) -> None:
        if name == "register_hook":
            raise refusal("a hook on a gradient would not run; remove it", source)
        if name in ("backward", "grad"):
            raise refusal(
                "the loss is built from gradients, and halfpass has none of the second order", source
            )
        is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if name == "__set__" and func.__self__.__name__ == "data":
            raise refusal("assigning to `.data` cannot be traced; use `x + (new - x).detach()`", source)
        if isinstance(kwargs.get("generator"), torch.Generator):
            raise refusal("a step has random numbers of its own; leave out the `generator`", source)
        if name in ("requires_grad_", "detach_") or (
            name == "__set__" and func.__self__.__name__ == "requires_grad"
        ):
            stays = (
                name != "detach_" and [*args[1:], kwargs.get("requires_grad", kwargs.get("mode", True))][0]
            )
            if args[0].requires_grad and not stays:
                raise refusal("a tensor loses its gradient in place; use `x = x.detach()`", source)
            return
        for target in tree_leaves([args[0] if is_in_place and args else None, kwargs.get("out")]):
            if not isinstance(target, torch.Tensor):
                continue
            is_hidden = id(target) in self._detached or id(target._base) in self._detached
            if is_hidden or (target.requires_grad and not torch.is_grad_enabled()):
                raise refusal(
                    f"`{name}` changes a tensor that has a gradient, out of autograd's sight; "
                    "use `x + (new - x).detach()`, or change a parameter between steps, after `sync()`",
                    source,
                )


@functools.lru_cache(maxsize=4096)
def _terms(formula: Any) -> int:
    return 1 + sum(map(_terms, formula.args))


def _random_states() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest


def refuse_custom_gradients(loss: torch.Tensor) -> None:
    """Export keeps the forward pass of an `autograd.Function`, and drops its `backward`."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
        function = getattr(node, "_forward_cls", None)
        if function is None:
            continue
        fix = {
            "CheckpointFunction": "turn gradient checkpointing off, or give it `use_reentrant=False`",
            "BackwardHookFunction": "remove the module's backward hook",
        }.get(function.__name__, "write it with operators and `detach`, as in `x + (x.round() - x).detach()`")
        if function.__name__.startswith("GeneratedBackwardFor_"):
            raise Error(
                f"the custom operator `{function.__name__.partition('_')[2]}` has no translation; "
                'for a mixture of experts from Hugging Face, set `experts_implementation="batched_mm"`'
            )
        code = inspect.unwrap(function.backward).__code__
        raise refusal(
            f"`{function.__name__}` has a `backward` of its own, which halfpass cannot see; {fix}",
            f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}: class {function.__name__}",
        )
