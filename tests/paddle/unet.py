"""Trains a small U-Net in Paddle 2, and stores programs, data and results. `UNet` also builds under Paddle 3.

Usage: unet.py FOLDER. The tests read tests/data/vision/unet.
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


def build() -> paddle.Tensor:
    """Adds the model, its loss and an optimizer to the current programs, and returns the loss."""
    image = static.data("image", [-1, 2, HEIGHT, WIDTH], "float32")
    label = static.data("label", [-1, HEIGHT, WIDTH], "int64")
    loss = functional.cross_entropy(UNet()(image).transpose([0, 2, 3, 1]), label)
    paddle.optimizer.Momentum(0.05).minimize(loss)
    return loss


def feed() -> dict[str, np.ndarray]:
    """A pixel's class is the number of its channels that are positive."""
    image = np.random.default_rng(1).standard_normal((STEPS * BATCH, 2, HEIGHT, WIDTH), dtype=np.float32)
    return {"image": image, "label": (image > 0).sum(1).astype(np.int64)}


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    paddle.seed(1)
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        loss = build()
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
    write(Path(sys.argv[1]))
