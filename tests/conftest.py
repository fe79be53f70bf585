import pytest

import optzero
from optzero.core.names import functions


@pytest.fixture
def own_registry(monkeypatch):
    """What a test registers is forgotten after it."""
    optzero.registry.load_plugins()
    for table in ("_names", "_spellings"):
        monkeypatch.setattr(optzero.registry, table, dict(getattr(optzero.registry, table)))
    known = dict(functions)
    yield
    functions.clear()
    functions.update(known)
