"""Ways to train on noisy labels: the interface in base.py, and one file to a method."""

from importlib import import_module

from fastnoisy.errors import unknown
from fastnoisy.methods.base import Method

METHODS = {
    "ce": "fastnoisy.methods.ce:CrossEntropy",
    "dat": "fastnoisy.methods.dat:Dat",
    "expertnet": "fastnoisy.methods.expertnet:ExpertNet",
}


def find_method(name: str) -> type[Method]:
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    module, _, attribute = METHODS[name].partition(":")
    return getattr(import_module(module), attribute)
