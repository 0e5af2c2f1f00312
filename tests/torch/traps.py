"""Export models that are NaN in PyTorch's fp16, with their harmless twins, and record what PyTorch does.

    python tests/torch/traps.py tests/data/traps

`half` is `model.half()` on the CPU. `autocast` is the graph that CUDA's autocast makes of the model,
casts and all, traced on fake tensors and then run on the CPU. The tests hold `--like` to it.
"""

import copy
import json
import re
import sys
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

WIDTH = 8


class Attention(nn.Module):
    def __init__(self, masking=None):
        super().__init__()
        self.qkv, self.masking = nn.Linear(WIDTH, 3 * WIDTH), masking

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unsqueeze(1).chunk(3, -1)
        keep = mask[:, None, None, :]
        if self.masking == "fused":
            return F.scaled_dot_product_attention(q, k, v)
        scores = q @ k.transpose(-1, -2)
        scores = scores / WIDTH**0.5
        if self.masking == "add":
            scores = scores + (1 - keep.to(self.qkv.weight.dtype)) * torch.finfo(torch.float32).min
        elif self.masking == "where":
            scores = torch.where(keep.bool(), scores, torch.tensor(torch.finfo(torch.float32).min))
        return scores.softmax(-1) @ v


class MeanPooling(nn.Module):
    def forward(self, x, mask):
        weights = mask.unsqueeze(-1).expand(x.size()).to(x.dtype)
        return (x * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


class Normalize(nn.Module):
    def forward(self, x, mask):
        return F.normalize(x * mask.unsqueeze(-1), dim=-1)


class Composite(nn.Module):
    """The exporter spells out both kernels, and their inner values do not fit fp16."""

    def forward(self, x, mask):
        return x.std(-1, keepdim=True) + F.logsigmoid(x / 30)


class RmsNorm(nn.Module):
    def forward(self, x, mask):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Model(nn.Module):
    def __init__(self, block, size):
        super().__init__()
        self.embed, self.block = nn.Linear(WIDTH, WIDTH), block
        self.embed.weight.data *= size

    def forward(self, x, mask):
        return self.block(self.embed(x), mask)


def with_equal_rows(block):
    """Every key is the same, so the output does not hang on which huge score is the largest."""
    block.qkv.weight.data[WIDTH : 2 * WIDTH] = 0
    block.qkv.bias.data[WIDTH : 2 * WIDTH] = 300
    return block


# The block, the size of its input, and whether the last row is all padding.
CASES = {
    "scores": (lambda: with_equal_rows(Attention()), 400, False),
    "scores_fused": (lambda: with_equal_rows(Attention("fused")), 400, False),
    "mask_added": (lambda: Attention("add"), 1, True),
    "mask_chosen": (lambda: Attention("where"), 1, True),
    "pooling": (MeanPooling, 1, True),
    "normalize": (Normalize, 1, True),
    "normalize_large": (Normalize, 1000, False),
    "composite": (Composite, 1000, False),
    "rms_norm": (RmsNorm, 1000, False),
}


def softmax(x, axis, widens):
    """The CPU's kernel lacks the last argument."""
    return (x.float() if widens else x).softmax(axis)


def under_autocast(model, feed):
    tensors = [*model.state_dict().values(), *feed]

    def call(*tensors):
        state = dict(zip(model.state_dict(), tensors, strict=False))
        return torch.func.functional_call(model, state, tensors[len(state) :])

    torch.set_autocast_enabled("cuda", True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        graph = make_fx(call)(*(torch.empty(it.shape, dtype=it.dtype, device="cuda") for it in tensors))
    torch.set_autocast_enabled("cuda", False)
    for node in graph.graph.nodes:
        node.kwargs = {key: "cpu" if key == "device" else value for key, value in node.kwargs.items()}
        if node.target == torch.ops.aten._softmax.default:
            node.target = softmax
    graph.recompile()
    return graph(*tensors)


def errors(model, x, mask):
    with torch.no_grad():
        truth = model(x, mask)
        found = {
            "autocast": under_autocast(model, [x, mask]),
            "half": copy.deepcopy(model).half()(x.half(), mask),
        }
    errors = {like: ((it.float() - truth).norm() / truth.norm()).item() for like, it in found.items()}
    return {like: float(f"{error:.2g}") if error < float("inf") else None for like, error in errors.items()}


def export(model, feed, path):
    torch.onnx.export(
        model, tuple(feed.values()), path, input_names=list(feed), output_names=["y"], external_data=False
    )
    proto = onnx.load(path)
    for entry in (entry for node in proto.graph.node for entry in node.metadata_props):
        entry.value = re.sub(r'File "[^"]*/(site-packages|tests/torch)/', 'File "', entry.value)
    onnx.save(proto, path)


def adamw_survives(model, feed, eps):
    model = copy.deepcopy(model).half()
    optimizer = torch.optim.AdamW(model.parameters(), eps=eps)
    F.mse_loss(model(feed["x"].half(), feed["mask"]), feed["label"].half()).backward()
    optimizer.step()
    return all(weight.isfinite().all() for weight in model.parameters())


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    truth = {}
    for name, (block, size, is_padded) in CASES.items():
        torch.manual_seed(0)
        model, x = Model(block(), size).eval(), torch.randn(3, 5, WIDTH)
        full = torch.ones(3, 5, dtype=torch.int64)
        padded = torch.tensor([[1] * 5, [1, 1, 1, 0, 0], [0] * 5])
        masks = {name: padded, f"{name}.unpadded": full} if is_padded else {name: full}
        export(model, {"x": x, "mask": masks[name]}, folder / f"{name}.onnx")
        if name in ("pooling", "normalize"):
            export(copy.deepcopy(model).half(), {"x": x.half(), "mask": padded}, folder / f"{name}.half.onnx")
        for data, mask in masks.items():
            save_file({"x": x, "mask": mask}, folder / f"{data}.safetensors")
            truth[data] = errors(model, x, mask)

    model = Model(Attention(), 1).eval()
    feed = {"x": x, "mask": torch.ones(3, 5, dtype=torch.int64)}
    export(model, feed, folder / "adamw.onnx")
    feed["label"] = torch.randn(3, 1, 5, WIDTH)
    save_file(feed, folder / "adamw.safetensors")
    survives = {str(eps): adamw_survives(model, feed, eps) for eps in (1e-8, 1e-4)}
    (folder / "pytorch.json").write_text(
        json.dumps({"errors": truth, "adamw_survives": survives}, indent=1) + "\n"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
