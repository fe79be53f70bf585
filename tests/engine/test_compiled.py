"""The compiled path gives what the eager one does, and never compiles twice."""

import copy
import io
import warnings
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import optzero
from optzero.core.kinds import Pointwise
from optzero.engine.fused import blocks, kernels
from optzero.engine.fused.codegen import formulas
from optzero.testing import check_config

pytestmark = pytest.mark.slow

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
SHAPES = [(200, 700), (33, 7), (5,), (), (0, 2), (150, 130)]


def make(device, dtype=torch.float32, **config):
    torch.manual_seed(0)
    params = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in SHAPES]
    return params, optzero.build(params, **config)


def advance(params, optimizer, steps, idle=()):
    for step in steps:
        torch.manual_seed(step)
        for index, param in enumerate(params):
            grad = torch.randn(param.shape).to(param)
            param.grad = None if index in idle else grad
        optimizer.step()
    return torch.cat([param.detach().flatten().double() for param in params])


CHAINS = {
    "adamw": {"preset": "adamw"},
    "measures": {
        "lr": 0.01,
        "weight_decay": 0.1,
        "chain": [{"ClipNorm": 1.0}, "Adam", {"Cautious": {"normalize": True}}, "WeightDecay"],
    },
    "tensorwise": {"preset": "lamb"},
    "sorting": {"lr": 0.01, "chain": [{"MedianAveraging": 3}]},
    "operands": {"lr": 0.01, "chain": [{"Sum": [["Lion"], [{"Averaging": 3}], 0.1]}]},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CHAINS)
def test_kernels_agree_with_eager_and_resume_exactly(name, device):
    with warnings.catch_warnings():
        warnings.simplefilter("error", optzero.ChainWarning)
        params, optimizer = make(device, **CHAINS[name], compile=True)
        advance(params, optimizer, range(3))
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    twins = copy.deepcopy(params)
    resumed = optzero.build(twins, **CHAINS[name], compile=True)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    result = advance(params, optimizer, range(3, 6))
    assert torch.equal(advance(twins, resumed, range(3, 6)), result)
    eager = advance(*make(device, **CHAINS[name], compile=False), range(6))
    # A sign taken of a sum that rounds to either side of zero may flip in a rare element.
    assert ((result - eager).abs() > 1e-5).sum() <= 2


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_bfloat16_keeps_small_updates(device):
    param = torch.ones(1000, dtype=torch.bfloat16, device=device, requires_grad=True)
    optimizer = optzero.build(
        [param], chain=["WeightDecay"], lr=1e-3, weight_decay=0.1, compile=True
    )
    param.grad = torch.zeros_like(param)
    for _ in range(1000):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx((1 - 1e-4) ** 1000, abs=2**-9)


def test_schedules_counts_and_absent_gradients_never_recompile(monkeypatch):
    monkeypatch.setattr(kernels, "compiled", {})
    params, optimizer = make("cpu", preset="adamw", compile=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
    for step in range(10):
        advance(params, optimizer, [step], idle=[step % 4, step % 3])
        scheduler.step()
    advance(*make("cpu", preset="adamw", betas=[0.5, 0.6], eps=1.0, compile=True), [0])
    assert len(kernels.compiled) == 1


@pytest.mark.parametrize("name", ["adamw", "measures", "operands"])
def test_promises_hold_when_compiled(name):
    check_config(CHAINS[name] | {"compile": True})


def without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")


def with_a_compiler_that_fails(monkeypatch):
    monkeypatch.setenv("CXX", "c++ --no-such-option")


def without_a_tracer(monkeypatch):
    monkeypatch.delattr("torch.fx.experimental.proxy_tensor.make_fx")


def with_a_wrong_formula(monkeypatch):
    monkeypatch.setitem(formulas.FORMULAS, "mul", "{self} * {other} * 1.01")


@pytest.mark.parametrize(
    "damage",
    [without_a_compiler, with_a_compiler_that_fails, without_a_tracer, with_a_wrong_formula],
)
def test_any_failure_falls_back_after_one_warning_with_the_state_untouched(damage, monkeypatch):
    monkeypatch.setattr(kernels, "compiled", {})
    monkeypatch.setattr(kernels, "_broken_devices", set())
    damage(monkeypatch)
    with pytest.warns(optzero.CompileWarning, match="runs eagerly") as caught:
        result = advance(*make("cpu", preset="lamb", compile=True), range(2))
    assert [w.category for w in caught].count(optzero.CompileWarning) == 1
    eager = advance(*make("cpu", preset="lamb", compile=False), range(2))
    torch.testing.assert_close(result, eager, rtol=0, atol=1e-6)  # Its sums are in another order.


def test_a_large_model_compiles_by_default_and_equals_torch(monkeypatch):
    monkeypatch.setattr(kernels, "compiled", {})
    ours, theirs = (torch.ones(1024, 1024, requires_grad=True) for _ in range(2))
    ours.grad = theirs.grad = torch.randn(1024, 1024)
    optzero.build([ours], preset="adamw").step()
    torch.optim.AdamW([theirs]).step()
    assert kernels.compiled and all(kernels.compiled.values())
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_drops_the_rounding_error_of_an_overwritten_weight(device):
    param = torch.randn(1000, device=device).bfloat16().requires_grad_()
    config = {"chain": ["WeightDecay"], "lr": 1e-3, "weight_decay": 0.1, "compile": True}
    optimizer = optzero.build([param], config)
    param.grad = torch.randn_like(param)
    optimizer.step()
    param.data.zero_()
    param.grad.fill_(1e-6)
    optimizer.step()
    assert torch.equal(param, (-1e-3 * param.grad.float()).bfloat16())


def test_a_node_that_cannot_be_traced_is_named_and_still_right():
    class Branches(Pointwise):
        factor: float = 2.0

        def apply(self, update, state):
            return update * self.factor if self.factor > 1 else update

    with pytest.warns(optzero.ChainWarning, match=r"\[Branches, LR\] cannot be compiled"):
        result = advance(*make("cpu", chain=[Branches()], lr=0.1, compile=True), range(2))
    assert torch.equal(result, advance(*make("cpu", chain=[], lr=0.2), range(2)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_pointwise_step_reads_no_value(device, compiled):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func is not torch.ops.aten._local_scalar_dense.default
            return func(*args, **(kwargs or {}))

    params, optimizer = make(device, **CHAINS["measures"], compile=compiled)
    advance(params, optimizer, [0])
    with Reads():
        with pytest.raises(AssertionError):
            params[0].sum().item()
        optimizer.step()
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("tensorwise", [False, True])
def test_tiles_and_buckets_change_nothing(tensorwise, monkeypatch):
    config = {
        "lr": 0.01,
        "chain": ["Adam", {"ClipNorm": {"max_norm": 1, "tensorwise": tensorwise}}],
    }
    expected = advance(*make("cpu", torch.float64, **config), range(3))
    for sizes in (blocks.Sizes(0, 0, 10**4), blocks.Sizes(10**6, 10**6, 10**6)):
        monkeypatch.setattr(blocks, "CPU", sizes)
        torch.testing.assert_close(
            advance(*make("cpu", torch.float64, **config), range(3)), expected
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_kernel_converts_16_bit_floats_as_torch_does(dtype):
    class Converts(Pointwise):
        slots = {"wide": optzero.authoring.zeros, "narrow": optzero.authoring.zeros}

        def apply(self, update, state):
            state.wide, state.narrow = state.param, update.to(dtype)
            return update

    # Every value of the dtype; and each midpoint between two, with the floats on either side of it.
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    middles = (values.double() + values.double().roll(1)).div(2).float()
    edges = torch.tensor([65519.99, 65520, 1e5, 3.4e38, 2.0**-25, 1e-40])
    sides = [middles.nextafter(middles * side) for side in (0, 1, 2)]
    wide = torch.cat([*sides, values.float(), edges, -edges])
    params = [values.clone().requires_grad_(), torch.zeros_like(wide, requires_grad=True)]
    params[0].grad, params[1].grad = torch.zeros_like(values), wide
    optimizer = optzero.build(params, chain=[Converts()], lr=0.1, compile=True)
    optimizer.step()
    same = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    same(optimizer.state[params[0]]["0.Converts.wide"], values.float())
    same(optimizer.state[params[1]]["0.Converts.narrow"], wide.to(dtype).float())


@pytest.mark.parametrize("name", ["measures", "tensorwise"])
def test_the_number_of_threads_changes_no_bit(name):
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(advance(*make("cpu", **CHAINS[name], compile=True), range(2)))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_a_long_sum_keeps_its_digits():
    param = torch.zeros(2**24, requires_grad=True)
    param.grad = torch.full_like(param, 0.1)
    optzero.build([param], chain=[{"Normalize": {"tensorwise": True}}], lr=1).step()
    assert param[-1].item() == pytest.approx(-(2**-12), rel=5e-7)


@pytest.mark.parametrize("preset", ["adopt", "adan", "mars"])
def test_the_check_of_a_kernel_allows_for_codes_near_zero(preset):
    ours, eager = (
        advance(*make("cpu", preset=preset, state_dtype="int8", compile=compiled), range(3))
        for compiled in (True, False)
    )
    assert ((ours - eager).abs() > 1e-5).float().mean() < 1e-3
