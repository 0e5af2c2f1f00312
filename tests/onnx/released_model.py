"""Writes `vision.onnx` and its data, from which release 0.1 wrote a checkpoint for the tests.

It has a node of each type whose translation has changed since, or well might.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser
from safetensors.numpy import save_file

GRAPH = """<ir_version: 10, opset_import: ["" : 23]> vision (float[N,2,6,6] x) => (float[N,3] y)
    <float[4] twice = {1, 1, 2, 2}, float[4] fewer = {1, 1, 0.75, 0.75}, int64[4] heads = {0, 2, 8, 2},
     int64[3] rows = {0, 4, 8}, int64[1] last = {2}, float two = {2}> {
    first = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, filter, b4)
    normed = BatchNormalization<training_mode=0>(first, g1, b1, mean, variance)
    sloped = PRelu(normed, slope)
    up = ConvTranspose<strides=[2, 2]>(sloped, spread, b2)
    grouped = GroupNormalization<num_groups=2>(up, g2, b3)
    active = Mish(grouped)
    near = Resize<mode="nearest">(active, "", twice)
    small = Resize<mode="linear">(near, "", fewer)
    local = LRN<size=3>(small)
    masked = Mul(local, mask)
    single = InstanceNormalization(masked, g3, b5)
    pooled = AveragePool<kernel_shape=[3, 3], strides=[2, 2]>(single)
    leaky = LeakyRelu<alpha=0.25>(pooled)
    peaks = MaxPool<kernel_shape=[1, 2], strides=[1, 2]>(leaky)
    blocks = SpaceToDepth<blocksize=2>(peaks)
    cube = Reshape(blocks, heads)
    attended = Attention(cube, cube, cube)
    list = Reshape(attended, rows)
    line = Conv<dilations=[2], pads=[2, 2]>(list, taps)
    layered = LayerNormalization(line, g8)
    scaled = RMSNormalization(layered, h8)
    mixed = Einsum<equation="nij,jk->nik">(scaled, square)
    bent = Selu(mixed)
    weights = Softmax(bent)
    power = Pow(bent, two)
    weighted = Mul(weights, power)
    length = ReduceL2<keepdims=0>(weighted, last)
    product = ReduceProd<keepdims=0>(bent, last)
    both = Add(length, product)
    squashed = Tanh(both)
    y = Gemm(squashed, head)
}"""
SHAPES = {
    "filter": (4, 2, 3, 3),
    "spread": (4, 4, 2, 2),
    "slope": (4, 1, 1),
    "taps": (4, 4, 3),
    "head": (4, 3),
}
SHAPES |= {"square": (8, 8), "g8": (8,), "h8": (8,)}
SHAPES |= dict.fromkeys(["b1", "b2", "b3", "b4", "b5", "g1", "g2", "g3", "mean", "variance"], (4,))


def main(folder: Path) -> None:
    model, random = parser.parse_model(GRAPH), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        values = random.uniform(0.5, 1, shape) if name[0] in "gv" else random.normal(size=shape) / 2
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    # A constant this large is kept as state.
    mask = numpy_helper.from_array(random.uniform(0.5, 1, (4, 9, 9)).astype(np.float32))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["mask"], value=mask))
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, folder / "vision.onnx")
    images = random.normal(size=(8, 2, 6, 6)).astype(np.float32)
    save_file({"x": images, "label": random.integers(0, 3, 8)}, folder / "images.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
