"""Train image classifiers on huge, badly labelled web data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastnoisy.errors import FastnoisyError, PreemptedError

if TYPE_CHECKING:
    from fastnoisy import kernels
    from fastnoisy.auditing.audit import audit
    from fastnoisy.auditing.classes import classes
    from fastnoisy.auditing.label_issues import find_label_issues
    from fastnoisy.auditing.relabel import relabel
    from fastnoisy.auditing.review import review
    from fastnoisy.cli.diagnosis import doctor
    from fastnoisy.cli.digits_demo import demo
    from fastnoisy.loading.public_loader import loader
    from fastnoisy.loading.torch_dataset import Dataset
    from fastnoisy.models.own_modules import register_model
    from fastnoisy.reports.comparison import compare
    from fastnoisy.reports.evaluation import eval
    from fastnoisy.serving.embedding import embed
    from fastnoisy.serving.exporting import export
    from fastnoisy.serving.modules import load
    from fastnoisy.serving.prediction import predict
    from fastnoisy.shards.corrections import corrections
    from fastnoisy.shards.inspection import inspect
    from fastnoisy.shards.writer import shard
    from fastnoisy.training.api import train

__all__ = [
    "Dataset",
    "FastnoisyError",
    "PreemptedError",
    "audit",
    "classes",
    "compare",
    "corrections",
    "demo",
    "doctor",
    "embed",
    "eval",
    "export",
    "find_label_issues",
    "inspect",
    "kernels",
    "load",
    "loader",
    "predict",
    "register_model",
    "relabel",
    "review",
    "shard",
    "train",
]

# Imported on first use, so that `fastnoisy --help` does not wait for torch.
_HOMES = {
    "Dataset": "loading.torch_dataset",
    "audit": "auditing.audit",
    "classes": "auditing.classes",
    "compare": "reports.comparison",
    "corrections": "shards.corrections",
    "demo": "cli.digits_demo",
    "doctor": "cli.diagnosis",
    "embed": "serving.embedding",
    "eval": "reports.evaluation",
    "export": "serving.exporting",
    "find_label_issues": "auditing.label_issues",
    "inspect": "shards.inspection",
    "load": "serving.modules",
    "loader": "loading.public_loader",
    "predict": "serving.prediction",
    "register_model": "models.own_modules",
    "relabel": "auditing.relabel",
    "review": "auditing.review",
    "shard": "shards.writer",
    "train": "training.api",
}


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module("fastnoisy.kernels")
    if name in _HOMES:
        return getattr(import_module(f"fastnoisy.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fastnoisy' has no attribute {name!r}")
