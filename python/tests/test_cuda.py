"""What the package finds of CUDA, and says of it. The driver is the stand-in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from parity import ROOT

import halfpass as hp

A_SESSION_AND_AN_AUDIT = """
import sys, warnings
import halfpass as hp

warnings.simplefilter("always")
program = hp.load(sys.argv[1])
work = [lambda: hp.Session(program, device="cuda"), lambda: hp.audit(program, synthetic=True, device="cuda")]
for job in work if sys.argv[2] == "session" else work[::-1]:
    job()
    print("done", file=sys.stderr)
print(open("/proc/self/maps").read())
"""


@pytest.mark.parametrize("first", ["session", "audit"])
def test_wheels_beside_the_package_are_found_and_cuda_gets_one_warning(tmp_path, first):
    listed = subprocess.check_output([ROOT / "scripts/cuda-sim", "printenv", "LD_LIBRARY_PATH"], text=True)
    folders = [Path(folder) for folder in listed.strip().split(":")]
    driver, nvrtc = (
        next(it for it in folders if (it / name).exists()) for name in ["libcuda.so", "libnvrtc.so.13"]
    )
    # As `pip install --target` leaves them, with no variable that points there.
    site = tmp_path / "site"
    shutil.copytree(os.path.dirname(hp.__file__), site / "halfpass")
    (site / "nvidia/cu13").mkdir(parents=True)
    (site / "nvidia/cu13/lib").symlink_to(nvrtc)
    code = f"import sys; sys.path.insert(0, {str(site)!r})\n{A_SESSION_AND_AN_AUDIT}"
    ran = subprocess.run(
        [sys.executable, "-c", code, ROOT / "tests/data/cli/one.json", first],
        env={"LD_LIBRARY_PATH": str(driver), "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    # The interpreter's own environment may have another copy.
    assert str(nvrtc.resolve() / "libnvrtc.so.13") in ran.stdout
    before, after = ran.stderr.split("done\n", 1)
    assert before.count("Warning: CUDA: this back end has so far run only against a stand-in") == 1
    assert "stand-in" not in after
