"""Each public data set's layout, in miniature."""

import gzip
import io
import os
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, jpeg, samples_of, write_files, write_tar
from PIL import Image

import fastnoisy
from fastnoisy import FastnoisyError

A, B, C = (jpeg(number) for number in range(3))
PIXELS = np.random.default_rng(0).integers(256, size=(6, 3072), dtype=np.uint8)


def shard(folder, files, **options):
    fastnoisy.shard(write_files(folder / "source", files), folder / "data", **options)
    return samples_of(folder / "data")


def decoded(sample):
    return np.asarray(Image.open(io.BytesIO(sample[3])))


def test_clothing1m_from_its_tars(tmp_path):
    write_tar(tmp_path / "source/images/0.tar", {"0/00/1,2.jpg": A, "0/00/unlisted.jpg": C})
    write_tar(tmp_path / "source/images/1.tar", {"./1/b.jpg": B})
    files = {
        "category_names_eng.txt": "Shirt\nDress",
        "noisy_label_kv.txt": "images/0/00/1,2.jpg 0\nimages/1/b.jpg 1\nimages/gone.jpg 1",
        "noisy_train_key_list.txt": "images/0/00/1,2.jpg\nimages/1/b.jpg\nimages/gone.jpg",
    }
    assert shard(tmp_path, files) == {
        "images/0/00/1,2.jpg": ("train", "Shirt", None, A),
        "images/1/b.jpg": ("train", "Dress", None, B),
    }


def test_webvision(tmp_path):
    files = {
        "google/q1/a.jpg": A,
        "flickr/q2/b.jpg": B,
        "val_images_256/v.jpg": C,
        "info/synsets.txt": "n1 tench\nn2 hen",
    }
    files |= {"info/train_filelist_google.txt": "google/q1/a.jpg 0\n" * 2, "info/val_filelist.txt": "v.jpg 1"}
    with pytest.raises(FastnoisyError, match=r"flickr\.txt, line 3"):
        shard(tmp_path, files | {"info/train_filelist_flickr.txt": "flickr/q2/b.jpg 1\n\nflickr/q2/c.jpg\n"})
    assert shard(tmp_path, {"info/train_filelist_flickr.txt": "flickr/q2/b.jpg 1"}) == {
        "google/q1/a.jpg": ("train", "n1 tench", None, A),
        "flickr/q2/b.jpg": ("train", "n2 hen", None, B),
        "val_images_256/v.jpg": ("val", None, "n2 hen", C),
    }


def test_webvision_2(tmp_path):
    files = {"google_images_resized/q1/a.jpg": A, "val_images_resized/v.jpg": C, "info/synsets.txt": "tench\nhen"}
    files["info/train_filelist_all.txt"] = "google_images_resized/q1/a.jpg 0"
    with pytest.raises(FastnoisyError, match=r"val_images_resized, and no labels for it.*val_filelist\.txt"):
        shard(tmp_path, files)
    samples = shard(tmp_path, {"val_filelist.txt": "v.jpg 1"})
    assert samples["val_images_resized/v.jpg"] == ("val", None, "hen", C)


def test_controlled_noisy_web_labels(tmp_path):
    files = {
        "all_images/a.jpg": A,
        "all_images/b.jpg": B,
        "validation/1/v.JPEG": C,
        "split/clean_validation": "v.JPEG 1",
    }
    files |= {"split/red_noise_nl_0.1": "a.jpg 0", "split/red_noise_nl_0.5": "b.jpg 0"}
    with pytest.raises(FastnoisyError, match=r"--label-column: red_noise_nl_0\.1, red"):
        shard(tmp_path, files)
    assert shard(tmp_path, files, label_column="red_noise_nl_0.5") == {
        "all_images/b.jpg": ("train", "0", None, B),
        "validation/1/v.JPEG": ("test", None, "1", C),
    }


def test_food101n(tmp_path):
    files = {"images/pie/a.jpg": A, "images/pie/b.jpg": B, "images/pho/c.jpg": C, "images/pho/d.jpg": jpeg(4)}
    files["meta/imagelist.tsv"] = "class_name/key\npie/a.jpg\npie/b.jpg\npho/c.jpg\npho/d.jpg\n"
    files["meta/verified_train.tsv"] = "class_name/key\tverification_label\npie/b.jpg\t1\npho/d.jpg\t0\n"
    files["meta/verified_val.tsv"] = "class_name/key\tverification_label\npho/c.jpg\t1\n"
    assert shard(tmp_path, files) == {
        "images/pie/a.jpg": ("train", "pie", None, A),
        "images/pie/b.jpg": ("train", "pie", "pie", B),
        "images/pho/c.jpg": ("val", "pho", "pho", C),
    }


def test_animal10n(tmp_path):
    assert shard(tmp_path, {"training/0_img_1.jpg": A, "training/.DS_Store": "", "testing/9_img_2.jpg": B}) == {
        "training/0_img_1.jpg": ("train", "cat", None, A),
        "testing/9_img_2.jpg": ("test", None, "guinea pig", B),
    }


def mnist_files():
    def idx(array):
        return gzip.compress(struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes())

    images, labels = PIXELS[:3, :20].reshape(3, 4, 5), np.array([7, 2, 2], np.uint8)
    return {
        f"{prefix}-{kind}-ubyte.gz": idx(array[part])
        for prefix, part in (("train", slice(2)), ("t10k", slice(2, 3)))
        for kind, array in (("images-idx3", images), ("labels-idx1", labels))
    }


def test_mnist(tmp_path):
    files = mnist_files()
    with pytest.raises(FastnoisyError, match="not a whole IDX"):
        shard(tmp_path, files | {"t10k-images-idx3-ubyte.gz": files["t10k-images-idx3-ubyte.gz"][:-9]})
    samples = shard(tmp_path, files)
    assert [samples[key][:3] for key in ("train/00000", "test/00000")] == [("train", "7", None), ("test", "2", "2")]
    assert (decoded(samples["test/00000"]).ravel() == PIXELS[2, :20]).all()


def cifar10_files():
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    files = {name: {"data": PIXELS[n : n + 1], "labels": [n % 2]} for n, name in enumerate(names)}
    files["batches.meta"] = {"label_names": ["plane", "car"]}
    return {f"cifar-10-batches-py/{name}": pickle.dumps(value, 2) for name, value in files.items()}


def test_cifar10_with_human_labels(tmp_path):
    human = io.BytesIO()
    torch.save({"clean_label": np.arange(5) % 2, "worse_label": np.ones(5, np.int64)}, human)
    samples = shard(tmp_path, cifar10_files() | {"CIFAR-10_human.pt": human.getvalue()}, label_column="worst")
    assert [samples[key][:3] for key in ("train/00000", "test/00000")] == [
        ("train", "car", None),
        ("test", None, "car"),
    ]
    assert (decoded(samples["train/00003"]).transpose(2, 0, 1).ravel() == PIXELS[3]).all()
    assert fastnoisy.inspect(tmp_path / "data")["oracle_noise"]["rate"] == 0.6


def test_cifar100_binary(tmp_path):
    files = {"train.bin": b"\x09\x01" + PIXELS[0].tobytes(), "test.bin": b"\x09\x00" + PIXELS[1].tobytes()}
    samples = shard(tmp_path, files | {"fine_label_names.txt": "apple\ntrain\n"})
    assert samples["train/00000"][:3] == ("train", "train", None)
    assert (decoded(samples["test/00000"]).transpose(2, 0, 1).ravel() == PIXELS[1]).all()


@pytest.mark.parametrize("name", ["cifar-10-batches-py/test_batch", "CIFAR-10_human.pt"])
def test_a_pickle_cannot_run_code(tmp_path, name):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(FastnoisyError, match=r"could run code|more than arrays"):
        shard(tmp_path, cifar10_files() | {name: pickle.dumps(Trap(), 2)}, label_column="worst")
    assert not (tmp_path / "ran").exists()


def test_the_preparation_script_checks_its_downloads(tmp_path):
    write_files(tmp_path / "raw", mnist_files())
    command = [sys.executable, ROOT / "shards/prepare.py", "mnist", tmp_path / "raw", tmp_path / "data"]
    done = subprocess.run([*command, "--noise", "pair:1"], capture_output=True, text=True)
    assert (done.returncode, "is not the published file" in done.stderr) == (1, True)
    command[2:4] = "animal10n", write_files(tmp_path / "animals", {"training/0_a.jpg": A, "testing/1_b.jpg": B})
    subprocess.check_call([*command, "--noise", "pair:1"])
    assert samples_of(tmp_path / "data")["training/0_a.jpg"][1] == "lynx"
