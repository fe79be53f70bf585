"""The rule for `lr`, and lint, on nodes that the checker cannot know by name."""

import pytest

from optzero import nodes as n
from optzero.core.errors import ChainWarning, ConfigError
from optzero.core.kinds import Container, Pointwise, Reshaping, Search, WholeVector
from optzero.core.node import Branch, Branches, Inner, Solver, Trait, children, label
from optzero.optimizer.modular import Spec


def node(name, kind, traits=None, **fields):
    body = {"__annotations__": fields, "__module__": __name__} | dict.fromkeys(fields, ())
    return type(name, (kind,), body | ({"traits": traits} if traits else {}))


Plain = node("Plain", Pointwise, inner=Inner)
Fork = node("Fork", Container, left=Branch, right=Branch)
Turns = node("Turns", Container, modules=Branches)
Around = node("Around", Container, Trait.ENCLOSES_LR, modules=Branch)
Solve = node("Solve", WholeVector, solver=Solver)
A, Find, Bend = Plain(), node("Find", Search)(), node("Bend", Reshaping)()
Decay = node("Decay", Pointwise, Trait.DECAYS)()
Clip = node("Clip", Pointwise, Trait.CLIPS)()
Guard = node("Guard", Pointwise, Trait.GUARDS)()
Blind = node("Blind", Pointwise, Trait.IGNORES_SCALE)()
Model = node("Model", WholeVector, Trait.OFFERS_CURVATURE | Trait.WANTS_GRADIENT)()
Trust = node("Trust", Search, Search.traits | Trait.USES_CURVATURE)()


def drawn(chain):
    return " ".join(
        label(each) + "".join(f"({drawn(child)})" for _, _, child in children(each))
        for each in chain
    ).replace("Plain()", "A")


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        ([], "LR"),
        ([A], "A LR"),
        (["LR", A], "LR A"),
        ([A, Find], "A Find"),
        ([Fork(left=A, right=A)], "Fork(A)(A) LR"),
        ([Fork(left=Find, right=A), A], "Fork(Find)(A LR) A"),
        ([Fork(left=Find)], "Fork(Find)(LR)"),
        ([Turns(modules=[A, [Fork(left=Find, right=A)]])], "Turns(A LR)(Fork(Find)(A LR))"),
        ([Around(modules=A), A], "Around(A LR) A"),
        ([Around(modules=Find)], "Around(Find)"),
        ([Plain(inner=A)], "Plain(A) LR"),
        ([Solve(solver=[A, Find])], "Solve(A Find) LR"),
        ([Solve(solver=A), Find], "Solve(A) Find"),
    ],
)
def test_every_route_applies_lr_once(chain, expected):
    assert drawn(Spec(lr=0.1, chain=chain)._blueprint.chain) == expected


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        (["LR", "LR"], "chain.1: LR applies lr, which LR at chain.0 has"),
        ([Find, "LR"], "chain.1: LR applies lr, which Find"),
        ([Fork(left=Find), "LR"], "chain.1: LR applies lr, which Fork"),
        (["LR", Fork(right=Find)], "chain.1.right.0: Find applies lr, which LR"),
        ([Around(modules=A), "LR"], "chain.1: LR applies lr, which Around"),
        (["LR", Around(modules=A)], "chain.1: Around applies lr"),
        ([Fork(left=n.LR(0.1), right=n.LR(0.2))], "lr is 0.2 here and 0.1 at .*StepSize"),
        ([Solve(solver=n.LR(0.1))], "a solver never sees lr"),
        ([{"TensorNormsProjection": "ScheduleFree"}], "Put the projection inside ScheduleFree"),
        ([A, Trust], "chain.1: Trust needs curvature"),
        ([Trust, Model], "chain.0: Trust needs curvature"),
        ([Model, Fork(left=Trust)], "Trust needs curvature"),
        ([n.VectorProjection(modules=A, project_update=False)], "projects nothing"),
    ],
)
def test_chains_that_cannot_work(chain, expected):
    with pytest.raises(ConfigError, match=expected):
        Spec(lr=0.1, chain=chain)


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        ([Decay, A, Decay], "chain.2: Decay decays the weights a second time"),
        ([Fork(left=Decay), Decay], "chain.1: Decay decays the weights a second time"),
        (["LR", Decay], "chain.1: Decay comes after LR"),
        ([Clip, Fork(left=Model)], "chain.1.left.0: Model learns curvature"),
        (["LR", Blind], "chain.1: Blind ignores the scale"),
        ([A, Bend], "chain.1: Bend changes the objective, but not the update"),
        ([A, Guard], "chain.1: Guard protects only"),
        (["ScheduleFree", Clip], "chain.1: Clip changes the step of ScheduleFree"),
        (["ScheduleFree", Decay], "chain.1: Decay comes after ScheduleFree"),
        ([Plain(inner="LR")], "chain.0.inner.0: LR applies lr inside an operand"),
    ],
)
def test_doubtful_chains_draw_one_warning(chain, expected):
    with pytest.warns(ChainWarning, match=expected) as caught:
        Spec(lr=0.1, chain=chain)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "chain",
    [
        [Fork(left=Decay, right=Decay)],
        [Turns(modules=[[Clip, A], [Model, Find]])],
        [Guard, Bend, Bend, Model, A, Trust, Clip],
        [Clip, Solve(solver=[Model, Find])],
        [Around(modules=[Blind, Decay])],
        [Fork(left=Guard, right=Bend)],
    ],
)
def test_sound_chains_draw_none(chain, recwarn):
    Spec(lr=0.1, chain=chain)
    assert not recwarn.list


@pytest.mark.parametrize("text", ["[Adam, {LR: 0.01}]", "{chain: [Adam], nodes: {LR: 0.01}}"])
def test_the_lr_node_is_another_way_to_write_lr(load, text):
    assert load(text) == Spec(lr=0.01, chain=["Adam"])
    assert load(text).keywords["lr"] == 0.01


@pytest.mark.parametrize(
    ("chain", "matters"),
    [
        ("[Adam]", True),
        ("[LogHomotopy, Adam, LR]", True),
        ("[{Switch: {modules: [Adam, [LBFGS, StrongWolfe]], steps: 3}}]", True),
        ("[LBFGS, StrongWolfe]", False),
        ("[{VectorProjection: {modules: [LBFGS, StrongWolfe], project_params: true}}]", False),
        ("[Rprop]", False),
    ],
)
def test_leaving_lr_out_warns_where_it_matters(doubts, chain, matters):
    assert ["lr is not given" in doubt for doubt in doubts(chain)] == [True] * matters
