"""Writes a report's files, and touches no file that a report did not write."""

import hashlib
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from optzero.core.errors import ConfigError
from optzero.lab.training.console import say
from optzero.lab.training.files import replacing
from optzero.lab.training.migrations import is_from_an_old_report

_LIST = ".optzero-report.json"
"""The name and the SHA-256 of each file that the last report wrote to the folder."""
_DIGESTS = TypeAdapter(dict[str, str])


def write_files(out: Path, texts: dict[str, str]) -> None:
    """Replaces the last report's files with `texts`, which are by name.

    A file that was edited, copied or made by anything else is the user's. If one is in the way,
    the others are written and a ConfigError names it.
    """
    out.mkdir(parents=True, exist_ok=True)
    ours = _unchanged(out, ["best.yaml", *texts])
    taken = [name for name in texts if name not in ours and _exists(out / name)]
    digests = {}
    for name, text in texts.items():
        if name not in taken:
            with replacing(out / name) as file:
                file.write(text.encode())
            digests[name] = _digest(out / name)
            say(f"Wrote {out / name}")
    for name in ours - texts.keys():
        (out / name).unlink()
    with replacing(out / _LIST) as file:
        file.write(_DIGESTS.dump_json(digests, indent=1))
    if taken:
        raise ConfigError(
            "\n".join(
                f"{out / name} is not from a report, or was edited, so it is left as it is. "
                "Rename it, or give `optzero report` another --out."
                for name in taken
            )
        )


def _unchanged(out: Path, names: list[str]) -> set[str]:
    """The files that are as a report left them. Of a report with no list, only `names` count."""
    files = [path for path in out.iterdir() if path.is_file() and not path.is_symlink()]
    try:
        listed = _DIGESTS.validate_json((out / _LIST).read_bytes())
    except (FileNotFoundError, ValidationError):
        return {path.name for path in files if path.name in names and is_from_an_old_report(path)}
    return {p.name for p in files if p.name in listed and listed[p.name] == _digest(p)}


def _exists(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
