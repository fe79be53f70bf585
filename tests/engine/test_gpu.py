"""The GPU's kernels, through the real optimizer, against the eager path and torch's optimizers.

They are compiled for an H100 and run in Triton's interpreter. `scripts/test-torch newest` makes a
missing Triton a failure.
"""

import os
import re
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import optzero
from optzero.engine.fused import kernels
from optzero.engine.fused.codegen import formulas, layout
from optzero.engine.fused.gpu import driver, source
from tests.engine.kernel_runs import advance, misaligned, start, trained, transposed
from tests.engine.presets import POINTWISE_PRESETS
from tests.engine.ranks import mesh, spawn, weights

if not (find_spec("triton") or os.environ.get("OPTZERO_TEST_TRITON")):
    pytest.skip("needs Triton: run scripts/test-torch newest", allow_module_level=True)

from scripts.benchmarks.launches import ROWS, counted
from scripts.benchmarks.pretended_gpu import pretended

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gpu")]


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
    size, span = 2**32 + 5000, layout.SPAN
    with pretended() as launches:
        trained({"chain": [], "lr": 0.5}, shapes=[(span,)], steps=1, compile=True)
        kernel, _, table, _ = launches[-1]
        # The last program alone, on a tensor that would end in this memory.
        tensors, skipped = (torch.ones(span), torch.zeros(span)), size - size % span
        table[0, :2] = -(skipped // span), size
        table[0, layout.HEAD :][:2] = [own.data_ptr() - 4 * skipped for own in tensors]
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
    monkeypatch.setitem(formulas.FORMULAS, "mul", "{self} * {other} * 1.01")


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
