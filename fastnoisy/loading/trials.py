"""Timing the decoders on a job's first batches, each in a process of its own, so that a crash costs nothing.

python -m fastnoisy.loading.trials FOLDER DECODER      is such a process
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from fastnoisy.loading.cpu_decoder import CpuDecoder, is_jpeg
from fastnoisy.loading.decoder import Decoder, Pixels
from fastnoisy.loading.images import ImageList, Images
from fastnoisy.loading.loader import choose_decoder, disagreement
from fastnoisy.loading.order import Plan
from fastnoisy.shards.images import StoredImage

Trials = dict[str, dict[str, Any]]
"""For each decoder, its `images_per_second` or its `fault`."""

BATCHES = 4
_TIMED_SECONDS = 0.5
_PATIENCE = 300
"""Seconds, after which a decoder counts as hung. A first start on a shared file system can take minutes."""


def run_trials(names: list[str], images: Images, plans: Iterable[Plan], device: torch.device, workers: int) -> Trials:
    """The processes start together, since importing is most of their time, and then take turns."""
    with tempfile.TemporaryDirectory(prefix="fastnoisy-") as scratch, ThreadPoolExecutor(len(names)) as pool:
        _save_batches(Path(scratch), images, list(islice(plans, BATCHES)), device, workers)
        return dict(zip(names, pool.map(lambda name: _run_apart(Path(scratch), name), names), strict=True))


def fastest(trials: Trials) -> str:
    """Return the fastest decoder that passed, or the CPU's if none did."""
    rates = {name: trial["images_per_second"] for name, trial in trials.items() if "fault" not in trial}
    return max(rates, key=rates.__getitem__, default=CpuDecoder.name)


def _command(folder: Path, name: str) -> list[str]:
    return [sys.executable, "-m", "fastnoisy.loading.trials", str(folder), name]


def _run_apart(folder: Path, name: str) -> dict[str, Any]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(
            _command(folder, name), capture_output=True, text=True, errors="replace", env=environment, timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        return {"fault": f"did not finish in {_PATIENCE} s"}
    if done.returncode < 0:
        return {"fault": f"crashed with {signal.Signals(-done.returncode).name}"}
    if done.returncode:
        last_line = (done.stderr.strip() or "no message").splitlines()[-1]
        return {"fault": f"failed: {last_line:.300}"}
    return json.loads((folder / f"{name}.json").read_text())


def _save_batches(folder: Path, images: Images, plans: list[Plan], device: torch.device, workers: int) -> None:
    ids = np.concatenate([plan.ids for plan in plans])
    encoded = images.read_many(ids.tolist())
    np.savez(
        folder / "batches.npz",
        encoded=np.concatenate(encoded),
        lengths=[len(data) for data in encoded],
        widths=images.width[ids],
        heights=images.height[ids],
        rows=[len(plan.ids) for plan in plans],
        windows=np.concatenate([plan.windows for plan in plans]),
        flips=np.concatenate([plan.flips for plan in plans]),
        size=plans[0].size,
        device=str(device),
        workers=workers,
    )


def _load_batches(saved: Any) -> tuple[ImageList, list[Plan]]:
    encoded = np.split(saved["encoded"], saved["lengths"].cumsum()[:-1])
    stored = [
        StoredImage(data.tobytes(), "jpg" if is_jpeg(data) else "png", int(width), int(height))
        for data, width, height in zip(encoded, saved["widths"], saved["heights"], strict=True)
    ]
    plans = [
        Plan(
            ids,
            np.ones(len(ids), np.float32),
            (len(ids),),
            saved["windows"][ids],
            saved["flips"][ids],
            int(saved["size"]),
        )
        for ids in np.split(np.arange(len(stored)), saved["rows"].cumsum()[:-1])
    ]
    return ImageList([f"image {number} of the first batches" for number in range(len(stored))], stored), plans


def trial(folder: Path, name: str) -> dict[str, Any]:
    import torchvision  # noqa: F401 (training has it loaded too, and its own nvJPEG then serves DALI)

    saved = np.load(folder / "batches.npz", allow_pickle=False)
    images, plans = _load_batches(saved)
    device = torch.device(str(saved["device"]))
    workers = int(saved["workers"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))  # as in the loader's thread
    pixels = Pixels((0,) * 3, (1 / 255,) * 3, torch.float32, device)
    decoder = choose_decoder(name, device)(images, pixels, workers)
    reference = CpuDecoder(images, pixels, workers)
    # All first and then the comparison, which shows a decoder that overwrites a batch in use.
    for plan, batch in zip(plans, [decoder.decode(plan) for plan in plans], strict=True):
        if fault := disagreement(batch, reference.decode(plan), pixels):
            return {"fault": fault}
    if device.type == "cuda":
        _during_a_capture(lambda: [decoder.decode(plan) for plan in plans], device)
    with FileLock(folder / "turn.lock"):
        return {"images_per_second": _rate(decoder, plans)}


def _during_a_capture(work: Callable[[], object], device: torch.device) -> None:
    """Fail if `work`, in another thread, breaks the capture of a CUDA graph."""
    stream = torch.cuda.current_stream(device)
    counter = torch.zeros(1, device=device)
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_stream, initargs=(stream,)) as thread:
        thread.submit(torch.cuda.set_device, device).result()
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            counter += 1
            thread.submit(work).result()
            counter += 1


def _rate(decoder: Decoder, plans: list[Plan]) -> float:
    count = 0
    started = time.perf_counter()
    while time.perf_counter() - started < _TIMED_SECONDS:
        count += sum(len(decoder.decode(plan)) for plan in plans)
    getattr(torch, decoder.pixels.device.type).synchronize()
    return count / (time.perf_counter() - started)


def main(folder: str, name: str) -> None:
    (Path(folder) / f"{name}.json").write_text(json.dumps(trial(Path(folder), name)))


if __name__ == "__main__":
    main(*sys.argv[1:])
