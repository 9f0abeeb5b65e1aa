"""The default backbone against timm's, from which it takes its weights."""

import pytest
import timm
import torch
from torch import nn
from torch.nn.functional import layer_norm

from hatchrun.models.cut import find_cuts
from hatchrun.models.inspection import inspect_model
from hatchrun.models.zoo import dinov2


@pytest.fixture
def vit():
    torch.manual_seed(0)
    options = {"img_size": 42, "embed_dim": 24, "num_heads": 2, "init_values": 0.5}
    model = timm.create_model(dinov2.WEIGHTS, **options).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def test_the_head_reads_timms_class_token(vit):
    model, x = dinov2.DinoV2(vit, 2).eval(), torch.randn(3, 3, 42, 42)
    model.head = nn.Identity()
    tokens, blocks = vit.forward_intermediates(x, norm=True, output_fmt="NLC")
    torch.testing.assert_close(model(x)[:, :48], torch.cat([tokens[:, 0], blocks[10].mean(1)], 1))


def test_the_trunk_passes_on_the_tokens_and_five_blocks_summaries(vit):
    model, x = dinov2.DinoV2(vit, 2).eval(), torch.randn(3, 3, 42, 42)
    _, blocks = vit.forward_intermediates(x, [2, 5, 8, 9, 10], True, output_fmt="NLC")
    expected = [torch.cat(blocks[-1][::-1], 1)]
    for pair in blocks:
        patches, token = (layer_norm(each, [24]) for each in pair)
        rows = token[:, 0], patches.mean(1), patches.std(1, correction=0), patches.amax(1)
        expected.append(torch.stack(rows, 1))
    trunk = find_cuts(model, x)[model.trunk_end].trunk(model)
    torch.testing.assert_close(trunk(x), torch.cat(expected, 1))


@torch.no_grad()
def test_the_two_probes_are_averaged_in_logits_and_only_the_head_trains(vit):
    model, x = dinov2.DinoV2(vit, 2).eval(), torch.randn(5, 3, 42, 42)
    summaries = find_cuts(model, x)[model.trunk_end].trunk(model)(x)[:, 10:].flatten(1)
    alone, weight, bias = model(x), torch.randn(2, summaries.shape[1]) / 10, torch.randn(2)
    other = model.probe.standardise(summaries) @ weight.T + bias
    model.probe.join(model.head, weight, bias, 0.6)
    torch.testing.assert_close(model(x), 0.4 * alone + 0.6 * other, atol=1e-4, rtol=0)
    model.train().drop.eval()
    torch.testing.assert_close(model(x), alone)
    assert inspect_model(model, x).head == "head"
