"""The site builds strictly, has what it should, and loads nothing from other hosts."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_docstrings import NAMES

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


def build(config, folder):
    command = [sys.executable, "-m", "mkdocs", "build", "-f", config, "-d", folder]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_site(tmp_path):
    done = build(ROOT / "mkdocs.yml", tmp_path)
    assert done.returncode == 0, done.stderr

    assert "demo.svg" in (tmp_path / "index.html").read_text("utf-8")
    assert "LanguageModel" in (tmp_path / "examples/language_model/index.html").read_text("utf-8")
    index = json.loads((tmp_path / "search/search_index.json").read_text("utf-8"))["docs"]
    in_api = {entry["location"].rpartition(".")[2] for entry in index}
    assert [thing.__name__ for thing in NAMES if thing.__name__ not in in_api] == []

    # The theme would fetch a script from another host to draw a diagram of Mermaid's.
    loads = re.compile(r'<(?!a )\w+ [^>]*(?:src|href)="(?:\w+:)?//[^>]*|class="mermaid"')
    for page in tmp_path.rglob("*.html"):
        assert loads.findall(page.read_text("utf-8")) == [], page


def test_broken_links_fail_the_build(tmp_path):
    links = ["docs/gone.md", "docs/page.md#gone", "examples/gone"]
    (tmp_path / "README.md").write_text(" ".join(f"[link]({link})" for link in links))
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/page.md").write_text("# Page")
    config = {
        "INHERIT": str(ROOT / "mkdocs.yml"),
        "hooks": [str(ROOT / "scripts/site_pages.py")],
        "nav": ["README.md", "docs/page.md"],
        "plugins": [],
        "watch": [],
    }
    (tmp_path / "mkdocs.yml").write_text(json.dumps(config))
    done = build(tmp_path / "mkdocs.yml", tmp_path / "site")
    assert done.returncode == 1
    assert [link for link in links if link not in done.stderr] == []
