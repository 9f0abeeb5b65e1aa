"""Five members on the same network, data, augmentation, batch size and SGD, with each tool.

A trial's clock runs from building the networks to the end of training. Imports and reading the
data are left out for every tool; starting workers, and hatchrun's writes to its store, are in.
"""

import importlib
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from hatchrun import metrics
from hatchrun.data.batches import ArraySource, Batch, in_order
from hatchrun.data.images.decode import to_pillow
from hatchrun.experiment.planning import plan_runs
from hatchrun.settings import Settings, preset, validate
from hatchrun.train.job import Job
from hatchrun.train.optim import DROPS
from hatchrun.train.parallel.scheduler import train
from hatchrun.train.store import Store
from hatchrun.utils import machine

MEMBERS = 5


@dataclass
class Trial:
    tool: str
    tuned: bool  # bf16, channels_last, fused SGD and data in memory; or else as its tutorial has it
    task: str
    images: int | None
    epochs: int
    loader_workers: int
    data_dir: str
    device: str
    precision: str
    target_nll: float | None = None  # stop on reaching it, under the paper's schedule
    method: str = "deep_ens"

    def __post_init__(self) -> None:
        values = {
            "task": preset("task", self.task)[0] | {"subset": self.images},
            "recipe": preset("recipe", "paper")[0],
            "method": {"name": self.method},
            "train": {"epochs": self.epochs, "precision": self.precision},
            "validation": None if self.target_nll else 0,
            "data_dir": self.data_dir,
        }
        runs, failures = plan_runs([validate(Settings, values)])
        self.run = runs[0] if runs else sys.exit(failures[0])
        self.problem = self.run.task.problem
        self.job = Job(self.run.plan.members[0].lineage[0], self.problem, "")
        self.gpu = self.device != "cpu"
        self.reached: dict[str, float] = {}

    def network(self, seed: int, change: Callable[[Any], nn.Module] = lambda x: x) -> nn.Module:
        network = change(self.problem.build(seed)).to(self.device)
        bf16 = self.job.execution(torch.device(self.device), False).bf16
        return Tuned(network, bf16) if self.tuned else network

    def sgd(self) -> dict[str, Any]:
        keys = ("lr", "momentum", "weight_decay")
        return {key: getattr(self.job.training, key) for key in keys} | {"fused": self.tuned}

    def loader(self) -> DataLoader[Any]:
        source, size = self.problem.train, self.job.batch_size
        assert isinstance(source, ArraySource)
        if self.tuned:
            return InMemory(source.to(torch.device(self.device)), size)
        workers = self.loader_workers
        return DataLoader(
            Pictures(source),
            size,
            shuffle=True,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=self.gpu,
        )


class Tuned(nn.Module):
    def __init__(self, network: nn.Module, bf16: bool) -> None:
        super().__init__()
        self.network, self.bf16 = network.to(memory_format=torch.channels_last), bf16

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, self.bf16):
            return self.network(x.contiguous(memory_format=torch.channels_last)).float()


class Pictures(Dataset[Any]):
    """As torchvision's data sets work: one Pillow image at a time, through its transforms."""

    def __init__(self, source: ArraySource) -> None:
        assert source.scaling
        self.pixels, self.labels = np.asarray(source.inputs[:]), source.targets.tolist()
        steps = (
            [transforms.RandomCrop(self.pixels.shape[1], source.padding)] if source.padding else []
        )
        steps += [transforms.RandomHorizontalFlip()] if source.flip else []
        steps += [
            transforms.ToTensor(),
            transforms.Normalize(source.scaling.mean, source.scaling.std),
        ]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(to_pillow(self.pixels[index])), self.labels[index]


class InMemory(DataLoader[Any]):
    """hatchrun's own batched augmentation, lent to the peers."""

    def __init__(self, source: ArraySource, size: int) -> None:
        super().__init__(source, size)
        self.source, self.size = source, size

    def __iter__(self) -> Iterator[Batch]:
        return self.source.batches(torch.randperm(len(self.source)), self.size, torch.seed())


def hatchrun(trial: Trial, widened: bool = False) -> None:
    networks = list(trial.run.plan.networks.values())
    if widened:
        networks = [replace(net, widths=trial.run.planner.widths(net.index)) for net in networks]
    jobs = [Job(network, trial.problem, "member") for network in networks]
    with tempfile.TemporaryDirectory() as root:
        if failures := train(jobs, Store(Path(root)), machine.devices(trial.device), quiet=True):
            sys.exit(str(failures))


def plain_loop(trial: Trial) -> None:
    loader = trial.loader()
    for seed in range(MEMBERS):
        network = trial.network(seed)
        optimiser = torch.optim.SGD(network.parameters(), **trial.sgd())
        for _ in range(trial.epochs):
            for x, y in loader:
                x, y = x.to(trial.device, non_blocking=True), y.to(trial.device, non_blocking=True)
                optimiser.zero_grad()
                nn.functional.cross_entropy(network(x), y).backward()
                optimiser.step()


def torchensemble(trial: Trial) -> None:
    from torchensemble import VotingClassifier

    class Member(nn.Sequential):
        def __init__(self) -> None:
            super().__init__(trial.network(torch.seed() % 2**31))

    jobs = machine.cores() if trial.tuned and not trial.gpu else None
    model = VotingClassifier(estimator=Member, n_estimators=MEMBERS, cuda=trial.gpu, n_jobs=jobs)
    model.set_optimizer("SGD", **trial.sgd())
    model._decide_n_outputs = lambda _: trial.problem.model_info.output_shape[
        0
    ]  # spares it an epoch
    model.fit(trial.loader(), epochs=trial.epochs, save_model=False)


def torch_uncertainty(trial: Trial) -> None:
    from lightning.pytorch.callbacks import LambdaCallback
    from torch_uncertainty import TUTrainer
    from torch_uncertainty.routines import ClassificationRoutine

    model, format_batch, epochs = _peer_method(trial)
    sgd = trial.sgd()
    if trial.method == "deep_ens":  # its loss is the members' mean; so each takes the same steps
        sgd |= {"lr": sgd["lr"] * MEMBERS, "weight_decay": sgd["weight_decay"] / MEMBERS}
    recipe: dict[str, Any] = {"optimizer": torch.optim.SGD(model.parameters(), **sgd)}
    callbacks = []
    if trial.target_nll:
        drops = [round(share * trial.epochs) for share in DROPS]
        recipe["lr_scheduler"] = torch.optim.lr_scheduler.MultiStepLR(recipe["optimizer"], drops)
        callbacks = [LambdaCallback(on_train_epoch_end=partial(_score, trial, model))]
    routine = ClassificationRoutine(
        model,
        trial.problem.model_info.output_shape[0],
        nn.CrossEntropyLoss(),
        is_ensemble=trial.method != "laplace",
        format_batch_fn=format_batch,
        optim_recipe=recipe,
    )
    TUTrainer(
        accelerator="gpu" if trial.gpu else "cpu",
        devices=[torch.device(trial.device).index] if trial.gpu else 1,
        max_epochs=epochs,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(routine, trial.loader())
    if trial.method == "laplace":
        from torch_uncertainty.post_processing import LaplaceApprox

        network = model.network.to(memory_format=torch.contiguous_format).eval()
        LaplaceApprox("classification", network).fit(trial.loader())


def _peer_method(trial: Trial) -> tuple[nn.Module, nn.Module | None, int]:
    """torch-uncertainty's model, what formats its batches, and the epochs that hatchrun's takes."""
    from torch_uncertainty import methods, transforms

    if trial.method == "deep_ens":
        members = [trial.network(seed) for seed in range(MEMBERS)]
        model = methods.deep_ensembles(members, reset_model_parameters=False)
        return model, transforms.RepeatTarget(MEMBERS), trial.epochs
    if trial.method == "batch_ensemble":
        converted = partial(methods.batch_ensemble, num_estimators=MEMBERS, convert_layers=True)
        return trial.network(0, converted), None, trial.epochs
    if trial.method == "mimo":
        return trial.network(0, MimoLeNet), transforms.MIMOBatchFormat(MEMBERS), trial.epochs
    if trial.method == "swag":
        model = methods.SWAG(trial.network(0), trial.epochs - 1, 1, num_estimators=MEMBERS)
        return model, None, trial.epochs * 3 // 2
    return trial.network(0), None, trial.epochs


class MimoLeNet(nn.Module):
    """Laid out as torch-uncertainty's MIMO networks are. It has no LeNet among them."""

    def __init__(self, lenet: Any) -> None:
        super().__init__()
        self.lenet = lenet
        lenet.conv1 = nn.Conv2d(MEMBERS, lenet.conv1.out_channels, 5, padding=2)
        lenet.head = nn.Linear(lenet.head.in_features, MEMBERS * lenet.head.out_features)

    def forward(self, x: Tensor) -> Tensor:
        joined = torch.cat(x.chunk(MEMBERS), 1).contiguous(memory_format=torch.channels_last)
        return torch.cat(self.lenet(joined).chunk(MEMBERS, 1))


@torch.no_grad()
def _score(trial: Trial, model: nn.Module, trainer: Any, _: object) -> None:
    """Stop the peer as soon as it is good enough, off its clock: both are in its favour."""
    start, task = time.perf_counter(), trial.run.task
    source = task.test.to(torch.device(trial.device))
    probs = [
        model(x).softmax(1).view(MEMBERS, len(x), -1).mean(0) for x, _ in in_order(source, 250)
    ]
    nll = metrics.nll(torch.cat(probs), source.targets)
    trainer.should_stop = nll <= (trial.target_nll or 0)
    scoring = trial.reached.get("scoring", 0) + time.perf_counter() - start
    trial.reached = {"nll": nll, "epochs": trainer.current_epoch + 1, "scoring": scoring}


TOOLS: dict[str, Callable[[Trial], None]] = {
    "hatchrun": hatchrun,
    "hatchrun at hatch_b's widths": partial(hatchrun, widened=True),
    "torch-uncertainty": torch_uncertainty,
    "torchensemble": torchensemble,
    "plain loop": plain_loop,
}
PEERS = ("torch-uncertainty", "torchensemble", "plain loop")
IMPORTS = {"torch-uncertainty": "torch_uncertainty.routines", "torchensemble": "torchensemble"}


def main() -> None:
    trial = Trial(**json.loads(sys.argv[1]))
    importlib.import_module(IMPORTS.get(trial.tool, "torch"))
    if trial.tool in PEERS:  # with a GPU, their tutorials let cuDNN look for its fastest kernels
        torch.backends.cudnn.benchmark = True
    start = time.perf_counter()
    TOOLS[trial.tool](trial)
    if trial.gpu:
        torch.cuda.synchronize()
    result = {
        "seconds": time.perf_counter() - start - trial.reached.get("scoring", 0),
        "images": MEMBERS * trial.epochs * len(trial.problem.train),
        "multiply_adds": trial.problem.model_info.multiply_adds,
        "bf16": trial.job.execution(torch.device(trial.device), False).bf16,
        "gpu_megabytes": torch.cuda.max_memory_reserved() / 1e6 if trial.gpu else None,
    }
    print(f"\n{json.dumps(trial.reached | result)}")


if __name__ == "__main__":
    main()
