import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for tests that import ONNX Runtime themselves
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the suite runs one process per core


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data, which holds `data/` and `reference/`."""
    if not os.environ.get("STAYSHARP_TEST_DATA"):
        pytest.skip("set STAYSHARP_TEST_DATA to the folder of reference data")
    return Path(os.environ["STAYSHARP_TEST_DATA"])
