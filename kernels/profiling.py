"""Where a step's time goes on the device: by kind of kernel, and in the gaps between kernels."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernels.timing import DEVICE

_KINDS = {
    "fused 1x1 convolution": r"^_matmul",
    "BatchNorm statistics": r"^_(column_sums|add_up|coefficients|gradients|output_sums|fold)",
    "other Triton (BatchNorm passes, pool, compiled)": r"^(_|triton_)",
    "convolution, weight gradient": r"wgrad",
    "convolution, input gradient": r"dgrad",
    "layout change": r"nchwToNhwc|nhwcToNchw|nhwcAddPadding|tensorTransform",
    "convolution": r"fprop|convol|conv2d",
    "matrix product": r"gemm|gemv|nvjet|splitK|aten::(add)?mm",
    "optimizer": r"adam|sgd",
    "BatchNorm": r"batch_?norm|bn_",
    "copy, cast or fill": r"copy|memcpy|memset|fill|multi_tensor_apply",
}
"""The first pattern that a kernel's name has decides."""
_LISTED = 12


class Span(NamedTuple):
    """Times are in microseconds."""

    start: float
    end: float
    name: str


def kind_of(name: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name, re.IGNORECASE)), "other")


def summarise(spans: Sequence[Span], steps: int) -> dict[str, Any]:
    """Return milliseconds and launches for one step. A gap is named for the kernel that ends it."""
    kinds, launches, kernels, gaps = Counter(), Counter(), Counter(), Counter()
    busy_until = min(spans).start
    for start, end, name in sorted(spans):
        kinds[kind_of(name)] += end - start
        launches[kind_of(name)] += 1
        kernels[name] += end - start
        gaps[name] += max(start - busy_until, 0)
        busy_until = max(busy_until, end)

    def longest(times: Counter[str]) -> dict[str, float]:
        return {name[:160]: time / steps / 1e3 for name, time in times.most_common(_LISTED) if time}

    return {
        "step_ms": (busy_until - min(spans).start) / steps / 1e3,
        "idle_ms": gaps.total() / steps / 1e3,
        "kinds": {kind: {"ms": ms, "launches": launches[kind] / steps} for kind, ms in longest(kinds).items()},
        "longest_kernels_ms": longest(kernels),
        "idle_before_ms": longest(gaps),
    }


def profile(step: Callable[[], None], steps: int) -> dict[str, Any]:
    """Without a GPU, torch's outermost operators stand in for kernels."""
    with torch.profiler.profile() as profiler:
        for _ in range(steps):
            step()
        getattr(torch, DEVICE.type).synchronize()

    def is_kernel(event: Any) -> bool:
        if DEVICE.type == "cuda":
            return event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        return event.name.startswith("aten::") and not getattr(event.cpu_parent, "name", "").startswith("aten::")

    events = filter(is_kernel, profiler.events())
    return summarise([Span(event.time_range.start, event.time_range.end, event.name) for event in events], steps)
