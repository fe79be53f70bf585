"""Finds, in a search's first runs, the signs of an app that does not do what the search asks."""

from optzero.core.errors import ConfigError
from optzero.lab.training.assembly import is_chain
from optzero.lab.training.ledger import Facts, Trial
from optzero.lab.tuning.direction import wrong_direction
from optzero.lab.tuning.search import Search

NO_NUMBER = "The app's main function must return the number to tune"


class Futile(ConfigError):
    """The app must be mended, so its runs so far are of no use."""


def check_app(search: Search) -> None:
    """Raises if no further run could give the answer."""
    ended = [trial for trial in search.trials if trial.status != "unfinished"]
    if not ended or ended[0].number:
        return
    own, *others = ended
    if own.reason.startswith(NO_NUMBER):
        raise Futile(f"{own.reason} End it with a line such as `return loss`.")
    chains = [trial for trial in others if trial.facts.steps and is_chain(trial.optimizer)]
    if chains and not any(trial.facts.chain for trial in chains):
        raise Futile(
            f"The app does not instantiate {search.own.host.key}: with another optimizer there, "
            "it still stepped its own. Set hydra.sweeper.key to the one that it uses."
        )
    if others and all(trial.status == "failed" for trial in ended):
        raise Futile(f"Every run has failed, the app's own too. {own.reason}")
    if evidence := wrong_direction(search.tuning, ended, search.knows_direction):
        wanted = "minimize" if search.tuning.maximize else "maximize"
        sure = "" if search.knows_direction else " (or minimize, if lower is better after all)"
        raise ConfigError(
            f"{evidence}, and the search would find the worst optimizer. Add "
            f"hydra.sweeper.direction={wanted}{sure}, and it goes on with the runs so far."
        )


def with_overwritten_rates(search: Search) -> list[Trial]:
    """The runs that count on another `lr` than the app's, and ran at the app's all the same."""
    (own, *others), lr = search.trials, search.own.lr
    ended = (trial for trial in others if lr and trial.status not in ("unfinished", "failed"))
    moved = [trial for trial in ended if trial.optimizer.get("lr", lr) != lr]
    if own.facts.rate:
        found = [trial for trial in moved if _had_the_same_rates(trial.facts, own.facts)]
    else:  # The steps were taken in other processes, so only the scores can tell.
        found = [trial for trial in moved if trial.contestant == own.contestant]
        found *= own.score is not None and all(trial.score == own.score for trial in found)
    scaled = (search.contestants[t.contestant].variant(t.settings, lr) for t in found)
    return [t for t, config in zip(found, scaled, strict=True) if config != t.optimizer]


def _had_the_same_rates(one: Facts, other: Facts) -> bool:
    """The first steps alone do not tell: a warm-up may begin at a rate of its own."""
    both = min(len(one.rates), len(other.rates))
    peaks = (max(facts.rates[:both], default=0) for facts in (one, other))
    return one.rate == other.rate and len(set(peaks)) == 1
