"""Faults that any node could have: examples that do not train, hidden NaNs, slow recoveries."""

import numpy as np
import pytest
import torch
from prodigyopt import Prodigy
from torch import nn

import optzero
from optzero.core.node import Trait, any_has
from tests.nodes.matrices import gradients, moves
from tests.nodes.streams import G, built, close, path

NODES = [n for n in dict.fromkeys(optzero.registry.values()) if n.__module__.startswith("optzero.")]


def has(config, trait):
    return any_has(optzero.Spec.load(config)._blueprint.chain, trait)


@pytest.mark.slow
@pytest.mark.parametrize("node", NODES, ids=lambda node: node.__name__)
def test_every_example_trains(node):
    """On minibatches; or if it calls the closure again, as searches do, on a few full batches."""
    torch.manual_seed(0)
    full = has(node.example, Trait.PROBES)
    sizes = (2, 3, 3, 1) if full else (6, 10, 10, 3)
    layers = [nn.Linear(*sizes[i : i + 2]) for i in range(3)]
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
    x = torch.randn(320, sizes[0])
    y = torch.tanh(x @ torch.randn(sizes[0], sizes[-1]))
    optimizer, before = optzero.build(model, node.example), (model(x) - y).square().mean()
    for rows in [slice(None)] * 5 if full else torch.arange(320).split(8):
        optimizer.step(lambda rows=rows: (model(x[rows]) - y[rows]) / y[rows].numel() ** 0.5)
    assert (model(x) - y).square().mean() < before


CONFIGS = {name: {"preset": name} for name in optzero.presets}
CONFIGS |= {node.__name__: node.example for node in NODES}
# These are meant to replace a NaN, or do not read that entry at all.
BLIND = {
    *("NanToNum", "SkipNonFinite", "SkipSpikes"),
    *("CoordinateMomentum", "NoiseSign", "Fill", "Ones"),
}


@pytest.mark.filterwarnings("ignore:Roles are guessed")
@pytest.mark.parametrize("name", [n for n in CONFIGS if not has(CONFIGS[n], Trait.LOSS)])
def test_a_nan_in_the_gradient_shows(name):
    grads = gradients((4, 4), 8)
    grads[2, 0, 0] = np.nan
    try:
        found = moves(built(source=CONFIGS[name]), grads, start=0.5)
    except FloatingPointError:
        return  # It has said so itself.
    assert np.isfinite(found).all() == (name in BLIND)


@pytest.mark.parametrize("size", [1e-3, 1, 100])
@pytest.mark.parametrize(("before", "quiet"), [(0, 0), (20, 0), (20, 1e-9)])
@pytest.mark.parametrize("preset", ["kl_shampoo", "soap"])
def test_steps_recover_at_once_after_a_long_quiet(preset, before, quiet, size):
    def last_steps(idle):
        scales = np.array([1] * before + [quiet] * idle + [1] * 10)[:, None, None]
        grads = gradients((8, 6), len(scales)) * scales * size
        found = moves(built(preset=preset, weight_decay=0), grads, torch.float32)
        return np.linalg.norm(found[-5:])

    assert 0.4 < last_steps(200) / last_steps(0) < 2.5


@pytest.mark.parametrize("shape", [(12, 8), (8, 12)])
@pytest.mark.parametrize("update_freq", [3, 200])
def test_galore_takes_no_direction_from_rounding(shape, update_freq):
    rng = np.random.default_rng(0)
    grads = rng.normal(size=(8, shape[0], 2)) @ rng.normal(size=(8, 2, shape[1]))
    node = {"GaLore": {"modules": "Adam", "rank": 6, "update_freq": update_freq}}
    make = built(chain=[node], lr=1)
    found = moves(make, grads)
    np.testing.assert_allclose(moves(make, grads + 1e-16 * gradients(shape)), found, atol=1e-9)
    assert [np.linalg.matrix_rank(move, 1e-9) for move in found[:3]] == [2, 4, 6]


def halves(make, **second):
    return lambda params: make([{"params": params[:2]}, {"params": params[2:], **second}])


def test_prodigy_leaves_a_group_at_lr_zero_out_as_its_authors_do():
    grads = np.abs(G)
    ours = path(halves(built(preset="prodigy", nodes={"Prodigy": {"d0": 1e-3}}), lr=0), grads)
    theirs = path(halves(lambda groups: Prodigy(groups, d0=1e-3), lr=0), grads)
    close(ours, theirs, rtol=1e-7)
    assert (ours[0] == ours[-1]).sum() == 9


@pytest.mark.parametrize("chain", [["Prodigy"], ["LBFGS", "StrongWolfe"]])
def test_a_config_group_at_lr_zero_rests(chain):
    x, y = torch.ones(2, 2, requires_grad=True), torch.ones(3, requires_grad=True)
    optimizer = optzero.build([x, y], chain=chain, groups=[{"match": {"max_ndim": 1}, "lr": 0}])
    for _ in range(3):
        optimizer.step(lambda: (x.sum() + y.sum()).square())
    assert (x < 1).all() and (y == 1).all()


def test_the_advice_for_groups_that_differ_works():
    match = {"max_ndim": 1}
    config = {"lr": 1, "groups": [{"match": match, "lr": 0.5}]}
    with pytest.raises(optzero.ConfigError, match="Split with this group's `match`"):
        optzero.Spec(chain=["Prodigy"], **config)
    split = {"Split": {"match": match, "then": "Prodigy", "otherwise": "Prodigy"}}
    ours = path(built(chain=[split], **config), G[:, :17], np.ones(17), [(3, 4), (5,)])
    theirs = path(lambda params: Prodigy(params, lr=0.5), G[:, 12:17], np.ones(5), [(5,)])
    close(ours[:, 12:], theirs)
    split["Split"]["match"] = {"min_ndim": 3}
    with pytest.raises(optzero.ConfigError, match="its `match` must select what the group does"):
        path(built(chain=[split], **config))


@pytest.mark.parametrize("in_group", [False, True])
def test_a_first_beta_inside_schedule_free_draws_a_warning(in_group):
    betas = {"betas": (0.9, 0.999)}
    group = {"params": [torch.ones(2, requires_grad=True)]} | (betas if in_group else {})
    with pytest.warns(optzero.LintWarning, match="acts twice") as caught:
        optzero.build([group], preset="schedule_free_adamw", **({} if in_group else betas))
    assert len(caught) == 1
