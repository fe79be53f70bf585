"""Hooks for MkDocs, which give the site the repository's layout, with the README at its root.

A link to a folder, or to a file that is no page or picture, gets a page that shows the text there.
So a link that works on GitHub works on the site, and the site needs no copy of any file.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

LINK = re.compile(r"(?<=\]\()(?!\w+:|#)[^\s)]+(?=\))")
SERVED = (".md", ".svg", ".png")
LANGUAGES = {".py": "python", ".yaml": "yaml", ".yml": "yaml", ".toml": "toml"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.config_file_path).parent
    own = [file for file in files if file.src_dir == config.docs_dir]
    paths = [f"docs/{file.src_uri}" for file in own if file.src_uri.endswith(SERVED)]
    paths += [path.name for path in root.glob("*.md")]
    sources = {
        _target(page, link)
        for page in paths
        if page.endswith(".md")
        for link in LINK.findall((root / page).read_text(encoding="utf-8"))
        if _is_source(link)
    }
    laid_out = [File(path, str(root), config.site_dir, config.use_directory_urls) for path in paths]
    unlisted = InclusionLevel.NOT_IN_NAV
    shown = [
        File.generated(config, f"{path}.md", content=_listing(root, path), inclusion=unlisted)
        for path in sorted(sources)
        if (root / path).exists()  # Otherwise MkDocs reports the link.
    ]
    return Files([*(file for file in files if file not in own), *laid_out, *shown])


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.generated_by:
        return markdown
    return LINK.sub(lambda link: link[0].rstrip("/") + ".md" * _is_source(link[0]), markdown)


def _is_source(link: str) -> bool:
    return not link.partition("#")[0].endswith(SERVED)


def _target(page: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _listing(root: Path, path: str) -> str:
    """The text of a file; or of a folder's programs and configs, less what running them wrote."""
    target, parts = root / path, [f"# {path}"]
    inside = [
        file
        for file in sorted(target.rglob("*"), key=lambda file: (file.suffix, file))
        if file.suffix in LANGUAGES
        and {"outputs", "multirun", ".hydra"}.isdisjoint(file.relative_to(target).parts)
    ]
    parts += [f"## {file.relative_to(target).as_posix()}\n\n{_fenced(file)}" for file in inside]
    return "\n\n".join(parts if target.is_dir() else [*parts, _fenced(target)])


def _fenced(file: Path) -> str:
    return f"````{LANGUAGES.get(file.suffix, '')}\n{file.read_text(encoding='utf-8')}````"
