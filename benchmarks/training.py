"""`fastnoisy train` beside its peers: the steady rate with decoding, and the command from start to exit.

    python -m benchmarks.training [--photos DIR] [--samples N] [--batch-size N] [--no-compile] [--tiny]

The steady rate is the second epoch's steps with the cache off, against peers.py on ready tensors. From start to exit
is two epochs of cross-entropy, against plain_loop.py with an empty compiler cache. Both sides pass the same number of
images through the backbone at a time. It prints JSON.
"""

import argparse
import json
import os
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import epoch_lines, find_or_make_photos, machine, run_module, timed_module, write_table

METHODS = ("ce", "dat", "expertnet")
_EPOCHS = 2


@dataclass(frozen=True)
class Size:
    model: str
    image_size: int
    batch_size: int
    samples: int
    peer_seconds: float

    def flags(self, batch_share: int = 1) -> list[object]:
        return ["--model", self.model, "--image-size", self.image_size, "--batch-size", self.batch_size // batch_share]


TINY = Size("small_cnn", 16, 8, 32, 0.05)
FULL = Size("resnet50", 224, 256, 25_600, 2.5) if torch.cuda.is_available() else Size("resnet50", 224, 32, 480, 10)


def run_peers(size: Size, *, compiled: bool, seconds: float | None = None) -> dict[str, Any]:
    flags = [*size.flags(), "--seconds", seconds or size.peer_seconds, *(["--compile"] if compiled else [])]
    return json.loads(run_module("benchmarks.peers", *METHODS, *flags))


def run_ours(method: str, data: Path, run: Path, size: Size) -> dict[str, Any]:
    """Time the second epoch. DAT's two streams each fill half of a pass."""
    flags = [*size.flags(2), "--clean-ratio", 1, "--dat.strict"] if method == "dat" else size.flags()
    flags += ["--method", method, "--no-pretrained", "--epochs", _EPOCHS, "--cache", "off"]
    _, command_seconds = timed_module("fastnoisy", "train", data, run, *flags)
    first, second = epoch_lines(run)
    images, summary = (
        second["backbone_images"] - first["backbone_images"],
        json.loads((run / "summary.json").read_text()),
    )
    return {
        "images_per_second": images / second["train_seconds"],
        "with_validation_and_checkpoint": images / (second["seconds"] - first["seconds"]),
        "peak_memory": second["peak_memory"],
        "first_epoch_seconds": first["train_seconds"],
        "command_seconds": command_seconds,
        **{name: summary[name] for name in ("loader", "decoder_trials", "fused", "compiled", "graphed")},
    }


def run_plain_loop(table: Path, size: Size, *, compiled: bool) -> float:
    flags = [*size.flags(), "--epochs", _EPOCHS, *(["--compile"] if compiled else [])]
    return timed_module("benchmarks.plain_loop", table, *flags)[1]


def compare(size: Size, photos: Path | None, *, compiles: bool) -> dict[str, Any]:
    variants = {"eager": False, "compiled": True} if compiles else {"eager": False}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for compiler in ("TORCHINDUCTOR", "TRITON"):  # each side's first run pays for its compiling
            os.environ[f"{compiler}_CACHE_DIR"] = str(scratch / compiler)
        table = write_table(scratch / "source", find_or_make_photos(photos, scratch), size.samples)
        _, sharding = timed_module("fastnoisy", "shard", table, scratch / "noisy", "--keep-leaks")
        run_module("fastnoisy", "shard", table, scratch / "verified", "--true-label-column", "truth", "--keep-leaks")
        data = {"ce": scratch / "noisy", "dat": scratch / "noisy", "expertnet": scratch / "verified"}
        ours = {method: run_ours(method, data[method], scratch / method, size) for method in METHODS}
        loops = {name: run_plain_loop(table, size, compiled=compiled) for name, compiled in variants.items()}
        peers = {name: run_peers(size, compiled=compiled) for name, compiled in variants.items()}
    results: dict[str, Any] = {"size": asdict(size)}
    for method, mine in ours.items():
        theirs = {name: peer[method] for name, peer in peers.items()}
        speedup = {name: mine["images_per_second"] / peer["images_per_second"] for name, peer in theirs.items()}
        results[method] = {"fastnoisy": mine, **theirs, "speedup": speedup | {"fastest": min(speedup.values())}}
    seconds = {"fastnoisy": ours["ce"]["command_seconds"], "sharding": sharding, **loops}
    results["start_to_exit"] = {"seconds": seconds, "speedup": min(loops.values()) / seconds["fastnoisy"]}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs, in place of generated ones")
    parser.add_argument("--samples", type=int, default=FULL.samples)
    parser.add_argument("--batch-size", type=int, default=FULL.batch_size)
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled peers")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    size = TINY if options.tiny else replace(FULL, samples=options.samples, batch_size=options.batch_size)
    results = compare(size, options.photos, compiles=not (options.tiny or options.no_compile))
    print(json.dumps({"machine": machine(), **results}, indent=1))


if __name__ == "__main__":
    main()
