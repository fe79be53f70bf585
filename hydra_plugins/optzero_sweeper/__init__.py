"""Gives every Hydra app the sweeper `optzero`, which searches for its best optimizer.

Hydra imports this package in every app of the environment, so optzero and torch are imported only
when a search begins.
"""

import os
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from hydra_plugins.optzero_sweeper.job import ORDER, run_ordered_job

# optzero.lab.tuning.options checks these, and docs/tuning.md describes them.
DEFAULTS = {
    "key": None,
    "budget": None,
    "n_trials": None,
    "presets": ["soap_muon", "polar_normuon", "kl_shampoo", "soap", "adamw"],
    "proxy": None,
    "direction": None,
    "seed_key": None,
    "n_jobs": None,
    "devices": None,
    "seed": 0,
    "search": None,
    "stop_early": True,
}

if "optzero.yaml" not in ConfigStore.instance().repo.get("hydra", {}).get("sweeper", {}):
    _node = {"_target_": "hydra_plugins.optzero_sweeper.OptzeroSweeper", **DEFAULTS}
    ConfigStore.instance().store("optzero", _node, group="hydra/sweeper", provider="optzero")


class OptzeroSweeper(Sweeper):
    """Runs a search or, in a process that a search has started, one of its runs."""

    def __init__(self, **options: Any) -> None:
        self.options = options

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._app = hydra_context, task_function, config

    def sweep(self, arguments: list[str]) -> None:
        if ORDER in os.environ:
            run_ordered_job(*self._app)
        from optzero.lab.tuning.sweeper import sweep

        sweep(*self._app, self.options, arguments)
