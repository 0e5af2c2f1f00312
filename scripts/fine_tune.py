"""Fine-tunes two pretrained models in bf16 from a `DataLoader`, beside PyTorch, and reads them back.

Run it where `halfpass`, torch, transformers and peft are installed. It downloads distilbert and SmolLM2.
The sentences come from templates. Those that it evaluates on have subjects that training never sees.
"""

import copy
import itertools
import tempfile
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


def adamw(model: Any, lr: float, steps: int) -> tuple[torch.optim.Optimizer, Any]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    return optimizer, hf.get_linear_schedule_with_warmup(optimizer, 3, steps)


def tuned_by_torch(model: Any, batches: list[Any], lr: float) -> Any:
    optimizer, scheduler = adamw(model.float().train(), lr, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    return model


def tune(model: Any, collate: Callable[[Any], Any], lr: float, reload: Callable[[str], Any]) -> None:
    loader: DataLoader[Any] = DataLoader(reviews(SEEN), batch_size=8, shuffle=True, collate_fn=collate)  # type: ignore[arg-type]
    batches, held_out = [*loader, *loader], collate(reviews(UNSEEN))
    twin = tuned_by_torch(copy.deepcopy(model), batches, lr)

    optimizer, scheduler = adamw(model.train(), lr, len(batches))
    step = halfpass.torch.compile(model, optimizer, loss, dtype="bf16", clip_norm=1.0)
    before = step.evaluate(held_out).loss
    for batch in batches:
        step(batch)
        scheduler.step()
    after = step.evaluate(held_out).loss
    step.sync()

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save_pretrained(folder)
        read_back, truth = (loss(it.float().eval(), held_out).item() for it in (reload(folder), twin))
    lengths = {batch["input_ids"].shape[1] for batch in batches}
    print(
        f"{type(model).__name__}: {step.steps_done} steps of {len(lengths)} lengths, {step.traces} traces; "
        f"held-out loss {before:.4f} -> {after:.4f}, and {read_back:.4f} in PyTorch once saved and read "
        f"back. PyTorch's own training in fp32 reaches {truth:.4f}"
    )
    assert abs(read_back - after) < 0.06 * max(1, after)
    # The two draw other dropout masks.
    assert abs(after - truth) < 0.1 * (before - truth)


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
