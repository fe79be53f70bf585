"""The combining, routing, elementwise and history nodes agree with torchzero's.

Grafts by `var`, or by a negative `sum`, are left out: there its result lacks the target's size.
"""

import numpy as np
import pytest
import torch

import optzero
from optzero import nodes as n
from tests.nodes.pinned import P, steps, steps_of

tz = pytest.importorskip("torchzero")

PLAIN = """Abs Sign Exp Negate Reciprocal Identity Clone Grad Params Zeros Ones UpdateToNone
Previous LastDifference LastGradDifference LastProduct LastRatio LastAbsoluteRatio GradSign
UpdateSign GraftToGrad GraftGradToUpdate GraftToParams Relative FillLoss MulByLoss DivByLoss"""


def agree(ours, theirs):
    """Both follow a stretch that makes the update differ from the gradient in size and sign."""
    given = {"loss": 2.5, "shapes": [(2, 3), (4,), (1,)]}  # Its BlockPartition needs an axis.
    ahead = [tz.m.Exp(), tz.m.Sub(1.2)]
    expected = steps_of(lambda params: tz.Optimizer(params, *ahead, theirs), **given)
    np.testing.assert_allclose(steps("Exp", {"Sub": 1.2}, ours, **given), expected, 1e-10, 1e-12)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in PLAIN.split()),
        ("Previous", {"n": 3}),
        ("LastRatio", {"numerator": "prev"}),
        ("Reciprocal", {"eps": 2}),
        ("Fill", {"value": 2}),
        ("GraftToGrad", {"tensorwise": True, "ord": 1}),
        ("GraftToGrad", {"ord": "mad"}),
        ("GraftToGrad", {"ord": "std"}),
        ("Relative", {"min_value": 0.5}),
    ],
)
def test_node(name, settings):
    agree(getattr(n, name)(**settings), getattr(tz.m, name)(**settings))


@pytest.mark.parametrize(
    "name", ["Sum", "Mean", "Prod", "MaximumModules", "MinimumModules", "Alternate"]
)
def test_node_of_many_chains(name):
    agree(
        {name: ["Sign", "Exp", "Grad"]}, getattr(tz.m, name)(tz.m.Sign(), tz.m.Exp(), tz.m.Grad())
    )


@pytest.mark.parametrize("name", ["Add", "Sub", "Mul", "Div", "Pow"])
def test_arithmetic(name):
    agree({name: 3}, getattr(tz.m, name)(3))


@pytest.mark.parametrize(
    ("name", "turns"), [("Switch", 2), ("Switch", [1, 3]), ("Alternate", [2, 1, 2])]
)
def test_turns(name, turns):
    theirs = getattr(tz.m, name)(tz.m.Sign(), tz.m.Exp(), tz.m.Grad(), steps=turns)
    agree({name: {"modules": ["Sign", "Exp", "Grad"], "steps": turns}}, theirs)


def test_graft():
    agree(n.Graft(direction="Sign", magnitude="Grad"), tz.m.Graft(tz.m.Sign(), tz.m.Grad()))


def test_split():
    def match(param):
        return param.ndim == 2

    agree(
        n.Split(match=match, then="Sign", otherwise="Abs"),
        tz.m.Split(match, tz.m.Sign(), tz.m.Abs()),
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("VectorProjection", {}),
        ("TensorizeProjection", {"max_side": 3}),
        ("BlockPartition", {"max_size": 4}),
    ],
)
def test_projection(name, settings):
    theirs = getattr(tz.m, name, None) or getattr(tz.m.experimental, name)
    agree(
        getattr(n, name)(modules=n.Graft(magnitude="Ones"), **settings),
        theirs(tz.m.Graft(tz.m.Identity(), tz.m.Ones()), **settings),
    )


@pytest.mark.parametrize("name", ["SquareHomotopy", "SqrtHomotopy", "ExpHomotopy", "LogHomotopy"])
def test_homotopy(name):
    def run(make, node):
        x = torch.tensor(P, requires_grad=True)

        def closure(backward=True):
            x.grad, loss = None, x.square().mean()
            if backward:
                loss.backward()
            return loss

        make([x], node()).step(closure)
        return x.detach()

    ours = run(lambda params, node: optzero.Modular(params, node, lr=1), getattr(n, name))
    torch.testing.assert_close(ours, run(tz.Optimizer, getattr(tz.m, name)))
