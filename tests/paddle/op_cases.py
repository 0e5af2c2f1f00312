"""The table of op cases. `op_fixtures.py` runs them in Paddle and stores the results."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

INT32, INT64, FP32, FP64 = 2, 3, 5, 6
INF, NAN = float("inf"), float("nan")


@dataclass
class Draw:
    """An fp32 input of distinct values between `low` and `high`, which fp16 and bf16 hold exactly."""

    shape: tuple[int, ...]
    low: float = -4
    high: float = 4


@dataclass
class Case:
    op: str
    inputs: dict[str, Any]
    attrs: dict[str, Any]
    # How many variables each list of outputs has, where that is not one.
    counts: dict[str, int] = field(default_factory=dict)
    # False where finite differences or half precision are not expected to agree: ties, jumps, extremes.
    smooth: bool = True
    # False where Paddle's own backward op fails or is wrong; finite differences still judge ours.
    backward: bool = True
    # Outputs that Paddle leaves undefined here.
    undefined: tuple[str, ...] = ()


CASES: list[Case] = []


def case(op: str, attrs: Any = None, /, **inputs: Any) -> Case:
    """An input is a shape, a `Draw`, an array, or a list of those."""
    CASES.append(Case(op, inputs, attrs or {}))
    return CASES[-1]


def positive(*shape: int) -> Draw:
    return Draw(shape, 0.25, 4)


def probability(*shape: int) -> Draw:
    return Draw(shape, 0.05, 0.95)


def floats(values: Any) -> np.ndarray:
    return np.array(values, "float32")


def longs(values: Any) -> np.ndarray:
    return np.array(values, "int64")


def ints(values: Any) -> np.ndarray:
    return np.array(values, "int32")


def functions() -> None:
    anywhere = """assign relu leaky_relu elu hard_sigmoid hard_swish sigmoid tanh silu swish gelu softplus exp
        logsigmoid square abs sign floor ceil sin cos erf fill_zeros_like"""
    for op in anywhere.split():
        case(op, X=(3, 5))
    for op in "log log1p sqrt rsqrt reciprocal".split():
        case(op, X=positive(7))
    for shape in [(), (0, 3)]:
        case("tanh", X=shape)
    for op in "relu leaky_relu abs sign relu6 hard_swish".split():
        case(op, X=floats([-3, 0, 3, 6])).smooth = False
    for op in "sigmoid silu softplus logsigmoid gelu tanh".split():
        case(op, X=floats([-80, -30, 30, 200])).smooth = False
    case("relu6", X=floats([-1, 0.5, 5.5, 7]))
    case("gelu", {"approximate": True}, X=(9,))
    case("leaky_relu", {"alpha": 1.5}, X=(6,))
    case("elu", {"alpha": 0.5}, X=(6,))
    case("hard_sigmoid", {"slope": 0.25, "offset": 0.375}, X=(9,))
    case("softplus", {"beta": 2.0, "threshold": 3.0}, X=(9,))
    for factor in [0.0, 1.0, 2.0, 3.0, 4.0]:
        case("pow", {"factor": factor}, X=(5,))
    case("pow", {"factor": -1.5}, X=positive(5))
    case("pow", {"factor": 4.0}, X=longs([-3, 0, 101]))
    case("abs", X=longs([-3, 0, 2**40]))
    case("increment", {"step": 2.0}, X=longs([2**40 + 1]))
    case("clip", {"min": -1.0, "max": 2.0}, X=(3, 4))
    case("clip", {"min": -1.0, "max": 2.0}, X=floats([-1, 2])).smooth = False
    case("clip", {"min": 0.0, "max": 0.0}, X=(9,), Min=floats([-2]), Max=floats([1]))
    case("clip", {"min": 1.0, "max": 4.0}, X=longs([0, 3, 9]))
    case("scale", {"scale": 1.5, "bias": 0.25}, X=(2, 3))
    case("scale", {"scale": 1.5, "bias": 0.25, "bias_after_scale": False}, X=())
    case("scale", {"scale": 7.0}, X=(3,), ScaleTensor=floats([0.5]))
    case("scale", {"scale": 3.0, "bias": 1.0}, X=longs([2**40 + 1, -2]))
    case("scale", X=(3,))
    case("cast", {"in_dtype": FP32, "out_dtype": FP64}, X=(4,))
    case("cast", {"in_dtype": FP32, "out_dtype": INT32}, X=(4,))
    case("cast", {"in_dtype": INT64, "out_dtype": 0}, X=longs([0, 256, -1]))
    case("cast", {"in_dtype": 0, "out_dtype": FP32}, X=np.array([True, False]))


def arithmetic() -> None:
    layouts = [((2, 3), (2, 3), -1), ((2, 3, 2), (2,), -1), ((3,), (2, 3, 2), 1), ((2, 1, 3), (4, 1), -1)]
    for op, (x, y, axis) in product("add sub mul div max min pow".split(), layouts):
        left = Draw(x, 0.25, 2) if op == "pow" else x
        added = case(f"elementwise_{op}", {"axis": axis}, X=left, Y=positive(*y) if op == "div" else y)
        added.backward = axis == -1 or op not in ("max", "min", "pow")
    for x, y, axis in [
        ((), (), -1),
        ((2, 3), (), -1),
        ((), (3,), -1),
        ((2, 3, 2), (2, 3), 0),
        ((0, 3), (0, 3), -1),
    ]:
        case("elementwise_mul", {"axis": axis}, X=x, Y=y)
    for op in "max", "min":
        case(f"elementwise_{op}", X=floats([1, 2, 3]), Y=floats([2, 2, 2])).smooth = False
    for op in "add sub mul div max min mod floordiv".split():
        case(f"elementwise_{op}", X=longs([7, -7, 7, -7, 6, 2**40 + 1]), Y=longs([2, 2, -2, -2, -3, 3]))
    case("elementwise_pow", X=ints([2, -3, 5]), Y=ints([10, 3, 0]))
    case("elementwise_mod", X=(2, 5), Y=floats([1.5, -1.5, 0.5, -0.75, 3]))
    for count in 1, 3, 20:
        case("sum", X=[(2,)] * count)


def logic() -> None:
    for op in "equal not_equal less_than less_equal greater_than greater_equal".split():
        case(op, X=floats([[1, 2, 3, NAN]]), Y=floats([[2], [3]]))
        case(op, X=longs([2**40, 2**40 + 1]), Y=longs(2**40))
    for op in "and", "or", "xor":
        case(f"logical_{op}", X=np.array([True, False]), Y=np.array([[True], [False]]))
    case("logical_xor", X=floats([0, 2, 3]), Y=floats([1, 1, 0]))
    case("logical_not", X=np.array([True, False]))
    for op in "isfinite_v2", "isinf_v2", "isnan_v2":
        case(op, X=floats([1, INF, -INF, NAN]))
    case("where", Condition=np.array([[True, False], [False, True]]), X=(2, 2), Y=(2, 2))


def reductions() -> None:
    ways = [
        {},
        {"dim": [-1, 0], "keep_dim": True},
        {"dim": []},
        {"dim": [1], "reduce_all": True},
        {"dim": [1]},
    ]
    for op, attrs in product("sum mean max min".split(), ways):
        case(f"reduce_{op}", attrs, X=(2, 3, 2))
    case("reduce_sum", {"dim": []}, X=())
    case("reduce_mean", {"dim": [-1]}, X=())
    case("reduce_max", {"dim": [1]}, X=floats([[1, 3, 3]])).smooth = False
    case("reduce_sum", X=ints([2**31 - 1, 5]))
    case("reduce_sum", X=np.array([True, True, False]))
    case("reduce_sum", {"in_dtype": FP32, "out_dtype": FP64}, X=(3, 2))
    for op, attrs in product(["any", "all"], [{"dim": [1]}, {"reduce_all": True}]):
        case(f"reduce_{op}", attrs, X=np.array([[True, True], [True, False], [False, False]]))
    for op in "mean", "squared_l2_norm":
        case(op, X=(3, 3))
    for limit in 1.0, 100.0:
        case("clip_by_norm", {"max_norm": limit}, X=(2, 3))
    for op, attrs in product(["max", "min"], [{"axis": 0}, {"axis": -1, "keepdims": True, "dtype": INT32}]):
        case(f"arg_{op}", attrs, X=floats([[1, 3, 3], [2, 0, 0]]))
    case("arg_max", {"axis": 0, "flatten": True}, X=(2, 3))
    for exclusive, reverse in product([False, True], repeat=2):
        case("cumsum", {"axis": 0, "exclusive": exclusive, "reverse": reverse}, X=(11, 2))
    case("cumsum", {"flatten": True}, X=(2, 3))
    case("cumsum", X=longs(range(70)))


def shapes() -> None:
    for x, shape in [((2, 3, 2), [0, -1]), ((2, 3), [3, 1, 2]), ((), [1, 1]), ((1,), [])]:
        case("reshape2", {"shape": shape}, X=x)
    case("reshape2", {"shape": [0, 3, 1]}, X=(0, 3))
    for x, start, stop in [((2, 3, 2, 1), 1, -2), ((2, 3), 0, 1), ((), 0, -1)]:
        case("flatten_contiguous_range", {"start_axis": start, "stop_axis": stop}, X=x)
    for axes in [], [0], [-2, 1]:
        case("squeeze2", {"axes": axes}, X=(1, 3, 1, 2))
    for axes in [-1], [0, 2], [2, 0]:
        case("unsqueeze2", {"axes": axes}, X=(2, 3))
    for x, order in [((2, 3, 2), [2, 0, 1]), ((2, 3), [-1, 0]), ((), [])]:
        case("transpose2", {"axis": order}, X=x)
    for x, shape in [((3, 1), [2, -1, 2]), ((), [3]), ((2,), [2])]:
        case("expand_v2", {"shape": shape}, X=x)
    for times in [2], [2, 1, 2]:
        case("tile", {"repeat_times": times}, X=(2, 2))
    case("concat", {"axis": -1}, X=[(2, 1), (2, 3), (2, 2)])
    case("concat", X=[(2, 2), (0, 2), (1, 2)])
    case("concat", X=[(3,)])
    case("stack", {"axis": -2}, X=[(2, 3), (2, 3)])
    case("stack", X=[(), (), ()])
    case("split", {"num": 2, "axis": 1}, X=(3, 4)).counts = {"Out": 2}
    case("split", {"sections": [1, -1, 2]}, X=(5, 2)).counts = {"Out": 3}
    for axes, starts, ends, dropped in [
        ([0, 2], [1, -3], [2**31 - 1, -1], []),
        ([1], [1], [2], [1]),
        ([0], [-1], [2**31 - 1], [0]),
        ([0, 1, 2], [1, 0, 3], [2, 1, 4], [0, 1, 2]),
    ]:
        attrs = {"axes": axes, "starts": starts, "ends": ends, "decrease_axis": dropped}
        case("slice", attrs | {"infer_flags": [1] * len(axes)}, Input=(3, 2, 4))
    for lower, diagonal in (True, 0), (False, 1), (True, -1):
        case("tril_triu", {"lower": lower, "diagonal": diagonal}, X=(2, 2, 3))


def indexing() -> None:
    case("lookup_table_v2", W=(4, 3), Ids=longs([[0, 3], [3, 1]]))
    case("lookup_table_v2", {"padding_idx": 2}, W=(4, 3), Ids=ints([2, 0, 2, 0]))
    case("lookup_table", {"padding_idx": 1}, W=(4, 3), Ids=longs([[1], [3], [3]]))
    case("gather", X=(4, 2), Index=longs([3, 0, 3]))
    case("gather", {"axis": 1}, X=(2, 3, 2), Index=ints([2, 2])).backward = False
    case("gather", {"axis": 1}, X=(1, 3, 2), Index=ints([2, 2]))
    case("gather", X=(3, 2), Index=longs(1))
    case("gather", X=(3, 2), Index=longs([[1], [0]]))
    case("index_select", {"dim": -1}, X=(2, 3), Index=longs([2, 0, 2, 1]))
    case("take_along_axis", {"Axis": 1}, Input=(2, 3), Index=longs([[2, 2, 0, 1], [1, 0, 0, 0]]))
    case("take_along_axis", {"Axis": 0}, Input=(3, 2), Index=ints([[2, 0]]))
    case("one_hot_v2", {"depth": 3}, X=longs([[2, 0], [1, 1]]))


def constants() -> None:
    case("fill_constant", {"shape": [2, 1], "value": 0.1})
    case("fill_constant", {"shape": [], "value": 1.0, "str_value": "-inf"})
    case("fill_constant", {"shape": [0], "value": 1.0})
    case("fill_constant", {"shape": [1], "dtype": INT64, "str_value": str(2**40 + 1)})
    case("fill_constant", {"shape": [1], "dtype": 0, "value": 1.0})
    case("fill_any_like", {"value": 2.5}, X=(2, 2))
    case("fill_any_like", {"value": 3.0, "dtype": INT64}, X=(2,))
    case("assign_value", {"shape": [2, 1], "dtype": FP32, "fp32_values": [0.5, -2.0]})
    case("assign_value", {"shape": [2], "dtype": INT64, "int64_values": [2**40 + 1, -2]})
    case("assign_value", {"shape": [2], "dtype": 0, "bool_values": [1, 0]})
    # Random numbers differ from Paddle's, so these cases leave nothing to chance.
    case("uniform_random", {"shape": [3, 3], "min": 2.0, "max": 2.0, "diag_num": 2, "diag_step": 3})
    for op in "gaussian_random", "truncated_gaussian_random":
        case(op, {"shape": [2], "mean": 1.5, "std": 1e-30})
    for kind in "upscale_in_train", "downgrade_in_infer":
        for chance in 0.0, 1.0:
            case("dropout", {"dropout_prob": chance, "dropout_implementation": kind}, X=(4,))
        attrs = {"dropout_prob": 0.25, "dropout_implementation": kind, "is_test": True}
        case("dropout", attrs, X=(2, 2)).undefined = ("Mask",)


def products() -> None:
    for trans_x, trans_y in product([False, True], repeat=2):
        a, b = (3, 2) if trans_x else (2, 3), (4, 3) if trans_y else (3, 4)
        for x_batch, y_batch in [((), ()), ((2,), ()), ((), (2,)), ((2,), (2,))]:
            case("matmul_v2", {"trans_x": trans_x, "trans_y": trans_y}, X=x_batch + a, Y=y_batch + b)
    for x, y in [
        ((3,), (3,)),
        ((3,), (2, 3, 2)),
        ((2, 2, 3), (3,)),
        ((2, 1, 2, 3), (1, 3, 3, 2)),
        ((3, 1), (1, 2)),
        ((1, 1), (1, 1)),
        ((1, 1, 3), (2, 3, 1)),
    ]:
        case("matmul_v2", X=x, Y=y)
    case("matmul_v2", {"trans_y": True}, X=(3,), Y=(2, 3))
    case("matmul", {"alpha": 0.375, "transpose_Y": True}, X=(2, 2, 3), Y=(2, 2, 3))
    case("matmul", {"transpose_X": True}, X=(3, 2), Y=(3, 4))
    case("bmm", X=(2, 2, 3), Y=(2, 3, 1))
    case("mul", X=(2, 2, 2), Y=(4, 3))
    case("mul", {"x_num_col_dims": 2, "y_num_col_dims": 2}, X=(2, 2, 4), Y=(2, 2, 3))


def images() -> None:
    for attrs, x, filters in [
        ({}, (2, 2, 3, 4), (3, 2, 2, 3)),
        ({"strides": [2, 1], "paddings": [1, 0], "data_format": "NHWC"}, (1, 4, 3, 2), (2, 2, 3, 2)),
        ({"paddings": [0, 1, 2, 0], "dilations": [2, 1], "groups": 2}, (1, 4, 3, 2), (2, 2, 2, 2)),
        ({"padding_algorithm": "SAME", "strides": [2, 2], "dilations": [2, 2]}, (1, 1, 4, 5), (2, 1, 3, 2)),
        ({"padding_algorithm": "VALID", "paddings": [3, 3]}, (1, 3, 2, 2), (2, 3, 1, 1)),
    ]:
        case("conv2d", attrs, Input=x, Filter=filters)
    case("depthwise_conv2d", {"groups": 2, "paddings": [1, 1]}, Input=(1, 2, 2, 3), Filter=(4, 1, 3, 3))
    pools: list[dict[str, Any]] = [
        {"ksize": [2, 2], "strides": [2, 2]},
        {"ksize": [3, 2], "strides": [2, 2], "paddings": [1, 1], "data_format": "NHWC"},
        {"ksize": [3, 3], "strides": [2, 3], "paddings": [1, 0], "ceil_mode": True, "exclusive": False},
        {"ksize": [3, 3], "strides": [2, 2], "paddings": [0, 1, 2, 0], "exclusive": False},
        {"ksize": [3, 2], "strides": [2, 2], "padding_algorithm": "SAME"},
        {"ksize": [3, 2], "adaptive": True},
        {"ksize": [1, 1], "adaptive": True},
        {"ksize": [2, 2], "global_pooling": True, "paddings": [1, 1]},
    ]
    for kind, attrs in product(["max", "avg"], pools):
        if kind == "max" and "adaptive" in attrs:
            continue  # Paddle's CPU kernel takes these for sliding windows.
        case(
            "pool2d",
            attrs | {"pooling_type": kind},
            X=(1, 4, 3, 2) if "data_format" in attrs else (1, 2, 4, 5),
        )
    case("pool2d", {"pooling_type": "max", "ksize": [2, 2]}, X=floats([[[[1, 2], [2, 2]]]])).smooth = False


def norms() -> None:
    for attrs, x in [
        ({}, (2, 3, 2, 2)),
        ({"data_layout": "NHWC", "momentum": 0.5, "epsilon": 0.001}, (2, 2, 2, 3)),
        ({}, (4, 3)),
        ({}, (2, 3, 3)),
        ({"use_global_stats": True}, (2, 3, 2, 1)),
        ({"is_test": True}, (2, 3, 2, 1)),
        ({}, (1, 3)),
    ]:
        added = case("batch_norm", attrs, X=x, Scale=(3,), Bias=(3,), Mean=(3,), Variance=positive(3))
        if x == (1, 3) or added.attrs.keys() & {"use_global_stats", "is_test"}:
            added.undefined = ("SavedMean", "SavedVariance")
    case("batch_norm", X=(4, 2), Mean=(2,), Variance=positive(2)).backward = False
    case("layer_norm", {"begin_norm_axis": 2}, X=(2, 2, 5), Scale=(5,), Bias=(5,))
    case("layer_norm", {"epsilon": 0.001}, X=(2, 2, 3), Scale=(6,))
    case("layer_norm", X=(2, 4), Bias=(4,))
    case("layer_norm", X=(3, 4))
    for op, (x, axis) in product(["softmax", "log_softmax"], [((2, 5), -1), ((2, 3, 2), 1), ((), 0)]):
        case(op, {"axis": axis}, X=x)


def losses() -> None:
    op, soft = "softmax_with_cross_entropy", floats([[0.25, 0.75, 0], [0.5, 0.125, 0.375]])
    case(op, Logits=(3, 5), Label=longs([[4], [-100], [0]]))
    case(op, {"ignore_index": 1, "axis": 1}, Logits=(2, 3, 2), Label=ints([[[1, 2]], [[0, 2]]]))
    case(op, {"soft_label": True}, Logits=(2, 3), Label=soft)
    case(op, {"soft_label": True, "axis": 0}, Logits=(3, 2), Label=soft.T)
    case(op, {"use_softmax": False, "ignore_index": 0}, Logits=probability(2, 3), Label=longs([[2], [0]]))
    case(op, {"use_softmax": False, "soft_label": True}, Logits=probability(2, 3), Label=soft)
    case(op, Logits=floats([[200, 0]]), Label=longs([[1]])).smooth = False
    op, labels = "sigmoid_cross_entropy_with_logits", floats([[0, 1, 0.25], [-100, 1, -100]])
    case(op, X=(2, 3), Label=labels)
    case(op, {"normalize": True}, X=(2, 3), Label=labels)
    case(op, X=(2, 3), Label=labels, pos_weight=positive(2, 3)).smooth = False
    case("bce_loss", X=probability(2, 3), Label=soft)
    case("bce_loss", X=floats([0, 1]), Label=floats([1, 1])).smooth = False
    case("huber_loss", {"delta": 1.515625}, X=(6, 1), Y=(6, 1))
    for reduction in "none", "mean", "batchmean", "sum":
        case("kldiv_loss", {"reduction": reduction}, X=(2, 3), Target=soft)
    for reduction in "none", "mean", "sum":
        attrs = {"reduction": reduction, "ignore_index": 1}
        case("nll_loss", attrs, X=(3, 3), Label=longs([2, 1, 0]), Weight=positive(3))
    case("nll_loss", X=(1, 3, 2, 2), Label=longs([[[0, 2], [-100, 1]]]))
    case("label_smooth", {"epsilon": 0.125}, X=soft)
    case("label_smooth", {"epsilon": 0.125}, X=soft, PriorDist=probability(1, 3))


def updates() -> None:
    common = {"Param": (2, 3), "Grad": (2, 3), "LearningRate": floats(0.125)}
    case("sgd", **common)
    decay = {"regularization_method": "l2_decay", "regularization_coeff": 0.25}
    for attrs in {}, {"use_nesterov": True} | decay, {"rescale_grad": 0.5}:
        case("momentum", {"mu": 0.75} | attrs, **common, Velocity=(2, 3))
    adam = common | {"Moment1": (2, 3), "Moment2": positive(2, 3)}
    adam |= {"Beta1Pow": floats([0.75]), "Beta2Pow": floats([0.875])}
    case("adam", {"epsilon": 0.125}, **adam)
    case("adam", {"use_global_beta_pow": True}, **adam)
    case("adam", **adam, Beta1Tensor=floats([0.5]), Beta2Tensor=floats([0.75]), EpsilonTensor=floats([0.5]))
    case("adamw", {"coeff": 0.5}, **adam)
    for op, skip in product(["adam", "adamw"], [False, True]):
        case(
            op,
            {"coeff": 0.5, "with_decay": True} if op == "adamw" else {},
            **adam,
            SkipUpdate=np.array([skip]),
        )

    case("check_finite_and_unscale", X=[(3,), (2, 2)], Scale=floats([3])).counts = {"Out": 2}
    for bad in INF, -INF, NAN:
        added = case("check_finite_and_unscale", X=[(2,), floats([1, bad, 2])], Scale=floats([2]))
        added.counts, added.undefined = {"Out": 2}, ("Out",)
    steps = {"incr_every_n_steps": 3, "decr_every_n_nan_or_inf": 2, "incr_ratio": 2.0, "decr_ratio": 0.5}
    for found, scale, good, bad_steps, stop in [
        (False, 8, 0, 1, False),
        (False, 8, 2, 0, False),
        (False, 2.0**127, 2, 0, False),
        (True, 8, 2, 0, False),
        (True, 8, 0, 1, False),
        (True, 0.25, 0, 1, False),
        (True, 8, 0, 1, True),
    ]:
        state = {
            "PrevLossScaling": floats([scale]),
            "InGoodSteps": ints([good]),
            "InBadSteps": ints([bad_steps]),
        }
        attrs = steps | {"stop_update": stop}
        added = case("update_loss_scaling", attrs, X=[(2,)], FoundInfinite=np.array([found]), **state)
        added.smooth = scale < 2.0**127
    # Too few steps, a window that the rate or the limit fills, one that neither does, and a spill.
    for count, steps, most in (0, 1, 9), (2, 6, 9), (3, 99, 4), (3, 99, 9), (3, 16383, 9), (8, 16383, 9):
        counts = {"num_accumulates": count, "old_num_accumulates": 5, "num_updates": steps}
        state = {f"in_{name}": longs([value]) for name, value in counts.items()}
        attrs = {"average_window": 0.5, "min_average_window": 2, "max_average_window": most}
        case("average_accumulates", attrs, param=(2,), in_sum_1=(2,), in_sum_2=(2,), in_sum_3=(2,), **state)


def rearrangements() -> None:
    for op in "shape", "size", "share_data":
        case(op, **{"X" if op == "share_data" else "Input": (2, 3)})
    case("memcpy", {"dst_place_type": 0}, X=(3,))
    case("expand_as_v2", {"target_shape": [2, 3, 2]}, X=(3, 1))
    case("unbind", {"axis": 1}, X=(2, 3)).counts = {"Out": 3}
    case("unstack", {"axis": -2, "num": 2}, X=(2, 3)).counts = {"Y": 2}
    for axes, starts, ends, strides, dropped in [
        ([1], [1], [2**31 - 1], [2], []),
        ([0, 1], [-1, 4], [-4, 0], [-1, -3], []),
        ([0, 1], [2**31 - 1, 3], [-1, -1], [-1, -2], []),
        ([0, 1], [1, 0], [2, 5], [1, 3], [0]),
    ]:
        attrs = {"axes": axes, "starts": starts, "ends": ends, "strides": strides, "decrease_axis": dropped}
        case("strided_slice", attrs | {"infer_flags": [1] * len(axes)}, Input=(3, 5)).backward = not dropped
    case("flip", {"axis": [0, -1]}, X=(2, 2, 3))
    case("roll", {"axis": [1, 0], "shifts": [-1, 5]}, X=(3, 4))
    case("roll", {"shifts": [2]}, X=(2, 3))
    case("pad", {"paddings": [0, 1, 2, 1], "pad_value": 0.5}, X=(2, 3))
    for mode in "constant", "reflect", "replicate", "circular":
        case("pad3d", {"paddings": [2, 1, 0, 1, 0, 0], "mode": mode, "value": 1.5}, X=(1, 2, 1, 2, 3))
        for paddings in [-1, 2, 1, -1, 0, 0], [-4, 2, 0, 0, 0, 0], [2, -4, 0, 0, 1, -1]:
            case("pad3d", {"paddings": paddings, "mode": mode, "value": 1.5}, X=(1, 1, 2, 2, 3))
    case("pad3d", {"paddings": [7, 4, 0, 0, 0, 0], "mode": "circular"}, X=(1, 1, 1, 2, 3))
    case("pad3d", {"paddings": [-1, 0, 0, -1, 0, 0], "data_format": "NDHWC"}, X=(1, 1, 3, 3, 2))
    case("pad3d", {"paddings": [0, 1, 0, 0, 1, 0], "data_format": "NDHWC"}, X=(1, 2, 1, 2, 2))
    case("gather_nd", X=(2, 3), Index=longs([[1, 2], [0, 0], [1, 2]]))
    case("gather_nd", X=(2, 3), Index=ints([1, 0]))


def row_norms() -> None:
    for order in 2.0, 1.0, 3.0:
        case("p_norm", {"porder": order, "axis": 0, "keepdim": order == 2}, X=(3, 2))
    case("p_norm", {"asvector": True}, X=(2, 3))
    case("frobenius_norm", {"dim": [0, 1]}, X=(2, 2, 2))
    case("logsumexp", {"axis": [-1], "keepdim": True}, X=Draw((2, 3), -1, 1))
    case("logsumexp", {"axis": [0]}, X=Draw((3, 2), -1, 1))


FAMILIES = [functions, arithmetic, logic, reductions, shapes, indexing, constants, products, images, norms]
FAMILIES += [losses, updates, rearrangements, row_norms]
