"""Opens what earlier releases wrote."""

import sys
from types import ModuleType
from typing import Any

from optzero.model.params import Passed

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


def upgraded_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a pickled optimizer's state, with the keys that `Modular.__getstate__` now has."""
    if "roster" in state:
        return dict(state)
    return {key: state[key] for key in ("defaults", "state", "param_groups", "spec")} | {
        "roster": {
            "passed": state.get("_passed") or Passed(),
            "infos": state["_infos"],
            "norms": list(state["_norms"]),
        },
        "live": state["_live"],
        "progress": {
            "training": state["_training"],
            "steps": state.get("_steps", 0),
            "supplied_total": state.get("_total_steps"),
        },
        "partition": state.get("_partition"),
        "process_group": state.get("process_group"),
    }
