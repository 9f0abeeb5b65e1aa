import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def real_data():
    """Where the full suite finds the real data sets, or downloads them to."""
    return Path(os.environ.get("HATCHRUN_TEST_DATA", "data")).resolve()
