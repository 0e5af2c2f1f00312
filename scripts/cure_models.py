"""Cure two pretrained models that fail in fp16, and try each cure on inputs that the search never had.

    python scripts/cure_models.py FOLDER [--halfpass BINARY] [--only NAME]...

Each model is exported to FOLDER/NAME unless it is there already. The speech comes from espeak-ng.
"""

import argparse
import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_models
from numpy.typing import NDArray
from onnx_models import Feed, halfpass, in_onnxruntime, relative_error
from onnxconverter_common import float16
from safetensors.numpy import save_file

TOLERANCE = 1e-2
HALF_FLOPS = 0.8
HALF_WEIGHTS = 0.7
RATE = 16_000

PROMPTS = [
    *onnx_models.SENTENCES,
    "Translate to Italian: the bakery opens at six.",
    "How many legs has a spider?",
    "for i in range(10): print(i * i)",
    "Morgen soll es wieder schneien.",
    "Is this spam? You have won a cruise, reply now!",
    "Thanks",
    "Name three rivers in Asia.",
    "12 + 30 - 7 = ?",
    "Le chat dort sur la chaise.",
    "Rewrite politely: give me that book.",
    "Title: A short history of glass",
    "The engine coughed twice, then caught.",
]
UNSEEN_PROMPTS = [
    "Stop!",
    "Who painted the ceiling?",
    "Give two reasons why bread goes stale.",
    "Premise: the gate was locked. Hypothesis: nobody came in. Does it follow?",
    "A tank holds 240 litres and loses 15 an hour. When is it half empty?",
    "SELECT name FROM towns WHERE size > 5000 ORDER BY name;",
    "<p class=\"note\">Opening hours: 9 to 5</p>",
    "Translate to German: my umbrella is still on the ferry.",
    "Nous avons perdu la clé du grenier.",
    "Vremea se schimbă repede la munte.",
    "Где находится вокзал?",
    "3.14159 2.71828 1.41421",
    "ha ha ha ha ha ha",
    "Q: What is the capital of Peru? A:",
    "Correct the grammar: them goes to market every days.",
    (
        "Summarize: The orchard was planted by a schoolteacher who had never farmed. Frost took the first"
        " crop and hail the second, so she grafted late varieties onto the old trunks and hung nets between"
        " the rows. Within ten years her neighbours were copying both ideas, and the valley now sends cider"
        " to three countries."
    ),
]
SPEECH = [
    ("en-us", "Seven lamps lit the bridge"),
    ("en+f3", "Nobody expected snow in May"),
    ("en-gb", "The tide went out"),
    ("de", "Morgen soll es schneien"),
]
UNSEEN_SPEECH = [
    ("en+f2", "Bring the ladder round"),
    ("en+m7", "Ninety nine"),
    ("en+croak", "What time is supper"),
    ("fr", "Nous avons perdu la clé"),
    ("sv", "Tåget går om en timme"),
    ("cs", "Kde je nádraží"),
]


def prompts(texts: list[str]) -> Feed:
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained("google/flan-t5-small")(texts, padding=True, return_tensors="np")
    return {name: value.astype(np.int64) for name, value in tokens.items()}


def spoken(voice: str, text: str) -> NDArray[Any]:
    """The first second."""
    wave = subprocess.run(
        ["espeak-ng", "-v", voice, "--stdout", text], capture_output=True, check=True
    ).stdout
    rate, samples = int.from_bytes(wave[24:28], "little"), np.frombuffer(wave[44:], np.int16)
    return np.asarray(np.interp(np.arange(RATE) * rate / RATE, np.arange(len(samples)), samples, right=0))


def clips(sounds: list[NDArray[Any]]) -> Feed:
    return {"audio": np.stack([(it - it.mean()) / it.std() for it in sounds]).astype(np.float32)}


def unseen_clips() -> Feed:
    speech = [spoken(*it) for it in UNSEEN_SPEECH]
    turns = 2 * np.pi * np.arange(RATE) / RATE
    noise = np.random.default_rng(7).standard_normal(RATE)
    chord = np.sin(220 * turns) + np.sin(277 * turns) + np.sin(415 * turns)
    others = [speech[0] + 500 * noise, speech[3] + speech[4], noise, chord, np.sin(700 * turns)]
    return clips([*speech, *others, np.sign(np.sin(120 * turns))])


def wav2vec2(path: Path) -> None:
    import torch
    from transformers import Wav2Vec2ForCTC

    model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    names: dict[str, Any] = {"input_names": ["audio"], "output_names": ["logits"]}
    torch.onnx.export(model, (torch.zeros(2, RATE),), path, dynamic_shapes=({0: "batch"},), **names)


@dataclass
class Case:
    export: Callable[[Path], object]
    # Four batches.
    audited: Callable[[], Feed]
    unseen: Callable[[], Feed]


CASES = {
    "t5": Case(onnx_models.t5, lambda: prompts(PROMPTS), lambda: prompts(UNSEEN_PROMPTS)),
    "wav2vec2": Case(wav2vec2, lambda: clips([spoken(*it) for it in SPEECH]), unseen_clips),
}


def audit(binary: str, *arguments: object) -> Any:
    """The summary, whether or not the audit passes."""
    done = subprocess.run([binary, "audit", *map(str, arguments), "--json"], capture_output=True, text=True)
    if not done.stdout:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])["summary"]


def half_weights(model: Path) -> float:
    """The share of the bytes of the file's floating initializers that are fp16."""
    arrays = [onnx.numpy_helper.to_array(it) for it in onnx.load(model).graph.initializer]
    floats = [it for it in arrays if it.dtype.kind == "f"]
    return sum(it.nbytes for it in floats if it.dtype == np.float16) / sum(it.nbytes for it in floats)


def with_onnxconverter(model: Path, feed: Feed, truth: NDArray[Any]) -> str:
    converted = model.with_name("onnxconverter.onnx")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        onnx.save(float16.convert_float_to_float16(onnx.load(model), keep_io_types=True), converted)
    try:
        value = in_onnxruntime(converted, feed)[1]
    except Exception as error:  # onnxruntime's errors share no other base class
        return f"its file does not load in onnxruntime: {error}"
    return f"error {relative_error(value, truth):.1e} in onnxruntime"


def holds(runtime: str, value: Any, truth: NDArray[Any]) -> bool:
    rows = [relative_error(*pair) for pair in zip(np.reshape(value, truth.shape), truth, strict=True)]
    error = relative_error(value, truth)
    print(
        f"  unseen, in {runtime}: error {error:.1e}, worst of {len(rows)} rows {np.max(rows):.1e}", flush=True
    )
    return error <= TOLERANCE


def check(case: Case, folder: Path, binary: str) -> bool:
    model, policy, cured = folder / "model.onnx", folder / "policy.json", folder / "cured.onnx"
    if not model.exists():
        folder.mkdir(parents=True, exist_ok=True)
        case.export(model)
    audited, unseen = case.audited(), case.unseen()
    save_file(audited, folder / "audited.safetensors")
    save_file(unseen, folder / "unseen.safetensors")
    data = ["--data", folder / "audited.safetensors", "--batch-size", len(next(iter(audited.values()))) // 4]
    output, truth = in_onnxruntime(model, unseen)
    run = ["--data", folder / "unseen.safetensors", "--batch-size", len(truth), "--fetch", output]

    plain = audit(binary, model, *data)
    print(f"{folder.name}: error {float(plain['error']):.1e}, {plain['cause']} at {plain['first_bad_op']}")
    print(f"onnxconverter-common: {with_onnxconverter(model, unseen, truth)}", flush=True)
    passed = not plain["passed"]
    for steps in (1, 4):
        start = time.perf_counter()
        summary = audit(binary, model, *data, "--steps", steps, "--policy-out", policy)
        seconds = time.perf_counter() - start
        if not summary["passed"]:
            raise SystemExit("no policy was found")
        halfpass(binary, "rewrite", model, "--policy", policy, "-o", cured)
        flops, weights = summary["half_flops"], half_weights(cured)
        print(f"cure from {steps} of 4 batches, in {seconds:.0f} s: {json.dumps(summary['policy'])}")
        print(
            f"  error {summary['error']:.1e}; in half are {flops:.1%} of FLOPs, {weights:.1%} of weight bytes"
        )
        passed &= flops >= HALF_FLOPS and weights >= HALF_WEIGHTS
        passed &= holds("halfpass", halfpass(binary, "run", cured, *run)[0]["fetch"][output], truth)
        passed &= holds("onnxruntime", in_onnxruntime(cured, unseen)[1], truth)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--halfpass", default="target/release/halfpass", metavar="BINARY")
    parser.add_argument("--only", action="append", choices=CASES)
    arguments = parser.parse_args()
    names = arguments.only or CASES
    failed = [name for name in names if not check(CASES[name], arguments.folder / name, arguments.halfpass)]
    if failed:
        print("failed:", ", ".join(failed), file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
