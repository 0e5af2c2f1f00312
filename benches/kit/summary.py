"""The results as Markdown."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from stages import FAILED, LEFT_OUT, NOT_RUN, PASSED, Result
from timings import PEERS

KERNELS_SHOWN = 15
# Notes that every run gets, on the oracle cases' files and on the self-test that is under way.
ROUTINE = re.compile(r"(init|weights)\.safetensors|in eval mode|--self-test")


def gpu_of(doctor: Result) -> str | None:
    found = re.search(r"^GPU 0 +(?!missing)(\S.*)", doctor.stdout, re.MULTILINE)
    return found[1] if found else None


def is_stand_in(gpu: str) -> bool:
    return gpu.startswith("cuda-sim")


def has_passed(results: Iterable[Result]) -> bool:
    return all(it.status in (PASSED, LEFT_OUT) for it in results)


def verdict(results: list[Result], is_over: bool) -> str:
    counts, gpu = Counter(it.status for it in results), gpu_of(results[0])
    word = "FAILED" if not has_passed(results) else "Passed" if is_over else "UNFINISHED"
    place = "with no GPU" if gpu is None else f"on {gpu}"
    if gpu and is_stand_in(gpu):
        place += ", which is the stand-in driver and not a GPU, so no time here means anything"
    stages = ", ".join(f"{counts[it]} {it}" for it in (PASSED, FAILED, NOT_RUN, LEFT_OUT) if counts[it])
    return f"{word} {place}. Stages: {stages}."


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def block(text: str, lines: int = 60) -> str:
    return "\n".join(["```", *(line[:400] for line in text.strip().splitlines()[-lines:]), "```"])


def speed(results: list[Result]) -> Iterator[str]:
    timed = {tuple(it.name[5:].split(".")): it for it in results if it.name.startswith("time/")}
    workloads, sides = (list(dict.fromkeys(key[axis] for key in timed)) for axis in (0, 1))

    def cell(workload: str, side: str) -> str:
        if (result := timed.get((workload, side))) is None or result.status != PASSED:
            return result.status if result else ""
        ms, ours = result.figures["median_ms"], timed[workload, "halfpass"].figures.get("median_ms")
        return f"{ms:.2f}" + (f" ({ms / ours:.2f}x)" if ours and side != "halfpass" else "")

    def title(side: str) -> str:
        return PEERS.get(side) or re.sub("^off-(.*)", r"halfpass, \1 off", side)

    if timed:
        yield "## Median ms of a step, in bf16 or fp8"
        yield "Every step uploads a batch and reads the loss. In brackets: the time over halfpass's."
        yield table(
            ["", *workloads], ([title(side), *(cell(it, side) for it in workloads)] for side in sides)
        )
    for workload in workloads:
        if profile := timed[workload, "halfpass"].figures.get("profile"):
            yield f"## The slowest kernels of {workload}"
            yield kernel_table([(it["kernel"].split(" -> ")[0], it["role"], it["ms"]) for it in profile])


def kernel_table(kernels: list[tuple[str, str, float]]) -> str:
    times: dict[tuple[str, str], list[float]] = {}
    for ops, phase, ms in kernels:
        times.setdefault((ops, phase), []).append(ms)
    slowest = sorted(times.items(), key=lambda it: -sum(it[1]))[:KERNELS_SHOWN]
    rows = [[ops, phase, str(len(each)), f"{sum(each):.3f}"] for (ops, phase), each in slowest]
    rows.append(["all, launched one by one", "", str(len(kernels)), f"{sum(it[2] for it in kernels):.3f}"])
    return table(["Ops", "Phase", "Kernels", "ms"], rows)


def sections(results: list[Result], origin: str, is_over: bool) -> Iterator[str]:
    yield f"# GPU kit of {origin}"
    yield verdict(results, is_over)
    yield "`results.tar.gz` has each stage's command and output, and `results.json` with all figures."
    for failure in (it for it in results if it.status == FAILED):
        yield f"## Failed: {failure.name}"
        yield failure.detail
        if (failure.stdout + failure.stderr).strip():
            yield block(failure.stdout + failure.stderr)
    yield from speed(results)
    lines = (line for it in results for line in it.stderr.splitlines())
    notes = [line for line in lines if line.startswith(("note", "warning")) and not ROUTINE.search(line)]
    if notes:
        yield "## Notes"
        yield block("\n".join(dict.fromkeys(notes)))
    yield "## The machine and the self-test"
    yield block(next((it for it in results if it.name == "self-test"), results[0]).stdout)
    yield "## Stages"
    rows = ([it.name, it.status, f"{it.seconds:.0f}", it.detail] for it in results)
    yield table(["Stage", "Result", "Seconds", ""], rows)


def summary(results: list[Result], origin: str, is_over: bool) -> str:
    """The first result is the doctor's."""
    return "\n\n".join(sections(results, origin, is_over)) + "\n"
