"""Hold halfpass against the test cases that the `onnx` package ships, and count how many it gets right.

    python scripts/onnx_suite.py [--halfpass BINARY] [--only REGEX] [--at-least COUNT]

Each case is run with all its inputs fed, with only the first fed and the others as initializers, and with all
as `Constant` nodes. One wrong result or crash condemns it; else one right result is enough. An fp32 case that
onnxruntime gets right is also rewritten to fp16, by the usual rules and with every node forced, and then
judged by onnx's checker and by onnxruntime. Fails on a crash, or a wrong result that is not in `EXCUSED`.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper, version_converter
from onnx.backend.test import loader
from safetensors.numpy import save_file

Array = NDArray[Any]

OLDEST_OPSET = 11
RELATIVE_TOLERANCE = 1e-3
# What an element may be off besides, as a share of the largest one.
FLOAT_TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-6, "float64": 1e-6}
REWRITE_TOLERANCE = 1e-2
STORABLE = {*FLOAT_TOLERANCES, "int32", "int64", "uint8", "bool"}
REWRITES = {"fp16": [], "forced fp16": ["--keep-half", "*"]}
# By trial, the cases that cannot be matched, with the reason.
EXCUSED = {
    "run": [
        ("training_mode|training_dropout", "a forward pass is run in eval mode"),
        ("bernoulli", "it expects particular random numbers"),
        ("^test_scan_sum$", "onnx's converter takes the batch axis from its model, but not from its results"),
    ],
    "forced fp16": [("mvn_zero_variance_expanded", "fp16 flushes its epsilon")],
}


class Verdict(IntEnum):
    """The lowest verdict of a case's attempts is the case's."""

    CRASHED = 0
    WRONG = 1
    RIGHT = 2
    REFUSED = 3


class Outcome(NamedTuple):
    verdict: Verdict
    text: str = ""


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    feed: dict[str, Array]
    expected: list[Array]

    def judge(self, results: list[Array], least_tolerance: float = 0) -> Outcome:
        for found, wanted in zip(results, self.expected, strict=True):
            if found.shape != wanted.shape or found.dtype != wanted.dtype:
                types = [f"{it.dtype}{list(it.shape)}" for it in (found, wanted)]
                return Outcome(Verdict.WRONG, " in place of ".join(types))
            if wanted.dtype.name in FLOAT_TOLERANCES:
                share = max(least_tolerance, FLOAT_TOLERANCES[wanted.dtype.name])
                found, wanted = found.astype(np.float64), wanted.astype(np.float64)
                largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1)
                differs = ~np.isclose(found, wanted, RELATIVE_TOLERANCE, share * largest, equal_nan=True)
            else:
                differs = np.asarray(found != wanted)
            if differs.any():
                return Outcome(Verdict.WRONG, f"{found[differs][:4]} in place of {wanted[differs][:4]}")
        return Outcome(Verdict.RIGHT)

    def with_fed(self, count: int) -> onnx.ModelProto:
        """The model with the values of all but its first few inputs built in."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for name in list(self.feed)[count:]:
            model.graph.input.remove(next(it for it in model.graph.input if it.name == name))
            tensor = numpy_helper.from_array(self.feed[name], name)
            if count > 0:
                model.graph.initializer.append(tensor)
            else:
                model.graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
        return model

    def in_onnxruntime(self, model: onnx.ModelProto, least_tolerance: float = 0) -> Outcome:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            results = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, self.feed)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            return Outcome(Verdict.REFUSED, one_line(str(error)))
        return self.judge(results, least_tolerance)


def one_line(text: str) -> str:
    return " ".join(text.split())[:400]


def arrays(values: Any) -> list[Array]:
    return [
        numpy_helper.to_array(it) if isinstance(it, onnx.TensorProto) else np.asarray(it) for it in values
    ]


def load_cases(only: str) -> Iterator[Case]:
    """Leaves out those that take or give sequences or optionals, which no data file holds."""
    folders = ["simple", "pytorch-converted", "pytorch-operator"]
    kinds = ["node", *(kind for kind in folders if Path(loader.DATA_DIR, kind).exists())]
    for test in (it for kind in kinds for it in loader.load_model_tests(kind=kind)):
        if not re.search(only, test.name):
            continue
        model = test.model or onnx.load(f"{test.model_dir}/model.onnx")
        if any(not it.type.HasField("tensor_type") for it in (*model.graph.input, *model.graph.output)):
            continue
        if any(not it.domain and it.version < OLDEST_OPSET for it in model.opset_import):
            with contextlib.suppress(RuntimeError, version_converter.ConvertError):
                model = version_converter.convert_version(model, 13)
        if test.data_sets:
            inputs, outputs = map(arrays, test.data_sets[0])
        else:
            data = Path(f"{test.model_dir}/test_data_set_0")
            inputs, outputs = (arrays(map(onnx.load_tensor, sorted(data.glob(it)))) for it in ("in*", "out*"))
        stored = {it.name for it in model.graph.initializer}
        fed = [it.name for it in model.graph.input if it.name not in stored]
        yield Case(test.name, model, dict(zip(fed, inputs)), outputs)


@dataclass
class Halfpass:
    binary: Path
    folder: Path

    def call(self, *arguments: str) -> Outcome:
        command = [str(self.binary), *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=120)
        if done.returncode == 0:
            return Outcome(Verdict.RIGHT, done.stdout)
        is_refusal = done.returncode == 1 and "error: " in done.stderr
        return Outcome(Verdict.REFUSED if is_refusal else Verdict.CRASHED, one_line(done.stderr))

    def run(self, case: Case, fed: int) -> Outcome:
        onnx.save(case.with_fed(fed), self.folder / "case.onnx")
        feed = {name: array.copy() for name, array in case.feed.items() if array.dtype.name in STORABLE}
        save_file(feed, self.folder / "feed.safetensors")
        ran = self.call("run", "case.onnx", "--data", "feed.safetensors", "--json", "--threads", "1")
        if ran.verdict != Verdict.RIGHT:
            return ran
        # `run` prints flat lists, so the types come from the translation.
        converted = self.call("convert", "case.onnx", "-o", "case.json")
        if converted.verdict != Verdict.RIGHT:
            return Outcome(Verdict.CRASHED, converted.text)
        types = {it["name"]: it for it in json.loads((self.folder / "case.json").read_text())["main"]["vars"]}
        fetched = json.loads(ran.text.splitlines()[0])["fetch"]

        def result(name: str) -> Array:
            dtype = types[name]["dtype"].replace("fp", "float").replace("bf", "bfloat")
            values = [float(it) if isinstance(it, str) else it for it in fetched[name]]
            return np.array(values, dtype).reshape(types[name]["shape"])

        return case.judge([result(it.name) for it in case.model.graph.output])

    def rewrite(self, case: Case, flags: list[str]) -> Outcome:
        onnx.save(case.model, self.folder / "case.onnx")
        written = self.call("rewrite", "case.onnx", "-o", "half.onnx", *flags)
        if written.verdict != Verdict.RIGHT:
            return written
        try:
            onnx.checker.check_model(self.folder / "half.onnx", full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return Outcome(Verdict.WRONG, one_line(f"onnx's checker: {error}"))
        ran = case.in_onnxruntime(onnx.load(self.folder / "half.onnx"), REWRITE_TOLERANCE)
        return ran if ran.verdict == Verdict.RIGHT else Outcome(Verdict.WRONG, ran.text)

    def trials(self, case: Case) -> Iterator[tuple[str, Outcome]]:
        # Among equals, the attempt that feeds the least has the most telling refusal.
        attempts = [self.run(case, fed) for fed in sorted({0, min(len(case.feed), 1), len(case.feed)})]
        yield "run", min(attempts, key=lambda attempt: attempt.verdict)
        peer = case.in_onnxruntime(case.model)
        yield "onnxruntime", peer
        if peer.verdict == Verdict.RIGHT and any(array.dtype == np.float32 for array in case.feed.values()):
            yield from ((trial, self.rewrite(case, flags)) for trial, flags in REWRITES.items())


def excuse(trial: str, case: Case, outcome: Outcome) -> str | None:
    reasons = (reason for pattern, reason in EXCUSED.get(trial, []) if re.search(pattern, case.name))
    return next(reasons, None) if outcome.verdict == Verdict.WRONG else None


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--halfpass", type=Path, default=Path(__file__).parents[1] / "target/release/halfpass"
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to try; shows their refusals")
    parser.add_argument("--at-least", type=int, default=0, metavar="COUNT", help="fail if fewer run right")
    options = parser.parse_args()

    counts: defaultdict[str, Counter[Verdict]] = defaultdict(Counter)
    refused_nodes: Counter[str] = Counter()
    failures = 0
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        halfpass = Halfpass(options.halfpass.resolve(), Path(folder))
        for case in load_cases(options.only):
            for trial, outcome in halfpass.trials(case):
                counts[trial][outcome.verdict] += 1
                if trial == "onnxruntime" or outcome.verdict == Verdict.RIGHT:
                    continue
                if trial == "run" and outcome.verdict == Verdict.REFUSED:
                    kinds = [it for it in re.findall(r"` \((\S+)\): ", outcome.text) if it != "Constant"]
                    refused_nodes[kinds[0] if kinds else "(dtype or opset)"] += 1
                reason = excuse(trial, case, outcome)
                failures += outcome.verdict != Verdict.REFUSED and not reason
                if options.only or outcome.verdict != Verdict.REFUSED:
                    text = f"excused, since {reason}" if reason else outcome.text
                    print(f"{outcome.verdict.name.lower()}: {trial}: {case.name}: {text}", flush=True)

    print("refused:", ", ".join(f"{kind} {count}" for kind, count in refused_nodes.most_common()) or "none")
    for trial, count in counts.items():
        print(f"{trial}:", ", ".join(f"{count[verdict]} {verdict.name.lower()}" for verdict in Verdict))
    return int(failures > 0 or counts["run"][Verdict.RIGHT] < options.at_least)


if __name__ == "__main__":
    sys.exit(main())
