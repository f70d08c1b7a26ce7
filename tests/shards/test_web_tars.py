import gzip
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import jpeg, samples_of, write_files, write_tar

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.shards.sources.archives import list_archive

A, B, C = (jpeg(number) for number in range(3))


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_names_and_labels_of_the_web(tmp_path, format):
    stems = {"a.b.1": "NA", "a.b.2": "None", "x, y é": "007", "n" * 150: "13\n", "../../escape": "NA", "/root": "NA"}
    members = {"__MACOSX/._a.jpg": b"junk", "._x.jpg": b"junk", ".DS_Store": b"junk", "k.input.png": C, "k.cls": b"13"}
    members |= {f"{stem}.JPG": jpeg(0, n) for n, stem in enumerate(stems)}
    members |= {f"{stem}.cls": label.encode() for stem, label in stems.items()}
    source = write_tar(tmp_path / "deep/er/web.tar", members, format)
    assert fastnoisy.shard(source, tmp_path / "data")["quarantined"] == 0
    expected = {f"web.tar/{s}.JPG": ("train", label.strip(), None, members[f"{s}.JPG"]) for s, label in stems.items()}
    assert samples_of(tmp_path / "data") == expected | {"web.tar/k.input.png": ("train", "13", None, C)}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "deep"]


def test_brace_patterns_and_splits_from_names(tmp_path):
    for name, image, label in (("train-08", A, b"0"), ("train-09", B, b"1"), ("validation-08", C, b"1")):
        write_tar(tmp_path / f"in/x-{name}.tar", {"0.jpg": image, "0.cls": label})
    fastnoisy.shard(tmp_path / "in/x-{train-{08..09},validation-08}.tar", tmp_path / "a")
    fastnoisy.shard(tmp_path / "in", tmp_path / "b")
    assert samples_of(tmp_path / "a") == samples_of(tmp_path / "b")
    assert samples_of(tmp_path / "a")["x-validation-08.tar/0.jpg"] == ("val", "1", None, C)
    with pytest.raises(FastnoisyError, match=r"x-train-10\.tar does not exist"):
        fastnoisy.shard(tmp_path / "in/x-train-{08..10}.tar", tmp_path / "c")


def test_img2dataset(tmp_path):
    members = {"3.jpg": jpeg(3), "3.json": b"{broken"}
    for number, (image, fields) in enumerate([(A, {"Kind": "hat"}), (B, {"Kind": 7, "true_label": "hat"})]):
        members |= {f"{number}.jpg": image, f"{number}.json": json.dumps(fields).encode(), f"{number}.txt": b"caption"}
    source = write_tar(tmp_path / "in/00000.tar", members).parent
    pq.write_table(pa.table({"key": ["0", "4"], "status": ["success", "failed_to_download"]}), source / "00000.parquet")
    write_files(source, {"00000_stats.json": "{}", "urls.csv": "url"} | {f"slurm-{n}.out": "" for n in range(20)})
    with pytest.raises(FastnoisyError, match="Did you mean 'kind'"):
        fastnoisy.shard(source, tmp_path / "data", label_column="kin")
    reasons = [
        line["reason"]
        for line in fastnoisy.shard(source, tmp_path / "data", label_column="kind")["quarantine_examples"]
    ]
    assert [reason[:30] for reason in reasons] == [
        "its metadata is not valid JSON",
        "img2dataset: failed_to_downloa",
    ]
    assert samples_of(tmp_path / "data") == {
        "00000.tar/0.jpg": ("train", "hat", None, A),
        "00000.tar/1.jpg": ("train", "7", "hat", B),
    }


@pytest.mark.parametrize("past_boundary", [0, 100, 700])
def test_a_cut_tar_is_reported_and_its_whole_samples_are_kept(tmp_path, capsys, past_boundary):
    members = {"0.jpg": A, "0.cls": b"0", "1.jpg": B, "1.cls": b"1", "2.jpg": C, "2.cls": b"0"}
    source = write_tar(tmp_path / "cut.tar", members)
    with tarfile.open(source) as tar:
        boundary = tar.getmember("2.jpg").offset
    source.write_bytes(source.read_bytes()[: boundary + past_boundary])
    (line,) = fastnoisy.shard(source, tmp_path / "data")["quarantine_examples"]
    assert (line["path"], f"after byte {boundary}" in line["reason"]) == ("cut.tar", True)
    assert "cut short" in capsys.readouterr().err
    assert [sample[3] for _, sample in sorted(samples_of(tmp_path / "data").items())] == [A, B]


def test_unusable_tars_name_the_cause(tmp_path):
    source = write_tar(tmp_path / "a.tar", {"0.jpg": A, "0.json": b'{"caption": "a hat"}'})
    with pytest.raises(FastnoisyError, match=r"--label-column; they have: caption"):
        fastnoisy.shard(source, tmp_path / "data")
    source.write_bytes(gzip.compress(source.read_bytes()))
    with pytest.raises(FastnoisyError, match="is compressed"):
        list_archive(source)


def test_compressed_and_plain_tars_together(tmp_path):
    for number, image in enumerate((A, B, C)):
        plain = write_tar(tmp_path / f"in/{number}.tar", {"0.jpg": image, "0.cls": b"%d" % number})
        if number:
            plain.with_suffix(".tar.gz").write_bytes(gzip.compress(plain.read_bytes()))
            plain.unlink()
    fastnoisy.shard(tmp_path / "in", tmp_path / "data", workers=2, samples_per_shard=1)
    assert [sample[1::2] for _, sample in sorted(samples_of(tmp_path / "data").items())] == [
        ("0", A),
        ("1", B),
        ("2", C),
    ]
    with pytest.raises(FastnoisyError, match="is a data set already"):
        fastnoisy.shard(tmp_path / "data", tmp_path / "again")
