import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROOT, metrics, python, write_files

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="they start ranks on the CPU")
BIN = Path(sys.executable).parent
LAUNCHERS = ROOT / "launchers"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_shellcheck():
    scripts = [*LAUNCHERS.glob("*.sh"), LAUNCHERS / "slurm.sbatch", ROOT / ".ci/run", ROOT / "tests/cluster/run.sh"]
    done = subprocess.run([BIN / "shellcheck", *scripts], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_train_job_fits_kubeflows_schema():
    from kubeflow_trainer_api import models

    runtime, job = yaml.safe_load_all((LAUNCHERS / "trainjob.yaml").read_text())
    for kind, document in ((models.TrainerV1alpha1TrainingRuntime, runtime), (models.TrainerV1alpha1TrainJob, job)):
        assert kind.from_dict(document).to_dict() == document  # an unknown field would be dropped


def test_one_node_saves_on_the_warning_signal(data, tmp_path):
    flags = ["--recipe", "demo", "--epochs", "9999", "--engine", "deepspeed", "--loader", "dali"]
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "NPROC": "2"}
    with subprocess.Popen(
        [LAUNCHERS / "torchrun.sh", data, tmp_path, *flags], env=environment, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            wait_until((tmp_path / "best.safetensors").exists)
        finally:
            job.send_signal(signal.SIGUSR1)
        log = job.communicate(timeout=100)[1]
    assert "2 x cpu, deepspeed engine, dali decoder" in log
    assert log.count(f"Stopped by SIGUSR1, and saved at step {metrics(tmp_path)[-1]['step']}.") == 2


def test_two_nodes_finish_after_losing_a_worker_and_a_node():
    assert json.loads(python("-m", "benchmarks.soak", "elastic").stdout)["ranks_at_the_end"] == 2


@pytest.mark.parametrize(
    ("event", "squeue", "variables", "after"),
    [
        ("finish", "RUNNING N/A", {}, []),
        ("fail", "RUNNING N/A", {}, []),
        ("fail", "RUNNING 2027-01-04T15:14:42", {}, ["scontrol requeue 7"]),  # preempted, with a GraceTime
        ("fail", "COMPLETING 2027-01-04T15:14:42", {}, []),  # and then cancelled
        ("warn", "RUNNING N/A", {}, ["scancel --signal=USR1 7", "scontrol requeue 7"]),
        ("warn", "COMPLETING N/A", {}, ["scancel --signal=USR1 7"]),
        ("warn", "RUNNING N/A", {"SLURM_RESTART_COUNT": "100"}, ["scancel --signal=USR1 7"]),
        (
            "warn",
            "RUNNING N/A",
            {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"},
            ["scancel --signal=USR1 7_3", "scontrol requeue 7_3"],
        ),
    ],
)
def test_when_the_slurm_script_requeues(tmp_path, event, squeue, variables, after):
    """Slurm's commands are stand-ins that record their calls. `make test-cluster` uses the real ones."""
    commands = {
        "srun": 'echo "srun $NODES $RENDEZVOUS ${*:3}" >> calls\n'
        "until [ -e finish ]; do [ -e fail ] && exit 1; sleep 0.05; done",
        "scancel": 'echo "scancel $*" >> calls; touch fail',
        "scontrol": '[ "$1" = show ] && echo "NodeAddr=a-ib NodeHostName=a" || echo "scontrol $*" >> calls',
        "squeue": f"echo {squeue}",
    }
    for name, body in commands.items():
        (write_files(tmp_path, {name: f"#!/bin/bash\n{body}\n"}) / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "a", "SLURM_SUBMIT_DIR": str(ROOT)}
    environment = os.environ | job | variables | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(["bash", LAUNCHERS / "slurm.sbatch", "data", "run"], cwd=tmp_path, env=environment) as shell:
        wait_until((tmp_path / "calls").exists)
        shell.send_signal(signal.SIGUSR1) if event == "warn" else (tmp_path / event).touch()
        assert shell.wait(20) == (event != "finish")
    assert (tmp_path / "calls").read_text().splitlines() == ["srun 2 a-ib:29400 data run", *after]
