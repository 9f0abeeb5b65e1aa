"""The built-in networks. Each takes the number of classes, input channels and image size."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def lenet(classes: int, channels: int, size: int) -> nn.Module:
    side = max(1, (size // 2 - 4) // 2)
    # Pooling before ReLU gives the same result as after it, and ReLU sees a quarter of the values.
    return _named(
        conv1=nn.Conv2d(channels, 6, 5, padding=2),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(6, 16, 5),
        pool2=nn.MaxPool2d(2),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(16 * side * side, 128),
        relu3=nn.ReLU(),
        fc2=nn.Linear(128, 64),
        relu4=nn.ReLU(),
        head=nn.Linear(64, classes),
    )


def digitnet(classes: int, channels: int, size: int) -> nn.Module:
    """A network like LeNet, for images that are too small for LeNet's 5×5 kernels."""
    return _named(
        conv1=nn.Conv2d(channels, 8, 3, padding=1),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(8, 16, 3, padding=1),
        pool=nn.MaxPool2d(2),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(16 * (size // 2) ** 2, 64),
        relu3=nn.ReLU(),
        head=nn.Linear(64, classes),
    )


def _plain(
    classes: int, channels: int, widths: list[int], pools: set[int], stride: int = 1
) -> nn.Module:
    """Convolutions with BatchNorm, max-pooled after those numbered in `pools`, and a head."""
    layers: dict[str, nn.Module] = {}
    for n, width in enumerate(widths, 1):
        layers[f"conv{n}"] = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
        layers[f"bn{n}"] = nn.BatchNorm2d(width)
        if n in pools:
            layers[f"pool{n}"] = nn.MaxPool2d(2, ceil_mode=True)
        layers[f"relu{n}"] = nn.ReLU(inplace=True)
        channels, stride = width, 1
    return _named(**layers, **_head(channels, classes))


def _head(channels: int, classes: int) -> dict[str, nn.Module]:
    return {
        "average": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "head": nn.Linear(channels, classes),
    }


def cifar_vgg11(classes: int, channels: int, size: int) -> nn.Module:
    return _plain(classes, channels, [64, 128, 256, 256, 512, 512, 512, 512], {1, 2, 4, 6, 8})


def convnet(classes: int, channels: int, size: int) -> nn.Module:
    """A small network that a laptop can train on a folder of images in minutes."""
    return _plain(classes, channels, [32, 64, 64, 128, 128], {1, 3, 4}, 2 if size > 40 else 1)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            projection = nn.Conv2d(inputs, width, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.downsample(x)
        return self.relu(out)


def cifar_resnet18(classes: int, channels: int, size: int) -> nn.Module:
    """ResNet-18 with a 3×3 stem and no max-pool."""

    def stage(inputs: int, width: int, stride: int) -> nn.Module:
        return nn.Sequential(BasicBlock(inputs, width, stride), BasicBlock(width, width, 1))

    return _named(
        conv1=nn.Conv2d(channels, 64, 3, padding=1, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        layer1=stage(64, 64, 1),
        layer2=stage(64, 128, 2),
        layer3=stage(128, 256, 2),
        layer4=stage(256, 512, 2),
        **_head(512, classes),
    )


BUILTIN: dict[str, Callable[[int, int, int], nn.Module]] = {
    build.__name__: build for build in (convnet, digitnet, lenet, cifar_vgg11, cifar_resnet18)
}
