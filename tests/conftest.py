import os
from pathlib import Path

import pytest
import torch
from cluster import Processes
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data and tools, which a plain clone does not have."""
    if "EF21_SHARED" not in os.environ:
        pytest.skip("EF21_SHARED does not name a folder of test data")
    return Path(os.environ["EF21_SHARED"])


@pytest.fixture
def processes(tmp_path):
    started = Processes(tmp_path)
    yield started
    started.close()
