"""The default pretrained backbone: DINOv2-S (Oquab et al. 2024), with cheaper last blocks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

WEIGHTS = "vit_small_patch14_dinov2.lvd142m"  # timm's name for the pretrained weights
# Their commit on Hugging Face. A later upload changes nothing, and a cached copy needs no network.
REVISION = "4610ca143709d58a633b6397a74412c2c3842454"
SIZE = 168  # the default input size, in pixels
KEPT_TOKENS = 0.5  # the fraction of the patches that the last two blocks see in training


class DinoV2(nn.Module):
    """The head reads the class token, and the mean patch token from before the last block.

    The last block then has only the class token to compute, which is a tenth of its work.
    """

    def __init__(self, vit: nn.Module, classes: int) -> None:
        super().__init__()
        self.embed = _Embedding(vit)
        self.blocks: nn.Sequential = vit.get_submodule("blocks")  # type: ignore[assignment]
        self.norm = vit.get_submodule("norm")
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(2 * self.embed.cls_token.shape[-1], classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        *first, second_last, last = self.blocks
        for block in first:
            x = block(x)
        x = second_last(_some_tokens(x) if self.training else x)
        features = self.norm(_class_token(last, x)), self.norm(x[:, 1:]).mean(1)
        return self.head(self.drop(torch.cat(features, 1)))


class _Embedding(nn.Module):
    def __init__(self, vit: nn.Module) -> None:
        super().__init__()
        self.patch_embed = vit.get_submodule("patch_embed")
        self.cls_token, self.pos_embed = map(vit.get_parameter, ("cls_token", "pos_embed"))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.cls_token.expand(x.shape[0], -1, -1), self.patch_embed(x)
        return torch.cat(tokens, 1) + self.pos_embed


def _some_tokens(x: Tensor) -> Tensor:
    """The class token and a random subset of the patches.

    Dropping patches saves work, and takes the place of augmentation.
    """
    count, patches = x.shape[0], x.shape[1] - 1
    order = torch.rand(count, patches, device=x.device).argsort(1)
    chosen = nn.functional.pad(order[:, : max(1, round(KEPT_TOKENS * patches))] + 1, (1, 0))
    return x[torch.arange(count, device=x.device)[:, None], chosen]


def _class_token(block: Any, x: Tensor) -> Tensor:
    """`block(x)[:, 0]`, without the other tokens' keys and values.

    There is only one query. So it is cheaper to apply the key projection to that query than to
    every token, and to apply the value projection once, to the attention-weighted mean of the
    tokens.
    """
    attention, tokens = block.attn, block.norm1(x)
    heads, width = attention.num_heads, x.shape[-1]
    to_query, to_key, to_value = attention.qkv.weight.view(3, heads, -1, width)
    query_bias, _, value_bias = attention.qkv.bias.view(3, width)  # softmax cancels the key's bias
    query = linear(tokens[:, 0], to_query.flatten(0, 1), query_bias).unflatten(1, (heads, -1))
    weights = torch.einsum("nhd,hdc->nhc", query * attention.scale, to_key) @ tokens.mT
    mixed = torch.einsum("nhc,hdc->nhd", weights.softmax(-1) @ tokens, to_value)
    token = x[:, 0] + block.ls1(attention.proj(mixed.flatten(1) + value_bias))
    return token + block.ls2(block.mlp(block.norm2(token)))
