"""Measures a rewrite against fp32."""

from __future__ import annotations

import dataclasses
import html
import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _native
from ._events import Events
from ._native import Error
from ._options import AuditOptions, Path, Policy, count, to_flags
from ._program import Program, native_of
from ._tensors import Data, Tensors, to_data, to_native

if TYPE_CHECKING:
    from typing_extensions import Unpack

_USUAL_STEPS = 8


@dataclasses.dataclass(frozen=True)
class ModeReport:
    """How one rewrite compares with fp32."""

    #: Such as `fp16-o2`.
    mode: str
    passed: bool
    #: The worst relative error.
    error: float
    #: That of all gradients, taken as one vector.
    gradient_error: float | None
    #: If it fails: the cause, the op and the fix, in words.
    finding: str | None
    notes: list[str]
    #: With a recipe, the share of a step's matmul and convolution FLOPs that follow it.
    narrow_flops: float | None = None
    #: If any mode has a recipe, the memory that a step takes in this one.
    planned_bytes: int | None = None


class AuditReport:
    """What an audit found. It prints as the command's report, and a notebook shows its page."""

    def __init__(self, native: _native.AuditReport) -> None:
        self._native = native
        passed, error, unmeasured = native.verdict()
        cause, first_bad_op, module, source = native.finding()
        patterns = native.policy()
        #: Whether every mode is within the tolerance; with `cure`, whether a policy was found.
        self.passed = passed
        #: The worst relative error, with the policy if one was found.
        self.error = error
        #: The share of the ops that could not be run. Above 0, the audit does not pass.
        self.unmeasured = unmeasured
        #: Why the worst mode fails without a policy, such as `forward_overflow`.
        self.cause = cause
        #: The first op at fault.
        self.first_bad_op = first_bad_op
        #: The module that made that op, if that is known.
        self.module = module
        #: Likewise its file, line and code.
        self.source = source
        #: The cure, if one was searched for and found.
        self.policy = patterns and Policy(*map(tuple, patterns))
        #: Each mode, without that policy.
        self.modes = [ModeReport(*mode) for mode in native.modes()]

    def save_html(self, path: Path) -> None:
        """Writes the report as one page that needs no script, no other file and no network."""
        self._native.save_html(path)

    def records(self) -> list[dict[str, Any]]:
        """The lines of `halfpass audit --json`: one for each batch, tensor and mode, then a summary."""
        return json.loads(self._native.json())

    def __repr__(self) -> str:
        return self._native.text()

    def _repr_html_(self) -> str:
        # In a frame, the page's styles and the notebook's leave each other alone.
        page = html.escape(self._native.html())
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 40em; border: 0"></iframe>'


def audit(
    program: Program,
    data: Data | None = None,
    *,
    cure: bool = False,
    synthetic: bool = False,
    batch_size: int | None = None,
    label_column: str | int | None = None,
    weights: Tensors | Path | None = None,
    **options: Unpack[AuditOptions],
) -> AuditReport:
    """Runs half precision beside fp32 on the same weights and data, and names the first op at fault.

    `data` is batches, one mapping of rows, or files. It takes `steps` batches: by default all of a list,
    and 8 of anything else. With `cure`, it searches for the ops to keep in fp32, and
    for the layers to keep out of a recipe.
    A rewrite that is outside the tolerance is no error: see the report's `passed`.
    """
    with native_of(program) as native:
        if (data is None) != synthetic and (synthetic or program.inputs):
            raise Error("give either `data` or `synthetic=True`")
    if synthetic and native.missing_sizes:
        raise Error(f"{native.missing_sizes} to `load`")
    most = steps_of(options, data)
    given = (None, None, None, None) if data is None else to_data(data, program.inputs, label_column, most)
    if given[2]:
        options["steps"] = len(given[2])
    size = None if batch_size is None else count("batch_size", batch_size)
    is_file = isinstance(weights, str | os.PathLike)
    flags, policy = to_flags({**options, "weights": weights if is_file else None})
    values = None if weights is None or is_file else to_native(weights)  # type: ignore[arg-type]
    with Events() as events:
        return AuditReport(_native.audit(native, given, size, (flags, policy, bool(cure), values), events))


def steps_of(options: Mapping[str, Any], batches: object) -> int:
    """The number of batches to take: by default all of a list, and a few of a loader."""
    if options.get("steps") is not None:
        return count("steps", options["steps"])
    return len(batches) if isinstance(batches, list | tuple) else _USUAL_STEPS
