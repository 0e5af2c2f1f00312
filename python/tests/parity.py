"""Trains a model in PyTorch and a copy in halfpass, side by side."""

import copy
from pathlib import Path

import torch

import halfpass.torch as hpt

ROOT = Path(__file__).parents[2]


def own_loss(model, batch):
    return model(**batch).loss


def called(model, batch):
    return model(*batch)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def torch_step(model, optimizer, loss, batch, clip_norm=None):
    optimizer.zero_grad()
    value = loss(model, batch)
    value.backward()
    if clip_norm:
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    return value.item()


class Pair:
    """`ours` is trained by `step`, and `theirs` by PyTorch."""

    def __init__(self, model, loss=called, optimizer=sgd, scheduler=None, dtype="fp32", **options):
        self.ours, self.theirs, self.loss, self.clip_norm = (
            model,
            copy.deepcopy(model),
            loss,
            options.get("clip_norm"),
        )
        self.optimizers = [optimizer(self.ours), optimizer(self.theirs)]
        self.schedulers = [scheduler(it) for it in self.optimizers] if scheduler else []
        self.step = hpt.compile(model, self.optimizers[0], loss, dtype=dtype, threads=1, **options)

    def train(self, batches, tolerance=1e-5, in_torch=False):
        """Holds the losses to each other."""
        for batch in batches:
            if in_torch:
                ours = torch_step(self.ours, self.optimizers[0], self.loss, batch, self.clip_norm)
            else:
                ours = self.step(batch).loss
            theirs = torch_step(self.theirs, self.optimizers[1], self.loss, batch, self.clip_norm)
            assert abs(ours - theirs) <= tolerance * max(1, abs(theirs)), (ours, theirs)
            for scheduler in self.schedulers:
                scheduler.step()
        return self

    def compare(self, tolerance=1e-5):
        """Holds the weights, the buffers and the optimizer's state to each other."""
        self.step.sync()
        close = {"rtol": tolerance, "atol": tolerance}
        torch.testing.assert_close(self.ours.state_dict(), self.theirs.state_dict(), **close)
        torch.testing.assert_close(*(it.state_dict()["state"] for it in self.optimizers), **close)
        return self
