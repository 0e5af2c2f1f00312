"""Operators against PyTorch, at changing sizes and on whole numbers, where the edges are.

`scripts/torch_operators.py` goes through all of PyTorch's own samples.
"""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import halfpass.torch as hpt


def written(x):
    y = x.clone()
    y[:, 1] = x[:, 0] * 2
    y[..., ::2] += 1
    y[y > 1] = 0.5
    y.diagonal(0, 1, 3).mul_(3)
    y[:, torch.tensor([0, 2]), :, torch.tensor([-1, 1])] = x[:, 0, :, 0]
    return y


def classes(x):
    return (x.detach().flatten(1)[:, 0].abs().long() % 4).masked_fill(torch.arange(len(x)) == 1, -100)


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x[:, :2].cos(), x[:, 2:], enable_gqa=True, **options)


# Each takes a tensor of [rows, 4, length, 6].
FAMILIES = {
    "arithmetic": lambda x: [
        *(
            x.clamp(-1, 1),
            x.clamp(min=0),
            x.clamp(x.flip(1), x.flip(1) + 1),
            x.clamp(x.flip(1), x.flip(3)),
            x.fmax(x.flip(3)),
            x.minimum(x.flip(3)),
        ),
        *(
            x % 2,
            x.fmod(-2),
            x.div(2, rounding_mode="trunc"),
            x.detach() // 2,
            2**x,
            x**3,
            x**0,
            x.abs() ** x.flip(1).abs(),
        ),
        *(
            x.atan2(x.flip(1)),
            x.xlogy(x.abs() + 2),
            torch.special.xlog1py(x, x.abs() + 1),
            torch.add(x, x.long(), alpha=2),
            1 - x,
            x.long() / 2,
            x.double() * 0.1,
        ),
        *(
            (x > 0.5) & (x.long() != 1),
            (x > 0) + (x < -1),
            x.round(),
            x.sign(),
            x.where(x > 0, 3),
            x.lerp(x.exp(), 0.3),
        ),
    ],
    "activations": lambda x: [
        *(
            F.relu(x),
            F.relu6(x * 2),
            F.hardswish(x),
            F.hardsigmoid(x),
            F.leaky_relu(x),
            F.elu(x, 0.5),
            F.selu(x),
        ),
        *(
            F.celu(x, 2),
            F.gelu(x),
            F.gelu(x, approximate="tanh"),
            F.mish(x),
            F.softplus(x * 50),
            F.logsigmoid(x * 50),
        ),
        *(
            F.glu(x),
            F.prelu(x, x[0, :, 0, 0]),
            F.hardshrink(x, 1),
            x.softmax(1),
            (x * 100).log_softmax(2),
            x.exp2(),
        ),
    ],
    "reductions": lambda x: [
        *(
            x.sum((0, 2)),
            x.prod(3),
            x.amax((1, 3)),
            x.max(),
            *x.min(1),
            x.argmax(),
            (x > 0).sum(1),
            (x > 0).all(3),
        ),
        *(x.var(2), x.std((1, 3)), x.norm(dim=1), x.norm(1, 1), x.norm(3, (1, 3)), x.norm(float("inf"), 3)),
        *(x.logsumexp((1, 2)), x.cumsum(2), x.cumprod(3), *x.sort(dim=2, stable=True), x.topk(2)[0].detach()),
        torch.cdist(x[:, 0], x[:, 1]),
    ],
    "shapes": lambda x: [
        *(
            written(x),
            x[:, -1, 1::2],
            x.roll(2, 2),
            x.repeat(1, 2, 1, 1),
            x.triu(1),
            x.unfold(2, 3, 2),
            *x.split([1, 3], 1),
        ),
        *(
            F.pad(x, (1, -2, 0, 1), value=0.3),
            F.pad(x, (2, 1, 1, 0), "reflect"),
            F.pixel_shuffle(x, 2),
            F.unfold(x, 2),
        ),
        *(
            x.gather(3, x.argsort(dim=3, stable=True)[:, :2]),
            x[torch.arange(len(x)), -1, torch.arange(len(x)) % 2],
        ),
        *(
            x.scatter_add(1, x.long().abs(), x),
            x.index_fill(1, torch.tensor([1, 1]), x[0, 0, 0, 0]),
            F.one_hot(x.long() + 3, 9),
        ),
        *(
            x.masked_scatter(x > 0, x.flip(0)),
            x * torch.linspace(0, 1, x.shape[2])[:, None] / x.shape[2] ** 0.5,
        ),
    ],
    "windows": lambda x: [
        *(
            F.conv1d(x[:, :, :, 0], x[0, :, :2, :3], stride=2, padding=1, groups=2),
            F.conv2d(x, x[:2, :, :2, :2], padding="same"),
        ),
        *(
            F.conv_transpose2d(x, x[0, :, :2, None, :3], stride=2, output_padding=1),
            F.conv3d(x[None], x[:, None, :2, :2, :2].transpose(0, 1)),
        ),
        *(
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            *F.max_pool2d(x, 2, return_indices=True),
            F.adaptive_avg_pool2d(x, (3, 4)),
        ),
        *(
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, True, False),
            F.avg_pool2d(x, 3, 2, 1, True, divisor_override=2),
        ),
        *(F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1),
        F.grid_sample(x, x[..., :2] / 2, padding_mode="border", align_corners=True),
    ],
    "layers": lambda x: [
        *(
            attend(x, is_causal=True),
            attend(x, attn_mask=x[:, :1, :, :1] > 0),
            attend(x, attn_mask=x[..., :1], scale=0.3),
        ),
        *(F.layer_norm(x, [6], x[0, 0, 0]), F.rms_norm(x, [6]), F.group_norm(x, 2), F.instance_norm(x)),
        torch.einsum("abcd,aecd->abe", x, x),
    ],
    "losses": lambda x: [
        *(
            F.cross_entropy(x[..., 0, 0], classes(x), x[0, :, 0, 0].detach().exp(), label_smoothing=0.1),
            F.cross_entropy(x, x.softmax(1)),
        ),
        *(
            F.nll_loss(x[..., 0, 0], classes(x)),
            F.binary_cross_entropy_with_logits(x, (x > 0).float(), reduction="none"),
        ),
        *(
            F.binary_cross_entropy_with_logits(x, x.sigmoid(), pos_weight=torch.full([6], 2.0)),
            F.smooth_l1_loss(x, x.flip(1)),
        ),
        *(
            F.binary_cross_entropy(x.sigmoid(), x.flip(1).sigmoid()),
            F.kl_div(x, x.softmax(1), reduction="batchmean"),
        ),
    ],
}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True), nn.GRU(6, 3, bias=False)

    def forward(self, x):
        out, states = self.lstm(x[:, 0])
        return [out, *states, *self.gru(x[:, 1])]


class Calls(nn.Module):
    def __init__(self, family):
        super().__init__()
        self.family, self.offset = family, nn.Parameter(torch.zeros(4, 4, 9, 6))

    def forward(self, x):
        results = self.family(x + self.offset[: x.shape[0], :, : x.shape[2]])
        weighted = [(it * (torch.arange(it.numel()).view(it.shape) % 3 - 0.5)).sum() for it in results]
        return {
            "loss": sum(it.float() for it in weighted),
            **{f"result {place}": it for place, it in enumerate(results)},
        }


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [*FAMILIES, "recurrent"])
def test_results_and_gradients_are_pytorchs(name):
    model = Calls(FAMILIES.get(name) or Recurrent())
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0, momentum=0.5)
    step = hpt.compile(model, optimizer, lambda it, x: it(x), dtype="fp32")
    for x in (torch.randn(3, 4, 7, 6).clamp(-3, 3), torch.randint(-3, 4, (2, 4, 6, 6)).float()):
        optimizer.state.clear()
        twin.zero_grad()
        ours, theirs = step(x).outputs, twin(x)
        theirs.pop("loss").backward()
        step.sync()
        # After one step, the velocity is the gradient.
        for (key, param), own in zip(twin.named_parameters(), model.parameters()):
            ours[key], theirs[key] = optimizer.state[own]["momentum_buffer"], param.grad
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-4)
