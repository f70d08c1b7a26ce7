"""Tables as other tools write them, and Parquet files of images."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import jpeg, samples_of
from hypothesis import given
from hypothesis import strategies as st
from source_trees import described, images_of, listing_of

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.shards.sources import read_source
from fastnoisy.shards.sources.listing import Columns

IMAGES = "photos/a.jpg photos/b.png"
EXPECTED = "photos/a.jpg train cat, photos/b.png train dog"


def read(folder, text, images=IMAGES, name="labels.csv", **columns):
    return listing_of(folder, images, {name: text}, name, **columns)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("id,breed\na,cat\nb,dog", {}),
        ("File Name,class,note\na.jpg,cat,\nb.png,dog,", {}),
        ("photo,kind,size\na,cat,1\nb,dog,2", {"path": "Photo", "given": "kind", "image_root": "photos"}),
        (",filename,cat,dog\n0,a.jpg,1.0,0.0\n1,b.png,0.0,1.0", {}),
        ("filename,cat,dog,shop\na.jpg,TRUE,FALSE,x\nb.png,,1,y", {"given": "cat,dog"}),
        ("path,label\nC:\\Users\\me\\photos\\a.jpg,cat\nC:\\Users\\me\\photos\\b.png,dog", {}),
        ("path,label\n/kaggle/input/x/a.jpg,cat\n/kaggle/input/x/b.png,dog", {}),
        ("annotator,choice,id,image\n1,cat,7,/data/upload/3/0a1b2c3d-a.jpg\n1,dog,8,/data/upload/3/ffee0011-b.png", {}),
        (
            "choice,image\ncat,/data/local-files/?d=my%20x/photos/a.jpg\ndog,/data/local-files/?d=my%20x/photos/b.png",
            {},
        ),
        ("```csv\npath,label\nphotos/a.jpg,cat\nphotos/b.png,dog\nTotal,2\n```\n", {}),
    ],
)
def test_tables_of_other_tools(tmp_path, text, columns):
    assert described(read(tmp_path, text, **columns)) == EXPECTED


def test_a_json_array_beside_the_images_folder(tmp_path):
    tasks = [{"image": "a.jpg", "choice": "cat", "tags": [1]}, {"image": "b.png", "choice": "dog"}]
    assert described(read(tmp_path, json.dumps(tasks, indent=1), name="annotations/min.json")) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\na,cat", "could be photos/a.jpg or small/a.jpg.*--image-root"),
        ("photo,label\na,cat", "--path-column"),
        ("a.jpg 0\nb.png 1", "no header"),
        ("url,label\nhttp://example.org/c.jpg,cat", "img2dataset"),
        ("image,label\nhttp://example.org/c.jpg,cat", "img2dataset"),
        ("id,kind,shop\nb,cat,x", "kind, shop.*--label-column"),
        ("id,cat,dog,shop\nb,1,0,x", "--label-column cat,dog"),
        ("id,has_cat,is_dark\nb,0,0", "--label-column"),
        ("id,cat,dog\nb,1,0\nc,0,1\nd,#REF!,1", "line 4: the one-hot column 'cat'"),
        ("id,label\nb,dog\nc,dog.", "differ only in"),
        ("id,cat,dog\nb,1,1", "line 2 has several labels"),
        ("id,label\nb,\"['cat', 'dog']\"", "line 2.*A sample has one label"),
        ('id,label,note\nb,cat,"open\nb2,dog,', "line 2.*Close its quote"),
    ],
)
def test_unclear_tables_get_the_remedy(tmp_path, text, message):
    with pytest.raises(FastnoisyError, match=message):
        read(tmp_path, text, f"{IMAGES} small/a.jpg")


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("a.7z", "Unpack"), ("a.xlsx", "CSV UTF-8"), ("a.csv.gz", "Decompress"), ("a.npz", "PNG"), ("a.jpg", "one image")],
)
def test_unsupported_files_get_their_own_remedy(tmp_path, name, remedy):
    with pytest.raises(FastnoisyError, match=remedy):
        read(tmp_path, b"\xff\xfe", name=name)


@pytest.mark.parametrize("label", ["label", "target", "true_label"])
def test_a_binary_label_beside_flags_is_not_one_hot(tmp_path, label):
    assert read(tmp_path, f"id,{label},is_dark,is_light\na,1,0,1\nb,0,1,0").classes == ["0", "1"]


def test_a_missing_image_is_not_taken_from_another_folder(tmp_path):
    listing = read(tmp_path, "path,label\ncat/1.jpg,cat\nfox/1.jpg,fox\ndog/1.jpg,dog", "all/dog/1.jpg")
    assert listing.keys.to_pylist() == ["all/dog/1.jpg", "cat/1.jpg", "fox/1.jpg"]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ("10 -1 2 -1.0", ["2", "10"]),
        ("10 NA 2", ["2", "10"]),
        ("cat nan #N/A N/A n/a ? - Unlabeled dog", ["cat", "dog"]),
        ("-1 1", ["-1", "1"]),
        ("crack none rust", ["crack", "none", "rust"]),
        ("EU NA AS", ["AS", "EU", "NA"]),
        ("+ - x", ["+", "-", "x"]),
    ],
)
def test_markers_for_no_label(tmp_path, capsys, labels, classes):
    listing = read(tmp_path, "path,label\n" + "\n".join(f"{n}.jpg,{label}" for n, label in enumerate(labels.split())))
    assert listing.classes == classes
    assert (listing.given == -1).sum() == len(labels.split()) - len(classes)
    assert ("is read as no label" in capsys.readouterr().err) == (-1 in listing.given)


def test_a_class_of_the_data_set_is_no_marker(tmp_path):
    assert read(tmp_path, "id,label\na,-1\nb,0", earlier_classes=("-1", "0", "1")).classes == ["-1", "0"]


def test_a_tables_name_is_its_split_only_beside_training_data(tmp_path):
    assert described(read(tmp_path, "id,label\na,cat\nb,dog", name="test.csv")) == EXPECTED
    appended = read(tmp_path, "id,label\na,cat\nb,dog", name="test.csv", earlier_classes=("cat", "dog"))
    assert described(appended) == EXPECTED.replace("train", "test")


def test_images_that_no_row_names_are_counted(tmp_path):
    listing = read(tmp_path, "path,label\nphotos/a.jpg,cat", f"{IMAGES} test/deep/c.jpg far/away/d.jpg")
    assert (listing.unlisted, listing.unlisted_examples) == (2, ["photos/b.png", "test/deep/c.jpg"])


@given(numbers=st.lists(st.integers(0, 20), min_size=1, max_size=12), data=st.data())
def test_other_columns_stay_with_their_rows(tmp_path_factory, numbers, data):
    lines = [f'{n}.jpg,{n % 3},"shop\n{n}"' for n in numbers]
    listing = read(tmp_path_factory.mktemp("extras"), "\n".join(["path,label,Shop Name", *lines]), "")
    listing = listing.take(np.array(data.draw(st.permutations(range(len(set(numbers)))))))
    assert listing.extras.to_pydict() == {"Shop Name": [f"shop\n{key[:-4]}" for key in listing.keys.to_pylist()]}
    assert [listing.classes[n] for n in listing.given] == [str(int(key[:-4]) % 3) for key in listing.keys.to_pylist()]


def write_hub_file(path, images, labels, column="label"):
    features = {"image": {"_type": "Image"}, column: {"names": ["zebra", "NA", "ant"], "_type": "ClassLabel"}}
    cells = [{"bytes": image, "path": f"{number}.jpg"} for number, image in enumerate(images)]
    table = pa.table({"image": cells, column: labels, "vector": [[0.5]] * len(labels), "width": [24] * len(labels)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path, 2
    )


def test_parquet_from_the_hub(tmp_path):
    images = [jpeg(number) for number in range(5)]
    write_hub_file(tmp_path / "hub/data/train-00000-of-00001.parquet", images[:4], [2, 0, 1, 0], "labels")
    write_hub_file(tmp_path / "hub/data/test-00000-of-00001.parquet", images[4:], [-1], "labels")
    listing = read_source(tmp_path / "hub", Columns())
    assert (listing.classes, listing.given.tolist()) == (["zebra", "NA", "ant"], [-1, 2, 0, 1, 0])
    assert (listing.split.tolist(), images_of(listing)) == ([2, 0, 0, 0, 0], images[4:] + images[:4])
    assert listing.extras.slice(2, 1).to_pylist() == [{"width": "24", "image_path": "1.jpg"}]
    fastnoisy.shard(tmp_path / "hub", tmp_path / "data", workers=2, samples_per_shard=1)
    assert samples_of(tmp_path / "data")["train-00000-of-00001.parquet/000002"] == ("train", "NA", None, images[2])

    write_hub_file(tmp_path / "hub/small/train-00000-of-00001.parquet", images[:1], [0])
    with pytest.raises(FastnoisyError, match="both data and small"):
        read_source(tmp_path / "hub", Columns())


def test_parquet_with_plain_bytes_or_references(tmp_path):
    pq.write_table(pa.table({"key": ["a", "b"], "jpg": [b"A", None], "label": ["x", "y"]}), tmp_path / "0.parquet")
    assert images_of(read_source(tmp_path / "0.parquet", Columns())) == [b"A", b""]
    (tmp_path / "1.jpg").write_bytes(b"B")
    write_hub_file(tmp_path / "1.parquet", [b"A", None], [0, 1])
    assert images_of(read_source(tmp_path / "1.parquet", Columns())) == [b"B", b"A"]
