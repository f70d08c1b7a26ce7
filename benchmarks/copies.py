"""How many re-encoded and resized copies `shard` finds, and how many of the source's own images it pairs.

    python -m benchmarks.copies TABLE [--originals N] [--max-side N]

The first N images of the table become the test split. Train has the others, and a copy of each kind of those N.
"""

import argparse
import csv
import json
import tempfile
from collections import Counter
from pathlib import Path

from PIL import Image

import fastnoisy
from fastnoisy.storage.files import read_json_lines

KINDS = {
    "jpeg-70": (1, "JPEG", 70),
    "jpeg-30": (1, "JPEG", 30),
    "webp-80": (1, "WEBP", 80),
    "three-quarters": (0.75, "JPEG", 75),
    "half": (0.5, "JPEG", 75),
    "enlarged": (1.5, "JPEG", 75),
}
"""The scale, the format and the quality."""


def write_source(paths: list[Path], originals: int, folder: Path) -> Path:
    rows = [(path, number % 2, "test" if number < originals else "train") for number, path in enumerate(paths)]
    for number, path in enumerate(paths[:originals]):
        image = Image.open(path).convert("RGB")
        for kind, (scale, image_format, quality) in KINDS.items():
            copy = image.resize((round(scale * image.width), round(scale * image.height)))
            copy.save(folder / f"{kind}.{number}", image_format, quality=quality)
            rows.append((f"{kind}.{number}", 0, "train"))
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    return folder / "labels.csv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--originals", type=int, default=300)
    parser.add_argument("--max-side", type=int)
    options = parser.parse_args()
    with options.table.open(newline="") as file:
        paths = [options.table.resolve().parent / row["path"] for row in csv.DictReader(file)]
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "data"
        fastnoisy.shard(write_source(paths, options.originals, Path(scratch)), data, max_side=options.max_side)
        leaks = [line["path"] for line in read_json_lines(data / "leaks.jsonl")]
        groups = [[sample["path"] for sample in line["samples"]] for line in read_json_lines(data / "duplicates.jsonl")]
    found = Counter(path.partition(".")[0] for path in leaks)
    own = set(map(str, paths))
    report = {
        "found": {kind: found[kind] / options.originals for kind in KINDS},
        "own_images_that_left_train": sorted(own.intersection(leaks)),
        "groups_of_own_images": [group for group in groups if len(own.intersection(group)) > 1],
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
