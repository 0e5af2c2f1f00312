"""Writes a training program with its labels, in the format of the installed Paddle. Usage: places.py FOLDER

The square in the second `Block` overflows in fp16.
"""

import re
import sys
from pathlib import Path

import paddle
from paddle import nn, static


class Block(nn.Layer):
    def __init__(self, gain):
        super().__init__()
        self.left, self.right, self.down = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.gain = gain

    def forward(self, x):
        h = (self.left(x) + self.right(x)) * self.gain
        return paddle.tanh(self.down(h * h))


def without_paths(line):
    line = line.replace(str(Path(__file__).resolve().parent) + "/", "")
    return re.sub(r"[^\s\"]*/site-packages/", "/site-packages/", line)


def main(folder):
    paddle.enable_static()
    program, startup = static.Program(), static.Program()
    with static.program_guard(program, startup):
        x = static.data("x", [4, 4])
        for name, gain in [("first", 2.0), ("second", 3000.0)]:
            with static.name_scope("net"), static.name_scope(name):
                x = Block(gain)(x)
        paddle.optimizer.SGD(0.1).minimize(x.mean())
    for name, each in [("main", program), ("startup", startup)]:
        if paddle.__version__.startswith("3"):
            paddle.base.core.serialize_pir_program(each, str(folder / f"{name}.json"))
            continue
        for op in each.global_block().ops:
            if op.has_attr("op_callstack"):
                lines = op.attr("op_callstack") if each is program else []
                op._set_attr("op_callstack", [without_paths(line) for line in lines])
        (folder / f"{name}.pdmodel").write_bytes(each.desc.serialize_to_string())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
