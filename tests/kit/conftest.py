"""Run these under `scripts/cuda-sim`, with a built `halfpass` in HALFPASS_BINARY, as `scripts/test` does."""

import os
import sys
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(REPO / "benches/peers"), str(REPO / "benches/kit")]


@pytest.fixture(scope="session")
def binary():
    return Path(os.environ["HALFPASS_BINARY"]).resolve(strict=True)
