"""Run PIR files in Paddle 3: run_cases.py FOLDER.

Each `N.json` is fed `N.safetensors`. Its outputs go to `N.out.safetensors`, or else the reason to `N.error`.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

import numpy as np
import paddle
from files import load
from paddle import static
from safetensors.numpy import load_file, save_file


def run(path: Path) -> None:
    program = load(path)
    fetches = [op for op in program.global_block().ops if op.name() == "pd_op.fetch"]
    wanted = {op.attrs()["name"]: op.operand_source(0) for op in fetches}
    for op in fetches:
        program.global_block().remove_op(op)
    feed = load_file(path.with_suffix(".safetensors"))
    outputs = static.Executor(paddle.CPUPlace()).run(program, feed, list(wanted.values()))
    tensors = {name: np.array(output, order="C") for name, output in zip(wanted, outputs)}
    save_file(tensors, path.with_suffix(".out.safetensors"))


def run_all(paths: list[Path]) -> None:
    for path in paths:
        error = path.with_suffix(".error")
        error.write_text("Paddle crashed")
        try:
            run(path)
            error.unlink()
        except Exception as reason:  # Paddle's share no other base.
            error.write_text(" ".join(str(reason).split())[-400:])


def main() -> None:
    paddle.enable_static()
    paths = sorted(Path(sys.argv[1]).glob("*.json"))
    # A crash ends only the child, and the next one goes on behind it.
    while paths:
        if os.fork() == 0:
            run_all(paths)
            os._exit(0)
        os.wait()
        tried = (".error", ".out.safetensors")
        paths = [path for path in paths if not any(path.with_suffix(end).exists() for end in tried)]


if __name__ == "__main__":
    main()
