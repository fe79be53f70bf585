"""The configs that ship with optzero."""

from functools import cache
from pathlib import Path

from optzero.config.document import Document
from optzero.config.load.reader import read_file
from optzero.core.errors import shown, suggest

_PACKAGE = Path(__file__).parents[2]
# A wheel has the configs inside the package, and a checkout has them beside it.
CONFIGS = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"
FOLDER = CONFIGS / "optzero"


def preset_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in FOLDER.glob("*.yaml")))


def preset(name: object) -> Document:
    """A shipped config. Raises ValueError, with the nearest name, if there is none."""
    names = preset_names()
    if name not in names:
        hint = suggest(name, names) or f" The presets: {', '.join(names)}."
        raise ValueError(f"there is no preset called {shown(name)}.{hint}")
    return _read(FOLDER / f"{name}.yaml")


@cache
def _read(path: Path) -> Document:
    return read_file(path)
