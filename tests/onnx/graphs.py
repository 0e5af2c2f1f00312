"""Small graphs in ONNX's text syntax. `fixtures.py` stores them with onnxruntime's results.

`x` is a floating input whose first axis is the batch, `ids` holds integers from -3 to 2, and a name such
as `w4x3` is a random initializer of that shape.
"""

# Name: opset, the shape of `x` after the batch axis, and nodes. The values named y, y1... are the outputs.
GRAPHS: dict[str, tuple[int, list[int], str]] = {
    "activations": (20, [5], """
        y = Gelu<approximate="tanh">(x)  y1 = Gelu(x)  y2 = LeakyRelu(x)  y3 = Selu(x)  y4 = HardSwish(x)
        y5 = HardSigmoid(x)  y6 = Mish(x)  y7 = PRelu(x, w5)  y8 = Elu<alpha=0.5>(x)  y9 = Neg(x)"""),
    "clip": (13, [5], "y = Clip(x, {-0.5}, {0.25})  y1 = Clip(x, , {0.25})  y2 = Clip(x, {0.0})"),
    "variadic": (13, [5], """
        y = Max(x, w5, {0.1})  y1 = Mean(x, w5, x)  y2 = Sub({1.0}, x)  y3 = Div({2.0}, x)
        a = Abs(x)  y4 = Pow(a, w5)  y5 = Pow(x, {3})"""),
    "integers": (16, [4], """
        y = Identity(x)  y1 = Div(ids, {2})  y2 = Mod(ids, {-2})  y3 = Cast<to=6>(x)  y4 = Cast<to=9>(ids)
        y5 = Neg(ids)  y6 = Xor(y4, y4)  y7 = Where(y4, ids, {9007199254740993})  y8 = CastLike(ids, x)"""),
    "reductions": (18, [3, 4], """
        y = ReduceL2(x, {[-1]})  y1 = ReduceSum<keepdims=0>(x)  y2 = ReduceMax(x, {[0, 2]})
        y3 = ReduceProd<keepdims=0>(x, {[1]})  y4 = ReduceMean<noop_with_empty_axes=1>(x)
        y5 = ArgMax<axis=-1>(x)  y6 = CumSum<reverse=1, exclusive=1>(x, {1})"""),
    "opset_11": (11, [1, 3, 4], """
        y = Softmax<axis=2>(x)  y1 = LogSoftmax(x)  y2 = Squeeze<axes=[1]>(x)  y3 = Unsqueeze<axes=[-1, 0]>(x)
        y4 = ReduceMean<axes=[-1]>(x)  y5, y6 = Split<axis=3, split=[1, 3]>(x)
        y7 = Dropout<ratio=0.5>(x)"""),
    "hidden_rows": (20, [4], """
        seen = Greater(ids, {-1})  first = Slice(seen, {[0]}, {[1]}, {[1]})  some = And(seen, first)
        mask = Where(some, {0.0}, {-3.4028235e38})  low = Add(x, mask)  y = Softmax(low)
        gone = Where(some, x, {-inf})  soft = Softmax(gone)  bad = IsNaN(soft)
        y1 = Where(bad, {0.0}, soft)"""),
    "gemm": (13, [4], """
        y = Gemm<alpha=0.5, beta=2.0, transB=1>(x, w3x4, w3)  y1 = Gemm<transA=1>(x, x)
        y2 = MatMul(x, w4)"""),
    "conv": (17, [4, 7, 6], """
        y = Conv<group=2, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]>(x, w6x2x3x2, w6)
        y1 = Conv<auto_pad="SAME_LOWER", strides=[2, 2]>(x, w2x4x2x3)
        y2 = Conv<auto_pad="SAME_UPPER">(x, w2x4x2x3)"""),
    "conv_transpose": (17, [4, 3, 4], """
        y = ConvTranspose<group=2, strides=[2, 3], pads=[1, 0, 0, 2], output_padding=[1, 0]>(x, w4x3x3x2, w6)
        y1 = ConvTranspose<dilations=[2, 1], pads=[0, 2, 1, 0]>(x, w4x3x3x2)"""),
    "signals": (17, [2, 9], """
        y = Conv<pads=[2, 0], strides=[2]>(x, w3x2x3, w3)  y1 = MaxPool<kernel_shape=[2], strides=[2]>(x)
        y2 = GlobalAveragePool(x)  y3 = ConvTranspose<strides=[2]>(x, w2x2x4)"""),
    "pools": (19, [2, 6, 5], """
        y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1,
                        count_include_pad=1>(x)
        y1 = AveragePool<kernel_shape=[3, 2], pads=[2, 0, 1, 1]>(x)
        y2 = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1>(x)
        y3 = MaxPool<kernel_shape=[2, 3], auto_pad="SAME_UPPER">(x)  y4 = GlobalMaxPool(x)"""),
    "norms": (23, [4, 3, 2], """
        y = LayerNormalization<axis=2>(x, w3x2, w3x2)  y1 = LayerNormalization<axis=2>(x, w2)
        y2 = RMSNormalization(x, w2)  y3 = InstanceNormalization(x, w4, w4)
        y4 = GroupNormalization<num_groups=2>(x, w4, w4)
        y5 = BatchNormalization(x, w4, w4, {[0.1, 0.2, 0.3, 0.4]}, {[1.0, 2.0, 3.0, 4.0]})"""),
    "slices": (13, [5, 6], """
        y = Slice(x, {[-1, 1]}, {[-9223372036854775808, 9223372036854775807]}, {[1, -1]}, {[-2, 2]})
        y1 = Slice(x, {[1]}, {[-1]}, {[2]})  y2 = Slice(x, {[0]}, {[1]})  y3 = Gather(x, {-1})
        y4 = Slice(x, {[-1]}, {[-9223372036854775808]}, {[0]}, {[-1]})"""),
    "gathers": (13, [3, 4], """
        y = Gather<axis=2>(x, {[[-1, 0], [2, 2]]})  y1 = Gather(w3x2, ids)  y2 = Gather<axis=1>(x, ids)
        rows = Unsqueeze(ids, {[1]})  y3 = GatherElements<axis=1>(x, rows)
        pairs = Reshape(ids, {[0, 2, 2]})  y4 = GatherND<batch_dims=1>(x, pairs)
        y5 = GatherND(w3x4x2, pairs)"""),
    "pads": (19, [3, 4], """
        y = Pad(x, {[0, 1, -1, 0, 0, 2]}, {1.5})  y1 = Pad<mode="reflect">(x, {[2, 1]}, , {[-1]})
        y2 = Pad<mode="edge">(x, {[0, 2, 0, 0, 1, 1]})  y3 = Pad<mode="wrap">(x, {[0, 1, 0, 0, 2, 0]})
        y4 = Trilu<upper=0>(x, {1})"""),
    "resize": (18, [2, 3, 4], """
        y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(
            x, , {[1.0, 1.0, 2.0, 1.5]})
        lead = Shape<end=2>(x)  sizes = Concat<axis=0>(lead, {[7, 3]})  y1 = Resize(x, , , sizes)
        y2 = Resize<mode="linear">(x, , , sizes)
        y3 = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , sizes)"""),
    "blocks": (13, [8, 2, 4], """
        y = DepthToSpace<blocksize=2>(x)  y1 = DepthToSpace<blocksize=2, mode="CRD">(x)
        y2 = SpaceToDepth<blocksize=2>(x)  y3 = Flatten<axis=2>(x)  y4 = Transpose(x)"""),
    "sequences": (18, [7], """
        parts = SplitToSequence<axis=1>(x, {3})  y = SequenceAt(parts, {-1})  y1 = SequenceAt(parts, {0})
        cells = SplitToSequence<axis=1, keepdims=0>(x)  y2 = SequenceAt(cells, {2})
        y3, y4 = Split<axis=1, num_outputs=2>(x)"""),
    "batch_arithmetic": (18, [2, 3], """
        rows = Shape<end=1>(x)  count = Squeeze(rows)  twice = Mul(rows, {[2]})
        wanted = Concat<axis=0>(rows, {[-1, -1]})  open = Equal(wanted, {-1})
        sizes = Where(open, {1}, wanted)
        token = Expand(w1x1x3, sizes)  y = Concat<axis=1>(token, x)  y1 = Tile(w1x1x3, sizes)
        flat = Concat<axis=0>(twice, {[3]})  y2 = Reshape(x, flat)  y3 = ConstantOfShape(flat)
        y4 = Range({1}, count, {1})  all = Size(x)  real = Cast<to=1>(all)  y5 = Div(x, real)
        y6 = Range({0}, all, {2})  y7 = Shape(y2)  y8 = Tile(x, {[2, 1, 2]})"""),
    "branches": (13, [3, 1], """
        sizes = Shape(x)  last = Gather(sizes, {-1})  single = Equal(last, {1})  axes = Identity({[-1]})
        y = If<then_branch = yes () => (float[] a) { a = Squeeze(x, axes) },
               else_branch = no () => (float[] b) { b = Neg(x) }>(single)"""),
    "scatter": (16, [4, 2], """
        columns = Transpose<perm=[1, 0, 2]>(x)  two = Slice(columns, {[0]}, {[2]})  squares = Mul(two, two)
        y = ScatterND(columns, {[[3], [-3]]}, squares)  y1 = ScatterND(w3x2, {[[0, 1], [2, 0]]}, w2)"""),
    "lrn": (13, [6, 2, 2], "y = LRN<size=3, alpha=0.5>(x)  y1 = LRN<size=5, beta=0.5, bias=2.0>(x)"),
    "einsum": (14, [2, 3, 4], """
        y = Einsum<equation="bhqd,bhkd->bhqk">(x, x)  y1 = Einsum<equation="...d,ed">(x, w5x4)
        y2 = Einsum<equation="bhqd->db">(x)  y3 = Einsum<equation="bhqd, d, qe -> ebh">(x, w4, w3x2)"""),
    "attention": (23, [3, 8], """
        keys = MatMul(x, w8x4)  y = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(x, keys, keys)
        y1 = Attention<q_num_heads=2, kv_num_heads=2, scale=0.3>(x, x, x, w3x3)
        three = Slice(ids, {[0]}, {[3]}, {[1]})  places = Add(three, {3})
        y2 = RotaryEmbedding<num_heads=2>(x, w6x2, w6x2, places)
        y3 = RotaryEmbedding<num_heads=1, interleaved=1, rotary_embedding_dim=4>(x, w6x2, w6x2, places)"""),
}  # fmt: skip

# Whole graphs, for the tests of refusals and of the command line. They are stored unchecked.
ODD_MODELS: dict[str, str] = {
    "foreign": """(float[n, 4] x) => (float[n, 4] y) {
        a = MatMul(x, w4x4)  [first] b = acme.Twist(a)  c = MatMul(b, w4x4)  [second] d = Unique(c)
        [third] e = Mod<twist=1>(d, c)  y = Add(e, c) }""",
    "open_sequence": """(float[batch, sequence, 4] x) => (float[batch, 2] y) {
        a = MatMul(x, w4x2)  y = ReduceMean<keepdims=0>(a, {[1]}) }""",
    "squeezed": "(float[n, 4] x) => (float[n] y) { a = MatMul(x, w4x1)  y = Squeeze(a) }",
    "training": """(float[n, 2] x) => (float[n, 2] y) <float[2] mean = {0, 0}, float[2] variance = {1, 1}> {
        a, m, v = BatchNormalization<training_mode=1, momentum=0.75>(x, w2, w2, mean, variance)
        on = Cast<to=9>({1})  y = Dropout(a, {0.5}, on) }""",
    "stored_mask": """(float[n, 2] x) => (float[n, 2] y) <float[2] mask = {0, -3e38}> {
        a = MatMul(x, w2x2)  b = Add(a, mask)  y = Softmax(b) }""",
    "unsorted": "(float[n, 2] x) => (float[n, 2] y) { y = Relu(a)  a = Neg(x) }",
    "cycle": "(float[n, 2] x) => (float[n, 2] y) { [loop] a = Add(x, y)  y = Relu(a) }",
    "dangling": "(float[n, 2] x) => (float[n, 2] y) { y = Add(x, nowhere) }",
    "huge": "(float[n] x) => (float y) { a = ConstantOfShape({[1000000000, 1000000000]})  y = ReduceSum(a) }",
}
