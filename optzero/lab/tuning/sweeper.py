"""One command of the tuner: checks everything, runs the search, and reports."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.errors import MissingConfigException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override

from optzero.config.hydra_compat import parse_overrides, sweep_job_config
from optzero.config.plain import plain
from optzero.core.errors import ConfigError, optional_import
from optzero.lab.hydra_app.checker import as_job
from optzero.lab.hydra_app.command import CURRENT
from optzero.lab.report import report_tuning
from optzero.lab.report.wording import duration
from optzero.lab.training.console import describe, quietly, say
from optzero.lab.training.ledger import Trial, Tuning, trials_in
from optzero.lab.training.record import Plan
from optzero.lab.training.settings import INCIDENTAL
from optzero.lab.tuning.contestants import USUAL_FIELDS, check_patterns, gather
from optzero.lab.tuning.final import FEWEST_FINAL_RUNS
from optzero.lab.tuning.folder import claim
from optzero.lab.tuning.futility import check_app
from optzero.lab.tuning.host import Host, find_seed
from optzero.lab.tuning.job import Job
from optzero.lab.tuning.launching import Runner
from optzero.lab.tuning.options import Options
from optzero.lab.tuning.search import Search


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
            host, search = _plan(config, options, arguments)
            command = CURRENT.get(None)  # Under `optzero run`.
            if command and config.dry_run:
                say("The config is valid, and makes a search. This was a dry run.")
                return
            folder, search.tuning = claim(config, search.tuning, held)
            search.tuning.save(folder)
            if command:
                Plan(arguments=command.arguments, cwd=os.getcwd(), sweep=True, count=0).save(folder)
                command.folder, command.sweep = folder, True
            with flag_override(config.hydra, "readonly", False):
                config.hydra.sweep.dir = str(folder)
            launcher = Plugins.instance().instantiate_launcher(context, Job(main), config)
            size = options.n_jobs or max(1, config.hydra.launcher.get("n_jobs", 1))
            _search(search, Runner(launcher, folder, arguments, host, search.tuning), size)
            report_tuning(*[Path(os.path.relpath(folder))] * 2)
    except (ConfigError, ModuleNotFoundError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        say(str(error), error=True)  # Hydra would bury it under a traceback.
        raise SystemExit(1) from None


def _plan(config: DictConfig, options: Options, arguments: list[str]) -> tuple[Host, Search]:
    """Refuses all that can be refused without a run."""
    with quietly():
        for module in ("optuna", "scipy", "matplotlib"):
            optional_import(module, extra="tune")
    for override in parse_overrides(arguments):
        if override.is_sweep_override():
            raise ConfigError(
                f"{override.input_line}: the tuner chooses its own runs, so give this key one "
                "value. Contestants go in a list: 'hydra.sweeper.presets=[adamw,soap]'."
            )
    app = sweep_job_config(config, arguments)
    with as_job(app, 0, Path(config.hydra.sweep.dir)):
        host = Host.find(app, options.key)
        seed_key, app_seed = find_seed(app, options.seed_key)
        contestants = gather(options.presets, host, lambda name: _in_group(config, arguments, name))
    check_patterns(options.search or (), contestants)
    for name, contestant in contestants.items():
        try:
            sweep_job_config(config, [*arguments, *host.overrides(contestant.config)])
        except Exception as error:
            raise ConfigError(f"{name} cannot be put at {host.key}: {describe(error)}") from error
    fewest = 1 + sum(not each.is_own for each in contestants.values()) + FEWEST_FINAL_RUNS
    if options.n_trials is not None and options.n_trials < fewest:
        raise ConfigError(
            f"hydra.sweeper.n_trials: {options.n_trials} runs cannot try every contestant and "
            f"then confirm the best. Give at least {fewest}, or fewer hydra.sweeper.presets."
        )
    command = CURRENT.get(None)
    ignored = {"hydra", *(INCIDENTAL if command else ())}
    settings: Any = OmegaConf.to_container(app)
    tuning = Tuning(
        task=str(app.hydra.runtime.choices.get("task") or app.hydra.job.name),
        maximize=options.direction == "maximize",
        seed_key=seed_key,
        command=["optzero", "run", *command.arguments] if command else ["python", *sys.argv],
        identity={key: value for key, value in settings.items() if key not in ignored}
        | {
            "hydra.sweeper": options.model_dump(include={"direction", "seed", "search"})
            | {"key": host.key, "seed_key": seed_key}
            | {"presets": {name: each.config for name, each in contestants.items()}}
        },
        budget=(options.budget, options.n_trials),
        foreign_keys=bool(host.foreign_keys),
    )
    patterns = USUAL_FIELDS if options.search is None else options.search
    return host, Search(
        tuning,
        [],
        contestants,
        host.optimizer,
        app_seed,
        options.seed,
        patterns,
        options.stop_early,
    )


def _in_group(config: DictConfig, arguments: list[str], name: str) -> dict[str, Any] | None:
    """A file of the app's config group `optzero`, resolved within the app's config."""
    if not name.replace("-", "_").replace("/", "_").isidentifier():
        return None
    try:
        composed = sweep_job_config(config, [*arguments, f"+optzero@optzero_contestant={name}"])
    except MissingConfigException:
        return None
    return dict(plain(composed.optzero_contestant))


def _search(search: Search, runner: Runner, size: int) -> None:
    tuning, folder = search.tuning, runner.folder
    earlier = trials_in(folder)
    search.trials = [trial for trial in earlier if trial.cost is not None]
    batch = [trial for trial in earlier if trial.cost is None]
    verb = f"Going on after {len(search.trials)} run(s) in" if earlier else "Its files go to"
    goal = f"the {'highest' if tuning.maximize else 'lowest'} result"
    say(f"Tuning {runner.host.key} for {goal}, with {', '.join(search.contestants)}.")
    say(f"{verb} {folder}")
    if tuning.seed_key is None:
        say("The app has no key `seed`, so the last stage only repeats runs. See seed_key.")
    while batch := batch or search.next_batch(size):
        tuning.save(folder)
        made = runner.run(batch, search.seconds_left())
        for trial in made:
            search.trials.append(_heeded(trial, search, runner))
            say(_progress(search))
        check_app(search, runner.host.key, folder)
        if len(made) < len(batch):
            say(f"The time is up, so {len(batch) - len(made)} waiting run(s) were not made.")
            break
        batch = []
    tuning.done, tuning.caveats = True, search.caveats()
    tuning.save(folder)


def _heeded(trial: Trial, search: Search, runner: Runner) -> Trial:
    """Runs a trial again by `lr_scale`, if the app has overwritten the `lr` that it was given."""
    own, lr = search.trials[0] if search.trials else trial, runner.host.lr
    changed = lr is not None and trial.applied.get("lr", lr) != lr
    if not (changed and trial.facts.chain and 0 < trial.facts.rate == own.facts.rate):
        return trial
    if not search.tuning.overwrites_lr:
        say("The app sets the optimizer's lr itself, so the search goes on with lr_scale.")
        search.tuning.overwrites_lr = True
        search.tuning.save(runner.folder)
    return runner.again(trial)


def _progress(search: Search) -> str:
    trial, leader = search.trials[-1], search.leader
    stage = f"seed {trial.seed}" if trial.stage == "final" else trial.stage
    result = f"{trial.status}. {trial.reason}" if trial.score is None else f"{trial.score:.5g}"
    seconds, count = search.tuning.budget
    left = max(0, search.runs_left()) * search.run_cost()
    runs = "" if count is None else f"{len(search.trials)} of {count} runs, "
    best = f"{leader.name} ({leader.score:.5g})" if leader else "none yet"
    return (
        f"#{trial.number} [{stage}] {trial.name}: {result}\n"
        f"   {runs}{'about ' * (seconds is None)}{duration(left)} left. Leader: {best}"
    )
