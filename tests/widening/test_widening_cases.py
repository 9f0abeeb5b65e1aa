"""One small network for each kind of operation, and random graphs made of them all."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from hatchrun.widening import Channels, WideningError


def randomised(model):
    """The model with fixed random weights, and statistics that are not the defaults."""
    rng = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if key.endswith("running_var"):
            tensor.uniform_(0.5, 2, generator=rng)
        elif tensor.is_floating_point():
            tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.ndim else 1, generator=rng)
    return model


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)
        randomised(self)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def conv(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def images(count=2):
    return torch.randn(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))


def assert_same_function(model, wide, x):
    """In training mode as well, and on copies, as that changes BatchNorm's statistics."""
    for training in (False, True):
        old, new = (copy.deepcopy(m).double().train(training)(x.double()) for m in (model, wide))
        torch.testing.assert_close(new, old, rtol=1e-4, atol=1e-4)


def through(operation, reader=None, **parts):
    """A four-channel convolution, the operation, and a layer that reads the result."""
    return lambda: Net(
        lambda m, x: m.head(operation(m, m.a(x))),
        a=conv(3, 4), head=copy.deepcopy(reader) or conv(4, 2), **copy.deepcopy(parts),
    )  # fmt: skip


def vector(*shape):
    return nn.Parameter(torch.ones(shape))


def tied():
    model = through(lambda m, h: m.c(m.b(h).relu()), b=conv(4, 4), c=conv(4, 4))()
    model.c.weight = model.b.weight
    return model


CASES = {
    "no bias": through(lambda m, h: m.b(h.relu()), b=conv(4, 4, bias=False)),
    "batchnorm": through(lambda m, h: m.norm(h).relu_(), norm=nn.BatchNorm2d(4)),
    "instancenorm": through(lambda m, h: m.norm(h), norm=nn.InstanceNorm2d(4)),
    "prelu": through(lambda m, h: m.q(m.p(h)), p=nn.PReLU(4), q=nn.PReLU()),
    "layer scale": through(
        lambda m, h: h * m.s * m.t[:, None, None] + m.t.view(1, -1, 1, 1).tanh(),
        s=vector(4, 1, 1), t=vector(4),
    ),
    "residual": through(lambda m, h: h + m.b(h.relu()), b=conv(4, 4)),
    "concatenation": lambda: Net(
        lambda m, x: m.head(m.norm(torch.cat([h := m.a(x), x, m.b(h), h], 1))),
        a=conv(3, 4), b=conv(4, 5), norm=nn.BatchNorm2d(16), head=conv(16, 2),
    ),
    "spatial concatenation": through(lambda m, h: torch.cat([h, m.b(h)], -1), b=conv(4, 4)),
    "stack": through(lambda m, h: torch.stack([h, m.b(h)], 1).sum(1), b=conv(4, 4)),
    "flatten": through(lambda m, h: h.view(h.size(0), -1), nn.Linear(144, 2)),
    "flatten channels last": through(
        lambda m, h: h.permute(0, 2, 3, 1).flatten(1), nn.Linear(144, 2)
    ),
    "mean": through(lambda m, h: h.mean((2, 3)), nn.Linear(4, 2)),
    "maximum": through(lambda m, h: h.flatten(2).max(-1).values, nn.Linear(4, 2)),
    "tokens": through(lambda m, h: h.flatten(2).transpose(1, 2)[:, 0], nn.Linear(4, 2)),
    "pooling": through(lambda m, h: F.adaptive_avg_pool2d(F.max_pool2d(h, 2), 2)),
    "resizing": through(lambda m, h: F.interpolate(F.pad(h[..., ::2], (1, 1)), scale_factor=2)),
    "gate": through(
        lambda m, h: h * m.up(m.down(h.mean((2, 3))).relu()).sigmoid().view(*h.shape[:2], 1, 1),
        down=nn.Linear(4, 2), up=nn.Linear(2, 4),
    ),
    "spatial gate": through(lambda m, h: m.b(h).sigmoid() * h, b=conv(4, 1)),
    "depthwise": through(lambda m, h: m.b(h), conv(8, 2), b=conv(4, 8, groups=4)),
    "grouped": through(
        lambda m, h: m.c(m.b(h).relu()), conv(9, 2), b=conv(4, 6, groups=2), c=conv(6, 9, groups=3)
    ),
    "transposed": through(lambda m, h: m.b(h), conv(5, 2), b=nn.ConvTranspose2d(4, 5, 2, 2)),
    "1-d": through(lambda m, h: m.b(h.flatten(2)), nn.Conv1d(5, 2, 3), b=nn.Conv1d(4, 5, 3)),
    "3-d": through(lambda m, h: m.b(h.unsqueeze(2)), nn.Conv3d(5, 2, 1), b=nn.Conv3d(4, 5, 1)),
    "used twice": through(lambda m, h: m.b(m.b(h).relu()), b=conv(4, 4)),
    "tied": tied,
    "auxiliary head": lambda: Net(
        lambda m, x: m.head(h := m.a(x)) + (m.aux(m.b(h).relu()) if m.training else 0),
        a=conv(3, 4), head=conv(4, 2), b=conv(4, 3), aux=conv(3, 2),
    ),
}  # fmt: skip


@pytest.mark.filterwarnings("error")  # InstanceNorm only warns of a stale num_features
@pytest.mark.parametrize("uneven", [0.0, 1.0])
@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_operation_keeps_the_function(case, uneven):
    model = CASES[case]()
    channels = Channels(model, images(1))
    assert next(iter(channels.widenable)) == "a"
    widths = {name: width + 3 * channels.step(name) for name, width in channels.widenable.items()}
    wide = channels.widen(model, widths, uneven=uneven)
    assert Channels(wide, images()).widenable == widths
    assert_same_function(model, wide, images(3))


EXACT = ["conv", "norm", "relu", "sigmoid", "add", "gate", "cat", "depthwise", "grouped", "again"]
INEXACT = ["softmax", "flip", "centre", "scale"]


class Graph(nn.Module):
    """Each step applies an operation to the latest tensor, and perhaps to an earlier one."""

    def __init__(self, steps):
        super().__init__()
        self.stem, self.layers, self.steps = conv(3, 4), nn.ModuleList(), []
        widths = [4]
        for kind, pick, size in steps:
            width = widths[-1]
            fitting = [i for i, other in enumerate(widths) if kind == "cat" or other == width]
            other = fitting[pick % len(fitting)]
            layer, width = {
                "conv": (conv(width, size, bias=pick % 2), size),
                "norm": (nn.BatchNorm2d(width), width),
                "depthwise": (conv(width, width, groups=width), width),
                "grouped": (conv(width, 2 * size, groups=2 - width % 2), 2 * size),
                "again": (conv(width, width), width),
                "cat": (nn.Identity(), width + widths[other]),
            }.get(kind, (nn.Identity(), width))
            self.layers.append(layer)
            self.steps.append((kind, other))
            widths.append(width)
        self.head = nn.Linear(4 * widths[-1], 2)
        randomised(self)

    def forward(self, x):
        values = [self.stem(x)]
        for (kind, other), layer in zip(self.steps, self.layers, strict=True):
            operation = {
                "relu": lambda h, *_: h.relu(),
                "sigmoid": lambda h, *_: h.sigmoid(),
                "add": lambda h, g, _: h + g,
                "gate": lambda h, g, _: h * g.mean((2, 3), keepdim=True).sigmoid(),
                "cat": lambda h, g, _: torch.cat([g, h], 1),
                "again": lambda h, g, f: f(f(h).tanh()) + f(g),
                "softmax": lambda h, *_: h.softmax(1),
                "flip": lambda h, *_: h.flip(1),
                "centre": lambda h, *_: h - h.mean(1, keepdim=True),
                "scale": lambda h, *_: h / h.shape[1],
            }.get(kind, lambda h, _, f: f(h))
            values.append(operation(values[-1], values[other], layer))
        return self.head(F.avg_pool2d(values[-1], 3).flatten(1))


def graphs(kinds):
    step = st.tuples(st.sampled_from(kinds), st.integers(0, 7), st.integers(2, 6))
    return st.lists(step, min_size=2, max_size=9).map(Graph)


@settings(max_examples=60)
@given(graphs(EXACT * 2 + INEXACT), st.integers(1, 5), st.floats(0, 1))
def test_a_random_graph_is_widened_exactly_or_refused(model, extra, uneven):
    channels = Channels(model, images(1))
    widths = {name: x + extra * channels.step(name) for name, x in channels.widenable.items()}
    assert_same_function(model, channels.widen(model, widths, uneven=uneven), images(3))
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d) and name not in widths:
            try:
                wide = channels.widen(model, {name: 2 * layer.out_channels})
            except WideningError as refusal:
                assert name in str(refusal)
            else:
                assert wide.get_submodule(name).out_channels == 2 * layer.out_channels
                assert_same_function(model, wide, images(3))


@given(graphs([kind for kind in EXACT if kind != "cat"]))
def test_a_random_graph_of_exact_operations_is_never_refused(model):
    channels = Channels(model, images(1))
    layers = {name: x for name, x in model.named_modules() if isinstance(x, nn.Conv2d)}
    wide = channels.widen(model, {name: 2 * x.out_channels for name, x in layers.items()})
    assert_same_function(model, wide, images(3))
