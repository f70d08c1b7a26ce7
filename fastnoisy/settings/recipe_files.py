"""Recipes: TOML files of training settings, the shipped ones or a user's."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastnoisy.errors import FastnoisyError, unknown
from fastnoisy.settings.training import Settings
from fastnoisy.settings.validation import validate
from fastnoisy.storage.urls import PathLike

RECIPES = Path(__file__).parent / "recipes"


def resolve(recipe: PathLike | None, overrides: Mapping[str, Any]) -> Settings:
    """Apply the recipe to the defaults, and `overrides` to the result."""
    values = {} if recipe is None else _read_recipe(recipe)
    for name, value in overrides.items():
        is_section = isinstance(value, Mapping) and isinstance(values.get(name), Mapping)
        values[name] = {**values[name], **value} if is_section else value
    return validate(Settings, values)


def _read_recipe(recipe: PathLike) -> dict[str, Any]:
    shipped = {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}
    path = Path(str(recipe))
    if not path.is_file():
        if str(recipe) not in shipped:
            raise FastnoisyError(f"{unknown('recipe', str(recipe), shipped)} Or give the path of a TOML file.")
        path = shipped[str(recipe)]
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise FastnoisyError(f"The recipe {path} is not valid TOML in UTF-8: {error}") from None
