"""Time the loss kernels, forward and backward, beside eager PyTorch, torch.compile and a device copy.

    python -m kernels.losses [--tiny]

It prints JSON. Without a GPU, only --tiny under TRITON_INTERPRET=1 is practical, and its times mean nothing.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fastnoisy.distributed.devices import keep_freed_memory
from fastnoisy.kernels import discrepancy_loss, expert_input
from fastnoisy.kernels.expert import expert_layer
from kernels.timing import DEVICE, microseconds

TRAFFIC = 6
"""Matrices of the logits' size that each kernel must read or write, forward and backward together."""


def forward_and_backward(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Callable[[], object]:
    upstream = torch.randn_like(function(*inputs))

    def work() -> object:
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        return torch.autograd.grad(function(*leaves), [leaf for leaf in leaves if leaf.requires_grad], upstream)

    return work


def time_losses(rows: int, classes: int, dtype: torch.dtype, *, compiled: bool, calls: int) -> list[dict[str, Any]]:
    a, b = (torch.randn(rows, classes, device=DEVICE, dtype=dtype, requires_grad=True) for _ in range(2))
    labels, copy = torch.randint(classes, (rows,), device=DEVICE), torch.empty_like(a)
    copies = (lambda: copy.copy_(a.detach()), lambda: torch.neg(a.detach(), out=copy))
    copy_time = min(microseconds(work, calls)["median"] for work in copies)
    results = []
    torch.compiler.reset()
    for kernel, inputs in ((discrepancy_loss, (a, b)), (expert_input, (a, labels))):
        versions = {"triton": partial(kernel, backend="triton"), "eager": partial(kernel, backend="torch")}
        if compiled:
            versions["compiled"] = torch.compile(versions["eager"], dynamic=False)
        times = {name: microseconds(forward_and_backward(f, *inputs), calls) for name, f in versions.items()}
        ours = times["triton"]["median"]
        results.append(
            {
                "kernel": kernel.__name__,
                "shape": [rows, classes],
                "dtype": str(dtype).removeprefix("torch."),
                "microseconds": times,
                "speedup": {name: time["median"] / ours for name, time in times.items() if name != "triton"},
                "share_of_copy_bandwidth": TRAFFIC / 2 * copy_time / ours,
            }
        )
    return results


def time_first_layer(rows: int, classes: int) -> dict[str, Any]:
    logits, labels = torch.randn(rows, classes, device=DEVICE), torch.randint(classes, (rows,), device=DEVICE)
    layer, upstream = torch.nn.Linear(2 * classes, 128, device=DEVICE), torch.randn(rows, 128, device=DEVICE)
    versions = {
        "triton": lambda: expert_layer(logits, labels, layer, "triton"),
        "unfused": lambda: layer(expert_input(logits, labels, "triton")),
    }
    times = {
        name: microseconds(lambda f=f: torch.autograd.grad(f(), list(layer.parameters()), upstream))
        for name, f in versions.items()
    }
    speedup = {"unfused": times["unfused"]["median"] / times["triton"]["median"]}
    return {"kernel": "expert_layer", "shape": [rows, classes], "microseconds": times, "speedup": speedup}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    keep_freed_memory()
    results = time_losses(256, 14, torch.float32, compiled=not tiny, calls=50)
    for dtype in (torch.float32, torch.bfloat16):
        results += time_losses(*((2, 2049) if tiny else (8192, 21_841)), dtype, compiled=not tiny, calls=2)
    print(json.dumps([*results, time_first_layer(256, 14)]))


if __name__ == "__main__":
    main()
