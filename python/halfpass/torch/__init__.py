"""Trains and audits PyTorch models, with no export step of your own.

step = halfpass.torch.compile(model, optimizer, lambda model, batch: model(**batch).loss, dtype="bf16")
for batch in loader:
    result = step(batch)
    scheduler.step()
step.sync()
"""

from ._audit import audit
from ._step import Step, compile

__all__ = ["Step", "audit", "compile"]
