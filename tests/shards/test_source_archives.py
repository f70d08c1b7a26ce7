"""An archive reads as the folder that it would unpack to, within limits, and nothing is written for its members."""

import io
import pickle
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from helpers import jpeg, samples_of, write_tar
from hypothesis import given
from hypothesis import strategies as st
from source_trees import described, files_of, images_of
from test_source_folders import READ

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.shards.images import UnusableImageError
from fastnoisy.shards.sources import read_source, spool
from fastnoisy.shards.sources.listing import Columns

PETS = {"cat/1.jpg": jpeg(0), "dog/2.jpg": jpeg(1)}


def pack(path, files):
    files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif path.suffix == ".zst":
        path.write_bytes(pa.compress(write_tar(path, files).read_bytes(), "zstd", asbytes=True))
    else:
        with tarfile.open(path, f"w:{path.suffix[1:]}") as tar:
            for name, content in files.items():
                info = tarfile.TarInfo(name)
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
@pytest.mark.parametrize("case", READ)
def test_every_layout_reads_alike_in_an_archive(tmp_path, case, name):
    images, others, expected = READ[case]
    listing = read_source(pack(tmp_path / name, files_of(images, others)), Columns())
    assert described(listing).replace(f"{name}/", "") == expected  # WebDataset's keys start with their tar
    for key, image in zip(listing.keys.to_pylist(), images_of(listing), strict=True):
        assert image.decode().endswith(key.removeprefix(f"{name}/"))


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz", "a.tar.zst"])
def test_each_kind_is_sharded_by_several_workers(tmp_path, name):
    files = {f"./pets/{number % 2}/{number}.jpg": jpeg(number, number) for number in range(4)}
    fastnoisy.shard(pack(tmp_path / name, files), tmp_path / "data", workers=2, samples_per_shard=1)
    assert {f"./pets/{key}": sample[3] for key, sample in samples_of(tmp_path / "data").items()} == files


def test_a_table_in_an_archive_and_an_archive_beside_a_table(tmp_path):
    archive = pack(tmp_path / "a.zip", PETS | {"other.csv": "id,label\n1,x"})
    assert described(read_source(archive / "other.csv", Columns())) == "cat/1.jpg train x"
    (tmp_path / "labels.csv").write_text("id,label\n2,y")
    listing = read_source(tmp_path / "labels.csv", Columns(image_root="a.zip"))
    assert images_of(pickle.loads(pickle.dumps(listing))) == [PETS["dog/2.jpg"]]  # as a spawned worker gets it


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_no_path_leads_out(tmp_path, name):
    (tmp_path / "in").mkdir()
    (tmp_path / "outside.jpg").write_bytes(jpeg(2))
    table = f"path,label\ncat/1.jpg,cat\ndog/2.jpg,dog\n../../outside.jpg,cat\n{tmp_path}/outside.jpg,cat"
    archive = pack(tmp_path / "in" / name, PETS | {"../escaped.jpg": jpeg(3), "labels.csv": table})
    assert fastnoisy.shard(archive, tmp_path / "data")["quarantined"] == 3
    assert samples_of(tmp_path / "data").keys() == PETS.keys()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "in", "outside.jpg"]


def test_links_reach_only_the_tars_own_members(tmp_path):
    (tmp_path / "outside.jpg").write_bytes(jpeg(2))
    with tarfile.open(pack(tmp_path / "a.tar", PETS), "a") as tar:
        for name, target in (("cat/3.jpg", "../dog/2.jpg"), ("cat/4.jpg", str(tmp_path / "outside.jpg"))):
            link = tarfile.TarInfo(name)
            link.type = tarfile.SYMTYPE
            link.linkname = target
            tar.addfile(link)
    assert images_of(read_source(tmp_path / "a.tar", Columns()))[1:3] == [PETS["dog/2.jpg"], b""]


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_the_limit_on_unpacked_size(tmp_path, monkeypatch, name):
    monkeypatch.setattr(spool, "ALWAYS_ALLOWED_BYTES", 2**20)
    with pytest.raises(FastnoisyError, match="more than 200 times its size"):
        read_source(pack(tmp_path / name, {"cat/1.jpg": bytes(2**22)}), Columns())


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "a.tar.xz", "a.tar.zst"])
def test_a_cut_archive_is_refused(tmp_path, name):
    archive = pack(tmp_path / name, PETS)
    archive.write_bytes(archive.read_bytes()[:-40])
    with pytest.raises(FastnoisyError, match="Download it again"):
        read_source(archive, Columns())


def test_an_archive_in_an_archive_is_named(tmp_path):
    with pytest.raises(FastnoisyError, match="an archive in an archive"):
        read_source(pack(tmp_path / "a.zip", {"b.zip": pack(tmp_path / "b.zip", PETS).read_bytes()}), Columns())


def test_utf8_names_that_a_zip_does_not_declare(tmp_path):
    archive = pack(tmp_path / "a.zip", {"cafXX/1.jpg": "", "tea\\2.jpg": ""})
    archive.write_bytes(archive.read_bytes().replace(b"XX", "é".encode()))
    assert read_source(archive, Columns()).classes == ["café", "tea"]


@given(place=st.integers(0, 10_000), value=st.integers(0, 255))
def test_a_damaged_zip_never_gives_wrong_bytes(tmp_path_factory, place, value):
    archive = pack(tmp_path_factory.mktemp("zip") / "a.zip", {"cat/1.jpg": "cat" * 9, "dog/2.jpg": "dog" * 9})
    content = bytearray(archive.read_bytes())
    content[place % len(content)] = value
    archive.write_bytes(content)
    try:
        assert set(images_of(read_source(archive, Columns()))) <= {b"cat" * 9, b"dog" * 9}
    except (FastnoisyError, UnusableImageError) as error:
        assert str(error)


@pytest.mark.parametrize("name", ["a.zip", "a.tar.zst"])
def test_an_archive_is_not_held_in_memory(tmp_path, name):
    noise = np.random.default_rng(0).bytes
    archive = pack(tmp_path / name, {f"{number % 2}/{number}.jpg": noise(2**18) for number in range(40)})
    tracemalloc.start()
    read_source(archive, Columns())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < archive.stat().st_size / 3
