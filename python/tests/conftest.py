import random

import pytest


@pytest.fixture(autouse=True)
def seeded():
    import torch

    random.seed(0)
    torch.manual_seed(0)
