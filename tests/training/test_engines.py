"""Real ranks under torchrun: the engines give the same updates, and any of them resumes any other's checkpoint."""

import json

import pytest
import torch
from helpers import ROOT, TINY, metrics, python, weights
from run_jobs import run

import fastnoisy
from fastnoisy.methods import METHODS

pytestmark = pytest.mark.skipif(torch.cuda.device_count() in (1, 2), reason="needs 3 GPUs, or none")
ENGINES = {"ddp": {"engine": "torch"}} | {f"zero{n}": {"engine": "deepspeed", "zero_stage": n} for n in (1, 2, 3)}
CASES = {
    "dat": TINY | {"method": "dat", "optimizer": "adamw", "lr": 1e-3, "accumulation": 2, "dat": {"beta": 1}},
    "expertnet": TINY | {"method": "expertnet", "optimizer": "sgd", "expertnet": {"holdout": 0.2}},
}


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")

    def job(name, case, engine, **more):
        return {"data": str(data), "run": str(folder / f"{case}-{name}"), **CASES[case], **ENGINES[engine], **more}

    def launch(ranks, jobs):
        return json.loads(python(ROOT / "tests/support/run_jobs.py", json.dumps(jobs), ranks=ranks).stdout)

    moving = {"frozen": True, "epochs": 4, "log_every": 1}
    jobs = [job(engine, case, engine) for case in CASES for engine in ENGINES]
    stops = ({"signal": 2}, {"stop": 1}, {})
    jobs += [job(f"{engine}-resumed", "dat", engine, **stop) for engine in ENGINES for stop in stops]
    for method in METHODS:
        options = {
            "method": method,
            "epochs": 4,
            "accumulation": 1,
            "dat": {},
            "frozen": True,
            "optimizer": "sgd",
            "lr": 0.02,
        }
        jobs += [job(f"as-{method}", "dat", "zero2", **options, **stop) for stop in ({"signal": 11}, {})]
        run(job(f"as-{method}-alone", "dat", "ddp", **options))
    jobs += [job("moved", case, "zero1", signal=2, **moving) for case in CASES]
    scoring = {"command": "eval", "run": str(folder / "expertnet-ddp")}
    audit = {"command": "audit", "data": str(data), "out": str(folder / "audit"), "from_run": scoring["run"]}
    *_, costs, diagnosis, on_two = launch(
        2, [*jobs, audit, {"command": "costs"}, {"command": "doctor", "data": str(data)}, scoring]
    )
    stops = (("zero3", {"signal": 7}), ("ddp", {"stop": 3}))
    jobs = [job("moved", case, engine, **stop, **moving) for case in CASES for engine, stop in stops]
    score = [on_two, launch(3, [*jobs, scoring])[-1]]
    for case in CASES:
        run(job("moved", case, "zero2", **moving))
        run(job("alone", case, "ddp", **moving) | {"accumulation": 1})
    return folder, score, diagnosis, costs


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("engine", ["zero1", "zero2", "zero3"])
def test_zero_gives_the_updates_of_ddp(runs, case, engine):
    torch.testing.assert_close(
        weights(runs[0] / f"{case}-{engine}"), weights(runs[0] / f"{case}-ddp"), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("engine", ["ddp", "zero1", "zero2"])
def test_a_step_never_waits_for_the_device(runs, engine):
    assert (runs[3][engine]["reads"], runs[3][engine]["waits"]) == (0, 0)


@pytest.mark.parametrize("engine", ["zero1", "zero2", "zero3"])
def test_zero_asks_for_the_bytes_of_ddp(runs, engine):
    assert runs[3][engine]["bytes_asked"] == pytest.approx(runs[3]["ddp"]["bytes_asked"], rel=0.01)


@pytest.mark.parametrize("engine", ENGINES)
def test_resuming_on_two_ranks_is_exact(runs, engine):
    resumed = runs[0] / f"dat-{engine}-resumed"
    assert any("resumed_from_step" in line for line in metrics(resumed))
    torch.testing.assert_close(weights(resumed), weights(runs[0] / f"dat-{engine}"), rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_a_run_moves_between_engines_and_rank_counts(runs, case):
    """2 ranks of ZeRO-1, 3 of ZeRO-3, 3 of DDP and 1 of ZeRO-2. The batch of 16 does not divide by 3."""
    moved, alone = (runs[0] / f"{case}-{name}" for name in ("moved", "alone"))
    assert sum("resumed_from_step" in line for line in metrics(moved)) == 3
    torch.testing.assert_close(weights(moved), weights(alone), rtol=1e-3, atol=1e-4)
    losses = [[line["loss"] for line in metrics(folder)] for folder in (moved, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_gives_the_same_on_two_ranks_of_zero_stopped_in_mid_epoch(runs, method):
    shared, alone = (runs[0] / f"dat-as-{method}{suffix}" for suffix in ("", "-alone"))
    torch.testing.assert_close(weights(shared), weights(alone), rtol=1e-2, atol=1e-3)


def test_a_signal_to_one_rank_stops_all_at_one_step(runs):
    assert [
        line["resumed_from_step"] for line in metrics(runs[0] / "dat-ddp-resumed") if "resumed_from_step" in line
    ] == [3, 5]


def test_doctor_and_audit_under_torchrun(runs, data, tmp_path):
    assert runs[2]["ok"]
    assert [check["rank"] for check in runs[2]["checks"] if check["check"] == "all-reduce"] == [0, 1]
    alone = fastnoisy.audit(data, tmp_path, from_run=runs[0] / "expertnet-ddp")
    assert json.loads((runs[0] / "audit/audit.json").read_text())["noise_rate"] == pytest.approx(
        alone["noise_rate"], abs=0.01
    )


def test_evaluation_is_the_same_on_one_two_and_three_ranks(runs):
    assert runs[1] == [fastnoisy.eval(runs[0] / "expertnet-ddp")] * 2


def test_a_mistake_under_torchrun_is_reported_once(data, tmp_path):
    (tmp_path / "model.safetensors").write_text("someone else's")
    done = python("-m", "fastnoisy", "train", data, tmp_path, "--recipe", "demo", ranks=2, check=False)
    assert done.returncode
    assert done.stderr.count("with no checkpoint to resume from") == 1
