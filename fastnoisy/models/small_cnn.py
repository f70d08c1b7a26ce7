"""`small_cnn`: four convolutions for images of 8 to 32 pixels, registered with timm."""

from typing import Any

from timm.models import register_model
from torch import nn


class SmallCnn(nn.Sequential):
    num_features = 128
    pretrained_cfg = {"input_size": (3, 32, 32), "mean": (0.5,) * 3, "std": (0.5,) * 3}  # noqa: RUF012

    def __init__(self, num_classes: int) -> None:
        layers: list[nn.Module] = []
        for before, after, stride in ((3, 32, 1), (32, 64, 2), (64, 64, 1), (64, self.num_features, 2)):
            layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
        head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


@register_model
def small_cnn(pretrained: bool = False, num_classes: int = 1000, **_: Any) -> SmallCnn:
    if pretrained:
        raise RuntimeError("small_cnn has no pretrained weights")
    return SmallCnn(num_classes)
