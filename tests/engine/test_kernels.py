"""What holds for the kernels of a CPU and of a GPU alike, against the eager path and torch."""

import copy
import math
import os
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.nn import functional

import optzero
from optzero.core.kinds import Pointwise, Proximal
from optzero.engine.fused.codegen import formulas
from optzero.engine.fused.compiled import Call
from optzero.testing.problem import Run
from tests.engine.kernel_runs import advance, misaligned, start, trained, transposed

pytestmark = pytest.mark.slow


@contextmanager
def on_this_cpu(compiles=True):
    launches, run = [], Call.run

    def noted(call, numbers, arguments):
        launches.append(SimpleNamespace(table=np.stack([call._grid.first, call._grid.sizes], 1)))
        return run(call, numbers, arguments)

    with patch.object(Call, "run", noted):
        yield launches


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.xdist_group("gpu"))])
def device(request):
    """A block in which kernels are those of this device. It gives a list of their launches."""
    if request.param == "cpu":
        return on_this_cpu
    if not (find_spec("triton") or os.environ.get("OPTZERO_TEST_TRITON")):
        pytest.skip("needs Triton: run scripts/test-torch newest")
    from scripts.benchmarks.pretended_gpu import pretended

    return pretended


NODES = [
    node
    for name, node in optzero.registry.items()
    if issubclass(node, Pointwise | Proximal) and name == node.__name__
    if node.__module__.startswith("optzero.")
]


@pytest.mark.parametrize("node", NODES, ids=lambda node: node.__name__)
def test_every_pointwise_node_has_a_kernel(node, device):
    with device(compiles=False) as launches:
        ours = Run.of(optzero.Spec.load(node.example, compile=True)).advance(3)
    eager = Run.of(optzero.Spec.load(node.example, compile=False)).advance(3)
    assert launches
    torch.testing.assert_close(ours.point, eager.point, rtol=1e-9, atol=1e-9)


SPECIAL = [0.0, -0.0, 0.3, -0.7, 1.0, 2.5, -3.5, 1e-30, math.inf, -math.inf, math.nan]
UNARY = formulas.UNARY + " abs neg sign sgn round rsqrt sqrt reciprocal relu sigmoid nan_to_num"
UNARY += " signbit"
BINARY = formulas.BINARY + " remainder pow div fmax fmin maximum minimum eq ne lt le gt ge"
OPERATIONS = [
    *(lambda a, b, name=name: getattr(a, name)() for name in UNARY.split()),
    *(getattr(torch, name) for name in BINARY.split()),
    *(getattr(torch, f"logical_{name}") for name in ("and", "or", "xor")),
    *(lambda a, b, power=power: a**power for power in (1, 2, 3, 0.5, -0.5, -1, -1.5)),
    lambda a, b: a.isnan() | ~b.isinf() & a.isfinite(),
    lambda a, b: (a > 0) + (b > 0),
    lambda a, b: (a > 0) > (b > 0),
    lambda a, b: 2**a + (1 - b),
    lambda a, b: a.clamp(-1, 2) + b.clamp(min=0) + a.clamp(max=b),
    lambda a, b: a.lerp(b, 0.25) + a.lerp(b, b.sigmoid()),
    lambda a, b: a.addcdiv(a, b, value=2).addcmul(a, b, value=3).sub(b, alpha=0.5),
    lambda a, b: a.masked_fill(b < 0, 2).where(a != b, torch.full_like(a, 7)),
    lambda a, b: a * torch.tensor(0.25) + b.where(a > 0, torch.tensor(3.0, device=a.device)),
    lambda a, b: torch.maximum(own := a.clone(), b, out=own).add_(own),
    lambda a, b: a // b + a.div(b, rounding_mode="floor"),
    lambda a, b: a.div(b, rounding_mode="trunc"),
    # These have no formula of their own, and torch breaks them into those that do.
    lambda a, b: functional.softplus(a) + functional.softshrink(b) + functional.silu(a),
    lambda a, b: torch.logaddexp(a, b),
    lambda a, b: torch.xlogy(a, b),
    lambda a, b: torch.heaviside(a, b) + functional.hardtanh(a) + b.frac(),
    lambda a, b: a.bfloat16().float() + b.half() + a.double().float(),
    lambda a, b: ((a.nan_to_num(0, 9, -9).int() << 3 ^ 5) >> 1).to(torch.int8),
]


def test_each_operation_gives_what_torch_does_on_infinities_zeros_and_nan(device):
    class All(Pointwise):
        def declare(self, shape):
            return {f"s{index}": optzero.authoring.zeros for index, _ in enumerate(OPERATIONS)}

        def apply(self, update, state):
            for index, operation in enumerate(OPERATIONS):
                getattr(state, f"s{index}").copy_(operation(update, state.param))
            return update

    a, b = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).T.contiguous()
    param = b.clone().requires_grad_()
    param.grad = a
    with device():
        optimizer = optzero.build([param], chain=[All()], lr=0.1, compile=True)
        optimizer.step()
    found = {key.rpartition(".s")[2]: value for key, value in optimizer.state[param].items()}
    for index, operation in enumerate(OPERATIONS):
        expected = operation(a, b).float()
        torch.testing.assert_close(found[str(index)], expected, equal_nan=True, msg=f"{index}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_groups_step_counts_and_layouts_share_one_launch_and_give_torchs_result(dtype, device):
    def run(make):
        params = start(dtype, [(64, 64), (40, 70), (4099,), (3,), (50, 50)])
        params[1] = transposed(params[1].detach()).requires_grad_()
        params[2] = misaligned(params[2].detach()).requires_grad_()
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.1, "betas": (0.5, 0.6)}]
        optimizer = make(groups)
        for steps, place in ([0, 1], torch.clone), ([2], misaligned), ([3], transposed):
            result = advance(params, optimizer, steps, lambda step, index: step == index, place)
        return result

    with device() as launches:
        ours = run(partial(optzero.build, preset="adamw", compile=True))
    assert [len(own.table) for own in launches[-4:]] == [4] * 4 and len(launches) <= 5
    tolerance = 100 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours, run(torch.optim.AdamW), rtol=0, atol=tolerance)


CHAINS = {
    "norms": ["Adam", {"ClipNorm": {"max_norm": 1, "tensorwise": True}}, {"ClipNorm": 0.5}],
    "largest": [
        {"Normalize": {"ord": math.inf, "tensorwise": True}},
        {"Normalize": {"ord": "mad"}},
    ],
    "ring": [{"Averaging": 3}],
    "outputs": ["NAG", {"Split": {"match": {"min_ndim": 2}, "then": "Orthogonalize"}}, "Cautious"],
}


@pytest.mark.parametrize("name", CHAINS)
def test_changing_gradients_give_the_eager_steps_and_resume_exactly(name, device):
    def idle(step, index):
        return step % 3 == index

    config = {"chain": CHAINS[name], "lr": 0.1}
    with device():
        params = start(torch.float64)
        optimizer = optzero.build(params, config, compile=True)
        advance(params, optimizer, range(2), idle)
        twins = copy.deepcopy(params)
        resumed = optzero.build(twins, config, compile=True)
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        ours = advance(params, optimizer, range(2, 4), idle)
        assert torch.equal(advance(twins, resumed, range(2, 4), idle, misaligned), ours)
    params = start(torch.float64)
    torch.testing.assert_close(ours, advance(params, optzero.build(params, config), range(4), idle))


def test_a_monitor_sees_what_it_does_on_the_eager_path(device):
    def metrics(**options):
        params = start(torch.float64)
        optimizer = optzero.build(params, preset="lamb", monitor=1, **options)
        advance(params, optimizer, range(2))
        return dict(optimizer.monitor().metrics)

    with device(compiles=False) as launches:
        ours = metrics(compile=True)
    norms = {name: value for name, value in metrics().items() if "norm" in name}
    assert launches and norms and {name: ours[name] for name in norms} == pytest.approx(norms)


SPARSE = {
    "float32": (torch.float32, {}),
    "compensated": (torch.bfloat16, {}),
    "stochastic": (torch.bfloat16, {"rounding": "stochastic", "state_dtype": "bfloat16"}),
}


@pytest.mark.parametrize("layout", [torch.clone, transposed], ids=["rows", "columns"])
@pytest.mark.parametrize("name", SPARSE)
def test_sparse_gradients_move_only_their_rows(name, layout, device):
    dtype, config = SPARSE[name]

    def run(make):
        table, bias = start(dtype, [(300, 70), (70,)])
        table = layout(table.detach()).requires_grad_()
        optimizer = make([table, bias])
        for rows in ([299, 7, 7], [], [0, 7]):
            table.grad = bias.grad = None
            found = functional.embedding(torch.tensor(rows).long(), table, sparse=True)
            (found + bias.detach()).square().sum().backward()
            bias.grad = torch.ones_like(bias)
            optimizer.step()
        return table

    build = partial(optzero.build, preset="sparse_adam", lr=0.1, **config)
    with device(compiles=False) as launches:
        ours = run(partial(build, compile=True))
    assert launches[-1].table[:, 1].tolist() == [70] * (2 if layout is torch.clone else 1)
    torch.testing.assert_close(ours, run(partial(build, compile=False)), rtol=0, atol=1e-6)
    assert (ours != start(dtype, [(300, 70)])[0]).any(1).nonzero()[:, 0].tolist() == [0, 7, 299]


def test_a_trial_point_of_16_bit_weights_is_that_of_the_eager_path(device):
    def points(**options):
        params, seen = start(torch.bfloat16), []
        optimizer = optzero.build(params, chain=[{"SAM": 1.0}], lr=0.01, **options)

        def closure():
            seen.append(torch.cat([param.detach().flatten() for param in params]))
            return sum(param.float().square().sum() for param in params)

        for _ in range(3):
            optimizer.step(closure)
        return torch.stack(seen)

    with device(compiles=False) as launches:
        ours = points(compile=True)
    assert len(launches) >= 3 * 2 and not torch.equal(ours[0], ours[1])
    assert torch.equal(ours, points(compile=False))


def test_an_operation_without_a_formula_is_named_and_other_chains_still_compile(device):
    class Gamma(Pointwise):
        def apply(self, update, state):
            return update.abs().add(1).digamma()

    config = {"chain": [Gamma()], "lr": 0.1}
    with device(compiles=False) as launches:
        with pytest.warns(optzero.CompileWarning, match=r"Gamma.*digamma"):
            ours = trained(config, compile=True)
        assert not launches
        trained({"preset": "sgd"}, compile=True)
    assert launches and torch.equal(ours, trained(config))


def test_a_tensor_that_wraps_its_values_runs_eagerly(device):
    class Wrapper(torch.Tensor):
        pass

    [param] = start(shapes=[(5,)])
    expected = param.detach() - 0.5
    param.grad = torch.ones(5).as_subclass(Wrapper)
    with device(compiles=False) as launches:
        optzero.build([param], chain=[], lr=0.5, compile=True).step()
    assert not launches and torch.equal(param, expected)


def test_a_monitor_measures_by_kernel_and_changes_no_step(device):
    config = {"preset": "adamw", "prepend": [{"ClipNorm": 1.0}], "lr": 0.1, "compile": True}
    with device() as launches:
        plain, params = trained(config), start()
        optimizer = optzero.build(params, config, monitor=3)
        advance(params, optimizer, range(2))
        before, earlier = params[0].detach().clone(), len(launches)
        assert torch.equal(advance(params, optimizer, [2]), plain)
    assert len(launches) - earlier == 3  # The clip's norm, the monitor's sums, and the step.
    metrics, ratio = optimizer.monitor().metrics, (params[0] - before).norm() / before.norm()
    assert metrics["update_ratio/parameter 0"] == pytest.approx(ratio.item(), rel=1e-4)
    assert metrics["ClipNorm/acted"] == 1


def test_a_gradient_of_zeros_that_has_no_memory_runs_eagerly(device):
    [param] = start(shapes=[(5,)])
    expected = param.detach() * 0.5
    [param.grad] = torch.autograd.grad(param.sgn().sum(), param)
    assert param.grad.data_ptr() == 0
    with device(compiles=False):
        optzero.build([param], chain=["WeightDecay"], lr=0.5, weight_decay=1, compile=True).step()
    assert torch.equal(param, expected)
