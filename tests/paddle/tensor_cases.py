"""Op cases for sorting, scattering, products and elementary functions."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from op_cases import FP32, INF, INT32, INT64, NAN, Draw, case, floats, ints, longs, positive, probability

# Its count must be known beforehand, so a program tests it.
WITHOUT_CASES = {"linspace"}


def elementary() -> None:
    anywhere = """atan sinh cosh asinh round trunc selu celu mish softsign softshrink hard_shrink tanh_shrink
        brelu thresholded_relu stanh"""
    for op in anywhere.split():
        case(op, X=(3, 4))
    for op in "tan asin acos atanh expm1".split():
        case(op, X=Draw((9,), -0.95, 0.95))
    for op in "log2", "log10":
        case(op, X=positive(7))
    case("acosh", X=Draw((7,), 1.1, 4))
    case("logit", X=probability(7))
    case("logit", {"eps": 0.25}, X=floats([-1, 0.125, 0.375, 0.625, 2]))
    case("round", X=floats([-2.5, -0.5, 0.5, 1.5, 0.49999997, 8388609])).smooth = False
    case("trunc", X=longs([-3, 2**40]))
    for op in "softshrink hard_shrink thresholded_relu brelu selu celu".split():
        case(op, X=floats([-0.5, 0, 0.5, 1, 24])).smooth = False
    case("mish", X=floats([-80, -30, 19, 30])).smooth = False
    case("celu", {"alpha": 2.0}, X=(6,))
    case("atan2", X1=(3, 4), X2=(3, 4))
    for op in "elementwise_fmax", "elementwise_fmin":
        case(op, X=(2, 3), Y=(3,))
        case(op, X=floats([2, NAN, 1, NAN]), Y=floats([2, 1, NAN, NAN])).smooth = False
    x, y = floats([1e10, -1e30, 3e38, -6, 1, -1, INF, 1]), floats([3, 7, -1.5, 3, INF, INF, 2, 0])
    case("elementwise_mod", X=x, Y=y).smooth = False
    case("elementwise_pow", X=longs([2, 1, -1, -1, -2, 3]), Y=longs([-1, -1, -1, -2, -1, -2]))
    case("lerp", X=(2, 3), Y=(2, 1), Weight=probability(3))


def bits() -> None:
    for op in "and", "or", "xor":
        case(f"bitwise_{op}", X=longs([[-(2**40) - 3], [12], [-1]]), Y=longs([10, -7, 2**41 + 2**40]))
        case(f"bitwise_{op}", X=ints([-(2**31), 2**31 - 1, 5]), Y=ints(-6))
        case(f"bitwise_{op}", X=np.array([200, 15], "uint8"), Y=np.array([129, 255], "uint8"))
        case(f"bitwise_{op}", X=np.array([True, False]), Y=np.array([[True], [False]]))
    for x in ints([0, -5]), np.array([0, 200], "uint8"), np.array([True, False]):
        case("bitwise_not", X=x)


def products() -> None:
    ways: list[dict[str, Any]] = [{"dim": [1]}, {"dim": [2, 0], "keep_dim": True}, {"dim": []}]
    for op, attrs in product(["prod", "amax", "amin"], ways):
        case(f"reduce_{op}", attrs, X=Draw((2, 3, 2), -1.6, 1.6))
    for op in "amax", "amin":
        case(f"reduce_{op}", {"dim": [1]}, X=floats([[1, 3, 3, 1]])).smooth = False
    # Paddle divides by each element.
    case("reduce_prod", {"dim": [1]}, X=floats([[0, 2, 3], [0, 0, 3]])).backward = False
    case("reduce_prod", X=longs([3, -(2**20), 2**20]))
    case("cumprod", {"dim": 0}, X=Draw((11, 2), 0.6, 1.4))
    case("cumprod", {"dim": -1}, X=floats([[2, 0, 3], [0, 0, 3]]))
    for reverse in False, True:
        case("logcumsumexp", {"axis": 0, "reverse": reverse}, X=Draw((10,), -1, 1))
    case("frobenius_norm", {"dim": [0, 1]}, X=floats([[0, 0]])).smooth = False
    case("norm", {"axis": 1}, X=(2, 3, 2))
    case(
        "determinant",
        Input=floats([[[0, 2, 1], [1, 0.5, 0], [3, 1, 1]], [[1, 0, 2], [0.5, -1, 0], [0, 1, 2]]]),
    )
    case("determinant", Input=floats([[1, 2], [2, 4]])).smooth = False
    case("norm", {"axis": -1, "epsilon": 0.25}, X=(2, 3))


def sorting() -> None:
    for op, attrs, x in [
        ("top_k_v2", {"k": 2}, (2, 5)),
        ("top_k_v2", {"k": 3, "axis": 1, "largest": False}, (2, 4, 2)),
        ("top_k_v2", {"k": 11}, (2, 37)),
        ("top_k", {"k": 2}, (2, 4)),
        ("argsort", {"axis": 0}, (3, 2)),
        ("argsort", {"descending": True}, (2, 19)),
        ("kthvalue", {"k": 2, "axis": 0}, (3, 2)),
        ("kthvalue", {"k": 10, "keepdim": True}, (2, 12)),
    ]:
        case(op, attrs, X=x)
        # Only a case whose outputs are all floating gets gradients.
        case(op, attrs, X=x).undefined = ("Indices",)
    for descending in False, True:
        case("argsort", {"descending": descending}, X=floats([1, 3, NAN, 3, -INF, 1, INF])).smooth = False
        case(
            "argsort", {"descending": descending}, X=floats([2, 1, 3, NAN, 3, -INF, 1, INF, 2, 2, 0])
        ).smooth = False
    case("argsort", X=longs([2**40 + 1, -1, 2**40]))
    case("top_k_v2", X=())
    for right in False, True:
        case(
            "searchsorted",
            {"right": right},
            SortedSequence=floats([1, 2, 2, 4, 7]),
            Values=floats([[0, 2], [7, 9]]),
        )
    case(
        "searchsorted", {"out_int32": True}, SortedSequence=longs([[1, 3], [2, 4]]), Values=longs([[3], [5]])
    )
    case(
        "accuracy",
        Out=(4, 2),
        Indices=longs([[0, 1], [2, 1], [2, 0], [3, 1]]),
        Label=longs([[1], [0], [2], [3]]),
    )


def scattering() -> None:
    case("scatter", X=(4, 2), Ids=longs([3, 0]), Updates=(2, 2))
    # Every update gets the gradient, even one that another replaces.
    case("scatter", X=(3, 2), Ids=ints([1, 2, 1]), Updates=(3, 2)).smooth = False
    case("scatter", {"overwrite": False}, X=(3, 2), Ids=longs([1, 2, 1]), Updates=(3, 2))
    case("scatter_nd_add", X=(2, 3, 2), Index=longs([[1, 2], [0, 0], [1, 2]]), Updates=(3, 2))
    case("scatter_nd_add", X=longs([2**40, 1, 2]), Index=longs([[0], [2], [0]]), Updates=longs([1, 5, 2]))
    case("index_add", {"axis": 1}, X=(2, 3, 2), Index=longs([2, 0, 2]), AddValue=(2, 3, 2))
    index = longs([[1, 1, 0], [0, 2, 0]])
    for kind, include in product("assign add mul mean amax amin".split(), [True, False]):
        attrs = {"Axis": 1, "Reduce": kind, "Include_self": include}
        case("put_along_axis", attrs, Input=(2, 4), Index=index, Value=(2, 3))
    attrs = {"Axis": 0, "Reduce": "mul"}
    zeros = floats([0, 3, 0, 0, 2])
    # Paddle divides by each factor.
    case(
        "put_along_axis", attrs, Input=floats([2, 3, 0]), Index=longs([0, 0, 1, 1, 2]), Value=zeros
    ).backward = False
    many = longs([0, 2, 2, 0, 2, 2, 2, 3, 2, 2, 2, 2, 0])
    case("put_along_axis", {"Axis": 0, "Reduce": "amax"}, Input=(5,), Index=many, Value=(13,))
    case("index_put", x=(2, 3, 2), indices=[longs([1, 0]), longs([-1, 0])], value=(2, 2))
    case("index_put", {"accumulate": True}, x=(3, 2), indices=[longs([[2, 0], [2, 1]])], value=(2,))
    for accumulate in False, True:
        mask = np.array([[True, False, True], [False, False, True]])
        case("index_put", {"accumulate": accumulate}, x=(2, 3), indices=[mask], value=(1,))
    case("index_sample", X=(2, 3), Index=longs([[2, 2], [0, 1]]))


def assignment() -> None:
    end = 2**31 - 1
    for axes, starts, ends, steps, dropped, added, value in [
        ([1], [1], [end], [2], [], [], (3, 2)),
        ([0], [-1], [end], [1], [0], [], (5,)),
        ([1], [-1], [end], [1], [1], [1], (3, 1)),
        ([0, 1], [0, end], [2, -1], [1, -2], [], [], (3,)),
        ([], [], [], [], [], [], (3, 5)),
    ]:
        attrs = {"axes": axes, "starts": starts, "ends": ends, "steps": steps}
        attrs |= {"decrease_axes": dropped, "none_axes": added}
        case("set_value", attrs, Input=(3, 5), ValueTensor=value)
    attrs = {"axes": [1], "starts": [0], "ends": [2], "steps": [1]}
    case("set_value", attrs | {"values": [1.5, -2.0], "shape": [2]}, Input=(2, 3))


def layouts() -> None:
    for offset in 0, 1, -2:
        case("diag_v2", {"offset": offset}, X=(3, 4))
        case("diag_v2", {"offset": offset, "padding_value": 0.5}, X=(2,))
    # Paddle's `meshgrid_grad` is not defined here; `tensor_newer.py` has the gradients.
    added = case("meshgrid", X=[(2,), (3,)])
    added.counts, added.backward = {"Out": 2}, False
    case("broadcast_tensors", X=[(2, 1), (3,)]).counts = {"Out": 2}
    case("repeat_interleave", {"Repeats": 2, "dim": 1}, X=(2, 3, 2))


def constants() -> None:
    case("eye", {"num_rows": 2, "num_columns": 3, "dtype": FP32})
    case("eye", {"num_rows": 2, "dtype": INT64})
    case("fill_constant_batch_size_like", {"shape": [2, -1], "output_dim_idx": 1, "value": 1.5}, Input=(3, 2))
    # Random numbers differ from Paddle's, so these cases leave nothing to chance.
    case("uniform_random_batch_size_like", {"shape": [-1, 2], "min": 2.0, "max": 2.0}, Input=(3, 4))
    case("randint", {"shape": [3], "low": -2, "high": -1, "dtype": INT32})
    case("bernoulli", X=floats([0, 1, 1, 0]))


FAMILIES: list[Callable[[], None]] = [
    elementary,
    bits,
    products,
    sorting,
    scattering,
    assignment,
    layouts,
    constants,
]
