"""`fastnoisy doctor`: trying out each thing that a job needs, on every rank."""

import io
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

from fastnoisy.cli.speeds import decoding_speed, training_speed
from fastnoisy.distributed.devices import compute_dtype
from fastnoisy.distributed.network import GLOO_INTERFACE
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
_PATIENCE = timedelta(minutes=3)
"""For the other ranks. It allows for a slow import of torch from a shared file system."""


class _Check(NamedTuple):
    name: str
    is_needed: bool
    attempt: Callable[[], str | dict[str, Any]]
    """Returns the result's `detail`, alone or with more fields."""
    fix: str


def doctor(data: PathLike | None = None) -> dict[str, Any]:
    """Return {"ok": whether training can run, "checks": [...], "images_per_second": {"decoding", "training"}}.

    Under torchrun, every rank makes this call. The speeds are of all ranks at the slowest one's pace. They are
    measured once every needed check has passed, and decoding needs `data`.
    """
    world = join_world(_PATIENCE)
    results = _run(_basic_checks(world, data), world)
    if data is not None and world.size > 1 and _passed(results):
        results += _run([_Check("same data", True, partial(_same_data, data, world), "")], world)
    if _passed(results):
        results += _run(_speed_checks(world, data), world)
    rates = defaultdict(list)
    for result in results:
        if "images_per_second" in result:
            rates[result["check"]].append(result["images_per_second"])
    speeds = {name: world.size * min(each) for name, each in rates.items()}
    return {"ok": _passed(results), "checks": results, "images_per_second": speeds}


def _basic_checks(world: World, data: PathLike | None) -> list[_Check]:
    checks = [
        _Check("device", True, partial(_device, world), "Check the driver with nvidia-smi."),
        _Check("decoder torchvision", True, partial(_decoder, "torchvision", world), "Install simplejpeg again."),
        _Check("decoder dali", False, partial(_decoder, "dali", world), "Install the DALI wheel of your CUDA version."),
        _Check("engine torch", True, partial(_engine, "torch", world), "Install torch again."),
        _Check("engine deepspeed", False, partial(_engine, "deepspeed", world), "Install the `deepspeed` extra again."),
    ]
    if world.device.type == "cuda":
        for name, fix in (("nvjpeg", "the torchcodec of your CUDA"), ("nvimgcodec", "the `dali` extra again")):
            checks.append(_Check(f"decoder {name}", False, partial(_decoder, name, world), f"Install {fix}."))
        fix = "Install triton and a C compiler, or use --kernels torch."
        checks.append(_Check("kernels", False, partial(_kernels, world), fix))
    if data is not None:
        checks.append(_Check("data", True, partial(_data, data), "Put the data on shared storage, or at a URL."))
    if world.size > 1:
        fix = f"Set NCCL_DEBUG=INFO to see the cause. NCCL_SOCKET_IFNAME and {GLOO_INTERFACE} choose the interface."
        checks.append(_Check("network", True, partial(_network, world), fix))
        checks.append(_Check("all-reduce", True, partial(_all_reduce, world), fix))
    return checks


def _speed_checks(world: World, data: PathLike | None) -> list[_Check]:
    checks = [_Check("training", True, partial(training_speed, world), "Check that no other job uses the device.")]
    if data is not None:
        checks.insert(0, _Check("decoding", True, partial(decoding_speed, data, world), "Shard the data again."))
    return checks


def _run(checks: list[_Check], world: World) -> list[dict[str, Any]]:
    """All ranks make each check at the same time, and get all results."""
    return [
        {"check": check.name, "rank": rank, "needed": check.is_needed, **found}
        for check in checks
        for rank, found in enumerate(world.collect(partial(_attempt, check)))
    ]


def _passed(results: list[dict[str, Any]]) -> bool:
    return all(result["ok"] or not result["needed"] for result in results)


def _attempt(check: _Check) -> dict[str, Any]:
    try:
        found = check.attempt()
    except FastnoisyError as error:
        return {"ok": False, "detail": str(error)}
    except Exception as error:  # a broken installation can raise anything
        return {"ok": False, "detail": f"{error!r:.300}. {check.fix}"}
    return {"ok": True, "detail": found} if isinstance(found, str) else {"ok": True, **found}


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


def _same_data(data: PathLike, world: World) -> str:
    own = Dataset(data).fingerprint()
    if own != world.on_main(lambda: own):
        raise FastnoisyError(f"{data} is not the data set that rank 0 sees there. Give every node the same copy.")
    return "all ranks see one data set"


def _network(world: World) -> str:
    """Send a number straight to every rank. An all-reduce may only go round a ring."""
    received = torch.empty(world.size, dtype=torch.int64, device=world.device)
    dist.all_to_all_single(received, torch.full_like(received, world.rank))
    if received.tolist() != list(range(world.size)):
        raise RuntimeError("messages arrive damaged")
    interface = os.environ.get(GLOO_INTERFACE, "the host name's address")
    return f"{socket.gethostname()} reaches all {world.size} ranks, with Gloo on {interface}"


def _all_reduce(world: World) -> str:
    gradients = torch.zeros(_GRADIENT_BYTES // 4, device=world.device)
    times = []
    for _ in range(4):
        started = time.perf_counter()
        world.sum(gradients)[0].item()
        times.append(time.perf_counter() - started)
    traffic = 2 * (world.size - 1) / world.size * _GRADIENT_BYTES
    return f"{min(times) * 1e3:.1f} ms for {_GRADIENT_BYTES // 10**6} MB, {traffic / min(times) / 1e9:.2f} GB/s a rank"
