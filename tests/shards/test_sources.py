import csv
import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from braceexpand import UnbalancedBracesError, braceexpand
from helpers import picture
from hypothesis import given, reject
from hypothesis import strategies as st

from fastnoisy import FastnoisyError
from fastnoisy.shards.sources import _count_names, read_source
from fastnoisy.shards.sources.listing import Columns

CLEAN = 'path,label,true_label,split\na.jpg,cat,,train\n"b,1.jpg",dog,cat,val\nsub/c.jpg,,dog,test\n'
ROWS = [("a.jpg", 0, "cat", None), ("b,1.jpg", 1, "dog", "cat"), ("sub/c.jpg", 2, None, "dog")]


def rows_of(source, *columns):
    listing = read_source(source, Columns(*columns))
    names = [*listing.classes, None]
    columns = zip(listing.keys.to_pylist(), listing.split, listing.given, listing.verified, strict=True)
    return [(key, split, names[given], names[verified]) for key, split, given, verified in columns]


def table(folder, text):
    (folder / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "labels.csv"


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(0).save(folder / name, "JPEG")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", ";").replace("b;1", "b,1"),
        CLEAN.replace(",", "\t").replace("b\t1", "b,1"),
        CLEAN.replace(",", ", ").replace("b, 1", "b,1"),
        "Labels, March export\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("path,label,true_label,split", "Path,LABEL,True Label, Split ").replace("val", "Validation"),
        CLEAN.replace("sub/c", ".\\sub\\c"),
        CLEAN + CLEAN,
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert rows_of(table(tmp_path, text)) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("photo,label\na,b", "no header with a `path` column"),
        ("path,labels\na,b", "Did you mean 'labels'"),
        ("path,label,Label\na,b,c", "two columns"),
        (CLEAN + "d.jpg,cat,,tset", "line 5.*Did you mean 'test'"),
        (CLEAN + "a.jpg,dog,,train", "lines 2 and 5"),
        (CLEAN + "d,e.jpg,cat,,train", "line 5 has more cells"),
        (CLEAN + '"d.jpg,cat,,train\ne.jpg,cat,,train\n', "line 5"),
        (CLEAN + ",cat,,train", "line 5 has no path"),
        (CLEAN + "d.jpg,cat\0,,train", "line 5.*control character"),
        (CLEAN + "d.jpg,Cat,,train", "letter case"),
        (CLEAN + "d.jpg,cat,NA,train", "line 5.*'NA'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("path,label\n", "no image with a label"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, text, message):
    with pytest.raises(FastnoisyError, match=message):
        rows_of(table(tmp_path, text))


def test_labels_stay_text_and_numbers_sort_as_numbers(tmp_path):
    assert read_source(table(tmp_path, "path,label\na,NA\nb,None\nc,007"), Columns()).classes == ["007", "NA", "None"]
    listing = read_source(table(tmp_path, "path,label,true_label\na,10,10.0\nb,9,\nc,,"), Columns())
    assert (listing.classes, listing.given.tolist()) == (["9", "10"], [1, 0, -1])


def test_named_columns(tmp_path):
    source = table(tmp_path, "path,original,worst\na,cat,dog\n")
    assert rows_of(source, "Worst", "original") == [("a", 0, "dog", "cat")]
    with pytest.raises(FastnoisyError, match="Did you mean 'original'"):
        rows_of(source, "worst", "orignal")


@given(names=st.lists(st.text("aé,;\t\"' |.", max_size=6), min_size=2, max_size=6), delimiter=st.sampled_from(",;\t|"))
def test_any_quoted_path_survives(tmp_path_factory, names, delimiter):
    rows, text = [(f"{number}{name}.jpg", 0, str(number), None) for number, name in enumerate(names)], io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("path", "label"), *((row[0], row[2]) for row in rows)])
    assert rows_of(table(tmp_path_factory.mktemp("table"), text.getvalue())) == rows


def test_class_folders(tmp_path):
    touch(tmp_path, "bus/a.JPG", "bus/deep/b", "train/c.jpg", "bus/._a.JPG", "bus/notes.txt", ".git/x.jpg", "x.jpg")
    os.symlink(tmp_path / "bus", tmp_path / "bus/loop")
    assert rows_of(tmp_path) == [
        ("bus/a.JPG", 0, "bus", None),
        ("bus/deep/b", 0, "bus", None),
        ("train/c.jpg", 0, "train", None),
    ]


def test_split_folders(tmp_path):
    touch(tmp_path, "Train/cat/a.jpg", "valid/dog/b.jpg", "test/cat/c.jpg", "download.tar")
    assert [row[1:3] for row in rows_of(tmp_path)] == [(0, "cat"), (2, "cat"), (1, "dog")]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a.jpg", "test/b.jpg", "labels.csv"], "no class folder.*labels.csv"),
        (["images/a.jpg", "labels.csv"], "only one class.*labels.csv"),
        (["train/cat/a.jpg", "extra/dog/b.jpg"], "mixes split folders"),
        (["a.jpg"], "no class folders"),
    ],
)
def test_unclear_folders_name_the_cause(tmp_path, names, message):
    touch(tmp_path, *names)
    with pytest.raises(FastnoisyError, match=message):
        rows_of(tmp_path)


@pytest.mark.parametrize("place", [".", "annotations"])
def test_clothing1m(tmp_path, place):
    (tmp_path / place).mkdir(exist_ok=True)
    files = {
        "category_names_eng.txt": "T-Shirt\r\nDown Coat\r\n",
        "noisy_label_kv.txt": "images/1,2.jpg 1\nimages/b.jpg 0\n\nimages/d.jpg 0",
        "clean_label_kv.txt": "images/b.jpg 1\nimages/c c.jpg 0\nimages/d.jpg 1",
        "noisy_train_key_list.txt": "images/1,2.jpg\nimages/d.jpg",
        "clean_train_key_list.txt": "images/b.jpg",
        "clean_val_key_list.txt": "images/c c.jpg",
        "clean_test_key_list.txt": "images/d.jpg",
    }
    for name, text in files.items():
        (tmp_path / place / name).write_text(text)
    assert read_source(tmp_path, Columns()).classes == ["T-Shirt", "Down Coat"]
    assert rows_of(tmp_path) == [
        ("images/1,2.jpg", 0, "Down Coat", None),
        ("images/b.jpg", 0, "T-Shirt", "Down Coat"),
        ("images/c c.jpg", 1, None, "T-Shirt"),
        ("images/d.jpg", 2, "T-Shirt", "Down Coat"),
    ]
    (tmp_path / place / "clean_label_kv.txt").write_text("images/b.jpg 1\nimages/d.jpg")
    with pytest.raises(FastnoisyError, match="line 2"):
        rows_of(tmp_path)


@pytest.mark.parametrize("name", ["labels.parquet", "labels.jsonl"])
def test_parquet_and_json_lines(tmp_path, name):
    def read(records):
        if name.endswith("jsonl"):
            (tmp_path / name).write_text("\n\n".join(json.dumps({k: v for k, v in r.items() if v}) for r in records))
        else:
            pq.write_table(pa.Table.from_pylist(records), tmp_path / name)
        return rows_of(tmp_path / name)

    assert read([{k.title(): v or None for k, v in row.items()} for row in csv.DictReader(io.StringIO(CLEAN))]) == ROWS
    numbers = [{"path": "a", "label": 13, "true_label": float("nan")}, {"path": "b", "label": 7, "true_label": 13.0}]
    assert read(numbers) == [("a", 0, "13", None), ("b", 0, "7", "13")]
    assert [row[2] for row in read([{"path": "a", "label": "13\n"}, {"path": "b", "label": "007"}])] == ["13", "007"]
    with pytest.raises(FastnoisyError, match="A sample has one label"):
        read([{"path": "a", "label": [1, 2]}])
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3])
    with pytest.raises(FastnoisyError, match=r"not valid JSON|not a whole Parquet"):
        rows_of(tmp_path / name)


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["train/Cat", "test/cat", "val/CAT", "train/dog"], ["Cat", "dog"]),
        (["train/cafe\u0301", "test/caf\u00e9", "train/ice  cream ", "test/ice cream"], ["caf\u00e9", "ice cream"]),
        (["train/A", "train/a", "test/a"], ["A", "a"]),
    ],
)
def test_spellings_of_a_class_folder(tmp_path, folders, classes):
    touch(tmp_path, *(f"{folder}/1.jpg" for folder in folders))
    assert read_source(tmp_path, Columns()).classes == classes


@pytest.mark.parametrize(
    ("record", "text", "is_ours"),
    [
        ("manifest.json", '{"format": "fastnoisy-shards"}', True),
        ("run.json", '{"format": "fastnoisy-run"}', True),
        ("audit.json", '{"issues_sha256": ""}', True),
        ("config.json", '{"fastnoisy": {}}', True),
        (".unfinished", "", True),
        ("config.json", '{"crawler": "fastnoisy"}', False),
        ("manifest.json", "[not json", False),
    ],
)
def test_our_own_folders_are_no_classes(tmp_path, record, text, is_ours):
    touch(tmp_path, "cat/1.jpg", "dog/1.jpg", "out/plots/1.png", "killed_audit/features/1.npy")
    (tmp_path / "out" / record).write_text(text)
    assert read_source(tmp_path, Columns()).classes == ["cat", "dog", "out"][: 2 if is_ours else 3]


@pytest.mark.parametrize(
    "pattern",
    ["x-{0..999999999}.tar", "{0..9999}/{0..9999}.tar", "{a,b{999999999999..0..2}}.tar", "{a,b}" * 40 + ".tar"],
)
def test_a_huge_pattern_is_refused_before_it_is_expanded(tmp_path, pattern):
    with pytest.raises(FastnoisyError, match="more tars than the limit"):
        read_source(tmp_path / pattern, Columns())


@given(pattern=st.lists(st.sampled_from(["{", "}", ",", "x", "{1..3}", "{09..0..4}", "{a..c}", "{p,q}"]), max_size=7))
def test_the_count_of_a_pattern_is_that_of_its_names(pattern):
    try:
        names = list(braceexpand("".join(pattern)))
    except UnbalancedBracesError:
        reject()
    count = _count_names("".join(pattern))
    assert count >= len(names) if "}" in names[0] else count == len(names)  # braces left over were never expanded
