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
    scripts = [*LAUNCHERS.glob("*.sh"), LAUNCHERS / "slurm.sbatch", ROOT / ".ci/run"]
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


@pytest.mark.parametrize("warned", [True, False])
def test_the_slurm_script_passes_the_warning_on_and_requeues(tmp_path, warned):
    """Slurm's three commands are stand-ins that record their calls."""
    commands = {
        "srun": 'trap "echo saved >> calls; exit 1" USR1; echo $$ > pid\n'
        'echo "srun $NODES $RENDEZVOUS ${*:3}" >> calls\n'
        "until [ -e finish ]; do sleep 0.05; done",
        "scancel": 'echo "scancel $*" >> calls; kill -USR1 "$(cat pid)"',
        "scontrol": '[ "$1" = show ] && printf "a\\nb\\n" || echo "scontrol $*" >> calls',
    }
    for name, body in commands.items():
        (write_files(tmp_path, {name: f"#!/bin/bash\n{body}\n"}) / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "a,b", "SLURM_SUBMIT_DIR": str(ROOT)}
    environment = os.environ | job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(["bash", LAUNCHERS / "slurm.sbatch", "data", "run"], cwd=tmp_path, env=environment) as shell:
        wait_until((tmp_path / "calls").exists)
        shell.send_signal(signal.SIGUSR1) if warned else (tmp_path / "finish").touch()
        assert shell.wait(20) == warned
    after = ["scancel --signal=USR1 7", "saved", "scontrol requeue 7"] if warned else []
    assert (tmp_path / "calls").read_text().splitlines() == ["srun 2 a:29400 data run", *after]
