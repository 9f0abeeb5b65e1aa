import pytest
import torch
from torch.nn import functional
from training_support import CPU

from hatchrun.train.kernels import matmul
from hatchrun.train.kernels.attention import PlainAttention

ATTENTION_OPTIONS = [{}, {"is_causal": True}, {"scale": 0.5}, {"attn_mask": torch.eye(9) > 0}]


@pytest.mark.parametrize("options", ATTENTION_OPTIONS)
def test_attention_and_its_gradient_are_pytorchs(options):
    qkv = torch.randn(3, 2, 4, 9, 16, generator=torch.Generator().manual_seed(0)).requires_grad_()
    with PlainAttention():
        ours = functional.scaled_dot_product_attention(*qkv.bfloat16(), **options).float()
    theirs = functional.scaled_dot_product_attention(*qkv, **options)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    ours, theirs = (torch.autograd.grad(y.square().sum(), qkv)[0] for y in (ours, theirs))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_faster_products_keep_float32_and_put_the_setting_back():
    x = torch.randn(3, 200, 200, generator=torch.Generator().manual_seed(0))
    before, exact = torch.backends.mkldnn.matmul.fp32_precision, x.double() @ x.double()
    with matmul.faster_products(10**9, CPU), matmul.faster_products(10**9, CPU):
        found = x @ x, torch.stack([functional.linear(each, each.T) for each in x])
    assert all((y - exact).abs().max() < 1e-4 for y in found)
    assert torch.backends.mkldnn.matmul.fp32_precision == before
