"""A complex parameter is updated as a pair of real ones, or the node refuses it by name."""

import copy

import pytest
import torch
from torch import nn, optim

import optzero

NODES = [n for n in dict.fromkeys(optzero.registry.values()) if n.__module__.startswith("optzero.")]
TWINS = "SGD Adam AdamW Adagrad RMSprop Adadelta Adamax NAdam RAdam Rprop"


def weights(dtype=torch.complex128):
    generator = torch.Generator().manual_seed(0)
    return [
        nn.Parameter(torch.randn(3, 4, dtype=dtype, generator=generator)),
        nn.Parameter(torch.randn(4, dtype=dtype.to_real(), generator=generator)),
    ]


def train(params, optimizer, conjugate=False):
    """With `conjugate` the gradient is a conjugate view, which torch.optim cannot take."""

    def closure():
        optimizer.zero_grad()
        weight = params[0] if params[0].is_complex() else torch.view_as_complex(params[0])
        weight = weight.conj() if conjugate else weight
        loss = (weight * (1 + 2j) - params[1]).abs().square().mean()
        loss.backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)
    return params


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("name", TWINS.split())
def test_equal_to_torchs_and_continues_its_checkpoint(name, dtype):
    theirs, ours = weights(dtype), weights(dtype)
    peer, optimizer = getattr(optim, name)(theirs), optzero.build(ours, preset=name.lower())
    torch.testing.assert_close(train(ours, optimizer), train(theirs, peer))
    for saved in (peer, optimizer):
        moved = copy.deepcopy(theirs)
        resumed = optzero.build(moved, preset=name.lower())
        resumed.load_state_dict(copy.deepcopy(saved.state_dict()))
        further, further_peer = copy.deepcopy((theirs, peer))
        torch.testing.assert_close(train(moved, resumed), train(further, further_peer))


@pytest.mark.filterwarnings("ignore::optzero.ChainWarning")
@pytest.mark.parametrize("node", NODES, ids=lambda node: node.__name__)
def test_every_node_sees_pairs_or_refuses_by_name(node):
    ours = weights()
    try:
        optimizer = optzero.build([("weight", ours[0]), ("bias", ours[1])], node.example)
    except TypeError as refusal:
        assert str(refusal).startswith("weight is complex, and ")
        return
    pairs = [nn.Parameter(torch.view_as_real(ours[0].detach()).clone()), weights()[1]]
    train(pairs, optzero.build([("weight", pairs[0]), ("bias", pairs[1])], node.example), True)
    train(ours, optimizer, True)
    torch.testing.assert_close([torch.view_as_real(ours[0]), ours[1]], pairs)


def test_a_matrix_node_may_take_the_real_ones_beside_it():
    spectral, real = weights()[0], nn.Parameter(torch.eye(3))
    split = {"match": {"name": "real"}, "then": "Orthogonalize", "otherwise": "Sign"}
    named = [("spectral", spectral), ("real", real)]
    optimizer = optzero.build(named, chain=[{"Split": split}], lr=0.5)
    spectral.grad, before = torch.full_like(spectral, 3 - 2j), spectral.detach().clone()
    optimizer.step()
    torch.testing.assert_close(spectral, before - (0.5 - 0.5j))


class FourierOperator(nn.Module):
    """Li et al., 2021, on a circle: each layer mixes channels in the lowest modes, and locally."""

    def __init__(self, width=8, modes=5):
        super().__init__()
        self.lift, self.read = nn.Conv1d(1, width, 1), nn.Conv1d(width, 1, 1)
        self.local = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in range(2))
        self.spectral = nn.ParameterList(
            torch.rand(width, width, modes, dtype=torch.complex64) / width**2 for _ in range(2)
        )

    def forward(self, x):
        x = self.lift(x)
        for local, weight in zip(self.local, self.spectral, strict=True):
            low = torch.fft.rfft(x)[..., : weight.shape[-1]]
            mixed = torch.fft.irfft(torch.einsum("bim,iom->bom", low, weight), x.shape[-1])
            x = nn.functional.gelu(local(x) + mixed)
        return self.read(x)


def unexplained_by_an_operator(make, steps=100):
    """It learns to integrate, which the local layers cannot do alone. Scored on new functions."""
    torch.manual_seed(0)
    model, waves = FourierOperator(), torch.arange(1.0, 5)[:, None]
    optimizer = make(model)

    def loss():
        angles = waves * torch.arange(16) * torch.pi / 8 + 2 * torch.pi * torch.rand(16, 1, 4, 1)
        integral = (angles.sin() / waves).sum(2)
        return (model(angles.cos().sum(2)) - integral).square().mean() / integral.square().mean()

    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return loss().item()


def test_a_fourier_neural_operator_trains_unedited():
    ours = unexplained_by_an_operator(lambda model: optzero.build(model, preset="adamw", lr=0.01))
    theirs = unexplained_by_an_operator(lambda model: optim.AdamW(model.parameters(), lr=0.01))
    assert ours < 0.02
    assert ours == pytest.approx(theirs, rel=0.01)
