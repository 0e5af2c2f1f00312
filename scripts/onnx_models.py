"""Hold halfpass against onnxruntime on pretrained models: run them, convert them, and fine-tune two in bf16.

    python scripts/onnx_models.py FOLDER [--halfpass BINARY] [--only NAME]... [--export-only]

Each model is downloaded from Hugging Face and exported to FOLDER/NAME/model.onnx, unless it is there already.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

Feed = dict[str, NDArray[Any]]

TOLERANCE = 1e-4
SENTENCES = [
    "The tide went out before the boats came home.",
    "Seven lamps lit the narrow bridge.",
    "She measured the field twice and wrote both numbers down.",
    "Nobody expected snow in May.",
]


def tokens(name: str) -> Feed:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return {
        key: value.astype(np.int64)
        for key, value in tokenizer(SENTENCES, padding=True, return_tensors="np").items()
    }


def export_transformer(model: Any, field: str, output: str, feed: Feed, path: Path) -> None:
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[field]

    inputs = {name: torch.from_numpy(value) for name, value in feed.items()}
    axes = {name: {0: "batch", 1: "sequence"} for name in feed}
    torch.onnx.export(Wrapper().eval(), (), path, kwargs=inputs, output_names=[output], dynamic_shapes=axes)


def resnet18(path: Path) -> Feed:
    import timm
    import torch

    images = np.random.default_rng(0).standard_normal((4, 3, 224, 224), dtype=np.float32)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    names: dict[str, Any] = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(model, (torch.from_numpy(images),), path, dynamic_shapes=({0: "batch"},), **names)
    return {"image": images, "label": np.array([3, 141, 592, 653], dtype=np.int64)}


def dinov2(path: Path) -> Feed:
    """Its position table is for images of 518 pixels, so the graph resizes it bicubically."""
    import torch
    from transformers import AutoModel

    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), dtype=np.float32)
    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    names: dict[str, Any] = {"input_names": ["image"], "output_names": ["hidden", "pooled"]}
    torch.onnx.export(model, (torch.from_numpy(image),), path, **names)
    return {"image": image}


def distilgpt2(path: Path) -> Feed:
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    feed = tokens(name)
    export_transformer(
        AutoModelForCausalLM.from_pretrained(name, use_cache=False), "logits", "logits", feed, path
    )
    label = np.full_like(feed["input_ids"], -100)
    label[:, :-1] = np.where(feed["attention_mask"] == 1, feed["input_ids"], -100)[:, 1:]
    return feed | {"label": label}


def t5(path: Path) -> Feed:
    from transformers import T5EncoderModel

    name = "google/flan-t5-small"
    feed = tokens(name)
    model = T5EncoderModel.from_pretrained(name, attn_implementation="eager")
    export_transformer(model, "last_hidden_state", "hidden", feed, path)
    return feed


def minilm(path: Path) -> Feed:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return tokens("sentence-transformers/all-MiniLM-L6-v2")


def piper(path: Path) -> Feed:
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", voice), path)
    phonemes = np.random.default_rng(0).integers(1, 100, (1, 60))
    # The two noise scales are 0, so that runs repeat.
    return {"input": phonemes, "input_lengths": np.array([60]), "scales": np.array([0, 1, 0], np.float32)}


MODELS: dict[str, Callable[[Path], Feed]] = {
    "resnet18": resnet18,
    "dinov2": dinov2,
    "distilgpt2": distilgpt2,
    "t5": t5,
    "minilm": minilm,
    "piper": piper,
}
FINE_TUNED = ("resnet18", "distilgpt2")
# halfpass cannot run these models, only audit them: nodes of these types have sizes that depend on the data.
STOOD_IN = {"piper": ("NonZero", "Range")}
LARGEST_SHARE = 0.6


def halfpass(binary: str, *arguments: object) -> list[Any]:
    """Runs a command and returns its JSON lines."""
    done = subprocess.run(
        [binary, *map(str, arguments), "--json"], stdout=subprocess.PIPE, text=True, check=True
    )
    return [json.loads(line) for line in done.stdout.splitlines()]


def in_onnxruntime(model: Path, feed: Feed) -> tuple[str, NDArray[Any]]:
    """The name and value of the model's first output."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    inputs = {entry.name: feed[entry.name] for entry in session.get_inputs()}
    return session.get_outputs()[0].name, session.run(None, inputs)[0]


def relative_error(value: Any, truth: NDArray[Any]) -> float:
    difference = np.asarray(value, dtype=np.float64).ravel() - truth.ravel()
    return float(np.linalg.norm(difference) / np.linalg.norm(truth.astype(np.float64)))


def check(name: str, folder: Path, binary: str) -> bool:
    feed = load_file(folder / "feed.safetensors")
    output, truth = in_onnxruntime(folder / "model.onnx", feed)
    if name in STOOD_IN:
        ran = audits(name, folder, binary, feed)
    else:
        ran = runs(name, folder, binary, feed, output, truth)
    return converts(name, folder, binary, feed, truth) and ran


def outputs_of(model: Path, kinds: tuple[str, ...], feed: Feed) -> Feed:
    """What onnxruntime computes for the nodes of these types."""
    proto = onnx.load(model)
    names = [name for node in proto.graph.node if node.op_type in kinds for name in node.output]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    return dict(zip(names, session.run(names, feed), strict=True))


def audits(name: str, folder: Path, binary: str, feed: Feed) -> bool:
    """Audits without and with stand-ins for the nodes that cannot run. With them, nothing may be left out."""
    model, stand_ins = folder / "model.onnx", folder / "stand_ins.safetensors"
    save_file(outputs_of(model, STOOD_IN[name], feed), stand_ins)
    command: list[str | Path] = [binary, "audit", model, "--data", folder / "feed.safetensors"]
    reports = []
    for more in ([], ["--data", str(stand_ins)]):
        reports.append(
            subprocess.run([*command, *more], stdout=subprocess.PIPE, text=True, check=False).stdout
        )
        print(f"{name}, {'with' if more else 'without'} stand-ins: {reports[-1]}", flush=True)
    return "left out" in reports[0] and "measured" in reports[1] and "left out" not in reports[1]


def runs(name: str, folder: Path, binary: str, feed: Feed, output: str, truth: NDArray[Any]) -> bool:
    model, data = folder / "model.onnx", folder / "feed.safetensors"
    batch = ["--data", data, "--batch-size", len(next(iter(feed.values())))]
    error = relative_error(
        halfpass(binary, "run", model, *batch, "--fetch", output)[0]["fetch"][output], truth
    )
    print(f"{name}: fp32 differs from onnxruntime by {error:.1e}", flush=True)
    passed = error <= TOLERANCE
    if name in FINE_TUNED:
        training = ["--add-loss", "cross-entropy", "--optimizer", "adamw", "--lr", 2e-5, "--dtype", "bf16"]
        losses = [
            line["loss"] for line in halfpass(binary, "run", model, *batch, *training, "--steps", 8)[:-1]
        ]
        print(f"{name}: 8 steps in bf16 take the loss from {losses[0]:.3f} to {losses[-1]:.3f}", flush=True)
        passed &= losses[-1] < losses[0]
    return passed


def converts(name: str, folder: Path, binary: str, feed: Feed, truth: NDArray[Any]) -> bool:
    model, half = folder / "model.onnx", folder / "half.onnx"
    halfpass(binary, "rewrite", model, "-o", half)
    error = relative_error(in_onnxruntime(half, feed)[1], truth)
    before, after = (sum(file.stat().st_size for file in folder.glob(f"{it.name}*")) for it in (model, half))
    print(f"{name}: its fp16 conversion has {after / before:.1%} of the size", end=", ")
    print(f"and in onnxruntime differs by {error:.1e}", flush=True)
    return after / before < LARGEST_SHARE and bool(np.isfinite(error))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--halfpass", default="target/release/halfpass", metavar="BINARY")
    parser.add_argument("--only", action="append", choices=MODELS)
    parser.add_argument("--export-only", action="store_true")
    arguments = parser.parse_args()
    failed = []
    for name in arguments.only or MODELS:
        folder = arguments.folder / name
        if not (folder / "feed.safetensors").exists():
            folder.mkdir(parents=True, exist_ok=True)
            save_file(MODELS[name](folder / "model.onnx"), folder / "feed.safetensors")
        if not arguments.export_only and not check(name, folder, arguments.halfpass):
            failed.append(name)
    if failed:
        print("failed:", ", ".join(failed), file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
