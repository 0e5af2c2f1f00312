"""Models that differ between training and evaluation.

Usage: modes.py dropouts   writes programs in training mode, and prints Paddle's loss for each in eval mode
       modes.py exports    writes one model in each of the ways that Paddle offers
       modes.py average    writes a program that averages its weights, and its inference model
       modes.py load       prints what Paddle makes of the files that were exported from that program

Files are in the working directory, and results are JSON.
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import paddle
from paddle import nn, static
from paddle.nn import functional
from safetensors.numpy import load_file, save_file

ROWS, STEPS = 4, 5
SAMPLE = [3, 2, 4]


def drop_path(x, training, p=0.3):
    """As PaddleClas writes it."""
    if not training:
        return x
    keep = paddle.to_tensor(1 - p, dtype=x.dtype)
    shape = (paddle.shape(x)[0],) + (1,) * (x.ndim - 1)
    return x.divide(keep) * paddle.floor(keep + paddle.rand(shape).astype(x.dtype))


def scaled_mask(x):
    return (paddle.rand([paddle.shape(x)[0], 3, 1, 1]) < 0.8).astype("float32") / 0.8


def scaled_last(x, training):
    return x * (paddle.rand(paddle.shape(x)) > 0.25).astype("float32") / 0.75 if training else x


def shared(x, training):
    mask = scaled_mask(x) if training else 1.0
    return paddle.tanh(x * mask) * mask


def selected(x, training):
    return paddle.where(paddle.rand(paddle.shape(x)) > 0.2, x / 0.8, paddle.zeros_like(x)) if training else x


def along(axis, mode="upscale_in_train", p=0.3):
    return lambda x, training: functional.dropout(x, p, axis, training, mode)


def twice(layer):
    return lambda x, training: layer(layer(x, training), training)


def hidden_part(x, _):
    mask = (paddle.rand(paddle.shape(x)) >= 0.5).astype("float32")
    return paddle.tanh(x * mask / 0.5) + (1 - mask)


DROPOUTS = {
    "2d": lambda x, training: functional.dropout2d(x, 0.3, training),
    "2d_nhwc": lambda x, training: functional.dropout2d(x, 0.1, training, "NHWC"),
    "2d_one_channel": lambda x, training: functional.dropout2d(x[:, :1], 0.3, training),
    "3d": lambda x, training: functional.dropout3d(x.unsqueeze(2), 0.6, training),
    "axis": along(1),
    "axis_downscaled": along([0, 2], "downscale_in_infer"),
    "all_dropped": along(0, "downscale_in_infer", 1.0),
    "doubled_downscaled": lambda x, training: along(1, "downscale_in_infer", 0.5)(2 * x, training),
    "of_ones": lambda x, training: x + along(1, "downscale_in_infer")(paddle.ones_like(x), training),
    "axis_twice": twice(along(1, p=0.5)),
    "alpha": lambda x, training: functional.alpha_dropout(x, 0.2, training),
    "alpha_zero": lambda x, training: functional.alpha_dropout(x, 0.0, training),
    "path": drop_path,
    "scaled_last_twice": twice(scaled_last),
    "shared": shared,
    "selected": selected,
}
NOISES = {
    "vae": lambda x, _: x + paddle.exp(x) * paddle.randn(paddle.shape(x)),
    "jitter": lambda x, _: x * paddle.uniform(paddle.shape(x), min=0.5, max=1.5),
    "masked": lambda x, _: x * (paddle.rand([paddle.shape(x)[0], 3, 2, 1]) >= 0.5).astype("float32"),
    "hidden_part": hidden_part,
}


@contextmanager
def programs():
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        yield main, startup


def write(name, main, startup):
    Path(f"{name}.pdmodel").write_bytes(main.desc.serialize_to_string())
    Path(f"{name}_startup.pdmodel").write_bytes(startup.desc.serialize_to_string())


def feed():
    data = {"x": np.random.default_rng(0).normal(size=[ROWS, *SAMPLE]).astype("float32")}
    save_file(data, "data.safetensors")
    return data


def linear(x, seed):
    weight = np.random.default_rng(seed).normal(size=[4, 4]).astype("float32")
    return nn.Linear(4, 4, paddle.ParamAttr(initializer=nn.initializer.Assign(weight)))(x)


def dropouts(executor):
    losses, data = {}, feed()
    for name, layer in (DROPOUTS | NOISES).items():
        for training in [True, False]:
            with programs() as (main, startup):
                # Paddle's alpha dropout cannot run with an open batch size.
                x = static.data("x", [ROWS if name.startswith("alpha") else -1, *SAMPLE])
                loss = (linear(layer(linear(x, 1), training), 2) + 1).square().mean()
                if training:
                    paddle.optimizer.SGD(0.01).minimize(loss)
                    write(name, main, startup)
        executor.run(startup)
        losses[name] = float(executor.run(main, data, [loss])[0]) if name in DROPOUTS else None
    return losses


def exports(executor):
    def model():
        return nn.Sequential(nn.Conv2D(3, 3, 1), nn.BatchNorm2D(3), nn.Dropout(), nn.Flatten(), nn.Dropout())

    with programs() as (main, startup):
        model()(static.data("x", [-1, *SAMPLE]))
    executor.run(startup)
    static.save(main, "static")
    weights = {name: np.array(value) for name, value in paddle.load("static.pdparams").items()}
    save_file(weights, "static.pdmodel.safetensors")
    paddle.disable_static()
    for mode in ["train", "eval"]:
        layer = model()
        getattr(layer, mode)()
        paddle.jit.save(layer, mode, [static.InputSpec([None, *SAMPLE], name="x")])


@contextmanager
def averaging():
    with programs() as (main, startup):
        x = static.data("x", [-1, *SAMPLE])
        y = linear(nn.BatchNorm2D(3)(linear(x, 1)), 2)
        test = main.clone(for_test=True)
        paddle.optimizer.Momentum(0.05).minimize((y - x).square().mean())
        ema = static.ExponentialMovingAverage(0.8)
        ema.update()
        window = paddle.incubate.ModelAverage(0.5, min_average_window=2, max_average_window=3)
        yield main, startup, test, ema, window, x, y


def average(executor):
    data = feed()
    with averaging() as (main, startup, test, ema, window, x, y):
        write("average", main, startup)
        executor.run(startup)
        static.save_inference_model("./inference", x, y, executor, program=test)
        for _ in range(STEPS):
            executor.run(main, data)
        results = {"last": executor.run(test, data, [y.name])[0]}
        for name, averages in [("averaged", ema), ("window", window)]:
            with averages.apply(executor):
                results[name] = executor.run(test, data, [y.name])[0]
    return {name: value.ravel().tolist() for name, value in results.items()}


def load(executor):
    data, results = feed(), {}
    inference, _, outputs = static.load_inference_model("./inference", executor)
    results["inference"] = executor.run(inference, data, outputs)[0]
    with averaging() as (main, startup, _, ema, window, _, _):
        executor.run(startup)
        static.load_vars(executor, ".", main, predicate=static.io.is_persistable, filename="whole.pdiparams")
        with ema.apply(executor):
            results["whole"] = executor.run(inference, data, outputs)[0]
        executor.run(startup)
        for name, value in load_file("named.safetensors").items():
            main.global_block().var(name).set_value(value)
        for name, averages in [("named", ema), ("window", window)]:
            with averages.apply(executor):
                results[name] = executor.run(inference, data, outputs)[0]
    paddle.disable_static()
    results["jit"] = paddle.jit.load("./inference")(paddle.to_tensor(data["x"])).numpy()
    return {name: value.ravel().tolist() for name, value in results.items()}


if __name__ == "__main__":
    paddle.enable_static()
    command = {command.__name__: command for command in [dropouts, exports, average, load]}[sys.argv[1]]
    print(json.dumps(command(static.Executor(paddle.CPUPlace()))))
