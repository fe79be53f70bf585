"""Every node and preset keeps the promises, and nodes that are broken on purpose are caught."""

import pytest
import torch
from pydantic import Field

import optzero
from optzero.core.kinds import PerTensor, Pointwise
from optzero.core.slots import zeros
from optzero.testing import check_config, check_node

NODES = [node for name, node in optzero.registry.items() if name == node.__name__]


@pytest.mark.slow
@pytest.mark.parametrize("node", NODES, ids=lambda node: node.__name__)
def test_node(node):
    check_node(node)


@pytest.mark.slow
@pytest.mark.parametrize("preset", optzero.presets)
def test_preset(preset):
    check_config({"preset": preset})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("node", NODES, ids=lambda node: node.__name__)
def test_example_draws_no_warning(node):
    assert optzero.Spec.load(node.example)._blueprint.chain


CALLS = []


class HidesState(PerTensor):
    def apply(self, update, state):
        CALLS.append(None)
        return update / len(CALLS)


class WritesToGradient(PerTensor):
    def apply(self, update, state):
        return update.mul_(2)


class KeepsGradient(PerTensor):
    slots = {"last": zeros}

    def apply(self, update, state):
        result = update + state.last
        state.last.set_(update)
        return result


class IgnoresField(Pointwise):
    factor: float = Field(2.0, description="Never read.")

    def apply(self, update, state):
        return update * 2


class UsesGlobalGenerator(PerTensor):
    def apply(self, update, state):
        return update * torch.rand_like(update)


class DividesByZero(Pointwise):
    def apply(self, update, state):
        return update / update.abs()


class MeasuresItsPiece(Pointwise):
    def apply(self, update, state):
        return update / (1 + update.norm())


@pytest.mark.parametrize(
    ("node", "promise"),
    [
        (HidesState, "resuming"),
        (WritesToGradient, "aliasing"),
        (KeepsGradient, "aliasing|resuming"),
        (IgnoresField, "every_field_matters: no other value of factor"),
        (UsesGlobalGenerator, "resuming"),
        (DividesByZero, "zero_gradients"),
        (MeasuresItsPiece, "buckets"),
    ],
)
def test_broken_node_is_caught(node, promise):
    with pytest.raises(AssertionError, match=promise):
        check_node(node)


def test_checking_a_node_does_not_register_it():
    class Doubles(Pointwise):
        def apply(self, update, state):
            return update * 2

    check_node(Doubles)
    assert "Doubles" not in optzero.registry


def test_a_pointwise_node_that_writes_to_its_input_is_refused_when_built():
    class Doubles(optzero.Pointwise):
        def apply(self, update, state):
            return update.mul_(2)

    with pytest.raises(TypeError, match="Doubles.apply writes to its input"):
        optzero.Modular([torch.zeros(2, requires_grad=True)], "Adam", Doubles(), lr=1)


def test_a_stacking_node_that_writes_to_its_input_is_caught():
    class Doubles(optzero.PerTensor):
        stacks = True

        def apply(self, update, state):
            return update.mul_(2)

    with pytest.raises(AssertionError, match="aliasing: .grad was written to"):
        check_node(Doubles)


def test_a_missing_method_and_a_wrong_slot_are_named():
    class Misspelt(optzero.Pointwise):
        pass

    with pytest.raises(NotImplementedError, match="Misspelt must define the method `apply`"):
        optzero.Modular([torch.zeros(2, requires_grad=True)], Misspelt(), lr=1)
    with pytest.raises(TypeError, match="The slot m of Wrong"):

        class Wrong(optzero.Pointwise):
            slots = {"m": torch.zeros_like}
