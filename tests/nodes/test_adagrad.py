"""Adagrad, FullMatrixAdagrad and Adafactor."""

from functools import partial

import numpy as np
import pytest
import torch
import torchzero as tz

import optzero
from tests.nodes.matrices import close, gradients, moves, outputs, power

G = gradients((5,))


def test_adagrad_is_torchs_and_torchzeros():
    fields = {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "eps": 1e-2}
    found = outputs({"Adagrad": fields}, G)
    close(found, moves(partial(torch.optim.Adagrad, lr=1, **fields), G))
    fields["lr_decay"] = 0
    peer = moves(lambda params: tz.Optimizer(params, tz.m.Adagrad(**fields)), G)
    close(outputs({"Adagrad": fields}, G), peer)


def test_adagrad_with_other_powers_and_inner():
    total = np.cumsum(abs(G) ** 3, 0)
    close(outputs({"Adagrad": {"pow": 3, "alpha": 2, "eps": 0}}, G), 2 * G / np.cbrt(total))
    fields = {"pow": 3, "use_sqrt": False, "inner": "Sign", "eps": 0.1}
    close(outputs({"Adagrad": fields}, G), np.sign(G) / (total + 0.1))


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (4, 2, 3, 3)])
@pytest.mark.parametrize("settings", [{}, {"lr": 0.6, "weight_decay": 0.1}])
@pytest.mark.parametrize("name", ["Adagrad", "Adafactor"])
def test_presets_follow_torch(name, settings, shape):
    run = partial(moves, grads=gradients(shape), start=gradients(shape, seed=1)[0])
    found = run(partial(optzero.build, preset=name.lower(), **settings))
    close(found, run(partial(getattr(torch.optim, name), **settings)), 1e-12)


@pytest.mark.parametrize("sqrt", [True, False])
def test_full_matrix_follows_its_definition(sqrt):
    grads = gradients((2, 2))
    fields = {"beta": 0.8, "decay": 0.9, "sqrt": sqrt, "update_freq": 3, "inner": "Sign"}
    statistic, expected = np.eye(4), []
    for step, grad in enumerate(grads.reshape(-1, 4)):
        if step % 3 == 0:
            statistic = 0.8 * 0.9 * statistic + 0.2 * np.outer(grad, grad)
        expected.append(power(statistic, -0.5 if sqrt else -1) @ np.sign(grad))
    close(outputs({"FullMatrixAdagrad": fields}, grads).reshape(-1, 4), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("init", ["zeros", "ones", "GGT"])
def test_a_singular_matrix_gives_the_pseudo_inverse(init, dtype):
    statistics = np.cumsum(G[:, :, None] * G[:, None, :], 0) + (init == "ones")
    expected = np.einsum("tij,tj->ti", np.linalg.pinv(statistics, 1e-12), G)
    found = outputs({"FullMatrixAdagrad": {"init": init, "sqrt": False}}, G, dtype)
    close(found, expected, np.linalg.cond(statistics[4]) * 10 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("beta", [None, 0.9])
def test_ggt_counts_the_first_input_once(beta):
    first = outputs({"FullMatrixAdagrad": {"init": "GGT", "beta": beta}}, G)[0]
    close(first, G[0] / np.linalg.norm(G[0]))


@pytest.mark.parametrize("concat", [True, False])
def test_concat_params_agrees_with_torchzero(concat):
    def run(make):
        params = [torch.zeros(n, dtype=torch.float64, requires_grad=True) for n in (2, 3)]
        optimizer = make(params)
        for grad in torch.tensor(G):
            params[0].grad, params[1].grad = grad[:2].clone(), grad[2:].clone()
            optimizer.step()
        return torch.cat(params).detach()

    ours = run(
        partial(optzero.build, chain=[{"FullMatrixAdagrad": {"concat_params": concat}}], lr=1)
    )
    close(ours, run(lambda p: tz.Optimizer(p, tz.m.FullMatrixAdagrad(concat_params=concat))))


def test_the_size_limit_counts_the_concatenated_parameters():
    params = [torch.zeros(3, requires_grad=True) for _ in range(2)]
    node = {"max_entries": 9, "concat_params": True}
    with pytest.raises(optzero.ConfigError, match="6 by 6.*Shampoo or Adagrad"):
        optzero.build(params, chain=[{"FullMatrixAdagrad": node}], lr=1)
