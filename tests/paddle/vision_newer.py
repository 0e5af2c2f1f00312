"""Cases for the vision ops and attributes that Paddle 2 lacks, with results from PyTorch.

Usage: vision_newer.py FILE, with a Python that has torch. The tests read tests/data/ops/vision.newer.jsonl.
"""

import json
import sys
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

RANDOM = np.random.default_rng(0)
RECORDS: list[dict[str, Any]] = []


def draw(*shape: int, limit: float = 4) -> torch.Tensor:
    """Distinct odd 64ths, which bf16 holds."""
    grid = np.arange(-255, 256, 2) / 64
    return torch.tensor(RANDOM.choice(grid[abs(grid) < limit], shape, replace=False))


def encode(value: torch.Tensor) -> list[Any]:
    dtype = "float32" if value.is_floating_point() else "int32"
    return [[dtype, list(value.shape), [float(f"{x:.7g}") for x in value.flatten().tolist()]]]


def case(
    op: str, attrs: dict[str, Any], slots: str, run: Callable[..., Any], smooth: bool = True, **inputs: Any
) -> None:
    """`run` gives the outputs named in `slots`, of which the first has a gradient."""
    results = run(*(value.requires_grad_() for value in inputs.values()))
    outputs = dict(zip(slots.split(), results if isinstance(results, tuple) else [results], strict=True))
    slot, first = next(iter(outputs.items()))
    seed = draw(*first.shape)
    first.backward(seed)
    record = {"op": op, "attrs": attrs, "smooth": smooth, "slots": dict.fromkeys(outputs, 1)}
    grads = {name: value.grad for name, value in inputs.items()}
    for key, tensors in {"inputs": inputs, "outputs": outputs, "seeds": {slot: seed}, "grads": grads}.items():
        record[key] = {name: encode(value) for name, value in tensors.items()}
    RECORDS.append(record)


def rms_norm(row: list[int], x: torch.Tensor, **scale: torch.Tensor) -> None:
    def run(x: torch.Tensor, scale: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        inverse = (x.square().mean(list(range(-len(row), 0))) + 0.01).rsqrt()
        return functional.rms_norm(x, row, scale, 0.01), inverse

    case("rms_norm_v2", {"normalized_shape": row, "epsilon": 0.01}, "Y InvVar", run, X=x, **scale)


def grid_sample(mode: str, padding: str, corners: bool, grid: torch.Tensor, smooth: bool = True) -> None:
    def run(x: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        return functional.grid_sample(x, grid, mode, padding, corners)

    attrs = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    case("grid_sample", attrs, "Output", run, smooth, X=draw(1, 2, 2, 3 if corners else 4), Grid=grid)


def main() -> None:
    rms_norm([5], draw(2, 2, 5), Scale=draw(5))
    rms_norm([2, 3], draw(2, 2, 3), Scale=draw(2, 3))
    rms_norm([4], draw(4))
    for padding, corners in product(["zeros", "border", "reflection"], [False, True]):
        grid_sample("bicubic", padding, corners, draw(1, 1, 5, 2, limit=1.8))
        ties = torch.arange(-8, 9, dtype=torch.float64) / 4
        grid_sample("nearest", padding, corners, torch.stack([ties, ties * 0], -1)[None, None], smooth=False)
    # Paddle 3 agrees with PyTorch on these.
    attrs: dict[str, Any] = {"ksize": [2, 3], "strides": [2, 2], "partial_windows": True}
    pool = torch.nn.MaxPool2d((2, 3), 2, return_indices=True, ceil_mode=True)
    case("max_pool2d_with_index", attrs, "Out Mask", pool, X=draw(1, 2, 3, 4))
    attrs = {"interp_method": "linear", "align_corners": False, "align_mode": 0, "uniform_ratio": True}
    case(
        "linear_interp_v2", attrs | {"out_w": 1}, "Out", torch.nn.Upsample(1, mode="linear"), X=draw(1, 2, 4)
    )
    shrink = torch.nn.Upsample(scale_factor=1.16, mode="linear")
    case("linear_interp_v2", attrs | {"double_scale": [1.16]}, "Out", shrink, X=draw(1, 1, 25, limit=0.5))
    Path(sys.argv[1]).write_text("".join(json.dumps(it, separators=(",", ":")) + "\n" for it in RECORDS))


if __name__ == "__main__":
    main()
