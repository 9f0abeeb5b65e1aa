"""Published architectures widen, in every group at once."""

import pytest
import torch

from hatchrun.widening import Channels

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("name", "size", "groups", "layer"),
    [
        ("resnet18", 32, 12, "conv1"),
        ("mobilenet_v2", 32, 25, "features.2.conv.0.0"),
        ("mobilenet_v3_small", 32, 27, "features.1.block.1.fc1"),
        full("resnext50_32x4d", 32, 37, "layer1.0.conv2"),
        full("vgg11_bn", 32, 10, "features.25"),
        full("densenet121", 32, 120, "features.denseblock1.denselayer1.conv2"),
        full("efficientnet_b0", 32, 40, "features.0.0"),
        full("regnet_y_400mf", 32, 53, "stem.0"),
        full("googlenet", 64, 61, "aux1.fc1"),
        full("convnext_tiny", 32, 18, "features.1.0.block.3"),
        full("vit_b_32", 224, 12, "encoder.layers.encoder_layer_0.mlp.0"),
        full("timm/resnet18", 32, 12, "conv1"),
        full("timm/vit_tiny_patch16_224", 224, 12, "blocks.0.mlp.fc1"),
    ],
)
def test_architecture(name, size, groups, layer):
    torch.manual_seed(0)
    if name.startswith("timm/"):
        model = pytest.importorskip("timm").create_model(name.removeprefix("timm/"))
    else:
        from torchvision.models import get_model  # slow, so not while tests are collected

        model = get_model(name)
    x = torch.randn(4, 3, size, size)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):  # real statistics, and no zero scales
                module.momentum = None
                module.weight.uniform_(0.5, 1)
            elif isinstance(module, torch.nn.Linear):
                module.reset_parameters()
        model(torch.randn(8, 3, size, size))
        channels = Channels(model, x[:1])
        assert layer in channels.widenable and len(channels.widenable) == groups
        widths = {key: width + 2 * channels.step(key) for key, width in channels.widenable.items()}
        wide = channels.widen(model, widths)
        assert len(wide.get_submodule(layer).weight) == widths[layer]
        expected = model.eval()(x)
        torch.testing.assert_close(
            wide.eval()(x), expected, rtol=0, atol=2e-3 * expected.abs().max()
        )
