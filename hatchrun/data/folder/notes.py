"""What loading a folder grouped or left out, for the plan and the report."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hatchrun.utils.text import abbreviate, counted

EXAMPLES = 3


@dataclass
class Notes:
    root: Path  # paths are shown relative to it, because reports get passed on
    sentences: list[str] = field(default_factory=list)
    left_out: list[tuple[str, str]] = field(default_factory=list)  # path and reason
    private: list[str] = field(default_factory=list)  # sentences that may name patients

    def relative(self, file: str | Path) -> str:
        """With forward slashes, and with escapes for any bytes that are not UTF-8."""
        inside = str(file).removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/")
        return os.fsencode(inside).decode(errors="backslashreplace")

    def add(self, sentence: str, examples: Sequence[str] = ()) -> None:
        listed = f": {abbreviate(examples, EXAMPLES)}" if len(examples) else ""
        self.sentences.append(f"{sentence}{listed}.")

    def add_private(self, start: str, names: Sequence[str]) -> None:
        """Names that the report shows only if it shows the images too."""
        self.private.append(f"{start} {abbreviate(names, EXAMPLES)}.")

    def leave_out(self, files: Sequence[str], reason: str, details: Sequence[str] = ()) -> None:
        """`details` adds a few words to each file's reason, such as the image that it repeats."""
        if paths := [self.relative(file) for file in files]:
            extras = [f" ({detail})" for detail in details] or [""] * len(paths)
            pairs = list(zip(paths, extras, strict=True))
            self.left_out += [(path, reason + extra) for path, extra in pairs]
            self.add(f"Left out {counted(len(paths))}, {reason}", ["".join(p) for p in pairs])
