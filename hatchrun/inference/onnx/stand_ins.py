"""Made-up inputs, on which a file is compared with its ensemble if the user gives no real ones.

Random inputs are all unfamiliar, so they would test no decision, and none of the values that the
layers see in use. A saved ensemble holds no training samples, but it does hold their features. So
each random input is changed, by gradient descent, until its features are like one sample's.
"""

import math
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from hatchrun.inference.distance import is_table
from hatchrun.inference.parts import Part
from hatchrun.inference.predictor import Predictor
from hatchrun.models.inspection import embeddings
from hatchrun.utils.bars import Bar

MOST = 256  # inputs
WORK = 1e9  # multiply-adds, for one network to run once on all of them
MAX_STEPS = 100
STEP = 0.08  # as a fraction of the inputs' standard deviation
# The distance is in standard deviations of the training samples' own distances.
NEAR = 1.0  # an input is not moved any nearer than this
USUAL = 2.0  # an input up to this far is taken to be like the real ones


def patterns(ensemble: Predictor, count: int) -> Tensor:
    """Random indices, or values from 0 to 1. Images and signals have patches of several sizes."""
    shape, dtype = ensemble.manifest.input_shape, ensemble.manifest.example().dtype
    generator = torch.Generator().manual_seed(0)
    if not dtype.is_floating_point:
        sizes = [table.num_embeddings for table in embeddings(ensemble).values()]
        return torch.randint(min(sizes, default=2), (count, *shape), generator=generator).to(dtype)
    if len(shape) not in (2, 3):
        return torch.rand(count, *shape, generator=generator, dtype=dtype)
    channels, *size = shape
    mode, found = ("linear", "bilinear")[len(size) - 1], []
    for index in range(count):
        cells, colours = 2 ** (1 + index % 4), (channels, channels, 1)[index % 3]
        patches = torch.rand(1, colours, *[cells] * len(size), generator=generator, dtype=dtype)
        found.append(interpolate(patches, size, mode=mode).expand(1, *shape))
    return torch.cat(found)


def extremes(ensemble: Predictor) -> Tensor:
    """Images of the greatest contrast, which give about the largest values that any image does."""
    return patterns(ensemble, 48).round()


def familiar(ensemble: Predictor, fewest: int) -> Tensor:
    """Inputs that lie as near the training set as real ones do. There may be none.

    It tries to make `fewest` of them, and more for a small model.
    """
    part = ensemble.parts[0]
    count = max(fewest, min(MOST, int(WORK / max(1, part.model_info.multiply_adds))))
    x, is_image = patterns(ensemble, count), bool(ensemble.manifest.geometry)
    if not part.distance:
        return x[:0]
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(part.distance.reference_count, generator=generator)
    chosen = order[torch.arange(count) % len(order)]
    if x.is_floating_point() and not is_image:
        x = min(_in_likely_units(part, x, chosen), key=lambda x: _typical_distance(part, x))
    unit = x.float().std(0 if is_table(x) else None)
    found = [x[:0]]
    # Gradients take much memory, so a large model gets a few inputs at a time.
    for rows in Bar(torch.arange(count).split(max(4, count // 2)), "Making up inputs"):
        moved = x[rows]
        if not x.is_floating_point():
            moved = _mutated(part, moved, chosen[rows], generator)
        else:
            with suppress(RuntimeError):  # a model may have no gradient for its inputs
                moved = _descended(part, moved, chosen[rows], unit, is_image)
        with torch.no_grad():
            outputs = ensemble.outputs(moved)
        is_near = outputs["distance"] <= USUAL
        found.append(moved[is_near | ~outputs.get("unfamiliar", ~is_near)])
        if not len(found[-1]):  # the others would fail as slowly
            break
    return torch.cat(found)


def _in_likely_units(part: Part, x: Tensor, chosen: Tensor) -> list[Tensor]:
    """An ensemble from the library does not know the range of its inputs, so try the usual ones."""
    assert part.distance
    standardised = [(x - 0.5) * 4]
    if is_table(x) and (rows := part.distance.first_features()).shape[1] == x.shape[1]:
        # These are means of training rows. Those between two of them are closer calls.
        fractions = torch.linspace(0, 0.5, len(x)).double()[:, None]
        standardised.append(rows[chosen].lerp(rows[chosen.roll(1)], fractions).to(x.dtype))
    if (adapter := part.manifest.adapter) and adapter.scale:
        values = x.new_tensor([adapter.shift, adapter.scale])
        shift, scale = values[..., None] if adapter.channels_first else values
        is_index = (shift == 0) & (scale == 1)  # such a column is never standardised
        standardised = [torch.where(is_index, x, shift + scale * each) for each in standardised]
    return [x, 255 * x, *standardised]


@torch.no_grad()
def _typical_distance(part: Part, x: Tensor) -> float:
    assert part.distance
    try:
        return float(part.distance(part.features(x[:8])).median())
    except IndexError, RuntimeError:  # the model takes some of these values as indices
        return math.inf


@torch.enable_grad()
def _descended(part: Part, start: Tensor, chosen: Tensor, unit: Tensor, is_image: bool) -> Tensor:
    """Move each input towards the features of its `chosen` reference, until it is `NEAR` any."""
    assert part.distance
    x, change, rows = start.clone(), torch.zeros_like(start), torch.arange(len(start))
    optimiser = torch.optim.Adam([change], STEP)
    for _ in range(MAX_STEPS):
        batch = x[rows].requires_grad_()
        features = part.features(batch.clone())  # the model may write to its input
        is_far = part.distance([each.detach() for each in features]) > NEAR
        if not is_far.any():
            break
        loss = part.distance.to_references(features, chosen[rows]).sum()
        (gradient,) = torch.autograd.grad(loss, batch)
        change.grad = torch.zeros_like(x).index_put_((rows,), gradient.nan_to_num(0, 0, 0))
        optimiser.step()
        rows = rows[is_far]
        moved = start[rows] + unit * change[rows]
        x[rows] = moved.clamp(0, 1) if is_image else moved
    return x


@torch.no_grad()
def _mutated(part: Part, x: Tensor, chosen: Tensor, generator: torch.Generator) -> Tensor:
    """Likewise for indices, which have no gradient: try random changes, and keep the good ones."""
    assert part.distance
    pool, best = x.flatten(), part.distance.to_references(part.features(x), chosen)
    for step in range(4 * MAX_STEPS):
        if step % 20 == 0 and (part.distance(part.features(x)) <= NEAR).all():
            break
        # Several places get one new index, since real inputs repeat some, such as that of padding.
        index = pool[torch.randint(len(pool), (len(x), *[1] * (x.ndim - 1)), generator=generator)]
        is_changed = torch.rand(x.shape, generator=generator) < 0.4 / 2 ** (step % 4)
        tried = torch.where(is_changed, index, x)
        distances = part.distance.to_references(part.features(tried), chosen)
        is_better = distances < best
        x[is_better], best[is_better] = tried[is_better], distances[is_better]
    return x
