"""Kill real training processes, and check that nothing is lost. It prints JSON, and fails at the first loss.

python -m benchmarks.soak kills [--kills 50] [--methods elr]   SIGKILL at random moments, half of them in writes
python -m benchmarks.soak elastic                              two nodes on loopback lose a worker, then a node
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import torch

import fastnoisy
from benchmarks.common import ROOT, free_port
from fastnoisy.cli.digits_demo import write_digits
from fastnoisy.methods.elr import Elr
from fastnoisy.storage.files import read_json, read_json_lines
from fastnoisy.training import checkpoints
from fastnoisy.training.api import train
from fastnoisy.training.run_folder import RunFolder

OPTIONS: dict[str, Any] = {"recipe": "demo", "batch_size": 32, "train_fraction": 0.2, "log_every": 1, "workers": 1}


def require(holds: object, fault: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {fault}")


def wait_for(condition: Callable[[], object], what: str, seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        require(time.monotonic() < deadline, f"timed out waiting for {what}")
        time.sleep(0.001)


def lines_of(run: Path) -> list[dict[str, Any]]:
    return list(read_json_lines(run / "metrics.jsonl"))


def check_log(run: Path) -> None:
    steps = [line["step"] for line in lines_of(run) if line["step"]]
    require(steps == list(range(1, read_json(run / "summary.json")["steps"] + 1)), "a step is lost or logged twice")


def start(data: Path, run: Path, **options: Any) -> Any:
    """Fork, which spares each of many short lives the import of torch."""
    process = multiprocessing.get_context("fork").Process(target=train, args=(data, run), kwargs=OPTIONS | options)
    process.start()
    return process


def kill_repeatedly(data: Path, folder: Path, method: str, kills: int, epochs: int) -> dict[str, Any]:
    whole, run, rng = folder / f"{method}-whole", folder / method, random.Random(0)
    start(data, whole, method=method, epochs=epochs).join()
    steps, saved, in_writes, most_lost = read_json(whole / "summary.json")["steps"], 0, 0, 0
    options = {"method": method, "epochs": epochs, "checkpoint_minutes": 0.02 / 60}
    for number, target in enumerate(sorted(rng.sample(range(2, steps * 3 // 4), kills))):
        process, since = start(data, run, **options), time.time_ns()

        def has_reached(step: int = max(target, saved + 1), since: int = since) -> bool:
            lines = lines_of(run)
            return bool(lines) and lines[-1]["step"] >= step and (run / "metrics.jsonl").stat().st_mtime_ns > since

        wait_for(lambda p=process: has_reached() or not p.is_alive(), f"step {target}")
        if number % 2:
            while process.is_alive() and not any(name.endswith((".tmp", ".part")) for name in os.listdir(run)):
                pass
        else:
            time.sleep(rng.uniform(0, 0.01))
        process.kill()
        process.join()
        require(process.exitcode == -signal.SIGKILL, f"life {number} ended by itself, with {process.exitcode}")
        in_writes += any(name.endswith((".tmp", ".part")) for name in os.listdir(run))
        positions = [checkpoints.read(path)[1] for path in RunFolder(run).checkpoints()]  # each must be whole
        require(not saved or positions[-1].step >= saved, "the run went back")
        saved = positions[-1].step if positions else 0
        most_lost = max(most_lost, lines_of(run)[-1]["step"] - saved)
    start(data, run, **options).join()
    check_log(run)
    ours, expected = (checkpoints.read(path / "model.safetensors")[0] for path in (run, whole))
    require(all(torch.equal(ours[name], expected[name]) for name in expected), f"{method} ended with other weights")
    require(not list(run.glob(".*tmp*")), "a half-written file is left")
    return {"kills": kills, "during_writes": in_writes, "most_steps_lost": most_lost, "bit_identical": True}


class Paced(Elr):
    """Dawdles until the file that HURRY names exists, so that the job outlasts what is done to it."""

    def start_step(self, progress: float) -> None:
        time.sleep(0 if Path(os.environ["HURRY"]).exists() else 0.5)


def lose_nodes(data: Path, folder: Path) -> dict[str, Any]:
    run, nodes, port = folder / "run", [], free_port()
    flags = "--recipe demo --method benchmarks.soak:Paced --epochs 4 --log-every 1 --checkpoint-minutes 0.02".split()  # noqa: SIM905

    def start_node() -> psutil.Popen:
        timing = f"last_call_timeout=4,keep_alive_interval=2,is_host={not nodes}"
        environment = os.environ | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
            "HURRY": str(folder / "hurry"),
            "NODES": "1:2",
            "NPROC": "1",
            "OMP_NUM_THREADS": "1",
            "RENDEZVOUS": f"127.0.0.1:{port}",
            "PET_LOCAL_ADDR": "127.0.0.1",
            "PET_RDZV_CONF": timing,
        }
        nodes.append(psutil.Popen([ROOT / "launchers/elastic.sh", data, run, *flags], env=environment))
        return nodes[-1]

    def wait_for_ranks(count: int, what: str) -> float:
        """Wait until a new attempt, of this many ranks, has logged three steps."""
        began, record = time.time_ns(), run / "run.json"
        wait_for(lambda: record.exists() and record.stat().st_mtime_ns > began and ranks_of(nodes[0]) == count, what)
        time.sleep(1)  # the attempt first drops the lines after its checkpoint
        seen = len(lines_of(run))
        wait_for(lambda: len(lines_of(run)) >= seen + 3, what)
        return (time.time_ns() - began) / 1e9

    def ranks_of(node: psutil.Popen) -> int:
        time.sleep(0.1)
        try:
            return max((int(worker.environ().get("WORLD_SIZE", 0)) for worker in node.children()), default=0)
        except psutil.Error:
            return 0

    def kill_node(node: psutil.Popen) -> None:
        for process in [node, *node.children(recursive=True)]:
            process.kill()

    try:
        first, second = start_node(), start_node()
        seconds = {"start": wait_for_ranks(2, "the start")}
        second.children()[0].kill()
        seconds["after_a_worker_is_killed"] = wait_for_ranks(2, "the worker's restart")
        kill_node(second)
        seconds["after_a_node_leaves"] = wait_for_ranks(1, "one node to go on")
        third = start_node()
        seconds["after_it_comes_back"] = wait_for_ranks(2, "the node's return")
        (folder / "hurry").touch()
        require([first.wait(300), third.wait(300)] == [0, 0], "a node failed")
    except subprocess.TimeoutExpired:
        require(False, "the job hangs")
    finally:
        for node in nodes:
            if node.poll() is None:
                kill_node(node)
    check_log(run)
    return {"seconds_until_training_again": seconds, "ranks_at_the_end": read_json(run / "summary.json")["ranks"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenario", choices=["kills", "elastic"])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--methods", nargs="+", default=["elr"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    for module in ("torch._dynamo", "torch.utils.tensorboard"):  # once, and not in each life
        import_module(module)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_digits(folder / "source")
        fastnoisy.shard(folder / "source", data := folder / "data", noise="symmetric:0.4", verified_fraction=0.15)
        if options.scenario == "elastic":
            print(json.dumps(lose_nodes(data, folder)))
        else:
            print(
                json.dumps(
                    {m: kill_repeatedly(data, folder, m, options.kills, options.epochs) for m in options.methods}
                )
            )


if __name__ == "__main__":
    main()
