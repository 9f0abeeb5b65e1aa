"""Writing an array that is too large to hold in memory."""

from collections.abc import Iterable
from zipfile import ZipFile

import numpy as np


def write_array(
    archive: ZipFile, name: str, dtype: str, shape: tuple[int, ...], pieces: Iterable[np.ndarray]
) -> None:
    """Add it to a .npz file as `np.savez` would, from its `pieces` in order."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for piece in pieces:
            file.write(piece.astype(dtype, copy=False).tobytes())
