"""Networks: timm backbones, heads and the Expert."""
