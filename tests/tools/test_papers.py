"""The papers' benchmark, and its control."""

import copy

import pytest
import torch
from helpers import picture, relative_error
from method_steps import GIVEN, NONE, batch_of, build
from torch.nn import functional as F

from benchmarks.papers import __main__ as papers
from benchmarks.papers.tables import SIZES, tables
from fastnoisy.settings import resolve


@pytest.mark.parametrize("step", [0, 1])
def test_the_control_takes_the_authors_updates(step):
    options = {"dat": {"alpha": 0.3, "beta": 7}, "batch_size": 5, "epochs": 1}
    method = build("benchmarks.papers.authors_dat:AuthorsDat", GIVEN, NONE, **options)
    method.start_step((step + 0.5) / 2)
    batch = batch_of(10)
    batch.weights.copy_(torch.tensor([1 / 8] * 8 + [0] * 2))
    model = copy.deepcopy(method.module)
    features = model.backbone(batch.images[:8])
    first, second = model.head(features), model.rival(features)

    def descend(loss, module):
        loss.backward(inputs=list(module.parameters()), retain_graph=True)

    if step == 0:
        descend(F.cross_entropy(first, GIVEN[:8]) + F.cross_entropy(second, GIVEN[:8]), model)
    else:
        a, b = first.softmax(0), second.softmax(0)
        p, q = a.softmax(1), b.softmax(1)
        discrepancy = (p * (p / q).log() + q * (q / p).log()).sum() - (a * a.log()).mean() - (b * b.log()).mean()
        descend(F.cross_entropy(first, GIVEN[:8]), model.head)
        descend(-0.3 * discrepancy, model.rival)
        descend(7 * discrepancy, model.backbone)
    method.loss(method.module(batch), batch)["loss"].backward()
    for part in ("backbone", "head", "rival"):
        ours, theirs = (
            torch.cat([weight.grad.flatten() for weight in getattr(module, part).parameters()])
            for module in (method.module, model)
        )
        assert relative_error(ours, theirs) < 2e-2, part


@pytest.mark.parametrize("size", SIZES)
def test_every_row_has_valid_settings_and_a_folder_of_its_own(size):
    rows = [row for table in tables(size).values() for row in table.rows]
    assert len({(row.data.name, row.name) for row in rows}) == len(rows)
    for row in rows:
        options = dict(row.options)
        assert resolve(options.pop("recipe", None), options).epochs > 0


def test_it_prints_our_figure_beside_the_papers_and_repeats_no_run(tmp_path, capsys):
    source = tmp_path / "cifar100"
    source.mkdir()
    lines = ["path,split,original"]
    for number in range(120):
        picture(number % 2, seed=number).save(source / f"{number}.jpg")
        lines.append(f"{number}.jpg,{'test' if number < 10 else 'train'},{number % 2}")
    (source / "labels.csv").write_text("\n".join(lines))
    command = [str(tmp_path), str(tmp_path / "out"), "--size", "tiny", "--tables", "expertnet-1", "expertnet-2"]
    command += ["--rows", "0.2, 100% verified", "100% of"]
    papers.main(command)
    first = capsys.readouterr()
    assert "not run (paper: 79.5)" in first.out  # there is no CIFAR-10
    assert "not run (paper: 26.4)" in first.out
    assert all(f"(paper: {figure})" in first.out.replace("not run (", "") for figure in (80.7, 61.9, 53.0, 73.9))
    papers.main(command)
    assert capsys.readouterr() == (first.out, "")
