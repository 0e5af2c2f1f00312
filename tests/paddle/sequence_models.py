"""Trains recurrent models, and a small one with each adaptive optimizer; stores programs, data and results.

Usage: sequence_models.py FOLDER. The tests read tests/data/sequences.
The models use only `paddle.nn`, so they also build under Paddle 3.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from ordinary_programs import write_program
from paddle import nn, optimizer, static
from paddle.nn import functional
from safetensors.numpy import save_file

BATCH, STEPS = 4, 6
ROWS, LENGTH, WORDS, TAGS, LETTERS = BATCH * STEPS, 6, 11, 4, 5

Feed = dict[str, np.ndarray]


def tagger(random: np.random.Generator) -> tuple[paddle.Tensor, Feed]:
    """Two bidirectional LSTM layers over sentences of several lengths."""
    words, tags = static.data("words", [-1, LENGTH], "int64"), static.data("tags", [-1, LENGTH], "int64")
    lengths = static.data("lengths", [-1], "int64")
    encoded, _ = nn.LSTM(6, 5, 2, "bidirect")(nn.Embedding(WORDS, 6)(words), sequence_length=lengths)
    logits = nn.Linear(10, TAGS)(encoded).reshape([-1, TAGS])
    losses = functional.cross_entropy(logits, tags.reshape([-1]), reduction="none").reshape([-1, LENGTH])
    mask = functional.sequence_mask(lengths, LENGTH, "float32")
    loss = ((losses * mask).sum(1) / lengths.astype("float32")).mean()
    optimizer.Adam(0.05, epsilon=1e-5, grad_clip=nn.ClipGradByGlobalNorm(1.0)).minimize(loss)
    feed = {
        "words": random.integers(0, WORDS, (ROWS, LENGTH)),
        "lengths": random.integers(1, LENGTH + 1, ROWS),
    }
    return loss, feed | {"tags": feed["words"] % TAGS}


def crnn(random: np.random.Generator) -> tuple[paddle.Tensor, Feed]:
    """Convolutions turn an image into eight frames, which a bidirectional GRU reads for CTC."""
    image, text = static.data("image", [-1, 1, 4, 16]), static.data("text", [-1, 3], "int32")
    frames, letters = static.data("frames", [-1], "int64"), static.data("letters", [-1], "int64")
    first = [nn.Conv2D(1, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2D(2)]
    columns = nn.Sequential(*first, nn.Conv2D(4, 6, (2, 1)), nn.Tanh())(image)
    encoded, _ = nn.GRU(6, 5, direction="bidirect", time_major=True)(columns.squeeze(2).transpose([2, 0, 1]))
    loss = nn.CTCLoss()(nn.Linear(10, LETTERS)(encoded), text, frames, letters)
    optimizer.RMSProp(0.01, epsilon=1e-4).minimize(loss)
    feed = {"image": random.standard_normal((ROWS, 1, 4, 16), np.float32)}
    feed |= {"text": random.integers(1, LETTERS, (ROWS, 3), np.int32)}
    return loss, feed | {"frames": random.integers(5, 9, ROWS), "letters": random.integers(1, 4, ROWS)}


def regression(random: np.random.Generator) -> tuple[paddle.Tensor, Feed]:
    x, y = static.data("x", [-1, 3]), static.data("y", [-1, 2])
    loss = functional.mse_loss(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))(x), y)
    rows = random.standard_normal((ROWS, 3), np.float32)
    return loss, {"x": rows, "y": rows[:, :2] + 1}


# Each optimizer of the regression, and the flags that ask for the same.
OPTIMIZERS: dict[str, tuple[Callable[..., Any], dict[str, Any], str]] = {
    "rmsprop": (optimizer.RMSProp, {"rho": 0.8, "momentum": 0.5}, "--rho 0.8 --momentum 0.5"),
    "adagrad": (optimizer.Adagrad, {}, ""),
    "adadelta": (optimizer.Adadelta, {"epsilon": 0.01}, "--epsilon 0.01"),
    "adamax": (optimizer.Adamax, {"beta2": 0.9}, "--betas 0.9,0.9"),
    "lamb": (optimizer.Lamb, {}, ""),
}

Model = Callable[[np.random.Generator], tuple[paddle.Tensor, Feed]]


def train(model: Model, folder: Path, stem: str = "") -> tuple[dict[str, Any], Feed]:
    """Writes the programs, the data and the first weights, and returns the losses and the last weights."""
    folder.mkdir(parents=True, exist_ok=True)
    paddle.seed(1)
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        loss, feed = model(np.random.default_rng(1))
    write_program(main, folder / f"{stem or 'main'}.pdmodel")
    write_program(startup, folder / f"{stem and stem + '_'}startup.pdmodel")
    executor, scope = static.Executor(paddle.CPUPlace()), static.Scope()

    def weights() -> Feed:
        # A recurrent layer also declares one flat copy of its weights, which no op of main reads.
        read = {name for op in main.global_block().ops for name in op.input_arg_names}
        names = [parameter.name for parameter in main.all_parameters() if parameter.name in read]
        return {name: np.array(scope.find_var(name).get_tensor()) for name in names}

    executor.run(startup, scope=scope)
    save_file(weights(), folder / "init.safetensors")
    save_file(feed, folder / "feed.safetensors")
    batches = [{name: rows[at : at + BATCH] for name, rows in feed.items()} for at in range(0, ROWS, BATCH)]
    losses = [executor.run(main, batch, [loss], scope=scope)[0].item() for batch in batches]
    return {"loss": loss.name, "batch": BATCH, "steps": STEPS, "losses": losses}, weights()


def optimized(name: str) -> Model:
    def model(random: np.random.Generator) -> tuple[paddle.Tensor, Feed]:
        loss, feed = regression(random)
        kind, settings, _ = OPTIMIZERS[name]
        kind(0.05, grad_clip=nn.ClipGradByGlobalNorm(1.0), **settings).minimize(loss)
        return loss, feed

    return model


def main(root: Path) -> None:
    for model in tagger, crnn:
        expected, weights = train(model, root / model.__name__)
        save_file(weights, root / model.__name__ / "final.safetensors")
        (root / model.__name__ / "expected.json").write_text(json.dumps(expected) + "\n")
    folder, runs = root / "optimizers", {}
    train(regression, folder, "forward")
    for name, (*_, flags) in OPTIMIZERS.items():
        runs[name] = train(optimized(name), folder, name)[0] | {"flags": flags}
    (folder / "expected.json").write_text(json.dumps(runs) + "\n")


if __name__ == "__main__":
    paddle.enable_static()
    main(Path(sys.argv[1]))
