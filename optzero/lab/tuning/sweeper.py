"""One command of the tuner: checks everything, runs the search, and reports."""

import math
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override

from hydra_plugins.optzero_sweeper.job import Job, source_files
from optzero.config.hydra_compat import parse_overrides, sweep_job_config
from optzero.core.errors import ConfigError, optional_import
from optzero.lab.hydra_app.checker import as_job
from optzero.lab.hydra_app.command import CURRENT
from optzero.lab.hydra_app.search_space import matching
from optzero.lab.report import report_tuning
from optzero.lab.training.console import describe, quietly, say
from optzero.lab.training.identity import as_json, variables
from optzero.lab.training.ledger import Tuning, trials_in
from optzero.lab.training.record import Plan, changes
from optzero.lab.training.settings import INCIDENTAL
from optzero.lab.tuning.contestants import Contestant, gather
from optzero.lab.tuning.folder import claim
from optzero.lab.tuning.host import Host, find_seed
from optzero.lab.tuning.options import Options
from optzero.lab.tuning.refine import USUAL_FIELDS
from optzero.lab.tuning.runner import Runner
from optzero.lab.tuning.search import Search
from optzero.lab.tuning.sources import digests
from optzero.lab.tuning.workers import Launches, Processes, Workers, this_command

_LOCAL_LAUNCHERS = (".BasicLauncher", ".JoblibLauncher")
"""Those whose runs the tuner starts itself. Joblib's workers would all die with one of them."""


def sweep(
    context: HydraContext,
    main: TaskFunction,
    config: DictConfig,
    given: dict[str, Any],
    arguments: list[str],
) -> None:
    """What the plugin's `sweep` does. `given` holds the settings under `hydra.sweeper`."""
    try:
        with ExitStack() as held:
            options = Options.read(given)
            _check_command(options, arguments)
            job = sweep_job_config(config, arguments)
            held.enter_context(as_job(job, 0, Path(config.hydra.sweep.dir)))
            search = _plan(config, options, arguments)
            workers = _workers(context, main, config, options)
            if (command := CURRENT.get(None)) and config.dry_run:  # Under `optzero run`.
                say("The config is valid, and makes a search. This was a dry run.")
                return
            folder = _take_up(config, search, held)
            if command:
                Plan(arguments=command.arguments, cwd=os.getcwd(), sweep=True, count=0).save(folder)
                command.folder, command.sweep = folder, True
            host, before = search.own.host, _identity(search.own.host.compose([]))
            Runner(
                search,
                workers,
                folder,
                arguments,
                lambda: changes(before, _identity(host.compose([]))),
            ).run()
            report_tuning(*[Path(os.path.relpath(folder))] * 2)
    except (ConfigError, ModuleNotFoundError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        say(str(error), error=True)  # Hydra would bury it under a traceback.
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        say("\nInterrupted. The finished runs are kept: the same command goes on.", error=True)
        raise SystemExit(130) from None


def _check_command(options: Options, arguments: list[str]) -> None:
    with quietly():
        for module in ("scipy", "matplotlib", "jinja2"):
            optional_import(module, extra="tune")
    if any(int(os.environ.get(name, 1)) > 1 for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")):
        raise ConfigError(
            "Each of these processes would start a search of its own. Start the tuner once, "
            "without torchrun or srun. Let the app or submitit's tasks_per_node start the ranks."
        )
    try:
        overrides = parse_overrides([*arguments, *options.proxy])
    except HydraException as error:
        raise ConfigError(f"hydra.sweeper.proxy: {describe(error)}") from error
    for override in overrides:
        if override.is_sweep_override():
            raise ConfigError(
                f"{override.input_line}: the tuner chooses its own runs, so give this key one "
                "value. Contestants go in a list: 'hydra.sweeper.presets=[adamw,soap]'."
            )


def _plan(config: DictConfig, options: Options, arguments: list[str]) -> Search:
    """A search with no runs. Refuses all that can be refused without one."""
    host = Host.find(lambda more: sweep_job_config(config, [*arguments, *more]), options.key)
    app = host.compose([])
    seed_key, app_seed = find_seed(app, options.seed_key)
    contestants = gather(options.presets, host)
    fields = [field for each in contestants.values() for field in each.dimensions]
    matching(
        [name for name in options.search or () if name != "lr"], fields, "hydra.sweeper.search"
    )
    if options.proxy:
        _check_proxy(options.proxy, host)
    command = CURRENT.get(None)
    settings = options.model_dump(include={"seed", "search"}) | {
        "key": host.key,
        "seed_key": seed_key,
        "presets": {name: each.config for name, each in contestants.items()},
        **({"proxy": options.proxy} if options.proxy else {}),
    }
    tuning = Tuning(
        task=str(app.hydra.runtime.choices.get("task") or app.hydra.job.name),
        maximize=options.direction == "maximize",
        seed_key=seed_key,
        command=["optzero", "run", *command.arguments] if command else ["python", *sys.argv],
        identity=_identity(app) | {"hydra.sweeper": as_json(settings)},
        sources=digests(source_files(older_than=math.inf)) | variables(_identity(app)),
        proxy=options.proxy,
        budget=(options.budget, options.n_trials),
        foreign_keys=bool(host.foreign_keys),
    )
    patterns = USUAL_FIELDS if options.search is None else options.search
    is_given = options.direction is not None
    return Search(
        tuning, contestants, [], app_seed, options.seed, patterns, options.stop_early, is_given
    )


def _check_proxy(proxy: list[str], host: Host) -> None:
    try:
        lr = host.optimizer_with(proxy).get("lr")
    except HydraException as error:
        raise ConfigError(f"hydra.sweeper.proxy: {describe(error)}") from error
    if lr != host.optimizer.get("lr"):
        raise ConfigError(
            f"hydra.sweeper.proxy changes {host.key}.lr, which the search carries over as it is. "
            f"Add {host.key}.lr={host.optimizer.get('lr')} to the command, and not to the proxy."
        )


def _identity(app: DictConfig) -> dict[str, Any]:
    """The app's config, unresolved, since many interpolations give each job a path of its own."""
    ignored = {"hydra", *(INCIDENTAL if CURRENT.get(None) else ())}
    settings = as_json(OmegaConf.to_container(app))
    return {key: value for key, value in settings.items() if key not in ignored}


def _workers(
    context: HydraContext, main: TaskFunction, config: DictConfig, options: Options
) -> Workers:
    of_launcher = max(0, config.hydra.launcher.get("n_jobs", 0))
    size = options.n_jobs or of_launcher or len(options.devices or [0])
    if config.hydra.launcher._target_.endswith(_LOCAL_LAUNCHERS):
        run = CURRENT.get(None)
        words = ["-m", "optzero.lab.run", *run.arguments] if run else this_command()
        return Processes(size, [sys.executable, *words], options.devices or ())
    if options.devices:
        raise ConfigError(
            "hydra.sweeper.devices is for runs on this machine. Leave it out, and ask the "
            "launcher for them, as with hydra.launcher.gpus_per_node."
        )
    return Launches(size, Plugins.instance().instantiate_launcher(context, Job(main), config))


def _take_up(config: DictConfig, search: Search, held: ExitStack) -> Path:
    """Claims the folder, and gives `search` the runs of an earlier one there."""
    folder, search.tuning = claim(config, search.tuning, held)
    search.trials = trials_in(folder)
    with flag_override(config.hydra, "readonly", False):
        config.hydra.sweep.dir = str(folder)
    if search.tuning.keeps_contestants:
        host, own = search.own.host, search.own
        own = replace(own, name=search.trials[0].contestant) if search.trials else own
        stored = search.tuning.identity["hydra.sweeper"]["presets"]
        search.contestants = {own.name: own} | {
            name: Contestant(name, host, chain, host.replacing(chain))
            for name, chain in stored.items()
            if name != own.name
        }
    return folder
