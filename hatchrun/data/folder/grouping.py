"""Where a folder's groups were named, so that new images can be grouped in the same way."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from hatchrun.data.folder.evidence import MANY_GROUPS
from hatchrun.data.folder.sheet.rows import Sheet, group_name
from hatchrun.data.images.scan import normalise
from hatchrun.utils.files import common_folder


@dataclass(frozen=True)
class Grouping:
    pattern: str | None = None  # `task.group_pattern`
    level: int | None = None  # of the subfolders, where 1 is the one that holds the images
    headers: tuple[str, ...] = ()  # of the sheet's columns

    @classmethod
    def of(cls, names: dict[str, str], pattern: str | None, sheet: Sheet | None) -> Grouping:
        """From the name of each grouped file's group."""
        levels = Counter(
            level
            for file, name in names.items()
            for level, folder in enumerate(Path(file).parents, 1)
            if normalise(folder.name) == name
        )
        level = next((x for x, count in levels.most_common(1) if 2 * count > len(names)), None)
        if not (sheet and names):
            return cls(pattern, level)

        def gives_names(header: str) -> bool:
            pairs = zip(sheet.table.files, sheet.table.columns[header], strict=True)
            return 2 * sum(names.get(file) == group_name(cell) for file, cell in pairs) > len(names)

        return cls(pattern, level, tuple(filter(gives_names, sheet.spare_columns)))

    def names(self, files: list[Path], labels: list[str]) -> list[str | None]:
        """Each new file's group, as far as its path shows one. Folders of `labels` are none."""
        files = [file.absolute() for file in files]
        root = common_folder(files)
        paths = [PurePosixPath(normalise(file.relative_to(root).as_posix())) for file in files]
        if self.pattern:
            regex = re.compile(self.pattern)
            matches = (regex.search(str(path)) for path in paths)
            return [(match[min(regex.groups, 1)] or None) if match else None for match in matches]
        level = self.level or 1
        folders = [path.parts[-level - 1] if len(path.parts) > level else None for path in paths]
        known = {normalise(label).casefold() for label in labels}
        found = [x if x and x.casefold() not in known else None for x in folders]
        # Unless training went by subfolders, a few of them are more likely kinds or batches.
        return found if self.level or len(set(found)) > MANY_GROUPS else [None] * len(files)
