"""Convolutions as matrix products, against PyTorch's own."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import conv2d, max_pool2d
from training_support import CPU, LARGE, PLAIN, first_job, learn, textbook_losses

from hatchrun.kernels import pooled_conv, winograd
from hatchrun.kernels.layers import use_products
from hatchrun.kernels.matmul import matmul_settings
from hatchrun.kernels.optimise import optimised
from hatchrun.methods.batch_ensemble import BatchEnsemble
from hatchrun.models.zoo.builtin import cifar_resnet18, cifar_vgg11, lenet
from hatchrun.widening import unpad

PRODUCTS = replace(PLAIN, pad_to=8, products=True)
few, sides, seeds = st.integers(1, 4), st.integers(1, 9), st.integers(0, 2**32 - 1)


def assert_same(ours, theirs, leaves):
    """In value, and in the gradient of every leaf."""
    torch.testing.assert_close(ours, theirs)
    grad, leaves = torch.randn_like(theirs), [leaf for leaf in leaves if leaf is not None]
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (ours, theirs)))


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@settings(max_examples=60)
@given(few, few, few, sides, sides, st.booleans(), st.sampled_from([2, 4]), seeds)
@example(3, 2, 4, 2, 2, True, 2, 0)  # a whole 2×2 map has transforms of its own
def test_winograd_is_a_convolution(count, inputs, outputs, height, width, biased, tile, seed):
    torch.manual_seed(seed)
    x, weight = leaf(count, inputs, height, width), leaf(outputs, inputs, 3, 3)
    leaves = x, weight, leaf(outputs) if biased else None
    assert_same(winograd.convolve(*leaves, tile), conv2d(*leaves, padding=1), leaves)


@pytest.mark.parametrize("tile", [2, 4])
def test_winograd_in_float32_errs_by_under_1e_5_over_several_groups_of_images(tile):
    torch.manual_seed(0)
    leaves = leaf(11, 40, 24, 24), leaf(48, 40, 3, 3), leaf(48)
    with matmul_settings(LARGE, CPU):
        ours, theirs = (
            winograd.convolve(*(x.float() for x in leaves), tile),
            conv2d(*leaves, padding=1),
        )
        found = [(y, *torch.autograd.grad(y.square().sum(), leaves)) for y in (ours, theirs)]
    assert all((x - y).norm() < 1e-5 * y.norm() for x, y in zip(*found, strict=True))


@given(few, st.integers(4, 6), few, st.sampled_from([6, 10, 12]), st.integers(0, 2), seeds)
def test_a_pooled_convolution_on_one_tile_is_one(count, inputs, outputs, side, padding, seed):
    torch.manual_seed(seed)
    leaves = leaf(count, inputs, side, side), leaf(outputs, inputs, 5, 5), leaf(outputs)
    assert pooled_conv.is_one_tile(*leaves[:2], padding)
    theirs = max_pool2d(conv2d(*leaves, padding=padding), 2)
    assert_same(pooled_conv.convolve_and_pool(*leaves, padding), theirs, leaves)


@given(few, st.integers(2, 9), st.integers(2, 9), st.booleans(), st.booleans(), seeds)
def test_a_pool_without_gradients_keeps_its_values_and_layout(
    channels, height, width, ceil_mode, channels_last, seed
):
    torch.manual_seed(seed)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.randn(2, channels, height, width).contiguous(memory_format=layout)
    x[0, 0, 1, 1] = torch.nan
    use_products(pool := nn.MaxPool2d(2, ceil_mode=ceil_mode), set())
    with torch.no_grad():
        ours, theirs = pool(x), max_pool2d(x, 2, ceil_mode=ceil_mode)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert type(pool) is not nn.MaxPool2d and ours.is_contiguous(memory_format=layout)


def test_a_gradient_penalty_can_be_differentiated():
    torch.manual_seed(0)
    leaves = x, weight = leaf(2, 3, 6, 6), leaf(4, 3, 3, 3)

    def penalty(y):
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].square()

    plain = conv2d(x, weight, padding=1)
    assert_same(penalty(winograd.convolve(x, weight, None, 4)), penalty(plain), leaves)
    pooled = pooled_conv.convolve_and_pool(x, weight, None, 1)
    assert_same(penalty(pooled), penalty(max_pool2d(conv2d(x, weight, padding=1), 2)), leaves)


@settings(max_examples=60)
@given(
    few, few, few, sides, sides, st.sampled_from([3, 5]), st.integers(0, 2), st.booleans(), seeds
)
def test_a_pooled_convolution_is_one_also_at_ties(
    count, inputs, outputs, height, width, kernel, padding, biased, seed
):
    torch.manual_seed(seed)
    # Whole numbers, so that many windows tie.
    x = leaf(count, inputs, height + kernel, width + kernel).round()
    leaves = x, leaf(outputs, inputs, kernel, kernel).round(), leaf(outputs) if biased else None
    assume(not pooled_conv.is_one_tile(*leaves[:2], padding))  # whose rounding breaks the ties
    theirs = max_pool2d(conv2d(*leaves[:2], padding=padding), 2)
    theirs = theirs + leaves[2].view(-1, 1, 1) if biased else theirs
    assert_same(pooled_conv.convolve_and_pool(*leaves, padding), theirs, leaves)


@pytest.mark.parametrize("side", [2, 4])
def test_winograd_in_bfloat16_errs_by_under_a_hundredth(side):
    torch.manual_seed(0)
    x, weight = torch.randn(8, 128, side, side).relu(), torch.randn(128, 128, 3, 3)
    exact = conv2d(x, weight, padding=1)
    assert (winograd.convolve(x.bfloat16(), weight, None, 2) - exact).norm() < 0.01 * exact.norm()


class Sliced(nn.Module):
    """Reads between a convolution and its pool, and views what its Sequential puts out."""

    def __init__(self):
        super().__init__()
        self.body = narrow()

    def forward(self, x):
        inner = self.body[:2](x)
        pooled = self.body[2:](inner) + self.body(x)
        return inner.mean((1, 2, 3)) + self.body(x).view(-1).mean() + pooled.sum((1, 2, 3))


def narrow(pool=None, **options):
    return nn.Sequential(nn.Conv2d(3, 6, 3, **options), nn.ReLU(), pool or nn.MaxPool2d(2))


def hooked():
    model = narrow()
    model[0].register_forward_hook(lambda _, __, y: y + 1)
    return model


def deep(**options):
    return nn.Sequential(nn.Conv2d(3, 128, 8, 8), nn.Conv2d(128, 128, 3, **options))


@pytest.mark.parametrize(
    ("build", "pooled", "tiled"),
    [
        (lambda: lenet(10, 3, 32), 2, 0),
        (lambda: cifar_vgg11(10, 3, 32), 0, 7),
        (lambda: cifar_resnet18(10, 3, 32), 0, 13),
        (narrow, 1, 0),
        (Sliced, 2, 0),
        (hooked, 0, 0),
        (lambda: BatchEnsemble({"members": 2, "spread": 2}).build(narrow(), None), 1, 0),
        (lambda: narrow(stride=2), 0, 0),
        (lambda: narrow(dilation=2), 0, 0),
        (lambda: narrow(groups=3), 0, 0),
        (lambda: narrow(padding="same"), 0, 0),
        (lambda: narrow(padding=(1, 0)), 0, 0),
        (lambda: narrow(padding=1, padding_mode="reflect"), 0, 0),
        (lambda: narrow(nn.MaxPool2d(2, 1)), 0, 0),
        (lambda: narrow(nn.MaxPool2d(2, padding=1)), 0, 0),
        (lambda: narrow(nn.MaxPool2d(2, ceil_mode=True)), 0, 0),
        (lambda: narrow(nn.AvgPool2d(2)), 0, 0),
        (lambda: deep(padding=1), 0, 1),
        (deep, 0, 0),
        (lambda: deep(padding=1, padding_mode="circular"), 0, 0),
    ],
)
def test_a_network_keeps_its_function_and_its_parameters(monkeypatch, build, pooled, tiled):
    torch.manual_seed(0)
    monkeypatch.setattr("hatchrun.kernels.layers.MIN_TILES", 1)
    model, x = build().double().eval(), torch.randn(2, 3, 32, 32, dtype=torch.float64)
    fast, calls = optimised(model, x, PRODUCTS), []
    for module, name in ((pooled_conv, "convolve_and_pool"), (winograd, "convolve")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=real, m=module: calls.append(m) or f(*a))
    torch.testing.assert_close(fast(x), model(x))
    assert (calls.count(pooled_conv), calls.count(winograd)) == (pooled, tiled)
    unpad(fast, back := copy.deepcopy(model))
    torch.testing.assert_close(back.state_dict(), model.state_dict())


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 0.01), (True, 0.03)])
@pytest.mark.parametrize("model", ["digitnet", "convnet"])
def test_products_follow_the_plain_loss_curve(model, bf16, tolerance):
    job = first_job("train.epochs=3", "train.lr=0.005", f"task.model={model}")
    losses = [row["loss"] for row in learn(job, replace(PRODUCTS, bf16=bf16)).history]
    assert losses == pytest.approx(list(textbook_losses(job)), rel=tolerance)


def test_a_model_that_views_a_deep_convolutions_output_trains():
    class Viewing(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)).view(len(x), -1))

    job = first_job("train.epochs=1")
    model = Viewing(nn.Conv2d(1, 128, 2, 2), nn.Conv2d(128, 128, 3, 1, 1), nn.Linear(2048, 10))
    job = replace(job, problem=replace(job.problem, template=model, build=lambda _: model))
    assert learn(job, PRODUCTS).history[0]["val_acc"] > 0.5
