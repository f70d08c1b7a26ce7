import os

import pytest
import torch
from helpers import noisy_rows, write_table
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A data set of 4 classes: 70 training samples in 2 shards, 13 for val and 21 for test."""
    for library in ("webdataset", "pydantic"):
        pytest.importorskip(library)
    import fastnoisy

    folder = tmp_path_factory.mktemp("shared")
    fastnoisy.shard(write_table(folder / "source", noisy_rows()), folder / "data", samples_per_shard=40)
    return folder / "data"
