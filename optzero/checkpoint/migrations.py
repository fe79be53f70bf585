"""Opens what earlier releases wrote."""

import sys
from types import ModuleType

_OLD_MODULES = {
    "optzero.factory": None,
    "optzero.factory.spec": "optzero.optimizer.modular",
    "optzero.factory.modular": "optzero.optimizer.modular",
    "optzero.factory.params": "optzero.model.params",
    "optzero.factory.wrappers": "optzero.hosts.wrappers",
}


def alias_old_modules() -> None:
    """Lets pickle find classes under the paths that they had when it saved them."""
    for old, new in _OLD_MODULES.items():
        sys.modules[old] = sys.modules[new] if new else ModuleType(old)
