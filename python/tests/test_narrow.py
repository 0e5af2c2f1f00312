"""Below 16 bits, from Python and from PyTorch."""

import json

import numpy as np
import onnx
import pytest
import torch
from parity import ROOT, Pair
from torch import nn, optim
from torch.nn import functional as F

import halfpass as hp
import halfpass.torch as hpt

MLP = ROOT / "tests/data/narrow/mlp"


def net():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def batches(count):
    return [(torch.randn(5 + step, 8), torch.randint(4, (5 + step,))) for step in range(count)]


def test_a_session_gives_the_oracles_logits_and_an_audit_the_cure(tmp_path):
    program, feed = hp.load(MLP / "program.json"), hp.read_tensors(MLP / "feed.safetensors")
    logits = hp.Session(hp.rewrite(program, recipe="mxfp8", keep_narrow="*")).predict(feed)["logits"]
    np.testing.assert_allclose(logits, hp.read_tensors(MLP / "mxfp8.safetensors")["logits"], rtol=1e-2)

    report = hp.audit(program, [feed], optimizer="sgd", recipe="fp8", keep_narrow="*", cure=True)
    assert (report.cause, report.modes[0].narrow_flops) == ("outlier", 1)
    assert report.policy == hp.Policy((), ("forward:product1",), ("*",))
    report.policy.save(tmp_path / "policy.json")
    for policy in (report.policy, json.loads((tmp_path / "policy.json").read_text())):
        cured = hp.audit(program, [feed], optimizer="sgd", recipe="fp8", policy=policy)
        assert cured.passed and 0.8 < cured.modes[0].narrow_flops < 1


def test_an_onnx_file_is_calibrated_on_arrays(tmp_path):
    folder = ROOT / "tests/data/onnx/mlp"
    program, feed = hp.load(folder / "model.onnx"), hp.read_tensors(folder / "feed.safetensors")
    rows = {name: feed[name] for name in program.inputs}
    with pytest.raises(hp.Error, match="data"):
        hp.rewrite(program, recipe="fp8", keep_narrow="*").save(tmp_path / "fp8.onnx")
    hp.rewrite(program, recipe="fp8", keep_narrow="*", data=rows, batch_size=4).save(tmp_path / "fp8.onnx")
    model = onnx.load(tmp_path / "fp8.onnx")
    scale = next(node.input[1] for node in model.graph.node if node.op_type == "QuantizeLinear")
    scale = next(onnx.numpy_helper.to_array(it) for it in model.graph.initializer if it.name == scale)
    assert scale == pytest.approx(np.abs(*rows.values()).max() / 448, rel=1e-3)


def test_a_torch_layer_rounds_as_torch_does_by_the_recipe():
    def rounded(tensor, dtype):
        scale = torch.finfo(dtype).max / tensor.abs().max()
        return (tensor * scale).to(dtype).float() / scale

    model, x, dy = nn.Linear(24, 10), torch.randn(3, 7, 24), torch.randn(3, 7, 10)
    before, x8 = model.weight.detach().clone(), rounded(x, torch.float8_e4m3fn)
    loss = (F.linear(x8, rounded(before, torch.float8_e4m3fn), model.bias) * dy).sum().item()
    step = hpt.compile(
        model,
        optim.SGD(model.parameters(), lr=1),
        lambda model, batch: (model(batch[0]) * batch[1]).sum(),
        dtype="fp32",
        recipe="fp8",
        keep_narrow="*",
    )
    assert step((x, dy)).loss == pytest.approx(loss, rel=1e-4)
    step.sync()
    gradient = torch.einsum("btn,btk->nk", rounded(dy, torch.float8_e5m2), x8)
    torch.testing.assert_close(before - model.weight.detach(), gradient, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
def test_a_torch_model_trains_with_less_state_and_goes_back(rounding):
    options = {"recipe": "nvfp4", "level": "o3", "weight_rounding": rounding, "moments": torch.bfloat16}
    pair = Pair(net(), classify, lambda model: optim.AdamW(model.parameters(), 1e-3), dtype=None, **options)
    pair.train(batches(3), 0.02).compare(0.02)
    pair.train(batches(1), 0.02, in_torch=True).train(batches(2), 0.02).compare(0.02)
    assert {it["exp_avg"].dtype for it in pair.optimizers[0].state.values()} == {torch.float32}


def test_the_audit_of_a_torch_model_names_the_module_with_the_outlier():
    model = net()
    with torch.no_grad():
        for layer in model[::2]:
            layer.weight *= 4
        model[2].weight[3] *= 2.0**18
        model[4].weight[:, 3] /= 2.0**18
    report = hpt.audit(model, batches(2), loss=classify, recipe="fp8", cure=True)
    assert (report.cause, report.module) == ("outlier", "2")
    assert report.policy.half[0].endswith("module:2")
