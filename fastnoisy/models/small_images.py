"""Networks for images of 8 to 32 pixels, registered with timm: two cheap ones, and those of the two papers."""

from typing import Any

from timm.models import build_model_with_cfg, register_model
from torch import nn

_PREPROCESSING = {"input_size": (3, 32, 32), "mean": (0.5,) * 3, "std": (0.5,) * 3}


class SmallCnn(nn.Sequential):
    def __init__(self, layers: list[nn.Module], features: int, num_classes: int = 1000, **_: Any) -> None:
        super().__init__(*layers, nn.Linear(features, num_classes) if num_classes else nn.Identity())
        self.num_features = features
        self.num_classes = num_classes


def _build(name: str, layers: list[nn.Module], features: int, pretrained: bool, options: dict[str, Any]) -> SmallCnn:
    """For an exported folder, timm passes a `pretrained_cfg` with the preprocessing and the weights' place."""
    exported = options.pop("pretrained_cfg", None)
    if pretrained and not exported:
        raise RuntimeError("it has no pretrained weights")
    config = _PREPROCESSING | {"first_conv": "0", "classifier": str(len(layers))} | (exported or {})
    return build_model_with_cfg(
        SmallCnn, name, pretrained, pretrained_cfg=config, layers=layers, features=features, **options
    )


def _convolution(before: int, after: int, *, stride: int = 1, padding: int = 1, leaky: bool = False) -> list[nn.Module]:
    activation = nn.LeakyReLU(0.01, inplace=True) if leaky else nn.ReLU(inplace=True)
    return [nn.Conv2d(before, after, 3, stride, padding, bias=False), nn.BatchNorm2d(after), activation]


@register_model
def small_cnn(pretrained: bool = False, **options: Any) -> SmallCnn:
    """Four convolutions."""
    layers: list[nn.Module] = []
    for before, after, stride in ((3, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2)):
        layers += _convolution(before, after, stride=stride)
    return _build("small_cnn", [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()], 128, pretrained, options)


@register_model
def pooled_cnn(pretrained: bool = False, **options: Any) -> SmallCnn:
    """Four convolutions with a pool between them. It is no dearer than `small_cnn`, and has three times the weights."""
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        convolution, norm, activation = _convolution(before, after)
        layers += [convolution, nn.MaxPool2d(2), norm, activation]  # pooling first leaves a quarter to normalise
    layers += _convolution(128, 256)
    return _build("pooled_cnn", [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()], 256, pretrained, options)


@register_model
def expertnet_cnn(pretrained: bool = False, **options: Any) -> SmallCnn:
    """ExpertNet's 12-layer Amateur: three blocks of two convolutions and a pool, then 256 units."""
    layers: list[nn.Module] = []
    for before, after in ((3, 64), (64, 128), (128, 196)):
        layers += [*_convolution(before, after), *_convolution(after, after), nn.MaxPool2d(2)]
    dense = [nn.Linear(196 * 16, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU(inplace=True)]
    return _build("expertnet_cnn", [*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), *dense], 256, pretrained, options)


@register_model
def dat_cnn(pretrained: bool = False, **options: Any) -> SmallCnn:
    """DAT's generator, Co-teaching's nine convolutions. It needs 28 pixels or more."""
    layers: list[nn.Module] = []
    for before, after in ((3, 128), (128, 256)):
        for channels in (before, after, after):
            layers += _convolution(channels, after, leaky=True)
        layers += [nn.MaxPool2d(2), nn.Dropout2d(0.25)]
    for before, after in ((256, 512), (512, 256), (256, 128)):
        layers += _convolution(before, after, padding=0, leaky=True)
    return _build("dat_cnn", [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()], 128, pretrained, options)
