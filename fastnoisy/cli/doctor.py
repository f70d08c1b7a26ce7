"""`fastnoisy doctor` on the command line."""

import math
from typing import Annotated, Any

import tyro

import fastnoisy
from fastnoisy.cli.printing import print_line, show
from fastnoisy.errors import FastnoisyError


def doctor(data: Annotated[str | None, tyro.conf.arg(metavar="DATA")] = None, /, json: bool = False) -> None:
    """Try out the devices, decoders, engines, data and network, and time them, alone or under torchrun.

    Args:
        data: A data set that every rank should reach.
        json: Print one JSON object.
    """
    show(report := fastnoisy.doctor(data), json, print_diagnosis)
    if not report["ok"]:
        raise FastnoisyError("Training cannot run until the failed checks are mended.")


def print_diagnosis(report: dict[str, Any]) -> None:
    ranks: dict[tuple[str, str, str], list[int]] = {}
    for check in report["checks"]:
        verdict = "ok" if check["ok"] else "FAILED" if check["needed"] else "absent"
        ranks.setdefault((verdict, check["check"], check["detail"]), []).append(check["rank"])
    everyone = len({check["rank"] for check in report["checks"]})
    for (verdict, name, detail), which in ranks.items():
        where = "" if len(which) == everyone else f" (rank {', '.join(map(str, which))})"
        print_line(f"{verdict:7}{name}{where}: {detail}")
    speeds = report["images_per_second"]
    if speeds and everyone > 1:
        print_line("All ranks: " + ", ".join(f"{name} {rate:,.0f} images/s" for name, rate in speeds.items()) + ".")
    if speeds.get("decoding", math.inf) < speeds.get("training", 0):
        print_line("Training would wait for images. Give each rank more cores, or shard with a smaller --max-side.")
