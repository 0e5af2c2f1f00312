"""Exports small models with Python's `if` and `for`, and runs their rewrites in Paddle.

python control_flow.py make tests/data/control_flow    # after tests/onnx/control_flow.py, whose feed it reads
python control_flow.py run PREFIX...                   # prints each one's output on `feed.safetensors`
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn, static
from paddle.base import core
from paddle.base.proto import framework_pb2 as pb
from safetensors.numpy import load_file, save_file

ROWS = 3


class Layers(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.table = nn.Linear(4, 4), nn.Linear(4, 4), nn.Embedding(4, 4)


class Choice(Layers):
    """The branch that is not taken makes NaN, and looks up rows that the table lacks."""

    def forward(self, x: paddle.Tensor, ids: paddle.Tensor) -> paddle.Tensor:
        h = self.first(x)
        if x.mean() > 0:
            h = self.second(h * x.sqrt() + self.table(ids))
            if x.max() > 100:
                h = self.first(h)
        else:
            h = self.second(h * (-x).log())
        return self.first(h)


class Steps(Layers):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        h, states = self.first(x[:, 0]), []
        for step in range(paddle.shape(x)[1]):
            mixed = self.first(x[:, step]) + self.second(h)
            if step % 2 == 0:
                h = paddle.tanh(mixed)
            elif x.mean() > 0:
                h = self.second(mixed)
            states.append(h)
        return paddle.stack(states, axis=1)


class Rows(Layers):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        total = paddle.zeros([5, 4])
        for row in x:
            total = total + self.first(row)
        if total.sum() > 0:
            return x * total
        return self.second(x) - total


class Window(Layers):
    """Writes to its own input, leaves its loop early, and takes a list apart."""

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        states = []
        for step in range(paddle.shape(x)[1]):
            if step > 3:
                break
            x = self.first(x)
            states.append(x)
        last = states.pop()
        return paddle.concat(states[1:], axis=1)[:, 3:8] + self.second(last)


class Filling(Layers):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        states, h = paddle.zeros_like(x), x[:, 0]
        for step in range(paddle.shape(x)[1]):
            h = paddle.tanh(self.first(h) + x[:, step])
            states[:, step] = h
        return states


class Shrinking(Layers):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        while x.abs().max() > 0.1:
            x = self.first(x) * 0.1
        return self.second(x)


def batches(folder: Path) -> list[dict[str, np.ndarray]]:
    feed = load_file(folder / "feed.safetensors")
    return [{name: feed[name][at : at + ROWS] for name in ("x", "ids")} for at in (0, ROWS)]


def strip_call_stacks(path: Path) -> None:
    program = pb.ProgramDesc.FromString(path.read_bytes())
    for attr in (it for block in program.blocks for op in block.ops for it in op.attrs):
        if attr.name == "op_callstack":
            del attr.strings[:]
    path.write_bytes(program.SerializeToString())


def make(folder: Path) -> None:
    paddle.seed(0)
    specs = [static.InputSpec([None, None, 4], name="x"), static.InputSpec([None, None], "int64", "ids")]
    for kind in (Choice, Steps, Rows, Shrinking, Window, Filling):
        model, prefix, outputs = kind(), folder / kind.__name__.lower(), []
        inputs = specs if kind is Choice else specs[:1]
        slopes = {f"slope/{it.name}": np.zeros(2) for it in model.parameters() if kind is Choice}
        for number, batch in enumerate(batches(folder)):
            model.clear_gradients()
            outputs.append(model(*(paddle.to_tensor(batch[it.name]) for it in inputs)))
            outputs[-1].square().mean().backward()
            for weight in (it for it in model.parameters() if slopes and it.grad is not None):
                slopes[f"slope/{weight.name}"][number] = float((weight * weight.grad).sum())
        save_file({"y": paddle.stack(outputs).numpy(), **slopes}, prefix.with_suffix(".safetensors"))
        paddle.jit.save(model, str(prefix), input_spec=inputs)
        prefix.with_suffix(".pdiparams.info").unlink()
        strip_call_stacks(prefix.with_suffix(".pdmodel"))


def run(prefix: str, batch: dict[str, np.ndarray]) -> list[float]:
    """With fp64 in place of fp16, for which the CPU lacks kernels. A missing cast fails all the same."""
    executor, half, wide = static.Executor(), core.VarDesc.VarType.FP16, core.VarDesc.VarType.FP64
    program, feeds, fetches = static.load_inference_model(prefix, executor)
    for var in program.list_vars():
        if var.type == core.VarDesc.VarType.LOD_TENSOR and var.dtype == half:
            var.desc.set_dtype(wide)
            if var.persistable:
                var.set_value(np.array(var.get_value()).astype("float64"))
    for op in (it for block in program.blocks for it in block.ops):
        for name in {"dtype", "in_dtype", "out_dtype"} & set(op.attr_names):
            if op.attr(name) == int(half):
                op._set_attr(name, int(wide))
    return [float(it) for it in executor.run(program, {name: batch[name] for name in feeds}, fetches)[0].flat]


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(Path(sys.argv[2]))
    else:
        paddle.enable_static()
        for argument in sys.argv[2:]:
            values = []
            for feed in batches(Path()):
                # Paddle cannot run a program with a tensor array twice in one scope.
                with static.scope_guard(static.Scope()):
                    values += run(argument, feed)
            print(json.dumps(values))
