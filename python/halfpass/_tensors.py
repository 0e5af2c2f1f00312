"""Tensors on their way to and from Rust."""

from __future__ import annotations

import os
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._native import Error
from ._options import Path

if TYPE_CHECKING:
    from ._native import _Data, _Tensors

Array: TypeAlias = NDArray[Any]
#: NumPy arrays, or anything with DLPack, by name.
Tensors: TypeAlias = Mapping[str, Any]
#: Batches, one mapping of rows to cut into batches, or files.
Data: TypeAlias = Iterable[Tensors] | Tensors | Path | Sequence[Path]

_NUMPY_NAMES = {"fp16": "float16", "fp32": "float32", "fp64": "float64"}
# NumPy takes microseconds to say the name of a dtype.
_TAKEN = {np.dtype(name): name for name in [*_NUMPY_NAMES.values(), "int32", "int64", "uint8", "bool"]}
_WIDENED = {"int8": np.int32, "int16": np.int32, "uint16": np.int32, "uint32": np.int64}


def read_tensors(path: Path) -> dict[str, Array]:
    """Reads a safetensors, `.npz` or `.pdiparams` file. NumPy has no bf16, so that becomes fp32."""
    return from_native(_native.read_tensors(path))


def write_tensors(path: Path, tensors: Tensors) -> None:
    """Writes a safetensors file. If that fails, the old file is as it was."""
    if os.path.splitext(path)[1].lower() in (".npz", ".npy", ".pdparams", ".pdiparams", ".pt"):
        raise Error(f"{os.fspath(path)}: tensors are written as safetensors; name the file so")
    _native.write_tensors(path, to_native(tensors))


def to_native(tensors: Tensors, needed: Container[str] | None = None) -> _Tensors:
    """What is not `needed` is left out if it is no tensor, as a batch's text is."""
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise Error(f"tensors come in a mapping from their names, and this is a {type(tensors).__name__}")
    converted = {}
    for name, tensor in tensors.items():
        try:
            converted[name] = _bytes_of(name, tensor)
        except Error:
            if needed is None or name in needed:
                raise
    return converted


def _bytes_of(name: str, tensor: Any) -> tuple[str, Sequence[int], NDArray[np.uint8]]:
    torch = sys.modules.get("torch")
    try:
        if torch and isinstance(tensor, torch.Tensor):
            tensor = tensor.detach().cpu().resolve_neg()
            if tensor.dtype == torch.bfloat16:
                return "bf16", tensor.shape, np.ravel(tensor.view(torch.int16).numpy()).view(np.uint8)
            array = tensor.numpy()
        elif hasattr(tensor, "__dlpack__") and not isinstance(tensor, np.ndarray):
            array = _from_dlpack(tensor)
        else:
            array = np.asarray(tensor)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise Error(f"`{name}` is no dense tensor that can be read on the CPU: {error}") from error
    dtype = array.dtype
    if dtype in _TAKEN:
        return _TAKEN[dtype], array.shape, array.ravel().view(np.uint8)
    if dtype.kind not in "biuf" and dtype.name != "bfloat16":
        raise Error(f"`{name}` holds {dtype.name}, and must hold real numbers or truth values")
    if not dtype.isnative or (dtype.kind in "iu" and dtype.name in _WIDENED):
        array = array.astype(_WIDENED.get(dtype.name, dtype.newbyteorder("=")))
    return array.dtype.name, array.shape, np.ravel(array).view(np.uint8)


def _from_dlpack(tensor: Any) -> Array:
    try:
        return np.from_dlpack(tensor)
    except (RuntimeError, BufferError):
        # NumPy takes neither bf16 nor another device's memory that way.
        if "bfloat16" in str(getattr(tensor, "dtype", "")).lower():
            return np.asarray(tensor.astype("float32"))
        if not hasattr(tensor, "__array__"):
            raise
        return np.asarray(tensor)


def from_native(tensors: _Tensors) -> dict[str, Array]:
    return {name: _array_of(*tensor) for name, tensor in tensors.items()}


def _array_of(dtype: str, shape: Sequence[int], data: NDArray[np.uint8]) -> Array:
    if dtype == "bf16":
        return widen_bf16(data.view(np.uint16)).reshape(shape)
    return data.view(_NUMPY_NAMES.get(dtype, dtype)).reshape(shape)


def widen_bf16(bits: Array) -> Array:
    """The fp32 values of bf16 numbers that are held as uint16."""
    return (bits.reshape(-1).astype(np.uint32) << 16).view(np.float32).reshape(bits.shape)


def to_data(
    data: Data, needed: Container[str], label_column: str | int | None, most: int | None = None
) -> _Data:
    """Takes at most so many batches of an iterable."""
    column = None if label_column is None else str(label_column)
    if isinstance(data, Mapping):
        return None, to_native(data, needed), None, column
    files = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(files, Sequence) and files and all(isinstance(it, str | os.PathLike) for it in files):
        return list(files), None, None, column  # type: ignore[arg-type]
    if not isinstance(data, Iterable):
        raise Error(f"data is batches, a mapping of tensors or files, and this is a {type(data).__name__}")
    # A loader may fill one buffer again and again.
    batches = (to_native(batch, needed) for batch in islice(data, most))  # type: ignore[arg-type]
    copies = [{name: (*it[:2], it[2].copy()) for name, it in batch.items()} for batch in batches]
    return None, None, copies, column
