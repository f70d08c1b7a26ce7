"""`fastnoisy doctor`: trying out each thing that a job needs, on every rank."""

import io
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from fastnoisy.distributed.devices import compute_dtype
from fastnoisy.distributed.workers import usable_cores
from fastnoisy.distributed.world import World, join_world
from fastnoisy.errors import FastnoisyError
from fastnoisy.kernels import discrepancy_loss
from fastnoisy.loading.decoder import Pixels
from fastnoisy.loading.images import ImageList
from fastnoisy.loading.loader import choose_decoder
from fastnoisy.loading.order import centre_plan
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.images import prepare_image
from fastnoisy.storage.urls import PathLike
from fastnoisy.training.engines import choose_engine

_GRADIENT_BYTES = 100_000_000
"""About a ResNet50's."""
_COLOUR = (200, 100, 50)


def doctor(data: PathLike | None = None) -> dict[str, Any]:
    """Return {"ok": whether training can run, "checks": [...]}. Under torchrun, every rank makes this call."""
    world = join_world()
    checks: list[tuple[str, bool, Callable[[], str], str]] = [
        ("device", True, partial(_device, world), "Check the driver with nvidia-smi."),
        ("decoder torchvision", True, partial(_decoder, "torchvision", world), "Install simplejpeg again."),
        ("decoder dali", False, partial(_decoder, "dali", world), "Install the DALI wheel of your CUDA version."),
        ("engine torch", True, partial(_engine, "torch", world), "Install torch again."),
        ("engine deepspeed", False, partial(_engine, "deepspeed", world), "Install the `deepspeed` extra again."),
    ]
    if world.device.type == "cuda":
        checks += [
            ("decoder nvjpeg", False, partial(_decoder, "nvjpeg", world), "Install the torchcodec of your CUDA."),
            ("decoder nvimgcodec", False, partial(_decoder, "nvimgcodec", world), "Install the `dali` extra again."),
            ("kernels", False, partial(_kernels, world), "Install triton and a C compiler, or use --kernels torch."),
        ]
    if data is not None:
        checks.append(("data", True, partial(_data, data), "Put the data on shared storage, or at a URL."))
    if world.size > 1:
        checks.append(("all-reduce", True, partial(_all_reduce, world), "Set NCCL_DEBUG=INFO to see the cause."))
    results = []
    for name, is_needed, check, fix in checks:
        outcomes = world.collect(partial(_attempt, check, fix))
        results += [{"check": name, "rank": rank, "needed": is_needed, **found} for rank, found in enumerate(outcomes)]
    return {"ok": all(result["ok"] or not result["needed"] for result in results), "checks": results}


def _attempt(check: Callable[[], str], fix: str) -> dict[str, Any]:
    try:
        return {"ok": True, "detail": check()}
    except FastnoisyError as error:
        return {"ok": False, "detail": str(error)}
    except Exception as error:  # a broken installation can raise anything
        return {"ok": False, "detail": f"{error!r:.300}. {fix}"}


def _device(world: World) -> str:
    device = world.device
    precision = str(compute_dtype("auto", world.device)).removeprefix("torch.")
    torch.ones(1, device=device).sum().item()
    name = "no GPU; for one, install a CUDA build of torch and check nvidia-smi"
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)}, {torch.cuda.mem_get_info(device)[0] / 1e9:.0f} GB free"
    return f"{socket.gethostname()}: torch {torch.__version__}, {usable_cores()} cores, {precision}, {name}"


def _decoder(name: str, world: World) -> str:
    Image.new("RGB", (64, 48), _COLOUR).save(jpeg := io.BytesIO(), "JPEG")
    images = ImageList(["a test image"], [prepare_image(jpeg.getvalue())])
    levels = Pixels((0,) * 3, (1 / 255,) * 3, torch.float32, world.device)
    batch = choose_decoder(name, world.device)(images, levels, 1).decode(centre_plan(images, np.zeros(1, int), 1, 16))
    if (batch.mean((0, 2, 3)).cpu() - torch.tensor(_COLOUR)).abs().max() > 4:
        raise RuntimeError("it gives the wrong pixels")
    return "decodes a JPEG"


def _engine(name: str, world: World) -> str:
    choose_engine(name, world)
    return "loads"


def _kernels(world: World) -> str:
    logits = torch.randn(2, 4, 14, device=world.device)
    torch.testing.assert_close(*(discrepancy_loss(logits[0], logits[1], backend) for backend in ("triton", "torch")))
    return "Triton compiles, and agrees with PyTorch"


def _data(data: PathLike) -> str:
    dataset = Dataset(data)
    samples = np.unique(np.linspace(0, len(dataset) - 1, 32, dtype=int)).tolist()
    started = time.perf_counter()
    for sample in samples:
        dataset.read(sample)
    each = (time.perf_counter() - started) / len(samples)
    return f"{len(dataset):,} samples, fingerprint {dataset.fingerprint()[:12]}, {each * 1e3:.1f} ms for a cold read"


def _all_reduce(world: World) -> str:
    gradients = torch.zeros(_GRADIENT_BYTES // 4, device=world.device)
    times = []
    for _ in range(4):
        started = time.perf_counter()
        world.sum(gradients)[0].item()
        times.append(time.perf_counter() - started)
    traffic = 2 * (world.size - 1) / world.size * _GRADIENT_BYTES
    return f"{min(times) * 1e3:.1f} ms for {_GRADIENT_BYTES // 10**6} MB, {traffic / min(times) / 1e9:.2f} GB/s a rank"
