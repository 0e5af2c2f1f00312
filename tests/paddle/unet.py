"""Trains two small segmentation models in Paddle 2, and stores programs, data and results.

Usage: unet.py FOLDER. The tests read tests/data/vision. The models also build under Paddle 3.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from ordinary_programs import write_program
from paddle import nn, static
from paddle.nn import functional
from safetensors.numpy import save_file

BATCH, STEPS, HEIGHT, WIDTH, CLASSES = 2, 6, 8, 12, 3


def block(inputs: int, outputs: int, norm: nn.Layer) -> nn.Layer:
    return nn.Sequential(nn.Conv2D(inputs, outputs, 3, padding=1, bias_attr=False), norm, nn.PReLU(outputs))


class UNet(nn.Layer):  # type: ignore[misc]
    """Comes back up once by a transposed convolution, and once bilinearly, to a size that it measures."""

    def __init__(self) -> None:
        super().__init__()
        self.top = block(2, 4, nn.GroupNorm(2, 4))
        self.middle = block(4, 6, nn.InstanceNorm2D(6))
        self.bottom = block(6, 8, nn.GroupNorm(2, 8))
        self.up = nn.Conv2DTranspose(8, 6, 3, stride=2, padding=1, output_padding=1)
        self.merge = block(12, 4, nn.GroupNorm(1, 4))
        self.head = nn.Conv2D(8, CLASSES, 1)

    def forward(self, image: paddle.Tensor) -> paddle.Tensor:
        top = self.top(image)
        middle = self.middle(functional.max_pool2d(top, 2))
        bottom = self.bottom(functional.interpolate(middle, scale_factor=0.5))
        merged = self.merge(paddle.concat([self.up(bottom), middle], 1))
        spread = functional.interpolate(merged, paddle.shape(top)[2:], mode="bilinear")
        return self.head(paddle.concat([spread, top], 1))


class Warper(nn.Layer):  # type: ignore[misc]
    """Has the layers that the U-Net lacks, and takes its sizes and scales from variables."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2D(2, 2, 1)
        self.locate = nn.Linear(8, 6)
        self.volume = nn.Sequential(nn.Conv3D(1, 2, 2), nn.AvgPool3D([2, 1, 1]), nn.Conv3DTranspose(2, 3, 2))
        self.head = nn.Conv2D(3, CLASSES, 1)

    def forward(self, image: paddle.Tensor) -> paddle.Tensor:
        sizes = paddle.shape(image)
        theta = self.locate(functional.adaptive_max_pool2d(image, 2).flatten(1)).reshape([-1, 2, 3])
        grid = functional.affine_grid(theta * 0.3, sizes).reshape([-1, HEIGHT, WIDTH, 2])
        cells = functional.pixel_unshuffle(functional.grid_sample(self.stem(image), grid) + image, 2)
        volume = self.volume(functional.channel_shuffle(cells, 2).unsqueeze(1))
        pooled, _ = functional.max_pool2d(volume[:, :, :4].reshape([-1, 12, 4, 6]), 2, 1, return_mask=True)
        scale = paddle.full([1], 1.5)
        larger = functional.interpolate(functional.pixel_shuffle(pooled, 2), None, scale, "bicubic")
        spread = functional.interpolate(larger, [sizes[2], WIDTH], mode="bilinear", align_corners=True)
        return self.head(spread.reshape([-1, 3, HEIGHT, WIDTH]))


def build(model: type[nn.Layer] = UNet) -> paddle.Tensor:
    """Adds the model, its loss and an optimizer to the current programs, and returns the loss."""
    image = static.data("image", [-1, 2, HEIGHT, WIDTH], "float32")
    label = static.data("label", [-1, HEIGHT, WIDTH], "int64")
    loss = functional.cross_entropy(model()(image).transpose([0, 2, 3, 1]), label)
    paddle.optimizer.Momentum(0.05).minimize(loss)
    return loss


def feed() -> dict[str, np.ndarray]:
    """A pixel's class is the number of its channels that are positive."""
    image = np.random.default_rng(1).standard_normal((STEPS * BATCH, 2, HEIGHT, WIDTH), dtype=np.float32)
    return {"image": image, "label": (image > 0).sum(1).astype(np.int64)}


def write(model: type[nn.Layer], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    paddle.seed(1)
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        loss = build(model)
    write_program(main, folder / "main.pdmodel")
    write_program(startup, folder / "startup.pdmodel")
    executor, data = static.Executor(paddle.CPUPlace()), feed()

    def save_weights(stem: str) -> None:
        names = [parameter.name for parameter in main.all_parameters()]
        weights = {name: np.array(static.global_scope().find_var(name).get_tensor()) for name in names}
        save_file(weights, folder / f"{stem}.safetensors")

    executor.run(startup)
    save_weights("init")
    save_file(data, folder / "feed.safetensors")
    batches = [{name: np.split(rows, STEPS)[step] for name, rows in data.items()} for step in range(STEPS)]
    losses = [executor.run(main, batch, [loss])[0].item() for batch in batches]
    save_weights("final")
    expected = {"loss": loss.name, "batch": BATCH, "steps": STEPS, "losses": losses}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    paddle.enable_static()
    for layer in UNet, Warper:
        write(layer, Path(sys.argv[1]) / layer.__name__.lower())
