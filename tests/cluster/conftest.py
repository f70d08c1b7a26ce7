import os
import sys
from pathlib import Path

import pytest
from helpers import ROOT


@pytest.fixture(scope="session")
def job_variables():
    """The environment of a node with one rank. Asking for it skips a test that run.sh did not start."""
    if os.environ.get("FASTNOISY_TEST_NAMESPACES") != "yes":
        pytest.skip("run it with `make test-cluster`")
    return {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests/support:{ROOT}/tests/cluster",
        "LAUNCHERS": str(ROOT / "launchers"),
        "NPROC": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
