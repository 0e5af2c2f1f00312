"""Audit the encoder of flan-t5-small in fp16, cure it, and try the cure on other prompts.

    python scripts/audit_t5.py FOLDER [--halfpass BINARY]

The model is exported to FOLDER/t5 unless it is there already. onnxconverter-common converts it too.
"""

import argparse
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_models
from onnx_models import Feed, halfpass, in_onnxruntime, relative_error
from onnxconverter_common import float16
from safetensors.numpy import load_file, save_file
from transformers import AutoTokenizer

TOLERANCE = 1e-2
HALF_FLOPS = 0.8
UNSEEN = [
    "Translate to French: my neighbour keeps bees on the roof of the old station.",
    "Why?",
    "Answer step by step. A train leaves at 9:40 and needs 3 hours and 35 minutes. When does it arrive?",
    "Review: the soup was cold and the waiter rude. Is this review positive or negative?",
    "def add(a, b): return a + b",
    "Summarize: The council met on Tuesday, argued for hours about the bridge, and put off the vote.",
    "1, 1, 2, 3, 5, 8, 13, 21",
    "Wie hoch ist der Berg?",
]


def unseen_feed() -> Feed:
    tokens = AutoTokenizer.from_pretrained("google/flan-t5-small")(UNSEEN, padding=True, return_tensors="np")
    return {name: value.astype(np.int64) for name, value in tokens.items()}


def audit(binary: str, *arguments: object) -> Any:
    """The summary, whether or not the audit passes."""
    done = subprocess.run([binary, "audit", *map(str, arguments), "--json"], capture_output=True, text=True)
    if not done.stdout:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])["summary"]


def true_error(binary: str, model: Path, data: Path, *flags: object) -> float:
    """Of a real fp16 run, against the fp32 model in onnxruntime."""
    output, truth = in_onnxruntime(model, load_file(data))
    lines = halfpass(binary, "run", model, "--data", data, "--dtype", "fp16", "--fetch", output, *flags)
    return relative_error(lines[0]["fetch"][output], truth)


def with_onnxconverter(model: Path, data: Path) -> str:
    converted, feed = model.with_name("onnxconverter.onnx"), load_file(data)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        onnx.save(float16.convert_float_to_float16(onnx.load(model), keep_io_types=True), converted)
    try:
        value = in_onnxruntime(converted, feed)[1]
    except Exception as error:  # onnxruntime's errors share no other base class
        return f"its file does not load in onnxruntime: {error}"
    return f"error {relative_error(value, in_onnxruntime(model, feed)[1]):.1e} in onnxruntime"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--halfpass", default="target/release/halfpass", metavar="BINARY")
    arguments = parser.parse_args()
    binary, folder = arguments.halfpass, arguments.folder / "t5"
    model, policy = folder / "model.onnx", folder / "policy.json"
    seen, unseen = folder / "feed.safetensors", folder / "unseen.safetensors"
    if not seen.exists():
        folder.mkdir(parents=True, exist_ok=True)
        save_file(onnx_models.t5(model), seen)
    save_file(unseen_feed(), unseen)

    plain = audit(binary, model, "--data", seen)
    print(f"plain fp16: error {plain['error']}, {plain['cause']} at {plain['first_bad_op']}", flush=True)
    print(f"plain bf16: error {audit(binary, model, '--data', seen, '--dtype', 'bf16')['error']:.1e}")
    start = time.perf_counter()
    cured = audit(binary, model, "--data", seen, "--policy-out", policy)
    seconds = time.perf_counter() - start
    if not cured["passed"]:
        raise SystemExit("no policy was found")
    nodes, share = len(cured["policy"]["added"]), cured["half_flops"]
    print(f"policy: {nodes} nodes in fp32, {share:.1%} of FLOPs in half, found in {seconds:.1f} s")
    errors = [true_error(binary, model, data, "--policy", policy) for data in (seen, unseen)]
    print(f"policy: error {errors[0]:.1e} on the audited prompts, {errors[1]:.1e} on {len(UNSEEN)} others")
    print(f"onnxconverter-common: {with_onnxconverter(model, seen)}")
    return 0 if not plain["passed"] and share >= HALF_FLOPS and max(errors) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
