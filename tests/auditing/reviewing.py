"""A small data set with every kind of trouble, its features, and a review server in a thread."""

import csv
import io
import json
import threading
from contextlib import contextmanager

import numpy as np
from helpers import write_files
from PIL import Image, ImageFilter
from waitress import wasyncore

import fastnoisy
from fastnoisy.auditing.review import open_server
from fastnoisy.shards.dataset import Dataset

NAMES = ["=1+1", '</script><img src=x onerror="document.title=1">', "T-shirt; é"]
TRAIN = 240
PATHS = [f"@{n} <b>'x\",.png" for n in range(TRAIN + 30)]
TRUTH = dict(zip(PATHS, (NAMES[n % 3] for n in range(len(PATHS))), strict=True))
WRONG = {PATHS[n] for n in range(0, len(PATHS), 5)}
UNLABELLED = {PATHS[n] for n in (1, 2, 3)}
VERIFIED = {PATHS[n] for n in (20, 25, 26)}
POOR = {"blank": PATHS[6], "tiny": PATHS[7], "dark": PATHS[8], "blurred": PATHS[9]}
SIMILAR_TO_TEST = PATHS[13], PATHS[241]
SIMILAR_WITH_OTHER_LABEL = PATHS[12], PATHS[15]
SUSPECTS = {path for path in PATHS[:TRAIN] if path in WRONG} - VERIFIED


def given_label(path):
    return NAMES[(NAMES.index(TRUTH[path]) + (path in WRONG)) % 3]


def tiles(number):
    """Return a sharp picture of random tiles, or the poor one that has this number."""
    pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
    image = Image.fromarray(pixels).resize((48, 48), Image.Resampling.NEAREST)
    spoilers = {
        6: lambda: Image.new("RGB", (48, 48), "white"),
        7: lambda: Image.fromarray(pixels),
        8: lambda: image.point(lambda level: level // 10),
        9: lambda: image.filter(ImageFilter.GaussianBlur(3)),
    }
    encoded = io.BytesIO()
    spoilers.get(number, lambda: image)().save(encoded, "PNG")
    return encoded.getvalue()


def features():
    """Return a row for each of PATHS."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3, 48))[np.arange(len(PATHS)) % 3] + rng.normal(0, 0.7, (len(PATHS), 48))
    for first, second in (SIMILAR_TO_TEST, SIMILAR_WITH_OTHER_LABEL):
        rows[PATHS.index(second)] = rows[PATHS.index(first)] + 0.01
    return rows.astype(np.float32)


def make_troubled(folder):
    """Write `data`, `features.npz` and `audit` into the folder."""
    rows = [
        {
            "path": path,
            "label": "to do" if path in UNLABELLED else given_label(path),
            "true_label": TRUTH[path] if path in VERIFIED else "",
            "split": "train" if number < TRAIN else "test",
        }
        for number, path in enumerate(PATHS)
    ]
    files = {path: tiles(number) for number, path in enumerate(PATHS)}
    source = write_files(folder / "source", files | {"labels.jsonl": "\n".join(map(json.dumps, rows))})
    fastnoisy.shard(source / "labels.jsonl", folder / "data", unlabelled=["to do"], workers=1)
    np.savez(folder / "features.npz", features=features(), paths=PATHS)
    return fastnoisy.audit(folder / "data", folder / "audit", features=folder / "features.npz")


def rows_of(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def decisions_in(data):
    """Return the class, "junk" or "dropped" by path, for the decisions that are in force."""
    dataset = Dataset(data)
    names = [*dataset.classes, "junk", "dropped"]  # JUNK is -2, and ABSENT is -1
    labelling = dataset.labelling
    return {path: names[label] for path, label in zip(dataset.keys(labelling.ids), labelling.decisions, strict=True)}


@contextmanager
def serving(folder):
    """Yield the address of the review of the folder's `data` and `audit`."""
    with open_server(folder / "data", folder / "audit") as (server, _, address):
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield address
        finally:
            server.task_dispatcher.shutdown()
            server.trigger.pull_trigger(lambda: wasyncore.close_all(server._map))
            thread.join()
