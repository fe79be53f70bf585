"""Tells whether the app's code has changed, so that old and new scores are not compared."""

import ast
import hashlib
import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path


def digests(files: Iterable[str]) -> dict[str, str]:
    """For each file that exists, a digest that its comments and its layout do not change."""
    return {os.path.relpath(f): _digest(Path(f).read_bytes()) for f in files if os.path.isfile(f)}


def edited(sources: Mapping[str, str]) -> list[str]:
    """The files that no longer have their digests."""
    return [file for file, digest in digests(sources).items() if digest != sources.get(file)]


@cache
def _digest(source: bytes) -> str:
    try:
        code = ast.unparse(ast.parse(source))
    except (SyntaxError, ValueError):
        return "no Python"
    return hashlib.sha256(code.encode()).hexdigest()[:16]
