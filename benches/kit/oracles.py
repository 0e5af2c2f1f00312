"""Trains the programs of Paddle, PyTorch and torchao on the GPU, and holds the losses against theirs."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from stages import Result, Stage, Wrong

# The flags of each mode, and the relative error that it may have in any loss.
MODES = {
    "fp32": ([], 1e-4),
    "bf16": (["--dtype", "bf16"], 6e-2),
    "fp16": (["--dtype", "fp16", "--init-scale", "128"], 3e-2),
}
# Likewise for a case that has losses for each recipe, by their names there.
ALL_NARROW = ["--keep-narrow", "*", "--grad-rounding", "nearest", "--recipe"]
RECIPES = {
    "fp8_tensor": ([*ALL_NARROW, "fp8"], 2e-2),
    "fp8_row": ([*ALL_NARROW, "fp8-row"], 2e-2),
    "mxfp8": ([*ALL_NARROW, "mxfp8"], 2e-2),
    "nvfp4": ([*ALL_NARROW, "nvfp4"], 5e-2),
}
# Its ops on sparse gradients can run only once a rewrite has replaced them.
UNRUNNABLE = {("ordinary/sparse", "fp32")}
# One for each format and mode.
QUICK = {("pir/mlp", "fp32"), ("paddle/convbn", "bf16"), ("onnx/mlp", "fp16")}


def program_flags(folder: Path) -> list[Any] | None:
    """Those that train a folder's program as its maker did, or None if it holds no such case."""
    expected = json.loads((folder / "expected.json").read_text())
    if "losses" not in expected:
        return None
    flags = ["--data", folder / "feed.safetensors", "--batch-size", expected["batch"]]
    if (folder / "program.json").exists():
        flags += ["--weights", folder / "weights.safetensors", "--steps", expected["steps"]]
        return [folder / "program.json", *flags, "--optimizer", "sgd", "--lr", expected["lr"]]
    flags += ["--steps", len(expected["losses"])]
    for suffix in ("pdmodel", "json"):
        if (folder / f"main.{suffix}").exists():
            files = [folder / f"main.{suffix}", "--startup", folder / f"startup.{suffix}"]
            return [*files, "--weights", folder / "init.safetensors", *flags]
    flags += [
        "--add-loss",
        expected.get("loss", "cross-entropy"),
        "--optimizer",
        "sgd",
        "--lr",
        expected["lr"],
    ]
    return [folder / "model.onnx", *flags, *expected.get("flags", "").split()]


def cases(data: Path) -> dict[Path, list[Any]]:
    folders = (file.parent for file in sorted(data.glob("*/*/expected.json")))
    return {folder: flags for folder in folders if (flags := program_flags(folder))}


def judge(expected: list[float], tolerance: float, result: Result) -> None:
    *steps, last = map(json.loads, result.stdout.splitlines())
    losses, summary = [float(step["loss"]) for step in steps], last["summary"]
    if (summary["device"], summary["applied"]) != ("cuda", len(expected)):
        raise Wrong(f"{summary['applied']} of {len(expected)} steps were applied, on {summary['device']}")
    errors = [abs(ours / theirs - 1) for ours, theirs in zip(losses, expected, strict=True)]
    for step, error in enumerate(errors):
        if not error <= tolerance:
            raise Wrong(f"the loss of step {step} is {losses[step]:.6g}, not {expected[step]:.6g}")
    result.detail = f"off by {max(errors):.1e}, of {tolerance:.0e} allowed"


def stages(halfpass: Path, data: Path, quick: bool) -> Iterator[Stage]:
    for mode, (mode_flags, tolerance) in (MODES | RECIPES).items():
        for folder, flags in cases(data).items():
            name, losses = (
                folder.relative_to(data),
                json.loads((folder / "expected.json").read_text())["losses"],
            )
            losses = (losses if isinstance(losses, dict) else dict.fromkeys(MODES, losses)).get(mode)
            if losses and ((str(name), mode) in QUICK if quick else (str(name), mode) not in UNRUNNABLE):
                command = [halfpass, "run", *flags, *mode_flags, "--device", "cuda", "--json"]
                yield Stage(f"oracle/{name}.{mode}", command, 60, judge=partial(judge, losses, tolerance))
