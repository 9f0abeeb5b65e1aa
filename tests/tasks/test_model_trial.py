"""A user's model is tried before it trains: an input alone must decide its output."""

import random

import pytest
import torch
from library_support import Then, blobs, fit, mlp
from support import image_folder
from torch import nn
from torch.nn import functional

import hatchrun
from hatchrun import HatchrunError
from hatchrun.models.reinit import seeded

X, Y = blobs()


class Forgetful(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.5)


def behind_a_zero_layer():
    model = nn.Sequential(nn.Linear(4, 16), Forgetful(), nn.Linear(16, 3))
    nn.init.zeros_(model[2].weight)
    return model


class Remembering(nn.Module):
    def __init__(self, summary):
        super().__init__()
        self.body, self.summary, self.state = mlp(), summary, 0

    def forward(self, x):
        self.state = self.state + self.summary(self.body(x).detach())
        return self.body(x) + self.state


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.LSTM(1, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.out(self.cell(x[..., None])[0][:, -1])


NO_STATISTICS = nn.BatchNorm1d(4, track_running_stats=False)
FAULTY = [
    (nn.Sequential(Forgetful(), *mlp()), r"random in eval mode, at `dropout` in the layer 0 \(For"),
    (behind_a_zero_layer(), "random in eval mode, at `dropout` in the layer 1"),
    (Then(3, lambda z, _: z + torch.randn_like(z)), "random in eval mode, at `randn_like`"),
    (Then(3, lambda z, _: 2 * z if random.random() < 0.2 else z), "random in eval mode"),
    (TimeFirst(), "others in its batch, from `lstm` in the layer cell"),
    (nn.Sequential(NO_STATISTICS, *mlp()), "its batch, from `batch_norm` in the layer 0"),
    (Then(3, lambda z, _: z - z.mean(0)), "its batch, from `mean` in forward"),
    (Then(3, lambda z, _: z / len(z)), "others in its batch"),
    (Remembering(lambda z: z), "keeps a state"),
    (Remembering(torch.std), "other outputs for the same inputs on a second call"),
]


@pytest.mark.parametrize(("model", "expected"), FAULTY)
def test_a_model_whose_input_does_not_decide_its_output_is_refused(model, expected):
    with pytest.raises(HatchrunError, match=expected):
        fit(model, (X, Y), "hatch_b")


@pytest.mark.parametrize(
    "call",
    [
        lambda model: hatchrun.hatch(model, (X, Y)),
        lambda model: hatchrun.Ensemble.from_members([mlp(), model], (X, Y)),
    ],
)
def test_trained_models_are_tried_too(call):
    with pytest.raises(HatchrunError, match="random in eval mode"):
        call(nn.Sequential(Forgetful(), *mlp()))


def test_a_model_on_the_command_line_is_tried_too(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def net(classes):\n"
        "    norm = nn.BatchNorm2d(3, track_running_stats=False)\n"
        "    return nn.Sequential(norm, nn.Flatten(), nn.LazyLinear(classes))\n"
    )
    typed = "task=folder", f"task.path={image_folder(tmp_path / 'photos')}", "task.model=net.py:net"
    assert "from `batch_norm` in the layer 0" in cli(*typed, status=1).err


def deep():
    with seeded(0):
        blocks = [x for _ in range(30) for x in (nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh())]
        return nn.Sequential(nn.Linear(4, 64), *blocks, nn.Linear(64, 3))


@pytest.mark.parametrize(
    "model",
    [
        deep(),
        nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), *mlp()),
        Then(3, lambda z, training: z * 0 if torch.rand(()) < 0.1 and training else z),
    ],
)
def test_sound_models_pass_and_the_random_state_is_left_alone(model):
    before = torch.get_rng_state(), random.getstate()
    ensemble = hatchrun.Ensemble.from_members([model], (X, Y), device="cpu")
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    torch.testing.assert_close(ensemble.predict(X, batch_size=7).probs, ensemble.predict(X).probs)
