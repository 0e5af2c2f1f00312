"""What an export would lose, and so train another model than PyTorch does."""

import random

import peft
import pytest
import torch
import transformers as hf
from parity import Pair, called, own_loss
from torch import nn
from torch.nn import functional as F

import halfpass as hp
import halfpass.torch as hpt


class Net(nn.Module):
    """A layer, and then `rest(self, hidden)`."""

    def __init__(self, rest, **parts):
        super().__init__()
        self.layer, self.rest = nn.Linear(4, 4), rest
        for name, part in parts.items():
            is_buffer = isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter)
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)

    def forward(self, x):
        return self.rest(self, self.layer(x))


def batches(count=3):
    return [(torch.randn(3 + step, 4),) for step in range(count)]


def tiny_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, tie_word_embeddings=True, **sizes))


def sentences():
    ids = [torch.randint(20, (2, length)) for length in (5, 7)]
    return [{"input_ids": it, "labels": it} for it in ids]


def test_lora_trains_only_its_adapters_and_no_rotary_table():
    model = peft.get_peft_model(
        tiny_llama(), peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    )
    before = {name: tensor.clone() for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
    Pair(model, own_loss, lambda it: torch.optim.AdamW(it.parameters())).train(sentences()).compare()
    after = [*model.named_parameters(), *model.named_buffers()]
    moved = [name.split(".")[-3] for name, tensor in after if not torch.equal(tensor, before[name])]
    assert moved == ["lora_A", "lora_B"]


def test_tied_weights_stay_one_and_labels_are_shifted():
    model = tiny_llama()
    pair = Pair(model, own_loss).train(sentences())
    ids = torch.randint(20, (2, 6))
    # The first batches' labels were the very tensor of their ids.
    pair.train([{"input_ids": ids, "labels": ids.flip(1)}]).compare()
    assert model.lm_head.weight is model.model.embed_tokens.weight


def straight_through(_, h):
    return (h + (h.round() - h).detach()).square().mean()


def target_without_grad(_, h):
    with torch.no_grad():
        # This returns `h` itself, and export then takes the later `h` from inside the region.
        target = h.float().tanh()
        with torch.enable_grad():
            kept = h.sin()
    return (h * target + kept).mean()


def moving_average(net, h):
    with torch.no_grad():
        net.average.mul_(0.9).add_(h.mean(0), alpha=0.1)
        net.count += 1
    return ((h - net.average) ** 2).mean()


def assigned_buffer(net, h):
    net.average = 0.9 * net.average + 0.1 * h.detach().mean(0)
    return ((h - net.average) ** 2).mean()


def logged_and_cached(net, h):
    if "table" not in net.cache:
        net.cache["table"] = torch.arange(4.0).cos()
    net.penalty = h.square().mean()
    net.log.append(net.penalty.detach())
    return (h * net.cache["table"]).mean() + net.penalty


def masked_decoder(net, h):
    return net.decoder(h, h, tgt_mask=torch.ones(h.shape[0], h.shape[0]).triu(1).bool()).sin().mean()


def swapped_buffers(net, h):
    with torch.no_grad():
        old = net.one.clone()
        net.one.copy_(net.other)
        net.other.copy_(old)
    return (h * net.one).mean()


def zero_row(net, h):
    return (h * net.mask).norm(dim=0).sum() + F.normalize(h * net.mask, dim=0).sum() + (h * 0).std()


def ties(_, h):
    same = torch.stack([h, h])
    return same.amax(0).sum() + same.max(0).values[1].sum() + torch.maximum(h, h.detach()).sum() + same.min()


CASES = {
    "detach": lambda: Net(straight_through),
    "data": lambda: Net(lambda _, h: (h * h.data).mean()),
    "no_grad": lambda: Net(target_without_grad),
    "buffers": lambda: Net(moving_average, average=torch.zeros(4), count=torch.tensor(0)),
    "assigned": lambda: Net(assigned_buffer, average=torch.zeros(4)),
    "logged and cached": lambda: Net(logged_and_cached, cache={}, log=[]),
    "masked decoder": lambda: Net(
        masked_decoder, decoder=nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 4, 0), 1)
    ),
    "rounded size": lambda: Net(lambda _, h: h[: round(h.shape[0] * 0.75)].mean()),
    "swap": lambda: Net(swapped_buffers, one=torch.ones(4), other=torch.arange(4.0)),
    "0-D": lambda: Net(
        lambda net, h: (h * net.scale.exp()).square().mean(), scale=nn.Parameter(torch.tensor(0.3))
    ),
    "unused": lambda: Net(lambda _, h: h.mean(), spare=nn.Linear(2, 2)),
    "norm at zero": lambda: Net(zero_row, mask=torch.tensor([0.0, 1, 1, 1])),
    "ties": lambda: Net(ties),
    "shared norm": lambda: Net(
        lambda net, h: (net.norm(h) * net.norm(h * h)).sin().mean(), norm=nn.BatchNorm1d(4)
    ),
    "frozen norm": lambda: Net(lambda net, h: net.norm(h).sin().mean(), norm=nn.BatchNorm1d(4).eval()),
    "autocast": lambda: Net(torch.autocast("cpu", enabled=False)(lambda _, h: (h @ h.T).mean())),
    "recomputed": lambda: Net(
        lambda _, h: torch.utils.checkpoint.checkpoint(torch.sin, h, use_reentrant=False).mean()
    ),
    "spectral norm": lambda: Net(
        lambda net, h: net.next(h).mean(), next=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_in_pytorch(case):
    optimizer = lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)  # noqa: E731
    Pair(CASES[case](), optimizer=optimizer).train(batches()).compare(1e-4)


def test_the_row_at_padding_idx_is_read_but_not_trained():
    table = nn.Embedding(5, 3, padding_idx=1)
    nn.init.normal_(table.weight)
    row = table.weight[1].clone()
    Pair(table, lambda model, ids: model(ids).square().mean()).train(
        [torch.tensor([[1, 2, 1], [0, 1, 4]])]
    ).compare()
    assert torch.equal(table.weight[1], row)


def test_a_cross_entropy_of_289_is_not_clamped_and_images_have_classes_on_axis_1():
    model = nn.Conv2d(1, 2, 1, bias=False)
    model.weight.data = torch.tensor([289.0, 0.0]).reshape(2, 1, 1, 1)
    pair = Pair(model, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
    batch = torch.ones(2, 1, 2, 2), torch.ones(2, 2, 2, dtype=torch.long)
    assert pair.step.evaluate(batch).loss == pytest.approx(289)
    pair.train([batch]).compare()


def test_a_batch_without_labels_has_no_loss_and_no_gradient():
    pair = Pair(Net(lambda _, h: F.cross_entropy(h, torch.full((len(h),), -100))))
    assert pair.step(batches(1)[0]).loss != pair.step(batches(1)[0]).loss
    pair.compare(0)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize(
    "kind", [torch.optim.SGD, lambda params, lr: torch.optim.SGD(params, lr / 2, 0.5), torch.optim.Adam]
)
def test_a_bf16_checkpoint_keeps_updates_that_bf16_would_lose(dtype, kind, recwarn):
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    step = hpt.compile(model, kind(model.parameters(), lr=2**-11), lambda it, x: it(x).sum(), dtype=dtype)
    for _ in range(64):
        step(torch.ones(1, 1, dtype=torch.bfloat16))
        step.sync()
    assert model.weight.dtype == torch.bfloat16 and model.weight.item() == 1 - 2**-5


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(_, h):
    h.register_hook(lambda gradient: -gradient)
    return h.mean()


def clamped_unseen(_, h):
    h.data.clamp_(-1, 1)
    return h.mean()


def renormalised(net, h):
    with torch.no_grad():
        net.layer.weight.mul_(0.5)
    return h.mean()


def branching(_, h):
    if h.sum() > 0:
        return h.mean()
    return -h.mean()


def carried(net, h):
    net.last = (h.mean(0) + getattr(net, "last", 0)).detach()
    return (h * net.last).mean()


SEEN = []


def remembered(_, h):
    h = h + sum(SEEN)
    SEEN.append(h.mean().detach())
    return h.mean()


REFUSED = {
    "carries `SEEN.0`": (remembered, ""),
    "carries `last`": (carried, ""),
    "loses its gradient": (lambda _, h: (h * h.clone().detach_()).mean(), "detach_()"),
    "`generator`": (lambda _, h: (h * torch.randn(4, generator=torch.Generator())).mean(), "torch.randn"),
    "must be a tensor": (lambda _, h: {"loss": h.mean(), "size": h.max().item()}, ""),
    "Reversed` has a `backward`": (lambda _, h: Reversed.apply(h).mean(), "class Reversed"),
    "hook": (hooked, "h.register_hook("),
    "out of autograd's sight": (clamped_unseen, "h.data.clamp_(-1, 1)"),
    "`mul_` changes": (renormalised, "weight.mul_(0.5)"),
    "depends on the values": (branching, "if h.sum() > 0:"),
    "depends on the data": (lambda _, h: h[h > 0].mean(), "h[h > 0]"),
    "Python number": (lambda _, h: (h * h.max().item()).mean(), "h.max().item()"),
    "linalg_eigh": (lambda _, h: torch.linalg.eigvalsh(h.T @ h).sum(), "torch.linalg.eigvalsh"),
    "`scale_grad_by_freq`": (
        lambda _, h: F.embedding(h.argmax(1) % 2, h, scale_grad_by_freq=True).sum(),
        "F.embedding",
    ),
    "second order": (
        lambda _, h: torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0].sum(),
        "autograd.grad",
    ),
    "the same numbers": (lambda _, h: h.mean() * random.random(), ""),
    "must be one floating number": (lambda _, h: h, ""),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_kept_is_refused_with_its_line(words, capfd):
    rest, code = REFUSED[words]
    model = Net(rest)
    with pytest.raises(hp.Error) as raised:
        hpt.compile(model, torch.optim.SGD(model.parameters()), called)(batches(1)[0])
    message = str(raised.value)
    assert words in message and code in message and (not code or "test_torch_traps.py:" in message)
    assert capfd.readouterr() == ("", "")


class Lion(torch.optim.SGD):
    def step(self):
        pass


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.NAdam, Lion])
def test_another_optimizer_is_refused_by_name(kind):
    model = nn.Linear(2, 2)
    with pytest.raises(hp.Error, match=f"optimizer `{kind.__name__}`"):
        hpt.compile(model, kind(model.parameters()), called)


def test_parameters_in_one_memory_are_refused():
    model = Net(lambda net, h: net.next(h).mean(), next=nn.Linear(4, 4))
    model.next.weight.data = model.layer.weight.data
    with pytest.raises(hp.Error, match="`layer.weight` and `next.weight` are two tensors in one memory"):
        hpt.compile(model, torch.optim.SGD(model.parameters()), called)(batches(1)[0])


def test_a_batch_that_has_a_gradient_is_refused():
    model = Net(lambda _, h: h.mean())
    with pytest.raises(hp.Error, match=r"`batch\[0\]` has a gradient"):
        hpt.compile(model, torch.optim.SGD(model.parameters()), called)((model.layer(torch.ones(2, 4)),))


def test_a_half_model_with_batch_norm_trains():
    model = Net(lambda net, h: net.norm(h).float().sin().mean(), norm=nn.BatchNorm1d(4)).bfloat16()
    data = [(it.bfloat16(),) for (it,) in batches()]
    with pytest.warns(hp.Warning, match="rebuilt from half values"):
        Pair(model, dtype="bf16").train(data, 2e-2).compare(6e-2)


def test_a_model_that_pads_by_its_sizes_is_traced_for_one_size_of_image():
    def loss(model, x):
        for _ in range(6):
            size = x.shape[2]
            x = model(F.pad(x, (0, max((-(-size // 2) - 1) * 2 + 3 - size, 0))))
        return x.mean()

    pair = Pair(nn.Conv1d(2, 2, 3, stride=2), loss).train([torch.randn(rows, 2, 700) for rows in (2, 3)])
    assert pair.step.traces == 1
    assert pair.train([torch.randn(2, 2, 801)]).compare().step.traces == 2
