"""What Python and changing sizes cost, on distilbert in bf16 with random weights.

Run it where `halfpass`, torch and transformers are installed. The sides take turns, and
each keeps its best median.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers as hf

import halfpass
import halfpass.torch
from halfpass._tensors import to_native

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
THREADS, ROWS, LENGTH, ROUNDS = 2, 8, 64, 7


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def resident_megabytes() -> float:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def text(rows: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1, 30000, (rows, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": torch.randint(2, (rows,))}


def loss(model: Any, batch: Any) -> torch.Tensor:
    return model(**batch).loss


def beside_bench(name: str, path: str, flags: list[str], work: Callable[[], object], steps: int) -> None:
    command = [
        sys.executable,
        "-m",
        "halfpass",
        "bench",
        path,
        *flags,
        f"--steps={steps}",
        f"--threads={THREADS}",
    ]
    ours, theirs = [], []
    for _ in range(ROUNDS):
        lines = subprocess.check_output([*command, "--device=cpu", "--json"], text=True).splitlines()
        theirs.append(json.loads(lines[0])["median_ms"])
        ours.append(1000 * statistics.median(seconds(work) for _ in range(steps)))
    python, bench = min(ours), min(theirs)
    print(f"{name}: {python:.3f} ms from Python, {bench:.3f} in bench, ratio {python / bench:.3f}")


def digits() -> None:
    path = os.path.join(ROOT, "ir-examples/digits.json")
    program = halfpass.rewrite(halfpass.load(path), dtype="bf16", optimizer="adam")
    session = halfpass.Session(program, device="cpu", threads=THREADS)
    batch = {
        "image": np.random.rand(256, 1, 8, 8).astype("float32"),
        "label": np.random.randint(10, size=(256, 1)),
    }
    flags = ["--optimizer=adam", "--modes=bf16-o2", "--batch-size=256"]
    beside_bench("digits, 256 rows", path, flags, lambda: session.step(batch), steps=100)


def export_alone(model: Any, batch: dict[str, torch.Tensor]) -> None:
    sizes = {name: dict.fromkeys(range(it.ndim), torch.export.Dim.AUTO) for name, it in batch.items()}
    torch.export.export(model, (), batch, dynamic_shapes=sizes).run_decompositions()


def save_forward_pass(step: halfpass.torch.Step, batch: dict[str, torch.Tensor], path: str) -> None:
    """`bench` needs a file, which the package has no public way to write."""
    graph, survey = step._traced[0].trace.graph, step._look()
    template = halfpass._native.Template(graph.to_json(survey, step._trained), "[]", graph.constants, None)
    inputs = to_native({f"batch[{name!r}]": tensor for name, tensor in batch.items()})
    template.program(inputs, to_native(survey.tensors), "")[0].save(path, None, None)


def distilbert() -> None:
    model, batch = hf.DistilBertForSequenceClassification(hf.DistilBertConfig()).train(), text(ROWS, LENGTH)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    # The first export of a process also imports much of torch.
    export = [seconds(lambda: export_alone(model, batch)) for _ in range(2)][1]
    step = halfpass.torch.compile(model, optimizer, loss, dtype="bf16", device="cpu", threads=THREADS)
    first, usual = (
        seconds(lambda: step(batch)),
        statistics.median(seconds(lambda: step(batch)) for _ in range(5)),
    )
    print(
        f"compile: {first - usual:.2f} s, of which PyTorch's own export and decomposition take {export:.2f}"
    )

    with tempfile.TemporaryDirectory() as folder:
        save_forward_pass(step, batch, path := os.path.join(folder, "distilbert.json"))
        flags = ["--optimizer=adamw", "--lr=1e-5", "--modes=bf16-o2"]
        beside_bench(f"distilbert, {ROWS} x {LENGTH}", path, flags, lambda: step(batch), steps=7)

    extra, memory = [], []
    # The longest comes first, since the arena grows to that.
    for length in [203, *np.random.default_rng(0).permutation(range(4, 203))]:
        batch = text(2, length)
        extra.append(seconds(lambda: step(batch)) - seconds(lambda: step(batch)))
        memory.append(resident_megabytes())
    print(
        f"a new length: {statistics.median(extra):.2f} s more than a known one, and at most {max(extra):.2f}"
    )
    print(
        "resident MB after",
        ", ".join(f"{count} lengths: {memory[count - 1]:.0f}" for count in (1, 25, 50, 100, 200)),
    )
    assert step.traces == 1


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    digits()
    distilbert()
