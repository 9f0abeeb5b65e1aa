"""An image file that is only in memory, as a web service receives it."""

import io
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Upload:
    """It has the methods of a `Path` that decoding uses."""

    name: str  # for messages
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.name

    def open(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self.content)

    def read_bytes(self) -> bytes:
        return self.content


type ImageSource = Path | Upload
