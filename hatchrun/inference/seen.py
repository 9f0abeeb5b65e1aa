"""What an ensemble records of its data, for `evaluate`, `calibrate`, `explain` and `pick`.

It holds hashes and features, and no pixels, rows or file names. `predict` does not need it.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict

from hatchrun.calibration.outputs import UNMEASURED, Outputs
from hatchrun.clusters import numbered
from hatchrun.data.folder.grouping import Grouping
from hatchrun.data.splitting import sketches
from hatchrun.inference.traits import Traits
from hatchrun.models.reinit import seeded
from hatchrun.targets import Target
from hatchrun.utils import checksummed

NEW, TESTED, SEEN = range(3)  # an input is unknown, was only scored, or trained or calibrated
COMPONENTS, DRIFT_COMPONENTS = 64, 16  # of the features: for finding neighbours, and for drift
MAX_REFERENCES = 2000  # held-out inputs with which new ones are compared
MAX_OUTPUTS = 256  # with more, the comparison does not allow for other shares of the labels
_PROJECTED_FROM = 4096  # samples, at most, that set the components


class Origin(BaseModel):
    """Where the data came from. All of it is unset for tensors."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    folder: str | None = None  # of the training images
    data_dir: str | None = None  # which has the cache of a shared trunk's outputs
    label_headers: tuple[str, ...] = ()  # of the sheet
    label_separator: str | None = None
    grouping: Grouping = Grouping()
    finds_shots: bool = False  # the trunk is a pretrained one, which looked for repeated shots
    sketch_limit: float | None = None  # None if only exact copies are recognised
    is_complete: bool = True  # False if some of what the members learnt from is unknown
    repeats_by_chance: bool = False  # equal rows of its table are not copies


class Known(NamedTuple):
    """Every input that was used. The training inputs come first."""

    hashes: np.ndarray
    uses: np.ndarray  # `TESTED` or `SEEN`
    sketches: np.ndarray  # empty without `Origin.sketch_limit`

    @classmethod
    def of(cls, traits: Traits, use: int) -> Known:
        uses = np.full(len(traits.hashes), use, np.int8)
        return cls(traits.hashes, uses, sketches.sketches(traits.prints["thumbnail"]))

    @classmethod
    def joined(cls, *pieces: Known) -> Known:
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))


class Gallery(NamedTuple):
    """A folder's training images, in the principal components of the last layer's input."""

    centre: np.ndarray
    scale: np.ndarray
    axes: np.ndarray
    features: np.ndarray
    names: np.ndarray  # each a `name_hash`
    targets: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, names: np.ndarray, targets: np.ndarray) -> Gallery:
        sample = features[:: -(-len(features) // _PROJECTED_FROM)]
        centre, deviations = sample.mean(0), sample.std(0)
        scale = deviations + 0.1 * deviations.mean() + 1e-12  # a constant one's noise stays small
        with seeded(0):
            x = torch.from_numpy((sample - centre) / scale)
            axes = torch.svd_lowrank(x, min(COMPONENTS, *x.shape))[2].half().numpy()
        gallery = cls(centre, scale, axes, features, names, targets)
        return gallery._replace(features=gallery.projected(features).astype(np.float16))

    def projected(self, features: np.ndarray) -> np.ndarray:
        return ((features - self.centre) / self.scale) @ self.axes.astype(np.float32)


class Sample(NamedTuple):
    """What the test for drift compares, with a row for each input."""

    properties: np.ndarray
    features: np.ndarray
    distances: np.ndarray  # where it is `UNMEASURED`, the `features` cannot be compared either
    predicted: np.ndarray  # probabilities or values
    true: np.ndarray  # in the same form; without columns if there are no labels
    clusters: np.ndarray

    @classmethod
    def of(
        cls, target: Target, outputs: Outputs, properties: np.ndarray, features: np.ndarray
    ) -> Sample:
        """`features` are projected."""
        count = len(outputs.pooled)
        predicted = true = np.zeros((count, 0))
        if (size := target.plain(outputs.pooled[:1]).size) <= MAX_OUTPUTS:
            predicted = target.plain(outputs.pooled).reshape(count, size)
            true = target.as_vectors(outputs.targets, size) if len(outputs.targets) else true
        distances = np.full(count, UNMEASURED) if outputs.distances is None else outputs.distances
        columns = properties, features[:, :DRIFT_COMPONENTS], distances, predicted, true
        clusters = numbered(outputs.clusters, count)
        return cls._make([*(each.astype(np.float32) for each in columns), clusters])

    def take(self, rows: np.ndarray) -> Sample:
        return Sample(*(each[rows] for each in self))

    def shortened(self) -> Sample:
        order = np.random.default_rng(0).permutation(len(self.clusters))
        return self.take(np.sort(order[:MAX_REFERENCES]))


@dataclass(frozen=True)
class Seen:
    origin: Origin
    known: Known
    held_out: Sample | None  # the inputs on which the calibration rests
    gallery: Gallery | None = None

    def uses(self, traits: Traits) -> np.ndarray:
        """[N] of `NEW`, `TESTED` or `SEEN`."""
        known, found = self.known, np.full(len(traits.hashes), NEW)
        for use in () if self.origin.repeats_by_chance else (TESTED, SEEN):
            found[np.isin(traits.hashes, known.hashes[known.uses == use])] = use
        if (limit := self.origin.sketch_limit) and (new := np.flatnonzero(found == NEW)).size:
            rows, mismatches = sketches.nearest(traits.prints["thumbnail"][new], known.sketches)
            found[new] = np.where(mismatches < limit, known.uses[rows], NEW)
        return found

    def after_calibrating(self, traits: Traits, held_out: Sample) -> Seen:
        known = Known.joined(self.known, Known.of(traits, SEEN))
        return replace(self, known=known, held_out=held_out.shortened())

    def write(self, path: Path) -> None:
        tables = {"known": self.known, "held_out": self.held_out, "gallery": self.gallery}
        tensors = {
            f"{name}.{field}": torch.tensor(values).contiguous()
            for name, table in tables.items()
            for field, values in (table._asdict() if table else {}).items()
        }
        checksummed.write(path, tensors, self.origin.model_dump())

    @classmethod
    def read(cls, path: Path) -> Seen:
        tensors, origin = checksummed.read(path)

        def columns(name: str) -> dict[str, np.ndarray]:
            pairs = ((key.partition("."), values) for key, values in tensors.items())
            return {field: x.numpy() for (table, _, field), x in pairs if table == name}

        held_out, gallery = columns("held_out"), columns("gallery")
        return cls(
            Origin.model_validate(origin),
            Known(**columns("known")),
            Sample(**held_out) if held_out else None,
            Gallery(**gallery) if gallery else None,
        )
