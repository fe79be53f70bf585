"""The tuner's choices, on made-up landscapes whose best point is known."""

import math
from collections import Counter

import pytest

import optzero
from optzero.core.fields import SearchRange
from optzero.lab.hydra_app.search_space import Dimension
from optzero.lab.training.ledger import OWN, Tuning
from optzero.lab.tuning.contestants import Contestant
from optzero.lab.tuning.refine import moved
from optzero.lab.tuning.search import Search

FLOORS = {OWN: 1.0, "soap": 0.9, "lion": 0.8, "adan": 0.95, "paper": 0.5}


def contestant(name):
    if name == "paper":
        return Contestant(name, None, {"_target_": "paper.Optimizer", "lr": 0.25}, [])
    like = {"preset": "adamw"} if name == OWN else {"preset": name, "lr_like": "adamw"}
    return Contestant(name, None, optzero.Spec(lr=2**-10, **like).to_dict(), [])


def bowl(best=2**-7):
    """The best rate of Lion is twice that of the others, and that of `paper` is 4."""

    def score(trial):
        rate = {"lion": 2 * best, "paper": 4}.get(trial.contestant, best)
        return FLOORS[trial.contestant] + math.log2(trial.settings["lr"] / rate) ** 2 / 31.4

    return score


def play(score, count, names=("soap", "lion", "adan"), size=1, search=None, **tuning):
    """With `size` runs at a time, of which the oldest ends first."""
    contestants = {name: contestant(name) for name in (OWN, *names)}
    search = search or Search(Tuning(task="", maximize=False, **tuning), contestants, [])
    running = []
    while True:
        while len(running) < size and (trial := search.next(count - len(search.trials))):
            search.trials.append(trial)
            running.append(trial)
        if not running:
            return search
        trial = running.pop(0)
        value = score(trial)
        trial.status = {None: "failed", math.inf: "diverged"}.get(value, "finished")
        trial.score = value if trial.status == "finished" else None


def leader(search):
    best = search.ranked()[0]
    return best.contestant, best.settings


@pytest.mark.parametrize("power", range(-13, -4))
def test_ten_runs_find_the_best_method_at_its_best_rate(power):
    search = play(bowl(2.0**power), 10)
    assert leader(search) == ("lion", {"lr": 2.0 ** (power + 1)})
    assert len(search.trials) == 10 and all(trial.in_search for trial in search.trials)


@pytest.mark.parametrize("size", [1, 4])
def test_every_budget_is_spent_on_distinct_runs_and_finding_comes_first(size):
    bests = []
    for count in (*range(3, 16), 20, 33):
        search = play(bowl(), count, size=size)
        runs = {(t.contestant, tuple(t.settings.items()), t.seed) for t in search.trials}
        # What is left over may be too few runs to give each finalist one more seed.
        assert count - 3 * (count > 20) <= len(runs) == len(search.trials) <= count
        assert search.trials[0].is_own and len({t.contestant for t in search.trials}) > 1
        if fresh := [trial for trial in search.trials if trial.stage == "final"]:
            assert search.caveats() == [] and len(fresh) <= 0.3 * count
        bests.append(search.ranked()[0].score)
    assert bests[-1] == 0.8 and max(bests) < 1 + 9 / 31.4


def test_a_small_budget_says_what_it_left_open():
    assert play(bowl(), 3).caveats() == [
        "The budget ran out before any run of lion, adan.",
        "The budget ran out before the best lr was bracketed for app's own.",
    ]


def test_fresh_seeds_go_to_the_three_that_the_verdict_compares():
    search = play(bowl(), 25)
    fresh = [(t.contestant, t.settings["lr"], t.seed) for t in search.trials[-6:]]
    trio = [(OWN, 2**-10), (OWN, 2**-7), ("lion", 2**-6)]
    assert fresh == [(*each, seed) for seed in (1, 2) for each in trio]


def test_a_long_search_also_repeats_those_that_one_seed_may_have_wronged():
    search = play(lambda t: bowl()(t) - len(t.changes) / 1000, 45)
    repeated = {t.name for t in search.trials if t.stage == "final"}
    assert {"lion, lr 0.01562", "soap, lr 0.007812", search.ranked()[0].name} < repeated


def test_an_extended_search_finds_more_and_confirms_anew():
    def score(trial):
        return bowl()(trial) - len(trial.changes) / 1000

    search = play(score, 20)
    first = search.ranked()[0]
    best = play(score, 36, search=search).ranked()[0]
    seeds = Counter(t.repeats for t in search.trials if t.stage == "final")
    assert best.score < first.score and seeds[best.number] == seeds[0] >= 2


def test_a_contestant_with_a_rate_of_its_own_is_bracketed_from_there():
    assert leader(play(bowl(), 10, ["paper"])) == ("paper", {"lr": 4})


def test_one_crash_does_not_cap_the_rate_and_two_in_a_row_do():
    once = play(lambda t: None if t.settings["lr"] == 2**-8 else bowl(2**-6)(t), 5, [])
    assert leader(once) == (OWN, {"lr": 2**-6})
    above = play(lambda t: None if t.settings["lr"] > 2**-9 else bowl(2**-6)(t), 12, [])
    assert leader(above)[1]["lr"] == 2**-9
    assert max(trial.settings["lr"] for trial in above.trials) <= 2**-5


def test_a_contestant_that_always_crashes_costs_two_runs():
    search = play(lambda t: None if t.contestant == "lion" else bowl()(t), 20)
    assert sum(trial.contestant == "lion" for trial in search.trials) == 2
    assert search.caveats() == ["The app failed in every run of lion."]


def test_an_app_whose_own_rate_diverges_is_tuned():
    search = play(lambda t: math.inf if t.settings["lr"] > 2**-13 else bowl(2**-16)(t), 12)
    assert leader(search) == ("lion", {"lr": 2**-15})


def test_rates_that_are_too_low_to_differ_are_passed():
    search = play(lambda t: min(1.5, bowl(2**-2)(t)), 9, [])
    assert leader(search) == (OWN, {"lr": 2**-2})


def test_each_field_moves_for_as_long_as_that_helps():
    def score(trial):
        horizon = math.log10(1 - trial.settings.get("Adam.beta1", 0.9))
        decay = math.log10(trial.settings.get("weight_decay", 0.01))
        return bowl()(trial) + (horizon + 2) ** 2 + (decay + 3) ** 2

    search = play(score, 30, [])
    assert leader(search)[1] == {"lr": 2**-7, "weight_decay": 0.001, "Adam.beta1": 0.99}
    decays = [t.settings["weight_decay"] for t in search.trials if len(t.changes) == 1]
    assert decays[:3] == [0.032, 0.0032, 0.001]


@pytest.mark.parametrize(
    ("span", "value", "steps", "then"),
    [
        (SearchRange(0.8, 0.999), 0.95, -1, 0.84),
        (SearchRange(0.8, 0.999), 0.95, 1, 0.984),
        (SearchRange(0.8, 0.999), 0.999, 1, 0.999),
        (SearchRange(1e-4, 1, log=True), 0.01, 2, 0.1),
        (SearchRange(1e-4, 1, log=True), 0, 1, 0.01),
        (SearchRange(0, 2), 1, -1, 0.5),
    ],
)
def test_a_step_along_a_field(span, value, steps, then):
    assert moved(Dimension("field", "", span, value=value), value, steps) == then


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    ("best", "third"), [(2**-7, (OWN, 2**-10)), (2**-9, ("lion", 2**-8))], ids=["same", "lower"]
)
def test_the_answer_for_a_proxy_is_carried_over_in_three_runs(size, best, third):
    search = play(
        lambda t: bowl(2**-7 if t.in_search else best)(t), 16, size=size, proxy=["steps=5"]
    )
    full = [(t.contestant, t.settings["lr"]) for t in search.trials if t.stage == "full"]
    assert (full, len(search.trials)) == ([("lion", 2**-6), ("lion", 2**-7), third], 16)
