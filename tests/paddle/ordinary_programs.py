"""Trains small models, written with Paddle's everyday API, and stores programs, data and results.

Usage: ordinary_programs.py FOLDER. The tests read tests/data/ordinary.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import paddle
from paddle import nn, static
from paddle.base import core
from paddle.nn import functional
from safetensors.numpy import save_file

BATCH, STEPS, LENGTH, WORDS, WIDTH = 4, 4, 5, 9, 4


def sized(tokens: paddle.Tensor) -> paddle.Tensor:
    """A causal decoder that knows neither its batch size nor its length."""
    batch, length = paddle.shape(tokens)[0], paddle.shape(tokens)[1]
    words = nn.Embedding(WORDS, WIDTH)
    places = paddle.arange(length, dtype="int64").unsqueeze(0).expand_as(tokens)
    x = words(tokens) + nn.Embedding(8, WIDTH)(places)
    first = static.create_parameter([1, 1, WIDTH], "float32")
    x = paddle.concat([first.expand([batch, -1, -1]), x], 1)[:, :length] + first.tile([batch, length, 1])
    mask = paddle.triu(paddle.full([length, length], -1e4), 1)
    x = functional.softmax(paddle.matmul(x, x, transpose_y=True) + mask) @ x
    x = x.reshape([batch * length, WIDTH])
    return paddle.matmul(x, words.weight, transpose_y=True).reshape([batch, length, WORDS])


def sparse(tokens: paddle.Tensor) -> paddle.Tensor:
    """Two sparse gradients, which are summed and then clipped."""
    words = nn.Embedding(WORDS, WIDTH, sparse=True)
    return nn.Linear(WIDTH, WORDS)(words(tokens) + words(tokens.flip(1)))


def instance_norm(tokens: paddle.Tensor) -> paddle.Tensor:
    """Paddle declares this op's statistics with the size -5: five channels times an unknown batch."""
    return nn.InstanceNorm1D(LENGTH)(nn.Embedding(WORDS, WORDS)(tokens).reshape([-1, LENGTH, WORDS]))


def write_program(program: static.Program, path: Path) -> None:
    desc = core.ProgramDesc(program.desc)
    for index in range(desc.block(0).op_size()):
        desc.block(0).op(index).remove_attr("op_callstack")
    path.write_bytes(desc.serialize_to_string())


def write(model: Callable[[paddle.Tensor], paddle.Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    paddle.seed(1)
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        tokens = static.data("tokens", [-1, -1], "int64")
        loss = functional.cross_entropy(model(tokens), tokens)
        paddle.optimizer.SGD(0.5, grad_clip=nn.ClipGradByGlobalNorm(1.0)).minimize(loss)
    write_program(main, folder / "main.pdmodel")
    write_program(startup, folder / "startup.pdmodel")

    executor, scope = static.Executor(paddle.CPUPlace()), static.Scope()

    def save_weights(stem: str) -> None:
        names = [parameter.name for parameter in main.all_parameters()]
        weights = {name: np.array(scope.find_var(name).get_tensor()) for name in names}
        save_file(weights, folder / f"{stem}.safetensors")

    executor.run(startup, scope=scope)
    save_weights("init")
    data = np.random.default_rng(1).integers(0, WORDS, (STEPS * BATCH, LENGTH))
    save_file({"tokens": data}, folder / "feed.safetensors")
    batches = np.split(data, STEPS)
    losses = [executor.run(main, {"tokens": rows}, [loss], scope=scope)[0].item() for rows in batches]
    save_weights("final")
    expected = {"loss": loss.name, "batch": BATCH, "steps": STEPS, "losses": losses}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    paddle.enable_static()
    for function in sized, sparse, instance_norm:
        write(function, Path(sys.argv[1]) / function.__name__)
