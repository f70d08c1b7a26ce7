"""`fastnoisy demo`: the whole pipeline on scikit-learn's digits, with no network and no GPU."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import fastnoisy
from fastnoisy.console import diverted, progress_bar, say
from fastnoisy.loading.loader import has_dali
from fastnoisy.randomness import shuffled
from fastnoisy.shards.dataset import Dataset
from fastnoisy.shards.format import FORMAT, MANIFEST
from fastnoisy.storage.ownership import Output, peek_json
from fastnoisy.storage.urls import PathLike, Place, locate
from fastnoisy.training.engines import has_deepspeed

NOISE = 0.5
VERIFIED = 0.1
_METHODS = ("ce", "dat", "expertnet", "auto")
_FOLDERS = ("data", *_METHODS, "audit")
_LONGEST_NOTE = 40
"""Characters of the latest message that fit beside the bar."""
_DIGITS = 1797
"""The images in scikit-learn's set."""


def demo(out: PathLike | None = None) -> dict[str, dict[str, Any]]:
    """Train four methods on noisy digits, and return each one's test result. auto's has the audit under `audit`.

    `out` keeps the files, and among them the audit's page.
    """
    with tempfile.TemporaryDirectory(prefix="fastnoisy-") if out is None else nullcontext(out) as place:
        folder = locate(place)
        Output(folder, "demo", _recognise).claim(_FOLDERS)
        say(f"Training {', '.join(_METHODS)} on digits, and auditing their labels.")
        with progress_bar() as bar:
            task = bar.add_task("shard", total=len(_METHODS), note="")
            with diverted(lambda message: bar.update(task, note=message[:_LONGEST_NOTE])):
                _shard_digits(folder / "data")
                results = {}
                for method in _METHODS:
                    bar.update(task, description=method)
                    results[method] = _train_and_score(folder / "data", folder / method, method)
                    bar.advance(task)
                results["auto"]["audit"] = fastnoisy.audit(folder / "data", folder / "audit", from_run=folder / "auto")
        return results


def _shard_digits(data: Place) -> None:
    if not (data / MANIFEST).is_file():
        with tempfile.TemporaryDirectory(prefix="fastnoisy-") as source:
            write_digits(Path(source))
            fastnoisy.shard(source, data, noise=f"symmetric:{NOISE}", verified_fraction=VERIFIED)


def _train_and_score(data: Place, run: Place, method: str) -> dict[str, Any]:
    engine = "deepspeed" if has_deepspeed() else "torch"
    loader = "dali" if has_dali() else "torchvision"
    summary = fastnoisy.train(data, run, recipe="demo", method=method, engine=engine, loader=loader)
    last = fastnoisy.eval(run, checkpoint="last")["accuracy"]
    return fastnoisy.eval(run) | {"last_accuracy": last, "summary": summary}


def _recognise(folder: Place) -> tuple[str, ...]:
    manifest = peek_json(folder / "data" / MANIFEST)
    if manifest.get("format") != FORMAT or manifest["classes"] != list("0123456789"):
        return ()
    keys = Dataset(folder / "data").keys()
    is_digits = len(keys) > _DIGITS / 2 and set(keys) <= _digits().keys()  # `shard` may have left copies out
    return _FOLDERS if is_digits else ()


def _digits() -> dict[str, np.ndarray]:
    """Return the images by their paths."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = {}
    for place, row in enumerate(shuffled(np.arange(len(digits.target)), "demo")):
        split = "test" if place < 360 else "val" if place < 540 else "train"
        images[f"{split}/{digits.target[row]}/{row}.png"] = (digits.images[row] * 255 / 16).astype(np.uint8)
    return images


def write_digits(folder: Path) -> None:
    for name, pixels in _digits().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)
