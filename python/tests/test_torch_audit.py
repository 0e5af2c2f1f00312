"""The ways in which PyTorch's half precision gives NaN, each first shown in PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import halfpass.torch as hpt


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.layer, self.body = nn.Linear(16, 16, bias=False), body

    def forward(self, x, mask):
        return self.body(self.layer(x), mask)


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.block, self.head = Block(body), nn.Linear(16, 1)

    def forward(self, x, mask):
        return self.head(self.block(x, mask)).float().square().mean()


def loss(model, batch):
    return model(*batch)


def batch(length=6, size=1.0, padded=False):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[1, 0 if padded else -1 :] = 0
    return torch.randn(2, length, 16) * size * mask[..., None], mask


def large_scores(h, mask):
    scores = h @ h.transpose(1, 2)
    return (scores / 4).softmax(-1) @ h / 300


def large_scores_in_fp32(h, mask):
    with torch.autocast("cuda", enabled=False):
        weights = (h.float() @ h.float().transpose(1, 2) / 4).softmax(-1)
    return weights.to(h.dtype) @ h / 300


def lowest_mask(h, mask):
    scores = h @ h.transpose(1, 2) - 40 + (1 - mask[:, None].to(h.dtype)) * torch.finfo(h.dtype).min
    return scores.softmax(-1) @ h


def mean_pooling(h, mask):
    weights = mask[..., None].to(h.dtype)
    return (h * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def normalised(h, mask):
    return F.normalize(h, dim=-1)


def is_nan_in_half(model, data):
    return loss(copy.deepcopy(model).half(), (data[0].half(), data[1])).isnan()


@pytest.mark.parametrize(
    "body, data, code",
    [
        (large_scores, {"size": 300}, "scores = h @ h"),
        (lowest_mask, {"padded": True}, "torch.finfo(h.dtype).min"),
        (mean_pooling, {"padded": True}, "clamp(min=1e-9)"),
        (normalised, {}, "F.normalize"),
    ],
)
def test_a_nan_of_model_half_is_placed(body, data, code):
    model, data = Model(body), batch(**data)
    before = copy.deepcopy(model.state_dict())
    assert is_nan_in_half(model, data) and loss(model, data).isfinite()
    report = hpt.audit(model, [data], loss, dtype="fp16", like="half")
    assert not report.passed and report.module == "block" and code in report.source, report
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_adamw_on_a_half_model_is_blamed():
    model, data = Model(lambda h, _: h * 1e-3), batch()
    half = copy.deepcopy(model).half()
    loss(half, (data[0].half(), data[1])).backward()
    torch.optim.AdamW(half.parameters()).step()
    assert not half.block.layer.weight.isfinite().all()
    report = hpt.audit(model, [data], loss, like="half", optimizer=torch.optim.AdamW(model.parameters()))
    assert not report.passed and "epsilon" in report.modes[0].finding, report


@pytest.mark.parametrize("like", ["autocast", "half", "halfpass"])
def test_the_one_bad_batch_is_found_among_others_of_other_lengths_and_the_fix_passes(like):
    data = [batch(5), batch(7), batch(6, size=300), batch(4)]
    report = hpt.audit(Model(large_scores), data, loss, dtype="fp16", like=like)
    assert report.cause == "forward_overflow" and "[2, 6, 16]" in str(report), report
    report = hpt.audit(Model(large_scores_in_fp32), data, loss, dtype="fp16", like=like)
    assert report.passed, report


def test_a_cure_holds_for_training_and_evaluation_at_other_lengths():
    model = Model(large_scores)
    report = hpt.audit(model, [batch(5), batch(6, size=300)], loss, dtype="fp16", cure=True)
    assert report.passed and report.policy.fp32, report
    data, optimizer = batch(9, size=300), torch.optim.SGD(model.parameters(), 0)
    assert hpt.compile(model, optimizer, loss, dtype="fp16", init_scale=1)(data).skipped
    step = hpt.compile(model, optimizer, loss, dtype="fp16", init_scale=1, policy=report.policy)
    for result in (step(data), step.evaluate(data)):
        assert not result.skipped and result.loss == pytest.approx(loss(model, data).item(), rel=1e-2)
