"""Stochastic rounding and 8-bit state: small, right on average, and exact on resuming."""

import copy
import io
import math
import warnings

import pytest
import torch

import optzero
from optzero.core.kinds import Pointwise
from optzero.engine.fused import blocks
from optzero.engine.state import codes, dither, rounding

BF16 = torch.bfloat16
SHAPES = [(70, 300), (32, 64), (4099,), (64,), (5,), (), (0, 2), (16, 8)]
LEAN = {
    "stochastic": {"state_dtype": "bfloat16", "rounding": "stochastic"},
    "int8": {"state_dtype": "int8"},
}
POINTWISE = [
    node
    for name, node in optzero.registry.items()
    if issubclass(node, Pointwise) and name == node.__name__
]


def weights(dtype=BF16, shapes=SHAPES):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def advance(optimizer, steps, params=None):
    """Steps towards zero, with noisy gradients."""
    params = params or [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        torch.manual_seed(step + 1)

        def closure():
            noisy = [(p.float() + 0.3 * torch.randn(p.shape)).square().sum() for p in params]
            loss = sum(noisy) / 2
            return loss - loss.detach() + 0.5  # Some nodes multiply by its value.

        optimizer.zero_grad()
        optimizer.step(closure)
    return torch.cat([param.detach().flatten().float() for param in params])


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def noise(count, start=0):
    return dither.noise(count, torch.tensor(start, dtype=torch.int32))


def neighbours(values, dtype):
    """The values of a dtype just below and just above, from a sorted list of them all."""
    grid = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    grid = grid[grid.isfinite()].unique()
    below = torch.searchsorted(grid, values, right=True) - 1
    return grid[below], grid[torch.searchsorted(grid, values)]


@pytest.mark.parametrize("dtype", rounding.LOW_PRECISION, ids=str)
def test_a_value_goes_to_a_neighbour_with_the_odds_that_make_it_right_on_average(dtype):
    torch.manual_seed(0)
    edges = torch.tensor([1, 1 - 1e-5, 1 + 1e-5, 2 - 2**-23, 2**-14, 3e-8, 1e-6, 0, 0.3])
    values = torch.cat([edges, -edges, torch.randn(40) * 10.0 ** torch.randint(-8, 4, (40,))])
    every_noise = torch.arange(1, 2**16, 2, dtype=torch.int32)[:, None]
    stored = torch.empty(len(every_noise), len(values), dtype=dtype)
    rounding.store(stored, values.expand_as(stored), every_noise)
    below, above = neighbours(values, dtype)
    assert ((stored == below) | (stored == above)).all()
    assert ((stored.double().mean(0) - values).abs() <= (above - below) * 2**-12).all()


@pytest.mark.parametrize("dtype", rounding.LOW_PRECISION, ids=str)
def test_no_value_of_the_dtype_moves_and_a_kernels_nearest_is_torchs(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[~(values.abs() < 1e-35) | (values == 0)]  # There float32 has no bits to spare.
    for extreme in (1, 2**16 - 1):
        stored = torch.empty_like(values)
        rounding.store(stored, values.float(), torch.tensor(extreme).int())
        torch.testing.assert_close(stored, values, rtol=0, atol=0, equal_nan=True)
    ties = (values[:-1].float() + values[1:].float()) / 2
    edges = 1 + torch.arange(-3000, 3000) * 2**-24
    for wide in (ties[ties.abs() < 6e4], torch.randn(10**5), edges, -edges * 2**-14):
        assert torch.equal(rounding._without_last_bits(wide, dtype), wide.to(dtype).float())


def test_a_nan_stays_one_whatever_its_bits():
    nans = torch.tensor([2**31 - 1, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    stored = torch.zeros(3, dtype=torch.bfloat16)
    for extreme in (1, 2**16 - 1):
        rounding.store(stored, nans, torch.tensor(extreme).int())
        assert stored.isnan().all()


def test_the_noise_is_even_and_has_no_pattern():
    values = noise(2**18, start=2**31 - 1000).view(512, 512) / 2**16 - 0.5
    counts = values.histc(16, -0.5, 0.5)
    assert (counts - 2**14).abs().max() < 5 * 2**7
    # Independent entries of variance 1/12 give a largest singular value of 2 sqrt(n / 12).
    assert torch.linalg.matrix_norm(values, 2) < 1.2 * 2 * math.sqrt(512 / 12)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", rounding.LOW_PRECISION, ids=str)
def test_small_steps_add_up_with_no_buffer(dtype, compile):
    param = torch.ones(2000, dtype=dtype, requires_grad=True)
    optimizer = optzero.build([param], chain=[], lr=1e-4, rounding="stochastic", compile=compile)
    param.grad = torch.ones_like(param)
    param.grad[1000:] = 0
    for _ in range(1000):
        optimizer.step()
    assert param[:1000].float().mean().item() == pytest.approx(0.9, abs=0.002)
    assert (param[1000:] == 1).all()
    assert sum(tensor.nbytes for tensor in optimizer.state[param].values()) < 100


@pytest.mark.parametrize("lean", LEAN)
def test_a_slow_average_keeps_moving(lean):
    param = torch.zeros(64, 64, requires_grad=True)
    optimizer = optzero.build([param], preset="adamw", **LEAN[lean])
    param.grad = torch.linspace(1, 3, 64).expand(64, 64).clone()
    for _ in range(1000):
        optimizer.step()
    ratio = optimizer.node("Adam").mean_square[param].float() / param.grad.square()
    assert ratio.mean().item() == pytest.approx(1 - 0.999**1000, rel=0.02)


@pytest.mark.parametrize(("lean", "most"), [("stochastic", 4.01), ("int8", 2.1)])
def test_bytes_of_state_for_each_weight(lean, most):
    params = weights()
    optimizer = optzero.build(params, preset="adamw", **LEAN[lean])
    advance(optimizer, [0])
    for state in (optimizer.state, optimizer.state_dict()["state"]):
        size = sum(tensor.nbytes for own in state.values() for tensor in own.values())
        assert size / sum(param.numel() for param in params) < most


def test_codes_have_three_bits_of_precision_over_their_range():
    torch.manual_seed(0)
    sizes = 2 ** -(15 * torch.rand(1000)) * 1e-7
    for values in (sizes * torch.randn(1000).sign(), sizes.square()):
        stored = torch.empty(1000, dtype=torch.int8), torch.empty(16, dtype=torch.int16)
        codes.write(*stored, values, None)
        first = codes.read(*stored)
        torch.testing.assert_close(first, values, rtol=2**-4, atol=0)
        codes.write(*stored, first, noise(1000))
        assert torch.equal(codes.read(*stored), first)


def test_codes_keep_zeros_and_faults_and_never_lose_a_divisor():
    def through(*values):
        return codes.decoded(*codes.encoded(torch.tensor(values), None)).tolist()

    assert through(0.0, 0.0) == [0, 0]
    assert through(-1.0, 1e-9, 0.0) == [-1, 0, 0]
    assert through(1.0, 1e-20, 0.0) == [1, 1.25 * 2**-32, 0]
    assert math.isnan(through(math.nan, 1.0)[0])
    assert through(-math.inf, 1.0)[0] == -math.inf


def run_and_resume(config):
    params = weights()
    optimizer = optzero.build(params, config)
    advance(optimizer, range(3), params)
    twins = copy.deepcopy(params)
    resumed = optzero.build(twins, config)
    resumed.load_state_dict(saved(optimizer))
    result = advance(optimizer, range(3, 5), params)
    assert torch.equal(advance(resumed, range(3, 5), twins), result)
    return result


@pytest.mark.parametrize("node", POINTWISE, ids=lambda node: node.__name__)
def test_every_pointwise_node_follows_float32_in_8_bits(node):
    shapes = [(20, 210), (2, 64), (5,)]
    start = torch.cat([param.detach().flatten() for param in weights(torch.float32, shapes)])
    exact, coded = (
        advance(optzero.build(weights(torch.float32, shapes), node.example, **options), range(6))
        for options in ({}, LEAN["int8"])
    )
    # A code is off by up to an eighth. The median leaves out entries whose sign that flips.
    assert (coded - exact).abs().median() <= (exact - start).abs().median() / 8


@pytest.mark.parametrize("lean", LEAN)
@pytest.mark.parametrize(
    "config",
    [
        *({"preset": name} for name in ("adamw", "rprop", "prodigy", "schedule_free_adamw")),
        *({"preset": name} for name in ("lamb", "sparse_adam", "kl_soap", "galore")),
        {"lr": 0.01, "chain": [{"Averaging": 3}, {"Box": {"lower": -1}}]},
        {"lr": 0.01, "chain": [{"Restart": {"modules": ["Rprop"], "every": 2}}]},
    ],
    ids=lambda config: config.get("preset") or next(iter(config["chain"][0])),
)
def test_resuming_is_exact(config, lean):
    assert run_and_resume(config | LEAN[lean]).isfinite().all()


@pytest.mark.parametrize("lean", LEAN)
def test_rounding_depends_on_the_seed_and_not_on_the_layout(lean, monkeypatch):
    def result(**options):
        config = {"chain": ["HeavyBall"], "momentum": 0.5, "lr": 2**-6, **LEAN[lean], **options}
        return advance(optzero.build(weights(), config), range(3))

    expected = result()
    assert not torch.equal(result(seed=1), expected)
    for sizes in (blocks.Sizes(0, 0, 1000), blocks.Sizes(10**6, 10**6, 10**6)):
        monkeypatch.setattr(blocks, "CPU", sizes)
        assert torch.equal(result(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("options", LEAN.values(), ids=str)
def test_kernels_round_as_the_eager_path_does(options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", optzero.CompileWarning)
        compiled = run_and_resume({"preset": "adamw", "compile": True, **options})
    eager = run_and_resume({"preset": "adamw", "compile": False, **options})
    # The last bit of a float32 decides the rounding once in some ten thousand.
    assert (compiled != eager).float().mean() < 1e-3


@pytest.mark.parametrize("there", [{}, *LEAN.values()], ids=str)
@pytest.mark.parametrize("here", [{}, *LEAN.values()], ids=str)
def test_a_checkpoint_converts_to_another_precision(there, here):
    params = weights()
    first = optzero.build(params, preset="adamw", **there)
    advance(first, range(3))
    second = optzero.build(params, preset="adamw", on_load="config", **here)
    second.load_state_dict(saved(first))
    for param in params:
        old, new = (own.node("Adam").mean_square[param].float() for own in (first, second))
        torch.testing.assert_close(new, old, rtol=2**-4, atol=0)
    fresh = optzero.build(params, preset="adamw", **here)
    for param in params:
        forms = [{key: t.dtype for key, t in own.state[param].items()} for own in (second, fresh)]
        assert forms[0] == forms[1]


def test_a_search_stores_the_point_that_it_tried():
    param = torch.linspace(1, 2, 100).bfloat16().requires_grad_()
    optimizer = optzero.build([param], chain=["Backtracking"], lr=0.01, rounding="stochastic")
    tried = []

    def closure():
        tried.append(param.detach().clone())
        return param.float().square().sum()

    optimizer.step(closure)
    assert torch.equal(param, tried[-1]) and not torch.equal(param, tried[0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("scale", [1.0, 1e-6])
def test_16_bit_state_follows_gradients_that_shrink(dtype, scale):
    ours, theirs = (torch.zeros(1024, requires_grad=True) for _ in range(2))
    settings = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-12}
    optimizers = (
        optzero.build([ours], preset="adam", state_dtype=dtype, **settings),
        torch.optim.Adam([theirs], **settings),
    )
    for size, steps in ((1.0, 300), (0.1, 1500)):
        ours.grad = theirs.grad = torch.full((1024,), size * scale)
        for _ in range(steps):
            for optimizer in optimizers:
                optimizer.step()
    assert ours.mean().item() == pytest.approx(theirs.mean().item(), rel=0.02)
    assert optimizers[0].node("Adam").mean_square[ours].element_size() == 2
