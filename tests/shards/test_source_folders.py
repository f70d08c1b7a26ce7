"""Folders as people have them are read rightly, or refused with the cause and the remedy."""

import json

import pytest
from source_trees import described, listing_of

from fastnoisy import FastnoisyError
from fastnoisy.shards.sources.questions import question_classes

PETS = "cat/1.jpg dog/2.jpg"
READ_PETS = "cat/1.jpg train cat, dog/2.jpg train dog"
BATCHES = "00000/1.jpg 00001/2.jpg"
READ_BATCHES = "00000/1.jpg train cat, 00001/2.jpg train dog"
CLUTTER = "__MACOSX/cat/1.jpg cat/.ipynb_checkpoints/1.jpg @eaDir/1.jpg cat/@eaDir/1.jpg/T.jpg $RECYCLE.BIN/1.jpg"


def sidecars(field):
    return {f"0000{n}/{n + 1}.json": json.dumps({field: pet, "url": f"u{n}"}) for n, pet in enumerate(["cat", "dog"])}


READ = {
    "clutter": (f"{PETS} {CLUTTER} cat/1.jpg:Zone.Identifier docs/README runs/best.pt", {}, READ_PETS),
    "wrappers": ("a/b/cat/1.jpg a/b/dog/2.jpg a/preview.png", {"README.md": "", "a/meta/x.txt": ""}, READ_PETS),
    "a wrapper like a split": ("test_data/cat/1.jpg test_data/dog/2.jpg", {}, READ_PETS),
    "splits in such a wrapper": (
        "train/train/a/1.jpg train/val/a/2.jpg",
        {},
        "train/a/1.jpg train a, val/a/2.jpg val a",
    ),
    "metadata of the classes": (PETS, {"metadata.csv": "name,legs\ncat,4"}, READ_PETS),
    "flat test": (
        "train/cat/1.jpg test/2.jpg",
        {"sample_submission.csv": ""},
        "test/2.jpg test -, train/cat/1.jpg train cat",
    ),
    "doubled splits": (
        "seg_train/seg_train/sea/1.jpg seg_test/seg_test/sea/2.jpg seg_pred/seg_pred/3.jpg",
        {},
        "seg_pred/seg_pred/3.jpg test -, seg_test/seg_test/sea/2.jpg test sea, seg_train/seg_train/sea/1.jpg train sea",
    ),
    "split names": (
        "training_set/cat/1.jpg Validation/images/cat/2.jpg test1/images/3.jpg",
        {},
        "Validation/images/cat/2.jpg val cat, test1/images/3.jpg test -, training_set/cat/1.jpg train cat",
    ),
    "classes like splits": (
        "bullet_train/1.jpg test_tube/2.jpg train/3.jpg",
        {},
        "bullet_train/1.jpg train bullet_train, test_tube/2.jpg train test_tube, train/3.jpg train train",
    ),
    "splits in classes": ("cat/train/1.jpg dog/test/2.jpg", {}, "cat/train/1.jpg train cat, dog/test/2.jpg test dog"),
    "unlabelled": (f"{PETS} unlabeled/3.jpg", {}, f"{READ_PETS}, unlabeled/3.jpg train -"),
    "numbered classes": (
        BATCHES,
        {"names.csv": "number,name\n1,cat\n2,dog"},
        "00000/1.jpg train 00000, 00001/2.jpg train 00001",
    ),
    "img2dataset": (
        BATCHES,
        sidecars("label") | {"00000_stats.json": "{}", "00000.parquet": "PAR1 and cut short"},
        READ_BATCHES,
    ),
    "a scraper's notes": (PETS, {"cat/1.jpg.json": '{"likes": 1}', "dog/2.jpg.json": "{}"}, READ_PETS),
    "metadata": (
        BATCHES,
        {
            "metadata.jsonl": '{"file_name": "00000/1.jpg", "label": "cat"}\n'
            '{"file_name": "00001/2.jpg", "label": "dog"}'
        },
        READ_BATCHES,
    ),
    "metadata in splits": (
        "data/train/1.jpg data/test/1.jpg",
        {f"data/{split}/metadata.csv": f"file_name,label\n1.jpg,{split}s" for split in ("train", "test")},
        "test/1.jpg test tests, train/1.jpg train trains",
    ),
    "metadata above splits": (
        "train/1.jpg validation/2.jpg",
        {"metadata.csv": "file_name,label\ntrain/1.jpg,cat\nvalidation/2.jpg,cat"},
        "train/1.jpg train cat, validation/2.jpg val cat",
    ),
    "roboflow": (
        "train/1.jpg train/2.jpg train/3.jpg valid/4.jpg",
        {
            "train/_classes.csv": "filename, Cat, Unlabeled, big dog\n1.jpg, 1, 0, 0\n2.jpg, 0, 0, 1\n3.jpg, 0, 1, 0",
            "valid/_classes.csv": "filename, Cat\n4.jpg, 1",
        },
        "train/1.jpg train Cat, train/2.jpg train big dog, train/3.jpg train -, valid/4.jpg val Cat",
    ),
    "kaggle": (
        "train/a.jpg test/b.jpg",
        {"labels.csv": "id,breed\na,pug", "sample_submission.csv": "id,pug,lab\nb,0,1"},
        "test/b.jpg test -, train/a.jpg train pug",
    ),
    "kaggle's splits": (
        "train_images/1.png test_images/1.png",
        {"train.csv": "id_code,diagnosis\n1,4", "test.csv": "id_code\n1"},
        "test_images/1.png test -, train_images/1.png train 4",
    ),
    "a table for test": (
        "Train/0/1.png Train/1/2.png Test/3.png",
        {"Test.csv": "Width,ClassId,Path\n9,1,Test/3.png"},
        "Test/3.png test 1, Train/0/1.png train 0, Train/1/2.png train 1",
    ),
    "our predictions": (PETS, {"out.csv": "path,label,probability\ncat/1.jpg,dog,0.9"}, READ_PETS),
    "a table of sizes": (PETS, {"sizes.csv": "path,width,height\ncat/1.jpg,3,4"}, READ_PETS),
    "tiny imagenet": (
        "t/train/n1/images/1.JPEG t/val/images/2.JPEG t/test/images/3.JPEG",
        {"t/val/val_annotations.txt": "2.JPEG\tn1\t0\t0\t9\t9", "t/train/n1/n1_boxes.txt": ""},
        "test/images/3.JPEG test -, train/n1/images/1.JPEG train n1, val/images/2.JPEG val n1",
    ),
}
REFUSED = {
    "img2dataset's field": (BATCHES, sidecars("kind"), "--label-column; they have: kind, url"),
    "captions": (BATCHES, {"metadata.csv": "file_name,text\n00000/1.jpg,a cat"}, "--label-column folder"),
    "two labellings": (PETS, {"labels.csv": "path,label\ncat/1.jpg,dog"}, "'cat' by its folder and 'dog' by .*labels"),
    "a list above numbers": (BATCHES, {"all.txt": "00000/1.jpg cat"}, r"may be batches, since all\.txt"),
    "two tables": (PETS, {"a.csv": "path,label\ncat/1.jpg,x", "b.csv": "path,label\ncat/1.jpg,y"}, "a.csv, b.csv"),
    "two levels": ("colour/cat/1.jpg colour/dog/1.jpg grey/cat/1.jpg", {}, "--label-column subfolder"),
    "batches": ("batch_1/1.jpg batch_2/2.jpg", {}, "look like batches"),
    "masks": ("images/1.jpg masks/1.png", {}, "'images', which is hardly"),
    "test beside classes": (f"{PETS} test/3.jpg", {}, "Move the class folders into train/"),
    "two data sets": ("raw/train/cat/1.jpg raw/test/cat/2.jpg big/train/cat/1.jpg", {}, "several data sets"),
    "splits in a split": ("train/train/a/1.jpg train/val/b/2.jpg test/a/3.jpg", {}, "split folders inside a split"),
    "yolo": ("train/images/1.jpg valid/images/2.jpg", {"train/labels/1.txt": "0 .5 .5 .1 .1"}, "YOLO"),
    "voc": ("JPEGImages/1.jpg", {"Annotations/1.xml": ""}, "Pascal VOC"),
    "coco": ("train2017/1.jpg val2017/2.jpg", {"annotations/instances_train2017.json": "{}"}, "COCO"),
    "val's list": ("train/cat/1.jpg train/dog/2.jpg val/3.jpg", {"val.txt": "3.jpg 0"}, r"val\.txt may hold"),
    "save_to_disk": ("", {"train/data-00000-of-00001.arrow": "", "train/state.json": "{}"}, "to_parquet"),
    "two zips": ("", {"train.zip": "", "test.zip": ""}, "Name one as SOURCE, or unpack"),
    "a table and a zip": ("", {"labels.csv": "id,label\n1,a", "train.zip": ""}, r"--image-root .*train\.zip"),
}


@pytest.mark.parametrize("case", READ)
def test_layouts(tmp_path, case):
    images, others, expected = READ[case]
    assert described(listing_of(tmp_path, images, others)) == expected


@pytest.mark.parametrize("case", REFUSED)
def test_unclear_trees_get_the_cause_and_the_remedy(tmp_path, case):
    images, others, message = REFUSED[case]
    with pytest.raises(FastnoisyError, match=message):
        listing_of(tmp_path, images, others)


@pytest.mark.parametrize(
    ("case", "column", "classes"),
    [
        ("img2dataset's field", "kind", ["cat", "dog"]),
        ("captions", "folder", ["00000", "00001"]),
        ("two labellings", "folder", ["cat", "dog"]),
        ("two levels", "folder", ["colour", "grey"]),
        ("two levels", "subfolder", ["cat", "dog"]),
        ("batches", "folder", ["batch_1", "batch_2"]),
        ("test beside classes", "folder", ["cat", "dog", "test"]),
        ("val's list", "folder", ["cat", "dog"]),
    ],
)
def test_the_remedies_work(tmp_path, case, column, classes):
    assert listing_of(tmp_path, *REFUSED[case][:2], given=column).classes == classes


def test_what_was_read_and_what_was_not_is_said(tmp_path, capsys):
    listing = listing_of(tmp_path, "train/cat/1.jpg val/dog/2.jpg test/3.jpg stray.jpg", {"meta/splits.txt": ""})
    assert listing.layout == "class folders in train/, val/; unlabelled images in test/"
    assert (listing.unlisted, listing.unlisted_examples) == (1, ["stray.jpg"])
    assert "Not read: meta/splits.txt" in capsys.readouterr().err


def test_the_other_fields_of_sidecars_are_kept(tmp_path):
    assert listing_of(tmp_path, BATCHES, sidecars("label")).extras.to_pydict() == {"url": ["u0", "u1"]}


def test_an_append_tells_a_class_from_a_wrapper(tmp_path):
    def classes(top, *earlier, **columns):
        images = f"{top}/monday/1.jpg {top}/dog/2.jpg"
        return listing_of(tmp_path / top, images, earlier_classes=earlier, **columns).classes

    assert classes("cat", "cat", "bird") == ["cat"]
    assert classes("crawl", "dog", "bird") == ["dog", "monday"]
    with pytest.raises(FastnoisyError, match="If 'fox' is a new class"):
        classes("fox", "cat", "bird")
    assert classes("fox", "cat", "bird", given="folder") == ["fox"]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("train/cat/1.jpg val/cat/2.jpg val/cat/3.jpg val/cats/4.jpg", "--merge cats=cat"),
        ("train/7/1.jpg test/007/2.jpg", "--merge 007=7"),
        ("train/cat/1.jpg test/unknown/2.jpg", "1 of the 1 labelled test images.*--unlabelled unknown"),
    ],
)
def test_a_class_that_train_lacks_is_questioned(tmp_path, images, message):
    listing = listing_of(tmp_path, images)
    with pytest.raises(FastnoisyError, match=message):
        question_classes(tmp_path, listing)
    question_classes(tmp_path, listing, earlier_classes=listing.classes)


def test_a_rare_class_that_train_lacks_is_only_named(tmp_path, capsys):
    question_classes(tmp_path, listing_of(tmp_path, "train/cat/1.jpg val/cat/2.jpg val/cat/3.jpg val/lynx/4.jpg"))
    assert "1 of the 3 labelled val images are in classes that train lacks ('lynx')" in capsys.readouterr().err
