import copy
import io

import pytest
import torch
from torch import nn

import optzero

WITHOUT_A_RATE = {
    *("adam_then_lbfgs", "bfgs", "dog", "fista", "lbfgs", "levenberg_marquardt"),
    *("newton", "newton_cg", "newton_solver", "nonlinear_cg", "owlqn", "prodigy", "rprop"),
    *("ssbroyden", "trust_newton"),
}
WITH_A_RATE = sorted(set(optzero.presets) - WITHOUT_A_RATE)
SGD = {"preset": "sgd", "momentum": 0.9}


def network(width=12, dtype=torch.float32):
    torch.manual_seed(0)
    layers = [nn.Embedding(20, width), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 5)]
    return nn.Sequential(*layers).to(dtype)


def train(model, optimizer, steps):
    for step in steps:
        tokens = torch.randint(20, (32,), generator=torch.Generator().manual_seed(step))

        def closure(backward=True, tokens=tokens):
            loss = nn.functional.cross_entropy(model(tokens).float(), tokens % 5)
            if backward:
                optimizer.zero_grad()
                loss.backward()
            return loss

        loss = optimizer.step(closure)
    return float(loss.detach())


def steps_of(make, grads):
    """The steps that an optimizer takes on these gradients, with shape (step, *parameter)."""
    param = nn.Parameter(torch.zeros_like(grads[0]))
    optimizer, steps = make([param]), []
    for grad in grads:
        param.grad = grad.clone()
        optimizer.step()
        steps.append(-param.detach().clone())
        param.data.zero_()
    return torch.stack(steps)


def gradients(*shape, steps=30):
    generator = torch.Generator().manual_seed(1)
    noise = torch.randn(steps, *shape, generator=generator, dtype=torch.float64)
    return 0.01 * (noise + 0.3 * noise[0])


def by_definition(direction, reference):
    own = target = 0
    for u, r in zip(direction, reference, strict=True):
        if u.any():
            own, target = 0.9 * own + 0.1 * u.norm(), 0.9 * target + 0.1 * r.norm()
        yield u * (target / own if own else 1)


REFERENCES = [
    ("adamw", lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0)),
    (SGD, lambda p: torch.optim.SGD(p, 0.01, momentum=0.9)),
]


@pytest.mark.parametrize(("like", "peer"), REFERENCES)
@pytest.mark.parametrize("preset", ["lion", "sgd", "soap", "cautious_adamw", "kl_shampoo"])
def test_a_small_tensor_keeps_its_direction_at_the_smoothed_size_of_torch(preset, like, peer):
    grads = gradients(8, 6)
    direction = steps_of(lambda p: optzero.build(p, preset=preset, lr=1), grads)
    found = steps_of(lambda p: optzero.build(p, preset=preset, lr=0.01, lr_like=like), grads)
    expected = torch.stack(list(by_definition(direction, steps_of(peer, grads))))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("like", "peer"), REFERENCES)
@pytest.mark.parametrize("chain", [["Lion"], ["NAG", "Orthogonalize"], ["EMA", "Normalize"]])
def test_a_sample_gives_the_size_for_a_large_tensor(chain, like, peer):
    grads = gradients(128, 64, steps=60) * torch.logspace(0, 1, 128)[:, None]
    found = steps_of(lambda p: optzero.build(p, chain=chain, lr=0.01, lr_like=like), grads)
    ratio = found[-10:].norm() / steps_of(peer, grads)[-10:].norm()
    assert ratio == pytest.approx(1, abs=0.1)  # The standard error of 1,024 entries is 0.04.


def test_an_optimizer_like_itself_takes_torchs_steps_with_groups_and_missing_gradients():
    ours, theirs = network(48), network(48)

    def groups(model):
        rest = list(model[1:].parameters())
        return [{"params": model[0].parameters(), "lr": 0.03, "weight_decay": 0}, {"params": rest}]

    pairs = [
        (ours, optzero.build(groups(ours), preset="adamw", lr_like="adamw", weight_decay=0.1)),
        (theirs, torch.optim.AdamW(groups(theirs), weight_decay=0.1)),
    ]
    for model, optimizer in pairs:
        for step in range(6):
            optimizer.zero_grad()
            model(torch.arange(step, 20)).square().mean().backward()
            if step % 3 == 0:
                model[1].weight.grad = None
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("preset", ["sgd", "adam", "lamb", "lars", "adafactor", "soap_muon"])
def test_weight_decay_comes_after(preset):
    moved = []
    for decay in (0, 0.5):
        model = network(dtype=torch.float64)
        before = model[1].weight.detach().clone()
        config = {"preset": preset, "lr": 0.01, "lr_like": "adamw", "weight_decay": decay}
        train(model, optzero.build(model, config), range(1))
        moved.append(model[1].weight.detach() - before)
    torch.testing.assert_close(moved[1] - moved[0], -0.01 * 0.5 * before)


@pytest.mark.parametrize(
    ("preset", "scales"),
    [
        ("soap_muon", [1, 1, 0.3]),
        ("galore", [1, 0.25, 1]),
        ("scion", [1, 1, 1]),
        ("adafactor", [1, 1, 1]),
        ("muon_hyperball", [1, 1, 1]),
    ],
)
def test_each_route_has_the_references_size_times_its_deliberate_scale(preset, scales):
    model = network(dtype=torch.float64)
    like = {"chain": ["Sign"]}  # So that every entry of a constant gradient moves by lr.
    optimizer = optzero.build(model, preset=preset, lr=1e-4, lr_like=like, weight_decay=0)
    weights = [model[0].weight, model[1].weight, model[3].weight]
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    for _ in range(40):
        before = [weight.detach().clone() for weight in weights]
        optimizer.step()
    sizes = [
        float((w.detach() - old).square().mean().sqrt())
        for w, old in zip(weights, before, strict=True)
    ]
    assert sizes == pytest.approx([1e-4 * scale for scale in scales], rel=0.2)


def test_scales_and_schedules_apply_on_top():
    grads, config = gradients(8, 6, steps=4), {"preset": "lion", "lr": 0.01, "lr_like": "adamw"}
    plain = steps_of(lambda p: optzero.build(p, config), grads)
    extras = {"lr_scale": 3, "schedules": {"lr": {"warmup": 4}}}
    scaled = steps_of(lambda p: optzero.build(p, config, **extras), grads)
    torch.testing.assert_close(scaled, plain * 3 * torch.arange(1, 5).view(4, 1, 1) / 4)


def test_the_references_own_scale_leaves_weight_decay_alone():
    param = nn.Parameter(torch.ones(3))
    like = {"preset": "sgd", "lr_scale": 2}
    optimizer = optzero.build([param], preset="lion", lr=0.1, weight_decay=0.5, lr_like=like)
    param.grad = torch.full_like(param, 3)
    optimizer.step()
    assert param.tolist() == pytest.approx([1 - 0.1 * (2 * 3 + 0.5)] * 3)


def test_the_reference_sees_the_gradient_after_clipping_and_accumulation():
    grads, head = 100 * gradients(8, 6, steps=8), [{"GradientAccumulation": 2}, {"ClipNorm": 0.1}]
    found = steps_of(lambda p: optzero.build(p, chain=[*head, "Sign"], lr=1, lr_like="sgd"), grads)
    assert found.flatten(1).norm(dim=1).tolist() == pytest.approx([0, 0.1] * 4, rel=1e-4)


def test_a_table_whose_sample_has_no_gradient_still_trains():
    table, dense = nn.Parameter(torch.zeros(100_000, 2)), nn.Parameter(torch.zeros(4))
    optimizer = optzero.build([table, dense], chain=["Sign"], lr=1, lr_like="sgd")
    table.grad, dense.grad = torch.zeros_like(table), torch.full_like(dense, 0.25)
    table.grad[7] = 5
    optimizer.step()
    assert table[7].tolist() == pytest.approx([-0.25, -0.25])


@pytest.mark.parametrize("preset", ["soap", "soap_muon"])
def test_a_spike_in_rows_outside_the_sample_is_bounded(preset):
    """Alone, SOAP's step on this table grows ten thousand times after its first new basis."""

    def largest_step(make):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(20000, 8), nn.Linear(8, 1))
        optimizer, table, sizes = make(model), model[0].weight, []
        for rows in torch.randint(20000, (20, 4)):
            before = table.detach().clone()
            optimizer.zero_grad()
            (model(rows)[:, 0] - rows % 2).square().mean().backward()
            optimizer.step()
            sizes.append((table.detach() - before).norm())
        return max(sizes)

    ours = largest_step(optzero.Spec(preset=preset, lr=1e-3, weight_decay=0, lr_like="adamw"))
    # A sample with no moving entry borrows the other tensors' size, which is loose by its share.
    assert ours < 20 * largest_step(lambda model: torch.optim.Adam(model.parameters()))


def test_torchs_betas_and_a_groups_nodes_do_not_reach_the_reference():
    grads = gradients(8, 6)
    groups = [{"match": {"min_ndim": 2}, "nodes": {"Adam": {"beta2": 0.5}}}]
    config = {"preset": "adamw", "lr": 0.01, "betas": [0.0, 0.9], "groups": groups}
    direction = steps_of(lambda p: torch.optim.Adam(p, betas=(0.0, 0.5)), grads)
    expected = torch.stack(list(by_definition(direction, steps_of(REFERENCES[0][1], grads))))
    found = steps_of(lambda p: optzero.build(p, config, lr_like="adamw"), grads)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("preset", "dtype", "extras"),
    [
        *((preset, torch.float32, {}) for preset in WITH_A_RATE),
        ("lion", torch.bfloat16, {"rounding": "stochastic", "state_dtype": "bfloat16"}),
        ("muon", torch.bfloat16, {}),
        ("soap_muon", torch.float32, {"state_dtype": "int8"}),
    ],
)
def test_every_preset_with_a_rate_trains_and_resumes_exactly(preset, dtype, extras):
    config = {"preset": preset, "lr": 0.02, "lr_like": "adamw", **extras}
    model = network(40, dtype)
    optimizer = optzero.build(model, config)
    first = train(model, optimizer, range(1))
    train(model, optimizer, range(1, 4))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    twin = copy.deepcopy(model)
    resumed = optzero.build(twin, config)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    last = train(model, optimizer, range(4, 10))
    train(twin, resumed, range(4, 10))
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert last < 0.7 * first or preset == "mezo"  # One random direction a step is slower.


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(({"preset": name, "lr_like": "adamw"}, "to null") for name in sorted(WITHOUT_A_RATE)),
        ({"preset": "soap", "lr_like": "muon"}, "Orthogonalize cannot run on a sample"),
        ({"preset": "soap", "lr_like": "prodigy"}, "it has no rate"),
        ({"preset": "soap", "lr_like": "adamv"}, "Did you mean"),
        ({"preset": "soap", "lr_like": 3}, "expected a preset"),
        ({"preset": "soap", "lr_like": SGD | {"layer_decay": 0.5}}, "belongs beside lr_like"),
        ({"chain": ["EMA", {"Lookahead": "Adam"}], "lr": 1, "lr_like": "sgd"}, "with Adam where"),
    ],
)
def test_what_has_no_rate_to_match_is_refused(config, message):
    with pytest.raises(optzero.ConfigError, match=message):
        optzero.Spec(**config)


def test_the_key_is_written_back_as_it_was_given():
    spec = optzero.Spec(preset="lars", lr_like=SGD)
    assert spec.keywords["lr_like"] == SGD
    assert optzero.Spec(**spec.keywords) == spec != optzero.Spec(preset="lars")
