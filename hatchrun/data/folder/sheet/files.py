"""Finding the images that a cell may mean, however its path is written."""

from collections import defaultdict

from hatchrun.data.folder.notes import Notes
from hatchrun.data.folder.sheet.cells import whole_number
from hatchrun.data.images import scan
from hatchrun.data.images.decode import PICTURE_NAME


class FileIndex:
    def __init__(self, notes: Notes, files: list[str] | None = None) -> None:
        """Of all the images under `notes.root`, or only of these `files`."""
        self.root, self.relative, self.is_complete = notes.root, notes.relative, files is None
        self.files = list(scan.walk(notes.root)) if files is None else files
        self.exact = {scan.normalise(notes.relative(file)): file for file in self.files}
        self.whole: dict[str, list[str]] = defaultdict(list)
        self.endings: dict[str, list[str]] = defaultdict(list)
        for path, file in self.exact.items():
            steps = path.casefold().split("/")
            self.whole["/".join(steps)].append(file)
            for ending in ("/".join(steps[start:]) for start in range(len(steps))):
                stem = PICTURE_NAME.sub("", ending)
                # A spreadsheet turns the id 007 into 7.
                for key in {ending, stem, (stem.lstrip("0") or "0") if stem.isdigit() else stem}:
                    self.endings[key].append(file)

    def find(self, cell: str) -> list[str]:
        steps = [step for step in cell.replace("\\", "/").split("/") if step not in ("", ".")]
        if not steps or whole_number(steps[-1]).casefold() not in self.endings:
            return []
        path = "/".join(steps)
        if path in self.exact:
            return [self.exact[path]]
        # The cell's path may start in a folder above `task.path`, perhaps on another computer.
        tails = ("/".join(steps[start:]).casefold() for start in range(len(steps)))
        found = self.endings.get(whole_number(path).casefold())
        return found or next((self.whole[tail] for tail in tails if tail in self.whole), [])

    def names_image(self, cell: str) -> bool:
        """Whether the cell is an image's name, even that of a missing one."""
        return bool(self.find(cell) or PICTURE_NAME.search(cell))
