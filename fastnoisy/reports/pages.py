"""Rendering a template. Every value is escaped, so class names and paths stay text."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fastnoisy.storage.files import write_text
from fastnoisy.storage.ownership import peek, single_file
from fastnoisy.storage.urls import PathLike, Place, locate

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def is_page(path: Place, title: str) -> bool:
    """Return whether a file starts as base.html does with this title."""
    start = peek(path)
    return start.startswith(b"<!doctype html>\n") and f'content="{_POLICY}">\n<title>{title}</title>'.encode() in start


class PageFile:
    """A command's one page, which replaces an earlier page of its kind and nothing else."""

    def __init__(self, path: PathLike, command: str, title: str) -> None:
        self._path = locate(path)
        self._output = single_file(self._path, command, lambda file: is_page(file, title))

    def write(self, template: str, **values: Any) -> None:
        with self._output.replacing([self._path.name]) as stage:
            write_page(stage / self._path.name, template, **values)


def write_page(path: Place, template: str, **values: Any) -> None:
    write_text(path, render_page(template, **values))


def render_page(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("fastnoisy.reports"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["percent"] = lambda value: "-" if value is None else f"{value:.1%}"
    environment.filters["count"] = "{:,}".format
    return environment.get_template(template).render(**values)


def data_url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
