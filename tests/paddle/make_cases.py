"""Regenerate tests/data/paddle with Paddle 2.6.2 in static mode: python make_cases.py [NAME ...]"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn, static
from paddle.base import core, framework
from safetensors.numpy import load_file, save_file

CASE_FOLDER = Path(__file__).parents[1] / "data" / "paddle"
STEPS = 8
Tensors = dict[str, np.ndarray]
Rng = np.random.Generator


@dataclass
class Case:
    net: Callable[[], static.Variable]  # appends the forward pass and returns the loss
    optimizer: dict[str, Any]
    batch: int = 0
    feed: Callable[[Rng, int], Tensors] | None = None  # None: program files only


def make_optimizer(spec: dict[str, Any]) -> paddle.optimizer.Optimizer:
    args = dict(spec)
    if "l2_decay" in args:
        args["weight_decay"] = paddle.regularizer.L2Decay(args.pop("l2_decay"))
    if "clip_global_norm" in args:
        args["grad_clip"] = nn.ClipGradByGlobalNorm(args.pop("clip_global_norm"))
    return getattr(paddle.optimizer, args.pop("type"))(**args)


def serialize(program: static.Program) -> bytes:
    """The ProgramDesc bytes without the Python tracebacks that Paddle stores in every op."""
    desc = core.ProgramDesc(program.desc)
    for block in map(desc.block, range(desc.num_blocks())):
        for op in map(block.op, range(block.op_size())):
            op.remove_attr("op_callstack")
    return desc.serialize_to_string()


def write(case: Case, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    paddle.seed(1)
    framework._name_scope = framework.NameScope()  # op_namescope counts across programs otherwise
    main, startup = static.Program(), static.Program()
    with paddle.utils.unique_name.guard(), static.program_guard(main, startup):
        loss = case.net()
        (folder / "forward.pdmodel").write_bytes(serialize(main))
        forward_state = [v.name for v in main.list_vars() if v.persistable]
        _, params_grads = make_optimizer(case.optimizer).minimize(loss)
    (folder / "main.pdmodel").write_bytes(serialize(main))
    (folder / "startup.pdmodel").write_bytes(serialize(startup))
    if case.feed is None:
        return

    def save(stem: str, tensors: Tensors) -> None:
        row_major = {name: np.array(value, order="C") for name, value in tensors.items()}
        save_file(row_major, folder / f"{stem}.safetensors")

    def state(names: list[str]) -> Tensors:
        return {name: np.array(scope.find_var(name).get_tensor()) for name in names}

    exe, scope = static.Executor(paddle.CPUPlace()), static.Scope()
    exe.run(startup, scope=scope)
    save("init", state([v.name for v in startup.list_vars() if v.persistable]))
    feed = case.feed(np.random.default_rng(1), STEPS * case.batch)
    save("feed", feed)

    # Clipping overwrites NAME@GRAD, so the gradients come from a copy cut after the backward pass.
    backward = main.clone()
    for index, op in reversed(list(enumerate(backward.global_block().ops))):
        if op.attr("op_role") & 2:
            backward.global_block()._remove_op(index)
    names = [f"{param.name}@GRAD" for param, _ in params_grads]
    before = state(forward_state)
    rows = [{k: v[i * case.batch :][: case.batch] for k, v in feed.items()} for i in range(STEPS)]
    save("grads", dict(zip(names, exe.run(backward, rows[0], names, scope=scope))))
    for name, value in before.items():  # undo that run's batch-norm statistics update
        scope.find_var(name).get_tensor().set(value, paddle.CPUPlace())

    losses = [exe.run(main, batch, [loss], scope=scope)[0].item() for batch in rows]
    save("final", state(forward_state))
    expected = {
        "paddle": paddle.__version__,
        "loss": loss.name,
        "batch": case.batch,
        "steps": STEPS,
        "losses": losses,
        "optimizer": case.optimizer,
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def write_inference(folder: Path) -> None:
    """The trained convbn as save_inference_model exports it, with its logits on one batch."""
    trained = CASE_FOLDER / "convbn"
    main = static.Program()
    with paddle.utils.unique_name.guard(), static.program_guard(main, static.Program()):
        convbn()
    block, exe = main.global_block(), static.Executor(paddle.CPUPlace())
    logits = block.var(next(op for op in block.ops if "cross_entropy" in op.type).input("Logits")[0])
    for name, value in load_file(trained / "final.safetensors").items():
        static.global_scope().var(name).get_tensor().set(value, paddle.CPUPlace())
    static.save_inference_model(str(folder / "model"), [block.var("x")], [logits], exe, program=main)
    program, _, outputs = static.load_inference_model(str(folder / "model"), exe)
    (folder / "model.pdmodel").write_bytes(serialize(program))
    feed = {"x": load_file(trained / "feed.safetensors")["x"][:4]}
    save_file(feed, folder / "feed.safetensors")
    save_file({outputs[0].name: exe.run(program, feed, outputs)[0]}, folder / "output.safetensors")


def clusters(shape: tuple[int, ...], classes: int) -> Callable[[Rng, int], Tensors]:
    """Noisy copies of one random pattern per class."""

    def feed(rng: Rng, rows: int) -> Tensors:
        label = rng.integers(0, classes, (rows, 1))
        x = rng.normal(size=(classes, *shape))[label[:, 0]] + 0.5 * rng.normal(size=(rows, *shape))
        return {"x": x.astype("float32"), "label": label}

    return feed


def successors(length: int, vocab: int) -> Callable[[Rng, int], Tensors]:
    """Tokens in 1..vocab-1, labelled with the next id; a row ends in up to three zeros."""

    def feed(rng: Rng, rows: int) -> Tensors:
        real = np.arange(length) < rng.integers(length - 3, length + 1, (rows, 1))
        tokens = rng.integers(1, vocab, (rows, length))
        return {"tokens": tokens * real, "label": (tokens % (vocab - 1) + 1) * real}

    return feed


def linear_feed(rng: Rng, rows: int) -> Tensors:
    x = rng.normal(size=(rows, 128))
    y = x @ rng.normal(size=(128, 256)) * 0.05
    return {"x": x.astype("float32"), "y": y.astype("float32")}


def classify(logits: static.Variable) -> static.Variable:
    return F.cross_entropy(logits, static.data("label", [-1, 1], "int64"))


def linear() -> static.Variable:
    return F.mse_loss(nn.Linear(128, 256)(static.data("x", [-1, 128])), static.data("y", [-1, 256]))


def mlp() -> static.Variable:
    x = static.nn.fc(static.data("x", [-1, 32]), 64, activation="relu")
    logits = static.nn.fc(static.nn.fc(x, 48, activation="tanh"), 10)
    return paddle.mean(F.softmax_with_cross_entropy(logits, static.data("label", [-1, 1], "int64")))


def convbn(dtype: str = "float32") -> static.Variable:
    def unit(x: static.Variable, channels: int, size: int, stride: int = 1) -> static.Variable:
        x = static.nn.conv2d(x, channels, size, stride, size // 2, bias_attr=False)
        return static.nn.batch_norm(x)

    x = static.data("x", [-1, 3, 16, 16])
    x = x if dtype == "float32" else x.astype(dtype)
    x = F.max_pool2d(F.relu(unit(x, 8, 3)), 3, 2, 1)
    x = F.relu(x + unit(F.relu(unit(x, 8, 3)), 8, 3))
    x = F.relu(unit(x, 16, 1, 2) + unit(F.relu(unit(x, 16, 3, 2)), 16, 3))
    logits = static.nn.fc(paddle.flatten(F.adaptive_avg_pool2d(x, 1), 1), 4)
    return classify(logits if dtype == "float32" else logits.astype("float32"))


def seedlm(vocab: int = 32, dim: int = 16, length: int = 12) -> static.Variable:
    x = nn.Embedding(vocab, dim, padding_idx=0)(static.data("tokens", [-1, length], "int64"))
    for _ in range(2):
        x = x + nn.Sequential(
            nn.LayerNorm(dim),
            nn.Linear(dim, 3 * dim),
            nn.Linear(3 * dim, dim),
            nn.Linear(dim, dim),
            nn.Dropout(0.0),
        )(x)
        x = x + nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.ReLU(), nn.Linear(4 * dim, dim), nn.Dropout(0.0)
        )(x)
    logits = nn.Linear(dim, vocab)(x).reshape([-1, vocab])
    label = static.data("label", [-1, length], "int64").reshape([-1])
    return F.cross_entropy(logits, label, ignore_index=0)


def encoder(
    layers: int = 2,
    dim: int = 32,
    heads: int = 4,
    hidden: int = 64,
    vocab: int = 32,
    length: int = 12,
    dropout: float = 0.0,
) -> static.Variable:
    x = nn.Embedding(vocab, dim)(static.data("tokens", [-1, length], "int64"))
    x = x + static.create_parameter([length, dim], "float32", name="position")
    layer = nn.TransformerEncoderLayer(dim, heads, hidden, dropout, activation="gelu")
    logits = nn.Linear(dim, vocab)(nn.TransformerEncoder(layer, layers)(x))
    return F.cross_entropy(logits, static.data("label", [-1, length], "int64"))


def control_flow() -> static.Variable:
    x = static.nn.fc(static.data("x", [-1, 8]), 8)
    left, right, again = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
    h = static.nn.cond(paddle.mean(x) > 0, lambda: F.relu(left(x)), lambda: paddle.tanh(right(x)))
    _, h = static.nn.while_loop(
        lambda i, h: i < 3, lambda i, h: [i + 1, paddle.tanh(again(h))], [paddle.zeros([1], "int64"), h]
    )
    return classify(static.nn.fc(h, 4))


def exotic() -> static.Variable:
    x = nn.Conv2DTranspose(3, 8, 2, stride=2)(static.data("x", [-1, 3, 8, 8]))
    x = F.interpolate(nn.PReLU()(nn.GroupNorm(2, 8)(x)), size=[12, 12], mode="bilinear")
    a, b = paddle.split(F.pad(x, [1, 1, 1, 1], mode="reflect"), 2, axis=1)
    x = paddle.concat([F.sigmoid(a) * F.silu(b), paddle.exp(paddle.clip(a, -1.0, 1.0))], axis=1)
    x = paddle.cumsum(x[:, :, 1:5, ::2].flatten(1), axis=1)
    best, _ = paddle.topk(F.log_softmax(nn.Linear(224, 10)(x)), 3)
    return F.smooth_l1_loss(best, static.data("y", [-1, 3]))


def resnet50() -> static.Variable:
    return classify(paddle.vision.models.resnet50()(static.data("x", [-1, 3, 224, 224])))


MOMENTUM = {"type": "Momentum", "learning_rate": 0.05, "momentum": 0.9}
ADAMW = {"type": "AdamW", "learning_rate": 0.005, "weight_decay": 0.01, "clip_global_norm": 1.0}
CASES = {
    "linear": Case(linear, {"type": "Adam", "learning_rate": 0.001}, 64, linear_feed),
    "mlp": Case(mlp, MOMENTUM | {"l2_decay": 0.01}, 32, clusters((32,), 10)),
    "convbn": Case(convbn, MOMENTUM, 16, clusters((3, 16, 16), 4)),
    "seedlm": Case(seedlm, {"type": "SGD", "learning_rate": 0.1}, 16, successors(12, 32)),
    "encoder": Case(encoder, ADAMW, 16, successors(12, 32)),
    "half_convbn": Case(lambda: convbn("float16"), MOMENTUM),
    "control_flow": Case(control_flow, {"type": "SGD", "learning_rate": 0.1}),
    "exotic": Case(exotic, {"type": "RMSProp", "learning_rate": 0.001}),
    "resnet50": Case(resnet50, MOMENTUM | {"l2_decay": 0.0001}),
    "encoder12": Case(lambda: encoder(12, 768, 12, 3072, 32768, 128, 0.1), ADAMW | {"learning_rate": 0.0001}),
}

if __name__ == "__main__":
    paddle.enable_static()
    for case_name in sys.argv[1:] or [*CASES, "inference"]:
        case_folder = CASE_FOLDER / case_name
        if case_name == "inference":
            write_inference(case_folder)
        else:
            write(CASES[case_name], case_folder)
