"""Audits a PyTorch model, as we rewrite it or as PyTorch's own half precision runs it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import SGD, Optimizer

from .. import _native
from .._audit import AuditReport, steps_of
from .._events import Events
from .._native import Error
from .._options import MeasureOptions, to_flags
from .._tensors import to_native
from . import _optimizer
from ._batch import Batch
from ._step import check_model
from ._survey import Loss, Survey
from ._trace import Trace

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .._native import _Tensors


def audit(
    model: nn.Module,
    batches: Iterable[Any],
    loss: Loss,
    *,
    cure: bool = False,
    **options: Unpack[MeasureOptions],
) -> AuditReport:
    """Runs half precision beside fp32 and names the module and the line at fault.

    It takes `steps` batches: by default all of a list, and 8 of a loader.
    `like` is "halfpass", "autocast" for `torch.autocast` on CUDA, or "half" for `model.half()`. With an
    `optimizer`, PyTorch's or a name, one update is tried too. The model is left as it is.
    """
    check_model(model, loss)
    given: dict[str, Any] = dict(options)
    if isinstance(given.get("optimizer"), Optimizer):
        given = {**_optimizer_options(given.pop("optimizer")), **given}
    given["steps"] = max(1, steps_of(given, batches))
    flags, policy = to_flags(given)
    like, half = str(given.get("like")).lower(), _half_dtype(flags)
    if isinstance(batches, Mapping | torch.Tensor) or not isinstance(batches, Iterable):
        raise Error("`batches` is an iterable of batches; put a single one in a list")
    survey = Survey(model, loss, [])
    unrounded = {name: tensor.detach() for name, tensor in survey.tensors.items()}
    # Only a trace in half precision has the model's own `.float()` calls and `finfo(x.dtype)` right.
    with Events() as events:
        with _converted(survey, half if like == "half" else None) as convert:
            taken = (convert(Batch(batch)) for batch in islice(batches, given["steps"]))
            programs = _programs(Survey(model, loss, []), taken, like == "autocast", events)
        weights = to_native(unrounded) if like == "half" else None
        return AuditReport(_native.audit_each(programs, (flags, policy, bool(cure), weights), events))


@contextlib.contextmanager
def _converted(survey: Survey, half: torch.dtype | None) -> Iterator[Callable[[Batch], Batch]]:
    """For a while, the model and all that its loss reads are half. Gives what does the same to a batch."""

    def convert(batch: Batch) -> Batch:
        narrow = {name: it.to(half) for name, it in batch.tensors.items() if it.is_floating_point()}
        return Batch(batch.with_tensors(narrow)) if half else batch

    modules = survey.modules.values()
    parts = [it for module in modules for it in [*module.parameters(False), *module.buffers(False)]]
    originals = [(it, it.data) for it in parts if half and it.is_floating_point()]
    try:
        for tensor, data in originals:
            tensor.data = data.to(half)
        yield convert
    finally:
        for tensor, data in originals:
            tensor.data = data


def _programs(
    survey: Survey, batches: Iterable[Batch], marks_float: bool, events: Events
) -> list[tuple[_native.Program, list[_Tensors]]]:
    """One for each trace that the batches need, with those batches."""
    trained = {name for name, tensor in survey.tensors.items() if tensor.requires_grad}
    groups: dict[Trace, list[_Tensors]] = {}
    for batch in batches:
        trace = next((trace for trace in groups if trace.fits(batch)), None)
        if trace is None:
            events.show("tracing the model with torch.export")
            trace = Trace(survey, batch, marks_float=marks_float)
        inputs = {name: batch.tensors[name].clone() for name in trace.graph.inputs}
        groups.setdefault(trace, []).append(to_native(inputs))
    if not groups:
        raise Error("`batches` is empty")
    programs = []
    for trace, taken in groups.items():
        template = _native.Template(trace.graph.to_json(survey, trained), "[]", trace.graph.constants, None)
        program, _ = template.program(taken[0], to_native(survey.tensors), type(survey.model).__name__)
        programs.append((program, taken))
    return programs


def _half_dtype(flags: list[str]) -> torch.dtype:
    named = [flag for flag in flags if flag.startswith(("--dtype=", "--modes="))]
    return torch.bfloat16 if any("=bf" in flag.lower() for flag in named) else torch.float16


def _optimizer_options(optimizer: Optimizer) -> dict[str, Any]:
    """One update is tried, so the first group's settings stand for all."""
    _optimizer.check(optimizer)
    group = optimizer.param_groups[0]
    options = {
        "lr": float(group.get("initial_lr", group["lr"])),
        "weight_decay": float(group["weight_decay"]),
    }
    if isinstance(optimizer, SGD):
        momentum = group["momentum"] or None
        return {**options, "optimizer": "momentum" if momentum else "sgd", "momentum": momentum}
    kind = "adamw" if group.get("decoupled_weight_decay") else "adam"
    return {
        **options,
        "optimizer": kind,
        "betas": [float(beta) for beta in group["betas"]],
        "epsilon": group["eps"],
    }
