"""Store graphs of elementary, sorting, scattering and signal nodes: python tensor_nodes.py tests/data

They are written as in `graphs.py`.
"""

import sys
from pathlib import Path

from fixtures import graph_case
from safetensors.numpy import save_file

GRAPHS: dict[str, tuple[int, list[int], str]] = {
    "elementary": (20, [2, 3], """
        s = Softsign(x)  a = Asin(s)  b = Acos(s)  c = Atanh(s)  d = Tan(s)  e = Atan(x)  f = Sinh(x)
        g = Cosh(x)  above = Add(g, {0.5})  h = Acosh(above)  i = Asinh(x)  j = Celu<alpha=2.0>(x)
        y = Sum(a, b, c, d, e, f, g, h, i, j)
        y1 = Shrink<lambd=0.25, bias=0.125>(x)  y2 = ThresholdedRelu<alpha=0.25>(x)
        y3 = Mod<fmod=1>(x, {-0.75})  y4 = Round(x)"""),
    "bits": (18, [4], """
        y = Relu(x)  y1 = BitwiseAnd(ids, {6})  y2 = BitwiseOr(ids, {[1, -8, 2, 0]})  y3 = BitwiseXor(ids, y1)
        y4 = BitwiseNot(ids)  y5 = Mod<fmod=1>(ids, {-2})
        size = Abs(ids)  small = Cast<to=2>(size)
        y6 = BitShift<direction="LEFT">(small, small)  y7 = BitShift<direction="RIGHT">(y6, small)"""),
    "logarithms_and_products": (18, [2, 3], """
        a = ReduceLogSumExp(x, {[1]})  size = Abs(x)  b = ReduceLogSum(size, {[1]})  c = ReduceProd(x, {[1]})
        d = ReduceL2(x, {[1]})  y = Sum(a, b, c, d)
        y1 = ReduceProd<keepdims=0>(x, {[0, 2]})  y2 = ReduceProd(ids, {[1]})  y3 = ReduceMean(ids, {[1]})
        square = Slice(x, {[0]}, {[2]}, {[2]})  y4 = Det(square)"""),
    "ranks": (18, [12, 2], """
        y, y1 = TopK<axis=1>(x, {[3]})  y2, y3 = TopK<axis=1, largest=0>(x, {[10]})
        y4 = ArgMax<axis=1, select_last_index=1>(ids)
        y5 = ArgMin<axis=0, select_last_index=1, keepdims=0>(ids)
        y6 = Hardmax<axis=1>(x)  y7 = OneHot<axis=1>(ids, {2}, {[-1.0, 2.0]})"""),
    "scatter_elements": (18, [4], """
        u = Tanh(x)  a = ScatterElements<axis=1>(x, ids, u)
        b = ScatterElements<axis=1, reduction="add">(x, ids, u)
        c = ScatterElements<axis=1, reduction="mul">(x, ids, u)
        d = ScatterElements<axis=1, reduction="max">(x, ids, u)  y = Sum(a, b, c, d)
        y1 = ScatterElements<axis=1, reduction="min">(ids, ids, ids)"""),
    "scatter_rows": (18, [4, 2], """
        tuples = Unsqueeze(ids, {[2]})  y1 = ScatterND(w3x2, tuples, x)
        b = ScatterND<reduction="add">(w3x2, tuples, x)
        c = ScatterND<reduction="min">(w3x2, tuples, x)  y = Sum(b, c)"""),
    "reordering": (18, [4, 3], """
        size = Abs(ids)  lengths = ReduceMax<keepdims=0>(size, {[1]})
        y = ReverseSequence<batch_axis=0, time_axis=1>(x, lengths)
        y1 = CenterCropPad<axes=[1, 2]>(x, {[1, 6]})  y2 = EyeLike<k=1, dtype=1>(ids)
        y3 = Compress<axis=2>(x, {[True, False, True]})  y4 = Pad(x, {[1, -1, 0, 0, 2, -3]})
        y5, y6 = Dropout(x)
        parts = SplitToSequence<axis=1, keepdims=0>(x, {1})  y7 = SequenceAt(parts, {2})"""),
    "signals": (17, [10, 1], """
        y = DFT(x)  y1 = DFT<inverse=1>(y)  y2 = DFT<onesided=1>(x, {8})
        hann = HannWindow({4})  y3 = STFT(x, {3}, hann)
        y4 = HammingWindow<periodic=0>({5})  y5 = BlackmanWindow({5})
        y6 = MelWeightMatrix({4}, {32}, {8000}, {0.0}, {4000.0})"""),
}  # fmt: skip

if __name__ == "__main__":
    cases = {f"{name}/{key}": it for name, case in GRAPHS.items() for key, it in graph_case(*case).items()}
    save_file(cases, Path(sys.argv[1]) / "onnx" / "tensor_graphs.safetensors")
