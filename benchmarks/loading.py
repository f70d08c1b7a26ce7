"""Images per CPU-second of each decoder and of `fastnoisy.loader`, beside webdataset with Pillow, at 224 px.

    python -m benchmarks.loading [--photos DIR] [--tiny]

The peer stops at uint8 batches, and crops and resizes in one Pillow call. Ours also normalise. It prints JSON.
"""

import argparse
import io
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import webdataset
from PIL import Image
from torchvision.transforms import RandomResizedCrop

import fastnoisy
from benchmarks.common import find_or_make_photos, machine, write_table
from fastnoisy.distributed.devices import keep_freed_memory
from fastnoisy.distributed.world import join_world
from fastnoisy.loading.batches import Stream
from fastnoisy.loading.decoder import Pixels
from fastnoisy.loading.loader import Loader, choose_decoder, usable_decoders
from fastnoisy.loading.order import training_plans
from fastnoisy.settings import Settings
from fastnoisy.shards.dataset import Dataset

SIZE = 224
MAX_SIDE = 256


def _pillow_crop(sample: dict) -> tuple[np.ndarray, int]:
    image = Image.open(io.BytesIO(sample["jpg"]))
    top, left, height, width = RandomResizedCrop.get_params(image, (Settings.min_crop_area, 1), (3 / 4, 4 / 3))
    image = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, (left, top, left + width, top + height))
    if np.random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB")), int(sample["cls"])


def peer_epoch(data: Path, batch_size: int) -> int:
    shards = sorted(map(str, data.glob("train-*.tar")))
    batches = webdataset.WebDataset(shards, shardshuffle=100).shuffle(500).map(_pillow_crop).batched(batch_size)
    return sum(len(images) for images, _ in batches)


def our_epochs(data: Path, decoder: str, batch_size: int) -> Callable[[], int]:
    dataset, world = Dataset(data), join_world()
    pixels = Pixels((0.5,) * 3, (0.25,) * 3, torch.bfloat16, world.device)
    workers = 1 if world.device.type == "cpu" else None  # the peer has one
    loader = Loader(dataset, pixels, choose_decoder(decoder, world.device), workers)
    plans = partial(training_plans, dataset, [Stream(dataset.split("train"), batch_size)], Settings(), 0, SIZE, world)

    def epoch() -> int:
        images = sum(len(batch.images) for batch in loader.batches(plans()))
        getattr(torch, world.device.type).synchronize()
        assert loader.decoder.name == decoder
        return images

    return epoch


def public_epochs(data: Path, decoder: str, batch_size: int) -> Callable[[], int]:
    """The same work through `fastnoisy.loader`, which also looks up the labels."""
    device = join_world().device
    workers = 1 if device.type == "cpu" else None
    batches = fastnoisy.loader(data, "train", batch_size, dtype=torch.bfloat16, loader=decoder, workers=workers)

    def epoch() -> int:
        images = sum(len(batch.labels) for batch in batches)
        getattr(torch, device.type).synchronize()
        return images

    return epoch


def measure(epochs: dict[str, Callable[[], int]], rounds: int) -> dict[str, dict[str, float]]:
    """Return each contender's best rates. They take turns, so that a busy machine slows them alike."""
    best = {name: {"images_per_cpu_second": 0.0, "images_per_second": 0.0} for name in epochs}
    for _ in range(rounds):
        for name, epoch in epochs.items():
            cpu = time.process_time()
            wall = time.perf_counter()
            images = epoch()
            rates = {
                "images_per_cpu_second": images / (time.process_time() - cpu),
                "images_per_second": images / (time.perf_counter() - wall),
            }
            best[name] = {kind: max(rate, best[name][kind]) for kind, rate in rates.items()}
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs, in place of generated ones")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    samples, batch_size, rounds = (16, 8, 1) if options.tiny else (1280, 256, 2) if on_gpu else (1408, 64, 5)
    decoders = [name for name in usable_decoders(join_world().device) if on_gpu or not name.startswith("nv")]
    keep_freed_memory()  # as `train` does, and for the peer too
    torch.set_num_threads(1)  # idle OpenMP threads spin, which would count as CPU time
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        table = write_table(scratch / "source", find_or_make_photos(options.photos, scratch), samples)
        fastnoisy.shard(table, scratch / "full", keep_leaks=True)
        fastnoisy.shard(table, scratch / "small", max_side=MAX_SIDE, keep_leaks=True)
        epochs = {"webdataset + Pillow": partial(peer_epoch, scratch / "full", batch_size)}
        for decoder in decoders:
            epochs[decoder] = our_epochs(scratch / "full", decoder, batch_size)
            epochs[f"{decoder}, --max-side {MAX_SIDE}"] = our_epochs(scratch / "small", decoder, batch_size)
        epochs[f"fastnoisy.loader, {decoders[0]}"] = public_epochs(scratch / "full", decoders[0], batch_size)
        results = measure(epochs, rounds)
    for result in results.values():
        result["speedup"] = result["images_per_cpu_second"] / results["webdataset + Pillow"]["images_per_cpu_second"]
    print(json.dumps({"machine": machine(), **results}, indent=1))


if __name__ == "__main__":
    main()
