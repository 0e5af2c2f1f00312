"""A program with its state on a device."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from . import _native
from ._events import Events, warn
from ._options import DeviceOptions, Path, count, listed, to_flags
from ._program import Program, native_of
from ._tensors import Array, Data, Tensors, from_native, to_data, to_native

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._native import _Step, _Tensors


@dataclasses.dataclass(slots=True)
class StepResult:
    """What one step did."""

    #: Its number, from 0.
    step: int
    #: The unscaled loss, before the update; NaN if the program has none.
    loss: float
    #: The loss scale after the step; 1 if there is none.
    loss_scale: float
    #: A gradient was not finite, so nothing changed but the loss scale.
    skipped: bool
    #: The optimizer ran. It does not in a step that is skipped, or that only accumulates.
    updated: bool
    #: The gradients that caused a skip.
    non_finite: list[str]
    #: The learning rate; of the first group, if there are several.
    lr: float | None
    #: The norm of the unscaled gradients before clipping, in a step that clips.
    grad_norm: float | None
    #: The variables in `fetch`, or what a PyTorch loss function returns beside the loss.
    outputs: dict[str, Any]


def result_of(step: _Step, convert: Callable[[_Tensors], dict[str, Any]]) -> StepResult:
    number, loss, scale, skipped, updated, non_finite, lr, grad_norm, fetched = step
    loss, scale = float("nan") if loss is None else loss, 1.0 if scale is None else scale
    return StepResult(number, loss, scale, skipped, updated, non_finite, lr, grad_norm, convert(fetched))


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """How a program does on a data set."""

    #: The loss that one batch of all the rows would give.
    loss: float | None
    #: For a classifier, the share of labels that it predicts.
    accuracy: float | None
    rows: int


class Session:
    """Runs a program: trains it step by step, evaluates it, and reads and writes its state.

    Each step returns the variables in `fetch`. With `resume`, it goes on from that checkpoint, with its seed.
    Threads may share a session, and take turns.
    """

    def __init__(
        self,
        program: Program,
        *,
        fetch: str | Iterable[str] | None = None,
        resume: Path | None = None,
        **options: Unpack[DeviceOptions],
    ) -> None:
        checkpoint, flags = None if resume is None else _native.Checkpoint(resume), to_flags(options)[0]
        with native_of(program) as native:
            self._native = _native.Session(native, flags, listed(fetch), checkpoint)
        if native.is_data_parallel:
            warn("the program is for several ranks, and a session is one; its gradients may be too small")
        self._inputs, self._outputs = set(program.inputs), program.outputs
        self._warn_of_device()

    def _warn_of_device(self) -> None:
        for note in self._native.take_notes():
            warn(note)

    @property
    def steps_done(self) -> int:
        """The number of steps done, counting those before a resume."""
        return self._native.steps_done()

    @property
    def device(self) -> str:
        """`cpu` or `cuda`."""
        return self._native.device()

    def step(self, batch: Tensors) -> StepResult:
        """Runs the main program once. A batch of a new shape takes longer, since it needs a plan."""
        return result_of(self._native.step(None, to_native(batch, self._inputs), Events()), from_native)

    def evaluate(
        self, data: Data, *, batch_size: int | None = None, label_column: str | int | None = None
    ) -> Evaluation:
        """Reads each row once, with running statistics and no dropout, and changes no state."""
        size = None if batch_size is None else count("batch_size", batch_size)
        with Events() as events:
            return Evaluation(*self._native.evaluate(to_data(data, self._inputs, label_column), size, events))

    def predict(self, batch: Tensors, names: str | Iterable[str] | None = None) -> dict[str, Array]:
        """Computes these variables, by default the program's outputs, as `evaluate` would."""
        wanted = self._outputs if names is None else listed(names)
        if not wanted:
            raise _native.Error("the program lists no outputs; give the `names` of the variables to compute")
        values = from_native(self._native.predict(to_native(batch, self._inputs), wanted))
        self._warn_of_device()
        return {name: values[name] for name in wanted}

    def set_lr(self, lr: float) -> None:
        """Sets the learning rate for the steps that follow."""
        self._native.set_lr(lr)

    def load_weights(self, weights: Tensors | Path) -> list[str]:
        """Sets state by name, masters included. Returns the parameters that were not set."""
        is_file = isinstance(weights, str | os.PathLike)
        return self._native.load(_native.read_tensors(weights) if is_file else to_native(weights))  # type: ignore[arg-type]

    def get(self, name: str) -> Array:
        """The value of a parameter or other state. NumPy has no bf16, so that comes as fp32."""
        return from_native(self._native.get(name))[name]

    def state(self) -> dict[str, Array]:
        """Every variable that lasts: half weights, masters, the optimizer's state and all."""
        return from_native(self._native.state())

    def export(self) -> dict[str, Array]:
        """The trained model: its weights in fp32, from their masters, and its statistics."""
        return from_native(self._native.export())

    def save_checkpoint(self, path: Path) -> None:
        """Writes all that `resume` needs, unless training has diverged. A failure leaves the old file."""
        self._native.save_checkpoint(path)
