"""A step is right under the host's TF32, and is never captured in a CUDA graph."""

import pytest
import torch

import optzero
from optzero.authoring import PerTensor

BACKENDS = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
WAYS = {
    "overall": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(BACKENDS[0], "allow_tf32", True),
    "one backend": lambda: setattr(BACKENDS[0], "fp32_precision", "tf32"),
    "all backends": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


def precisions():
    return [backend.fp32_precision for backend in BACKENDS]


@pytest.fixture(autouse=True)
def restored():
    yield
    torch.backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    for backend in BACKENDS:
        backend.fp32_precision = "none"


@pytest.mark.parametrize("way", WAYS)
def test_nodes_multiply_exactly_and_the_closure_as_the_host_has_set(way):
    in_node, in_closure = [], []

    class Looks(PerTensor):
        def apply(self, update, state):
            in_node.append(precisions())
            return update

    param = torch.ones(3, requires_grad=True)
    optimizer = optzero.build([param], chain=["SAM", Looks()], lr=0.1)

    def closure():
        in_closure.append(precisions())
        return param.square().sum()

    WAYS[way]()
    hosts = precisions()
    optimizer.step(closure)
    assert in_node == [["ieee", "ieee"]]
    assert in_closure == [hosts, hosts] and precisions() == hosts and hosts[0] == "tf32"


def test_capturing_a_step_is_refused_before_anything_moves(monkeypatch):
    param = torch.ones(3, requires_grad=True)
    param.grad = torch.ones(3)
    optimizer = optzero.build([param], preset="adamw")
    optimizer._ready()._on_cuda = True
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph.*after each replay"):
        optimizer.step()
    assert (param == 1).all() and optimizer.state[param]["0.Adam.step"] == 0
