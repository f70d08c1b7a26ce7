"""What it takes to build a model again without its weights. A run records it, and so needs no folder or hub later."""

from dataclasses import dataclass, field
from typing import Any

import timm
from timm.models import parse_model_name
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path

from fastnoisy.errors import unknown

_CONFIG_KEYS = ("input_size", "fixed_input_size", "mean", "std")


@dataclass(frozen=True)
class Architecture:
    name: str
    """In timm's registry."""
    arguments: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    """The preprocessing that the weights were trained with, where it is not the registry's."""
    enlarges_bicubic: bool = False
    """Whether thumbnails are enlarged with a bicubic filter, as a frozen encoder's are. Training's is bilinear."""

    @classmethod
    def of(cls, model: str) -> "Architecture":
        """Look up a timm name, or read the configuration of a `local-dir:` or `hf-hub:` model."""
        if ":" not in model:
            if not timm.is_model(model):
                raise unknown("model", model, timm.list_models())
            return cls(model)
        source, place = parse_model_name(model)
        read: Any = load_model_config_from_path if source == "local-dir" else load_model_config_from_hf
        config, name, arguments = read(place)
        return cls(name, arguments, {key: config[key] for key in _CONFIG_KEYS if key in config})

    def fixed_side(self) -> int | None:
        """Return the one image size that the model takes as it is, if it is of that kind."""
        published = timm.get_pretrained_cfg(self.name)
        config = (vars(published) if published else {}) | self.config
        return config["input_size"][-1] if config.get("fixed_input_size") else None
