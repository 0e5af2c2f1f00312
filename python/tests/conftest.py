import random
import signal

import pytest

# A job in the background starts with Ctrl-C ignored, and the tests of it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def seeded():
    import torch

    random.seed(0)
    torch.manual_seed(0)
