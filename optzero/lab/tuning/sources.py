"""Tells whether the app's code or environment has changed, which makes old scores void."""

import ast
import hashlib
import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from optzero.lab.training.identity import shown_value


def digests(files: Iterable[str]) -> dict[str, str]:
    """For each file that exists, a digest that its comments and its layout do not change."""
    return {os.path.abspath(f): _digest(Path(f).read_bytes()) for f in files if os.path.isfile(f)}


def edited(sources: Mapping[str, str]) -> list[str]:
    """The files that no longer have their digests, and each `$NAME` that has another value."""
    files = [file for file, digest in digests(sources).items() if digest != sources.get(file)]
    names = [
        name for name, old in sources.items() if name[0] == "$" and shown_value(name[1:]) != old
    ]
    return [*map(os.path.relpath, files), *names]


@cache
def _digest(source: bytes) -> str:
    try:
        code = ast.unparse(ast.parse(source))
    except (SyntaxError, ValueError):
        return "no Python"
    return hashlib.sha256(code.encode()).hexdigest()[:16]
