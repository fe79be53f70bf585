"""What a node may declare about shapes and scalars, and how its mistakes are reported."""

import numpy as np
import pytest
import torch
from torch import nn

import optzero
from optzero import authoring
from optzero.authoring import Field, PerTensor, Pointwise, Projection, Trait, full, scalar, zeros
from optzero.engine.fused import blocks
from optzero.testing import check_node
from tests.nodes.streams import SHAPES, G, built, close, ema, path


class ByColumns(PerTensor):
    def declare(self, shape):
        _, columns = shape
        return {"total": full(1.0, (columns,))}

    def apply(self, update, state):
        state.total += update.square().sum(0)
        return update / state.total.sqrt()


class OnlyMatrices(ByColumns):
    def takes_shape(self, shape):
        return len(shape) == 2 and 0 not in shape


class UnpacksLate(PerTensor):
    def apply(self, update, state):
        rows, _ = update.shape
        return update / rows


class Halves(Projection):
    joint = False

    def shapes(self, shapes):
        return shapes

    def down(self, tensors, state):
        return [tensors[0][:1]]

    def up(self, tensors, state):
        return tensors


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (ByColumns(), r"ByColumns.declare failed on bias, of shape \(2,\)"),
        (UnpacksLate(), r"UnpacksLate.apply failed on bias, of shape \(2,\)"),
        (OnlyMatrices(), r"OnlyMatrices does not take bias, of shape \(2,\).*Split"),
        (Halves(["Adam"]), r"Halves.down gave weight .*\[\(1, 3\)\].*promises \[\(2, 3\)\]"),
    ],
)
def test_a_mistake_about_shapes_names_the_node_and_the_parameter(node, message):
    model = nn.Linear(3, 2)
    model(torch.ones(3)).sum().backward()
    with pytest.raises((ValueError, TypeError), match=message):
        optzero.build(model, chain=[node], lr=0.1).step()


def test_the_contract_gives_a_node_only_the_shapes_that_it_takes():
    check_node(OnlyMatrices)


class OverMeanNorm(Pointwise):
    """Divides each tensor by a moving average of its squared norm."""

    slots = {"squared_norm": scalar(0.0)}

    def apply(self, update, state):
        state.squared_norm.lerp_(state.sum(update.square(), tensorwise=True), 0.25)
        return update / (state.squared_norm + 1)


@pytest.mark.parametrize(
    ("sizes", "compile"),
    [
        (blocks.CPU, False),
        (blocks.Sizes(0, 0, 3), False),
        pytest.param(blocks.Sizes(6, 100, 100), True, marks=pytest.mark.slow),
    ],
    ids=["in a bucket", "in tiles", "compiled"],
)
def test_a_pointwise_node_keeps_a_scalar_for_each_tensor(sizes, compile, monkeypatch):
    monkeypatch.setattr(blocks, "CPU", sizes)
    parts = np.split(G, np.cumsum([np.prod(shape, dtype=int) for shape in SHAPES])[:-1], axis=1)
    expected = [part / (ema((part**2).sum(1, keepdims=True), 0.75) + 1) for part in parts]
    found = -np.diff(path(built(chain=[OverMeanNorm()], lr=1, compile=compile)), axis=0)
    close(found, np.hstack(expected))


def test_a_scalar_keeps_every_promise():
    check_node(OverMeanNorm)


class ForgetsEvaluation(Pointwise):
    traits = Trait.MODES

    def apply(self, update, state):
        return update * 2


class Unbounded(Pointwise):
    beta: float = Field(0.9, description="Decay.")
    slots = {"mean": zeros}

    def apply(self, update, state):
        return state.mean.lerp_(update, 1 - self.beta).clone()


@pytest.mark.parametrize(
    ("node", "message"),
    [(ForgetsEvaluation, "modes: .*to_evaluation"), (Unbounded, "ranges_hold: beta takes -0.5")],
)
def test_the_contract_catches(node, message):
    with pytest.raises(AssertionError, match=message):
        check_node(node)


def test_each_kind_is_given_its_own_class_of_state(monkeypatch):
    seen = {}

    def spy(name, method):
        node, real = optzero.registry[name], getattr(optzero.registry[name], method)

        def call(self, given, state):
            seen[name] = type(state)
            return real(self, given, state)

        monkeypatch.setattr(node, method, call)

    kinds = {"Sign": "Pointwise", "Centralize": "PerTensor", "LBFGS": "WholeVector"}
    for name in kinds:
        spy(name, "apply")
    spy("SkipNonFinite", "run"), spy("MatrixBlocks", "down")
    path(built(chain=["SkipNonFinite", {"MatrixBlocks": list(kinds)[:2]}, "LBFGS"], lr=1), G[:1])
    kinds |= {"SkipNonFinite": "Container", "MatrixBlocks": "Projection"}
    assert seen == {name: getattr(authoring, f"{kind}State") for name, kind in kinds.items()}
