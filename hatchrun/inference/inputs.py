"""Whatever users hand to `predict`, as batches of tensors."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hatchrun.data import Geometry, find_images, read_images
from hatchrun.data.images.decode import from_array
from hatchrun.data.images.metadata import upright
from hatchrun.data.images.scaling import unit_range
from hatchrun.data.images.scan import ErrorHandler
from hatchrun.data.images.uploads import ImageSource, Upload
from hatchrun.data.tensors import conversion, datasets
from hatchrun.data.tensors.arguments import Arguments, Input, check_shapes
from hatchrun.data.tensors.conversion import as_tensor, check_finite
from hatchrun.utils.errors import HatchrunError

_BYTES = bytes, bytearray, memoryview


def batches(
    x: Any,
    size: int,
    geometry: Geometry | None,
    forward: Callable[..., Any] = lambda x: x,
    inputs: Sequence[Input] = (),
    dtype: str = "float32",
) -> Iterator[Tensor]:
    """With a geometry, files and uint8 images are fitted to it and brought between 0 and 1.

    `forward` is a member's, `inputs` are its adapter's, and `dtype` is the type that it takes.
    """
    if isinstance(x, Image.Image):
        x = [x]
    elif geometry and _is_one_picture(x):
        x = x[None]
    if (files := files_of(x)) is not None:
        yield from _batched((pixels for _, pixels in readable(files, geometry)), size)
    elif geometry and (pictures := _pictures_of(x)):
        yield from _batched((_from_pillow(image, geometry) for image in pictures), size)
    else:
        for tensor in _tensors(x, size, Arguments.of(forward).given(inputs), inputs):
            check_finite(tensor, "x", getattr(torch, dtype))
            if "int" in dtype and (tensor != tensor.long()).any():
                raise HatchrunError("The model takes indices, so x must be whole numbers.")
            yield _fitted(tensor, geometry) if geometry else tensor


def files_of(x: Any, on_error: ErrorHandler | None = None) -> Iterator[ImageSource] | None:
    """The images, if `x` is one or more paths, open files or files' bytes. Otherwise None."""
    given = [x] if _is_file(x) else x
    if not (isinstance(given, Sequence) and given and _is_file(given[0])):
        return None

    def expanded(index: int, each: Any) -> Iterable[ImageSource]:
        if not _is_file(each):
            raise HatchrunError(f"Image {index} is no path, file or bytes, as the first one is.")
        if isinstance(each, str | os.PathLike):
            return find_images([Path(each)], on_error)
        if isinstance(each, Upload):
            return [each]
        content = each if isinstance(each, _BYTES) else each.read()
        if not isinstance(content, _BYTES):
            raise HatchrunError(
                f"Image {index} must be a file that gives bytes: open it with 'rb'."
            )
        return [Upload(f"image {index}", bytes(content))]

    return itertools.chain.from_iterable(itertools.starmap(expanded, enumerate(given)))


def _is_file(x: Any) -> bool:
    return isinstance(x, (str, os.PathLike, Upload, *_BYTES)) or hasattr(x, "seekable")


def _is_one_picture(x: Any) -> bool:
    """As `np.asarray` gives a colour image: [H, W, 3]."""
    return getattr(x, "ndim", 0) == 3 and x.shape[-1] == 3 and str(x.dtype).endswith("uint8")


def _pictures_of(x: Any) -> Iterator[Image.Image] | None:
    """The PIL images of a list, or of a Dataset such as an `ImageFolder` with no transform."""
    if not isinstance(x, Sequence | Dataset) or not isinstance(x, Sized) or not len(x):
        return None
    pictures = (
        each[0] if isinstance(each, tuple) else each for each in map(x.__getitem__, range(len(x)))
    )
    first = next(pictures)
    return itertools.chain([first], pictures) if isinstance(first, Image.Image) else None


def _batched(images: Iterator[np.ndarray], size: int) -> Iterator[Tensor]:
    return map(stacked, itertools.batched(images, size, strict=False))


def stacked(images: Sequence[np.ndarray]) -> Tensor:
    return unit_range(torch.from_numpy(np.stack(images)))


def readable[S: ImageSource](
    files: Iterable[S], geometry: Geometry | None, on_error: ErrorHandler | None = None
) -> Iterator[tuple[S, np.ndarray]]:
    """Each file with its pixels. One that cannot be read raises, or goes to `on_error`."""
    if geometry is None:
        raise HatchrunError(
            "This ensemble was trained on tensors, so how to turn an image into one is unknown. "
            "It takes tensors, in Python: hatchrun.load(path).predict(x)."
        )
    for file, pixels in read_images(files, geometry):
        if not isinstance(pixels, HatchrunError):
            yield file, pixels
        elif on_error:
            on_error(pixels)
        else:
            raise pixels


def _from_pillow(image: Image.Image, geometry: Geometry) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        raise HatchrunError("Pass an image with more than 8 bits a channel as its file's path.")
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return from_array(np.array(upright(image).convert(mode)), geometry)


def _in_dataset_order(x: Any, size: int) -> Iterable[Any]:
    """Batches of every sample, once each, whatever a loader would shuffle or drop."""
    generator = torch.Generator()  # or the loader would draw from the caller's
    if isinstance(x, DataLoader) and x.batch_sampler is None:  # its dataset holds whole batches
        return DataLoader(x.dataset, None, collate_fn=x.collate_fn, generator=generator)
    dataset, collate = datasets.unwrap_loader(x, "x")
    workers = {}
    # Several workers would deal out an iterable's samples in another order.
    if isinstance(x, DataLoader) and not isinstance(dataset, IterableDataset):
        names = "num_workers", "worker_init_fn", "multiprocessing_context"
        workers = {name: getattr(x, name) for name in names}
    return DataLoader(dataset, size, collate_fn=collate, generator=generator, **workers)


def _holds_samples(x: Any, arguments: Arguments) -> bool:
    """Whether `x` is a Dataset, or a list whose items are dicts or `(input, ...)` tuples."""
    if isinstance(x, Dataset | DataLoader):
        return True
    if hasattr(x, "ndim") or not isinstance(x, Sized) or not hasattr(x, "__getitem__"):
        return False
    if isinstance(x, Mapping) or not len(x):
        return False
    first = x.__getitem__(0)
    if isinstance(first, tuple) and len(arguments.trained_on) == 1:
        # Items of one shape are the rows of one input.
        return len({getattr(each, "shape", type(each) in (int, float)) for each in first}) > 1
    return isinstance(first, Mapping | tuple)


def _tensors(x: Any, size: int, arguments: Arguments, inputs: Sequence[Input]) -> Iterator[Tensor]:
    def joined(batch: Any) -> Tensor:
        tensors = [as_tensor(each, "Each input") for each in arguments.inputs(batch, "x")]
        check_shapes(inputs, [tuple(each.shape[1:]) for each in tensors], "x")
        return conversion.side_by_side(tensors)

    if _holds_samples(x, arguments):
        yield from map(joined, _in_dataset_order(x, size))
    elif arguments.are_several(x):
        yield from filter(len, joined(x).split(size))
    elif not isinstance(x, Tensor) and len(getattr(x, "shape", ())):  # in slices: it may be mapped
        for start in range(0, x.shape[0], size):
            yield as_tensor(x[start : start + size], "x")
    else:
        yield from filter(len, torch.atleast_1d(as_tensor(x, "x")).split(size))


def _fitted(batch: Tensor, geometry: Geometry) -> Tensor:
    shape = [geometry.channels, geometry.size, geometry.size]
    if batch.dtype == torch.uint8 and batch.ndim == 4:
        first = batch.shape[3] > 4 or [*batch.shape[1:]] == shape  # as torchvision decodes
        pixels = (batch.permute(0, 2, 3, 1) if first else batch).cpu().numpy()
        if pixels.shape[3] <= 4:
            return stacked([from_array(image, geometry) for image in pixels])
    elif batch.is_floating_point() and [*batch.shape[1:]] == shape:
        if batch.min() >= -0.1 and batch.max() <= 1.1:  # resampling can overshoot a little
            return batch
        raise HatchrunError("x must be between 0 and 1: the ensemble standardises it itself.")
    raise HatchrunError(
        f"Expected image files, uint8 [N, H, W, C] or floats like {['N', *shape]}, not "
        f"{batch.dtype} {[*batch.shape]}."
    )
