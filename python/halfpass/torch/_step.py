"""A training step of a PyTorch model, run by halfpass."""

from __future__ import annotations

import dataclasses
import json
import os
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _native
from .._events import Events, warn
from .._native import Error
from .._options import AmpOptions, DeviceOptions, Path, UpdateOptions, to_flags
from .._program import RewriteReport
from .._session import StepResult, result_of
from .._tensors import to_native
from . import _optimizer
from ._batch import Batch
from ._state import Mirror, from_native, write_back
from ._survey import Loss, Survey, first_change
from ._trace import Trace

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .._native import _Tensors

# A model that has been traced this often is probably being traced for every batch.
_MANY_TRACES = 8
_MOST_TRACES = 32


class CompileOptions(AmpOptions, UpdateOptions, DeviceOptions, total=False):
    """The flags of `halfpass run` that suit a model which has its own loss and optimizer."""


def compile(
    model: nn.Module, optimizer: Optimizer | None, loss: Loss, **options: Unpack[CompileOptions]
) -> Step:
    """Returns a step that is `loss(model, batch).backward()` and `optimizer.step()` in mixed precision.

    `loss` returns one number, or a dict with that as `loss` and any other tensors that you want to see.
    `dtype` is bf16 by default, and fp32 rewrites nothing. With no optimizer, the step can only evaluate.
    The model is traced when the first batch comes.
    """
    return Step(model, optimizer, loss, **options)


@dataclasses.dataclass
class _Traced:
    trace: Trace
    evaluates: bool
    model_facts: dict[str, Hashable]
    batch_facts: dict[str, Hashable]
    #: The groups that `template` updates, and the session that it is known to suit.
    groups: str = ""
    template: _native.Template | None = None
    mirror: Mirror | None = None


class Step:
    """Call it with a batch to train. It has its own copy of the weights until `sync`. `compile` makes one."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None, loss: Loss, **options: Unpack[CompileOptions]
    ) -> None:
        check_model(model, loss)
        if optimizer is not None:
            _optimizer.check(optimizer)
        if unknown := options.keys() - CompileOptions.__annotations__.keys():
            known = ", ".join(CompileOptions.__annotations__)
            raise Error(
                f"`compile` has no option `{min(unknown)}`; beside the optimizer's own, there are {known}"
            )
        given: dict[str, Any] = {**options, "dtype": options.get("dtype") or "bf16"}
        self._device = {name: given.pop(name, None) for name in DeviceOptions.__annotations__}
        flags, policy = to_flags(given)
        self._pipeline = _native.Pipeline(flags, policy)
        # fp32 has nothing to do, unless it is to widen a half model or to scale the loss.
        self._is_plain = {"--dtype=fp32", "--dtype=float32"} & {it.lower() for it in flags} and not given.get(
            "loss_scale"
        )
        self._model, self._optimizer, self._loss = model, optimizer, loss
        self._survey: Survey | None = None
        self._settings: list[Any] = []
        self._groups, self._trained = "[]", set[str]()
        self._traced: list[_Traced] = []
        self._mirror: Mirror | None = None
        self._rates: list[tuple[str, float]] = []
        self._resumed: _native.Checkpoint | None = None
        self._reminder: weakref.finalize[Any, Any] | None = None
        #: What the rewrite did, once there has been a step.
        self.report: RewriteReport | None = None
        #: How often the model has been traced.
        self.traces = 0

    @property
    def steps_done(self) -> int:
        """The number of steps done, counting those before a resume."""
        if self._resumed:
            return self._resumed.step
        return self._mirror.session.steps_done() if self._mirror else 0

    def __call__(self, batch: Any) -> StepResult:
        """One step: forward, backward and, unless it is skipped or only accumulates, the update."""
        if self._optimizer is None:
            raise Error("a step with no optimizer can only `evaluate`")
        result = self._run(Batch(batch), evaluates=False)
        # A scheduler looks at this to see that it comes after the optimizer.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        return result

    def evaluate(self, batch: Any) -> StepResult:
        """The loss and other results with the model in eval mode. It trains nothing, and needs no `sync`."""
        return self._run(Batch(batch), evaluates=True)

    def sync(self) -> None:
        """Gives PyTorch the weights from their masters, the buffers and the optimizer's state."""
        self._forget_reminder()
        if self._mirror:
            self._mirror.push(self._look())

    def save(self, path: Path) -> None:
        """Writes a checkpoint: weights, optimizer state, rates, the loss scale and accumulated gradients."""
        if not self._mirror or not self._mirror.trains:
            raise Error("there is nothing to save before the first step")
        self._bring_up_to_date(self._mirror, self._look())
        self._mirror.session.save_checkpoint(path)

    def resume(self, path: Path) -> None:
        """Goes on from a checkpoint, whose values the model and the optimizer get at once."""
        checkpoint, saved, survey = (
            _native.Checkpoint(path),
            from_native(_native.read_tensors(path)),
            self._look(),
        )
        groups = len(self._optimizer.param_groups) if self._optimizer else 0
        wanted = {name: tensor.shape for name, tensor in survey.tensors.items()}
        wanted.update({f"@group.{index}.lr": torch.Size([1]) for index in range(groups)})
        if name := next(
            (it for it, shape in wanted.items() if it not in saved or saved[it].shape != shape), None
        ):
            raise Error(
                f"{os.fspath(path)}: this is a checkpoint of another model or optimizer: it lacks `{name}` "
                f"of the shape {list(wanted[name])}"
            )
        self._forget_reminder()
        write_back(survey, self._optimizer, survey.tensors, saved.get)
        if self._optimizer:
            _optimizer.set_rates(self._optimizer, saved)
        self._mirror, self._resumed = None, checkpoint

    def _run(self, batch: Batch, evaluates: bool) -> StepResult:
        survey = self._look()
        traced = self._find(survey, batch, evaluates) or self._trace(survey, batch, evaluates)
        survey = self._survey or survey
        graph, groups = traced.trace.graph, "[]" if evaluates else self._groups
        tensors = to_native({name: batch.tensors[name] for name in graph.inputs})
        if traced.template is None or traced.groups != groups:
            has_half = any(it.dtype in (torch.float16, torch.bfloat16) for it in survey.tensors.values())
            pipeline = self._pipeline.only(not evaluates, has_half or not self._is_plain)
            layout = graph.to_json(survey, self._trained)
            traced.template, traced.groups = (
                _native.Template(layout, groups, graph.constants, pipeline),
                groups,
            )
            traced.mirror = None
        mirror = self._mirror
        if mirror is None or (
            traced.mirror is not mirror and not mirror.session.shares_state(traced.template, tensors)
        ):
            mirror = self._open(survey, traced.template, tensors)
        traced.mirror = mirror
        self._bring_up_to_date(mirror, survey)
        # Before the step, since Ctrl-C may come between it and the next line.
        mirror.ahead.update(graph.updates, () if evaluates else self._trained)
        if mirror.ahead and not self._reminder:
            self._reminder = weakref.finalize(self, self._model.register_state_dict_pre_hook(_remind).remove)
        return result_of(mirror.session.step(traced.template, tensors, Events()), from_native)

    def _look(self) -> Survey:
        """The model and the optimizer as they are now."""
        settings = _optimizer.settings(self._optimizer) if self._optimizer else []
        if self._survey and settings == self._settings and self._survey.is_current():
            return self._survey
        survey = Survey(
            self._model, self._loss, _optimizer.parameters(self._optimizer) if self._optimizer else []
        )
        groups = _optimizer.describe(self._optimizer, survey) if self._optimizer else []
        self._groups, self._trained = (
            json.dumps(groups),
            {name for group in groups for name in group["params"]},
        )
        self._survey, self._settings = survey, settings
        return survey

    def _find(self, survey: Survey, batch: Batch, evaluates: bool) -> _Traced | None:
        for traced in self._traced:
            is_alike = traced.model_facts is survey.facts or traced.model_facts == survey.facts
            if (
                is_alike
                and traced.evaluates == evaluates
                and list(traced.batch_facts.items()) == list(batch.facts.items())
            ):
                traced.model_facts = survey.facts
                if traced.trace.fits(batch.shapes):
                    return traced
        return None

    def _trace(self, survey: Survey, batch: Batch, evaluates: bool) -> _Traced:
        self._forget_reminder()
        with Events() as events:
            events.show("tracing the model with torch.export")
            trace = Trace(survey, batch, evaluates)
        self.traces += 1
        if self.traces == _MANY_TRACES:
            last = self._traced[0]
            name = first_change(last.batch_facts, batch.facts) or first_change(last.model_facts, survey.facts)
            why = (
                f"`{name.lstrip('@')}` has changed; make it a tensor, or leave it out"
                if name
                else "its code fixes a size; pad the batches"
            )
            warn(f"the model has been traced {self.traces} times, this time since {why}")
        self._traced = [
            _Traced(trace, evaluates, self._look().facts, batch.facts),
            *self._traced[: _MOST_TRACES - 1],
        ]
        return self._traced[0]

    def _open(self, survey: Survey, template: _native.Template, batch: _Tensors) -> Mirror:
        """The first session, or another once the model trains other parameters."""
        self.sync()
        with Events() as events:
            events.show("rewriting the model")
            title = type(self._model).__name__
            program, report = template.program(batch, to_native(survey.tensors), title)
            resumed = self._resumed if program.trains else None
            if self._device["seed"] is None and not resumed and program.trains:
                self._device["seed"] = torch.initial_seed()
            session = _native.Session(program, to_flags(self._device)[0], [], resumed)
        mirror = Mirror(session, program, self._optimizer)
        if self._mirror and self._mirror.trains:
            session.take_over(self._mirror.session)
        if resumed or (self._mirror and self._mirror.trains):
            mirror.lend_all(survey)
            mirror.pull(survey)
        else:
            mirror.load_optimizer(survey)
        if resumed and self._device["seed"] is None:
            self._device["seed"] = resumed.seed
        self._resumed = None if resumed else self._resumed
        self._mirror, self._rates, self.report = mirror, [], report and RewriteReport(report)
        return mirror

    def _bring_up_to_date(self, mirror: Mirror, survey: Survey) -> None:
        mirror.pull(survey)
        rates = _optimizer.rates(self._optimizer) if self._optimizer and mirror.trains else []
        if rates != self._rates:
            mirror.session.set_numbers(mirror.known(rates))
            self._rates = rates

    def _forget_reminder(self) -> None:
        if self._reminder:
            self._reminder()
        self._reminder = None


def _remind(*_: object) -> None:
    warn("the model does not have what its step has trained; call `sync()` on the step first")


def check_model(model: nn.Module, loss: Loss) -> None:
    if not isinstance(model, nn.Module) or not callable(loss):
        what = f"a {type(model).__name__} and a {type(loss).__name__}"
        raise Error(f"halfpass needs a `torch.nn.Module` and a function of it and a batch, and has {what}")
