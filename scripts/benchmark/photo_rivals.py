"""What a user would write instead: linear probes, or fine-tuned ResNet-18s, in plain PyTorch.

Each reads the files of hatchrun's split, uses bf16 where the device has it, and sets its
temperature on the held-out images. Where hatchrun cross-fitted, the probes cross-validate.
"""

import csv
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
from torch.nn.functional import cross_entropy, layer_norm

from hatchrun.utils import machine

BACKBONE, PROBE_SIZE = "vit_small_patch14_dinov2.lvd142m", 168
BLOCKS = [2, 5, 8, 9, 10, 11]  # that the all-block probe reads
RESNET, RESNET_SIZE, EPOCHS, BATCH = "resnet18.a1_in1k", 224, 5, 32
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1) * 255


class Rival:
    """The images of a `split.csv`. `train`, `known` and `test` are indices into them."""

    def __init__(self, folder: Path, split: Path, size: int, device: str) -> None:
        def read(file: str) -> np.ndarray:
            with Image.open(folder / file) as image:
                return np.asarray(
                    image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)
                )

        with split.open(encoding="utf-8", newline="") as file:
            rows = sorted(csv.DictReader(file), key=lambda row: row["split"] == "test")
        with ThreadPoolExecutor(machine.cores()) as threads:
            self.x = np.stack([*threads.map(read, (row["file"] for row in rows))])
        labels, groups, splits = (
            np.array([x[k] for x in rows]) for k in ("label", "group", "split")
        )
        self.y = torch.tensor(np.unique(labels, return_inverse=True)[1])
        self.classes = int(self.y.max()) + 1
        self.train, val, self.test = (
            torch.tensor(np.flatnonzero(splits == name)) for name in ("train", "val", "test")
        )
        self.known, self.folds = torch.arange(len(rows) - len(self.test)), [(self.train, val)]
        if not len(val):
            from sklearn.model_selection import StratifiedGroupKFold

            folds = StratifiedGroupKFold().split(self.train, self.y[self.train], groups[self.train])
            self.folds = [(self.train[a], self.train[b]) for a, b in folds]
        self.device = torch.device(device)
        self.autocast = torch.autocast(
            self.device.type, torch.bfloat16, machine.has_bf16(self.device)
        )

    def batch(self, rows: Tensor) -> Tensor:
        pixels = torch.from_numpy(self.x[rows.numpy()]).permute(0, 3, 1, 2)
        return ((pixels - MEAN) / STD).to(self.device)

    @torch.no_grad()
    def outputs(self, model: Any, rows: Tensor) -> Tensor:
        with self.autocast:
            return torch.cat([model(self.batch(each)).float().cpu() for each in rows.split(16)])

    def calibrated(self, logits: Tensor, rows: Tensor) -> tuple[float, float]:
        """The lowest NLL on these held-out images, and the factor on the logits that gives it."""
        factors = torch.logspace(-1, 1, 81).tolist()
        return min((cross_entropy(logits * x, self.y[rows]).item(), x) for x in factors)

    def scores(self, held_out: Tensor, rows: Tensor, test: Tensor) -> dict[str, float]:
        labels = self.y[self.test]
        nll = cross_entropy(test * self.calibrated(held_out, rows)[1], labels).item()
        return {"acc": (test.argmax(1) == labels).float().mean().item(), "nll": nll}


def probes(rival: Rival) -> list[dict[str, float]]:
    """The usual probe on the last block, and one that reads the blocks before it too.

    They share one pass of the network. The time of the summaries is charged only to the second.
    """
    vit = timm.create_model(BACKBONE, pretrained=True, img_size=PROBE_SIZE).eval().to(rival.device)
    summarising = 0.0

    def features(x: Tensor) -> Tensor:
        nonlocal summarising
        tokens, blocks = vit.forward_intermediates(x, BLOCKS, True, output_fmt="NLC")
        start, found = time.perf_counter(), [tokens[:, 0], tokens[:, 1:].mean(1)]
        for pair in blocks:
            patches, token = (layer_norm(each.float(), each.shape[-1:]) for each in pair)
            deviation = (patches - (mean := patches.mean(1))[:, None]).square().mean(1).sqrt()
            found += [token[:, 0], mean, deviation, patches.amax(1)]
        summarising += time.perf_counter() - start
        return torch.cat(found, 1)

    x = rival.outputs(features, rival.known)
    start = time.perf_counter() - summarising
    x = torch.cat([x, rival.outputs(features, rival.test)])
    predicting = time.perf_counter() - summarising - start
    measured = {"predicting": predicting, "bytes": _size(vit)}
    std, mean = torch.std_mean(x[rival.known], 0)
    widths = [size := 2 * vit.embed_dim, *[(x.shape[1] - size) // 2] * 2]
    usual = _regression(rival, (x - mean)[:, :size] / std[:size], np.logspace(3, -1, 9))
    usual |= {"at": time.time() - summarising}
    groups = [
        y / (s + 0.1 * s.mean())
        for y, s in zip(*(y.split(widths, -1) for y in (x - mean, std)), strict=True)
    ]
    x = torch.cat([each / each[rival.known].norm() for each in groups], 1)
    x *= (len(rival.known) * size / len(groups)) ** 0.5  # the usual probe's total variance
    if len(rival.known) < x.shape[1]:  # the same regression, in fewer dimensions
        x = x @ torch.linalg.qr(x[rival.known].T).Q
    all_blocks = _regression(rival, x, np.logspace(3, -2, 11)) | {"at": time.time()}
    return [usual | measured, all_blocks | measured]


def _regression(rival: Rival, x: Tensor, strengths: np.ndarray) -> dict[str, float]:
    """Its penalty and temperature are set on held-out images, or else by cross-validation."""
    from sklearn.linear_model import LogisticRegression

    def logits(train: Tensor, scored: Tensor, strengths: np.ndarray) -> Tensor:
        regression = LogisticRegression(max_iter=500, warm_start=True)
        found = torch.full((len(strengths), len(scored), rival.classes), -80.0)
        for each, strength in zip(found, strengths, strict=True):
            regression.set_params(alpha=strength).fit(x[train], rival.y[train])
            log_probs = torch.tensor(regression.predict_log_proba(x[scored])).float()
            each[:, regression.classes_] = log_probs.clamp(min=-80)
        return found

    held_out = torch.cat([rows for _, rows in rival.folds])
    path = torch.cat([logits(*fold, strengths) for fold in rival.folds], 1)
    best = min(range(len(path)), key=lambda index: rival.calibrated(path[index], held_out))
    test = logits(rival.train, rival.test, strengths[best:][:1])[0]
    return rival.scores(path[best], held_out, test)


def resnets(rival: Rival, members: int = 5) -> list[dict[str, float]]:
    """The results of the first network, and of all of them. `at` is when each was ready."""
    (train, val), outputs, rows, predicting = rival.folds[0], [], [], 0.0
    for seed in range(members):
        torch.manual_seed(seed)
        model = timm.create_model(RESNET, pretrained=True, num_classes=rival.classes)
        model.to(rival.device, memory_format=torch.channels_last)
        optimiser = torch.optim.AdamW(model.parameters(), fused=True)
        steps = EPOCHS * (len(train) // BATCH)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, steps, pct_start=0.1)
        for _ in range(EPOCHS):
            for batch in train[torch.randperm(len(train))].split(BATCH)[: len(train) // BATCH]:
                x = rival.batch(batch)
                optimiser.zero_grad()
                with rival.autocast:
                    logits = model(x.flip(3) if torch.rand(()) < 0.5 else x)
                cross_entropy(logits.float(), rival.y[batch].to(rival.device)).backward()
                optimiser.step()
                schedule.step()
        held_out, start = rival.outputs(model.eval(), val), time.perf_counter()
        outputs.append((held_out.softmax(1), rival.outputs(model, rival.test).softmax(1)))
        predicting += time.perf_counter() - start
        pooled = [torch.stack(part).mean(0).log() for part in zip(*outputs, strict=True)]
        measured = {
            "predicting": predicting,
            "bytes": len(outputs) * _size(model),
            "at": time.time(),
        }
        rows.append(rival.scores(pooled[0], val, pooled[1]) | measured)
    return [rows[0], rows[-1]]


def _size(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())


if __name__ == "__main__":
    name, folder, split, device = sys.argv[1:]
    machine.retain_freed_memory()
    run, size = {"probes": (probes, PROBE_SIZE), "resnets": (resnets, RESNET_SIZE)}[name]
    print(json.dumps(run(Rival(Path(folder), Path(split), size, device))))
