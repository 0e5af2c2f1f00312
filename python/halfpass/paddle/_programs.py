"""Paddle's programs on their way to and from halfpass."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import paddle
from paddle.base import core, framework

from .. import _program
from .._events import warn
from .._native import Error
from .._options import AmpOptions, MinimizeOptions, UpdateOptions
from .._program import Program, RewriteReport
from . import _desc, _pir

if TYPE_CHECKING:
    from typing_extensions import Unpack

_RATE_OPTIONS = ("lr", "lr_warmup", "lr_schedule")


class Options(AmpOptions, UpdateOptions, MinimizeOptions, total=False):
    """Those of `halfpass rewrite` that suit a program for Paddle."""

    target: str


@dataclasses.dataclass(frozen=True, eq=False)
class Description:
    """What to feed to a rewritten program, what to fetch from it, and what the rewrite did."""

    #: The names to feed.
    inputs: list[str]
    #: Paddle's variable or value for the unscaled loss, if there is one.
    loss: Any
    #: Likewise for each output, in its original dtype.
    outputs: list[Any]
    report: RewriteReport
    # PIR's values do not keep their program alive, and Paddle crashes on one that has lost it.
    _main: Any = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Record:
    """What `rewrite` leaves on the main program that it returns."""

    description: Description
    program: Program
    had_startup: bool


def load(main: Any, startup: Any = None, *, outputs: Sequence[Any] = ()) -> Program:
    """Reads Paddle's programs, for `halfpass.Session` or `halfpass.audit`. It takes no weights from a scope.

    `outputs` are variables of `main`. The result's `outputs` has their names, in order.
    """
    program, _ = read(main, startup, outputs)
    if hasattr(main, "lr_scheduler"):
        warn("Paddle keeps the scheduler in Python; give its rate to `Session.set_lr` before each step")
    return program


def rewrite(
    main: Any,
    startup: Any = None,
    *,
    outputs: Sequence[Any] = (),
    loss: Any = None,
    **options: Unpack[Options],
) -> tuple[Any, Any]:
    """Returns a new main and a new startup program, in mixed precision, for Paddle's executor.

    `outputs` are the variables of `main` to fetch besides the loss; they keep their dtypes. `loss` is needed
    only if the program does not show it. `describe` finds both in the result.
    """
    kind = _kind(main, "main")
    if options.get("target") not in (None, "paddle"):
        raise Error("the result is for Paddle, so leave `target` out, or use `halfpass.paddle.load`")
    for name in _RATE_OPTIONS:
        if options.get(name) is not None and hasattr(main, "lr_scheduler"):
            raise Error(f"the program's scheduler sets the rate before each step; leave `{name}` out")
    program, loss_name = read(main, startup, outputs, loss)
    settings: Any = {**options, "loss": loss_name, "target": "paddle"}
    half = _program.rewrite(program, **settings)
    if options.get("optimizer") is not None:
        _warn_of_attributes(main)
    with _files(kind) as (main_path, startup_path):
        half.save(main_path, startup_path)
        new_main, new_loss, new_outputs = kind.read(main_path, half)
        new_startup = kind.read(startup_path)[0]
    kind.carry_over(main, new_main)
    new_main.random_seed = main.random_seed
    new_startup.random_seed = (main if startup is None else startup).random_seed
    assert half.report is not None
    description = Description(list(half.inputs), new_loss, new_outputs, half.report, new_main)
    new_main._halfpass = Record(description, half, startup is not None)
    return new_main, new_startup


def describe(main: Any) -> Description:
    """The inputs, the loss, the outputs and the report of a main program that `rewrite` returned."""
    record = record_of(main)
    if record is None:
        raise Error("`halfpass.paddle.rewrite` did not return this; give its first result, and not a clone")
    return record.description


def record_of(main: Any) -> Record | None:
    # Paddle 3 copies it to a clone, whose values are others.
    record = getattr(main, "_halfpass", None)
    return record if record and record.description._main is main else None


def is_paddles(program: object) -> bool:
    return isinstance(program, framework.Program | paddle.pir.Program)


def declarations(program: Any) -> Program:
    """A program with the variables of this one, which may be Paddle's."""
    if isinstance(program, Program):
        return program
    if not is_paddles(program):
        raise Error(f"`program` is a {type(program).__name__}; give a program of halfpass or of Paddle")
    record = record_of(program)
    return record.program if record else read(program)[0]


def read(
    main: Any, startup: Any = None, outputs: Sequence[Any] = (), loss: Any = None
) -> tuple[Program, str | None]:
    """Also returns the name of `loss`."""
    kind = _kind(main, "main")
    if startup is not None and _kind(startup, "startup") is not kind:
        raise Error("only one of `main` and `startup` is PIR; give the two that were built together")
    listed = outputs if isinstance(outputs, list | tuple) else [outputs]
    with _files(kind) as (main_path, startup_path):
        loss_name = kind.write(main, main_path, listed, loss)
        if startup is not None:
            kind.write(startup, startup_path)
        given = None if startup is None else startup_path
        return _program._read(main_path, given, [], "the main program"), loss_name


def _kind(program: Any, what: str) -> ModuleType:
    if not is_paddles(program):
        fix = "`halfpass.load` reads files" if isinstance(program, str | os.PathLike) else "give one"
        raise Error(f"`{what}` is a {type(program).__name__}, and no `paddle.static.Program`; {fix}")
    if isinstance(program, framework.Program):
        return _desc
    if not hasattr(core, "serialize_pir_program"):
        raise Error(f"Paddle {paddle.__version__} cannot save PIR; build `{what}` without it, or in Paddle 3")
    return _pir


@contextlib.contextmanager
def _files(kind: ModuleType) -> Iterator[tuple[Path, Path]]:
    """Temporary paths for a main and a startup program, which no error names."""
    with tempfile.TemporaryDirectory() as folder:
        main, startup = (Path(folder, name + kind.SUFFIX) for name in ("main", "startup"))
        try:
            yield main, startup
        except Error as error:
            text = str(error).replace(str(main), "the main program")
            raise Error(text.replace(str(startup), "the startup program")) from None


def _warn_of_attributes(main: Any) -> None:
    for parameter in main.global_block().all_parameters():
        rate = (getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1)
        if not parameter.stop_gradient and (rate != 1 or getattr(parameter, "regularizer", None)):
            warn(
                f"the added optimizer ignores the learning rate and the regularizer in a `ParamAttr`, as of "
                f"`{parameter.name}`; use `lr_scale` and `weight_decay`, or call Paddle's `minimize` first"
            )
            return
