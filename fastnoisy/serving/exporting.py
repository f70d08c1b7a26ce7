"""`fastnoisy export`: a run's classifier as a folder that timm loads, and as ONNX."""

import logging
import sys
import warnings
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from fastnoisy.errors import FastnoisyError
from fastnoisy.models.classifier import Head
from fastnoisy.storage.files import local_copy, write_json
from fastnoisy.storage.locks import exclusive
from fastnoisy.storage.ownership import Output, peek, peek_json
from fastnoisy.storage.urls import PathLike, Place, locate
from fastnoisy.training.checkpoints import copied, write_tensors
from fastnoisy.training.trained import Trained

_CONFIG, _WEIGHTS, _ONNX = "config.json", "model.safetensors", "model.onnx"


def export(run: PathLike, out: PathLike, *, onnx: bool = False, checkpoint: str = "best") -> dict[str, Any]:
    """Write the image-only classifier for `timm.create_model("local-dir:OUT", pretrained=True)`. Return its config."""
    folder = locate(out)
    if onnx and find_spec("onnxscript") is None:
        raise FastnoisyError("--onnx needs onnx and onnxscript. Install fastnoisy's `onnx` extra.")
    output = Output(folder, "export", _recognise)
    names = [_WEIGHTS, _ONNX, _CONFIG] if onnx else [_WEIGHTS, _CONFIG]
    output.check(names)
    trained = Trained.load(run, checkpoint)
    if trained.method.module.backbone.is_own:
        raise FastnoisyError(f"timm cannot build the module that {run} trained. Get it with fastnoisy.load in Python.")
    config = _config(trained)
    model = _timm_model(trained, config)
    with exclusive(folder), output.replacing(names) as stage:
        write_json(stage / _CONFIG, config)
        write_tensors(stage / _WEIGHTS, copied(model.state_dict()), {})
        if onnx:
            _write_onnx(stage / _ONNX, model, trained.position.image_size)
    return config


def _recognise(folder: Place) -> list[str]:
    config = peek_json(folder / _CONFIG)
    mark = config.get("fastnoisy")
    if not ("pretrained_cfg" in config and isinstance(mark, dict) and mark.keys() >= {"method", "epoch"}):
        return []
    marks = {
        _CONFIG: True,
        _WEIGHTS: peek(folder / _WEIGHTS)[8:].startswith(b'{"__metadata__":{"format":"pt"},'),  # a run's have more
        _ONNX: _is_our_graph(folder / _ONNX),
    }
    return [name for name, is_marked in marks.items() if is_marked]


def _is_our_graph(path: Place) -> bool:
    if b"pytorch" not in peek(path, 16):  # the producer's name comes first
        return False
    if find_spec("onnx") is None:
        raise FastnoisyError(f"{path} may be an earlier export's. Move it away, or install fastnoisy's `onnx` extra.")
    import onnx

    with local_copy(path) as local:
        graph = onnx.load(local, load_external_data=False).graph
    return [value.name for value in (*graph.input, *graph.output)] == ["images", "logits"]


def _config(trained: Trained) -> dict[str, Any]:
    settings = trained.method.settings
    backbone = trained.method.module.backbone
    size = trained.position.image_size
    original = backbone.net.pretrained_cfg
    preprocessing = {
        "input_size": [3, size, size],
        "fixed_input_size": backbone.has_fixed_size,
        "interpolation": "bicubic" if backbone.architecture.enlarges_bicubic else "bilinear",
        "crop_pct": settings.eval_crop,
        "crop_mode": "center",
        "mean": list(backbone.mean),
        "std": list(backbone.std),
        "num_classes": len(trained.classes),
    }
    return {
        "architecture": backbone.architecture.name.partition(".")[0],
        "num_classes": len(trained.classes),
        "num_features": backbone.features,
        "label_names": trained.classes,
        "model_args": {key: value for key, value in backbone.architecture.arguments.items() if key != "num_classes"},
        "pretrained_cfg": preprocessing
        | {name: original[name] for name in ("first_conv", "classifier") if name in original},
        "fastnoisy": {
            "method": settings.method,
            "epoch": trained.position.epoch,
            "label_version": settings.label_version,
        },
    }


def _timm_model(trained: Trained, config: dict[str, Any]) -> nn.Module:
    """Put the backbone and the head into timm's own classifier, and check that it computes what the run does."""
    module = trained.method.module.cpu()
    name = config["architecture"]
    if not isinstance(module.head, Head):
        raise FastnoisyError(
            "timm's models have a linear head, and this run has --dat.head-width. Use `fastnoisy predict`."
        )
    model: Any = timm.create_model(name, num_classes=config["num_classes"], **config["model_args"]).eval()
    weights = model.state_dict()
    # What the backbone lacks is the classifier: one linear layer or 1x1 convolution, or two that are averaged.
    for key in model.load_state_dict(module.backbone.net.state_dict(), strict=False).missing_keys:
        source = module.head.bias if key.endswith("bias") else module.head.weight
        if source.numel() == weights[key].numel():
            weights[key].copy_(source.detach().view_as(weights[key]))
    images = torch.randn(2, *config["pretrained_cfg"]["input_size"])
    with torch.no_grad():
        if not torch.allclose(model(images), module.classify(images), rtol=1e-3, atol=1e-3):
            raise FastnoisyError(
                f"timm's {name} has more than a linear layer in its head, so this run does not fit it."
            )
    return model


def _write_onnx(path: Path, model: nn.Module, size: int) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model,
            (torch.zeros(2, 3, size, size),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        path.write_bytes(program.model_proto.SerializeToString())
