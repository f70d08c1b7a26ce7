"""launchers/slurm.sbatch under a real Slurm. `make test-cluster` runs this file, and `make test` does not."""

import re
import time

import pytest
from helpers import ROOT, metrics
from local_slurm import NODES, LocalSlurm, wait_for
from runs import assert_same_weights

from fastnoisy.storage.files import read_json_lines

FLAGS = [
    *("--method", "paced:Paced", "--model", "micro_cnn", "--no-pretrained", "--engine", "torch"),
    *("--batch-size", 8, "--epochs", 20, "--log-every", 1),
]
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL")
WARNING_MINUTES = 3
"""The script asks for its signal this long before the time limit."""


class Job:
    def __init__(self, slurm, variables, data, name):
        self.slurm = slurm
        self.run = slurm.folder / name
        self.log = slurm.folder / f"{name}.out"
        self.hurry = slurm.folder / f"{name}.hurry"
        self._variables = variables | {"HURRY": self.hurry}
        self._script = [ROOT / "launchers/slurm.sbatch", data, self.run, *FLAGS]
        self.log.touch()

    def submit(self):
        options = ["--parsable", "--nodes=2", "--time=60", f"--output={self.log}"]
        self.id = self.slurm.run("sbatch", *options, *self._script, **self._variables)

    def field(self, name):
        return self.slurm.field(self.id, name)

    def steps_after(self, phrase):
        """Return the numbers that follow a phrase in the job's output."""
        return [int(step) for step in re.findall(rf"{phrase} (\d+)\.", self.log.read_text())]

    def wait_until(self, condition, what):
        def holds():
            state = self.field("State")
            assert condition() or state not in ENDED, f"{state} before {what}:\n{self.log.read_text()[-6000:]}"
            return condition()

        wait_for(holds, what)

    def wait_for_training(self, resumes):
        """Wait until the job has resumed this often, and taken two more steps. Return the step that it resumed at."""
        self.wait_until(lambda: len(self.steps_after("after step")) == resumes, "resuming")
        start = [0, *self.steps_after("after step")][-1]
        time.sleep(0.5)  # it first drops the log's lines after its checkpoint
        self.wait_until(lambda: self._last_step() >= start + 2, "training")
        return start

    def wait_for_requeue(self, count):
        self.wait_until(lambda: self.field("RestartCnt") == str(count), "the requeue")

    def wait_for_end(self):
        wait_for(lambda: self.field("State") in ENDED, "the job's end")
        return self.field("State")

    def _last_step(self):
        return max((line["step"] for line in read_json_lines(self.run / "metrics.jsonl")), default=0)


def reach_the_time_limit(job, requeues):
    job.slurm.run("scontrol", "update", f"JobId={job.id}", f"TimeLimit={WARNING_MINUTES}")
    job.wait_for_requeue(requeues)
    job.slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")


def preempt(job, requeues, grace=0):
    job.slurm.run("scontrol", "update", "PartitionName=batch", f"GraceTime={grace}")
    job.slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--wrap=true")
    job.wait_for_requeue(requeues)


def preempt_with_grace(job, requeues):
    """The grace is so long that the job must requeue itself."""
    preempt(job, requeues, grace=3600)


def lose_node(node):
    def lose(job, requeues):
        job.slurm.kill_node(node)
        job.wait_for_requeue(requeues)
        job.slurm.start_node(node)

    return lose


def cancel_and_submit_again(job, requeues):
    job.slurm.run("scancel", job.id)
    assert job.wait_for_end() == "CANCELLED"
    assert job.field("RestartCnt") == str(requeues - 1)
    job.submit()


EVENTS = {
    # what happens: how, and whether the job is given time to save
    "time limit": (reach_the_time_limit, True),
    "preemption": (preempt, True),
    "preemption with a GraceTime": (preempt_with_grace, True),
    "the other node is killed": (lose_node(NODES[1]), False),
    "the script's node is killed": (lose_node(NODES[0]), False),
    "scancel": (cancel_and_submit_again, True),
}


@pytest.fixture(scope="module")
def slurm(job_variables, tmp_path_factory):
    cluster = LocalSlurm(tmp_path_factory.mktemp("slurm"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.mark.timeout(1200)
def test_a_job_that_meets_every_event_ends_with_the_weights_of_an_undisturbed_one(slurm, job_variables, data):
    """One job meets them all in turn, which spares half of the start-ups."""
    undisturbed = Job(slurm, job_variables, data, "undisturbed")
    undisturbed.hurry.touch()
    undisturbed.submit()
    assert undisturbed.wait_for_end() == "COMPLETED", undisturbed.log.read_text()
    assert undisturbed.field("RestartCnt") == "0"

    job = Job(slurm, job_variables, data, "disturbed")
    job.submit()
    step = job.wait_for_training(resumes=0)
    for count, (name, (happen, saves)) in enumerate(EVENTS.items(), 1):
        started = time.monotonic()
        earlier_saves = len(job.steps_after("saved at step"))
        happen(job, count)
        before, step = step, job.wait_for_training(resumes=count)
        print(f"{name}: training again after {time.monotonic() - started:.0f} s, from step {step}")
        if saves:
            assert job.steps_after("saved at step")[earlier_saves:] == [step] * len(NODES), name
            assert step > before, name
        assert step >= before, name
    job.hurry.touch()
    assert job.wait_for_end() == "COMPLETED", job.log.read_text()
    assert [line["step"] for line in metrics(job.run)] == [line["step"] for line in metrics(undisturbed.run)]
    assert_same_weights(job.run, undisturbed.run)


def test_a_job_that_fails_is_not_requeued(slurm, tmp_path):
    job = Job(slurm, {"LAUNCHERS": tmp_path}, "data", "failing")
    (tmp_path / "elastic.sh").symlink_to("/bin/false")
    job.submit()
    assert (job.wait_for_end(), job.field("RestartCnt")) == ("FAILED", "0")
