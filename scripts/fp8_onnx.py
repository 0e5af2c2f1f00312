"""Write distilgpt2 as fp8 ONNX with a searched policy, and run it in onnxruntime on unseen text.

    python scripts/fp8_onnx.py FOLDER [--halfpass BINARY] [--tolerance N]

The model is exported to FOLDER/model.onnx unless it is there already.
The text is Python's language reference.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from cure_models import audit
from onnx_models import Feed, distilgpt2, halfpass, in_onnxruntime, relative_error
from safetensors.numpy import save_file
from transformers import AutoTokenizer

LENGTH, BATCH, AUDITED, UNSEEN = 64, 2, 8, 32


def passages() -> tuple[Feed, Feed]:
    """The beginnings of some topics for the audit, and those of others."""
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    texts = (" ".join(text.replace("*", "").split()[: 2 * LENGTH]) for text in topics.values())
    rows = {tuple(tokenizer(text)["input_ids"][:LENGTH]) for text in texts}
    ids = np.random.default_rng(0).permutation(np.array(sorted(it for it in rows if len(it) == LENGTH)))
    audited, unseen = (
        {"input_ids": part, "attention_mask": np.ones_like(part)} for part in (ids[:AUDITED], ids[-UNSEEN:])
    )
    return audited, unseen


def megabytes(model: Path) -> float:
    return sum(file.stat().st_size for file in model.parent.glob(f"{model.name}*")) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--halfpass", default="target/release/halfpass", metavar="BINARY")
    parser.add_argument("--tolerance", type=float, default=0.04, metavar="N")
    arguments = parser.parse_args()
    folder, binary = arguments.folder, arguments.halfpass
    model, policy = folder / "model.onnx", folder / "policy.json"
    if not model.exists():
        folder.mkdir(parents=True, exist_ok=True)
        distilgpt2(model)
    audited, unseen = passages()
    save_file(audited, folder / "audited.safetensors")
    fp8 = ["--recipe", "fp8", "--data", folder / "audited.safetensors", "--batch-size", BATCH]

    start = time.perf_counter()
    summary = audit(binary, model, *fp8, "--tolerance", arguments.tolerance, "--policy-out", policy)
    if not summary["passed"]:
        raise SystemExit("no policy was found")
    print(f"the search took {time.perf_counter() - start:.0f} s; its error is {summary['error']:.3f}")
    print(policy.read_text())
    truth = in_onnxruntime(model, unseen)[1]
    print(f"fp32: {megabytes(model):.0f} MB")
    for name, flags in {"fp16": [], "fp8": fp8, "fp8-searched": [*fp8, "--policy", policy]}.items():
        written = folder / f"{name}.onnx"
        share = halfpass(binary, "rewrite", model, *flags, "-o", written)[0].get("narrow_flops", 0)
        logits = in_onnxruntime(written, unseen)[1]
        agreement = np.mean(logits.argmax(-1) == truth.argmax(-1))
        centred = [it - it.mean(-1, keepdims=True) for it in (logits, truth)]
        print(
            f"{name}: {megabytes(written):.0f} MB, narrow FLOPs {share:.1%}, centred error "
            f"{relative_error(*centred):.3f}, top-1 agreement {agreement:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
