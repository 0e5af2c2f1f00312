"""GPT-2 and ResNet-50 in plain PyTorch. Their weights have the names and layouts that programs.py gives."""

from collections import OrderedDict

from torch import Tensor, nn
from torch.nn import functional
from workloads import Bottlenecks, Gpt2


class Gpt2Block(nn.Module):
    def __init__(self, size: Gpt2) -> None:
        super().__init__()
        self.heads, width = size.heads, size.width
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm1(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Gpt2Network(nn.Module):
    def __init__(self, size: Gpt2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.tokens, size.width)
        self.blocks = nn.Sequential(*(Gpt2Block(size) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                nn.init.normal_(layer.weight, std=0.02)
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.blocks(self.tokens(ids) + self.positions.weight)
        return functional.linear(self.norm(x), self.tokens.weight).flatten(0, 1)


def normed_conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(outputs)))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, inner: int, stride: int) -> None:
        super().__init__()
        self.narrow, self.mix = normed_conv(inputs, inner, 1), normed_conv(inner, inner, 3, stride)
        self.widen = normed_conv(inner, 4 * inner, 1)
        self.shortcut = nn.Identity() if inputs == 4 * inner else normed_conv(inputs, 4 * inner, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.widen(self.mix(self.narrow(x).relu_()).relu_()) + self.shortcut(x)).relu_()


def bottleneck_network(size: Bottlenecks) -> nn.Module:
    layers = OrderedDict(
        stem=normed_conv(3, size.width, 7, 2),
        relu=nn.ReLU(True),
        pool=nn.MaxPool2d(3, 2, 1),
        blocks=nn.Sequential(*(Bottleneck(*block) for block in size.blocks())),
        average=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        head=nn.Linear(size.width << len(size.stages) + 1, size.classes),
    )
    return nn.Sequential(layers)
