"""`fastnoisy train` on the command line."""

import argparse
from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated

import fastnoisy
from fastnoisy.cli.arguments import DataFolder, RunFolder, Unprefixed
from fastnoisy.console import say
from fastnoisy.settings import Settings, resolve


def command_for(arguments: list[str]) -> Callable[..., None]:
    """Return the command, with the defaults that a --recipe among the arguments sets."""
    defaults = _recipe_defaults(arguments)

    def train(
        data: DataFolder,
        run: RunFolder,
        /,
        recipe: str | None = None,
        settings: Annotated[Settings, Unprefixed] = defaults,
    ) -> None:
        """Train a classifier, alone or under torchrun. The same command resumes.

        Args:
            data: The data set's folder.
            run: The folder for weights, checkpoints and metrics.
            recipe: A TOML file of settings, or the name of a shipped one. Flags override it.
        """
        summary = fastnoisy.train(data, run, **asdict(settings))
        say(f"The best val accuracy is {summary['best_val_accuracy']:.1%}, at epoch {summary['best_epoch']}.")
        if summary.get("teacher", {}).get("is_better"):
            say(
                f"The teacher with a linear head is better, at {summary['teacher']['val_accuracy']:.1%}. "
                "To use it, give `eval`, `predict` or `export` the flag --checkpoint teacher."
            )

    return train


def _recipe_defaults(arguments: list[str]) -> Settings:
    """Read --recipe ahead of the other flags, because it sets their defaults."""
    parser = argparse.ArgumentParser("fastnoisy train", add_help=False, allow_abbrev=False)
    parser.add_argument("--recipe")
    recipe = parser.parse_known_args(arguments)[0].recipe
    return Settings() if recipe is None else resolve(recipe, {})
