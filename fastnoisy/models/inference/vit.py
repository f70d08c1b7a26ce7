"""A plain ViT with its LayerNorms' weights and its LayerScales folded into the linear layers beside them."""

import math
from typing import Any

import torch
from timm.layers import DropPath, LayerNorm, Mlp, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn
from torch.nn import functional

from fastnoisy.models.inference.layers import Backend, Convolution, Linear, Weights

_IDLE = (nn.Identity, nn.Dropout, DropPath)
_LAYERS = {"norm1", "attn", "attn.qkv", "attn.proj", "ls1", "norm2", "mlp", "mlp.fc1", "mlp.act", "mlp.fc2", "ls2"}
_SAFE_TOTAL = 2.0**64
"""Sums of attention weights between its inverse and itself are far from bf16's limits of 2 to the power of +-126."""


class FoldedViT:
    @staticmethod
    def fits(net: Any) -> bool:
        """Say whether it is a ViT of one image size with plain blocks, pooled by its class token or by the mean."""
        if type(net) is not VisionTransformer or type(net.patch_embed) is not PatchEmbed:
            return False
        if net.dynamic_img_size or net.patch_embed.dynamic_img_pad or net.global_pool not in ("token", "avg"):
            return False
        norms = net.norm_pre, net.norm, net.fc_norm
        has_plain_norms = all(type(norm) is nn.Identity or _is_layer_norm(norm) for norm in norms)
        return has_plain_norms and type(net.patch_embed.norm) is nn.Identity and all(map(_is_plain, net.blocks))

    def __init__(self, net: Any, tensors: dict[str, torch.Tensor], dtype: torch.dtype, backend: Backend) -> None:
        weights = Weights(net, tensors)
        weight, bias = weights.affine(net.patch_embed.proj)
        self.patches = Convolution(weight, bias.to(dtype), backend, net.patch_embed.proj)
        self.prefix = net.num_prefix_tokens
        self.start = _tokens_without_patches(net, weights, len(bias)).to(dtype)
        self.blocks = [_Block(block, weights, dtype, backend) for block in net.blocks]
        self.first_norm = _Norm(net.norm_pre, weights)
        self.last_norm = _Norm(net.norm, weights)
        self.pooled_norm = _Norm(net.fc_norm, weights)
        self.by_class_token = net.global_pool == "token"
        self.first_pooled = 0 if self.by_class_token or getattr(net, "pool_include_prefix", False) else self.prefix

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        x = self.start.repeat(len(images), 1, 1)
        x[:, self.prefix :] += self.patches(images).flatten(2).transpose(1, 2)
        x = self.first_norm(x)
        for block in self.blocks:
            x = block(x, class_token_only=self.by_class_token and block is self.blocks[-1])
        return self.pooled_norm(self.last_norm(x.float())[:, self.first_pooled :].mean(1))


def _is_plain(block: Any) -> bool:
    if type(block) is not Block or type(block.mlp) is not Mlp or type(block.attn).__name__ != "Attention":
        return False
    layers = {name for name, layer in block.named_modules() if name and not isinstance(layer, _IDLE)}
    has_exact_gelu = type(block.mlp.act).__name__ == "GELU" and getattr(block.mlp.act, "approximate", "none") == "none"
    return layers <= _LAYERS and has_exact_gelu and _is_layer_norm(block.norm1)


def _is_layer_norm(norm: Any) -> bool:
    return type(norm) in (nn.LayerNorm, LayerNorm) and norm.elementwise_affine


def _tokens_without_patches(net: Any, weights: Weights, width: int) -> torch.Tensor:
    """Return the class and register tokens and the positions, as (1, tokens, width)."""
    prefix = [token for name in ("cls_token", "reg_token") if (token := weights.get(net, name)) is not None]
    zeros = weights.get(net.patch_embed.proj, "weight").new_zeros(1, net.patch_embed.num_patches, width)
    tokens = torch.cat([*prefix, zeros], 1)
    if (positions := weights.get(net, "pos_embed")) is not None:
        tokens[:, -positions.shape[1] :] += positions  # some models give the prefix no position
    return tokens


class _Norm:
    """A LayerNorm outside the blocks, or the identity that stands in its place."""

    def __init__(self, norm: Any, weights: Weights) -> None:
        self.parameters = None if type(norm) is nn.Identity else (*weights.affine(norm), norm.eps)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.parameters is None:
            return x
        return functional.layer_norm(x.float(), x.shape[-1:], *self.parameters).to(x.dtype)


class _Block:
    def __init__(self, block: Any, weights: Weights, dtype: torch.dtype, backend: Backend) -> None:
        def after_norm(norm: nn.Module, linear: nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
            gain, shift = weights.affine(norm)
            weight, bias = weights.affine(linear)
            return weight * gain, bias + weight @ shift

        def before_scale(linear: nn.Module, scale: nn.Module) -> Linear:
            weight, bias = weights.affine(linear)
            gain = weights.get(scale, "gamma", torch.ones_like(bias))
            return Linear(weight * gain[:, None], (bias * gain).to(dtype), backend)

        weight, bias = after_norm(block.norm1, block.attn.qkv)
        width = len(bias) // 3
        to_base_2 = block.attn.scale / math.log(2)
        weight[:width] *= to_base_2
        bias[:width] *= to_base_2
        bias[width : 2 * width] = 0  # the keys' bias moves all of a query's scores alike, which only costs precision
        self.qkv = Linear(weight, bias.to(dtype), backend)
        self.project = before_scale(block.attn.proj, block.ls1)
        weight, bias = after_norm(block.norm2, block.mlp.fc1)
        self.widen = Linear(weight, bias.to(dtype), backend)
        self.narrow = before_scale(block.mlp.fc2, block.ls2)
        self.heads = block.attn.num_heads
        self.eps = block.norm1.eps
        # Without AMX, the CPU's flash attention does not use the bf16 instructions, and takes over three times as long.
        self.by_products = backend == "oneDNN" and dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported()

    def __call__(self, x: torch.Tensor, *, class_token_only: bool) -> torch.Tensor:
        """Map (images, tokens, width) to the same, or to (images, 1, width). It may overwrite `x`."""
        images, tokens, width = x.shape
        qkv = self.qkv(self._normalise(x.view(-1, width))).view(images, tokens, 3, self.heads, -1)
        qkv = qkv.permute(2, 0, 3, 1, 4)
        queries, keys, values = qkv.contiguous() if self.by_products else qkv
        if class_token_only:
            x = x[:, :1].contiguous()
            queries = queries[:, :, :1]
        if self.by_products:
            mixed = attend_by_products(queries, keys, values)
        else:
            mixed = functional.scaled_dot_product_attention(queries, keys, values, scale=math.log(2))
        rows = x.view(-1, width)
        rows = self.project(mixed.transpose(1, 2).reshape(len(rows), -1), onto=rows)
        return self.narrow(self.widen(self._normalise(rows), "gelu"), onto=rows).view(x.shape)

    def _normalise(self, rows: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(rows, rows.shape[1:], eps=self.eps)


def attend_by_products(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return attention with a softmax of base 2.

    It subtracts each row's maximum only if it must, and divides after the product, where there are fewer numbers.
    """
    weights = (queries @ keys.mT).exp2_()
    totals = weights.sum(-1, keepdim=True)
    if not 1 / _SAFE_TOTAL < float(totals.min()) <= float(totals.max()) < _SAFE_TOTAL:
        scores = queries @ keys.mT
        weights = scores.sub_(scores.amax(-1, keepdim=True)).exp2_()
        totals = weights.sum(-1, keepdim=True)
    return (weights @ values).div_(totals)
