"""What a user would write instead: a linear probe, or fine-tuned ResNet-18s, in plain PyTorch.

Each reads the files of hatchrun's split, uses bf16 where the device has it, and sets its
temperature on the held-out images.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from hatchrun.utils import machine

BACKBONE, PROBE_SIZE = "vit_small_patch14_dinov2.lvd142m", 168
RESNET, RESNET_SIZE, EPOCHS, BATCH = "resnet18.a1_in1k", 224, 5, 32
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1) * 255


class Rival:
    def __init__(self, parts: dict[str, list[tuple[str, int]]], size: int, device: str) -> None:
        def read(file: str) -> np.ndarray:
            with Image.open(file) as image:
                return np.asarray(
                    image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)
                )

        with ThreadPoolExecutor(machine.cores()) as threads:
            self.x = {
                k: np.stack([*threads.map(read, (f for f, _ in v))]) for k, v in parts.items()
            }
        self.y = {name: torch.tensor([y for _, y in files]) for name, files in parts.items()}
        self.device = torch.device(device)
        self.autocast = torch.autocast(
            self.device.type, torch.bfloat16, machine.has_bf16(self.device)
        )

    def batch(self, part: str, rows: Tensor) -> Tensor:
        pixels = torch.from_numpy(self.x[part][rows.numpy()]).permute(0, 3, 1, 2)
        return ((pixels - MEAN) / STD).to(self.device)

    @torch.no_grad()
    def outputs(self, model: Any, part: str) -> Tensor:
        with self.autocast:
            batches = torch.arange(len(self.y[part])).split(16)
            return torch.cat([model(self.batch(part, rows)).float().cpu() for rows in batches])

    def calibrated(self, held_out: Tensor) -> tuple[float, float]:
        """The lowest NLL on the held-out images, and the factor on the logits that gives it."""
        factors = torch.logspace(-1, 1, 81).tolist()
        return min((cross_entropy(held_out * x, self.y["val"]).item(), x) for x in factors)

    def scores(self, held_out: Tensor, test: Tensor) -> dict[str, float]:
        nll = cross_entropy(test * self.calibrated(held_out)[1], self.y["test"]).item()
        return {"acc": (test.argmax(1) == self.y["test"]).float().mean().item(), "nll": nll}


def probe(rival: Rival) -> list[dict[str, float]]:
    from sklearn.linear_model import LogisticRegression

    vit = timm.create_model(BACKBONE, pretrained=True, img_size=PROBE_SIZE).eval().to(rival.device)

    def features(x: Tensor) -> Tensor:
        tokens = vit.forward_features(x)
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

    x = {part: rival.outputs(features, part) for part in ("train", "val")}
    start = time.perf_counter()
    x["test"] = rival.outputs(features, "test")
    predicting = time.perf_counter() - start
    std, mean = torch.std_mean(x["train"], 0)
    x = {part: (values - mean) / std for part, values in x.items()}
    regression, fits = LogisticRegression(max_iter=500, warm_start=True), []
    for strength in np.logspace(3, -1, 9):
        regression.set_params(alpha=strength).fit(x["train"], rival.y["train"])
        fits.append(
            [
                torch.tensor(regression.predict_log_proba(x[k])).clamp(min=-80)
                for k in ("val", "test")
            ]
        )
    best = min(fits, key=lambda fit: rival.calibrated(fit[0]))
    return [rival.scores(*best) | {"predicting": predicting, "bytes": _size(vit)}]


def resnets(rival: Rival, members: int = 5) -> list[dict[str, float]]:
    """The results of the first network, and of all of them. `at` is when each was ready."""
    labels, outputs, rows, predicting = rival.y["train"], [], [], 0.0
    for seed in range(members):
        torch.manual_seed(seed)
        model = timm.create_model(RESNET, pretrained=True, num_classes=int(labels.max()) + 1)
        model.to(rival.device, memory_format=torch.channels_last)
        optimiser = torch.optim.AdamW(model.parameters(), fused=True)
        steps = EPOCHS * (len(labels) // BATCH)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, steps, pct_start=0.1)
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(labels)).split(BATCH)[: len(labels) // BATCH]:
                x = rival.batch("train", batch)
                optimiser.zero_grad()
                with rival.autocast:
                    logits = model(x.flip(3) if torch.rand(()) < 0.5 else x)
                cross_entropy(logits.float(), labels[batch].to(rival.device)).backward()
                optimiser.step()
                schedule.step()
        held_out, start = rival.outputs(model.eval(), "val"), time.perf_counter()
        outputs.append((held_out.softmax(1), rival.outputs(model, "test").softmax(1)))
        predicting += time.perf_counter() - start
        pooled = [torch.stack(part).mean(0).log() for part in zip(*outputs, strict=True)]
        measured = {
            "predicting": predicting,
            "bytes": len(outputs) * _size(model),
            "at": time.time(),
        }
        rows.append(rival.scores(*pooled) | measured)
    return [rows[0], rows[-1]]


def _size(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())


if __name__ == "__main__":
    name, listing, device = sys.argv[1:]
    machine.retain_freed_memory()
    run, size = {"probe": (probe, PROBE_SIZE), "resnets": (resnets, RESNET_SIZE)}[name]
    print(json.dumps(run(Rival(json.loads(Path(listing).read_text()), size, device))))
