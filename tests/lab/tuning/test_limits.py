"""When the tuner ends a run early, on curves whose ends are known."""

import math

from optzero.lab.training.ledger import Trial
from optzero.lab.training.record import Record
from optzero.lab.training.stopping import Watch
from optzero.lab.tuning.limits import limits_for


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
