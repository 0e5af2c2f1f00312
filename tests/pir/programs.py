"""Train small models in Paddle 3, and store programs, data and losses: programs.py FOLDER [NAME...].

Each model gets a folder like those of tests/data/pir, without the export.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from files import Tensors, blocks, read_state, results, save, state_names
from paddle import nn, optimizer, static
from paddle.nn import functional as F
from safetensors.numpy import save_file

sys.path.append(str(Path(__file__).parent.parent / "paddle"))
import ordinary_programs
import sequence_models
import unet

BATCH, STEPS = sequence_models.BATCH, sequence_models.STEPS
Model = Callable[[np.random.Generator], tuple[Any, Tensors]]
Layers = Callable[[Any], Any]


def fitted(shape: tuple[int, ...], layers: Layers, update: Callable[[], Any] | None = None) -> Model:
    """Brings the results of `layers`, which get a trained multiple of the data, close to one half."""

    def model(random: np.random.Generator) -> tuple[Any, Tensors]:
        x = static.data("x", [-1, *shape])
        start = nn.initializer.Uniform(0.5, 1.5)
        y = layers(x * static.create_parameter(shape, "float32", default_initializer=start))
        loss = paddle.add_n([((part - 0.5) ** 2).mean() for part in (y if isinstance(y, list) else [y])])
        (update() if update else optimizer.SGD(0.02)).minimize(loss)
        return loss, {"x": random.standard_normal((BATCH * STEPS, *shape), np.float32)}

    return model


def of_tokens(layers: Layers) -> Model:
    def model(random: np.random.Generator) -> tuple[Any, Tensors]:
        tokens = static.data("tokens", [-1, -1], "int64")
        loss = F.cross_entropy(layers(tokens), tokens)
        optimizer.SGD(0.5, grad_clip=nn.ClipGradByGlobalNorm(1.0)).minimize(loss)
        shape = (BATCH * STEPS, ordinary_programs.LENGTH)
        return loss, {"tokens": random.integers(0, ordinary_programs.WORDS, shape)}

    return model


def activations(x: Any) -> list[Any]:
    plain = [F.relu6, F.elu, F.selu, F.celu, F.mish, F.silu, F.swish, F.gelu, F.hardswish, F.hardsigmoid]
    plain += [F.softplus, F.softsign, F.leaky_relu, F.log_sigmoid, F.hardtanh, F.tanhshrink, F.log_softmax]
    return [function(x) for function in plain] + [nn.PReLU()(x), F.glu(x), F.normalize(x)]


def arithmetic(x: Any) -> list[Any]:
    positive = x.abs() + 1
    roots = [1 / positive, positive.rsqrt(), positive.log2(), 2**-positive, positive % 3, x.atan(), 2 - x]
    return [*roots, x.cumsum(1), x.tanh().prod(1), x.std(1), x.logsumexp(1), paddle.lerp(x, positive, 0.3)]


def ties(x: Any) -> list[Any]:
    """Paddle 3 shares a gradient among equals, and passes it at a bound."""
    level = F.relu(x) + 1 + (x - x.detach())
    return [level.min(1), paddle.maximum(level, paddle.ones_like(x)), level.clip(1, 2), level.amin(1)]


def indexing(x: Any) -> list[Any]:
    places = paddle.to_tensor([-1, 0, 2])
    picked = [x[:, ::-1], x[:, 1:, None], x[..., -1], x[:, places], paddle.index_select(x, places.abs(), 1)]
    ranked = [x.topk(2)[0], x.sort(1), paddle.take_along_axis(x, x.argsort(1), 1)]
    moved = [x.roll(1, 1), x.flip(1), paddle.tril(x), F.pad(x, [0, 0, 1, 2]), x.repeat_interleave(2, 1)]
    parts = [*x.split([1, -1], 1), *x.chunk(2, 1), *x.unbind(1), paddle.stack([x, -x], 1)]
    return [*picked, *ranked, *moved, *parts, x.masked_fill(x > 0, 0.25), paddle.where(x > 0, x, x * x)]


def assignment(x: Any) -> Any:
    y = x * 2
    y[:, 0] = 1.0
    y[:, 1:3] = x[:, 2:4].tanh()
    return y


def zeroing(x: Any) -> Any:
    """Without a tensor assigned after it, the gradient is another op."""
    y = x * 2
    y[:, 0] = 0.0
    return y


def transformer(x: Any) -> Any:
    start = nn.initializer.TruncatedNormal(std=0.02)
    x = x + static.create_parameter(x.shape[1:], "float32", default_initializer=start)
    mask = paddle.triu(paddle.full([3, 3], float("-inf")), 1)
    x = nn.TransformerDecoderLayer(8, 2, 8, 0.0, normalize_before=True)(x, x, mask)
    return paddle.einsum("bld,bmd->blm", x, x) / 8


def images(x: Any) -> list[Any]:
    depthwise = nn.Conv2D(4, 4, 3, padding="SAME", groups=4)(x)
    pooled = [F.avg_pool2d(x, 3, 2, 1), F.adaptive_max_pool2d(x, 2), nn.Conv1D(4, 2, 3)(x.flatten(2))]
    resized = [F.interpolate(x, scale_factor=1.5, mode=mode) for mode in ("nearest", "bilinear", "bicubic")]
    resized += [F.interpolate(x, paddle.shape(x)[2:] + 1), F.pixel_shuffle(x, 2)]
    grid = F.affine_grid(nn.Linear(144, 6)(x.flatten(1)).reshape([-1, 2, 3]) / 4, [BATCH, 4, 3, 3])
    volume = F.max_pool3d(nn.Conv3D(1, 2, 2)(x.unsqueeze(1)), 2)
    return [depthwise, *pooled, *resized, F.grid_sample(x, grid), volume, F.pad(x, [1] * 4, "reflect")]


def losses(x: Any) -> list[Any]:
    target = (x.detach() > 0).astype("float32")
    classes, probability = x.argmax(1), F.sigmoid(x)
    binary = [F.binary_cross_entropy(probability, target), F.binary_cross_entropy_with_logits(x, target)]
    distances = [F.smooth_l1_loss(x, target), F.l1_loss(x, target), F.cosine_similarity(x, target + 1)]
    smooth = F.cross_entropy(x, classes, label_smoothing=0.1)
    paddle.metric.accuracy(x, classes.unsqueeze(1))
    return [*binary, *distances, smooth, F.nll_loss(F.log_softmax(x), classes), F.kl_div(x, target)]


def adversarial(x: Any) -> Any:
    """Takes a gradient of its own before the one that trains."""
    layer = nn.Linear(4, 2)
    direction = static.gradients(layer(x).tanh().mean(), x)[0]
    return layer(x + 8 * direction.detach())


def dense(x: Any) -> Any:
    slow = paddle.ParamAttr(learning_rate=0.5)
    return nn.Linear(6, 2, weight_attr=slow)(nn.LayerNorm(6)(nn.Linear(4, 6)(x)))


UPDATES: dict[str, Callable[[], Any]] = {
    "scheduled": lambda: optimizer.Momentum(optimizer.lr.StepDecay(0.05, 100), use_nesterov=True),
    "amsgrad": lambda: optimizer.AdamW(0.01, amsgrad=True, grad_clip=nn.ClipGradByGlobalNorm(0.1)),
    "rmsprop": lambda: optimizer.RMSProp(0.01, centered=True, grad_clip=nn.ClipGradByNorm(0.5)),
    "adagrad": lambda: optimizer.Adagrad(0.05, weight_decay=paddle.regularizer.L1Decay(0.01)),
    "adadelta": lambda: optimizer.Adadelta(1.0, 1e-4),
    "adamax": lambda: optimizer.Adamax(0.01, weight_decay=0.1),
    "lamb": lambda: optimizer.Lamb(0.01),
}
MODELS: dict[str, Model] = {
    "unet": lambda _: (unet.build(), unet.feed()),
    "tagger": sequence_models.tagger,
    "crnn": sequence_models.crnn,
    "sized": of_tokens(ordinary_programs.sized),
    **{layers.__name__: fitted((4,), layers) for layers in (activations, arithmetic, ties, indexing, losses)},
    **{layers.__name__: fitted((4,), layers) for layers in (assignment, zeroing, adversarial)},
    "transformer": fitted((3, 8), transformer),
    "images": fitted((4, 6, 6), images),
    **{name: fitted((4,), dense, update) for name, update in UPDATES.items()},
}
# These have ops that halfpass only carries.
CARRIED: dict[str, Model] = {
    "unknown_layer": fitted(
        (4,), lambda x: nn.Linear(3, 2)(nn.Bilinear(4, 4, 3)(x, x)).abs().add(x[:, :2] ** 2).digamma()
    ),
    "unknown_optimizer": fitted((4,), dense, lambda: optimizer.NAdam(0.01)),
}


def write(model: Model, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    paddle.seed(1)
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        loss, feed = model(np.random.default_rng(1))
    save(main, folder / "main.json")
    save(startup, folder / "startup.json")
    ops = next(blocks(json.loads((folder / "main.json").read_text())["program"]))["ops"]
    number = results(ops[main.global_block().ops.index(loss.get_defining_op())])[loss.index()]["%"]

    # A scheduler writes to the global scope.
    executor, scope = static.Executor(paddle.CPUPlace()), static.global_scope()
    executor.run(startup, scope=scope)
    save_file(read_state(scope, state_names(main)), folder / "init.safetensors")
    save_file(feed, folder / "feed.safetensors")
    size = len(next(iter(feed.values()))) // STEPS
    batches = [{name: rows[at * size :][:size] for name, rows in feed.items()} for at in range(STEPS)]
    values = [executor.run(main, batch, [loss], scope=scope)[0].item() for batch in batches]
    expected = {"loss": number, "batch": size, "steps": STEPS, "losses": values}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    paddle.enable_static()
    for name in sys.argv[2:] or MODELS | CARRIED:
        with static.scope_guard(static.Scope()):
            write((MODELS | CARRIED)[name], Path(sys.argv[1]) / name)
