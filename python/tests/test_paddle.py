"""Runs the cases of paddle_cases.py in each Paddle, whose interpreters have no pytest."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("paddle_cases.py")
CASES = [it.name for it in ast.parse(SCRIPT.read_text()).body if getattr(it, "name", "").startswith("case_")]
PADDLES = {
    "paddle2": ("HALFPASS_PYTHON", {}),
    "paddle3": ("HALFPASS_PADDLE3_PYTHON", {}),
    "paddle3-without-pir": ("HALFPASS_PADDLE3_PYTHON", {"FLAGS_enable_pir_api": "0"}),
}


@pytest.fixture(scope="module", params=PADDLES)
def failures(request, tmp_path_factory):
    variable, flags = PADDLES[request.param]
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set")
    folder = tmp_path_factory.mktemp(request.param)
    command = [os.path.abspath(os.environ[variable]), SCRIPT, folder, *CASES]
    done = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "failures.json").read_text())


def test_the_package_does_not_import_paddle():
    code = "import sys; sys.modules['paddle'] = None; import halfpass"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("case", CASES)
def test_in_paddle(failures, case):
    if failures[case] is not None:
        pytest.fail(failures[case], pytrace=False)
