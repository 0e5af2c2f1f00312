"""Writes programs that use the rare corners of ProgramDesc into a folder, as Paddle itself saves them."""

import sys
from collections.abc import Callable
from pathlib import Path

import paddle
from paddle import static


def nested_control_flow(x: paddle.Tensor) -> paddle.Tensor:
    hidden = static.nn.fc(x, 4)

    def outer() -> paddle.Tensor:
        return static.nn.cond(hidden.sum() > 1, lambda: static.nn.fc(hidden, 4), lambda: hidden * 2)

    return static.nn.cond(hidden.mean() > 0, outer, lambda: hidden + 1).mean()


def shared_block(x: paddle.Tensor) -> paddle.Tensor:
    """A `pylayer` op and its gradient both refer to the backward block."""
    return static.nn.static_pylayer(paddle.tanh, [static.nn.fc(x, 4)], lambda grad: grad * 2).mean()


def sparse_gradient(x: paddle.Tensor) -> paddle.Tensor:
    ids = static.data("ids", [-1], "int64")
    return (paddle.nn.Embedding(8, 4, sparse=True)(ids) * x).mean()


def rare_attributes(x: paddle.Tensor) -> paddle.Tensor:
    """Scalars, attributes that are variables, non-finite floats, and dtypes that halfpass lacks."""
    hidden = static.setitem(static.nn.fc(x, 4), (slice(None), 0), 1.5)
    paddle.full([2], float("nan")).astype("int8").astype("int16")
    paddle.scale(paddle.complex(x, x).real(), float("-inf"), -0.0)
    paddle.sum(x, axis=paddle.full([1], 1, "int64"))
    paddle.tensor.array_write(x, paddle.zeros([1], "int64"))
    return paddle.concat(paddle.split(hidden, 2, axis=1)).mean()


def two_losses(x: paddle.Tensor) -> paddle.Tensor:
    paddle.optimizer.Adam().minimize(static.nn.fc(x, 1).mean())
    return static.nn.fc(x, 2).sum()


def save(folder: Path, main: static.Program, startup: static.Program) -> None:
    folder.mkdir(parents=True)
    (folder / "main.pdmodel").write_bytes(main.desc.serialize_to_string())
    (folder / "startup.pdmodel").write_bytes(startup.desc.serialize_to_string())


def write_training(out: Path, model: Callable[[paddle.Tensor], paddle.Tensor]) -> None:
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        loss = model(static.data("x", [-1, 4]))
        paddle.optimizer.SGD(paddle.optimizer.lr.StepDecay(0.1, 2)).minimize(loss)
    save(out / model.__name__, main, startup)
    save(out / f"{model.__name__}_for_test", main.clone(for_test=True), startup)
    main._create_block()
    save(out / f"{model.__name__}_unused_block", main, startup)


class TwoWay(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.norm = paddle.nn.Linear(4, 4), paddle.nn.BatchNorm1D(4)

    def forward(self, right: paddle.Tensor, left: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        return self.norm(self.linear(right)), left * 2


def main(out: Path) -> None:
    inputs = [static.InputSpec([None, 4], name=name) for name in ("right", "left")]
    paddle.jit.save(TwoWay(), str(out / "export" / "main"), input_spec=inputs)
    paddle.enable_static()
    for model in (nested_control_flow, shared_block, sparse_gradient, rare_attributes, two_losses):
        write_training(out, model)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
