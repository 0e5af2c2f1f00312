"""Optimizers, schedulers, and all that a training loop does between steps."""

import copy
import functools
import types

import numpy as np
import pytest
import torch
from parity import Pair, torch_step
from torch import nn, optim
from torch.nn import functional as F

import halfpass as hp
import halfpass.torch as hpt


def net(dropout=0.0):
    return nn.Sequential(
        nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)
    )


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def batches(count=4, rows=6):
    return [(torch.randn(rows + step % 3, 4), torch.randint(3, (rows + step % 3,))) for step in range(count)]


def adamw(model):
    return optim.AdamW(model.parameters(), lr=1e-2)


OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, weight_decay=0.1),
    "nesterov": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": functools.partial(optim.SGD, momentum=0.8, dampening=0.3, maximize=True),
    "adam": functools.partial(optim.Adam, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1, maximize=True),
    "amsgrad": functools.partial(optim.AdamW, amsgrad=True, betas=(0.9, 0.5), weight_decay=0.2),
    "fused": functools.partial(optim.AdamW, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_goes_from_pytorch_to_us_and_back(name):
    pair = Pair(net(), classify, lambda model: OPTIMIZERS[name](model.parameters(), lr=0.02))
    pair.train(batches(2), in_torch=name != "dampened").train(batches()).compare()
    pair.train(batches(2), in_torch=True).train(batches(2)).compare()


@pytest.mark.parametrize("name", ["nesterov", "fused"])
def test_a_scheduler_may_move_the_momentum_too(name):
    def optimizer(model):
        return OPTIMIZERS[name](
            [{"params": model[0].parameters()}, {"params": model[4].parameters()}], lr=0.1
        )

    pair = Pair(net(), classify, optimizer, lambda it: optim.lr_scheduler.OneCycleLR(it, [0.1, 0.03], 8))
    assert pair.train(batches(7)).compare().step.traces == 1


def test_settings_modes_and_trained_parameters_may_change_between_steps():
    pair = Pair(net(), classify, lambda model: optim.AdamW(model[4].parameters(), lr=1e-2)).train(batches(2))
    changes = [
        lambda model, optimizer: optimizer.param_groups[0].update(weight_decay=0.5),
        lambda model, optimizer: optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.05}),
        lambda model, optimizer: model[1].eval(),
        lambda model, optimizer: model[4].bias.requires_grad_(False),
        lambda model, optimizer: model.train(),
        lambda model, optimizer: model.__setitem__(2, nn.ReLU()),
    ]
    for change in changes:
        for side in zip([pair.ours, pair.theirs], pair.optimizers):
            change(*side)
        pair.train(batches(2))
    pair.compare()


def test_weights_that_pytorch_changes_are_taken():
    pair = Pair(net(), classify, adamw).train(batches(2)).compare()
    for model in (pair.ours, pair.theirs):
        model[4].weight.data.mul_(0.5)
    pair.train(batches(2))
    fresh = net().state_dict()
    for model in (pair.ours, pair.theirs):
        model.load_state_dict(fresh)
    with pytest.warns(hp.Warning, match="was changed in PyTorch"):
        pair.train(batches(2)).compare()


def test_a_forgotten_sync_is_pointed_out():
    pair = Pair(net(), classify).train(batches(1))
    for read in (pair.ours.state_dict, pair.optimizers[0].state_dict, lambda: copy.deepcopy(pair.ours)):
        with pytest.warns(hp.Warning, match=r"call `sync\(\)`"):
            read()
        pair.compare().train(batches(1))


def test_the_loss_function_may_refer_to_other_modules_tensors_and_numbers():
    def setup():
        torch.manual_seed(1)
        student, teacher, settings = net(), net().eval(), types.SimpleNamespace(share=0.5, unread=0)
        temperature, weights = nn.Parameter(torch.tensor(2.0)), torch.tensor([1.0, 2.0, 3.0])

        def loss(model, batch):
            with torch.no_grad():
                wanted = teacher(batch[0])
            logits = model(batch[0]) / temperature
            return settings.share * F.mse_loss(logits, wanted) + F.cross_entropy(logits, batch[1], weights)

        def between(step):
            settings.unread, settings.share = step, 0.5 if step < 2 else 0.1
            weights.add_(1)
            with torch.no_grad():
                teacher[4].bias.add_(0.3)

        return student, optim.Adam([*student.parameters(), temperature], lr=0.05), loss, between, temperature

    data, ours, theirs = batches(), setup(), setup()
    step = hpt.compile(*ours[:3], dtype="fp32")
    for number, batch in enumerate(data):
        ours[3](number), theirs[3](number)
        assert step(batch).loss == pytest.approx(torch_step(*theirs[:3], batch), rel=1e-5)
    step.sync()
    assert ours[4].item() == pytest.approx(theirs[4].item(), rel=1e-5) != 2 and step.traces == 2


def test_code_that_looks_at_sizes_is_traced_for_each_path():
    def loss(model, batch):
        value = (
            F.cross_entropy(model[4](model[0](batch[0])), batch[1])
            / len(batch[1].shape)
            * batch[0].shape[0] ** 0.5
        )
        return value * 2 if batch[0].shape[0] % 2 else value

    data = [batches(1, rows)[0] for rows in (4, 6, 3, 1, 5, 8, 1)]
    assert Pair(net(), loss).train(data).compare().step.traces == 3


def test_a_value_that_changes_in_every_batch_is_named():
    pair = Pair(nn.Linear(4, 1), lambda model, batch: model(batch["x"]).mean() / batch["count"])
    with pytest.warns(hp.Warning, match=r"`batch\['count'\]` has changed"):
        pair.train([{"x": torch.randn(2, 4), "count": count} for count in range(1, 9)]).compare()


def test_evaluation_is_in_eval_mode_and_changes_nothing():
    def loss(model, batch):
        logits = model(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "guess": logits.argmax(1)}

    model, data = net(0.5), batches()
    twin = copy.deepcopy(model)
    step, plain = (hpt.compile(it, adamw(it), loss, dtype="fp32", seed=3) for it in (model, twin))
    for batch in data:
        step.evaluate(data[0])
        assert step(batch).loss == plain(batch).loss
    result = step.evaluate(data[1])
    step.sync()
    assert model.training and step.steps_done == 4
    expected = loss(model.eval(), data[1])
    assert result.loss == pytest.approx(expected["loss"].item(), rel=1e-5)
    assert torch.equal(result.outputs["guess"], expected["guess"])


def test_dropout_drops_its_share_anew_in_each_step():
    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout(0.25))
    step = hpt.compile(
        model,
        optim.SGD(model.parameters(), 0),
        lambda it, x: {"loss": (y := it(x)).sum(), "y": y},
        dtype="fp32",
    )
    first, second = (step(torch.ones(4000, 1)).outputs["y"] for _ in range(2))
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.03) and not torch.equal(
        first, second
    )
    assert first[first != 0][0].item() == pytest.approx(model[0](torch.ones(1)).item() / 0.75)


def test_accumulation_updates_on_the_mean_of_batches_of_any_size():
    pair, data = Pair(net(), classify, adamw, accumulate=3, clip_norm=0.1), batches(6)
    assert [pair.step(batch).updated for batch in data] == [False, False, True] * 2
    for group in (data[:3], data[3:]):
        torch_step(
            pair.theirs, pair.optimizers[1], lambda it, _: sum(classify(it, b) for b in group) / 3, None, 0.1
        )
    pair.compare()


def test_an_overflow_skips_the_step_and_halves_the_scale():
    pair, data = Pair(net(), classify, adamw, dtype="fp16", init_scale=1024), batches(2)
    result = pair.train(data[:1], 1e-2).step((data[1][0] * 1e6, data[1][1]))
    assert result.skipped and result.loss_scale == 512 and result.non_finite
    pair.train(data[1:], 1e-2).compare(3e-2)
    assert pair.optimizers[0].state[pair.ours[4].bias]["step"] == 2 == pair.ours[1].num_batches_tracked


def test_a_resumed_run_has_the_same_bits(tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        model = net(0.3)
        optimizer = adamw(model)
        step = hpt.compile(
            model, optimizer, classify, dtype="fp16", accumulate=2, init_scale=256, scale_window=2
        )
        return model, step, optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def train(step, scheduler, data):
        return [(step(batch), scheduler.step())[0] for batch in data]

    data, (model, step, scheduler) = batches(9), start(0)
    train(step, scheduler, data[:5])
    step.save(tmp_path / "run.ckpt")
    expected = train(step, scheduler, data[5:])
    other, resumed, scheduler = start(1)
    resumed.resume(tmp_path / "run.ckpt")
    resumed.evaluate(data[0])
    assert resumed.steps_done == 5 and train(resumed, scheduler, data[5:]) == expected
    step.sync(), resumed.sync()
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(hp.Error, match="another model or optimizer: it lacks `weight`"):
        hpt.compile(nn.Linear(2, 2), None, classify).resume(tmp_path / "run.ckpt")


def test_a_label_out_of_range_names_its_row_and_changes_nothing():
    pair = Pair(net(), classify).train(batches(1))
    with pytest.raises(hp.Error, match=r"row 1 of `batch\[1\]` holds 3"):
        pair.step((torch.randn(2, 4), torch.tensor([0, 3])))
    pair.train(batches(1)).compare()


@pytest.mark.parametrize(
    "options, words",
    [
        ({"dtype": "int8"}, "fp16, bf16 or fp32"),
        ({"lr": 0.1}, "no option `lr`"),
        ({"clip_norm": -1}, "`clip_norm`"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, words):
    with pytest.raises(hp.Error, match=words):
        Pair(net(), classify, **options)


class Trainer:
    """Reads its settings in all the ways that people keep them."""

    on_class = 1.0

    def __init__(self):
        self.listed, self.teachers, self._hidden, self.steps = [1.0, np.float32(1)], [nn.Linear(4, 1)], 1.0, 0

    @property
    def weight(self):
        return self._hidden

    def scale(self, *, default={"factor": 1.0}):
        return self.on_class * self.weight * self.listed[0] * float(self.listed[1]) * default["factor"]

    @torch.enable_grad()
    def __call__(self, model, x):
        return (model(x) * self.scale() - self.teachers[0](x).detach()).square().mean()


def test_a_setting_is_followed_wherever_the_loss_keeps_it(monkeypatch):
    trainer, x = Trainer(), torch.randn(3, 4)
    pair = Pair(nn.Linear(4, 1), trainer).train([x])
    changes = [
        lambda: monkeypatch.setattr(Trainer, "on_class", 0.5),
        lambda: setattr(trainer, "_hidden", 3.0),
        lambda: trainer.listed.__setitem__(0, -1.0),
        lambda: trainer.listed.__setitem__(1, np.float32(0.3)),
        lambda: monkeypatch.setitem(Trainer.scale.__kwdefaults__["default"], "factor", 2.0),
        lambda: trainer.teachers[0].reset_parameters(),
        lambda: setattr(trainer, "steps", 7),
    ]
    for change in changes:
        change()
        pair.train([x])
    assert pair.step.traces == 6


def test_a_counter_in_the_loss_is_named_and_left_alone():
    calls = 0

    def loss(model, x):
        nonlocal calls
        calls += 1
        return model(x).mean() * calls

    with pytest.warns(hp.Warning, match="each forward pass changes `calls`"):
        Pair(nn.Linear(4, 1), loss).step(torch.ones(2, 4))
    assert calls == 0


def test_what_the_loss_does_not_read_of_a_batch_needs_no_trace():
    pair = Pair(
        nn.Linear(4, 1), lambda model, batch: model(batch["x"]).mean() * {"a": 1, "b": 2}[batch.get("task")]
    )
    pair.train(
        [
            {"x": torch.randn(len(names), 4), "files": [*names], "task": task}
            for names, task in zip(["pq", "rst", "uv"], "aab")
        ]
    )
    assert pair.step.traces == 2


@pytest.mark.parametrize("critic_in_torch", [False, True])
def test_two_networks_see_each_others_training(critic_in_torch):
    def setup():
        torch.manual_seed(1)
        maker, critic = nn.Linear(4, 4), net()
        losses = [
            lambda it, x: -critic(it(x)).square().mean(),
            lambda it, x: it(maker(x).detach()).square().mean(),
        ]
        return [
            (it, optim.AdamW(it.parameters(), 0.05, eps=1e-4, fused=True), loss)
            for it, loss in zip((maker, critic), losses)
        ]

    ours, theirs = setup(), setup()
    steps = [hpt.compile(*side, dtype="fp32") for side in ours]
    for x, _ in batches():
        assert steps[0](x).loss == pytest.approx(torch_step(*theirs[0], x), rel=1e-4)
        if critic_in_torch:
            steps[0].sync(), steps[0].evaluate(x)
        found = torch_step(*ours[1], x) if critic_in_torch else steps[1](x).loss
        assert found == pytest.approx(torch_step(*theirs[1], x), rel=1e-4)


def test_training_outlasts_a_new_name_and_a_sync_in_inference_mode():
    pair = Pair(net(), classify, adamw).train(batches(2))
    for model in (pair.ours, pair.theirs):
        model[4] = nn.Sequential(model[4])
    pair.train(batches(2))
    with torch.inference_mode():
        pair.step.sync()
    pair.compare().train(batches(1), in_torch=True)


def test_other_parameters_in_the_middle_of_an_accumulation_are_refused():
    heads = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
    step = hpt.compile(heads, adamw(heads), lambda it, batch: it[batch[1]](batch[0]).mean(), accumulate=2)
    step((torch.ones(2, 4), 0))
    with pytest.raises(hp.Error, match="being accumulated"):
        step((torch.ones(2, 4), 1))


def test_each_evaluation_draws_other_numbers():
    step = hpt.compile(nn.Linear(1, 1), None, lambda it, x: it(torch.randn_like(x)).mean(), dtype="fp32")
    assert len({step.evaluate(torch.ones(4, 1)).loss for _ in range(3)}) == 3
