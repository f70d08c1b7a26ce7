import shutil

import pytest
from reviewing import make_troubled


@pytest.fixture(scope="session")
def troubled(tmp_path_factory):
    """A folder with `source`, `data`, `features.npz` and `audit`, which no test may change."""
    folder = tmp_path_factory.mktemp("troubled")
    make_troubled(folder)
    return folder


@pytest.fixture
def workplace(troubled, tmp_path):
    """A folder with copies of `data` and `audit`."""
    for name in ("data", "audit"):
        shutil.copytree(troubled / name, tmp_path / name)
    return tmp_path
