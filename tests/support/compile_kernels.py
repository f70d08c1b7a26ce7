"""Compile every kernel for a GPU that need not be there, and print each one's registers and stack as JSON.

It calls the real operators, with launches turned into compilations, so the kernels are specialised as in a run.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import timm
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fastnoisy.kernels.crop_triton import crop_batch, layout_of
from fastnoisy.kernels.discrepancy_triton import discrepancy
from fastnoisy.kernels.expert_layer_triton import FusedFirstLayer
from fastnoisy.kernels.expert_triton import softmax_one_hot
from fastnoisy.models.fused_resnet import fused_features


def exercise():
    for shape, dtype in [
        ((256, 14), torch.float32),
        ((99, 2000), torch.float16),
        ((2, 21_841), torch.bfloat16),
        ((2, 30_001), torch.bfloat16),
        ((2, 100_000), torch.float32),
    ]:
        z = torch.zeros(shape, dtype=dtype, requires_grad=True)
        discrepancy(z, z, None)[0].backward()
        softmax_one_hot(z, torch.zeros(len(z), dtype=torch.long))[0].sum().backward()
    for classes in (2, 14, 32):
        layer, labels = torch.nn.Linear(2 * classes, 128), torch.zeros(9, dtype=torch.int32)
        FusedFirstLayer.apply(torch.zeros(9, classes), labels, layer.weight, layer.bias).sum().backward()
    image, factors = torch.zeros(3, 8, 8, dtype=torch.uint8), torch.ones(3)
    crop_batch(layout_of([image]), np.array([[0, 0, 8, 8]]), np.array([True]), 224, factors, factors, torch.bfloat16)
    for name in ("resnet50", "resnet18"):
        fused_features(timm.create_model(name), torch.zeros(2, 3, 32, 32, dtype=torch.bfloat16)).sum().backward()


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"registers": registers, "stack": stack, "shared": kernel.metadata.shared}


def main(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    compiled, run = {}, JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = (f"{self.fn.__module__}.{self.fn.__name__}", kernel)

    JITFunction.run = compile_only
    exercise()
    print(json.dumps([{"name": name, **resources(kernel)} for name, kernel in compiled.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
