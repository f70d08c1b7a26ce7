"""Printing the result of `train --dry-run`."""

from typing import Any

from fastnoisy.cli.printing import print_line, print_table

_SPEED_UPS = {"fused": "fused ResNet", "compiled": "compiled", "graphed": "CUDA graphs", "replayed": "replayed steps"}


def print_estimate(estimate: dict[str, Any]) -> None:
    for name, text in _choices(estimate).items():
        print_line(f"{name + ':':<12}{text}")
    if not estimate["epochs_left"]:
        print_line(f"The run has finished its {estimate['epochs_done']} epochs. Raise --epochs to give it more.")
        return
    total = estimate["seconds"]
    rows = [
        (stage["stage"], stage["images"] or None, as_duration(stage["seconds"]), stage["seconds"] / total)
        for stage in estimate["stages"]
    ]
    print_table(["Stage", "Images", "Time", "Share"], rows)
    if estimate["epochs_done"] or estimate["steps_done"]:
        print_line(f"The run would resume in epoch {estimate['epochs_done'] + 1}, after step {estimate['steps_done']}.")
        print_line(f"Estimated time left: {as_duration(total)}, or {_cost(estimate)}.")
    else:
        print_line(f"Estimated time: {as_duration(total)}, or {_cost(estimate)}.")


def _choices(estimate: dict[str, Any]) -> dict[str, str]:
    settings = estimate["settings"]
    labels = ", ".join(f"{count:,} {kind}" for kind, count in estimate["labels_used"].items())
    speed_ups = "".join(f", {name}" for key, name in _SPEED_UPS.items() if estimate[key])
    cache = ", cached" if estimate["cached"] else ""
    lines = {"Model": "{model} at {image_size} px, with {method}".format(**settings)}
    if settings["teacher"] != "none":
        lines["Teacher"] = "{teacher} at {teacher_size} px".format(**settings)
    lines["Labels"] = f"{labels}; {estimate['val']['samples']:,} for val; version {estimate['label_version']}"
    lines["Batch"] = "{batch_size:,} images, {optimizer} at a peak rate of {lr:.2g}".format(**settings)
    lines["Hardware"] = "{ranks} x {device}, {engine} engine, {precision}".format(**estimate) + speed_ups
    lines["Loading"] = f"{estimate['loader']} decoder{cache}, {settings['order']} order"
    if estimate["epochs_left"]:
        lines["To do"] = "{epochs_left:,} epochs, {steps_left:,} steps".format(**estimate)
        lines["Memory"] = _memory(estimate["memory"])
        lines["Disk"] = (
            f"{_size(estimate['checkpoint_bytes'])} for a checkpoint; {settings['keep_checkpoints']} are kept"
        )
    return lines


def _memory(memory: dict[str, int]) -> str:
    host = f"{_size(memory['host'])} of RAM for each rank"
    return f"{_size(memory['gpu'])} of {_size(memory['gpu_capacity'])} on each GPU, {host}" if "gpu" in memory else host


def _cost(estimate: dict[str, Any]) -> str:
    if "gpu_hours" in estimate:
        return f"{_hours(estimate['gpu_hours'])} GPU-hours"
    return f"{_hours(estimate['core_hours'])} core-hours"


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def as_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"
