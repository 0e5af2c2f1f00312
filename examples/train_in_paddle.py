"""Train a rewritten program in Paddle, starting from pretrained fp32 weights.

    halfpass rewrite main.pdmodel --startup startup.pdmodel -o half.pdmodel --startup-out half_startup.pdmodel
    python train_in_paddle.py half.pdmodel half_startup.pdmodel weights.safetensors data.safetensors LOSS 32

LOSS is the name that `rewrite` prints. Paddle needs a GPU for most half-precision ops.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import static
from safetensors.numpy import load_file


def stored_as(value: np.ndarray, dtype: paddle.dtype) -> np.ndarray:
    """Round to nearest even. Paddle takes bf16 from numpy as uint16."""
    if dtype == paddle.bfloat16:
        bits = value.astype("float32").view("uint32")
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("uint16")
    return value.astype("float16") if dtype == paddle.float16 else value


def train(main_path: str, startup_path: str, weights: str, data: str, loss: str, batch_size: int) -> None:
    paddle.enable_static()
    place = paddle.CUDAPlace(0) if paddle.is_compiled_with_cuda() else paddle.CPUPlace()
    executor = static.Executor(place)
    executor.run(static.Program.parse_from_string(Path(startup_path).read_bytes()))
    main = static.Program.parse_from_string(Path(main_path).read_bytes())

    # The master must be set too: the first update overwrites the half weight from it.
    block = main.global_block()
    for name, value in load_file(weights).items():
        for target in filter(block.has_var, (name, f"{name}.master")):
            tensor = static.global_scope().var(target).get_tensor()
            tensor.set(stored_as(value, block.var(target).dtype), place)

    tensors = load_file(data)
    rows = min(map(len, tensors.values()))
    for start in range(0, rows - batch_size + 1, batch_size):
        batch = {name: tensor[start : start + batch_size] for name, tensor in tensors.items()}
        print(executor.run(main, batch, [loss])[0].item())


if __name__ == "__main__":
    if len(sys.argv) != 7:
        sys.exit(__doc__)
    main_file, startup_file, weights_file, data_file, loss_name, size = sys.argv[1:]
    train(main_file, startup_file, weights_file, data_file, loss_name, int(size))
