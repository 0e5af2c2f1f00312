"""Both ends of `paddle.jit`.

Usage: exports.py save FOLDER NAME...   writes FOLDER/NAME.pdmodel with its data and Paddle's outputs
       exports.py load FILE...          opens each NAME-SUFFIX.pdmodel, and prints a line of JSON about it
"""

import json
import shutil
import sys
from pathlib import Path

import gpu_check
import judge
import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from paddle.vision import models
from safetensors.numpy import load_file, save_file

ROWS, CLASSES = 8, 4
IMAGE = [3, 32, 32]


class Pair(nn.Layer):
    """Two inputs and two outputs that must not be swapped, and a frozen weight."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight.trainable = False

    def forward(self, x, y):
        return self.first(x) - 2 * self.second(y), self.second(x)


class Cropper(nn.Layer):
    """Negative padding, a reversed axis, and the layers that have an eval mode."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.Dropout())

    def forward(self, x):
        return functional.pad(self.stem(x), [-1, 2, 1, -2], mode="reflect")[:, ::-1]


MODELS = {
    "pair": (Pair, {"x": [4], "y": [4]}),
    "cropper": (Cropper, {"x": [3, 6, 6]}),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, activation="gelu"), {"x": [5, 8]}),
    "resnet18": (lambda: models.resnet18(num_classes=CLASSES), {"x": IMAGE}),
    "mobilenet": (lambda: models.mobilenet_v3_small(num_classes=CLASSES), {"x": IMAGE}),
    "shufflenet": (lambda: models.shufflenet_v2_x0_25(num_classes=CLASSES), {"x": IMAGE}),
}


def listed(outputs):
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def calibrate(model, inputs):
    """Sets each batch norm's variance to the mean square of its input.

    With the variance of 1 that it starts with, MobileNet's outputs are near 1e-8: within 3e-2 of anything.
    """

    def adopt(norm, given):
        norm._variance.set_value(paddle.full_like(norm._variance, given[0].square().mean().item()))

    norms = [layer for layer in model.sublayers() if hasattr(layer, "_variance")]
    hooks = [norm.register_forward_pre_hook(adopt) for norm in norms]
    model(*inputs)
    for hook in hooks:
        hook.remove()


def save(folder, name):
    make, shapes = MODELS[name]
    paddle.seed(1)
    random = np.random.default_rng(1)
    data = {key: random.standard_normal([ROWS, *shape], "float32") for key, shape in shapes.items()}
    inputs = [paddle.to_tensor(value) for value in data.values()]
    model = make()
    model.eval()
    calibrate(model, inputs)
    outputs = {str(place): output.numpy().copy() for place, output in enumerate(listed(model(*inputs)))}
    specs = [paddle.static.InputSpec([None, *shape], "float32", key) for key, shape in shapes.items()]
    paddle.jit.save(model, str(folder / name), specs)
    save_file(data | {"label": np.arange(ROWS)[:, None] % CLASSES}, folder / f"{name}.safetensors")
    save_file(outputs, folder / f"{name}.outputs.safetensors")


def load(path):
    """Paddle's CPU build lacks half kernels, so the outputs come from a copy that emulates them."""
    name, prefix = path.name.split("-")[0], str(path.with_suffix(""))
    layer = paddle.jit.load(prefix)
    # This is what `layer.train()` runs.
    gradients = {var.name() for var in layer._get_program_holder().train_program.block(0).all_vars()}
    trained = [weight for weight in layer.parameters() if not weight.stop_gradient]

    program = judge.pb.ProgramDesc.FromString(path.read_bytes())
    judge.widen(program)
    copy = path.parent / "emulated"
    copy.with_suffix(".pdmodel").write_bytes(program.SerializeToString())
    for suffix in ".pdiparams", ".pdiparams.info":
        shutil.copy(prefix + suffix, f"{copy}{suffix}")
    data = load_file(path.parent / f"{name}.safetensors")
    outputs = listed(paddle.jit.load(str(copy))(*[data[key] for key in MODELS[name][1]]))
    return {
        "outputs": [output.numpy().ravel().tolist() for output in outputs],
        "keys": sorted(paddle.load(prefix)),
        "without_gpu_kernel": sorted(set(gpu_check.missing(path))),
        "trained": len(trained),
        "without_gradient": [weight.name for weight in trained if f"{weight.name}@GRAD" not in gradients],
    }


if __name__ == "__main__":
    if sys.argv[1] == "save":
        for model_name in sys.argv[3:]:
            with paddle.utils.unique_name.guard():
                save(Path(sys.argv[2]).resolve(), model_name)
    else:
        for file in sys.argv[2:]:
            print(json.dumps(load(Path(file).resolve())))
