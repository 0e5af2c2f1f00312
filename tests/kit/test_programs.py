"""The programs that halfpass is timed on are the networks that PyTorch is timed on."""

import json
import math
import subprocess

import programs
import pytest
import torch
import workloads
from safetensors.torch import save_file


@pytest.mark.parametrize("name", ["gpt2-tiny", "resnet50-tiny"])
def test_a_program_trains_like_its_peer(name, binary, tmp_path):
    model, x, target = workloads.torch_workload(name)
    # Fresh weights are too small or too alike to show a wrong mask, activation or name.
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.2)
    weights = {key: value for key, value in model.state_dict().items() if value.is_floating_point()}
    save_file(weights, tmp_path / "weights.safetensors")
    label = target.reshape(x.shape) if name in workloads.GPT2 else target
    save_file({"x": x.clone(), "label": label.clone()}, tmp_path / "data.safetensors")
    programs.write(name, tmp_path / "program.json")
    flags = "--add-loss cross-entropy --optimizer sgd --lr 0.05 --weights weights.safetensors"
    flags += f" --data data.safetensors --batch-size {len(x)} --steps 3 --device cpu --json"
    lines = subprocess.check_output(
        [binary, "run", "program.json", *flags.split()], cwd=tmp_path
    ).splitlines()

    optimizer, expected = torch.optim.SGD(model.parameters(), 0.05), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), target)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert [json.loads(line)["loss"] for line in lines[:-1]] == pytest.approx(expected, rel=1e-5)


# The counts of transformers' GPT2LMHeadModel and of torchvision's resnet50.
@pytest.mark.parametrize("name, count", [("gpt2-full", 124_439_808), ("resnet50-full", 25_557_032)])
def test_the_full_sizes_are_the_published_ones(name, count, tmp_path):
    programs.write(name, tmp_path / "program.json")
    variables = json.loads((tmp_path / "program.json").read_text())["main"]["vars"]
    assert sum(math.prod(it["shape"]) for it in variables if it["kind"] == "param") == count
    with torch.device("meta"):
        assert sum(it.numel() for it in workloads.torch_workload(name)[0].parameters()) == count
