"""Widening keeps the function, or is refused with a reason."""

import copy
import random
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from test_widening_cases import CASES, Net, assert_same_function, conv, images, randomised
from torch import nn

from hatchrun.utils.errors import HatchrunError
from hatchrun.widening import Channels, WideningError, widen


def mlp():
    return randomised(nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)))


def lenet():
    return randomised(
        nn.Sequential(
            conv(3, 6), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2), conv(6, 8), nn.ReLU(),
            nn.Flatten(), nn.Linear(72, 5),
        )
    )  # fmt: skip


def between(operation, **parts):
    """A convolution `a`, then the operation, then a reader; and a layer `free` before them."""
    return Net(
        lambda m, x: m.b(operation(m, m.a(m.free(x)))),
        free=conv(3, 3), a=conv(3, 4), b=conv(4, 2), **parts,
    )  # fmt: skip


ROWS = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))


def test_instances_of_a_unit_share_its_outgoing_weights_equally():
    model = randomised(nn.Sequential(nn.Linear(3, 1), nn.ReLU(), nn.Linear(1, 2)))
    wide = widen(model, {"0": 4}, ROWS)
    assert torch.equal(wide[0].weight, model[0].weight.expand(4, 3))
    assert torch.equal(wide[2].weight, model[2].weight.expand(2, 4) / 4)


def test_originals_come_first_and_batchnorm_follows_the_same_map():
    model = lenet()
    wide = widen(model, {"0": 11}, images())
    origin = torch.cdist(wide[0].weight.flatten(1), model[0].weight.flatten(1)).argmin(1)
    assert origin[:6].tolist() == list(range(6))
    for name in ("weight", "bias", "running_mean", "running_var"):
        assert torch.equal(getattr(wide[1], name), getattr(model[1], name)[origin])
    assert (wide[0].out_channels, wide[1].num_features, wide[4].in_channels) == (11, 11, 11)


def test_the_copy_is_like_the_model_and_nothing_else_changes():
    model = lenet().double().to(memory_format=torch.channels_last).train()
    model[2].eval()
    model[0].bias.requires_grad_(False)
    x = images().double()
    before, torch_rng, python_rng = copy.deepcopy(model), torch.get_rng_state(), random.getstate()
    wide = widen(model, {"0": 9, "4": 10}, x, noise=1.0, uneven=0.5)
    assert torch.equal(torch.get_rng_state(), torch_rng) and random.getstate() == python_rng
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    for other in (model, wide):
        assert [m.training for m in other.modules()] == [m.training for m in before.modules()]
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in other.modules())
    assert type(wide) is type(model) and list(wide.state_dict()) == list(model.state_dict())
    for old, new in zip(model.parameters(), wide.parameters(), strict=True):
        assert (new.dtype, new.requires_grad) == (old.dtype, old.requires_grad)
        assert new.data_ptr() != old.data_ptr()
    assert wide[4].weight.is_contiguous(memory_format=torch.channels_last)
    assert wide[1].num_batches_tracked == 0


def test_the_seed_alone_decides_the_draws():
    model, x = lenet(), images()
    channels = Channels(lenet(), x)
    first = widen(model, {"0": 9, "4": 12}, x, 1.0, 3, uneven=0.5).state_dict()
    again = channels.widen(model, {"4": 12, "0": 9}, 1.0, 3, 0.5).state_dict()
    other = channels.widen(model, {"4": 12, "0": 9}, 1.0, 4, 0.5).state_dict()
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first["0.weight"], other["0.weight"])


def test_noise_goes_on_the_incoming_weights_of_every_writers_copies():
    model, x = CASES["residual"](), images()
    clean = widen(model, {"a": 100}, x).state_dict()
    for key, noisy in widen(model, {"a": 100}, x, noise=2.0).state_dict().items():
        change = noisy - clean[key]
        if key in ("a.weight", "b.weight"):
            assert not change[:4].any()
            assert 1.8 < change[4:].std() / model.state_dict()[key].std() < 2.2
        else:
            assert not change.any()


@pytest.mark.parametrize(
    ("options", "separate"), [({}, False), ({"noise": 1.0}, True), ({"uneven": 1.0}, True)]
)
def test_copies_separate_only_with_noise_or_uneven_shares(options, separate):
    model = randomised(nn.Sequential(nn.Linear(3, 1), nn.Tanh(), nn.Linear(1, 2)))
    wide = widen(model, {"0": 2}, ROWS, **options)
    wide(ROWS).square().sum().backward()
    assert torch.allclose(*wide[0].weight.grad) != separate


def test_the_same_width_is_a_plain_copy_even_for_the_output_layer():
    model = mlp()
    same = widen(model, {"0": 4, "2": 2}, ROWS, noise=1.0)
    assert same is not model
    torch.testing.assert_close(same.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"widths": {"0": 3}}, "at least its present 4"),
        ({"widths": {"0": 5.5}}, "whole number"),
        ({"widths": {"1": 5}}, "no Conv or Linear layer named '1'"),
        ({"widths": {"2": 5}}, "widen 2: it reaches the model's output.*widened: 0"),
        ({"noise": -1.0}, "noise"),
        ({"noise": float("nan")}, "noise"),
        ({"uneven": 1.5}, "uneven"),
        ({"example_input": torch.ones(1, 7)}, "fails on the example input"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(HatchrunError, match=message):
        widen(mlp(), **{"widths": {"0": 5}, "example_input": ROWS, **arguments})


def test_coupled_layers_have_one_width():
    model = CASES["residual"]()
    channels = Channels(model, images())
    assert channels.widenable == {"a": 4}
    assert channels.widen(model, {"b": 6}).a.out_channels == 6
    assert channels.widen(model, {"a": 6, "b": 6}).b.out_channels == 6
    for other in (4, 7):
        with pytest.raises(WideningError, match="a and b share"):
            channels.widen(model, {"a": 6, "b": other})
    with pytest.raises(HatchrunError, match="structure"):
        channels.widen(lenet(), {"a": 6})


def test_grouped_convolutions_widen_in_steps():
    model = CASES["grouped"]()
    channels = Channels(model, images())
    assert [channels.step(name) for name in channels.widenable] == [2, 6, 3]
    with pytest.raises(WideningError, match="multiple of 6"):
        channels.widen(model, {"b": 8})


def test_naming_a_depthwise_layer_widens_its_source():
    wide = widen(CASES["depthwise"](), {"b": 12}, images())
    assert (wide.a.out_channels, wide.b.groups, wide.b.out_channels) == (6, 6, 12)


REFUSED = {
    "group_norm": lambda: between(lambda m, h: m.norm(h), norm=nn.GroupNorm(2, 4)),
    "layer_norm": lambda: between(lambda m, h: F.layer_norm(h, h.shape[1:])),
    "softmax": lambda: between(lambda m, h: h.softmax(1)),
    "mean": lambda: between(lambda m, h: h - h.mean(1, keepdim=True)),
    "view": lambda: between(lambda m, h: h.view(-1, 4, 6, 6)),
    "reshape": lambda: between(lambda m, h: h.reshape(len(h), 2, -1, 6, 6).flatten(1, 2)),
    "div": lambda: between(lambda m, h: h / h.size(1)),
    "getitem": lambda: between(lambda m, h: h[:, :4]),
    "chunk": lambda: between(lambda m, h: torch.cat(h.chunk(2, 1)[::-1], 1)),
    "roll": lambda: between(lambda m, h: h.roll(1, 1)),
    "cumsum": lambda: between(lambda m, h: h.cumsum(1)),
    "mul": lambda: between(lambda m, h: h * torch.rand(4, 1, 1)),
    "norm": lambda: between(lambda m, h: h * m.a.bias.norm()),
    "pad": lambda: between(lambda m, h: F.pad(h, (0, 0, 0, 0, 1, -1))),
    "max_pool3d": lambda: between(lambda m, h: F.max_pool3d(h, 3, 1, 1)),
}


@pytest.mark.parametrize("operation", REFUSED)
def test_a_refusal_names_the_layer_the_operation_and_the_alternatives(operation):
    model = REFUSED[operation]()
    nn.init.zeros_(model.b.weight)  # so the output alone would not give it away
    message = f"widen a: .*`{operation}`.* can be widened: free"
    with pytest.raises(WideningError, match=message):
        widen(model, {"free": 5, "a": 8}, torch.zeros(1, 3, 6, 6))


def test_a_flatten_to_a_fixed_size_is_refused():
    model = Net(lambda m, x: m.b(m.a(x).view(-1, 144)), a=conv(3, 4), b=nn.Linear(144, 2))
    for width in (5, 8):  # the second makes `view` double the batch instead of failing
        with pytest.raises(WideningError, match=r"`view`.*none"):
            widen(model, {"a": width}, images())


def test_a_stream_that_includes_the_input_is_refused():
    model = Net(lambda m, x: m.b(x + m.a(x)), a=conv(3, 3), b=conv(3, 2))
    with pytest.raises(WideningError, match="`add`"):
        widen(model, {"a": 4}, images())


def test_a_branch_on_the_data_is_refused():
    model = Net(
        lambda m, x: m.b(m.a(x) if x.sum() < 1e9 else m.a(x).softmax(1)), a=conv(3, 4), b=conv(4, 2)
    )
    with pytest.raises(WideningError, match="`bool`"):
        widen(model, {"a": 5}, images())


@pytest.mark.parametrize("operation", [lambda h: h.softmax(1), lambda h: h / h.size(1)])
def test_an_inexact_operation_in_training_mode_only_is_refused(operation):
    model = between(lambda m, h: operation(h) if m.training else h)
    assert list(Channels(model, images()).widenable) == ["free"]


def test_code_that_the_trace_cannot_see_is_caught_by_its_values():
    def hidden(h):
        with torch._C.DisableTorchFunction():  # as inside a C++ extension
            return (h * h).sum(1, keepdim=True)

    model = between(lambda m, h: h * hidden(h))
    for layer in (model.free, model.a):
        nn.init.zeros_(layer.bias)
    nn.init.zeros_(model.b.weight)
    with pytest.raises(WideningError, match="values change"):
        widen(model, {"a": 5}, torch.zeros(1, 3, 6, 6))


def test_dropout_that_is_always_on_is_refused():
    with pytest.raises(WideningError, match="`dropout`"):
        widen(between(lambda m, h: F.dropout(h)), {"a": 5}, images())


def test_a_computed_weight_is_refused():
    model = between(lambda m, h: h)
    nn.utils.parametrizations.weight_norm(model.a)
    with pytest.raises(WideningError, match=r"computed.*none"):
        widen(model, {"a": 5}, images())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_is_no_reason_to_refuse(dtype):
    # The difference of two nearly equal results is mostly rounding error.
    model = Net(
        lambda m, x: m.b(m.a(x).float().to(m.a.weight.dtype)) - m.b(m.a(x * 1.00001)),
        a=conv(3, 4), b=conv(4, 2),
    ).to(dtype)  # fmt: skip
    assert widen(model, {"a": 11}, images().to(dtype)).a.weight.dtype == dtype


@dataclass
class Result:
    logits: torch.Tensor
    extras: dict


def test_several_inputs_and_structured_outputs():
    def forward(m, x, y):
        features = m.b(m.a(x) + m.c(y))
        return Result(m.head(features), {"features": (features, None)})

    model = Net(forward, a=conv(3, 4), c=conv(3, 4), b=conv(4, 4), head=conv(4, 2))
    assert Channels(model, (images(), images())).widenable == {"a": 4}


def test_a_model_that_writes_to_its_input_and_its_own_state():
    def forward(m, x):
        m.calls += 1
        m.last = m.a(x.mul_(2))
        m.seen = m.last.detach()
        return m.b(m.last)

    model, x = Net(forward, a=conv(3, 4), b=conv(4, 2)), images()
    model.register_buffer("calls", torch.zeros(()))
    model(images())
    wide = widen(model, {"a": 5}, x)
    assert torch.equal(x, images()) and wide.calls == model.calls == 1


def test_a_model_with_a_cache():
    def scaled(m, h):
        if not m.cache:
            m.cache["scale"] = torch.ones(1).exp()
        return h * m.cache["scale"]

    assert widen(between(scaled, cache={}), {"a": 5}, images()).cache == {}


def test_a_batch_of_one_with_batchnorm():
    model = randomised(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)))
    assert_same_function(model, widen(model, {"0": 7}, ROWS[:1]), ROWS)


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_transformers_mlp(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=batch_first)
    model = randomised(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    x = images().view(-1, 3, 8)
    channels = Channels(model, x)
    assert channels.widenable == {"layers.0.linear1": 16, "layers.1.linear1": 16}
    assert_same_function(model, channels.widen(model, {"layers.0.linear1": 21}), x)


@pytest.mark.full
def test_widening_imports_nothing_slow():
    code = """if True:
        import sys, torch
        from hatchrun.widening import widen
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        widen(model, {"0": 3}, torch.ones(1, 2), noise=1.0)
        sys.exit(bool({"torch._dynamo", "torchvision", "sympy"} & set(sys.modules)))
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
