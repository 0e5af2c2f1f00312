"""Hold halfpass against models that Paddle 3 exports: hold_exports.py HALFPASS [NAME...].

A name is one of `OWN` or of `paddle.vision.models`, with random weights; `vision` means all of `VISION`.
Each model is run, converted and rewritten. Errors are relative L2 against Paddle's fp32 outputs.
"""

from __future__ import annotations

import copy
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec
from safetensors.numpy import save_file

VISION = """LeNet alexnet vgg11 resnet18 resnext50_32x4d mobilenet_v1 mobilenet_v2 mobilenet_v3_small
    shufflenet_v2_x0_25 shufflenet_v2_swish squeezenet1_1 densenet121 googlenet inception_v3""".split()
SHAPES = {"LeNet": [1, 28, 28], "inception_v3": [3, 299, 299]}
BATCH = 2
HALVES = {"fp16": "float16", "bf16": "bfloat16"}
# The most that each may be off. A sensitive model gets three times what rounded weights alone do.
LIMITS = {"fp32": 1e-4, "converted": 1e-6, "native": 1e-6, "fp16": 1e-2, "bf16": 8e-2}


class Branching(nn.Layer):  # type: ignore[misc]
    """A branch on the data, and a loop whose count is a size."""

    def __init__(self) -> None:
        super().__init__()
        self.high, self.low, self.step = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x: Any) -> Any:
        if x.mean() > 0:
            y, z = self.high(x), x
        else:
            y, z = self.low(x), -x
        for _ in range(paddle.shape(x)[0]):
            y, z = paddle.tanh(self.step(z)), y
        y[:, 0] = 1.0
        return y.reshape([paddle.shape(x)[0], 2, -1]), z[:, ::-1]


class Listing(nn.Layer):  # type: ignore[misc]
    """A list that a loop fills, and a loop variable that Python had not bound."""

    def __init__(self) -> None:
        super().__init__()
        self.step = nn.Linear(4, 4)

    def forward(self, x: Any) -> Any:
        states = [x[0]]
        for row in x:
            states.append(self.step(states[-1]) + row)
        return paddle.stack(states[1:]) + states[1].sum()


class Overwriting(nn.Layer):  # type: ignore[misc]
    """Writes in place: in a loop to values outside it, and through a `detach`."""

    def __init__(self) -> None:
        super().__init__()
        self.step = nn.Linear(4, 4)

    def forward(self, x: Any) -> Any:
        count, rows, total = paddle.zeros([1]), paddle.zeros_like(x), paddle.zeros([4])
        for row in range(paddle.shape(x)[0]):
            rows[row] = self.step(x)[row] + count
            total = total + x[row]
            paddle.increment(count)
        y = self.step(rows)
        y.detach()[:, 0] = 5.0
        return y + total, x.any(1, keepdim=True)


class Reader(nn.Layer):  # type: ignore[misc]
    """Buffers, dropout, and a recurrent layer over any length."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("order", paddle.to_tensor([2, 0, 1, 3]))
        self.register_buffer("mean", paddle.rand([4]))
        self.layers, self.dropout = nn.LSTM(4, 3, direction="bidirect"), nn.Dropout(0.25)

    def forward(self, x: Any) -> Any:
        return self.dropout(self.layers(paddle.index_select(x, self.order, 2) - self.mean)[0])


# Each with the shape that it is exported for, and that of its data.
OWN: dict[str, tuple[Callable[[], nn.Layer], list[int], list[int]]] = {
    "branching": (Branching, [4], [4]),
    "listing": (Listing, [4], [4]),
    "overwriting": (Overwriting, [4], [4]),
    "reader": (Reader, [-1, 4], [5, 4]),
}


def flat(outputs: Any) -> np.ndarray:
    parts = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    return np.concatenate([np.ravel(np.asarray(part, np.float64)) for part in parts])


def calibrate(net: nn.Layer, shape: list[int]) -> None:
    """Without statistics that fit the weights, a deep model's outputs vanish or explode."""
    norms = [layer for layer in net.sublayers() if hasattr(layer, "_variance")]
    for norm in norms:
        norm._momentum = 0.0
    if norms:
        net(paddle.randn([4, *shape]))


def weight_rounding_shift(net: nn.Layer, x: Any, dtype: str) -> np.ndarray:
    """How Paddle's fp32 outputs move when only the weights are rounded: the model's own sensitivity."""
    rounded = copy.deepcopy(net)
    for weight in rounded.parameters():
        if len(weight.shape) > 1:
            weight.set_value(weight.astype(HALVES[dtype]).astype("float32"))
    shift: np.ndarray = flat(rounded(x)) - flat(net(x))
    return shift


def errors(halfpass: str, name: str, folder: Path) -> dict[str, float]:
    def call(command: str, refusal: str = "") -> str:
        done = subprocess.run([halfpass, *command.split()], cwd=folder, capture_output=True, text=True)
        if bool(done.returncode) != bool(refusal) or refusal not in done.stderr:
            raise SystemExit(f"{name}: halfpass {command}\n{done.stderr}")
        return done.stdout

    def ours(file: str) -> np.ndarray:
        step = json.loads(call(f"run {file} --data x.safetensors --device cpu --json").splitlines()[0])
        return flat([values for _, values in sorted(step["fetch"].items())])

    paddle.seed(1)
    shape = SHAPES.get(name, [3, 224, 224])
    make, exported, shape = OWN.get(name) or (getattr(paddle.vision.models, name), shape, shape)
    net, x = make(), paddle.randn([BATCH, *shape])
    with paddle.no_grad():
        calibrate(net, shape)
    net.eval()
    paddle.jit.save(net, str(folder / "model"), [InputSpec([-1, *exported], "float32", "x")])
    save_file({"x": x.numpy()}, folder / "x.safetensors")
    expected = flat(paddle.jit.load(str(folder / "model"))(x))

    if name == "listing":
        # Paddle marks what comes out of a list as needing no gradient.
        call(
            "rewrite model.json --add-loss mse --optimizer sgd --json", refusal="lists are not differentiated"
        )
    call("convert model.json -o converted.json")
    call("convert model.json -o stored.json --format native")
    call("convert stored.json -o native.json --format pir")
    outputs = {"fp32": ours("model.json")}
    outputs |= {stem: flat(paddle.jit.load(str(folder / stem))(x)) for stem in ("converted", "native")}
    for dtype in HALVES:
        report = json.loads(call(f"rewrite model.json -o {dtype}.json --dtype {dtype} --json"))
        weights = paddle.jit.load(str(folder / dtype)).parameters()
        is_half = report["half_flops"] >= 0.99 and any(weight.dtype != paddle.float32 for weight in weights)
        # Paddle has no half kernel for a recurrent layer.
        if is_half == (name == "reader"):
            raise SystemExit(f"{name} has {report['half_flops']} of its FLOPs in {dtype}")
        outputs[dtype] = ours(f"{dtype}.json")
    outputs |= {f"{dtype} weights": expected + weight_rounding_shift(net, x, dtype) for dtype in HALVES}
    return {
        key: float(np.linalg.norm(got - expected) / np.linalg.norm(expected)) for key, got in outputs.items()
    }


def main(halfpass: str, *names: str) -> None:
    failed = []
    for name in VISION if names == ("vision",) else names:
        with tempfile.TemporaryDirectory() as folder, paddle.utils.unique_name.guard():
            found = errors(str(Path(halfpass).resolve()), name, Path(folder))
        print(name, *(f"{key} {error:.1e}" for key, error in found.items()), flush=True)
        limits = {key: max(limit, 3 * found.get(f"{key} weights", 0)) for key, limit in LIMITS.items()}
        failed += [f"{name} ({key})" for key, limit in limits.items() if not found[key] <= limit]
    if failed:
        raise SystemExit(f"too far from Paddle: {', '.join(failed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
