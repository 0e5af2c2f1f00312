"""Programs: reading, rewriting and writing."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._events import warn
from ._native import Error
from ._options import Path, Patterns, RewriteOptions, count, listed, to_flags
from ._tensors import Array, Data, Tensors, from_native, to_data, to_native

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclasses.dataclass(frozen=True)
class Variable:
    """An input, a parameter or other state. A size of -1 is open."""

    name: str
    kind: str
    dtype: str
    shape: tuple[int, ...]


class RewriteReport(Mapping[str, Any]):
    """Prints as the command's summary of a rewrite, and has the keys of its JSON, also as attributes."""

    def __init__(self, native: _native.Report) -> None:
        self._text, self._explanation, self._facts = native.text, native.explanation, json.loads(native.json)
        if native.warning:
            warn(native.warning)

    def explain(self) -> str:
        """A line for each op, with its precision and the reason."""
        return self._explanation

    def __getitem__(self, key: str) -> Any:
        return self._facts[key]

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._facts:
            raise AttributeError(key)
        return self._facts[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._facts)

    def __len__(self) -> int:
        return len(self._facts)

    def __repr__(self) -> str:
        return self._text


class Program:
    """A main program with its startup program and weights. It never changes, and `str()` gives its listing.

    `load` and `rewrite` make them.
    """

    def __init__(self, native: _native.Program, report: RewriteReport | None = None) -> None:
        self._native = native
        #: That of the rewrite which made it.
        self.report = report

    @property
    def inputs(self) -> dict[str, Variable]:
        """What a batch must hold. An ONNX model's symbolic axes show their first sizes."""
        return self._variables("data")

    @property
    def params(self) -> dict[str, Variable]:
        """The parameters, trained or not, and their masters."""
        return self._variables("param")

    @property
    def state(self) -> dict[str, Variable]:
        """Everything else that lasts from step to step, such as statistics and the optimizer's moments."""
        return self._variables("state")

    @property
    def loss(self) -> str | None:
        """The variable to minimise."""
        return self._native.loss

    @property
    def outputs(self) -> list[str]:
        """The results of a forward pass."""
        return self._native.outputs

    @property
    def weights(self) -> dict[str, Array]:
        """Copies of the values that it came with."""
        return from_native(self._native.weights())

    def with_weights(self, weights: Tensors) -> Program:
        """The same program with these weights, such as those of `Session.export`."""
        return Program(self._native.with_weights(to_native(weights)), self.report)

    def save(
        self, path: Path, startup_out: Path | None = None, *, format: Literal["native", "pir"] | None = None
    ) -> None:
        """Writes `.json`, `.pdmodel` or `.onnx`, with the weights.

        Unless the rewrite was given a `target`, the file gets the rewrite for the runtime of its format.
        """
        if format not in (None, "native", "pir"):
            raise Error(f'`format` is {format!r}; use "native" or "pir"')
        self._native.save(path, startup_out, None if format is None else format == "pir")

    def _variables(self, kind: str) -> dict[str, Variable]:
        chosen = (it for it in self._native.variables() if it[1] == kind)
        return {name: Variable(name, kind, dtype, tuple(shape)) for name, _, dtype, shape in chosen}

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return self

    def __str__(self) -> str:
        return self._native.listing()

    def __repr__(self) -> str:
        return f"<halfpass.Program with inputs {list(self.inputs)} and {len(self.params)} parameters>"


def load(
    source: Path | Any,
    startup: Path | None = None,
    *,
    dim: Mapping[str, int] | None = None,
    inputs: Patterns | None = None,
) -> Program:
    """Reads a `.json` (native or PIR), `.pdmodel` or `.onnx` file, or an `onnx.ModelProto`.

    `startup` goes with a `.pdmodel` or PIR. `dim` gives first sizes to an ONNX model's symbolic axes, which
    are otherwise made up; a session follows each batch either way. `inputs` are to be fed despite a default.
    """
    if not isinstance(dim, Mapping | None):
        raise Error(f"`dim` is a {type(dim).__name__}, and must be a dict from the names of axes to sizes")
    dims = [(name, count(f"dim[{name!r}]", size, least=0)) for name, size in (dim or {}).items()]
    if isinstance(source, str | os.PathLike):
        return _read(source, startup, dims, source, inputs)
    if not hasattr(source, "SerializeToString"):
        raise Error(f"a program comes from a path or an ONNX model, and this is {_kind_of(source)}")
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.onnx")
        with open(path, "wb") as file:
            file.write(source.SerializeToString())
        try:
            return _read(path, startup, dims, "model.onnx", inputs)
        except Error as error:
            raise Error(str(error).replace(path, "the ONNX model")) from None


def _read(
    path: Path, startup: Path | None, dims: list[tuple[str, int]], title: Path, inputs: Patterns | None = None
) -> Program:
    native, warnings = _native.Program.load(path, startup, dims, listed(inputs), title)
    for warning in warnings:
        warn(f"{os.fspath(title)}: {warning}")
    return Program(native)


def rewrite(
    program: Program,
    *,
    data: Data | None = None,
    batch_size: int | None = None,
    **options: Unpack[RewriteOptions],
) -> Program:
    """Returns the program in mixed precision, as `halfpass rewrite` does. The result has a `report`.

    `data` calibrates `recipe="fp8"` for an ONNX file. It is batches, one mapping of rows, or files.
    """
    flags, policy = to_flags(options)
    size = None if batch_size is None else count("batch_size", batch_size)
    with native_of(program) as native:
        calibration = None if data is None else (to_data(data, program.inputs, None), size)
        rewritten, report = native.rewrite(flags, policy, calibration)
    return Program(rewritten, RewriteReport(report))


@contextlib.contextmanager
def native_of(program: Program) -> Iterator[_native.Program]:
    """An error about its ops may come of sizes that were made up, and then says so."""
    if not isinstance(program, Program):
        raise Error(f"a program must come from `halfpass.load`, and this is {_kind_of(program)}")
    try:
        yield program._native
    except Error as error:
        missing = program._native.missing_sizes
        if not missing or "node" not in str(error) and "onnx." not in str(error):
            raise
        sizes = missing.rpartition("; give ")[2]
        raise Error(f"{error}\nThat may be because `load` has made up sizes; give it {sizes}") from None


def _kind_of(value: object) -> str:
    kind = type(value)
    return f"a {kind.__name__}" + ("; see `halfpass.paddle`" if kind.__module__.startswith("paddle") else "")
