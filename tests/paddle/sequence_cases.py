"""Op cases for recurrent layers, CTC, einsum and optimizers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from op_cases import FP32, INT64, Case, Draw, case, floats, ints, longs, positive, probability

GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


def small(*shape: int) -> Draw:
    return Draw(shape, -1, 1)


def network(op: str, mode: str, layers: int, directions: int, attrs: Any = None, **more: Any) -> Case:
    """Three steps of two sequences, with three features and two cells."""
    rows, sweeps, states = 2 * GATES[mode], layers * directions, 2 if mode == "LSTM" else 1
    widths = [3 if sweep < directions else 2 * directions for sweep in range(sweeps)]
    matrices = [small(rows, columns) for width in widths for columns in (width, 2)]
    sizes = {"input_size": 3, "hidden_size": 2, "num_layers": layers, "is_bidirec": directions == 2}
    made = case(
        op,
        {"mode": mode, **sizes, **(attrs or {})},
        Input=small(3, 2, 3),
        PreState=[small(sweeps, 2, 2)] * states,
        WeightList=matrices + [small(rows)] * (2 * sweeps),
        **more,
    )
    made.counts["State"] = states
    return made


def recurrent() -> None:
    for mode in GATES:
        network("rnn", mode, 1, 1)
        made = network("rnn", mode, 2, 2, SequenceLength=ints([2, 3]))
        made.inputs["PreState"] = [floats([[[0, 0]] * 2] * 4)] * made.counts["State"]
    network("rnn", "GRU", 1, 1, SequenceLength=longs([1, 2]))
    network("rnn", "LSTM", 1, 2)
    # Going backwards over a short row, Paddle's CPU gradient takes the initial state for zeros.
    for mode in "LSTM", "GRU":
        network("rnn", mode, 1, 2, SequenceLength=longs([2, 0])).backward = False
    network("rnn", "GRU", 2, 1, {"dropout_prob": 0.5, "is_test": True}).backward = False
    case("sequence_mask", {"maxlen": 4, "out_dtype": FP32}, X=longs([[0, 2], [4, 7]]))
    case("sequence_mask", {"maxlen": 3, "out_dtype": INT64}, X=ints([1, 3]))
    case("coalesce_tensor", {"copy_data": True, "use_align": False, "dtype": FP32}, Input=[(2, 3), (4,)])


def ctc() -> None:
    def sequences(attrs: Any, labels: Any, frames: list[int], counts: list[int]) -> Case:
        lengths = {"LogitsLength": longs(frames), "LabelLength": longs(counts)}
        return case("warpctc", attrs, Logits=small(5, len(frames), 4), Label=ints(labels), **lengths)

    sequences({}, [[1, 2, 3], [2, 2, 0], [3, 0, 0]], [5, 4, 1], [3, 2, 1])
    sequences({"blank": 3}, [[0, 1, 0], [1, 1, 1], [2, 9, -1]], [4, 5, 3], [3, 3, 0])
    # The first row has too few frames for its labels.
    sequences({"blank": 1}, [[2, 2], [0, 3]], [2, 2], [2, 2])
    sequences({"norm_by_times": True}, [[1, 2], [3, 1]], [5, 3], [2, 1]).smooth = False


def losses() -> None:
    case("log_loss", {"epsilon": 0.125}, Predicted=probability(5, 1), Labels=probability(5, 1))
    case("cross_entropy", X=probability(3, 4), Label=longs([[0], [3], [1]]))
    case("cross_entropy", {"ignore_index": 2}, X=probability(2, 2, 3), Label=longs([[0, 2], [1, 1]]))
    case("cross_entropy", {"soft_label": True}, X=probability(3, 4), Label=probability(3, 4))


def products() -> None:
    equations: dict[str, list[tuple[int, ...]]] = {
        "ij,jk->ik": [(2, 3), (3, 4)],
        "bhqd,bhkd->bkhq": [(2, 2, 3, 2), (2, 2, 2, 2)],
        "...ij,...j->...i": [(2, 1, 2, 3), (2, 3)],
        "abc,cbd->da": [(2, 3, 2), (2, 3, 4)],
        "ab,bc->c": [(2, 3), (3, 4)],
        "i,j->ji": [(3,), (2,)],
        "ij,ij->i": [(2, 3), (2, 3)],
        "i,i->": [(4,), (4,)],
        "ijk->kj": [(2, 3, 2)],
        "ii->i": [(3, 3)],
        "iji,jk->ik": [(2, 3, 2), (3, 2)],
    }
    for equation, shapes in equations.items():
        made = case("einsum", {"equation": equation}, Operands=list(shapes))
        made.counts = {"InnerCache": len(shapes), "XShape": len(shapes)}
    case("dot", X=(5,), Y=(5,))
    case("dot", X=(2, 3), Y=(2, 3))
    case("mv", X=(3, 4), Vec=(4,))
    for shape in [(2, 4), (1, 4), (2, 1), (4,)]:
        case("addmm", {"Alpha": 0.5, "Beta": 2.0}, Input=shape, X=(2, 3), Y=(3, 4))


def optimizers() -> None:
    def update(op: str, attrs: Any, **state: Any) -> Case:
        return case(op, attrs, **{"Param": (2, 3), "Grad": (2, 3), "LearningRate": floats([0.125]), **state})

    squares = {"MeanSquare": Draw((2, 3), 1, 4), "MeanGrad": small(2, 3), "Moment": (2, 3)}
    update("rmsprop", {"epsilon": 0.25}, **squares)
    update("rmsprop", {"centered": True, "momentum": 0.5, "decay": 0.75}, **squares)
    update("adagrad", {"epsilon": 0.25}, Moment=positive(2, 3))
    update("adadelta", {"epsilon": 0.25}, AvgSquaredGrad=positive(2, 3), AvgSquaredUpdate=positive(2, 3))
    update("adamax", {"epsilon": 0.25}, Moment=(2, 3), InfNorm=positive(2, 3), Beta1Pow=floats([0.75]))
    powers = {"Beta1Pow": floats([0.75]), "Beta2Pow": floats([0.875])}
    moments = {"Moment1": (2, 3), "Moment2": positive(2, 3), **powers}
    update("lamb", {"weight_decay": 0.25, "epsilon": 0.125}, **moments)
    update("lamb", {"weight_decay": 0.0}, **moments)
    update("lamb", {"weight_decay": 0.0, "always_adapt": True}, **moments)
    update("lamb", {"weight_decay": 0.5}, Param=floats([[0, 0, 0], [0, 0, 0]]), **moments)


FAMILIES: list[Callable[[], None]] = [recurrent, ctc, losses, products, optimizers]
