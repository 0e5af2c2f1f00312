"""Loads an inference export in Paddle, feeds it ones, and prints its first output as JSON."""

import json
import sys

import numpy as np
import paddle

paddle.enable_static()
executor = paddle.static.Executor(paddle.CPUPlace())
program, feeds, fetches = paddle.static.load_inference_model(sys.argv[1], executor)
shapes = {name: [abs(size) for size in program.global_block().var(name).shape] for name in feeds}
outputs = executor.run(program, {name: np.ones(shape, "float32") for name, shape in shapes.items()}, fetches)
print(json.dumps(outputs[0].ravel().tolist()))
