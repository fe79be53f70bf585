"""Ends a search whose first runs show that no run could give the answer."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from optzero.core.errors import ConfigError
from optzero.lab.training.ledger import TRIAL, TUNING, Trial
from optzero.lab.training.record import UNNAMED, Record
from optzero.lab.tuning.job import NO_NUMBER
from optzero.lab.tuning.search import Search


def check_app(search: Search, key: str, folder: Path) -> None:
    """`key` is where the app's config has the optimizer that is being tuned."""
    own, *others = search.trials
    if own.reason.startswith(NO_NUMBER):
        _abandon(folder, f"{own.reason} End it with a line such as `return loss`.")
    stepped = [trial for trial in others if trial.facts.steps]
    if stepped and not any(trial.facts.chain for trial in stepped):
        _abandon(
            folder,
            f"The app does not instantiate {key}: with {stepped[0].contestant} there, "
            "it still stepped an optimizer of its own. Set hydra.sweeper.key to the one it uses.",
        )
    enough = len(others) >= min(2, len(search.contestants))
    if enough and all(trial.status == "failed" for trial in search.trials):
        _abandon(folder, f"Every run has failed, the app's own too. {own.reason}")
    returned = _returned_metric(search.trials)
    if returned and returned.maximize != search.tuning.maximize:
        better, wanted = ("higher", "maximize") if returned.maximize else ("lower", "minimize")
        _abandon(
            folder,
            f"The app returns its {returned.metric}, where {better} is better, so the search "
            f"would find the worst optimizer. Set hydra.sweeper.direction={wanted}.",
        )


def _returned_metric(trials: Sequence[Trial]) -> Record | None:
    """A record of the metric that the app returns, if that and its direction are both known."""
    scored = [(trial, trial.score) for trial in trials if trial.score is not None]
    if len({score for _, score in scored}) < 2:  # One value may be on the curve by chance.
        return None
    for trial, score in scored:
        values = [value for _, value in trial.curve] or [math.nan]
        best = max(values) if trial.record and trial.record.maximize else min(values)
        if not any(math.isclose(score, value, rel_tol=1e-6) for value in (values[-1], best)):
            return None
    record = scored[0][0].record
    return record if record and (record.metric != UNNAMED or record.maximize) else None


def _abandon(folder: Path, reason: str) -> NoReturn:
    """Moves the runs aside, so that the command starts afresh once the app is mended."""
    aside = Path(tempfile.mkdtemp(prefix="abandoned-", dir=folder))
    for path in list(folder.glob(f"*/{TRIAL}")):
        path.parent.rename(aside / path.parent.name)
    (folder / TUNING).unlink()
    raise ConfigError(f"{reason}\nThe runs' folders are in {aside}")
