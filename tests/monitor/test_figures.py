"""What a monitor measures, and that it changes nothing."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import optzero
from optzero import nodes as n
from tests.monitor.runs import copies, figures, loss_at, network, train

BOX = {"Box": {"lower": -0.2, "upper": 0.2}}
CONFIGS = {
    **{name: {"preset": name} for name in ("adamw", "muon", "soap", "prodigy", "lamb", "sam")},
    **{name: {"preset": name} for name in ("schedule_free_adamw", "lbfgs", "psgd_kron")},
    "clipped": {"preset": "adamw", "prepend": [{"ClipNorm": 0.1}]},
    "matched": {"preset": "muon", "lr_like": "adamw"},
    "fused box": {"preset": "adamw", "append": [BOX]},
    "routed box": {
        "chain": ["Adam", {"Split": {"match": {"min_ndim": 2}, "then": BOX}}],
        "lr": 0.1,
    },
    "8 bits": {"preset": "adamw_8bit"},
}


def stepped(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        optimizer.step(lambda: loss_at(model, step))  # noqa: B023


def assert_reports(metrics, expected, rel=1e-6):
    assert {key: metrics.get(key) for key in expected} == pytest.approx(expected, rel=rel)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_figures_are_those_of_the_weights_and_the_steps_are_unchanged(name):
    model, twin = network(), network()
    optimizer = optzero.build(model.parameters(), CONFIGS[name], monitor=2)
    plain = optzero.build(twin.parameters(), CONFIGS[name])
    stepped(model, optimizer, [1, 2, 3])
    stepped(twin, plain, [1, 2, 3, 4])
    before = copies(model)
    grads = dict(
        zip(before, torch.autograd.grad(loss_at(model, 4), model.parameters()), strict=True)
    )
    stepped(model, optimizer, [4])
    assert optimizer.monitor().step == 4
    assert_reports(optimizer.monitor().metrics, figures(before, copies(model), grads))
    torch.testing.assert_close(copies(model), copies(twin), rtol=0, atol=0)
    assert optimizer.evaluations == plain.evaluations
    ours, theirs = optimizer.state_dict(), plain.state_dict()
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)
    assert ours["param_groups"] == theirs["param_groups"]


@pytest.mark.parametrize(
    ("dtype", "config"),
    [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"rounding": "stochastic", "state_dtype": "bfloat16"}),
        pytest.param(torch.float32, {"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_large_tensors_take_the_same_steps_under_kernels_and_rounding(dtype, config):
    model, twin = network(dtype, 400), network(dtype, 400)
    optimizer = optzero.build(model, preset="sgd", momentum=0.5, lr=0.01, monitor=1, **config)
    train(twin, optzero.build(twin, preset="sgd", momentum=0.5, lr=0.01, **config), [1, 2, 3])
    weight, start = model[2].weight, model[2].weight.double().norm().item()
    train(model, optimizer, [1])
    norm = weight.grad.double().norm().item()
    expected = {"grad_norm/2.weight": norm, "update_ratio/2.weight": 0.01 * norm / start}
    assert_reports(optimizer.monitor().metrics, expected, rel=1e-4)
    train(model, optimizer, [2, 3])
    torch.testing.assert_close(copies(model), copies(twin), rtol=0, atol=0)


@pytest.mark.slow
def test_a_kernel_measures_a_clip_a_constraint_and_an_overflow():
    weight = nn.Parameter(torch.zeros(400, 400))
    chain = [{"ClipValue": 1e25}, "Sign", {"Box": {"lower": -0.125, "upper": 1}}]
    optimizer = optzero.build([weight], chain=chain, lr=0.5, compile=True, monitor=1)
    weight.grad = torch.full_like(weight, 1e30)
    optimizer.step()
    expected = {"0.ClipValue/norm": 400 * 1e25, "ClipValue/acted": 1, "update_norm": 400 * 0.125}
    assert_reports(optimizer.monitor().metrics, expected)
    assert optimizer.monitor().first_nan is None


def test_a_measured_step_makes_no_tensor_of_a_large_weights_size():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if (
                isinstance(result, torch.Tensor)
                and result.untyped_storage().data_ptr() not in known
            ):
                self.size = max(self.size, result.numel())
            return result

    threads, weight = torch.get_num_threads(), nn.Parameter(torch.ones(2048, 1024).bfloat16())
    weight.grad = torch.ones_like(weight)
    optimizer = optzero.build([weight], preset="adamw", monitor=2, compile=False)
    torch.set_num_threads(1)  # Tiles grow with the threads.
    try:
        optimizer.step()
        tensors = weight, weight.grad, *optimizer.state[weight].values()
        known = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        with Largest() as largest:
            optimizer.step()
    finally:
        torch.set_num_threads(threads)
    assert optimizer.monitor().metrics["grad_norm"] == pytest.approx(weight.numel() ** 0.5)
    assert 0 < largest.size <= weight.numel() // 16


def test_each_node_has_its_norm_and_its_time():
    model = nn.Linear(2, 1)
    optimizer = optzero.Modular(model, n.Negate(), n.Sqrt(), lr=0.5)
    monitor = optimizer.monitor()
    model.weight.grad, model.bias.grad = torch.tensor([[-9.0, 0.0]]), torch.tensor([-16.0])
    optimizer.step()
    assert monitor.metrics["1.Sqrt/norm"] == 5 and monitor.metrics["2.LR/norm"] == 2.5
    assert monitor.metrics["1.Sqrt/seconds"] > 0 and monitor.first_nan is None


def test_a_parameter_without_a_gradient_stands_still_and_a_frozen_one_is_left_out():
    model = network()
    model[0].requires_grad_(False)
    optimizer = optzero.build(model, preset="adamw", monitor=1)
    train(model, optimizer, [1])
    before = copies(model)
    train(model, optimizer, [2], lambda _: setattr(model[2].weight, "grad", None))
    expected = figures(before, copies(model), {k: p.grad for k, p in model.named_parameters()})
    assert expected["update_ratio/2.weight"] == 0
    expected = {key: value for key, value in expected.items() if "/0." not in key}
    assert optimizer.monitor().take() == pytest.approx(expected)


def test_sparse_rows_are_measured_as_they_are():
    table = nn.Embedding(5000, 8, sparse=True).double()
    optimizer, before = optzero.build(table, preset="sparse_adam", monitor=1), copies(table)
    table(torch.tensor([3, 3, 70])).square().sum().backward()
    optimizer.step()
    expected = figures(before, copies(table), {"weight": table.weight.grad.to_dense()})
    assert_reports(optimizer.monitor().metrics, expected)


def test_with_accumulation_it_counts_updates_and_shows_their_gradient():
    model = network()
    optimizer = optzero.build(model, chain=[{"GradientAccumulation": 3}], lr=0.1, monitor=2)
    train(model, optimizer, [1, 2, 3, 4, 5])
    assert optimizer.monitor().take() == {}
    before = copies(model)
    train(model, optimizer, [6])
    after = copies(model)
    grads = {name: (before[name] - after[name]) / 0.1 for name in before}
    assert optimizer.monitor().step == 2
    assert_reports(optimizer.monitor().take(), figures(before, after, grads))


@pytest.mark.parametrize(
    "clip", [{"ClipNorm": 1.0}, {"ClipValue": 1.0}, {"AdaptiveGradientClipping": 1.0}]
)
def test_a_clip_and_a_guard_report_how_often_they_acted(clip):
    weight = nn.Parameter(torch.ones(2, 2))
    optimizer = optzero.build([weight], chain=["SkipNonFinite", clip], lr=1e-3, monitor=2)
    with pytest.warns(optzero.ChainWarning):
        for size in [0.1, 9, torch.nan, 0.1, 9, 0.1, 0.1, 0.1]:
            weight.grad = torch.full((2, 2), size).float()
            optimizer.step()
    expected = {f"{next(iter(clip))}/acted": 1 / 4, "SkipNonFinite/acted": 1 / 8}
    assert_reports(optimizer.monitor().take(), expected | {"SkipNonFinite/skipped": 1})


def test_prodigy_reports_its_rate_and_lr_like_its_factor():
    model = network()
    optimizer = optzero.build(model, preset="prodigy", monitor=5)
    train(model, optimizer, range(1, 6))
    assert optimizer.monitor().metrics["Prodigy/d"] == optimizer.node("Prodigy").d > 1e-6
    # SGD's first step is the gradient, and that of AdamW is its sign.
    optimizer = optzero.build(model, preset="sgd", momentum=0, lr_like="adamw", monitor=1)
    train(model, optimizer, [1], lambda _: [param.grad.fill_(4) for param in model.parameters()])
    assert optimizer.monitor().metrics["lr_like/factor"] == pytest.approx(1 / 4)


def test_a_large_model_gives_a_logger_tens_of_curves():
    def block():
        return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4))

    model = nn.Module()
    model.tokens = nn.Embedding(9, 4)
    model.layers = nn.ModuleList(block() for _ in range(80))
    model.head = nn.Linear(4, 9, bias=False)
    optimizer = optzero.build(model.parameters(), preset="sgd", momentum=0, lr=0.5, monitor=1)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    hidden = [part.weight for own in model.layers[10:20] for part in own[1:]]
    weights = torch.stack(hidden).norm().item()
    optimizer.step()
    logged = optimizer.monitor().take()
    assert len(logged) == 2 * (1 + 1 + 8 * 2 + 1)
    assert logged["grad_norm/head"] == 6 and logged["grad_norm/embedding"] == 6
    assert logged["update_ratio/layers.10-19.hidden"] == pytest.approx(0.5 * 320**0.5 / weights)
    assert optimizer.monitor().metrics["grad_norm/layers.79.1.weight"] == 4


def test_two_models_with_the_same_names_keep_their_own_figures():
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    first.weight.grad, second.weight.grad = torch.tensor([[3.0]]), torch.tensor([[4.0]])
    optimizer = optzero.build([first.weight, second.weight], preset="adamw", monitor=1)
    optimizer.step()
    assert_reports(optimizer.monitor().take(), {"grad_norm/weight": 3, "grad_norm/weight (2)": 4})


def test_each_reader_takes_the_figures_once_and_the_interval_can_change():
    model = network()
    optimizer = optzero.build(model, preset="adamw", monitor=3)
    taken = []
    for step in range(1, 13):
        train(model, optimizer, [step])
        taken += [step] * bool(optimizer.monitor().take())
        if step == 6:
            assert optimizer.monitor().take("another") and not optimizer.monitor().take("another")
            optimizer.monitor(5)
    monitor = optimizer.monitor(False)
    train(model, optimizer, [13, 14, 15])
    assert taken == [3, 6, 10] and monitor.step == 10
    with pytest.raises(optzero.ConfigError, match="a number of steps"):
        optimizer.monitor("100")


def test_the_history_spans_a_long_run_evenly():
    weight = nn.Parameter(torch.ones(1))
    weight.grad, optimizer = torch.ones(1), optzero.build([weight], chain=[], lr=1e-4, monitor=1)
    for _ in range(502):
        optimizer.step()
    assert [reading.step for reading in optimizer.monitor().history] == [*range(1, 502, 4), 502]


@pytest.mark.parametrize(("then", "now"), [(None, 7), (7, None)])
def test_a_checkpoint_does_not_decide_whether_a_run_is_monitored(then, now, recwarn):
    model = network()
    saved = optzero.build(model.parameters(), preset="adamw", monitor=then)
    train(model, saved, [1])
    optimizer = optzero.build(model.parameters(), preset="adamw", monitor=now)
    optimizer.load_state_dict(saved.state_dict())
    assert optimizer.spec == saved.spec and optimizer.spec.to_dict().get("monitor") == now
    assert copy.deepcopy(optimizer).monitor().every == (now or 1) and not recwarn


def test_a_monitored_optimizer_is_freed_at_once():
    model = network()
    optimizer = optzero.build(model, preset="adamw", monitor=1)
    gc.disable()
    try:
        train(model, optimizer, [1, 2])
        state = weakref.ref(optimizer.state[model[0].weight]["0.Adam.mean"])
        del optimizer
        assert state() is None
    finally:
        gc.enable()
