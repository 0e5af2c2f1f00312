"""Store graphs of windows, resizing, sampling and norms: python vision_nodes.py tests/data

They are written as in `graphs.py`.
"""

import sys
from pathlib import Path

from fixtures import graph_case
from safetensors.numpy import save_file

GRAPHS: dict[str, tuple[int, list[int], str]] = {
    "volumes": (19, [2, 4, 3, 3], """
        a = Conv<group=2, pads=[1, 0, 0, 0, 1, 0], strides=[2, 1, 1]>(x, w2x1x3x2x2, w2)
        b = ConvTranspose<strides=[2, 1, 1], pads=[0, 1, 0, 1, 0, 0]>(a, w2x1x2x2x1)
        c = MaxPool<kernel_shape=[2, 2, 1], strides=[2, 1, 1], ceil_mode=1>(b)
        y = AveragePool<kernel_shape=[2, 2, 2], pads=[1, 0, 1, 0, 0, 1], count_include_pad=1>(c)"""),
    "transposed_sizes": (19, [1, 2, 3], """
        y = ConvTranspose<strides=[2, 2], auto_pad="SAME_UPPER">(x, w1x1x3x3, w1)
        y1 = ConvTranspose<strides=[2, 2], auto_pad="SAME_LOWER">(x, w1x1x3x3)
        y2 = ConvTranspose<strides=[3, 2], output_shape=[7, 4]>(x, w1x1x3x3, w1)"""),
    "dilated_pools": (19, [2, 5, 4], """
        a = MaxPool<kernel_shape=[2, 2], dilations=[2, 1], pads=[1, 0, 1, 1]>(x)
        b = AveragePool<kernel_shape=[2, 2], dilations=[1, 2], pads=[1, 1, 0, 1]>(a)
        y = LpPool<kernel_shape=[2, 2], strides=[2, 2], p=3>(b)  y1 = GlobalLpPool(x)
        y2 = AveragePool<kernel_shape=[2, 2], dilations=[2, 2], strides=[2, 3], pads=[1, 1, 0, 0],
                         ceil_mode=1>(x)
        y3 = AveragePool<kernel_shape=[2, 2], dilations=[2, 2], pads=[1, 1, 0, 0],
                         count_include_pad=1>(x)"""),
    "unpool": (19, [2, 4, 4], """
        a, y1 = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(a, y1)
        y2, y3 = MaxPool<kernel_shape=[2, 3], dilations=[2, 1], strides=[1, 2], pads=[1, 0, 1, 1],
                         storage_order=1>(x)"""),
    "filters": (19, [1, 4, 5], """
        a = Resize<mode="cubic">(x, , {[1.0, 1.0, 1.5, 1.7]})
        y = Resize<mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5>(
            a, , {[1.0, 1.0, 0.5, 0.4]})
        y1 = Resize<mode="linear", antialias=1, axes=[2, 3], keep_aspect_ratio_policy="not_larger">(
            x, , , {[3, 3]})
        y2 = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize", axes=[2, 3],
                    extrapolation_value=9.0>(x, {[0.25, -0.2, 0.8, 0.9]}, , {[3, 4]})
        y3 = Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel", axes=[2, 3]>(
            x, , , {[1, 3]})
        y4 = Resize<mode="linear">(x, , {[1.0, 2.0, 0.5, 1.0]})
        y5 = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(
            x, , {[1.0, 1.0, 2.0, 1.0]})"""),
    "warps": (20, [2, 2, 3], """
        plane = ReduceMean<keepdims=0>(x, {[1]})  theta = Mul(plane, {0.5})
        lead = Shape<end=2>(x)  sizes = Concat<axis=0>(lead, {[3, 2]})  grid = AffineGrid(theta, sizes)
        y = GridSample<mode="cubic", padding_mode="border">(x, grid)
        y1 = GridSample<align_corners=1, padding_mode="reflection">(x, grid)
        y2 = GridSample<mode="cubic", padding_mode="reflection">(x, grid)"""),
    "regions": (16, [2, 5, 4], """
        y = RoiAlign<output_height=2, sampling_ratio=2, spatial_scale=0.5>(
            x, {[[1.0, 0.5, 6.5, 7.0], [-4.0, 3.0, 3.0, 14.0]]}, {[0, 0]})
        y1 = RoiAlign<mode="max", output_width=2, sampling_ratio=2>(x, {[[0.2, 1.0, 4.4, 3.0]]}, {[0]})"""),
    "deformed": (19, [4, 3, 3], """
        offsets = Conv(x, w8x4x2x2)  near = Mul(offsets, {0.2})  gates = Conv(x, w4x4x2x2)
        y = DeformConv<group=2, offset_group=2, strides=[1, 2]>(
            x, w2x2x2x1, near, w2, gates)"""),
    "columns": (18, [8, 4], """
        y = Col2Im<pads=[1, 0, 0, 0], dilations=[1, 2]>(x, {[2, 4]}, {[2, 2]})
        y1 = Col2Im<strides=[1, 2, 1]>(x, {[3, 4, 1]}, {[2, 2, 1]})"""),
    "statistics": (18, [4, 2, 2], """
        a, y1, y2 = LayerNormalization<axis=2>(x, w2x2)  b = LpNormalization<axis=1, p=1>(x)
        y3 = MeanVarianceNormalization(x)  y4 = GroupNormalization<num_groups=2>(x, w2, w2)
        y = Sum(a, b, y1, y2)"""),
}  # fmt: skip

if __name__ == "__main__":
    cases = {f"{name}/{key}": it for name, case in GRAPHS.items() for key, it in graph_case(*case).items()}
    save_file(cases, Path(sys.argv[1]) / "onnx/vision_graphs.safetensors")
