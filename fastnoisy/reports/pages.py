"""Rendering a template. Every value is escaped, so class names and paths stay text."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fastnoisy.storage.files import write_text
from fastnoisy.storage.ownership import peek
from fastnoisy.storage.urls import Place

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def is_page(path: Place, title: str) -> bool:
    """Return whether a file starts as base.html does with this title."""
    start = peek(path)
    return start.startswith(b"<!doctype html>\n") and f'content="{_POLICY}">\n<title>{title}</title>'.encode() in start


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
