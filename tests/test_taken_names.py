"""A user's node takes its name from a built-in one, and from no other."""

import subprocess
import sys

import pytest

import optzero

OWN = """
from optzero.nodes import Adam as Base  # A look-up, while this plugin is half imported.
class Adam(Base):
    "Of my own."
"""


@pytest.mark.slow
def test_a_plugin_replaces_a_built_in_node_that_it_imports(tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[optzero.nodes]\nAdam = mine:Adam\n")
    program = "import mine, optzero; print(optzero.nodes.Adam.__module__)"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == "mine"
    assert "mine.Adam replaces optzero's own" in done.stderr
    assert "failed to load" not in done.stderr


def test_a_built_in_node_gives_way_and_a_users_does_not(own_registry):
    own, other = (type("DION", (optzero.Pointwise,), {"__module__": name}) for name in "ab")
    with pytest.warns(optzero.ChainWarning, match="a.DION replaces optzero's own"):
        optzero.register(own)
    assert optzero.registry["Dion"] is own
    assert [name for name in optzero.registry if name.lower() == "dion"] == ["DION"]
    with pytest.raises(ValueError, match="DION is taken by a.DION"):
        optzero.register(other)
