"""A warm start on 10% more data, beside a run from the beginning. It prints JSON.

    python -m benchmarks.warm_start CIFAR10N [--method ce]

Last week's run has the first 4,000 `aggregate` labels. This week's runs have 4,400: the cold one trains for 20 epochs,
and the warm one, with --init, for 4.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import fastnoisy
from benchmarks.auto import cifar, sharded
from benchmarks.common import machine

_OPTIONS = {"model": "small_cnn", "pretrained": False, "image_size": 32, "eval_crop": 0.94}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--method", default="ce")
    flags = parser.parse_args()
    rows, results = cifar(flags.folder, 0, 4400, lambda _, row: row["aggregate"]), {}
    with tempfile.TemporaryDirectory() as place:
        scratch = Path(place)
        before, after = sharded(rows[400:], scratch / "before"), sharded(rows, scratch / "after")
        for name, data, options in (
            ("last_week", before, {"epochs": 20}),
            ("cold", after, {"epochs": 20}),
            ("warm", after, {"epochs": 4, "init": scratch / "last_week"}),
        ):
            started = time.process_time()
            fastnoisy.train(data, scratch / name, method=flags.method, **_OPTIONS, **options)
            seconds = time.process_time() - started
            results[name] = {"cpu_seconds": seconds, "accuracy": fastnoisy.eval(scratch / name)["accuracy"]}
    print(json.dumps({"machine": machine(), **results}, indent=1))


if __name__ == "__main__":
    main()
