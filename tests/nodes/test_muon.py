"""Orthogonalize and NorMuon, and their presets."""

from functools import partial

import numpy as np
import pytest
import pytorch_optimizer
import scipy.linalg
import torch
from torch import nn

import optzero
from optzero.linalg import polar
from tests.nodes.matrices import close, gradients, moves, outputs

SHAPES = [(8, 8), (6, 20), (20, 6)]


def relative(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def hidden(preset, **nodes):
    """The preset, with every matrix taken as hidden."""
    nodes["Split"] = {"match": {"role": None, "min_ndim": 2}}
    return partial(optzero.build, preset=preset, nodes=nodes)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("fields", [{"method": "svd"}, {"method": "polar_express", "steps": 10}])
def test_the_exact_methods_give_scipys_polar_factor(fields, shape):
    grads = gradients(shape, count=2)
    expected = [scipy.linalg.polar(grad)[0] for grad in grads]
    close(outputs({"Orthogonalize": fields | {"scale": "none"}}, grads), expected)


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
@pytest.mark.parametrize("fields", [{"method": "svd"}, {"method": "polar_express", "steps": 8}])
def test_rank_one_stays_rank_one_at_any_scale(fields, size):
    matrix = np.outer(gradients((6,))[0], gradients((20,))[1])[None]
    found = outputs({"Orthogonalize": fields | {"precision": "full"}}, size * matrix, torch.float32)
    close(found, matrix / np.linalg.norm(matrix), 1e-3)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scale", ["original", "match_rms_adamw"])
def test_the_preset_is_torchs_muon(scale, shape):
    run = partial(moves, grads=gradients(shape), start=gradients(shape, seed=1)[0])
    settings = {"lr": 0.02, "weight_decay": 0.1}
    found = run(partial(hidden("muon", Orthogonalize={"scale": scale}), **settings))
    # torch iterates in bfloat16, whatever the parameter's dtype.
    assert relative(found, run(partial(torch.optim.Muon, adjust_lr_fn=scale, **settings))) < 0.04


@pytest.mark.parametrize("shape", SHAPES)
def test_normuon_is_pytorch_optimizers(shape):
    grads = gradients(shape) * np.linspace(0.2, 2, shape[0])[:, None]
    ours = partial(hidden("normuon", Orthogonalize={"scale": "original"}), lr=0.02, weight_decay=0)
    theirs = moves(lambda p: pytorch_optimizer.NorMuon([{"params": p, "use_muon": True}]), grads)
    assert relative(moves(ours, grads), theirs) < 0.04  # It too iterates in bfloat16.


def test_normuon_follows_its_definition():
    grads, mean_square, expected = gradients((5, 3)), 0, []
    for grad in grads:
        mean_square = 0.9 * mean_square + 0.1 * np.mean(grad**2, 1, keepdims=True)
        result = grad / (np.sqrt(mean_square) + 0.01)
        expected.append(result * np.linalg.norm(grad) / np.linalg.norm(result))
    close(outputs({"NorMuon": {"beta": 0.9, "eps": 0.01}}, grads), expected)


@pytest.mark.parametrize("faster", [False, True])
def test_auto_lowers_float32_alone_and_only_where_that_is_faster(faster, monkeypatch):
    monkeypatch.setattr(optzero.linalg, "bfloat16_is_faster", lambda device, side: faster)

    def run(precision, dtype):
        return outputs({"Orthogonalize": {"precision": precision}}, gradients((6, 20), 1), dtype)

    close(run("auto", torch.float32), run("bfloat16" if faster else "full", torch.float32), 0)
    close(run("auto", torch.float64), run("full", torch.float64), 0)
    assert 1e-4 < relative(run("bfloat16", torch.float32), run("full", torch.float32)) < 0.1


@pytest.mark.parametrize("unit", ["_is_avx512_bf16_supported", "_is_amx_tile_supported", None])
def test_a_cpu_lowers_large_matrices_if_it_has_either_kind_of_unit(unit, monkeypatch):
    for probe in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        monkeypatch.setattr(torch.cpu, probe, lambda has=probe == unit: has)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    faster = partial(polar.bfloat16_is_faster.__wrapped__, torch.device("cpu"))
    assert (faster(64), faster(96)) == (False, unit is not None)


@pytest.mark.parametrize("preset", ["muon", "normuon", "galore"])
def test_embeddings_heads_and_vectors_get_adam(preset):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9)).double()
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    for param in model.parameters():
        param.grad = torch.rand_like(param) + 1
    optzero.build(model, preset=preset, lr=1, weight_decay=0).step()
    signs = {n for n, p in model.named_parameters() if torch.allclose(before[n] - 1, p, atol=1e-6)}
    assert signs == before.keys() - {"1.weight"}
