"""Every Python snippet in the README and the docs runs, in a folder with the files that the docs speak of."""

import re
import runpy
import shutil
import sys

import pytest
import torch
from helpers import ROOT, TINY, jpeg, python, write_files

import fastnoisy

FENCE = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def snippets(page):
    return [re.sub(rf"(?m)^{indent}", "", code) for indent, code in FENCE.findall(page.read_text())]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if snippets(page)]


@pytest.fixture(scope="module")
def project(data, tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("docs"), {"photo.jpg": jpeg(1), "folder/a.jpg": jpeg(2)})
    shutil.copytree(data.parent / "source", folder / "photos")
    shutil.copytree(data, folder / "data")
    fastnoisy.train(data, folder / "run", **TINY)
    fastnoisy.export(folder / "run", folder / "OUT")
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_snippets_run_in_order(page, project, tmp_path, monkeypatch):
    code = "\n".join(snippets(page))
    made = [name for name, call in (("data", "fastnoisy.shard("), ("run", "fastnoisy.train(")) if call in code]
    shutil.copytree(project, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*made))
    monkeypatch.chdir(tmp_path)
    train = fastnoisy.train
    small = {name: TINY[name] for name in ("model", "pretrained", "image_size", "epochs")}  # and with no download
    monkeypatch.setattr(fastnoisy, "train", lambda *places, **options: train(*places, **small | options))
    tensors = {name: torch.randn(4, 3) for name in ("logits", "logits_a", "logits_b")} | {"labels": torch.arange(4) % 3}
    (tmp_path / "snippets.py").write_text(code)
    defined = {name for name in runpy.run_path("snippets.py", tensors) if not name.startswith("__")}
    assert defined > tensors.keys()


def test_the_method_in_the_docs_trains(data, tmp_path, monkeypatch):
    [code] = [code for code in snippets(ROOT / "docs/methods.md") if "class SelfAdaptive" in code]
    monkeypatch.syspath_prepend(write_files(tmp_path, {"documented_method.py": code}))
    summary = fastnoisy.train(data, tmp_path / "run", **TINY | {"method": "documented_method:SelfAdaptive"})
    del sys.modules["documented_method"]
    assert summary["epochs"] == 2


def test_the_serving_snippet_loads_our_own_networks_in_a_new_process(data, tmp_path):
    [code] = [code for code in snippets(ROOT / "docs/serving.md") if "local-dir:OUT" in code]
    photo, script, expected = write_files(tmp_path, {"photo.jpg": jpeg(1)}) / "photo.jpg", "", []
    for model in ("small_cnn", "dat_cnn", "expertnet_cnn"):
        options = {"method": "ce", "model": model, "image_size": 28, "epochs": 1}
        fastnoisy.train(data, tmp_path / f"run-{model}", **TINY | options)
        fastnoisy.export(tmp_path / f"run-{model}", tmp_path / model)
        script += code.replace("local-dir:OUT", f"local-dir:{model}") + "print(logits.softmax(1).max().item())\n"
        expected += fastnoisy.predict(tmp_path / f"run-{model}", photo)
    printed = python("-c", script, cwd=tmp_path).stdout.split()
    assert printed[::2] == [row["label"] for row in expected]
    assert list(map(float, printed[1::2])) == pytest.approx([row["probability"] for row in expected], abs=0.01)
