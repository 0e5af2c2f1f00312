"""Writes GPT-2 or ResNet-50 as a native program whose startup draws the weights. It needs only Python.

    python3 benches/peers/programs.py gpt2-full gpt2.json
    halfpass bench gpt2.json --add-loss cross-entropy --optimizer adamw --batch-size 16

The batch is left open. The ops are those that halfpass.torch makes of the modules in networks.py.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from workloads import BOTTLENECKS, GPT2, Bottlenecks, Gpt2

Init = tuple[str, dict[str, float]]
ZEROS: Init = "fill_constant", {"value": 0.0}
ONES: Init = "fill_constant", {"value": 1.0}
RESULT_SLOTS = {"conv2d": "Output", "batch_norm": "Y", "layer_norm": "Y"}


def normal(deviation: float) -> Init:
    return "gaussian_random", {"mean": 0.0, "std": deviation}


class Program:
    def __init__(self) -> None:
        self.vars: list[dict[str, Any]] = []
        self.ops: list[dict[str, Any]] = []
        self.startup: list[dict[str, Any]] = []

    def data(self, name: str, dtype: str, shape: list[int]) -> str:
        self.vars.append({"name": name, "kind": "data", "dtype": dtype, "shape": [-1, *shape]})
        return name

    def weight(self, name: str, shape: list[int], init: Init, kind: str = "param") -> str:
        self.vars.append({"name": name, "kind": kind, "dtype": "fp32", "shape": shape})
        attrs = {"shape": shape, "dtype": "fp32", **init[1]}
        self.startup.append({"type": init[0], "outputs": {"Out": [name]}, "attrs": attrs})
        return name

    def several(self, count: int, kind: str, **arguments: Any) -> list[str]:
        """Adds an op with `count` results. Arguments with a capital are inputs, and the others attributes."""
        results = [f"{kind}_{len(self.ops)}.{index}" for index in range(count)]
        inputs = {slot: [name] for slot, name in arguments.items() if slot[0].isupper()}
        attrs = {key: value for key, value in arguments.items() if key not in inputs}
        outputs = {RESULT_SLOTS.get(kind, "Out"): results}
        self.ops.append({"type": kind, "inputs": inputs, "outputs": outputs, "attrs": attrs})
        return results

    def op(self, kind: str, **arguments: Any) -> str:
        return self.several(1, kind, **arguments)[0]

    def add(self, x: str, y: str) -> str:
        return self.op("elementwise_add", X=x, Y=y)

    def linear(self, name: str, x: str, inputs: int, outputs: int) -> str:
        weight = self.weight(f"{name}.weight", [outputs, inputs], normal(0.02))
        product = self.op("matmul_v2", X=x, Y=weight, trans_y=True)
        return self.add(product, self.weight(f"{name}.bias", [outputs], ZEROS))

    def affine(self, name: str, width: int) -> dict[str, str]:
        scale, bias = (
            self.weight(f"{name}.weight", [width], ONES),
            self.weight(f"{name}.bias", [width], ZEROS),
        )
        return {"Scale": scale, "Bias": bias}

    def layer_norm(self, name: str, x: str, width: int) -> str:
        return self.op("layer_norm", X=x, **self.affine(name, width), begin_norm_axis=2)

    def normed_conv(self, name: str, x: str, inputs: int, outputs: int, size: int, stride: int = 1) -> str:
        init = normal((2 / (outputs * size * size)) ** 0.5)
        weight = self.weight(f"{name}.conv.weight", [outputs, inputs, size, size], init)
        x = self.op("conv2d", Input=x, Filter=weight, strides=[stride] * 2, paddings=[size // 2] * 2)
        mean = self.weight(f"{name}.norm.running_mean", [outputs], ZEROS, "state")
        variance = self.weight(f"{name}.norm.running_var", [outputs], ONES, "state")
        return self.op(
            "batch_norm", X=x, **self.affine(f"{name}.norm", outputs), Mean=mean, Variance=variance
        )

    def causal_attention(self, qkv: str, size: Gpt2) -> str:
        def swap_heads(x: str) -> str:
            return self.op("transpose2", X=x, axis=[0, 2, 1, 3])

        def positions(*shape: int) -> str:
            return self.op("assign_value", shape=shape, dtype="int64", int64_values=[*range(size.tokens)])

        features = size.width // size.heads
        parts = self.several(3, "split", X=qkv, num=3, axis=2)
        parts = [self.op("reshape2", X=part, shape=[0, 0, size.heads, features]) for part in parts]
        query, key, value = map(swap_heads, parts)
        scores = self.op("matmul_v2", X=self.op("scale", X=query, scale=features**-0.5), Y=key, trans_y=True)
        is_past = self.op("less_equal", X=positions(size.tokens), Y=positions(size.tokens, 1))
        is_past = self.op("expand_as_v2", X=is_past, Y=scores)
        hidden = self.op("fill_any_like", X=is_past, dtype="fp32", value="-inf")
        shares = self.op("softmax", X=self.op("where", Condition=is_past, X=scores, Y=hidden))
        mixed = swap_heads(self.op("matmul_v2", X=shares, Y=value))
        return self.op("reshape2", X=mixed, shape=[0, 0, size.width])

    def gpt2(self, size: Gpt2) -> str:
        width = size.width
        table = self.weight("tokens.weight", [size.vocabulary, width], normal(0.02))
        x = self.op("lookup_table_v2", Ids=self.data("x", "int64", [size.tokens]), W=table)
        x = self.add(x, self.weight("positions.weight", [size.tokens, width], normal(0.02)))
        for name in (f"blocks.{layer}" for layer in range(size.layers)):
            qkv = self.linear(f"{name}.qkv", self.layer_norm(f"{name}.norm1", x, width), width, 3 * width)
            x = self.add(x, self.linear(f"{name}.out", self.causal_attention(qkv, size), width, width))
            up = self.linear(f"{name}.up", self.layer_norm(f"{name}.norm2", x, width), width, 4 * width)
            up = self.op("gelu", X=up, approximate=True)
            x = self.add(x, self.linear(f"{name}.down", up, 4 * width, width))
        return self.op("matmul_v2", X=self.layer_norm("norm", x, width), Y=table, trans_y=True)

    def bottlenecks(self, size: Bottlenecks) -> str:
        def relu(x: str) -> str:
            return self.op("relu", X=x)

        x = self.data("x", "fp32", [3, size.side, size.side])
        x = relu(self.normed_conv("stem", x, 3, size.width, 7, 2))
        x = self.op("pool2d", X=x, pooling_type="max", ksize=[3, 3], strides=[2, 2], paddings=[1, 1])
        for index, (inputs, inner, stride) in enumerate(size.blocks()):
            name = f"blocks.{index}"
            y = relu(self.normed_conv(f"{name}.narrow", x, inputs, inner, 1))
            y = relu(self.normed_conv(f"{name}.mix", y, inner, inner, 3, stride))
            y = self.normed_conv(f"{name}.widen", y, inner, 4 * inner, 1)
            if inputs != 4 * inner:
                x = self.normed_conv(f"{name}.shortcut", x, inputs, 4 * inner, 1, stride)
            x = relu(self.add(y, x))
        x = self.op("pool2d", X=x, pooling_type="avg", ksize=[1, 1], adaptive=True)
        x = self.op("flatten_contiguous_range", X=x, start_axis=1, stop_axis=-1)
        return self.linear("head", x, 4 * inner, size.classes)


def write(name: str, path: Path) -> None:
    program = Program()
    logits = program.gpt2(GPT2[name]) if name in GPT2 else program.bottlenecks(BOTTLENECKS[name])
    blocks = {"main": {"vars": program.vars, "ops": program.ops}, "startup": {"ops": program.startup}}
    path.write_text(json.dumps({"format": "halfpass", "version": 1, "outputs": [logits], **blocks}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=[*GPT2, *BOTTLENECKS])
    parser.add_argument("path", type=Path)
    write(**vars(parser.parse_args()))
