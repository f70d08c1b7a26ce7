"""The figures of `eval` and `compare`, as images to embed."""

import io
import warnings
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastnoisy.reports.pages import data_url

_STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": "", "font.size": 10}
_INCHES = (4.6, 3.2)
"""One plot for each image, of a size whose text can still be read on a phone. The page sets them side by side."""
_BLUE = "#0072b2"
_ORANGE = "#d55e00"
_GREY = "#596273"
FEATURE_COLOURS = ("#0072b2", "#e69f00", "#009e73")


def colour(number: int) -> str:
    red, green, blue, _ = colormaps["tab20"](2 * number % 20 + number // 10 % 2, bytes=True)
    return f"#{red:02x}{green:02x}{blue:02x}"


def _embed(figure: Figure, kind: str) -> str:
    with warnings.catch_warnings(action="ignore"):
        figure.savefig(out := io.BytesIO(), format=kind, dpi=140, metadata={"Date": None} if kind == "svg" else None)
    return data_url(out.getvalue(), "image/svg+xml" if kind == "svg" else "image/png")


def _plot(across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=_INCHES, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.grid(alpha=0.25)
    return figure, axes


@rc_context(_STYLE)
def learning_curves(groups: list[list[list[dict[str, Any]]]]) -> dict[str, str]:
    """Take each group's runs, each as its epochs' lines. The page has the legend, so that long names can wrap."""
    epoch_figure, by_epoch = _plot("epoch", "val accuracy, %")
    time_figure, by_time = _plot("minutes of training", "val accuracy, %")
    for number, runs in enumerate(groups):
        for lines in runs:
            accuracy = [100 * line["val_accuracy"] for line in lines]
            style: Any = {"color": colour(number), "linewidth": 1.4, "marker": "." if len(lines) < 12 else ""}
            by_epoch.plot([line["epoch"] for line in lines], accuracy, **style)
            by_time.plot([line["seconds"] / 60 for line in lines], accuracy, **style)
    by_epoch.locator_params("x", integer=True, min_n_ticks=1)
    by_time.locator_params("x", nbins=5)
    return {"epoch": _embed(epoch_figure, "svg"), "minutes": _embed(time_figure, "svg")}


@rc_context(_STYLE)
def coverage(curve: list[dict[str, Any]], thresholds: dict[str, Any]) -> str:
    """Take what `measures.Coverage` returns."""
    figure, axes = _plot("coverage: images accepted, %", "accuracy on those, %")
    shares = [100 * row["coverage"] for row in curve]
    low, high = 100 * np.array([row["confidence_interval"] for row in curve]).T
    accuracy = [100 * row["accuracy"] for row in curve]
    axes.plot(shares, accuracy, color=_BLUE, marker="." if len(curve) < 12 else "", label="accuracy")
    axes.axhline(100 * thresholds["wanted_precision"], color=_GREY, linestyle="--", linewidth=1, label="wanted")
    if row := thresholds["measured"]:
        point = 100 * row["coverage"], 100 * row["accuracy"]
        axes.plot(*point, "o", color=_ORANGE, label=f"threshold {row['threshold']:.3f}")
    bottom = max(min(*accuracy, 100 * thresholds["wanted_precision"]) - 10, 0)
    axes.fill_between(shares, low, high, color=_BLUE, alpha=0.15, linewidth=0, label="95% interval")
    axes.set(xlim=(0, 102), ylim=(bottom, 101))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return _embed(figure, "svg")


@rc_context(_STYLE)
def calibration(bins: dict[str, np.ndarray]) -> str:
    """Take what `measures.calibration_bins` returns."""
    figure, axes = _plot("confidence, %", "accuracy, %")
    axes.plot([0, 100], [0, 100], color=_GREY, linestyle="--", linewidth=1, label="perfect calibration")
    areas = 6 + 150 * bins["samples"] / bins["samples"].max()
    axes.scatter(100 * bins["confidence"], 100 * bins["accuracy"], areas, _BLUE, label="images of like confidence")
    figure.legend(loc="outside upper center", frameon=False)
    return _embed(figure, "svg")


def template_plane(templates: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the plane through three classes' templates, as columns."""
    return np.linalg.qr((templates[1:] - templates[0]).T)[0]


@rc_context(_STYLE)
def feature_picture(panels: dict[str, tuple[np.ndarray, np.ndarray]]) -> str:
    """Take each panel's points in the plane, with their labels from 0 to 2."""
    figure = Figure(figsize=(_INCHES[0], 2.5), layout="constrained")
    row = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, (points, labels)) in zip(row, panels.items(), strict=True):
        axes.scatter(*points.T, c=np.array(FEATURE_COLOURS)[labels], s=5, alpha=0.7, linewidths=0)
        axes.set(title=title, xlabel="first direction", xticks=[], yticks=[])
    row[0].set_ylabel("second direction")
    return _embed(figure, "png")
