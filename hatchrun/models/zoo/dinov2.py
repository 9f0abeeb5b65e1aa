"""The default pretrained backbone: DINOv2-S (Oquab et al. 2024), with a cheap last block."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear

from hatchrun.models.summaries import ROWS, SummaryProbe, summarise

WEIGHTS = "vit_small_patch14_dinov2.lvd142m"  # timm's name for the pretrained weights
# Their commit on Hugging Face. A later upload changes nothing, and a cached copy needs no network.
REVISION = "4610ca143709d58a633b6397a74412c2c3842454"
SIZE = 168  # the default input size, in pixels
ATTENTION_RATE = 4.0  # as a multiple of the other weights' learning rate


class DinoV2(nn.Module):
    """The head reads the class token, and the mean patch token from before the last block.

    The last block then has only the class token to compute, which is a tenth of its work. The
    blocks before it pass on summaries for a second probe, as further rows after the tokens.
    """

    def __init__(self, vit: nn.Module, classes: int, summarises: bool = True) -> None:
        super().__init__()
        self.embed = _Embedding(vit)
        *first, last = vit.get_submodule("blocks").children()
        # Every third block, and the last few. Neighbouring early blocks add nothing to each other.
        read = [i for i in range(len(first)) if summarises and (i % 3 == 2 or i + 3 >= len(first))]
        self.blocks = nn.Sequential(
            *(_Block(x, sum(k < i for k in read), i in read) for i, x in enumerate(first)), last
        )
        self.trunk_end = f"blocks.{len(first) - 1}"  # what `method.share=auto` stands for
        # Most of a member's gain comes from learning where to look, so its attention learns faster.
        self.rate_factors = {
            f"blocks.{len(first)}.{x}": ATTENTION_RATE for x in ("norm1", "attn.qkv")
        }
        self.norm: Any = vit.get_submodule("norm")
        self.drop = nn.Dropout(0.1)
        self.tokens, width = self.embed.pos_embed.shape[1:]
        self.probe = SummaryProbe(len(read), width, classes) if summarises else None
        self.head = nn.Linear(2 * width + classes * summarises, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        *first, last = self.blocks
        for block in first:
            x = block(x)
        summaries = x[:, self.tokens :]
        tokens = layer_norm(x, x.shape[-1:], eps=self.norm.eps)[:, : self.tokens]  # saves a copy
        token = self.norm(_class_token(last, x[:, 0], tokens))
        features = token, _affine(self.norm, tokens[:, 1:].mean(1))
        x = self.drop(torch.cat(features, 1))
        return self.head(self.probe(x, summaries) if self.probe else x)

    def pooled(self, x: Tensor) -> Tensor:
        """From the output of `trunk_end`: the patches' summary in the block before that."""
        return x[:, 1 - 2 * ROWS : -ROWS].flatten(1)


class _Block(nn.Module):
    """One of timm's blocks, which carries earlier blocks' summaries, and may add its own."""

    def __init__(self, block: Any, carried: int, summarises: bool) -> None:
        super().__init__()
        self.norm1, self.attn, self.ls1 = block.norm1, block.attn, block.ls1
        self.norm2, self.mlp, self.ls2 = block.norm2, block.mlp, block.ls2
        self.rows, self.summarises = carried * ROWS, summarises

    def forward(self, x: Tensor) -> Tensor:
        x, *rest = (x[:, : -self.rows], x[:, -self.rows :]) if self.rows else (x,)
        x = x + self.ls1(self.attn(self.norm1(x)))
        x = x + self.ls2(self.mlp(self.norm2(x)))
        rest += [summarise(x)] if self.summarises else []
        return torch.cat([x, *rest], 1) if rest else x


class _Embedding(nn.Module):
    def __init__(self, vit: nn.Module) -> None:
        super().__init__()
        self.patch_embed = vit.get_submodule("patch_embed")
        self.cls_token, self.pos_embed = map(vit.get_parameter, ("cls_token", "pos_embed"))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.cls_token.expand(x.shape[0], -1, -1), self.patch_embed(x)
        return torch.cat(tokens, 1) + self.pos_embed


def _affine(norm: Any, x: Tensor) -> Tensor:
    """The second half of a LayerNorm: its weights and biases."""
    return x * norm.weight + norm.bias


def _class_token(block: Any, token: Tensor, tokens: Tensor) -> Tensor:
    """The block's output for the class `token`, from all the normalised `tokens`.

    There is only one query. So it is cheaper to apply the key projection to that query than to
    every token, and to apply the value projection once, to the attention-weighted mean of the
    tokens. The norm's weights move likewise, so no gradient is needed for the tokens themselves.
    """
    attention, norm = block.attn, block.norm1
    heads, width = attention.num_heads, token.shape[-1]
    to_query, to_key, to_value = attention.qkv.weight.view(3, heads, -1, width)
    query_bias, _, value_bias = attention.qkv.bias.view(3, width)  # softmax cancels the key's bias
    query = linear(_affine(norm, tokens[:, 0]), to_query.flatten(0, 1), query_bias)
    query = torch.einsum("nhd,hdc->nhc", query.unflatten(1, (heads, -1)), to_key)
    weights = ((query * (norm.weight * attention.scale)) @ tokens.mT).softmax(-1)
    mixed = torch.einsum("nhc,hdc->nhd", _affine(norm, weights @ tokens), to_value)
    token = token + block.ls1(attention.proj(mixed.flatten(1) + value_bias))
    return token + block.ls2(block.mlp(block.norm2(token)))
