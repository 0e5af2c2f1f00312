"""The networks that are timed, with random weights. `python workloads.py NAME FILE` writes one as ONNX.

Each `-uneven` twin has sizes that no vector, tile or block divides.
"""

import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

# (batch, layer widths): ReLU between layers, MSE, Adam.
DENSE = {
    "linear": (64, (128, 256)),
    "mlp": (256, (1024, 4096, 4096, 1024)),
    "mlp-uneven": (301, (1000, 3001, 4500, 777)),
}
# (vocabulary, width, layers, batch, tokens per sequence): cross entropy, SGD.
LM = {
    "lm": (8192, 768, 2, 2, 512),
    "lm-uneven": (10007, 700, 2, 3, 333),
    "lm-full": (32768, 768, 12, 8, 512),
}
# ResNet-20 as (batch, side of an image, channels of the first stage): cross entropy, SGD with momentum.
RESNET = {"resnet": (64, 32, 16), "resnet-uneven": (45, 37, 20)}


class Gpt2(NamedTuple):
    """With tied embeddings and no dropout: cross entropy, AdamW."""

    batch: int
    tokens: int
    vocabulary: int
    width: int
    heads: int
    layers: int


class Bottlenecks(NamedTuple):
    """ResNet-50's design, with the stride in the 3x3 convolution: cross entropy, SGD with momentum."""

    batch: int
    side: int
    classes: int
    width: int
    stages: tuple[int, ...]

    def blocks(self) -> Iterator[tuple[int, int, int]]:
        """The input channels, inner channels and stride of each block, which gives 4 times its inner ones."""
        inputs = self.width
        for stage, count in enumerate(self.stages):
            for block in range(count):
                yield inputs, self.width << stage, 2 if stage and not block else 1
                inputs = 4 * self.width << stage


# These need nothing but torch, and programs.py writes them for halfpass. Tests run the `-tiny` twins.
GPT2 = {"gpt2-full": Gpt2(16, 1024, 50257, 768, 12, 12), "gpt2-tiny": Gpt2(1, 32, 101, 32, 2, 1)}
BOTTLENECKS = {
    "resnet50-full": Bottlenecks(128, 224, 1000, 64, (3, 4, 6, 3)),
    "resnet50-tiny": Bottlenecks(4, 16, 10, 8, (2, 1)),
}


class Stock(NamedTuple):
    """A model of the transformers library: cross entropy, AdamW."""

    model: str
    batch: tuple[int, ...]
    config: dict[str, Any]


def gpt(batch: tuple[int, int], width: int, heads: int, vocabulary: int) -> Stock:
    config = {"n_layer": 3, "n_embd": width, "n_head": heads, "vocab_size": vocabulary, "use_cache": False}
    config |= {"bos_token_id": 0, "eos_token_id": 0}
    return Stock("GPT2LMHeadModel", batch, config | {f"{at}_pdrop": 0 for at in ("attn", "embd", "resid")})


def encoder(layers: int, width: int, inner: int, heads: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": heads}


def llama(batch: tuple[int, int], width: int, inner: int, heads: tuple[int, int], vocabulary: int) -> Stock:
    config = {"num_key_value_heads": heads[1], "vocab_size": vocabulary, "use_cache": False}
    return Stock("LlamaForCausalLM", batch, config | encoder(3, width, inner, heads[0]))


def classifier(family: str, batch: int, side: int, **config: Any) -> Stock:
    return Stock(f"{family}ForImageClassification", (batch, 3, side, side), config | {"num_labels": 100})


MOBILE = {"classifier_dropout_prob": 0, "tf_padding": False}
STOCK = {
    "gpt": gpt((2, 1024), 512, 8, 8000),
    "gpt-uneven": gpt((3, 701), 560, 7, 9001),
    "llama": llama((1, 2048), 576, 1536, (9, 3), 8000),
    "llama-uneven": llama((1, 1777), 600, 1700, (10, 2), 7001),
    "vit": classifier("ViT", 8, 224, **encoder(4, 384, 1536, 6)),
    "vit-uneven": classifier("ViT", 7, 240, image_size=240, **encoder(4, 360, 1300, 5)),
    "resnet50": classifier("ResNet", 8, 224),
    "resnet50-uneven": classifier("ResNet", 11, 190),
    "mobilenet": classifier("MobileNetV2", 16, 224, **MOBILE),
    "mobilenet-uneven": classifier("MobileNetV2", 13, 250, depth_multiplier=0.75, **MOBILE),
}
NAMES = [*DENSE, *LM, *RESNET, *GPT2, *BOTTLENECKS, *STOCK]


def torch_workload(name: str) -> tuple[Any, Any, Any]:
    """Returns the model, its input and the target."""
    import torch
    from torch import nn

    class Residual(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + super().forward(x)

    class Block(nn.Module):
        def __init__(self, c_in: int, c_out: int) -> None:
            super().__init__()
            stride = c_out // c_in
            self.body = nn.Sequential(*conv(c_in, c_out, stride), nn.ReLU(True), *conv(c_out, c_out))
            self.shortcut = nn.Sequential(*(conv(c_in, c_out, stride, 1) if stride > 1 else ()))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return (self.body(x) + self.shortcut(x)).relu_()

    class Logits(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self[0](x).logits.flatten(0, -2)

    def conv(c_in: int, c_out: int, stride: int = 1, size: int = 3) -> list[nn.Module]:
        return [nn.Conv2d(c_in, c_out, size, stride, size // 2, bias=False), nn.BatchNorm2d(c_out)]

    torch.manual_seed(0)
    if name in DENSE:
        batch, widths = DENSE[name]
        parts = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU(True))][:-1]
        return nn.Sequential(*parts), torch.randn(batch, widths[0]), torch.randn(batch, widths[-1])
    if name in LM:
        vocab, d, layers, batch, tokens = LM[name]
        parts = [nn.Embedding(vocab, d, padding_idx=0)]
        for _ in range(layers):
            mix = nn.Linear(d, 3 * d), nn.Linear(3 * d, d), nn.Linear(d, d), nn.Dropout(0.5)
            ffn = nn.Linear(d, 4 * d), nn.ReLU(), nn.Linear(4 * d, d), nn.Dropout(0.1)
            parts += [Residual(nn.LayerNorm(d), *mix), Residual(nn.LayerNorm(d), *ffn)]
        ids = torch.arange(1, tokens + 1).repeat(batch, 1)
        return nn.Sequential(*parts, nn.Linear(d, vocab), nn.Flatten(0, 1)), ids, ids.flatten()
    if name in RESNET:
        batch, side, c = RESNET[name]
        blocks = [Block(*pair) for pair in pairwise([c] * 4 + [2 * c] * 3 + [4 * c] * 3)]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * c, 10)
        model = nn.Sequential(*conv(3, c), nn.ReLU(True), *blocks, *head)
        return model, torch.randn(batch, 3, side, side), torch.randint(10, (batch,))
    if name in GPT2:
        from networks import Gpt2Network

        size = GPT2[name]
        ids, target = torch.randint(size.vocabulary, (2, size.batch, size.tokens))
        return Gpt2Network(size), ids, target.flatten()
    if name in BOTTLENECKS:
        from networks import bottleneck_network

        batch, side, classes, *_ = BOTTLENECKS[name]
        images = torch.randn(batch, 3, side, side)
        return bottleneck_network(BOTTLENECKS[name]), images, torch.randint(classes, (batch,))

    import transformers

    kind, shape, config = getattr(transformers, STOCK[name].model), *STOCK[name][1:]
    model = Logits(kind(kind.config_class(**config)))
    if vocab := config.get("vocab_size", 0):
        return model, torch.randint(vocab, shape), torch.randint(vocab, shape).flatten()
    return model, torch.randn(shape), torch.randint(config["num_labels"], shape[:1])


def flops_per_step(name: str) -> int:
    """Of matmuls and convolutions. As is usual, masked attention counts in full."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    def count(layer: Any, x: Any) -> int:
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.no_grad():
            layer(x)
        return int(counter.get_total_flops())

    model, x, _ = torch_workload(name)
    first = next(it for it in model.modules() if hasattr(it, "weight"))
    # Each product has two gradients, but that of the data is not taken.
    return 3 * count(model, x) - count(first, x)


def export(name: str, path: str) -> None:
    import torch

    model, x, _ = torch_workload(name)
    # Equal weights would be written as one, and a bias of zeros not at all.
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.01)
    if name.startswith(("gpt", "llama", "vit")):
        torch.onnx.export(model.eval(), (x,), path, verbose=False)
    else:  # Only the older exporter keeps dropout and batch norm as they are in training.
        training = torch.onnx.TrainingMode.TRAINING
        torch.onnx.export(model, (x,), path, dynamo=False, training=training, do_constant_folding=False)


if __name__ == "__main__":
    export(*sys.argv[1:])
