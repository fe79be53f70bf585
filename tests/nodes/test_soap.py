"""SOAP, KL-Shampoo and PSGD Kron."""

from functools import partial

import numpy as np
import pytest
import pytorch_optimizer
import torch

import optzero
from tests.nodes.matrices import close, cosine, gradients, moves, outputs, power

# The nodes shift each statistic's spectrum by 1e-7 of its top, and these references do not.
SHIFTED = 1e-5


def soap(grads, sides, b1=0.95, b2=0.95, freq=3):
    """Algorithms 3 and 4 of the paper, with the momentum kept outside the eigenbasis."""
    bases = [np.eye(size) for size in grads.shape[1:]]
    statistics, m, v, results = [0, 0], 0, 0, [np.zeros_like(grads[0])]
    for t, g in enumerate(grads):
        left, right = bases
        if t:
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * (left.T @ g @ right) ** 2
            step = left @ (left.T @ m @ right / (np.sqrt(v) + 1e-8)) @ right.T
            results.append(step * np.sqrt(1 - b2**t) / (1 - b1**t))
        for side in sides:
            s = statistics[side] = b2 * statistics[side] + (1 - b2) * (g.T @ g if side else g @ g.T)
            if t == 0:
                bases[side] = np.linalg.eigh(s)[1][:, ::-1]
            elif t % freq == 0:
                order = np.argsort(-np.diag(bases[side].T @ s @ bases[side]))
                bases[side], v = np.linalg.qr(s @ bases[side][:, order])[0], v.take(order, side)
    return np.array(results)


# Two-sided cases are square: otherwise the first statistic is singular, and its basis arbitrary.
CASES = [((5, 5), [0, 1]), ((3, 7), [0]), ((7, 3), [1])]


@pytest.mark.parametrize(("shape", "sides"), [*CASES, ((7, 8), [])])
def test_soap_follows_the_paper(shape, sides):
    grads = gradients(shape, count=14)
    close(outputs({"SOAP": {"precond_freq": 3, "max_dim": 5}}, grads), soap(grads, sides), SHIFTED)


@pytest.mark.parametrize("shape", [(5, 5), (3, 7), (7, 3), (4,)])
def test_the_soap_preset_is_pytorch_optimizers(shape):
    run = partial(moves, grads=gradients(shape, count=25))
    ours = run(partial(optzero.build, preset="soap", nodes={"SOAP": {"max_dim": 5}}))
    theirs = run(partial(pytorch_optimizer.SOAP, max_precondition_dim=5))
    close(ours / 3e-3, theirs / 3e-3, 1e-4)  # It factorises in float32.


@pytest.mark.parametrize("shape", [(2, 9), (9, 1), (4, 7)])
@pytest.mark.parametrize("name", ["SOAP", "KLShampoo"])
def test_rounding_does_not_choose_the_basis_of_a_null_space(name, shape):
    """Or else ranks that add up a batch in another order would leave one process's path."""
    grads, node = gradients(shape), {name: {"precond_freq": 2}}
    close(outputs(node, grads + 1e-15 * gradients(shape, seed=1)), outputs(node, grads), 1e-6)


@pytest.mark.parametrize(("shape", "side"), [((3, 7), 0), ((7, 3), 1), ((4, 4), 1)])
def test_one_sided_soap_rotates_the_shorter_side(shape, side):
    grads = gradients(shape)
    found = outputs({"SOAP": {"precond_freq": 3, "one_sided": True}}, grads)
    close(found, soap(grads, [side]), SHIFTED)


def test_soap_with_statistics_that_are_added_up_in_panels(monkeypatch):
    monkeypatch.setattr("optzero.linalg.symmetric._PANEL_ROWS", 2)
    grads = gradients((5, 5))
    close(outputs({"SOAP": {"precond_freq": 3}}, grads), soap(grads, [0, 1]), SHIFTED)


def test_cautious_soap_is_soap_masked_by_the_gradient(tmp_path):
    (tmp_path / "cautious.yaml").write_text(
        "lr: 1\nchain: [SOAP, Cautious]\nnodes:\n  SOAP: {precond_freq: 3}\n"
    )
    grads = gradients((5, 5))
    found = moves(lambda params: optzero.build(params, tmp_path / "cautious.yaml"), grads)
    plain = soap(grads, [0, 1])
    close(found, np.where(plain * grads > 0, plain, 0), SHIFTED)


@pytest.mark.parametrize(("shape", "sides"), CASES)
def test_kl_shampoo_follows_the_paper(shape, sides):
    grads = gradients(shape, count=14)
    bases, values = [np.eye(n) for n in shape], [np.full(n, 0.1) for n in shape]
    statistics, m, expected = [0, 0], 0, [np.zeros(shape)]

    def factor(side, exponent):
        return (bases[side] * values[side] ** exponent) @ bases[side].T

    for t, g in enumerate(grads):
        terms = [g @ factor(1, -1) @ g.T / shape[1], g.T @ factor(0, -1) @ g / shape[0]]
        if t:
            m = 0.9 * m + 0.1 * g
            for side, q in enumerate(bases):
                values[side] = 0.95 * values[side] + 0.05 * np.diag(q.T @ terms[side] @ q)
            expected.append(factor(0, -0.5) @ m @ factor(1, -0.5))
        for side in sides:
            s = statistics[side] = 0.95 * statistics[side] + 0.05 * terms[side]
            if t == 0:
                bases[side] = np.linalg.eigh(s)[1][:, ::-1]
            elif t % 3 == 0:
                order = np.argsort(-np.diag(bases[side].T @ s @ bases[side]))
                bases[side] = np.linalg.qr(s @ bases[side][:, order])[0]
                values[side] = values[side][order]
    fields = {"precond_freq": 3, "max_dim": 5, "init_factor": 0.1}
    close(outputs({"KLShampoo": fields}, grads), expected, SHIFTED)


def correlated(count):
    """Gradients whose covariance is a Kronecker product, and the same gradients whitened."""
    white = gradients((4, 6), count)
    left, right = (gradients((n, n), 1, seed=n)[0] for n in (4, 6))
    left, right = (
        power(left @ left.T + 0.1 * np.eye(4), 0.5),
        power(right @ right.T + 0.1 * np.eye(6), 0.5),
    )
    return left @ white @ right, white


@pytest.mark.parametrize(
    "node",
    [
        {"KLShampoo": {"beta1": 0, "beta2": 0.98}},
        {"PSGDKron": {"update_freq": 1, "max_rms": None, "precond_lr": 0.03}},
    ],
    ids=["KLShampoo", "PSGDKron"],
)
@pytest.mark.slow
def test_a_kronecker_covariance_is_whitened(node):
    grads, white = correlated(1000)
    found = outputs(node, grads)[-100:]
    assert cosine(grads[-100:], white[-100:]) < 0.8
    assert cosine(found, white[-100:]) > 0.98
    assert found.std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("shape", [(6,), (3, 6)])
def test_psgd_fits_diagonal_factors_to_vectors_and_long_sides(shape):
    white = gradients(shape, 400)
    fields = {"update_freq": 1, "max_rms": None, "max_dim": 3}
    found = outputs({"PSGDKron": fields}, white * np.geomspace(1e-3, 1e-1, 6))
    assert cosine(found[-100:], white[-100:]) > 0.95
    assert found[-100:].std() == pytest.approx(1, abs=0.2)


def test_psgd_skips_only_the_zeros_of_large_factors(monkeypatch):
    grads = gradients((7, 11))
    by_whole_products = outputs("PSGDKron", grads)
    monkeypatch.setattr("optzero.nodes.preconditioners.whitening._PANEL_ROWS", 3)
    close(outputs("PSGDKron", grads), by_whole_products)


def test_psgd_bounds_the_root_mean_square():
    found = outputs({"PSGDKron": {"max_rms": 0.3}}, gradients((3, 4)))
    close(np.sqrt(np.mean(found**2, (1, 2))), 0.3)


@pytest.mark.parametrize(
    ("preset", "peer", "settings", "agreement"),
    [
        ("kl_shampoo", "KLShampoo", {"merge_dims": False}, 0.99),
        # Probes make the factors jitter: two seeds of the same code agree only to about 0.95.
        ("psgd_kron", "PSGDKron", {"preconditioner_update_probability": 1.0}, 0.85),
    ],
)
@pytest.mark.slow
def test_heavyball_settles_on_the_same_direction(preset, peer, settings, agreement):
    """Its random probes differ, and so do its KL-Shampoo's start and averaging."""
    import heavyball

    run = partial(moves, grads=correlated(150)[0], dtype=torch.float32)
    with torch.compiler.set_stance("force_eager"), torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = run(partial(getattr(heavyball, peer), weight_decay=0, **settings))[-30:]
    assert (
        cosine(run(partial(optzero.build, preset=preset, weight_decay=0))[-30:], theirs) > agreement
    )
    assert cosine(run(partial(torch.optim.SGD, momentum=0.9))[-30:], theirs) < agreement
