import json

import pytest
import torch
from helpers import noisy_rows, write_table

from benchmarks import gpu_check, proof


def test_every_part_runs_at_tiny_sizes(tmp_path):
    parts = [name for name in gpu_check.PARTS if name != "proof"]
    assert gpu_check.main(["--tiny", "--out", str(tmp_path / "out.json"), "--only", *parts]) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["tests"]["passed"] == 2
    assert all(results["training"]["results"][name]["speedup"]["eager"] > 0 for name in ("ce", "dat", "expertnet"))
    assert {row["kernel"] for row in results["losses"]["results"]} == {
        "discrepancy_loss",
        "expert_input",
        "expert_layer",
    }
    assert results["training"]["results"]["start_to_exit"]["speedup"] > 0
    assert results["cifar"]["skipped"] == "needs --cifar"
    assert results["resnet"]["results"]["speedup"] > 0
    assert results["loading"]["results"]["torchvision"]["speedup"] > 0


def test_the_proof_compares_the_paths_and_resumes_a_killed_run(tmp_path, capsys):
    assert proof.main([str(write_table(tmp_path / "photos", noisy_rows())), "--tiny"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results["ce"]["means"]["tuned"] > 0.8
    assert results["killed"]["same_weights"]


def test_absent_libraries_are_named_and_failures_fail_the_check(tmp_path, monkeypatch):
    parts = {"absent": (None, ("torch", "no_such_library")), "broken": (gpu_check._benchmark("no_such_module"), ())}
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    assert gpu_check.main(["--tiny", "--out", str(tmp_path / "out.json")]) == 1
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["absent"] == {"skipped": "needs no_such_library"}
    assert "no_such_module" in results["broken"]["failed"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_full_check_refuses_a_cpu(capsys):
    with pytest.raises(SystemExit):
        gpu_check.main([])
    assert "sees no GPU" in capsys.readouterr().err
