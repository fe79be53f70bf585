"""A configuration-driven optimizer factory for PyTorch."""

from optzero import nodes, testing
from optzero.authoring import (
    Container,
    Node,
    PerTensor,
    Pointwise,
    Projection,
    Proximal,
    Reshaping,
    Search,
    WholeVector,
)
from optzero.checkpoint.migrations import alias_old_modules as _alias_old_modules
from optzero.config.load.presets import preset_names as _preset_names
from optzero.core.errors import ChainWarning, CompileWarning, ConfigError, LintWarning, StateWarning
from optzero.core.names import register
from optzero.core.registry import registry
from optzero.lab.record import record
from optzero.minimization import minimize
from optzero.optimizer.constructors import Optimizer, build
from optzero.optimizer.modular import Modular, Spec

_alias_old_modules()
presets = tuple(_preset_names())

__all__ = [
    "ChainWarning",
    "CompileWarning",
    "ConfigError",
    "Container",
    "LintWarning",
    "Modular",
    "Node",
    "Optimizer",
    "PerTensor",
    "Pointwise",
    "Projection",
    "Proximal",
    "Reshaping",
    "Search",
    "Spec",
    "StateWarning",
    "WholeVector",
    "build",
    "minimize",
    "nodes",
    "presets",
    "record",
    "register",
    "registry",
    "testing",
]
