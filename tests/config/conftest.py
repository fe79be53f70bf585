import warnings

import pytest

from optzero.config.load import presets
from optzero.core.errors import ChainWarning, ConfigError
from optzero.optimizer.modular import Spec


@pytest.fixture(autouse=True)
def no_unexpected_warnings(request):
    with warnings.catch_warnings():
        if not request.node.get_closest_marker("filterwarnings"):
            warnings.simplefilter("error", ChainWarning)
        yield


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Saves text or bytes as c.yaml, and loads it."""
    monkeypatch.chdir(tmp_path)

    def load(content, **overrides):
        (tmp_path / "c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return Spec.load("c.yaml", **overrides)

    return load


@pytest.fixture
def refusal(load):
    """The message with which a file is refused."""

    def refusal(content, **overrides):
        with pytest.raises(ConfigError) as caught:
            load(content, **overrides)
        return str(caught.value)

    return refusal


@pytest.fixture
def doubts(load):
    """The warnings that a file draws."""

    def doubts(content, **overrides):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            load(content, **overrides)
        return [str(warning.message) for warning in caught]

    return doubts


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """Makes `mine` the only preset, so that a test does not hang on how real ones are tuned."""

    def ship(text):
        (tmp_path / "presets").mkdir()
        (tmp_path / "presets" / "mine.yaml").write_text(text)
        monkeypatch.setattr(presets, "FOLDER", tmp_path / "presets")

    return ship
