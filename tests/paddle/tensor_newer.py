"""Stores the cases of ops and attributes that Paddle 2 lacks, with Paddle 3's results.

Usage: tensor_newer.py tests/data/ops/tensor.newer.jsonl, in the Paddle 3 environment.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops as ops
from paddle.nn import functional

RANDOM = np.random.default_rng(1)
RECORDS: list[dict[str, Any]] = []


def draw(*shape: int) -> Any:
    """Odd 64ths between -2 and 2, which half precision holds."""
    return floats((RANDOM.integers(-64, 64, shape) * 2 + 1) / 64)


def floats(values: Any) -> Any:
    return paddle.to_tensor(np.array(values, "float32"), stop_gradient=False)


def longs(values: Any) -> Any:
    return paddle.to_tensor(np.array(values, "int64"))


def listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


def encoded(slots: dict[str, list[Any]]) -> dict[str, Any]:
    def encode(array: np.ndarray) -> list[Any]:
        elements = [float(f"{x:.8g}") if math.isfinite(x) else str(x) for x in array.ravel().tolist()]
        return [array.dtype.name, list(array.shape), elements]

    return {slot: [encode(it.numpy()) for it in tensors] for slot, tensors in slots.items()}


def case(op: str, attrs: Any, run: Callable[..., Any], smooth: bool = True, **given: Any) -> None:
    """`run` takes the inputs in their order."""
    inputs = {slot: listed(tensors) for slot, tensors in given.items()}
    results, slot = listed(run(*given.values())), "Result" if op.endswith("along_axis") else "Out"
    entry = {"op": op, "attrs": attrs, "smooth": smooth, "slots": {slot: len(results)}}
    RECORDS.append(entry | {"inputs": encoded(inputs), "outputs": encoded({slot: results})})
    if not results[0].stop_gradient:
        seeds = [draw(*it.shape) for it in results]
        paddle.autograd.backward(results, seeds)
        grads = {name: [it.grad for it in some] for name, some in inputs.items() if some[0].grad is not None}
        RECORDS[-1] |= {"seeds": encoded({slot: seeds}), "grads": encoded(grads)}


def edges() -> None:
    ties = {"split_ties": True}
    for op, pair, fold in ("max", paddle.maximum, paddle.max), ("min", paddle.minimum, paddle.min):
        case(f"elementwise_{op}", ties, pair, False, X=floats([1, 2, 3]), Y=floats([2]))
        for axis in 0, 1:
            x = floats([[1, 3, 3, 1], [1, 3, 0, 2]])
            case(f"reduce_{op}", ties | {"dim": [axis]}, partial(fold, axis=axis), False, X=x)
    attrs = {"min": -1.0, "max": 2.0, "inclusive": True}
    case("clip", attrs, lambda x: x.clip(-1, 2), False, X=floats([-2, -1, 0, 2, 3]))
    case("hard_shrink", {"inclusive": True}, functional.hardshrink, False, X=floats([-0.5, 0.25, 0.5, 1]))
    x, y = floats([0, 0, 0, 2]), floats([0, 1, 2, 0])
    case("elementwise_pow", {"finite_at_zero": True}, paddle.pow, False, X=x, Y=y)
    case("thresholded_relu", {"value": 0.5}, partial(functional.thresholded_relu, value=0.5), X=draw(8))
    # PyTorch's meaning, written out.
    attrs = {"alpha": 0.25, "leaks_at_zero": True}
    case("leaky_relu", attrs, lambda x: paddle.where(x > 0, x, x / 4), False, X=floats([-1, 0, 1]))


def negative_indices() -> None:
    wraps = {"negative_indices": True}
    case(
        "gather", wraps | {"axis": 1}, partial(paddle.gather, axis=1), X=draw(2, 3), Index=longs([-1, 0, -3])
    )
    # Paddle sends the gradient of a negative index to the wrong row.
    case("index_select", wraps, paddle.index_select, X=draw(3, 2).detach(), Index=longs([-1, 2]))
    case("gather_nd", wraps, paddle.gather_nd, X=draw(2, 3), Index=longs([[-1, -2], [0, -3]]))
    take = partial(paddle.take_along_axis, axis=1)
    case("take_along_axis", wraps | {"Axis": 1}, take, Input=draw(2, 3), Index=longs([[-1], [-2]]))
    case("scatter", wraps, paddle.scatter, X=draw(3, 2), Ids=longs([-1, 0]), Updates=draw(2, 2))
    case("scatter_nd_add", wraps, paddle.scatter_nd_add, X=draw(3), Index=longs([[-1], [2]]), Updates=draw(2))
    tensors = {"X": draw(3, 2), "Index": longs([-2]), "AddValue": draw(1, 2)}
    case("index_add", wraps, lambda x, index, value: paddle.index_add(x, index, 0, value), **tensors)


def others() -> None:
    case("rint", {}, paddle.round, X=draw(6))
    case("rint", {}, paddle.round, False, X=floats([-2.5, -0.5, 0.5, 1.5, 2.5, 0.49999997]))
    for places in 1, -1:
        case(
            "rint",
            {"decimals": places},
            partial(paddle.round, decimals=places),
            False,
            X=floats([0.25, 16.37]),
        )
    case("remainder", {}, paddle.remainder, X=draw(2, 3), Y=floats([0.75, -0.5, 1.5]))
    mask = paddle.to_tensor([[True, False, True], [False, False, True]])
    # Paddle's own kernel leaves the gradient of the value unset.
    tensors = {"X": draw(2, 3), "Mask": mask, "Value": draw(2, 1)}
    case("masked_fill", {}, lambda x, mask, value: paddle.where(mask, value, x), **tensors)
    case("meshgrid", {}, paddle.meshgrid, X=[draw(2), draw(3)])
    for exclusive, reverse in product([False, True], repeat=2):
        attrs = {"dim": 0, "exclusive": exclusive, "reverse": reverse}
        case("cumprod", attrs, lambda x, it=attrs: ops.cumprod(x, *it.values()), X=draw(4))
    bounds = {"axes": [0], "starts": [3], "ends": [-9], "steps": [-2], "python_bounds": True}
    case("set_value", bounds, assigned, Input=draw(5), ValueTensor=draw(2))
    # Random numbers differ from Paddle's, so this case leaves nothing to chance.
    attrs = {"shape": [-1, 2], "mean": 1.5, "std": 0.0}
    case("gaussian_random_batch_size_like", attrs, lambda x: paddle.normal(1.5, 0, [3, 2]), Input=draw(3))


def assigned(x: Any, value: Any) -> Any:
    result = x.clone()
    result[3:-9:-2] = value
    return result


def main() -> None:
    edges()
    negative_indices()
    others()
    Path(sys.argv[1]).write_text("".join(json.dumps(it, separators=(",", ":")) + "\n" for it in RECORDS))


if __name__ == "__main__":
    main()
