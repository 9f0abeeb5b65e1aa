import pytest
import torch
from torch import nn
from torch.nn import functional
from training_support import CPU, LARGE

from hatchrun.kernels import matmul
from hatchrun.kernels.attention import PlainAttention
from hatchrun.models.inspection import inspect_model

ATTENTION_OPTIONS = [{}, {"is_causal": True}, {"scale": 0.5}, {"attn_mask": torch.eye(9) > 0}]


@pytest.mark.parametrize(
    ("dtype", "error", "gradient_error"),
    [(torch.bfloat16, 0.02, 0.03), (torch.float32, 1e-5, 1e-5)],
)
@pytest.mark.parametrize("options", ATTENTION_OPTIONS)
def test_attention_and_its_gradient_are_pytorchs(options, dtype, error, gradient_error):
    qkv = torch.randn(3, 2, 4, 9, 16, generator=torch.Generator().manual_seed(0)).requires_grad_()
    with PlainAttention():
        ours = functional.scaled_dot_product_attention(*qkv.to(dtype), **options).float()
    theirs = functional.scaled_dot_product_attention(*qkv, **options)
    assert (ours - theirs).norm() < error * theirs.norm()
    ours, theirs = (torch.autograd.grad(y.square().sum(), qkv)[0] for y in (ours, theirs))
    assert (ours - theirs).norm() < gradient_error * theirs.norm()


def test_the_settings_keep_float32_and_put_the_setting_back():
    x = torch.randn(3, 200, 200, generator=torch.Generator().manual_seed(0))
    before, exact = torch.backends.mkldnn.matmul.fp32_precision, x.double() @ x.double()
    with matmul.matmul_settings(LARGE, CPU), matmul.matmul_settings(LARGE, CPU):
        found = x @ x, torch.stack([functional.linear(each, each.T) for each in x])
    assert all((y - exact).abs().max() < 1e-4 for y in found)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


class Attending(nn.Linear):
    def __init__(self, **options):
        super().__init__(128, 128)
        self.options = options

    def forward(self, x):
        x = super().forward(x)
        return functional.scaled_dot_product_attention(x, x, x, **self.options)


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        (nn.Linear(128, 128), set()),
        (Attending(dropout_p=0.0, attn_mask=None), {"plain"}),
        (Attending(is_causal=True), {"other"}),
        (nn.TransformerEncoderLayer(128, 4, batch_first=True), {"other"}),
    ],
)
def test_onednn_is_not_used_for_attention_that_stays_fused(model, kinds, monkeypatch):
    for name, value in (("has_bf16", True), ("has_amx", False), ("_onednn_stays_in_float32", True)):
        monkeypatch.setattr(matmul, name, lambda *_, value=value: value)
    info = inspect_model(nn.Sequential(model, nn.Linear(128, 128)), torch.randn(1, 20, 128))
    assert info.attention == kinds
    with matmul.matmul_settings(info, CPU):
        assert matmul.uses_onednn(torch.float32) == ("other" not in kinds)
