"""Audits a PyTorch model, as we rewrite it or as PyTorch's own half precision runs it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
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
    weights = Survey(model, loss, []).tensors
    # Only a trace in half precision has the model's own `.float()` calls and `finfo(x.dtype)` right.
    survey = Survey(copy.deepcopy(model).to(half) if like == "half" else model, loss, [])
    trained = {name for name, tensor in survey.tensors.items() if tensor.requires_grad}
    parts: list[tuple[Trace, Any, _native.Program, list[Any]]] = []
    with Events() as events:
        for item in islice(batches, given["steps"]):
            batch = Batch(item)
            if like == "half":
                narrow = {name: it.to(half) for name, it in batch.tensors.items() if it.is_floating_point()}
                batch = Batch(batch.with_tensors(narrow))
            part = next(
                (it for it in parts if it[1] == list(batch.facts.items()) and it[0].fits(batch.shapes)), None
            )
            if part is None:
                events.show("tracing the model with torch.export")
            trace = part[0] if part else Trace(survey, batch, marks_float=like == "autocast")
            tensors = to_native({name: batch.tensors[name].clone() for name in trace.graph.inputs})
            if part is None:
                template = _native.Template(
                    trace.graph.to_json(survey, trained), "[]", trace.graph.constants, None
                )
                program, _ = template.program(tensors, to_native(survey.tensors), type(model).__name__)
                parts.append(part := (trace, list(batch.facts.items()), program, []))
            part[3].append(tensors)
        if not parts:
            raise Error("`batches` is empty")
        unrounded = (
            to_native({name: weights[name] for name in survey.tensors if name in weights})
            if like == "half"
            else None
        )
        programs = [(program, tensors) for _, _, program, tensors in parts]
        return AuditReport(_native.audit_each(programs, (flags, policy, bool(cure), unrounded), events))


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
