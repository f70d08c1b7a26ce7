"""Small networks for the tests of the inference pass."""

import timm
import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from timm.models.vision_transformer import VisionTransformer

SIDE = 32


def resnet(block, **options):
    return ResNet(block, (1, 2, 1, 1), num_classes=0, channels=(16, 16, 32, 32), **options)


def vit(**options):
    return VisionTransformer(SIDE, 8, num_classes=0, embed_dim=32, depth=2, num_heads=2, **options)


FOLDED = {
    "basic": lambda: resnet(BasicBlock),
    "bottleneck": lambda: resnet(Bottleneck, drop_rate=0.5),
    "resnext": lambda: resnet(Bottleneck, cardinality=4, base_width=32),
    "dilated": lambda: resnet(Bottleneck, output_stride=16),
    "dinov2": lambda: vit(init_values=0.5, drop_path_rate=0.5),
    "registers": lambda: vit(init_values=0.5, reg_tokens=4, no_embed_class=True),
    "clip": lambda: vit(pre_norm=True, qkv_bias=False),
    "mean": lambda: vit(global_pool="avg"),
    "no_class_token": lambda: vit(global_pool="avg", class_token=False, fc_norm=False),
}
PLAIN = {
    "resnet_d": lambda: resnet(Bottleneck, avg_down=True),
    "squeezed": lambda: resnet(Bottleneck, block_args={"attn_layer": "se"}),
    "quick_gelu": lambda: vit(act_layer="quick_gelu"),
    "tanh_gelu": lambda: vit(act_layer="gelu_tanh"),
    "qk_norm": lambda: vit(qk_norm=True),
    "rms_norm": lambda: vit(norm_layer="rmsnorm"),
    "attention_pool": lambda: vit(global_pool="map"),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=0),
}


@torch.no_grad()
def build(name):
    """Return a network in which no bias, norm or statistic has its neutral value, which would hide a wrong fold."""
    net = (FOLDED | PLAIN)[name]()
    for key, tensor in net.state_dict().items():
        if key.endswith(("bias", "running_mean", "token", "pos_embed")):
            tensor.normal_(0, 0.2)
        elif tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
        elif tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    return net.eval()


def images(count, side=SIDE):
    return torch.randn(count, side, side, 3).permute(0, 3, 1, 2)
