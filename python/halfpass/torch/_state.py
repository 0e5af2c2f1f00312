"""Moves weights and optimizer state between PyTorch and a session."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from .. import _native
from .._events import warn
from .._tensors import to_native
from . import _optimizer
from ._survey import DTYPES, Survey

if TYPE_CHECKING:
    from .._native import _Tensors

_TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}
_VERSION = operator.attrgetter("_version")


def from_native(tensors: _Tensors) -> dict[str, torch.Tensor]:
    def convert(dtype: str, shape: Any, data: Any) -> torch.Tensor:
        if not data.size:
            return torch.empty(shape, dtype=_TORCH_DTYPES[dtype])
        return torch.from_numpy(data).view(_TORCH_DTYPES[dtype]).reshape(shape)

    return {name: convert(*tensor) for name, tensor in tensors.items()}


def write_back(
    survey: Survey,
    optimizer: Optimizer | None,
    names: Iterable[str],
    read: Callable[[str], torch.Tensor | None],
) -> None:
    """Gives these tensors, and the optimizer, the values that `read` has for them."""
    with torch.inference_mode(False), torch.no_grad():
        for name in names:
            master = read(f"{name}.master")
            survey.tensors[name].copy_(read(name) if master is None else master)  # type: ignore[arg-type]
        for group in optimizer.param_groups if optimizer else []:
            for param in group["params"]:
                values = {key: read(f"{survey.names.get(id(param))}.{key}") for key in _optimizer.STATE_KEYS}
                state = {key: value for key, value in values.items() if value is not None}
                if (
                    optimizer
                    and len(state) > 1
                    and all(it.shape == param.shape for key, it in state.items() if key != "step")
                ):
                    _optimizer.write_state(optimizer, group, param, state)


class Mirror:
    """A session, and what it last had in common with PyTorch. The side that wrote a tensor last wins."""

    def __init__(
        self, session: _native.Session, program: _native.Program, optimizer: Optimizer | None
    ) -> None:
        self.session, self._optimizer = session, optimizer
        self.trains = program.trains
        self._shapes = {name: tuple(shape) for name, kind, _, shape in program.variables() if kind != "data"}
        #: The tensors that steps have changed since PyTorch had their values.
        self.ahead: set[str] = set()
        # Those that were just handed to PyTorch, which may change them through `.data` and leave no sign.
        self._lent: set[str] = set()
        self._survey: Survey | None = None
        self._stamps: dict[str, Any] = {}
        self._watched: list[torch.Tensor] = []
        self._quick: Any = None

    def pull(self, survey: Survey) -> None:
        """Takes what PyTorch has changed."""
        if survey is self._survey and not self._lent and self._glance() == self._quick:
            return
        stamps, changed = self._stamp(survey), {}
        for name, tensor in self._held(survey).items():
            is_touched = stamps[name] != self._stamps.get(name)
            # Batch norm's statistics change without a sign, but then its counter shows that something has.
            may_differ = is_touched or name in self._lent or (name not in self.ahead and tensor.ndim == 1)
            if may_differ and self._differs(name, tensor):
                changed[name] = tensor
                if name in self.ahead:
                    warn(
                        f"`{name}` was changed in PyTorch, and that replaces what has been trained since "
                        "the last `sync()`. If the change builds on the old value, call `sync()` before it"
                    )
                    self.ahead.discard(name)
            if f"{name}.step" in self._shapes and self._optimizer:
                if stamps[f"{name}.step"] != self._stamps.get(f"{name}.step") or name in self._lent:
                    changed.update(self._state_changes(name, tensor, self._optimizer))
        self.session.load(to_native(changed))
        self._lent = set()
        self.settle(survey, stamps)

    def push(self, survey: Survey) -> None:
        """Gives PyTorch what steps have changed."""
        self.pull(survey)
        names = [name for name in self._held(survey) if name in self.ahead]
        write_back(survey, self._optimizer, names, self._read)
        self._lent, self.ahead = set(survey.tensors), set()
        self.settle(survey)

    def load_optimizer(self, survey: Survey) -> None:
        """For a new session, whose program came with the weights."""
        for name, tensor in self._held(survey).items():
            if self._optimizer and f"{name}.step" in self._shapes and self._optimizer.state.get(tensor):
                self.session.load(to_native(self._state_changes(name, tensor, self._optimizer)))
        self.settle(survey)

    def known(self, numbers: list[tuple[str, float]]) -> list[tuple[str, float]]:
        """A group that was added since has no variables before its first step."""
        return [(name, value) for name, value in numbers if name in self._shapes]

    def lend(self, names: Iterable[str]) -> None:
        """The next `pull` compares these by value."""
        self._lent.update(names)

    def is_ahead_in(self, other: Survey) -> bool:
        tensors = self._survey.tensors if self._survey else {}
        return any(id(tensors.get(name)) in other.names for name in self.ahead)

    def push_if_renamed(self, survey: Survey) -> None:
        """The session knows tensors by name, and wrapping a module gives them others."""
        old = self._survey
        if old and any(survey.names.get(id(old.tensors.get(name))) != name for name in self.ahead):
            self.push(old)

    @property
    def is_accumulating(self) -> bool:
        count = self._read("accumulated_steps_0")
        return count is not None and bool(count)

    def settle(self, survey: Survey, stamps: dict[str, Any] | None = None) -> None:
        self._survey, self._stamps = survey, stamps or self._stamp(survey)
        self._watched = [it for it in [*survey.tensors.values(), *self._moments()] if not it.is_inference()]
        self._quick = self._glance()

    def _held(self, survey: Survey) -> dict[str, torch.Tensor]:
        return {
            name: tensor for name, tensor in survey.tensors.items() if self._shapes.get(name) == tensor.shape
        }

    def _read(self, name: str) -> torch.Tensor | None:
        return from_native(self.session.get(name))[name] if name in self._shapes else None

    def _differs(self, name: str, tensor: torch.Tensor) -> bool:
        """A half tensor that is its master, rounded, does not replace that master."""
        ours = self._read(f"{name}.master" if f"{name}.master" in self._shapes else name)
        if ours is None:
            return True
        narrower = min(ours.dtype, tensor.dtype, key=lambda dtype: dtype.itemsize)
        return not torch.equal(ours.to(narrower), tensor.detach().cpu().to(narrower))

    def _state_changes(self, name: str, param: torch.Tensor, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        theirs = _optimizer.read_state(optimizer, param)
        keys = [key for key in _optimizer.STATE_KEYS if f"{name}.{key}" in self._shapes]
        values = {f"{name}.{key}": theirs[key] if key in theirs else torch.zeros_like(param) for key in keys}
        return {name: value for name, value in values.items() if self._differs(name, value)}

    def _moments(self, params: Collection[torch.Tensor] | None = None) -> list[torch.Tensor]:
        states = self._optimizer.state if self._optimizer else {}
        chosen = states.values() if params is None else [states.get(param, {}) for param in params]
        return [value for state in chosen for value in state.values() if isinstance(value, torch.Tensor)]

    def _stamp(self, survey: Survey) -> dict[str, Any]:
        def stamp(tensor: torch.Tensor) -> tuple[int, int, int]:
            return id(tensor), tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version

        table = id(self._optimizer and self._optimizer.state)
        states = {
            f"{name}.step": (table, *map(stamp, self._moments([it]))) for name, it in survey.tensors.items()
        }
        return {**states, **{name: stamp(tensor) for name, tensor in survey.tensors.items()}}

    def _glance(self) -> tuple[Any, ...]:
        """This runs in every step."""
        states = self._optimizer.state if self._optimizer else {}
        return (
            id(states) if self._optimizer else 0,
            sum(map(len, states.values())),
            [*map(_VERSION, self._watched)],
        )
