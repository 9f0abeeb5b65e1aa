"""Made-up results that behave like an ensemble's, for testing what comes after training."""

import zlib
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax, logsumexp

from hatchrun import metrics
from hatchrun.calibration.outputs import Outputs
from hatchrun.runfolder import scores, write_run
from hatchrun.runfolder.result import NetworkSummary, Result, Suspect
from hatchrun.targets import Classes


def outputs(labels, classes, size, stream, skill=3.0):
    """Members share some errors and have some of their own. Member i does not depend on `size`."""
    shape = len(labels), classes
    shared = skill * np.eye(classes)[labels] + np.random.default_rng(0).normal(size=shape)
    errors = [np.random.default_rng([*stream, i]).normal(size=shape) for i in range(size)]
    members = log_softmax(2 * (shared + 0.7 * np.stack(errors)), axis=2).astype("float32")
    pooled = (logsumexp(members, axis=0) - np.log(size)).astype("float32")
    information = metrics.entropy(np.exp(pooled)) - metrics.entropy(np.exp(members)).mean(0)
    return Outputs(pooled, labels, disagreement=information, members=members)


def network(name, epochs, **changes):
    history = [
        {
            "epoch": e,
            "loss": 1 / e,
            "seconds": 0.5,
            "val_acc": 0.9 - 0.3 / e,
            "val_nll": 0.3 + 1 / e,
        }
        for e in range(1, epochs + 1)
    ]
    summary = NetworkSummary(name, name, True, False, {}, epochs, epochs / 2, 1000, 2000, history)
    return replace(summary, **changes)


def calibrated(result):
    return replace(result, target=Classes().calibrated(result.tuning, result.conformal))


def make_result(
    method="hatch_b",
    size=3,
    seed=0,
    settings=(),
    images=200,
    k=4,
    skill=3.0,
    extras=False,
    **changes,
):
    """`extras` adds shift, OOD and test images. `changes` replace fields of the result."""
    labels = np.arange(images) % k
    stream = zlib.crc32(method.encode()), seed
    test = outputs(labels, k, size, stream, skill)
    held_out = outputs(labels[:80], k, size, (*stream, 1), skill).pooled
    hatched = method.startswith("hatch")
    networks = [network("SeedNet", 10, is_member=False)] * hatched
    networks += [network(f"member {i + 1}", 6 if hatched else 10) for i in range(size)]
    result = Result(
        task="digits",
        method=method,
        recipe="paper",
        ensemble_size=size,
        seed=seed,
        settings={"data": "0123456789abcdef0123", "train.epochs": 10, **dict(settings)},
        changed=[],
        shortened=False,
        classes=[f"class {i}" for i in range(k)],
        test=test,
        single=test.members[0],
        networks=networks,
        unit_epochs=10,
        unit_multiply_adds=1000,
        train_images=900,
        prediction_multiply_adds=2000 * size,
        ece_bins=15,
        coverage=0.9,
        tuning=Outputs(held_out[:40], labels[:40]),
        conformal=Outputs(held_out[40:], labels[40:80]),
        target=Classes(),
    )
    if extras:
        shift = [
            {"corruption": name, "severity": severity, "source": "generated"}
            | metrics.summary(
                outputs(labels, k, size, stream, skill - harm * severity).pooled, labels
            )
            for name, harm in [("contrast", 0.1), ("pixelate", 0.2), ("shot_noise", 0.4)]
            for severity in range(1, 6)
        ]
        pictures = np.random.default_rng(0).integers(256, size=(images, 8, 8, 1), dtype="uint8")
        ood = "mnist", outputs(labels, k, size, stream, skill=0)
        result = replace(result, shift=shift, ood=ood, test_images=pictures)
    return calibrated(replace(result, **changes))


def own_result(k=4, images=200, held_out=300, skill=3.0, pictures=False, **changes):
    """A run on a user's folder, with distances, paths and suspects. The last class is rare."""
    rng = np.random.default_rng(1)
    shares = np.r_[np.ones(k - 1), 0.04]
    labels = rng.choice(k, images + held_out, p=shares / shares.sum())
    found, distances = outputs(labels, k, 3, [1], skill), rng.random(len(labels))
    test, tuning, conformal = np.split(np.arange(len(labels)), [images, images + held_out // 2])
    classes = changes.pop("classes", [f"class {i}" for i in range(k)])
    pixels = rng.integers(256, size=(images, 8, 8, 3), dtype="uint8") if pictures else None
    fields = {
        "task": "folder",
        "classes": classes,
        "test": Outputs(
            pooled=found.pooled[test],
            targets=labels[test],
            distances=distances[test],
            disagreement=found.disagreement[test],
            members=found.members[:, test],
        ),
        "single": found.members[0, test],
        "tuning": Outputs(found.pooled[tuning], labels[tuning], distances[tuning]),
        "conformal": Outputs(found.pooled[conformal], labels[conformal], distances[conformal]),
        "own_images": True,
        "test_paths": [f"{classes[label]}/test{i}.png" for i, label in enumerate(labels[test])],
        "train_counts": 5 * np.bincount(labels, minlength=k),
        "notes": ["12 near-copies were kept on one side of each split."],
        "left_out": [("val/copy.png", "a copy of a training image")],
        "suspects": [
            Suspect(f"{classes[0]}/odd{i}.png", *classes[:2], 1 - i / 30) for i in range(25)
        ],
        "test_images": pixels,
        "suspect_images": None if pixels is None else pixels[::-1],
    }
    return calibrated(replace(make_result(), **fields | changes))


def write(folder, result):
    write_run(folder, result, scores.evaluate(result))


def write_runs(directory, *results):
    folders = [directory / f"run{i}" for i in range(len(results))]
    for folder, result in zip(folders, results, strict=True):
        folder.mkdir(parents=True)
        write(folder, result)
    return folders
