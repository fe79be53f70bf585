"""What the report says of searches whose files are written here."""

import pytest

from optzero.lab.report.verdict import Verdict
from optzero.lab.training.ledger import OWN, Trial, Tuning

SEARCH = [(OWN, 1e-3, 3.0), (OWN, 4e-3, 1.1), (OWN, 16e-3, 1.5), ("soap", 4e-3, 1.0)]


@pytest.fixture
def verdict(tmp_path):
    def write(search, repeats=(), maximize=False):
        made = [
            Trial(stage="bracket", contestant=name, settings={"lr": lr}, score=score, seconds=10)
            for name, lr, score in search
        ]
        for number, seed, score in repeats:
            fresh = {"stage": "final", "repeats": number, "seed": seed, "score": score}
            made.append(made[number].model_copy(update=fresh))
        for number, trial in enumerate(made):
            trial.number, trial.status = number, "failed" if trial.score is None else "finished"
            trial.seconds *= 1.25 if trial.contestant == "soap" else 1
            trial.optimizer = {"_target_": "torch.optim.SGD"}
            trial.save(tmp_path / str(number))
        finalists = list(dict.fromkeys(number for number, *_ in repeats))
        known = {"seed_key": "seed", "finalists": finalists, "done": True}
        Tuning(format=2, task="app", maximize=maximize, **known).save(tmp_path)
        return Verdict(tmp_path)

    return write


@pytest.mark.parametrize("sign", [1, -1])
def test_the_gain_is_split_into_rate_and_method(verdict, sign):
    found = verdict([(name, lr, sign * score) for name, lr, score in SEARCH], maximize=sign < 0)
    said = " ".join(found.sentences())
    assert (
        "so the gain is 2. Of that, 1.9 (95%) comes from the rate, and 0.1 (5%) from the m" in said
    )
    assert "A run takes 12.5 s, against 10 s." in said
    assert "one seed (seed=0)" in said and "by 0.1, app's own, lr 0.004 may be as good" in said
    assert found.columns()[0].cells == [OWN, f"{OWN}, lr 0.004", "soap, lr 0.004"]


@pytest.mark.parametrize(
    ("search", "said"),
    [
        (SEARCH[:3], "All of it comes from the rate"),
        ([SEARCH[1], *SEARCH[2:]], "All of it comes from the method"),
        ([SEARCH[0], SEARCH[3]], "did not tell the rate from the method"),
        ([(OWN, 1e-3, 1.0), SEARCH[3]], "Nothing beat the app's own"),
        ([(OWN, 1e-3, None)], "No run has finished"),
    ],
)
def test_no_gain_is_credited_to_what_did_not_give_it(verdict, search, said):
    assert said in " ".join(verdict(search).sentences())


def test_only_seeds_that_every_finalist_finished_count(verdict):
    scores = {1: (3.0, 1.2, 1.0), 2: (9.0, 1.0, None), 3: (3.2, 1.4, 1.0)}
    repeats = [
        (n, seed, s) for seed in scores for n, s in zip((0, 1, 3), scores[seed], strict=True)
    ]
    said = " ".join(verdict(SEARCH, repeats).sentences())
    assert "The best is soap, lr 0.004, with score 1 on 2 fresh seeds." in said
    # The gains are 2 and 2.2, and Student's t for one degree of freedom is 12.706.
    assert "has 3.1, so the gain is 2.1 ± 1.3 (95% interval). Of that, 1.8 (86%)" in said
