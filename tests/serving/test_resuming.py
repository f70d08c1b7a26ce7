"""`predict` and `embed` give the same rows on any number of ranks, and after an interruption."""

import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import contents, jpeg, python, write_files
from hypothesis import given
from hypothesis import strategies as st
from interrupted import BATCH, interrupt, small_batches
from runs import train

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.serving.arrivals import Arrivals
from fastnoisy.serving.results import BatchResult, from_bytes, to_bytes
from fastnoisy.storage.locks import exclusive

COUNT = 35
UNREADABLE = {3, *range(BATCH, 2 * BATCH), 34}
"""They include a whole batch."""


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    train(data, folder := tmp_path_factory.mktemp("resuming"), method="ce", epochs=2)
    return folder


@pytest.fixture(autouse=True)
def in_small_batches():
    with small_batches():
        yield


@pytest.fixture
def photos(tmp_path):
    files = {f"{n:02d}.jpg": "<html>" if n in UNREADABLE else jpeg(n % 4, n) for n in range(COUNT)}
    return write_files(tmp_path / "photos", files)


def resume(*arguments, **options):
    """Return the rows, and the batches that had to be computed."""
    with patch.object(Arrivals, "release", autospec=True, side_effect=Arrivals.release) as release:
        rows = fastnoisy.predict(*arguments, **options)
    return rows, [call.args[1].start // BATCH for call in release.call_args_list]


@pytest.mark.parametrize("name", ["out.parquet", "out.csv"])
def test_a_resumed_prediction_does_only_the_rest_and_writes_the_same_file(run, photos, tmp_path, name):
    expected = fastnoisy.predict(run, photos, out=tmp_path / "whole" / name)
    assert {number for number, row in enumerate(expected) if row["error"]} == UNREADABLE
    assert {number for number, row in enumerate(expected) if row["label"] is None} == UNREADABLE
    out = tmp_path / "resumed" / name
    interrupt(3, run, photos, out=out)
    assert not out.exists()
    assert resume(run, photos, out=out) == (expected, [3, 4])
    assert contents(out.parent) == contents(tmp_path / "whole")
    assert sorted(os.listdir(out.parent)) == [f".fastnoisy-predict-{name}.json", name]
    if name.endswith(".parquet"):
        assert pq.read_table(out).to_pylist() == expected


@pytest.mark.parametrize(
    ("change", "redone"),
    [("image", [0, 3, 4]), ("listing", [2, 3, 4]), ("weights", [0, 1, 2, 3, 4]), ("parts", [0, 1, 2, 3, 4])],
)
def test_saved_work_is_not_used_once_it_is_out_of_date(data, run, photos, tmp_path, change, redone):
    out = tmp_path / "out.parquet"
    interrupt(3, run, photos, out=out)
    if change == "image":
        (photos / "03.jpg").write_bytes(jpeg(2))
    elif change == "listing":
        (photos / "20.jpg").unlink()
    elif change == "weights":
        train(data, run := tmp_path / "other", method="ce", epochs=1)
    else:
        for part in tmp_path.glob(".*/*.arrows"):
            part.write_bytes(part.read_bytes()[:-9] + b"damaged!!")
    assert resume(run, photos, out=out) == (fastnoisy.predict(run, photos), redone)
    assert not list(tmp_path.glob("*.unfinished"))


def test_images_in_memory_are_known_by_their_pixels(run, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (3 * BATCH, 9, 9, 3), np.uint8)
    interrupt(2, run, images, out=tmp_path / "out.csv")
    images[BATCH] = 0
    assert resume(run, images, out=tmp_path / "out.csv") == (fastnoisy.predict(run, images), [1, 2])


def test_resuming_in_object_storage(run, photos, s3):
    s3.fs.put(f"{photos}/", "bucket/resuming/photos", recursive=True)
    arguments = (run, "s3://bucket/resuming/photos")
    interrupt(3, *arguments, out="s3://bucket/resuming/out/rows.parquet")
    s3.fs.pipe("bucket/resuming/photos/03.jpg", jpeg(2))
    (photos / "03.jpg").write_bytes(jpeg(2))
    assert resume(*arguments, out="s3://bucket/resuming/out/rows.parquet") == (
        fastnoisy.predict(run, photos),
        [0, 3, 4],
    )
    s3.fs.invalidate_cache()
    left = [Path(name).name for name in s3.fs.find("bucket/resuming/out")]
    assert left == [".fastnoisy-predict-rows.parquet.json", "rows.parquet"]


def test_a_second_job_on_the_same_output_is_refused(run, photos, tmp_path):
    interrupt(1, run, photos, out=tmp_path / "out.csv")
    (folder,) = tmp_path.glob("*.unfinished")
    with exclusive(folder), pytest.raises(FastnoisyError, match="Another job is writing"):
        fastnoisy.predict(run, photos, out=tmp_path / "out.csv")
    assert resume(run, photos, out=tmp_path / "out.csv")[1] == [1, 2, 3, 4]


def test_no_images_give_a_file_with_no_rows(run, tmp_path):
    assert fastnoisy.predict(run, [], out=tmp_path / "out.parquet") == []
    assert pq.read_table(tmp_path / "out.parquet").column_names[:3] == ["path", "label", "probability"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it starts ranks on the CPU")
def test_two_ranks_write_what_one_does_and_either_resumes_the_other(data, run, photos, tmp_path):
    inputs = [photos, data]
    expected = fastnoisy.predict(run, inputs, out=tmp_path / "alone.csv")
    interrupt(3, run, inputs, out=tmp_path / "from-one.parquet")
    done = python(Path(__file__).with_name("interrupted.py"), run, data, photos, tmp_path, ranks=2)
    assert f"Resuming: {3 * BATCH} of {len(expected)} images are done." in done.stderr
    assert pq.read_table(tmp_path / "from-one.parquet").to_pylist() == expected
    assert (tmp_path / "whole.csv").read_text() == (tmp_path / "alone.csv").read_text()
    assert resume(run, inputs, out=tmp_path / "from-two.parquet") == (expected, [*range(2, 9), *range(11, 18)])

    with patch.dict(os.environ, FASTNOISY_CACHE=str(tmp_path / "cache")):
        fastnoisy.embed(data, tmp_path / "alone.parquet", from_run=run)
    shared, alone = (pq.read_table(tmp_path / f"{name}.parquet").to_pydict() for name in ("features", "alone"))
    np.testing.assert_allclose(shared.pop("features"), alone.pop("features"), rtol=2e-3, atol=1e-5)  # fp16's last bit
    assert shared == alone


@given(st.lists(st.lists(st.none() | st.text(), min_size=1, max_size=4), max_size=4), st.integers(1, 5))
def test_results_survive_their_encoding(errors_of_batches, top):
    rng = np.random.default_rng(0)
    results = []
    for number, errors in enumerate(errors_of_batches):
        shape = (len(errors), top)
        labels, probabilities = rng.integers(0, 99, shape, np.int32), rng.random(shape, np.float32)
        results.append(BatchResult(number, f"stamp {number}", labels, probabilities, pa.array(errors, pa.string())))

    def plain(each):
        return (each.number, each.stamp, each.labels.tolist(), each.probabilities.tolist(), each.errors.to_pylist())

    assert list(map(plain, from_bytes(to_bytes(results)))) == list(map(plain, results))
