"""The tuner's choices, on made-up landscapes whose best point is known."""

import math
import random
from collections import Counter

import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser

import optzero
from optzero.core.fields import SearchRange
from optzero.lab.training.ledger import Facts, Trial, Tuning
from optzero.lab.training.record import Record
from optzero.lab.training.stopping import Watch
from optzero.lab.tuning.contestants import gather
from optzero.lab.tuning.final import Race
from optzero.lab.tuning.host import Host, as_override
from optzero.lab.tuning.limits import limits_for
from optzero.lab.tuning.observer import observing
from optzero.lab.tuning.refine import Axis
from optzero.lab.tuning.search import Search

ADAMW = {"_target_": "torch.optim.AdamW", "lr": 1e-3, "betas": [0.9, 0.95], "weight_decay": 0.1}


def contestants(*names, own=ADAMW):
    return gather(names, Host("optimizer", own), lambda _: None)


def play(
    score, budget, names=("adamw", "lion", "soap"), size=1, cost=lambda _: 1, own=ADAMW, steps=100
):
    tuning = Tuning(task="", maximize=False, budget=budget)
    search = Search(tuning, [], contestants(*names, own=own), own)
    while batch := search.next_batch(size):
        for trial in batch:
            trial.score, trial.cost = score(trial), cost(trial)
            trial.status = "failed" if trial.score is None else "finished"
            trial.facts = Facts(steps=steps)
        search.trials += batch
    return search


def bowl(trial):
    """Each contestant has a best rate of its own. Lion's is the best, and far from the start."""
    rate, floor = {"adamw": (1e-2, 1), "lion": (1e-5, 0), "soap": (1e-1, 0.5)}[trial.contestant]
    return floor + math.log10(trial.settings["lr"] / rate) ** 2


@pytest.mark.parametrize("size", [1, 4])
def test_each_contestant_is_bracketed_from_the_apps_rate(size):
    search = play(bowl, (None, 40), size=size)
    for name, best in (("adamw", 1e-2), ("lion", 1e-5), ("soap", 1e-1)):
        made = [t for t in search.trials if t.contestant == name and t.stage in ("own", "bracket")]
        rates = [trial.settings["lr"] for trial in made]
        assert (rates[0], min(made, key=bowl).settings["lr"]) == (1e-3, best)
        assert min(rates) < best < max(rates)
    assert search.caveats() == []
    finals = [trial for trial in search.trials if trial.stage == "final"]
    assert [trial.contestant for trial in finals if trial.seed == 3] == ["adamw", "lion", "lion"]
    assert 0 not in {trial.seed for trial in finals}
    assert [trial.number for trial in search.trials] == list(range(len(search.trials)))
    assert 38 <= len(search.trials) <= 40


def winner(search):
    def total(number):
        return sum(trial.score for trial in search.trials if trial.repeats == number)

    return search.trials[min(search.tuning.finalists, key=total)]


@pytest.mark.parametrize("size", [1, 4])
def test_changes_that_only_suit_the_searchs_seed_lose_to_the_unchanged(size):
    def score(trial):
        return bowl(trial) + (len(trial.settings) - 1) * (0.01 if trial.seed else -0.01)

    search = play(score, (None, 45), size=size)
    assert search.leader.changes
    assert (winner(search).contestant, winner(search).settings) == ("lion", {"lr": 1e-5})


def unlucky_soap(trial):
    """It trails Lion by 0.5 on the search's seed, and leads by 1 on every other."""
    return bowl(trial) - 1.5 * (trial.contestant == "soap" and trial.seed > 0)


def test_a_contestant_that_was_unlucky_in_the_search_can_still_win():
    search = play(unlucky_soap, (None, 45))
    assert (search.leader.contestant, winner(search).contestant) == ("lion", "soap")


def test_the_worst_challenger_leaves_after_each_seed():
    search = play(bowl, (None, 70))
    rounds = Counter(trial.seed for trial in search.trials if trial.stage == "final")
    assert list(rounds.values()) == [6, 5, 4, 3, 3]
    left = {
        name: max(t.seed for t in search.trials if t.contestant == name and t.repeats)
        for name in ("adamw", "soap", "lion")
    }
    assert left == {"adamw": 1, "soap": 3, "lion": 5}


def test_an_extended_search_keeps_its_winner_in_the_race():
    search = play(unlucky_soap, (None, 45))
    before = winner(search)
    ranked = sorted((t for t in search.trials if t.contestant == "lion"), key=bowl)
    race = Race(search.tuning, search.trials, 0)
    race.begin(ranked, 1)
    assert search.tuning.finalists == [0, ranked[0].number, before.number]


@pytest.mark.parametrize(("effect", "refined"), [(0.01, {"lion"}), (1, {"lion", "soap"})])
def test_the_second_contestant_is_refined_only_if_it_is_in_reach(effect, refined):
    search = play(lambda t: bowl(t) + effect * (len(t.settings) > 1), (None, 45))
    assert {trial.contestant for trial in search.trials if trial.stage == "refine"} == refined


@pytest.mark.parametrize(
    ("default", "steps", "first"),
    [(0.95, 100, 0.84), (0.95, 10_000, 0.984), (0.999, 10_000, 0.9968), (0.8, 50, 0.937)],
)
def test_a_decay_first_moves_one_rung_towards_the_runs_length(default, steps, first):
    assert Axis(SearchRange(0.8, 0.999), default).first_decay(steps) == first


@pytest.mark.parametrize(("steps", "first"), [(100, "Adam.beta2"), (20_000, "Adam.beta1")])
def test_the_decay_that_suits_the_runs_length_least_is_tried_first(steps, first):
    """AdamW's horizons are 10 and 1,000 steps, and a twentieth of the run is 5 or 1,000."""
    own = {"_target_": "torch.optim.AdamW", "lr": 1e-3}
    search = play(bowl, (None, 20), ["adamw"], own=own, steps=steps)
    assert next(name for t in search.trials for name in t.settings if "beta" in name) == first


def test_a_large_budget_is_spent_and_not_on_changes_too_small_to_tell():
    search = play(lambda t: bowl(t) + (len(t.settings) > 1), (None, 60), ["adamw"])
    alone = [t.settings["lr"] for t in search.trials if t.stage == "refine" and not t.changes]
    assert min(abs(math.log10(lr / 1e-2)) for lr in alone) > 0.045
    assert len(search.trials) >= 58


def test_noise_among_rates_that_are_too_low_is_not_taken_for_a_best():
    scores = {3.16e-4: 1.0, 1e-3: 0.98, 3.16e-3: 0.99, 1e-2: 0.99, 3.16e-2: 0.5, 0.1: 0.1}
    search = play(lambda t: scores.get(t.settings["lr"], 2), (None, 12), ["adamw"])
    assert search.leader.settings == {"lr": 0.1}


def test_none_is_left_untried_by_the_smallest_budget():
    search = play(bowl, (None, 7))
    assert [trial.contestant for trial in search.trials[:3]] == ["adamw", "lion", "soap"]
    assert "before the best lr was found for adamw, lion, soap" in search.caveats()[0]


@pytest.mark.parametrize("seconds", [2, 9, 17, 31])
def test_a_time_is_kept_to_within_a_run(seconds):
    costs = {"adamw": 0.6, "lion": 0.5, "soap": 1.0}
    search = play(bowl, (seconds, None), cost=lambda trial: costs[trial.contestant])
    assert seconds - 2 <= search.spent <= seconds + 1


def test_a_contestant_that_always_crashes_costs_two_runs():
    search = play(lambda t: None if t.contestant == "lion" else bowl(t), (None, 20))
    assert sum(trial.contestant == "lion" for trial in search.trials) == 2
    assert search.caveats() == ["The app failed in every run of lion."]


def test_fields_and_edits_that_help_are_found():
    def score(trial):
        horizon = math.log10(1 - trial.settings.get("Adam.beta1", 0.9))
        edits = ("clip" in trial.settings) - ("cautious" in trial.settings)
        return bowl(trial) + (horizon + 2) ** 2 + edits  # The best beta1 is 0.99.

    best = play(score, (None, 50), ["adamw"]).leader
    assert best.optimizer["chain"][:3] == ["Adam", "Cautious", "WeightDecay"]
    assert 0.97 < best.optimizer["betas"][0] < 0.997


def test_what_the_validator_or_the_linter_dislikes_is_not_run():
    found = contestants("schedule_free_adamw", "cautious_adamw", "lbfgs")
    free = found["schedule_free_adamw"]
    assert free.variant({"lr": 0.1, "Adam.beta1": 0.3})["betas"] == [0.3, 0.999]
    assert free.variant({"lr": 0.1, "Adam.beta1": 0.9}) is None  # A momentum that acts twice.
    assert free.variant({"lr": 0.1, "Adam.beta1": 1.5}) is None
    assert free.variant({"lr": 0.1, "cautious": 1}) is None  # It would change the averaged step.
    assert found["cautious_adamw"].variant({"lr": 0.1, "cautious": 1}) is None
    assert found["lbfgs"].variant({"lr": 1, "clip": 1}) is None  # It would distort the curvature.


def test_edits_do_what_they_say():
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 2, bias=False))
    sgd = contestants("sgd", own={"_target_": "torch.optim.SGD", "lr": 1})["sgd"]
    optimizer = optzero.build(
        model, sgd.variant({"lr": 1, "warmup": 4, "clip": 1, "embedding_lr_scale": 3})
    )
    for weight in model.parameters():
        weight.data.zero_()
        weight.grad = torch.full_like(weight, 5)
    with observing(closely=True) as facts:
        optimizer.step()
    step = -1 / math.sqrt(10) / 4  # Ten entries are clipped to norm 1, in the first step of four.
    assert [p[0, 0].item() for p in model.parameters()] == pytest.approx([3 * step, step])
    assert (facts.embeddings, facts.gradient_norm) == (True, pytest.approx(5 * math.sqrt(10)))


def test_the_mask_leaves_the_decay_alone_whatever_else_is_added():
    variant = contestants("adamw")["adamw"].variant({"lr": 1, "warmup": 4, "cautious": 1})
    assert variant["chain"] == ["Adam", "Cautious", "WeightDecay", "Warmup"]


def test_contestants_keep_what_suits_them_of_the_apps_settings():
    found = contestants("adamw", "lion", "prodigy")
    assert found["adamw"].is_own and found["adamw"].config["betas"] == [0.9, 0.95]
    assert found["lion"].config == {
        "lr": 1e-3,
        "weight_decay": 0.1,
        "chain": ["Lion", "WeightDecay"],
    }
    assert found["prodigy"].lr == 1
    assert not contestants("adamw", own=ADAMW | {"amsgrad": True})["adamw"].is_own


def test_contestants_run_under_the_schedule_of_the_apps_own_chain():
    own = {"lr": 0.1, "chain": ["Sign"], "total_steps": 4, "schedules": {"lr": {"decay": "linear"}}}
    found = contestants("sgd", own=own)
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.ones(1)
    optimizer = optzero.build([weight], found["sgd"].config)
    for _ in range(4):
        optimizer.step()
    assert weight.item() == pytest.approx(-0.1 * (1 + 0.75 + 0.5 + 0.25))
    assert found["app's own"].is_own


def test_overrides_say_what_was_meant():
    draw = random.Random(0)
    texts = ["".join(draw.choices("a1 ,'\"\\*[]{}=:-é", k=draw.randint(0, 6))) for _ in range(200)]
    values = [*texts, "true", "1e3", None, False, 1e-5, -2, {"a": [{"b": "*.bias"}, 0.5]}]
    parser = OverridesParser.create()
    assert [parser.parse_override(f"k={as_override(v)}").value() for v in values] == values


def finished(lr, curve):
    history = [{"step": step, "loss": curve(step)} for step in range(0, 101, 5)]
    record = Record(task="", metric="loss", maximize=False, labels={}, history=history)
    return Trial(
        stage="bracket",
        contestant="sgd",
        settings={"lr": lr},
        optimizer={},
        score=curve(100),
        record=record,
    )


def noisy_descent(lr):
    """SGD's expected loss on a noisy quadratic with a flat and a steep axis, under cosine decay."""
    variances, losses = [1.0, 1.0], []
    for step in range(101):
        losses.append(0.02 * variances[0] + variances[1] / 50)
        rate = lr * (1 + math.cos(math.pi * step / 100)) / 2
        variances = [
            (1 - rate * h) ** 2 * v + rate**2 * h * 0.5
            for h, v in zip((0.02, 1), variances, strict=True)
        ]
    return finished(lr, losses.__getitem__)


def ending(trial, rival):
    watch = Watch("loss", limits_for(trial.settings["lr"], rival, rival, rival))
    return next(((step, e.status) for step, v in trial.curve if (e := watch.see(step, v))), None)


def test_a_high_rate_that_trails_until_it_decays_is_not_stopped():
    low, high = noisy_descent(0.316), noisy_descent(1)
    assert high.curve[6][1] > low.curve[6][1] and high.score < low.score  # They cross.
    assert ending(high, low) is None


def test_a_low_rate_that_will_sink_below_the_others_noise_is_not_stopped():
    def constant(lr):  # SGD's expected loss on a noisy parabola, at a constant rate.
        floor = 0.5 * lr / (2 - lr)
        return finished(lr, lambda step: floor + (1 - floor) * (1 - lr) ** (2 * step))

    high, low = constant(0.1), constant(0.0316)
    assert low.curve[6][1] > high.curve[3][1] and low.score < high.score
    assert ending(low, high) is None


def test_hopeless_runs_are_stopped_but_not_at_the_start():
    good = noisy_descent(1)
    assert ending(noisy_descent(0.001), good) == (30, "stopped")
    assert ending(finished(3, lambda step: 0.04), good) == (30, "stopped")
    assert ending(finished(3, lambda step: 0.04 + step), good) == (5, "diverged")
