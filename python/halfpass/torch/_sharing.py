"""Keeps a model's other users from reading weights that are out of date, or changing them unseen."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._events import warn

if TYPE_CHECKING:
    from ._step import Step

_STEPS: weakref.WeakSet[Step] = weakref.WeakSet()


def enrol(step: Step) -> None:
    _watch_optimizers()
    _STEPS.add(step)


def others(step: Step) -> list[Step]:
    return [other for other in _STEPS if other is not step] if len(_STEPS) > 1 else []


@functools.cache
def _watch_optimizers() -> None:
    """A fused optimizer leaves no sign on the parameters that it changes."""

    def note(optimizer: Optimizer, *_: object) -> None:
        for step in list(_STEPS):
            step._note_training_by(optimizer)

    register_optimizer_step_post_hook(note)


class Reminder:
    """Until it is removed, warns whoever saves or copies the model or the optimizer. It outlasts its step."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        self._handles = [it.register_state_dict_pre_hook(self) for it in (model, optimizer) if it is not None]
        self._is_due = True

    def __call__(self, *_: object) -> None:
        # Once is enough. The hook cannot go while torch is calling its hooks.
        if self._is_due:
            self._is_due = False
            warn("PyTorch does not have what the step has trained; call `sync()` on the step first")

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        # A copy gets a hook that does nothing.
        warn("the copy does not have what the step has trained; call `sync()` on the step first")
        return functools.partial, (_nothing,)

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def _nothing(*_: object) -> None:
    pass
