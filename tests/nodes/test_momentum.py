import numpy as np
import pytest
import torch

from optzero import ConfigError, build
from optzero import nodes as n
from tests.nodes.streams import G, T, built, close, ema, outputs, path, scalars


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (n.EMA(0.8, dampening=0.25), ema(0.75 * G, 0.8)),
        (n.EMA(0.8, lerp=False), ema(G, 0.8) / 0.2),
        (n.EMA(0.8, debiased=True), ema(G, 0.8) / (1 - 0.8**T)),
        (n.EMA(0.8, ema_init="update"), ema(G, 0.8) + 0.8**T * G[0]),
        (n.NAG(0.8, dampening=0.25), G + 0.75 * 0.8 * ema(G, 0.8) / 0.2),
        (n.NAG(0.8, dampening=0.25, lerp=True), G + 0.75 * ema(G, 0.8)),
    ],
)
def test_closed_forms(node, expected):
    close(outputs(node), expected)


@pytest.mark.parametrize("lerp", [False, True])
def test_starting_from_the_update_gives_it_first(lerp):
    close(outputs(n.EMA(ema_init="update", lerp=lerp, dampening=0.5))[0], G[0])


def test_heavy_ball_counts_its_first_input_once():
    close(scalars(n.HeavyBall(), [1, 1]), [1, 1.9])


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("resumed", [False, True])
def test_heavy_balls_buffer_comes_and_goes_with_its_momentum_as_in_torch(compiled, resumed):
    def groups(params):
        return [{"params": params[:1]}, {"params": params[1:], "momentum": 0.5}]

    def fresh():
        return build(
            groups(ours),
            chain=[{"HeavyBall": {"dampening": 0.3}}],
            lr=0.1,
            momentum=0,
            compile=compiled,
        )

    def buffers(optimizer):
        return sum(t.ndim for own in optimizer.state.values() for t in own.values())

    ours, theirs = ([torch.zeros(3).double().requires_grad_() for _ in range(2)] for _ in range(2))
    optimizer, twin = fresh(), torch.optim.SGD(groups(theirs), lr=0.1, dampening=0.3)
    for grad, momentum in zip(torch.tensor(G[:, :3]), [0, 0, 0.9, 0.8, 0.7, 0], strict=False):
        optimizer.param_groups[0]["momentum"] = twin.param_groups[0]["momentum"] = momentum
        if resumed:
            saved, optimizer = optimizer.state_dict(), fresh()
            optimizer.param_groups[0]["momentum"] = momentum
            optimizer.load_state_dict(saved)
        for param in ours + theirs:
            param.grad = grad
        optimizer.step()
        twin.step()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)
        assert buffers(optimizer) == buffers(twin)


@pytest.mark.parametrize("dropped", [False, True])
def test_a_step_without_momentum_makes_the_old_buffer_needless(dropped):
    param, moves = torch.zeros(1, requires_grad=True), []
    optimizer = build([param], chain=["HeavyBall"], lr=1)
    for momentum in (0.5, 0.5, 0, 0.5, 0.5):
        optimizer.param_groups[0]["momentum"] = momentum
        param.data.zero_()
        param.grad = torch.ones(1)
        optimizer.step()
        moves.append(-param.item())
        if dropped and not momentum:  # As torch.distributed.checkpoint does with unknown keys.
            del optimizer.state[param]["0.HeavyBall.velocity"]
    assert moves == [1, 1.5, 1, 1, 1.5]


def test_a_closure_that_raises_the_momentum_is_called_once():
    param, calls = torch.zeros(1, requires_grad=True), []
    optimizer = build([param], preset="sgd", lr=1)

    def closure():
        calls.append(None)
        optimizer.param_groups[0]["momentum"] = 0.5
        param.grad = torch.ones(1)
        return 7

    assert [optimizer.step(closure), optimizer.step(closure)] == [7, 7]
    assert (len(calls), param.item()) == (2, -2.5)


def test_a_configs_group_may_go_without_momentum():
    model = torch.nn.Linear(1, 1)
    groups = [{"match": {"name": "bias"}, "momentum": 0}]
    state = build(model, preset="sgd", momentum=0.9, groups=groups).state
    assert ["1.HeavyBall.velocity" in state[p] for p in (model.weight, model.bias)] == [True, False]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [(n.EMA, {"lerp": False}), (n.EMA, {"ema_init": "update"}), (n.HeavyBall, {})],
)
def test_only_an_average_from_zero_is_debiased(kind, fields):
    with pytest.raises(ConfigError, match="Set lerp: true and ema_init: zeros"):
        kind(debiased=True, **fields)


def test_lion_is_the_peers():
    from pytorch_optimizer import Lion

    settings = {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.1}
    close(path(built(preset="lion", **settings)), path(lambda p: Lion(p, **settings)))


def test_coordinate_momentum_replaces_a_share_of_its_entries():
    size = 20_000
    grads = np.repeat([[1.0], [2.0]], size, axis=1)
    first, second = outputs(
        n.CoordinateMomentum(0.3), grads=grads, start=np.zeros(size), shapes=[(size,)]
    )
    assert set(first) == {0, 1}
    assert np.all((second == 2) | (second == first))
    shares = [np.mean(first == 1), np.mean(second == 2), np.mean(second == 1)]
    np.testing.assert_allclose(shares, [0.3, 0.3, 0.21], atol=0.013)  # Four standard errors.


def test_coordinate_momentum_that_always_replaces_is_the_identity():
    before = torch.get_rng_state()
    close(outputs(n.CoordinateMomentum(1)), G)
    assert torch.equal(torch.get_rng_state(), before)
