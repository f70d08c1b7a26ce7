import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import ROOT, python, write_table

import fastnoisy
from fastnoisy import FastnoisyError
from fastnoisy.cli import main
from fastnoisy.settings import resolve


def call(capsys, *arguments):
    main([str(argument) for argument in arguments])
    return capsys.readouterr().out


def test_the_main_job(tmp_path, capsys):
    names = ["[bold]a[/b]", ":cat:"]
    source = write_table(
        tmp_path / "source", [(n % 2, names[n % 2], "", "test" if n < 6 else "train") for n in range(40)]
    )
    data, run = tmp_path / "data", tmp_path / "run"
    assert call(capsys, "shard", source, data, "--noise", "symmetric:0.1", "--verified-fraction", "0.5") == ""
    assert json.loads(call(capsys, "inspect", data, "--json", "--verify"))["splits"]["train"]["verified"] == 17
    (tmp_path / "recipe.toml").write_text('model = "small_cnn"\nepochs = 9\nimage_size = 12\n[dat]\nalpha = 0.5\n')
    flags = [
        "--recipe",
        tmp_path / "recipe.toml",
        "--epochs",
        1,
        "--no-pretrained",
        "--dat.beta",
        2,
        "--method",
        "expertnet",
    ]
    assert call(capsys, "train", data, run, *flags) == ""
    settings = json.loads((run / "run.json").read_text())["settings"]
    assert [settings["epochs"], settings["image_size"], settings["dat"]["alpha"], settings["dat"]["beta"]] == [
        1,
        12,
        0.5,
        2,
    ]
    assert json.loads(call(capsys, "eval", run, "--json"))["with_given_label"]["samples"] == 6
    for command in (("inspect", data), ("eval", run), ("predict", run, source)):
        assert all(name in call(capsys, *command) for name in names)
    assert json.loads(call(capsys, "audit", data, tmp_path / "audit", "--from-run", run, "--json"))["samples"] == 34
    (tmp_path / "review.csv").write_text("path,action\n0007.jpg,drop")
    assert "Version 1 is current" in call(capsys, "relabel", data, tmp_path / "review.csv")
    assert "expertnet" in call(capsys, "compare", run, "--out", tmp_path / "page.html")
    assert "ok     data: 40 samples" in call(capsys, "doctor", data)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("shard nowhere data", "does not exist"),
        ("inspect nowhere", "no data set"),
        ("eval nowhere", "no run"),
        ("train nowhere run --epochs 0", "epochs cannot be 0"),
        ("train nowhere run --lr nan", "lr cannot be nan"),
        ("train nowhere run --recipe dmeo", "Did you mean 'demo'"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"^1$"):
        main(arguments.split())
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "Did you mean 'epochs'"),
        ("[dat]\nbetta = 3", "Did you mean 'dat.beta'"),
        ("dat = 3", "dat cannot be 3"),
        ('engine = "horovod"', "engine cannot be"),
        ("epochs 3", "not valid TOML"),
    ],
)
def test_bad_recipes(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(FastnoisyError, match=message):
        resolve(tmp_path / "recipe.toml", {})


def test_a_gloo_failure_keeps_its_cause(monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("[gloo/transport/tcp/device.cc:84] Unable to find address for: eth9")

    monkeypatch.setattr(fastnoisy, "inspect", fail, raising=False)
    monkeypatch.setattr("fastnoisy.cli.time.sleep", lambda seconds: None)
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["inspect", "data"])
    assert "Unable to find address for: eth9" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["data", "audit", "ce"])
def test_the_demo_keeps_out_of_the_users_folders(data, tmp_path, name):
    shutil.copytree(data, tmp_path / name)
    with pytest.raises(FastnoisyError, match=f"{name} was not written by `fastnoisy demo`"):
        fastnoisy.demo(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_help_imports_nothing_heavy():
    imported = python("-X", "importtime", "-m", "fastnoisy", "train", "--help").stderr
    assert "fastnoisy.settings" in imported
    assert not re.findall(r"\| +(torch|numpy|pyarrow|pydantic|triton)$", imported, re.MULTILINE)


def test_no_flag_is_a_prefix_of_one_of_torchruns(capsys):
    from torch.distributed.run import get_args_parser

    for command in ("shard", "train", "eval", "audit", "embed", "doctor"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
    ours = set(re.findall(r"--[a-z][\w.-]*", capsys.readouterr().out)) - {"--help"}
    assert {"--no-pretrained", "--json"} <= ours
    assert [
        flag for flag in ours if any(other.startswith(flag) for other in get_args_parser()._option_string_actions)
    ] == []


def test_training_needs_neither_dali_nor_deepspeed_nor_triton(data, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['deepspeed', 'triton', 'nvidia.dali']))\n"
        "from fastnoisy.cli import main; main(sys.argv[1:]); main([*sys.argv[1:], '--engine', 'deepspeed'])"
    )
    done = python("-c", script, "train", data, tmp_path, "--recipe", "demo", "--epochs", 1, check=False)
    assert (tmp_path / "model.safetensors").exists(), done.stderr
    assert "DeepSpeed is not installed" in done.stderr


def test_doctor_says_how_to_mend_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr("fastnoisy.loading.loader._is_installed", lambda library: library != "nvidia.dali")
    report = fastnoisy.doctor(tmp_path)
    faults = {check["check"]: check["detail"] for check in report["checks"] if not check["ok"]}
    assert (report["ok"], fastnoisy.doctor()["ok"], set(faults)) == (False, True, {"decoder dali", "data"})
    assert "`dali` extra" in faults["decoder dali"]


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    """The wheel goes into a new environment that borrows this one's libraries, but not its editable install."""
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    venv.create(tmp_path / "env")
    executable = tmp_path / "env/bin/python"
    python(
        "-m",
        "pip",
        "--python",
        executable,
        "install",
        "--no-deps",
        "--no-index",
        "--force-reinstall",
        *tmp_path.glob("*.whl"),
        env=None,
    )
    site = tmp_path / "env" / Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    done = subprocess.run([tmp_path / "env/bin/fastnoisy", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    summaries = [json.loads(path.read_text()) for path in tmp_path.glob("fastnoisy-demo/*/summary.json")]
    assert [(summary["engine"], summary["loader"]) for summary in summaries] == [("deepspeed", "dali")] * 4
    assert "Epoch" not in done.stderr
    accuracies = dict(re.findall(r"(ce|dat|expertnet|auto) +\d+ +([\d.]+)%", done.stdout))
    assert len(accuracies) == 4
    assert "Label audit" in (tmp_path / "fastnoisy-demo/audit/report.html").read_text()
    assert min(map(float, accuracies.values())) > 80
