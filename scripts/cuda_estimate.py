#!/usr/bin/env python3
"""Estimates an H100's time for a step, from the stand-in driver's record of it. Nothing is measured.

    CUDA_SIM_RECORD=1 CUDA_SIM_STATS=step.jsonl scripts/cuda-sim halfpass bench ... --device cuda
    scripts/cuda_estimate.py step.jsonl

A launch takes as long as its bytes or its FLOPs do, whichever is longer. docs/cuda.md has the caveats.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

BYTES_PER_SECOND = 2.7e12
# FLOP/s of the libraries' half-precision kernels, with 16-byte alignment and without, and of fp32 and fp64.
ALIGNED, UNALIGNED, WIDE = 650e12, 130e12, 50e12
# Our own kernels use `mma.sync`, which Hopper runs more slowly than its own instructions.
OWN_SHARE = 0.6
LAUNCH_SECONDS = 2e-6
MULTIPROCESSORS, REGISTERS, SHARED_BYTES, THREADS, BLOCKS = 132, 65536, 227 << 10, 2048, 32
# At 16 bytes each, this many threads a multiprocessor keep memory busy over a latency of 600 ns.
BUSY_THREADS = 768
SIZES = {"e4m3": 1, "e5m2": 1, "f16": 2, "bf16": 2, "f32": 4, "f64": 8}

Event = dict[str, Any]


class Work(NamedTuple):
    kind: str
    bytes: float
    flops: float
    seconds: float


def work(kind: str, moved: float, flops: float, rate: float, occupancy: float = 1) -> Work:
    return Work(kind, moved, flops, max(moved / BYTES_PER_SECOND / occupancy, flops / rate) + LAUNCH_SECONDS)


def kernel(event: Event, seen: float) -> Work:
    """halfpass ends each kernel's arguments with its bytes and FLOPs."""
    moved, flops = event["parameters"][-1][-2:]
    threads, blocks = event["block"][0], event["grid"][0]
    kind = event["name"].rsplit("_", 1)[0]
    if flops:  # These copy asynchronously, so they need few threads.
        return work(kind, moved, flops * seen, ALIGNED * OWN_SHARE * min(1, blocks / MULTIPROCESSORS))
    registers = -(-max(event["registers"], 1) // 8) * 8
    limits = (
        REGISTERS // (registers * threads),
        SHARED_BYTES // (event["shared_bytes"] + 1024),
        THREADS // threads,
    )
    resident = min(blocks / MULTIPROCESSORS, BLOCKS, *limits) * threads
    return work(kind, moved, 0, WIDE, min(1, resident / BUSY_THREADS))


def gemm(event: Event) -> Work:
    m, n, k, batches = (event[name] for name in ("m", "n", "k", "batches"))
    given, made = SIZES[event["input"].lower()], SIZES[event["output"].lower()]
    sizes = m * k * given, k * n * given, m * n * made * (2 if event["beta"] else 1)
    moved = sum(
        size * (batches if stride else 1) for size, stride in zip(sizes, event["strides"], strict=True)
    )
    is_aligned = event["alignment"] >= 16
    # Tensor cores take twice as many fp8 numbers as halves.
    rate = WIDE if given > 2 else ALIGNED * 2 / given if is_aligned else UNALIGNED
    return work("matmul" if is_aligned else "unaligned matmul", moved, 2 * m * n * k * batches, rate)


def convolution(event: Event) -> Work:
    is_aligned = all(channels % 8 == 0 for channels in event["channels"])
    rate = WIDE if SIZES[event["type"].lower()] > 2 else ALIGNED if is_aligned else UNALIGNED
    return work("cuDNN", event["bytes"], event["flops"], rate)


def last_step(path: Path) -> list[Event]:
    """The nodes of the last graph, which is the whole step of a single rank."""
    step: list[Event] = []
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        event = json.loads(line) if line.strip() else {}
        if event.get("event") == "graph_launch":
            step = []
        elif event.get("in_graph"):
            step.append(event)
    return step


def estimate(step: list[Event], seen: float) -> dict[str, Any]:
    kinds: dict[str, list[Work]] = defaultdict(list)
    for event in step:
        match event["event"]:
            case "kernel":
                part = kernel(event, seen)
            case "gemm":
                part = gemm(event)
            case "convolution":
                part = convolution(event)
            case other:
                part = work(other, 2 * event.get("bytes", 0), 0, WIDE)
        kinds[part.kind].append(part)
    kinds["total"] = [part for parts in kinds.values() for part in parts]
    return {
        kind: {
            "launches": len(parts),
            "gb": sum(part.bytes for part in parts) / 1e9,
            "tflop": sum(part.flops for part in parts) / 1e12,
            "ms": sum(part.seconds for part in parts) * 1e3,
        }
        for kind, parts in kinds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("record", type=Path, help="the file that CUDA_SIM_STATS named")
    parser.add_argument(
        "--causal",
        type=int,
        metavar="TOKENS",
        help="attention has a causal mask over this many tokens, which the record cannot tell",
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.causal is not None and options.causal < 1:
        parser.error("--causal needs a length of at least 1")
    tiles = -(-(options.causal or 1) // 64)
    try:
        step = last_step(options.record)
        if not step:
            sys.exit(f"{options.record} holds no graph launch; record at least two steps, with graphs on")
        rows = estimate(step, (tiles + 1) / (2 * tiles))
    except (OSError, ValueError, LookupError, AttributeError, TypeError) as error:
        sys.exit(f"cannot read {options.record} as a record of the stand-in: {error}")
    if options.json:
        print(json.dumps(rows))
        return
    print("An estimate for an H100, not a measurement:\n")
    print("| Work | Launches | GB | TFLOP | ms |\n|---|---|---|---|---|")
    for kind, row in rows.items():
        print(f"| {kind} | {row['launches']} | {row['gb']:.1f} | {row['tflop']:.2f} | {row['ms']:.1f} |")


if __name__ == "__main__":
    main()
