"""Nothing piles up from step to step, and no reference cycle keeps state alive."""

import copy
import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import optzero
from optzero.testing.problem import Run, start


def live_tensors():
    return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["cautious_adamw", "soap", "lbfgs", "newton_cg", "sophia"])
def test_steps_leave_no_tensor_behind_even_for_the_cycle_collector(preset):
    run = Run.of(optzero.Spec(preset=preset))
    run.advance(20, run.ordinary)
    gc.collect()
    gc.disable()
    try:
        before = live_tensors()
        run.advance(40, run.ordinary)
        assert live_tensors() <= before + 10
    finally:
        gc.enable()


def storages(run):
    tensors = [*run.params, *run.state().values()]
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


@pytest.fixture
def no_collector():
    # Torch imports its compiler when the first optimizer is made, which leaves frames in cycles.
    torch.optim.SGD(start())
    gc.disable()
    yield
    gc.enable()


CONFIGS = [
    *({"preset": name} for name in optzero.presets),
    *(optzero.registry[name].example for name in ("NewtonSolver", "FISTA", "WeightEMA", "Restart")),
    *(
        pytest.param({"preset": name, "compile": True}, marks=pytest.mark.slow)
        for name in ("adamw", "prodigy")
    ),
]


@pytest.mark.filterwarnings("ignore::optzero.ChainWarning")
@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.get("preset"))
def test_loading_and_deleting_free_the_state_without_the_collector(config, no_collector):
    run = Run.of(optzero.Spec.load(config), unused=[1]).advance(1)
    run.unused = []
    run.advance(2)
    saved, old = copy.deepcopy(run.optimizer.state_dict()), storages(run)[len(run.params) :]
    run.optimizer.load_state_dict(saved)
    assert old and all(storage.expired() for storage in old)
    del saved
    run.optimizer.explain()
    held = storages(run.advance(2))
    del run
    assert all(storage.expired() for storage in held)
