"""What a PyTorch optimizer asks for. `src/passes/groups.rs` builds the updates, and names their state."""

from __future__ import annotations

import inspect
import math
import os
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from .._native import Error
from ._survey import Survey
from ._watch import refusal

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
STATE_KEYS = ("step", *_MOMENTS)


def check(optimizer: Optimizer) -> None:
    """A subclass passes if it leaves the update as it is."""
    kind = type(optimizer)
    base = next((it for it in (AdamW, Adam, SGD) if isinstance(optimizer, it)), None)
    if base is None or inspect.unwrap(kind.step) is not inspect.unwrap(base.step):
        code = getattr(inspect.unwrap(getattr(kind, "step", kind)), "__code__", None)
        source = code and f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}: {kind.__name__}.step"
        raise refusal(
            f"halfpass does not run the optimizer `{kind.__name__}`; use SGD, Adam or AdamW", source
        )
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise Error(
            "a hook on the optimizer's step would not run; remove it, and call its code between steps"
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise Error("halfpass does not run an optimizer with `differentiable=True`; leave that out")


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def describe(optimizer: Optimizer, survey: Survey) -> list[dict[str, Any]]:
    """Each group, without the numbers that `rates` gives."""
    check(optimizer)
    _check_parameters(parameters(optimizer), survey)
    return [
        {
            "params": [survey.names[id(param)] for param in group["params"] if param.requires_grad],
            "maximize": bool(group.get("maximize")),
            "weight_decay": _number("weight_decay", group["weight_decay"]),
            "rule": _rule(optimizer, group),
        }
        for group in optimizer.param_groups
    ]


def _check_parameters(params: list[torch.Tensor], survey: Survey) -> None:
    owners = {tensor.data_ptr(): name for name, tensor in survey.tensors.items() if tensor.numel()}
    owners_from_first = {
        tensor.data_ptr(): name for name, tensor in reversed(survey.tensors.items()) if tensor.numel()
    }
    for param in (param for param in params if param.requires_grad):
        name = survey.names.get(id(param))
        if name is None:
            raise Error(
                f"the optimizer has a parameter of {param.dtype}, and halfpass trains only dense real floats"
            )
        if param._backward_hooks or getattr(param, "_post_accumulate_grad_hooks", None):
            raise Error(f"a hook on the gradient of `{name}` would not run; remove it")
        one, other = owners_from_first.get(param.data_ptr()), owners.get(param.data_ptr())
        if one != other:
            raise Error(f"`{one}` and `{other}` are two tensors in one memory; assign the parameter itself")
    if len(set(map(id, params))) < len(params):
        raise Error("the optimizer has a parameter twice, and PyTorch would update it twice; list each once")


def _rule(optimizer: Optimizer, group: dict[str, Any]) -> Any:
    if isinstance(optimizer, SGD):
        momentum = {
            "dampening": _number("dampening", group["dampening"]),
            "nesterov": bool(group["nesterov"]),
        }
        return {"momentum": momentum} if group["momentum"] else "sgd"
    adam = {
        "beta2": _number("betas", group["betas"][1]),
        "eps": _number("eps", group["eps"]),
        "amsgrad": bool(group["amsgrad"]),
        "decoupled": bool(group.get("decoupled_weight_decay", isinstance(optimizer, AdamW))),
    }
    return {"adam": adam}


def settings(optimizer: Optimizer) -> list[Any]:
    """Changes whenever `describe` would. This runs in every step."""
    own = ("weight_decay", "eps", "dampening", "nesterov", "amsgrad", "maximize", "decoupled_weight_decay")
    return [
        (
            *map(group.get, own),
            bool(group.get("momentum")),
            float(group.get("betas", (0, 0))[1]),
            *map(id, group["params"]),
        )
        for group in optimizer.param_groups
    ]


def rates(optimizer: Optimizer) -> list[tuple[str, float]]:
    """The numbers that schedulers move, each with its variable."""
    numbers = []
    for index, group in enumerate(optimizer.param_groups):
        momentum = group["betas"][0] if "betas" in group else group["momentum"]
        numbers += [
            (f"@group.{index}.lr", _number("lr", group["lr"])),
            (f"@group.{index}.momentum", _number("momentum", momentum)),
        ]
    return numbers


def set_rates(optimizer: Optimizer, saved: dict[str, torch.Tensor]) -> None:
    for index, group in enumerate(optimizer.param_groups):
        lr, momentum = (saved[f"@group.{index}.{name}"].item() for name in ("lr", "momentum"))
        group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], torch.Tensor) else lr
        group.update({"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum})


def _number(name: str, value: Any) -> float:
    if not math.isfinite(value):
        raise Error(f"the optimizer's `{name}` is {float(value)}, and must be finite")
    return float(value)


def read_state(optimizer: Optimizer, param: torch.Tensor) -> dict[str, torch.Tensor]:
    """As our variables have it. SGD counts no steps, but its first differs from the rest."""
    state = optimizer.state.get(param, {})
    moments = {key: state[key] for key in _MOMENTS if state.get(key) is not None}
    return {**moments, "step": torch.tensor([float(state.get("step", bool(moments)))], dtype=torch.float64)}


def write_state(
    optimizer: Optimizer, group: dict[str, Any], param: torch.Tensor, ours: dict[str, torch.Tensor]
) -> None:
    """As the optimizer's own first step would lay it out. A parameter that has had no update has no state."""
    steps = ours.pop("step").item()
    if not steps:
        optimizer.state.pop(param, None)
        return
    state = optimizer.state[param]
    for key, value in ours.items():
        state[key] = (torch.empty_like(param) if state.get(key) is None else state[key]).copy_(value)
    if not isinstance(optimizer, SGD):
        device = param.device if group.get("fused") or group.get("capturable") else "cpu"
        state["step"] = torch.tensor(steps, dtype=torch.float32, device=device)
