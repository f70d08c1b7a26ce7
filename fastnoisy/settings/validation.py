"""Checking values against a settings class."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from fastnoisy.errors import FastnoisyError, unknown

S = TypeVar("S")


def validate(kind: type[S], values: Mapping[str, Any]) -> S:
    """Build the settings class `kind`, refusing unknown keys and values out of range."""
    import pydantic

    valid = flatten(dataclasses.asdict(kind()))  # type: ignore[call-overload]
    sections = {name.partition(".")[0] for name in valid}
    for name in [*flatten(values), *values]:
        if name not in valid and name not in sections:
            raise unknown("setting", name, valid)
    if dotted := [name for name in values if "." in name]:
        raise FastnoisyError(f"Write the setting {dotted[0]!r} as a key of the table {dotted[0].partition('.')[0]!r}.")
    try:
        return pydantic.TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(map(str, fault["loc"]))
        raise FastnoisyError(f"The setting {name} cannot be {fault['input']!r}. {fault['msg']}.") from None


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn {"dat": {"beta": 1}} into {"dat.beta": 1}."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": leaf for inner, leaf in value.items()}
        else:
            flat[name] = value
    return flat
