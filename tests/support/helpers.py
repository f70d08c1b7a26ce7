import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
TINY = {
    "method": "dat",
    "model": "small_cnn",
    "pretrained": False,
    "image_size": 16,
    "epochs": 2,
    "batch_size": 16,
    "precision": "fp32",
}
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    error = (actual - expected).norm() / expected.norm().clamp(min=1e-12)
    return error.nan_to_num(torch.inf).item()  # max() would pass over a NaN


def colour_of(label):
    return (40 + 170 * (label & 1), 40 + 85 * (label & 2), 40 + 42 * (label & 4))


def picture(label, size=(24, 20), seed=0):
    """Return a smooth random picture whose mean colour gives its class away."""
    blobs = np.random.default_rng(seed).integers(-30, 31, (4, 4, 3)) + colour_of(label)
    return Image.fromarray(blobs.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def write_table(folder, rows, size=lambda number: (24 + number % 7, 20 + number % 5)):
    """Write a picture and a line of labels.csv for each (truth, given, verified, split)."""
    folder.mkdir(parents=True)
    lines = ["path,label,true_label,split"]
    for number, (truth, given, verified, split) in enumerate(rows):
        name = f"{number:04d}.{'png' if number % 5 == 0 else 'jpg'}"
        picture(truth, size(number), number).save(folder / name)
        lines.append(",".join(str(cell) for cell in (name, given, verified, split)))
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder / "labels.csv"


def noisy_rows(train=70, classes=4):
    """Sorted by class. A fifth of the given labels are wrong. Half of train is verified, some with no given one."""
    rows = []
    for split, count in (("train", train), ("val", 13), ("test", 21)):
        for number in range(count):
            truth = number * classes // count
            given = "" if number % 8 == 2 else (truth + (number % 5 == 1)) % classes
            rows.append((truth, given, truth if split != "train" or number % 2 == 0 else "", split))
    return rows


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(run):
    return load_file(run / "model.safetensors")


def python(*arguments, ranks=None, check=True, **options):
    """Run Python on the checkout, under torchrun with `ranks`."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(launcher if ranks else []), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run(command, capture_output=True, text=True, **({"env": environment} | options))
    assert not check or done.returncode == 0, done.stderr[-6000:]
    return done


def jpeg(label, seed=0):
    out = io.BytesIO()
    picture(label, seed=seed).save(out, "JPEG")
    return out.getvalue()


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=format) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def samples_of(data):
    """Return each sample's split, given label, verified label and bytes, by key."""
    from fastnoisy.shards.dataset import Dataset

    dataset = Dataset(data)
    names, labels, keys = [*dataset.classes, None], dataset.labels, dataset.keys()
    return {
        keys[n]: (split, names[labels.given[n]], names[labels.verified[n]], dataset.read(n).tobytes())
        for split in ("train", "val", "test")
        for n in dataset.split(split)
    }


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
