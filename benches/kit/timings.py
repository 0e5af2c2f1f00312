"""Times a bf16 training step in halfpass and in PyTorch, and an fp8 one in halfpass."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stages import Result, Stage, Wrong
from workloads import BOTTLENECKS, GPT2, LM

PEERS = {"torch-compile": "compiled PyTorch", "torch": "eager PyTorch"}
# Fast paths that only some networks take. Every other one is switched off in all.
ONLY_FOR = {"attention": GPT2.keys(), "cudnn": BOTTLENECKS.keys()}
# How far the last loss may move when a fast path goes off, which changes only roundings.
LOSS_TOLERANCE = 0.02


@dataclass
class Workload:
    name: str
    # What a process may hold of the GPU's memory.
    gigabytes: float
    warmup: int = 5
    steps: int = 20
    is_fp8: bool = False

    def program_flags(self, programs: Path) -> list[Any]:
        """The optimizers and their rates are those of train_step.py."""
        if self.name in LM:
            files = [
                programs / self.name / "main.pdmodel",
                "--startup",
                programs / self.name / "startup.pdmodel",
            ]
            return [*files, "--batch-size", LM[self.name][3]]
        optimizer, rate = ("adamw", 1e-4) if self.name in GPT2 else ("momentum", 1e-3)
        batch = GPT2[self.name].batch if self.name in GPT2 else BOTTLENECKS[self.name].batch
        flags = ["--add-loss", "cross-entropy", "--optimizer", optimizer, "--lr", rate, "--batch-size", batch]
        return [programs / f"{self.name}.json", *flags]

    def takes(self, path: str) -> bool:
        if self.is_fp8 or path == "fp8":
            return self.is_fp8 and path in ("fp8", "all")
        return path not in ONLY_FOR or self.name in ONLY_FOR[path]

    def ours(self, halfpass: Path, programs: Path, off: str = "", loss: float | None = None) -> Stage:
        """With the fast path `off` switched off, it must end near `loss`."""

        def judge(result: Result) -> None:
            figures = read(result, "loss")
            if figures["skipped"]:
                raise Wrong(f"{figures['skipped']} timed steps skipped their update")
            if loss is not None and not math.isclose(figures["loss"], loss, rel_tol=LOSS_TOLERANCE):
                raise Wrong(f"the loss is {figures['loss']:.4g}, but {loss:.4g} with every fast path on")

        recipe = "+fp8" if self.is_fp8 else ""
        command = [
            halfpass,
            "bench",
            *self.program_flags(programs),
            "--modes",
            f"bf16-o2{recipe}",
            "--profile",
            "--json",
        ]
        name = f"time/{self.name}{recipe}." + (f"off-{off}" if off else "halfpass")
        return Stage(name, command + self.flags(), 90, {"HALFPASS_CUDA_OFF": off}, judge, self.gigabytes)

    def peer(self, python: str, script: Path, peer: str) -> Stage:
        def judge(result: Result) -> None:
            read(result, "last_loss")

        command = [python, script, "--workload", self.name, "--peer", peer, "--mode", "bf16-mixed"]
        return Stage(f"time/{self.name}.{peer}", command + self.flags(), 90, {}, judge, self.gigabytes)

    def flags(self) -> list[Any]:
        return ["--device", "cuda", "--warmup", self.warmup, "--steps", self.steps]


FULL = [Workload("gpt2-full", 16), Workload("resnet50-full", 8), Workload("lm-full", 4)]
TINY = [Workload(name, 1, warmup=1, steps=1) for name in ("gpt2-tiny", "resnet50-tiny")]
FULL.append(replace(FULL[0], is_fp8=True))
TINY.append(replace(TINY[0], is_fp8=True))


def read(result: Result, loss_key: str) -> dict[str, Any]:
    figures = json.loads(result.stdout.splitlines()[-1])
    loss = float(figures[loss_key])
    if figures["device"] != "cuda" or not math.isfinite(loss):
        raise Wrong(f"it ended with a loss of {loss}, on {figures['device']}")
    result.figures, result.detail = figures, f"{figures['median_ms']:.2f} ms, loss {loss:.4g}"
    return figures


def rehearsals(stages: Iterable[Stage]) -> list[Stage]:
    """Untimed runs that fill the compilers' caches side by side. A failure shows again in the timed run."""
    return [
        replace(it, name=it.name.replace("time/", "compile/"), seconds=180, judge=lambda _: None, excuse="")
        for it in stages
    ]
