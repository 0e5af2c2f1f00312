"""Keyword arguments. They become the command's flags, and so have the same meanings and checks."""

from __future__ import annotations

import dataclasses
import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from ._native import Error, policy_json

Path: TypeAlias = str | os.PathLike[str]
Patterns: TypeAlias = str | Sequence[str]
_Lists: TypeAlias = tuple[list[str], list[str], list[str]]

# These take one argument with commas, where other lists repeat their flag.
_JOINED = {"betas", "modes"}
_SWITCHES = {"no_overflow_check", "no_fusion", "recompute", "divide_before"}


@dataclasses.dataclass(frozen=True)
class Policy:
    """Patterns of the ops to keep in one precision. `policy=` takes one, or the path of a saved one."""

    fp32: Sequence[str] = ()
    half: Sequence[str] = ()
    narrow: Sequence[str] = ()

    def save(self, path: Path) -> None:
        """Writes the file that the command's `--policy` reads."""
        text = policy_json(_patterns(self))
        try:
            with open(path, "w", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise Error(f"{os.fspath(path)}: cannot write it: {error.strerror}") from error


class AmpOptions(TypedDict, total=False):
    """The rewrite. A dtype may also be torch's or NumPy's."""

    dtype: Any
    level: str
    loss_scale: float | str
    init_scale: float
    scale_window: int
    scale_factor: float
    min_scale: float
    max_scale: float
    no_overflow_check: bool
    keep_fp32: Patterns
    keep_half: Patterns
    policy: Policy | Path | None
    half_io: Patterns
    recipe: str | None
    keep_narrow: Patterns
    grad_rounding: str
    weight_rounding: str
    moments: Any


class UpdateOptions(TypedDict, total=False):
    """What happens to gradients before the optimizer gets them."""

    clip_norm: float | None
    accumulate: int | None
    grad_divisor: float | None


class MinimizeOptions(TypedDict, total=False):
    """The loss and the optimizer to add to a forward pass."""

    optimizer: Any
    lr: float
    momentum: float
    weight_decay: float
    betas: tuple[float, float]
    epsilon: float
    rho: float
    lr_warmup: int
    lr_schedule: str
    add_loss: str
    ignore_index: int
    freeze: Patterns
    train_only: Patterns
    no_decay: Patterns
    lr_scale: Mapping[str, float]


class DeviceOptions(TypedDict, total=False):
    """Where and how to run."""

    device: Any
    threads: int | None
    seed: int | None
    no_fusion: bool
    recompute: bool


class RewriteOptions(AmpOptions, UpdateOptions, MinimizeOptions, total=False):
    """Those of `halfpass rewrite`."""

    loss: str
    target: str
    world_size: int
    average: str
    divide_before: bool
    bucket_mb: float
    reduce_dtype: Any


class MeasureOptions(AmpOptions, UpdateOptions, MinimizeOptions, DeviceOptions, total=False):
    """Those of `halfpass audit` that suit any model."""

    modes: Patterns
    like: str
    steps: int
    tolerance: float


class AuditOptions(MeasureOptions, total=False):
    """Those of `halfpass audit`."""

    loss: str
    target: str
    resume: Path


def to_flags(options: Mapping[str, Any]) -> tuple[list[str], _Lists | None]:
    """The flags, and beside them the patterns of a policy that is no file. `None` leaves an option out."""
    flags, policy = [], None
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is None or (value is False and name in _SWITCHES):
            continue
        if isinstance(value, Mapping) and name == "policy":
            policy = _patterns(Policy(*(value.get(key, ()) for key in ("fp32", "half", "narrow"))))
        elif isinstance(value, Policy) and name == "policy":
            policy = _patterns(value)
        elif value is True and name in _SWITCHES:
            flags.append(flag)
        elif isinstance(value, Mapping):
            flags += [f"{flag}={pattern}={_text(name, number)}" for pattern, number in value.items()]
        elif (
            isinstance(value, Iterable)
            and not isinstance(value, str | bytes)
            and getattr(value, "ndim", True)
        ):
            words = [_text(name, item) for item in value]
            if name == "train_only" and not words:
                raise Error("`train_only` is empty, so nothing would be trained")
            flags += [f"{flag}={word}" for word in ([",".join(words)] if name in _JOINED else words)]
        else:
            flags.append(f"{flag}={_text(name, value)}")
    return flags, policy


def _text(name: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if isinstance(value, type):
        value = value.__name__
    if name.endswith("dtype") or name == "moments":
        return str(value).rpartition(".")[2]
    if getattr(value, "ndim", None) == 0:
        value = value.item()  # type: ignore[attr-defined]
    text = str(value) if not isinstance(value, float) else repr(float(value))
    if not text.isprintable() and any("\ud800" <= letter <= "\udfff" for letter in text):
        raise Error(f"`{name}` holds text that is no Unicode")
    return text


def _patterns(policy: Policy) -> _Lists:
    return listed(policy.fp32), listed(policy.half), listed(policy.narrow)


def listed(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def count(name: str, value: object, least: int = 1) -> int:
    """A whole number that Rust can take."""
    if not isinstance(value, numbers.Integral) or not least <= operator.index(value) < 2**63:
        raise Error(f"`{name}` is {value!r}, but must be a whole number of at least {least}")
    return operator.index(value)
