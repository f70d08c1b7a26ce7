import shutil

import pytest
from helpers import jpeg, write_files

from fastnoisy.serving.inputs import list_inputs

IMAGES = {"images/a.jpg": jpeg(0), "images/b.jpg": jpeg(1)}


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_predict_reads_the_images_in_an_archive(tmp_path, kind):
    shutil.make_archive(tmp_path / "photos", kind, write_files(tmp_path / "source", IMAGES))
    (archive,) = tmp_path.glob("photos.*")
    assert {item.path: item.read() for item in list_inputs(archive)} == {
        f"{archive.name}/{name}": content for name, content in IMAGES.items()
    }


@pytest.mark.parametrize(
    ("table", "labels"), [("id,breed\na,pug\nb,husky\n", ["pug", "husky"]), ("id\na\nb\n", [None, None])]
)
def test_predict_reads_a_table_of_ids(tmp_path, table, labels):
    items = list_inputs(write_files(tmp_path, IMAGES | {"test.csv": table}) / "test.csv")
    assert [(item.read(), item.given) for item in items] == list(zip(IMAGES.values(), labels, strict=True))
