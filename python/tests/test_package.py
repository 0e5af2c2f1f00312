"""Loading, rewriting, sessions, checkpoints and the audit, against Paddle's results and the command."""

import html
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import onnx
import onnx.parser
import onnx.reference
import pytest
import torch
from parity import ROOT

import halfpass as hp
from halfpass import _options

DATA = ROOT / "tests/data"
MLP, LLAMA = DATA / "paddle/mlp", DATA / "onnx/tiny_llama/model.onnx"
OVERFLOW = ROOT / "ir-examples/audit/silent_overflow.json"


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "halfpass", *map(str, arguments)], capture_output=True, text=True
    )


def digits(**options):
    return hp.rewrite(hp.load(ROOT / "ir-examples/digits.json"), optimizer="adam", **options)


def digit_batches(count, rows=16):
    data = hp.read_tensors(ROOT / "data/digits/train.safetensors")
    return [{name: it[step * rows :][:rows] for name, it in data.items()} for step in range(count)]


def tokens(rows, length):
    ids = np.arange(rows * length).reshape(rows, length) * 7 % 20
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def test_a_session_follows_paddle():
    session = hp.Session(
        hp.load(MLP / "main.pdmodel", startup=MLP / "startup.pdmodel"), device="cpu", threads=1
    )
    assert session.load_weights(MLP / "init.safetensors") == []
    expected, feed = (
        json.loads((MLP / "expected.json").read_text()),
        hp.read_tensors(MLP / "feed.safetensors"),
    )
    size = expected["batch"]
    batches = [
        {name: it[start : start + size] for name, it in feed.items()}
        for start in range(0, len(feed["x"]), size)
    ]
    losses = [session.step(batches[step % len(batches)]).loss for step in range(len(expected["losses"]))]
    assert losses == pytest.approx(expected["losses"], rel=1e-5)
    for name, weight in hp.read_tensors(MLP / "final.safetensors").items():
        np.testing.assert_allclose(session.get(name), weight, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("output", ["half.json", "half.pdmodel"])
def test_a_rewrite_is_the_commands(tmp_path, output):
    source, ours, theirs = MLP / "forward.pdmodel", tmp_path / "ours", tmp_path / "theirs"
    program = hp.load(source, MLP / "startup.pdmodel")
    options = {
        "dtype": np.float16,
        "optimizer": "adam",
        "betas": (0.8, 0.9),
        "keep_fp32": ["relu"],
        "clip_norm": 1,
    }
    loss = json.loads((MLP / "expected.json").read_text())["loss"]
    half = hp.rewrite(program, loss=loss, lr_scale={"*": 0.5}, no_overflow_check=False, **options)
    flags = f"--loss {loss} --dtype fp16 --optimizer adam --betas 0.8,0.9 --keep-fp32 relu"
    flags += " --clip-norm 1 --lr-scale *=0.5"
    for folder in (ours, theirs):
        folder.mkdir()
    startup = ["init.pdmodel"] * output.endswith("pdmodel")
    half.save(ours / output, *(ours / it for it in startup))
    flags = [
        *flags.split(),
        "-o",
        theirs / output,
        *(f"--startup-out={theirs / it}" for it in startup),
        "--json",
    ]
    printed = command("rewrite", source, "--startup", MLP / "startup.pdmodel", *flags)
    assert (ours / output).read_bytes() == (theirs / output).read_bytes(), printed.stderr
    assert startup or dict(half.report) == json.loads(printed.stdout)
    assert "cast" in str(half) and "cast" not in str(program) and "relu" in half.report.explain()


def test_every_flag_of_the_commands_is_an_option():
    elsewhere = "output startup startup_out format dim explain diff json help html policy_out".split()
    elsewhere += "data synthetic batch_size label_column weights".split()
    for name, options in [("rewrite", _options.RewriteOptions), ("audit", _options.AuditOptions)]:
        flags = re.findall(r"^ +(?:-\w, )?--([a-z0-9-]+)", command(name, "--help").stdout, re.MULTILINE)
        assert {flag.replace("-", "_") for flag in flags} - set(elsewhere) == set(options.__annotations__)


def test_an_onnx_model_in_memory_takes_any_length_and_goes_back(tmp_path):
    model = onnx.load(LLAMA)
    program = hp.load(model)
    session, reference = hp.Session(program), onnx.reference.ReferenceEvaluator(model)
    for batch in (tokens(2, 5), tokens(1, 9)):
        np.testing.assert_allclose(session.predict(batch)["output"], reference.run(None, batch)[0], atol=1e-5)

    trainer = hp.Session(
        hp.rewrite(program, dtype="bf16", add_loss="cross-entropy", optimizer="adam", lr=0.01)
    )
    batches = [{**(batch := tokens(2, 4 + step % 5)), "label": batch["input_ids"]} for step in range(20)]
    losses = [trainer.step(batch).loss for batch in batches]
    assert losses[-1] < losses[4] * 0.8 and trainer.evaluate(batches[:5]).rows == 10
    hp.rewrite(program.with_weights(trainer.export()), dtype="fp16").save(tmp_path / "tuned.onnx")
    tuned = onnx.reference.ReferenceEvaluator(onnx.load(tmp_path / "tuned.onnx")).run(None, tokens(2, 12))[0]
    np.testing.assert_allclose(tuned, trainer.predict(tokens(2, 12))["output"], atol=0.1)
    with pytest.raises(hp.Error, match='dim={"sequence": N}'):
        program.save(tmp_path / "model.json")


def test_a_checkpoint_resumes_with_the_same_bits_also_in_the_command(tmp_path):
    half, batches, path = digits(dtype="fp16"), digit_batches(8), tmp_path / "run.ckpt"
    session = hp.Session(half, seed=5, threads=1)
    for batch in batches[:4]:
        session.step(batch)
    session.save_checkpoint(path)
    expected, resumed = (
        [session.step(batch) for batch in batches[4:]],
        hp.Session(half, resume=path, threads=1),
    )
    assert resumed.steps_done == 4 and [resumed.step(batch) for batch in batches[4:]] == expected
    half.save(tmp_path / "half.json")
    flags = [
        "--data",
        ROOT / "data/digits/train.safetensors",
        *"--batch-size 16 --steps 8 --threads 1 --json".split(),
    ]
    lines = command("run", tmp_path / "half.json", "--resume", path, *flags).stdout.splitlines()
    assert [json.loads(line)["loss"] for line in lines[:4]] == [it.loss for it in expected]


def test_a_diverged_state_does_not_replace_a_checkpoint(tmp_path):
    session, (batch,) = hp.Session(digits(dtype="bf16")), digit_batches(1)
    session.step(batch)
    session.save_checkpoint(tmp_path / "run.ckpt")
    good = (tmp_path / "run.ckpt").read_bytes()
    session.load_weights({name: it * np.nan for name, it in session.export().items()})
    with pytest.raises(hp.Error, match="not finite"):
        session.save_checkpoint(tmp_path / "run.ckpt")
    assert (tmp_path / "run.ckpt").read_bytes() == good
    with pytest.raises(hp.Error, match="100 steps in a row were skipped"):
        for _ in range(100):
            session.step(batch)


def test_an_audit_finds_a_cure_that_the_rewrite_takes(tmp_path):
    program = hp.load(OVERFLOW)
    report = hp.audit(program, synthetic=True, dtype="fp16")
    assert not report.passed and report.cause and report.first_bad_op in str(report) and report.policy is None
    printed = command("audit", OVERFLOW, "--synthetic", "--json").stdout.splitlines()
    assert report.records()[-1] == json.loads(printed[-1]) and len(report.records()) == len(printed)
    cured = hp.audit(program, synthetic=True, dtype="fp16", cure=True)
    cured.policy.save(tmp_path / "policy.json")
    for policy in (cured.policy, tmp_path / "policy.json"):
        assert hp.audit(program, synthetic=True, policy=policy).passed
        assert (
            f"matches the pattern `{cured.policy.fp32[0]}`"
            in hp.rewrite(program, policy=policy).report.explain()
        )
    report.save_html(tmp_path / "audit.html")
    assert html.escape((tmp_path / "audit.html").read_text()) in report._repr_html_()


class Exporter:
    """Has DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


FORMS = {
    "fortran": np.asfortranarray,
    "reversed": lambda it: it[::-1].copy()[::-1],
    "big-endian": lambda it: it.astype(it.dtype.newbyteorder(">")),
    "wide": lambda it: it.astype(np.float64 if it.dtype.kind == "f" else np.int16),
    "lists": np.ndarray.tolist,
    "dlpack": Exporter,
    "torch": lambda it: torch.tensor(it, requires_grad=it.dtype.kind == "f"),
    "bf16": lambda it: torch.tensor(it).bfloat16(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_tensor_may_come_in_any_form(form):
    session, (batch,) = hp.Session(digits(dtype="fp32")), digit_batches(1)
    batch = {name: torch.tensor(it).bfloat16().float().numpy().astype(it.dtype) for name, it in batch.items()}
    assert session.evaluate({name: FORMS[form](it) for name, it in batch.items()}) == session.evaluate(batch)


BAD = {
    "no such file": lambda _: hp.load("missing.json"),
    "a path or an ONNX model": lambda _: hp.load(3),
    "the ONNX model: ": lambda _: hp.load(onnx.ModelProto()),
    r"dim\['sequence'\]": lambda _: hp.load(LLAMA, dim={"sequence": -1}),
    "did you mean 'keep_fp32'": lambda _: digits(keep_fp23="relu"),
    "`momentum` does nothing with `optimizer` adam": lambda _: digits(momentum=0.5),
    "`lr`": lambda _: digits(lr=float("nan")),
    "no Unicode": lambda _: digits(keep_fp32="\ud800"),
    "from `halfpass.load`": lambda _: hp.Session("net.json"),
    "threads": lambda _: hp.Session(digits(), threads=10**30),
    "no tensor for the data variable": lambda it: it.step({}),
    "in a mapping": lambda it: it.step([1, 2]),
    "real numbers": lambda it: it.step({"image": np.array(["a"])}),
    "no dense tensor": lambda it: it.step({"image": [[1], [1, 2]]}),
    "has no rows": lambda it: it.step({name: array[:0] for name, array in digit_batches(1)[0].items()}),
    "out of range": lambda it: it.step({**digit_batches(1)[0], "label": np.full(16, 10)}),
    "no parameter or state": lambda it: it.get("nothing"),
    "`batch_size`": lambda it: it.evaluate(digit_batches(1)[0], batch_size=0),
    "no checkpoint": lambda _: hp.Session(digits(), resume=MLP / "init.safetensors"),
    "`synthetic=True`": lambda _: hp.audit(hp.load(OVERFLOW)),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input_is_an_error_that_the_session_outlasts(words):
    session = hp.Session(digits(dtype="bf16"))
    with pytest.raises(hp.Error, match=words):
        BAD[words](session)
    assert session.step(digit_batches(1)[0]).step == 0


def test_other_threads_run_during_a_step_and_may_share_the_session():
    session, (batch,) = hp.Session(digits(dtype="fp32"), threads=1), digit_batches(1, 1400)
    numbers, ticks = [], 0
    workers = [
        threading.Thread(target=lambda: numbers.extend([session.step(batch).step for _ in range(5)]))
        for _ in "ab"
    ]
    interval = sys.getswitchinterval()
    # Nothing but a release of the GIL now lets this thread in before the workers end.
    sys.setswitchinterval(1000)
    try:
        for worker in workers:
            worker.start()
        while len(numbers) < 10:
            ticks += 1
            time.sleep(0)
    finally:
        sys.setswitchinterval(interval)
    assert sorted(numbers) == list(range(10)) and ticks > 10


def test_ctrl_c_ends_a_long_audit_that_shows_its_progress(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        hp.audit(hp.load(ROOT / "ir-examples/digits.json"), synthetic=True, steps=1_000_000)
    assert re.search(r"comparing with fp32 \(\d+ of 1000000\)", capsys.readouterr().err)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_gets_an_error_and_does_not_hang():
    session, (batch,) = hp.Session(digits(), threads=2), digit_batches(1)

    def child():
        with pytest.raises(hp.Error, match="before a fork"):
            session.step(batch)
        del session._native

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_the_package_needs_only_numpy_and_has_the_command():
    code = "import sys, halfpass; print({'torch', 'paddle', 'onnx', 'typing_extensions'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert command("--version").stdout == f"halfpass {hp.__version__}\n"
    assert (command("check", "missing.json").returncode, command("--nothing").returncode) == (1, 2)


def onnx_model(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(it), name) for name, it in weights.items()
    )
    return model


def test_an_onnx_input_with_a_default_is_fed_or_refused():
    model = onnx_model("g (float[N] x, float scale) => (float[N] y) { y = Mul(x, scale) }", scale=1)
    batch = {"x": np.ones(2), "scale": np.float32(5), "text": ["a", "b"]}
    with pytest.raises(hp.Error, match="name it in `inputs`"):
        hp.Session(hp.load(model)).predict(batch)
    assert hp.Session(hp.load(model, inputs="scale")).predict(batch)["y"].tolist() == [5, 5]


def test_made_up_sizes_are_named_when_they_matter():
    model = onnx_model("g (float[N, C, H] x) => (float[N, 1, H] y) { y = Conv(x, w) }", w=np.ones((1, 3, 1)))
    for use in (
        hp.Session,
        lambda it: hp.audit(it, synthetic=True),
        lambda it: hp.rewrite(it, add_loss="mse", optimizer="sgd"),
    ):
        with pytest.raises(hp.Error, match='dim={"C": N}'):
            use(hp.load(model))
    assert hp.Session(hp.load(model, dim={"C": 3})).predict({"x": np.ones((1, 3, 2))})["y"].tolist() == [
        [[3, 3]]
    ]
    with pytest.raises(hp.Error, match=r"`attention_mask` has the shape \[2, 6\]"):
        hp.Session(hp.load(LLAMA)).predict({**tokens(2, 6), "input_ids": tokens(2, 5)["input_ids"]})


@pytest.mark.parametrize(
    "text, others",
    [
        ("g (float[N, L] x, float[L, L] m) => (float[N, L] y) { y = MatMul(x, m) }", {"m": 2 * np.eye(7)}),
        ("g (float[N, L] x) => (float[N, L] y) { s = Squeeze(x) y = Add(s, s) }", {}),
    ],
)
def test_rows_are_cut_beside_a_square_input_and_for_a_batch_axis_that_must_be_fixed(text, others):
    session = hp.Session(hp.rewrite(hp.load(onnx_model(text)), dtype="fp32", add_loss="mse"))
    x = np.arange(8 * 7.0).reshape(8, 7)
    result = session.evaluate({"x": x, "label": x, **others}, batch_size=4)
    assert result.rows == 8 and result.loss == pytest.approx(np.mean(x * x))


def test_rewrites_in_a_row_follow_other_lengths_and_a_failed_step_says_what_it_did(tmp_path):
    plain = hp.rewrite(hp.load(LLAMA), dtype="fp32", add_loss="cross-entropy", optimizer="sgd")
    session, batch = (
        hp.Session(hp.rewrite(plain, dtype="bf16")),
        {**tokens(2, 6), "label": np.ones((2, 6), int)},
    )
    with pytest.raises(hp.Error, match="has changed the state all the same"):
        session.step({**batch, "input_ids": batch["input_ids"] + 20})
    session.step(batch)
    session.save_checkpoint(tmp_path / "run.ckpt")
    assert session.steps_done == 1


def test_an_audit_takes_all_of_a_list_and_tables_by_their_headers(tmp_path):
    program = hp.load(
        onnx_model("g (float[N, 2] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=[[1e3], [1e-3]])
    )
    fine, swapped = {"x": np.array([[1, 1e3]])}, {"x": np.array([[1e3, 1]])}
    assert hp.audit(program, [fine] * 9).passed and not hp.audit(program, [fine] * 8 + [swapped]).passed
    (tmp_path / "1.csv").write_text("small,big\n1,1000\n")
    (tmp_path / "2.csv").write_text("big,small\n1000,1\n")
    assert hp.audit(program, [tmp_path / "1.csv", tmp_path / "2.csv"]).passed
