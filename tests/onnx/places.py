"""Writes one model through each of PyTorch's exporters, and the modules that a call of it runs.

The square in `blocks.1.mlp` overflows in fp16. Usage: places.py FOLDER
"""

import json
import re
import sys
from pathlib import Path

import onnx
import torch
from torch import nn


class Mlp(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.up = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.parts = nn.ModuleDict({"down": nn.Linear(4, 4)})
        self.gain = gain

    def forward(self, x):
        h = self.up(x) * self.gain
        return self.parts["down"](h * h)


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm_1 = nn.LayerNorm(4)
        self.mlp = Mlp(gain)
        self.act = nn.Sigmoid()

    def forward(self, x):
        return self.act(self.act(x) + self.mlp(self.norm_1(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(2.0), Block(3000.0)])

    def forward(self, x):
        x = self.blocks[0](nn.functional.scaled_dot_product_attention(x, x, x))
        for block in self.blocks[1:]:
            x = block(x)
        return x


def without_paths(text):
    text = text.replace(str(Path(__file__).resolve().parent) + "/", "")
    return re.sub(r"[^\s\"]*/site-packages/", "/site-packages/", text)


def main(folder):
    torch.manual_seed(0)
    net, x = Net().eval(), torch.randn(1, 1, 3, 4)
    for block in net.blocks:
        # An exporter would merge equal weights.
        nn.init.uniform_(block.norm_1.weight, 0.5, 1.5)
        nn.init.uniform_(block.norm_1.bias, -0.5, 0.5)
    called = []
    hooks = [
        module.register_forward_hook(lambda *_, name=name: called.append(name))
        for name, module in net.named_modules()
        if name and not isinstance(module, nn.Sequential)
    ]
    net(x)
    for hook in hooks:
        hook.remove()
    (folder / "modules.json").write_text(json.dumps(sorted(set(called))) + "\n")
    exports = {
        "dynamo": {"dynamo": True, "external_data": False},
        "traced": {"dynamo": False, "verbose": True},
        "functions": {"dynamo": False, "export_modules_as_functions": {Mlp}},
    }
    for name, options in exports.items():
        path = folder / f"{name}.onnx"
        torch.onnx.export(net, (x,), path, input_names=["x"], opset_version=18, **options)
        model = onnx.load(path)
        del model.graph.metadata_props[:]
        for node in model.graph.node:
            node.doc_string = without_paths("\n".join(node.doc_string.splitlines()[:6]))
            for entry in node.metadata_props:
                entry.value = without_paths(entry.value)
        onnx.save(model, path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
