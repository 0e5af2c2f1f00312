"""Fine-tunes two pretrained models in bf16 from a `DataLoader`, saves them and reads them back.

Run it where `halfpass`, torch, transformers and peft are installed. It downloads distilbert and SmolLM2.
The sentences come from templates. Those that it evaluates on have subjects that training never sees.
"""

import itertools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers as hf
from torch.utils.data import DataLoader

import halfpass.torch

SEEN = [
    "The film",
    "Our hotel by the old harbour",
    "Her second novel",
    "Lunch",
    "The talk on Friday",
    "This phone",
]
UNSEEN = ["The concert", "My cousin's new bicycle", "That long walk home"]
WORDS = {
    0: ["awful", "dull", "a waste of money", "badly made"],
    1: ["lovely", "superb", "a real joy", "well made"],
}
VERBS = ["was", "turned out to be", "is, I must say,"]


def reviews(subjects: list[str]) -> list[tuple[str, int]]:
    triples = itertools.product(subjects, VERBS, WORDS)
    return [(f"{subject} {verb} {word}.", label) for subject, verb, label in triples for word in WORDS[label]]


def loss(model: Any, batch: Any) -> torch.Tensor:
    return model(**batch).loss


def tune(model: Any, collate: Callable[[Any], Any], lr: float, reload: Callable[[str], Any]) -> None:
    loader: DataLoader[Any] = DataLoader(reviews(SEEN), batch_size=8, shuffle=True, collate_fn=collate)  # type: ignore[arg-type]
    held_out, began = collate(reviews(UNSEEN)), time.perf_counter()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    scheduler = hf.get_linear_schedule_with_warmup(optimizer, 3, 2 * len(loader))
    step = halfpass.torch.compile(model.train(), optimizer, loss, dtype="bf16", clip_norm=1.0)
    before, lengths = step.evaluate(held_out).loss, set()
    for batch in itertools.chain(loader, loader):
        lengths.add(batch["input_ids"].shape[1])
        step(batch)
        scheduler.step()
    after = step.evaluate(held_out).loss
    step.sync()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save_pretrained(folder)
        in_torch = loss(reload(folder).float().eval(), held_out).item()
    print(
        f"{type(model).__name__}: {step.steps_done} steps of {len(lengths)} lengths, {step.traces} traces, "
        f"{time.perf_counter() - began:.0f} s; held-out loss {before:.4f} -> {after:.4f}, "
        f"and {in_torch:.4f} in PyTorch's fp32 once saved and read back"
    )
    assert after < before / 2 and abs(in_torch - after) < 0.06 * max(1, after)


def classifier(name: str) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def collate(rows: list[tuple[str, int]]) -> Any:
        batch = tokenizer([text for text, _ in rows], padding=True, return_tensors="pt")
        return {**batch, "labels": torch.tensor([label for _, label in rows])}

    load = hf.AutoModelForSequenceClassification.from_pretrained
    tune(load(name), collate, 5e-5, load)


def language_model(name: str) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def collate(rows: list[tuple[str, int]]) -> Any:
        texts = [f"Review: {text} Verdict: {['bad', 'good'][label]}" for text, label in rows]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    load = hf.AutoModelForCausalLM.from_pretrained
    model = peft.get_peft_model(
        load(name), peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.05)
    )
    tune(model, collate, 3e-3, lambda folder: peft.PeftModel.from_pretrained(load(name), folder))


if __name__ == "__main__":
    torch.manual_seed(0)
    classifier("distilbert/distilbert-base-uncased")
    language_model("HuggingFaceTB/SmolLM2-135M-Instruct")
