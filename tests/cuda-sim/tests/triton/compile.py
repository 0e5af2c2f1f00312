"""Compiles the PTX in this folder with Triton, for sm_80. It needs no GPU: `python compile.py`."""

import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def tile(start, rows, columns, height, width, TRANSPOSED: tl.constexpr):
    """Part of a matrix, with zeros beyond its edges."""
    rows, columns = rows[:, None], columns[None, :]
    offsets = columns * height + rows if TRANSPOSED else rows * width + columns
    return tl.load(start + offsets, (rows < height) & (columns < width), 0.0)


@triton.jit
def matmul(a, b, c, m, n, k, A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr):
    rows = tl.program_id(0) * 32 + tl.arange(0, 32)
    columns = tl.program_id(1) * 32 + tl.arange(0, 32)
    sums = tl.zeros((32, 32), tl.float32)
    for first in range(0, k, 32):
        inner = first + tl.arange(0, 32)
        left, right = tile(a, rows, inner, m, k, A_TRANSPOSED), tile(b, inner, columns, k, n, B_TRANSPOSED)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows[:, None] * n + columns[None, :], sums, (rows[:, None] < m) & (columns[None, :] < n))


@triton.jit
def attention(q, k, v, out, length):
    """softmax(q k^T) v in base 2, for heads of 32. The second product takes the first from its registers."""
    rows, head = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 32)
    queries = tile(q, rows, head, length, 32, False)
    top, total = tl.full((32,), -float("inf"), tl.float32), tl.zeros((32,), tl.float32)
    sums = tl.zeros((32, 32), tl.float32)
    for first in range(0, length, 32):
        keys = first + tl.arange(0, 32)
        scores = tl.dot(queries, tl.trans(tile(k, keys, head, length, 32, False)))
        scores = tl.where(keys[None, :] < length, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        values = tile(v, keys, head, length, 32, False)
        sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None])
    tl.store(out + rows[:, None] * 32 + head[None, :], sums / total[:, None], rows[:, None] < length)


def write(name: str, kernel: triton.JITFunction, types: list[str], **constants: bool) -> None:
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    # Pointers and sizes are multiples of 16, which allows asynchronous copies of 16 bytes.
    alignments = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    source = ASTSource(kernel, signature, constants, alignments)
    compiled = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": 2, "num_stages": 3})
    code = re.sub(r"//.*|\.(loc|file)\s.*|\$L__(tmp|func_)\w+:", "", compiled.asm["ptx"].split(".section")[0])
    lines = [" ".join(line.split()) for line in code.splitlines() if line.strip()]
    header = f"// Made by compile.py with Triton {triton.__version__}.\n// shared {compiled.metadata.shared}"
    Path(__file__).with_name(f"{name}.ptx").write_text("\n".join([header, *lines]) + "\n")


for half in ["bf16", "fp16"]:
    for a in "nt":
        for b in "nt":
            types = [f"*{half}", f"*{half}", "*fp32", "i32", "i32", "i32"]
            write(f"matmul_{half}_{a}{b}", matmul, types, A_TRANSPOSED=a == "t", B_TRANSPOSED=b == "t")
    write(f"attention_{half}", attention, [f"*{half}"] * 3 + ["*fp32", "i32"])
