"""Whatever a host does to weights, state and groups between steps has an effect or is refused."""

import copy
import inspect
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import optzero
from optzero.engine.state import floats
from optzero.testing.problem import Run, start
from tests.model.mixture import Mixture

pytestmark = pytest.mark.filterwarnings("error::optzero.ChainWarning")


def step(optimizer, seed=0, scale=1.0):
    torch.manual_seed(seed)
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = (torch.randn(param.shape) * scale).to(param.dtype)
    optimizer.step()


def weight(*shape, dtype=torch.float32):
    return nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype))


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "write",
    [
        lambda p: p.detach().zero_(),
        lambda p: p.data.copy_(p.data.flip(0)),
        lambda p: p.data.mul_(0.37),
        lambda p: setattr(p, "data", p.data / 64),
    ],
)
def test_an_old_rounding_error_moves_no_weight(write, dtype, state_dtype):
    param = weight(1000, dtype=dtype)
    optimizer = optzero.build([param], preset="sgd", state_dtype=state_dtype)
    for seed in range(20):
        step(optimizer, seed)
    write(param)
    written = param.detach().clone()
    step(optimizer, scale=0)
    assert torch.equal(param, written)


def test_weights_that_are_put_back_after_a_blow_up_take_only_their_own_step():
    model = nn.Linear(30, 30).bfloat16()
    good, optimizer = copy.deepcopy(model.state_dict()), optzero.build(model, preset="sgd")
    step(optimizer, scale=1e6)
    model.load_state_dict(good)
    step(optimizer, scale=1e-9)
    torch.testing.assert_close(model.state_dict(), good, rtol=0, atol=0)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_small_steps_still_add_up_through_ties(state_dtype):
    param = nn.Parameter(torch.tensor([1.0, 1 + 2**-7], dtype=torch.bfloat16))
    optimizer = optzero.build([param], chain=[], lr=2**-12, state_dtype=state_dtype)
    param.grad = -torch.ones_like(param)
    for _ in range(256):
        optimizer.step()
    assert param.tolist() == [1 + 2**-4, 1 + 2**-7 + 2**-4]


@pytest.mark.parametrize("in_closure", [False, True])
@pytest.mark.parametrize("preset", ["adamw", "soap", "shampoo"])
@pytest.mark.parametrize("edit", [lambda x: x[:10], lambda x: x.view(-1, 4), lambda x: x.T])
def test_a_reshaped_weight_starts_afresh(edit, preset, in_closure):
    param = weight(300, 8)
    optimizer = optzero.build([param], preset=preset)
    step(optimizer)
    twin = nn.Parameter(edit(param.data).clone())
    fresh = optzero.build([twin], preset=preset)
    step(fresh)

    def reshape():
        param.data, param.grad = edit(param.data), twin.grad.clone()

    with pytest.warns(optzero.StateWarning, match=r"had shape \(300, 8\)") as caught:
        optimizer.step(reshape if in_closure else reshape())
    step(optimizer, 1), step(fresh, 1)
    assert len(caught) == 1
    torch.testing.assert_close(param, twin)


def test_a_gradient_of_the_old_shape_is_refused():
    param = weight(300, 8)
    optimizer = optzero.build([param], chain=[], lr=1)
    step(optimizer)
    param.grad.data = param.grad.data[:10]
    with pytest.raises(RuntimeError, match=r"\(300, 8\), and its gradient \(10, 8\)"):
        optimizer.step()


def test_a_weight_whose_memory_is_freed_is_refused():
    param = weight(300, 8)
    optimizer = optzero.build([param], preset="adamw")
    step(optimizer)
    param.untyped_storage().resize_(0)
    try:
        with pytest.raises(RuntimeError, match="memory has been freed"):
            optimizer.step()
    finally:
        param.data = torch.empty(0)  # Or printing it would crash.


@pytest.mark.parametrize("others", [0, 5])
def test_a_weight_that_is_transposed_in_place_follows_torch(others):
    results = []
    for make in (optzero.Spec(preset="sgd"), torch.optim.SGD):
        params = [weight(4, 4) for _ in range(1 + others)]
        optimizer = make(params, lr=0.1, momentum=0.9)
        step(optimizer)
        params[0].data = params[0].data.t()
        step(optimizer, 1)
        results.append(params)
    torch.testing.assert_close(*results)


def test_state_under_torchs_names_is_refused_with_ours():
    param = weight(3)
    optimizer = optzero.build([param], preset="adamw")
    optimizer.state[param]["exp_avg"] = torch.zeros(3)
    with pytest.raises(ValueError, match="exp_avg.*0.Adam.mean"):
        step(optimizer)
    optimizer.state[param]["0.Adam.maen"] = torch.zeros(3)
    with pytest.warns(optzero.StateWarning, match="Did you mean 0.Adam.mean"):
        step(optimizer)
    step(optimizer)


def test_a_field_is_set_through_the_group_as_the_error_says():
    param = nn.Parameter(torch.zeros(9))
    optimizer = optzero.build([param], chain=[{"ClipNorm": 1.0}], lr=1)
    with pytest.raises(AttributeError, match="""\\["nodes"\\] = {'ClipNorm': {'max_norm': 0.1}}"""):
        optimizer.node("ClipNorm").max_norm = 0.1
    group = optimizer.param_groups[0]
    group["nodes"] = {"ClipNorm": {"max_norm": 0.1}}
    for limit in (0.1, 0.2):
        group["nodes"]["ClipNorm"]["max_norm"] = limit
        param.data.zero_()
        step(optimizer)
        assert param.norm().item() == pytest.approx(limit, rel=1e-4)
    group["nodes"] = {"ClipNrom": {"max_norm": 1}}
    with pytest.raises(optzero.ConfigError, match="Did you mean ClipNorm"):
        step(optimizer)


def test_other_keys_that_are_written_into_a_group_are_not_ignored():
    optimizer = optzero.build([weight(3)], chain=[{"ClipNorm": 1.0}], lr=1)
    group = optimizer.param_groups[0]
    for key, message in [("max_norm", "'nodes'"), ("momentum", "no node")]:
        group[key] = 0.5
        with pytest.warns(optzero.LintWarning, match=message):
            step(optimizer)
    group["maximize"] = True
    with pytest.raises(optzero.ConfigError, match="maximize"):
        step(optimizer)


def test_the_step_after_an_interruption_at_any_call_works():
    def interrupt_at(count):
        def trace(frame, event, _):
            nonlocal count
            if frame.f_code.co_flags & inspect.CO_GENERATOR:
                return  # Python swallows what is raised while it closes one.
            count -= frame.f_globals.get("__name__", "").startswith("optzero")
            if count == 0:
                raise KeyboardInterrupt

        return trace

    for count in range(1, 1000):
        params = [weight(3), weight(2, 2)]
        optimizer = optzero.build(params, chain=[{"ClipNorm": 1.0}, "Adam"], lr=0.1)
        optimizer.param_groups[0]["betas"] = (0.5, 0.6)
        params[0].grad, params[1].grad = torch.ones(3), torch.ones(2, 2)
        tracer = sys.gettrace()
        try:
            with torch.enable_grad():
                sys.settrace(interrupt_at(count))
                optimizer.step()
            break
        except KeyboardInterrupt:
            before = params[0].detach().clone()
        finally:
            sys.settrace(tracer)
        optimizer.step()
        assert 0.05 < (before - params[0]).min() < 0.2
    assert 50 < count < 999


@pytest.mark.parametrize("by_closure", [False, True])
def test_lazy_modules_train_as_under_torch(by_closure):
    rules = [{"match": {"max_ndim": 1}, "weight_decay": 0}]

    def torchs(model):
        weights = [model[0].weight, model[1].weight]
        biases = {"params": [model[0].bias, model[1].bias], "weight_decay": 0}
        return torch.optim.AdamW([{"params": weights}, biases], weight_decay=1)

    results = []
    for make in (
        lambda m: optzero.build(m.parameters(), preset="adamw", weight_decay=1, groups=rules),
        torchs,
    ):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyLinear(2))
        optimizer = make(model)
        optimizer.load_state_dict(optimizer.state_dict())

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            model(torch.ones(4, 5)).square().sum().backward()

        for _ in range(3):
            optimizer.step(closure if by_closure else closure())
        results.append(list(model.parameters()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("preset", ["adamw", "muon", "prodigy"])
def test_a_model_on_meta_trains_once_it_has_memory(preset):
    def trained(device):
        model = nn.Sequential(*(nn.Linear(3, 3, device=device) for _ in range(2)))
        optimizer = optzero.build(model.parameters(), preset=preset)
        model.to_empty(device="cpu")
        for param in model.parameters():
            nn.init.ones_(param)
        step(optimizer), step(optimizer, 1)
        return list(model.parameters())

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        torch.testing.assert_close(trained("meta"), trained("cpu"), rtol=0, atol=0)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_parameters_that_to_empty_has_left_behind_are_refused():
    model = nn.Linear(3, 3, device="meta")
    optimizer = optzero.build(model.parameters(), preset="adamw")
    model.to_empty(device="cpu")(torch.ones(3)).sum().backward()
    with pytest.raises(RuntimeError, match="Build the optimizer after it"):
        optimizer.step()


@pytest.mark.parametrize("preset", optzero.presets)
def test_no_state_is_float64_and_a_host_may_move_it_all(preset, monkeypatch):
    spec = optzero.Spec(preset=preset)
    models = [nn.ParameterList(start(dtype=torch.float32)) for _ in range(2)]
    moved, still = (Run.of(spec, list(model)).advance(2) for model in models)
    assert all(tensor.dtype != torch.float64 for tensor in moved.state().values())
    for entries in moved.optimizer.state.values():
        entries.update({key: tensor.clone() for key, tensor in entries.items()})
    monkeypatch.setattr(floats, "has_float64", lambda _: False)
    saved = moved.optimizer.state_dict()
    assert all(t.dtype != torch.float64 for own in saved["state"].values() for t in own.values())
    moved.optimizer.load_state_dict(saved)
    assert torch.equal(moved.advance(2).point, still.advance(2).point)


@pytest.mark.parametrize("preset", ["adamw", "nadam", "schedule_free_adamw", "prodigy", "soap"])
def test_a_float32_step_makes_no_float64_tensor(preset):
    class NoFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64, func
            return result

    with NoFloat64():
        optimizer = optzero.build([weight(4, 3)], preset=preset)
        step(optimizer), step(optimizer)
        with pytest.raises(AssertionError):
            torch.ones(1).double()


def test_a_float_in_the_state_can_be_read_and_written():
    param = weight(3)
    optimizer = optzero.build([param], preset="prodigy")
    step(optimizer)
    assert optimizer.node("Prodigy").d == pytest.approx(1e-6, rel=2**-23)
    assert optimizer.node("Prodigy").mean.shape == (3,)
    optimizer.state[param]["shared.0.Prodigy.d"].fill_(0.5)
    assert optimizer.node("Prodigy").d == 0.5
    optimizer.state_dict()["state"][0]["shared.0.Prodigy.r"].fill_(0.25)  # As a load in place does.
    assert optimizer.node("Prodigy").r == 0.25


def test_a_load_hook_may_edit_the_dict_in_place():
    source, target = (optzero.build([weight(3)], preset="adamw") for _ in range(2))
    saved = source.state_dict()

    def hook(_, state_dict):
        state_dict["param_groups"] = [state_dict["param_groups"][0] | {"lr": 0.25}]

    target.register_load_state_dict_pre_hook(hook)
    target.load_state_dict(saved)
    assert target.param_groups[0]["lr"] == 0.25 and saved["param_groups"][0]["lr"] == 1e-3


def test_param_names_are_kept_as_by_torch():
    model = nn.Linear(2, 2)
    rules = [{"match": {"max_ndim": 1}, "lr": 0.1}]
    optimizer = optzero.build(model.named_parameters(), preset="adamw", groups=rules)
    optimizer.load_state_dict(optzero.build(model, preset="adamw", groups=rules).state_dict())
    for groups in (optimizer.param_groups, optimizer.state_dict()["param_groups"]):
        assert [group["param_names"] for group in groups] == [["weight"], ["bias"]]
    optimizer.add_param_group({"params": weight(2, 2)})
    assert "param_names" not in optimizer.param_groups[-1]


def test_a_sparse_gradient_draws_one_warning():
    table = nn.Embedding(5, 2, sparse=True)
    optimizer = optzero.build(table, preset="adamw")
    table(torch.tensor([1])).sum().backward()
    with pytest.warns(optzero.ChainWarning, match="weight has a sparse gradient") as caught:
        optimizer.step(), optimizer.step()
    assert len(caught) == 1


def test_adding_a_group_binds_that_group_alone(monkeypatch):
    from optzero.optimizer import binding

    sizes, engine = [], binding.Engine
    params, config = [weight(3) for _ in range(6)], {"chain": ["SkipNonFinite", "Adam"], "lr": 0.1}
    optimizer = optzero.build(params[:1], config)
    monkeypatch.setattr(binding, "Engine", lambda *a: sizes.append(len(a[1])) or engine(*a))
    for param in params[1:]:
        optimizer.add_param_group({"params": param})
        assert "1.Adam.mean" in optimizer.state[param]
    step(optimizer)
    assert sizes == [1, 1, 1, 1, 1, 6]
    twins = [weight(3) for _ in range(6)]
    step(torch.optim.Adam(twins, 0.1))
    torch.testing.assert_close(params, twins)


def test_master_copies_take_the_routes_and_layouts_of_their_originals():
    model, twin = Mixture(), Mixture()
    expected, optimizer = (optzero.build(each, preset="muon") for each in (model, twin))
    for group in optimizer.param_groups:
        group["params"] = [param.detach().clone().requires_grad_() for param in group["params"]]
    step(expected), step(optimizer)
    found, wanted = ([g["params"] for g in each.param_groups] for each in (optimizer, expected))
    torch.testing.assert_close(found, wanted)
