"""`auto`'s speed beside cross-entropy's, in CPU seconds. It prints JSON.

    python -m benchmarks.auto_speed step DATA OUT WORK
    python -m benchmarks.auto_speed accuracy DATA OUT WORK [--ce-epochs 6]

DATA, OUT and WORK are those of benchmarks.auto. `step` is the median cost of a training step, with its decoding.
`accuracy` is the time until `auto` has cross-entropy's best accuracy on val, from an empty feature store, with the
default teacher and with none. Cross-entropy's own time ends with its best epoch.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fastnoisy
from benchmarks.auto import WORKS, Row, run_one, sharded
from benchmarks.common import machine
from fastnoisy.storage.files import read_json, write_json
from fastnoisy.training.trainer import Trainer

_TIMED_SAMPLES = 384
"""Six batches for each method in each turn."""
_TURNS = 2


def step_cost(rows: list[Row], folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    train = [row for row in rows if row.split == "train" and row.label][:_TIMED_SAMPLES]
    val = [row for row in rows if row.split == "val"][:20]
    data = sharded(train + val, folder / "steps")
    seconds: dict[str, list[float]] = {"ce": [], "auto": []}
    take_step = Trainer._step

    def timed_step(trainer: Trainer, *arguments: Any) -> None:
        started = time.process_time()
        take_step(trainer, *arguments)
        seconds[trainer.settings.method].append(time.process_time() - started)

    for method in [*seconds] * _TURNS:
        epochs = 2 if method == "auto" else 1  # auto's first epoch takes no step
        with tempfile.TemporaryDirectory() as run, patch.object(Trainer, "_step", timed_step):
            fastnoisy.train(data, run, **options | {"method": method, "epochs": epochs})
    medians = {method: statistics.median(times) for method, times in seconds.items()}
    return {"seconds": medians, "ratio": medians["auto"] / medians["ce"]}


def fewest_epochs(data: Path, wanted: float, options: dict[str, Any]) -> dict[str, Any] | None:
    """Return the figures of `auto`'s shortest run that reaches `wanted` on val."""
    for epochs in range(1, options["epochs"] + 1):
        with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, FASTNOISY_CACHE=f"{scratch}/cache"):
            started = time.process_time()
            summary = fastnoisy.train(data, f"{scratch}/run", **options | {"epochs": epochs})
            seconds = time.process_time() - started
            if summary["best_val_accuracy"] >= wanted:
                return {"epochs": epochs, "seconds": seconds, "accuracy": fastnoisy.eval(f"{scratch}/run")["accuracy"]}
    return None


def time_to_accuracy(rows: list[Row], folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    if not (folder / "ce-0.json").exists():
        write_json(folder / "ce-0.json", run_one("ce", rows, folder, options | {"seed": 0}))
    ce = read_json(folder / "ce-0.json")
    summary = read_json(folder / "ce-0/summary.json")
    ce_seconds = ce["cpu_seconds"] * summary["best_epoch"] / summary["epochs"]
    result: dict[str, Any] = {
        "ce": {"epochs": summary["best_epoch"], "seconds": ce_seconds, "accuracy": ce["accuracy"]}
    }
    data = sharded(rows, folder / "given-labels")
    for name, teacher in (("auto", None), ("auto with no teacher", "none")):
        reached = fewest_epochs(data, summary["best_val_accuracy"], options | {"teacher": teacher})
        result[name] = reached and reached | {"ratio": reached["seconds"] / ce_seconds}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["step", "accuracy"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("--ce-epochs", type=int, default=6)
    flags = parser.parse_args()
    make_rows, options = WORKS[flags.work]
    rows = make_rows(flags.data, 0)
    folder = flags.out / f"{flags.work}-0-{flags.ce_epochs}-epochs"
    measure = step_cost if flags.part == "step" else time_to_accuracy
    result = measure(rows, folder, options | {"epochs": flags.ce_epochs})
    print(json.dumps({"machine": machine(), **result}, indent=1))


if __name__ == "__main__":
    main()
