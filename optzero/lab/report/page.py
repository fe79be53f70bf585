"""An HTML page that needs no other file, no network and no script.

A page is a list of blocks, and a section is a function that yields some. They hold plain text,
which the template escapes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from optzero.lab.report.wording import Column


class Block:
    """A part of a page. The template tells them apart by `kind`."""

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()


@dataclass
class Heading(Block):
    text: str


@dataclass
class Paragraph(Block):
    text: str
    lead: str = ""
    """A first sentence, in bold."""
    note: bool = False
    """Whether it is set in small type."""


@dataclass
class Table(Block):
    label: str
    caption: str
    columns: list[Column]
    places: Sequence[int | None] = ()
    """The rows' ranks: the first is set in bold, and those with none in grey."""
    notes: Sequence[str] = ()


@dataclass
class Plot(Block):
    label: str
    caption: str
    svg: str
    """From `figures.svg`."""


@dataclass
class Listing(Block):
    label: str
    caption: str
    text: str


def render(title: str, blocks: Iterable[Block]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.jinja").render(title=title, blocks=blocks)
