"""Filling a page's template. A page is one self-contained file."""

import base64
from dataclasses import dataclass
from typing import Any

import jinja2

from hatchrun import __version__


@dataclass(frozen=True)
class Picture:
    name: str
    svg: bytes
    caption: str
    pdf: str = ""  # relative to the page

    @property
    def address(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("hatchrun.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def filled(name: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{name}.html.j2").render(values, version=__version__)
