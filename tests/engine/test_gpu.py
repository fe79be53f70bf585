"""The GPU's kernels, through the real optimizer, against the eager path and torch's optimizers.

They are compiled for an H100 and run in Triton's interpreter. `scripts/test-torch newest` makes a
missing Triton a failure.
"""

import copy
import math
import os
import re
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import optzero
from optzero.core.kinds import Pointwise, Proximal
from optzero.engine.fused import kernels
from optzero.engine.fused.gpu import driver, formulas, source
from optzero.testing.problem import Run
from tests.engine.presets import POINTWISE_PRESETS
from tests.engine.ranks import mesh, spawn, weights

if not (find_spec("triton") or os.environ.get("OPTZERO_TEST_TRITON")):
    pytest.skip("needs Triton: run scripts/test-torch newest", allow_module_level=True)

from scripts.benchmarks.launches import ROWS, counted
from scripts.benchmarks.pretended_gpu import pretended

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gpu")]

# Whole programs and a tail; a part of a block of codes; and the smallest tensors.
SHAPES = [(65, 64), (33, 7), (), (0, 2)]


def start(dtype=torch.float32, shapes=SHAPES):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def advance(params, optimizer, steps, idle=lambda step, index: False, place=torch.clone):
    """Gives the parameters new gradients, at new addresses, for each step."""
    for step in steps:
        torch.manual_seed(step)
        for index, param in enumerate(params):
            grad = place(torch.randn(param.shape).to(param.dtype))
            param.grad = None if idle(step, index) else grad
        optimizer.step()
    return torch.cat([param.detach().flatten().double() for param in params])


def trained(config, dtype=torch.float32, steps=3, shapes=SHAPES, **options):
    params = start(dtype, shapes)
    return advance(params, optzero.build(params, config, **options), range(steps))


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    return tensor.t().contiguous().t()


def accesses(launch):
    """The kinds of load and store in a kernel's PTX."""
    return set(re.findall(r"\b(?:ld|st)\.global\S*", launch.asm["ptx"]))


@pytest.mark.parametrize("preset", POINTWISE_PRESETS)
def test_a_pointwise_preset_compiles_to_vector_kernels_and_takes_the_eager_steps(preset):
    config = {"preset": preset, "lr": 0.1}
    with pretended() as launches:
        ours = trained(config, compile=True)
    assert launches
    for launch in launches:
        assert launch.asm["cubin"].startswith(b"\x7fELF") and ".target sm_90" in launch.asm["ptx"]
        assert "ld.global.v4.b32" in accesses(launch)
    before, eager = trained(config, steps=0), trained(config, compile=False)
    # A sign or a code may fall the other way in a rare entry.
    wrong = (ours - eager).abs() > 1e-6 + 1e-4 * (eager - before).abs()
    assert wrong.sum() <= 2 and (eager != before).any()


NODES = [
    node
    for name, node in optzero.registry.items()
    if issubclass(node, Pointwise | Proximal) and name == node.__name__
    if node.__module__.startswith("optzero.") and name != "MedianAveraging"
]


@pytest.mark.parametrize("node", NODES, ids=lambda node: node.__name__)
def test_every_pointwise_node_has_a_kernel(node):
    with pretended(compiles=False) as launches:
        ours = Run.of(optzero.Spec.load(node.example, compile=True)).advance(3)
    eager = Run.of(optzero.Spec.load(node.example, compile=False)).advance(3)
    assert launches
    torch.testing.assert_close(ours.point, eager.point, rtol=1e-9, atol=1e-9)


SPECIAL = [0.0, -0.0, 0.3, -0.7, 1.0, 2.5, -3.5, 1e-30, math.inf, -math.inf, math.nan]
UNARY = formulas._UNARY + " abs neg sign sgn round rsqrt sqrt reciprocal relu sigmoid nan_to_num"
BINARY = "atan2 copysign hypot pow div fmax fmin maximum minimum eq ne lt le gt ge"
OPERATIONS = [
    *(lambda a, b, name=name: getattr(a, name)() for name in UNARY.split()),
    *(getattr(torch, name) for name in BINARY.split()),
    *(getattr(torch, f"logical_{name}") for name in ("and", "or", "xor")),
    *(lambda a, b, power=power: a**power for power in (1, 2, 3, 0.5, -1.5)),
    lambda a, b: a.isnan() | ~b.isinf() & a.isfinite(),
    lambda a, b: (a > 0) + (b > 0),
    lambda a, b: (a > 0) > (b > 0),
    lambda a, b: 2**a + (1 - b),
    lambda a, b: a.clamp(-1, 2) + b.clamp(min=0) + a.clamp(max=b),
    lambda a, b: a.lerp(b, 0.25) + a.lerp(b, b.sigmoid()),
    lambda a, b: a.addcdiv(a, b, value=2).addcmul(a, b, value=3).sub(b, alpha=0.5),
    lambda a, b: a.masked_fill(b < 0, 2).where(a != b, torch.full_like(a, 7)),
    lambda a, b: a.bfloat16().float() + b.half() + a.double().float(),
    lambda a, b: ((a.nan_to_num(0, 9, -9).int() << 3 ^ 5) >> 1).to(torch.int8),
]


def test_each_operation_gives_what_torch_does_on_infinities_zeros_and_nan():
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
    with pretended():
        optimizer = optzero.build([param], chain=[All()], lr=0.1, compile=True)
        optimizer.step()
    found = {key.rpartition(".s")[2]: value for key, value in optimizer.state[param].items()}
    for index, operation in enumerate(OPERATIONS):
        expected = operation(a, b).float()
        torch.testing.assert_close(found[str(index)], expected, equal_nan=True, msg=f"{index}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_groups_step_counts_and_layouts_share_one_launch_and_give_torchs_result(dtype):
    def run(make):
        params = start(dtype, [(64, 64), (40, 70), (4099,), (3,), (50, 50)])
        params[1] = transposed(params[1].detach()).requires_grad_()
        params[2] = misaligned(params[2].detach()).requires_grad_()
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.1, "betas": (0.5, 0.6)}]
        optimizer = make(groups)
        for steps, place in ([0, 1], torch.clone), ([2], misaligned), ([3], transposed):
            result = advance(params, optimizer, steps, lambda step, index: step == index, place)
        return result

    with pretended() as launches:
        ours = run(partial(optzero.build, preset="adamw", compile=True))
    assert [len(own.table) for own in launches[-4:]] == [4] * 4 and len(launches) <= 5
    tolerance = 100 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours, run(torch.optim.AdamW), rtol=0, atol=tolerance)


def test_only_aligned_tensors_are_read_in_vectors():
    params = start(shapes=[(2048,), (2048,)])
    params[0].grad, params[1].grad = torch.ones(2048), misaligned(torch.ones(2048))
    with pretended() as launches:
        optzero.build(params, preset="adamw", compile=True).step()
    assert launches[-1].table[:, 2].tolist() == [1, 0]
    # Each of 256 threads reads 8 entries of 4 tensors: in 2 vectors, or else one by one.
    ptx = launches[-1].asm["ptx"]
    assert ptx.count("ld.global.v4.b32") == 4 * 2 and ptx.count("ld.global.b32") >= 4 * 8
    assert ptx.count("st.global.v4.b32") == 3 * 2 and ptx.count("st.global.b32") == 3 * 8


def test_a_tensor_may_have_more_than_two_to_the_32_entries():
    size, span = 2**32 + 5000, source.SPAN
    with pretended() as launches:
        trained({"chain": [], "lr": 0.5}, shapes=[(span,)], steps=1, compile=True)
        kernel, _, table, _ = launches[-1]
        # The last program alone, on a tensor that would end in this memory.
        tensors, skipped = (torch.ones(span), torch.zeros(span)), size - size % span
        table[0, :2] = -(skipped // span), size
        table[0, source.HEAD :][:2] = [own.data_ptr() - 4 * skipped for own in tensors]
        driver.launch(kernel, 1, table, torch.device("cpu"))
    assert tensors[1].tolist() == [-0.5] * (size % span) + [0] * (span - size % span)


LEAN = {
    "compensated": ({}, torch.bfloat16),
    "stochastic": ({"state_dtype": "bfloat16", "rounding": "stochastic"}, torch.bfloat16),
    "float16": ({"rounding": "stochastic"}, torch.float16),
    "int8": ({"state_dtype": "int8"}, torch.bfloat16),
}


@pytest.mark.parametrize("name", LEAN)
def test_rounding_and_codes_happen_in_the_one_kernel(name):
    options, dtype = LEAN[name]
    run = partial(trained, {"preset": "adamw", **options}, dtype, shapes=[(65, 64), (4101,)])
    with pretended() as launches:
        ours = run(compile=True)
    assert len(launches) <= 3 + 1 and "st.global.v4.b32" in accesses(launches[-1])
    assert (ours != run(compile=False)).sum() <= 2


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
def test_changing_gradients_give_the_eager_steps_and_resume_exactly(name):
    def idle(step, index):
        return step % 3 == index

    config = {"chain": CHAINS[name], "lr": 0.1}
    with pretended():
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


def test_a_monitor_sees_what_it_does_on_the_eager_path():
    def metrics(**options):
        params = start(torch.float64)
        optimizer = optzero.build(params, preset="lamb", monitor=1, **options)
        advance(params, optimizer, range(2))
        return dict(optimizer.monitor().metrics)

    with pretended(compiles=False) as launches:
        ours = metrics(compile=True)
    norms = {name: value for name, value in metrics().items() if "norm" in name}
    assert launches and norms and {name: ours[name] for name in norms} == pytest.approx(norms)


def test_sparse_gradients_move_only_their_rows():
    def run(**options):
        table, bias = params = start(shapes=[(300, 64), (64,)])
        optimizer = optzero.build(params, preset="sparse_adam", **options)
        for step in range(2):
            optimizer.zero_grad()
            rows = torch.nn.functional.embedding(torch.tensor([step, 7]), table, sparse=True)
            (rows + bias).square().sum().backward()
            optimizer.step()
        return params

    with pretended(compiles=False) as launches:
        ours = run(compile=True)
    assert launches[-1].table[:, 1].tolist() == [64]
    torch.testing.assert_close(ours, run(compile=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_matched_rates_take_the_eager_steps(dtype):
    def run(**options):
        params = start(dtype)
        optimizer = optzero.build(params, preset="adam", lr=0.1, lr_like="sgd", **options)
        advance(params, optimizer, [0], place=transposed)
        return advance(params, optimizer, [1, 2], lambda step, index: step == index)

    with pretended() as launches:
        ours = run(compile=True)
    assert "optzero_gather" in {launch.kernel.__name__ for launch in launches}
    assert ((ours - run(compile=False)).abs() > 1e-5).sum() <= 2


def test_the_launches_of_matched_rates_do_not_grow_with_the_tensors():
    few, many = (counted(model, *ROWS["lion, lr_like: adamw"]) for model in ("transformer", "gpt2"))
    assert many.kernels == few.kernels <= 5 and many.others <= few.others + 4 <= 30


# What a step must read and write of weights, gradients and two moments; and the moments.
BYTES = {
    "adamw": (4 * 4 + 3 * 4, 8),
    "adamw, all in bfloat16": (4 * 2 + 3 * 2, 4),
    "adamw_8bit, bfloat16 weights": (3 * 2 + 4 * (1 + 2 / 64), 2 * (1 + 2 / 64)),
}


@pytest.mark.parametrize("row", BYTES)
def test_on_gpt2_one_kernel_moves_and_keeps_only_the_bytes_that_it_must(row):
    own = counted("gpt2", *ROWS[row])
    assert own.kernels == 1 and own.others <= 2
    assert (own.moved, own.kept) == pytest.approx(BYTES[row], abs=0.01)


ON_SHARDS = {
    "lamb": {"preset": "lamb"},
    "prodigy": {"preset": "prodigy"},
    "muon_hyperball": {"preset": "muon_hyperball"},
    "matched": {"preset": "adam", "lr": 0.01, "lr_like": "sgd"},
}


def network_trained(config, wrap=lambda model: model, **options):
    """One matrix shards unevenly, and the last layer leaves a rank nothing."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(3, 70), nn.Linear(70, 71), nn.Linear(71, 1)).double())
    optimizer = optzero.build(model, config, **options)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 3).double()).square().mean().backward()
        optimizer.step()
    return weights(model)


def on_a_rank(config, broken=False):
    with pretended(compiles=False) as launches, pytest.MonkeyPatch.context() as patches:
        if broken and torch.distributed.get_rank():
            patches.setattr(kernels, "kernel_under", lambda *_: None)
        wrap = partial(fully_shard, mesh=mesh(shard=2))
        return network_trained(config, wrap, compile=True), len(launches)


def sharded_cases(folder):
    cases = {name: partial(on_a_rank, config) for name, config in ON_SHARDS.items()}
    return cases | {"broken": partial(on_a_rank, ON_SHARDS["lamb"], True)}


def test_shards_take_the_steps_of_one_process_even_if_one_rank_has_no_kernels(tmp_path):
    found = spawn(sharded_cases, 2, tmp_path)
    for name, config in (ON_SHARDS | {"broken": ON_SHARDS["lamb"]}).items():
        expected = network_trained(config)
        for rank, (own, launches) in enumerate(found[name]):
            torch.testing.assert_close(own, expected)
            assert bool(launches) != (name == "broken" and rank == 1)


def without_a_compiler(monkeypatch):
    def launch(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(driver, "launch", launch)


def with_a_wrong_formula(monkeypatch):
    monkeypatch.setitem(formulas._FORMULAS, "mul", "{self} * {other} * 1.01")


def with_the_first_row_for_all(monkeypatch):
    monkeypatch.setattr(source, "_KERNEL", source._KERNEL.replace("high = count", "high = low + 1"))


@pytest.mark.parametrize(
    "damage", [without_a_compiler, with_a_wrong_formula, with_the_first_row_for_all]
)
@pytest.mark.parametrize("preset", ["lamb", "prodigy"])
def test_a_kernel_that_fails_or_differs_leaves_the_eager_path_and_one_warning(
    damage, preset, monkeypatch
):
    damage(monkeypatch)
    with pretended(compiles=False), monkeypatch.context() as inner:
        inner.setattr(kernels, "compiled", {})
        with pytest.warns(optzero.CompileWarning, match="runs eagerly") as caught:
            ours = trained({"preset": preset}, torch.float64, compile=True)
    assert len(caught) == 1
    torch.testing.assert_close(ours, trained({"preset": preset}, torch.float64), rtol=0, atol=1e-12)


def test_an_operation_without_a_formula_is_named_and_other_chains_still_compile():
    config = {"chain": [{"MedianAveraging": 3}], "lr": 0.1}
    with pretended(compiles=False) as launches:
        with pytest.warns(optzero.CompileWarning, match=r"MedianAveraging.*aten\.stack"):
            ours = trained(config, compile=True)
        assert not launches
        trained({"preset": "sgd"}, compile=True)
    assert launches and torch.equal(ours, trained(config))


def test_a_tensor_that_wraps_its_values_runs_eagerly():
    class Wrapper(torch.Tensor):
        pass

    [param] = start(shapes=[(5,)])
    expected = param.detach() - 0.5
    param.grad = torch.ones(5).as_subclass(Wrapper)
    with pretended(compiles=False) as launches:
        optzero.build([param], chain=[], lr=0.5, compile=True).step()
    assert not launches and torch.equal(param, expected)


def test_a_monitor_measures_by_kernel_and_changes_no_step():
    config = {"preset": "adamw", "prepend": [{"ClipNorm": 1.0}], "lr": 0.1, "compile": True}
    with pretended() as launches:
        plain, params = trained(config), start()
        optimizer = optzero.build(params, config, monitor=3)
        advance(params, optimizer, range(2))
        before, earlier = params[0].detach().clone(), len(launches)
        assert torch.equal(advance(params, optimizer, [2]), plain)
    assert len(launches) - earlier == 3  # The clip's norm, the monitor's sums, and the step.
    metrics, ratio = optimizer.monitor().metrics, (params[0] - before).norm() / before.norm()
    assert metrics["update_ratio/parameter 0"] == pytest.approx(ratio.item(), rel=1e-4)
    assert metrics["ClipNorm/acted"] == 1
