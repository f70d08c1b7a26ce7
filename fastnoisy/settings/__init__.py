"""Settings: their defaults, their limits, and the recipes that change them.

Nothing here imports torch, so that `--help` is instant.
"""

from fastnoisy.settings.auditing import AuditSettings
from fastnoisy.settings.recipe_files import RECIPES, resolve
from fastnoisy.settings.sharding import ShardSettings
from fastnoisy.settings.training import BASE_BATCH, NO_TEACHER, RUNTIME_SETTINGS, Settings, defining
from fastnoisy.settings.validation import flatten, validate

__all__ = [
    "BASE_BATCH",
    "NO_TEACHER",
    "RECIPES",
    "RUNTIME_SETTINGS",
    "AuditSettings",
    "Settings",
    "ShardSettings",
    "defining",
    "flatten",
    "resolve",
    "validate",
]
