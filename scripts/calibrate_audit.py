"""Hold the audit's verdicts against training: fp32 and half side by side, on healthy and on faulty networks.

    python scripts/calibrate_audit.py [--halfpass BINARY] [--seed N] [--only NAME]...

Each network is audited at its first weights, and then trained, in fp16 and in bf16. Half precision has
done harm if the run dies, or if it makes less than 90% of the progress that fp32 makes on held-out data.
A miss is harm that the audit passed, and a false alarm is a failed audit of a run that came to none.
"""

import argparse
import json
import math
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SIDE, CLASSES, WIDTH, STEPS = 8, 10, 32, 300
LEAST_PROGRESS = 0.9


class Net:
    """Writes a classifier of 8 x 8 images as native JSON."""

    def __init__(self) -> None:
        self.vars: list[dict[str, Any]] = [
            {"name": "x", "kind": "data", "dtype": "fp32", "shape": [-1, SIDE * SIDE]},
            {"name": "label", "kind": "data", "dtype": "int64", "shape": [-1, 1]},
        ]
        self.ops: list[dict[str, Any]] = []
        self.startup: list[dict[str, Any]] = []

    def op(self, kind: str, *operands: str, name: str = "", slots: str = "X Y > Out", **attrs: Any) -> str:
        name = name or f"{kind}_{len(self.ops)}"
        reads, writes = (part.split() for part in slots.split(">"))
        outputs = {slot: [f"{name}.{slot}" if index else name] for index, slot in enumerate(writes)}
        inputs = {slot: [operand] for slot, operand in zip(reads, operands, strict=False)}
        self.ops.append({"type": kind, "inputs": inputs, "outputs": outputs, "attrs": attrs})
        return name

    def stored(self, shape: list[int], mean: float = 0, std: float = 0, kind: str = "param") -> str:
        name = f"{kind}_{len(self.vars)}"
        self.vars.append({"name": name, "kind": kind, "dtype": "fp32", "shape": shape})
        attrs = {"shape": shape, "mean": mean, "std": std}
        self.startup.append({"type": "gaussian_random", "outputs": {"Out": [name]}, "attrs": attrs})
        return name

    def scale(self, x: str, factor: float, bias: float = 0, name: str = "") -> str:
        return self.op("scale", x, scale=factor, bias=bias, name=name)

    def linear(self, x: str, inputs: int = WIDTH, outputs: int = WIDTH, gain: float = 1) -> str:
        product = self.op("matmul_v2", x, self.stored([inputs, outputs], std=gain / math.sqrt(inputs)))
        return self.op("elementwise_add", product, self.stored([outputs]))

    def stem(self, gain: float = 1) -> str:
        return self.linear("x", SIDE * SIDE, gain=gain)

    def conv(self, x: str, inputs: int, outputs: int, size: int = 3, groups: int = 1) -> str:
        depth = inputs // groups
        weight = self.stored([outputs, depth, size, size], std=math.sqrt(2 / depth) / size)
        return self.op(
            "conv2d", x, weight, slots="Input Filter > Output", paddings=[size // 2] * 2, groups=groups
        )

    def batch_norm(self, x: str, channels: int = WIDTH) -> str:
        weights = [self.stored([channels], 1), self.stored([channels])]
        mean, variance = (self.stored([channels], start, kind="state") for start in (0, 1))
        y = self.op(
            "batch_norm",
            x,
            *weights,
            mean,
            variance,
            slots="X Scale Bias Mean Variance > Y SavedMean SavedVariance",
        )
        self.ops[-1]["outputs"] |= {"MeanOut": [mean], "VarianceOut": [variance]}
        return y

    def layer_norm(self, x: str, axis: int = 1, name: str = "") -> str:
        return self.op("layer_norm", x, slots="X > Y Mean Variance", begin_norm_axis=axis, name=name)

    def rms_norm(self, x: str, epsilon: float = 1e-6) -> str:
        mean = self.op(
            "reduce_mean", self.op("square", x, name=f"squares_{len(self.ops)}"), dim=[-1], keep_dim=True
        )
        return self.op("elementwise_div", x, self.op("sqrt", self.scale(mean, 1, epsilon)))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("reshape2", x, shape=[-1, *shape])

    def classify(self, x: str, inputs: int = WIDTH) -> str:
        return self.cross_entropy(self.linear(x, inputs, CLASSES))

    def cross_entropy(self, logits: str) -> str:
        return self.op(
            "mean",
            self.op("softmax_with_cross_entropy", logits, "label", slots="Logits Label > Loss Softmax"),
        )

    def one_hot(self) -> str:
        return self.op("one_hot_v2", self.reshape("label"), depth=CLASSES)

    def to_json(self, loss: str) -> str:
        main = {"vars": self.vars, "ops": self.ops}
        return json.dumps(
            {"format": "halfpass", "version": 1, "loss": loss, "main": main, "startup": {"ops": self.startup}}
        )


def mlp(net: Net, depth: int = 2, activation: str = "relu", between: Callable[[str], str] = str) -> str:
    x = net.stem()
    for _ in range(depth):
        x = net.linear(net.op(activation, between(x)), gain=1.4 if activation == "relu" else 1)
    return net.classify(x)


def cnn(net: Net, blocks: int, block: Callable[[str], str]) -> str:
    x = net.conv(net.reshape("x", 1, SIDE, SIDE), 1, 8)
    for _ in range(blocks):
        x = block(x)
    return net.classify(net.reshape(x, 8 * SIDE * SIDE), 8 * SIDE * SIDE)


def resnet(net: Net, blocks: int) -> str:
    def layer(x: str) -> str:
        return net.batch_norm(net.conv(x, 8, 8), 8)

    return cnn(
        net, blocks, lambda x: net.op("relu", net.op("elementwise_add", x, layer(net.op("relu", layer(x)))))
    )


def mobilenet(net: Net) -> str:
    def block(x: str) -> str:
        x = net.op("relu6", net.batch_norm(net.conv(x, 8, 16, 1), 16))
        x = net.op("relu6", net.batch_norm(net.conv(x, 16, 16, groups=16), 16))
        return net.batch_norm(net.conv(x, 16, 8, 1), 8)

    return cnn(net, 4, block)


def transformer(net: Net, norm: Callable[[str], str], gain: float = 1) -> str:
    x = net.op(
        "elementwise_add", net.linear(net.reshape("x", SIDE, SIDE), SIDE), net.stored([SIDE, WIDTH], std=0.5)
    )
    for _ in range(2):
        normed = norm(x)
        queries, keys = (net.scale(net.linear(normed), gain) for _ in range(2))
        scores = net.scale(net.op("matmul_v2", queries, keys, trans_y=True), WIDTH**-0.5 / gain**2)
        x = net.op("elementwise_add", x, net.op("matmul_v2", net.op("softmax", scores), net.linear(normed)))
        x = net.op("elementwise_add", x, net.linear(net.op("gelu", net.linear(norm(x)))))
    return net.classify(net.op("reduce_mean", norm(x), dim=[1]))


def running_centre(net: Net) -> str:
    """Its features are of no use until a slow average has found their centre."""
    centre = net.stored([SIDE * SIDE], 42, kind="state")
    shifted = net.scale("x", 1, 40)
    step = net.scale(net.op("elementwise_sub", net.op("reduce_mean", shifted, dim=[0]), centre), 0.007)
    features = net.op("relu", net.scale(net.op("elementwise_sub", shifted, centre), 1))
    net.op("assign", net.op("elementwise_add", centre, step, name="moved"), name=centre)
    return net.classify(features, SIDE * SIDE)


def saturated_sigmoid(net: Net) -> str:
    logits = net.scale(net.linear(net.op("tanh", net.stem()), outputs=CLASSES), 1, 12)
    return net.op(
        "mean", net.op("bce_loss", net.op("sigmoid", logits, name="p"), net.one_hot(), slots="X Label > Out")
    )


def log_of_softmax(net: Net) -> str:
    p = net.op("softmax", net.linear(net.stem(), outputs=CLASSES, gain=4), name="p")
    return net.scale(net.op("mean", net.op("elementwise_mul", net.op("log", p), net.one_hot())), -CLASSES)


def offset_input(net: Net) -> str:
    return net.classify(net.layer_norm(net.scale("x", 1, 1e4, name="raw")), SIDE * SIDE)


def scaled_loss(net: Net, factor: float) -> str:
    return net.scale(mlp(net), factor)


def large_rms_input(net: Net) -> str:
    return net.classify(net.rms_norm(net.scale(net.stem(), 400)))


@dataclass
class Case:
    build: Callable[[Net], str]
    # Flags of the half run and its audit alone, and of every command.
    half: str = ""
    common: str = "--optimizer adam --lr 3e-3"


HEALTHY = {
    "linear": Case(lambda net: net.classify("x", SIDE * SIDE), common="--optimizer sgd --lr 0.05"),
    "mlp": Case(mlp),
    "mlp at o3": Case(mlp, "--level o3"),
    "deep tanh": Case(lambda net: mlp(net, 12, "tanh")),
    "dropout": Case(
        lambda net: mlp(net, between=lambda x: net.op("dropout", x, slots="X > Out Mask", dropout_prob=0.2))
    ),
    "layer norms": Case(lambda net: mlp(net, 8, "gelu", net.layer_norm)),
    "10 batch norms": Case(lambda net: mlp(net, 10, between=net.batch_norm)),
    "20 batch norms": Case(lambda net: mlp(net, 20, between=net.batch_norm)),
    "cnn": Case(lambda net: cnn(net, 2, lambda x: net.conv(net.op("relu", x), 8, 8))),
    "resnet": Case(lambda net: resnet(net, 8), common="--optimizer momentum --lr 2e-3"),
    "mobilenet": Case(mobilenet),
    "transformer": Case(lambda net: transformer(net, lambda x: net.layer_norm(x, 2))),
    "transformer with RMS norms": Case(lambda net: transformer(net, net.rms_norm)),
    "running centre": Case(running_centre),
    "saturated sigmoid": Case(saturated_sigmoid, common="--optimizer adam --lr 3e-2"),
    "log of softmax": Case(log_of_softmax),
    "offset input": Case(offset_input),
    "large RMS input": Case(large_rms_input),
}
# A fault may harm only one of the half types; training decides.
PLANTED = {
    "activations overflow": Case(
        lambda net: net.classify(net.layer_norm(net.scale(net.linear(net.stem(300), gain=300), 1)))
    ),
    "scores overflow": Case(lambda net: transformer(net, net.rms_norm, 100)),
    "squares overflow": Case(large_rms_input, "--keep-half squares_*"),
    "frozen average": Case(running_centre, "--keep-half moved"),
    "sigmoid rounds to 1": Case(saturated_sigmoid, "--keep-half p", "--optimizer adam --lr 3e-2"),
    "softmax rounds to 0": Case(log_of_softmax, "--keep-half p"),
    "input collapses": Case(offset_input, "--keep-half raw"),
    "gradients vanish": Case(
        lambda net: scaled_loss(net, 1e-7), "--loss-scale none", "--optimizer adam --lr 3e-3 --epsilon 1e-15"
    ),
    "scale too high": Case(lambda net: scaled_loss(net, 100), "--loss-scale 65536"),
    "updates vanish": Case(mlp, "--level o3", "--optimizer sgd --lr 1e-4"),
}


def write_data(folder: Path, seed: int) -> None:
    """Noisy copies of ten patterns."""
    rng = np.random.default_rng(seed)
    patterns = rng.standard_normal((CLASSES, SIDE * SIDE))
    for name, rows in (("train", 4096), ("test", 1024)):
        label = rng.integers(CLASSES, size=(rows, 1))
        x = 0.5 * patterns[label[:, 0]] + rng.standard_normal((rows, SIDE * SIDE))
        np.savez(folder / f"{name}.npz", x=x.astype(np.float32), label=label)


def summary(binary: Path, folder: Path, command: str) -> dict[str, Any]:
    line = [
        str(binary.resolve()),
        *command.split(),
        "--data",
        "train.npz",
        "--device",
        "cpu",
        "--threads",
        "1",
        "--json",
    ]
    done = subprocess.run(line, cwd=folder, capture_output=True, text=True)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    if not lines:
        raise SystemExit(f"{command}: {done.stderr}")
    return {key: value for line in lines for key, value in line.get("summary", {}).items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--halfpass", type=Path, default=Path("target/release/halfpass"), metavar="BINARY")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", choices=HEALTHY | PLANTED, metavar="NAME")
    arguments = parser.parse_args()
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder, arguments.seed)

        def held_out_loss(flags: str, steps: int = STEPS) -> float:
            command = f"run {flags} --steps {steps} --eval test.npz"
            return float(summary(arguments.halfpass, folder, command).get("eval", {}).get("loss", math.nan))

        for name, case in (HEALTHY | PLANTED).items():
            if arguments.only and name not in arguments.only:
                continue
            net = Net()
            (folder / "net.json").write_text(net.to_json(case.build(net)))
            common = f"net.json --seed {arguments.seed} {case.common}"
            first, last = held_out_loss(common, 0), held_out_loss(common)
            if not last < first:
                raise SystemExit(f"{name} does not learn in fp32: {first}, then {last}")
            for dtype in ("fp16", "bf16"):
                flags = f"{common} --dtype {dtype} {case.half}"
                audit = summary(arguments.halfpass, folder, f"audit {flags}")
                progress = (first - held_out_loss(flags)) / (first - last)
                outcomes = [["found", "MISS"], ["FALSE ALARM", "rightly passed"]]
                outcome = outcomes[progress >= LEAST_PROGRESS][audit["passed"]]
                counts[f"{dtype} {outcome.lower()}"] += 1
                figures = f"error {float(audit['error']):.1e}, gradient {float(audit['gradient_error']):.1e}"
                verdict = f"{outcome:14}  {figures}  {audit['cause'] or ''}"
                print(f"{name:27} {dtype}  progress {progress:5.2f}  {verdict}", flush=True)
    print(", ".join(f"{outcome}: {count}" for outcome, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
