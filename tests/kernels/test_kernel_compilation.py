import json
import os
import re

import pytest
from helpers import ROOT, python

SMALLEST_SHARED_MEMORY = 101_376  # what one block may use on sm_86 and sm_89


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_without_spills(capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT)}
    kernels = json.loads(python(ROOT / "tests/support/compile_kernels.py", capability, env=environment).stdout)
    sources = [
        path
        for path in (ROOT / "fastnoisy/kernels").rglob("*.py")
        if re.search(r"    launch(_rows)?\(", path.read_text())
    ]
    assert {kernel["name"].split(".")[-2] for kernel in kernels} == {path.stem for path in sources}
    assert [kernel for kernel in kernels if kernel["stack"] or kernel["shared"] > SMALLEST_SHARED_MEMORY] == []
