"""Train a small transformer in bf16 and each recipe, and draw the curves beside the audit's predictions.

    python scripts/train_recipes.py FOLDER [--halfpass BINARY] [--steps N]

The model predicts the next byte of the language reference that comes with Python.
The picture is FOLDER/recipes.png.
"""

import argparse
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from matplotlib import pyplot
from onnx_models import halfpass
from safetensors.numpy import save_file

LAYERS, WIDTH, HEADS, LENGTH, BATCH = 4, 128, 4, 64, 16
RECIPES = ["fp8", "fp8-row", "mxfp8", "nvfp4"]
FLAGS = {"fp32": [], "bf16": ["--dtype", "bf16"]} | {name: ["--recipe", name] for name in RECIPES}
MODES = ["bf16-o2", *(f"bf16-o2+{name}" for name in RECIPES)]
TEST_ROWS = 256


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.up, self.down = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(torch.nn.functional.gelu(self.up(self.norms[1](x))))


class Transformer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = torch.nn.Embedding(128, WIDTH)
        self.places = torch.nn.Parameter(torch.randn(LENGTH, WIDTH) / 10)
        self.blocks = torch.nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, 128)
        torch.nn.init.normal_(self.bytes.weight, std=0.1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.bytes(ids) + self.places)))


def prepare(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # The same paragraph may stand under several topics, and must not be in both parts.
    paragraphs = dict.fromkeys(" ".join(it.split()) for it in "\n\n".join(topics.values()).split("\n\n"))
    text = np.frombuffer("\n".join(paragraphs).encode("ascii", "ignore"), np.uint8).astype(np.int64)
    rows = text[: len(text) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    rows = np.random.default_rng(0).permutation(rows)
    for name, part in {"test": rows[:TEST_ROWS], "train": rows[TEST_ROWS:]}.items():
        save_file({"ids": part[:, :-1].copy(), "label": part[:, 1:].copy()}, folder / f"{name}.safetensors")
    torch.manual_seed(0)
    example = (torch.from_numpy(rows[:BATCH, :-1]),)
    torch.onnx.export(Transformer().eval(), example, folder / "model.onnx", optimize=False, verbose=False)


@dataclass
class Experiment:
    folder: Path
    binary: str
    steps: int

    def program(self) -> list[object]:
        flags: list[object] = [self.folder / "model.onnx", "--data", self.folder / "train.safetensors"]
        flags += ["--batch-size", BATCH, "--add-loss", "cross-entropy", "--optimizer", "adamw", "--lr", 3e-3]
        return [
            *flags,
            "--lr-warmup",
            self.steps // 20,
            "--lr-schedule",
            f"cosine:{self.steps}",
            "--clip-norm",
            1,
        ]

    def train(self, name: str) -> dict[int, float]:
        """The loss on the test rows, by step."""
        flags = ["--shuffle", "--steps", self.steps, "--checkpoint", self.folder / f"{name}.safetensors"]
        flags += ["--eval", self.folder / "test.safetensors", "--eval-every", self.steps // 15]
        lines = halfpass(self.binary, "run", *self.program(), *flags, *FLAGS[name])
        curve = {it["step"] + 1: it["eval"]["loss"] for it in lines if "eval" in it}
        curve[self.steps] = lines[-1]["summary"]["eval"]["loss"]
        print(f"{name}: test loss {curve[self.steps]:.4f}", flush=True)
        return curve

    def audit(self, *flags: object) -> list[Any]:
        """The verdict on each of MODES."""
        command = [self.binary, "audit", *self.program(), *flags, "--modes", ",".join(MODES), "--json"]
        done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=False)
        verdicts = [it["verdict"] for it in map(json.loads, done.stdout.splitlines()) if "verdict" in it]
        for mode, it in zip(MODES, verdicts, strict=True):
            figures = f"error {it['error']:.4f}, gradient {it['gradient_error']:.4f}"
            print(f"{mode}: {'passes' if it['passed'] else 'fails'}, {figures}", flush=True)
        return verdicts


def draw(curves: dict[str, dict[int, float]], audits: dict[str, list[Any]], path: Path) -> None:
    figure, (whole, gaps, predicted) = pyplot.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
    colours = dict(zip(FLAGS, ["grey", "black", "tab:blue", "tab:green", "tab:orange", "tab:red"]))
    for name, curve in curves.items():
        whole.plot(list(curve), list(curve.values()), color=colours[name], label=name, linewidth=1)
        gap = [100 * (loss / curves["bf16"][step] - 1) for step, loss in curve.items()]
        gaps.plot(list(curve), gap, color=colours[name])
    whole.set(title="Test loss", xlabel="step")
    whole.legend(frameon=False)
    gaps.set(title="Test loss above bf16's, in %", xlabel="step")
    names = ["bf16", *RECIPES]
    for side, (when, verdicts) in enumerate(audits.items()):
        errors, places = [it["gradient_error"] for it in verdicts], np.arange(len(names)) + 0.42 * side - 0.21
        shades = {"color": [colours[name] for name in names], "alpha": 0.45 + 0.55 * side}
        bars = predicted.bar(places, errors, 0.4, label=when, **shades)
        predicted.bar_label(bars, ["pass" if it["passed"] else "FAIL" for it in verdicts], fontsize=8)
    predicted.set(title="The audit's gradient error and verdict", xticks=range(len(names)), xticklabels=names)
    predicted.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--halfpass", default="target/release/halfpass", metavar="BINARY")
    parser.add_argument("--steps", type=int, default=600, metavar="N")
    arguments = parser.parse_args()
    folder, experiment = arguments.folder, Experiment(arguments.folder, arguments.halfpass, arguments.steps)
    prepare(folder)
    audits = {"before training": experiment.audit()}
    curves = {name: experiment.train(name) for name in FLAGS}
    audits["at bf16's last step"] = experiment.audit("--resume", folder / "bf16.safetensors")
    (folder / "results.json").write_text(json.dumps({"curves": curves, "audits": audits}))
    draw(curves, audits, folder / "recipes.png")


if __name__ == "__main__":
    main()
