"""A configuration-driven optimizer factory for PyTorch."""

from optzero import nodes, testing
from optzero.authoring import (
    Container,
    Node,
    PerTensor,
    Pointwise,
    Projection,
    Reshaping,
    Search,
    WholeVector,
)
from optzero.config.presets import preset_names as _preset_names
from optzero.core.errors import ChainWarning, ConfigError
from optzero.core.registry import register, registry
from optzero.factory.minimize import minimize
from optzero.factory.modular import Modular, Optimizer
from optzero.factory.spec import Spec, build

presets = tuple(_preset_names())

__all__ = [
    "ChainWarning",
    "ConfigError",
    "Container",
    "Modular",
    "Node",
    "Optimizer",
    "PerTensor",
    "Pointwise",
    "Projection",
    "Reshaping",
    "Search",
    "Spec",
    "WholeVector",
    "build",
    "minimize",
    "nodes",
    "presets",
    "register",
    "registry",
    "testing",
]
