"""The GPU kit: for real on the stand-in, and around a halfpass with planted faults."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import timings
from conftest import REPO
from stages import KEPT_BYTES, Runner, Stage

# It trains on the CPU and says that it was CUDA, and it makes up the times.
FAKE = r"""#!/bin/bash
set -o pipefail
off=${HALFPASS_CUDA_OFF:-}
case "$off $*" in
    "? doctor"*) echo "error: choose from attention, cudnn, fp8, graphs, or all" >&2; exit 1 ;;
    " doctor"*--self-test) $SELF_TEST ;;
    *doctor*) echo "GPU 0        Pretended, sm_90, 81559 MiB" ;;
    *bench*lm-full*) kill -SEGV $$ ;;
    *bench*)
        ms=10 loss=5
        [[ $off ]] && ms=15
        [[ $off == attention ]] && loss=7
        echo "note: cuDNN was given up on" >&2
        echo "{\"device\": \"cuda\", \"median_ms\": $ms, \"loss\": $loss, \"skipped\": 0}" ;;
    *pir/mlp*bf16*) "$REAL" "${@/#cuda/cpu}" ;;
    *onnx/cnn*fp16*) "$REAL" "${@/#cuda/cpu}" --grad-divisor 8 | sed 's/"cpu"/"cuda"/' ;;
    *) "$REAL" "${@/#cuda/cpu}" | sed 's/"cpu"/"cuda"/' ;;
esac
"""


def write_kit(folder, binary):
    command = [REPO / "scripts/gpu-kit", folder, "--halfpass", binary]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def kit(binary, tmp_path_factory):
    written, moved = (tmp_path_factory.mktemp("kit") / name for name in ("written", "moved here"))
    assert write_kit(written, binary).returncode == 0
    return written.rename(moved)


@pytest.fixture
def faulty_kit(kit, binary, tmp_path, monkeypatch):
    copy = shutil.copytree(kit, tmp_path / "kit", ignore=shutil.ignore_patterns("halfpass"))
    (copy / "halfpass").write_text(FAKE)
    (copy / "halfpass").chmod(0o755)
    monkeypatch.setenv("REAL", str(binary))
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "empty"))
    return copy


def results_in(out):
    assert sorted(file.name for file in out.iterdir()) == ["results.tar.gz", "summary.md"]
    with tarfile.open(out / "results.tar.gz") as archive:
        assert "results/doctor.out" in archive.getnames()
        results = json.load(archive.extractfile("results/results.json"))
    return {it["name"]: it for it in results}, (out / "summary.md").read_text()


def run(kit, out, *flags, **settings):
    status = subprocess.run([kit / "run", *flags, out], cwd="/", env=os.environ | settings).returncode
    return status, *results_in(out)


def test_a_quick_run_passes_on_the_stand_in_and_says_that_it_was_no_gpu(kit, tmp_path):
    status, results, summary = run(kit, tmp_path, "--quick")
    assert status == 0, summary
    kinds = [name.split("/")[0] for name, it in results.items() if it["status"] == "passed"]
    assert [kinds.count(kind) for kind in ("self-test", "oracle", "time")] == [1, 3, 6]
    assert "Passed on cuda-sim" in summary and "the stand-in driver and not a GPU" in summary
    assert "The slowest kernels of gpt2-tiny" in summary


def test_the_binary_tells_the_kit_its_fast_paths(kit, tmp_path):
    paths = runpy.run_path(kit / "run")["fast_paths"](Runner(tmp_path, 100, 1, lambda _: None))
    assert {"graphs", "fp8", *timings.ONLY_FOR} < set(paths) and "all" not in paths


def test_with_no_gpu_it_fails(kit, tmp_path):
    status, results, summary = run(kit, tmp_path, CUDA_SIM_DEVICES="0")
    assert (status, list(results)) == (1, ["doctor"])
    assert "FAILED with no GPU" in summary and "sees no GPU" in summary


def test_a_full_run_goes_on_after_failures_and_lists_them_all(faulty_kit, tmp_path):
    status, results, summary = run(faulty_kit, tmp_path / "out", SELF_TEST="false")
    failures = {name: it["detail"] for name, it in results.items() if it["status"] == "failed"}
    failures.pop("self-test.sanitizer", None)
    expected = {
        "self-test": "exit status 1",
        "oracle/pir/mlp.bf16": "on cpu",
        "oracle/onnx/cnn.fp16": "the loss of step",
        "time/gpt2-full.off-attention": "the loss is 7, but 5",
    }
    expected |= {f"time/lm-full.{side}": "signal 11" for side in ("halfpass", "off-graphs", "off-all")}
    assert (status, failures.keys()) == (1, expected.keys())
    for name, phrase in expected.items():
        assert phrase in failures[name] and f"## Failed: {name}" in summary
    assert sum(name.startswith("oracle/") for name in results) >= 3 * 20
    assert results["oracle/narrow/mlp.nvfp4"]["status"] == "passed"
    assert results["self-test.off-all"]["status"] == "passed"
    assert results["time/gpt2-full.torch-compile"]["detail"].startswith("no PyTorch for CUDA")
    assert "| halfpass, cudnn off |  | 15.00 (1.50x) |  |  |" in summary
    assert "| halfpass, fp8 off |  |  |  | 15.00 (1.50x) |" in summary
    assert "## Notes\n\n```\nnote: cuDNN was given up on\n```" in summary


def test_a_step_that_is_too_large_for_the_gpu_is_left_out(kit, tmp_path):
    allow_for, runner = runpy.run_path(kit / "run")["allow_for"], Runner(tmp_path, 100, 1, lambda _: None)
    stage = Stage("large", ["sh", "-c", "echo the GPU is out of memory; exit 1"], 50, gigabytes=16)
    assert [runner.run(allow_for(stage, room)).status for room in (14, 72)] == ["left out", "failed"]


def test_a_run_that_is_stopped_leaves_its_results(faulty_kit, tmp_path):
    out, settings = tmp_path / "out", os.environ | {"SELF_TEST": "sleep 100"}
    with subprocess.Popen(
        [faulty_kit / "run", "--quick", out], stdout=subprocess.PIPE, env=settings
    ) as child:
        assert b"doctor" in child.stdout.readline()
        child.send_signal(signal.SIGTERM)
        child.communicate(timeout=50)
    results, summary = results_in(out)
    assert child.returncode == 1 and "FAILED" in summary
    assert results["time/gpt2-tiny.halfpass"]["status"] == "not run"


def test_stages_end_at_their_limit_with_their_children_and_all_at_the_deadline(tmp_path):
    runner = Runner(tmp_path, 2, 0.5, lambda _: None)
    hung = runner.run(Stage("hung", ["sh", "-c", f"(sleep 1.5; touch {tmp_path}/orphan) & sleep 100"], 0.4))
    late = runner.run(Stage("late", ["sleep", 100], 1000))
    assert (hung.status, hung.detail) == ("failed", "stopped at its time limit")
    assert (late.status, late.detail) == ("failed", "stopped with the whole run")
    assert runner.run(Stage("last", ["true"], 1)).status == "not run"
    assert not (tmp_path / "orphan").exists() and time.monotonic() < runner.deadline + 20


def test_long_logs_are_cut_and_large_stages_take_turns(tmp_path):
    runner = Runner(tmp_path, 100, 1, lambda _: None)
    assert runner.run(Stage("loud", ["seq", 1_000_000], 50)).stdout.endswith("\n1000000\n")
    assert (tmp_path / "loud.out").stat().st_size < 3 * KEPT_BYTES
    alone = ["sh", "-c", f"mkdir {tmp_path}/gpu && sleep 0.1 && rmdir {tmp_path}/gpu"]
    runner.side_by_side([Stage(str(size), alone, 50, gigabytes=size) for size in (6, 7, 20)], 10)
    assert [it.status for it in runner.results.values()] == ["passed"] * 4


def test_a_peer_takes_the_kits_flags(kit):
    stage = timings.TINY[0].peer(sys.executable, kit / "train_step.py", "torch")
    command = ["cpu" if word == "cuda" else str(word) for word in stage.command]
    figures = json.loads(subprocess.check_output([*command, "--threads", "1"]))
    assert figures["median_ms"] > 0 and figures["last_loss"] == pytest.approx(4.6, abs=0.2)


def test_only_a_kit_is_written_over(binary, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    for folder in (tmp_path, tmp_path / "thesis.txt"):
        refusal = write_kit(folder, binary)
        assert refusal.returncode == 1 and "is not a kit" in refusal.stderr
    (tmp_path / "halfpass-kit.txt").touch()
    assert "cannot run" in write_kit(tmp_path, Path("/nowhere")).stderr
    assert (tmp_path / "thesis.txt").read_text() == "mine"
    assert write_kit(tmp_path, binary).returncode == 0
    assert (tmp_path / "run").exists() and not (tmp_path / "thesis.txt").exists()
