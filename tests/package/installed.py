"""Run by scripts/check-package in a clean environment, with the presets' file names."""

import sys
from importlib.metadata import files
from pathlib import Path

import hydra
from hydra.utils import instantiate

presets = sorted(name.removesuffix(".yaml") for name in sys.argv[1].split())
with hydra.initialize(config_path=None, version_base=None):
    configs = [hydra.compose(overrides=[f"+optzero@model.optimizer={name}"]) for name in presets]
assert not {"optzero", "torch"} & set(sys.modules), "The plugin imports too much."

import torch  # noqa: E402

import optzero  # noqa: E402

assert Path(optzero.__file__).is_relative_to(sys.prefix), optzero.__file__
assert list(optzero.presets) == presets, set(optzero.presets) ^ set(presets)
for name, config in zip(presets, configs, strict=True):
    optimizer = instantiate(config.model.optimizer, torch.nn.Linear(2, 2))
    assert optimizer.spec == optzero.Spec(preset=name), name

shipped = {str(file) for file in files("optzero")}
assert {"optzero/py.typed", "optzero/configs/run.yaml"} <= shipped
assert any(file.endswith("/LICENSE") for file in shipped)
# That file would hide every other Hydra plugin in the environment.
assert "hydra_plugins/__init__.py" not in shipped
tops = {file.partition("/")[0] for file in shipped if ".dist-info/" not in file}
assert tops == {"optzero", "hydra_plugins", ".."}, tops  # The last holds the command.
