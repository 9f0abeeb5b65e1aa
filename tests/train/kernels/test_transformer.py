import pytest
import torch
from torch.nn import functional

from hatchrun.train.kernels import transformer

ATTENTION_OPTIONS = [{}, {"is_causal": True}, {"scale": 0.5}, {"attn_mask": torch.eye(9) > 0}]


@pytest.mark.parametrize("options", ATTENTION_OPTIONS)
def test_attention_and_its_gradient_are_pytorchs(options):
    qkv = torch.randn(3, 2, 4, 9, 16, generator=torch.Generator().manual_seed(0)).requires_grad_()
    with transformer._Kernels():
        ours = functional.scaled_dot_product_attention(*qkv.bfloat16(), **options).float()
    theirs = functional.scaled_dot_product_attention(*qkv, **options)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    ours, theirs = (torch.autograd.grad(y.square().sum(), qkv)[0] for y in (ours, theirs))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("bias", [True, False])
def test_linear_is_pytorchs_and_keeps_its_gradient(bias):
    layer, x = torch.nn.Linear(200, 200, bias), torch.randn(7, 3, 200).transpose(0, 1)
    with transformer._Kernels():
        assert layer(x).requires_grad
        with torch.no_grad():
            ours = layer(x)
    torch.testing.assert_close(ours, layer(x))
