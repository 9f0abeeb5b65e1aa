"""One folder of YAML files for Hydra: the built-in ones, with the user's laid over them."""

import re
import shutil
from importlib import resources
from pathlib import Path

import yaml

from hatchrun.utils.errors import HatchrunError, suggest
from hatchrun.utils.files import digest

GROUPS = ("task", "method", "widening", "recipe", "experiment")
SUFFIXES = (".yaml", ".yml")


class ConfigFolder:
    def __init__(self, root: Path, users: Path | None) -> None:
        self.root = root
        self.origins: dict[Path, Path] = {}  # maps each copy to the user's original file
        with resources.as_file(resources.files("hatchrun.conf") / "config.yaml") as config:
            shutil.copytree(config.parent, root, dirs_exist_ok=True, copy_function=shutil.copyfile)
        if users is None:
            return
        if not users.is_dir():
            raise HatchrunError(f"--config-dir {users} is not a folder.")
        for group in ("", *GROUPS, "hydra/launcher"):
            for file in sorted((users / group).glob("[!.]*")):
                if file.suffix.lower() in SUFFIXES:
                    self._add(file, group, file.stem)

    def choose(self, group: str, choice: str) -> str:
        """Hydra's name for a choice, which may be the path of a YAML file."""
        names = sorted(file.stem for file in (self.root / group).glob("*.yaml"))
        if choice in names and re.fullmatch(r"[\w-]+", choice, re.ASCII):
            return choice
        file = Path(choice).expanduser()
        if choice in names:
            file = self.origins[self.root / group / f"{choice}.yaml"]
        elif file.suffix.lower() not in SUFFIXES:
            raise HatchrunError(f"There is no {group} named {choice}. {suggest(choice, names)}")
        self._add(file, group, name := f"file_{digest(str(file))}")
        return name

    def title(self, group: str, name: str) -> str:
        return self.origins.get(self.root / group / f"{name}.yaml", Path(f"{name}.yaml")).stem

    def in_users_words(self, message: str) -> str:
        for copy, origin in self.origins.items():
            message = message.replace(str(copy), str(origin))
        return " ".join(message.partition("Config search path:")[0].split())

    def _add(self, file: Path, group: str, name: str) -> None:
        try:
            # Hydra reads UTF-8 alone, and overlooks a header behind a byte order mark.
            text = yaml.reader.Reader(file.read_bytes()).buffer.strip("\ufeff\0")
            content = yaml.safe_load(text)
        except OSError as error:
            raise HatchrunError(f"Cannot read {file}: {error.strerror}.") from error
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            advice = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
            raise HatchrunError(f"{file}, line {line}: {error.problem}.{advice}") from error
        except yaml.YAMLError as error:
            raise HatchrunError(f"{file} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
        if not isinstance(content, dict):
            raise HatchrunError(f"{file} must hold settings, as lines of `key: value`.")
        if group == "experiment" and "@package" not in text:
            text = f"# @package _global_\n{text}"
        copy = self.root / group / f"{name}.yaml"
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(text.encode())
        self.origins[copy] = file
