"""Op cases for convolution, pooling, norms and resizing."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from op_cases import Draw, case, floats, longs


def transposed_convolutions() -> None:
    op = "conv2d_transpose"
    case(op, {"strides": [2, 2]}, Input=(2, 2, 2, 2), Filter=(2, 3, 2, 2))
    attrs: dict[str, Any] = {"strides": [2, 3], "paddings": [1, 0, 1, 2], "output_padding": [1, 2]}
    case(op, attrs, Input=(1, 1, 2, 2), Filter=(1, 2, 3, 3))
    attrs = {"strides": [2, 1], "dilations": [1, 2], "groups": 2, "output_size": [5, 4]}
    case(op, attrs | {"data_format": "NHWC"}, Input=(1, 2, 2, 4), Filter=(4, 1, 2, 2))
    case(op, {"strides": [2, 2], "padding_algorithm": "SAME"}, Input=(1, 1, 2, 3), Filter=(1, 1, 3, 3))
    case(op, {"strides": [3, 2], "output_padding": [2, 1]}, Input=(1, 2, 2, 2), Filter=(2, 2, 1, 1))
    attrs = {"strides": [2, 2], "paddings": [1, 1], "groups": 2}
    case("depthwise_conv2d_transpose", attrs, Input=(1, 2, 2, 2), Filter=(2, 1, 3, 3))
    op = "conv3d_transpose"
    attrs = {"strides": [2, 1, 2], "paddings": [1, 0, 0], "output_padding": [1, 0, 0]}
    case(op, attrs, Input=(2, 2, 2, 1, 2), Filter=(2, 2, 3, 2, 1))
    attrs = {"dilations": [2, 1, 1], "groups": 2, "data_format": "NHWC"}
    case(op, attrs, Input=(1, 2, 2, 1, 4), Filter=(4, 1, 2, 1, 2))


def volumes() -> None:
    case("conv3d", {"paddings": [1, 0, 1]}, Input=(2, 2, 2, 2, 1), Filter=(2, 2, 3, 2, 2))
    attrs: dict[str, Any] = {"strides": [2, 1, 2], "dilations": [2, 1, 1], "paddings": [2, 1, 0, 0, 0, 1]}
    attrs |= {"groups": 2, "data_format": "NDHWC"}
    case("conv3d", attrs, Input=(1, 5, 1, 2, 4), Filter=(4, 2, 2, 1, 2))
    attrs = {"strides": [3, 2, 1], "padding_algorithm": "SAME"}
    case("conv3d", attrs, Input=(1, 1, 4, 3, 2), Filter=(1, 1, 2, 2, 2))
    sliding = {"ksize": [3, 2, 2], "strides": [2, 1, 2], "paddings": [1, 0, 1], "ceil_mode": True}
    for kind, exclusive in [("max", True), ("avg", True), ("avg", False)]:
        case("pool3d", sliding | {"pooling_type": kind, "exclusive": exclusive}, X=(2, 1, 4, 3, 2))
    attrs = {"pooling_type": "avg", "ksize": [2, 2, 1], "adaptive": True, "data_format": "NDHWC"}
    case("pool3d", attrs, X=(1, 3, 3, 2, 2))
    for kind in ["max", "avg"]:
        case("pool3d", {"pooling_type": kind, "ksize": [1, 1, 1], "global_pooling": True}, X=(1, 2, 2, 2, 2))
    case("pool3d", {"pooling_type": "max", "ksize": [2, 2, 2]}, X=TIES.reshape(1, 1, 3, 2, 2)).smooth = False


TIES = floats([0, 0, 0, 1, 1, 0, 1, 1, 1, 1, 0, 0])


def pooling_with_indices() -> None:
    op = "max_pool2d_with_index"
    case(op, {"ksize": [3, 2], "strides": [2, 1], "paddings": [1, 1]}, X=(2, 2, 4, 3))
    case(op, {"ksize": [2, 3], "adaptive": True}, X=(1, 2, 3, 5))
    case(op, {"ksize": [1, 1], "global_pooling": True}, X=(1, 2, 2, 3))
    case(op, {"ksize": [2, 2]}, X=TIES.reshape(1, 1, 3, 4)).smooth = False
    op = "max_pool3d_with_index"
    case(op, {"ksize": [2, 2, 2], "strides": [1, 2, 1], "paddings": [0, 1, 0]}, X=(1, 2, 3, 2, 3))
    case(op, {"ksize": [2, 1, 2], "adaptive": True}, X=(1, 1, 3, 2, 3))


def resizing() -> None:
    def resize(method: str, shape: tuple[int, ...], corners: bool = False, **attrs: Any) -> None:
        case(f"{method}_interp_v2", {"interp_method": method, "align_corners": corners, **attrs}, X=shape)

    for method, corners in product(["nearest", "bilinear", "bicubic"], [False, True]):
        resize(method, (1, 2, 2, 5), corners, out_h=5, out_w=3, align_mode=0)
    for method in ["nearest", "bilinear", "bicubic"]:
        resize(method, (1, 3, 3, 2), scale=[1.5, 0.7], data_layout="NHWC", align_mode=0)
        resize(method, (1, 1, 3, 4), out_h=1, out_w=6, align_mode=0)
    resize("bilinear", (2, 1, 2, 3), scale=[2.0, 1.2])
    resize("bilinear", (1, 1, 2, 3), scale=[1.2, 1.2])
    # A gradient with more terms than are unrolled.
    resize("bilinear", (1, 2, 1, 2), out_h=2, out_w=11, align_mode=0)
    resize("nearest", (1, 1, 2, 2, 3), out_d=3, out_h=2, out_w=2)
    attrs = {"interp_method": "nearest", "align_corners": False, "scale": [2.0, 1.5]}
    case("nearest_interp_v2", attrs, X=longs([[[[1, -2], [2**40 + 1, 4]]]]))
    for corners, mode in [(False, 0), (False, 1), (True, 1)]:
        resize("linear", (1, 2, 4), corners, out_w=7, align_mode=mode)
        resize("trilinear", (1, 1, 2, 3, 2), corners, out_d=3, out_h=2, out_w=4, align_mode=mode)
    resize("linear", (1, 4, 2), out_w=1, align_mode=0, data_layout="NHWC")


def sampling() -> None:
    for mode, padding, corners in product(
        ["bilinear", "nearest"], ["zeros", "border", "reflection"], [False, True]
    ):
        attrs = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        case("grid_sampler", attrs, X=(2, 2, 2, 3), Grid=Draw((2, 1, 4, 2), -1.8, 1.8))
        # Ties, edges and kinks.
        steps = np.arange(-8, 9) / 4
        grid = floats(np.stack([steps, np.zeros_like(steps)], -1)[None, None])
        case("grid_sampler", attrs, X=(1, 1, 1, 3 if corners else 4), Grid=grid).smooth = False
    for padding in ["zeros", "reflection"]:
        attrs = {"padding_mode": padding, "align_corners": False}
        case("grid_sampler", attrs, X=(1, 2, 2, 3, 2), Grid=Draw((1, 2, 1, 2, 3), -1.4, 1.4))
    nearest = case(
        "grid_sampler", {"mode": "nearest"}, X=(1, 1, 2, 3, 2), Grid=Draw((1, 2, 3, 2, 3), -1.3, 1.3)
    )
    nearest.backward = False
    for corners in [False, True]:
        case("affine_grid", {"output_shape": [2, 1, 2, 3], "align_corners": corners}, Theta=(2, 2, 3))
        case("affine_grid", {"output_shape": [1, 1, 3, 2, 2], "align_corners": corners}, Theta=(1, 3, 4))


def norms() -> None:
    case("group_norm", {"groups": 2}, X=(2, 4, 2, 2), Scale=(4,), Bias=(4,))
    attrs = {"groups": 3, "data_layout": "NHWC", "epsilon": 0.01}
    case("group_norm", attrs, X=(2, 2, 1, 6), Scale=(6,), Bias=(6,))
    case("group_norm", {"groups": 1}, X=(2, 2, 3), Scale=(2,), Bias=(2,))
    # Without `Scale`, Paddle's gradient on the CPU lacks a term.
    case("group_norm", {"groups": 2}, X=(1, 2, 2, 2, 2)).backward = False
    case("instance_norm", X=(2, 3, 2, 2), Scale=(3,), Bias=(3,))
    case("instance_norm", {"epsilon": 0.01}, X=(2, 2, 5))
    case("prelu", X=(2, 5), Alpha=(1,))
    case("prelu", {"mode": "channel"}, X=(2, 3, 2, 2), Alpha=(3,))
    case("prelu", {"mode": "channel", "data_format": "NHWC"}, X=(2, 2, 3), Alpha=(3,))
    case("prelu", {"mode": "element"}, X=(3, 2, 2), Alpha=(1, 2, 2))
    case("prelu", X=floats([-1, 0, 2]), Alpha=(1,)).smooth = False


def shuffles() -> None:
    for layout, coarse, fine in [("NCHW", (1, 8, 1, 2), (1, 2, 2, 4)), ("NHWC", (1, 2, 1, 8), (1, 4, 2, 2))]:
        case("pixel_shuffle", {"upscale_factor": 2, "data_format": layout}, X=coarse)
        case("pixel_unshuffle", {"downscale_factor": 2, "data_format": layout}, X=fine)
        case("channel_shuffle", {"groups": 2, "data_format": layout}, X=coarse)
    attrs = {"kernel_sizes": [2, 3], "strides": [1, 1], "paddings": [0] * 4, "dilations": [1, 1]}
    case("unfold", attrs, X=(1, 2, 3, 4))
    case("fold", attrs | {"output_sizes": [3, 4]}, X=(1, 12, 4))
    attrs |= {"strides": [2, 1], "dilations": [2, 1]}
    case("unfold", attrs | {"paddings": [1, 0, 2, 1]}, X=(1, 2, 3, 4))
    case("fold", attrs | {"paddings": [1, 0, 1, 0], "output_sizes": [3, 4]}, X=(2, 6, 4))


FAMILIES: list[Callable[[], None]] = [
    transposed_convolutions,
    volumes,
    pooling_with_indices,
    resizing,
    sampling,
    norms,
    shuffles,
]
