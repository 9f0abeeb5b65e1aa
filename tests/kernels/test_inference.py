"""The form in which a network predicts, against the network itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import hatchrun
from hatchrun.kernels import inference
from hatchrun.models.zoo.builtin import cifar_resnet18, convnet, lenet
from hatchrun.train.parallel.device_worker import restoring_process_state


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(inference, "products_pay", lambda *_: True)
    monkeypatch.setattr("hatchrun.kernels.layers.MIN_TILES", 1)
    torch.manual_seed(0)


class Pair(nn.Module):
    def __init__(self, forward, **options):
        super().__init__()
        self.conv, self.norm, self.run = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3, **options), forward

    def forward(self, x):
        return self.run(self, x)


def plain(self, x):
    return self.norm(self.conv(x))


def hooked():
    model = Pair(plain)
    model.conv.register_forward_hook(lambda _, __, y: y + 1)
    return model


def with_statistics(model):
    for norm in (x for x in model.modules() if isinstance(x, nn.BatchNorm2d)):
        for values in (x for x in norm.state_dict().values() if x.ndim):
            values.uniform_(0.5, 1.5)
    return model.eval()


@pytest.mark.parametrize(
    ("build", "folded"),
    [
        (lambda: cifar_resnet18(10, 3, 32), 20),
        (lambda: lenet(10, 3, 32), 0),
        (lambda: Pair(plain), 1),
        (lambda: Pair(plain, affine=False), 1),
        (lambda: Pair(plain, track_running_stats=False), 0),
        (lambda: Pair(lambda self, x: self.norm(y := self.conv(x)) + y), 0),
        (lambda: Pair(lambda self, x: self.norm(self.conv(x).relu_())), 0),
        (lambda: Pair(lambda self, x: self.conv(plain(self, x))), 0),
        (lambda: Pair(lambda self, x: plain(self, x) if x.sum() > 0 else self.conv(x)), 0),
        (hooked, 0),
    ],
)
@torch.no_grad()
def test_it_computes_what_the_network_does_and_leaves_that_alone(build, folded):
    model, x = with_statistics(build()), torch.rand(2, 3, 32, 32)
    kinds, expected = [type(module) for module in model.modules()], model(x)
    view = inference.for_inference(model, x)
    assert (view(x) - expected).norm() < 1e-5 * expected.norm()
    assert sum(isinstance(module, inference._FoldedNorm) for module in view.modules()) == folded
    assert [type(module) for module in model.modules()] == kinds


def test_predict_follows_weights_that_were_changed_after_it():
    x, y = torch.rand(80, 3, 8, 8), torch.arange(80) % 2
    ensemble = hatchrun.Ensemble.from_members([with_statistics(convnet(2, 3, 8))], (x, y))
    before = ensemble.predict(x, calibrated=False).probs
    ensemble.members[0].bn5.running_mean.data.sub_(5)
    after = ensemble.predict(x, calibrated=False).probs
    assert not torch.allclose(before, after, atol=1e-3)
    torch.testing.assert_close(after, ensemble.members[0](x).softmax(1))


def test_members_side_by_side_give_what_they_give_in_turn(monkeypatch):
    monkeypatch.setattr("hatchrun.kernels.side_by_side.SIDE_BY_SIDE_FROM", 0)
    x, y = torch.rand(300, 3, 8, 8), torch.arange(300) % 2
    members = [with_statistics(convnet(2, 3, 8)) for _ in range(3)]
    ensemble = hatchrun.Ensemble.from_members(members, (x, y))
    in_turn = ensemble.predict(x, batch_size=8)
    with restoring_process_state():
        torch.set_num_threads(2)
        together = ensemble.predict(x)
        with ThreadPoolExecutor(1) as other:
            assert torch.get_num_threads() == other.submit(torch.get_num_threads).result() == 2
    assert not together.probs.requires_grad
    torch.testing.assert_close(together.probs, in_turn.probs)
    torch.testing.assert_close(together.distance, in_turn.distance, atol=0.01, rtol=0.01)
