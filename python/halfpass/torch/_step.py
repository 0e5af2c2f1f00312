"""A training step of a PyTorch model, run by halfpass."""

from __future__ import annotations

import dataclasses
import json
import os
import zlib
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
from . import _optimizer, _sharing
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
        self._is_plain = {"--dtype=fp32", "--dtype=float32"} & {it.lower() for it in flags} and not (
            given.get("loss_scale") or given.get("recipe")
        )
        self._model, self._optimizer, self._loss = model, optimizer, loss
        self._survey: Survey | None = None
        self._settings: list[Any] = []
        self._groups, self._trained = "[]", set[str]()
        self._traced: list[_Traced] = []
        self._mirror: Mirror | None = None
        self._rates: list[tuple[str, float]] = []
        self._resumed: _native.Checkpoint | None = None
        self._reminder: _sharing.Reminder | None = None
        #: What the rewrite did, once there has been a step.
        self.report: RewriteReport | None = None
        #: How often the model has been traced.
        self.traces = 0
        _sharing.enrol(self)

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
        survey = self._mirror and self._look()
        if self._mirror and survey:
            self._mirror.push(survey)

    def save(self, path: Path) -> None:
        """Writes a checkpoint: weights, optimizer state, rates, the loss scale and accumulated gradients."""
        if not self._mirror or not self._mirror.trains:
            raise Error("there is nothing new to save before the first step, or the first after a `resume`")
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
        for other in _sharing.others(self):
            # As each network of a GAN must see the other's training.
            if other._mirror and other._mirror.is_ahead_in(survey):
                other.sync()
        traced = self._find(survey, batch, evaluates) or self._trace(survey, batch, evaluates)
        graph = traced.trace.graph
        for name in graph.inputs:
            tensor = batch.tensors[name]
            if not evaluates and (tensor.grad_fn or survey.names.get(id(tensor)) in self._trained):
                raise Error(
                    f"`{name}` has a gradient, which would not leave the step; "
                    "compute it inside the loss function, or `detach` it"
                )
        tensors = to_native({name: batch.tensors[name] for name in graph.inputs})
        template = self._template(traced, survey)
        mirror = self._mirror
        if not mirror or not (traced.mirror is mirror or mirror.session.shares_state(template, tensors)):
            mirror = self._open(survey, template, tensors)
        traced.mirror = mirror
        self._bring_up_to_date(mirror, survey)
        # Before the step, since Ctrl-C may come between it and the next line.
        mirror.ahead.update(graph.updates, () if evaluates else self._trained)
        if mirror.ahead and not self._reminder:
            self._reminder = _sharing.Reminder(self._model, self._optimizer)
        return result_of(mirror.session.step(template, tensors, Events()), from_native)

    def _template(self, traced: _Traced, survey: Survey) -> _native.Template:
        graph, groups = traced.trace.graph, "[]" if traced.evaluates else self._groups
        if traced.template is None or traced.groups != groups:
            has_half = any(it.dtype in (torch.float16, torch.bfloat16) for it in survey.tensors.values())
            pipeline = self._pipeline.only(not traced.evaluates, has_half or not self._is_plain)
            layout = graph.to_json(survey, self._trained)
            traced.template = _native.Template(layout, groups, graph.constants, pipeline)
            traced.groups, traced.mirror = groups, None
        return traced.template

    def _look(self) -> Survey:
        """The model and the optimizer as they are now."""
        settings = _optimizer.settings(self._optimizer) if self._optimizer else []
        if self._survey and settings == self._settings and self._survey.is_current():
            return self._survey
        survey = Survey(
            self._model, self._loss, _optimizer.parameters(self._optimizer) if self._optimizer else []
        )
        if self._mirror:
            self._mirror.push_if_renamed(survey)
        groups = _optimizer.describe(self._optimizer, survey) if self._optimizer else []
        self._groups, self._survey, self._settings = json.dumps(groups), survey, settings
        self._trained = {name for group in groups for name in group["params"]}
        return survey

    def _find(self, survey: Survey, batch: Batch, evaluates: bool) -> _Traced | None:
        for traced in self._traced:
            if traced.model_facts is survey.facts or traced.model_facts == survey.facts:
                traced.model_facts = survey.facts
                if traced.evaluates == evaluates and traced.trace.fits(batch):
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
            name = first_change(last.trace.batch_facts, trace.batch_facts) or first_change(
                last.model_facts, survey.facts
            )
            why = (
                f"`{name.lstrip('@')}` has changed; make it a tensor, or leave it out"
                if name
                else "its code fixes a size; pad the batches"
            )
            warn(f"the model has been traced {self.traces} times, this time since {why}")
        self._traced = [_Traced(trace, evaluates, survey.facts), *self._traced[: _MOST_TRACES - 1]]
        return self._traced[0]

    def _open(self, survey: Survey, template: _native.Template, batch: _Tensors) -> Mirror:
        """The first session, or another once the model trains other parameters."""
        earlier = self._mirror if self._mirror and self._mirror.trains else None
        if earlier and earlier.is_accumulating:
            raise Error(
                "this batch trains other parameters than those whose gradients are being accumulated; "
                "change them only after a step that has `updated`, or compute all losses in each batch"
            )
        self.sync()
        with Events() as events:
            events.show("rewriting the model")
            program, report = template.program(batch, to_native(survey.tensors), type(self._model).__name__)
            session, is_resumed = self._start(program)
        mirror = Mirror(session, program, self._optimizer)
        if earlier:
            session.take_over(earlier.session)
        if earlier or is_resumed:
            mirror.lend(survey.tensors)
            mirror.pull(survey)
        else:
            mirror.load_optimizer(survey)
        self._mirror, self._rates, self.report = mirror, [], report and RewriteReport(report)
        return mirror

    def _start(self, program: _native.Program) -> tuple[_native.Session, bool]:
        """Also says whether the session has the state of a checkpoint."""
        resumed = self._resumed if program.trains else None
        if self._device["seed"] is None and program.trains:
            self._device["seed"] = resumed.seed if resumed else _seed(self._optimizer)
        flags, _ = to_flags(
            {**self._device, "seed": _seed(None) if self._device["seed"] is None else self._device["seed"]}
        )
        if resumed:
            self._resumed = None
            try:
                return _native.Session(program, flags, [], resumed), True
            except Error as error:
                if "another program" not in str(error):
                    raise
                warn(
                    "the checkpoint is of a run that trained other parameters, or in another way, so only "
                    "its weights and optimizer state go on; the count of steps and the loss scale start "
                    "afresh"
                )
        return _native.Session(program, flags, [], None), False

    def _bring_up_to_date(self, mirror: Mirror, survey: Survey) -> None:
        mirror.pull(survey)
        rates = _optimizer.rates(self._optimizer) if self._optimizer and mirror.trains else []
        if rates != self._rates:
            mirror.session.set_numbers(mirror.known(rates))
            self._rates = rates

    def _forget_reminder(self) -> None:
        if self._reminder:
            self._reminder.remove()
        self._reminder = None

    def _note_training_by(self, optimizer: Optimizer) -> None:
        if self._mirror and self._survey:
            names = map(self._survey.names.get, map(id, _optimizer.parameters(optimizer)))
            self._mirror.lend(name for name in names if name)


def _seed(optimizer: Optimizer | None) -> int:
    """It follows `torch.manual_seed` and draws nothing, and differs for a run that goes on from another."""
    steps = sum(float(state.get("step", 1)) for state in optimizer.state.values()) if optimizer else 0
    return zlib.crc32(torch.get_rng_state().numpy(), int(steps) % 2**32)


def check_model(model: nn.Module, loss: Loss) -> None:
    if not isinstance(model, nn.Module) or not callable(loss):
        what = f"a {type(model).__name__} and a {type(loss).__name__}"
        raise Error(f"halfpass needs a `torch.nn.Module` and a function of it and a batch, and has {what}")
