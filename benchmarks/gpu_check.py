"""Run the GPU tests and the benchmarks with the Python at hand, and write the results as JSON.

    python -m benchmarks.gpu_check [--photos DIR] [--cifar TABLE] [--out gpu-check.json] [--only PART...] [--tiny]

It needs no network. A part that needs an absent library, or data that was not named, is skipped by name. The file is
rewritten after each part.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from benchmarks.common import ROOT, machine, run_module
from fastnoisy.storage.files import write_json

_TESTS = (
    "training/test_gpu.py",
    "training/test_gpu_step.py",
    "models/test_gpu_inference.py",
    "kernels/test_resnet_kernels.py",
    "kernels/test_loss_kernels.py",
    "kernels/test_crop_kernel.py",
)
"""The files that use a GPU where there is one."""
_PRODUCT = (
    "timm",
    "torchvision",
    "pyarrow",
    "safetensors",
    "rich",
    "annotated_types",
    "pydantic",
    "simplejpeg",
    "xxhash",
    "braceexpand",
    "filelock",
    "psutil",
)


def run_tests(options: argparse.Namespace) -> dict[str, Any]:
    tiny = options.tiny
    selection = [f"tests/{name}" for name in (_TESTS[-1:] if tiny else _TESTS)]
    workers = ["-n", "8", "--maxschedchunk", "1"] if find_spec("xdist") and not tiny else []
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.xml"
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *workers, *selection]
        subprocess.run(command, cwd=ROOT, stdout=sys.stderr, env=os.environ | {"OMP_NUM_THREADS": "2"}, check=False)
        cases = list(ElementTree.parse(report).iter("testcase"))
    skipped = {case.get("name"): mark.get("message") for case in cases for mark in case.iter("skipped")}
    failed = [case.get("name") for case in cases if {"failure", "error"} & {child.tag for child in case}]
    return {"passed": len(cases) - len(skipped) - len(failed), "skipped_tests": skipped, "failed": failed}


Part = Callable[[argparse.Namespace], dict[str, Any]]


def _benchmark(module: str, *, takes_photos: bool = False, data: str | None = None) -> Part:
    """`data` is the option whose value the module needs as its argument."""

    def run(options: argparse.Namespace) -> dict[str, Any]:
        if data and getattr(options, data) is None:
            return {"skipped": f"needs --{data}"}
        arguments = [getattr(options, data)] if data else []
        arguments += ["--photos", options.photos] if takes_photos and options.photos else []
        return {"results": json.loads(run_module(module, *arguments, *(["--tiny"] if options.tiny else [])))}

    return run


_COMMAND = (*_PRODUCT, "tyro", "tensorboard")
PARTS: dict[str, tuple[Part, tuple[str, ...]]] = {
    "tests": (run_tests, ("pytest", "hypothesis", "triton", "timm")),
    "resnet": (_benchmark("kernels.resnet"), ("triton", "timm")),
    "losses": (_benchmark("kernels.losses"), ("triton",)),
    "loading": (_benchmark("benchmarks.loading", takes_photos=True), (*_PRODUCT, "webdataset")),
    "proof": (_benchmark("benchmarks.proof", data="photos"), _COMMAND),
    "training": (_benchmark("benchmarks.training", takes_photos=True), _COMMAND),
    "inference": (_benchmark("benchmarks.inference", takes_photos=True), _COMMAND),
    "cifar": (_benchmark("benchmarks.cifar", data="cifar"), _COMMAND),
}


def run_part(name: str, options: argparse.Namespace) -> dict[str, Any]:
    function, needs = PARTS[name]
    if absent := [library for library in needs if find_spec(library) is None]:
        return {"skipped": f"needs {', '.join(absent)}"}
    started = time.perf_counter()
    try:
        result = function(options)
    except (subprocess.SubprocessError, OSError) as error:
        result = {"failed": str(error), "output": getattr(error, "output", None)}
    return result | {"seconds": time.perf_counter() - started}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a source of real photos, with verified labels and a test split")
    parser.add_argument("--cifar", type=Path, help="CIFAR-10N's table: see benchmarks/cifar.py")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tiny", action="store_true", help="check the logic at tiny sizes, on a CPU too")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        if not options.tiny:
            parser.error("this Python's torch sees no GPU. Add --tiny to check the logic on the CPU.")
        os.environ["TRITON_INTERPRET"] = "1"
    results = {"machine": machine()}
    for name in options.only:
        result = results[name] = run_part(name, options)
        write_json(options.out, results)
        print(f"{name}: {result.get('skipped') or ('FAILED' if result.get('failed') else 'done')}", file=sys.stderr)
    return int(any(result.get("failed") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
