"""Data sets that grow, with images that can be told from their copies, and the smallest runs on them."""

import csv
import io

import micro_model  # noqa: F401
import numpy as np
from helpers import colour_of, write_files
from PIL import Image

import fastnoisy

MICRO = {
    "method": "ce",
    "model": "micro_cnn",
    "pretrained": False,
    "epochs": 1,
    "batch_size": 8,
    "lr": 0.1,
    "precision": "fp32",
}


def photo(seed, look=None, *, resaved=False):
    """Return a JPEG whose colour shows the class `look`, by default `seed % 3`. A resaved one is a smaller copy."""
    colour = colour_of(seed % 3 if look is None else look)
    blobs = np.random.default_rng(seed).integers(-38, 39, (6, 6, 1)) + colour
    image = Image.fromarray(blobs.astype(np.uint8)).resize((48, 40), Image.Resampling.BICUBIC)
    out = io.BytesIO()
    (image.resize((42, 35)) if resaved else image).save(out, "JPEG", quality=75 if resaved else 92)
    return out.getvalue()


def photos(seeds, split="train", *, verified=False, resaved=False):
    """Return rightly labelled samples for `add`."""
    return [(photo(seed, resaved=resaved), seed % 3, seed % 3 if verified else "", split) for seed in seeds]


def write_csv(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def add(folder, name, samples, columns=(), **options):
    """Add (bytes, label, true label, split, *columns) to FOLDER/data, under the keys NAME/NUMBER.jpg."""
    files = {f"{name}/{number}.jpg": sample[0] for number, sample in enumerate(samples)}
    rows = [(key, *sample[1:]) for key, sample in zip(files, samples, strict=True)]
    table = write_csv(
        write_files(folder, files) / f"{name}.csv", ("path", "label", "true_label", "split", *columns), rows
    )
    fastnoisy.shard(table, folder / "data", append=(folder / "data").exists(), workers=1, **options)
    return folder / "data"


def review(data, decisions):
    """Apply {key: class, or None to drop}."""
    rows = [(key, "drop" if label is None else "relabel", label) for key, label in decisions.items()]
    return fastnoisy.relabel(data, write_csv(data.parent / "decisions.csv", ("path", "action", "label"), rows))


def train(data, run, **options):
    return fastnoisy.train(data, run, **MICRO | options)
