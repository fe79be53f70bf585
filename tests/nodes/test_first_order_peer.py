"""torchzero, run as a black box, wherever it computes what these nodes are defined to."""

import pytest
import torchzero as tz

from tests.nodes.streams import built, close, path

SIZES = {"nplus": 1.3, "nminus": 0.6, "lb": 0.05, "ub": 0.4, "alpha": 0.2}
CASES = [
    ("Rprop", SIZES),
    ("Rprop", SIZES | {"backtrack": False}),
    ("SignConsistencyLRs", SIZES),
    ("ScaleLRBySignChange", SIZES),
    ("ScaleLRBySignChange", SIZES | {"use_grad": True}),
    ("ReduceOutwardLR", {"mul": 0.3}),
    ("ReduceOutwardLR", {"use_grad": True, "invert": True}),
    ("EMA", {"dampening": 0.2}),
    ("EMA", {"dampening": 0.2, "lerp": False}),
    ("NAG", {"dampening": 0.2}),
    ("NAG", {"dampening": 0.2, "lerp": True}),
    ("EMASquared", {"beta": 0.8, "amsgrad": True}),
    ("EMASquared", {"beta": 0.8, "pow": 3}),
    ("SqrtEMASquared", {"beta": 0.8, "debiased": True, "amsgrad": True}),
    ("SqrtEMASquared", {"beta": 0.8, "debiased": True, "pow": 4}),
    ("CenteredEMASquared", {"beta": 0.8}),
    ("CenteredSqrtEMASquared", {"beta": 0.8}),
    ("Debias", {"beta1": 0.8, "beta2": 0.9, "alpha": 2, "pow": 3}),
    ("Debias2", {"beta": 0.8, "pow": 3}),
    ("Averaging", {"history_size": 4}),
    ("MedianAveraging", {"history_size": 4}),
    ("Cautious", {}),
    ("Cautious", {"normalize": True}),
    ("Cautious", {"mode": "grad"}),
    ("Cautious", {"mode": "backtrack"}),
    ("UpdateGradientSignConsistency", {}),
    ("UpdateGradientSignConsistency", {"normalize": True}),
    ("ScaleByGradCosineSimilarity", {}),
    ("Lion", {}),
]


@pytest.mark.parametrize(("name", "fields"), CASES)
def test_agrees(name, fields):
    """After an average, so that the update is not the gradient."""
    peer = getattr(tz.m, name, None) or getattr(tz.m.experimental, name)
    expected = path(lambda params: tz.Optimizer(params, tz.m.EMA(0.6), peer(**fields)))
    close(path(built(chain=[{"EMA": 0.6}, {name: fields}], lr=1)), expected)


@pytest.mark.parametrize("name", ["IntermoduleCautious", "ScaleModulesByCosineSimilarity"])
def test_two_chains_agree(name):
    peer = getattr(tz.m, name)(tz.m.EMA(0.9), tz.m.EMA(0.5))
    node = {name: {"main": {"EMA": 0.9}, "compare": {"EMA": 0.5}}}
    close(path(built(chain=[node], lr=1)), path(lambda params: tz.Optimizer(params, peer)))
