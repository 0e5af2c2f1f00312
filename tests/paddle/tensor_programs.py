"""Trains models that sort, scatter and assign, as `ordinary_programs.py` does.

Usage: tensor_programs.py FOLDER. The tests read tests/data/tensors.
"""

import sys
from pathlib import Path

import paddle
from ordinary_programs import LENGTH, WORDS, write
from paddle import nn, static
from paddle.nn import functional


def rows(tokens: paddle.Tensor) -> paddle.Tensor:
    return nn.Embedding(WORDS, WORDS)(tokens).reshape([-1, WORDS])


def routed(tokens: paddle.Tensor) -> paddle.Tensor:
    """Keeps the best three of each row, as a mixture of experts does, and reports its accuracy."""
    x = rows(tokens)
    best, places = paddle.topk(x, 3)
    gates = paddle.put_along_axis(paddle.zeros_like(x), places, functional.softmax(best), 1, broadcast=False)
    x = gates + x * paddle.linspace(0.5, 1, WORDS) + paddle.sort(x).cumprod(1) + x.prod(1, keepdim=True)
    x = x + 1 / (2**x + 1) - paddle.index_sample(x, places).amax(1, keepdim=True)
    x = x + x * paddle.kthvalue(x, 2)[0].unsqueeze(1)
    paddle.metric.accuracy(x, tokens.reshape([-1, 1]), 2)
    return x.reshape([-1, LENGTH, WORDS])


def assigned(tokens: paddle.Tensor) -> paddle.Tensor:
    """Writes through slices, lists, masks and a place that follows from the batch size."""
    x = rows(tokens)
    x = static.setitem(x, (slice(None), slice(1, None, 2)), x[:, :4].atan())
    x = static.setitem(x, (slice(None), [0, 2]), 0.25)
    x = static.setitem(x, paddle.shape(x)[0] - 1, functional.mish(x[0]))
    x = static.setitem(x, (x > 0.3) & ~(x > 0.4), -1.0)
    own = x[paddle.arange(paddle.shape(x)[0], dtype="int64"), tokens.flatten()]
    return (x @ (paddle.eye(WORDS) * 2) + own.unsqueeze(1) * x).reshape([-1, LENGTH, WORDS])


if __name__ == "__main__":
    paddle.enable_static()
    for function in routed, assigned:
        write(function, Path(sys.argv[1]) / function.__name__)
