"""Members trained on clothes disagree about handwritten digits. Usage: this_file.py [DATA_DIR]"""

import sys

from torch import nn
from torchvision.datasets import MNIST, FashionMNIST

import hatchrun

root = sys.argv[1] if len(sys.argv) > 1 else "data"
train = FashionMNIST(root, train=True, download=True)
clothes = FashionMNIST(root, train=False, download=True)
digits = MNIST(root, train=False, download=True)

model = nn.Sequential(
    *(nn.Conv2d(1, 8, 5), nn.MaxPool2d(2), nn.ReLU()),
    *(nn.Conv2d(8, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)),
)
ensemble = hatchrun.fit(model, (train.data[:, None] / 255, train.targets), epochs=2)

familiar = ensemble.predict(clothes.data[:, None] / 255)
foreign = ensemble.predict(digits.data[:, None] / 255)
print(f"accuracy on clothes: {hatchrun.metrics.accuracy(familiar.probs, clothes.targets):.4f}")
print(f"disagreement on clothes: {familiar.mutual_information.mean():.4f}")
print(f"disagreement on digits: {foreign.mutual_information.mean():.4f}")
auroc = hatchrun.metrics.auroc(familiar.mutual_information, foreign.mutual_information)
print(f"AUROC: {auroc:.4f}")
