"""`micro_cnn`, a timm model of a hundred weights, with dropout. Importing this module registers it."""

from timm.models import register_model
from torch import nn


@register_model
def micro_cnn(**_):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Dropout(0.1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.num_features, model.pretrained_cfg = 8, {"input_size": (3, 8, 8)}
    return model
